"""The module passes, which find each function's device and options and merge its kernels."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain, count, islice
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import PrimFunc, Stmt

from .. import devices
from ..analysis.aliases import aliases_in
from ..config import FLAG, OPTIONS
from ..devices import Device
from ..errors import CannotPool, SharedMemoryLimitError, UnsafeKernelError, nearest, warn
from ..ir import tree
from ..optimize.early.unrolling import with_unrolling_deferred
from ..options import FIT, OPTIMIZATIONS, PIPELINE, SWITCHES, Options, matches
from ..recursion import deep_recursion
from ..repair.versions import with_regions_of_all_threads
from ..rewrite import shield
from . import stock_reuse
from .history import History
from .job import Barriers, Job, Outcome
from .merge import merge_kernel, synchronized

Pass = Any

_MERGED = "tir.shared_memory_merged"
_UNSYNCHRONIZED = "tvm_smem_merge.unsynchronized"
"""The attribute of a function on which ThreadSync aborted."""
_collected: ContextVar[list[Outcome] | None] = ContextVar("collected", default=None)

# So that these keep their class on the way through TVM's pass manager and visitors.
for _error in (SharedMemoryLimitError, UnsafeKernelError, CannotPool):
    tvm_ffi.register_error(_error.__name__, _error)


def merge_pass(
    options: Mapping[str, Any], diagnose: Callable[[list[Outcome]], None], stock: Pass | None
) -> Pass:
    """Return the pass that merges every kernel of a module.

    ``diagnose`` reports the module's outcomes to the user, and may raise. ``stock`` is TVM's own
    pass, which is run on the functions that we do not merge, such as those for other targets.
    """
    parsed = Options.parse(options)

    def left_to_tvm(var: Any, func: PrimFunc) -> PrimFunc:
        _, func = History.taken_from(func)
        return stock(tvm.IRModule({var: func}))[var] if stock else func

    @deep_recursion()
    def merge_module(mod: Any, _: Any) -> Any:
        functions = sorted(mod.functions.items(), key=lambda pair: pair[0].name_hint)
        merged = mod.clone()
        outcomes: list[Outcome] = []
        unsupported_kinds: set[str] = set()
        names: list[str] = []
        for var, func in functions:
            if not isinstance(func, tirx.PrimFunc) or _MERGED in func.attrs:
                continue
            device = device_of(func)
            if device and parsed.kernels:
                names += _kernel_names(var, func)
            if device and not _should_merge(var, func, parsed):
                func = left_to_tvm(var, func)
            elif device:
                barriers, func = _who_placed_barriers(func, follows_thread_sync=stock is not None)
                try:
                    func, kernels = _merge_function(var, func, device, parsed, barriers)
                    outcomes += kernels
                except CannotPool as reason:
                    warn(f"{var.name_hint!r} is not merged on {device.name}, as {reason}")
                    func = left_to_tvm(var, _synchronized(var, func, device, barriers))
            else:
                func = left_to_tvm(var, func)
                target = target_of(func)
                if "cpu" not in target.keys:
                    unsupported_kinds.add(target.kind.name)
            merged[var] = func.with_attr(_MERGED, True)
        for kind in sorted(unsupported_kinds):
            warn(f"tvm_smem_merge does not support {kind}, so it is built as stock TVM builds it")
        _check_pool_names(parsed, outcomes)
        check_globs(parsed, names)
        deliver(outcomes, diagnose)
        return merged

    return tvm.transform.module_pass(merge_module, 0, OPTIONS)


@deep_recursion()
def without_shared_reuse(mod: Any, options: Mapping[str, Any], storage_rewrite: Pass) -> Any:
    """Run StorageRewrite, but stop it from reusing shared buffers."""
    parsed = Options.parse(options)

    def before(var: Any, func: PrimFunc) -> PrimFunc:
        if not (device := device_of(func)) or not _should_merge(var, func, parsed):
            return func
        if _may_spare_barriers(parsed.of_function(func.attrs)):
            func = stock_reuse.with_savings(func, storage_rewrite)
        kernels = _kernels(var, func, parsed)

        def prepared(kernel: Stmt) -> Stmt:
            _, kernel_options = next(kernels)
            if is_optimized := any(map(kernel_options.allows, OPTIMIZATIONS)):
                kernel = with_unrolling_deferred(kernel, only_copies=device.generation is None)
            return shield.shielded(kernel, with_scalars=is_optimized)

        return tree.map_kernels(func, prepared)

    return map_functions(
        storage_rewrite(map_functions(mod, before)), lambda _, func: shield.unshielded(func)
    )


def with_enough_versions(mod: Any, options: Mapping[str, Any]) -> Any:
    """Prepare the schedules' pipelines, so that TVM keeps enough versions of each shared buffer."""
    parsed = Options.parse(options)
    return map_functions(
        mod,
        lambda var, func: (
            with_regions_of_all_threads(func) if _is_ours(var, func, parsed) else func
        ),
    )


