"""Watches the accesses of one block's threads to global memory."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from ..findings import Findings
from ..values import Array
from .access import ByteAccess, report_conflict
from .cells import Paged
from .detector import RaceDetector
from .ordering import NEVER, Clocks, Warps


@dataclass(eq=False)
class Transfer:
    """An asynchronous copy's access to global memory.

    A thread may assume that it is complete once the thread's vector clock has reached ``time`` in
    ``column``.
    """

    memory: Hashable
    access: ByteAccess
    column: int = 0
    time: int = NEVER


class GlobalHazards:
    """Checks each access of a block to global memory, and adds the hazards to ``findings``."""

    def __init__(self, warps: Warps, findings: Findings) -> None:
        self.warps, self.findings = warps, findings
        self._detectors: dict[Hashable, RaceDetector] = {}
        # By allocation and by whether they write. A transfer replaces one that it repeats, as a
        # block with no barriers would otherwise collect them without end.
        self._transfers: dict[tuple[Hashable, bool], dict[Hashable, Transfer]] = defaultdict(dict)
        self._latest: Transfer | None = None

    def check(self, memory: Hashable, access: ByteAccess, changes: Array = True) -> None:
        """Report an access's hazards, and record it. A write ``changes`` some of its bytes."""
        # The write of an atomic update has all the hazards that its read has.
        is_part_of_update = access.strong and access.strong.is_update and not access.writes
        if is_part_of_update or not len(access.places):
            return
        if self._transfers:
            self._check_transfers(memory, access, changes)
        detector = self._detector(memory)
        detector.check(access, changes)
        if access.is_asynchronous:
            self._latest = Transfer(memory, access)
            self._transfers[memory, access.writes][access.site, access.span] = self._latest
        else:
            detector.record(access)

    def take_transfer(self) -> Transfer | None:
        """Return the transfer that has been started since the last call, if there is one."""
        transfer, self._latest = self._latest, None
        return transfer

    def finish(self, transfer: Transfer, have_waited: Array, is_ordinary: bool) -> None:
        """End the part of a ``cp.async``'s read that some of the block's threads have waited for.

        If ``is_ordinary``, other threads must then treat it like a load that is made now.
        """
        access = transfer.access
        if is_ordinary:
            done = replace(access.by(have_waited), time=self.warps.now, how="plain")
            self._detector(transfer.memory).record(done)
        transfer.access = access.by(~have_waited)
        reads = self._transfers[transfer.memory, False]
        if not len(transfer.access.places) and reads.get((access.site, access.span)) is transfer:
            del reads[access.site, access.span]

    def barrier(self) -> None:
        """Forget what a block-wide barrier orders before all later accesses."""
        self._detectors.clear()
        if isinstance(self.warps, Clocks):
            known = self.warps.known.min(0)
            for key, transfers in self._transfers.items():
                pending = {k: t for k, t in transfers.items() if known[t.column] < t.time}
                self._transfers[key] = pending

    def _detector(self, memory: Hashable) -> RaceDetector:
        if memory not in self._detectors:
            self._detectors[memory] = RaceDetector(Paged(), self.warps, self.findings)
        return self._detectors[memory]

    def _check_transfers(self, memory: Hashable, access: ByteAccess, changes: Array) -> None:
        """Report an access to what an asynchronous copy may still write, or still read."""
        for transfer in self._transfers[memory, True].values():
            if not (transfer.access.strong and access.strong):
                self._check_against(transfer, access, changes, "pending-copy")
        if access.writes:
            for transfer in self._transfers[memory, False].values():
                if not (transfer.access.strong and access.strong):
                    self._check_against(transfer, access, True, "pending-read")

    def _check_against(
        self, transfer: Transfer, access: ByteAccess, matters: Array, kind: str
    ) -> None:
        earlier = transfer.access
        if not earlier.may_meet(access):
            return
        if isinstance(self.warps, Clocks):
            matters = matters & (self.warps.known[access.threads, transfer.column] < transfer.time)
        if np.any(matters) and (meets := matters & np.isin(access.bytes, earlier.bytes)).any():
            i = int(meets.argmax())
            thread = earlier.threads[earlier.bytes == access.bytes[i]][0]
            report_conflict(self.findings, kind, earlier.site, earlier.buffer, thread, access, i)
