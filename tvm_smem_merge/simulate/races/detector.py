"""Finds the accesses of a block's threads to one allocation that no synchronisation orders."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ..findings import Findings, Site
from ..values import Array
from .access import ByteAccess, Strong, report_conflict
from .cells import Cells, Dense, grown
from .ordering import Clocks, Warps

# By whether the earlier access writes, and whether the later one does.
_RACES = {
    (True, False): "read-after-write",
    (False, True): "write-after-read",
    (True, True): "write-after-write",
}
_MAX_BACKLOG_ELEMENTS = 1 << 18


class RaceDetector:
    """Checks accesses against those since the last barrier, and adds the races to ``findings``."""

    def __init__(self, cells: Cells, warps: Warps, findings: Findings) -> None:
        self.cells, self.warps, self.findings = cells, warps, findings
        # With vector clocks, a write may be ordered after one warp's reads and still race with
        # another's. So each warp's reads then have a separate shadow, where shadows are small.
        self._is_by_warp = isinstance(warps, Clocks) and isinstance(cells, Dense)
        # By whether the accesses write, whether they are strong, and their warp.
        self._shadows: dict[tuple[bool, bool, int], _Shadow] = {}
        # By offset: the threads that have seen the last strong write there, and when they did.
        self._observers: dict[int, dict[int, int]] = {}

    def check(self, access: ByteAccess, changes: Array = True) -> None:
        """Report what an access races with. Two strong accesses never race.

        Two plain writes race only in the bytes that the later one ``changes``.
        """
        if access.is_read_of_update:
            return
        is_strong = access.strong is not None
        for (wrote, was_strong, _), shadow in self._shadows.items():
            race = _RACES.get((wrote, access.writes))
            if not race or shadow.is_empty or (was_strong and is_strong):
                continue
            matters = True
            if wrote and not is_strong:
                matters = self._is_unobserved(access) if was_strong else changes
            for site, buffer, thread, i in shadow.races(access, matters):
                report_conflict(self.findings, race, site, buffer, thread, access, i)

    def record(self, access: ByteAccess, may_forget: bool = False) -> None:
        """Keep an access for later checks. With ``may_forget``, only the recent ones are kept."""
        if access.is_read_of_update or not len(access.owners):
            return
        if access.strong and (access.strong.has_result or self._observers):
            self._record_observers(access, access.strong)
        is_by_warp = self._is_by_warp and not access.writes
        warp = int(access.owners[0]) // self.warps.size if is_by_warp else 0
        key = access.writes, access.strong is not None, warp
        if key not in self._shadows:
            self._shadows[key] = _Shadow(self.cells, self.warps)
        self._shadows[key].add(access, may_forget)

    def clear(self) -> None:
        """Forget the accesses so far, which a block-wide barrier orders before all later ones."""
        self._observers = {}
        for shadow in self._shadows.values():
            shadow.clear()

    def _record_observers(self, access: ByteAccess, strong: Strong) -> None:
        observes = strong.has_result and (strong.is_update or not access.writes)
        offsets = (access.places * access.size).tolist()
        for offset, thread in zip(offsets, access.owners.tolist(), strict=True):
            if access.writes:
                self._observers.pop(offset, None)
            if observes:
                self._observers.setdefault(offset, {})[thread] = access.time

    def _is_unobserved(self, access: ByteAccess) -> Array:
        """Return the bytes of an access whose strong writes no thread before it has observed.

        In PTX's causality order, a write that a thread has observed precedes all that it does
        next. That is how the last warp to count itself may reset the counter.
        """
        if not self._observers:
            return True
        is_unobserved, offsets = np.ones(len(access.places), bool), access.places * access.size
        for i, offset in enumerate(offsets.tolist()):
            if observers := self._observers.get(offset):
                threads, times = np.array([*observers.items()]).T
                is_unobserved[i] = self.warps.unordered(threads, times, access.owners[i]).all()
        return is_unobserved.repeat(access.size)


def check_within_write(findings: Findings, access: ByteAccess, is_lost: Array) -> None:
    """Report two threads that write different values to one element in a single statement.

    ``is_lost`` marks the elements of the access that memory does not hold afterwards.
    """
    if access.strong or not is_lost.any():
        return
    winners = dict(zip(access.places.tolist(), access.owners.tolist(), strict=True))
    for i in np.flatnonzero(is_lost).tolist():
        if (winner := winners[access.places[i]]) != access.owners[i]:
            earlier = access.site, access.buffer, winner
            report_conflict(findings, "write-after-write", *earlier, access, i * access.size)
            return


def _weight(access: ByteAccess) -> int:
    """Return the memory that an access takes in a backlog, counted in elements."""
    return len(access.places) + 256


class _Shadow:
    """Shadow memory for one kind of access since the last barrier, as in FastTrack.

    It keeps two accesses for each byte. One is the latest. The other is by another warp if there is
    one, and otherwise the latest by another thread. Whatever races with any earlier access races
    with one of these two.
    """

    def __init__(self, cells: Cells, warps: Warps) -> None:
        self.cells, self.warps, self.is_empty = cells, warps, True
        self.sources: dict[tuple[Site, str], int] = {}
        # The latest access and the other, each as three rows: thread, time and number in sources.
        self._slots = np.empty((2, 3, 0), np.int32)
        self._is_blank = True
        # Accesses are recorded lazily, as a barrier clears most before they are ever compared.
        self._backlog: deque[ByteAccess] = deque()
        self._backlog_elements = 0

    def add(self, access: ByteAccess, may_forget: bool) -> None:
        self.is_empty = False
        self._backlog.append(access)
        self._backlog_elements += _weight(access)
        while may_forget and self._backlog_elements > _MAX_BACKLOG_ELEMENTS:
            self._backlog_elements -= _weight(self._backlog.popleft())
        if self._backlog_elements > _MAX_BACKLOG_ELEMENTS:
            self._catch_up()

    def races(self, access: ByteAccess, matters: Array) -> Iterator[tuple[Site, str, int, int]]:
        """Yield the earlier accesses that race with the bytes of ``access`` where it ``matters``.

        Each is given as its site, buffer and thread, and an index into ``access.bytes``.
        """
        if self._is_blank and not any(map(access.may_meet, self._backlog)):
            return
        self._catch_up()
        cells, seen = self._cells_of(access), set()
        for slot in self._slots:
            threads = slot[0].take(cells)
            is_race = (threads >= 0) & (threads != access.threads) & matters
            if not is_race.any():
                continue
            times, sources = slot[1:, cells]
            places = np.flatnonzero(is_race & self.warps.unordered(threads, times, access.threads))
            for source, first in zip(*np.unique(sources[places], return_index=True), strict=True):
                if source not in seen:
                    seen.add(source)
                    yield *list(self.sources)[source], threads[places[first]], places[first]

    def clear(self) -> None:
        if not self._is_blank:
            self._slots[:, 0] = -1
        self._backlog, self._backlog_elements = deque(), 0
        self.is_empty = self._is_blank = True

    def _cells_of(self, access: ByteAccess) -> Array:
        cells = self.cells.of(access)
        self._slots = grown(self._slots, self.cells.count)
        return cells

    def _catch_up(self) -> None:
        """Record the accesses in the backlog."""
        for access in self._backlog:
            source = self.sources.setdefault((access.site, access.buffer), len(self.sources))
            cells = self._cells_of(access)
            # Threads are in ascending order. For each byte, the first and the last are enough.
            owners = np.empty(self.cells.count, np.int32)
            owners[cells[::-1]] = access.threads[::-1]
            first = owners[cells]
            self._record(cells, first, access.time, source)
            if (is_later := first != access.threads).any():
                self._record(cells[is_later], access.threads[is_later], access.time, source)
            self._is_blank = False
        self._backlog, self._backlog_elements = deque(), 0

    def _record(self, cells: Array, threads: Array, time: int, source: int) -> None:
        (latest, other), size = self._slots, self.warps.size
        previous = latest[0].take(cells)
        if (differs := (previous >= 0) & (previous != threads)).any():
            others = other[0].take(cells)
            is_needed = (others >= 0) & (others // size != threads // size)
            moved = cells[differs & ~is_needed]
            other[:, moved] = latest[:, moved]
        latest[0][cells], latest[1][cells], latest[2][cells] = threads, time, source
