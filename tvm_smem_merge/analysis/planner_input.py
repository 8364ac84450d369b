"""Turns an outline into the planner's model, with its kills and the sites for barriers.

for k in range(n):            Loop
    a[tx] = A[k, tx]              Kill(a), BarrierSite, Use(writes={a})
    if tx < 8:                    BarrierSite, Branch, which is not uniform and has no sites
        X[k, tx] = a[tx]              Use(reads={a})
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tvm.ir import Expr
from tvm.tirx import Stmt

from ..devices import Backend
from ..ir.sizes import constant_if_bounded, size_in_bytes
from ..ir.tree import Edit, Path
from ..planner import model
from .indices import IndexExprs
from .kills import KillAnalysis
from .outline import Block, IfStatement, LoopStatement, Outline, Statement
from .uniformity import Uniformity

# What a symbolic size is taken to be, when buffers are ordered.
TYPICAL_ELEMENTS = 1024


@dataclass(frozen=True)
class Site:
    """A place for a barrier: before or after the statement at ``path``."""

    path: Path
    after: bool = False

    def inserting(self, *new: Stmt) -> tuple[Path, Edit]:
        """Return the edit that puts statements here."""
        return self.path, lambda old: [old, *new] if self.after else [*new, old]


@dataclass(frozen=True)
class PlannerInput:
    """``sizes`` are in bytes, and expressions where they are symbolic."""

    outline: Outline
    sizes: list[int | Expr]
    kernel: model.Kernel


def planner_input(
    name: str, stmt: Stmt, outline: Outline, groups: list[Hashable], reuse: bool, backend: Backend
) -> PlannerInput:
    """Without ``reuse``, no time is spent on proving buffers dead."""
    allocations = outline.allocations
    sizes = [
        size_in_bytes(a.buffer, stmt, backend.pads_triples) if a.used else 0 for a in allocations
    ]
    if backend.dynamic == "never":
        sizes = [*map(constant_if_bounded, sizes)]
    constant = [size if isinstance(size, int) else None for size in sizes]
    indices = IndexExprs(outline.definitions, trusting=not backend.proves_uniformity)
    analysis = KillAnalysis(outline, constant, indices) if reuse and allocations[1:] else None
    pinned = "specialised warps have barriers of their own" * _has_split_barriers(outline, indices)
    body = _ModelBuilder(Uniformity(indices), analysis).body(outline.body, _Context(together=True))
    buffers = tuple(
        model.Buffer(
            name=str(each.buffer.name),
            size=TYPICAL_ELEMENTS * each.alignment if size is None else size,
            alignment=each.alignment if each.used else 1,
            dtype=str(each.buffer.ty.dtype.dtype),
            symbolic=size is None,
            pinned=each.pinned or pinned,
            group=groups[index],
        )
        for index, (each, size) in enumerate(zip(allocations, constant, strict=True))
    )
    return PlannerInput(outline, sizes, model.Kernel(name, buffers, body))


def _has_split_barriers(outline: Outline, indices: IndexExprs) -> bool:
    """Specialised warps may each come to the block's barrier in an arm of their own. CUDA does not
    define that, but it works, and such a barrier is then no sign that all threads are there."""
    if not any(item.partial_sync for item in outline.body.items):
        return False
    for item in (each for each in outline.body.walk() if isinstance(each, IfStatement)):
        inside = (each for arm in item.blocks for each in arm.walk())
        if not indices.of(item.condition).uniform and any(
            each.event == model.Barrier() for each in inside
        ):
            return True
    return False


class _Context(NamedTuple):
    """``quiet``: a barrier could deadlock here, with a partial synchronisation before and after."""

    together: bool
    all_alive: bool = True
    quiet: bool = False
    depth: int = 0


class _ModelBuilder:
    def __init__(self, uniformity: Uniformity, analysis: KillAnalysis | None) -> None:
        self.uniformity, self.analysis = uniformity, analysis
        # Threads that skip the rest of an iteration meet again at the next. WGSL does not see that.
        self.harmless = {"continue"} if uniformity.indices.trusting else set()

    def body(self, block: Block, context: _Context) -> model.Body:
        together = self.uniformity.positions(block, context.together, context.all_alive)
        kills = self.analysis.kills(block, context.depth) if self.analysis and any(together) else {}
        syncing = [position for position, item in enumerate(block.items) if item.partial_sync]
        first_sync, last_sync = (syncing[0], syncing[-1]) if syncing else (0, -1)
        nodes: list[model.Node] = []
        all_alive = context.all_alive
        for position, item in enumerate(block.items):
            here = together[position]
            if item.event:
                if not isinstance(item.event, model.Barrier):
                    nodes.append(item.event)
                elif here:
                    nodes.append(model.Barrier(Site(item.path)))
                continue
            if here and item in kills:
                nodes += map(model.Kill, kills[item])
            elif nodes and item.is_one_access and nodes[-1] == _whole(item):
                continue  # a barrier between two like accesses could serve no better than one after
            if here and not context.quiet and not first_sync < position <= last_sync:
                nodes.append(model.BarrierSite(Site(item.path)))
            quiet = context.quiet or first_sync <= position <= last_sync
            nodes += self._nodes(item, _Context(here, all_alive, quiet, context.depth))
            all_alive &= "return" not in self.uniformity.divergent_exits(item)
        if together[-1] and not context.quiet and block.items:
            nodes.append(model.BarrierSite(Site(block.path, after=True)))
        return tuple(nodes)

    def _nodes(self, item: Statement, context: _Context) -> list[model.Node]:
        if item.jump:
            return [model.Exit(item.jump, everyone=context.together)]
        if item.is_one_access:
            return [_whole(item)]
        if isinstance(item, LoopStatement):
            return [self._loop(item, context)]
        assert isinstance(item, IfStatement)
        together = context.together and self.uniformity.is_uniform(item)
        inside = _Context(together, context.all_alive, context.quiet, context.depth)
        arms = [self.body(block, inside) for block in item.blocks]
        branch = model.Branch(arms[0], arms[1] if arms[1:] else (), together)
        return [_header(item), branch] if item.effects else [branch]

    def _loop(self, loop: LoopStatement, context: _Context) -> model.Loop:
        uniformity, (block,) = self.uniformity, loop.blocks
        divergent_exits = uniformity.divergent_exits(block)
        together = context.together and divergent_exits <= self.harmless
        together = together and uniformity.is_uniform(loop)
        all_alive = context.all_alive and "return" not in uniformity.divergent_exits(loop)
        body = self.body(block, _Context(together, all_alive, context.quiet, context.depth + 1))
        if loop.variable is not None:
            runs = bool(uniformity.indices.of(loop.variable).values)
            return model.Loop(body, _header(loop), may_skip=not runs)
        # A barrier can guard the back edge only if every way round passes a site.
        ends_at_site = bool(body) and isinstance(body[-1], model.BarrierSite)
        at_end = ends_at_site and "continue" not in divergent_exits
        at_start = uniformity.positions(block, together, all_alive)[0] and context.together
        guardable = at_end or (at_start and not context.quiet and not loop.effects)
        return model.Loop(body, _header(loop), unguarded=guardable)


def _whole(item: Statement) -> model.Use:
    return _use(item.reads, item.writes, item.copies, item.bulk)


@lru_cache(1024)
def _use(
    reads: frozenset[int], writes: frozenset[int], copies: frozenset[int], bulk: frozenset[int]
) -> model.Use:
    return model.Use(reads, writes - copies, copies, bulk)


def _header(item: Statement) -> model.Use:
    return _whole(Statement(item.path, item.effects)) if item.effects else model.Use()
