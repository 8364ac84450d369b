"""Chooses among alternative proposals by the cost model, within the limit on shared memory."""

import math
from collections.abc import Sequence
from typing import Any

from .analyzed import AnalyzedKernel
from .costs import Cost, Model, SizeOracle
from .protocol import Proposal

# The model is rough, so a change that is not forced must take less than this share of the time.
PAYS = 0.99


class Selector:
    """Selects the changes to one kernel, and keeps the sum of their costs in ``added``."""

    def __init__(self, sizes: SizeOracle) -> None:
        self.sizes, self.added = sizes, Cost()
        self.model: Model | None = None

    def select(
        self, kernel: AnalyzedKernel, alternatives: Sequence[Proposal[Any]]
    ) -> Proposal[Any]:
        """Return the best alternative, or a refusal. Of two that are as good, the first wins."""
        best = alternatives[0]
        if len(alternatives) > 1 or not best.is_forced or any(best.cost.bytes.values()):
            # The model describes the kernel as it is at the first real choice.
            self.model = self.model or Model(kernel, self.sizes)
            best = self._cheapest(self.model, alternatives)
        if self.model and best.change is not None:
            self.added += best.cost
        return best

    def _cheapest(self, model: Model, alternatives: Sequence[Proposal[Any]]) -> Proposal[Any]:
        cycles = {proposal: model.cycles(self.added + proposal.cost) for proposal in alternatives}
        fewest = min(cycles.values())
        best = next(proposal for proposal in alternatives if PAYS * cycles[proposal] <= fewest)
        if fewest == math.inf:
            size = min(self.sizes.pool((self.added + each.cost).bytes) for each in alternatives)
            return best.refused(f"the kernel would take {size:,} bytes, which is over the limit")
        is_forced = any(proposal.is_forced for proposal in alternatives)
        if is_forced or cycles[best] < PAYS * model.cycles(self.added):
            return best
        return best.refused("the cost model does not expect it to pay")
