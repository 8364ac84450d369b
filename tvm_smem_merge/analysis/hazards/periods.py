"""Finds how an index repeats, so that a few values can stand for all values of an unknown.

(k + 2) % 3 * 512 + tx          repeats every 3 values of k
key * 128 + tx                  grows by 128 with each value of key
n * k * 128 + tx                grows by 128 with each value of a new unknown, in place of n * k

Like TVM, this assumes that signed arithmetic on an unknown value does not overflow.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..indices import IndexExpr, IndexExprs, in_types, untyped

MAX_PERIOD = 4096
_SIGNED = "int32", "int64"


class Trend(NamedTuple):
    """Adding ``period`` to a variable adds ``step`` to an expression."""

    period: int = 1
    step: int = 0

    def over(self, period: int) -> int:
        """Return what a multiple of the period adds."""
        return self.step * (period // self.period)


Trends = dict[IndexExpr, Trend | None]
"""An expression's trend in each variable but the thread's indices. Only a variable with a constant
range may have none."""


def is_thread_index(variable: IndexExpr) -> bool:
    return isinstance(variable.op, str) and variable.op.startswith("threadIdx")


class Periods:
    """Rewrites one kernel's indices so that they can be evaluated, and gives their trends.

    ``most_iterations`` bounds the iterations of the loop behind a variable, if it can.
    """

    def __init__(
        self, indices: IndexExprs, most_iterations: Callable[[IndexExpr], range | None]
    ) -> None:
        self.indices, self.most_iterations = indices, most_iterations
        self.replaced: dict[IndexExpr, IndexExpr] = {}
        """For each new unknown, the expression that it replaces."""
        self._known: dict[IndexExpr, tuple[IndexExpr, Trends]] = {}

    def of(self, expr: IndexExpr) -> tuple[IndexExpr, Trends]:
        """Return an expression that can take every value of ``expr``, and its trends."""
        if expr not in self._known:
            self._known[expr] = self._find(expr)
        return self._known[expr]

    def counter(self, variable: IndexExpr) -> IndexExpr:
        """Return what counts the iterations of a loop whose range is not constant."""
        return self.indices.counter(variable, self.most_iterations(variable))

    def distance_from_start(self, variable: IndexExpr) -> IndexExpr:
        """Return how far a loop's variable is from its first value, in terms of a counter."""
        counter = self.counter(variable)
        return self.indices.make(
            in_types(operator.mul, "int64", "int64"), counter, variable.args[2]
        )

    def _find(self, expr: IndexExpr) -> tuple[IndexExpr, Trends]:
        if expr in expr.variables:
            if expr.args and expr.values is None:  # a loop whose range is not constant
                add = in_types(operator.add, "int64", "int64")
                return self.of(self.indices.make(add, expr.args[0], self.distance_from_start(expr)))
            return expr, {} if is_thread_index(expr) else {expr: Trend(1, 1)}
        if isinstance(expr.op, int):
            return expr, {}
        if isinstance(expr.op, (str, tuple)):
            return self._unknown_for(expr)
        args, of_args = zip(*map(self.of, expr.args), strict=True)
        trends: Trends = {}
        for variable in {variable for each in of_args for variable in each}:
            parts = [each.get(variable, Trend()) for each in of_args]
            trends[variable] = None if None in parts else _trend(expr.op, args, parts)
            if trends[variable] is None and variable.values is None:
                return self._unknown_for(expr)
        return self.indices.make(expr.op, *args), trends

    def _unknown_for(self, expr: IndexExpr) -> tuple[IndexExpr, Trends]:
        unknown = self.indices.unknown(expr.uniform)
        self.replaced[unknown] = expr
        return unknown, {unknown: Trend(1, 1)}


def _trend(op: Any, args: Sequence[IndexExpr], parts: Sequence[Trend]) -> Trend | None:
    """Return the trend of an operation in one variable, given those of its operands."""
    period = math.lcm(*(part.period for part in parts))
    steps = [part.over(period) for part in parts]
    trend = _of_steps(op, args, period, steps) if any(steps) else Trend(period)
    return trend if trend and trend.period <= MAX_PERIOD else None


def _of_steps(op: Any, args: Sequence[IndexExpr], period: int, steps: list[int]) -> Trend | None:
    """Return the trend of an operation whose operands grow by ``steps`` in each period."""
    function, dtype = untyped(op)
    constants = [arg.op if isinstance(arg.op, int) else None for arg in args]
    step, constant = steps[0], constants[-1]
    if dtype in _SIGNED:
        if function in (operator.add, operator.sub):
            return Trend(period, function(*steps))
        if function is np.asarray:
            return Trend(period, step)
        if function is operator.mul and constants != [None, None]:
            return Trend(period, sum(steps) * sum(filter(None, constants)))
        if function is np.left_shift and constant in range(31):
            return Trend(period, step << (constant or 0))
    if constant is None or constant <= 0:
        return None
    if function in (np.floor_divide, np.mod):
        divisor = constant
    elif function is np.right_shift and constant < 31:
        divisor = 1 << constant
    elif function is operator.and_:
        divisor = 1 << constant.bit_length()
    else:
        return None
    common, divides = math.gcd(step, divisor), function in (np.floor_divide, np.right_shift)
    return Trend(period * divisor // common, step // common if divides else 0)
