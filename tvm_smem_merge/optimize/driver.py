"""Makes the changes that the options ask for, in order, and notes why each was made or refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm.tirx import Stmt

from ..ir import tree
from ..ir.sizes import is_symbolic
from ..options import Options
from .analyzed import AnalyzedKernel
from .banks import AVOID_BANK_CONFLICTS
from .copies.coalescing import COALESCE_COPIES
from .copies.direct import DIRECT_COPIES
from .copies.nests import kept_rolled
from .protocol import Optimization, Request

OPTIMIZATIONS: Sequence[Optimization[Any]] = (COALESCE_COPIES, DIRECT_COPIES, AVOID_BANK_CONFLICTS)

Blocks = Callable[[Stmt], int | None]
"""Plans a version of the kernel, and gives its blocks per SM, or None if it does not fit."""


@dataclass(frozen=True)
class Note:
    """What an option did to the shared buffer at position ``buffer``, or why it did nothing."""

    option: str
    buffer: int
    made: bool
    reason: str


def optimized(kernel: AnalyzedKernel, options: Options, blocks: Blocks) -> tuple[Stmt, list[Note]]:
    """Take back padding while it costs a block or the fit, and at last every change."""
    # With a symbolic size, there is no telling what padding would cost.
    fixed = set(kernel.positions.values() if any(map(is_symbolic, kernel.positions)) else ())
    while True:
        stmt, notes, growth = _all_applied(kernel, Request(options, fixed))
        count = blocks(stmt)
        if count is not None and (not growth or count >= (blocks(kernel.stmt) or 0)):
            return stmt, notes
        if not growth:
            reason = "the kernel would not fit"
            undone = (replace(n, made=False, reason=reason) if n.made else n for n in notes)
            return kernel.stmt, [*undone]
        fixed.add(max(growth, key=growth.__getitem__))


def _all_applied(
    kernel: AnalyzedKernel, request: Request
) -> tuple[Stmt, list[Note], dict[int, int]]:
    """Also return the bytes that each buffer gained."""
    notes, growth = list[Note](), dict[int, int]()
    for optimization in OPTIMIZATIONS:
        proposals = list(optimization.propose(kernel, request))
        for each in proposals:
            is_made = each.change is not None
            notes += (Note(optimization.option, i, is_made, each.reason) for i in each.buffers)
            growth |= dict.fromkeys(each.buffers if each.cost.bytes else (), each.cost.bytes)
            request = replace(request, needs_layout=request.needs_layout | each.needs_layout)
        kernel = optimization.applied(kernel, [each.change for each in proposals if each.change])
    return kernel.stmt, [*dict.fromkeys(notes)], growth


def with_strided_copies_rolled(kernel: AnalyzedKernel, options: Options) -> Stmt:
    """For a kernel that is yet to be unrolled. An unrolled copy could not be remapped."""
    proposals = COALESCE_COPIES.propose(kernel, Request(options))
    paths = dict.fromkeys(each.change.item.path for each in proposals if each.change)
    return tree.edited(kernel.stmt, [(path, kept_rolled) for path in paths])
