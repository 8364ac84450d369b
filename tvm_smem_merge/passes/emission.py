"""Emits a planned kernel, with its pool, its barriers and the target's own instructions."""

from functools import partial

from tvm.tirx import Stmt

from ..analysis.planner_input import PlannerInput
from ..ir import tree
from ..ir.labels import Labels, Slot
from ..ir.opaque import lower_wrappers
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.copies.instructions import instruction_for
from ..optimize.steps.prefetching import without_hints
from ..optimize.steps.unrolling import apply_unrolling, loops_to_unroll
from ..planner.policy import plan_without_reuse
from ..rewrite.indexing import with_indices
from ..rewrite.pointers import barrier_edits, with_fences, with_pointers
from ..rewrite.retype import nibbles_as_bytes
from .job import Job, Outcome


def labels_of(outcome: Outcome) -> Labels:
    """Return the bytes that each buffer has in its array, for ``emitted`` to label the accesses."""
    given, pool = outcome.given, outcome.pool
    places = zip(given.kernel.buffers, pool.offsets, pool.array_of, given.sizes, strict=True)
    return Labels(
        [Slot(b.name, at - pool.arrays[number].start, size) for b, at, number, size in places]
    )


def emitted(outcome: Outcome, labels: Labels) -> Stmt:
    """Return the kernel with its pool, its barriers and the target's own instructions."""
    stmt, device = outcome.version.stmt, outcome.job.device
    if not outcome.given.kernel.buffers:
        return stmt
    given, plan, pool = outcome.given, outcome.plan, outcome.pool
    if pool.dynamic and device.backend.splits_pool and not outcome.job.options.optimize:
        stmt = _with_fused_reads(outcome)
    if device.backend.access == "pointers":
        stmt = _lowered(outcome, with_pointers(stmt, given, plan, pool, labels))
    else:
        stmt = with_indices(stmt, given, plan, pool, labels, partial(_lowered, outcome))
    if device.fence:
        stmt = with_fences(stmt, device.fence)
    return nibbles_as_bytes(stmt) if device.backend.lacks_nibbles else stmt


def with_barriers_only(job: Job, stmt: Stmt, given: PlannerInput) -> Stmt:
    """Return a kernel with the barriers for its hazards, and with its buffers left as they are."""
    stmt = tree.edited(stmt, barrier_edits(given, plan_without_reuse(given.kernel)))
    return with_fences(stmt, job.device.fence) if job.device.fence else stmt


def _with_fused_reads(outcome: Outcome) -> Stmt:
    """Keep the vector reads that static buffers would lose as parts of one dynamic array."""
    job, stmt = outcome.job, outcome.version.stmt
    buffers = (allocation.buffer for allocation in outcome.given.outline.allocations)
    if not (static := [buffer for buffer in buffers if buffer.ty.storage_scope == "shared"]):
        return stmt
    kernel = AnalyzedKernel(stmt, job.aliases(), job.device)
    return apply_unrolling(kernel, loops_to_unroll(kernel, static))


def _lowered(outcome: Outcome, stmt: Stmt) -> Stmt:
    """Lower the attributes and the opaque wrappers that the optimisations added."""
    if outcome.version.stmt.same_as(outcome.job.stmt):
        return stmt
    instruction = instruction_for(outcome.job.device.memory)
    if instruction and outcome.given.outline.annotated_copies:
        # Where buffers index the pool, that is done later, and would not know a copied view.
        unswitch = outcome.job.device.backend.access == "pointers"
        stmt = instruction.lower(stmt, unswitch)
    return lower_wrappers(without_hints(stmt))
