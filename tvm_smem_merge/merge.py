"""Merges one kernel: read, plan, verify, rewrite."""

from __future__ import annotations

from dataclasses import dataclass

from .budget import Budget
from .devices import Device
from .errors import warn
from .options import Options
from .planner import policy, verify
from .planner.model import Kernel, Plan
from .tir.pool import Pool, lay_out
from .tir.read import Reading, read
from .tir.rewrite import rewrite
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


def merge_kernel(name: str, stmt: Stmt, device: Device, options: Options) -> Outcome:
    if not device.backend.has_dynamic:
        stmt = all_static(stmt)
    outline = scan(stmt)
    reuse = len(outline.allocations) <= MOST_BUFFERS and outline.statements <= MOST_STATEMENTS
    if outline.allocations and not reuse:
        warn(
            f"kernel {name!r} has more than {MOST_BUFFERS} shared buffers or "
            f"{MOST_STATEMENTS:,} statements, so its buffers share no bytes"
        )
    reading = read(name, stmt, outline, options.pools, reuse)
    kernel = reading.kernel
    has_dynamic = any(a.buffer.ty.storage_scope == "shared.dyn" for a in outline.allocations)
    budget = Budget(device, options, reading.threads, has_dynamic, kernel.symbolic)
    if not kernel.buffers:
        return Outcome(stmt, reading, Plan((), 0), Pool((), 0, 1, 1, dynamic=False), budget)
    plan = _verified_plan(kernel, budget) if reuse else policy.plan_without_reuse(kernel)
    pool = lay_out(reading, plan, budget.is_dynamic(kernel, plan), device.backend.widest_word)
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
