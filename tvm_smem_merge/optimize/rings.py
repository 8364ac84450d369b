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
from bisect import bisect_left
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import permutations, takewhile
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..analysis.locals import stored
from ..analysis.outline import Block, LoopStatement
from ..ir import effects, tree
from ..ir.tree import Path
from ..planner import model
from . import addressing
from .analyzed import AnalyzedKernel
from .copies import marks
from .protocol import sites_for

_BEFORE, _AFTER = "before the loop", "after the loop"


class Pipeline(NamedTuple):
    """The loop at ``path`` fetches some buffers ``stages - 1`` iterations ahead.

    A ring has ``slots``: one for each stage, or for each iteration if those are fewer.
    """

    path: Path
    buffers: frozenset[int]
    stages: int
    slots: int


class Body(NamedTuple):
    """The statements of a loop's body, and what some of them are, by their positions."""

    statements: Sequence[Stmt]
    fills: list[int]
    """Those that write the rings."""
    barriers: list[int]

    @classmethod
    def of(cls, kernel: AnalyzedKernel, loop: tirx.For, path: Path, rings: Collection[int]) -> Body:
        """Return the body of the loop at ``path``, given the positions of the rings."""
        statements, fills = tree.parts(loop.body), set[int]()
        for position in rings:
            writes = (a for a in kernel.table.of(kernel.buffer_at(position)) if a.writes)
            fills.update(a.path[len(path) + 1] if len(statements) > 1 else 0 for a in writes)
        barriers = [position for position, stmt in enumerate(statements) if _is_barrier(stmt)]
        return cls(statements, sorted(fills), barriers)

    def needed_by(self, kernel: AnalyzedKernel, fills: Collection[int]) -> list[int]:
        """Return the positions of some fills and of the definitions that they need, in order."""
        needed, used = list[int](), set[Var]()
        for position, stmt in reversed(list(enumerate(self.statements))):
            if position in fills or not used.isdisjoint(_defined_by(kernel, stmt)):
                needed.insert(0, position)
                used.update(tree.find_all(stmt, ir.Var))
        return needed


def place_of(kernel: AnalyzedKernel, path: Path) -> tuple[Block, LoopStatement] | None:
    """Return the item of a loop and the block that it is in, if all threads come to it."""
    for at in (path, path[:-1]):  # the item starts at the loop's pragma, if it has one
        block, item = kernel.run_by_all.get(at, (None, None))
        if block and isinstance(item, LoopStatement) and item.blocks[0].path[:-1] == path:
            return block, item
    return None


def assigned_once_in(kernel: AnalyzedKernel, statements: Sequence[Stmt]) -> list[Buffer]:
    """Return the locals that act as bound variables, and that some statements assign."""
    stores = tree.find_all(statements, tirx.BufferStore)
    return [store.buffer for store in stores if tree.key(store.buffer) in kernel.outline.defined_at]


def only_fill(kernel: AnalyzedKernel, statements: Sequence[Stmt], buffers: Collection[int]) -> bool:
    """Return whether some statements write only these shared buffers and locals of their own."""
    own_locals = assigned_once_in(kernel, statements)
    harmless = tirx.For, tirx.SeqStmt, tirx.Bind, tirx.IfThenElse, tirx.AttrStmt, tirx.DeclBuffer
    for stmt in tree.find_all(statements, tirx.Stmt):
        if isinstance(stmt, tirx.BufferStore | tirx.AllocBuffer):
            position = kernel.positions.get(kernel.table.root(stmt.buffer))
            if position not in buffers and stmt.buffer not in own_locals:
                return False
        elif not isinstance(stmt, harmless) and not tree.is_no_op(stmt):
            return False
    return True


def with_own_locals(kernel: AnalyzedKernel, early: Sequence[Stmt]) -> list[Stmt]:
    """Return statements that are to run ahead, with allocations of the locals they assign."""
    allocated = {allocation.buffer for allocation in tree.find_all(early, tirx.AllocBuffer)}
    assigned = (local for local in assigned_once_in(kernel, early) if local not in allocated)
    return [*map(tirx.AllocBuffer, assigned), *early]


