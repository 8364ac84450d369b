"""Turns the outcome of merging a kernel into its ``KernelReport``."""

from typing import Any

from ..optimize.results import Note
from ..options import FIT
from ..passes.job import Outcome
from ..passes.planning import VOLATILE
from ..passes.scheduled_pipelines import with_fit
from ..planner.explain import explain
from .ordering import added_barriers, if_editable, unordered_hazards
from .ptxas import Usage
from .records import BufferReport, Change, KernelReport, LayoutReport, Separation
from .symbolic import readable
from .traffic import traffic_of

REPAIR = "repair"
"""What stands in place of an option, in a change that no option asked for."""


def describe(outcome: Outcome, counting: bool = True, usage: Usage | None = None) -> KernelReport:
    """Return the report on one kernel.

    ``counting=False`` skips the traffic and the unordered hazards, which take time to find.
    ``usage`` is what ptxas reported, if the kernel was compiled.
    """
    given, plan, pool, budget = outcome.given, outcome.plan, outcome.pool, outcome.budget
    kernel = given.kernel
    registers, spilled_bytes = usage or (None, None)
    explanation = explain(kernel, plan)
    size, unmerged = readable(pool.size), readable(sum(given.sizes))
    is_exact = all(isinstance(buffer_size, int) for buffer_size in given.sizes)
    drawn = [*map(int, pool.offsets)] if is_exact else plan.offsets
    buffers = [
        BufferReport(
            buffer.name,
            buffer.dtype,
            readable(pool.offsets[i]),
            readable(given.sizes[i]),
            buffer.alignment,
            ((0, explanation.steps - 1),)
            if buffer.pinned and buffer.size
            else tuple(explanation.live[i]),
            (drawn[i], drawn[i] + (int(given.sizes[i]) if is_exact else buffer.size)),
            buffer.pinned or None,
            _layout_of(outcome, i),
        )
        for i, buffer in enumerate(kernel.buffers)
    ]
    apart = (
        Separation(about, a + b - about, _reason(why, kernel.buffers[a], kernel.buffers[b]))
        for (a, b), (why, about) in explanation.apart.items()
    )
    blocks_per_sm = unmerged_blocks_per_sm = bytes_over_next_block = None
    if isinstance(size, int):
        blocks_per_sm = budget.blocks_per_sm(size, registers)
        bytes_over_next_block = budget.over_next_block(size, registers)
    lower_bound, padding = None, 0
    if not kernel.symbolic:
        # A target with several arrays can drop a gap that the planner left for alignment.
        lower_bound, padding = min(plan.lower_bound, int(size)), max(0, int(size) - plan.size)
    if isinstance(unmerged, int):
        unmerged_blocks_per_sm = budget.blocks_per_sm(unmerged, registers)
    sized = [buffer for buffer in kernel.buffers if buffer.size]
    is_bound_in_doubt = len(sized) > 1 and any(buffer.pinned for buffer in sized)
    fit_bytes, fit_would = (None, ()) if outcome.builds else _preview_of_fit(outcome)
    return KernelReport(
        name=kernel.name,
        device=budget.device.name,
        scope="dynamic" if pool.dynamic else "static",
        bytes=size,
        unmerged_bytes=unmerged,
        own_bytes=budget.own_bytes or 0,
        lower_bound=lower_bound,
        optimal=size == lower_bound and not is_bound_in_doubt,
        limit=budget.limit,
        limit_source=budget.limit_source,
        fits=outcome.builds,
        blocks_per_sm=blocks_per_sm,
        unmerged_blocks_per_sm=unmerged_blocks_per_sm,
        bytes_over_next_block=bytes_over_next_block,
        barriers_added=len(plan.barriers),
        buffers=tuple(buffers),
        peak=tuple(i for i in plan.peak if kernel.buffers[i].size),
        apart=tuple(apart),
        steps=explanation.steps,
        loops=tuple(explanation.loops),
        own_barriers=tuple(explanation.own_barriers),
        added_barriers=tuple(added_barriers(outcome, explanation)),
        traffic=traffic_of(outcome) if counting and kernel.buffers else (),
        changes=tuple(change_of(note, note.buffer) for note in outcome.version.notes),
        registers=registers,
        spilled_bytes=spilled_bytes,
        fences_added=len(plan.fences),
        padding_bytes=padding,
        fit_bytes=fit_bytes,
        fit_would=fit_would,
        other_changes=tuple(outcome.version.other_changes),
        unordered=unordered_hazards(outcome) if counting else (),
        repairs=tuple(
            Change(REPAIR, buffer, True, description, if_editable(location))
            for buffer, description, location in outcome.repairs
        ),
    )


def _layout_of(outcome: Outcome, position: int) -> tuple[LayoutReport, ...]:
    layout = outcome.version.layouts.get(position)
    parts = layout.parts if layout else ()
    return tuple(LayoutReport(type(part).__name__.lower(), part.parameters) for part in parts)


def _preview_of_fit(outcome: Outcome) -> tuple[int | None, tuple[str, ...]]:
    """Return the bytes that ``fit`` reaches for a kernel over its limit, and by which changes."""
    if outcome.given.kernel.symbolic or outcome.budget.is_overdrawn:
        return None, ()
    fitted = outcome if outcome.job.options.allows(FIT) else with_fit(outcome)
    buffers_by_change: dict[str, list[str]] = {}
    for position, description in fitted.version.remedies:
        name = fitted.given.kernel.buffers[position].name
        buffers_by_change.setdefault(description, []).append(name)
    changes = (f"{', '.join(names)}: {change}" for change, names in buffers_by_change.items())
    return fitted.version.nearest or int(fitted.pool.size), tuple(changes)


def change_of(note: Note, buffer: int) -> Change:
    """Return an optimisation's note as a change to the buffer at a position of the report."""
    return Change(note.option, buffer, note.made, note.reason, if_editable(note.location))


def _reason(why: str, *buffers: Any) -> str:
    """Return why two buffers cannot share bytes, refining the planner's reason ``why``.

    The planner says "other-pool" of any buffers in different groups. A group is a pair of the
    ``pools`` option's name and the kind of array, so the true cause may be the kind of array.
    """
    kinds = {buffer.group[1] for buffer in buffers}
    if VOLATILE in kinds:
        return "volatile" if why == "other-pool" and len(kinds) > 1 else why
    return "other-type" if len(kinds) > 1 else why
