"""The planner's driver, which trades the pool's size against the cost of barriers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, islice
from operator import or_

from . import barriers, liveness, packing, proxies
from .bits import members
from .graph import Graph
from .model import Kernel, Plan
from .packing import Packing

SEARCH_STEPS = 60_000
TRIAL_STEPS = 300
# Each trial passes over the graph and packs again, so large kernels get fewer.
TRIAL_WORK = 20_000
MAX_TRIALS = 48


def plan(kernel: Kernel, tolerated: Callable[[int], int]) -> Plan:
    """Return a plan with a small pool and cheap barriers.

    The smallest pool is found first. ``tolerated`` maps its size to the largest acceptable size,
    and the plan with the cheapest barriers that is found within that size is returned.
    """
    planner = _Planner(kernel)
    smallest = planner.smallest()
    best = planner.spare_barriers(smallest, tolerated(smallest.packing.size))
    bound, peak = smallest.packing.lower_bound, smallest.packing.peak
    return replace(planner.finish(best), lower_bound=bound, peak=peak)


def plan_without_reuse(kernel: Kernel) -> Plan:
    """Return a plan in which no buffers share bytes, so its barriers only order hazards."""
    planner = _Planner(kernel)
    alone = planner.with_barriers(packing.side_by_side(kernel.buffers), planner.sites)
    return planner.finish(alone, reuse=False)


def sizer(kernel: Kernel) -> Callable[[Sequence[int]], int]:
    """Return a function that quickly estimates the pool's size, given each buffer's extra bytes."""
    apart = _Planner(kernel).always_apart

    def size(growth: Sequence[int]) -> int:
        pairs = zip(kernel.buffers, growth, strict=True)
        return packing.pack([replace(b, size=b.size + n) for b, n in pairs], apart, 0).size

    return size


@dataclass(frozen=True)
class _Candidate:
    packing: Packing
    barriers: barriers.Placement
    cost: int


class _Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.buffers = kernel, kernel.buffers
        self.graph = Graph(kernel)
        self.sites = barriers.sites(self.graph)
        self.liveness = liveness.analyse(self.graph)
        self.interference = liveness.interference(self.buffers, self.graph, self.liveness)

    @cached_property
    def always_apart(self) -> list[int]:
        """The pairs that cannot share even with a barrier at every site."""
        return self.apart(self.sites)

    def apart(self, added: Collection[int]) -> list[int]:
        """Return the pairs that cannot share if barriers are added only at ``added``."""
        unsynchronised = barriers.unsynchronised(self.graph, self.liveness, added)
        return [*map(or_, self.interference, unsynchronised)]

    def with_barriers(self, layout: Packing, sites: Collection[int]) -> _Candidate:
        """Return a packing with the barriers that it needs, chosen among ``sites``."""
        overlaps = packing.overlaps(self.buffers, layout.offsets)
        placed = barriers.place(self.graph, self.liveness, overlaps, sites)
        return _Candidate(layout, placed, barriers.cost(self.graph, placed))

    def smallest(self) -> _Candidate:
        """Return the smallest packing found when a barrier may go at every site."""
        # With more buffers a step is slower, and the search less likely to pay.
        steps = SEARCH_STEPS * 20**2 // max(len(self.buffers), 20) ** 2
        return self.with_barriers(packing.pack(self.buffers, self.always_apart, steps), self.sites)

    def spare_barriers(self, best: _Candidate, at_most: int) -> _Candidate:
        """Repack with other sets of barriers, and return the cheapest within ``at_most`` bytes."""
        if not best.barriers:
            return best
        graph, count = self.graph, len(self.buffers)
        needed_anyway = barriers.place(graph, self.liveness, [0] * count, self.sites).keys()
        trials = min(MAX_TRIALS, 2 + TRIAL_WORK // (len(graph.points) + count * count))
        tried: set[frozenset[int]] = set()

        def attempt(sites: Collection[int]) -> None:
            nonlocal best
            allowed = frozenset({*sites, *needed_anyway})
            if allowed in tried or len(tried) >= trials:
                return
            tried.add(allowed)
            layout = packing.pack(self.buffers, self.apart(allowed), TRIAL_STEPS, at_most)
            if layout.size <= at_most:
                candidates = (
                    best,
                    self.with_barriers(layout, allowed),
                    self.with_barriers(layout, self.sites),
                )
                best = min(
                    candidates, key=lambda candidate: (candidate.cost, candidate.packing.size)
                )

        attempt(())
        for site in sorted(best.barriers, key=lambda site: -graph.depths[site]):
            attempt(best.barriers.keys() - {site})
        if best.cost > 1:
            # Another layout may need other barriers: try small sets of all that could be of use.
            may_share = [~mask & (1 << count) - 1 for mask in self.always_apart]
            may_share = [mask & ~(1 << i) for i, mask in enumerate(may_share)]
            serving = barriers.place(graph, self.liveness, may_share, self.sites)
            useful = sorted({*serving, *best.barriers})
            subsets = (s for size in range(1, 5) for s in combinations(useful, size))
            for subset in sorted(islice(subsets, 500), key=lambda s: barriers.cost(graph, s)):
                if barriers.cost(graph, subset) < best.cost:
                    attempt(subset)
        return best

    def finish(self, candidate: _Candidate, reuse: bool = True) -> Plan:
        """Turn a candidate into a plan, adding the order of symbolic buffers and proxy fences."""
        layout, count = candidate.packing, len(self.buffers)
        above = None
        if self.kernel.symbolic:
            apart = self.apart(candidate.barriers) if reuse else [(1 << count) - 1] * count
            ranks = [(offset, self.buffers[i].size, i) for i, offset in enumerate(layout.offsets)]
            above = tuple(
                tuple(j for j in members(apart[i]) if ranks[j] < ranks[i]) for i in range(count)
            )
        added = tuple(candidate.barriers.values())
        plan = Plan(layout.offsets, layout.size, added, layout.lower_bound, layout.peak, above)
        needed = proxies.ordering(self.kernel, plan)
        return replace(plan, fences=tuple(barriers.order(needed))) if needed else plan
