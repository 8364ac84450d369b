"""Merges one kernel in five steps: optimise, analyse, plan, verify and rewrite."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from tvm.tirx import AllocBuffer, Stmt

from ..analysis.aliases import Aliases
from ..analysis.outline import Outline
from ..analysis.planner_input import PlannerInput, planner_input
from ..analysis.walk import outline_of
from ..devices import Device
from ..errors import Unverified, warn
from ..ir import tree
from ..ir.opaque import lower_wrappers
from ..optimize import driver
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.copies.instructions import instruction_for
from ..optimize.costs import SizeOracle
from ..optimize.fitting import verdict
from ..optimize.normalize import normalized
from ..optimize.rings import without_kills
from ..optimize.versions import Note, Optimized, Remedy
from ..options import FIT, OPTIMIZATIONS, Options
from ..planner import policy, verify
from ..planner.budget import Budget
from ..planner.model import Kernel, Plan, Wait
from ..rewrite.indexing import with_indices
from ..rewrite.pointers import with_fences, with_pointers
from ..rewrite.pool import Pool, array_kind, lay_out, lay_out_by_kind, lay_out_by_overlap, split
from ..rewrite.retype import all_static, bools_as_words, nibbles_as_bytes
from .history import History

MAX_BUFFERS = 256
MAX_STATEMENTS = 50_000
VOLATILE = "volatile"
_BUG = "This is a bug in tvm_smem_merge; please report it."


@dataclass(frozen=True)
class Job:
    """One kernel to merge, with its device and its options.

    ``aliases`` returns the views of global memory in the kernel's function. It is a callable
    because few builds need them. ``saved_by_stock`` is the bytes that stock TVM's own reuse would
    save, if they were measured.
    """

    name: str
    stmt: Stmt
    aliases: Callable[[], Aliases]
    device: Device
    options: Options
    history: History = field(default_factory=History)
    saved_by_stock: int | None = None


@dataclass(frozen=True)
class Outcome:
    """A version of a kernel with its plan and its pool, and all that a report needs."""

    job: Job
    version: Optimized
    given: PlannerInput
    plan: Plan
    pool: Pool
    budget: Budget

    @property
    def fits(self) -> bool:
        """Whether the pool is within the limit. Buffers of symbolic size are not counted."""
        return not self.budget.is_overdrawn and self._is_within(self.budget.limit)

    @property
    def launches(self) -> bool:
        """Whether the pool fits, and TVM's runtime will also launch the kernel."""
        return self.fits and self._is_within(self.budget.launch_limit)

    @property
    def builds(self) -> bool:
        """Whether the build accepts the pool: it fits, or the limit is only assumed."""
        return self.fits or self.budget.is_assumed

    def _is_within(self, limit: int) -> bool:
        if isinstance(self.pool.size, int):
            return self.pool.size <= limit
        placed = zip(self.given.kernel.buffers, self.plan.offsets, strict=True)
        return all(at + buffer.size <= limit for buffer, at in placed if not buffer.symbolic)


def merge_kernel(job: Job) -> tuple[Stmt, Outcome]:
    """Return a kernel with its shared buffers in one pool, and what was decided on the way."""
    job = _with_supported_types(job)
    for version in _optimize(job):  # each is smaller than the one before
        outline = outline_of(version.stmt, job.aliases)
        outcome = _plan_and_verify(job, _with_history(job, version), outline)
        if outcome.launches:
            break
    for warning in version.warnings:
        warn(f"in kernel {job.name!r}, {warning}")
    return _rewrite(outcome), outcome


def _with_history(job: Job, version: Optimized) -> Optimized:
    """Add what ``fit`` did to the kernel's schedule to a version's notes."""
    own = (cut for cut in job.history.cuts if cut.kernel == job.name)
    cuts = [Remedy(cut.buffer, cut.description) for cut in own]
    is_enough = job.name not in job.history.nearest
    notes = [
        Note(FIT, cut.buffer, is_enough, verdict(cut.description, is_enough).reason) for cut in cuts
    ]
    return replace(
        version,
        notes=[*notes, *version.notes],
        nearest=job.history.nearest.get(job.name, version.nearest),
        remedies=[*cuts, *version.remedies],
    )


def _with_supported_types(job: Job) -> Job:
    """Retype the shared buffers that the back end could not declare."""
    stmt, backend = job.stmt, job.device.backend
    if backend.dynamic == "never":
        stmt = all_static(stmt)
    if backend.access == "elements":
        stmt = bools_as_words(stmt)
    return replace(job, stmt=stmt)


def _optimize(job: Job) -> Iterator[Optimized]:
    """Yield the versions of the kernel that the options ask for, from fastest to smallest."""
    allowed = [option for option in (*OPTIMIZATIONS, FIT) if job.options.allows(option)]
    allocations = tree.find_all(job.stmt, AllocBuffer) if allowed else ()
    if not any(tree.is_shared(allocation.buffer) for allocation in allocations):
        yield Optimized(job.stmt)
        return
    kernel = AnalyzedKernel(job.stmt, job.aliases(), job.device)
    outline = kernel.outline
    obstacle = why_not_modelled(outline)
    warned = [option for option in OPTIMIZATIONS if job.options.demands(option)]
    if not obstacle:
        kernel = kernel.changed_to(normalized(job.stmt, outline))
        try:
            yield from driver.versions(kernel, job.stmt, job.options, partial(_oracle, job))
            return
        except Unverified as objection:
            obstacle, warned = f"a change failed its check ({objection}). {_BUG}", allowed
    if warned:
        warn(f"{', '.join(warned)} changed nothing, as {obstacle}")
    buffers = range(len(outline.allocations))
    yield Optimized(job.stmt, [Note(o, i, False, obstacle) for o in allowed for i in buffers])


