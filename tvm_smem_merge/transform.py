"""The pass: for each kernel, read, plan, verify, rewrite."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from . import devices
from .budget import Budget
from .devices import Device
from .errors import MergeWarning, SharedMemoryLimitError
from .options import Options
from .planner import policy, verify
from .planner.model import Kernel, Plan
from .plugin import require_supported_tvm
from .tir import shield, tree
from .tir.read import read
from .tir.rewrite import rewrite
from .tir.scan import scan
from .tir.scopes import all_static
from .tir.tree import Stmt

Pass = Any
PrimFunc = Any

MOST_BUFFERS = 256
MOST_STATEMENTS = 50_000

# So that the error keeps its class on the way through TVM's pass manager.
tvm_ffi.register_error(SharedMemoryLimitError.__name__, SharedMemoryLimitError)


def MergeSharedMemory(**options: Any) -> Pass:
    """Return the pass that packs each kernel's shared buffers into one pool.

    It takes flattened TIR whose barriers are in place, and goes just before ``SplitHostDevice``.
    """
    require_supported_tvm()
    parsed = Options.parse(options)
    return _function_pass("tir.MergeSharedMemory", lambda func: _merge_function(func, parsed))


def merge_or(stock: Pass, options: Mapping[str, Any]) -> Pass:
    """Return our pass, with TVM's own merge for the functions whose target we do not serve."""
    parsed = Options.parse(options)

    def merge(func: PrimFunc) -> PrimFunc:
        if _device_of(func):
            return _merge_function(func, parsed)
        return stock(tvm.IRModule({"main": func}))["main"]

    return _function_pass("tir.MergeSharedMemory", merge)


def without_shared_reuse(storage_rewrite: Pass) -> Pass:
    """Return StorageRewrite, kept from laying shared buffers over each other."""

    def before(func: PrimFunc) -> PrimFunc:
        if not _device_of(func):
            return func
        edits = [(path, lambda k: [shield.shielded(k)]) for path, _ in tree.kernels(func.body)]
        return func.with_body(tree.edited(func.body, edits))

    def after(func: PrimFunc) -> PrimFunc:
        return func.with_body(shield.unshielded(func.body)) if _device_of(func) else func

    shielding = _function_pass("tir.ShieldSharedMemory", before)
    unshielding = _function_pass("tir.UnshieldSharedMemory", after)
    return tvm.transform.Sequential([shielding, storage_rewrite, unshielding])


def _function_pass(name: str, transform: Callable[[PrimFunc], PrimFunc]) -> Pass:
    return tirx.transform.prim_func_pass(lambda func, _mod, _ctx: transform(func), 0, name)


def _device_of(func: PrimFunc) -> Device | None:
    target = func.attrs.get("target") or tvm.target.Target.current()
    if target is None:
        return devices.device("cuda", {"arch": "a function without a target"})
    return devices.device(target.kind.name, target.attrs)


def _merge_function(func: PrimFunc, options: Options) -> PrimFunc:
    if (device := _device_of(func)) is None:
        return func
    prefix = f"{func.attrs.get('global_symbol', 'main')}_kernel"
    edits: list[tuple[tree.Path, tree.Edit]] = []
    for number, (path, kernel) in enumerate(tree.kernels(func.body)):
        merged = _merge_kernel(f"{prefix}_{number}" if number else prefix, kernel, device, options)
        edits.append((path, lambda _, merged=merged: [merged]))  # type: ignore[misc]
    return func.with_body(tree.edited(func.body, edits))


def _merge_kernel(name: str, stmt: Stmt, device: Device, options: Options) -> Stmt:
    if not device.backend.has_dynamic:
        stmt = all_static(stmt)
    outline = scan(stmt)
    if not outline.allocations:
        return stmt
    reuse = len(outline.allocations) <= MOST_BUFFERS and outline.statements <= MOST_STATEMENTS
    if not reuse:
        _warn(
            f"kernel {name!r} has more than {MOST_BUFFERS} shared buffers or "
            f"{MOST_STATEMENTS:,} statements, so its buffers share no bytes"
        )
    reading = read(name, stmt, outline, options.pools, reuse)
    has_dynamic = any(a.buffer.ty.storage_scope == "shared.dyn" for a in outline.allocations)
    budget = Budget(device, options, reading.threads, has_dynamic)
    kernel = reading.kernel
    plan = _verified_plan(kernel, budget) if reuse else policy.plan_without_reuse(kernel)
    dynamic = budget.is_dynamic(kernel, plan)
    budget.require_fit(kernel, plan)
    return rewrite(stmt, reading, plan, dynamic, device.backend.widest_word)


def _verified_plan(kernel: Kernel, budget: Budget) -> Plan:
    plan = policy.plan(kernel, budget.tolerated)
    if objections := verify.objections(kernel, plan):
        _warn(
            f"the plan for kernel {kernel.name!r} failed its check ({objections[0]}), "
            "so its buffers share no bytes. This is a bug in tvm_smem_merge; please report it."
        )
        return policy.plan_without_reuse(kernel)
    return plan


def _warn(message: str) -> None:
    warnings.warn(message, MergeWarning, stacklevel=2)
