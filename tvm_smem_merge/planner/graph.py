"""The control-flow graph of a whole thread block, and a data-flow solver for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .bits import mask_of
from .model import Barrier, Body, Branch, Exit, Kernel, Loop, Node, Use


@dataclass(frozen=True)
class BackEdge:
    """The end of an iteration of the loop whose test is at ``head``."""

    head: int


@dataclass
class _Jumps:
    breaks: list[int] = field(default_factory=list)
    continues: list[int] = field(default_factory=list)


class Graph:
    """A kernel's control-flow graph, with its points numbered in program order.

    ``reads``, ``writes``, ``copies`` and ``accessed`` hold a set of buffers for each point, and
    ``writes`` includes asynchronous copies. ``depths`` counts the loops around each point.

    Divergent threads are modelled as running one after another: either arm of a divergent branch
    may run, or both, and an exit that only some threads take also falls through. So any two
    accesses that can run at the same time are joined by a path with no barrier on it.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.buffer_count, self.hazards = len(kernel.buffers), kernel.hazards
        self.points: list[Node | BackEdge] = []
        self.depths: list[int] = []
        self.successors: list[list[int]] = []
        self.predecessors: list[list[int]] = []
        self._add_body(kernel.body, [], [])
        self.barriers = [i for i, point in enumerate(self.points) if isinstance(point, Barrier)]
        accesses = [p if isinstance(p, Use) else None for p in self.points]
        self.reads = [mask_of(a.reads) if a else 0 for a in accesses]
        self.copies = [mask_of(a.copies) if a else 0 for a in accesses]
        self.writes = [mask_of(a.writes | a.copies) if a else 0 for a in accesses]
        self.accessed = [r | w for r, w in zip(self.reads, self.writes, strict=True)]

    def solve(self, transfer: Callable[[int, int], int], backward: bool = False) -> list[int]:
        """Return the set that flows into each point, at the least fixed point.

        ``transfer(point, arriving)`` gives the set that leaves a point. Where paths meet, their
        sets are united.
        """
        edges = self.predecessors if backward else self.successors
        order = range(len(edges) - 1, -1, -1) if backward else range(len(edges))
        arriving, stale = [0] * len(edges), [True] * len(edges)
        while any(stale):
            for point in order:
                if stale[point]:
                    stale[point] = False
                    leaving = transfer(point, arriving[point])
                    for following in edges[point]:
                        if leaving & ~arriving[following]:
                            arriving[following] |= leaving
                            stale[following] = True
        return arriving

    def _add(self, point: Node | BackEdge, sources: list[int], depth: int) -> int:
        index = len(self.points)
        self.points.append(point)
        self.depths.append(depth)
        self.successors.append([])
        self.predecessors.append([])
        for source in dict.fromkeys(sources):
            self._link(source, index)
        return index

    def _link(self, source: int, target: int) -> None:
        self.successors[source].append(target)
        self.predecessors[target].append(source)

    def _add_body(self, body: Body, ends: list[int], loops: list[_Jumps]) -> list[int]:
        """Add ``body`` after the points ``ends``, and return the points at which it ends."""
        for node in body:
            if isinstance(node, Loop):
                ends = self._add_loop(node, ends, loops)
                continue
            ends = [self._add(node, ends, len(loops))]
            if isinstance(node, Branch):
                after_then = self._add_body(node.then, ends, loops)
                if node.uniform:
                    ends = after_then + self._add_body(node.otherwise, ends, loops)
                else:
                    ends = ends + after_then
                    ends = ends + self._add_body(node.otherwise, ends, loops)
            elif isinstance(node, Exit):
                if node.kind == "break":
                    loops[-1].breaks += ends
                elif node.kind == "continue":
                    loops[-1].continues += ends
                ends = [] if node.everyone else ends
        return ends

    def _add_loop(self, loop: Loop, ends: list[int], loops: list[_Jumps]) -> list[int]:
        """Add a loop after the points ``ends``, and return the points from which it is left."""
        jumps, depth = _Jumps(), len(loops) + 1
        head = self._add(loop.test, ends, depth)
        ends = self._add_body(loop.body, [head], [*loops, jumps]) + jumps.continues
        back = self._add(BackEdge(head), ends, depth)
        self._link(back, head)
        leaves_by_test = loop.may_skip or loop.test != Use()
        return ([head] if leaves_by_test else ends) + jumps.breaks
