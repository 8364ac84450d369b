"""Proves that the bulk loads on an mbarrier have all been waited for, whatever the launch.

When the kernel ends, the arrivals must make whole phases, the bytes expected must be the bytes
copied, and some thread must have seen the last phase end. A thread whose waits have alternated in
parity n times has seen n phases end. None of this depends on how the threads interleave. Only the
differences between the counts and the parity of the phase matter, so the states are finitely many.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Var

from ....errors import Unprovable, refusal
from ....ir.effects import script_name
from ....ir.tensor_maps import TensorMap
from ....ir.tree import Path
from ...outline import AsyncCall, Outline
from .program import Event
from .terms import Apply, Term, Threads, Translator

# A thread that is more phases than this behind the arrivals counts as knowing nothing.
MAX_LAG = 2
_UNKNOWN_SIZE = -1
Place = tuple[int, int]
"""An mbarrier's buffer and offset."""


class Mbarrier(NamedTuple):
    """The counts of an mbarrier that needs ``needed`` arrivals for a phase.

    - ``seen``: each number of phases that some threads know to be complete, with those threads.
    - ``pending_bytes``: the bytes expected, less the bytes copied.
    - ``expecting``: the threads that have announced bytes but not yet arrived.
    - ``stale``: for ``refills.py``, each barrier with the threads that have seen no phase since.
    - ``lap``: for ``refills.py``, the destinations that were loaded since one last came again.
    - ``log``: for ``timeline.py``, its uses so far.
    """

    needed: int
    seen: tuple[tuple[int, Threads], ...]
    arrivals: int = 0
    pending_bytes: int = 0
    expecting: Threads = 0
    stale: tuple[tuple[Path, Threads], ...] = ()
    lap: frozenset[Hashable] = frozenset()
    log: tuple[Any, ...] = ()

    @property
    def phases(self) -> int:
        return self.arrivals // self.needed

    @property
    def doubt(self) -> str:
        """The reason why a load may still be in flight, or "" if none can be."""
        if self.arrivals % self.needed or self.expecting:
            return "its mbarrier's arrivals may not make whole phases"
        if self.pending_bytes:
            return "the bytes that its mbarrier expects may differ from the bytes copied"
        if not self.seen or self.seen[-1][0] < self.phases:
            return "for some lengths, no thread is known to wait for its mbarrier's last phase"
        return _TOO_MANY_WAITS if self.seen[-1][0] > self.phases else ""

    def after_wait(self, threads: Threads, parity: int) -> "Mbarrier":
        """Return the counts after a wait. It shows a new phase only if its parity is the next."""
        seen: dict[int, Threads] = {}
        advanced = 0
        for phases, knowing in self.seen:
            advancing = knowing & threads if phases % 2 == parity else 0
            advanced |= advancing
            for number, some in ((phases, knowing & ~advancing), (phases + 1, advancing)):
                if some:
                    seen[number] = seen.get(number, 0) | some
        stale = tuple((path, some & ~advanced) for path, some in self.stale)
        return self._replace(seen=tuple(sorted(seen.items())), stale=stale)


_TOO_MANY_WAITS = "for some lengths, a thread may wait for a phase that never ends"
State = tuple[tuple[Place, Mbarrier], ...]


def events_of(
    uses: Sequence[AsyncCall], maps: Mapping[Var, TensorMap], translator: Translator
) -> dict[Path, Event]:
    """Return an event for each use of an mbarrier. It has an offset, a number and a size."""
    for call in uses:
        if call.mbarrier is None or call.offset is None:
            raise Unprovable(
                f"the address that is given to {script_name(call.name)} is unknown", "ring-address"
            )
    events = {}
    for call in uses:
        step = call.operation
        assert step
        size: Term = translator.of(step.bytes)
        if call.tensor_map is not None:
            size = maps.get(call.tensor_map, TensorMap()).bytes or _UNKNOWN_SIZE
        number = translator.of(step.number)
        if step.kind == "wait":
            number = Apply(tirx.FloorMod, (number, 2))
        operands = translator.offset(call.offset), number, size
        predicate = 1 if step.predicate is None else translator.of(step.predicate)
        events[call.path] = Event(call, operands, predicate=predicate)
    return events


def is_load(call: AsyncCall) -> bool:
    """Return whether a call is a bulk load."""
    return call.operation is not None and call.operation.kind == "load"


