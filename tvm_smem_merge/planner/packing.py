"""Assigns offsets to buffers, given which pairs must not overlap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .bits import Relation, mask_of, members
from .model import Buffer
from .search import Problem, align, improve

CLIQUE_STEPS = 2_000


@dataclass(frozen=True)
class Packing:
    """Offsets for buffers, and the size of their pool.

    No packing is smaller than ``lower_bound``. No two buffers of ``peak`` can share bytes.
    """

    offsets: tuple[int, ...]
    size: int
    lower_bound: int
    peak: tuple[int, ...]


def pack(
    buffers: Sequence[Buffer], apart: Relation, steps: int, at_most: int | None = None
) -> Packing:
    """Return a small packing in which no pair in ``apart`` overlaps.

    Greedy orders are tried first, and then a search of up to ``steps`` steps. Both stop on reaching
    the lower bound. If the caller has no use for a pool above ``at_most`` bytes, no time is spent
    on improving such a pool, though one may still be returned.
    """
    sizes = [buffer.size for buffer in buffers]
    cliques = [tuple(members(clique)) for clique in _cliques(apart)]
    neighbours = [tuple(members(mask)) for mask in apart]
    problem = Problem(sizes, [buffer.alignment for buffer in buffers], neighbours, cliques)
    peak = max(cliques, key=problem.weight)
    bound = max([problem.weight(peak), *sizes])
    hopeless = at_most is not None and bound > at_most

    best: list[int] | None = None
    for order in _orders(buffers, problem):
        offsets = problem.first_fit(order)
        if best is None or problem.height(offsets) < problem.height(best):
            best = offsets
        if hopeless or problem.height(best) == bound:
            break
    assert best is not None
    size = problem.height(best)
    if size > bound and not hopeless and not any(buffer.symbolic for buffer in buffers):
        ceiling = size if at_most is None else min(size, at_most + 1)
        better, bound = improve(problem, bound, ceiling, steps)
        best = better or best
    return Packing(tuple(best), problem.height(best), bound, peak)


def side_by_side(buffers: Sequence[Buffer]) -> Packing:
    """Give each buffer bytes of its own."""
    offsets, top = [0] * len(buffers), 0
    for i in sorted(
        range(len(buffers)), key=lambda i: (buffers[i].symbolic, -buffers[i].alignment)
    ):
        offsets[i] = align(top, buffers[i].alignment)
        top = offsets[i] + buffers[i].size
    largest = max(range(len(buffers)), key=lambda i: buffers[i].size)
    return Packing(tuple(offsets), top, buffers[largest].size, (largest,))


def overlaps(buffers: Sequence[Buffer], offsets: Sequence[int]) -> Relation:
    """Return the pairs that share bytes."""
    relation = [0] * len(buffers)
    rising = sorted((i for i in range(len(buffers)) if buffers[i].size), key=offsets.__getitem__)
    for position, low in enumerate(rising):
        for high in rising[position + 1 :]:
            if offsets[high] >= offsets[low] + buffers[low].size:
                break
            relation[low] |= 1 << high
            relation[high] |= 1 << low
    return relation


def _orders(buffers: Sequence[Buffer], problem: Problem) -> Iterator[Iterable[int]]:
    """Yield the orders in which first fit is tried."""
    sizes, alignments = problem.sizes, problem.alignments
    neighbour_bytes = [problem.weight(neighbours) for neighbours in problem.neighbours]
    for key in (
        lambda i: (-sizes[i], -alignments[i]),
        lambda i: (-alignments[i], sizes[i] % alignments[i] > 0, -sizes[i]),
        lambda i: (-neighbour_bytes[i] - sizes[i], -sizes[i]),
        lambda i: (-len(problem.neighbours[i]), -sizes[i]),
        lambda i: (i,),
    ):
        # Buffers of constant size go first, so that their offsets are constant too.
        yield sorted(sorted(range(len(sizes)), key=key), key=lambda i: buffers[i].symbolic)


def _cliques(apart: Relation) -> list[int]:
    """Return maximal cliques, found by the Bron-Kerbosch algorithm.

    The number of steps is limited, so some may be missed. Any clique gives a valid lower bound.
    """
    cliques: list[int] = []
    work = [(0, (1 << len(apart)) - 1, 0)]
    for _ in range(CLIQUE_STEPS + len(apart)):
        if not work:
            break
        clique, candidates, excluded = work.pop()
        if not candidates | excluded:
            cliques.append(clique)
            continue
        others = members(candidates | excluded)
        pivot = max(others, key=lambda i: (apart[i] & candidates).bit_count())
        for i in members(candidates & ~apart[pivot]):
            work.append((clique | 1 << i, candidates & apart[i], excluded & apart[i]))
            candidates, excluded = candidates & ~(1 << i), excluded | 1 << i
    return cliques or [mask_of([0])]  # one buffer alone is always a clique
