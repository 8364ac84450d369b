"""Watches a shared allocation for the hazards of bulk copies, wgmma and mbarriers."""

from dataclasses import dataclass

import numpy as np

from ..findings import Findings, Site
from ..hazards import ByteAccess
from ..ordering import Clocks
from ..values import Array

_NEVER = np.iinfo(np.int32).max
MBARRIER_BYTES = 8


@dataclass(eq=False)
class Operation:
    """An asynchronous access to the bytes of ``mask``, which starts at byte ``low``.

    A thread may assume that it is complete once the thread's vector clock has reached ``time`` in
    ``column``.
    """

    site: Site
    buffer: str
    thread: int
    writes: bool
    low: int
    mask: Array
    column: int = 0
    time: int = _NEVER


class AsyncProxy:
    """Checks the accesses to one allocation against the asynchronous operations on it.

    ``latest`` is the operation that the last access started, if it started one. ``mbarriers`` has
    the site and the buffer of each valid mbarrier, by offset.
    """

    def __init__(self, size: int, clocks: Clocks, findings: Findings) -> None:
        self.clocks, self.findings = clocks, findings
        self.operations: list[Operation] = []
        self.latest: Operation | None = None
        self.mbarriers: dict[int, tuple[Site, str]] = {}
        self._sources: dict[tuple[Site, str], int] = {}
        # For each byte's last ordinary read and write, rows of threads, times and sources.
        self._ordinary = np.full((2, 3, size), -1, np.int32)

    def barrier(self) -> None:
        """Forget the operations that every thread knows to be complete."""
        known = self.clocks.known
        self.operations = [op for op in self.operations if known[:, op.column].min() < op.time]

    def check(self, access: ByteAccess) -> None:
        """Report an access's hazards, and record it for later checks."""
        self.latest = None
        if not len(access.bytes):
            return
        low, high, writes = access.bytes.min(), access.bytes.max() + 1, access.kind != "read"
        for operation in self.operations:
            if (
                (writes or operation.writes)
                and low < operation.low + len(operation.mask)
                and operation.low < high
            ):
                self._check_against(operation, access)
        if access.kind == "write":
            self._check_mbarriers(access, low, high)
        if access.is_asynchronous:
            self._check_fences(access)
            self._start(access, low, high)
        else:
            source = self._sources.setdefault((access.site, access.buffer), len(self._sources))
            threads, times, sources = self._ordinary[int(writes)]
            threads[access.bytes], times[access.bytes] = access.threads, access.time
            sources[access.bytes] = source

    def _check_against(self, earlier: Operation, access: ByteAccess) -> None:
        places = access.bytes - earlier.low
        meets = (places >= 0) & (places < len(earlier.mask))
        meets[meets] = earlier.mask[places[meets]]
        is_pending = self.clocks.known[access.threads, earlier.column] < earlier.time
        is_hazard = meets & is_pending
        if is_hazard.any():
            i = int(is_hazard.argmax())
            kind = "pending-copy" if earlier.writes else "pending-read"
            self._report(kind, earlier.site, earlier.buffer, earlier.thread, access, i)
        if access.kind != "read":  # later accesses are checked against this write instead
            earlier.mask[places[meets]] = False

    def _check_mbarriers(self, access: ByteAccess, low: int, high: int) -> None:
        for start, (site, buffer) in self.mbarriers.items():
            if buffer != access.buffer and low < start + MBARRIER_BYTES and start < high:
                overwrites = (access.bytes - start) // MBARRIER_BYTES == 0
                if overwrites.any():
                    i = int(overwrites.argmax())
                    self._report("live-mbarrier", site, buffer, access.threads[i], access, i)

    def _check_fences(self, access: ByteAccess) -> None:
        """Report an asynchronous access that follows an ordinary one with no proxy fence.

        An earlier write always needs a fence. An earlier read needs one only before a write to
        another buffer, because pipelines commonly refill a stage that was only read without one.
        """
        sources = list(self._sources)
        is_other = np.array([*(buffer != access.buffer for _, buffer in sources), False])
        for was_write in (0, 1) if access.kind == "write" else (1,):
            threads, times, origins = self._ordinary[was_write][:, access.bytes]
            matters = (threads >= 0) & (is_other[origins] | bool(was_write))
            lacks_fence = matters & self.clocks.unfenced(threads, times, access.threads)
            if lacks_fence.any():
                i = int(lacks_fence.argmax())
                site, buffer = sources[origins[i]]
                self._report("missing-proxy-fence", site, buffer, threads[i], access, i)
        if access.kind == "write":
            self._ordinary[:, 0, access.bytes] = -1

    def _start(self, access: ByteAccess, low: int, high: int) -> None:
        mask, thread = np.zeros(high - low, bool), int(access.threads[0])
        mask[access.bytes - low] = True
        self.latest = Operation(
            access.site, access.buffer, thread, access.kind != "read", low, mask
        )

        def is_superseded(old: Operation) -> bool:
            """Return whether an older operation no longer needs to be tracked.

            That is so if its bytes were all overwritten, or if the new operation repeats it: a
            thread's operations of one kind complete in order.
            """
            is_same = (old.site, old.thread, old.low) == (access.site, thread, low)
            return not old.mask.any() or (is_same and np.array_equal(old.mask, mask))

        self.operations = [*(op for op in self.operations if not is_superseded(op)), self.latest]

    def _report(
        self, kind: str, site: Site, buffer: str, thread: int, later: ByteAccess, i: int
    ) -> None:
        threads, buffers = (thread, later.threads[i]), (buffer, later.buffer)
        self.findings.add(kind, (site, later.site), threads, buffers, later.bytes[i], later.size)
