"""Proves by counting that the bulk loads on an mbarrier have all been waited for.

    init(bar, 1)
    for k in range(4):
        load(a, 512, bar); arrive_expect_tx(bar, 512)       4 phases, and all bytes are expected
        wait(bar, k % 2)                                    the last of these sees the fourth end

If the arrivals make whole phases, and the bytes expected are the bytes copied, then no copy
outlasts the last phase. A thread whose waits have alternated n times has seen n phases end. Neither
fact depends on how the threads interleave, so this holds for specialised warps too.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...errors import Unprovable
from ...ir.effects import script_name
from ...ir.tensor_maps import TensorMap
from ...ir.tree import Path
from ..indices import IndexExprs
from ..outline import AsyncCall, Outline
from .rings.drain import Drain
from .rings.proofs import Rings
from .trace import Mask, Trace, Undecided

MAX_CONDITIONS = 4
_NOT_INVALIDATED = "it holds an mbarrier that is not known to be invalidated"


@dataclass
class Count:
    """The result of counting.

    ``covered`` pairs a wait with a buffer whose load it may complete, and ``pins`` has the buffers
    that stay live, each with the reason. ``is_in_order`` says that every wait depends only on
    earlier statements, so an added barrier cannot deadlock.
    """

    covered: set[tuple[Path, int]] = field(default_factory=set)
    pins: dict[int, str] = field(default_factory=dict)
    is_in_order: bool = True


def is_use(call: AsyncCall) -> bool:
    """Return whether a call operates on an mbarrier."""
    return call.operation is not None and call.operation.mbarrier is not None


def count(
    kernel: Stmt,
    outline: Outline,
    calls: Sequence[AsyncCall],
    maps: Mapping[Var, TensorMap],
    indices: IndexExprs,
) -> Count:
    """Count the arrivals, bytes and waits of every mbarrier, to find where bulk loads complete.

    The kernel is traced if its loops have constant lengths. Otherwise the proof is by induction.
    """
    uses = {call.path: call for call in calls if is_use(call)}
    with suppress(Unprovable):
        return _by_tracing(kernel, outline, uses, maps, indices)
    return _by_induction(kernel, outline, [*uses.values()], maps, indices)


def _by_induction(
    kernel: Stmt,
    outline: Outline,
    uses: Sequence[AsyncCall],
    maps: Mapping[Var, TensorMap],
    indices: IndexExprs,
) -> Count:
    """Count over all launches at once. Any wait on a load's mbarrier may be the covering one."""
    total, drain = Count(is_in_order=False), Drain(uses, outline)
    try:
        Rings(kernel, outline, uses, maps, indices).show(drain)
    except Unprovable as doubt:
        for call in uses:
            total.pins |= _pins_for(call, f"an mbarrier cannot be followed: {doubt}")
    for place, loads in drain.loads.items():
        for call in loads.values():
            if place in drain.doubts:
                total.pins |= _pins_for(call, drain.doubts[place])
            elif call.memory is not None:
                total.covered |= {(wait, call.memory) for wait in drain.waits.get(place, ())}
    held = (call.mbarrier for call in uses if call.mbarrier is not None)
    total.pins |= dict.fromkeys(held, _NOT_INVALIDATED)
    return total


def _by_tracing(
    kernel: Stmt,
    outline: Outline,
    uses: Mapping[Path, AsyncCall],
    maps: Mapping[Var, TensorMap],
    indices: IndexExprs,
) -> Count:
    """Trace the kernel once for each outcome of the conditions that depend on launch arguments."""
    total = Count()
    pending: list[dict[Hashable, bool]] = [{}] if uses else []
    while pending:
        outcomes = pending.pop()
        if len(outcomes) > MAX_CONDITIONS:
            raise Unprovable(
                f"more than {MAX_CONDITIONS} conditions decide whether it runs",
                "mbarrier-conditions",
            )
        try:
            trace = Trace(kernel, outline, indices, uses, outcomes)
            _Counter(outline, maps, total).run(trace, uses)
        except Undecided as undecided:
            condition = undecided.args[0]
            pending += ({**outcomes, condition: holds} for holds in (False, True))
    return total


def _pins_for(call: AsyncCall, why: str) -> dict[int, str]:
    """Return the pin for the buffer of a load that is not proved to complete."""
    reason = f"no wait is proved to cover its {script_name(call.name)}, as {why}"
    return {} if call.memory is None else {call.memory: reason}


@dataclass
class _Mbarrier:
    """The state of one mbarrier since it was initialised to expect ``count`` arrivals.

    - ``seen``: for each thread, how many phases it knows to be complete.
    - ``pending_bytes``: the bytes expected, less the bytes copied.
    - ``expecting``: the threads that have announced bytes but not yet arrived.
    - ``waits``: for each phase, the waits at which some thread first saw it complete.
    - ``loads``: the loads issued after phase ``since`` that are not yet known to be complete.
    - ``over``: the completed loads, by the phase that completed them.
    - ``doubt``: the reason why the counts cannot be trusted, if any.
    """

    count: int
    seen: Any
    arrivals: int = 0
    pending_bytes: int = 0
    since: int = 0
    expecting: set[int] = field(default_factory=set)
    waits: dict[int, set[Path]] = field(default_factory=dict)
    loads: dict[Path, AsyncCall] = field(default_factory=dict)
    over: dict[int, dict[Path, AsyncCall]] = field(default_factory=dict)
    doubt: str = ""

    @property
    def phases(self) -> int:
        return self.arrivals // self.count

    @property
    def imbalance(self) -> str:
        """The reason why a load may outlast the last phase, or "" if none can."""
        if self.arrivals % self.count or self.expecting:
            return "its mbarrier's arrivals do not make whole phases"
        if self.doubt:
            return self.doubt
        if self.pending_bytes:
            return "the bytes that its mbarrier expects differ from the bytes copied"
        return ""


