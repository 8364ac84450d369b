"""Finds the barriers at which a ring's contents are dead, as between a persistent kernel's tiles.

    for tile in ...:
        for k in range(n):
            load(ring[s], bar[s]); wait(bar[s]); read(ring[s])
        cta_sync()                  the ring is dead here, so the epilogue may take its bytes

Suppose that an mbarrier is drained at a barrier, that its loads go to all of its destinations in
turn, and that each phase expects the bytes of all of them. Two loads of one destination in flight
would race, so a thread that sees a later phase end knows that each destination was loaded again.
The ring is dead at the barrier if only such threads read them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ....ir.tree import Path
from ...outline import AsyncCall, Outline
from .drain import Drain, Place, State
from .reads import Read
from .terms import Threads

_Bytes = tuple[int, int, int]
"""A buffer, and the start and the end of some bytes in it."""


class Refills(Drain):
    """An observer that also follows which bytes are loaded and read.

    - ``filled``: for each mbarrier, the bytes that its loads write.
    - ``expected``: for each mbarrier, the bytes in a phase that each of its arrivals implies.
    - ``lap_lengths``: for each mbarrier, how many destinations it loads before one comes again.
    - ``in_use``: each barrier with an mbarrier that is not always drained there.
    - ``stale_reads``: bytes that are read, with a barrier since which an mbarrier showed no phase.
    """

    def __init__(self, uses: Sequence[AsyncCall], outline: Outline) -> None:
        super().__init__(uses, outline)
        self.filled: dict[Place, set[_Bytes]] = {}
        self.expected: dict[Place, set[int | None]] = {}
        self.lap_lengths: dict[Place, set[int]] = {}
        self.barriers: set[Path] = set()
        self.in_use: set[tuple[Path, Place]] = set()
        self.reads: set[_Bytes] = set()
        self.stale_reads: set[tuple[_Bytes, Path, Place]] = set()

    def event(self, state: State, what: Any, threads: Threads, numbers: Sequence[int]) -> State:
        """Record the bytes of a read, a load or an arrival, and return the counts after it."""
        if isinstance(what, Read):
            start, end = numbers[0] // what.line * what.line, numbers[1] + what.width
            read = what.buffer, start, end + -end % what.line
            self.reads.add(read)
            for place, mbarrier in state:
                since = (path for path, stale in mbarrier.stale if stale & threads)
                self.stale_reads.update((read, path, place) for path in since)
            return state
        place, number, size = (what.mbarrier, numbers[0]), numbers[1], numbers[2]
        if what.operation.kind == "load":
            state = self._after_load(state, place, (what.memory, numbers[3], numbers[3] + size))
            if threads.bit_count() > 1:
                self.expected.setdefault(place, set()).add(None)
        elif what.operation.kind == "arrive" and (counts := dict(state).get(place)):
            in_a_phase = size * counts.needed if number == 1 else None
            self.expected.setdefault(place, set()).add(in_a_phase)
        return super().event(state, what, threads, numbers)

    def _after_load(self, state: State, place: Place, destination: _Bytes) -> State:
        """Add a destination to its mbarrier's lap. One that comes again starts the next lap."""
        self.filled.setdefault(place, set()).add(destination)
        mbarriers = dict(state)
        if old := mbarriers.get(place):
            lap = old.lap
            if destination in lap:
                self.lap_lengths.setdefault(place, set()).add(len(lap))
                lap = frozenset()
            mbarriers[place] = old._replace(lap=lap | {destination})
        return tuple(mbarriers.items())

    def barrier(self, state: State, path: Path, is_whole_block: bool) -> State:
        """Return the counts after a barrier, since which no thread has yet seen a phase end."""
        self.barriers.add(path)
        mbarriers = []
        for place, old in super().barrier(state, path, is_whole_block):
            if old.doubt or not is_whole_block:
                self.in_use.add((path, place))
            # If one thread has seen a phase since an earlier barrier, all of them now know of it.
            stale = {at: s for at, s in old.stale if s == self.everyone or not is_whole_block}
            stale[path] = self.everyone
            mbarriers.append((place, old._replace(stale=tuple(sorted(stale.items())))))
        return tuple(mbarriers)

    def dead_at(self, buffer: int) -> set[Path]:
        """Return the barriers at which a buffer that only bulk loads write is dead."""
        places = [p for p, filled in self.filled.items() if any(b[0] == buffer for b in filled)]
        if self.has_given_up or not all(map(self._is_filled_by_every_phase, places)):
            return set()
        if not all(self._is_loaded(read) for read in self.reads if read[0] == buffer):
            return set()
        alive = {path for path, place in self.in_use if place in places}
        for read, path, place in self.stale_reads:
            if read[0] == buffer and any(_overlap(read, b) for b in self.filled.get(place, ())):
                alive.add(path)
        return self.barriers - alive

    def _is_loaded(self, read: _Bytes) -> bool:
        """Return whether a read starts and ends in bytes that are loaded.

        If not, some load may spread its bytes more widely than is thought.
        """
        buffer, start, end = read
        filled = set().union(*self.filled.values())
        ends = (buffer, start, start + 1), (buffer, end - 1, end)
        return all(any(_overlap(byte, destination) for destination in filled) for byte in ends)

    def _is_filled_by_every_phase(self, place: Place) -> bool:
        filled = sorted(self.filled[place])
        return (
            place not in self.doubts
            and self.lap_lengths.get(place, set()) <= {len(filled)}
            and not any(_overlap(*pair) for pair in pairwise(filled))
            and self.expected.get(place) == {sum(end - start for _, start, end in filled)}
        )


def _overlap(first: _Bytes, second: _Bytes) -> bool:
    return first[0] == second[0] and first[1] < second[2] and second[1] < first[2]
