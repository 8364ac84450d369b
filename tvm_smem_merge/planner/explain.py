"""Explains a plan for the report: when each buffer is live, and why pairs cannot share."""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate, combinations, groupby
from operator import or_

from . import barriers, liveness
from .bits import members
from .graph import BackEdge, Graph
from .model import Barrier, BarrierSite, Buffer, Kernel, Plan, Use

Span = tuple[int, int]
"""A first and a last step. A step is a barrier, or a run of accesses to the same buffers."""


@dataclass(frozen=True)
class Explanation:
    """A plan as a timeline of ``steps`` steps.

    ``live`` has the spans of each buffer. For each pair that cannot share bytes, ``apart`` has the
    reason and the buffer that causes it. For each added barrier, ``neighbours`` has the nearest
    use of its earlier buffer before it, and of its later buffer after it.
    """

    steps: int
    live: list[list[Span]]
    loops: list[Span]
    own_barriers: list[int]
    added_barriers: list[int]
    neighbours: list[tuple[Use, Use]]
    apart: dict[tuple[int, int], tuple[str, int]]


def explain(kernel: Kernel, plan: Plan) -> Explanation:
    """Return the explanation of a plan, by analysing its kernel again."""
    graph = Graph(kernel)
    lifetimes, points = liveness.analyse(graph), graph.points
    sites = {barrier.site for barrier in plan.barriers}
    existing = [i for i, point in enumerate(points) if isinstance(point, Barrier)]
    added = [i for i, p in enumerate(points) if isinstance(p, BarrierSite) and p.site in sites]
    shown = sorted(
        {*existing, *added, *(i for i, accessed in enumerate(graph.accessed) if accessed)}
    )
    is_shown = set(shown)
    steps_before = [0, *accumulate(int(i in is_shown) for i in range(len(points)))]
    occupied = [graph.accessed[i] | lifetimes.in_flight[i] | lifetimes.held[i] for i in shown]
    loops = [
        (steps_before[point.head], steps_before[i] - 1)
        for i, point in enumerate(points)
        if isinstance(point, BackEdge) and steps_before[point.head] < steps_before[i]
    ]
    return Explanation(
        len(shown),
        [_spans([mask >> i & 1 for mask in occupied]) for i in range(len(kernel.buffers))],
        sorted(loops, key=lambda span: (span[0], -span[1])),
        [steps_before[i] for i in existing],
        [steps_before[i] for i in added],
        [
            (
                _nearest(graph, graph.predecessors, point, barrier.earlier, {*existing, *added}),
                _nearest(graph, graph.successors, point, barrier.later, {*existing, *added}),
            )
            for point, barrier in zip(added, plan.barriers, strict=True)
        ],
        _reasons(kernel.buffers, graph, lifetimes),
    )


def _nearest(graph: Graph, edges: list[list[int]], start: int, buffer: int, stops: set[int]) -> Use:
    """Return the use of a buffer that is nearest to a point, past as few barriers as can be.

    Only an async copy lies behind a barrier, as it lands after its use.
    """
    queue, behind_barriers, seen = deque([start]), deque[int](), {start}
    while queue or behind_barriers:
        point = (queue or behind_barriers).popleft()
        if isinstance(use := graph.points[point], Use) and graph.accessed[point] >> buffer & 1:
            return use
        for following in edges[point]:
            if following not in seen:
                seen.add(following)
                (behind_barriers if following in stops else queue).append(following)
    return Use()


def _spans(is_live: list[int]) -> list[Span]:
    """Return the first and last step of each run of live steps."""
    runs = (list(run) for live, run in groupby(range(len(is_live)), is_live.__getitem__) if live)
    return [(run[0], run[-1]) for run in runs]


def _reasons(
    buffers: tuple[Buffer, ...], graph: Graph, lifetimes: liveness.Liveness
) -> dict[tuple[int, int], tuple[str, int]]:
    """Return why each pair that cannot share is kept apart, and which buffer causes it.

    Reasons are tried from the most basic on, and the first one is kept, because removing only a
    later one would not let the pair share.
    """
    reasons: dict[tuple[int, int], tuple[str, int]] = {}

    def note(reason: str, culprit: int, other: int) -> None:
        if culprit != other and buffers[culprit].size and buffers[other].size:
            reasons.setdefault((min(culprit, other), max(culprit, other)), (reason, culprit))

    held_within = liveness.analyse(graph, across_iterations=False).held
    within_an_iteration = list(map(or_, graph.accessed, held_within))
    for reason, occupants in (
        ("live-together", within_an_iteration),
        ("copy-in-flight", lifetimes.in_flight),
        ("carried", lifetimes.held),
    ):
        for accessed, occupying in sorted(set(zip(graph.accessed, occupants, strict=True))):
            for other in members(accessed):
                for culprit in members(occupying):
                    note(reason, culprit, other)
    unsynchronised = barriers.unsynchronised(graph, lifetimes, barriers.sites(graph))
    for a, b in combinations(range(len(buffers)), 2):
        if buffers[a].pinned:
            note("pinned", a, b)
        elif buffers[b].pinned:
            note("pinned", b, a)
        elif buffers[a].group != buffers[b].group:
            note("other-pool", a, b)
        elif unsynchronised[a] >> b & 1:
            note("no-place-for-barrier", a, b)
    return dict(sorted(reasons.items()))
