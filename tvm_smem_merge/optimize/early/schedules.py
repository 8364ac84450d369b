"""Shortens or removes the software pipelines that a schedule asks TVM to build.

Only annotations change.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Var
from tvm.tirx import Buffer, Stmt

from ...ir import blocks, tree

_STAGES, _ORDER = blocks.STAGES, "software_pipeline_order"
_ASYNC = "software_pipeline_async_stages"
_OF_LOOPS = _STAGES, _ORDER, _ASYNC
DOUBLE_BUFFER = "double_buffer_scope"
_OF_BLOCKS = "tirx.manifest_shared_memory_local_stage", DOUBLE_BUFFER


class Shortened(NamedTuple):
    """A loop with a shorter pipeline, and a description of the cut for the report."""

    stmt: Stmt
    description: str


class _Pipeline(NamedTuple):
    """Each statement's stage and place in the order, and the stages that are asynchronous."""

    stages: list[int]
    order: list[int]
    asynchronous: set[int]

    @classmethod
    def of(cls, loop: tirx.For) -> "_Pipeline":
        """Read a loop's annotations."""
        stages, order, asynchronous = (
            [*map(int, loop.annotations.get(key, ()))] for key in _OF_LOOPS
        )
        return cls(stages, order, set(asynchronous))

    @property
    def annotations(self) -> dict[str, list[int]]:
        """The annotations that a change of stages affects."""
        return {_STAGES: self.stages, _ASYNC: sorted(self.asynchronous)}

    @property
    def length(self) -> int:
        return max(self.stages) + 1

    def one_shorter(self) -> "_Pipeline | None":
        """Narrow the widest gap between stages, or return None if no pipeline would be left.

        A narrower gap keeps every dependence that the wider one kept, unless it joins two stages.
        """
        gaps = [
            (late - early, late)
            for early, late in pairwise(sorted(set(self.stages)))
            if late - early > 1 or self._may_join(early, late)
        ]
        if self.length <= 2 or not gaps:
            return None
        _, first_moved = max(gaps)
        moved = {stage: stage - (stage >= first_moved) for stage in self.stages}
        asynchronous = {moved[stage] for stage in self.asynchronous if stage in moved}
        return _Pipeline([moved[stage] for stage in self.stages], self.order, asynchronous)

    def _may_join(self, early: int, late: int) -> bool:
        """Return whether two stages are synchronous, and joined would run in the source's order.

        TVM checks that a read stays after a write, but not that a write stays after a read.
        """
        pairs = combinations(zip(self.stages, self.order, strict=False), 2)
        return self.asynchronous.isdisjoint((early, late)) and all(
            place < later_place
            for (stage, place), (later_stage, later_place) in pairs
            if (stage, later_stage) == (early, late)
        )


def pipelined_loops(stmt: Stmt) -> list[tirx.For]:
    """Return the outermost loops with software pipelines, if they fill shared buffers."""
    annotated = _annotated_loops(stmt)
    # An outer loop's annotations number the statements that an inner pipeline expands to, so
    # changing the inner pipeline would invalidate them.
    inner = {each.loop_var for loop in annotated for each in tree.find_all(loop.body, tirx.For)}
    filling = [loop for loop in annotated if filled_by(loop)]
    # The annotations of an inner pipeline's shared buffers must stay too, so its outer one is left.
    nested = {loop.loop_var for loop in filling} & inner
    return [
        loop
        for loop in filling
        if nested.isdisjoint(each.loop_var for each in tree.find_all(loop, tirx.For))
    ]


def filled_by(stmt: Stmt) -> set[str]:
    """Return the names of the shared buffers that a statement writes."""
    return {buffer.name for buffer in _filled(stmt)}


def _filled(stmt: Stmt) -> set[Buffer]:
    written = [store.buffer for store in tree.find_all(stmt, tirx.BufferStore)]
    inner = tree.find_all(stmt, s_tir.SBlock)
    written += (region.source for block in inner for region in block.writes)
    return set(filter(tree.is_shared, written))


def unpipelined(stmt: Stmt) -> tuple[Stmt, list[set[str]]]:
    """Return the schedule without its pipelines through registers, and what they filled.

    The buffers' names are given for each kernel in order, as different kernels may repeat them.
    """
    loops = [loop for loop in pipelined_loops(stmt) if _ASYNC not in loop.annotations]
    plain = with_loops(stmt, {loop.loop_var: _plain(loop) for loop in loops})
    filled = {loop.loop_var: filled_by(loop) for loop in loops}
    own_loops = (tree.find_all(kernel, tirx.For) for kernel in _kernels(stmt))
    return plain, [
        {name for each in own for name in filled.get(each.loop_var, ())} for own in own_loops
    ]


def _kernels(stmt: Stmt) -> Iterator[Stmt]:
    """Yield the outermost statements of a schedule that bind threads."""
    if tree.is_kernel(stmt) or (isinstance(stmt, tirx.For) and stmt.thread_binding is not None):
        yield stmt
    else:
        for child in (
            [stmt.block.body] if isinstance(stmt, s_tir.SBlockRealize) else tree.children(stmt)
        ):
            yield from _kernels(child)


def removed(loop: tirx.For) -> Shortened:
    """Return a loop without its pipeline."""
    return Shortened(_plain(loop), _cut(loop, 1))


def shortened(loop: tirx.For) -> Iterator[Shortened]:
    """Yield a loop with ever fewer stages in its pipeline, down to two."""
    pipeline = _Pipeline.of(loop)
    while shorter := pipeline.one_shorter():
        pipeline = shorter
        new = _with(loop, loop.body, {**loop.annotations, **pipeline.annotations})
        yield Shortened(new, _cut(loop, pipeline.length))


def _cut(loop: tirx.For, length: int) -> str:
    return f"its pipeline is cut from {_Pipeline.of(loop).length} stages to {length}"


def most_versions(stmt: Stmt) -> dict[str, int]:
    """Return a bound on the versions that pipelines keep of each shared buffer that they fill."""
    versions: dict[str, int] = {}
    for loop in _annotated_loops(stmt):
        for name in filled_by(loop):
            versions[name] = versions.get(name, 1) * max(2, _Pipeline.of(loop).length)
    return versions


def _annotated_loops(stmt: Stmt) -> list[tirx.For]:
    return [loop for loop in tree.find_all(stmt, tirx.For) if _STAGES in loop.annotations]


def _plain(loop: tirx.For) -> Stmt:
    def plain_block(block: Any) -> Stmt:
        return blocks.replaced(block, annotations=_without(block.annotations, _OF_BLOCKS))

    body = tree.mapped(loop.body, (s_tir.SBlock, plain_block))
    return _with(loop, body, _without(loop.annotations, _OF_LOOPS))


def _with(loop: tirx.For, body: Stmt, annotations: Any) -> Stmt:
    header = loop.loop_var, loop.min, loop.extent, loop.kind
    return tirx.For(*header, body, loop.thread_binding, annotations, loop.step, loop.span)


def with_loops(stmt: Stmt, new: Mapping[Var, Stmt]) -> Stmt:
    """Put other statements in place of the loops over some variables."""
    return tree.mapped(stmt, (tirx.For, lambda loop: new.get(loop.loop_var, loop)))


def _without(annotations: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in annotations.items() if key not in keys}
