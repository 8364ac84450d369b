"""Sets of buffers as the bits of an integer."""

from collections.abc import Iterable, Iterator

Relation = list[int]
"""For each buffer, the set of buffers that it is related to."""


def mask_of(indices: Iterable[int]) -> int:
    """Return the set of some distinct indices."""
    return sum(1 << index for index in indices)


def members(mask: int) -> Iterator[int]:
    """Yield the indices in a set, in rising order."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def highest(mask: int, count: int) -> int:
    """Return the set of the ``count`` highest members of a set."""
    rest = mask
    for _ in range(min(count, mask.bit_count())):
        rest ^= 1 << rest.bit_length() - 1
    return mask ^ rest


def relate(count: int, pairs: Iterable[tuple[int, int]]) -> Relation:
    """Return a symmetric relation on ``count`` buffers, built from pairs of sets.

    Every member of one set of a pair is related to every member of the other, except itself.
    """
    relation = [0] * count
    for left, right in set(pairs):
        if left and right:
            for index in members(left):
                relation[index] |= right
            for index in members(right):
                relation[index] |= left
    return [related & ~(1 << index) for index, related in enumerate(relation)]
