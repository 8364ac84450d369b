"""Turns a loop with direct copies into a pipeline, in which each buffer is a ring of stages.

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

The loop's own barriers stay only where they still separate something.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..analysis.outline import Block, LoopStatement
from ..analysis.stability import is_stable, stored
from ..ir import effects, tree
from ..ir.tree import Path
from ..planner import model
from . import addressing
from .analyzed import AnalyzedKernel
from .copies import instructions, lds
from .protocol import sites_for

_BEFORE, _AFTER = "before the loop", "after the loop"


class Pipeline(NamedTuple):
    """The loop over ``variable`` fetches some buffers ``stages - 1`` iterations ahead.

    A ring has ``slots``, which are fewer than the stages if the iterations are.
    """

    variable: Var
    buffers: frozenset[int]
    stages: int
    slots: int


class Body(NamedTuple):
    """A loop's statements. By their positions, ``fills`` write its rings, and ``early`` are those
    with the bindings that they need. ``events`` are barriers, commits and waits."""

    statements: Sequence[Stmt]
    fills: list[int]
    early: list[int]
    events: dict[int, effects.Event]

    @classmethod
    def of(cls, kernel: AnalyzedKernel, loop: tirx.For, path: Path, rings: Collection[int]) -> Body:
        statements, fills = tree.parts(loop.body), set[int]()
        for position in rings:
            accesses = kernel.table.of(kernel.outline.allocations[position].buffer)
            fills |= {a.path[len(path) + 1] if statements[1:] else 0 for a in accesses if a.writes}
        early, used = list[int](), set[Var]()
        for position, stmt in reversed([*enumerate(statements)]):
            if position in fills or not used.isdisjoint(_defined_by(stmt)):
                early.insert(0, position)
                used.update(tree.find_all(stmt, ir.Var))
        events = {i: each[0] for i, stmt in enumerate(statements) if (each := _events(stmt))}
        return cls(statements, sorted(fills), early, events)


def place_of(kernel: AnalyzedKernel, variable: Var) -> tuple[Block, LoopStatement] | None:
    """Return a loop and the block that it is in, if the whole block of threads comes to it."""
    loops = ((block, item) for block, item in kernel.run_by_all if isinstance(item, LoopStatement))
    found = [
        each
        for each in loops
        if each[1].variable is not None and each[1].variable.same_as(variable)
    ]
    return found[0] if len(found) == 1 else None


def slots(loop: tirx.For, stages: int) -> int:
    """Return how many stages are ever filled."""
    return min(stages, loop.extent.value) if isinstance(loop.extent, tirx.IntImm) else stages


def growth(kernel: AnalyzedKernel, pipeline: Pipeline, position: int) -> int:
    """Return the bytes that a buffer gains as a ring."""
    return (pipeline.slots - 1) * _pitch(kernel, position)


def is_nothing(stmt: Stmt) -> bool:
    """Return whether a statement only stands where another was removed."""
    return isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm)


def pipelined(kernel: AnalyzedKernel, pipelines: Sequence[Pipeline]) -> Stmt:
    """Return the kernel with its loops pipelined, and its buffers grown into rings."""
    edits, resized = [], dict[Buffer, Buffer]()
    for pipeline in pipelines:
        edits.append(_Builder(kernel, pipeline).edit())
        for position in pipeline.buffers:
            allocation = kernel.outline.allocations[position]
            size = kernel.size(allocation.buffer) + growth(kernel, pipeline, position)
            for buffer in addressing.names_of(allocation):
                resized[buffer] = addressing.resized(buffer, size, allocation.alignment)
    return tree.substituted(tree.edited(kernel.stmt, edits), resized)


def _pitch(kernel: AnalyzedKernel, position: int) -> int:
    """Each stage is aligned as the buffer was."""
    allocation = kernel.outline.allocations[position]
    size = kernel.size(allocation.buffer)
    return size + -size % math.lcm(allocation.alignment, kernel.memory.widest)


def _defined_by(stmt: Stmt) -> list[Var]:
    if isinstance(stmt, tirx.DeclBuffer | tirx.AllocBuffer):
        return [stmt.buffer]
    return [stmt.var] if isinstance(stmt, tirx.Bind) else []


def _events(stmt: Stmt) -> list[effects.Event]:
    if not isinstance(stmt, tirx.Evaluate) or not isinstance(call := stmt.value, ir.Call):
        return []
    control = effects.control_effects(effects.name_of(call), list(call.args))
    return [each for each in control if not isinstance(each, str)]


class _Builder:
    def __init__(self, kernel: AnalyzedKernel, pipeline: Pipeline) -> None:
        self.kernel, self.pipeline = kernel, pipeline
        place = place_of(kernel, pipeline.variable)
        assert place
        self.block, self.item = place
        self.path = self.item.blocks[0].path[:-1]
        loop = tree.at(kernel.stmt, self.path)
        assert isinstance(loop, tirx.For)
        self.loop, self.body = loop, Body.of(kernel, loop, self.path, pipeline.buffers)
        self.allocations = [kernel.outline.allocations[i] for i in sorted(pipeline.buffers)]
        self.rings = {each.buffer for each in self.allocations}
        self.stage = Var("stage", ir.PrimType("int32"))
        self.counter = tree.declared("last_stage", 1, "int32", "local")
        self.statements = tree.parts(self._in_stage(loop.body))
        # One of the two named places, or a position in the body.
        self.sites = {site[0] for site in sites_for(self._ordering()) if isinstance(site, tuple)}

    def edit(self) -> tuple[Path, tree.Edit]:
        """An unrolling pragma stays directly around its loop."""
        inner = self.path[len(self.item.path) :]
        body = tree.replacing((*inner, 0), *self._iteration())
        before, after = self._prologue(), [instructions.wait(0), *self._barrier(_AFTER)]
        return self.item.path, lambda old: [*before, tree.edited(old, [body]), *after]

    def _prologue(self) -> list[Stmt]:
        first, buffers = Var("first", self.loop.loop_var.ty), sorted(self.pipeline.buffers)
        start, count = (tirx.const(n, first.ty.dtype) for n in (0, self.pipeline.stages - 1))
        fetch = self._fetch(first, first < self.loop.extent, tree.cast(first, "int32"))
        return [
            *(tirx.AttrStmt(0, effects.KILL, i, tirx.Evaluate(0)) for i in buffers),
            *self._barrier(_BEFORE),
            tirx.For(first, start, count, tirx.ForKind.SERIAL, tree.sequence(fetch)),
            tirx.AllocBuffer(self.counter),
            tirx.BufferStore(self.counter, tirx.const(self.pipeline.stages - 1, "int32"), [0]),
        ]

    def _iteration(self) -> list[Stmt]:
        """A counter has the last iteration's stage, as a remainder would take more instructions."""
        ahead, last = self.pipeline.stages - 1, tirx.BufferLoad(self.counter, [0])
        done = self.loop.loop_var - self.loop.min
        is_there = tirx.const(ahead, done.ty.dtype) < self.loop.extent - done
        wait = instructions.wait(ahead - 1)
        if self.kernel.memory.lands_by_lane:
            fills = tree.sequence([self.statements[i] for i in self.body.early])
            are_fetched = tirx.const(ahead - 1, done.ty.dtype) < self.loop.extent - done
            wait = lds.counted(wait, ahead - 1, fills, are_fetched)
        body = [wait, tree.barrier()]
        body += self._fetch(done + ahead, is_there, last)
        body.append(tirx.Bind(self.stage, tirx.if_then_else(last < ahead, last + 1, 0)))
        body.append(tirx.BufferStore(self.counter, self.stage, [0]))
        for position, stmt in enumerate(self.statements):
            if position in self.body.events:
                body += self._barrier(position)
            elif position not in self.body.fills:
                body.append(stmt)
        return body

    def _fetch(self, iteration: Expr, is_there: Expr, stage: Expr) -> list[Stmt]:
        """A group is committed even if it is empty, so that waits can count groups."""
        early = tree.sequence([self.statements[i] for i in self.body.early])
        early = tree.substituted(early, {self.loop.loop_var: self.loop.min + iteration})
        fills = tree.renewed(tree.sequence([tirx.Bind(self.stage, stage), early]))
        return [tirx.IfThenElse(is_there, fills, None), instructions.commit()]

    def _barrier(self, site: Hashable) -> list[Stmt]:
        return [tree.barrier()] * (site in self.sites)

    def _in_stage(self, stmt: Stmt) -> Stmt:
        def shifted(pitch: int, index: Expr, unit: int) -> Expr:
            return self.kernel.sums.of(index).expr(self.stage * (pitch // unit))

        maps: dict[Buffer, addressing.Mapped] = {}
        for position, allocation in zip(
            sorted(self.pipeline.buffers), self.allocations, strict=True
        ):
            mapped = addressing.Mapped(partial(shifted, _pitch(self.kernel, position)))
            maps |= dict.fromkeys(addressing.names_of(allocation), mapped)
        return addressing.relocated(stmt, maps)

    def _ordering(self) -> model.Ordering:
        """The loop is written out once round the ring. Each stage has a token for its fill and one
        for its reads. So has each stretch between two of the old barriers, and what follows."""
        stages, body, table = self.pipeline.stages, self.body, self.kernel.table
        barriers = [i for i, event in body.events.items() if event == model.Barrier()]
        stretches = range(2 * stages, 2 * stages + len(barriers) + 1)
        following = stretches.stop
        readers = {
            a.path[len(self.path) + 1]
            for ring in self.rings
            for a in table.of(ring)
            if not a.writes
        }

        def fill(stage: int) -> list[model.Node]:
            return [model.Use(copies=frozenset([stage % stages])), model.Commit()]

        rest = [i for i in range(len(body.statements)) if i not in body.fills]
        is_seen = {
            i: i not in body.events and not self._is_private(body.statements[i]) for i in rest
        }
        nodes: list[model.Node] = []
        for stage in range(stages):
            nodes += [model.Wait(stages - 2), model.Barrier(), *fill(stage - 1)]
            for i in rest:
                tokens = [stages + stage] * (i in readers)
                tokens += [stretches[sum(each < i for each in barriers)]] * is_seen[i]
                use = model.Use(frozenset(tokens))
                if i in barriers or (tokens and use != nodes[-1]):
                    nodes.append(model.BarrierSite((i, stage)) if i in barriers else use)
            nodes.append(model.Exit("break", everyone=False))
        whole: list[model.Node] = [model.BarrierSite((_BEFORE, 0))]
        whole += [node for stage in range(stages - 1) for node in fill(stage)]
        whole += [model.Loop(tuple(nodes)), model.Wait(0), model.BarrierSite((_AFTER, 0))]
        whole += [model.Barrier()] * self._is_followed_by_barrier()
        whole += [model.Use(frozenset([following]))]
        pairs = {pair for s in range(stages) for pair in ((s, stages + s), (stages + s, s))}
        pairs |= {(a, b) for a in stretches for b in stretches if a != b}
        pairs |= {(each, following) for each in stretches[:-1]}
        return model.Ordering(self._surrounded(tuple(whole)), following + 1, frozenset(pairs))

    def _surrounded(self, nodes: model.Body) -> model.Body:
        """In an outer loop, the next prologue follows the last iteration."""
        if len(self.kernel.table.of(self.allocations[0].buffer)[0].scope.loops[0][0]) == len(
            self.path
        ):
            return nodes
        items, position = self.block.items, self.block.positions[self.item]
        later = takewhile(lambda item: not item.jumps, items[position + 1 :])
        passed = [*items[:position], *later]
        has_barrier = any(item.event == model.Barrier() for item in passed)
        return (model.Loop((*nodes, *[model.Barrier()] * has_barrier)),)

    def _is_followed_by_barrier(self) -> bool:
        *parent, position = self.item.path
        later = tree.parts(tree.at(self.kernel.stmt, tuple(parent)))[position + 1 :]
        seen = next((stmt for stmt in later if not self._is_private(stmt)), None)
        return seen is not None and _events(seen) == [model.Barrier()]

    def _is_private(self, stmt: Stmt) -> bool:
        """Return whether no other thread can tell when a statement runs, but by the rings."""
        own = self.kernel.plain_locals
        jumps = (tree.find_all(stmt, kind) for kind in (tirx.Break, tirx.Continue, tirx.Return))
        return (
            stored(stmt) <= own
            and is_stable(stmt, self.kernel.table, own | self.rings)
            and not any(jumps)
        )
