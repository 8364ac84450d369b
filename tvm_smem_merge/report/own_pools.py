"""Describes a pool that an author laid out, by planning the kernel as if its buffers were ours."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm

from ..pipeline.merge import Outcome
from ..pipeline.own_pools import Part, left_to_the_planner
from ..pipeline.passes import unoptimized
from .describe import describe
from .other_builds import lowerings
from .records import OwnPool


def own_pools(mod: Any, target: Any, config: Mapping[str, Any]) -> dict[str, OwnPool]:
    """Return them by their kernels' names."""
    found: dict[str, OwnPool] = {}
    for var, func in mod.functions.items():
        if isinstance(func, tvm.tirx.PrimFunc) and (draft := left_to_the_planner(func))[1]:
            built = lowerings(tvm.IRModule({var: draft[0]}), target, unoptimized(config))
            outcomes = (each for _, some in built for each in some)
            found |= {each.given.kernel.name: _described(each, draft[1]) for each in outcomes}
    return {name: pool for name, pool in found.items() if pool.buffers}


def _described(outcome: Outcome, parts: Mapping[str, Part]) -> OwnPool:
    whole = describe(replace(outcome, plan=replace(outcome.plan, barriers=())))
    own = [i for i, buffer in enumerate(whole.buffers) if buffer.name in parts]
    own.sort(key=lambda i: [*parts].index(whole.buffers[i].name))
    buffers = []
    for buffer in (whole.buffers[i] for i in own):
        (name, offset, size), (low, high) = parts[buffer.name], buffer.drawn_at
        if size and not buffer.size:  # the planner would drop one that is never used
            buffer, high = replace(buffer, size=size), low + size
        drawn_at = offset, offset + high - low
        buffers.append(replace(buffer, name=name, offset=offset, drawn_at=drawn_at))
    traffic = (
        replace(row, name=parts[row.name].name, buffer=own.index(row.buffer))
        for row in whole.traffic
        if row.buffer in own
    )
    steps = whole.steps, whole.loops, whole.own_barriers
    return OwnPool((*buffers,), (*traffic,), *steps, whole.bytes, len(outcome.plan.barriers))
