"""Works out how often a loop runs, and enters its iterations."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from .accesses import Scope
from .program import Loop
from .values import Lazy, Value, Variables, combined

_LEAST_UNKNOWN_TRIPS = 2
"""A loop whose length depends on the input runs at least this often, to pass its back edge."""


class For:
    """The header of a ``for`` loop, at one time.

    ``trips`` is the most that any thread makes. ``may_skip`` says that another input could give
    none, and ``varies`` that another iteration of an outer loop could give another number.
    """

    def __init__(self, loop: Loop, variables: Variables) -> None:
        self.counter, self.variables = loop.counter, variables
        self.first, extent, self.step = map(variables.later, loop.header)
        size, stride = loop.header[1].expr, loop.header[2].expr
        self.limit: Value | None = None
        if type(size) is tirx.IntImm and type(stride) is tirx.IntImm and size.value > 0:
            self.trips, self.may_skip, self.varies = -(-size.value // stride.value), False, False
            return
        self.limit = combined(lambda length, step: -(-length // step), extent(), self.step())
        self.may_skip, self.varies = bool(np.any(self.limit.is_sample)), self.limit.varies
        self.trips = max(int(self.limit.data.max()), _LEAST_UNKNOWN_TRIPS * self.may_skip)

    def enter(self, iteration: Callable[[], Value], scope: Scope) -> Scope:
        """Set the counter for some iterations, and return the scope inside them."""

        def counter() -> Value:
            parts = self.first(), iteration(), self.step()
            return combined(lambda first, n, step: first + n.astype(first.dtype) * step, *parts)

        assert self.counter is not None
        self.variables.assign(self.counter, Lazy(counter))
        if (limit := self.limit) is None:
            return scope
        return scope.under(lambda: combined(np.less, iteration(), limit))


class While:
    """The header of a ``while`` loop, of which a few iterations are run."""

    trips, may_skip = 3, True

    def __init__(self, loop: Loop, variables: Variables) -> None:
        self.condition, self.variables = loop.header[0], variables

    def enter(self, _: Callable[[], Value], scope: Scope) -> Scope:
        """Return the scope inside the next iteration."""
        condition = self.variables.later(self.condition)
        return scope.under(lambda: condition()._replace(is_sample=True))


class Iterations:
    """Gives the numbers of a loop's iterations. Until one has been read, they can be shifted."""

    def __init__(self) -> None:
        self.is_read, self.shift = False, 0

    def read(self, iteration: int) -> Value:
        self.is_read = True
        return Value(np.int64(iteration + self.shift), varies=True)