class Drain:
    """An observer that counts the uses of mbarriers.

    For each mbarrier it collects its ``loads``, its ``waits``, and any reason in ``doubts`` why a
    load may be in flight when the kernel ends.
    """

    def __init__(self, uses: Sequence[AsyncCall], outline: Outline) -> None:
        self.allocations = outline.allocations
        self.everyone = (1 << (outline.threads or 0)) - 1
        self.loads: dict[Place, dict[Path, AsyncCall]] = {}
        self.waits: dict[Place, set[Path]] = {}
        self.doubts: dict[Place, str] = {}
        self.open_loads = [call for call in uses if is_load(call)]

    @property
    def has_given_up(self) -> bool:
        """Whether some buffer of mbarriers has nothing left to prove, and so should be dropped."""
        return bool(self.doubts and self._hopeless())

    def loads_in_doubt(self) -> list[tuple[AsyncCall, str]]:
        """Return the loads on the mbarriers that are in doubt, each with the reason."""
        doubts = self.doubts.items()
        return [(call, why) for at, why in doubts for call in self.loads.get(at, {}).values()]

    def drop_hopeless(self) -> set[int | None]:
        """Stop following the mbarriers that have nothing left to prove, and return the others."""
        hopeless = self._hopeless()
        self.open_loads = [call for call in self.open_loads if call.mbarrier not in hopeless]
        return {call.mbarrier for call in self.open_loads}

    def _hopeless(self) -> set[int | None]:
        """Return the buffers of mbarriers whose loads all go to buffers that are in doubt."""
        in_doubt = {call.memory for call, _ in self.loads_in_doubt()}
        hopeful = {call.mbarrier for call in self.open_loads if call.memory not in in_doubt}
        return {call.mbarrier for call in self.open_loads} - hopeful

    def event(self, state: State, what: Any, threads: Threads, numbers: Sequence[int]) -> State:
        """Return the counts after some threads have made one call."""
        (offset, number, size), kind = numbers[:3], what.operation.kind
        place, mbarriers = (what.mbarrier, offset), dict(state)
        if kind == "load":
            self.loads.setdefault(place, {})[what.path] = what
        if size == _UNKNOWN_SIZE:
            self.doubts[place] = refusal("the size of a box is not known", "ring-box-size")
        if place in self.doubts:
            return state
        if (kind == "init") == (place in mbarriers):
            self.doubts[place] = "its mbarrier is not initialised exactly once, before it is used"
            return state
        if kind == "init":
            if self.allocations[what.mbarrier].pinned:
                self.doubts[place] = "its mbarrier has other users"
            mbarriers[place] = Mbarrier(max(1, number), ((0, self.everyone),))
            return tuple(sorted(mbarriers.items()))
        old, size = mbarriers[place], size * threads.bit_count()
        if kind == "wait":
            self.waits.setdefault(place, set()).add(what.path)
            mbarriers[place] = old.after_wait(threads, number)
        elif kind == "load":
            mbarriers[place] = old._replace(pending_bytes=old.pending_bytes - size)
        else:
            mbarriers[place] = old._replace(
                arrivals=old.arrivals + number * threads.bit_count(),
                pending_bytes=old.pending_bytes + size,
                expecting=old.expecting & ~threads if number else old.expecting | threads,
            )
        return tuple(mbarriers.items())

    def barrier(self, state: State, path: Path, is_whole_block: bool) -> State:
        """Return the counts after a barrier, at which every thread learns what any one knew."""
        if not is_whole_block:
            return state
        return tuple(
            (place, old._replace(seen=tuple((n, self.everyone) for n, _ in old.seen[-1:])))
            for place, old in state
        )

    def reduced(self, state: State) -> State:
        """Return the counts less an even number of phases, without the threads that lag."""
        mbarriers = []
        for place, old in state:
            if old.seen and old.seen[-1][0] > old.phases + MAX_LAG:
                self.doubts.setdefault(place, _TOO_MANY_WAITS)
            if place not in self.doubts:
                past, oldest = old.phases // 2 * 2, old.phases - MAX_LAG
                seen = tuple((n - past, threads) for n, threads in old.seen if n >= oldest)
                arrivals = old.arrivals - past * old.needed
                mbarriers.append((place, old._replace(arrivals=arrivals, seen=seen)))
        return tuple(mbarriers)

    def end(self, state: State) -> None:
        """Record the mbarriers that are not drained when the kernel ends."""
        for place, mbarrier in state:
            if mbarrier.doubt:
                self.doubts.setdefault(place, mbarrier.doubt)