def in_slot(kernel: AnalyzedKernel, stmt: Stmt, pitches: Mapping[int, int], slot: Var) -> Stmt:
    """Move the accesses to some buffers into a slot, given the bytes between each one's slots."""

    def shifted(pitch: int, index: Expr, unit: int) -> Expr:
        return kernel.affine.for_emission(index).expr(slot * (pitch // unit))

    maps: dict[Buffer, addressing.Relocation] = {}
    for position, pitch in pitches.items():
        names = addressing.names_of(kernel.outline.allocations[position])
        maps |= dict.fromkeys(names, addressing.Relocation(partial(shifted, pitch)))
    return addressing.relocated(stmt, maps)


def slots(loop: tirx.For, stages: int) -> int:
    """Return how many stages are ever filled."""
    return min(stages, loop.extent.value) if isinstance(loop.extent, tirx.IntImm) else stages


def growth(kernel: AnalyzedKernel, pipeline: Pipeline, position: int) -> int:
    """Return the bytes that a buffer gains as a ring."""
    return (pipeline.slots - 1) * _pitch(kernel, position)


def without_hints(kernel: Stmt) -> Stmt:
    """Remove the attributes that told the planner where each ring is dead, and each stage."""

    def removed(attr: tirx.AttrStmt) -> Stmt:
        return attr.body if attr.attr_key in (effects.KILL, effects.KNOWN_VALUE) else attr

    return tree.mapped(kernel, (tirx.AttrStmt, removed))


def apply_pipelines(kernel: AnalyzedKernel, pipelines: Sequence[Pipeline]) -> Stmt:
    """Return the kernel with its loops pipelined, and its buffers grown into rings."""
    edits, resized = [], dict[Buffer, Buffer]()
    for pipeline in pipelines:
        edits.append(_Builder(kernel, pipeline).edit())
        for position in pipeline.buffers:
            allocation = kernel.outline.allocations[position]
            size = kernel.size(allocation.buffer) + growth(kernel, pipeline, position)
            resized |= addressing.resized(allocation, size)
    return tree.substituted(tree.edited(kernel.stmt, edits), resized)


def _pitch(kernel: AnalyzedKernel, position: int) -> int:
    """Each stage is aligned as the buffer was."""
    allocation = kernel.outline.allocations[position]
    size = kernel.size(allocation.buffer)
    return size + -size % math.lcm(allocation.alignment, kernel.memory.widest)


def _defined_by(kernel: AnalyzedKernel, stmt: Stmt) -> list[Var]:
    """Return the variable, the view or the local that a statement defines, if any."""
    if isinstance(stmt, tirx.BufferStore):
        return list(assigned_once_in(kernel, [stmt]))
    if isinstance(stmt, tirx.DeclBuffer | tirx.AllocBuffer):
        return [stmt.buffer]
    return [stmt.var] if isinstance(stmt, tirx.Bind) else []


def _is_barrier(stmt: Stmt) -> bool:
    if not isinstance(stmt, tirx.Evaluate) or not isinstance(call := stmt.value, ir.Call):
        return False
    return effects.control_effects(effects.name_of(call), list(call.args)) == [model.Barrier()]


class _Builder:
    """Builds the pipeline of one loop."""

    def __init__(self, kernel: AnalyzedKernel, pipeline: Pipeline) -> None:
        self.kernel, self.pipeline = kernel, pipeline
        place = place_of(kernel, pipeline.path)
        assert place
        self.block, self.item = place
        self.path = pipeline.path
        loop = tree.at(kernel.stmt, self.path)
        assert isinstance(loop, tirx.For)
        self.loop, self.body = loop, Body.of(kernel, loop, self.path, pipeline.buffers)
        self.allocations = [kernel.outline.allocations[i] for i in sorted(pipeline.buffers)]
        self.rings = {each.buffer for each in self.allocations}
        self.stage = Var("stage", ir.PrimType("int32"))
        self.counter = tree.declared("last_stage", 1, "int32", "local")
        pitches = {position: _pitch(kernel, position) for position in pipeline.buffers}
        self.statements = tree.parts(in_slot(kernel, loop.body, pitches, self.stage))
        self.fills = self._prefetch()
        # Each is _BEFORE, _AFTER, or the position of one of the old barriers.
        self.sites = {site[0] for site in sites_for(self._ordering()) if isinstance(site, tuple)}

    def edit(self) -> tuple[Path, tree.Edit]:
        """Return the edit that makes the pipeline. A pragma stays directly around its loop."""
        inner = self.path[len(self.item.path) :]
        body = tree.replacing((*inner, 0), *self._iteration())
        before, after = self._prologue(), [marks.wait(), *self._barrier(_AFTER)]
        return self.item.path, lambda old: [*before, tree.edited(old, [body]), *after]

    def _prefetch(self) -> Stmt:
        """Return the fills of one iteration, with the bindings and the locals that they need."""
        early = [self.statements[i] for i in self.body.needed_by(self.kernel, self.body.fills)]
        fills = tree.sequence(with_own_locals(self.kernel, early))
        return marks.map_marks(
            fills, lambda mark, nest: mark._replace(is_prefetch=True).around(nest)
        )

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
        """Return the loop's new body.

        A counter holds the last iteration's stage, as ``k % stages`` would take more instructions.
        """
        ahead, last = self.pipeline.stages - 1, tirx.BufferLoad(self.counter, [0])
        done = self.loop.loop_var - self.loop.min
        is_there = tirx.const(ahead, done.ty.dtype) < self.loop.extent - done
        are_fetched = tirx.const(ahead - 1, done.ty.dtype) < self.loop.extent - done
        body = [marks.wait(ahead - 1, self.fills, are_fetched), tree.barrier()]
        body += self._fetch(done + ahead, is_there, last)
        body += self._in_stage_of(done, tirx.if_then_else(last < ahead, last + 1, 0))
        body.append(tirx.BufferStore(self.counter, self.stage, [0]))
        for position, stmt in enumerate(self.statements):
            if position in self.body.barriers:
                body += self._barrier(position)
            elif position not in self.body.fills:
                body.append(stmt)
        return body

    def _fetch(self, iteration: Expr, is_there: Expr, stage: Expr) -> list[Stmt]:
        """Return an iteration's fills and their commit. An empty group is committed too."""
        early = tree.substituted(self.fills, {self.loop.loop_var: self.loop.min + iteration})
        fills = tree.renewed(tree.sequence([*self._in_stage_of(iteration, stage), early]))
        return [tirx.IfThenElse(is_there, fills, None), marks.commit()]

    def _in_stage_of(self, iteration: Expr, stage: Expr) -> list[Stmt]:
        """Return the binding of an iteration's stage, with its value for the barrier planner."""
        known = tree.cast(iteration % self.pipeline.stages, "int32")
        hint = tirx.AttrStmt(self.stage, effects.KNOWN_VALUE, known, tirx.Evaluate(0))
        return [tirx.Bind(self.stage, stage), hint]

    def _barrier(self, site: Hashable) -> list[Stmt]:
        return [tree.barrier()] if site in self.sites else []

    def _ordering(self) -> model.Ordering:
        """Return what the pipeline's barriers must separate, with one iteration for each stage.

        Each stage has a token for its fill and one for its reads, which must be ordered. The old
        barriers may also separate other memory, so each stretch between two of them has a token,
        and so has the code after the loop.
        """
        stages, body = self.pipeline.stages, self.body
        fill_tokens, read_tokens = range(stages), range(stages, 2 * stages)
        stretch_tokens = range(2 * stages, 2 * stages + len(body.barriers) + 1)
        following_token = stretch_tokens.stop
        reads = (a for ring in self.rings for a in self.kernel.table.of(ring) if not a.writes)
        readers = {access.path[len(self.path) + 1] for access in reads}
        rest = [i for i in range(len(body.statements)) if i not in body.fills]
        visible = {i for i in rest if not self._is_private(body.statements[i])}

        def fill(stage: int) -> list[model.Node]:
            return [model.Use(copies=frozenset([fill_tokens[stage]])), model.Commit()]

        loop: list[model.Node] = []
        for stage in range(stages):
            loop += [model.Wait(stages - 2), model.Barrier(), *fill(stage - 1)]
            for i in rest:
                tokens = {read_tokens[stage]} if i in readers else set()
                if i in visible:
                    tokens.add(stretch_tokens[bisect_left(body.barriers, i)])
                if i in body.barriers:
                    loop.append(model.BarrierSite((i, stage)))
                elif tokens and loop[-1] != model.Use(frozenset(tokens)):
                    loop.append(model.Use(frozenset(tokens)))
            loop.append(model.Exit("break", everyone=False))
        whole: list[model.Node] = [model.BarrierSite((_BEFORE, 0))]
        whole += [node for stage in range(stages - 1) for node in fill(stage)]
        whole += [model.Loop(tuple(loop)), model.Wait(0), model.BarrierSite((_AFTER, 0))]
        if self._is_followed_by_barrier():
            whole.append(model.Barrier())
        whole.append(model.Use(frozenset([following_token])))
        pairs = {*zip(fill_tokens, read_tokens, strict=True)}
        pairs |= {(later, earlier) for earlier, later in pairs}
        pairs |= {*permutations(stretch_tokens, 2)}
        pairs |= {(stretch, following_token) for stretch in stretch_tokens[:-1]}
        return model.Ordering(self._surrounded(tuple(whole)), following_token + 1, frozenset(pairs))

    def _surrounded(self, nodes: model.Body) -> model.Body:
        """Put the pipeline in its outer loop, if any, where a prologue follows a last iteration."""
        outermost, _ = self.kernel.table.of(self.allocations[0].buffer)[0].scope.loops[0]
        if outermost == self.path:
            return nodes
        items, position = self.block.items, self.block.positions[self.item]
        later = takewhile(lambda item: not item.jumps, items[position + 1 :])
        if any(item.event == model.Barrier() for item in (*items[:position], *later)):
            nodes = (*nodes, model.Barrier())
        return (model.Loop(nodes),)

    def _is_followed_by_barrier(self) -> bool:
        *parent, position = self.item.path
        later = tree.parts(tree.at(self.kernel.stmt, tuple(parent)))[position + 1 :]
        first_visible = next((stmt for stmt in later if not self._is_private(stmt)), None)
        return first_visible is not None and _is_barrier(first_visible)

    def _is_private(self, stmt: Stmt) -> bool:
        """Return whether a statement touches nothing that threads share, other than the rings."""
        kernel, own = self.kernel, self.kernel.invariance.plain_locals
        loaded = {kernel.table.root(load.source) for load in tree.find_all(stmt, ir.TensorLoad)}
        others = loaded - own - self.rings
        is_read_only = all(tree.is_global(b) and b not in kernel.table.changing for b in others)
        jumps = (tree.find_all(stmt, kind) for kind in (tirx.Break, tirx.Continue, tirx.Return))
        return stored(stmt) <= own and is_read_only and effects.is_pure(stmt) and not any(jumps)
