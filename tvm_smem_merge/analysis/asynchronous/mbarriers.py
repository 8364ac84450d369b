"""Proves by counting that the bulk loads on an mbarrier have all been waited for.

    init(bar, 1)
    for k in range(4):
        load(a, 512, bar); arrive_expect_tx(bar, 512)       4 phases, and all bytes are expected
        wait(bar, k % 2)                                    the last of these sees the fourth end

``rings/drain.py`` has the argument, and ``rings/search.py`` checks it for every launch.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tvm.ir import Var
from tvm.tirx import Stmt

from ...errors import Unprovable
from ...ir.effects import script_name
from ...ir.tensor_maps import TensorMap
from ...ir.tree import Path
from ..indices import IndexExprs
from ..outline import AsyncCall, Outline
from .rings.drain import Drain
from .rings.proofs import Rings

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

    Loops of known lengths are run to their ends, which also shows when each load completes.
    Otherwise the proof is by induction, and any wait on a load's mbarrier may be the covering one.
    """
    if not (uses := [call for call in calls if is_use(call)]):
        return Count()
    total, drain = Count(is_in_order=False), Drain(uses, outline)
    held = {call.mbarrier for call in uses if call.mbarrier is not None}
    try:
        rings = Rings(kernel, outline, uses, maps, indices)
        with suppress(Unprovable):
            if timeline := rings.timeline():
                in_doubt = [*timeline.uncovered, *timeline.loads_in_doubt()]
                exact = Count(timeline.covered, {}, timeline.is_in_order)
                return _with_pins(exact, in_doubt, timeline.left_valid)
        rings.show(drain)
    except Unprovable as doubt:
        reason = f"an mbarrier cannot be followed: {doubt}"
        return _with_pins(total, [(call, reason) for call in uses], held)
    for place in drain.loads.keys() - drain.doubts.keys():
        buffers = {call.memory for call in drain.loads[place].values() if call.memory is not None}
        total.covered |= {(wait, i) for wait in drain.waits.get(place, ()) for i in buffers}
    return _with_pins(total, drain.loads_in_doubt(), held)


def _with_pins(total: Count, in_doubt: list[tuple[AsyncCall, str]], held: set[int]) -> Count:
    for call, why in in_doubt:
        total.pins |= _pins_for(call, why)
    total.pins |= dict.fromkeys(held, _NOT_INVALIDATED)
    return total


def _pins_for(call: AsyncCall, why: str) -> dict[int, str]:
    """Return the pin for the buffer of a load that is not proved to complete."""
    reason = f"no wait is proved to cover its {script_name(call.name)}, as {why}"
    return {} if call.memory is None else {call.memory: reason}
