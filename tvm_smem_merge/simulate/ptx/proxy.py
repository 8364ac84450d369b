"""Watches a shared allocation for the hazards of bulk copies, wgmma and mbarriers."""

from dataclasses import dataclass

import numpy as np

from ..findings import Findings, Site
from ..races.access import ByteAccess, report_conflict
from ..races.ordering import Asynchronous, Clocks
from ..values import Array

MBARRIER_BYTES = 8


@dataclass(eq=False)
class Operation(Asynchronous):
    """An asynchronous access to the bytes of ``mask``, which starts at byte ``low``."""

    site: Site
    buffer: str
    thread: int
    writes: bool
    low: int
    mask: Array


class AsyncProxy:
    """Checks the accesses to one allocation against the asynchronous operations on it.

    ``latest`` is the operation that the last access started, if it started one. ``mbarriers`` has
    the site, the buffer and the thread of each valid mbarrier's ``init``, by offset.
    """

    def __init__(self, size: int, clocks: Clocks, findings: Findings) -> None:
        self.clocks, self.findings = clocks, findings
        self.operations: list[Operation] = []
        self.latest: Operation | None = None
        self.mbarriers: dict[int, tuple[Site, str, int]] = {}
        self._sources: dict[tuple[Site, str], int] = {}
        # For each byte's last ordinary read and write, rows of threads, times and sources.
        self._ordinary = np.full((2, 3, size), -1, np.int32)
        # The same rows for the bytes that a tracked cp.async wrote last, if there has been one.
        self._tracked: Array | None = None

    def barrier(self) -> None:
        """Forget the operations that every thread knows to be complete."""
        known = self.clocks.known
        self.operations = [op for op in self.operations if known[:, op.column].min() < op.time]

    def check(self, access: ByteAccess) -> None:
        """Report an access's hazards, and record it for later checks."""
        self.latest = None
        if not len(access.bytes):
            return
        low, high, writes = access.bytes.min(), access.bytes.max() + 1, access.writes
        for operation in self.operations:
            if (
                (writes or operation.writes)
                and low < operation.low + len(operation.mask)
                and operation.low < high
            ):
                self._check_against(operation, access)
        if access.how != "mbarrier":
            self._check_mbarriers(access, low, high)
        if self._tracked is not None:
            self._check_tracked(access, self._tracked)
        if access.is_asynchronous:
            self._check_fences(access)
            self._start(access, low, high)
        else:
            source = self._sources.setdefault((access.site, access.buffer), len(self._sources))
            threads, times, sources = self._rows_for(access)
            threads[access.bytes], times[access.bytes] = access.threads, access.time
            sources[access.bytes] = source

    def _rows_for(self, access: ByteAccess) -> Array:
        """Return the rows in which an access outside the asynchronous proxy is recorded."""
        if access.how != "tracked":
            return self._ordinary[int(access.writes)]
        if self._tracked is None:
            self._tracked = np.full_like(self._ordinary[0], -1)
        self._ordinary[1, 0, access.bytes] = -1  # the copy's start was recorded as a write
        return self._tracked

    def _check_tracked(self, access: ByteAccess, tracked: Array) -> None:
        """Report an access that is not ordered after a ``cp.async`` that an mbarrier tracks."""
        threads, times, sources = tracked[:, access.bytes]
        kinds = {"pending-copy": False, "missing-proxy-fence": access.is_asynchronous}
        for kind, is_fenced in kinds.items():
            columns = self.clocks.copy_columns(threads, is_fenced)
            is_hazard = (threads >= 0) & (times >= self.clocks.known[access.threads, columns])
            if is_hazard.any():
                i = int(is_hazard.argmax())
                site, buffer = list(self._sources)[sources[i]]
                report_conflict(self.findings, kind, site, buffer, threads[i], access, i)
                break
        if access.writes:  # later accesses are checked against this write instead
            tracked[0, access.bytes] = -1

    def _check_against(self, earlier: Operation, access: ByteAccess) -> None:
        places = access.bytes - earlier.low
        meets = (places >= 0) & (places < len(earlier.mask))
        meets[meets] = earlier.mask[places[meets]]
        is_pending = self.clocks.known[access.threads, earlier.column] < earlier.time
        is_hazard = meets & is_pending
        if is_hazard.any():
            i = int(is_hazard.argmax())
            kind = "pending-copy" if earlier.writes else "pending-read"
            report_conflict(
                self.findings, kind, earlier.site, earlier.buffer, earlier.thread, access, i
            )
        if access.writes:  # later accesses are checked against this write instead
            earlier.mask[places[meets]] = False

    def _check_mbarriers(self, access: ByteAccess, low: int, high: int) -> None:
        """Report an ordinary access to a valid mbarrier, or a second ``init`` of it."""
        for start, (site, buffer, thread) in self.mbarriers.items():
            # A read through another buffer is reported as clobbered or undefined instead.
            is_use = access.writes or buffer == access.buffer
            if is_use and low < start + MBARRIER_BYTES and start < high:
                overwrites = (access.bytes - start) // MBARRIER_BYTES == 0
                if overwrites.any():
                    i = int(overwrites.argmax())
                    report_conflict(self.findings, "live-mbarrier", site, buffer, thread, access, i)

    def _check_fences(self, access: ByteAccess) -> None:
        """Report an asynchronous access that follows an ordinary one with no proxy fence.

        An earlier write always needs a fence. An earlier read needs one only before a write to
        another buffer, because pipelines commonly refill a stage that was only read without one.
        """
        sources = list(self._sources)
        is_other = np.array([*(buffer != access.buffer for _, buffer in sources), False])
        for was_write in (0, 1) if access.writes else (1,):
            threads, times, origins = self._ordinary[was_write][:, access.bytes]
            matters = (threads >= 0) & (is_other[origins] | bool(was_write))
            lacks_fence = matters & self.clocks.unfenced(threads, times, access.threads)
            if lacks_fence.any():
                i = int(lacks_fence.argmax())
                site, buffer = sources[origins[i]]
                report_conflict(
                    self.findings, "missing-proxy-fence", site, buffer, threads[i], access, i
                )
        if access.writes:
            self._ordinary[:, 0, access.bytes] = -1

    def _start(self, access: ByteAccess, low: int, high: int) -> None:
        mask, thread = np.zeros(high - low, bool), int(access.threads[0])
        mask[access.bytes - low] = True
        self.latest = Operation(access.site, access.buffer, thread, access.writes, low, mask)

        def is_superseded(old: Operation) -> bool:
            """Return whether an older operation no longer needs to be tracked.

            That is so if its bytes were all overwritten, or if the new operation repeats it: a
            thread's operations of one kind complete in order.
            """
            is_same = (old.site, old.thread, old.low) == (access.site, thread, low)
            return not old.mask.any() or (is_same and np.array_equal(old.mask, mask))

        self.operations = [*(op for op in self.operations if not is_superseded(op)), self.latest]
