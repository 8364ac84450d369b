"""Decides how long each asynchronous operation keeps its buffer live.

    if tx == 0:
        bulk_load(a, bar)             a write of a
        arrive_expect_tx(bar, 512)
    mbarrier_wait(bar, 0)             proved to cover the load, so this counts as a read of a
    X[tx] = a[tx]

Liveness then keeps the buffer until the wait, and a barrier must follow the wait before another
buffer takes its bytes. A buffer with an operation that no wait is proved to cover is pinned.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tvm.ir import Var
from tvm.tirx import Stmt

from ...errors import Unprovable
from ...ir.effects import script_name
from ...ir.tensor_maps import TensorMap
from ...ir.tree import Path, is_within
from ...planner import model
from ..indices import IndexExprs
from ..outline import Allocation, AsyncCall, Outline
from . import groups, mbarriers
from .descriptors import Descriptors
from .rings.proofs import Rings


@dataclass
class Completion:
    """What asynchronous operations add to a kernel's outline.

    - ``reads``: for a statement, the buffers that it counts as reading, which keeps them live.
    - ``pins``: the buffers that stay live throughout, each with the reason.
    - ``alignments``: pairs of a buffer and the alignment that a tensor copy needs of it.
    - ``partial_syncs``: the uses of mbarriers, if a barrier among them could deadlock.
    - ``never_killed``: the buffers for which no kill may be claimed.
    - ``kills``: for a barrier, the rings whose contents are dead there.
    """

    reads: dict[Path, set[int]] = field(default_factory=dict)
    pins: dict[int, str] = field(default_factory=dict)
    alignments: list[tuple[int, int]] = field(default_factory=list)
    partial_syncs: set[Path] = field(default_factory=set)
    never_killed: set[int] = field(default_factory=set)
    kills: dict[Path, set[int]] = field(default_factory=dict)

    def apply(self, allocations: Sequence[Allocation]) -> None:
        """Record the pins, the bans on kills and the alignments in the allocations."""
        for position, reason in self.pins.items():
            allocations[position].pinned = allocations[position].pinned or reason
        for position in self.never_killed:
            allocations[position].may_be_killed = False
        for position, alignment in self.alignments:
            allocations[position].alignment = max(allocations[position].alignment, alignment)


def completion(
    kernel: Stmt, outline: Outline, calls: Sequence[AsyncCall], maps: Mapping[Var, TensorMap]
) -> Completion:
    """Find the wait that completes each of ``calls``, and pin the buffers of those with none.

    ``outline`` comes from the walk that found the calls, which did not yet know where they end.
    """
    ends, indices = Completion(), IndexExprs(outline.definitions)
    for call in calls:
        if call.memory is not None and (call.tensor_map is not None or not call.operation):
            known = None if call.tensor_map is None else maps.get(call.tensor_map)
            ends.alignments.append((call.memory, (known or TensorMap()).alignment))
    counted = mbarriers.count(kernel, outline, calls, maps, indices)
    ends.pins |= counted.pins
    for path, buffer in counted.covered:
        ends.reads.setdefault(path, set()).add(buffer)
    if not counted.is_in_order or any(item.partial_sync for item in outline.body.items):
        ends.partial_syncs = {call.path for call in calls if mbarriers.is_use(call)}
    descriptors, waits = Descriptors(kernel, calls), groups.Waits(outline, calls, indices)
    ends.pins |= dict.fromkeys(descriptors.escaped, "a descriptor of it escapes")
    ends.kills = _dead_rings(kernel, outline, calls, maps, indices, ends.pins)
    for call in calls:
        if not call.operation or call.operation.kind not in ("store", "wgmma"):
            continue
        buffers = descriptors.buffers(call)
        if call.memory is not None:
            buffers = buffers | {call.memory}
        ends.reads.setdefault(call.path, set()).update(buffers)
        if (wait := waits.covering(call)) is None:
            ends.pins |= dict.fromkeys(
                buffers, f"no wait is proved to cover its {script_name(call.name)}"
            )
        else:
            ends.reads.setdefault(wait, set()).update(buffers)
            ends.never_killed |= buffers & _written_meanwhile(outline, call, wait)
            for barrier, dead in ends.kills.items():
                if _first_in_flight(call, wait) <= barrier <= wait:
                    dead -= buffers
    return ends


def _dead_rings(
    kernel: Stmt,
    outline: Outline,
    calls: Sequence[AsyncCall],
    maps: Mapping[Var, TensorMap],
    indices: IndexExprs,
    pinned: Collection[int],
) -> dict[Path, set[int]]:
    """Return the rings that are dead at each barrier.

    That can save bytes only if a loop around the ring's own loop writes some buffer in the ordinary
    way, as an epilogue in a loop over tiles does. No proof is tried for other rings.
    """
    uses, items = [call for call in calls if mbarriers.is_use(call)], list(outline.body.walk())
    barriers = [item.path for item in items if item.event == model.Barrier()]
    mbarrier_buffers = {call.mbarrier for call in uses}
    with_epilogue = {item.path for item in items if item.writes - item.bulk - mbarrier_buffers}
    rings = {
        call.memory
        for call in uses
        if call.memory is not None and call.memory not in pinned
        if any(loop in with_epilogue for loop, _ in call.scope.loops[:-1])
    }
    kills: dict[Path, set[int]] = {}
    if rings:
        with suppress(Unprovable):
            dead = Rings(kernel, outline, uses, maps, indices).dead_at(rings, calls)
            kills = {at: {ring for ring in dead if at in dead[ring]} for at in barriers}
    return kills


def _first_in_flight(issue: AsyncCall, wait: Path) -> Path:
    """Return the first statement at which an operation that ``wait`` covers may be in flight."""
    exited_loops = (path for path, _ in issue.scope.loops if not is_within(wait, path))
    return next(exited_loops, issue.path)


def _written_meanwhile(outline: Outline, issue: AsyncCall, wait: Path) -> set[int]:
    """Return the buffers that may be written between an operation and its covering wait.

    The operation may still be reading its source then, for example in the next iteration. So such a
    write does not show that the buffer was free before it, and must not count as a kill.
    """
    start = _first_in_flight(issue, wait)
    items = (item for item in outline.body.walk() if start <= item.path <= wait)
    return {effect.buffer for item in items for effect in item.effects if effect.kind != "read"}
