"""Stops a run that is stuck in a loop, but lets one go on that is merely long."""

from time import monotonic
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import CheckError
from .findings import Site
from .memory import Memory
from .values import Array

ADVICE = (
    "If its inputs were made up, give it real ones, with --inputs on the command line. "
    "Otherwise check a smaller problem."
)
# A loop is watched after ALERT_SECONDS, and stopped after PATIENCE_SECONDS more with no progress.
ALERT_SECONDS, PATIENCE_SECONDS = 2, 12
MAX_TRUSTED_TRIPS = 1 << 16
"""A ``for`` with more trips is watched as a ``while`` is, since its bound may be garbage."""


class Watchdog:
    """Watches loops for progress, which is to touch global memory that they have not touched yet.

    Memory is finite, so an endless loop runs out of progress, while a persistent or grid-stride
    loop makes some on each trip. To cost nothing in a short run, accesses are recorded only once
    ``is_alert`` is set.
    """

    def __init__(self) -> None:
        self.is_alert = False
        self._progressed_at = 0.0
        self._touched: WeakKeyDictionary[Memory, Array] = WeakKeyDictionary()

    def touch(self, memory: Memory, offsets: Array) -> None:
        """Record an access to the bytes at these offsets of a global allocation."""
        if memory not in self._touched:
            self._touched[memory] = np.zeros(len(memory.data), bool)
        if not self._touched[memory][offsets].all():
            self._touched[memory][offsets] = True
            self._progressed_at = monotonic()

    def start_block(self) -> None:
        """Forget all accesses, as each block may read what an earlier one did."""
        self.is_alert = False
        self._touched.clear()

    def start_loop(self) -> float:
        """Return the time to give ``repeat`` for a loop that starts now."""
        return monotonic()

    def repeat(self, loop: Site, started_at: float, trips: int) -> None:
        """Raise CheckError if a loop that is about to start another trip is stuck."""
        now = monotonic()
        if now - started_at < ALERT_SECONDS:
            return
        if not self.is_alert:
            self.is_alert, self._progressed_at = True, now
        if now - max(started_at, self._progressed_at) >= PATIENCE_SECONDS:
            place = f"{loop.location}: " if loop.location else ""
            raise CheckError(
                f"check stopped in {loop.kernel} after {trips:,} trips of a loop that seems stuck, "
                f"as it reaches no new global memory: {place}{loop.text}. {ADVICE}"
            )
