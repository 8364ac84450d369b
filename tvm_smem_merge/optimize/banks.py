"""``avoid_bank_conflicts``: moves a shared buffer's elements, by changing every index into it.

a[tx * 32 + i]    becomes    a[tx * 32 + (i ^ tx)]    or, padded,    a[tx * 33 + i]
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..analysis.sums import Sums
from ..ir import tree
from . import addressing
from .addressing import Mapped
from .analyzed import AnalyzedKernel
from .copies import lds
from .costs import Cost
from .fusion import wavefronts_as_compiled
from .layouts import Layout, Swizzle
from .protocol import Optimization, Proposal, Request

Relayout = tuple[Buffer, Layout]
_OPTION = "avoid_bank_conflicts"


def _proposals(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Relayout]]:
    """Offer the best layout, and if that takes bytes, also the best that takes none."""
    for buffer, position in kernel.positions.items():
        is_needed, size = position in request.needs_layout, kernel.size(buffer)
        if not is_needed and not request.options.allows(_OPTION):
            continue
        choices = [best := kernel.best_layout(buffer, position not in request.fixed)]
        if best.layout is None:
            yield Proposal([position], best.reason)
            continue
        if best.layout.size(size) > size and not is_needed:
            choices.append(kernel.best_layout(buffer, False))
        is_demanded = request.options.demands(_OPTION)
        old = kernel.count(buffer).actual if is_demanded else wavefronts_as_compiled(kernel, buffer)
        for layout, wavefronts, _, registers in choices:
            if layout:
                growth = {position: layout.size(size) - size}
                cost = Cost(wavefronts.actual - old, registers=registers, bytes=growth)
                proposal = Proposal([position], str(layout), (buffer, layout), cost)
                is_due = is_needed or (is_demanded and not growth[position])
                yield replace(proposal, subject=position, is_needed=is_due)


def _apply(kernel: AnalyzedKernel, changes: Sequence[Relayout]) -> Stmt:
    maps: dict[Buffer, Mapped] = {}
    resized: dict[Buffer, Buffer] = {}
    edits = []
    for root, layout in changes:
        size = layout.size(kernel.size(root))
        for buffer in addressing.names_of(kernel.outline.allocations[kernel.positions[root]]):
            maps[buffer] = Mapped(partial(_moved, layout, kernel.sums), layout.moved)
            # Banks hold words, so the buffer must start on one.
            resized[buffer] = addressing.resized(buffer, size, kernel.memory.word)
        for load in kernel.wave_loads(root) if isinstance(layout, Swizzle) else ():
            into = resized[load.target.source]  # so its place is not moved below
            edits.append(
                tree.replacing(load.path, lds.permuted(load, layout.moved, into, kernel.prover))
            )
    return tree.substituted(addressing.relocated(tree.edited(kernel.stmt, edits), maps), resized)


AVOID_BANK_CONFLICTS = Optimization(_OPTION, _proposals, _apply)


def _moved(layout: Layout, sums: Sums, index: Expr, unit: int) -> Expr:
    """Only the terms that decide the bank go through the layout. A compiler hoists those from
    inner loops, and the rest become immediate offsets."""
    plain, rest = layout.split(sums.of(index), unit)
    # In whole vectors, so that TVM can still see that the access is aligned.
    most = layout.piece if isinstance(layout, Swizzle) else math.gcd(layout.gap, layout.period)
    lanes = math.gcd(most // unit, rest.constant, *(term.factor for term in rest.terms))
    return plain.expr(layout.moved(rest.scaled(1, lanes).expr(), unit * lanes) * lanes)
