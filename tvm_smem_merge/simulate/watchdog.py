"""Counts steps, and stops a run that is too long, or that is stuck in a loop."""

from weakref import WeakKeyDictionary

import numpy as np

from ..errors import CheckError
from .findings import Site
from .memory import Memory
from .values import Array

MAX_TRUSTED_TRIPS = 1 << 16
"""A ``for`` with more trips is watched as a ``while`` is, since its bound may be garbage."""
_ADVICE = (
    "If its inputs were made up, give it real ones, with --inputs on the command line. "
    "Otherwise raise max_steps (--max-steps), or check a smaller problem."
)


class Watchdog:
    """Watches loops for progress, which is to touch global memory that they have not touched yet.

    Memory is finite, so an endless loop runs out of progress, while a persistent or grid-stride
    loop makes some on each trip. A loop is stuck after a tenth of ``max_steps`` with none. To cost
    nothing in a short run, accesses are recorded only once a long loop has set ``is_alert``.
    """

    def __init__(self, max_steps: int) -> None:
        self.max_steps, self.steps, self.is_alert = max_steps, 0, False
        self._patience, self._progressed_at = max_steps // 10, 0
        self._touched: WeakKeyDictionary[Memory, Array] = WeakKeyDictionary()

    def step(self, site: Site) -> None:
        """Count a statement, and raise CheckError if it is one too many."""
        self.steps += 1
        if self.steps > self.max_steps:
            raise CheckError(
                f"check stopped in {site.kernel} after {self.max_steps:,} steps, at: {site.text}. "
                f"The kernel may loop for ever. {_ADVICE}"
            )

    def touch(self, memory: Memory, offsets: Array) -> None:
        """Record an access to the bytes at these offsets of a global allocation."""
        if memory not in self._touched:
            self._touched[memory] = np.zeros(len(memory.data), bool)
        if not self._touched[memory][offsets].all():
            self._touched[memory][offsets] = True
            self._progressed_at = self.steps

    def start_block(self) -> None:
        """Forget all accesses, as each block may read what an earlier one did."""
        self.is_alert = False
        self._touched.clear()

    def repeat(self, loop: Site, started_at: int, trips: int) -> None:
        """Raise CheckError if a loop is stuck. It began when ``steps`` was ``started_at``."""
        if self.steps - started_at < self._patience // 10:
            return
        if not self.is_alert:
            self.is_alert, self._progressed_at = True, self.steps
        if self.steps - max(started_at, self._progressed_at) > self._patience:
            place = f"{loop.location}: " if loop.location else ""
            raise CheckError(
                f"check stopped in {loop.kernel} after {trips:,} trips of a loop that seems stuck, "
                f"as it has reached no new global memory in {self._patience:,} steps: "
                f"{place}{loop.text}. {_ADVICE}"
            )
