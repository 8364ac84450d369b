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

# The number of elements that is assumed for a symbolic size, to order the buffers in the pool.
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
    """A kernel's outline and the planner's model of it.

    ``sizes`` has each buffer's bytes, as an expression if the size is symbolic.
    """

    outline: Outline
    sizes: list[int | Expr]
    kernel: model.Kernel


def planner_input(
    name: str, stmt: Stmt, outline: Outline, groups: list[Hashable], reuse: bool, backend: Backend
) -> PlannerInput:
    """Build the planner's model of a kernel. Without ``reuse``, kill analysis is skipped."""
    allocations = outline.allocations
    sizes = [
        size_in_bytes(a.buffer, stmt, backend.pads_triples) if a.used else 0 for a in allocations
    ]
    if backend.dynamic == "never":
        sizes = [*map(constant_if_bounded, sizes)]
    constant = [size if isinstance(size, int) else None for size in sizes]
    indices = IndexExprs(outline.definitions, trusting=not backend.proves_uniformity)
    analysis = None
    if reuse and len(allocations) > 1:
        analysis = KillAnalysis(outline, constant, indices)
    pinned = ""
    if _has_split_barriers(outline, indices):
        pinned = "specialised warps have barriers of their own"
    body = _ModelBuilder(Uniformity(indices), analysis).body(outline.body, _Context(together=True))
    buffers = tuple(
        model.Buffer(
            name=str(allocation.buffer.name),
            size=TYPICAL_ELEMENTS * allocation.alignment if size is None else size,
            alignment=allocation.alignment if allocation.used else 1,
            dtype=str(allocation.buffer.ty.dtype.dtype),
            symbolic=size is None,
            pinned=allocation.pinned or pinned,
            group=groups[index],
        )
        for index, (allocation, size) in enumerate(zip(allocations, constant, strict=True))
    )
    return PlannerInput(outline, sizes, model.Kernel(name, buffers, body))


def _has_split_barriers(outline: Outline, indices: IndexExprs) -> bool:
    """Return whether specialised warps reach block-wide barriers in divergent arms.

    CUDA leaves that undefined, but it works in practice. Such a barrier does not prove that all
    threads are at the same place.
    """
    if not any(item.partial_sync for item in outline.body.items):
        return False
    for item in outline.body.walk():
        if isinstance(item, IfStatement) and not indices.of(item.condition).uniform:
            events = (inner.event for arm in item.blocks for inner in arm.walk())
            if model.Barrier() in events:
                return True
    return False


class _Context(NamedTuple):
    """What is known on entering a block.

    - ``together``: all threads arrive here.
    - ``all_alive``: no thread has returned.
    - ``may_deadlock``: part of the block synchronises both before and after this place, so an added
      barrier could deadlock.
    - ``depth``: the number of enclosing loops.
    """

    together: bool
    all_alive: bool = True
    may_deadlock: bool = False
    depth: int = 0


class _ModelBuilder:
    def __init__(self, uniformity: Uniformity, analysis: KillAnalysis | None) -> None:
        self.uniformity, self.analysis = uniformity, analysis
        # Threads that skip the rest of an iteration meet again at the next. WGSL does not see that.
        self.harmless = {"continue"} if uniformity.indices.trusting else set()

    def body(self, block: Block, context: _Context) -> model.Body:
        """Return the model of a block, with its kills and the sites where a barrier may go."""
        together = self.uniformity.positions(block, context.together, context.all_alive)
        kills = self.analysis.kills(block, context.depth) if self.analysis and any(together) else {}
        syncing = [position for position, item in enumerate(block.items) if item.partial_sync]
        first_sync, last_sync = (syncing[0], syncing[-1]) if syncing else (0, -1)
        nodes: list[model.Node] = []
        all_alive = context.all_alive
        for position, item in enumerate(block.items):
            all_arrive = together[position]
            if item.event:
                if not isinstance(item.event, model.Barrier):
                    nodes.append(item.event)
                elif all_arrive:
                    nodes.append(model.Barrier(Site(item.path)))
                continue
            if all_arrive and item in kills:
                nodes += map(model.Kill, kills[item])
            elif nodes and item.is_one_access and nodes[-1] == _whole(item):
                continue  # it repeats the previous access, so a site between them is of no use
            if all_arrive and not context.may_deadlock and not first_sync < position <= last_sync:
                nodes.append(model.BarrierSite(Site(item.path)))
            may_deadlock = context.may_deadlock or first_sync <= position <= last_sync
            nodes += self._nodes(item, _Context(all_arrive, all_alive, may_deadlock, context.depth))
            all_alive &= "return" not in self.uniformity.divergent_exits(item)
        if together[-1] and not context.may_deadlock and block.items:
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
        inside = _Context(together, context.all_alive, context.may_deadlock, context.depth)
        arms = [self.body(block, inside) for block in item.blocks]
        branch = model.Branch(arms[0], arms[1] if len(arms) > 1 else (), together)
        return [_header(item), branch] if item.effects else [branch]

    def _loop(self, loop: LoopStatement, context: _Context) -> model.Loop:
        uniformity, (block,) = self.uniformity, loop.blocks
        divergent_exits = uniformity.divergent_exits(block)
        together = context.together and divergent_exits <= self.harmless
        together = together and uniformity.is_uniform(loop)
        all_alive = context.all_alive and "return" not in uniformity.divergent_exits(loop)
        body = self.body(
            block, _Context(together, all_alive, context.may_deadlock, context.depth + 1)
        )
        if loop.variable is not None:
            runs = bool(uniformity.indices.of(loop.variable).values)
            return model.Loop(body, _header(loop), may_skip=not runs)
        # A barrier can guard the back edge only if every way round passes a site.
        ends_at_site = bool(body) and isinstance(body[-1], model.BarrierSite)
        at_end = ends_at_site and "continue" not in divergent_exits
        at_start = uniformity.positions(block, together, all_alive)[0] and context.together
        guardable = at_end or (at_start and not context.may_deadlock and not loop.effects)
        return model.Loop(body, _header(loop), unguarded=guardable)


def _whole(item: Statement) -> model.Use:
    """Return all the accesses of a statement, including nested ones, as one use."""
    return _use(item.reads, item.writes, item.copies, item.bulk)


@lru_cache(1024)
def _use(
    reads: frozenset[int], writes: frozenset[int], copies: frozenset[int], bulk: frozenset[int]
) -> model.Use:
    return model.Use(reads, writes - copies, copies, bulk)


def _header(item: Statement) -> model.Use:
    """Return the accesses in a branch's condition or a loop's header as one use."""
    return _whole(Statement(item.path, item.effects)) if item.effects else model.Use()
