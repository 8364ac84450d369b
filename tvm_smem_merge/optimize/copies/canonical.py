"""Rewrites a copy that takes several statements as one store, if it can then be a direct copy."""

from collections.abc import Iterator, Sequence

from tvm.tirx import Stmt

from ...ir import tree
from ..analyzed import AnalyzedKernel
from ..protocol import Optimization, Proposal, Request
from . import direct
from .arms import joined_arms
from .chunks import Rewrite
from .forwarding import forwarded


def _proposals(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Rewrite]]:
    if not request.options.allows("direct_copies") or not kernel.memory.direct_copy:
        return
    rewrites = list(joined_arms(kernel))
    joined = [path for each in rewrites for path, _ in each.edits]
    for each in forwarded(kernel):
        if each.refusal:
            yield Proposal(sorted(each.buffers), each.refusal)
        elif not any(tree.is_within(path, outer) for path, _ in each.edits for outer in joined):
            rewrites.append(each)
    verdicts = direct.copies(CANONICAL_COPIES.applied(kernel, rewrites)) if rewrites else []
    for rewrite in rewrites:
        own = [each for each in verdicts if rewrite.buffers.intersection(each.buffers)]
        if any(each.change for each in own):
            yield Proposal([], "", rewrite)  # the direct copy has the note
        else:
            yield from (Proposal(each.buffers, each.reason) for each in own)


def _apply(kernel: AnalyzedKernel, rewrites: Sequence[Rewrite]) -> Stmt:
    return tree.edited(kernel.stmt, [edit for each in rewrites for edit in each.edits])


CANONICAL_COPIES = Optimization("direct_copies", _proposals, _apply)
