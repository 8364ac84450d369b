"""Chooses each copy's mapping to threads, its width and its instruction, by cost.

The options decide which candidates are considered. An option that is True also forces its change,
by ruling out the candidates that lack it. The cheapest of the rest is taken.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from ...analysis.outline import Access
from ...analysis.table import Store
from ...errors import Unprovable, refusal, warn
from ...ir import tree
from ...options import BANKS, COALESCE, DIRECT, PIPELINE, Options
from .. import costs
from ..analyzed import AnalyzedKernel
from ..choice import Score, choose
from ..costs import Cost
from ..memory import banks, traffic
from ..memory.traffic import Count, Phases
from ..step import Goal, Proposal, Request, Step, Verdict
from ..validation import same_stores
from .candidates import Candidate, Candidates
from .emission import CopyPlan, emit_copies
from .instructions import instruction_for
from .recognition import Copy, NotACopy, find_copies

# A gather's addresses are guessed, so a remapping counts only below this fraction of the sectors.
FEWER_SECTORS = 0.8
# An ordinary copy's instructions cost this much more, as they hold the data in registers.
THROUGH_REGISTERS = 1.25
MAX_COPIES = 512
# A copy's bank conflicts are judged beside at most this many other accesses by copies.
MAX_NEIGHBOURS = 4


def propose_copies(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[CopyPlan]]:
    """Yield, for each copy, the cheapest plan or the reasons why it stays as it is."""
    if not request.options.allows(COALESCE) and not request.options.allows(DIRECT):
        return
    found = find_copies(kernel, partial(_may_gain, kernel, request.options))
    planner = _Planner(kernel, request, [copy for copy in found if isinstance(copy, Copy)])
    for copy in found:
        proposals = planner.plan(copy) if isinstance(copy, Copy) else [planner.refuse(copy)]
        yield from (proposal for proposal in proposals if proposal.verdicts)


COPIES = Step("copies", propose_copies, emit_copies, same_stores)


def _may_gain(kernel: AnalyzedKernel, options: Options, store: Store) -> bool:
    """Return whether a store is worth recognising: it may become direct, or it wastes sectors."""
    if options.allows(DIRECT) and not tree.is_global(store.accesses[0].buffer):
        return True
    return options.allows(COALESCE) and _wastes_sectors(kernel, store)


def _wastes_sectors(kernel: AnalyzedKernel, store: Store) -> bool:
    accesses = [access for access in store.accesses if tree.is_global(access.buffer)]
    return bool(traffic.sectors_of(accesses, kernel.sampler).excess)


class _Planner:
    def __init__(self, kernel: AnalyzedKernel, request: Request, copies: Sequence[Copy]) -> None:
        self.kernel, self.request, self.options = kernel, request, request.options
        self.copies, self.instruction = copies, instruction_for(kernel.memory)
        self.may_move = len(copies) <= MAX_COPIES
        if not self.may_move:
            warn(f"a kernel has more than {MAX_COPIES} copies, so none is remapped")
        self.conflicts = _Conflicts(kernel, request, copies)

    def refuse(self, store: NotACopy) -> Proposal[CopyPlan]:
        """Report a store that cannot be changed, under each option that would have applied."""
        accesses, verdicts = store.store.accesses, []
        if self.options.allows(COALESCE) and _wastes_sectors(self.kernel, store.store):
            verdicts.append(Verdict(COALESCE, False, store.reason))
        if self.options.allows(DIRECT) and not tree.is_global(accesses[0].buffer):
            reason = self._kernel_obstacle() or store.reason
            verdicts.append(Verdict(DIRECT, False, reason))
        return Proposal(store.buffers, verdicts, path=store.store.path)

    def plan(self, copy: Copy) -> Iterator[Proposal[CopyPlan]]:
        """Yield the best way to make a copy, and the next best if that needs a pipeline to pay."""
        candidates = Candidates(self.kernel, copy)
        unchanged, refusals = candidates.unchanged, dict[str, str]()
        choices = [unchanged]
        if self.options.allows(COALESCE) and unchanged.sectors.excess:
            try:
                choices.append(self._coalesced(candidates))
                refusals[COALESCE] = ""
            except Unprovable as reason:
                refusals[COALESCE] = str(reason)
        if self.options.allows(DIRECT) and not tree.is_global(copy.nest.destination.source):
            try:
                choices += self._direct(candidates)
                refusals[DIRECT] = ""
            except Unprovable as reason:
                refusals[DIRECT] = str(reason)
        if copy.confined_by and len(choices) == 1 and (copy.nest.load or DIRECT not in refusals):
            cause = f"It cannot be taken out of the statement around it, as {copy.confined_by}"
            refusals = {option: f"{reason}. {cause}" for option, reason in refusals.items()}
        best = choose(choices, partial(self._score, choices))
        proposal = self._proposal(best, unchanged, refusals)
        if best is not unchanged:
            self.conflicts.record(best)
        if not best.plan.annotation or not self._pays_only_if_prefetched(copy):
            yield proposal
            return
        yield replace(proposal, goal=Goal(PIPELINE, frozenset(copy.buffers)))
        ordinary = [choice for choice in choices if not choice.plan.annotation]
        best = choose(ordinary, partial(self._score, ordinary))
        refusals[DIRECT] = _not_prefetched()
        yield replace(self._proposal(best, unchanged, refusals), fallback=1)

    def _proposal(
        self, best: Candidate, unchanged: Candidate, refusals: dict[str, str]
    ) -> Proposal[CopyPlan]:
        plan, verdicts = best.plan, list(self._verdicts(best, unchanged, refusals))
        copy = plan.copy
        return Proposal(
            copy.buffers,
            verdicts,
            None if best is unchanged else plan,
            path=copy.stores[0].path,
            moves=[store.stmt for store in copy.stores] if plan.mapping.is_remapping else (),
            needs_layout=self.conflicts.made_by(best, unchanged),
            subject=copy,
            is_forced=True,
        )

    def _coalesced(self, candidates: Candidates) -> Candidate:
        """Return an ordinary copy that takes fewer sectors, or raise ``Unprovable``."""
        if not self.may_move:
            raise Unprovable(f"the kernel has more than {MAX_COPIES} copies", "too-many-copies")
        remapped, unchanged = candidates.remapped(), candidates.unchanged
        if not _saves_sectors(remapped, unchanged):
            raise Unprovable(
                "no order of its elements takes a fifth fewer sectors", "remap-no-gain"
            )
        if self.conflicts.left_by(remapped).excess > self.conflicts.left_by(unchanged).excess:
            raise Unprovable("it would make bank conflicts that no layout cures", "remap-conflicts")
        return remapped

    def _direct(self, candidates: Candidates) -> list[Candidate]:
        """Return async copies of each size, widest first, and stop at an ideal one."""
        copy, table = candidates.copy, self.kernel.table
        if obstacle := self._kernel_obstacle():
            raise Unprovable(obstacle)
        if use := table.obstacles.get(self.kernel.buffer_at(copy.buffers[0])):
            raise Unprovable(use, "copy-unknown-access")
        if copy.nest.load and table.root(copy.nest.load.source.source) in table.changing:
            raise Unprovable("the kernel may write its source", "copy-source-written")
        if self._pays_only_if_prefetched(copy) and not self._may_be_prefetched(copy):
            raise Unprovable(_not_prefetched())
        assert self.instruction
        found, reason = list[Candidate](), ""
        for size in sorted(self.kernel.memory.direct_sizes, reverse=True):
            try:
                new = candidates.direct(self.instruction, size, self.may_move, self._is_ideal)
            except Unprovable as why_not:
                reason = str(why_not)
                continue
            if not self.options.allows(COALESCE) and not new[0].plan.mapping.is_remapping:
                new = new[:1]  # moving its elements would only coalesce it
            found += new
            if any(map(self._is_ideal, new)):
                break
        if not found:
            raise Unprovable(reason)
        return found

    def _pays_only_if_prefetched(self, copy: Copy) -> bool:
        """Return whether this copy should be async only when it is pipelined.

        Loads under conditions wait for each other, which async copies do not. Without conditions,
        such a copy was as often slower as faster in simulation.
        """
        load, predicates = copy.nest.load, copy.nest.predicates
        if load is None or load.mask is not None or self.options.demands(DIRECT):
            return False
        return all(self.kernel.indices.of(predicate).exact for predicate in predicates)

    def _may_be_prefetched(self, copy: Copy) -> bool:
        fill = copy.stores[0].accesses[0]
        return self.options.allows(PIPELINE) and self.kernel.consuming_loop(fill) is not None

    def _kernel_obstacle(self) -> str:
        if self.instruction is None:
            return refusal("the target has no such instruction", "copy-no-instruction")
        if self.kernel.table.has_async_copies:
            reason = "the kernel has asynchronous copies of its own, which a wait would stall"
            return refusal(reason, "copy-beside-async")
        return ""

    def _is_ideal(self, candidate: Candidate) -> bool:
        return not (
            candidate.sectors.excess
            or self._needs_barrier(candidate)
            or self.conflicts.left_by(candidate).excess
        )

    def _score(self, choices: list[Candidate], choice: Candidate) -> Score:
        """Rank one of some candidates by what the options demand, and then by its time."""
        demands, fewest = self.options.demands, min(each.sectors.actual for each in choices)
        unmet = (
            demands(COALESCE) and FEWER_SECTORS * choice.sectors.actual > fewest,
            demands(DIRECT) and choice.plan.annotation is None,
            demands(BANKS) and self.conflicts.left_by(choice).excess,
        )
        # The other accesses to the buffer count only by what this copy adds to them.
        common = min(self.conflicts.left_by(each).actual for each in choices)
        return Score(unmet=unmet, cycles=self._cycles(choice) - common)

    def _cycles(self, candidate: Candidate) -> float:
        """Return the modelled time of the copy, and of all other accesses to its shared buffer."""
        barriers = candidate.plan.copy.runs if self._needs_barrier(candidate) else 0
        instructions = candidate.accesses * costs.INSTRUCTIONS_PER_ACCESS / self.kernel.warps
        cost = Cost(
            wavefronts=self.conflicts.left_by(candidate).actual,
            sectors=candidate.sectors.actual,
            instructions=instructions * (1 if candidate.plan.annotation else THROUGH_REGISTERS),
            barriers=barriers,
        )
        return sum(cost.busy_cycles(self.kernel.warps)) + cost.barriers * costs.WEIGHTS.barrier

    def _needs_barrier(self, candidate: Candidate) -> bool:
        """Guess whether the planner will add a barrier for a candidate."""
        plan = candidate.plan
        return plan.mapping.is_remapping and not self.kernel.has_barrier_beside(plan.copy.root)

    def _verdicts(
        self, best: Candidate, unchanged: Candidate, refusals: dict[str, str]
    ) -> Iterator[Verdict]:
        if COALESCE in refusals:
            if best.plan.mapping.is_remapping and _saves_sectors(best, unchanged):
                done = "remapped, so that neighbouring threads take neighbouring addresses"
                yield Verdict(COALESCE, True, done)
            elif not _saves_sectors(best, unchanged):
                yield Verdict(COALESCE, False, refusals[COALESCE] or _costs_more())
        if annotation := best.plan.annotation:
            done = f"filled by {self.kernel.memory.direct_copy}, {annotation.size} bytes at a time"
            yield Verdict(DIRECT, True, done)
        elif DIRECT in refusals:
            yield Verdict(DIRECT, False, refusals[DIRECT] or _costs_more())


def _not_prefetched() -> str:
    reason = "it is not prefetched, and its ordinary loads already overlap"
    return refusal(reason, "copy-not-prefetched")


def _costs_more() -> str:
    return refusal("another way to make the copy is cheaper", "copy-costs-more")


def _saves_sectors(candidate: Candidate, unchanged: Candidate) -> bool:
    return candidate.sectors.actual < FEWER_SECTORS * unchanged.sectors.actual


class _Conflicts:
    """Estimates the wavefronts of a copy's buffer, once the buffer has the best layout it may get.

    A layout moves whole accesses, so a wider copy can rule out the cure for narrow reads.
    """

    def __init__(self, kernel: AnalyzedKernel, request: Request, copies: Sequence[Copy]) -> None:
        self.kernel, self.request = kernel, request
        self.by_buffer: dict[int, list[Copy]] = {}
        for copy in copies:
            self.by_buffer.setdefault(copy.buffers[0], []).append(copy)
        self.chosen: dict[Copy, Candidate] = {}
        self.left_by, self._others = cache(self._left_by), cache(self._other_accesses)
        self._phases = cache(lambda candidate: traffic.phases(candidate.requests, kernel.memory))

    def record(self, candidate: Candidate) -> None:
        """Note a choice, which later copies of the same buffer are then judged beside."""
        self.chosen[candidate.plan.copy] = candidate

    def made_by(self, candidate: Candidate, unchanged: Candidate) -> frozenset[int]:
        """Return the buffers in which a remapping makes conflicts that a layout must cure."""
        before, after = (self._phases(each).wavefronts().excess for each in (unchanged, candidate))
        is_worse = candidate.plan.mapping.is_remapping and after > before
        return frozenset(candidate.plan.copy.buffers if is_worse else ())

    def _other_accesses(self, position: int) -> tuple[list[Access], Phases, Phases]:
        """Return the accesses to a buffer that belong to no copy, and their phases.

        The second phases are those without a layout, when a compiler may fuse neighbouring reads.
        """
        kernel = self.kernel
        copied = {store.path for copy in self.by_buffer[position] for store in copy.stores}
        accesses = [a for a in kernel.table.of(kernel.buffer_at(position)) if a.path not in copied]
        phases = kernel.phases_of(accesses)
        if self.request.options.demands(BANKS):
            return accesses, phases, phases
        fused = kernel.compiler.fused(accesses, kernel.memory.widest)
        return accesses, phases, phases if fused == accesses else kernel.phases_of(fused)

    def _left_by(self, candidate: Candidate) -> Count:
        kernel, options, copy = self.kernel, self.request.options, candidate.plan.copy
        position = copy.buffers[0]
        buffer, (others, phases, fused) = kernel.buffer_at(position), self._others(position)
        neighbours = self._neighbours(copy)
        planned = [candidate, *(self.chosen[other] for other in neighbours if other in self.chosen)]
        stores = (s for other in neighbours if other not in self.chosen for s in other.stores)
        unplanned = [a for store in stores for a in store.accesses if a.buffer.same_as(buffer)]
        copied = sum(map(self._phases, planned), kernel.phases_of(unplanned))
        as_it_is = (fused + copied).wavefronts()
        is_remapped = any(each.plan.mapping.is_remapping for each in planned)
        may_lay_out = options.allows(BANKS) or (is_remapped and options.allows(COALESCE))
        if not may_lay_out or not as_it_is.excess:
            return as_it_is
        example = replace(kernel.table.of(buffer)[0], index=tree.ZERO, rows=1, form="plain")
        accesses = [*others, *unplanned, *(replace(example, width=each.width) for each in planned)]
        waves = {
            each.plan.annotation.wave
            for each in planned
            if each.plan.annotation and each.plan.annotation.wave
        }
        problem = kernel.layout_problem(buffer, accesses, phases + copied, waves)
        laid_out = banks.choose(problem, may_grow=position not in self.request.fixed)
        return min(as_it_is, laid_out.wavefronts)

    def _neighbours(self, copy: Copy) -> list[Copy]:
        """Return a few of the other copies of the same buffer: the first and the last ones."""
        copies = self.by_buffer[copy.buffers[0]]
        ends = dict.fromkeys([*copies[: MAX_NEIGHBOURS // 2], *copies[-MAX_NEIGHBOURS // 2 :]])
        return [other for other in ends if other is not copy]
