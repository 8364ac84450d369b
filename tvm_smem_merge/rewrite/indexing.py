"""Rewrites each shared access to index the pool, for back ends with no typed pointers into it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..analysis.planner_input import PlannerInput
from ..errors import CannotPool
from ..ir import tree
from ..ir.dtypes import element_bits
from ..ir.labels import Labels
from ..ir.pointers import resolve
from ..planner.model import Plan
from .pointers import barrier_edits
from .pool import Pool


def with_indices(
    kernel: Stmt,
    given: PlannerInput,
    plan: Plan,
    pool: Pool,
    labels: Labels,
    finished: Callable[[Stmt], Stmt],
) -> Stmt:
    """Return the kernel with its pool and its barriers, and label each access to the pool.

    ``finished`` is applied after the barriers are added, while the accesses still name the original
    buffers.
    """
    allocations = given.outline.allocations
    arrays = [pool.declare(array) for array in pool.arrays]
    places: dict[Var, _Slot] = {}
    volatile_arrays = set()  # these back ends have no volatile accesses, only volatile arrays
    for i, (allocation, number) in enumerate(zip(allocations, pool.array_of, strict=True)):
        index = labels.slots[i].start // _element_size(arrays[number])
        places[allocation.buffer] = _Slot(arrays[number], index, partial(labels.put, buffer=i))
        if allocation.volatile:
            volatile_arrays.add(number)
    head = [
        tirx.AllocBuffer(array, annotations={"tirx.volatile": True} if i in volatile_arrays else {})
        for i, array in enumerate(arrays)
    ]
    dropped = (tree.replacing(path) for allocation in allocations for path in allocation.paths)
    kernel = finished(tree.edited(kernel, [*dropped, *barrier_edits(given, plan)]))
    body = _Indexer(places).rewritten(tree.at(kernel, (0,)))
    return tree.with_children(kernel, [tree.sequence([*head, body])])


def _element_size(buffer: Buffer) -> int:
    """Return the bytes in an element, or 0 if it does not fill whole bytes."""
    dtype = buffer.ty.dtype.dtype
    bits = dtype.bits * dtype.lanes
    return bits // 8 if bits == element_bits(dtype) and bits % 8 == 0 else 0


@dataclass(frozen=True)
class _Slot:
    """An element of one of the pool's arrays. ``label`` marks an access as its buffer's."""

    array: Buffer
    index: int | Expr
    label: Callable[[Any], Any]

    def span(self, size: int, name: str) -> int:
        """Return how many of the array's elements hold ``size`` bytes."""
        if not size or size % _element_size(self.array):
            raise CannotPool(f"an access to {name!r} is not to whole elements of the pool")
        return size // _element_size(self.array)

    def moved(self, count: Expr, size: int, name: str) -> "_Slot":
        """Return the slot that is ``count`` times ``size`` bytes further on."""
        return replace(self, index=self.index + count * self.span(size, name))

    def load(self, size: int) -> ir.TensorLoad:
        """Return a load of ``size`` bytes that starts at this slot."""
        count = size // _element_size(self.array)
        index = tirx.Ramp(self.index, 1, count) if count > 1 else self.index
        load: ir.TensorLoad = self.label(tirx.BufferLoad(self.array, [index]))
        return load

    def address(self) -> Expr:
        address: Expr = tirx.address_of(self.load(_element_size(self.array)))
        return address


