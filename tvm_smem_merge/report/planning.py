"""Implements ``plan``, which lowers a module under the flag and reports on each kernel."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from tvm.ir import Expr

from ..config import FLAG, OPTIONS
from ..ir.parameters import require_known
from ..options import FIT, OPTIMIZATIONS
from ..passes import lowering
from ..passes.job import Outcome
from ..passes.trials import lowered_with_outcomes
from ..planner.budget import Budget
from ..recursion import deep_recursion
from . import other_builds
from .describe import change_of, describe
from .manual_pools import own_pools
from .ptxas import require_nvcc, usages
from .records import Bytes, Change, KernelReport, numbered
from .report import Report
from .symbolic import at_sizes, readable

MAX_SIZE = 1 << 24


@deep_recursion()
def plan(
    mod: Any,
    target: Any,
    config: Mapping[str, Any] | None = None,
    *,
    ptxas: bool = False,
    sizes: Mapping[str, int] | None = None,
    **options: Any,
) -> Report:
    """Return what a build under the flag would do to each kernel, without generating code.

    ``mod`` is a PrimFunc, an IRModule, a Schedule or a Relax model. ``config`` is the rest of the
    pass configuration. ``ptxas=True`` also compiles the kernels, to count their registers.
    ``sizes`` gives values to the variables in symbolic sizes, by name. A pool over the limit is
    reported, not raised. See docs/report.md.
    """
    mod, target, sizes = lowering.as_module(mod), lowering.as_target(target), sizes or {}
    if ptxas:
        require_nvcc(target)
    with lowering.context({**(config or {}), FLAG: True}, options) as context:
        config, is_model = {**context.config}, lowering.is_model(mod)
        mod = lowering.prim_funcs_of_model(mod, target) if is_model else mod
    _require_sizes(sizes, mod)
    lowered, collected = lowered_with_outcomes(mod, target, config, warns=True)
    outcomes = {outcome.given.kernel.name: _at_sizes(outcome, sizes) for outcome in collected}
    names = sorted(name for name, outcome in outcomes.items() if ptxas and outcome.builds)
    usage_by_kernel = usages(lowered, names, target)
    with lowering.context(config):  # a kernel that does not fit is lowered again, under fit
        described = [
            describe(each, usage=usage_by_kernel.get(name)) for name, each in outcomes.items()
        ]
    if is_model:
        described.sort(key=lambda kernel: -outcomes[kernel.name].plan.size)
    if not collected:
        return Report((), is_model)
    # A kernel with no shared memory is the same in every build.
    changed = [name for name in names if outcomes[name].given.kernel.buffers]
    backend = collected[0].budget.device.backend
    stock = other_builds.stock_kernels(mod, target, config, backend, changed)
    optimized = _optimized(mod, target, config, outcomes, changed)
    hand_made_pools = own_pools(mod, target, config)
    functions = lowering.device_functions(lowered)

    def completed(kernel: KernelReport) -> KernelReport:
        name, budget, own = kernel.name, outcomes[kernel.name].budget, kernel.registers
        if name in functions:
            kernel = replace(kernel, barriers=other_builds.count_barriers(functions[name].body))
        if name in stock:
            size, blocks = _price(stock[name].size, sizes, budget, stock[name].registers or own)
            barriers = stock[name].barriers
            kernel = replace(
                kernel, stock_bytes=size, stock_blocks_per_sm=blocks, stock_barriers=barriers
            )
        if name in optimized:
            outcome, registers = optimized[name]
            size, blocks = _price(outcome.pool.size, sizes, budget, registers or own)
            changes = _further_changes(kernel, outcome)
            kernel = replace(
                kernel, optimize_would=changes, optimize_bytes=size, optimize_blocks_per_sm=blocks
            )
        return replace(kernel, own_pool=hand_made_pools.get(name))

    return Report(tuple(map(completed, described)), is_model)


def _price(
    size: int | Expr | None, sizes: Mapping[str, int], budget: Budget, registers: int | None
) -> tuple[Bytes | None, int | None]:
    """Return another build's bytes as a report gives them, and its blocks per SM."""
    figure = None if size is None else readable(at_sizes(size, sizes))
    return figure, budget.blocks_per_sm(figure, registers) if isinstance(figure, int) else None


def _require_sizes(sizes: Mapping[str, int], mod: Any) -> None:
    require_known(sizes, mod.functions.values())
    for name, value in sizes.items():
        if not isinstance(value, Integral) or not 0 <= value <= MAX_SIZE:
            raise ValueError(f"{name!r} must be an integer from 0 to {MAX_SIZE:,}, not {value!r}")


def _at_sizes(outcome: Outcome, sizes: Mapping[str, int]) -> Outcome:
    """Return the outcome with values substituted into its symbolic sizes and offsets.

    The kernel is not planned again, because a build makes one plan for all sizes.
    """
    given, pool = outcome.given, outcome.pool
    given = replace(given, sizes=[at_sizes(size, sizes) for size in given.sizes])
    arrays = [replace(array, size=at_sizes(array.size, sizes)) for array in pool.arrays]
    offsets = [at_sizes(offset, sizes) for offset in pool.offsets]
    return replace(outcome, given=given, pool=replace(pool, arrays=arrays, offsets=offsets))


def _optimized(
    mod: Any,
    target: Any,
    config: Mapping[str, Any],
    outcomes: Mapping[str, Outcome],
    compiled: Collection[str],
) -> Mapping[str, other_builds.OptimizedKernel]:
    """Return each kernel's outcome under ``optimize``, by name.

    That takes another lowering, which is skipped when it could only repeat the first.
    """
    with_buffers = [outcome for outcome in outcomes.values() if outcome.given.kernel.buffers]
    if not with_buffers:
        return {}
    is_already_on = config.get(OPTIONS, {}).get("optimize", False)
    if is_already_on or not any(map(_optimize_would_allow_more, with_buffers)):
        return {name: other_builds.OptimizedKernel(each) for name, each in outcomes.items()}
    return other_builds.optimized(mod, target, config, compiled)


def _optimize_would_allow_more(outcome: Outcome) -> bool:
    """Return whether ``optimize`` would turn on an optimisation that is off for this kernel."""
    options = outcome.job.options
    with_optimize = replace(options, optimize=True)
    names = OPTIMIZATIONS if outcome.fits else (*OPTIMIZATIONS, FIT)
    return any(with_optimize.allows(name) and not options.allows(name) for name in names)


def _further_changes(kernel: KernelReport, optimized: Outcome) -> tuple[Change, ...]:
    """Return the changes that the optimised build makes and the reported build does not.

    Buffers are matched by name, because the two builds may order them differently.
    """
    positions = {key: i for i, key in enumerate(numbered(b.name for b in kernel.buffers))}
    keys = numbered(buffer.name for buffer in optimized.given.kernel.buffers)
    done = {(change.option, change.buffer) for change in kernel.changes if change.made}
    changes = []
    for note in optimized.version.notes:
        position = positions.get(keys[note.buffer]) if note.made else None
        if position is not None and (note.option, position) not in done:
            changes.append(change_of(note, position))
    return tuple(changes)
