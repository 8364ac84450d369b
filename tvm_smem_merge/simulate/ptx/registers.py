"""Watches a warp's registers for accesses that ``wgmma``'s fence and wait do not order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..findings import Findings, Site
from ..memory import Memory, Pointer
from ..values import Array

_WORD, _WARPS_IN_GROUP = 4, 4
ORDINARY, LEFT_OPERAND = "ordinary", "left operand"


class _Use(NamedTuple):
    """An access to a register, with the number of fences and commits that came before it.

    ``role`` is ``ORDINARY``, ``LEFT_OPERAND``, or the shape of the wgmma that accumulates there.
    """

    site: Site
    role: str
    fences: int
    group: int


class Registers:
    """The wgmma state of one warp, and the last use of each word of its local buffers.

    ``executed`` counts how often the warp has run each wgmma instruction.
    """

    def __init__(self, first_thread: int, findings: Findings) -> None:
        self.first_thread, self.findings = first_thread, findings
        self.executed: Counter[Site] = Counter()
        self._fences = self._commits = self._completed = 0
        self._uses: WeakKeyDictionary[Memory, dict[int, _Use]] = WeakKeyDictionary()
        self._is_suspended = False

    def fence(self) -> None:
        """Order the accesses so far before later wgmma."""
        self._fences += 1

    def commit(self) -> None:
        """Close the current group of wgmma."""
        self._commits += 1

    def wait(self, in_flight: int) -> None:
        """Complete all but the latest ``in_flight`` groups."""
        self._completed = max(self._completed, self._commits - in_flight)

    def require_first_fence(self, site: Site) -> None:
        """Report a wgmma that no fence at all comes before."""
        if not self._fences:
            self.findings.add("missing-wgmma-fence", [site], [self.first_thread])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Ignore the loads and stores by which the simulator itself carries out a wgmma."""
        self._is_suspended = True
        yield
        self._is_suspended = False

    def access(self, site: Site, pointer: Pointer, offsets: Array, role: str = ORDINARY) -> None:
        """Check and record an access to the bytes at ``offsets`` of a local buffer."""
        if self._is_suspended:
            return
        uses = self._uses.setdefault(pointer.memory, {})
        use, hazards = _Use(site, role, self._fences, self._commits), dict[_Use, int]()
        for word in np.unique(offsets // _WORD).tolist():
            last = uses.get(word)
            if last and self._hazard(last, role):
                hazards.setdefault(last, word)
            # A register that is in flight stays so, whatever else touches it.
            if not (last and role == ORDINARY and self._is_in_flight(last)):
                uses[word] = use
        for last, word in hazards.items():
            place = [pointer.buffer], word * _WORD, _WORD
            kind = self._hazard(last, role)
            self.findings.add(kind, [last.site, site], [self.first_thread], *place)

    def _is_in_flight(self, use: _Use) -> bool:
        return use.role != ORDINARY and use.group >= self._completed

    def _hazard(self, last: _Use, role: str) -> str:
        """Return the kind of finding for a use that follows ``last``, or "" if it is allowed."""
        if role == last.role:  # wgmma of one shape accumulate in order, and reads do not conflict
            return ""
        are_accumulators = not {role, last.role} & {ORDINARY, LEFT_OPERAND}
        if self._is_in_flight(last) and not are_accumulators:
            return "pending-register"
        # With no fence at all, the wgmma has been reported already.
        lacks_fence = role != ORDINARY and last.fences == self._fences > 0
        return "missing-wgmma-fence" if lacks_fence else ""


def require_whole_warpgroups(warps: Sequence[Registers], warp_size: int) -> None:
    """Report a wgmma instruction that the four warps of a group did not run equally often."""
    for first in range(0, len(warps), _WARPS_IN_GROUP):
        group = warps[first : first + _WARPS_IN_GROUP]
        for site in dict.fromkeys(site for warp in group for site in warp.executed):
            counts = [warp.executed[site] for warp in group]
            counts += [0] * (_WARPS_IN_GROUP - len(group))
            if min(counts) < max(counts):
                threads = (
                    (first + counts.index(n)) * warp_size for n in (max(counts), min(counts))
                )
                group[0].findings.add("divergent-warpgroup", [site], threads)
                break
