"""Remaps a narrow copy into shared memory, so that each thread's part is one wide direct copy.

for i in range(4):                        for member in T.vectorized(4):
    a[i * 64 + tx] = A[i * 64 + tx]           a[tx * 4 + member] = A[tx * 4 + member]
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from tvm.tirx import Buffer, Stmt

from ...ir.tree import is_global
from ..analyzed import AnalyzedKernel
from ..protocol import Optimization, Proposal, Request
from . import coalescing, direct, nests
from .chunks import is_group, source_of
from .coalescing import Remap
from .nests import Nest


def _proposals(kernel: AnalyzedKernel, request: Request) -> list[Proposal[Remap]]:
    """One is withdrawn if it needs a barrier, or is not proved to give the wider copy."""
    is_served = kernel.memory.direct_sizes and not kernel.memory.lands_by_lane
    is_asked = request.options.allows("direct_copies") and not kernel.table.has_async_copies
    remaps = list(_remaps(kernel, request)) if is_asked and is_served else []
    while remaps:
        failed = coalescing.needing_barriers(kernel, remaps) or _not_widened(kernel, remaps)
        if not failed:
            break
        remaps = [each for each in remaps if each not in failed]
    return [Proposal([], "", each) for each in remaps]  # the direct copy's note has its width


WIDEN_COPIES = Optimization("direct_copies", _proposals, coalescing.with_remaps)


def _remaps(kernel: AnalyzedKernel, request: Request) -> Iterator[Remap]:
    widest = max(kernel.memory.direct_sizes)
    for transfer in kernel.table.transfers[: coalescing.MAX_COPIES]:
        if is_global((own := transfer.accesses[0]).buffer) or own.width >= widest:
            continue
        far = source_of(transfer, kernel.table)
        if far and far.rows == 1 and not could_spoil_a_layout(kernel, own.buffer, request):
            change = coalescing.remap(kernel, transfer, far, partial(_widened, kernel, widest))
            if isinstance(change, Remap):
                yield change


def could_spoil_a_layout(kernel: AnalyzedKernel, buffer: Buffer, request: Request) -> bool:
    """A layout moves whole copies, so it cures narrow reads only if they are narrow too."""
    if kernel.positions[buffer] in request.needs_layout or request.options.allows(
        "avoid_bank_conflicts"
    ):
        is_narrow = any(
            a.width < kernel.memory.widest for a in kernel.table.of(buffer) if not a.writes
        )
        return is_narrow and bool(kernel.count(buffer).excess)
    return False


def _widened(kernel: AnalyzedKernel, widest: int, nest: Nest) -> Stmt | str:
    for group in (size // nest.width for size in (widest, widest // 2) if size >= 2 * nest.width):
        for order, digits, addresses in coalescing.numberings(nest, kernel):
            if digits[0].radix % group == 0 and (np.diff(addresses[:group]) == nest.width).all():
                return nests.remapped(nest, order, digits, kernel.prover, group)
    return "its elements are not contiguous"


def _not_widened(kernel: AnalyzedKernel, remaps: list[Remap]) -> set[Remap]:
    """Return the remaps in whose buffer a group of turns is left that is not one direct copy."""
    new = WIDEN_COPIES.applied(kernel, remaps)
    made = (each.change for each in direct.copies(new) if each.change)
    wider = {each.own for each in made if each.chunk.size // each.chunk.parts > each.own.width}
    owns = (transfer.accesses[0] for transfer in new.table.transfers)
    groups = {own for own in owns if own.scope.loops and is_group(own.scope.loops[-1][1])}
    spoilt = {own.buffer for own in groups - wider}
    return {each for each in remaps if each.own.buffer in spoilt}
