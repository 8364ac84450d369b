"""Footprints: the bytes that one access covers, over all of a block's threads and its own loops.

    for i in range(2):
        if tx < n:
            a[i * 64 + tx] = 0.0

With 64 threads, this *may* write bytes 0 to 511. It *must* write none, as ``n`` is unknown.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .indices import Grid, IndexExpr, IndexExprs
from .outline import Access, Block, IfStatement, LoopStatement, Statement

Mask = int
"""A bit for each byte of a buffer."""
Iteration = tuple[tuple[IndexExpr, int], ...]
"""Loop variables that are held at one value."""

MAX_POINTS = 1 << 18


class Footprint(NamedTuple):
    """``width`` bytes at each value of ``start``, or an unknown set if that is None.

    It happens only where all ``guards`` hold, and inside ``loops``, which may not run at all.
    """

    start: IndexExpr | None
    width: int = 0
    guards: frozenset[IndexExpr] = frozenset()
    loops: frozenset[IndexExpr] = frozenset()

    def variables(self) -> frozenset[IndexExpr]:
        parts = (self.start, *self.guards, *self.loops)
        return frozenset().union(*(part.variables for part in parts if part))

    def includes(self, other: Footprint) -> bool:
        """Return whether it has the other's bytes wherever the other happens, for any size."""
        same_bytes = (self.start, self.width) == (other.start, other.width)
        return same_bytes and self.guards <= other.guards and self.loops <= other.loops


class FootprintAnalysis:
    """Finds the footprints of an outline's items, and works out their bytes."""

    def __init__(self, indices: IndexExprs) -> None:
        self.indices = indices
        self.work = 0
        self._found: dict[tuple[Statement, int, bool], set[Footprint]] = {}
        self._masks: dict[tuple[Footprint, int, Iteration], Mask | None] = {}

    def of(self, item: Statement, buffer: int, writing: bool) -> set[Footprint]:
        """Return the item's writes or reads of a buffer, under the guards within the item."""
        if buffer not in (item.writes if writing else item.reads):
            return set()
        if (item, buffer, writing) not in self._found:
            self._found[item, buffer, writing] = set(self._find(item, buffer, writing))
        return self._found[item, buffer, writing]

    def of_all(self, block: Block, buffer: int, writing: bool) -> set[Footprint]:
        users = block.users.get(buffer, ())
        return set().union(*(self.of(block.items[i], buffer, writing) for i in users))

    def _find(self, item: Statement, buffer: int, writing: bool) -> Iterator[Footprint]:
        for effect in item.effects:
            if effect.buffer == buffer and (effect.kind != "read") == writing:
                yield self._of_access(effect.access())
        blocks = [self.of_all(block, buffer, writing) for block in item.blocks]
        if isinstance(item, IfStatement):
            in_both = set.intersection(*blocks) if blocks[1:] else set()
            yield from in_both
            condition = self.indices.of(item.condition)
            guards = condition, self.indices.make(np.logical_not, condition)
            for guard, arm in zip(guards, blocks, strict=False):
                yield from (each._replace(guards=each.guards | {guard}) for each in arm - in_both)
        elif isinstance(item, LoopStatement):
            if item.variable is None or any(each.jumps for each in item.blocks[0].items):
                counter = self.indices.unknown()
            else:
                counter = self.indices.of(item.variable)
            for each in blocks[0]:
                yield each if counter.values else each._replace(loops=each.loops | {counter})

    def _of_access(self, access: Access | None) -> Footprint:
        if access is None:
            return Footprint(None)
        indices = self.indices
        start = indices.offset((*access.base, (access.index, access.unit)))
        if access.rows > 1:
            pitch = indices.offset(((access.pitch, access.unit),))
            down = indices.make(operator.mul, indices.lane("row", access.rows), pitch)
            start = indices.make(operator.add, start, down)
        guards = () if access.predicate is None else [indices.of(access.predicate)]
        return Footprint(start, access.width, frozenset(guards))

    def must(self, footprint: Footprint, size: int, iteration: Iteration) -> Mask | None:
        """Return exactly the bytes of the footprint, if they can be worked out."""
        if footprint.loops or not all(guard.exact for guard in footprint.guards):
            return None
        return self.may(footprint, size, iteration)

    def may(self, footprint: Footprint, size: int, iteration: Iteration = ()) -> Mask | None:
        """Return at least the bytes of the footprint, or None if they may be any."""
        if (footprint, size, iteration) not in self._masks:
            self._masks[footprint, size, iteration] = self._mask(footprint, size, iteration)
        return self._masks[footprint, size, iteration]

    def _mask(self, footprint: Footprint, size: int, iteration: Iteration) -> Mask | None:
        if footprint.start is None or not footprint.start.exact:
            return None
        guards = [guard for guard in footprint.guards if guard.exact]
        variables = footprint.start.variables.union(*(guard.variables for guard in guards))
        axes = {each: each.values or range(0) for each in variables - dict(iteration).keys()}
        if (points := math.prod(map(len, axes.values()))) > MAX_POINTS:
            return None
        self.work += 1 + (points + size) // 4096
        grid = Grid(axes, iteration)
        starts = grid.at(footprint.start)
        last = size - footprint.width
        if guards or starts.min(initial=0) < 0 or starts.max(initial=0) > last:
            happens = (starts >= 0) & (starts <= last)
            for guard in guards:
                happens = np.logical_and(happens, grid.at(guard))
            starts = np.broadcast_to(starts, np.shape(happens))[happens]
        is_start = np.zeros(size, bool)
        is_start[starts] = True
        mask, width = int.from_bytes(np.packbits(is_start, bitorder="little"), "little"), 1
        while width < footprint.width:
            step = min(width, footprint.width - width)
            mask, width = mask | mask << step, width + step
        return mask
