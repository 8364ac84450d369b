"""Leaves the unrolling of simple loops to the device's compiler, through a pragma.

A copy that TVM has unrolled cannot be remapped, and an unrolled kernel is slow to analyse.

ThreadSync compares the indices of an unrolled loop one by one, but takes a rolled loop to touch a
range. So it may add a barrier beside a rolled loop that it would not add beside the unrolled one.
A loop is therefore left rolled only where any number of barriers can go.
"""

from collections.abc import Iterator

from tvm import ir, tirx
from tvm.tirx import Stmt

from ...analysis.indices import IndexExprs
from ...analysis.outline import Block, IfStatement, LoopStatement
from ...analysis.ranges import Ranges
from ...analysis.uniformity import Uniformity
from ...analysis.walk import outline_of
from ...ir import effects, tree
from ...ir.tree import Path


def with_unrolling_deferred(kernel: Stmt, only_copies: bool) -> Stmt:
    """Return a kernel whose simple loops UnrollLoop will annotate for unrolling, but not unroll.

    With ``only_copies``, for back ends that drop the pragma, only loops that copy are deferred.
    """
    attributes = (attr.attr_key for attr in tree.find_all(kernel, tirx.AttrStmt))
    kinds = (loop.kind for loop in tree.find_all(kernel, tirx.For))
    if not any("unroll" in name for name in attributes) and tirx.ForKind.UNROLLED not in kinds:
        return kernel
    if not _steps_through_shared_memory(kernel):
        return kernel
    outline = outline_of(kernel)
    uniformity, ranges = Uniformity(IndexExprs(outline.definitions)), Ranges(outline.definitions)

    def loops_to_defer(block: Block) -> Iterator[Path]:
        if uniformity.may_part_threads(block):
            return
        for item in block.items:
            if not isinstance(item, IfStatement | LoopStatement):
                continue
            if isinstance(item, LoopStatement) and item.variable is not None:
                path = item.blocks[0].path[:-1]
                if _is_simple(tree.at(kernel, path), only_copies, ranges):
                    yield path
                    continue
            for inner in item.blocks if uniformity.is_uniform(item) else ():
                yield from loops_to_defer(inner)

    def deferred(loop: Stmt) -> list[Stmt]:
        return [tirx.AttrStmt(0, "pragma_unroll_explicit", 0, loop)]

    return tree.edited(kernel, [(path, deferred) for path in loops_to_defer(outline.body)])


def _is_simple(loop: Stmt, only_copies: bool, ranges: Ranges) -> bool:
    """Return whether a loop means the same to TVM's passes, whether or not it is unrolled."""
    loaded = [load.source for load in tree.find_all(loop, ir.TensorLoad)]
    stored = [store.buffer for store in tree.find_all(loop, tirx.BufferStore)]
    # A loop that both reads and writes shared memory may need barriers inside.
    if any(map(tree.is_shared, loaded)) == any(map(tree.is_shared, stored)):
        return False
    # A loop that uses one shared element throughout has nothing to gain, and may lose registers.
    if not _steps_through_shared_memory(loop):
        return False
    is_copy = any(map(tree.is_global, loaded + stored)) and not any(map(tree.is_local, stored))
    if only_copies and not is_copy:
        return False
    # An attribute, a shuffle or a call may need the constants that unrolling gives.
    if any(tree.find_all(loop, kind) for kind in (tirx.AttrStmt, tirx.Shuffle)):
        return False
    # TVM folds constants exactly, but may simplify the same arithmetic on a variable wrongly.
    counters = [inner.loop_var for inner in tree.find_all(loop, tirx.For)]
    return effects.is_pure(loop) and ranges.is_exact(loop, counters)


def _steps_through_shared_memory(loop: Stmt) -> bool:
    """Return whether an index into shared memory may depend on a statement's own loops."""
    loads = (load for load in tree.find_all(loop, ir.TensorLoad) if tree.is_shared(load.source))
    stores = (s for s in tree.find_all(loop, tirx.BufferStore) if tree.is_shared(s.buffer))
    indices = [*(load.indices[0] for load in loads), *(store.indices[0] for store in stores)]
    own = {inner.loop_var for inner in tree.find_all(loop, tirx.For)}
    own |= {binding.var for binding in tree.find_all(loop, tirx.Bind)}
    return any(var in own or tree.is_buffer(var) for var in tree.find_all(indices, ir.Var))
