"""A search for the smallest packing. It is bounded by steps, so builds are reproducible."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

FIRST_ROUND_STEPS = 200

_Position = tuple[int, int]
"""A buffer's offset and then its rank. The search places buffers in this order."""


def align(offset: int, alignment: int) -> int:
    """Round an offset up to a multiple of ``alignment``."""
    return -(-offset // alignment) * alignment


@dataclass(frozen=True)
class Problem:
    """A packing problem.

    A buffer may not overlap any of its ``neighbours``. Each of ``cliques`` is a set of buffers that
    are all neighbours of each other.
    """

    sizes: Sequence[int]
    alignments: Sequence[int]
    neighbours: Sequence[Sequence[int]]
    cliques: Sequence[Sequence[int]]

    def weight(self, buffers: Iterable[int]) -> int:
        """Return the sum of the buffers' sizes."""
        return sum(self.sizes[i] for i in buffers)

    def height(self, offsets: Sequence[int]) -> int:
        """Return the size of the pool that these offsets need."""
        return max(offset + size for offset, size in zip(offsets, self.sizes, strict=True))

    def stacked(self, clique: Sequence[int]) -> int:
        """Return the smallest height of a clique in any order, including padding for alignment."""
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
    """Search for a packing that is smaller than ``ceiling``, for at most ``steps`` steps.

    Return the best offsets found, or None, and the lower bound, which may have risen from
    ``bound``. An early wrong choice can trap a depth-first search, so it restarts with a new
    ranking and a larger allowance of steps.
    """
    for clique in sorted(problem.cliques, key=problem.weight, reverse=True):
        # Alignment bound: padding may make a clique taller than the sum of its sizes.
        cost = 1 << len(clique)
        max_padding = sum(problem.alignments[i] - 1 for i in clique)
        if cost <= steps // 4 and bound < min(ceiling, problem.weight(clique) + max_padding):
            bound = max(bound, problem.stacked(clique))
            steps -= cost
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

    ``ceiling`` is the height to beat, and ``bound`` is a known lower bound. Four rules prune the
    search:

    - Canonical order. Any packing can be pushed down until each buffer rests on a neighbour or at
      offset 0. So buffers are only placed by rising offset, with ties broken by rank.
    - Dominance. A buffer is not placed if another unplaced buffer fits wholly below its offset,
      since placing that other one first is at least as good.
    - Clique bound. A branch is dropped if stacking the unplaced members of some clique already
      reaches the ceiling.
    - New support. A buffer that the canonical order has passed over must rest on a neighbour that
      is still unplaced, which tightens the clique bound.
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
        """Search with one ranking, and return whether no packing below ``ceiling`` remains."""
        self.rank = {i: position for position, i in enumerate(ranking)}
        self.steps = steps
        self._descend(ranking, [0] * len(ranking), (0, -1))
        return self.steps > 0 or self.ceiling <= self.bound

    def _descend(self, unplaced: list[int], offsets: list[int], last: _Position) -> None:
        """Try each unplaced buffer as the next one after the buffer at ``last``.

        For an unplaced buffer, ``offsets`` holds the lowest offset that it can still take.
        """
        problem, sizes = self.problem, self.problem.sizes
        if not unplaced:
            if problem.height(offsets) < self.ceiling:
                self.best, self.ceiling = offsets, problem.height(offsets)
            return
        self.steps -= 1
        clique_bound = self._clique_bound(unplaced, offsets, last)
        lowest_top = min(offsets[i] + max(sizes[i], 1) for i in unplaced)
        for offset, rank, i in sorted((offsets[i], self.rank[i], i) for i in unplaced):
            cannot_improve = max(clique_bound, self.bound) >= self.ceiling
            is_dominated = offset >= lowest_top
            if self.steps <= 0 or cannot_improve or is_dominated:
                return
            is_in_canonical_order = (offset, rank) > last
            if is_in_canonical_order:
                rest, raised = [j for j in unplaced if j != i], offsets.copy()
                for j in set(problem.neighbours[i]).intersection(rest):
                    raised[j] = max(raised[j], align(offset + sizes[i], problem.alignments[j]))
                self._descend(rest, raised, (offset, rank))

    def _clique_bound(self, unplaced: list[int], offsets: list[int], last: _Position) -> int:
        """Return a lower bound on the height of any way to place the remaining buffers.

        The members of a clique that start at or above some offset must all be stacked above it.
        """
        problem, sizes = self.problem, self.problem.sizes
        last_offset, _ = last
        starts = {i: max(offsets[i], last_offset) for i in unplaced}
        for i in unplaced:
            needs_new_support = (offsets[i], self.rank[i]) < last
            if needs_new_support:
                tops = [starts[j] + sizes[j] for j in problem.neighbours[i] if j in starts]
                starts[i] = align(min(tops, default=self.ceiling), problem.alignments[i])
        least, stacked = 0, [0] * len(problem.cliques)
        for i in sorted(unplaced, key=starts.__getitem__, reverse=True):
            for clique in self.cliques_of[i]:
                stacked[clique] += sizes[i]
                if starts[i] + stacked[clique] > least:
                    least = starts[i] + stacked[clique]
        return least
