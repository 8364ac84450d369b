"""Turns a kernel into the planner's model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..devices import Backend
from ..ir.sizes import constant_if_bounded, size_in_bytes
from ..ir.tree import Expr, Path, Stmt
from ..planner import model
from .footprints import FootprintAnalysis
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


@dataclass(frozen=True)
class PlannerInput:
    """``sizes`` are in bytes, and expressions where they are symbolic."""

    outline: Outline
    sizes: list[int | Expr]
    kernel: model.Kernel


def read(
    name: str,
    stmt: Stmt,
    outline: Outline,
    groups: Sequence[Hashable],
    reuse: bool,
    backend: Backend,
) -> PlannerInput:
    """Without ``reuse``, no time is spent on proving buffers dead."""
    allocations = outline.allocations
    sizes = [
        size_in_bytes(each.buffer, stmt, backend.pads_triples) if each.used else 0
        for each in allocations
    ]
    if backend.dynamic == "never":
        sizes = [*map(constant_if_bounded, sizes)]
    constant = [size if isinstance(size, int) else None for size in sizes]
    formulas = IndexExprs(outline.definitions, trusting=not backend.proves_uniformity)
    prover = None
    if reuse and len(allocations) > 1:
        prover = KillAnalysis(
            outline.body, constant, FootprintAnalysis(formulas), outline.statements
        )
    reader = _Reader(outline, Uniformity(formulas), prover)
    body = reader.body(outline.body, _Place(together=True))
    buffers = tuple(
        model.Buffer(
            name=str(each.buffer.name),
            size=TYPICAL_ELEMENTS * each.alignment if size is None else size,
            alignment=each.alignment if each.used else 1,
            dtype=str(each.buffer.ty.dtype.dtype),
            symbolic=size is None,
            pinned=each.pinned or reader.pins.get(index, ""),
            group=groups[index],
        )
        for index, (each, size) in enumerate(zip(allocations, constant, strict=True))
    )
    return PlannerInput(outline, sizes, model.Kernel(name, buffers, body))


@dataclass(frozen=True)
class _Place:
    """``quiet``: a barrier could deadlock here, with a partial synchronisation before and after."""

    together: bool
    all_alive: bool = True
    quiet: bool = False
    depth: int = 0


class _Reader:
    def __init__(
        self, outline: Outline, uniformity: Uniformity, prover: KillAnalysis | None
    ) -> None:
        self.uniformity, self.prover = uniformity, prover
        self.specialised = any(item.partial_sync for item in outline.body.items)
        self.pins: dict[int, str] = {}
        # Threads that skip the rest of a trip meet again at the next, but WGSL does not see that.
        self.harmless = {"continue"} if uniformity.formulas.trusting else set()

    def body(self, block: Block, place: _Place) -> model.Body:
        together = self.uniformity.positions(block, place.together, place.all_alive)
        kills = self.prover.kills(block, place.depth) if self.prover and any(together) else {}
        syncing = [position for position, item in enumerate(block.items) if item.partial_sync]
        first_sync, last_sync = (syncing[0], syncing[-1]) if syncing else (0, -1)
        nodes: list[model.Node] = []
        all_alive = place.all_alive
        for position, item in enumerate(block.items):
            here = together[position]
            if item.event:
                if here or not isinstance(item.event, model.Barrier):
                    nodes.append(item.event)
                continue
            if here and item in kills:
                nodes += map(model.Kill, kills[item])
            elif nodes and item.is_one_access and nodes[-1] == _whole(item):
                continue  # a barrier between two like accesses could serve no better than one after
            if here and not place.quiet and not first_sync < position <= last_sync:
                nodes.append(model.BarrierSite(Site(item.path)))
            if self.specialised and not here:
                self.pins |= dict.fromkeys(item.reads | item.writes, "specialised warps use it")
            quiet = place.quiet or first_sync <= position <= last_sync
            nodes += self._nodes(item, _Place(here, all_alive, quiet, place.depth))
            all_alive &= "return" not in self.uniformity.divergent_exits(item)
        if together[-1] and not place.quiet and block.items:
            nodes.append(model.BarrierSite(Site(block.path, after=True)))
        return tuple(nodes)

    def _nodes(self, item: Statement, place: _Place) -> list[model.Node]:
        if item.jump:
            return [model.Exit(item.jump, everyone=place.together)]
        if item.is_one_access and not (self.specialised and item.blocks):
            return [_whole(item)]
        if isinstance(item, LoopStatement):
            return [self._loop(item, place)]
        assert isinstance(item, IfStatement)
        together = place.together and self.uniformity.is_uniform(item)
        inside = _Place(together, place.all_alive, place.quiet, place.depth)
        arms = [self.body(block, inside) for block in item.blocks]
        branch = model.Branch(arms[0], arms[1] if arms[1:] else (), together)
        return [_header(item), branch] if item.touches else [branch]

    def _loop(self, loop: LoopStatement, place: _Place) -> model.Loop:
        uniformity, (block,) = self.uniformity, loop.blocks
        divergent_exits = uniformity.divergent_exits(block)
        together = (
            place.together and divergent_exits <= self.harmless and uniformity.is_uniform(loop)
        )
        all_alive = place.all_alive and "return" not in uniformity.divergent_exits(loop)
        body = self.body(block, _Place(together, all_alive, place.quiet, place.depth + 1))
        if loop.variable is not None:
            runs = bool(uniformity.formulas.of(loop.variable).values)
            return model.Loop(body, _header(loop), may_skip=not runs)
        # A barrier can guard the back edge only if every way round passes a gap.
        at_end = (
            bool(body)
            and isinstance(body[-1], model.BarrierSite)
            and "continue" not in divergent_exits
        )
        at_start = uniformity.positions(block, together, all_alive)[0] and place.together
        guardable = at_end or (at_start and not place.quiet and not loop.touches)
        return model.Loop(body, _header(loop), unguarded=guardable)


def _whole(item: Statement) -> model.Use:
    return model.Use(*map(frozenset, (item.reads, item.writes - item.copies, item.copies)))


def _header(item: Statement) -> model.Use:
    buffers: dict[str, list[int]] = {"read": [], "write": [], "copy": []}
    for touch in item.touches:
        buffers[touch.kind].append(touch.buffer)
    return model.Use(*map(frozenset, buffers.values()))
