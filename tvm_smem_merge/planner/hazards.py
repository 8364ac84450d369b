"""Follows single uses along the paths that have no barrier, for hazards within a buffer.

``unseparated`` finds the pairs of uses that such a path joins, of which ``analysis/hazards/`` keeps
those whose bytes and threads may conflict. ``HazardFlow`` then lets barriers be placed for them.
Uses are numbered from 1, and a set of them is the bits of an integer.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .graph import BackEdge, Graph
from .model import Barrier, Body, Branch, Exit, Hazard, Loop, Use, WarpBarrier

_ENTRY = 1
"""In a set of uses, the start of the innermost loop's iteration."""


class Unseparated(NamedTuple):
    """Two sets of uses, where a path with no barrier leads from each earlier to each later one.

    ``depth`` and ``distance`` say in which iterations, as for a ``Hazard``.
    """

    earlier: int
    later: int
    depth: int
    distance: int


def unseparated(body: Body, counts: Callable[[WarpBarrier], bool]) -> list[Unseparated]:
    """Return the uses that no barrier separates, in program order.

    A barrier of each warp separates them if it ``counts``. Each loop is walked once.
    """
    walk = _Walk(counts)
    walk.body(body, 0, _Iteration(0))
    return walk.found


@dataclass
class _Iteration:
    """The uses that the start of a loop's iteration reaches, and those that reach its jumps."""

    depth: int
    first: int = 0
    at_break: int = 0
    at_continue: int = 0


class _Walk:
    """Walks a kernel in program order. ``recent`` is the set of uses since the last barrier."""

    def __init__(self, counts: Callable[[WarpBarrier], bool]) -> None:
        self.counts, self.found = counts, list[Unseparated]()

    def body(self, body: Body, recent: int, iteration: _Iteration) -> int:
        # A barrier that only some threads reach says nothing about accesses outside its block.
        from_outside, hidden = recent, 0
        for node in body:
            if isinstance(node, Use):
                recent = self._use(node, recent, iteration)
            elif isinstance(node, Barrier):
                recent = 0
            elif isinstance(node, Loop):
                recent = self._loop(node, recent, iteration)
            elif isinstance(node, Branch):
                after_then = self.body(node.then, recent, iteration)
                if node.uniform:
                    recent = after_then | self.body(node.otherwise, recent, iteration)
                else:
                    recent |= after_then
                    recent |= self.body(node.otherwise, recent, iteration)
            elif isinstance(node, Exit):
                iteration.at_break |= (recent | hidden) * (node.kind == "break")
                iteration.at_continue |= (recent | hidden) * (node.kind == "continue")
                recent = 0 if node.everyone else recent
            elif isinstance(node, WarpBarrier) and self.counts(node):
                hidden |= 0 if node.everyone else recent
                recent = 0 if node.everyone else recent & from_outside
        return recent | hidden

    def _use(self, use: Use, recent: int, iteration: _Iteration) -> int:
        if not use.number:
            return recent
        self._meet(recent, 1 << use.number, iteration)
        return recent | 1 << use.number

    def _meet(self, recent: int, uses: int, iteration: _Iteration) -> None:
        """Record that some uses follow the recent ones, in the same iteration."""
        if recent & _ENTRY:
            iteration.first |= uses
        if recent > _ENTRY and uses:
            self.found.append(Unseparated(recent & ~_ENTRY, uses, iteration.depth, 0))

    def _loop(self, loop: Loop, recent: int, outer: _Iteration) -> int:
        inner = _Iteration(outer.depth + 1)
        tested = self._use(loop.test, _ENTRY, inner)
        end = self.body(loop.body, tested, inner) | inner.at_continue
        if end > _ENTRY and inner.first:
            for distance in (1, 2) if end & _ENTRY else (1,):
                self.found.append(Unseparated(end & ~_ENTRY, inner.first, outer.depth, distance))
        self._meet(recent, inner.first, outer)
        last = end | inner.at_break | (tested if loop.may_skip or loop.test.number else 0)
        return last & ~_ENTRY | (recent if last & _ENTRY else 0)


class HazardFlow:
    """A data-flow problem whose state is the uses since the last barrier that start a hazard.

    A state is several sets of uses side by side, from ``first_bit`` on. The first has those that
    have crossed no back edge of a loop around them. Each depth then has two, for those whose
    outermost such loop is at that depth: the uses that have crossed its back edge once, and more
    often.
    """

    def __init__(self, graph: Graph, first_bit: int = 0) -> None:
        self.first_bit, self.points = first_bit, dict[int, int]()
        self.ending_at: dict[int, list[Hazard]] = defaultdict(list)
        self._generated: dict[int, int] = {}
        self._back_edges: dict[int, tuple[int, int]] = {}
        if not graph.hazards:
            return
        starts, so_far, before = 0, 0, dict[int, int]()
        for hazard in graph.hazards:
            starts |= hazard.earlier
        self.width, self.loops = starts.bit_length(), max(graph.depths)
        for index, point in enumerate(graph.points):
            if isinstance(point, Use):
                before[index], self.points[point.number] = so_far, index
                so_far |= starts & 1 << point.number
                self._generated[index] = (starts & 1 << point.number) << first_bit
            elif isinstance(point, BackEdge):
                self._back_edges[index] = graph.depths[index] - 1, so_far & ~before[point.head]
        for hazard in graph.hazards:
            self.ending_at[self.points[hazard.later]].append(hazard)

    def after(self, point: int, state: int) -> int:
        """Return the state after a point that is no barrier. The bits below ours pass through."""
        if point not in self._back_edges:
            return state | self._generated.get(point, 0)
        depth, inside = self._back_edges[point]
        once, more = self._start(depth, 1), self._start(depth, 2)
        again, first_time = state >> once & inside, 0
        for start in (once, *self._starts_within(depth + 1)):
            uses = state >> start & inside
            state ^= uses << start
            first_time |= uses if start != once else 0
        return state | first_time << once | again << more

    def bits_of(self, hazard: Hazard) -> int:
        """Return the bits of a state that the later use of a hazard races with."""
        return sum(hazard.earlier << start for start in self._starts_of(hazard))

    def earlier_uses(self, hazard: Hazard, state: int) -> int:
        """Return the earlier uses of a hazard that are in a state."""
        uses = 0
        for start in self._starts_of(hazard):
            uses |= state >> start & hazard.earlier
        return uses

    def _starts_of(self, hazard: Hazard) -> list[int]:
        if hazard.distance:
            return [self._start(hazard.depth, hazard.distance)]
        return self._starts_within(hazard.depth)

    def _starts_within(self, depth: int) -> list[int]:
        """Return where the sets start that are in the same iteration of ``depth`` outer loops."""
        inner = (self._start(d, distance) for d in range(depth, self.loops) for distance in (1, 2))
        return [self.first_bit, *inner]

    def _start(self, depth: int, distance: int) -> int:
        return self.first_bit + (2 * depth + distance) * self.width
