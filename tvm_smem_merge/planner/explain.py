"""A plan in terms that users can follow: when buffers live, and why pairs cannot share."""

from dataclasses import dataclass
from itertools import accumulate, combinations, groupby
from operator import or_

from . import barriers, liveness
from .bits import members
from .graph import BackEdge, Graph
from .model import Barrier, BarrierSite, Buffer, Kernel, Plan

Span = tuple[int, int]
"""A first and a last step. A step is a barrier, or a run of like accesses."""


@dataclass(frozen=True)
class Explanation:
    """``apart`` has, for each pair that cannot share, a reason and the buffer it is about."""

    steps: int
    live: list[list[Span]]
    loops: list[Span]
    own_barriers: list[int]
    added_barriers: list[int]
    apart: dict[tuple[int, int], tuple[str, int]]


def explain(kernel: Kernel, plan: Plan) -> Explanation:
    """Work a plan's reasons out again from its kernel."""
    graph = Graph(kernel)
    life, points = liveness.analyse(graph), graph.points
    sites = {barrier.site for barrier in plan.barriers}
    own = [i for i, point in enumerate(points) if isinstance(point, Barrier)]
    added = [i for i, p in enumerate(points) if isinstance(p, BarrierSite) and p.site in sites]
    shown = sorted({*own, *added, *(i for i, accessed in enumerate(graph.accessed) if accessed)})
    is_shown = set(shown)
    steps_before = [0, *accumulate(int(i in is_shown) for i in range(len(points)))]
    occupied = [graph.accessed[i] | life.in_flight[i] | life.held[i] for i in shown]
    loops = [
        (steps_before[point.head], steps_before[i] - 1)
        for i, point in enumerate(points)
        if isinstance(point, BackEdge) and steps_before[point.head] < steps_before[i]
    ]
    return Explanation(
        len(shown),
        [_spans([mask >> i & 1 for mask in occupied]) for i in range(len(kernel.buffers))],
        sorted(loops, key=lambda span: (span[0], -span[1])),
        [steps_before[i] for i in own],
        [steps_before[i] for i in added],
        _reasons(kernel.buffers, graph, life),
    )


def _spans(is_live: list[int]) -> list[Span]:
    runs = (list(run) for live, run in groupby(range(len(is_live)), is_live.__getitem__) if live)
    return [(run[0], run[-1]) for run in runs]


def _reasons(
    buffers: tuple[Buffer, ...], graph: Graph, life: liveness.Liveness
) -> dict[tuple[int, int], tuple[str, int]]:
    """The first reason found is the most basic: mending a later one alone would not help."""
    found: dict[tuple[int, int], tuple[str, int]] = {}

    def note(reason: str, culprit: int, other: int) -> None:
        if culprit != other and buffers[culprit].size and buffers[other].size:
            found.setdefault((min(culprit, other), max(culprit, other)), (reason, culprit))

    held_within = liveness.analyse(graph, across_iterations=False).held
    within_an_iteration = list(map(or_, graph.accessed, held_within))
    for reason, occupants in (
        ("live-together", within_an_iteration),
        ("copy-in-flight", life.in_flight),
        ("carried", life.held),
    ):
        for accessed, occupying in sorted(set(zip(graph.accessed, occupants, strict=True))):
            for other in members(accessed):
                for culprit in members(occupying):
                    note(reason, culprit, other)
    unsynchronised = barriers.unsynchronised(graph, life, barriers.sites(graph))
    for a, b in combinations(range(len(buffers)), 2):
        if buffers[a].pinned or buffers[b].pinned:
            note("pinned", *((a, b) if buffers[a].pinned else (b, a)))
        elif buffers[a].group != buffers[b].group:
            note("other-pool", a, b)
        elif unsynchronised[a] >> b & 1:
            note("no-place-for-barrier", a, b)
    return dict(sorted(found.items()))
