"""Evaluates which bytes each thread may touch in one access.

    for i in range(n):
        if tx < 32 and A[i] > 0:
            s[i * 32 + tx] = 0.0          thread t < 32 touches bytes 4 * t on, modulo 128

The result is always a superset: a predicate that cannot be evaluated is taken to hold, and an
access whose bytes are unknown touches all of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from tvm import tirx

from ..footprints import FootprintAnalysis
from ..indices import Grid, IndexExpr, IndexExprs, in_types, untyped
from ..outline import MemoryEffect, Outline, Scope
from ..ranges import Ranges
from .periods import Periods, Trend, Trends, is_thread_index

MAX_POINTS = 1 << 21
FEW_POINTS = 1 << 14
"""Up to this many points, evaluating an index costs less than finding its periods."""
MAX_THREADS = 1024
MAX_COUNTED_ITERATIONS = 256

Axes = dict[IndexExpr, range]


@dataclass(frozen=True, eq=False)
class Region:
    """The ``width`` bytes at each value of ``start``, where all ``predicates`` hold.

    Equal regions are the same object. A ``start`` of None stands for every byte. ``made_by`` is
    "thread" if a thread accesses the bytes that it names. Otherwise its whole warp does: "lanes"
    has an address from each thread, and "warp" has one for the warp.
    """

    start: IndexExpr | None
    width: int
    predicates: tuple[IndexExpr, ...]
    made_by: Literal["thread", "lanes", "warp"]
    writes: bool

    @cached_property
    def variables(self) -> frozenset[IndexExpr]:
        """The variables that it uses, other than the thread's indices."""
        parts = (part.variables for part in (self.start, *self.predicates) if part)
        return frozenset(each for each in frozenset().union(*parts) if not is_thread_index(each))


class Points(NamedTuple):
    """A region on a grid, with a dimension for each axis and a last one for the threads.

    ``starts`` and ``ranks`` broadcast to ``shape``, and so does ``active`` unless it is None.
    """

    grid: Grid
    shape: tuple[int, ...]
    starts: Any
    ranks: Any
    active: Any

    def flat(self, values: Any) -> Any:
        """Return the elements of an array at the points where the access happens."""
        whole = np.empty(self.shape, np.int64)
        whole[...] = values
        if self.active is None:
            return whole.ravel()
        return whole[np.broadcast_to(self.active, self.shape)]


