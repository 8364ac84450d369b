"""Moves the elements of shared buffers, by changing every index and pointer into them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..analysis.outline import Allocation
from ..ir import effects, tree
from ..ir.dtypes import whole_bytes
from ..ir.pointers import in_place_of, resolve


class Mapped(NamedTuple):
    """What becomes of an index and of a stride. Each comes with the bytes that it counts."""

    first: Callable[[Expr, int], Expr]
    stride: Callable[[Expr, int], Expr] = lambda stride, _: stride


def relocated(stmt: Stmt, maps: Mapping[Buffer, Mapped]) -> Stmt:
    """A vector or a row of a fragment moves with its first element."""
    moves = {buffer: partial(_element, buffer, mapped) for buffer, mapped in maps.items()}
    stmt = tree.mapped(stmt, (ir.Call, partial(_by_element, maps)))
    return tree.reindexed(stmt, moves)


def names_of(allocation: Allocation) -> list[Buffer]:
    """Return a shared buffer and its views."""
    return [allocation.buffer, *allocation.views]


def resized(buffer: Buffer, size: int, alignment: int) -> Buffer:
    """Return a stand-in of ``size`` bytes."""
    kind = buffer.ty
    asked = 1 if kind.data_alignment == effects.STOCK_ALIGNMENT else kind.data_alignment
    count = -(-size // _unit(buffer))
    return tree.declared(buffer.name, count, kind.dtype, kind.storage_scope, max(asked, alignment))


def _unit(buffer: Buffer) -> int:
    return whole_bytes(buffer.ty.dtype.dtype) or 1


def _element(buffer: Buffer, mapped: Mapped, index: Expr) -> ir.TensorLoad:
    unit = _unit(buffer)
    if not isinstance(index, tirx.Ramp):
        return tirx.BufferLoad(buffer, [mapped.first(index, unit)])
    first = mapped.first(index.base, unit)
    stride = (
        index.stride if tree.is_constant(index.stride, 1) else mapped.stride(index.stride, unit)
    )
    lanes = tirx.Ramp(first, tree.cast(stride, first.ty.dtype), index.ty.dtype.lanes)
    return tirx.BufferLoad(buffer, [lanes])


def _by_element(maps: Mapping[Buffer, Mapped], call: ir.Call) -> Expr:
    """Give an instruction its new stride, and the address of the first element that it uses."""
    name, args = effects.name_of(call), list(call.args)
    found = {i: p for i, arg in enumerate(args) if (p := resolve(arg, maps.__contains__))}
    if not found or resolve(call, maps.__contains__):
        return call
    ((at, pointer),) = found.items()
    buffer, index = pointer.base, pointer.element_index
    assert tree.is_buffer(buffer) and index is not None
    operand = effects.operand_at(at, name, args, _unit(buffer))
    if operand.skip is not None:
        index, args[operand.skip] = index + args[operand.skip], tree.ZERO
    if operand.stride is not None:
        args[operand.stride] = maps[buffer].stride(args[operand.stride], _unit(buffer))
    args[at] = in_place_of(args[at], tirx.BufferLoad(buffer, [index]))
    return ir.Call(call.op, args, attrs=call.attrs, span=call.span, ret_ty=call.ty)