def synchronized_by_tvm(mod: Any, options: Mapping[str, Any], thread_sync: Pass) -> Any:
    """Run ThreadSync, and mark each function on which it aborts, for the merge to synchronise."""
    with suppress(tvm.error.InternalError):
        return thread_sync(mod)
    parsed = Options.parse(options)

    def alone(var: Any, func: PrimFunc) -> PrimFunc:
        try:
            synchronized: PrimFunc = thread_sync(tvm.IRModule({var: func}))[var]
        except tvm.error.InternalError:
            if not _is_ours(var, func, parsed):
                raise
            return func.with_attr(_UNSYNCHRONIZED, True)
        return synchronized

    return map_functions(mod, alone)


@contextmanager
def collecting() -> Iterator[list[Outcome]]:
    """Collect the outcome of each kernel. In this context, a pool over the limit is no error."""
    outcomes: list[Outcome] = []
    token = _collected.set(outcomes)
    try:
        yield outcomes
    finally:
        _collected.reset(token)


def deliver(outcomes: list[Outcome], diagnose: Callable[[list[Outcome]], None]) -> None:
    """Hand a module's outcomes to whoever is collecting them, or else report them to the user."""
    if (collected := _collected.get()) is None:
        diagnose(outcomes)
    else:
        collected += outcomes


