"""Finds which waits cover each load, in a kernel whose loops can be run to their ends.

    load(a, bar); arrive_expect_tx(bar); wait(bar, 0)        only this wait keeps a live
    load(b, bar); arrive_expect_tx(bar); wait(bar, 1)        and only this one b

The counts are those of ``drain.py``. As nothing has to be forgotten, each mbarrier also keeps a log
of its loads, its arrivals and the waits that show a new phase. The log divides
wherever the counts balance, if the threads of all later loads and arrivals have seen that phase
end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....errors import Unprovable
from ....ir.tree import Path
from ...outline import AsyncCall, Outline
from .drain import Drain, Mbarrier, Place, State, is_load
from .terms import Threads

MAX_RUNS = 512
"""A kernel that can run in more ways than this, as by a length given at launch, needs induction."""


class _Use(NamedTuple):
    """A call by some threads, with the mbarrier's counts just before it."""

    call: AsyncCall
    threads: Threads
    before: Mbarrier


class Timeline(Drain):
    """An observer of the uses of all mbarriers, which it must be shown in program order.

    - ``covered``: each wait with a buffer whose load it may complete.
    - ``uncovered``: the loads that may outlast their mbarrier's last phase, each with the reason.
    - ``left_valid``: the buffers with an mbarrier that is not always invalidated.
    - ``is_in_order``: whether every wait depends only on earlier statements.
    """

    def __init__(self, uses: Sequence[AsyncCall], outline: Outline) -> None:
        super().__init__(uses, outline)
        self.covered: set[tuple[Path, int]] = set()
        self.uncovered: list[tuple[AsyncCall, str]] = []
        self.left_valid: set[int] = set()
        self.is_in_order, self.is_initialised_again = True, False
        self._ended: set[Place] = set()
        self._runs = 0

    @property
    def has_given_up(self) -> bool:
        return self._runs > MAX_RUNS

    def event(self, state: State, what: Any, threads: Threads, numbers: Sequence[int]) -> State:
        """Return the counts after a call, with the call in their log."""
        place, kind, mbarriers = (what.mbarrier, numbers[0]), what.operation.kind, dict(state)
        if kind in ("init", "inval") and place in mbarriers:
            self._settle(mbarriers.pop(place))
            self._ended.add(place)
        self.is_initialised_again |= kind == "init" and place in self._ended
        if kind == "inval":
            return tuple(mbarriers.items())
        old = mbarriers.get(place)
        mbarriers = dict(super().event(tuple(mbarriers.items()), what, threads, numbers))
        if old and kind == "wait":
            self.is_in_order &= numbers[1] != old.phases % 2 and old.pending_bytes <= 0
        if old and (kind != "wait" or mbarriers[place].seen != old.seen):
            log = *old.log, _Use(what, threads, old._replace(log=()))
            mbarriers[place] = mbarriers[place]._replace(log=log)
        return tuple(mbarriers.items())

    def barrier(self, state: State, path: Path, is_whole_block: bool) -> State:
        # Threads that do not stop here would run on ahead of program order.
        self.is_in_order &= is_whole_block
        return super().barrier(state, path, is_whole_block)

    def end(self, state: State) -> None:
        self._runs += 1
        for (buffer, _), mbarrier in state:
            self._settle(mbarrier)
            self.left_valid.add(buffer)
        self.left_valid.update(buffer for buffer, _ in self.doubts)
        self.is_in_order &= not self.doubts
        if self.is_initialised_again and not self.is_in_order:
            reason = "it is initialised again while warps wait for each other"
            raise Unprovable(reason, "mbarrier-reinitialised")

    def _settle(self, mbarrier: Mbarrier) -> None:
        """Record the waits that cover each of an mbarrier's loads, going back through its log."""
        doubt, loads, waits = mbarrier.doubt, list[AsyncCall](), set[Path]()
        seen_by_all_later = mbarrier.phases
        for call, threads, before in reversed(mbarrier.log):
            assert call.operation
            if call.operation.kind == "wait":
                waits.add(call.path)
                continue
            loads += [call] * is_load(call)
            seen = min(phases for phases, knowing in before.seen if knowing & threads)
            seen_by_all_later = min(seen_by_all_later, seen)
            if not before.doubt and seen_by_all_later >= before.phases:
                self._cover(loads, waits, doubt)
                doubt, loads, waits = "", [], set()
        self._cover(loads, waits, doubt)

    def _cover(self, loads: list[AsyncCall], waits: set[Path], doubt: str) -> None:
        if doubt:
            self.uncovered += ((call, doubt) for call in loads)
        else:
            buffers = {call.memory for call in loads if call.memory is not None}
            self.covered.update((wait, buffer) for wait in waits for buffer in buffers)
