"""Makes a copy that passes through a local directly, so that the preparations see its source.

for i in range(4):
    held[i] = A[i, tx]                  for i in range(4):
for i in range(4):                          a[i * 64 + tx] = A[i, tx]
    a[i * 64 + tx] = held[i]
"""

from collections.abc import Iterator

from ..analyzed import AnalyzedKernel
from ..copies.carriers import forwarded_values
from ..copies.emission import CopyPlan, emit_copies
from ..copies.mappings import Mapping
from ..copies.recognition import Copy, find_copies
from ..step import Proposal, Request, Step
from ..validation import same_stores


def propose_forwarding(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[CopyPlan]]:
    """Offer to make each copy that passes through a local without that local."""
    for copy in find_copies(kernel, lambda _: False) if forwarded_values(kernel) else ():
        if isinstance(copy, Copy) and copy.forwarded:
            plan = CopyPlan(copy, copy.nest, Mapping(), None)
            yield Proposal(copy.buffers, [], plan, path=copy.stores[0].path, is_forced=True)


FORWARDING = Step("forwarding", propose_forwarding, emit_copies, same_stores)