class Regions:
    """Finds and evaluates the regions of one kernel. ``warp`` is the number of threads in one."""

    def __init__(self, outline: Outline, indices: IndexExprs, warp: int) -> None:
        self.outline, self.indices, self.warp = outline, indices, warp
        self.ranges, self.footprints = Ranges(outline.definitions), FootprintAnalysis(indices)
        self.periods = Periods(indices, self._most_iterations)
        self.bound_in: dict[IndexExpr, int] = {}
        """For an unknown value that is bound to a variable, the number of loops around that."""
        self._extents: dict[IndexExpr, int] = {}
        self._regions: dict[tuple[Any, ...], Region] = {}
        self._of_effects: dict[int, Region] = {}
        self._alone: dict[Region, tuple[Points, Axes, int]] = {}

    @cached_property
    def _block(self) -> list[int]:
        """The block's extents, from z to x. One that is given at launch has its largest value."""
        extents = (self.outline.extents.get(f"threadIdx.{axis}") for axis in "zyx")
        bounds = (1 if each is None else self.ranges.bounds(each)[1] for each in extents)
        return [max(1, min(bound, MAX_THREADS)) for bound in bounds]

    @cached_property
    def threads(self) -> int:
        """The most threads that a block may have."""
        return math.prod(self._block)

    @cached_property
    def _thread_ids(self) -> dict[str, Any]:
        ranks = np.arange(min(self.threads, MAX_THREADS))
        ids = (each.astype(np.int32) for each in np.unravel_index(ranks, self._block))
        return {"rank": ranks, **{f"threadIdx.{a}": i for a, i in zip("zyx", ids, strict=True)}}

    def of(self, effect: MemoryEffect) -> Region:
        """Return the region of an effect of the outline."""
        if id(effect) not in self._of_effects:
            self._of_effects[id(effect)] = self._find(effect)
        return self._of_effects[id(effect)]

    def _find(self, effect: MemoryEffect) -> Region:
        access, writes = effect.bound(), effect.kind != "read"
        if self.threads > MAX_THREADS:  # several extents are given at launch
            return self._region(None, 1, (), "thread", writes)
        footprint, made_by = self.footprints.of_access(access), "thread"
        if access and (access.form == "fragment" or access.lanes):
            made_by = "lanes" if access.lanes else "warp"
        start, conditions = (
            footprint.start,
            [*footprint.predicates, *self._conditions(effect.scope)],
        )
        if not all(part.exact for part in (start, *conditions) if part):
            conditions += self._loop_predicates(effect.scope)
            start = start and self._evaluable(start, effect.scope)
        region = self._region(start, footprint.width or 1, (), made_by, writes)
        if (points := self._count(region)) > MAX_POINTS:
            region, points = self._region(None, 1, (), "thread", writes), self.threads
        for predicate in filter(None, map(self._predicate, conditions)):
            fields = (
                region.start,
                region.width,
                (*region.predicates, predicate),
                region.made_by,
                writes,
            )
            if self._count(predicated := self._region(*fields)) <= max(points, FEW_POINTS):
                region = predicated
        return region

    def knows_every_predicate(self, effect: MemoryEffect) -> bool:
        """Return whether an effect's region has all the conditions around it."""
        return {*map(self._predicate, self._conditions(effect.scope))} <= {
            *self.of(effect).predicates
        }

    def _region(self, *fields: Any) -> Region:
        return self._regions.get(fields) or self._regions.setdefault(fields, Region(*fields))

    def _conditions(self, scope: Scope) -> Iterator[IndexExpr]:
        """Yield what must hold in a scope, with each ``and`` taken apart."""
        for condition, holds in scope.conditions:
            pending = [self.indices.of(condition)]
            if not holds:
                pending = [self.indices.make(np.logical_not, *pending)]
            while pending:
                if untyped((part := pending.pop()).op)[0] is np.logical_and:
                    pending += part.args
                else:
                    yield part

    def _loop_predicates(self, scope: Scope) -> list[IndexExpr]:
        """Return that each loop whose range is not constant has not reached its end."""
        predicates = []
        for _, loop in scope.loops:
            if isinstance(loop, tirx.For) and (variable := self.indices.of(loop.loop_var)).args:
                self._extents[variable] = self.ranges.bounds(loop.extent)[1]
                if variable.values is None:
                    less, done = (
                        in_types(np.less, "int64", "int64"),
                        self.periods.distance_from_start,
                    )
                    predicates.append(self.indices.make(less, done(variable), variable.args[1]))
        return predicates

    def _most_iterations(self, variable: IndexExpr) -> range | None:
        extent = self._extents.get(variable, math.inf)
        # Two are assumed at least, as the verifier runs that many of a loop of unknown length.
        return range(max(2, int(extent))) if extent <= MAX_COUNTED_ITERATIONS else None

    def _evaluable(self, start: IndexExpr, scope: Scope) -> IndexExpr:
        for variable in start.variables & self.indices.bound_by.keys():
            path = self.outline.defined_at.get(self.indices.bound_by[variable], ())
            self.bound_in[variable] = sum(path[: len(at)] == at for at, _ in scope.loops)
        return self.periods.of(start)[0]

    def _predicate(self, condition: IndexExpr) -> IndexExpr | None:
        """Return a condition in a form that can be evaluated, or None if it has none."""
        if condition.exact:
            return condition
        predicate, trends = self.periods.of(condition)
        for variable, trend in trends.items():
            is_counter = variable.depth is not None and variable.depth >= 0
            if variable.values is None and not (is_counter and trend and not trend.step):
                return None
        return predicate

    def trends(self, region: Region) -> Trends:
        """Return how the start grows with each variable, over periods that the predicates share."""
        trends = dict(self.periods.of(region.start)[1]) if region.start else {}
        for predicate in region.predicates:
            for variable, own in self.periods.of(predicate)[1].items():
                if (trend := trends.get(variable, Trend())) and own and not own.step:
                    period = math.lcm(trend.period, own.period)
                    trends[variable] = Trend(period, trend.over(period))
                else:
                    trends[variable] = None
        return trends

    def axes(self, region: Region) -> tuple[Axes, int]:
        """Return values of a region's variables that stand for all others, and a modulus.

        Any other values give the same bytes, plus a multiple of the modulus.
        """
        modulus = int(region.start is None)
        found = {each: each.values for each in region.variables if each.values is not None}
        if len(found) == len(region.variables) and self.count(found) <= FEW_POINTS:
            return found, modulus
        for variable, trend in self.trends(region).items():
            found[variable] = values_for(variable, [trend])
            if trend and variable.values is None:
                modulus = math.gcd(modulus, trend.step)
        return found, modulus

    def count(self, axes: Mapping[IndexExpr, range]) -> int:
        """Return the number of points on a grid."""
        return min(self.threads, MAX_THREADS) * math.prod(map(len, axes.values()))

    def _count(self, region: Region) -> int:
        return self.count(self.axes(region)[0])

    def alone(self, region: Region) -> tuple[Points, Axes, int]:
        """Return a region's points on its own axes, with those and their modulus."""
        if region not in self._alone:
            axes, modulus = self.axes(region)
            self._alone[region] = self.points(region, axes), axes, modulus
        return self._alone[region]

    def points(self, region: Region, axes: Axes) -> Points:
        """Evaluate a region for every thread, at each combination of its variables' values."""
        ids, stride = self._thread_ids, self.warp if region.made_by == "warp" else 1
        parts = (part.variables for part in (region.start, *region.predicates) if part)
        threads = filter(is_thread_index, frozenset().union(*parts))
        known = [(variable, ids[variable.op][::stride]) for variable in threads]
        for position, (variable, values) in enumerate(axes.items()):
            column = np.arange(values.start, values.stop, values.step, dtype=np.int32)
            known.append((variable, column.reshape(-1, *[1] * (len(axes) - position))))
        grid, ranks, active = Grid({}, known), ids["rank"][::stride], None
        for predicate in region.predicates:
            active = np.logical_and(True if active is None else active, grid.at(predicate))
        starts = grid.at(region.start) if region.start else 0
        return Points(grid, (*map(len, axes.values()), len(ranks)), starts, ranks, active)


def values_for(variable: IndexExpr, trends: list[Trend | None], periods: int = 1) -> range:
    """Return a variable's values, cut down to some periods if further ones add nothing new."""
    repeating = [trend for trend in trends if trend and (variable.values is None or not trend.step)]
    values = range(1 << 30) if variable.values is None else variable.values
    if len(repeating) < len(trends):
        return values
    return values[: periods * math.lcm(*(trend.period for trend in repeating))]
