"""Tracks the happens-before order of a block's accesses, between block-wide barriers."""

from dataclasses import dataclass

import numpy as np

from ..values import Array
from .access import Strong

_NEVER = np.iinfo(np.int32).max


@dataclass(eq=False, kw_only=True)
class Asynchronous:
    """An access that goes on after its instruction.

    A thread may assume that it is complete once the thread's vector clock has reached ``time`` in
    ``column``. Until that time is known, it is one that no clock reaches.
    """

    column: int = 0
    time: int = _NEVER


def joined(first: Array, second: Array) -> Array:
    """Return the join of two vector clocks. The columns that one lacks count as zero."""
    shorter, longer = sorted((first, second), key=len)
    clock = np.array(longer, np.int32)
    clock[: len(shorter)] = np.maximum(clock[: len(shorter)], shorter)
    return clock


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
    for orderings that pass through a proxy fence. Further columns are added as they are needed:
    one that counts the completed phases of each mbarrier, those of ``copy_columns``, and n for
    orderings that pass through a ``fence.sc``.
    """

    def __init__(self, threads: int, size: int, lockstep: bool) -> None:
        super().__init__(threads, size, lockstep)
        self.threads, self.known = threads, np.zeros((threads, 2 * threads), np.int32)
        self._first_copy_column = self._first_sc_column = 0
        # By thread: its clock at its last release fence, and what its next acquire fence will join.
        self._fenced: dict[int, Array] = {}
        self._observed: dict[int, Array] = {}

    @property
    def has_fenced(self) -> bool:
        """Whether any thread has run a release fence."""
        return bool(self._fenced)

    def new_column(self, count: int = 1) -> int:
        """Add columns to every clock, and return the index of the first."""
        self.known = np.pad(self.known, ((0, 0), (0, count)))
        return self.known.shape[1] - count

    def copy_columns(self, threads: Array, is_fenced: bool = False) -> Array:
        """Return the columns with the times before which these threads' tracked copies are done.

        A ``cp.async`` that an mbarrier tracks is outside its thread's program order, so it needs a
        clock of its own. With ``is_fenced``, a proxy fence must also have followed the copy.
        """
        if not self._first_copy_column:
            self._first_copy_column = self.new_column(2 * self.threads)
        return self._first_copy_column + threads + (self.threads if is_fenced else 0)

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
        return joined(self.known[threads].max(0), earlier)

    def publish(self, thread: int, earlier: Array, is_relaxed: bool) -> Array:
        """Return the clock that a thread's strong write releases, joined with ``earlier``.

        A relaxed write releases only what came before the thread's last release fence.
        """
        if not is_relaxed:
            return self.release(np.array([thread]), earlier)
        fenced = self._fenced.get(thread, ())
        if first := self._first_sc_column:
            learnt = joined(fenced, self.known[thread, first : first + self.threads])
            if not np.array_equal(learnt, fenced):
                fenced = self._fenced[thread] = learnt
        # With no copy, the many addresses that a thread may update share one clock.
        return joined(fenced, earlier) if len(earlier) else fenced

    def observe(self, threads: Array, clock: Array, is_relaxed: bool) -> None:
        """Acquire the clock that a strong read finds, or if it is relaxed, at the next fence."""
        if not is_relaxed:
            self.acquire(threads, clock)
            return
        for thread in threads.tolist():
            self._observed[thread] = joined(self._observed.get(thread, ()), clock)

    def memory_fence(self, threads: Array, strong: Strong) -> None:
        """Run ``fence``, which orders memory together with a relaxed access before or after it."""
        for thread in threads.tolist():
            if strong.acquires and thread in self._observed:
                self.acquire(np.array([thread]), self._observed.pop(thread))
            if strong.releases:
                self._fenced[thread] = self.release(np.array([thread]))
        if strong.semantics == "sc":
            # CUDA's guide lets all threads fence, and one of them signal after a barrier.
            first = self._first_sc_column = self._first_sc_column or self.new_column(self.threads)
            self.known[threads, first : first + self.threads] = self.known[threads, : self.threads]

    def acquire(self, threads: Array, clock: Array) -> None:
        """Join a released clock into the threads' clocks."""
        threads = self._warp_of(threads) if self.lockstep else threads
        self.known[threads, : len(clock)] = np.maximum(self.known[threads, : len(clock)], clock)

    def sync(self, threads: Array) -> None:
        self.sync_among(self._warp_of(threads))

    def sync_among(self, threads: Array) -> None:
        """Order the past accesses of these threads before their later ones."""
        self.acquire(threads, self.release(threads))

    def fence(self, threads: Array) -> None:
        """Run a proxy fence, which covers every access that is ordered before these threads."""
        self.tick(threads)
        self.known[threads, self.threads : 2 * self.threads] = self.known[threads, : self.threads]
        if first := self._first_copy_column:
            fenced = first + self.threads
            self.known[threads, fenced : fenced + self.threads] = self.known[threads, first:fenced]

    def unordered(self, earlier: Array, then: Array, later: Array) -> Array:
        is_apart = earlier // self.size != later // self.size if self.lockstep else earlier != later
        return is_apart & (then >= self.known[later, earlier])

    def unfenced(self, earlier: Array, then: Array, later: Array) -> Array:
        """Return where no proxy fence orders an access by ``earlier`` before thread ``later``."""
        return then >= self.known[later, self.threads + earlier]

    def _warp_of(self, threads: Array) -> Array:
        first = threads[0] // self.size * self.size
        return np.arange(first, min(first + self.size, self.threads))
