"""Decides what becomes of a schedule's own software pipelines, by lowering it in each way.

TVM builds those pipelines long before the merge, when no size is known yet. A pipeline is removed
if ours does better, and under ``fit`` it is shortened if its kernel would exceed the limit.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx import PrimFunc

from ..config import OPTIONS
from ..errors import MergeWarning
from ..optimize import fitting
from ..optimize.costs import Cost
from ..optimize.early import schedules
from ..options import FIT, PIPELINE, Options, plain
from ..planner.budget import Budget
from ..recursion import deep_recursion
from .history import Cut, History
from .lowering import lower
from .merge import Outcome, merge_kernel
from .passes import collecting, device_of, map_functions, target_of

# A pipeline is given up for something other than ours only if the time falls to this share.
WITHOUT_PIPELINE_PAYS = 0.8


@deep_recursion()
def with_pipelines_chosen(mod: Any, options: Mapping[str, Any]) -> Any:
    """Return the module with each schedule's pipelines kept, shortened or removed."""
    parsed = Options.parse(options)

    def chosen(var: Any, func: PrimFunc) -> PrimFunc:
        if History.is_on(func) or not (device := device_of(func)):
            return func
        if not schedules.pipelined_loops(func.body):
            return func
        own, best = parsed.of_function(func.attrs), _Trial(var, func)
        if _any_kernel_allows(own, PIPELINE) and device.memory.direct_copy:
            best = _with_ours_instead(best)
        if best.func is func and _any_kernel_allows(own, FIT):
            budgets = (Budget(device, each, None, False) for each in _of_all_kernels(own))
            may_exceed = schedules.most_shared_bytes(func) > min(each.limit for each in budgets)
            best = _fitted(best) if may_exceed else best
        return replace(best.history, schedule=tvm.IRModule({var: func})).put_on(best.func)

    return map_functions(mod, chosen)


def with_fit(outcome: Outcome) -> Outcome:
    """Return what the kernel of an outcome would become under ``fit``."""
    job = outcome.job
    if job.history.schedule is None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MergeWarning)  # the user did not ask for this build
            return merge_kernel(replace(job, options=replace(job.options, fit=True)))[1]
    ((var, func),) = job.history.schedule.functions.items()
    own = plain(func.attrs.get(OPTIONS, {}))
    kernels = own.setdefault("kernels", {})
    kernels[job.name] = {**kernels.get(job.name, {}), FIT: True}
    outcomes = _outcomes(var, func.with_attr(OPTIONS, own))
    return next(each for each in outcomes if each.job.name == job.name)


class _Trial:
    """One form of a function, which is lowered if anything is asked about it."""

    def __init__(self, var: Any, func: PrimFunc) -> None:
        self.var, self.func, self.history = var, func, History()

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return _outcomes(self.var, History().put_on(self.func))

    @cached_property
    def cycles(self) -> float:
        """The modelled time of a block of each kernel, added up."""
        estimates = (outcome.version.estimate for outcome in self.outcomes)
        return sum(estimate().cycles() for estimate in estimates if estimate) or 1

    @property
    def excess(self) -> int:
        """The bytes by which the kernels under ``fit`` exceed their limits, with its remedies."""
        over = (each for each in self.outcomes if _needs_fit(each) and not each.fits)
        return sum(max(0, _nearest(outcome) - outcome.budget.limit) for outcome in over)


def _outcomes(var: Any, func: PrimFunc) -> list[Outcome]:
    with collecting() as outcomes, warnings.catch_warnings():
        warnings.simplefilter("ignore", MergeWarning)  # the real run will warn
        lower(tvm.IRModule({var: func}), target_of(func))
    return outcomes


def _with_ours_instead(original: _Trial) -> _Trial:
    """Remove the pipelines through registers, if ours replace them or that is faster anyway."""
    body, names = schedules.unpipelined(original.func.body)
    if not names:
        return original
    ours = _Trial(original.var, original.func.with_body(body))
    for outcome in ours.outcomes:
        names -= {outcome.given.kernel.buffers[i].name for i in outcome.version.pipelined}
    if not names:
        return ours
    is_optimized = all(outcome.job.options.optimize for outcome in ours.outcomes)
    if not is_optimized or ours.excess or original.excess:
        return original
    return ours if ours.cycles < WITHOUT_PIPELINE_PAYS * original.cycles else original


def _fitted(original: _Trial) -> _Trial:
    """Shorten the pipelines of the kernels that are over their limits, if that makes them fit."""
    over = [i for i, outcome in enumerate(original.outcomes) if _needs_fit(outcome)]
    tried = _shortened(original, over)
    hopeless = {i: tried.outcomes[i] for i in over if not tried.outcomes[i].fits}
    if not hopeless:
        return tried
    best = _shortened(original, [i for i in over if i not in hopeless])
    nearest = {outcome.job.name: _nearest(outcome) for outcome in hopeless.values()}
    in_vain = (cut for cut in tried.history.cuts if cut.kernel in nearest)
    best.history = History((*best.history.cuts, *in_vain), nearest)
    return best


def _shortened(original: _Trial, kernels: list[int]) -> _Trial:
    """Bring some kernels as near to their limits as fewer stages can, as cheaply as can be."""
    best = original
    for loop in schedules.pipelined_loops(original.func.body) if kernels else ():
        best = _with_best_length(best, loop, kernels)
    return best


def _with_best_length(start: _Trial, loop: tirx.For, over: list[int]) -> _Trial:
    """Try ever fewer stages for one loop until it fits unaided, and return the best trial."""
    best, before = start, [_as_scheduled(outcome) for outcome in start.outcomes]
    for stmt, description in schedules.shortened(start.func.body, loop.loop_var):
        trial = _Trial(start.var, start.func.with_body(stmt))
        after = [_as_scheduled(outcome) for outcome in trial.outcomes]
        kernel = next((i for i, (size, _) in enumerate(after) if size != before[i][0]), None)
        if kernel is None:
            continue
        if kernel not in over:
            break
        if (trial.excess, trial.cycles) < (best.excess, best.cycles):
            (old_size, old_time), (new_size, new_time) = before[kernel], after[kernel]
            effect = fitting.saving_and_price(old_size - new_size, old_time, new_time)
            name, reason = trial.outcomes[kernel].job.name, f"{description}, {effect}"
            cuts = (Cut(name, each, reason) for each in sorted(schedules.filled_by(loop)))
            best = trial
            best.history = History((*start.history.cuts, *cuts))
        if not _needs_fit(trial.outcomes[kernel]):
            break
    return best


def _needs_fit(outcome: Outcome) -> bool:
    """Return whether ``fit`` is on, and the kernel is too large or needed a later remedy."""
    options = outcome.job.options
    is_allowed = options.demands(FIT) or (options.allows(FIT) and not outcome.budget.is_assumed)
    return is_allowed and (not outcome.fits or outcome.version.is_fitted)


def _nearest(outcome: Outcome) -> int:
    return outcome.version.nearest or outcome.plan.size


def _as_scheduled(outcome: Outcome) -> tuple[int, float]:
    """Return a kernel's bytes and its modelled time, before any of the merge's changes."""
    if (model := outcome.version.unchanged) is None:
        return outcome.plan.size, 1
    return model.sizes.planned, model.estimate(Cost()).cycles()


def _of_all_kernels(options: Options) -> list[Options]:
    """Return the options that any kernel may get, as kernels cannot be told apart yet."""
    return [options, *(replace(options, **own) for own in options.kernels.values())]


def _any_kernel_allows(options: Options, option: str) -> bool:
    return any(each.allows(option) for each in _of_all_kernels(options))
