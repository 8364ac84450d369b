"""Works out which bytes each thread touches when an access is made."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..ir.pointers import Offset
from .program import Access, Shape
from .values import Value, Variables, both, combined

_ALWAYS = Value(np.True_)


class Scope:
    """The conditions and the loops around a step.

    ``shape`` has the axes of the loops that run at once, innermost first, and ``repeats`` is how
    many iterations they stand for. If it ``is_forked``, locals are assigned as if its condition
    held, and whoever runs it must then undo that where the condition fails.
    """

    def __init__(
        self,
        outer: Scope | None = None,
        condition: Callable[[], Value] | None = None,
        shape: tuple[int, ...] = (),
        repeats: int = 1,
        is_forked: bool = False,
    ) -> None:
        self.outer, self.condition, self.shape, self.repeats = outer, condition, shape, repeats
        self.is_forked = is_forked

    def under(self, condition: Callable[[], Value], holds: bool = True) -> Scope:
        """Return the scope in which a condition also holds, or does not."""
        test = condition if holds else lambda: combined(np.logical_not, condition())
        return Scope(self, test, self.shape, self.repeats)

    def forked(self) -> Scope:
        """Return the same scope, with assignments that ignore its own condition."""
        return Scope(self.outer, self.condition, self.shape, self.repeats, is_forked=True)

    @cached_property
    def active(self) -> Value:
        """Which threads get here with the sample inputs."""
        outer = self.outer.active if self.outer else _ALWAYS
        return both(outer, self.condition()) if self.condition else outer

    @cached_property
    def assigning(self) -> Value:
        """Which threads' locals an assignment here changes."""
        outer = self.outer.assigning if self.outer else _ALWAYS
        return both(outer, self.condition()) if self.condition and not self.is_forked else outer

    @cached_property
    def possible(self) -> Any:
        """Which threads may get here with some input."""
        return np.logical_or(self.active.data, self.active.is_sample)

    @cached_property
    def is_reached(self) -> bool:
        """Whether any thread gets here with the sample inputs."""
        return self.active is _ALWAYS or bool(self.active.data.any())

    @cached_property
    def is_possible(self) -> bool:
        return self.is_reached or bool(self.possible.any())

    @cached_property
    def is_divergent(self) -> bool:
        """Whether some threads get here with the sample inputs, and others do not."""
        return self.active is not _ALWAYS and self.is_reached and not self.active.data.all()


class Points(NamedTuple):
    """The runs of ``width`` bytes that an access may touch, as flat arrays.

    ``iterations`` numbers those of the loops that run at once. ``is_reached`` says which runs are
    touched with the sample inputs, and ``is_certain`` which are with any input. Those three are
    seldom needed, so they are computed on demand.
    """

    starts: Any
    width: int
    threads: Any
    iterations: Callable[[], Any]
    is_reached: Callable[[], Any]
    is_certain: Callable[[], Any]


class Execution:
    """An access that is made at some time, by the ``serial``-th statement to run."""

    def __init__(self, access: Access, scope: Scope, variables: Variables, serial: int) -> None:
        for term, holds in access.predicates:
            scope = scope.under(variables.later(term), holds)
        self.access, self.scope, self.serial = access, scope, serial
        self.variables, self.time = variables, variables.time

    @cached_property
    def _start(self) -> Value | None:
        """The first byte of each run, or None if they are unknown."""
        if not (shape := self.access.shape):
            return None
        start = self._bytes(shape.offset)
        if shape.rows > 1:
            rows = np.arange(shape.rows)[:, None]
            start = combined(lambda at, pitch: at + pitch * rows, start, self._bytes(shape.pitch))
        if shape.is_per_wave:
            lanes = self.variables.ranks % self.variables.warp
            start = start._replace(data=start.data + lanes * shape.width)
        return start

    @cached_property
    def span(self) -> range:
        """Bytes that include all that it is known to touch. They are quick to find."""
        if self._start is None or self.access.shape is None:
            return range(0)
        return range(self._start.data.min(), self._start.data.max() + self.access.shape.width)

    @cached_property
    def points(self) -> Points | None:
        """The bytes that it touches, or None if they are unknown."""
        if self._start is None or self.access.shape is None:
            return None
        if not (points := self.access.constant_parts.get(_POINTS)):
            points = self._flat(self._start, self.access.shape)
            if not self._start.varies and not self.scope.active.varies:
                self.access.constant_parts[_POINTS] = points
        return points

    def _bytes(self, offset: Offset) -> Value:
        total, is_sample, varies = np.int64(0), False, False
        for expr, unit in offset:
            count = self.variables.of(expr, self.time, self.access.constant_parts)
            total = total + count.data * np.int64(unit)
            is_sample, varies = is_sample | count.is_sample, varies or count.varies
        return Value(total, is_sample, varies)

    def _flat(self, start: Value, shape: Shape) -> Points:
        scope, warp = self.scope, self.variables.warp
        threads, possible = self.variables.ranks, scope.possible
        if shape.lanes or shape.pitch:  # a warp's lanes all name the same tile
            possible = possible & (threads % warp < (shape.lanes or 1))
        if shape.lanes:  # which thread gets which bytes is up to the instruction
            threads = threads // warp * warp
        iterations = np.arange(math.prod(scope.shape)).reshape(*scope.shape[::-1], 1, 1)
        grid = np.broadcast(start.data, threads, iterations, scope.active.data, possible).shape
        chosen = slice(None) if possible.all() else np.flatnonzero(_spread(possible, grid))

        def flat(array: Any) -> Any:
            return _spread(array, grid)[chosen]

        return Points(
            flat(start.data),
            shape.width,
            flat(threads),
            lambda: flat(iterations),
            lambda: flat(scope.active.data),
            lambda: flat(np.logical_not(start.is_sample | scope.active.is_sample)),
        )


_POINTS = 0
"""The key under which an access keeps its points, if they are the same each time."""


def _spread(array: Any, shape: tuple[int, ...]) -> Any:
    """Return an array's values at every point of a shape, in one dimension."""
    whole = np.empty(shape, array.dtype)
    whole[...] = array
    return whole.ravel()
