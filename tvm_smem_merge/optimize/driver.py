"""Makes the changes that the options ask for, in order, and notes why each was made or refused."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm.tirx import Stmt

from ..ir import tree
from ..ir.sizes import is_symbolic
from ..ir.tree import Path
from ..options import Options
from ..planner.budget import Budget
from .analyzed import AnalyzedKernel
from .banks import AVOID_BANK_CONFLICTS
from .copies.canonical import CANONICAL_COPIES
from .copies.coalescing import COALESCE_COPIES
from .copies.direct import DIRECT_COPIES
from .copies.landing import LAND_COPIES
from .copies.widening import WIDEN_COPIES
from .costs import Cost, Model
from .pipelining import PIPELINE_STAGES
from .protocol import Optimization, Proposal, Request

# Stages come after layouts, so that no swizzle depends on the iteration.
OPTIMIZATIONS: Sequence[Optimization[Any]] = (
    CANONICAL_COPIES,
    COALESCE_COPIES,
    WIDEN_COPIES,
    LAND_COPIES,
    DIRECT_COPIES,
    AVOID_BANK_CONFLICTS,
    PIPELINE_STAGES,
)
# The model is rough, so a change that is free to be left out must take less than this share.
PAYS = 0.99


@dataclass(frozen=True)
class Note:
    """What an option did to the shared buffer at position ``buffer``, or why it did nothing."""

    option: str
    buffer: int
    made: bool
    reason: str
    location: str | None = None


@dataclass(frozen=True)
class Room:
    """What the planner tells the optimisations.

    ``pool`` estimates the bytes if each buffer is larger by so many. ``fits`` plans a version.
    """

    budget: Budget
    pool: Callable[[Sequence[int]], int]
    fits: Callable[[Stmt], bool]


def optimized(kernel: AnalyzedKernel, options: Options, room: Room) -> tuple[Stmt, list[Note]]:
    """Take back growth while the kernel does not fit, and at last every change."""
    # With a symbolic size, there is no telling what more bytes would cost.
    fixed = set(kernel.positions.values() if any(map(is_symbolic, kernel.positions)) else ())
    while True:
        stmt, notes, growth = _all_applied(kernel, Request(options, fixed), room)
        if room.fits(stmt):
            return stmt, notes
        if not growth:
            reason = "the kernel would not fit"
            undone = (replace(n, made=False, reason=reason) if n.made else n for n in notes)
            return kernel.stmt, [*undone]
        fixed.add(max(growth, key=growth.__getitem__))


def _all_applied(
    kernel: AnalyzedKernel, request: Request, room: Room
) -> tuple[Stmt, list[Note], dict[int, int]]:
    """Also return the bytes that each buffer gained."""
    notes, judge = dict[Note, str | None](), _Judge(room)
    for optimization in OPTIMIZATIONS:
        rivals: dict[Hashable, list[Proposal[Any]]] = {}
        for proposal in optimization.propose(kernel, request):
            rivals.setdefault(proposal.subject, []).append(proposal)
        chosen = list(judge.verdicts(kernel, [*rivals.values()]))
        for each in chosen:
            is_made = each.change is not None
            for i in each.buffers:
                note = Note(optimization.option, i, is_made, each.reason)
                if note not in notes:
                    notes[note] = _location(kernel, i, each.path)
            request = replace(request, needs_layout=request.needs_layout | each.needs_layout)
        kernel = optimization.applied(kernel, [each.change for each in chosen if each.change])
    located = [replace(note, location=location) for note, location in notes.items()]
    return kernel.stmt, located, {**judge.added.bytes}


def _location(kernel: AnalyzedKernel, position: int, path: Path | None) -> str | None:
    accesses = kernel.table.of(kernel.outline.allocations[position].buffer)
    path = path or (accesses[0].path if accesses else None)
    return tree.location(tree.at(kernel.stmt, path)) if path else None


class _Judge:
    """Keeps count of the changes that are made. Its model starts at the first real choice."""

    def __init__(self, room: Room) -> None:
        self.room, self.added = room, Cost()
        self.model: Model | None = None

    def verdicts(
        self, kernel: AnalyzedKernel, subjects: Sequence[Sequence[Proposal[Any]]]
    ) -> Iterator[Proposal[Any]]:
        """Yield the best proposal on each subject, or a refusal."""
        is_open = any(map(_is_a_choice, subjects))
        if is_open and not self.model:
            self.model = Model(kernel, self.room.budget, self.room.pool)
        for rivals in subjects:
            best = (
                self._best(self.model, rivals) if self.model and _is_a_choice(rivals) else rivals[0]
            )
            if self.model and best.change:
                self.added += best.cost
            yield best

    def _best(self, model: Model, rivals: Sequence[Proposal[Any]]) -> Proposal[Any]:
        cycles = {each: model.cycles(self.added + each.cost) for each in rivals}
        # Rivals come with the preferred one first.
        best = next(each for each in rivals if PAYS * cycles[each] <= min(cycles.values()))
        if cycles[best] == math.inf:
            size = min(model.pool(self.added + each.cost) for each in rivals)
            return Proposal(best.buffers, f"the kernel would take {size:,} bytes, and not fit")
        if any(each.is_needed for each in rivals) or cycles[best] < PAYS * model.cycles(self.added):
            return best
        return Proposal(best.buffers, "the cost model does not expect it to pay")


def _is_a_choice(rivals: Sequence[Proposal[Any]]) -> bool:
    first = rivals[0]
    return len(rivals) > 1 or not first.is_needed or any(first.cost.bytes.values())