def _oracle(job: Job, kernel: AnalyzedKernel) -> SizeOracle:
    """Return what estimates the pool of one version of the kernel."""
    stmt, outline = kernel.stmt, kernel.outline
    return SizeOracle(
        _budget(job, outline),
        kernel=lambda: _analyze(job, stmt, outline).kernel,
        plan=lambda: int(_plan_and_verify(job, Optimized(stmt), outline).pool.size),
    )


def why_not_modelled(outline: Outline) -> str:
    """Return why the cost model cannot count a kernel's traffic, or "" if it can."""
    if outline.threads is None:
        return "the block's size is not constant"
    return "the kernel is too large" if outline.statements > MAX_STATEMENTS else ""


def _analyze(job: Job, stmt: Stmt, outline: Outline, reuse: bool = True) -> PlannerInput:
    """Return the planner's model of the kernel. Buffers of different groups share no bytes."""
    named = (job.options.pools.get(allocation.buffer.name) for allocation in outline.allocations)
    groups: list[Hashable] = [*zip(named, _array_kinds(outline, job.device), strict=True)]
    return planner_input(job.name, stmt, outline, groups, reuse, job.device.backend)


def _plan_and_verify(job: Job, version: Optimized, outline: Outline) -> Outcome:
    """Plan and verify one version of a kernel.

    A huge kernel is slow to plan, so its buffers share bytes only if it would not fit otherwise.
    """
    is_huge = len(outline.allocations) > MAX_BUFFERS or outline.statements > MAX_STATEMENTS
    if is_huge and outline.allocations:
        unmerged = _planned(job, version, outline, reuse=False)
        if unmerged.plan.size <= unmerged.budget.limit:
            limits = f"{MAX_BUFFERS} shared buffers or {MAX_STATEMENTS:,} statements"
            warn(f"kernel {job.name!r} has more than {limits}, so its buffers share no bytes")
            return unmerged
    return _planned(job, version, outline, reuse=True)


def _planned(job: Job, version: Optimized, outline: Outline, reuse: bool) -> Outcome:
    """Return the outcome of planning a version. Only a plan with ``reuse`` is verified."""
    given = _analyze(job, version.stmt, outline, reuse)
    budget = replace(_budget(job, outline), symbolic=given.kernel.symbolic)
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


def _verified_plan(kernel: Kernel, budget: Budget) -> Plan:
    """Return the best plan, or one without reuse if the verifier objects to it."""
    plan = policy.plan(kernel, budget.tolerated)
    if objections := verify.objections(kernel, plan):
        warn(
            f"the plan for kernel {kernel.name!r} failed its check ({objections[0]}), "
            f"so its buffers share no bytes. {_BUG}"
        )
        return policy.plan_without_reuse(kernel)
    return plan


def _budget(job: Job, outline: Outline) -> Budget:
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
    # A kernel with direct loads gets a single array. With several, LLVM would wait for every load
    # into an array before it reads any part of that array.
    is_static = backend.access == "words" and not dynamic and budget.own_bytes is None
    if is_static and not any(isinstance(node, Wait) for node in given.kernel.nodes):
        pool = lay_out_by_overlap(given, plan, backend)
        if int(pool.size) <= max(budget.limit, plan.size):
            return pool
    pool = lay_out(given, plan, dynamic, backend)
    may_split = backend.splits_pool and not dynamic and budget.own_bytes is None
    return split(pool, given, plan) if may_split else pool


def _rewrite(outcome: Outcome) -> Stmt:
    """Return the kernel with its pool, its barriers and the target's own instructions."""
    stmt, device = outcome.version.stmt, outcome.job.device
    if not outcome.given.kernel.buffers:
        return stmt
    given, plan, pool = outcome.given, outcome.plan, outcome.pool
    if device.backend.access == "pointers":
        stmt = _lowered(outcome, with_pointers(stmt, given, plan, pool))
    else:
        stmt = with_indices(stmt, given, plan, pool, partial(_lowered, outcome))
    if device.fence:
        stmt = with_fences(stmt, device.fence)
    return nibbles_as_bytes(stmt) if device.backend.lacks_nibbles else stmt


def _lowered(outcome: Outcome, stmt: Stmt) -> Stmt:
    """Lower the attributes and the opaque wrappers that the optimisations added."""
    if outcome.version.stmt.same_as(outcome.job.stmt):
        return stmt
    instruction = instruction_for(outcome.job.device.memory)
    if instruction and outcome.given.outline.direct_copies:
        stmt = without_kills(instruction.lower(stmt))
    return lower_wrappers(stmt)
