"""Chooses among alternative proposals by the cost model, within the limit on shared memory."""

import math
from collections.abc import Sequence
from typing import Any

from ..errors import refusal
from .analyzed import AnalyzedKernel
from .costs import Cost, Estimate, Model, SizeOracle
from .protocol import Proposal

# The model is rough, so a change that is not forced must take less than this share of the time.
PAYS = 0.99


def too_little_gain(before: float, after: float) -> str:
    """Return the reason for refusing a change, given the modelled cycles without and with it."""
    speed = f"{before / after:.2f} times the speed"
    return refusal(f"the cost model does not expect it to pay: {speed}", "no-gain")


def over_the_limit(size: int) -> str:
    """Return the reason for refusing a change with which the pool would take ``size`` bytes."""
    return refusal(f"the kernel would take {size:,} bytes, which is over the limit", "over-limit")


class Selector:
    """Selects the changes to one kernel, and keeps the sum of their costs in ``added``."""

    def __init__(self, sizes: SizeOracle) -> None:
        self.sizes, self.added = sizes, Cost()
        self.model: Model | None = None

    def select(
        self, kernel: AnalyzedKernel, alternatives: Sequence[Proposal[Any]]
    ) -> Proposal[Any]:
        """Return the first alternative that is within a hundredth of the best, or a refusal."""
        best = alternatives[0]
        if len(alternatives) > 1 or not best.is_forced or any(best.cost.bytes.values()):
            # The model describes the kernel as it is at the first real choice.
            self.model = self.model or Model(kernel, self.sizes)
            best = self._cheapest(self.model, alternatives)
        if self.model and best.change is not None:
            self.added += best.cost
        return best

    def estimate(self, kernel: AnalyzedKernel) -> Estimate:
        """Return the model's view of ``kernel``, which has all the selected changes."""
        return (self.model or Model(kernel, self.sizes)).estimate(self.added)

    def _cheapest(self, model: Model, alternatives: Sequence[Proposal[Any]]) -> Proposal[Any]:
        cycles = {proposal: model.cycles(self.added + proposal.cost) for proposal in alternatives}
        fitting = [proposal for proposal in alternatives if cycles[proposal] < math.inf]
        if not fitting:
            size = min(self.sizes.pool((self.added + each.cost).bytes) for each in alternatives)
            return alternatives[0].refused(over_the_limit(size))
        preferred = min(proposal.fallback for proposal in fitting)
        fitting = [proposal for proposal in fitting if proposal.fallback == preferred]
        fewest = min(cycles[proposal] for proposal in fitting)
        best = next(proposal for proposal in fitting if PAYS * cycles[proposal] <= fewest)
        unchanged = model.cycles(self.added)
        if (
            any(each.is_forced for each in alternatives)
            or cycles[best] < (best.worthwhile or PAYS) * unchanged
        ):
            return best
        return best.refused(too_little_gain(unchanged, cycles[best]))