def unoptimized(config: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    """Return a configuration that merges each kernel and changes nothing else in it."""
    plain = dict.fromkeys(("optimize", FIT, *SWITCHES), False) | {
        PIPELINE: 1,
        "merge": True,
    }
    # They are passed as per-kernel options, because those override a function's attribute.
    return {**config, FLAG: True, OPTIONS: {"kernels": {"*": plain | options}}}


def is_all_merged(mod: Any) -> bool:
    """Return whether the merge has seen every function."""
    return all(_MERGED in f.attrs for f in mod.functions.values() if isinstance(f, tirx.PrimFunc))


def map_functions(mod: Any, transform: Callable[[Any, PrimFunc], PrimFunc]) -> Any:
    """Apply ``transform`` to each PrimFunc. The module is copied only if a function changes."""
    changed = mod
    for var, func in mod.functions.items():
        if isinstance(func, tirx.PrimFunc) and not (new := transform(var, func)).same_as(func):
            changed = mod.clone() if changed is mod else changed
            changed[var] = new
    return changed


def target_of(func: PrimFunc) -> Any:
    return func.attrs.get("target") or tvm.target.Target.current()


def device_of(func: PrimFunc) -> Device | None:
    """Return a function's device, or None if its target is unsupported. No target means CUDA."""
    if (target := target_of(func)) is None:
        return devices.device("cuda", {"arch": "a function without a target"})
    return devices.device(target.kind.name, target.attrs)


def _kernels(var: Any, func: PrimFunc, options: Options) -> Iterator[tuple[str, Options]]:
    """Yield the names that SplitHostDevice will give to a function's kernels, and their options."""
    prefix = f"{func.attrs.get('global_symbol', var.name_hint)}_kernel"
    common = options.of_function(func.attrs)
    for name in chain([prefix], (f"{prefix}_{number}" for number in count(1))):
        yield name, common.of_kernel(name)


def _kernel_names(var: Any, func: PrimFunc) -> list[str]:
    return [
        name for name, _ in islice(_kernels(var, func, Options()), tree.count_kernels(func.body))
    ]


def _is_ours(var: Any, func: PrimFunc, options: Options) -> bool:
    """Return whether the merge will take a function."""
    return device_of(func) is not None and _should_merge(var, func, options)


def _should_merge(var: Any, func: PrimFunc, options: Options) -> bool:
    """Return whether the option ``merge`` is on for every kernel of a function.

    TVM's passes take whole functions, so leaving one kernel to them leaves all of its function.
    """
    common = options.of_function(func.attrs)
    if not common.kernels:
        return common.merge
    return all(common.of_kernel(name).merge for name in _kernel_names(var, func))


def _may_spare_barriers(options: Options) -> bool:
    """Return whether any kernel has the occupancy policy."""
    policies = [options.policy, *(own.get("policy") for own in options.kernels.values())]
    return "occupancy" in policies


def _who_placed_barriers(func: PrimFunc, follows_thread_sync: bool) -> tuple[Barriers, PrimFunc]:
    """Return who placed a function's barriers, and the function without our attribute."""
    if _UNSYNCHRONIZED in func.attrs:
        return Barriers.NOBODY, func.without_attr(_UNSYNCHRONIZED)
    is_s_tir = follows_thread_sync or func.attrs.get("s_tir", False)
    return Barriers.THREAD_SYNC if is_s_tir else Barriers.AUTHOR, func


def _synchronized(var: Any, func: PrimFunc, device: Device, barriers: Barriers) -> PrimFunc:
    """Return a function that cannot have pools, with the barriers that its hazards need."""
    aliases, kernels = cache(partial(aliases_in, func)), _kernels(var, func, Options())

    def with_barriers(kernel: Stmt) -> Stmt:
        name, options = next(kernels)
        return synchronized(Job(name, kernel, aliases, device, options, barriers=barriers))

    try:
        return func if barriers is Barriers.AUTHOR else tree.map_kernels(func, with_barriers)
    except CannotPool as reason:  # it cannot even be analysed
        if barriers is Barriers.THREAD_SYNC:
            return func
        message = f"neither TVM nor this pass can place the barriers of {var.name_hint!r}"
        raise UnsafeKernelError(f"{message}, as {reason}") from reason


def _merge_function(
    var: Any, func: PrimFunc, device: Device, options: Options, barriers: Barriers
) -> tuple[PrimFunc, list[Outcome]]:
    outcomes, kernels = list[Outcome](), _kernels(var, func, options)
    history, func = History.taken_from(func)
    aliases = cache(partial(aliases_in, func))
    func, savings = stock_reuse.take_savings(func)
    saved = iter(savings)

    def merge(kernel: Stmt) -> Stmt:
        name, kernel_options = next(kernels)
        own = cache(lambda: aliases()._replace(noescape=kernel_options.noescape))
        job = Job(name, kernel, own, device, kernel_options, history, next(saved, None), barriers)
        merged, outcome = merge_kernel(job)
        outcomes.append(outcome)
        return merged

    merged = tree.map_kernels(func, merge)
    stock_reuse.warn_of_pinned_buffers(func, outcomes)
    return merged, outcomes


def check_globs(options: Options, names: list[str]) -> None:
    """Warn of each glob in the option ``kernels`` that matches no kernel."""
    if not names:
        return
    for glob in options.kernels:
        if not any(matches(name, glob) for name in names):
            hint = f"Did you mean {nearest(glob, names)!r}?"
            warn(f"kernels has {glob!r}, which matches no kernel. {hint}")


def _check_pool_names(options: Options, outcomes: list[Outcome]) -> None:
    """Warn of each name in the option ``pools`` that no shared buffer has."""
    if not outcomes:
        return
    names = sorted({b.name for outcome in outcomes for b in outcome.given.kernel.buffers})
    for name in options.pools:
        if name not in names:
            hint = f" Did you mean {nearest(name, names)!r}?" if names else ""
            warn(f"pools names {name!r}, but no shared buffer has that name.{hint}")
