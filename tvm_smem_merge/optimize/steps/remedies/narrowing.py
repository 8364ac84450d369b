"""Keeps a tile in the type that it has before it is widened, and widens it when it is read.

a[i] = T.Cast("float32", A[k, i])             a[i] = A[k, i]
c[0] += a[j]                                  c[0] += T.Cast("float32", a[j])

Each read then applies the same conversion to the same bits as the fill did.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from tvm import DataType, ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ....errors import Unprovable
from ....ir import effects, tree
from ....options import FIT
from ... import costs
from ...analyzed import AnalyzedKernel
from ...copies.nests import as_conditional
from ...costs import Cost
from ...layout import Narrowed
from ...step import Proposal, Request, Step, Verdict
from ...validation import same_conversions

_NUMPY_TYPES = {"float16", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32"}
_NARROW_TYPES = {"bfloat16", *_NUMPY_TYPES}


class Operation(NamedTuple):
    """A "cast" or a "reinterpret" to a scalar type, or a "shift" to the left by some ``bits``.

    TVM widens bfloat16 with all three on the targets that lack that type.
    """

    kind: str
    dtype: DataType
    bits: int = 0

    def applied(self, value: Expr) -> Expr:
        dtype = self.dtype.with_lanes(value.ty.dtype.lanes)
        if self.kind == "shift":
            bits = tirx.const(self.bits, str(self.dtype))
            return tirx.LShift(value, tree.broadcast(bits, dtype.lanes))
        is_cast = self.kind == "cast"
        return tirx.Cast(dtype, value) if is_cast else tirx.reinterpret(str(dtype), value)


class Widening(NamedTuple):
    """The ``operations`` that turn a value of the ``narrow`` type into an element of a buffer."""

    narrow: DataType
    operations: tuple[Operation, ...]


Narrowing = tuple[int, Widening]


def propose_narrowings(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[Narrowing]]:
    """Offer to narrow each buffer whose stores all widen their values in the same way."""
    for buffer, position in kernel.positions.items():
        values = (store.stmt.value for store in kernel.table.stores.get(buffer, ()))
        parts = (part for value in values for part in _alternatives(value))
        if widening := next(filter(None, map(_widening_of, parts)), None):
            with suppress(Unprovable):
                _require_narrowable(kernel, buffer, widening)
                yield _proposal(kernel, position, widening)


def _proposal(kernel: AnalyzedKernel, position: int, widening: Widening) -> Proposal[Narrowing]:
    buffer = kernel.buffer_at(position)
    wide, (accesses, _) = buffer.ty.dtype.dtype, kernel.compiled(buffer, kernel.memory.widest)
    reads = (access for access in accesses if not access.writes)
    conversions = sum(costs.count_accesses([read]) * read.width / read.unit for read in reads)
    verdict = Verdict(FIT, True, f"kept as {widening.narrow} and widened to {wide} when it is read")
    layouts = {position: Narrowed(wide.bits // 8, widening.narrow.bits // 8)}
    cost = Cost(instructions=conversions)
    return Proposal([position], [verdict], (position, widening), cost, layouts=layouts)


def _require_narrowable(kernel: AnalyzedKernel, buffer: Buffer, widening: Widening) -> None:
    accesses = kernel.table.of(buffer)
    has_views = bool(kernel.outline.allocations[kernel.positions[buffer]].views)
    is_addressed = any(access.form != "plain" for access in accesses)
    if buffer in kernel.table.obstacles or has_views or is_addressed:
        raise Unprovable("it is not only loaded and stored in its own type", "narrow-other-use")
    lanes = {access.rows * access.width // access.unit for access in accesses}
    if buffer.ty.dtype.dtype.lanes > 1 or not lanes <= {1, 2, 4, 8}:
        raise Unprovable("TVM cannot convert such a vector on every target", "narrow-lanes")
    for store in kernel.table.stores[buffer]:
        _narrowed(store.stmt.value, widening)


def _alternatives(value: Expr) -> list[Expr]:
    """Return the values that a store chooses among."""
    if parts := as_conditional(value):
        return [each for arm in parts[1:] for each in _alternatives(arm)]
    return _alternatives(value.value) if isinstance(value, tirx.Broadcast) else [value]


def _last_operation(value: Expr) -> Operation | None:
    dtype = value.ty.dtype.with_lanes(1)
    if isinstance(value, tirx.Cast):
        return Operation("cast", dtype)
    if isinstance(value, ir.Call) and effects.name_of(value) == "tirx.reinterpret":
        return Operation("reinterpret", dtype)
    if isinstance(value, tirx.LShift):
        bits = value.b.value if isinstance(value.b, tirx.Broadcast) else value.b
        return Operation("shift", dtype, bits.value) if isinstance(bits, tirx.IntImm) else None
    return None


def _widening_of(value: Expr) -> Widening | None:
    """Return the last operations of a value, from the last point at which it is narrower."""
    operations, bits, lanes = list[Operation](), value.ty.dtype.bits, value.ty.dtype.lanes
    while value.ty.dtype.bits == bits and (operation := _last_operation(value)):
        operations.insert(0, operation)
        value = tree.operands(value)[0]
        if value.ty.dtype.lanes != lanes:  # several values are packed into one
            return None
    narrow = value.ty.dtype.with_lanes(1)
    is_widened = narrow.bits < bits and str(narrow) in _NARROW_TYPES
    return Widening(narrow, (*operations,)) if is_widened else None


def _narrowed(value: Expr, widening: Widening) -> Expr:
    """Return what a widening turns into ``value``, or raise ``Unprovable``."""
    if parts := as_conditional(value):
        condition, *arms = parts
        choice = tirx.Select if isinstance(value, tirx.Select) else tirx.if_then_else
        return choice(condition, *(_narrowed(arm, widening) for arm in arms))
    if isinstance(value, tirx.Broadcast):
        scalar, lanes = _narrowed(value.value, widening), value.ty.dtype.lanes
        is_word = isinstance(scalar, tirx.IntImm) and lanes * widening.narrow.bits <= 32
        if _is_small_integer(scalar) and not is_word:
            raise Unprovable("TVM cannot emit such a vector of equal lanes", "narrow-broadcast")
        return tree.broadcast(scalar, lanes)
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return _narrowed_constant(value, widening)
    if _widening_of(value) != widening:
        raise Unprovable("not all of its values are widened in the same way", "narrow-mixed")
    for _ in widening.operations:
        value = tree.operands(value)[0]
    if _is_small_integer(value) and not all(map(_is_in_range, _alternatives(value))):
        # C computes in int, and would wrap such a result only now that it is stored.
        raise Unprovable("its values are computed in a narrow integer type", "narrow-promoted")
    return value


def _is_small_integer(value: Expr) -> bool:
    return "int" in str(value.ty.dtype) and value.ty.dtype.bits < 32


def _is_in_range(value: Expr) -> bool:
    """Return whether C gives an expression a value of the expression's own type."""
    operation = _last_operation(value)
    is_converted = operation is not None and operation.kind != "shift"
    return is_converted or isinstance(value, ir.TensorLoad | ir.Var | tirx.IntImm)


