"""Finds which buffers the barriers separate, and places barriers to separate given pairs."""

from collections.abc import Collection, Hashable, Iterable
from operator import or_

from .bits import Relation, members, relate
from .graph import Graph
from .liveness import Liveness, analyse
from .model import BarrierSite, Ordering

ASSUMED_ITERATIONS = 8

Placement = dict[int, tuple[int, int]]
"""For each site that gets a barrier, an earlier and a later buffer that need it."""

# A state of _Hazards is five sets of buffers in one integer. These are their positions in it.
_TOUCHED, _READ, _WRITTEN, _READ_LAST_ITERATION, _WRITTEN_LAST_ITERATION = range(5)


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


def place(
    graph: Graph, liveness: Liveness, overlaps: Relation, candidates: Collection[int]
) -> Placement:
    """Choose a subset of ``candidates`` whose barriers separate all overlapping buffers.

    A barrier must lie between any use of a buffer in ``overlaps[i]`` and a later use of buffer
    ``i``. The caller ensures that barriers at all of the candidates would achieve that.

    The choice is greedy: start with every candidate, and drop each that is not needed. The most
    deeply nested are tried first, which moves barriers out of loops. Among those the earliest are
    tried first, because one late barrier can serve many pairs.
    """
    if not any(overlaps) and not graph.unguarded:
        return {}
    flow = _Hazards(graph, liveness, overlaps, _stops(graph, candidates))
    placed: Placement = {}
    for site in sorted(candidates, key=lambda site: (-graph.depths[site], site)):
        if pair := flow.try_without(site):
            placed[site] = pair
    return dict(sorted(placed.items()))


def order(ordering: Ordering) -> list[Hashable]:
    """Return the sites at which to synchronise, so that every pair of an ordering is separated."""
    graph, earlier = Graph(ordering.kernel), [0] * ordering.count
    for first, second in ordering.pairs:
        earlier[second] |= 1 << first
    placed = place(graph, analyse(graph), earlier, sites(graph))
    points = (graph.points[index] for index in placed)
    return [point.site for point in points if isinstance(point, BarrierSite)]


def _stops(graph: Graph, added: Collection[int]) -> set[int]:
    """Return the points that have a barrier, whether the kernel's own or an added one."""
    return {*added, *graph.barriers}


class _Hazards:
    """Tracks the accesses since the last barrier at each point, as barriers are dropped.

    A state holds five sets of buffers: those touched, read and written, and those read and written
    before an unguarded back edge.
    """

    def __init__(
        self, graph: Graph, liveness: Liveness, overlaps: Relation, stops: set[int]
    ) -> None:
        self.graph, self.overlaps, self.stops = graph, overlaps, stops
        n = graph.buffer_count
        points = list(zip(liveness.landed, graph.reads, graph.writes, strict=True))
        generated, conflicting = {}, {}
        for point in set(points):  # most points repeat, so each distinct one is computed once
            landed, reads, writes = point
            overlapping = 0
            for buffer in members(reads | writes):
                overlapping |= overlaps[buffer]
            generated[point] = (
                (reads | writes | landed) << _TOUCHED * n
                | reads << _READ * n
                | (writes | landed) << _WRITTEN * n
            )
            conflicting[point] = (
                overlapping << _TOUCHED * n
                | writes << _READ_LAST_ITERATION * n
                | (reads | writes) << _WRITTEN_LAST_ITERATION * n
            )
        # For each point: the bits that it adds to a state, and the bits that it would race with.
        self.generated = [generated[point] for point in points]
        self.conflicting = [conflicting[point] for point in points]
        self.arriving = graph.solve(self._transfer)

    def try_without(self, site: int) -> tuple[int, int] | None:
        """Drop the barrier at ``site``, or keep it and return a pair that needs it."""
        self.stops.remove(site)
        grown: dict[int, int] = {}
        work = [site]
        while work:
            point = work.pop()
            leaving = self._transfer(point, grown.get(point, self.arriving[point]))
            for following in self.graph.successors[point]:
                known = grown.get(following, self.arriving[following])
                if hazards := leaving & ~known & self.conflicting[following]:
                    self.stops.add(site)
                    return self._pair(hazards, following)
                if leaving & ~known:
                    grown[following] = known | leaving
                    work.append(following)
        for point, state in grown.items():
            self.arriving[point] = state
        return None

    def _transfer(self, index: int, state: int) -> int:
        """Return the state after a point, given the state before it."""
        if index in self.stops:
            return 0
        if index in self.graph.unguarded:
            n = self.graph.buffer_count
            # Copy the two adjacent sets, read and written, to those of the last iteration.
            read_and_written = (state >> _READ * n) & ((1 << 2 * n) - 1)
            return state | read_and_written << _READ_LAST_ITERATION * n
        return state | self.generated[index]

    def _pair(self, hazards: int, point: int) -> tuple[int, int]:
        """Return the earlier and the later buffer of the first hazard at a point."""
        kind, earlier = divmod(next(members(hazards)), self.graph.buffer_count)
        if kind != _TOUCHED:  # the buffer races with itself across a back edge
            return earlier, earlier
        accessed = members(self.graph.accessed[point])
        return earlier, next(later for later in accessed if self.overlaps[later] >> earlier & 1)