class _Indexer:
    """Redirects accesses and pointers to the pool's arrays.

    ``places`` maps each buffer to its first slot. Views and bound pointers are added as they are
    met.
    """

    def __init__(self, places: dict[Var, _Slot]) -> None:
        self.places = places

    def rewritten(self, stmt: Stmt) -> Stmt:
        accesses = [(ir.TensorLoad, self._load), (tirx.BufferStore, self._store)]
        pointers = [((tirx.DeclBuffer, tirx.Bind), self._name), ((ir.Call, ir.Var), self._pointer)]
        return tvm_ffi.structural_mutate(stmt, [*accesses, *pointers])

    def _parts(self, buffer: Buffer, index: Expr) -> list[tuple[_Slot, int]]:
        """Return where each contiguous part of an access starts, and its bytes."""
        size, lanes = _element_size(buffer), index.ty.dtype.lanes
        if isinstance(index, tirx.Ramp) and tree.is_constant(index.stride, 1):
            starts, width = [index.base], size * lanes
        elif isinstance(index, tirx.Ramp):
            starts, width = [index.base + index.stride * i for i in range(lanes)], size
        else:
            starts, width = [_lanes(index, i, 1) for i in range(lanes)], size
        return [(self.places[buffer].moved(start, size, buffer.name), width) for start in starts]

    def _load(self, load: ir.TensorLoad, mutator: Any) -> Expr:
        if load.source not in self.places:
            return mutator.default_mutate(load)
        parts = self._parts(load.source, mutator.mutate(load.indices[0]))
        dtype = load.ty.dtype
        part_type = dtype.with_lanes(dtype.lanes // len(parts))
        values = [_as(part_type, place.load(size)) for place, size in parts]
        return tirx.Shuffle(values, [*range(dtype.lanes)]) if len(values) > 1 else values[0]

    def _store(self, store: tirx.BufferStore, mutator: Any) -> Stmt:
        if store.buffer not in self.places:
            return mutator.default_mutate(store)
        index, value = mutator.mutate(store.indices[0]), mutator.mutate(store.value)
        # TVM narrows a vector of int64 constants to int32, whatever it is stored to.
        if value.ty.dtype.bits != (dtype := store.buffer.ty.dtype.dtype).bits:
            value = tirx.Cast(dtype.with_lanes(value.ty.dtype.lanes), value)
        parts, statements = self._parts(store.buffer, index), list[Stmt]()
        if len(parts) > 1:
            # Evaluate the index and the value first, as they may read the lanes being stored.
            index_var, value_var = ir.Var("at", index.ty), ir.Var("v", value.ty)
            statements += [tirx.Bind(index_var, index), tirx.Bind(value_var, value)]
            index, value = index_var, value_var
            parts = self._parts(store.buffer, index)
        lanes = value.ty.dtype.lanes // len(parts)
        for i, (place, size) in enumerate(parts):
            slot = place.load(size)
            bits = _as(slot.ty.dtype, _lanes(value, i * lanes, lanes))
            statements.append(
                place.label(tirx.BufferStore(place.array, bits, slot.indices, store.span))
            )
        return tree.sequence(statements)

    def _name(self, stmt: tirx.DeclBuffer | tirx.Bind, mutator: Any) -> Stmt:
        """Record a view of the pool or a pointer into it, and bind its index if that varies."""
        name = stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer
        value = stmt.value if isinstance(stmt, tirx.Bind) else stmt.data
        if (place := self._place(value, mutator)) is None:
            return mutator.default_mutate(stmt)
        if isinstance(place.index, int | tirx.IntImm):
            self.places[name] = place
            return tirx.Evaluate(0)
        start = ir.Var(tree.identifier(f"start_{name.name}", "_index"), place.index.ty)
        self.places[name] = replace(place, index=start)
        return tirx.Bind(start, place.index)

    def _pointer(self, expr: Expr, mutator: Any) -> Expr:
        place = self._place(expr, mutator)
        return mutator.default_mutate(expr) if place is None else place.address()

    def _place(self, expr: Expr, mutator: Any) -> _Slot | None:
        """Return the place that ``expr`` points at, if it points into the pool."""
        if (pointer := resolve(expr, self.places.__contains__)) is None:
            return None
        if pointer.offset is None:
            raise CannotPool(f"a pointer into {pointer.base.name!r} is not to whole bytes")
        place = self.places[pointer.base]
        for count, size in pointer.offset:
            place = place.moved(mutator.mutate(count), size, pointer.base.name)
        return place


def _lanes(value: Expr, first: int, count: int) -> Expr:
    """Return ``count`` lanes of a value, starting at lane ``first``."""
    is_whole = value.ty.dtype.lanes == count
    return value if is_whole else tirx.Shuffle([value], [*range(first, first + count)])


def _as(dtype: Any, value: Expr) -> Expr:
    """Reinterpret a value as another type.

    A bool is cast instead, because it is a byte in memory but a bit in a register.
    """
    if value.ty.dtype == dtype:
        return value
    if tree.is_constant(value, 0):  # TVM's LLVM back end makes a reinterpreted 0 a null pointer
        return tree.zero(dtype)
    is_bool = any(str(side).startswith("bool") for side in (dtype, value.ty.dtype))
    return tirx.Cast(dtype, value) if is_bool else tirx.reinterpret(str(dtype), value)
