"""Merges one kernel: read, plan, verify, rewrite, after any changes of layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ..analysis.outline import Outline
from ..analysis.planner_input import PlannerInput, read
from ..analysis.survey import Aliases
from ..analysis.walk import scan
from ..devices import Device
from ..errors import warn
from ..ir.sizes import is_symbolic
from ..ir.tree import Stmt
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.driver import Note, tune, with_strided_copies_rolled
from ..optimize.instructions import with_alignment_tests
from ..options import Options
from ..planner import policy, verify
from ..planner.budget import Budget
from ..planner.model import Kernel, Plan
from ..rewrite.indexing import with_indices
from ..rewrite.pointers import with_fences, with_pointers
from ..rewrite.pool import Pool, array_kind, lay_out, lay_out_by_kind
from ..rewrite.retype import all_static, nibbles_as_bytes

MOST_BUFFERS = 256
MOST_STATEMENTS = 50_000


@dataclass(frozen=True)
class Outcome:
    """A planned kernel, with all that a report needs.

    ``given`` is the kernel as it came, and ``tuned`` as it was planned. ``aliases`` finds the
    views of global memory in its function, which few builds need.
    """

    given: Stmt
    tuned: Stmt
    aliases: Callable[[], Aliases]
    reading: PlannerInput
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
        placed = zip(self.reading.kernel.buffers, self.plan.offsets, strict=True)
        return all(at + b.size <= self.budget.limit for b, at in placed if not b.symbolic)

    @property
    def builds(self) -> bool:
        """A limit that is only assumed refuses nothing."""
        return self.fits or self.budget.is_assumed

    @property
    def unmodelled(self) -> str:
        return _unmodelled(self.reading.outline, self.budget.device)

    def rewritten(self) -> Stmt:
        if not self.reading.kernel.buffers:
            return self.tuned
        backend = self.budget.device.backend
        rewrite = with_pointers if backend.access == "pointers" else with_indices
        kernel = rewrite(self.tuned, self.reading, self.plan, self.pool)
        if fence := self.budget.device.fence:
            kernel = with_fences(kernel, fence)
        if any(note.made and note.option == "direct_copies" for note in self.notes):
            kernel = with_alignment_tests(kernel)
        return nibbles_as_bytes(kernel) if backend.lacks_nibbles else kernel


def merge_kernel(
    name: str, stmt: Stmt, aliases: Callable[[], Aliases], device: Device, options: Options
) -> Outcome:
    if device.backend.dynamic == "never":
        stmt = all_static(stmt)

    outline = scan(stmt)

    @cache
    def planned(tuned: Stmt) -> Outcome:
        parts = _planned(name, tuned, outline if tuned == stmt else scan(tuned), device, options)
        return Outcome(stmt, tuned, aliases, *parts)

    switches, buffers = options.switched_on, range(len(outline.allocations))
    if not switches or not buffers:
        return planned(stmt)
    if reason := _unmodelled(outline, device):
        warn(f"{', '.join(switches)} changed nothing, as {reason}")
        notes = [Note(option, i, False, reason) for option in switches for i in buffers]
        return replace(planned(stmt), notes=notes)
    return _tuned(AnalyzedKernel(stmt, outline, aliases()), planned, device, options)


def before_unrolling(stmt: Stmt, aliases: Aliases, device: Device, options: Options) -> Stmt:
    if not (outline := scan(stmt)).allocations or _unmodelled(outline, device):
        return stmt
    return with_strided_copies_rolled(AnalyzedKernel(stmt, outline, aliases), device, options)


def _unmodelled(outline: Outline, device: Device) -> str:
    """Return why a kernel's wavefronts and sectors cannot be counted, if they cannot."""
    if device.generation is None:
        return "only CUDA's banks and sectors are modelled"
    if outline.threads is None:
        return "the block's size is not constant"
    return "the kernel is too large" * (outline.statements > MOST_STATEMENTS)


def _tuned(
    study: AnalyzedKernel, planned: Callable[[Stmt], Outcome], device: Device, options: Options
) -> Outcome:
    """Take back padding while it costs a block or the fit, and at last every change."""

    def worth(outcome: Outcome) -> tuple[bool, int]:
        return outcome.fits, outcome.budget.blocks_per_sm(outcome.plan.size) or 0

    # With a symbolic size, there is no telling what padding would cost.
    fixed = set(study.positions.values() if any(map(is_symbolic, study.positions)) else ())
    while True:
        tuned = tune(study, device, options, fixed)
        outcome = planned(tuned.stmt)
        if outcome.fits and (not tuned.growth or worth(outcome) >= worth(planned(study.stmt))):
            return replace(outcome, notes=tuned.notes)
        if not tuned.growth:
            reason = "the kernel would not fit"
            undone = (replace(n, made=False, reason=reason) if n.made else n for n in tuned.notes)
            return replace(planned(study.stmt), notes=[*undone])
        fixed.add(max(tuned.growth, key=tuned.growth.__getitem__))


def _planned(
    name: str, stmt: Stmt, outline: Outline, device: Device, options: Options
) -> tuple[PlannerInput, Plan, Pool, Budget]:
    """A huge kernel is slow to plan, so it gets reuse only if it would not fit without."""
    is_huge = len(outline.allocations) > MOST_BUFFERS or outline.statements > MOST_STATEMENTS
    if is_huge and outline.allocations:
        _, plan, _, budget = apart = _pooled(name, stmt, outline, device, options, reuse=False)
        if plan.size <= budget.limit:
            warn(
                f"kernel {name!r} has more than {MOST_BUFFERS} shared buffers or "
                f"{MOST_STATEMENTS:,} statements, so its buffers share no bytes"
            )
            return apart
    return _pooled(name, stmt, outline, device, options, reuse=True)


def _pooled(
    name: str, stmt: Stmt, outline: Outline, device: Device, options: Options, reuse: bool
) -> tuple[PlannerInput, Plan, Pool, Budget]:
    allocations, backend = outline.allocations, device.backend
    is_typed = backend.access == "elements"
    kinds = [array_kind(each) if is_typed else "" for each in allocations]
    named = (options.pools.get(each.buffer.name) for each in allocations)
    reading = read(name, stmt, outline, [*zip(named, kinds, strict=True)], reuse, backend)
    kernel = reading.kernel
    has_dynamic = any(each.buffer.ty.storage_scope == "shared.dyn" for each in allocations)
    threads, own_bytes = outline.threads, outline.own_bytes
    budget = Budget(device, options, threads, has_dynamic, kernel.symbolic, own_bytes)
    if not kernel.buffers:
        return reading, Plan((), 0), Pool((), (), (), 1, dynamic=False), budget
    plan = _verified_plan(kernel, budget) if reuse else policy.plan_without_reuse(kernel)
    dynamic = budget.is_dynamic(kernel, plan)
    if is_typed:
        return reading, plan, lay_out_by_kind(reading, plan, kinds), budget
    return reading, plan, lay_out(reading, plan, dynamic, backend), budget


def _verified_plan(kernel: Kernel, budget: Budget) -> Plan:
    plan = policy.plan(kernel, budget.tolerated)
    if objections := verify.objections(kernel, plan):
        warn(
            f"the plan for kernel {kernel.name!r} failed its check ({objections[0]}), "
            "so its buffers share no bytes. This is a bug in tvm_smem_merge; please report it."
        )
        return policy.plan_without_reuse(kernel)
    return plan
