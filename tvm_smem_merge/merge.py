"""Merges one kernel: read, plan, verify, rewrite."""

from __future__ import annotations

from dataclasses import dataclass

from .budget import Budget
from .devices import Device
from .errors import warn
from .options import Options
from .planner import policy, verify
from .planner.model import Kernel, Plan
from .tir.indexing import with_indices
from .tir.pool import Pool, array_kind, lay_out, lay_out_by_kind
from .tir.read import Reading, read
from .tir.rewrite import with_pointers
from .tir.scan import scan
from .tir.scopes import all_static
from .tir.tree import Stmt

MOST_BUFFERS = 256
MOST_STATEMENTS = 50_000


@dataclass(frozen=True)
class Outcome:
    """A merged kernel, with all that a report needs."""

    stmt: Stmt
    reading: Reading
    plan: Plan
    pool: Pool
    budget: Budget

    @property
    def fits(self) -> bool:
        """Symbolic sizes are known only at launch, so they count as nothing here."""
        if isinstance(self.pool.size, int):
            return self.pool.size <= self.budget.limit
        placed = zip(self.reading.kernel.buffers, self.plan.offsets, strict=True)
        return all(at + b.size <= self.budget.limit for b, at in placed if not b.symbolic)


def merge_kernel(name: str, stmt: Stmt, device: Device, options: Options) -> Outcome:
    backend = device.backend
    if backend.dynamic == "never":
        stmt = all_static(stmt)
    outline = scan(stmt)
    reuse = len(outline.allocations) <= MOST_BUFFERS and outline.statements <= MOST_STATEMENTS
    if outline.allocations and not reuse:
        warn(
            f"kernel {name!r} has more than {MOST_BUFFERS} shared buffers or "
            f"{MOST_STATEMENTS:,} statements, so its buffers share no bytes"
        )
    is_typed = backend.access == "elements"
    kinds = [array_kind(each) if is_typed else "" for each in outline.allocations]
    names = (each.buffer.name for each in outline.allocations)
    groups = [(options.pools.get(each), kind) for each, kind in zip(names, kinds, strict=True)]
    reading = read(name, stmt, outline, groups, reuse, backend)
    kernel = reading.kernel
    has_dynamic = any(a.buffer.ty.storage_scope == "shared.dyn" for a in outline.allocations)
    budget = Budget(
        device, options, reading.threads, has_dynamic, kernel.symbolic, outline.own_bytes
    )
    if not kernel.buffers:
        return Outcome(stmt, reading, Plan((), 0), Pool((), (), (), 1, dynamic=False), budget)
    plan = _verified_plan(kernel, budget) if reuse else policy.plan_without_reuse(kernel)
    dynamic = budget.is_dynamic(kernel, plan)
    if is_typed:
        pool = lay_out_by_kind(reading, plan, kinds)
    else:
        pool = lay_out(reading, plan, dynamic, backend)
    rewrite = with_pointers if backend.access == "pointers" else with_indices
    return Outcome(rewrite(stmt, reading, plan, pool), reading, plan, pool, budget)


def _verified_plan(kernel: Kernel, budget: Budget) -> Plan:
    plan = policy.plan(kernel, budget.tolerated)
    if objections := verify.objections(kernel, plan):
        warn(
            f"the plan for kernel {kernel.name!r} failed its check ({objections[0]}), "
            "so its buffers share no bytes. This is a bug in tvm_smem_merge; please report it."
        )
        return policy.plan_without_reuse(kernel)
    return plan
