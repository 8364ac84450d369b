"""``fit``: makes the cheapest set of changes that brings a kernel within its limit.

The remedies here are less padding and later fills. Fewer stages of a schedule's own pipeline must
be chosen before TVM builds that pipeline, which ``pipeline/shortening.py`` does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ..ir.sizes import MOST_PADDING, is_symbolic
from ..options import FIT
from . import layouts
from .analyzed import AnalyzedKernel
from .costs import Cost, Model, SizeOracle
from .protocol import Proposal, Request, Verdict
from .restructuring.sinking import Sinking, apply_sinkings, sinkings_of
from .restructuring.unpadding import UNPADDING, Unpadding, apply_unpadding, unpadding_of
from .validation import same_stores
from .versions import Remedy, Version

# Each set of remedies that is tried takes a plan. Past this many, the best so far is taken.
MAX_PLANS = 48
_SINKING = "sinking"


@dataclass(frozen=True, eq=False)
class _Candidate:
    change: Sinking | Unpadding
    cost: Cost


_Set = frozenset[_Candidate]


def saving_and_price(saved: int, time_before: float, time_after: float) -> str:
    """Describe what a remedy does to a kernel's bytes, and to its modelled time."""
    percent = round(100 * (time_after / time_before - 1))
    price = f"{percent}% more time" if percent > 0 else "no more time"
    return f"which saves the kernel {saved:,} bytes; the cost model expects {price}"


def verdict(description: str, is_enough: bool) -> Verdict:
    """Return the report's verdict on a remedy, which is made only if the kernel then fits."""
    reason = description if is_enough else f"this change would not be enough: {description}"
    return Verdict(FIT, is_enough, reason)


def fitted(
    start: Version, request: Request, oracles: Callable[[AnalyzedKernel], SizeOracle]
) -> Version:
    """Return a version that fits. A kernel that fits already, or that cannot, stays as it is."""
    kernel, sizes = start.kernel, oracles(start.kernel)
    limit = sizes.budget.launch_limit
    if sizes.budget.is_assumed and not request.options.demands(FIT):
        return start
    if any(map(is_symbolic, kernel.positions)):
        return start
    if sum(kernel.size(buffer) + MOST_PADDING for buffer in kernel.positions) <= limit:
        return start
    if sizes.planned <= limit:
        return start
    candidates, model = _candidates(kernel, request), Model(kernel, sizes)
    changed = cache(lambda chosen: _applied(start, [c for c in candidates if c in chosen]))

    def size(chosen: _Set) -> int:
        return oracles(changed(chosen).kernel).planned

    def time(chosen: _Set) -> float:
        return model.estimate(sum((candidate.cost for candidate in chosen), Cost())).cycles()

    nearest = min(size(frozenset(candidates)), sizes.planned)
    chosen = _cheapest(candidates, lambda each: size(each) <= max(limit, nearest), time)
    is_enough, remedies, proposals = nearest <= limit, [], []
    for candidate in filter(chosen.__contains__, candidates):
        without, change = chosen - {candidate}, candidate.change
        effect = saving_and_price(size(without) - size(chosen), time(without), time(chosen))
        description = f"{change}, {effect}"
        remedies.append(Remedy(change.position, description))
        proposal = Proposal[_Candidate]([change.position], [verdict(description, is_enough)])
        if is_enough:
            packed = frozenset([change.position] if isinstance(change, Unpadding) else [])
            proposal = replace(proposal, change=candidate, needs_layout=packed)
        proposals.append(proposal)
    version = replace(start.noting(proposals), remedies=remedies)
    if not is_enough:
        return replace(version, nearest=nearest)
    return replace(version, kernel=changed(chosen).kernel, steps=changed(chosen).steps)


def _candidates(kernel: AnalyzedKernel, request: Request) -> list[_Candidate]:
    """Return every change that may save bytes, with what it adds to a block's cost."""
    candidates = []
    for buffer, position in kernel.positions.items():
        for sinking in sinkings_of(kernel, position) if request.allows(_SINKING, [buffer]) else ():
            # The fill no longer overlaps the others, and has a barrier on either side.
            cost = Cost(round_trips=sinking.runs, barriers=2 * sinking.runs)
            candidates.append(_Candidate(sinking, cost))
        if request.allows(UNPADDING.name, [buffer]) and (
            unpadding := unpadding_of(kernel, position)
        ):
            packed = kernel.changed_to(apply_unpadding(kernel, [unpadding]))
            new = packed.buffer_at(position)
            problem = packed.layout_problem(new, packed.table.of(new), packed.phases(new), ())
            wavefronts = layouts.choose(problem, may_grow=False).wavefronts.actual
            added = max(0, wavefronts - kernel.count(buffer).actual)
            candidates.append(_Candidate(unpadding, Cost(wavefronts=added)))
    return candidates


def _applied(version: Version, candidates: Sequence[_Candidate]) -> Version:
    changes = [candidate.change for candidate in candidates]
    if sinkings := [change for change in changes if isinstance(change, Sinking)]:
        version = version.changed_to(
            apply_sinkings(version.kernel, sinkings), _SINKING, same_stores
        )
    if unpaddings := [change for change in changes if isinstance(change, Unpadding)]:
        stmt = apply_unpadding(version.kernel, unpaddings)
        version = version.changed_to(stmt, UNPADDING.name, UNPADDING.validator)
    return version


def _cheapest(
    candidates: Sequence[_Candidate],
    is_enough: Callable[[_Set], bool],
    time: Callable[[_Set], float],
) -> _Set:
    """Return the cheapest set of remedies that is enough, by branch and bound.

    It tries to leave out the most costly remedy first, so the first set has no needless remedy.
    """
    order = sorted(candidates, key=lambda candidate: -time(frozenset([candidate])))
    best: _Set | None = None
    plans = 0

    def search(kept: _Set, undecided: Sequence[_Candidate]) -> None:
        nonlocal best, plans
        if best is not None:
            is_no_better = (time(kept), len(kept)) >= (time(best), len(best))
            if is_no_better or plans >= MAX_PLANS:
                return
        if not undecided:
            best = kept
            return
        plans += 1
        if is_enough(kept.union(undecided[1:])):
            search(kept, undecided[1:])
        search(kept | {undecided[0]}, undecided[1:])

    search(frozenset(), order)
    assert best is not None
    return best
