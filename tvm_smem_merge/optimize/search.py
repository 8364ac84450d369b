"""Searches for the recipe that fits the limit, does what the options demand, and is fastest.

The search is greedy, and takes the groups of steps in ``steps/__init__.py`` in turn:

1. A kernel over its limit gets the remedies that it needs, from ``fitting.py``.
2. Each optimisation's alternatives are compared by the costs that they state.
3. Each preparation is tried, with all the optimisations after it, and is kept if that pays.
4. If remedies would put more blocks on an SM, 2 and 3 are tried with those too.
5. The finishing steps are applied to the best of those versions.

Every comparison is made by ``choose``.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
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
from .costs import Cost, Estimate, Model, Oracles, SizeOracle
from .fitting import Remedies
from .results import Decision, Optimized, Remedy, notes_on, other_changes
from .step import Goal, Proposal, Request, Step, Verdict
from .validation import Rejections
from .versions import Version, Versions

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
        self._versions = Versions(kernel, request)
        self.original = Candidate(self._versions.original, oracles(kernel))
        self.limit = self.original.sizes.budget.launch_limit
        self.unchanged = Model(kernel, self.original.sizes)
        self._remedies = Remedies(self._versions, oracles, self.unchanged)
        self._needed_to_fit: _Proposals = []
        self.remedies: list[Remedy] = []
        self.nearest: int | None = None
        self.fitted = self._fitted() if self._needs_remedies(kernel) else self.original

    def best(self) -> Candidate:
        """Return the best recipe that is found."""
        best = self._with_more_blocks(self._prepared(self.fitted))
        return reduce(self._with_choices, steps.FINISHES, best)

    def _prepared(self, start: Candidate) -> Candidate:
        """Return the optimised kernel, with the preparations that pay."""
        best, refusals = self._optimized(start), list[Proposal[Any]]()
        base = self._with_choices(start, steps.FORWARDING)
        for step in steps.PREPARATIONS:
            proposals = self._versions.proposals(base.version, step)
            refusals += (proposal for proposal in proposals if proposal.change is None)
            if changes := [proposal for proposal in proposals if proposal.change is not None]:
                prepared = self._after(base, step, changes)
                candidate = self._optimized(prepared)
                if reason := self._why_not_better(candidate, best, changes):
                    refusals += (p.refused(f"even with {step.name}, {reason}") for p in changes)
                else:
                    best, base = candidate, prepared
        return best.noting(replace(proposal, path=None) for proposal in refusals)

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

    def _after(self, start: Candidate, step: Step[Any], chosen: _Proposals) -> Candidate:
        version = self._versions.applied(start.version, step, chosen)
        return replace(start.noting(chosen), version=version)

    def _with_choices(
        self, state: Candidate, step: Step[Any], without: Collection[Proposal[Any]] = ()
    ) -> Candidate:
        """Apply the best of each set of a step's alternatives."""
        subjects: dict[Hashable, list[Proposal[Any]]] = {}
        for proposal in self._versions.proposals(state.version, step):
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
        remedies = self._remedies
        chosen = remedies.needed(remedies.offered(), lambda size: max(0, size - self.limit))
        is_enough, self.remedies = remedies.bytes(chosen) <= self.limit, remedies.described(chosen)
        noted = self.original.noting(
            Proposal([each.buffer], [each.verdict(is_enough)]) for each in self.remedies
        )
        self.nearest = None if is_enough else remedies.bytes(chosen)
        self._needed_to_fit = chosen if is_enough else []
        return self._remedied(noted, [])

    def _remedied(self, noted: Candidate, further: _Proposals) -> Candidate:
        version = self._remedies.version([*self._needed_to_fit, *further])
        return replace(noted, version=version, sizes=self.oracles(version.kernel))

    def _with_more_blocks(self, best: Candidate) -> Candidate:
        """Return a version with remedies if that has more blocks on an SM and is faster."""
        options, budget = self.request.options, self.original.sizes.budget
        if not options.optimize or options.fit is False or self.request.fixed or self.nearest:
            return best
        pool = self.fitted.sizes.pool({})
        if budget.over_next_block(pool) is None:
            return best

        def blocks(size: int) -> int:
            return self.unchanged.estimate(Cost(), size).blocks

        if blocks(0) <= max(blocks(pool), best.estimate().blocks):
            return best
        offered = self._remedies.offered(steps.REMEDIES_FOR_SPEED)
        chosen = self._remedies.needed(offered, lambda size: -blocks(size), self._needed_to_fit)
        if not chosen:
            return best
        smaller = self._prepared(self._remedied(self.fitted, chosen))
        before, after = best.estimate().blocks, smaller.estimate().blocks
        if after <= before:
            return best
        gain = f", for {after} blocks on an SM instead of {before}"
        notes: _Proposals = [
            Proposal(each.buffers, [Verdict("optimize", True, each.verdicts[0].reason + gain)])
            for each in chosen
        ]
        if reason := self._why_not_better(smaller, best, []):
            prefix = f"remedies would put {after} blocks on an SM instead of {before}, but"
            return best.noting(note.refused(f"{prefix} {reason}") for note in notes)
        return smaller.noting(notes)
