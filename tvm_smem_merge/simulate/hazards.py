"""Watches one shared allocation for races, pending copies and buffers that clobber each other."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .findings import Findings, Site
from .values import Array

# What each kind of access races with. Atomics do not race with each other.
_RACES = {
    "read": {"write": "read-after-write", "atomic": "read-after-write"},
    "write": {
        "read": "write-after-read",
        "write": "write-after-write",
        "atomic": "write-after-write",
    },
    "atomic": {"read": "write-after-read", "write": "write-after-write"},
}
# A statement that has been seen to race this often is not searched again.
_MOST_SEARCHES = 4


class Warps:
    """When each warp last synchronised. With ``lockstep``, a warp's threads never race."""

    def __init__(self, threads: int, size: int, lockstep: bool) -> None:
        self.size, self.lockstep, self.now = size, lockstep, 0
        self.synced_at = np.zeros(-(-threads // size), np.int64)

    def sync(self, threads: Array) -> None:
        self.now += 1
        self.synced_at[threads // self.size] = self.now

    def unordered(self, earlier: Array, then: Array, later: Array) -> Array:
        """Return whether nothing orders thread ``earlier``, at time ``then``, before ``later``."""
        warp = later // self.size
        apart = earlier // self.size != warp
        return (
            apart if self.lockstep else apart | (earlier != later) & (then >= self.synced_at[warp])
        )


@dataclass(eq=False)
class Access:
    """``threads[i]`` touches byte ``bytes[i]``, as part of an element of ``size`` bytes."""

    kind: str
    site: Site
    buffer: str
    threads: Array
    bytes: Array
    size: int
    time: int


class _Trail:
    """The accesses of one kind since the last barrier, with a summary for each byte."""

    def __init__(self, size: int) -> None:
        self.log: list[Access] = []
        self._summarised = 0
        self._first, self._last, self._time = np.full((3, size), -1, np.int32)

    def suspects(self, access: Access, warps: Warps) -> Array:
        """Return where in ``access`` there may be a race. Reads are summarised only when needed."""
        for old in self.log[self._summarised :]:
            self._first[old.bytes[self._last[old.bytes] < 0]] = np.iinfo(np.int32).max
            np.minimum.at(self._first, old.bytes, old.threads)
            np.maximum.at(self._last, old.bytes, old.threads)
            self._time[old.bytes] = old.time
        self._summarised = len(self.log)
        first, last, time = (each[access.bytes] for each in (self._first, self._last, self._time))
        threads = access.threads
        return (last >= 0) & (
            warps.unordered(first, time, threads) | warps.unordered(last, time, threads)
        )

    def clear(self) -> None:
        if self._summarised:
            self._last.fill(-1)
        self.log, self._summarised = [], 0


class Hazards:
    def __init__(self, size: int, warps: Warps, findings: Findings) -> None:
        self.size, self.warps, self.findings = size, warps, findings
        self.trails = {kind: _Trail(size) for kind in _RACES}
        self.pending: list[Access] = []
        self.is_pending = np.zeros(size, bool)
        # For each byte, its last writer: which (site, buffer), and which thread.
        self.writers: dict[tuple[Site, str], int] = {}
        self.last_writer, self.last_thread = np.full((2, size), -1, np.int32)
        # For each buffer: the bytes that it has written, and those that it wrote last.
        self.written: dict[str, Array] = {}
        self.names: dict[str, int] = {}
        self.owner = np.full(size, -1, np.int32)
        self.searches: Counter[Site] = Counter()

    def barrier(self) -> None:
        for trail in self.trails.values():
            trail.clear()

    def read(self, access: Access) -> Array:
        """Return which bytes another buffer wrote last. To this one they are undefined."""
        self._check(access)
        owner = self.owner[access.bytes]
        foreign = (owner >= 0) & (owner != self.names.get(access.buffer))
        if foreign.any() and access.buffer in self.written:
            for i in np.flatnonzero(foreign & self.written[access.buffer][access.bytes])[:1]:
                site, buffer = list(self.writers)[self.last_writer[access.bytes[i]]]
                self._report(
                    "clobbered-read", site, buffer, self.last_thread[access.bytes[i]], access, i
                )
                return np.zeros_like(foreign)
        return foreign

    def write(self, access: Access, old: Array, new: Array, kept: Array) -> None:
        """The bytes held ``old``, were given ``new``, and of those ``kept`` the last thread's."""
        name = self.names.setdefault(access.buffer, len(self.names))
        # Threads that write the same value to one buffer cannot harm each other.
        self._check(access, matters=(old != new) | (self.owner[access.bytes] != name))
        self.owner[access.bytes] = name
        writer = self.writers.setdefault((access.site, access.buffer), len(self.writers))
        self.last_writer[access.bytes], self.last_thread[access.bytes] = writer, access.threads
        if access.buffer not in self.written:
            self.written[access.buffer] = np.zeros(self.size, bool)
        self.written[access.buffer][access.bytes] = True
        winners = self.last_thread[access.bytes]
        for i in np.flatnonzero((new != kept) & (winners != access.threads))[:1]:
            self._report("write-after-write", access.site, access.buffer, winners[i], access, i)

    def start_copy(self, access: Access) -> None:
        self._check(access, log=False)
        self.pending.append(access)
        self.is_pending[access.bytes] = True

    def finish_copy(self, access: Access, threads: Array) -> None:
        """Forget the part of a pending copy that ``threads`` have waited for."""
        done = np.isin(access.threads, threads)
        self.is_pending[access.bytes[done]] = False
        access.threads, access.bytes = access.threads[~done], access.bytes[~done]
        if done.all():
            self.pending.remove(access)

    def _check(self, access: Access, matters: Array = True, log: bool = True) -> None:
        if self.pending:
            for i in np.flatnonzero(self.is_pending[access.bytes])[:1]:
                copy = next(c for c in self.pending if access.bytes[i] in c.bytes)
                thread = copy.threads[copy.bytes == access.bytes[i]][0]
                self._report("pending-copy", copy.site, copy.buffer, thread, access, i)
        for kind, race in _RACES[access.kind].items():
            trail = self.trails[kind]
            if trail.log and self.searches[access.site] < _MOST_SEARCHES:
                suspects = trail.suspects(access, self.warps)
                if kind == access.kind:
                    suspects &= matters
                self._search(race, trail, access, np.flatnonzero(suspects))
        if log:
            self.trails[access.kind].log.append(access)

    def _search(self, race: str, trail: _Trail, access: Access, suspects: Array) -> None:
        """The summary can cry wolf within a warp, so find the other access itself."""
        for i in suspects[:: max(1, len(suspects) // 8)]:
            for old in reversed(trail.log):
                others = old.threads[old.bytes == access.bytes[i]]
                others = others[self.warps.unordered(others, old.time, access.threads[i])]
                if len(others):
                    self.searches[access.site] += 1
                    self._report(race, old.site, old.buffer, others[0], access, i)
                    return

    def _report(
        self, kind: str, site: Site, buffer: str, thread: int, later: Access, i: int
    ) -> None:
        threads, start = (thread, later.threads[i]), later.bytes[i - i % later.size]
        self.findings.add(
            kind, (site, later.site), threads, (buffer, later.buffer), start, later.size
        )
