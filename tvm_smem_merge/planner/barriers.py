"""Finds what the barriers separate, and places those that hazards and the reuse of bytes need."""

from collections.abc import Collection, Hashable, Iterable
from operator import or_

from .bits import Relation, members, relate
from .graph import Graph
from .hazards import HazardFlow
from .liveness import Liveness, analyse
from .model import AddedBarrier, BarrierSite, Hazard, Kernel, Ordering

ASSUMED_ITERATIONS = 8

Placement = dict[int, AddedBarrier]
"""The barriers that are added, by their points."""


def sites(graph: Graph) -> list[int]:
    """Return the points at which a barrier may be added."""
    return [index for index, point in enumerate(graph.points) if isinstance(point, BarrierSite)]


def cost(graph: Graph, added: Iterable[int]) -> int:
    """Estimate how many times the barriers run, assuming a fixed trip count for every loop."""
    return sum(ASSUMED_ITERATIONS ** graph.depths[site] for site in added)


def unsynchronised(graph: Graph, liveness: Liveness, added: Collection[int]) -> Relation:
    """Return the pairs that some path joins with no barrier, given barriers at ``added``."""
    stops, touched = _stops(graph, added), list(map(or_, graph.accessed, liveness.landed))
    unsynced = graph.solve(lambda point, state: 0 if point in stops else state | touched[point])
    return relate(graph.buffer_count, zip(unsynced, graph.accessed, strict=True))


def split_by_order(kernel: Kernel) -> tuple[list[Hazard], list[Hazard]]:
    """Return the hazards that barriers at the kernel's sites can order, and those they cannot."""
    graph = Graph(kernel)
    stops, flow = _stops(graph, sites(graph)), HazardFlow(graph)
    arriving = graph.solve(lambda point, state: 0 if point in stops else flow.after(point, state))
    orderable, others = [], []
    for hazard in kernel.hazards:
        unordered = flow.earlier_uses(hazard, arriving[flow.points[hazard.later]])
        if unordered:
            others.append(hazard._replace(earlier=unordered))
        if unordered != hazard.earlier:
            orderable.append(hazard._replace(earlier=hazard.earlier & ~unordered))
    return orderable, others


def place(
    graph: Graph, liveness: Liveness, overlaps: Relation, candidates: Collection[int]
) -> Placement:
    """Choose a subset of ``candidates`` whose barriers order all hazards and all reuse of bytes.

    A barrier must lie between any use of a buffer in ``overlaps[i]`` and a later use of buffer
    ``i``. The caller ensures that barriers at all of the candidates would achieve that.

    The choice is greedy: start with every candidate, and drop each that is not needed. The most
    deeply nested are tried first, which moves barriers out of loops. Among those the earliest are
    tried first, because one late barrier can serve many pairs. Preferred sites come last.
    """
    if not any(overlaps) and not graph.hazards:
        return {}
    flow = _Unordered(graph, liveness, overlaps, _stops(graph, candidates))
    placed: Placement = {}
    preferred = {site for site in candidates if getattr(graph.points[site], "is_preferred", False)}
    for site in sorted(candidates, key=lambda at: (-graph.depths[at], at in preferred, at)):
        if barrier := flow.try_without(site):
            placed[site] = barrier
    return dict(sorted(placed.items()))


def everywhere(kernel: Kernel) -> tuple[AddedBarrier, ...]:
    """Return a barrier for every site, each in the name of the buffer that is accessed next."""
    graph, buffer, added = Graph(kernel), 0, []
    for point, accessed in zip(graph.points[::-1], graph.accessed[::-1], strict=True):
        buffer = next(members(accessed), buffer)
        if isinstance(point, BarrierSite):
            added.append(AddedBarrier(point.site, buffer, buffer))
    return tuple(added[::-1])


def order(ordering: Ordering) -> list[Hashable]:
    """Return the sites at which to synchronise, so that every pair of an ordering is separated."""
    graph, earlier = Graph(ordering.kernel), [0] * ordering.count
    for first, second in ordering.pairs:
        earlier[second] |= 1 << first
    return [each.site for each in place(graph, analyse(graph), earlier, sites(graph)).values()]


def _stops(graph: Graph, added: Collection[int]) -> set[int]:
    """Return the points that have a barrier, whether the kernel's own or an added one."""
    return {*added, *graph.barriers}


class _Unordered:
    """Tracks the accesses since the last barrier at each point, as barriers are dropped.

    The low bits of a state are the buffers that were touched. The others are a state of
    ``HazardFlow``, which follows the single uses that take part in a hazard.
    """

    def __init__(
        self, graph: Graph, liveness: Liveness, overlaps: Relation, stops: set[int]
    ) -> None:
        self.graph, self.overlaps, self.stops = graph, overlaps, stops
        self.touched = list(map(or_, graph.accessed, liveness.landed))
        self.flow = HazardFlow(graph, first_bit=graph.buffer_count)
        # Most points repeat, so each distinct set of buffers is looked at once.
        overlapping = dict.fromkeys(graph.accessed, 0)
        for accessed in overlapping:
            for buffer in members(accessed):
                overlapping[accessed] |= overlaps[buffer]
        self.conflicting = [overlapping[accessed] for accessed in graph.accessed]
        for hazard in graph.hazards:
            self.conflicting[self.flow.points[hazard.later]] |= self.flow.bits_of(hazard)
        self.arriving = graph.solve(self._transfer)

    def try_without(self, site: int) -> AddedBarrier | None:
        """Drop the barrier at ``site``, or keep it and return it with a reason."""
        self.stops.remove(site)
        grown: dict[int, int] = {}
        work = [site]
        while work:
            point = work.pop()
            leaving = self._transfer(point, grown.get(point, self.arriving[point]))
            for following in self.graph.successors[point]:
                known = grown.get(following, self.arriving[following])
                if races := leaving & ~known & self.conflicting[following]:
                    self.stops.add(site)
                    return self._barrier(site, races, following)
                if leaving & ~known:
                    grown[following] = known | leaving
                    work.append(following)
        for point, state in grown.items():
            self.arriving[point] = state
        return None

    def _transfer(self, index: int, state: int) -> int:
        """Return the state after a point, given the state before it."""
        return 0 if index in self.stops else self.flow.after(index, state | self.touched[index])

    def _barrier(self, site: int, races: int, point: int) -> AddedBarrier:
        """Return the barrier at ``site``, given the bits of a state that race at ``point``.

        A hazard is preferred as its reason, because that holds wherever the buffers lie.
        """
        place = self.graph.points[site]
        assert isinstance(place, BarrierSite)
        for hazard in self.flow.ending_at.get(point, ()):
            if uses := self.flow.earlier_uses(hazard, races):
                latest = hazard._replace(earlier=1 << uses.bit_length() - 1)
                return AddedBarrier(place.site, hazard.buffer, hazard.buffer, latest)
        earlier, accessed = next(members(races)), members(self.graph.accessed[point])
        later = next(buffer for buffer in accessed if self.overlaps[buffer] >> earlier & 1)
        return AddedBarrier(place.site, earlier, later)
