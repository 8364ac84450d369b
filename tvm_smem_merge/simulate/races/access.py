"""The record of one access to memory, as the race detectors see it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ..findings import Findings, Site
from ..values import Array

How = Literal["plain", "non-coherent", "mbarrier", "asynchronous", "tracked"]
"""What makes an access: an ordinary instruction, a load through the read-only cache, an operation
on an mbarrier, a copy or a wgmma on behalf of its thread, or a ``cp.async`` that an mbarrier
tracks."""


class Strong(NamedTuple):
    """The qualifiers of what PTX calls a strong access: an atomic, relaxed or volatile one.

    An update reads and writes in one step. A reduction is an update that has no result.
    """

    semantics: str = "relaxed"
    scope: str = "gpu"
    is_update: bool = False
    has_result: bool = True

    @property
    def acquires(self) -> bool:
        return self.semantics in ("acquire", "acq_rel", "sc")

    @property
    def releases(self) -> bool:
        return self.semantics in ("release", "acq_rel", "sc")

    @property
    def spans_blocks(self) -> bool:
        """Whether its scope includes other blocks. In a launch without clusters, each is one."""
        return self.scope in ("gpu", "sys")


@dataclass(eq=False)
class ByteAccess:
    """One access by many threads: thread ``owners[i]`` touches element ``places[i]``.

    Each element has ``size`` bytes, and all lie within the byte range ``span``.
    """

    writes: bool
    site: Site
    buffer: str
    owners: Array
    places: Array
    size: int
    time: int
    span: range
    how: How = "plain"
    strong: Strong | None = None

    @property
    def is_asynchronous(self) -> bool:
        """Whether the access may happen at any time until it is waited for."""
        return self.how == "asynchronous"

    @property
    def is_read_of_update(self) -> bool:
        """Whether it is the read of an atomic update, whose write has all the same hazards."""
        return not self.writes and self.strong is not None and self.strong.is_update

    @cached_property
    def bytes(self) -> Array:
        """The offset of every byte that is touched."""
        return (self.places[:, None] * self.size + np.arange(self.size)).ravel()

    @cached_property
    def threads(self) -> Array:
        """The thread for each of ``bytes``."""
        return self.owners.repeat(self.size)

    def may_meet(self, other: ByteAccess) -> bool:
        """Return whether the byte ranges of two accesses overlap."""
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def by(self, is_chosen: Array) -> ByteAccess:
        """Return the part of the access that is made by the threads in a mask of the block."""
        kept = is_chosen[self.owners]
        return replace(self, owners=self.owners[kept], places=self.places[kept])


def report_conflict(
    findings: Findings, kind: str, site: Site, buffer: str, thread: int, later: ByteAccess, i: int
) -> None:
    """Report a conflict between a thread's earlier access and byte ``i`` of a later one."""
    threads, start = (thread, later.threads[i]), later.bytes[i - i % later.size]
    findings.add(kind, (site, later.site), threads, (buffer, later.buffer), start, later.size)
