"""Lowers a form of a scheduled function on trial, to learn its kernels' sizes and times."""

import warnings
from functools import cached_property
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx import PrimFunc

from ..errors import MergeWarning
from ..options import FIT
from .history import History
from .job import Outcome
from .lowering import lower
from .passes import collecting, target_of


class Trial:
    """One form of a function, which is lowered if anything is asked about it."""

    def __init__(self, var: Any, func: PrimFunc) -> None:
        self.var, self.func, self.history = var, func, History()

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return outcomes_of(self.var, History().put_on(self.func))

    @cached_property
    def cycles(self) -> float:
        """The modelled time of a block of each kernel, added up."""
        estimates = (outcome.version.estimate for outcome in self.outcomes)
        return sum(estimate().cycles() for estimate in estimates if estimate) or 1

    def with_body(self, body: tirx.Stmt) -> "Trial":
        """Return a trial of the same function with another body."""
        return Trial(self.var, self.func.with_body(body))

    @property
    def excess(self) -> int:
        """The bytes by which the kernels under ``fit`` exceed their limits, with its remedies."""
        over = (each for each in self.outcomes if needs_fit(each) and not each.fits)
        return sum(max(0, fewest_bytes(outcome) - outcome.budget.limit) for outcome in over)


def outcomes_of(var: Any, func: PrimFunc) -> list[Outcome]:
    """Lower a function, and return what the merge made of each kernel."""
    with collecting() as outcomes, warnings.catch_warnings():
        warnings.simplefilter("ignore", MergeWarning)  # the real run will warn
        lower(tvm.IRModule({var: func}), target_of(func))
    return outcomes


def needs_fit(outcome: Outcome) -> bool:
    """Return whether ``fit`` is on, and the kernel is too large or needed a later remedy."""
    options = outcome.job.options
    is_allowed = options.demands(FIT) or (options.allows(FIT) and not outcome.budget.is_assumed)
    return is_allowed and (not outcome.fits or outcome.version.is_fitted)


def fewest_bytes(outcome: Outcome) -> int:
    """Return a kernel's bytes, or if it does not fit, the fewest that ``fit`` could reach."""
    return outcome.version.nearest or outcome.plan.size
