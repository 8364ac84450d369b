"""Runs a block's warps one by one, each until it has to wait for another."""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from greenlet import getcurrent, greenlet

from .findings import Findings, Site
from .races.ordering import Clocks
from .values import Array, Value

# A warp that has polled this often with no other able to run is taken to spin for ever.
MAX_POLLS = 64


@dataclass
class Wait:
    """What a warp waits for.

    When no warp can run, ``give_up`` is called. If it returns True, this warp resumes although its
    wait is not over.
    """

    site: Site
    thread: int
    is_over: Callable[[], bool]
    give_up: Callable[[], bool] = lambda: False


@dataclass
class _Barrier:
    """One use of a named barrier, which waits for ``count`` threads, and may reduce a vote."""

    count: int
    reduces: bool
    arrived: int = 0
    clock: Array = ()
    waiting: list[Array] = field(default_factory=list)
    votes: list[Value] = field(default_factory=list)
    is_open: bool = False


class Scheduler:
    """Runs warps as coroutines. It calls ``on_barrier`` after each block-wide barrier."""

    def __init__(self, clocks: Clocks, findings: Findings, on_barrier: Callable[[], None]) -> None:
        self.clocks, self.findings, self.on_barrier = clocks, findings, on_barrier
        self.polls = 0
        self._waits: dict[greenlet, Wait | None] = {}
        self._barriers: dict[int, _Barrier] = {}
        self._ended: list[int] = []
        self._gave_up: greenlet | None = None
        self._is_explained = False

    def run(self, warps: Sequence[Callable[[], None]]) -> bool:
        """Run the warps, and return whether all finished. If not, the deadlock is reported."""
        tasks = [*map(greenlet, warps)]
        for task in tasks:
            task.gr_context, self._waits[task] = contextvars.copy_context(), None
        while self._waits:
            ready = [task for task, wait in self._waits.items() if not wait or wait.is_over()]
            if not ready:
                ready = self._giving_up()
            if not ready:
                return self._deadlock()
            for task in ready:
                task.switch()
                if task.dead:
                    del self._waits[task]
                    self._ended.append(tasks.index(task) * self.clocks.size)
        return True

    def wait(self, wait: Wait) -> bool:
        """Run other warps until a wait ends. Return True if it is over, and False if given up."""
        task = getcurrent()
        while not wait.is_over():
            self._waits[task], self._gave_up = wait, None
            assert task.parent is not None
            task.parent.switch()
            if self._gave_up is task:
                return False
        self.polls = 0
        return True

    def pause(self) -> None:
        """Let the other warps run, as this one may be polling a flag that they are to set."""
        task = getcurrent()
        assert task.parent is not None
        self._waits[task] = None
        task.parent.switch()

    def arrive(
        self,
        site: Site,
        threads: Array,
        number: int,
        count: int,
        waits: bool,
        vote: Value | None = None,
    ) -> list[Value]:
        """Record a warp's arrival at named barrier ``number``, and block it if it ``waits``.

        The barrier opens once ``count`` threads have arrived. Each arrival counts as a whole warp.
        Return the ``vote`` of each warp that brought one to this use of the barrier.
        """
        size, reduces = self.clocks.size, vote is not None
        barrier = self._barriers.setdefault(number, _Barrier(count, reduces))
        if -(-count // size) != -(-barrier.count // size):
            reason = f"it counts {count} threads, but an earlier arrival counts {barrier.count}"
            self.findings.add("invalid-operand", [site], threads[:1], reason=reason)
        elif reduces != barrier.reduces:
            reason = "a reduction meets a plain arrival at one barrier"
            self.findings.add("invalid-operand", [site], threads[:1], reason=reason)
        barrier.arrived += size
        barrier.clock = self.clocks.release(threads, barrier.clock)
        if waits:
            barrier.waiting.append(threads)
        if vote is not None:
            barrier.votes.append(vote)

        def open_if_others_exited() -> bool:
            """Open and report a block-wide barrier that lacks only warps that have exited."""
            block_size = self.clocks.threads
            if count < block_size or barrier.arrived + size * len(self._ended) < block_size:
                return False
            self.findings.add("divergent-barrier", [site], (threads[0], self._ended[0]))
            self._open(number)
            return True

        if barrier.arrived >= count:
            self._open(number)
        elif waits:
            self.wait(Wait(site, threads[0], lambda: barrier.is_open, open_if_others_exited))
        return barrier.votes

    def explain(self) -> None:
        """Suppress the "deadlock" finding, because a wait has reported a more exact cause."""
        self._is_explained = True

    def _open(self, number: int) -> None:
        barrier = self._barriers.pop(number)
        barrier.is_open = True
        for threads in barrier.waiting:
            self.clocks.acquire(threads, barrier.clock)
        if len(barrier.waiting) * self.clocks.size >= self.clocks.threads:
            self.on_barrier()

    def _giving_up(self) -> list[greenlet]:
        """Return the first warp that gives up its wait, as a list that is empty if none does."""
        self._gave_up = next(
            (t for t, wait in self._waits.items() if wait and wait.give_up()), None
        )
        return [] if self._gave_up is None else [self._gave_up]

    def _deadlock(self) -> bool:
        stuck = {wait.site: wait.thread for wait in self._waits.values() if wait}
        if not self._is_explained:
            self.findings.add("deadlock", stuck, np.array([*stuck.values()]))
        for task in self._waits:
            task.throw()
        return False
