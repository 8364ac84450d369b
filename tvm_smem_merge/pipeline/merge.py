"""Merges one kernel: optimise, analyse, plan, verify, rewrite."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from tvm.tirx import Stmt

from ..analysis.outline import Outline
from ..analysis.planner_input import PlannerInput, planner_input
from ..analysis.table import Aliases
from ..analysis.walk import outline_of
from ..devices import Device
from ..errors import Unverified, warn
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.copies import instructions, lds
from ..optimize.driver import Note, Room, optimized
from ..options import OPTIMIZATIONS, Options
from ..planner import policy, verify
from ..planner.budget import Budget
from ..planner.model import Kernel, Plan, Wait
from ..rewrite.indexing import with_indices
from ..rewrite.normalize import normalized
from ..rewrite.pointers import with_fences, with_pointers
from ..rewrite.pool import Pool, array_kind, lay_out, lay_out_by_kind, lay_out_by_overlap
from ..rewrite.retype import all_static, bools_as_words, nibbles_as_bytes

MAX_BUFFERS = 256
MAX_STATEMENTS = 50_000
VOLATILE = "volatile"
_BUG = "This is a bug in tvm_smem_merge; please report it."


@dataclass(frozen=True)
class Outcome:
    """A planned kernel, with all that a report needs.

    ``original`` is the kernel as it came, and ``optimized`` as it was planned. ``aliases`` finds
    the views of global memory in its function, which few builds need.
    """

    original: Stmt
    optimized: Stmt
    aliases: Callable[[], Aliases]
    given: PlannerInput
    plan: Plan
    pool: Pool
    budget: Budget
    notes: Sequence[Note] = ()

    @property
    def fits(self) -> bool:
        """Symbolic sizes are known only at launch, so they count as nothing here."""
        if self.budget.is_overdrawn:
            return False
        if isinstance(self.pool.size, int):
            return self.pool.size <= self.budget.limit
        placed = zip(self.given.kernel.buffers, self.plan.offsets, strict=True)
        return all(at + b.size <= self.budget.limit for b, at in placed if not b.symbolic)

    @property
    def builds(self) -> bool:
        """A limit that is only assumed refuses nothing."""
        return self.fits or self.budget.is_assumed

    def rewritten(self) -> Stmt:
        """Return the kernel with its pool."""
        if not self.given.kernel.buffers:
            return self.optimized
        backend = self.budget.device.backend
        parts = self.optimized, self.given, self.plan, self.pool
        if backend.access == "pointers":
            kernel = self._finished(with_pointers(*parts))
        else:
            kernel = with_indices(*parts, self._finished)
        if fence := self.budget.device.fence:
            kernel = with_fences(kernel, fence)
        return nibbles_as_bytes(kernel) if backend.lacks_nibbles else kernel

    def _finished(self, kernel: Stmt) -> Stmt:
        """Direct copies get their last form only after all analysis."""
        if not any(note.made and note.option == "direct_copies" for note in self.notes):
            return kernel
        by_lane = self.budget.device.memory.lands_by_lane
        return (lds.finished if by_lane else instructions.finished)(kernel)


def merge_kernel(
    name: str, stmt: Stmt, aliases: Callable[[], Aliases], device: Device, options: Options
) -> Outcome:
    """Plan a kernel, after the optimisations that the options ask for."""
    if device.backend.dynamic == "never":
        stmt = all_static(stmt)
    if device.backend.access == "elements":
        stmt = bools_as_words(stmt)
    outline = outline_of(stmt, aliases)
    allowed, buffers = [*filter(options.allows, OPTIMIZATIONS)], range(len(outline.allocations))
    is_normalized = buffers and (allowed or outline.binds_pointers)
    if is_normalized and not (plain := normalized(stmt)).same_as(stmt):
        stmt, outline = plain, outline_of(plain, aliases)

    @cache
    def planned(version: Stmt) -> Outcome:
        its_outline = outline if version.same_as(stmt) else outline_of(version, aliases)
        pooled = partial(_pooled, name, version, its_outline, device, options)
        return Outcome(stmt, version, aliases, *_within_limits(name, its_outline, pooled))

    if not allowed or not buffers:
        return planned(stmt)
    sizer = cache(lambda: policy.sizer(_planner_input(name, stmt, outline, device, options).kernel))
    pool = cache(lambda growth: sizer()(growth))
    room = Room(_budget(outline, device, options), pool, lambda version: planned(version).fits)
    warned = [*filter(options.demands, allowed)]
    try:
        if not isinstance(kernel := analyzed(stmt, outline, aliases(), device), str):
            version, notes = optimized(kernel, options, room)
            return replace(planned(version), notes=notes)
    except Unverified as objection:
        kernel, warned = f"a change failed its check ({objection}). {_BUG}", allowed
    if warned:
        warn(f"{', '.join(warned)} changed nothing, as {kernel}")
    notes = [Note(option, i, False, kernel) for option in allowed for i in buffers]
    return replace(planned(stmt), notes=notes)


def analyzed(
    stmt: Stmt, outline: Outline, aliases: Aliases, device: Device
) -> AnalyzedKernel | str:
    """Return a kernel ready for the cost model, or why its traffic cannot be counted."""
    if outline.threads is None:
        return "the block's size is not constant"
    if outline.statements > MAX_STATEMENTS:
        return "the kernel is too large"
    return AnalyzedKernel(stmt, aliases, device)


_Parts = tuple[PlannerInput, Plan, Pool, Budget]


def _within_limits(name: str, outline: Outline, pooled: Callable[[bool], _Parts]) -> _Parts:
    """A huge kernel is slow to plan, so it gets reuse only if it would not fit without."""
    is_huge = len(outline.allocations) > MAX_BUFFERS or outline.statements > MAX_STATEMENTS
    if is_huge and outline.allocations:
        _, plan, _, budget = unmerged = pooled(False)
        if plan.size <= budget.limit:
            limits = f"{MAX_BUFFERS} shared buffers or {MAX_STATEMENTS:,} statements"
            warn(f"kernel {name!r} has more than {limits}, so its buffers share no bytes")
            return unmerged
    return pooled(True)


def _budget(outline: Outline, device: Device, options: Options) -> Budget:
    buffers = [each.buffer for each in outline.allocations]
    has_dynamic = any(each.ty.storage_scope == "shared.dyn" for each in buffers)
    return Budget(device, options, outline.threads, has_dynamic, outline.own_bytes)


def _kinds(outline: Outline, device: Device) -> list[str]:
    """Buffers of different kinds are in different arrays."""
    if device.backend.access == "elements":
        return [*map(array_kind, outline.allocations)]
    return [
        VOLATILE * (device.backend.access == "words" and a.volatile) for a in outline.allocations
    ]


def _planner_input(
    name: str, stmt: Stmt, outline: Outline, device: Device, options: Options, reuse: bool = True
) -> PlannerInput:
    named = (options.pools.get(each.buffer.name) for each in outline.allocations)
    groups: list[Hashable] = [*zip(named, _kinds(outline, device), strict=True)]
    return planner_input(name, stmt, outline, groups, reuse, device.backend)


def _pooled(
    name: str, stmt: Stmt, outline: Outline, device: Device, options: Options, reuse: bool
) -> _Parts:
    given, backend = _planner_input(name, stmt, outline, device, options, reuse), device.backend
    kernel = given.kernel
    budget = replace(_budget(outline, device, options), symbolic=kernel.symbolic)
    if not kernel.buffers:
        return given, Plan((), 0), Pool((), (), (), 1, dynamic=False), budget
    plan = _verified_plan(kernel, budget) if reuse else policy.plan_without_reuse(kernel)
    if reuse and plan.size > budget.limit and VOLATILE in _kinds(outline, device):
        # Better a volatile array than a kernel that does not fit.
        groups = (replace(b, group=(options.pools.get(b.name), "")) for b in kernel.buffers)
        given = replace(given, kernel=(kernel := replace(kernel, buffers=(*groups,))))
        plan = _verified_plan(kernel, budget)
    dynamic = budget.is_dynamic(kernel, plan)
    if backend.access == "elements":
        return given, plan, lay_out_by_kind(given, plan, _kinds(outline, device)), budget
    # Among several arrays, LLVM waits for every direct load into one before it reads any of it.
    is_static = backend.access == "words" and not dynamic and outline.own_bytes is None
    if is_static and not any(isinstance(node, Wait) for node in kernel.nodes):
        pool = lay_out_by_overlap(given, plan, backend)
        if int(pool.size) <= max(budget.limit, plan.size):
            return given, plan, pool, budget
    return given, plan, lay_out(given, plan, dynamic, backend), budget


def _verified_plan(kernel: Kernel, budget: Budget) -> Plan:
    plan = policy.plan(kernel, budget.tolerated)
    if objections := verify.objections(kernel, plan):
        warn(
            f"the plan for kernel {kernel.name!r} failed its check ({objections[0]}), "
            f"so its buffers share no bytes. {_BUG}"
        )
        return policy.plan_without_reuse(kernel)
    return plan
