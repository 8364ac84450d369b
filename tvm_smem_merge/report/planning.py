"""``plan``: lowers a module under the flag, and gathers all that is reported of each kernel."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..config import FLAG
from ..ir.parameters import require_known
from ..pipeline import lowering
from ..pipeline.merge import Outcome
from ..pipeline.passes import collecting
from ..recursion import deep_recursion
from . import other_builds
from .describe import describe
from .own_pools import own_pools
from .ptxas import require_nvcc, usages
from .records import Change, KernelReport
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
    pass configuration. ``ptxas`` also compiles the kernels, for their registers. ``sizes`` has
    values at which to judge symbolic sizes. A pool over the limit is reported, not raised.
    See docs/report.md.
    """
    mod, target, sizes = lowering.as_module(mod), lowering.as_target(target), sizes or {}
    if ptxas:
        require_nvcc(target)
    with lowering.context({**(config or {}), FLAG: True}, options) as context:
        config, is_model = {**context.config}, lowering.is_model(mod)
        mod = lowering.prim_funcs_of_model(mod, target) if is_model else mod
    _require_sizes(sizes, mod)
    with collecting() as collected:
        lowered = lowering.lower(mod, target, config)
    outcomes = {each.given.kernel.name: _at_sizes(each, sizes) for each in collected}
    names = sorted(name for name, each in outcomes.items() if ptxas and each.builds)
    used = usages(lowered, names, target)
    described = [describe(each, usage=used.get(name)) for name, each in outcomes.items()]
    if is_model:
        described.sort(key=lambda kernel: -outcomes[kernel.name].plan.size)
    if not collected:
        return Report((), is_model)
    stock = other_builds.stock_bytes(mod, target, config, collected[0].budget.device.backend)
    has_buffers = any(each.buffers for each in described)
    optimized = other_builds.optimized(mod, target, config) if has_buffers else {}
    own = own_pools(mod, target, config)

    def completed(kernel: KernelReport) -> KernelReport:
        name, budget = kernel.name, outcomes[kernel.name].budget
        size = readable(at_sizes(stock[name], sizes)) if name in stock else None
        return replace(
            kernel,
            own_pool=own.get(name),
            stock_bytes=size,
            stock_blocks_per_sm=budget.blocks_per_sm(size, kernel.registers)
            if isinstance(size, int)
            else None,
            optimize_would=_further_changes(kernel, optimized[name]) if name in optimized else None,
        )

    return Report(tuple(map(completed, described)), is_model)


def _require_sizes(sizes: Mapping[str, int], mod: Any) -> None:
    require_known(sizes, mod.functions.values())
    for name, value in sizes.items():
        if not isinstance(value, Integral) or not 0 <= value <= MAX_SIZE:
            raise ValueError(f"{name!r} must be an integer from 0 to {MAX_SIZE:,}, not {value!r}")


def _at_sizes(outcome: Outcome, sizes: Mapping[str, int]) -> Outcome:
    """The plan stays the one that a build makes for any size."""
    given, pool = outcome.given, outcome.pool
    given = replace(given, sizes=[at_sizes(each, sizes) for each in given.sizes])
    arrays = [replace(each, size=at_sizes(each.size, sizes)) for each in pool.arrays]
    offsets = [at_sizes(each, sizes) for each in pool.offsets]
    return replace(outcome, given=given, pool=replace(pool, arrays=arrays, offsets=offsets))


def _further_changes(kernel: KernelReport, optimized: Outcome) -> tuple[Change, ...]:
    """The other build may have its buffers in another order, so they go by name."""
    names, theirs = [each.name for each in kernel.buffers], optimized.given.kernel.buffers
    done = {(each.option, each.buffer) for each in kernel.changes if each.made}
    changes = (
        Change(note.option, names.index(name), True, note.reason, note.location)
        for note in optimized.version.notes
        if note.made and (name := theirs[note.buffer].name) in names
    )
    return tuple(each for each in changes if (each.option, each.buffer) not in done)
