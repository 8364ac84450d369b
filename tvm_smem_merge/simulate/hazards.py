"""Watches one shared allocation for races, pending copies and buffers that clobber each other."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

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

How = Literal["plain", "atomic", "mbarrier", "asynchronous", "tracked"]
"""What makes an access: a load or a store, an atomic, an operation on an mbarrier, a bulk copy or a
wgmma on behalf of its thread, or a ``cp.async`` that an mbarrier tracks."""


@dataclass(eq=False)
class ByteAccess:
    """One access by many threads: thread ``owners[i]`` touches element ``places[i]``.

    Each element has ``size`` bytes, and all lie within the byte range ``span``.
    """

    kind: str
    site: Site
    buffer: str
    owners: Array
    places: Array
    size: int
    time: int
    span: range
    how: How = "plain"

    @property
    def is_asynchronous(self) -> bool:
        """Whether the access is made in the asynchronous proxy."""
        return self.how == "asynchronous"

    @cached_property
    def bytes(self) -> Array:
        """The offset of every byte that is touched."""
        return (self.places[:, None] * self.size + np.arange(self.size)).ravel()

    @cached_property
    def threads(self) -> Array:
        """The thread for each of ``bytes``."""
        return self.owners.repeat(self.size)

    def may_meet(self, other: "ByteAccess") -> bool:
        """Return whether the byte ranges of two accesses overlap."""
        return self.span.start < other.span.stop and other.span.start < self.span.stop


class Watcher(Protocol):
    """Looks for further hazards in an allocation."""

    def check(self, access: ByteAccess) -> None: ...
    def barrier(self) -> None: ...


class _Shadow:
    """Shadow memory for one kind of access since the last barrier, as in FastTrack.

    It keeps two accesses for each byte. One is the latest. The other is by another warp if there is
    one, and otherwise the latest by another thread. Whatever races with any earlier access races
    with one of these two.
    """

    def __init__(self, size: int, warps: Warps) -> None:
        self.size, self.warps, self.is_empty = size, warps, True
        self.sources: dict[tuple[Site, str], int] = {}
        self._is_blank = True
        # Accesses are recorded lazily, as a barrier clears most before they are ever compared.
        self._backlog: list[ByteAccess] = []
        self._backlog_elements = 0

    @cached_property
    def _latest(self) -> Array:
        """Each byte's latest access, as three rows: thread, time and number in ``sources``."""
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
        """Yield the earlier accesses that race with the bytes of ``access`` where it ``matters``.

        Each is given as its site, buffer and thread, and an index into ``access.bytes``.
        """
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
        """Record the accesses in the backlog."""
        for access in self._backlog:
            source = self.sources.setdefault((access.site, access.buffer), len(self.sources))
            # Threads are in ascending order. For each byte, the first and the last are enough.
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
    """Checks each access to one shared allocation, and adds the hazards to ``findings``."""

    def __init__(self, size: int, warps: Warps, findings: Findings) -> None:
        self.size, self.warps, self.findings = size, warps, findings
        self.shadows: dict[tuple[str, int], _Shadow] = defaultdict(lambda: _Shadow(size, warps))
        self.watcher: Watcher | None = None
        self.pending: list[ByteAccess] = []
        self.is_pending = np.zeros(size, bool)
        # For each byte, its last writer: which (site, buffer), and which thread.
        self.writers: dict[tuple[Site, str], int] = {}
        self.last_writer, self.last_thread = np.full((2, size), -1, np.int32)
        # For each buffer, a mask of the bytes that it has ever written.
        self.written: dict[str, Array] = {}
        # A number for each buffer, and for each byte the number of the buffer that wrote it last.
        self.names: dict[str, int] = {}
        self.owner = np.full(size, -1, np.int32)

    def barrier(self) -> None:
        """Forget the accesses so far, which a block-wide barrier orders before all later ones."""
        for shadow in self.shadows.values():
            shadow.clear()
        if self.watcher:
            self.watcher.barrier()

    def is_own(self, buffer: str, span: range) -> bool:
        """Return whether each byte in ``span`` is unwritten or was last written by ``buffer``."""
        owners = self.owner[span.start : span.stop]
        is_other = owners != self.names.get(buffer, -1)
        return not np.count_nonzero(is_other) or not np.count_nonzero(is_other & (owners >= 0))

    def read(self, access: ByteAccess) -> Array | None:
        """Check a read, and return a mask of its bytes that another buffer wrote last, or None.

        Those bytes are undefined for the reader. If its own buffer wrote them earlier, a
        "clobbered-read" is reported instead, and None is returned.
        """
        self.check(access)
        if self.is_own(access.buffer, access.span):
            return None
        owner = self.owner[access.bytes]
        foreign = (owner >= 0) & (owner != self.names.get(access.buffer))
        if foreign.any() and access.buffer in self.written:
            clobbered = foreign & self.written[access.buffer][access.bytes]
            if clobbered.any():
                i = int(clobbered.argmax())
                site, buffer = list(self.writers)[self.last_writer[access.bytes[i]]]
                thread = self.last_thread[access.bytes[i]]
                self._report("clobbered-read", site, buffer, thread, access, i)
                return None
        return foreign

    def write(self, access: ByteAccess, old: Array, new: Array, kept: Array) -> None:
        """Check a write, and record its buffer as the owner of the bytes.

        For each byte of the access, ``old`` is the value before, ``new`` is what the thread wrote,
        and ``kept`` is what memory holds now. The last two differ if another thread's write won.
        """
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
        is_lost = (new != kept) & (winners != access.threads)
        if is_lost.any():
            i = int(is_lost.argmax())
            self._report("write-after-write", access.site, access.buffer, winners[i], access, i)

    def start_copy(self, access: ByteAccess) -> None:
        """Check the start of an asynchronous copy, and mark its bytes as pending."""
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
        """Report what an access races with. If ``log`` is set, record it for later checks.

        A race with an access of the same kind is reported only for the bytes where it ``matters``.
        """
        if self.pending and np.count_nonzero(self.is_pending[access.span.start : access.span.stop]):
            is_pending = self.is_pending[access.bytes]
            if is_pending.any():
                i = int(is_pending.argmax())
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
        if log and access.how not in ("asynchronous", "tracked") and len(access.owners):
            # With vector clocks, a write may be ordered after one warp's reads and still race
            # with another's. So each warp's reads then have a separate shadow.
            warp = 0
            if isinstance(self.warps, Clocks) and access.kind == "read":
                warp = int(access.owners[0]) // self.warps.size
            self.shadows[access.kind, warp].add(access)

    def _report(
        self, kind: str, site: Site, buffer: str, thread: int, later: ByteAccess, i: int
    ) -> None:
        threads, start = (thread, later.threads[i]), later.bytes[i - i % later.size]
        buffers = buffer, later.buffer
        self.findings.add(kind, (site, later.site), threads, buffers, start, later.size)
