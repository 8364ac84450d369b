"""Which of a block's accesses happen before which, between two barriers of the whole block."""

import numpy as np

from .values import Array


class Warps:
    """When each warp last synchronised. With ``lockstep``, a warp's threads never race."""

    def __init__(self, threads: int, size: int, lockstep: bool) -> None:
        self.size, self.lockstep, self.now = size, lockstep, 0
        self.synced_at = np.zeros(-(-threads // size), np.int64)

    def sync(self, threads: Array) -> None:
        self.now += 1
        self.synced_at[threads // self.size] = self.now

    def unordered(self, earlier: Array, then: Array, later: Array) -> Array:
        """Return whether nothing orders thread ``earlier``, at time ``then``, before ``later``."""
        warp = later // self.size
        apart = earlier // self.size != warp
        within = not self.lockstep and (earlier != later) & (then >= self.synced_at[warp])
        return apart | within

    def fence(self, threads: Array) -> None:
        """A proxy fence means nothing in a kernel with no asynchronous proxy."""


class Clocks(Warps):
    """Vector clocks, for warps that also order each other by mbarriers and named barriers.

    ``known`` has a row for each thread. Its columns are the time before which each thread's
    accesses are ordered; the same, through a proxy fence; and the phases of each mbarrier.
    """

    def __init__(self, threads: int, size: int, lockstep: bool) -> None:
        super().__init__(threads, size, lockstep)
        self.threads, self.known = threads, np.zeros((threads, 2 * threads), np.int32)

    def new_column(self) -> int:
        self.known = np.pad(self.known, ((0, 0), (0, 1)))
        return self.known.shape[1] - 1

    def tick(self, threads: Array) -> int:
        """Return a time after all that the threads have done."""
        self.now += 1
        self.known[threads, threads] = self.now
        return self.now

    def release(self, threads: Array, earlier: Array = ()) -> Array:
        """Return a clock with all that the threads have done or know, and ``earlier``."""
        self.tick(threads := self._warp_of(threads) if self.lockstep else threads)
        clock = self.known[threads].max(0)
        clock[: len(earlier)] = np.maximum(clock[: len(earlier)], earlier)
        return clock

    def acquire(self, threads: Array, clock: Array) -> None:
        threads = self._warp_of(threads) if self.lockstep else threads
        self.known[threads, : len(clock)] = np.maximum(self.known[threads, : len(clock)], clock)

    def sync(self, threads: Array) -> None:
        self.acquire(warp := self._warp_of(threads), self.release(warp))

    def fence(self, threads: Array) -> None:
        self.tick(threads)
        self.known[threads, self.threads : 2 * self.threads] = self.known[threads, : self.threads]

    def unordered(self, earlier: Array, then: Array, later: Array) -> Array:
        is_apart = earlier // self.size != later // self.size if self.lockstep else earlier != later
        return is_apart & (then >= self.known[later, earlier])

    def unfenced(self, earlier: Array, then: Array, later: Array) -> Array:
        """Return whether no proxy fence is on the way from an access to a later thread."""
        return then >= self.known[later, self.threads + earlier]

    def _warp_of(self, threads: Array) -> Array:
        first = threads[0] // self.size * self.size
        return np.arange(first, min(first + self.size, self.threads))
