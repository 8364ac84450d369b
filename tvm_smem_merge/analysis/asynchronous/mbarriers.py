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
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...ir.effects import script_name
from ...ir.tensor_maps import TensorMap
from ...ir.tree import Path
from ..indices import IndexExprs
from ..outline import AsyncCall, Outline
from .trace import Mask, Trace, Undecided, Unprovable

MAX_CONDITIONS = 4
_VALID = "it holds an mbarrier that is not known to be invalidated"


@dataclass
class Count:
    """``covered`` has each last wait with a buffer that it frees.

    ``is_in_order``: each wait is for earlier statements alone, so a barrier cannot deadlock.
    """

    covered: set[tuple[Path, int]] = field(default_factory=set)
    pins: dict[int, str] = field(default_factory=dict)
    is_in_order: bool = True


def is_use(call: AsyncCall) -> bool:
    return call.operation is not None and call.operation.mbarrier is not None


def count(
    kernel: Stmt,
    outline: Outline,
    calls: Sequence[AsyncCall],
    maps: Mapping[Var, TensorMap],
    indices: IndexExprs,
) -> Count:
    """The kernel is traced once for each outcome of its conditions on the launch's arguments."""
    uses, total = {each.path: each for each in calls if is_use(each)}, Count()
    pending: list[dict[Hashable, bool]] = [{}] if uses else []
    try:
        while pending:
            if len(outcomes := pending.pop()) > MAX_CONDITIONS:
                raise Unprovable(f"more than {MAX_CONDITIONS} conditions decide whether it runs")
            try:
                _Counter(outline, maps, total).run(
                    Trace(kernel, outline, indices, uses, outcomes), uses
                )
            except Undecided as undecided:
                pending += ({**outcomes, undecided.args[0]: each} for each in (False, True))
    except Unprovable as doubt:
        total.is_in_order = False
        for call in uses.values():
            total.pins |= _doubted(call, f"an mbarrier cannot be followed: {doubt}")
            total.pins |= {each: _VALID for each in [call.mbarrier] if each is not None}
    return total


def _doubted(call: AsyncCall, why: str) -> dict[int, str]:
    reason = f"no wait is proved to cover its {script_name(call.name)}, as {why}"
    return {} if call.memory is None else {call.memory: reason}


@dataclass
class _Mbarrier:
    """What has been done to one since it was initialised for ``count`` threads.

    ``seen`` has the phases that each thread knows to be over, and ``waits`` the statements that
    first saw each. ``loads`` came after phase ``since``, and are not yet known to be over.
    ``over`` are, by some phase.
    """

    count: int
    seen: Any
    arrivals: int = 0
    owed_bytes: int = 0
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
        if self.arrivals % self.count or self.expecting:
            return "its mbarrier's arrivals do not make whole phases"
        return self.doubt or "its mbarrier expects other bytes than are copied" * bool(
            self.owed_bytes
        )


class _Counter:
    def __init__(self, outline: Outline, maps: Mapping[Var, TensorMap], total: Count) -> None:
        self.outline, self.maps, self.total = outline, maps, total
        self.valid: dict[tuple[int, int], _Mbarrier] = {}
        self.initialised: list[tuple[int, int]] = []

    def run(self, trace: Trace, uses: Mapping[Path, AsyncCall]) -> None:
        for path, active in trace.run():
            if path is None:
                for each in self.valid.values():
                    each.seen[:] = each.seen.max()
            else:
                self._use(trace, uses[path], active)
        for (buffer, _), each in self.valid.items():
            self._end(each)
            self.total.pins[buffer] = _VALID
        if not self.total.is_in_order and len(set(self.initialised)) < len(self.initialised):
            raise Unprovable("it is initialised again while warps wait for each other")

    def _use(self, trace: Trace, call: AsyncCall, active: Mask) -> None:
        def known(expr: Expr) -> Any:
            if (values := trace.values(expr, active)) is None:
                raise Unprovable(
                    f"an operand of {script_name(call.name)} is known only at run time"
                )
            return values.astype(np.int64)

        step = call.operation
        assert step
        if (
            step.predicate is not None
            and not (active := active & (known(step.predicate) != 0)).any()
        ):
            return
        if call.mbarrier is None or call.offset is None:
            raise Unprovable(f"it is not known which one {script_name(call.name)} is given")
        offsets = sum(
            (known(count) * unit for count, unit in call.offset), np.zeros(len(active), int)
        )
        counts, sizes = known(step.number), known(step.bytes)
        for offset in np.unique(offsets[active]):
            place, threads = (
                (call.mbarrier, int(offset)),
                np.flatnonzero(active & (offsets == offset)),
            )
            if step.kind in ("init", "inval") and place in self.valid:
                self._end(self.valid.pop(place))
            elif step.kind != "init" and place not in self.valid:
                raise Unprovable("it is used before it is initialised")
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
        is_due = (parities != mbarrier.phases % 2).all() and mbarrier.owed_bytes <= 0
        self.total.is_in_order &= bool(is_due)
        advancing = threads[parities == mbarrier.seen[threads] % 2]
        mbarrier.seen[advancing] += 1
        for phase in np.unique(mbarrier.seen[advancing]):
            mbarrier.waits.setdefault(int(phase), set()).add(path)

    def _start(
        self, mbarrier: _Mbarrier, call: AsyncCall, threads: Any, counts: Any, size: int
    ) -> None:
        """Earlier loads are over if they balance, and all that follows has seen their phase end."""
        seen = mbarrier.seen[threads].min()
        if mbarrier.loads and not mbarrier.imbalance and seen >= mbarrier.phases:
            self._end(mbarrier)
        for phase in [each for each in mbarrier.over if each > seen]:
            mbarrier.loads, mbarrier.since = mbarrier.loads | mbarrier.over.pop(phase), 0
        if call.operation and call.operation.kind == "load":
            if call.tensor_map is not None:
                box = self.maps.get(call.tensor_map, TensorMap()).bytes
                mbarrier.doubt = mbarrier.doubt or "the size of a box is not known" * (box is None)
                size = (box or 0) * len(threads)
            mbarrier.owed_bytes, mbarrier.loads[call.path] = mbarrier.owed_bytes - size, call
        else:
            mbarrier.arrivals, mbarrier.owed_bytes = (
                mbarrier.arrivals + counts.sum(),
                mbarrier.owed_bytes + size,
            )
            mbarrier.expecting = mbarrier.expecting - {*threads} | {*threads[counts == 0]}

    def _end(self, mbarrier: _Mbarrier) -> None:
        last = mbarrier.waits.get(mbarrier.phases, set())
        why = mbarrier.imbalance or "no thread waits for its mbarrier's last phase" * (not last)
        waits = [
            path for n, paths in mbarrier.waits.items() if n > mbarrier.since for path in paths
        ]
        for call in mbarrier.loads.values():
            if why:
                self.total.pins |= _doubted(call, why)
            elif call.memory is not None:
                self.total.covered |= {(path, call.memory) for path in (*waits, *last)}
        mbarrier.over[mbarrier.phases], mbarrier.loads = mbarrier.loads, {}
        mbarrier.since = mbarrier.phases
