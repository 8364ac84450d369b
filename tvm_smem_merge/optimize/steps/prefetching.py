"""Turns a loop with async copies into a software pipeline, in which each buffer has stages.

    for stage in range(2):                    with three stages
        if stage < n: fill(stage)
        commit()
    for k in range(n):
        wait(1)                               the fills of iteration k have landed
        barrier()                             for all threads, and all are done with iteration k - 1
        if k + 2 < n: fill(k + 2)             into the stage of iteration k - 1
        commit()
        compute(k)
    wait(0)

That barrier is one of the loop's own, or else the planner's.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...ir import effects, tree
from ...ir.tree import Path
from ..analyzed import AnalyzedKernel
from ..copies import async_copies
from ..layout import Stages
from ..relayout import with_layouts
from .loop_bodies import Body, is_barrier, place_of, with_own_locals


class Pipeline(NamedTuple):
    """The loop at ``path`` fetches the buffers that get ``layouts``, ``stages - 1`` trips ahead.

    The variable ``stage`` selects a stage in each of them.
    """

    path: Path
    stages: int
    stage: Var
    layouts: dict[int, Stages]


def without_hints(kernel: Stmt) -> Stmt:
    """Remove the attributes that told the planner where each buffer is dead, and each stage."""

    def removed(attr: tirx.AttrStmt) -> Stmt:
        return attr.body if attr.attr_key in (effects.KILL, effects.KNOWN_VALUE) else attr

    return tree.mapped(kernel, (tirx.AttrStmt, removed))


def apply_pipelines(kernel: AnalyzedKernel, pipelines: Sequence[Pipeline]) -> Stmt:
    """Return the kernel with its loops pipelined, and its buffers grown into stages."""
    stmt = with_layouts(kernel, {i: new for each in pipelines for i, new in each.layouts.items()})
    return tree.edited(stmt, [_Builder(kernel, stmt, each).edit() for each in pipelines])


class _Builder:
    """Builds the pipeline of one loop, in a kernel whose buffers already have their stages."""

    def __init__(self, kernel: AnalyzedKernel, staged: Stmt, pipeline: Pipeline) -> None:
        self.kernel, self.pipeline, self.stage = kernel, pipeline, pipeline.stage
        loop = tree.at(staged, pipeline.path)
        assert isinstance(loop, tirx.For)
        self.loop, self.body = loop, Body.of(kernel, pipeline.path, pipeline.layouts)
        self.counter = tree.declared("last_stage", 1, "int32", "local")
        self.statements = tree.parts(loop.body)
        self.fills = self._prefetch()

    def edit(self) -> tuple[Path, tree.Edit]:
        """Return the edit that makes the pipeline. A pragma stays directly around its loop."""
        place = place_of(self.kernel, self.pipeline.path)
        assert place
        path = place[1].path
        top, rest, after = ([self.statements[i] for i in part] for part in self.body.rest())
        body = tree.replacing((*self.pipeline.path[len(path) :], 0), *self._iteration(top), *rest)
        epilogue = [async_copies.wait(), *([] if self._is_followed_by_barrier(path) else after)]
        return path, lambda old: [*self._prologue(), tree.edited(old, [body]), *epilogue]

    def _prefetch(self) -> Stmt:
        """Return the fills of one iteration, with the bindings and the locals that they need."""
        early = [self.statements[i] for i in self.body.needed_by(self.body.fills)]
        fills = tree.sequence(with_own_locals(self.kernel, early))
        return async_copies.map_annotations(
            fills, lambda annotation, nest: annotation._replace(is_prefetch=True).around(nest)
        )

    def _prologue(self) -> list[Stmt]:
        first, buffers = Var("first", self.loop.loop_var.ty), sorted(self.pipeline.layouts)
        start, count = (tirx.const(n, first.ty.dtype) for n in (0, self.pipeline.stages - 1))
        fetch = self._fetch(first, first < self.loop.extent, tree.cast(first, "int32"))
        return [
            *(tirx.AttrStmt(0, effects.KILL, i, tirx.Evaluate(0)) for i in buffers),
            tirx.For(first, start, count, tirx.ForKind.SERIAL, tree.sequence(fetch)),
            tirx.AllocBuffer(self.counter),
            tirx.BufferStore(self.counter, tirx.const(self.pipeline.stages - 1, "int32"), [0]),
        ]

    def _iteration(self, barrier: list[Stmt]) -> list[Stmt]:
        """Return the start of the loop's new body.

        A counter holds the last iteration's stage, as ``k % stages`` would take more instructions.
        """
        ahead, last = self.pipeline.stages - 1, tirx.BufferLoad(self.counter, [0])
        done = self.loop.loop_var - self.loop.min
        is_there = tirx.const(ahead, done.ty.dtype) < self.loop.extent - done
        are_fetched = tirx.const(ahead - 1, done.ty.dtype) < self.loop.extent - done
        body = [async_copies.wait(ahead - 1, self.fills, are_fetched), *barrier]
        body += self._fetch(done + ahead, is_there, last)
        body.append(
            tirx.BufferStore(self.counter, tirx.if_then_else(last < ahead, last + 1, 0), [0])
        )
        return [*body, *self._in_stage_of(done, last)]

    def _fetch(self, iteration: Expr, is_there: Expr, stage: Expr) -> list[Stmt]:
        """Return an iteration's fills and their commit. An empty group is committed too."""
        early = tree.substituted(self.fills, {self.loop.loop_var: self.loop.min + iteration})
        fills = tree.renewed(tree.sequence([*self._in_stage_of(iteration, stage), early]))
        return [tirx.IfThenElse(is_there, fills, None), async_copies.commit()]

    def _in_stage_of(self, iteration: Expr, stage: Expr) -> list[Stmt]:
        """Return the binding of an iteration's stage, with its value for the barrier planner."""
        known = tree.cast(iteration % self.pipeline.stages, "int32")
        hint = tirx.AttrStmt(self.stage, effects.KNOWN_VALUE, known, tirx.Evaluate(0))
        return [tirx.Bind(self.stage, stage), hint]

    def _is_followed_by_barrier(self, path: Path) -> bool:
        """Return whether a barrier after the loop would only repeat one that is there."""
        later = tree.parts(tree.at(self.kernel.stmt, path[:-1]))[path[-1] + 1 :]
        first = next(filter(self.body.why_barriers_matter, later), None)
        return first is not None and is_barrier(first)
