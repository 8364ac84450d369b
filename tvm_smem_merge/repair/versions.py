"""Makes TVM's software pipelines keep enough versions of each shared buffer.

If a buffer is written in one stage and read in the next, InjectSoftwarePipeline keeps two versions
only where the two regions overlap. It compares the regions of a single thread, so it can miss an
exchange between threads. Each write is therefore declared to cover its whole buffer.

A fill that ManifestSharedMemoryLocalStage splits in two does not declare that it reads its
registers, so TVM keeps one version of those however far ahead they are loaded. That read is added.
"""

from typing import Any

from tvm import ir, s_tir, tirx
from tvm.tirx import Stmt

from ..ir import blocks, tree


def with_whole_writes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Return the function with whole regions for the shared writes in its pipelined loops."""

    def widened(loop: tirx.For) -> Stmt:
        return _widened(loop) if blocks.STAGES in loop.annotations else loop

    return tree.mapped(func, (tirx.For, widened))


def _widened(stmt: Stmt) -> Stmt:
    """Widen the regions that TVM reads for each statement of a pipeline."""
    if isinstance(stmt, tirx.BufferStore) and tree.is_shared(stmt.buffer):
        stmt = _in_a_block(stmt)
    elif isinstance(stmt, s_tir.SBlockRealize) and isinstance(stmt.block.body, tirx.SeqStmt):
        # TVM takes such a block apart, and reads the regions of its statements.
        stmt = _with_block(stmt, body=_widened(stmt.block.body))
    if isinstance(stmt, s_tir.SBlockRealize):
        return _with_regions(stmt)
    children = tree.children(stmt)
    return tree.with_children(stmt, [*map(_widened, children)]) if children else stmt


def _with_regions(realize: Any) -> Stmt:
    """Return a block that fills shared memory with whole writes, and with all its local reads."""
    block = realize.block
    if not any(tree.is_shared(region.source) for region in block.writes):
        return realize
    inner = [buffer for each in tree.find_all(block, s_tir.SBlock) for buffer in each.alloc_buffers]
    inner += [allocation.buffer for allocation in tree.find_all(block, tirx.AllocBuffer)]
    declared = {*inner, *(region.source for region in block.reads)}
    missing = [
        buffer for buffer in _loaded(block.body) if tree.is_local(buffer) and buffer not in declared
    ]
    reads = [*block.reads, *map(_whole, missing)]
    return _with_block(realize, reads=reads, writes=[*map(_whole_if_shared, block.writes)])


def _loaded(stmt: Stmt) -> list[tirx.Buffer]:
    return [*dict.fromkeys(load.source for load in tree.find_all(stmt, ir.TensorLoad))]


def _in_a_block(store: tirx.BufferStore) -> Stmt:
    """Return a store in a block of its own, because only a block can declare regions."""
    block = s_tir.SBlock([], [*map(_whole, _loaded(store))], [_whole(store.buffer)], "", store)
    return s_tir.SBlockRealize([], True, block)


def _with_block(realize: Any, **fields: Any) -> Stmt:
    block = blocks.replaced(realize.block, **fields)
    return s_tir.SBlockRealize(realize.iter_values, realize.predicate, block, realize.span)


def _whole_if_shared(region: Any) -> Any:
    return _whole(region.source) if tree.is_shared(region.source) else region


def _whole(buffer: tirx.Buffer) -> Any:
    ranges = [ir.Range.from_min_extent(tree.zero(n.ty.dtype), n) for n in buffer.ty.shape]
    return tirx.BufferRegion(buffer, ranges)