class _Counter:
    """Replays one trace, and adds what it proves to ``total``.

    ``valid`` has the mbarriers that are initialised, by buffer and offset.
    """

    def __init__(self, outline: Outline, maps: Mapping[Var, TensorMap], total: Count) -> None:
        self.outline, self.maps, self.total = outline, maps, total
        self.valid: dict[tuple[int, int], _Mbarrier] = {}
        self.initialised: list[tuple[int, int]] = []

    def run(self, trace: Trace, uses: Mapping[Path, AsyncCall]) -> None:
        for path, active in trace.run():
            if path is None:  # after a block-wide barrier, every thread knows what any one knew
                for mbarrier in self.valid.values():
                    mbarrier.seen[:] = mbarrier.seen.max()
            else:
                self._use(trace, uses[path], active)
        for (buffer, _), mbarrier in self.valid.items():
            self._end(mbarrier)
            self.total.pins[buffer] = _NOT_INVALIDATED
        if not self.total.is_in_order and len(set(self.initialised)) < len(self.initialised):
            raise Unprovable(
                "it is initialised again while warps wait for each other", "mbarrier-reinitialised"
            )

    def _use(self, trace: Trace, call: AsyncCall, active: Mask) -> None:
        """Apply one call to the mbarriers that the active threads give it."""

        def known(expr: Expr) -> Any:
            if (values := trace.values(expr, active)) is None:
                raise Unprovable(
                    f"an operand of {script_name(call.name)} is known only at run time",
                    "mbarrier-operand",
                )
            return values.astype(np.int64)

        step = call.operation
        assert step
        if step.predicate is not None:
            active = active & (known(step.predicate) != 0)
            if not active.any():
                return
        if call.mbarrier is None or call.offset is None:
            raise Unprovable(
                f"the address that is given to {script_name(call.name)} is unknown",
                "mbarrier-address",
            )
        offsets = sum(
            (known(count) * unit for count, unit in call.offset), np.zeros(len(active), int)
        )
        counts, sizes = known(step.number), known(step.bytes)
        for offset in np.unique(offsets[active]):
            place = call.mbarrier, int(offset)
            threads = np.flatnonzero(active & (offsets == offset))
            if step.kind in ("init", "inval") and place in self.valid:
                self._end(self.valid.pop(place))
            elif step.kind != "init" and place not in self.valid:
                raise Unprovable("it is used before it is initialised", "mbarrier-uninitialised")
            if step.kind == "init":
                self._initialise(place, max(1, counts[threads[0]]), len(active))
            elif step.kind == "wait":
                self._wait(self.valid[place], call.path, threads, counts[threads] % 2)
            elif step.kind != "inval":
                self._start(self.valid[place], call, threads, counts[threads], sizes[threads].sum())

    def _initialise(self, place: tuple[int, int], count: int, threads: int) -> None:
        self.valid[place] = mbarrier = _Mbarrier(count, np.zeros(threads, int))
        self.initialised.append(place)
        if self.outline.allocations[place[0]].pinned:
            mbarrier.doubt, self.total.is_in_order = "its mbarrier has other users", False

    def _wait(self, mbarrier: _Mbarrier, path: Path, threads: Any, parities: Any) -> None:
        is_due = (parities != mbarrier.phases % 2).all() and mbarrier.pending_bytes <= 0
        self.total.is_in_order &= bool(is_due)
        advancing = threads[parities == mbarrier.seen[threads] % 2]
        mbarrier.seen[advancing] += 1
        for phase in np.unique(mbarrier.seen[advancing]):
            mbarrier.waits.setdefault(int(phase), set()).add(path)

    def _start(
        self, mbarrier: _Mbarrier, call: AsyncCall, threads: Any, counts: Any, size: int
    ) -> None:
        """Record a load or an arrival.

        Earlier loads are complete if the counts balance, and if the threads of this and every later
        call have seen that phase end. They are reopened if a later call's threads have not.
        """
        seen = mbarrier.seen[threads].min()
        if mbarrier.loads and not mbarrier.imbalance and seen >= mbarrier.phases:
            self._end(mbarrier)
        for phase in [ended for ended in mbarrier.over if ended > seen]:
            mbarrier.loads, mbarrier.since = mbarrier.loads | mbarrier.over.pop(phase), 0
        if call.operation and call.operation.kind == "load":
            if call.tensor_map is not None:
                box = self.maps.get(call.tensor_map, TensorMap()).bytes
                if box is None and not mbarrier.doubt:
                    mbarrier.doubt = "the size of a box is not known"
                size = (box or 0) * len(threads)
            mbarrier.pending_bytes -= size
            mbarrier.loads[call.path] = call
        else:
            mbarrier.arrivals += counts.sum()
            mbarrier.pending_bytes += size
            mbarrier.expecting = mbarrier.expecting - {*threads} | {*threads[counts == 0]}

    def _end(self, mbarrier: _Mbarrier) -> None:
        """Settle the open loads: record the waits that cover them, or else pin their buffers."""
        last = mbarrier.waits.get(mbarrier.phases, set())
        why = mbarrier.imbalance
        if not why and not last:
            why = "no thread waits for its mbarrier's last phase"
        waits = [
            path for n, paths in mbarrier.waits.items() if n > mbarrier.since for path in paths
        ]
        for call in mbarrier.loads.values():
            if why:
                self.total.pins |= _pins_for(call, why)
            elif call.memory is not None:
                self.total.covered |= {(path, call.memory) for path in (*waits, *last)}
        mbarrier.over[mbarrier.phases], mbarrier.loads = mbarrier.loads, {}
        mbarrier.since = mbarrier.phases
