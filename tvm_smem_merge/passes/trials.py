"""Lowers a form of a scheduled function on trial, to learn its kernels' sizes and times."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx import PrimFunc

from ..errors import MergeWarning
from ..optimize.choice import Score
from ..options import FIT
from .history import History
from .job import Outcome
from .lowering import lower
from .module import collecting, target_of


class Trial:
    """One form of a function, which is lowered if anything is asked about it."""

    def __init__(self, var: Any, func: PrimFunc) -> None:
        self.var, self.func, self.history = var, func, History()

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return outcomes_of(self.var, History().put_on(self.func))

    @cached_property
    def score(self) -> Score:
        """The bytes by which its kernels stay over their limits, and their modelled time."""
        over = (each for each in self.outcomes if needs_fit(each) and not each.fits)
        excess = sum(max(0, fewest_bytes(outcome) - outcome.budget.limit) for outcome in over)
        estimates = (outcome.version.estimate for outcome in self.outcomes)
        return Score(excess, (), sum(estimate().cycles() for estimate in estimates if estimate))

    def with_body(self, body: tirx.Stmt) -> "Trial":
        """Return a trial of the same function with another body."""
        return Trial(self.var, self.func.with_body(body))


def lowered_with_outcomes(
    mod: Any, target: Any, config: Mapping[str, Any] | None = None, *, warns: bool = False
) -> tuple[Any, list[Outcome]]:
    """Lower a module, and also return what the merge made of each kernel.

    A pool over the limit is no error here. Unless it ``warns``, this lowering is only a trial.
    """
    with collecting() as outcomes, warnings.catch_warnings():
        if not warns:
            warnings.simplefilter("ignore", MergeWarning)
        return lower(mod, target, config), outcomes


def outcomes_of(var: Any, func: PrimFunc) -> list[Outcome]:
    """Lower a function on trial, for its own target."""
    return lowered_with_outcomes(tvm.IRModule({var: func}), target_of(func))[1]


def needs_fit(outcome: Outcome) -> bool:
    """Return whether ``fit`` is on, and the kernel is too large or needed a later remedy."""
    options = outcome.job.options
    is_allowed = options.demands(FIT) or (options.allows(FIT) and not outcome.budget.is_assumed)
    return is_allowed and (not outcome.fits or bool(outcome.version.remedies))


def fewest_bytes(outcome: Outcome) -> int:
    """Return a kernel's bytes, or if it does not fit, the fewest that ``fit`` could reach."""
    return outcome.version.nearest or outcome.plan.size
