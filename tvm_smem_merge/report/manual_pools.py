"""Describes a pool that a kernel's author laid out by hand, with ``SMEMPool``.

The pool's buffers are turned into ordinary shared buffers and the kernel is planned. That gives
their live ranges and traffic, and the size that the planner would reach.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm

from ..passes.job import Outcome
from ..passes.manual_pools import Part, left_to_the_planner
from ..passes.module import unoptimized
from .describe import describe
from .other_builds import lowerings
from .records import OwnPool


def own_pools(mod: Any, target: Any, config: Mapping[str, Any]) -> dict[str, OwnPool]:
    """Return the report on each hand-made pool, by the name of its kernel."""
    pools: dict[str, OwnPool] = {}
    for var, func in mod.functions.items():
        if not isinstance(func, tvm.tirx.PrimFunc):
            continue
        draft, parts = left_to_the_planner(func)
        if not parts:
            continue
        for _, outcomes in lowerings(tvm.IRModule({var: draft}), target, unoptimized(config)):
            for outcome in outcomes:
                pools[outcome.given.kernel.name] = _described(outcome, parts)
    return {name: pool for name, pool in pools.items() if pool.buffers}


def _described(outcome: Outcome, parts: Mapping[str, Part]) -> OwnPool:
    """Return the report on a pool, with its buffers at the offsets that the author chose."""
    whole = describe(replace(outcome, plan=replace(outcome.plan, barriers=())))
    in_pool = [i for i, buffer in enumerate(whole.buffers) if buffer.name in parts]
    in_pool.sort(key=lambda i: [*parts].index(whole.buffers[i].name))
    buffers = []
    for buffer in (whole.buffers[i] for i in in_pool):
        name, offset, size = parts[buffer.name]
        low, high = buffer.drawn_at
        if size and not buffer.size:  # the planner gives no bytes to an unused buffer
            buffer, high = replace(buffer, size=size), low + size
        drawn_at = offset, offset + high - low
        buffers.append(replace(buffer, name=name, offset=offset, drawn_at=drawn_at))
    traffic = (
        replace(row, name=parts[row.name].name, buffer=in_pool.index(row.buffer))
        for row in whole.traffic
        if row.buffer in in_pool
    )
    return OwnPool(
        buffers=tuple(buffers),
        traffic=tuple(traffic),
        steps=whole.steps,
        loops=whole.loops,
        own_barriers=whole.own_barriers,
        planned_bytes=whole.bytes,
        planned_barriers=len(outcome.plan.barriers),
    )
