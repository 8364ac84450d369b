"""Watches the writes of one launch to global memory, for races between its blocks.

Blocks can order their writes through a flag, as in a serial split-K: one block runs a fence and
then a strong write, and another sees that by a strong read. This is tracked by block and by array,
not by thread and by element, so it may miss a race, but never reports writes that are ordered.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ..findings import Findings, Site, index_text
from ..values import Array
from .access import ByteAccess, Strong
from .cells import Labels
from .ordering import joined


class _Write(NamedTuple):
    """A statement's writes in the ``block``-th block to run, after so many release ``fences``."""

    site: Site
    buffer: str
    block: int
    fences: int


class Grid:
    """Checks the accesses of a launch's blocks, which run in turn.

    A vector clock here has an entry for each block: zero, or one more than the release fences that
    the block had run when it made a strong write that has been seen.
    """

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self._indices: list[tuple[int, ...]] = []
        self._writes: list[_Write] = []
        self._numbers: dict[_Write, int] = {}
        # The write that last changed each byte, by array and by whether the write is strong.
        self._writers: dict[tuple[Hashable, bool], Labels] = defaultdict(Labels)
        self._published: dict[Hashable, Array] = {}
        self._known: Array = ()
        self._fences = 0

    def start_block(self, index: tuple[int, ...]) -> None:
        """Record that the block with this ``blockIdx`` runs from now on."""
        self._indices.append(index)
        self._numbers, self._known, self._fences = {}, (), 0

    def fence(self, strong: Strong) -> None:
        """Run a memory fence, or the fence that is part of a strong write."""
        self._fences += strong.releases and strong.spans_blocks

    def read(self, memory: Hashable, access: ByteAccess) -> None:
        """Learn what a strong read sees, and check that a non-coherent one sees no write."""
        strong = access.strong
        if strong and strong.spans_blocks and strong.has_result and memory in self._published:
            self._known = joined(self._known, self._published[memory])
        if access.how == "non-coherent":
            for is_strong in (False, True):
                for write, i in self._earlier(memory, is_strong, access, True):
                    self._report("non-coherent-read", write, access, i)

    def write(self, memory: Hashable, access: ByteAccess, changes: Array) -> None:
        """Report a write that ``changes`` what another block wrote, unless they are ordered."""
        block = len(self._indices) - 1
        strong = access.strong if access.strong and access.strong.spans_blocks else None
        if strong:
            self.fence(strong)
            self._publish(memory, block)
        elif block:
            self._check_against(memory, access, changes, was_strong=True)
        if block:
            self._check_against(memory, access, changes, was_strong=False)
        write = _Write(access.site, access.buffer, block, self._fences)
        if write not in self._numbers:
            self._numbers[write] = len(self._writes)
            self._writes.append(write)
        self._writers[memory, strong is not None].set(access, self._numbers[write], changes)

    def _check_against(
        self, memory: Hashable, access: ByteAccess, changes: Array, was_strong: bool
    ) -> None:
        """Report the strong or the plain writes of earlier blocks that a write races with."""
        for write, i in self._earlier(memory, was_strong, access, changes):
            known = self._known[write.block] if write.block < len(self._known) else 0
            # Only a plain write needs a fence between it and the flag.
            is_ordered = known > write.fences + (0 if was_strong else 1)
            if write.block != len(self._indices) - 1 and not is_ordered:
                self._report("cross-block-write", write, access, i)

    def _publish(self, memory: Hashable, block: int) -> None:
        clock = joined(self._published.get(memory, ()), np.zeros(block + 1, np.int32))
        clock[block] = self._fences + 1
        self._published[memory] = joined(clock, self._known)

    def _earlier(
        self, memory: Hashable, is_strong: bool, access: ByteAccess, matters: Array
    ) -> list[tuple[_Write, int]]:
        """Return the writes to an access's bytes where it ``matters``, each with one such byte."""
        if (writers := self._writers.get((memory, is_strong))) is None:
            return []
        numbers = writers.of(access)
        if not len(places := np.flatnonzero((numbers >= 0) & matters)):
            return []
        distinct, firsts = np.unique(numbers[places], return_index=True)
        return [(self._writes[n], i) for n, i in zip(distinct, places[firsts], strict=True)]

    def _report(self, kind: str, write: _Write, later: ByteAccess, i: int) -> None:
        sites, buffers = (write.site, later.site), (write.buffer, later.buffer)
        reason = f"the earlier write is by block {index_text(self._indices[write.block])}"
        start = later.bytes[i - i % later.size]
        self.findings.add(kind, sites, [later.threads[i]], buffers, start, later.size, reason)
