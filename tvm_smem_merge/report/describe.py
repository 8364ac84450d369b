"""Turns the outcome of merging a kernel into its ``KernelReport``."""

from dataclasses import asdict
from typing import Any

from tvm.tirx import Buffer

from ..analysis.walk import outline_of
from ..ir import tree
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.normalize import normalized
from ..pipeline.merge import VOLATILE, Outcome, why_not_modelled
from ..planner.explain import explain
from .ptxas import Usage
from .records import BarrierReport, BufferReport, Change, KernelReport, Separation, Traffic
from .symbolic import readable


def describe(outcome: Outcome, counting: bool = True, usage: Usage | None = None) -> KernelReport:
    """Return the report on one kernel.

    ``counting=False`` skips the cost model's count of wavefronts and sectors, which takes time.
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
        )
        for i, buffer in enumerate(kernel.buffers)
    ]
    added = zip(explanation.added_barriers, plan.barriers, strict=True)
    apart = (
        Separation(about, a + b - about, _reason(why, kernel.buffers[a], kernel.buffers[b]))
        for (a, b), (why, about) in explanation.apart.items()
    )
    blocks_per_sm = unmerged_blocks_per_sm = bytes_over_next_block = None
    if isinstance(size, int):
        blocks_per_sm = budget.blocks_per_sm(size, registers)
        bytes_over_next_block = budget.over_next_block(size, registers)
    if isinstance(unmerged, int):
        unmerged_blocks_per_sm = budget.blocks_per_sm(unmerged, registers)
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
        added_barriers=tuple(
            BarrierReport(step, b.earlier, b.later, _location(outcome, b.site)) for step, b in added
        ),
        traffic=_traffic(outcome) if counting and kernel.buffers else (),
        changes=tuple(Change(**asdict(note)) for note in outcome.version.notes),
        registers=registers,
        spilled_bytes=spilled_bytes,
        fences_added=len(plan.fences),
    )


def _location(outcome: Outcome, site: Any) -> str | None:
    """Return the source file and line of the statement next to an added barrier.

    A barrier goes before the statement at its site, or after the last statement there.
    """
    stmt = tree.at(outcome.version.stmt, site.path)
    parts = reversed(tree.parts(stmt)) if site.after else [stmt]
    return next(filter(None, map(tree.location, parts)), None)


def _reason(why: str, *buffers: Any) -> str:
    """Return why two buffers cannot share bytes, refining the planner's reason ``why``.

    The planner says "other-pool" of any buffers in different groups. A group is a pair of the
    ``pools`` option's name and the kind of array, so the true cause may be the kind of array.
    """
    kinds = {buffer.group[1] for buffer in buffers}
    if VOLATILE in kinds:
        return "volatile" if why == "other-pool" and len(kinds) > 1 else why
    return "other-type" if len(kinds) > 1 else why


def _traffic(outcome: Outcome) -> tuple[Traffic, ...]:
    """Count each buffer's wavefronts or sectors, before and after the optimisations."""
    job = outcome.job
    if why_not_modelled(outcome.given.outline):
        return ()
    original = normalized(job.stmt, outline_of(job.stmt, job.aliases))
    before = after = AnalyzedKernel(original, job.aliases(), job.device)
    if not outcome.version.stmt.same_as(job.stmt):
        after = before.changed_to(outcome.version.stmt)
    # A new layout replaces the Buffer object, so shared buffers are matched by position.
    pairs = [*zip(before.positions, after.positions, strict=True)]
    used = dict.fromkeys(access.buffer for access in before.table.accesses)
    pairs += [(buffer, buffer) for buffer in used if buffer not in before.positions]

    def row(old: Buffer, new: Buffer) -> Traffic:
        counts = map(round, (*before.count(old), *after.count(new)))
        return Traffic(str(old.name), before.positions.get(old), *counts)

    return tuple(row(old, new) for old, new in pairs if old in used)
