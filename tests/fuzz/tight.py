"""Puts a generated kernel under ``fit``, with a limit a little below its pool."""

import re
import warnings

from tvm_ffi import structural_equal

from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes.lowering import device_functions, lower
from tvm_smem_merge.passes.module import collecting

from ..helpers.kit import config
from .verdicts import CANNOT_LOWER, cannot_lower

LEAST_SHORTFALL = 16
REMEDIES = "stages|packed|first use|strips|widened|waited for"


class Tight:
    """Wraps any kind of trial. ``made`` says whether its kernel came to fit, and by which remedies.

    The limit is ``percent`` below the pool, or at least 16 bytes below it.
    A kernel that fits must pass its trial. One that does not fit must be left as it was.
    """

    made = frozenset()

    def __init__(self, trial, percent=0):
        self.trial, self.script, self.percent = trial, trial.script, percent

    def lowered(self, **options):
        """Return the lowered kernels by name, and their outcomes."""
        given = config(**options) | getattr(self.trial, "config", {})
        with collecting() as outcomes, warnings.catch_warnings():
            warnings.simplefilter("ignore", MergeWarning)  # the trial itself looks for warnings
            return device_functions(lower(self.trial.func, self.trial.target, given)), outcomes

    def fault(self, **options):
        if cannot_lower(self.trial):
            return CANNOT_LOWER
        sizes = [outcome.pool.size for outcome in self.lowered()[1]]
        if not all(isinstance(size, int) for size in sizes) or max(sizes) <= 2 * LEAST_SHORTFALL:
            self.made = {"too small for a limit, or symbolic"}
            return self.trial.fault(**options)
        options |= {
            "limit_bytes": max(sizes) - max(LEAST_SHORTFALL, max(sizes) * self.percent // 100)
        }
        fitted, outcomes = self.lowered(**options, fit=True)
        if objections := [w for o in outcomes for w in o.version.warnings if "validation" in w]:
            return objections[0]
        if not all(outcome.fits for outcome in outcomes):
            self.made = {"does not fit"}
            unchanged, _ = self.lowered(**options, fit=False)
            pairs = [
                (fitted[each.job.name], unchanged[each.job.name])
                for each in outcomes
                if not each.fits
            ]
            is_same = all(structural_equal(*pair, map_free_vars=True) for pair in pairs)
            return "" if is_same else "fit changed a kernel that it could not make fit"
        remedies = (remedy for outcome in outcomes for remedy in outcome.version.remedies)
        kinds = {re.search(REMEDIES, remedy.description)[0] for remedy in remedies}
        self.made = {"made to fit", *kinds} if kinds else {"fits unchanged"}
        return self.trial.fault(**options, fit=True)

    def shrunk(self, **options):
        return self
