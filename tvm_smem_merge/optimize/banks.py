"""``avoid_bank_conflicts``: moves a shared buffer's elements, by changing every index into it.

a[tx * 32 + i]    becomes    a[tx * 32 + (i ^ tx)]    or, padded,    a[tx * 33 + i]
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..ir import effects, tree
from ..ir.dtypes import whole_bytes
from ..ir.pointers import in_place_of, resolve
from .analyzed import AnalyzedKernel
from .layouts import Layout
from .protocol import Cost, Optimization, Proposal, Request

Relayout = tuple[Buffer, Layout]


def _proposals(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Relayout]]:
    for buffer, position in kernel.positions.items():
        if request.options.avoid_bank_conflicts or position in request.needs_layout:
            layout, wavefronts, reason = kernel.best_layout(buffer, position not in request.fixed)
            if layout is None:
                yield Proposal([position], reason)
                continue
            size, saved = kernel.size(buffer), kernel.count(buffer).actual - wavefronts.actual
            cost = Cost(wavefronts=-saved, bytes=layout.size(size) - size)
            yield Proposal([position], str(layout), (buffer, layout), cost)


def _apply(kernel: AnalyzedKernel, changes: Sequence[Relayout]) -> Stmt:
    layouts: dict[Buffer, Layout] = {}
    resized: dict[Buffer, Buffer] = {}
    for root, layout in changes:
        size = layout.size(kernel.size(root))
        for buffer in (root, *kernel.outline.allocations[kernel.positions[root]].views):
            layouts[buffer], count, kind = layout, -(-size // _unit(buffer)), buffer.ty
            # Banks hold words, so the buffer must start on one.
            asked = 1 if kind.data_alignment == effects.STOCK_ALIGNMENT else kind.data_alignment
            alignment = max(asked, kernel.memory.word)
            shape = count, kind.dtype, kind.storage_scope
            resized[buffer] = tree.declared(buffer.name, *shape, alignment)
    moves = {buffer: partial(_element, buffer, layout) for buffer, layout in layouts.items()}
    stmt = tvm_ffi.structural_map(kernel.stmt, (ir.Call, partial(_by_element, layouts)))
    return tree.substituted(tree.reindexed(stmt, moves), resized)


AVOID_BANK_CONFLICTS = Optimization("avoid_bank_conflicts", _proposals, _apply)


def _unit(buffer: Buffer) -> int:
    return whole_bytes(buffer.ty.dtype.dtype) or 1


def _element(buffer: Buffer, layout: Layout, index: Expr) -> ir.TensorLoad:
    unit, lanes = _unit(buffer), index.ty.dtype.lanes
    if not isinstance(index, tirx.Ramp):
        return tirx.BufferLoad(buffer, [layout.moved(index, unit)])
    if tree.is_constant(stride := index.stride, 1):
        # In whole vectors, so that TVM can still see that the access is aligned.
        first = layout.moved(index.base // lanes, unit * lanes) * lanes
    else:
        first, stride = layout.moved(index.base, unit), layout.moved(stride, unit)
    return tirx.BufferLoad(buffer, [tirx.Ramp(first, stride, lanes)])


def _by_element(layouts: Mapping[Buffer, Layout], call: ir.Call) -> Expr:
    """Give an instruction its new stride, and the address of the first element that it uses."""
    name, args = effects.name_of(call), tree.listed(call.args)
    found = {i: p for i, arg in enumerate(args) if (p := resolve(arg, layouts.__contains__))}
    if not found or resolve(call, layouts.__contains__):
        return call
    ((at, pointer),) = found.items()
    buffer, index = pointer.base, pointer.element_index
    assert tree.is_buffer(buffer) and index is not None
    operand = effects.operand_at(at, name, args, _unit(buffer))
    if operand.skip is not None:
        index, args[operand.skip] = index + args[operand.skip], tree.ZERO
    if operand.stride is not None:
        args[operand.stride] = layouts[buffer].moved(args[operand.stride], _unit(buffer))
    args[at] = in_place_of(args[at], tirx.BufferLoad(buffer, [index]))
    return ir.Call(call.op, args, attrs=call.attrs, span=call.span, ret_ty=call.ty)
