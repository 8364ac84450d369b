"""Decides whether two different threads may touch the same byte through two regions."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..indices import IndexExpr
from .regions import MAX_POINTS, Axes, Points, Region, Regions, values_for

SAME_STATEMENT = 1 << 30
"""As a depth, says that two accesses belong to one run of a statement."""
_MAX_CELLS = 1 << 22
_PERIODS = 4
"""How many periods of a loop are evaluated when its iterations are compared."""
_ANY_LANE = -1


class _Touched(NamedTuple):
    """What a region touches, as flat arrays: each point's first byte, and who accesses it."""

    starts: Any
    owners: Any
    width: int


class Conflicts:
    """Compares the regions of one kernel. With ``by_warp``, only different warps can conflict."""

    def __init__(self, regions: Regions, by_warp: bool = False) -> None:
        self.regions, self.by_warp = regions, by_warp
        self._answers: dict[tuple[Any, ...], bool] = {}

    def contested(self, regions: Collection[Region]) -> dict[Region, int]:
        """Return the regions that touch a byte which one thread writes and another accesses.

        This is a quick test of many regions at once, which ignores iterations. Each region comes
        with a set of bits, and two whose sets are disjoint share no such byte.
        """
        alone = [self.regions.alone(region) for region in regions]
        touched = [self._touched(r, each[0]) for r, each in zip(regions, alone, strict=True)]
        cells, count = _cells(touched, math.gcd(*(modulus for _, _, modulus in alone)))
        owner, is_mixed = np.empty(count, np.int64), np.zeros(count, bool)
        for own, each in zip(cells, touched, strict=True):
            owner[own] = each.owners
        for own, each in zip(cells, touched, strict=True):
            is_mixed[own[owner[own] != each.owners]] = True
        if not is_mixed.any():
            return {}
        is_contested = np.zeros(count, bool)
        for region, own in zip(regions, cells, strict=True):
            if region.writes:
                is_contested[own] = is_mixed[own]
        found = {}
        for region, own in zip(regions, cells, strict=True):
            if len(hits := own[is_contested[own]]):
                is_hit = np.zeros(count, bool)
                is_hit[hits] = True
                found[region] = int.from_bytes(np.packbits(is_hit).tobytes(), "big")
        return found

    def may_conflict(self, earlier: Region, later: Region, depth: int, distance: int) -> bool:
        """Return whether two threads may touch one byte, in iterations as for a ``Hazard``."""
        if (query := (earlier, later, depth, distance)) not in self._answers:
            self._answers[query] = self._compare(*query, unknowns_are_zero=False)
        return self._answers[query]

    def is_evident(self, earlier: Region, later: Region, depth: int, distance: int) -> bool:
        """Return whether two regions conflict even if each unknown value is 0.

        That rules out a private row with an unknown column, such as ``s[tx * 8 + j]``.
        """
        return self._compare(earlier, later, depth, distance, unknowns_are_zero=True)

    def _compare(
        self, earlier: Region, later: Region, depth: int, distance: int, unknowns_are_zero: bool
    ) -> bool:
        pair, shared = (earlier, later), earlier.variables & later.variables
        equal = {variable for variable in shared if self._is_equal(variable, depth)}
        carried = next((v for v in shared if distance and v.depth == depth), None)
        axes, modulus, stride = self._axes(pair, equal, carried, unknowns_are_zero)
        if max(map(self.regions.count, axes)) > MAX_POINTS:
            return True
        points = [self.regions.points(region, own) for region, own in zip(pair, axes, strict=True)]
        touched = [self._touched(region, own) for region, own in zip(pair, points, strict=True)]
        if not all(len(each.starts) for each in touched):
            return False
        if distance == 2 and stride and (modulus or not _window_suffices(touched, stride)):
            modulus, carried = math.gcd(modulus, stride), None
        cells, count = _cells(touched, modulus)
        # Points are compared only where the variables that are tied together agree.
        tied = [*equal, carried] if carried and distance == 1 else [*equal]
        for variable in tied:
            values = axes[0][variable]
            if count * (len(values) + 1) <= _MAX_CELLS:
                for side, own in enumerate(points):
                    behind = int(variable is carried and side == 0)
                    position = (own.grid.at(variable) - values.start) // values.step + behind
                    cells[side] = cells[side] + own.flat(position) * count
                count *= len(values) + 1
        if carried is None or distance != 2:
            return _have_rivals(cells, touched, count, None)
        times = [own.flat(own.grid.at(carried) // axes[0][carried].step) for own in points]
        return _have_rivals(cells, touched, count, times)

    def _is_equal(self, variable: IndexExpr, depth: int) -> bool:
        """Return whether all threads see one value throughout an iteration of the outer loops."""
        if (replaced := self.regions.periods.replaced.get(variable)) is not None:
            return variable.uniform and all(self._is_equal(v, depth) for v in replaced.variables)
        if not variable.uniform:
            return False
        if variable.depth is None:  # a parameter, or else a lane of a vector or a row of a tile
            return variable.values is None
        if variable.depth >= 0:
            return variable.depth < depth
        return self.regions.bound_in.get(variable, SAME_STATEMENT) <= depth

    def _axes(
        self,
        pair: Sequence[Region],
        equal: set[IndexExpr],
        carried: IndexExpr | None,
        unknowns_are_zero: bool,
    ) -> tuple[list[Axes], int, int]:
        """Return the axes of two regions, and the modulus that makes them stand for all values.

        An unbounded variable that moves both regions alike needs no modulus. If the carried one
        does so, its step for each period is returned too.
        """
        trends = [self.regions.trends(region) for region in pair]
        axes: list[Axes] = [{}, {}]
        modulus, stride = int(any(region.start is None for region in pair)), 0
        for side, own in enumerate(trends):
            for variable, trend in own.items():
                is_tied = variable in equal or variable is carried
                compared = [each[variable] for each in trends] if is_tied else [trend]
                if unknowns_are_zero and variable.values is None and variable.depth in (None, -1):
                    axes[side][variable] = range(1)
                    continue
                periods = _PERIODS if variable is carried else 1
                values = axes[side][variable] = values_for(variable, compared, periods)
                if trend and variable.values is None:
                    steps = {each.over(len(values) // periods) for each in compared if each}
                    if not is_tied or len(steps) > 1:
                        modulus = math.gcd(modulus, trend.step)
                    elif variable is carried:
                        stride = abs(steps.pop())
        return axes, modulus, stride

    def _touched(self, region: Region, points: Points) -> _Touched:
        owners = points.ranks
        if self.by_warp:
            owners = owners // self.regions.warp
        elif region.made_by != "thread":
            # Any lane may read the bytes. Each is written by a lane that is the same every time.
            owners = _ANY_LANE - (1 + owners // self.regions.warp) * region.writes
        return _Touched(points.flat(points.starts), points.flat(owners), region.width)


def _cells(touched: Sequence[_Touched], modulus: int) -> tuple[list[Any], int]:
    """Divide memory into cells, and return those of each region, and how many there are.

    A region's array has a column for each point. Bytes that are a multiple of the modulus apart
    share a cell.
    """
    starts = np.concatenate([each.starts for each in touched])
    if not len(starts):
        return [each.starts[None] for each in touched], 1
    least, most = int(starts.min()), int(starts.max()) + max(each.width for each in touched)
    low_bits = modulus | int(np.bitwise_or.reduce(starts))
    for each in touched:
        low_bits |= each.width
    size = low_bits & -low_bits
    count = modulus // size if 0 < modulus < most - least else (most - least) // size
    count = min(count, math.gcd(modulus // size, _MAX_CELLS)) if count > _MAX_CELLS else count
    cells = []
    for each in touched:
        own = (each.starts - least) // size + np.arange(min(each.width // size, count))[:, None]
        cells.append(own % count if count * size < most - least else own)
    return cells, count


def _window_suffices(touched: Sequence[_Touched], stride: int) -> bool:
    """Return whether iterations that are further apart than those evaluated share no byte."""
    least = min(int(each.starts.min()) for each in touched)
    most = max(int(each.starts.max()) + each.width for each in touched)
    return most - least <= (2 * _PERIODS - 1) * stride


def _have_rivals(cells: list[Any], touched: Sequence[_Touched], count: int, times: Any) -> bool:
    """Return whether two regions share a cell that they do not both leave to one owner.

    With ``times``, the second must also touch it two or more iterations after the first.
    """
    is_in = np.zeros((2, count), bool)
    for side, own in enumerate(cells):
        is_in[side, own] = True
    if not len(shared := np.flatnonzero(is_in.all(axis=0))):
        return False

    def extreme(reduction: Any, side: int, values: Any, start: int) -> Any:
        is_shared, result = is_in[1 - side, cells[side]], np.full(len(shared), start)
        places = np.searchsorted(shared, cells[side][is_shared])
        reduction.at(result, places, np.broadcast_to(values, is_shared.shape)[is_shared])
        return result

    far, owners = 1 << 40, [each.owners for each in touched]
    lowest = np.minimum(*(extreme(np.minimum, side, owners[side], far) for side in (0, 1)))
    highest = np.maximum(*(extreme(np.maximum, side, owners[side], -far) for side in (0, 1)))
    has_rivals = lowest != highest
    if times:
        first, last = extreme(np.minimum, 0, times[0], far), extreme(np.maximum, 1, times[1], -far)
        has_rivals &= first + 2 <= last
    return bool(has_rivals.any())
