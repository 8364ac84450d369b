"""Computes when each buffer is live, and from that which buffers can never share bytes."""

from dataclasses import dataclass
from operator import or_

from .bits import Relation, mask_of, relate
from .graph import BackEdge, Graph
from .model import Buffer, Commit, Kill, Node, Wait


@dataclass(frozen=True)
class Liveness:
    """Three sets of buffers for each point of a graph.

    - ``in_flight``: an asynchronous copy into the buffer may be running.
    - ``landed``: this point is a wait that completes a copy into the buffer.
    - ``held``: the buffer was written earlier and is read later, with no kill between.
    """

    in_flight: list[int]
    landed: list[int]
    held: list[int]


def analyse(graph: Graph, across_iterations: bool = True) -> Liveness:
    """Compute liveness.

    ``across_iterations=False`` ignores the values that loops carry. That is unsound, and is only
    for explaining a plan.
    """
    kept = [_surviving(point, across_iterations) for point in graph.points]
    written = graph.solve(lambda point, state: state & kept[point] | graph.writes[point])
    read = graph.solve(lambda point, state: state & kept[point] | graph.reads[point], backward=True)
    in_flight, landed = _copies(graph)
    return Liveness(in_flight, landed, [w & r for w, r in zip(written, read, strict=True)])


def _surviving(point: Node | BackEdge, across_iterations: bool) -> int:
    """Return the set of buffers whose contents survive a point."""
    if isinstance(point, Kill):
        return ~(1 << point.buffer)
    if isinstance(point, BackEdge) and not across_iterations:
        return 0
    return ~0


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
    """Return, for each point, the buffers with a copy in flight and those whose copy lands there.

    A copy's age is the number of commits since it began. The data-flow state packs one set of
    buffers for each age into an integer, with the youngest in the lowest bits.
    """
    if not any(graph.copies):
        return graph.copies, graph.copies
    width = graph.buffer_count
    # Every wait treats the ages above the largest wait count alike, so those share one set.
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
