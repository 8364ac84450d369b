"""Makes the changes that the options ask for, in order, and keeps the best version."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from tvm.tirx import Stmt

from ..errors import refusal
from ..ir.sizes import is_symbolic
from ..options import DIRECT, FIT, PIPELINE, Options
from .analyzed import AnalyzedKernel
from .banks import LAYOUTS
from .copies.emission import with_staging_removed
from .copies.planner import COPIES
from .copies.waits import with_waits
from .costs import Cost, Estimate, Model, SizeOracle
from .fitting import fitted
from .pipelining import PIPELINES
from .protocol import Goal, Optimization, Proposal, Request
from .restructuring import RESTRUCTURINGS
from .selection import Selector, over_the_limit, too_little_gain
from .validation import Rejections, same_stores
from .versions import Optimized, Version

# Stages come after layouts, so that no swizzle depends on the iteration.
OPTIMIZATIONS: Sequence[Optimization[Any]] = COPIES, LAYOUTS, PIPELINES
# A restructuring must cut the modelled time to below this share. That is stricter than for other
# changes, as the model is less accurate when it compares kernels of different shapes.
RESTRUCTURING_PAYS = 0.97
FORWARDING = "forwarding"

Oracles = Callable[[AnalyzedKernel], SizeOracle]


def versions(
    kernel: AnalyzedKernel, original: Stmt, options: Options, oracles: Oracles
) -> Iterator[Optimized]:
    """Yield the optimised kernel, and then smaller versions, for a caller whose pool does not fit.

    In each further version, the buffer that grew most is forbidden to grow. The last version has
    only the changes of ``fit``. ``kernel`` is the normalized form of the ``original``.

    Each version is validated first. If a change fails, the search runs again without it.
    """
    oracles, start, rejections = cache(oracles), Version(kernel), Rejections()
    while options.allows(FIT):
        start = fitted(Version(kernel), Request(options, rejected=rejections.changes), oracles)
        if rejections.accept(start.steps):
            break

    def finished(
        version: Version, unpipelined: AnalyzedKernel, estimate: Callable[[], Estimate]
    ) -> Optimized:
        return Optimized(
            original if version.kernel is kernel else version.kernel.stmt,
            version.notes,
            pipelined=version.changed_by(PIPELINE),
            unpipelined=unpipelined,
            warnings=[*rejections.warnings, *filter(None, (p.warning for p in version.decisions))],
            estimate=estimate,
            unchanged=Model(kernel, oracles(kernel)),
            is_fitted=start.kernel is not kernel,
            nearest=start.nearest,
            remedies=start.remedies,
        )

    # With a symbolic size, there is no telling what more bytes would cost.
    has_symbolic_size = any(map(is_symbolic, kernel.positions))
    fixed = set(kernel.positions.values()) if has_symbolic_size else set()
    while True:
        request = Request(options, frozenset(fixed), rejected=rejections.changes)
        best = _best_attempt(start, request, oracles)
        if not rejections.accept(best.result.steps[len(start.steps) :]):
            continue
        version = best.result.changed_to(with_waits(best.result.kernel), "waits")
        yield finished(version, best.unpipelined, best.estimate)
        if version.kernel is start.kernel:
            return
        if not (grown := version.growth.keys() - fixed):
            break
        fixed.add(max(sorted(grown), key=version.growth.__getitem__))
    reason = refusal("the kernel would exceed the shared memory limit", "planned-over-limit")
    own = set(kernel.positions.values())
    undone = [each for each in version.decisions[len(start.decisions) :] if own >= {*each.buffers}]
    refusals = [replace(proposal.refused(reason), path=None) for proposal in undone]
    model = Model(start.kernel, oracles(start.kernel))
    yield finished(start.noting(refusals), start.kernel, lambda: model.estimate(Cost()))


class _Attempt:
    """Applies the optimisations to one version of the kernel, which may have been restructured."""

    def __init__(self, start: Version, request: Request, oracles: Oracles) -> None:
        self.start, self.request = start, request
        self.selector, version = Selector(oracles(start.kernel)), start
        for optimization in OPTIMIZATIONS:
            if optimization is PIPELINES:
                self.unpipelined = version.kernel
            subjects: dict[Hashable, list[Proposal[Any]]] = {}
            request = replace(request, needs_layout=version.needs_layout)
            for proposal in optimization.proposals(version.kernel, request):
                subjects.setdefault(proposal.subject, []).append(proposal)
            chosen = [self.selector.select(version.kernel, each) for each in subjects.values()]
            version = version.after(optimization, chosen)
        self.result = version

    def estimate(self) -> Estimate:
        """Return the cost model's view of the result."""
        return self.selector.estimate(self.result.kernel)

    @cached_property
    def cycles(self) -> float:
        return self.estimate().cycles()

    @property
    def size(self) -> int:
        """An estimate of the result's pool."""
        return self.selector.sizes.pool(self.selector.added.bytes)

    def why_not_reached(self, goal: Goal) -> str:
        """Return why the optimisations missed a restructuring's goal, or "" if they did not."""
        own = replace(self.result, decisions=self.result.decisions[len(self.start.decisions) :])
        missed = goal.buffers - own.changed_by(goal.option)
        if not missed or (missed != goal.buffers and not goal.needs_all):
            return ""
        notes = (note for note in self.result.notes if note.buffer in missed and not note.made)
        reasons = (note.reason for note in notes if note.option in (goal.option, DIRECT))
        return next(reasons, f"{goal.option} would still not apply")

    def count_demanded(self) -> int:
        """Return how many buffers got a direct copy or a pipeline that the options demand."""
        options = self.request.options
        if options.optimize and not options.direct_copies:
            return 0  # under optimize, asking for stages does not justify a slower kernel
        demanded = filter(options.demands, (DIRECT, PIPELINE))
        return sum(len(self.result.changed_by(option)) for option in demanded)


