"""Watches one shared allocation for races, pending copies and buffers that clobber each other."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from .findings import Findings, Site
from .ordering import Clocks, Warps
from .values import Array

# What each kind of access races with. Atomics do not race with each other.
_RAW, _WAR, _WAW = "read-after-write", "write-after-read", "write-after-write"
_RACES = {
    "read": {"write": _RAW, "atomic": _RAW},
    "write": {"read": _WAR, "write": _WAW, "atomic": _WAW},
    "atomic": {"read": _WAR, "write": _WAW},
}
_MAX_BACKLOG_ELEMENTS = 1 << 18


@dataclass(eq=False)
class ByteAccess:
    """``owners[i]`` touches element ``places[i]``, of ``size`` bytes. All are within ``span``."""

    kind: str
    site: Site
    buffer: str
    owners: Array
    places: Array
    size: int
    time: int
    span: range
    is_asynchronous: bool = False
    """Whether a bulk copy or a wgmma makes it, on behalf of its thread."""

    @cached_property
    def bytes(self) -> Array:
        return (self.places[:, None] * self.size + np.arange(self.size)).ravel()

    @cached_property
    def threads(self) -> Array:
        """The thread for each of ``bytes``."""
        return self.owners.repeat(self.size)

    def may_meet(self, other: "ByteAccess") -> bool:
        return self.span.start < other.span.stop and other.span.start < self.span.stop


class Watcher(Protocol):
    """Looks for further hazards in an allocation."""

    def check(self, access: ByteAccess) -> None: ...
    def barrier(self) -> None: ...


class _Shadow:
    """Two of each byte's accesses of one kind since the last barrier, as in FastTrack.

    One is the latest. The other is by another warp if there is one, and else the latest by another
    thread. Whatever races with any earlier access races with one of these two.
    """

    def __init__(self, size: int, warps: Warps) -> None:
        self.size, self.warps, self.is_empty = size, warps, True
        self.sources: dict[tuple[Site, str], int] = {}
        self._is_blank = True
        # Most accesses meet a barrier before anything is compared with them.
        self._backlog: list[ByteAccess] = []
        self._backlog_elements = 0

    @cached_property
    def _latest(self) -> Array:
        """Rows of threads, times and sources."""
        return np.full((3, self.size), -1, np.int32)

    @cached_property
    def _other(self) -> Array:
        return np.full((3, self.size), -1, np.int32)

    def add(self, access: ByteAccess) -> None:
        self.is_empty = False
        self._backlog.append(access)
        self._backlog_elements += len(access.places) + 256
        if self._backlog_elements > _MAX_BACKLOG_ELEMENTS:
            self._catch_up()

    def races(self, access: ByteAccess, matters: Array) -> Iterator[tuple[Site, str, int, int]]:
        """Yield each earlier statement that races, its buffer and thread, and where in ours."""
        if self._is_blank and not any(map(access.may_meet, self._backlog)):
            return
        self._catch_up()
        seen = set()
        for slot in (self._latest, self._other):
            threads, times, sources = slot[:, access.bytes]
            is_unordered = self.warps.unordered(threads, times, access.threads)
            is_race = (threads >= 0) & matters & is_unordered
            places = np.flatnonzero(is_race)
            for source, first in zip(*np.unique(sources[places], return_index=True), strict=True):
                if source not in seen:
                    seen.add(source)
                    yield *list(self.sources)[source], threads[places[first]], places[first]

    def clear(self) -> None:
        if not self._is_blank:
            self._latest[0] = self._other[0] = -1
        self._backlog, self._backlog_elements, self.is_empty, self._is_blank = [], 0, True, True

    def _catch_up(self) -> None:
        for access in self._backlog:
            source = self.sources.setdefault((access.site, access.buffer), len(self.sources))
            # Threads come in rising order. Of those on one byte, the first and the last will do.
            owners = np.empty(self._latest.shape[1], np.int32)
            owners[access.bytes[::-1]] = access.threads[::-1]
            first = owners[access.bytes]
            self._record(access.bytes, first, access.time, source)
            if (is_later := first != access.threads).any():
                self._record(access.bytes[is_later], access.threads[is_later], access.time, source)
            self._is_blank = False
        self._backlog, self._backlog_elements = [], 0

    def _record(self, places: Array, threads: Array, time: int, source: int) -> None:
        latest, other, size = self._latest[0, places], self._other[0, places], self.warps.size
        if (differs := (latest >= 0) & (latest != threads)).any():
            is_needed = (other >= 0) & (other // size != threads // size)
            moved = places[differs & ~is_needed]
            self._other[:, moved] = self._latest[:, moved]
        self._latest[0, places], self._latest[1:, places] = threads, [[time], [source]]


class Hazards:
    """Is told of each access to one allocation, and adds what it finds to ``findings``."""

    def __init__(self, size: int, warps: Warps, findings: Findings) -> None:
        self.size, self.warps, self.findings = size, warps, findings
        self.shadows: dict[tuple[str, int], _Shadow] = defaultdict(lambda: _Shadow(size, warps))
        self.watcher: Watcher | None = None
        self.pending: list[ByteAccess] = []
        self.is_pending = np.zeros(size, bool)
        # For each byte, its last writer: which (site, buffer), and which thread.
        self.writers: dict[tuple[Site, str], int] = {}
        self.last_writer, self.last_thread = np.full((2, size), -1, np.int32)
        # For each buffer: the bytes that it has written, and those that it wrote last.
        self.written: dict[str, Array] = {}
        self.names: dict[str, int] = {}
        self.owner = np.full(size, -1, np.int32)

    def barrier(self) -> None:
        for shadow in self.shadows.values():
            shadow.clear()
        if self.watcher:
            self.watcher.barrier()

    def is_own(self, buffer: str, span: range) -> bool:
        """Return whether no other buffer was the last to write any of some bytes."""
        owners = self.owner[span.start : span.stop]
        is_other = owners != self.names.get(buffer, -1)
        return not np.count_nonzero(is_other) or not np.count_nonzero(is_other & (owners >= 0))

    def read(self, access: ByteAccess) -> Array | None:
        """Return which bytes another buffer wrote last, if any. To this one they are undefined."""
        self.check(access)
        if self.is_own(access.buffer, access.span):
            return None
        owner = self.owner[access.bytes]
        foreign = (owner >= 0) & (owner != self.names.get(access.buffer))
        if foreign.any() and access.buffer in self.written:
            for i in np.flatnonzero(foreign & self.written[access.buffer][access.bytes])[:1]:
                site, buffer = list(self.writers)[self.last_writer[access.bytes[i]]]
                thread = self.last_thread[access.bytes[i]]
                self._report("clobbered-read", site, buffer, thread, access, i)
                return None
        return foreign

    def write(self, access: ByteAccess, old: Array, new: Array, kept: Array) -> None:
        """The bytes held ``old``, were given ``new``, and of those ``kept`` the last thread's."""
        name = self.names.setdefault(access.buffer, len(self.names))
        # Threads that write the same value to one buffer cannot harm each other.
        is_new = (old != new) | (self.owner[access.bytes] != name)
        self.check(access, matters=is_new | access.is_asynchronous)
        self.owner[access.bytes] = name
        writer = self.writers.setdefault((access.site, access.buffer), len(self.writers))
        self.last_writer[access.bytes], self.last_thread[access.bytes] = writer, access.threads
        if access.buffer not in self.written:
            self.written[access.buffer] = np.zeros(self.size, bool)
        self.written[access.buffer][access.bytes] = True
        winners = self.last_thread[access.bytes]
        for i in np.flatnonzero((new != kept) & (winners != access.threads))[:1]:
            self._report("write-after-write", access.site, access.buffer, winners[i], access, i)

    def start_copy(self, access: ByteAccess) -> None:
        self.check(access, log=False)
        self.pending.append(access)
        self.is_pending[access.bytes] = True

    def finish_copy(self, access: ByteAccess, have_waited: Array) -> None:
        """Forget the part of a pending copy that some of the block's threads have waited for."""
        done = have_waited[access.threads]
        self.is_pending[access.bytes[done]] = False
        access.threads, access.bytes = access.threads[~done], access.bytes[~done]
        if done.all():
            self.pending.remove(access)

    def check(self, access: ByteAccess, matters: Array = True, log: bool = True) -> None:
        """Report what an access races with, and ``log`` it for those to come."""
        if self.pending and np.count_nonzero(self.is_pending[access.span.start : access.span.stop]):
            for i in np.flatnonzero(self.is_pending[access.bytes])[:1]:
                copy = next(c for c in self.pending if access.bytes[i] in c.bytes)
                thread = copy.threads[copy.bytes == access.bytes[i]][0]
                self._report("pending-copy", copy.site, copy.buffer, thread, access, i)
        if self.watcher:
            self.watcher.check(access)
        for (kind, _), shadow in self.shadows.items():
            if not shadow.is_empty and (race := _RACES[access.kind].get(kind)):
                races = shadow.races(access, matters | (kind != access.kind))
                for site, buffer, thread, i in races:
                    self._report(race, site, buffer, thread, access, i)
        if log and not access.is_asynchronous and len(access.owners):
            # Where warps order each other in pairs, a write may race with any one's reads.
            is_apart = isinstance(self.warps, Clocks) and access.kind == "read"
            self.shadows[
                access.kind, int(access.owners[0]) // self.warps.size if is_apart else 0
            ].add(access)

    def _report(
        self, kind: str, site: Site, buffer: str, thread: int, later: ByteAccess, i: int
    ) -> None:
        threads, start = (thread, later.threads[i]), later.bytes[i - i % later.size]
        buffers = buffer, later.buffer
        self.findings.add(kind, (site, later.site), threads, buffers, start, later.size)
