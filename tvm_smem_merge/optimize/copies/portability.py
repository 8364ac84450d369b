"""Frees a copy of the values that are private to a thread, so that any thread can do any element.

row = T.bind(Ids[tx // 8])             this differs between threads, so its value is written out
a[tx] = A[row, start[0] + tx % 8]      start[0] is the same in all threads, so it stays
"""

from tvm import tirx
from tvm.ir import Var

from ...analysis.outline import LoopStatement
from ...analysis.table import Span
from ...errors import Unprovable
from ...ir import tree
from ...ir.tree import Path
from ...planner.model import Barrier
from ..analyzed import AnalyzedKernel
from .nests import Nest


def portable(kernel: AnalyzedKernel, nest: Nest, root: Path) -> Nest:
    """Return a nest in terms of its axes and of uniform values, or raise ``Unprovable``."""
    invariance = kernel.invariance
    if root not in kernel.run_by_all:
        raise Unprovable("not all threads are sure to run it together", "remap-divergent")
    exprs = invariance.expanded(
        nest.expressions, root, lambda var, _: not invariance.is_uniform(var)
    )
    kernel.dependences.require_commute(exprs, Span.of(root))
    axes = {axis.variable for axis in nest.axes}
    own = axes | {let.var for let in tree.find_all(exprs, tirx.Let)}
    for var in dict.fromkeys(tree.find_all(exprs, Var)):
        is_memory = tree.is_buffer(var) and not tree.is_local(var)
        if var not in own and not is_memory and not invariance.is_uniform(var):
            raise Unprovable(
                f"it uses {var.name}, which may differ between threads", "remap-private-value"
            )
    if not kernel.ranges.is_exact(exprs, axes):
        raise Unprovable(
            "it computes on thread indices with arithmetic that wraps or rounds",
            "remap-inexact-index",
        )
    result = nest.with_expressions(exprs)
    _require_orderable(kernel, result, root)
    _require_no_handover(kernel, root)
    return result


def _require_no_handover(kernel: AnalyzedKernel, root: Path) -> None:
    """Check that a barrier lies between a copy and each wait for, or signal to, another block.

    A warp may wait for, or publish, only its own part of the copy.
    """
    syncs = [
        path
        for path in kernel.table.external_syncs
        if not _is_waited_for_by_all(kernel, path, root)
    ]
    if not syncs:
        return
    block, _ = kernel.run_by_all[root]
    loops = (item for item in kernel.outline.body.walk() if isinstance(item, LoopStatement))
    outermost = next((loop.path for loop in loops if tree.is_within(root, loop.path)), root)
    barriers = [
        path
        for path, (its_block, item) in kernel.run_by_all.items()
        if item.event == Barrier() and tree.is_within(block.path, its_block.path)
    ]
    # A pipeline may start the copy before its loop, and so before the barriers in that loop.
    first = max((path for path in barriers if path < outermost), default=())
    later = [] if kernel.table.jump_scopes else [path for path in barriers if path > root]
    for span in (Span(first, outermost), Span(root, min(later, default=()))):
        if span.holds_any(syncs):
            raise Unprovable(
                "a thread may wait for, or signal, another block for its own part alone",
                "remap-handover",
            )


def _is_waited_for_by_all(kernel: AnalyzedKernel, path: Path, root: Path) -> bool:
    """Return whether the statement at ``path`` is a loop that all threads leave together."""
    loop = tree.at(kernel.stmt, path)
    if not isinstance(loop, tirx.While):
        return False
    return tree.is_within(root, path) or kernel.invariance.is_uniform(loop.condition)


def _require_orderable(kernel: AnalyzedKernel, nest: Nest, root: Path) -> None:
    """Check that barriers can order the nest's accesses, once other threads make them."""
    for position in kernel.shared_buffers_in([nest.destination, *nest.expressions]):
        allocation = kernel.outline.allocations[position]
        if allocation.pinned or allocation.volatile:
            raise Unprovable(
                f"{allocation.buffer.name} is volatile, or its pointer escapes",
                "remap-escaping-buffer",
            )
        if position in kernel.copied_asynchronously:
            raise Unprovable(
                f"asynchronous copies fill {allocation.buffer.name}", "remap-async-buffer"
            )
    buffer, (block, _) = kernel.table.root(nest.destination.source), kernel.run_by_all[root]
    if not tree.is_global(buffer):
        return
    # The planner orders only shared memory, so the writes to a tensor must need no order.
    if not kernel.overlap.is_only_written(block, buffer):
        raise Unprovable(
            f"the kernel may use the same elements of {buffer.name} elsewhere",
            "remap-tensor-reused",
        )
    writes = kernel.table.of(buffer)
    loops = [path for path, _ in writes[0].scope.loops if tree.is_within(block.path, path)]
    is_ordered = not loops or kernel.has_barrier_beside(root)
    if not is_ordered and not kernel.overlap.are_disjoint([(each, loops[0]) for each in writes]):
        raise Unprovable(
            f"another iteration may write the same elements of {buffer.name}",
            "remap-tensor-rewritten",
        )