def _optimized(start: Version, request: Request, oracles: Oracles) -> _Attempt:
    """Optimise one version. Copies that were made direct for a pipeline in vain are taken back."""
    attempt = _Attempt(start, request, oracles)
    goals = (proposal.goal for proposal in attempt.result.decisions[len(start.decisions) :])
    missed = [goal.buffers for goal in goals if goal and attempt.why_not_reached(goal)]
    if not missed:
        return attempt
    again = _Attempt(start, replace(request, unpipelined=frozenset().union(*missed)), oracles)
    # The reasons why they got no pipeline still hold.
    refusals = [
        replace(proposal, path=None)
        for proposal in attempt.result.decisions
        if any(verdict.option == PIPELINE and not verdict.made for verdict in proposal.verdicts)
    ]
    again.result = again.result.noting(refusals)
    return again


def _best_attempt(start: Version, request: Request, oracles: Oracles) -> _Attempt:
    """Optimise the kernel, and then try each restructuring on top of those that were kept."""
    best = _optimized(start, request, oracles)
    base = start
    if not any(change.step == FORWARDING for change in request.rejected):
        base = start.changed_to(with_staging_removed(start.kernel), FORWARDING, same_stores)
    refusals: list[Proposal[Any]] = []
    for restructuring in RESTRUCTURINGS:
        proposals = list(restructuring.proposals(base.kernel, request))
        refusals += (proposal for proposal in proposals if proposal.change is None)
        if changes := [proposal for proposal in proposals if proposal.change is not None]:
            attempt = _optimized(base.after(restructuring, changes), request, oracles)
            if objection := _objection(attempt, best, changes):
                refusals += (
                    each.refused(f"even with {restructuring.name}, {objection}") for each in changes
                )
            else:
                best, base = attempt, attempt.start
    best.result = best.result.noting([replace(each, path=None) for each in refusals])
    return best


def _objection(attempt: _Attempt, best: _Attempt, changes: Sequence[Proposal[Any]]) -> str:
    """Return why a restructured kernel is not better than the best so far, or "" if it is."""
    if attempt.size > attempt.selector.sizes.budget.launch_limit:
        return over_the_limit(attempt.size)
    for goal in (proposal.goal for proposal in changes):
        if goal and (reason := attempt.why_not_reached(goal)):
            return reason
    if attempt.count_demanded() != best.count_demanded():
        is_more = attempt.count_demanded() > best.count_demanded()
        lost = "a change that the options demand would be lost"
        return "" if is_more else refusal(lost, "demand-lost")
    if attempt.cycles < max(RESTRUCTURING_PAYS, changes[0].worthwhile or 0) * best.cycles:
        return ""
    return too_little_gain(best.cycles, attempt.cycles)
