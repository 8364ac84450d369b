"""Plans one version of a kernel: its offsets, its barriers and its pool."""

from collections.abc import Hashable
from dataclasses import replace

from tvm.tirx import Stmt

from ..analysis.outline import Outline
from ..analysis.planner_input import PlannerInput, model_of, planner_input
from ..devices import Device
from ..errors import BUG, warn
from ..optimize.results import Optimized
from ..planner import barriers, policy, verify
from ..planner.budget import Budget
from ..planner.model import Kernel, Plan, Wait
from ..rewrite.pool import Pool, array_kind, lay_out, lay_out_by_kind, lay_out_by_overlap, split
from .job import Job, Outcome

MAX_BUFFERS = 256
MAX_STATEMENTS = 50_000
VOLATILE = "volatile"


def may_reuse(job: Job, stmt: Stmt, outline: Outline) -> bool:
    """Return whether buffers may share bytes.

    A huge kernel is slow to plan, so its buffers do only if it would not fit otherwise.
    """
    is_huge = len(outline.allocations) > MAX_BUFFERS or outline.statements > MAX_STATEMENTS
    if not is_huge or not outline.allocations:
        return True
    unmerged = planned(job, Optimized(stmt), analyzed(job, stmt, outline, reuse=False), reuse=False)
    if unmerged.plan.size > unmerged.budget.limit:
        return True
    limits = f"{MAX_BUFFERS} shared buffers or {MAX_STATEMENTS:,} statements"
    warn(f"kernel {job.name!r} has more than {limits}, so its buffers share no bytes")
    return False


def analyzed(job: Job, stmt: Stmt, outline: Outline, reuse: bool = True) -> PlannerInput:
    """Return the planner's model of the kernel. Buffers of different groups share no bytes."""
    named = (job.options.pools.get(allocation.buffer.name) for allocation in outline.allocations)
    groups: list[Hashable] = [*zip(named, _array_kinds(outline, job.device), strict=True)]
    return planner_input(job.name, stmt, outline, groups, reuse, job.device.backend)


def planned(job: Job, version: Optimized, given: PlannerInput, reuse: bool) -> Outcome:
    """Return the outcome of planning a version. Without ``reuse``, no buffers share bytes."""
    outline = given.outline
    budget = replace(budget_of(job, outline), symbolic=given.kernel.symbolic)
    if job.saved_by_stock is not None:
        unmerged = sum(buffer.size for buffer in given.kernel.buffers)
        budget = replace(budget, stock_bytes=unmerged - job.saved_by_stock)
    if not given.kernel.buffers:
        return Outcome(job, version, given, Plan((), 0), Pool((), (), (), 1, False), budget)
    if reuse:
        plan = _verified_plan(given.kernel, budget)
    else:
        plan = policy.plan_without_reuse(given.kernel)
    if reuse and plan.size > budget.limit and VOLATILE in _array_kinds(outline, job.device):
        # Let volatile and plain buffers share an array. That makes the plain ones volatile too,
        # which is better than a kernel that does not fit.
        pools = job.options.pools
        buffers = (replace(b, group=(pools.get(b.name), "")) for b in given.kernel.buffers)
        given = replace(given, kernel=replace(given.kernel, buffers=tuple(buffers)))
        plan = _verified_plan(given.kernel, budget)
    return Outcome(job, version, given, plan, _pool(given, plan, budget), budget)


def with_every_barrier(outcome: Outcome) -> Outcome:
    """Return an outcome with a barrier before each access where one can go, as a last resort."""
    given = outcome.given
    kernel = replace(given.kernel, body=model_of(given.outline, given.indices, None, fine=True))
    plan = replace(outcome.plan, barriers=barriers.everywhere(kernel), fences=())
    return replace(outcome, given=replace(given, kernel=replace(kernel, hazards=())), plan=plan)


def _verified_plan(kernel: Kernel, budget: Budget) -> Plan:
    """Return the best plan, or one without reuse if the verifier objects to it."""
    plan = policy.plan(kernel, budget.tolerated)
    if objections := verify.objections(kernel, plan):
        warn(
            f"the plan for kernel {kernel.name!r} failed its check ({objections[0]}), "
            f"so its buffers share no bytes. {BUG}"
        )
        return policy.plan_without_reuse(kernel)
    return plan


def budget_of(job: Job, outline: Outline) -> Budget:
    scopes = {allocation.buffer.ty.storage_scope for allocation in outline.allocations}
    has_dynamic = "shared.dyn" in scopes
    return Budget(job.device, job.options, outline.threads, has_dynamic, outline.own_bytes)


def _array_kinds(outline: Outline, device: Device) -> list[str]:
    """Return the kind of array that each buffer needs. Different kinds cannot share one."""
    if device.backend.access == "elements":
        return [*map(array_kind, outline.allocations)]
    has_volatile_arrays = device.backend.access == "words"
    return [VOLATILE if has_volatile_arrays and a.volatile else "" for a in outline.allocations]


def _pool(given: PlannerInput, plan: Plan, budget: Budget) -> Pool:
    """Divide a plan's bytes into the arrays that the back end is to declare."""
    backend, dynamic = budget.device.backend, budget.is_dynamic(given.kernel, plan)
    if backend.access == "elements":
        return lay_out_by_kind(given, plan, _array_kinds(given.outline, budget.device))
    # A kernel with direct-to-LDS loads gets a single array. With several, LLVM would wait for every
    # load into an array before it reads any part of that array.
    is_static = backend.access == "words" and not dynamic and budget.own_bytes is None
    if is_static and not any(isinstance(node, Wait) for node in given.kernel.nodes):
        pool = lay_out_by_overlap(given, plan, backend)
        if int(pool.size) <= max(budget.limit, plan.size):
            return pool
    pool = lay_out(given, plan, dynamic, backend)
    may_split = backend.splits_pool and not dynamic and budget.own_bytes is None
    return split(pool, given, plan) if may_split else pool
