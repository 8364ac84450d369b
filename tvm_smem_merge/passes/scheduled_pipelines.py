"""Decides what becomes of a schedule's own software pipelines, by lowering it in each way.

TVM builds those pipelines long before the merge, when no size is known yet. A pipeline is removed
if ours does better, and under ``fit`` it is shortened if its kernel would exceed the limit.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm.tirx import PrimFunc

from ..config import OPTIONS
from ..errors import MergeWarning
from ..optimize.choice import choose
from ..optimize.early import bounds, schedules
from ..options import FIT, PIPELINE, Options, plain
from ..planner.budget import Budget
from ..recursion import deep_recursion
from .history import History
from .job import Outcome
from .merge import merge_kernel
from .module import device_of, map_functions
from .shortening import with_fewer_stages
from .trials import Trial, outcomes_of


@deep_recursion()
def with_pipelines_chosen(mod: Any, options: Mapping[str, Any]) -> Any:
    """Return the module with each schedule's pipelines kept, shortened or removed."""
    parsed = Options.parse(options)

    def chosen(var: Any, func: PrimFunc) -> PrimFunc:
        if History.is_on(func) or not (device := device_of(func)):
            return func
        if not schedules.pipelined_loops(func.body):
            return func
        own, best = parsed.of_function(func.attrs), Trial(var, func)
        if _any_kernel_allows(own, PIPELINE) and device.memory.direct_copy:
            best = _with_ours_instead(best)
        if _any_kernel_allows(own, FIT):
            budgets = (Budget(device, each, None, False) for each in _of_all_kernels(own))
            if bounds.most_shared_bytes(best.func) > min(each.limit for each in budgets):
                best = with_fewer_stages(best)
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
    outcomes = outcomes_of(var, func.with_attr(OPTIONS, own))
    return next(each for each in outcomes if each.job.name == job.name)


def _with_ours_instead(original: Trial) -> Trial:
    """Remove the pipelines through registers, if ours replace them or that is faster anyway."""
    body, names = schedules.unpipelined(original.func.body)
    if not any(names):
        return original
    ours = original.with_body(body)
    if len(names) == len(ours.outcomes) and all(map(_pipelines_all, ours.outcomes, names)):
        return ours
    is_optimized = all(outcome.job.options.optimize for outcome in ours.outcomes)
    return choose([original, ours], lambda trial: trial.score) if is_optimized else original


def _pipelines_all(outcome: Outcome, names: set[str]) -> bool:
    """Return whether we pipeline every buffer of a kernel that has one of some names."""
    buffers = outcome.given.kernel.buffers
    named = {i for i, buffer in enumerate(buffers) if buffer.name in names}
    return {buffers[i].name for i in named} == names and named <= outcome.version.pipelined


def _of_all_kernels(options: Options) -> list[Options]:
    """Return the options that any kernel may get, as kernels cannot be told apart yet."""
    return [options, *(replace(options, **own) for own in options.kernels.values())]


def _any_kernel_allows(options: Options, option: str) -> bool:
    return any(each.allows(option) for each in _of_all_kernels(options))
