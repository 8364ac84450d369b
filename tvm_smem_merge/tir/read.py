"""Turns a kernel into the planner's model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..devices import Backend
from ..planner import model
from .convergence import Convergence
from .discards import Prover
from .formulas import Formulas
from .outline import Block, Fork, Item, Outline, Repeat
from .sizes import constant_if_bounded, size_in_bytes
from .sweeps import Sweeper
from .tree import Expr, Path, Stmt

# What a symbolic size is taken to be, when buffers are ordered.
TYPICAL_ELEMENTS = 1024


@dataclass(frozen=True)
class Site:
    """A place for a barrier: before or after the statement at ``path``."""

    path: Path
    after: bool = False


@dataclass(frozen=True)
class Reading:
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
) -> Reading:
    """Without ``reuse``, no time is spent on proving buffers dead."""
    allocations = outline.allocations
    sizes = [
        size_in_bytes(each.buffer, stmt, backend.pads_triples) if each.used else 0
        for each in allocations
    ]
    if backend.dynamic == "never":
        sizes = [*map(constant_if_bounded, sizes)]
    constant = [size if isinstance(size, int) else None for size in sizes]
    formulas = Formulas(outline.definitions, trusting=not backend.proves_uniformity)
    prover = None
    if reuse and len(allocations) > 1:
        prover = Prover(outline.body, constant, Sweeper(formulas), outline.statements)
    reader = _Reader(outline, Convergence(formulas), prover)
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
    return Reading(outline, sizes, model.Kernel(name, buffers, body))


@dataclass(frozen=True)
class _Place:
    """``quiet``: a barrier could deadlock here, with a partial synchronisation before and after."""

    together: bool
    all_alive: bool = True
    quiet: bool = False
    depth: int = 0


class _Reader:
    def __init__(self, outline: Outline, convergence: Convergence, prover: Prover | None) -> None:
        self.convergence, self.prover = convergence, prover
        self.specialised = any(item.partial_sync for item in outline.body.items)
        self.pins: dict[int, str] = {}
        # Threads that skip the rest of a trip meet again at the next, but WGSL does not see that.
        self.harmless = {"continue"} if convergence.formulas.trusting else set()

    def body(self, block: Block, place: _Place) -> model.Body:
        together = self.convergence.positions(block, place.together, place.all_alive)
        discards = self.prover.discards(block, place.depth) if self.prover and any(together) else {}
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
            if here and item in discards:
                nodes += map(model.Discard, discards[item])
            elif nodes and item.is_one_access and nodes[-1] == _whole(item):
                continue  # a barrier between two like accesses could serve no better than one after
            if here and not place.quiet and not first_sync < position <= last_sync:
                nodes.append(model.Gap(Site(item.path)))
            if self.specialised and not here:
                self.pins |= dict.fromkeys(item.reads | item.writes, "specialised warps use it")
            quiet = place.quiet or first_sync <= position <= last_sync
            nodes += self._nodes(item, _Place(here, all_alive, quiet, place.depth))
            all_alive &= "return" not in self.convergence.strays(item)
        if together[-1] and not place.quiet and block.items:
            nodes.append(model.Gap(Site(block.path, after=True)))
        return tuple(nodes)

    def _nodes(self, item: Item, place: _Place) -> list[model.Node]:
        if item.jump:
            return [model.Exit(item.jump, everyone=place.together)]
        if item.is_one_access and not (self.specialised and item.blocks):
            return [_whole(item)]
        if isinstance(item, Repeat):
            return [self._loop(item, place)]
        assert isinstance(item, Fork)
        together = place.together and self.convergence.is_uniform(item)
        inside = _Place(together, place.all_alive, place.quiet, place.depth)
        arms = [self.body(block, inside) for block in item.blocks]
        branch = model.Branch(arms[0], arms[1] if arms[1:] else (), together)
        return [_header(item), branch] if item.touches else [branch]

    def _loop(self, loop: Repeat, place: _Place) -> model.Loop:
        convergence, (block,) = self.convergence, loop.blocks
        strays = convergence.strays(block)
        together = place.together and strays <= self.harmless and convergence.is_uniform(loop)
        all_alive = place.all_alive and "return" not in convergence.strays(loop)
        body = self.body(block, _Place(together, all_alive, place.quiet, place.depth + 1))
        if loop.variable is not None:
            runs = bool(convergence.formulas.of(loop.variable).values)
            return model.Loop(body, _header(loop), may_skip=not runs)
        # A barrier can guard the back edge only if every way round passes a gap.
        at_end = bool(body) and isinstance(body[-1], model.Gap) and "continue" not in strays
        at_start = convergence.positions(block, together, all_alive)[0] and place.together
        guardable = at_end or (at_start and not place.quiet and not loop.touches)
        return model.Loop(body, _header(loop), unguarded=guardable)


def _whole(item: Item) -> model.Access:
    return model.Access(*map(frozenset, (item.reads, item.writes - item.copies, item.copies)))


def _header(item: Item) -> model.Access:
    buffers: dict[str, list[int]] = {"read": [], "write": [], "copy": []}
    for touch in item.touches:
        buffers[touch.kind].append(touch.buffer)
    return model.Access(*map(frozenset, buffers.values()))