def _narrowed_constant(constant: tirx.IntImm | tirx.FloatImm, widening: Widening) -> Expr:
    wide = np.array(constant.value).astype(str(constant.ty.dtype))
    if not any(wide.tobytes()):
        return tree.zero(widening.narrow)
    is_cast = len(widening.operations) == 1 and str(widening.narrow) in _NUMPY_TYPES
    with np.errstate(all="ignore"):
        narrow = wide.astype(str(widening.narrow) if is_cast else "float16")
    if not is_cast or narrow.astype(wide.dtype).tobytes() != wide.tobytes():
        raise Unprovable("it holds a constant that the narrow type lacks", "narrow-constant")
    return tirx.const(narrow.item(), str(widening.narrow))


def apply_narrowings(kernel: AnalyzedKernel, changes: Sequence[Narrowing]) -> Stmt:
    """Return the kernel with some buffers in their narrow types. Every statement keeps its path."""
    widenings = {kernel.buffer_at(position): widening for position, widening in changes}
    narrow = {old: _retyped(old, widening.narrow) for old, widening in widenings.items()}

    def stored(old: tirx.BufferStore) -> Stmt:
        if old.buffer not in narrow:
            return old
        value = _narrowed(old.value, widenings[old.buffer])
        return tirx.BufferStore(narrow[old.buffer], value, old.indices, old.span)

    def loaded(old: ir.TensorLoad) -> Expr:
        if old.source not in narrow:
            return old
        value: Expr = tirx.BufferLoad(narrow[old.source], old.indices)
        for operation in widenings[old.source].operations:
            value = operation.applied(value)
        return value

    # The stores come first, as a widened load in one would look like a widening of its own.
    stmt = tree.mapped(kernel.stmt, (tirx.BufferStore, stored))
    return tree.substituted(tree.mapped(stmt, (ir.TensorLoad, loaded)), narrow)


def _retyped(buffer: Buffer, dtype: DataType) -> Buffer:
    kind = buffer.ty
    return tree.declared(buffer.name, kind.shape, dtype, kind.storage_scope, kind.data_alignment)


NARROWING = Step("narrowing", propose_narrowings, apply_narrowings, same_conversions)
