"""The passes, and what they do about each function's target and each kernel's outcome."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import PrimFunc, Stmt

from .. import devices
from ..analysis.table import aliases_in
from ..analysis.walk import outline_of
from ..config import OPTIONS
from ..devices import Device
from ..errors import CannotPool, SharedMemoryLimitError, Unverified, nearest, warn
from ..ir import tree
from ..optimize.copies.nests import may_be_unrolled
from ..optimize.driver import with_strided_copies_rolled
from ..options import Options
from ..recursion import deep_recursion
from ..rewrite import shield
from .merge import Outcome, analyzed, merge_kernel

Pass = Any

_MERGED = "tir.shared_memory_merged"
_collected: ContextVar[list[Outcome] | None] = ContextVar("collected", default=None)

# So that these keep their class on the way through TVM's pass manager and visitors.
for _error in (SharedMemoryLimitError, CannotPool):
    tvm_ffi.register_error(_error.__name__, _error)


def merge_pass(
    options: Mapping[str, Any], diagnose: Callable[[list[Outcome]], None], stock: Pass | None
) -> Pass:
    """Return the merge. ``diagnose`` tells the user of a module's outcomes, and may raise.

    ``stock`` is run on the functions that we cannot merge, such as those of other targets.
    """
    parsed = Options.parse(options)

    def left_to_tvm(var: Any, func: PrimFunc) -> PrimFunc:
        return stock(tvm.IRModule({var: func}))[var] if stock else func

    @deep_recursion()
    def merge_module(mod: Any, _: Any) -> Any:
        functions = sorted(mod.functions.items(), key=lambda pair: pair[0].name_hint)
        merged, outcomes, unserved = mod.clone(), list[Outcome](), set()
        for var, func in functions:
            if not isinstance(func, tirx.PrimFunc) or _MERGED in func.attrs:
                continue
            if device := _device_of(func):
                try:
                    func, kernels = _merge_function(var.name_hint, func, device, parsed)
                    outcomes += kernels
                except CannotPool as reason:
                    warn(f"{var.name_hint!r} is not merged on {device.name}, as {reason}")
                    func = left_to_tvm(var, func)
            else:
                func = left_to_tvm(var, func)
                unserved |= {t.kind.name for t in [_target_of(func)] if "cpu" not in t.keys}
            merged[var] = func.with_attr(_MERGED, True)
        for kind in sorted(unserved):
            warn(f"tvm_smem_merge does not support {kind}, so it is built as stock TVM builds it")
        _check_pool_names(parsed, outcomes)
        if (collected := _collected.get()) is None:
            diagnose(outcomes)
        else:
            collected += outcomes
        return merged

    return tvm.transform.module_pass(merge_module, 0, OPTIONS)


@deep_recursion()
def without_shared_reuse(mod: Any, options: Mapping[str, Any], storage_rewrite: Pass) -> Any:
    """Run StorageRewrite, kept from laying shared buffers over each other."""
    parsed = Options.parse(options)

    def before(func: PrimFunc) -> PrimFunc:
        if not (device := _device_of(func)):
            return func
        if parsed.coalesce_copies and may_be_unrolled(func.body):
            with suppress(CannotPool, Unverified):  # the merge will warn
                func = _with_copies_rolled(func, device, parsed)
        return tree.map_kernels(func, shield.shielded)

    shielding = _function_pass("tir.ShieldSharedMemory", before)
    unshielding = _function_pass("tir.UnshieldSharedMemory", shield.unshielded)
    return unshielding(storage_rewrite(shielding(mod)))


def _with_copies_rolled(func: PrimFunc, device: Device, options: Options) -> PrimFunc:
    """Vector indices are plain only once simplified, but a kernel with no gain stays as it is."""
    simple = tirx.transform.StmtSimplify()(tvm.IRModule({"main": func}))["main"]
    aliases = aliases_in(simple)

    def rolled(stmt: Stmt) -> Stmt:
        outline = outline_of(stmt)
        kernel = analyzed(stmt, outline, aliases, device) if outline.allocations else ""
        return stmt if isinstance(kernel, str) else with_strided_copies_rolled(kernel, options)

    changed = tree.map_kernels(simple, rolled)
    return func if changed.same_as(simple) else changed


@contextmanager
def collecting() -> Iterator[list[Outcome]]:
    """Gather the outcome of each kernel. Meanwhile, a pool over the limit is no error."""
    outcomes: list[Outcome] = []
    token = _collected.set(outcomes)
    try:
        yield outcomes
    finally:
        _collected.reset(token)


def _function_pass(name: str, transform: Callable[[PrimFunc], PrimFunc]) -> Pass:
    return tirx.transform.prim_func_pass(lambda func, _mod, _ctx: transform(func), 0, name)


def _target_of(func: PrimFunc) -> Any:
    return func.attrs.get("target") or tvm.target.Target.current()


def _device_of(func: PrimFunc) -> Device | None:
    if (target := _target_of(func)) is None:
        return devices.device("cuda", {"arch": "a function without a target"})
    return devices.device(target.kind.name, target.attrs)


def _merge_function(
    name: str, func: PrimFunc, device: Device, options: Options
) -> tuple[PrimFunc, list[Outcome]]:
    prefix, outcomes = f"{func.attrs.get('global_symbol', name)}_kernel", list[Outcome]()
    aliases = cache(partial(aliases_in, func))

    def merge(kernel: Stmt) -> Stmt:
        number = len(outcomes)
        name = f"{prefix}_{number}" if number else prefix  # as SplitHostDevice will name it
        outcomes.append(merge_kernel(name, kernel, aliases, device, options))
        return outcomes[-1].rewritten()

    return tree.map_kernels(func, merge), outcomes


def _check_pool_names(options: Options, outcomes: list[Outcome]) -> None:
    names = sorted({b.name for outcome in outcomes for b in outcome.given.kernel.buffers})
    for name in options.pools if outcomes else ():
        if name not in names:
            hint = f" Did you mean {nearest(name, names)!r}?" if names else ""
            warn(f"pools names {name!r}, but no shared buffer has that name.{hint}")
