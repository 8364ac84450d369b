"""Stages the operands of a converting copy in shared memory, so that they can be prefetched.

    b[i] = unpack(W[row, i // 8]) * S[row]        W_staged[j] = W[row, j]      a plain copy
                                                  b[i] = unpack(W_staged[i // 8]) * S[row]

Each thread then converts neighbouring elements, and stores them at once.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.ir.prim.expr import BinaryOpExpr
from tvm.tirx import Stmt
from tvm_ffi import StructuralKey

from ...analysis.points import Points
from ...analysis.table import Store
from ...errors import Unprovable
from ...ir import tree
from ...ir.sizes import element_bytes
from ...ir.tree import Path
from ...options import PIPELINE
from ..analyzed import AnalyzedKernel
from ..copies.emission import does_work
from ..copies.mappings import by_address, counter, rank
from ..copies.nests import Nest, as_conditional, masked_load
from ..copies.portability import portable
from ..copies.recognition import Copy, find_copies
from ..copies.widening import with_wide_stores
from ..costs import Cost
from ..memory.traffic import IDLE
from ..step import Goal, Proposal, Request, Step, Verdict
from ..validation import same_stores


class Operand(NamedTuple):
    """A ``load`` from global memory, the copy that stages it, and the load that replaces it."""

    load: ir.TensorLoad
    copy: Nest
    staged: ir.TensorLoad


class Staging(NamedTuple):
    """A converting copy, as a ``nest`` of scalars that any thread can run, and its operands."""

    copy: Copy
    nest: Nest
    operands: list[Operand]


def propose_staging(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Staging]]:
    """Offer to stage the operands of each converting copy in a loop that also reads the result."""
    if not request.options.allows(PIPELINE) or not kernel.memory.direct_copy:
        return
    in_loops = {fill.path for fill, _ in kernel.fills if kernel.consuming_loop(fill) is not None}

    def converts(store: Store) -> bool:
        return store.path in in_loops and masked_load(store.stmt.value) is None

    stores = (store for buffer in kernel.positions for store in kernel.table.stores.get(buffer, ()))
    if not any(map(converts, stores)):
        return
    free_position = len(kernel.positions)
    for copy in find_copies(kernel, converts):
        if not isinstance(copy, Copy) or copy.nest.load or copy.buffers[0] in request.fixed:
            continue
        try:
            change = _staging(kernel, copy)
        except Unprovable as reason:
            why = f"it converts its values, and its operands cannot be prefetched: {reason}"
            yield Proposal(copy.buffers, [Verdict(PIPELINE, False, why)], path=copy.stores[0].path)
            continue
        new = frozenset(range(free_position, free_position := free_position + len(change.operands)))
        names = " and ".join(operand.staged.source.name for operand in change.operands)
        size = sum(kernel.size(operand.staged.source) for operand in change.operands)
        yield Proposal(
            copy.buffers,
            [Verdict(PIPELINE, True, f"converted from operands that are prefetched into {names}")],
            change,
            Cost(bytes={copy.buffers[0]: size}),
            goal=Goal(PIPELINE, new),
            moves=[store.stmt for store in copy.stores],
            path=copy.stores[0].path,
        )


def _staging(kernel: AnalyzedKernel, copy: Copy) -> Staging:
    if not _follows_all_allocations(kernel, copy.root):
        raise Unprovable(
            "a shared buffer is allocated after the start of its loop", "operand-late-allocation"
        )
    nest = portable(kernel, copy.nest, copy.root)
    if nest.value.ty.dtype.lanes > 1:
        nest = nest.split(1, kernel.device.backend)
    loads = list(_data_loads(nest.value, ()))
    everywhere = Counter(map(StructuralKey, tree.find_all(nest.value, ir.TensorLoad)))
    alike = Counter((StructuralKey(load), StructuralKey(masks)) for load, masks in loads)
    operands, reason = [], ""
    for (load, masks), count in alike.items():
        try:
            if count < everywhere[load]:
                raise Unprovable(
                    "it loads the same element under different conditions", "operand-masks"
                )
            operands.append(_operand(kernel, nest, load.key, [*nest.predicates, *masks.key]))
        except Unprovable as why_not:
            reason = str(why_not)
    if not alike:
        raise Unprovable("it loads them only to compute conditions or indices", "operand-not-data")
    if not operands:
        raise Unprovable(reason)
    return Staging(copy, nest, operands)


def _last_allocation(kernel: AnalyzedKernel) -> Path:
    return max(path for allocation in kernel.outline.allocations for path in allocation.paths)


def _follows_all_allocations(kernel: AnalyzedKernel, root: Path) -> bool:
    """Return whether a buffer that is allocated after all others is in scope at ``root``."""
    last = _last_allocation(kernel)
    return last < root and tree.is_within(root, last[:-1])


def _data_loads(value: Expr, masks: tuple[Expr, ...]) -> Iterator[tuple[ir.TensorLoad, list[Expr]]]:
    """Yield the global loads that a value is computed from, each with the conditions around it."""
    if arms := as_conditional(value):
        condition, if_true, if_false = arms
        yield from _data_loads(if_true, (*masks, condition))
        yield from _data_loads(if_false, (*masks, tree.negated(condition)))
    elif isinstance(value, ir.TensorLoad):
        if tree.is_global(value.source):
            yield value, list(masks)
    elif isinstance(value, BinaryOpExpr | tirx.Cast | ir.Call):
        for operand in tree.operands(value):
            yield from _data_loads(operand, masks)


def _operand(
    kernel: AnalyzedKernel, nest: Nest, load: ir.TensorLoad, masks: Sequence[Expr]
) -> Operand:
    """Return the copy that stages each element of a load once, however many elements read it."""
    unit, points = element_bytes(load.source), Points(kernel.affine, nest.axes)
    if load.ty.dtype.lanes > 1 or not unit:
        raise Unprovable("its operands are vectors, or do not fill whole bytes", "operand-type")
    offsets, unknown = points.split(load.indices[0])
    addresses = np.where(points.where(nest.predicates), offsets - offsets.min(), IDLE)
    if _longest_run(addresses) * unit < min(kernel.memory.direct_sizes):
        raise Unprovable("their rows are too short for an async copy", "operand-short-rows")
    deciding = [*masks, *(term.part for term in unknown.terms)]
    inputs = [offsets, *(values for expr in deciding for values in points.inputs(expr))]
    for mapping in by_address(nest, addresses):
        if (firsts := mapping.without_repeats(nest, inputs)) is not None:
            break
    else:
        raise Unprovable("the elements that it reads do not form a tile", "operand-not-a-tile")
    name = f"{load.source.name}_staged"
    buffer = tree.declared(
        name, firsts.count, load.ty.dtype, nest.destination.source.ty.storage_scope
    )
    value: Expr = load
    for mask in reversed(masks):
        value = tirx.if_then_else(mask, value, tree.zero(load.ty.dtype))
    number = counter("member")
    copy = replace(
        nest, destination=tirx.BufferLoad(buffer, [0]), value=value, predicates=(), views=()
    )
    copy = firsts.member(copy, number).substituted({number: tree.ZERO})
    copy = replace(copy, destination=tirx.BufferLoad(buffer, [rank(copy.axes)]))
    return Operand(load, copy, tirx.BufferLoad(buffer, [firsts.slot(nest)]))


def _longest_run(addresses: Any) -> int:
    """Return how many consecutive elements are read, from the lowest on."""
    distinct = np.unique(addresses[addresses != IDLE])
    return int(np.argmax(np.append(np.diff(distinct) != 1, True))) + 1


def apply_staging(kernel: AnalyzedKernel, changes: Sequence[Staging]) -> Stmt:
    """Return the kernel with the new buffers, their copies, and the conversions from them."""
    new = [tirx.AllocBuffer(each.staged.source) for change in changes for each in change.operands]
    edits = [tree.replacing(store.path) for change in changes for store in change.copy.stores]
    edits += [(change.copy.root, partial(_staged, kernel, change)) for change in changes]
    edits.append((_last_allocation(kernel), lambda allocation: [allocation, *new]))
    return tree.edited(kernel.stmt, edits)


def _staged(kernel: AnalyzedKernel, change: Staging, rest: Stmt) -> list[Stmt]:
    staged = {StructuralKey(operand.load): operand.staged for operand in change.operands}

    def from_shared(load: ir.TensorLoad) -> Expr:
        return staged.get(StructuralKey(load), load)

    value = tree.mapped(change.nest.value, (ir.TensorLoad, from_shared))
    copies = [operand.copy.statement() for operand in change.operands]
    conversion = with_wide_stores(kernel, replace(change.nest, value=value))
    statements = [*copies, *conversion]
    return [rest, *statements] if does_work(kernel, rest) else statements


STAGING = Step("staging", propose_staging, apply_staging, same_stores)
