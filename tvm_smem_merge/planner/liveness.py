"""When each buffer needs its bytes, and so which buffers can never share them."""

from dataclasses import dataclass
from operator import or_

from .bits import Relation, mask_of, relate
from .graph import BackEdge, Graph
from .model import Buffer, Commit, Kill, Wait


@dataclass(frozen=True)
class Liveness:
    """Sets of buffers at each point of a graph.

    ``in_flight``: the target of a copy. ``landed``: a copy into it is completed here.
    ``held``: written earlier and read later.
    """

    in_flight: list[int]
    landed: list[int]
    held: list[int]


def analyse(graph: Graph, across_iterations: bool = True) -> Liveness:
    """Work out liveness. ``across_iterations=False`` is unsound, and serves only to explain."""
    kept = [
        ~(1 << point.buffer) if isinstance(point, Kill)
        else 0 if isinstance(point, BackEdge) and not across_iterations
        else -1
        for point in graph.points
    ]  # fmt: skip
    written = graph.solve(lambda point, state: state & kept[point] | graph.writes[point])
    read = graph.solve(lambda point, state: state & kept[point] | graph.reads[point], backward=True)
    return Liveness(*_copies(graph), [w & r for w, r in zip(written, read, strict=True)])


def interference(buffers: tuple[Buffer, ...], graph: Graph, liveness: Liveness) -> Relation:
    """Return the pairs that may not share, however many barriers are added."""
    everything = (1 << len(buffers)) - 1
    occupied = map(or_, graph.accessed, map(or_, liveness.in_flight, liveness.held))
    pairs = list(zip(graph.accessed, occupied, strict=True))
    pairs.append((mask_of(i for i, buffer in enumerate(buffers) if buffer.pinned), everything))
    for group in {buffer.group for buffer in buffers}:
        inside = mask_of(i for i, buffer in enumerate(buffers) if buffer.group == group)
        pairs.append((inside, everything & ~inside))
    return relate(len(buffers), pairs)


def _copies(graph: Graph) -> tuple[list[int], list[int]]:
    """Return those in flight and those that land. There is a set for each age in commits."""
    if not any(graph.copies):
        return graph.copies, graph.copies
    width = graph.buffer_count
    # No wait tells apart ages beyond its count, so they are kept as one.
    oldest = 1 + max((p.in_flight for p in graph.points if isinstance(p, Wait)), default=0)

    def up_to(age: int) -> int:
        return (1 << width * (age + 1)) - 1

    def transfer(index: int, ages: int) -> int:
        point = graph.points[index]
        if isinstance(point, Commit):
            return (ages << width) & up_to(oldest) | ages & ~up_to(oldest - 1)
        if isinstance(point, Wait):
            return ages & up_to(point.in_flight)
        return ages | graph.copies[index]

    def of_any_age(ages: int) -> int:
        buffers = 0
        while ages:
            buffers, ages = buffers | ages & up_to(0), ages >> width
        return buffers

    arriving = graph.solve(transfer)
    landed = [
        of_any_age(ages & ~up_to(point.in_flight)) if isinstance(point, Wait) else 0
        for point, ages in zip(graph.points, arriving, strict=True)
    ]
    return [of_any_age(ages) for ages in arriving], landed
