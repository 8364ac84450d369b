"""Tracks the happens-before order of a block's accesses, between block-wide barriers."""

import numpy as np

from .values import Array


class Warps:
    """Orders accesses by when each warp last synchronised.

    With ``lockstep``, the threads of one warp never race.
    """

    def __init__(self, threads: int, size: int, lockstep: bool) -> None:
        self.size, self.lockstep, self.now = size, lockstep, 0
        self.synced_at = np.zeros(-(-threads // size), np.int64)

    def sync(self, threads: Array) -> None:
        """Order the past accesses of these threads' warps before the same warps' later ones."""
        self.now += 1
        self.synced_at[threads // self.size] = self.now

    def unordered(self, earlier: Array, then: Array, later: Array) -> Array:
        """Return where an access by thread ``earlier`` at time ``then`` may race with ``later``."""
        warp = later // self.size
        apart = earlier // self.size != warp
        within = not self.lockstep and (earlier != later) & (then >= self.synced_at[warp])
        return apart | within

    def fence(self, threads: Array) -> None:
        """Do nothing: a proxy fence matters only in kernels that use ``Clocks``."""


class Clocks(Warps):
    """Vector clocks, for warps that also synchronise through mbarriers and named barriers.

    Row ``t`` of ``known`` is thread t's clock. For a block of n threads, column ``u`` holds the
    time before which thread u's accesses are ordered before t's. Column ``n + u`` holds the same
    for orderings that pass through a proxy fence. Each further column counts the completed phases
    of one mbarrier.
    """

    def __init__(self, threads: int, size: int, lockstep: bool) -> None:
        super().__init__(threads, size, lockstep)
        self.threads, self.known = threads, np.zeros((threads, 2 * threads), np.int32)

    def new_column(self) -> int:
        """Add a column for an mbarrier to every clock, and return its index."""
        self.known = np.pad(self.known, ((0, 0), (0, 1)))
        return self.known.shape[1] - 1

    def tick(self, threads: Array) -> int:
        """Advance the threads' own time past all their accesses so far, and return the new time."""
        self.now += 1
        self.known[threads, threads] = self.now
        return self.now

    def release(self, threads: Array, earlier: Array = ()) -> Array:
        """Return the join of the threads' clocks and the clock ``earlier``, for ``acquire``."""
        if self.lockstep:
            threads = self._warp_of(threads)
        self.tick(threads)
        clock = self.known[threads].max(0)
        clock[: len(earlier)] = np.maximum(clock[: len(earlier)], earlier)
        return clock

    def acquire(self, threads: Array, clock: Array) -> None:
        """Join a released clock into the threads' clocks."""
        threads = self._warp_of(threads) if self.lockstep else threads
        self.known[threads, : len(clock)] = np.maximum(self.known[threads, : len(clock)], clock)

    def sync(self, threads: Array) -> None:
        warp = self._warp_of(threads)
        self.acquire(warp, self.release(warp))

    def fence(self, threads: Array) -> None:
        """Run a proxy fence, which covers every access that is ordered before these threads."""
        self.tick(threads)
        self.known[threads, self.threads : 2 * self.threads] = self.known[threads, : self.threads]

    def unordered(self, earlier: Array, then: Array, later: Array) -> Array:
        is_apart = earlier // self.size != later // self.size if self.lockstep else earlier != later
        return is_apart & (then >= self.known[later, earlier])

    def unfenced(self, earlier: Array, then: Array, later: Array) -> Array:
        """Return where no proxy fence orders an access by ``earlier`` before thread ``later``."""
        return then >= self.known[later, self.threads + earlier]

    def _warp_of(self, threads: Array) -> Array:
        first = threads[0] // self.size * self.size
        return np.arange(first, min(first + self.size, self.threads))
