"""Applies layouts to shared buffers, by changing every index and pointer into them."""

from collections.abc import Mapping
from functools import partial

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..analysis.affine import AffineAnalysis
from ..ir import effects, tree
from ..ir.dtypes import whole_bytes
from ..ir.pointers import in_place_of, resolve
from .analyzed import AnalyzedKernel
from .layout import Part


def with_layouts(kernel: AnalyzedKernel, layouts: Mapping[int, Part]) -> Stmt:
    """Return the kernel with a new layout for the shared buffers at some positions.

    Each is replaced by a buffer of the new size, and so are its views. Every statement keeps its
    path. A vector, or a row of a fragment, moves with its first element.
    """
    by_name, resized = dict[Buffer, Part](), dict[Buffer, Buffer]()
    for position, layout in layouts.items():
        allocation = kernel.outline.allocations[position]
        size = layout.size(kernel.size(allocation.buffer))
        # Banks hold words, so the buffer must start on one.
        alignment = max(allocation.alignment, kernel.memory.word)
        for name in (allocation.buffer, *allocation.views):
            by_name[name], resized[name] = layout, _resized(name, size, alignment)
    stmt = tree.mapped(kernel.stmt, (ir.Call, partial(_by_element, kernel.affine, by_name)))
    moves = {name: partial(_element, kernel.affine, name, new) for name, new in by_name.items()}
    return tree.substituted(tree.reindexed(stmt, moves), resized)


def _resized(buffer: Buffer, size: int, alignment: int) -> Buffer:
    kind = buffer.ty
    asked = 1 if kind.data_alignment == effects.STOCK_ALIGNMENT else kind.data_alignment
    count = -(-size // _unit(buffer))
    return tree.declared(buffer.name, count, kind.dtype, kind.storage_scope, max(asked, alignment))


def _unit(buffer: Buffer) -> int:
    return whole_bytes(buffer.ty.dtype.dtype) or 1


def _element(affine: AffineAnalysis, buffer: Buffer, layout: Part, index: Expr) -> ir.TensorLoad:
    unit = _unit(buffer)
    if not isinstance(index, tirx.Ramp):
        return tirx.BufferLoad(buffer, [layout.index(affine, index, unit)])
    first = layout.index(affine, index.base, unit)
    stride = tree.cast(layout.lane_stride(affine, index.stride, unit), first.ty.dtype)
    return tirx.BufferLoad(buffer, [tirx.Ramp(first, stride, index.ty.dtype.lanes)])


def _by_element(affine: AffineAnalysis, layouts: Mapping[Buffer, Part], call: ir.Call) -> Expr:
    """Give an instruction its new stride, and the address of the first element that it uses."""
    name, args = effects.name_of(call), list(call.args)
    found = {i: p for i, arg in enumerate(args) if (p := resolve(arg, layouts.__contains__))}
    if not found or resolve(call, layouts.__contains__):
        return call
    ((at, pointer),) = found.items()
    buffer, index = pointer.base, pointer.element_index
    assert tree.is_buffer(buffer) and index is not None
    operand = effects.operand_at(at, name, args, _unit(buffer))
    if operand.skip is not None:
        index, args[operand.skip] = index + args[operand.skip], tree.ZERO
    if (stride := operand.stride) is not None:
        args[stride] = layouts[buffer].row_stride(affine, args[stride], _unit(buffer))
    args[at] = in_place_of(args[at], tirx.BufferLoad(buffer, [index]))
    return ir.Call(call.op, args, attrs=call.attrs, span=call.span, ret_ty=call.ty)
