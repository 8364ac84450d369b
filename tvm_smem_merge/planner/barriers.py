"""Which pairs of buffers the barriers separate, and the cheapest that separate given pairs."""

from collections.abc import Collection, Hashable, Iterable
from operator import or_

from .bits import Relation, members, relate
from .graph import Graph
from .liveness import Liveness, analyse
from .model import BarrierSite, Ordering

ASSUMED_ITERATIONS = 8

Placement = dict[int, tuple[int, int]]
"""For each site that gets a barrier, an earlier and a later buffer that need it."""


def sites(graph: Graph) -> list[int]:
    return [index for index, point in enumerate(graph.points) if isinstance(point, BarrierSite)]


def cost(graph: Graph, added: Iterable[int]) -> int:
    """Return how many times the barriers run, by a guess."""
    return sum(ASSUMED_ITERATIONS ** graph.depths[site] for site in added)


def unsynchronised(graph: Graph, liveness: Liveness, added: Collection[int]) -> Relation:
    """Return the pairs that some path joins with no barrier, given barriers at ``added``."""
    stops, touched = _stops(graph, added), list(map(or_, graph.accessed, liveness.landed))
    unsynced = graph.solve(lambda point, state: 0 if point in stops else state | touched[point])
    return relate(graph.buffer_count, zip(unsynced, graph.accessed, strict=True))


def place(
    graph: Graph, liveness: Liveness, overlaps: Relation, candidates: Collection[int]
) -> Placement:
    """Choose barriers among ``candidates``, which together must separate all ``overlaps``.

    A use of buffer ``i`` must follow a barrier after any use of one of ``overlaps[i]``.

    Start with all of them, and drop each that can be spared: the most deeply nested first, so
    that barriers leave loops, and the earliest first, so that a late one serves many pairs.
    """
    if not any(overlaps) and not graph.unguarded:
        return {}
    flow = _Hazards(graph, liveness, overlaps, _stops(graph, candidates))
    in_turn = sorted(candidates, key=lambda site: (-graph.depths[site], site))
    return dict(sorted((site, pair) for site in in_turn if (pair := flow.try_without(site))))


def order(ordering: Ordering) -> list[Hashable]:
    """Return the sites that an ordering needs."""
    graph, earlier = Graph(ordering.kernel), [0] * ordering.count
    for first, second in ordering.pairs:
        earlier[second] |= 1 << first
    placed = place(graph, analyse(graph), earlier, sites(graph))
    points = (graph.points[index] for index in placed)
    return [point.site for point in points if isinstance(point, BarrierSite)]


def _stops(graph: Graph, added: Collection[int]) -> set[int]:
    return {*added, *graph.barriers}


class _Hazards:
    """The accesses since the last barrier, kept up to date as barriers are dropped.

    A state holds five sets side by side: the buffers touched, read and written, and those read
    and written before an unguarded back edge.
    """

    def __init__(
        self, graph: Graph, liveness: Liveness, overlaps: Relation, stops: set[int]
    ) -> None:
        self.graph, self.overlaps, self.stops = graph, overlaps, stops
        n = graph.buffer_count
        points = list(zip(liveness.landed, graph.reads, graph.writes, strict=True))
        made, feared = {}, {}
        for point in set(points):  # few of them differ
            (landed, reads, writes), beneath = point, 0
            for buffer in members(reads | writes):
                beneath |= overlaps[buffer]
            made[point] = reads | writes | landed | reads << n | (writes | landed) << 2 * n
            feared[point] = beneath | writes << 3 * n | (reads | writes) << 4 * n
        self.made, self.feared = [made[each] for each in points], [feared[each] for each in points]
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
                if hazards := leaving & ~known & self.feared[following]:
                    self.stops.add(site)
                    return self._pair(hazards, following)
                if leaving & ~known:
                    grown[following] = known | leaving
                    work.append(following)
        for point, state in grown.items():
            self.arriving[point] = state
        return None

    def _transfer(self, index: int, state: int) -> int:
        if index in self.stops:
            return 0
        if index in self.graph.unguarded:
            n = self.graph.buffer_count
            return state | (state >> n & (1 << 2 * n) - 1) << 3 * n
        return state | self.made[index]

    def _pair(self, hazards: int, point: int) -> tuple[int, int]:
        across_back_edge, earlier = divmod(next(members(hazards)), self.graph.buffer_count)
        if across_back_edge:
            return earlier, earlier
        accessed = members(self.graph.accessed[point])
        return earlier, next(later for later in accessed if self.overlaps[later] >> earlier & 1)
