"""Evaluates terms for a group of threads, in linear arithmetic.

Unsigned and narrow integers wrap. Signed arithmetic of 32 or 64 bits is taken not to overflow, as
CUDA C++ leaves that undefined and TVM's simplifier assumes the same.
"""

import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from tvm import tirx

from ....errors import Unprovable
from .linear import ZERO, Linear, exact, is_negative, product, quotient, unknown
from .terms import Apply, Launch, PerThread, Term, Threads, Variable

# With a larger constant, a short run could overflow, so the assumption would not be harmless.
MAX_CONSTANT = 1 << 20
NOT_FOLLOWED = "it depends on a value that is loaded from memory or cannot be followed"
# For each comparison, its result when the left side is less, equal and greater.
COMPARISONS: dict[type, tuple[int, int, int]] = {
    tirx.LT: (1, 0, 0),
    tirx.LE: (1, 1, 0),
    tirx.EQ: (0, 1, 0),
    tirx.NE: (1, 0, 1),
    tirx.GE: (0, 1, 1),
    tirx.GT: (0, 0, 1),
}
_BITWISE: dict[type, Callable[[int, int], int]] = {
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
}


class Diverges(Exception):
    """The threads of a group disagree on a value. Those in ``args[0]`` agree with each other."""


class Evaluator:
    """Evaluates terms for ``threads``, which all have the same ``variables``."""

    def __init__(
        self,
        threads: Threads,
        variables: Mapping[Variable, Linear],
        launch: Mapping[Launch, Linear],
    ) -> None:
        self.threads, self.variables, self.launch = threads, variables, launch

    def value(self, term: Term) -> Linear:
        """Return a term's value. Raise ``Split`` or ``Diverges`` if cases must be told apart."""
        if isinstance(term, int):
            if abs(term) > MAX_CONSTANT:
                raise Unprovable(
                    "it depends on a constant so large that a counter may overflow",
                    "ring-large-constant",
                )
            return Linear(term)
        if isinstance(term, Apply):
            return self._apply(term)
        if isinstance(term, Launch):
            return self.launch[term]
        if isinstance(term, PerThread):
            number, threads = next(pair for pair in term.values if pair[1] & self.threads)
            if self.threads & ~threads:
                raise Diverges(self.threads & threads)
            return Linear(number)
        if term is None or term not in self.variables:
            raise Unprovable(NOT_FOLLOWED, "ring-unknown-value")
        return self.variables[term]

    def holds(self, term: Term) -> bool:
        """Return whether a term is not zero."""
        value = self.value(term)
        return bool(_compare(tirx.NE, value) if value.terms else value.constant)

    def span(self, term: Term) -> tuple[int, int]:
        """Return bounds on an address over the group's threads, which need not agree on it."""
        if isinstance(term, PerThread):
            numbers = [number for number, threads in term.values if threads & self.threads]
            return min(numbers), max(numbers)
        if isinstance(term, Apply) and term.dtype in ("int32", "int64"):
            combine = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
            if term.op in combine:
                left, right = map(self.span, term.args)
                ends = [combine[term.op](a, b) for a in left for b in right]
                return min(ends), max(ends)
        number = exact(self.value(term))
        return number, number

    def _apply(self, term: Apply) -> Linear:
        op, args = term.op, term.args
        if op is tirx.Select:
            return self.value(args[1] if self.holds(args[0]) else args[2])
        if op is tirx.And or op is tirx.Or:
            return Linear(int((all if op is tirx.And else any)(map(self.holds, args))))
        if op is tirx.Not:
            return Linear(int(not self.holds(args[0])))
        if op is tirx.Cast:
            if term.dtype == "bool":
                return Linear(int(self.holds(args[0])))
            return _wrapped(self.value(args[0]), term.dtype, _range_of(args[0]))
        if op is tirx.BitwiseNot:
            return _wrapped(Linear(-1).plus(self.value(args[0]), -1), term.dtype)
        if len(args) != 2:
            raise Unprovable(NOT_FOLLOWED, "ring-unknown-value")
        left, right = self.value(args[0]), self.value(args[1])
        if op in COMPARISONS:
            return Linear(_compare(op, left.plus(right, -1)))
        result = _arithmetic(op, left, right, term.dtype)
        if term.dtype in ("int32", "int64"):
            return result
        # C widens narrow operands first, so the result depends on the back end if it is too large.
        if term.dtype not in ("uint32", "uint64") and _wrapped(result, term.dtype) != result:
            raise Unprovable(f"a counter of type {term.dtype} may wrap", "ring-narrow-counter")
        return _wrapped(result, term.dtype)


def _compare(op: type, difference: Linear) -> int:
    less, equal, greater = COMPARISONS[op]
    if not difference.terms:
        return less if difference.constant < 0 else greater if difference.constant else equal
    if less != equal and is_negative(difference):
        return less
    return equal if equal == greater or is_negative(difference.plus(Linear(-1))) else greater


def _arithmetic(op: type, left: Linear, right: Linear, dtype: str) -> Linear:
    """Return the result of a binary operator, before it wraps."""
    if op is tirx.Add or op is tirx.Sub:
        return left.plus(right, 1 if op is tirx.Add else -1)
    if op is tirx.Mul:
        return product(left, right)
    if op is tirx.Min or op is tirx.Max:
        return left if is_negative(left.plus(right, -1)) == (op is tirx.Min) else right
    number = exact(right)
    if op in _BITWISE and number >= 0:  # only the low bits of the left side need to be known
        unit = 1 << number.bit_length()
        low = left.plus(quotient(left, unit), -unit)
        high = ZERO if op is tirx.BitwiseAnd else left.plus(low, -1)
        return high.plus(Linear(_BITWISE[op](exact(low), number)))
    if op in (tirx.LShift, tirx.RShift) and 0 <= number < 32:
        if op is tirx.LShift:
            return _wrapped(ZERO.plus(left, 1 << number), dtype)
        return quotient(left, 1 << number)
    if op not in (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod) or number <= 0:
        raise Unprovable(NOT_FOLLOWED, "ring-unknown-value")
    if dtype.startswith("u") and left.bounds()[0] < 0 and number.bit_count() > 1:
        raise Unprovable(
            f"an unsigned counter may wrap, and {number} does not divide its range",
            "ring-unsigned-counter",
        )
    if op in (tirx.Div, tirx.Mod) and not dtype.startswith("u") and is_negative(left):
        whole = ZERO.plus(quotient(ZERO.plus(left, -1), number), -1)
    else:
        whole = quotient(left, number)
    return whole if op in (tirx.FloorDiv, tirx.Div) else left.plus(whole, -number)


@cache
def _limits(dtype: str) -> tuple[int, int]:
    if dtype == "bool":
        return 0, 1
    if dtype.removeprefix("u") not in ("int8", "int16", "int32", "int64"):
        raise Unprovable(NOT_FOLLOWED, "ring-unknown-value")
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _range_of(term: Term) -> tuple[Any, Any]:
    """Return the range of a term's type."""
    if isinstance(term, Apply | Launch | Variable):
        return _limits(term.dtype)
    return -np.inf, np.inf


def _wrapped(value: Linear, dtype: str, within: tuple[Any, Any] = (-np.inf, np.inf)) -> Linear:
    """Return a value, which is known to lie ``within`` a range, as a type would hold it."""
    (lowest, highest), (least, most) = _limits(dtype), value.bounds()
    if lowest <= max(least, within[0]) and min(most, within[1]) <= highest:
        return value
    modulus = highest - lowest + 1
    if not value.terms:
        return Linear((value.constant - lowest) % modulus + lowest)
    return value.plus(unknown(), modulus)
