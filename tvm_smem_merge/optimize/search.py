"""Searches for the recipe that fits the limit, does what the options demand, and is fastest.

The search is greedy, and takes the four groups of steps in ``steps/__init__.py`` in turn:

1. A kernel over its limit gets all remedies, and then does without each that it does not need.
2. Each optimisation's alternatives are compared by the costs that they state.
3. Each preparation is tried, with all the optimisations after it, and is kept if that pays.
4. The finishing steps are applied to the best of those versions.

Every comparison is made by ``choose``. Each recipe is applied and analysed only once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from typing import Any

from tvm.tirx import Stmt

from ..errors import refusal
from ..ir.sizes import MOST_PADDING, is_symbolic
from ..options import DIRECT, FIT, PIPELINE, Options
from . import steps
from .analyzed import AnalyzedKernel
from .choice import Score, choose, why_not_chosen
from .costs import Cost, Estimate, Model, SizeOracle
from .results import Decision, Optimized, Remedy, notes_on, other_changes, saving_and_price
from .step import Goal, Proposal, Request, Step
from .validation import Rejections
from .versions import Move, Recipe, Version

# Each set of remedies that is tried takes a plan, whose time grows with the number of buffers.
# Sets are tried until so many buffers have been planned.
MAX_PLANNED_BUFFERS = 500
MAX_PRICED_REMEDIES = 8
"""Up to this many remedies are each described by their own saving, which takes a plan too."""

Oracles = Callable[[AnalyzedKernel], SizeOracle]
_Proposals = Sequence[Proposal[Any]]


def versions(
    kernel: AnalyzedKernel, original: Stmt, options: Options, oracles: Oracles
) -> Iterator[Optimized]:
    """Yield the optimised kernel, and then smaller versions, for a caller whose pool does not fit.

    In each further version, the buffer that grew most is forbidden to grow. The last version has
    only the changes of ``fit``. ``kernel`` is the normalized form of the ``original``.

    Each version is validated first. If a change fails, the search runs again without it.
    """
    oracles, rejections = cache(oracles), Rejections()
    # With a symbolic size, there is no telling what more bytes would cost.
    has_symbolic_size = any(map(is_symbolic, kernel.positions))
    fixed = frozenset(kernel.positions.values() if has_symbolic_size else ())
    while True:
        search = Search(kernel, Request(options, fixed, rejections.changes), oracles)
        best = search.best()
        if not rejections.accept(best.version):
            continue
        yield search.result(best, original, rejections.warnings)
        if best.version is search.fitted.version:
            return
        growth = best.version.growth
        if not (grown := growth.keys() - fixed):
            break
        fixed |= {max(sorted(grown), key=growth.__getitem__)}
    reason = refusal("the kernel would exceed the shared memory limit", "planned-over-limit")
    own, later = set(kernel.positions.values()), best.decisions[len(search.fitted.decisions) :]
    undone = (each.refused(reason) for _, each in later if own >= {*each.buffers})
    smallest = search.fitted.noting(replace(each, path=None) for each in undone)
    if rejections.accept(smallest.version):
        yield search.result(smallest, original, rejections.warnings)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A version of the kernel, with the decisions on the way to it.

    Its cost is that of ``model``, which describes an earlier version, plus what has been ``added``.
    ``sizes`` describes the version to which the optimisations were applied.
    """

    version: Version
    sizes: SizeOracle
    decisions: tuple[Decision, ...] = ()
    model: Model | None = None
    added: Cost = field(default_factory=Cost)

    def noting(self, refusals: Iterable[Proposal[Any]]) -> Candidate:
        """Return the same version with further decisions."""
        new = (Decision(self.version.kernel, proposal) for proposal in refusals)
        return replace(self, decisions=(*self.decisions, *new))

    def estimate(self, change: Cost | None = None) -> Estimate:
        """Return the cost model's view of this version, or of a change to it."""
        model = self.model or Model(self.version.kernel, self.sizes)
        return model.estimate(self.added + change if change else self.added)

    def excess(self, change: Cost | None = None) -> int:
        """Return about how many bytes the pool is over its limit, or would be after a change."""
        growth = (self.added + change if change else self.added).bytes
        return max(0, self.sizes.pool(growth) - self.sizes.budget.launch_limit)

    def changed_by(self, option: str) -> Collection[int]:
        """Return the buffers that are now pipelined, or those that async copies now fill."""
        if option == PIPELINE:
            return self.version.changed_by(steps.PIPELINES)
        return self.version.before(steps.PIPELINES).kernel.copied_asynchronously

    @cached_property
    def score(self) -> Score:
        options = self.sizes.budget.options
        # Under optimize, asking for stages does not justify a slower kernel.
        demands = () if options.optimize and not options.direct_copies else (DIRECT, PIPELINE)
        met = sum(len(self.changed_by(option)) for option in demands if options.demands(option))
        return Score(self.excess(), (-met,), self.estimate().cycles())

    def score_in_place_of(self, other: Candidate) -> Score:
        """Return the score by which this is compared with a version that it would replace."""
        return self.score._replace(cycles=self.estimate().cycles_in_place_of(other.estimate()))

    def why_not_reached(self, goal: Goal | None) -> str:
        """Return why the optimisations missed a goal, or "" if they did not."""
        if not goal or not (missed := goal.buffers.difference(self.changed_by(goal.option))):
            return ""
        about = (each for _, each in self.decisions if not missed.isdisjoint(each.buffers))
        refusals = (verdict for each in about for verdict in each.verdicts if not verdict.made)
        reasons = (each.reason for each in refusals if each.option in (goal.option, DIRECT))
        return next(reasons, f"{goal.option} would still not apply")


