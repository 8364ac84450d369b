"""Watches one shared allocation for races, pending copies and buffers that clobber each other."""

from typing import Protocol

import numpy as np

from ..findings import Findings, Site
from ..values import Array
from .access import ByteAccess, report_conflict
from .cells import Dense
from .detector import RaceDetector
from .ordering import Warps


class Watcher(Protocol):
    """Looks for further hazards in an allocation."""

    def check(self, access: ByteAccess) -> None: ...
    def barrier(self) -> None: ...


class Hazards:
    """Checks each access to one shared allocation, and adds the hazards to ``findings``."""

    def __init__(self, size: int, warps: Warps, findings: Findings) -> None:
        self.size, self.findings = size, findings
        self.races = RaceDetector(Dense(size), warps, findings)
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
        self.races.clear()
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
                report_conflict(self.findings, "clobbered-read", site, buffer, thread, access, i)
                return None
        return foreign

    def write(self, access: ByteAccess, changes: Array) -> None:
        """Check a write that ``changes`` some of its bytes, and make its buffer their owner."""
        name = self.names.setdefault(access.buffer, len(self.names))
        # Threads that write the same value to one buffer cannot harm each other.
        is_new = changes | (self.owner[access.bytes] != name)
        self.check(access, changes=is_new | access.is_asynchronous)
        self.owner[access.bytes] = name
        writer = self.writers.setdefault((access.site, access.buffer), len(self.writers))
        self.last_writer[access.bytes], self.last_thread[access.bytes] = writer, access.threads
        if access.buffer not in self.written:
            self.written[access.buffer] = np.zeros(self.size, bool)
        self.written[access.buffer][access.bytes] = True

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

    def check(self, access: ByteAccess, changes: Array = True, log: bool = True) -> None:
        """Report what an access races with. If ``log`` is set, record it for later checks."""
        if self.pending and np.count_nonzero(self.is_pending[access.span.start : access.span.stop]):
            is_pending = self.is_pending[access.bytes]
            if is_pending.any():
                i = int(is_pending.argmax())
                copy = next(c for c in self.pending if access.bytes[i] in c.bytes)
                earlier = copy.site, copy.buffer, copy.threads[copy.bytes == access.bytes[i]][0]
                report_conflict(self.findings, "pending-copy", *earlier, access, i)
        if self.watcher:
            self.watcher.check(access)
        self.races.check(access, changes)
        if log and access.how not in ("asynchronous", "tracked"):
            self.races.record(access)
