"""Finds the races among the accesses that run between two barriers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from .accesses import Execution, Points
from .program import Access, Fault, Region

_MAX_DENSE = 1 << 18
_FEW_PAIRS = 256
_ITERATION_BITS = 16
_ANY = "read", "write", "copy", "atomic"
_RACING = (("write", "copy"), _ANY), (("atomic",), ("read",))
"""Pairs of sets of kinds, where each access of the first races with each of the second."""

_Group = list[tuple[Points, int]]
"""The points of some accesses, each with the serial number of its statement."""


class Races:
    """Compares the accesses of one kernel.

    ``sharers`` has the regions that overlap each. Accesses to one buffer are compared only
    ``within_buffers``, and then threads race only if they differ in their rank over ``team``.
    """

    def __init__(
        self, sharers: Mapping[Region, Sequence[Region]], within_buffers: bool, team: int
    ) -> None:
        self.sharers, self.within_buffers, self.team = sharers, within_buffers, team
        self._compared: dict[tuple[Any, ...], Any] = {}
        self._alone: set[Access] = set()

    def between(self, past: Sequence[Execution], new: Sequence[Execution]) -> Iterator[Fault]:
        """Yield the races of the new accesses with each other, and with the past ones.

        The past ones are not compared with each other, as they may lie on different paths.
        """
        earlier, later = _by_region(past), _by_region(new)
        for region, own in later.items():
            for other in self.sharers[region]:
                others = earlier.get(other, []) + later.get(other, [])
                if others and _meet(own, others):
                    yield Fault("reuse", tuple(sorted((region.name, other.name))))
            if self.within_buffers and self._race_within(earlier.get(region, []), own):
                yield Fault("race", (region.name,))

    def _race_within(self, past: list[Execution], new: list[Execution]) -> bool:
        is_one_run = not past and new[0].serial == new[-1].serial and not new[0].scope.shape
        if is_one_run or all(each.access.kind == "read" for each in past + new):
            return False
        for first, second in ((new, new), (new, past), (past, new)):
            for kinds, other_kinds in _RACING:
                a = [each for each in first if each.access.kind in kinds]
                b = [each for each in second if each.access.kind in other_kinds] if a else []
                if b and len(a) * len(b) <= _FEW_PAIRS:
                    a, b = self._suspects(a, b)
                if b and self._share_a_byte(_group(a, new[0].serial), _group(b, new[0].serial)):
                    return True
        return False

    def _suspects(
        self, a: list[Execution], b: list[Execution]
    ) -> tuple[list[Execution], list[Execution]]:
        """Return the accesses of each list whose spans meet one of the other list.

        An access is compared with itself only the first time that it runs.
        """
        pairs = [pair for pair in product(a, b) if self._may_meet(*pair)]
        self._alone.update(one.access for one, other in pairs if one is other)
        firsts, seconds = zip(*pairs, strict=True) if pairs else ((), ())
        return [*dict.fromkeys(firsts)], [*dict.fromkeys(seconds)]

    def _may_meet(self, one: Execution, other: Execution) -> bool:
        if one is other:
            return bool(one.scope.shape) and one.access not in self._alone
        return _spans_meet(one, other)

    def _share_a_byte(self, a: _Group, b: _Group) -> bool:
        """Return whether the groups share a byte between threads, other than in one statement."""
        name = tuple(tuple((id(points), serial) for points, serial in group) for group in (a, b))
        if not a or not b or name in self._compared:
            return False
        self._compared[name] = a, b  # so that their identities stay unique
        groups = [a] if name[0] == name[1] else [a, b]
        cells, count = _cells([points for group in groups for points, _ in group])
        both = [each for group in groups for each in group]
        is_contested = _has_several(cells, [p.threads // self.team for p, _ in both], count)
        if not is_contested.any():
            return False
        runs = [points.iterations() + (serial << _ITERATION_BITS) for points, serial in both]
        is_contested &= _has_several(cells, runs, count)
        for side in (cells[: len(a)], cells[-len(b) :]):
            is_touched = np.zeros(count, bool)
            for own in side:
                is_touched[own] = True
            is_contested &= is_touched
        return bool(is_contested.any())


def overlap(one: Execution, another: Execution) -> bool:
    """Return whether two accesses share a byte, with the sample inputs."""
    if not _spans_meet(one, another) or not (a := one.points) or not (b := another.points):
        return False
    first, second = a.starts[a.is_reached()], b.starts[b.is_reached()]
    if not len(first) or not len(second):
        return False
    (own, other), count = _cells([a._replace(starts=first), b._replace(starts=second)])
    is_touched = np.zeros(count, bool)
    is_touched[own] = True
    return bool(is_touched[other].any())


def _spans_meet(a: Execution, b: Execution) -> bool:
    return max(a.span.start, b.span.start) < min(a.span.stop, b.span.stop)


def _by_region(executions: Sequence[Execution]) -> dict[Region, list[Execution]]:
    by_region = defaultdict(list)
    for each in executions:
        by_region[each.access.region].append(each)
    return by_region


def _meet(a: list[Execution], b: list[Execution]) -> bool:
    """Return whether accesses of both lists may happen, with a write among them."""
    a, b = ([each for each in own if each.scope.is_possible] for own in (a, b))
    return bool(a and b) and any(each.access.kind != "read" for each in a + b)


def _group(executions: list[Execution], first_serial: int) -> _Group:
    pairs = ((each.points, each.serial - first_serial) for each in executions)
    return [(points, serial) for points, serial in pairs if points and len(points.starts)]


def _cells(accesses: Sequence[Points]) -> tuple[list[Any], int]:
    """Cut memory into cells that no access splits, and return each access's, and their count.

    An access's array has a column for each of its points.
    """
    starts = np.concatenate([each.starts for each in accesses])
    low_bits = int(np.bitwise_or.reduce(starts))
    for each in accesses:
        low_bits |= each.width
    size, least = low_bits & -low_bits, starts.min()
    cells = [
        (each.starts - least) // size + np.arange(each.width // size)[:, None] for each in accesses
    ]
    count = int(starts.max() - least + max(each.width for each in accesses)) // size
    if count <= _MAX_DENSE:
        return cells, count
    used = np.unique(np.concatenate([own.ravel() for own in cells]))
    return [np.searchsorted(used, own) for own in cells], len(used)


def _has_several(cells: Sequence[Any], marks: Sequence[Any], count: int) -> Any:
    """Return which cells are touched by points with different marks."""
    last, has_several = np.empty(count, np.int64), np.zeros(count, bool)
    for own, mark in zip(cells, marks, strict=True):
        last[own] = mark
    for own, mark in zip(cells, marks, strict=True):
        has_several[own[last[own] != mark]] = True
    return has_several
