"""Proves where a buffer's old contents are dead, although the buffer is read later.

That holds where every byte that was ever written is written again before it is read. It is shown
by finding the same sweep again, which works for any size, or else by counting bytes. Where an
allocation stands is never taken as a hint.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .outline import Block, Item, Repeat
from .sweeps import Mask, Sweep, Sweeper, Trips

# Enough to follow a software pipeline until it has filled every stage.
MOST_TRIPS = 8
# Proofs stop, and buffers stay live, after this much work for each statement.
WORK_PER_STATEMENT = 50


class Prover:
    def __init__(
        self, body: Block, sizes: Sequence[int | None], sweeper: Sweeper, statements: int
    ) -> None:
        """``sizes`` has None for a symbolic one."""
        self.body, self.sizes, self.sweeper = body, sizes, sweeper
        self.most_work = WORK_PER_STATEMENT * max(statements, 100)
        self._all_writes: dict[int, set[Sweep]] = {}

    def discards(self, block: Block, depth: int) -> dict[Item, list[int]]:
        """Return the buffers that are dead before each item of a block inside ``depth`` loops."""
        last_read = {b: i for i, item in enumerate(block.items) for b in item.reads}
        # A proof is worth trying at the first of a run of writes, if there can be old contents.
        maybe_old = set(last_read) if block is not self.body else set()
        found: dict[Item, list[int]] = {}
        for position, item in enumerate(block.items):
            for buffer in sorted(item.writes & maybe_old):
                rest = block.items[position : last_read.get(buffer, -1) + 1]
                if rest and _Proof(self, buffer, depth).holds(rest, block is self.body):
                    found.setdefault(item, []).append(buffer)
            maybe_old = maybe_old - item.writes | item.reads
        return found

    def all_writes(self, buffer: int) -> set[Sweep]:
        if buffer not in self._all_writes:
            self._all_writes[buffer] = self.sweeper.of_all(self.body.items, buffer, writing=True)
        return self._all_writes[buffer]


class _Proof:
    """Runs forward from one point, with the writes whose old bytes may still be there."""

    def __init__(self, prover: Prover, buffer: int, depth: int) -> None:
        self.prover, self.sweeper, self.buffer, self.depth = prover, prover.sweeper, buffer, depth
        self.size = prover.sizes[buffer]
        self.owed = prover.all_writes(buffer)
        self.fresh: list[tuple[Sweep, Trips]] = []

    def holds(self, items: Sequence[Item], nothing_is_read_after: bool) -> bool:
        verdict = self._run(items, ())
        return (nothing_is_read_after or self._is_clean()) if verdict is None else verdict

    def _run(self, items: Sequence[Item], trips: Trips) -> bool | None:
        """Return the verdict, or None if the items leave it open."""
        for item in items:
            self.sweeper.work += 1
            if self.sweeper.work > self.prover.most_work:
                return False
            if item.jumps:
                return self._is_clean()
            if self.buffer in item.reads:
                if self._is_clean():
                    return True
                if self._reads_old_bytes(item, trips):
                    return self._run_first_trips(item, trips)
            self._write(item, trips)
            if not self.owed:
                return True
        return None

    def _run_first_trips(self, item: Item, trips: Trips) -> bool:
        if not isinstance(item, Repeat) or item.variable is None or item.touches:
            return False
        counter = self.sweeper.formulas.of(item.variable)
        for value in (counter.values or ())[:MOST_TRIPS]:
            verdict = self._run(item.blocks[0].items, (*trips, (counter, value)))
            if verdict is not None:
                return verdict
        return self._is_clean()

    def _write(self, item: Item, trips: Trips) -> None:
        for sweep in self.sweeper.sweeps(item, self.buffer, writing=True):
            outer = (v for v in sweep.variables() if v.depth is not None and v.depth < self.depth)
            if sweep.start is None or any(outer):
                continue
            self.fresh.append((sweep, trips))
            if not trips:
                self.owed = {old for old in self.owed if not sweep.includes(old)}

    def _is_clean(self) -> bool:
        old = self._old_bytes()
        return old is not None and not old.any()

    def _reads_old_bytes(self, item: Item, trips: Trips) -> bool:
        if (old := self._old_bytes()) is None:
            return True
        for sweep in self.sweeper.sweeps(item, self.buffer, writing=False):
            read = self.sweeper.possibly(sweep, len(old), trips)
            if read is None or (read & old).any():
                return True
        return False

    def _old_bytes(self) -> Mask | None:
        """Return the bytes that may still be old, or None if any may."""
        if not self.size or not self.fresh:
            return None
        unwritten = np.ones(self.size, bool)
        for sweep, trips in self.fresh:
            if (written := self.sweeper.surely(sweep, self.size, trips)) is not None:
                unwritten &= ~written
        if not unwritten.any():
            return unwritten
        ever = np.zeros(self.size, bool)
        for sweep in self.owed:
            if (written := self.sweeper.possibly(sweep, self.size)) is None:
                return unwritten
            ever |= written
        return unwritten & ever
