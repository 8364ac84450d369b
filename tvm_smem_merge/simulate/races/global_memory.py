"""Watches the accesses of one block's threads to global memory."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from ..findings import Findings, Site
from ..values import Array
from .access import ByteAccess, report_conflict
from .cells import Labels, Paged
from .detector import RaceDetector
from .ordering import Asynchronous, Clocks, Warps


@dataclass(eq=False)
class Transfer(Asynchronous):
    """An asynchronous copy's access to global memory."""

    memory: Hashable
    access: ByteAccess


class _Transfers:
    """The transfers that read one array, or those that write it.

    They are indexed by byte only once an access may conflict with them, which for most never comes.
    """

    def __init__(self) -> None:
        # A transfer replaces one that it repeats, or a loop with no barrier would pile them up.
        self.recent: dict[tuple[Site, range], Transfer] = {}
        self._indexed: list[Transfer] = []
        self._labels = Labels()

    def meeting(self, access: ByteAccess) -> list[Transfer]:
        """Return the latest transfers to have touched the bytes of an access."""
        for transfer in self.recent.values():
            self._labels.set(transfer.access, len(self._indexed))
            self._indexed.append(transfer)
        self.recent = {}
        numbers = np.unique(self._labels.of(access)).tolist() if self._indexed else []
        return [self._indexed[number] for number in numbers if number >= 0]


class GlobalHazards:
    """Checks each access of a block to global memory, and adds the hazards to ``findings``."""

    def __init__(self, warps: Warps, findings: Findings) -> None:
        self.warps, self.findings = warps, findings
        self._detectors: dict[Hashable, RaceDetector] = {}
        self._written: set[Hashable] = set()
        # By array, and by whether they write.
        self._transfers: dict[tuple[Hashable, bool], _Transfers] = defaultdict(_Transfers)
        self._latest: Transfer | None = None

    def check(self, memory: Hashable, access: ByteAccess, changes: Array = True) -> None:
        """Report an access's hazards, and record it. A write ``changes`` some of its bytes."""
        if access.is_read_of_update or not len(access.places):
            return
        if access.writes:
            self._written.add(memory)
            self._check_transfers(memory, False, access, True)
        self._check_transfers(memory, True, access, changes)
        self._detector(memory).check(access, changes)
        if access.is_asynchronous:
            self._latest = Transfer(memory, access)
            self._transfers[memory, access.writes].recent[access.site, access.span] = self._latest
        else:
            self._record(memory, access)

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
            self._record(transfer.memory, done)
        transfer.access = access.by(~have_waited)
        recent = self._transfers[transfer.memory, False].recent
        if not len(transfer.access.places) and recent.get((access.site, access.span)) is transfer:
            del recent[access.site, access.span]

    def barrier(self) -> None:
        """Forget what a block-wide barrier orders before all later accesses."""
        self._detectors.clear()
        if isinstance(self.warps, Clocks):
            known = self.warps.known
            for each in self._transfers.values():
                recent = each.recent.items()
                each.recent = {key: t for key, t in recent if known[:, t.column].min() < t.time}

    def _detector(self, memory: Hashable) -> RaceDetector:
        if memory not in self._detectors:
            self._detectors[memory] = RaceDetector(Paged(), self.warps, self.findings)
        return self._detectors[memory]

    def _record(self, memory: Hashable, access: ByteAccess) -> None:
        # Most arrays are only read, and remembering all their reads would cost many times more
        # than running the kernel does.
        self._detector(memory).record(access, may_forget=memory not in self._written)

    def _check_transfers(
        self, memory: Hashable, writes: bool, access: ByteAccess, matters: Array
    ) -> None:
        """Report an access to what an asynchronous copy may still write, or else still read."""
        if (memory, writes) not in self._transfers:
            return
        for transfer in self._transfers[memory, writes].meeting(access):
            earlier, is_hazard = transfer.access, matters
            if earlier.strong and access.strong:
                continue
            if isinstance(self.warps, Clocks):
                known = self.warps.known[access.threads, transfer.column]
                is_hazard = is_hazard & (known < transfer.time)
            if (
                np.any(is_hazard)
                and (meets := is_hazard & np.isin(access.bytes, earlier.bytes)).any()
            ):
                i, kind = int(meets.argmax()), "pending-copy" if writes else "pending-read"
                thread = earlier.threads[earlier.bytes == access.bytes[i]][0]
                report_conflict(
                    self.findings, kind, earlier.site, earlier.buffer, thread, access, i
                )