class Search:
    """The search for one kernel, under one request."""

    def __init__(self, kernel: AnalyzedKernel, request: Request, oracles: Oracles) -> None:
        self.request, self.oracles = request, oracles
        self.original = Candidate(Version(kernel), oracles(kernel))
        self.limit = self.original.sizes.budget.launch_limit
        self.unchanged = Model(kernel, self.original.sizes)
        self._proposals, self._versions = cache(self._propose), dict[Recipe, Version]()
        self.remedies: list[Remedy] = []
        self.nearest: int | None = None
        self.fitted = self._fitted() if self._needs_remedies(kernel) else self.original

    def best(self) -> Candidate:
        """Return the best recipe that is found."""
        best, refusals = self._optimized(self.fitted), list[Proposal[Any]]()
        base = self._with_choices(self.fitted, steps.FORWARDING)
        for step in steps.PREPARATIONS:
            proposals = self._proposals(base.version, step)
            refusals += (proposal for proposal in proposals if proposal.change is None)
            if changes := [proposal for proposal in proposals if proposal.change is not None]:
                prepared = self._after(base, step, changes)
                candidate = self._optimized(prepared)
                if reason := self._why_not_better(candidate, best, changes):
                    refusals += (p.refused(f"even with {step.name}, {reason}") for p in changes)
                else:
                    best, base = candidate, prepared
        best = best.noting(replace(proposal, path=None) for proposal in refusals)
        return reduce(self._with_choices, steps.FINISHES, best)

    def result(self, best: Candidate, original: Stmt, warnings: Sequence[str]) -> Optimized:
        """Return a candidate as the merge takes it."""
        version = best.version
        version.log_recipe()
        return Optimized(
            version.kernel.stmt if version.recipe else original,
            notes_on(best.decisions),
            [*warnings, *(each.warning for each in version.changes() if each.warning)],
            version.moved_lines,
            version.layouts,
            pipelined=version.changed_by(steps.PIPELINES),
            unpipelined=reduce(Version.before, (*steps.FINISHES, steps.PIPELINES), version).kernel,
            estimate=best.estimate,
            unchanged=self.unchanged,
            remedies=self.remedies,
            nearest=self.nearest,
            other_changes=other_changes(best.decisions),
        )

    def _propose(self, version: Version, step: Step[Any]) -> _Proposals:
        request = replace(self.request, needs_layout=version.needs_layout)
        return list(step.proposals(version.kernel, request))

    def _applied(self, version: Version, step: Step[Any], chosen: _Proposals) -> Version:
        taken = [proposal for proposal in chosen if proposal.change is not None]
        recipe = (*version.recipe, *(Move.of(step, proposal) for proposal in taken))
        if taken and recipe not in self._versions:
            self._versions[recipe] = version.after(step, taken, recipe)
        return self._versions[recipe] if taken else version

    def _after(self, start: Candidate, step: Step[Any], chosen: _Proposals) -> Candidate:
        return replace(start.noting(chosen), version=self._applied(start.version, step, chosen))

    def _with_choices(
        self, state: Candidate, step: Step[Any], without: Collection[Proposal[Any]] = ()
    ) -> Candidate:
        """Apply the best of each set of a step's alternatives."""
        subjects: dict[Hashable, list[Proposal[Any]]] = {}
        for proposal in self._proposals(state.version, step):
            if proposal not in without:
                subjects.setdefault(proposal.subject, []).append(proposal)
        chosen = []
        for alternatives in subjects.values():
            state, proposal = self._decided(state, alternatives)
            chosen.append(proposal)
        return self._after(state, step, chosen)

    def _optimized(self, start: Candidate, without: Collection[Proposal[Any]] = ()) -> Candidate:
        """Apply the optimisations. If a change then misses its goal, do it again without that."""
        result = replace(start, sizes=self.oracles(start.version.kernel))
        for step in steps.OPTIMIZATIONS:
            result = self._with_choices(result, step, without)
        new = [proposal for _, proposal in result.decisions[len(start.decisions) :]]
        missed = {proposal for proposal in new if result.why_not_reached(proposal.goal)}
        if not missed or without:
            return result
        # The reasons why the goals were missed still hold.
        options = {proposal.goal.option for proposal in missed if proposal.goal}
        reasons = (p for p in new if any(v.option in options and not v.made for v in p.verdicts))
        return self._optimized(start, missed).noting(replace(p, path=None) for p in reasons)

    def _decided(self, state: Candidate, offered: _Proposals) -> tuple[Candidate, Proposal[Any]]:
        """Choose one of some alternatives or a refusal, and add its cost to a candidate's."""
        first, is_forced = offered[0], any(proposal.is_forced for proposal in offered)
        if first.change is None:
            return state, first
        has_rivals = any(proposal.fallback == first.fallback for proposal in offered[1:])
        if first.is_forced and not has_rivals and not any(first.cost.bytes.values()):
            return replace(state, added=state.added + first.cost) if state.model else state, first
        # The model describes the kernel as it is at the first real choice.
        state = replace(state, model=state.model or Model(state.version.kernel, state.sizes))
        before = state.estimate()

        def score(proposal: Proposal[Any] | None) -> Score:
            cost = proposal.cost if proposal else None
            unmet = (0, proposal.fallback) if proposal else (is_forced, 0)
            return Score(state.excess(cost), unmet, state.estimate(cost).cycles_in_place_of(before))

        best = choose(offered, score)
        if choose([None, best], score) is None:
            return state, best.refused(why_not_chosen(score(best), score(None), self.limit))
        return replace(state, added=state.added + best.cost), best

    def _why_not_better(self, new: Candidate, best: Candidate, changes: _Proposals) -> str:
        """Return why a prepared kernel is not better than the best so far, or "" if it is."""
        if reason := next(filter(None, (new.why_not_reached(p.goal) for p in changes)), ""):
            return reason
        score = new.score_in_place_of(best)
        if choose([best.score, score], lambda each: each) is score:
            return ""
        return why_not_chosen(score, best.score, self.limit)

    def _needs_remedies(self, kernel: AnalyzedKernel) -> bool:
        options, sizes = self.request.options, self.original.sizes
        is_allowed = options.demands(FIT) or (options.allows(FIT) and not sizes.budget.is_assumed)
        if not is_allowed or any(map(is_symbolic, kernel.positions)):
            return False
        most = sum(kernel.size(buffer) + MOST_PADDING for buffer in kernel.positions)
        return most > self.limit and sizes.planned > self.limit

    def _fitted(self) -> Candidate:
        """Return a version that fits, or the original if none does. Record the remedies."""
        start = self.original.version
        proposals = (each for step in steps.REMEDIES for each in self._proposals(start, step))
        offered = [proposal for proposal in proposals if proposal.change is not None]

        def score(remedies: _Proposals) -> Score:
            return Score(max(0, self._bytes(remedies) - self.limit), (), self._cycles(remedies))

        chosen = sorted(offered, key=lambda remedy: -self._cycles([remedy]))
        # Try to do without all, then without each half, and so on, the most costly first.
        pending, plans = [chosen], max(2, MAX_PLANNED_BUFFERS // len(start.kernel.positions))
        while pending and (plans := plans - 1) >= 0:
            group = set(ordered := pending.pop())
            fewer = [remedy for remedy in chosen if remedy not in group]
            chosen = choose([fewer, chosen], score)
            if chosen is not fewer and len(group) > 1:
                pending += ordered[len(group) // 2 :], ordered[: len(group) // 2]
        chosen = [remedy for remedy in offered if remedy in set(chosen)]
        is_enough, self.remedies = not score(chosen).excess, self._described(chosen)
        noted = self.original.noting(
            Proposal([each.buffer], [each.verdict(is_enough)]) for each in self.remedies
        )
        self.nearest = None if is_enough else self._bytes(chosen)
        version = self._remedied(chosen if is_enough else [])
        return replace(noted, version=version, sizes=self.oracles(version.kernel))

    def _remedied(self, remedies: _Proposals) -> Version:
        version, wanted = self.original.version, set(remedies)
        for step in steps.REMEDIES:
            offered = self._proposals(self.original.version, step)
            version = self._applied(version, step, [each for each in offered if each in wanted])
        return version

    def _bytes(self, remedies: _Proposals) -> int:
        return self.oracles(self._remedied(remedies).kernel).planned

    def _cycles(self, remedies: _Proposals) -> float:
        return self.unchanged.estimate(sum((each.cost for each in remedies), Cost())).cycles()

    def _described(self, chosen: _Proposals) -> list[Remedy]:
        """Return what each remedy does, and what that saves and costs."""
        remedies, is_few = [], len(chosen) <= MAX_PRICED_REMEDIES
        size, cycles = self._bytes(chosen), self._cycles(chosen)
        for remedy in chosen:
            others = [each for each in chosen if each is not remedy] if is_few else []
            effect = saving_and_price(self._bytes(others) - size, self._cycles(others), cycles)
            subject = "which" if is_few else f"which with {len(chosen) - 1} other changes"
            (position,), (verdict,) = remedy.buffers, remedy.verdicts
            remedies.append(Remedy(position, f"{verdict.reason}, {subject} {effect}"))
        return remedies
