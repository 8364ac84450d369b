"""Makes TVM's software pipelines keep enough versions of each shared buffer.

If a buffer is written in one stage and read in the next, InjectSoftwarePipeline keeps two versions
only where the two regions overlap. It compares the regions of a single thread, so it can miss an
exchange between threads. Each region is therefore widened to that of the whole block of threads.

A fill that ManifestSharedMemoryLocalStage splits in two does not declare that it reads its
registers, so TVM keeps one version of those however far ahead they are loaded. That read is added.
"""

from functools import cached_property
from typing import Any

import tvm
from tvm import ir, s_tir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..ir import blocks, tree


def with_regions_of_all_threads(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Return the function with wider regions for the shared buffers in its pipelined loops."""
    widener = _Widener(func.body)

    def widened(loop: tirx.For) -> Stmt:
        return widener.statement(loop) if blocks.STAGES in loop.annotations else loop

    return tree.mapped(func, (tirx.For, widened))


class _Widener:
    def __init__(self, body: Stmt) -> None:
        self.body = body

    @cached_property
    def _analyzer(self) -> Any:
        """An analyzer that knows the range of each loop and each thread index."""
        analyzer = tvm.sym.Analyzer()
        ranges = [
            (each.loop_var, each.min, each.extent) for each in tree.find_all(self.body, tirx.For)
        ]
        for attr in filter(tree.is_kernel, tree.find_all(self.body, tirx.AttrStmt)):
            ranges.append((tree.thread_axis(attr)[1], tree.zero(attr.value.ty.dtype), attr.value))
        for var, first, extent in reversed(ranges):  # outer loops first
            analyzer.bind(var, ir.Range.from_min_extent(first, extent), allow_override=True)
        return analyzer

    def statement(self, stmt: Stmt) -> Stmt:
        """Widen the regions that TVM reads for each statement of a pipeline."""
        if isinstance(stmt, tirx.BufferStore):
            is_shared = any(map(tree.is_shared, (stmt.buffer, *_loaded(stmt))))
            return self._block(_in_a_block(stmt)) if is_shared else stmt
        if isinstance(stmt, s_tir.SBlockRealize):
            return self._block(stmt)
        children = tree.children(stmt)
        return tree.with_children(stmt, [*map(self.statement, children)]) if children else stmt

    def _block(self, realize: Any) -> Stmt:
        block = realize.block
        reads, writes = [*map(self._region, block.reads)], [*map(self._region, block.writes)]
        if any(tree.is_shared(region.source) for region in writes):
            reads += map(_whole, _undeclared_locals(block))
        # TVM takes a block of several statements apart, and reads the regions of those.
        body = self.statement(block.body) if isinstance(block.body, tirx.SeqStmt) else block.body
        block = blocks.replaced(block, reads=reads, writes=writes, body=body)
        return s_tir.SBlockRealize(realize.iter_values, realize.predicate, block, realize.span)

    def _region(self, region: Any) -> Any:
        if not tree.is_shared(buffer := region.source):
            return region
        return tirx.BufferRegion(buffer, [*map(self._range, region.region, buffer.ty.shape)])

    def _range(self, own: Any, size: Expr) -> Any:
        """Return a constant range that includes one thread's range in every thread."""
        bound, dtype = self._analyzer.const_int_bound, str(size.ty.dtype)
        if not isinstance(size, tirx.IntImm):
            return ir.Range(size)
        first = max(bound(own.min).min_value, 0)
        end = min(bound(own.min + own.extent).max_value, size.value)
        return ir.Range(tirx.const(min(first, end), dtype), tirx.const(end, dtype))


def _undeclared_locals(block: Any) -> list[Buffer]:
    """Return the locals from outside a block that it loads, but does not declare that it reads."""
    known = {region.source for region in block.reads}
    known.update(b for each in tree.find_all(block, s_tir.SBlock) for b in each.alloc_buffers)
    known.update(allocation.buffer for allocation in tree.find_all(block, tirx.AllocBuffer))
    return [
        buffer for buffer in _loaded(block.body) if tree.is_local(buffer) and buffer not in known
    ]


def _loaded(stmt: Stmt) -> list[Buffer]:
    return [*dict.fromkeys(load.source for load in tree.find_all(stmt, ir.TensorLoad))]


def _in_a_block(store: tirx.BufferStore) -> Stmt:
    """Return a store in a block of its own, because only a block can declare regions."""
    bare = s_tir.SBlock([], [], [], "", store)
    buffers = {buffer: buffer for buffer in (store.buffer, *_loaded(store))}
    reads, writes = s_tir.analysis.get_sblock_read_write_region(bare, buffers)
    return s_tir.SBlockRealize([], True, blocks.replaced(bare, reads=reads, writes=writes))


def _whole(buffer: Buffer) -> Any:
    return tirx.BufferRegion(buffer, [ir.Range(size) for size in buffer.ty.shape])
