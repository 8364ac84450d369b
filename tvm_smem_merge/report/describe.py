"""Turns a kernel's outcome into its figures."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..optimize.analyzed import AnalyzedKernel
from ..pipeline.merge import Outcome
from ..planner.explain import explain
from .records import BarrierReport, BufferReport, Bytes, Change, KernelReport, Separation, Traffic


def describe(outcome: Outcome, counting: bool = True) -> KernelReport:
    """Without ``counting``, no time is spent on wavefronts and sectors."""
    reading, plan, pool, budget = outcome.reading, outcome.plan, outcome.pool, outcome.budget
    kernel = reading.kernel
    story = explain(kernel, plan)
    size, unmerged = _plain(pool.size), _plain(sum(reading.sizes))
    drawn = plan.offsets if kernel.symbolic else pool.offsets
    buffers = [
        BufferReport(
            buffer.name,
            buffer.dtype,
            _plain(pool.offsets[i]),
            _plain(reading.sizes[i]),
            buffer.alignment,
            ((0, story.steps - 1),) if buffer.pinned and buffer.size else tuple(story.live[i]),
            (drawn[i], drawn[i] + buffer.size),
            buffer.pinned or None,
        )
        for i, buffer in enumerate(kernel.buffers)
    ]
    added = zip(story.added_barriers, plan.barriers, strict=True)
    apart = (
        Separation(about, a + b - about, why if pool.homes[a] == pool.homes[b] else "other-type")
        for (a, b), (why, about) in story.apart.items()
    )
    return KernelReport(
        name=kernel.name,
        device=budget.device.name,
        scope="dynamic" if pool.dynamic else "static",
        bytes=size,
        unmerged_bytes=unmerged,
        own_bytes=budget.own_bytes or 0,
        lower_bound=None if kernel.symbolic else plan.lower_bound,
        optimal=not kernel.symbolic and plan.size == plan.lower_bound,
        limit=budget.limit,
        limit_source=budget.limit_source,
        fits=outcome.builds,
        blocks_per_sm=budget.blocks_per_sm(size) if isinstance(size, int) else None,
        unmerged_blocks_per_sm=budget.blocks_per_sm(unmerged)
        if isinstance(unmerged, int)
        else None,
        bytes_over_next_block=budget.over_next_block(size) if isinstance(size, int) else None,
        barriers_added=len(plan.barriers),
        buffers=tuple(buffers),
        peak=tuple(i for i in plan.peak if kernel.buffers[i].size),
        apart=tuple(apart),
        steps=story.steps,
        loops=tuple(story.loops),
        own_barriers=tuple(story.own_barriers),
        added_barriers=tuple(BarrierReport(step, b.earlier, b.later) for step, b in added),
        traffic=_traffic(outcome) if counting and kernel.buffers and not outcome.unmodelled else (),
        changes=tuple(Change(**asdict(note)) for note in outcome.notes),
    )


def _traffic(outcome: Outcome) -> tuple[Traffic, ...]:
    after = AnalyzedKernel(outcome.tuned, outcome.reading.outline, outcome.aliases())
    before = after.of(outcome.given)
    # A new layout makes a new buffer, so shared ones go by their position.
    pairs = [*zip(before.positions, after.positions, strict=True)]
    used = dict.fromkeys(access.buffer for access in before.survey.accesses)
    pairs += [(buffer, buffer) for buffer in used if buffer not in before.positions]
    return tuple(
        Traffic(
            str(old.name),
            before.positions.get(old),
            *map(round, (*before.count(old), *after.count(new))),
        )
        for old, new in pairs
        if old in used
    )


def _plain(value: Any) -> Bytes:
    if isinstance(value, int):
        return value
    # An expression printed alone comes after declarations of its variables.
    return getattr(value, "value", None) or value.script().splitlines()[-1].replace("T.", "")
