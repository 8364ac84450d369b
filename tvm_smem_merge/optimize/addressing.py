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

IndexMap = Callable[[Expr, int], Expr]
"""Gives a new index or distance, from the old one and the bytes in the elements that it counts."""


def _unchanged(distance: Expr, _: int) -> Expr:
    return distance


class Relocation(NamedTuple):
    """Maps an access's first index, the distance between its rows, and that between its lanes."""

    first: IndexMap
    pitch: IndexMap = _unchanged
    lane_step: IndexMap = _unchanged


def relocated(stmt: Stmt, maps: Mapping[Buffer, Relocation]) -> Stmt:
    """Return a statement with every access to some buffers moved.

    A vector, or a row of a fragment, moves with its first element.
    """
    moves = {buffer: partial(_element, buffer, new) for buffer, new in maps.items()}
    stmt = tree.mapped(stmt, (ir.Call, partial(_by_element, maps)))
    return tree.reindexed(stmt, moves)


def names_of(allocation: Allocation) -> list[Buffer]:
    """Return a shared buffer and its views."""
    return [allocation.buffer, *allocation.views]


def resized(
    allocation: Allocation, size: int, alignment: int | None = None
) -> dict[Buffer, Buffer]:
    """Return a buffer of ``size`` bytes to replace a shared buffer, and one for each of its views.

    They are aligned at least to ``alignment``, which by default is the allocation's.
    """
    least = alignment or allocation.alignment
    return {buffer: _resized(buffer, size, least) for buffer in names_of(allocation)}


def _resized(buffer: Buffer, size: int, alignment: int) -> Buffer:
    kind = buffer.ty
    asked = 1 if kind.data_alignment == effects.STOCK_ALIGNMENT else kind.data_alignment
    count = -(-size // _unit(buffer))
    return tree.declared(buffer.name, count, kind.dtype, kind.storage_scope, max(asked, alignment))


def _unit(buffer: Buffer) -> int:
    return whole_bytes(buffer.ty.dtype.dtype) or 1


def _element(buffer: Buffer, relocation: Relocation, index: Expr) -> ir.TensorLoad:
    unit = _unit(buffer)
    if not isinstance(index, tirx.Ramp):
        return tirx.BufferLoad(buffer, [relocation.first(index, unit)])
    first = relocation.first(index.base, unit)
    stride = relocation.lane_step(index.stride, unit)
    lanes = tirx.Ramp(first, tree.cast(stride, first.ty.dtype), index.ty.dtype.lanes)
    return tirx.BufferLoad(buffer, [lanes])


def _by_element(maps: Mapping[Buffer, Relocation], call: ir.Call) -> Expr:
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
        args[operand.stride] = maps[buffer].pitch(args[operand.stride], _unit(buffer))
    args[at] = in_place_of(args[at], tirx.BufferLoad(buffer, [index]))
    return ir.Call(call.op, args, attrs=call.attrs, span=call.span, ret_ty=call.ty)
