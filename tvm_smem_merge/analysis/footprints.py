"""The bytes that a block touches as it runs one access over all its threads and loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .indices import IndexExpr, IndexExprs
from .outline import Block, IfStatement, LoopStatement, Region, Statement

Mask = int
"""A bit for each byte of a buffer."""
Trips = tuple[tuple[IndexExpr, int], ...]
"""Loop variables that are held at one value."""

MOST_POINTS = 1 << 18


@dataclass(frozen=True)
class Footprint:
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
        same_bytes = (self.start, self.width) == (other.start, other.width)
        return same_bytes and self.guards <= other.guards and self.loops <= other.loops


class FootprintAnalysis:
    """Finds the sweeps of an outline's items, and works out their bytes."""

    def __init__(self, formulas: IndexExprs) -> None:
        self.formulas = formulas
        self.work = 0
        self._found: dict[tuple[Statement, int, bool], set[Footprint]] = {}
        self._masks: dict[tuple[Footprint, int, Trips], Mask | None] = {}

    def sweeps(self, item: Statement, buffer: int, writing: bool) -> set[Footprint]:
        """Return the item's writes or reads of a buffer, under the guards within the item."""
        if buffer not in (item.writes if writing else item.reads):
            return set()
        if (item, buffer, writing) not in self._found:
            self._found[item, buffer, writing] = set(self._sweeps(item, buffer, writing))
        return self._found[item, buffer, writing]

    def of_all(self, block: Block, buffer: int, writing: bool) -> set[Footprint]:
        users = block.users.get(buffer, ())
        return set().union(*(self.sweeps(block.items[i], buffer, writing) for i in users))

    def _sweeps(self, item: Statement, buffer: int, writing: bool) -> Iterator[Footprint]:
        for touch in item.touches:
            if touch.buffer == buffer and (touch.kind != "read") == writing:
                yield self._sweep(touch.region())
        blocks = [self.of_all(block, buffer, writing) for block in item.blocks]
        if isinstance(item, IfStatement):
            in_both = set.intersection(*blocks) if blocks[1:] else set()
            yield from in_both
            condition = self.formulas.of(item.condition)
            guards = condition, self.formulas.make(np.logical_not, condition)
            for guard, arm in zip(guards, blocks, strict=False):
                yield from (replace(s, guards=s.guards | {guard}) for s in arm - in_both)
        elif isinstance(item, LoopStatement):
            is_while = item.variable is None
            counter = self.formulas.unknown() if is_while else self.formulas.of(item.variable)
            if item.blocks[0].has_jumps:
                counter = self.formulas.unknown()
            loops = set() if counter.values else {counter}
            yield from (replace(sweep, loops=sweep.loops | loops) for sweep in blocks[0])

    def _sweep(self, region: Region | None) -> Footprint:
        if region is None:
            return Footprint(None)
        formulas = self.formulas
        start = formulas.offset(region.start)
        if region.rows > 1:
            row = formulas.lane("row", region.rows)
            down = formulas.make(operator.mul, row, formulas.offset(region.pitch))
            start = formulas.make(operator.add, start, down)
        guards = () if region.guard is None else [formulas.of(region.guard)]
        return Footprint(start, region.width, frozenset(guards))

    def surely(self, sweep: Footprint, size: int, trips: Trips) -> Mask | None:
        """Return exactly the bytes of the sweep, if they can be worked out."""
        if sweep.loops or not all(guard.exact for guard in sweep.guards):
            return None
        return self.possibly(sweep, size, trips)

    def possibly(self, sweep: Footprint, size: int, trips: Trips = ()) -> Mask | None:
        """Return at least the bytes of the sweep, or None if they may be any."""
        if (sweep, size, trips) not in self._masks:
            self._masks[sweep, size, trips] = self._mask(sweep, size, trips)
        return self._masks[sweep, size, trips]

    def _mask(self, sweep: Footprint, size: int, trips: Trips) -> Mask | None:
        if sweep.start is None or not sweep.start.exact:
            return None
        guards = [guard for guard in sweep.guards if guard.exact]
        known: dict[IndexExpr, Any] = dict(trips)
        free = [*sweep.start.variables.union(*(guard.variables for guard in guards)) - known.keys()]
        ranges = [variable.values or range(0) for variable in free]
        points = math.prod(map(len, ranges))
        if points > MOST_POINTS:
            return None
        self.work += 1 + (points + size) // 4096
        axes = np.ix_(*(np.arange(r.start, r.stop, r.step) for r in ranges))
        known.update(zip(free, axes, strict=True))
        with np.errstate(all="ignore"):
            starts = sweep.start.evaluate(known)
            happens = (starts >= 0) & (starts <= size - sweep.width)
            for guard in guards:
                happens = np.logical_and(happens, guard.evaluate(known))
        starts = np.broadcast_to(starts, np.shape(happens))[happens]
        is_start = np.zeros(size, bool)
        is_start[starts] = True
        mask, width = int.from_bytes(np.packbits(is_start, bitorder="little"), "little"), 1
        while width < sweep.width:
            step = min(width, sweep.width - width)
            mask, width = mask | mask << step, width + step
        return mask
