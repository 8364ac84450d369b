"""A search for the smallest packing. It is bounded by steps, so builds are reproducible."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

FIRST_ROUND_STEPS = 200


def align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


@dataclass(frozen=True)
class Problem:
    """``neighbours`` must lie apart. Each of ``cliques`` is a set of mutual neighbours."""

    sizes: Sequence[int]
    alignments: Sequence[int]
    neighbours: Sequence[Sequence[int]]
    cliques: Sequence[Sequence[int]]

    def weight(self, buffers: Iterable[int]) -> int:
        return sum(self.sizes[i] for i in buffers)

    def height(self, offsets: Sequence[int]) -> int:
        return max(offset + size for offset, size in zip(offsets, self.sizes, strict=True))

    def stacked(self, clique: Sequence[int]) -> int:
        """Return the least height of mutual neighbours, with the padding that alignment costs."""
        lowest = [0] * (1 << len(clique))
        for chosen in range(1, len(lowest)):
            lowest[chosen] = min(
                align(lowest[chosen ^ 1 << top], self.alignments[i]) + self.sizes[i]
                for top, i in enumerate(clique)
                if chosen >> top & 1
            )
        return lowest[-1]

    def first_fit(self, order: Iterable[int]) -> list[int]:
        """Put each buffer in turn at the lowest offset that is free."""
        offsets = [-1] * len(self.sizes)
        for i in order:
            offset, size = 0, self.sizes[i]
            for start, j in sorted((offsets[j], j) for j in self.neighbours[i] if offsets[j] >= 0):
                if offset + size <= start:
                    break
                offset = max(offset, align(start + self.sizes[j], self.alignments[i]))
            offsets[i] = offset
        return offsets


def improve(problem: Problem, bound: int, ceiling: int, steps: int) -> tuple[list[int] | None, int]:
    """Return the best offsets found below ``ceiling``, if any, and the bound now proved.

    An early wrong choice can trap a depth-first search, so it restarts with other priorities.
    """
    for clique in sorted(problem.cliques, key=problem.weight, reverse=True):
        cost, padding = 1 << len(clique), sum(problem.alignments[i] - 1 for i in clique)
        if cost <= steps // 4 and bound < min(ceiling, problem.weight(clique) + padding):
            bound, steps = max(bound, problem.stacked(clique)), steps - cost
    if bound >= ceiling:
        return None, bound
    search = _Search(problem, bound, ceiling)
    rng = random.Random(0)
    allowance = FIRST_ROUND_STEPS
    ranking = sorted(range(len(problem.sizes)), key=lambda i: -problem.sizes[i])
    while steps > 0:
        if search.run(ranking, min(allowance, steps)):
            return search.best, search.ceiling
        steps -= allowance
        allowance += allowance // 4
        ranking = sorted(ranking, key=lambda i: -problem.sizes[i] * rng.random())
    return search.best, bound


class _Search:
    """Branch and bound over the order in which buffers are placed.

    Any packing can be pushed down until each buffer rests on a neighbour or on the floor. So it
    is enough to place buffers by rising offset, ties by rank, each on its placed neighbours.
    """

    def __init__(self, problem: Problem, bound: int, ceiling: int) -> None:
        self.problem, self.bound, self.ceiling = problem, bound, ceiling
        self.best: list[int] | None = None
        self.cliques_of: list[list[int]] = [[] for _ in problem.sizes]
        for number, clique in enumerate(problem.cliques):
            for i in clique:
                self.cliques_of[i].append(number)
        self.rank: dict[int, int] = {}
        self.steps = 0

    def run(self, ranking: list[int], steps: int) -> bool:
        """Return whether nothing below ``ceiling`` is left to find."""
        self.rank = {i: position for position, i in enumerate(ranking)}
        self.steps = steps
        self._descend(ranking, [0] * len(ranking), (0, -1))
        return self.steps > 0 or self.ceiling <= self.bound

    def _descend(self, left: list[int], offsets: list[int], last: tuple[int, int]) -> None:
        """``offsets`` holds, for each buffer that is ``left``, the lowest it can still take."""
        problem, sizes = self.problem, self.problem.sizes
        if not left:
            if problem.height(offsets) < self.ceiling:
                self.best, self.ceiling = offsets, problem.height(offsets)
            return
        self.steps -= 1
        least = self._least_height(left, offsets, last)
        # Nothing may go above a space that another buffer would fill.
        lowest_top = min(offsets[i] + max(sizes[i], 1) for i in left)
        for offset, rank, i in sorted((offsets[i], self.rank[i], i) for i in left):
            if self.steps <= 0 or max(least, self.bound) >= self.ceiling or offset >= lowest_top:
                return
            if (offset, rank) > last:
                rest, raised = [j for j in left if j != i], offsets.copy()
                for j in set(problem.neighbours[i]).intersection(rest):
                    raised[j] = max(raised[j], align(offset + sizes[i], problem.alignments[j]))
                self._descend(rest, raised, (offset, rank))

    def _least_height(self, left: list[int], offsets: list[int], last: tuple[int, int]) -> int:
        """The members of a clique that start at or above an offset must all stack on it."""
        problem, sizes = self.problem, self.problem.sizes
        starts = {i: max(offsets[i], last[0]) for i in left}
        for i in left:
            if (offsets[i], self.rank[i]) < last:  # passed over, so it needs a new support
                tops = [starts[j] + sizes[j] for j in problem.neighbours[i] if j in starts]
                starts[i] = align(min(tops, default=self.ceiling), problem.alignments[i])
        least, stacked = 0, [0] * len(problem.cliques)
        for i in sorted(left, key=starts.__getitem__, reverse=True):
            for clique in self.cliques_of[i]:
                stacked[clique] += sizes[i]
                if starts[i] + stacked[clique] > least:
                    least = starts[i] + stacked[clique]
        return least
