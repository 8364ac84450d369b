"""Runs a block's warps one by one, each until it has to wait for another."""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from greenlet import getcurrent, greenlet

from .findings import Findings, Site
from .ordering import Clocks
from .values import Array

# A warp that has polled this often with no other able to run is taken to spin for ever.
MAX_POLLS = 64


@dataclass
class Wait:
    """What a warp waits for. If no warp can run, ``give_up`` says whether this one goes on."""

    site: Site
    thread: int
    is_over: Callable[[], bool]
    give_up: Callable[[], bool] = lambda: False


@dataclass
class _Barrier:
    """One use of a named barrier."""

    arrived: int = 0
    clock: Array = ()
    waiting: list[Array] = field(default_factory=list)
    is_open: bool = False


class Scheduler:
    """``on_barrier`` is called when the whole block has met."""

    def __init__(self, clocks: Clocks, findings: Findings, on_barrier: Callable[[], None]) -> None:
        self.clocks, self.findings, self.on_barrier = clocks, findings, on_barrier
        self.polls = 0
        self._waits: dict[greenlet, Wait | None] = {}
        self._barriers: dict[int, _Barrier] = {}
        self._ended: list[int] = []
        self._gave_up: greenlet | None = None
        self._is_explained = False

    def run(self, warps: Sequence[Callable[[], None]]) -> bool:
        """Return whether all came to their end. If not, the deadlock is a finding."""
        tasks = [*map(greenlet, warps)]
        for task in tasks:
            task.gr_context, self._waits[task] = contextvars.copy_context(), None
        while self._waits:
            ready = [task for task, wait in self._waits.items() if not wait or wait.is_over()]
            if not (ready := ready or self._giving_up()):
                return self._deadlock()
            for task in ready:
                task.switch()
                if task.dead:
                    del self._waits[task]
                    self._ended.append(tasks.index(task) * self.clocks.size)
        return True

    def wait(self, wait: Wait) -> bool:
        """Let other warps run meanwhile. Return whether the wait is over, or was given up."""
        task = getcurrent()
        while not wait.is_over():
            self._waits[task], self._gave_up = wait, None
            assert task.parent is not None
            task.parent.switch()
            if self._gave_up is task:
                return False
        self.polls = 0
        return True

    def arrive(self, site: Site, threads: Array, number: int, count: int, waits: bool) -> None:
        """A warp comes to a named barrier, which opens at ``count`` threads, in whole warps."""
        barrier, size = self._barriers.setdefault(number, _Barrier()), self.clocks.size
        barrier.arrived += size
        barrier.clock = self.clocks.release(threads, barrier.clock)
        barrier.waiting += [threads] * waits

        def open_without_the_ended() -> bool:
            if is_rest := count >= self.clocks.threads <= barrier.arrived + size * len(self._ended):
                self.findings.add("divergent-barrier", [site], (threads[0], self._ended[0]))
                self._open(number)
            return is_rest

        if barrier.arrived >= count:
            self._open(number)
        elif waits:
            self.wait(Wait(site, threads[0], lambda: barrier.is_open, open_without_the_ended))

    def explain(self) -> None:
        """A wait that gives a finding of its own spares the one of a deadlock."""
        self._is_explained = True

    def _open(self, number: int) -> None:
        barrier = self._barriers.pop(number)
        barrier.is_open = True
        for threads in barrier.waiting:
            self.clocks.acquire(threads, barrier.clock)
        if len(barrier.waiting) * self.clocks.size >= self.clocks.threads:
            self.on_barrier()

    def _giving_up(self) -> list[greenlet]:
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
