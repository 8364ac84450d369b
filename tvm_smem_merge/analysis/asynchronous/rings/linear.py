"""Integers that are linear in unknown symbols, and the cases that decide questions about them.

    k = 3 + 8 * j, with j >= 0      k % 4 is 3, and k < 0 is false, whatever j is
    k < 100                         raises Split, with the cases j <= 12 and j >= 13

The cases of a split always cover every value of its symbol. Nothing here wraps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from ....errors import Unprovable

MAX_CASES = 64
_NUMBERS = count(-1, -1)  # canonical symbols are numbered from 0 upwards


class Symbol(NamedTuple):
    """An unknown integer from ``least`` to ``most``. Either bound may be infinite."""

    number: int
    least: Any
    most: Any

    @property
    def width(self) -> Any:
        return self.most - self.least


class Linear(NamedTuple):
    """A constant plus a multiple of each of some symbols."""

    constant: int
    terms: tuple[tuple[Symbol, int], ...] = ()

    def plus(self, other: Linear, times: int = 1) -> Linear:
        """Return ``self + times * other``."""
        constant = self.constant + times * other.constant
        if not other.terms:
            return Linear(constant, self.terms)
        if not self.terms and times == 1:
            return Linear(constant, other.terms)
        factors = dict(self.terms)
        for symbol, factor in other.terms:
            factors[symbol] = factors.get(symbol, 0) + times * factor
        return Linear(constant, tuple(sorted(term for term in factors.items() if term[1])))

    def bounds(self) -> tuple[Any, Any]:
        """Return the least and the greatest value."""
        least = most = self.constant
        for symbol, factor in self.terms:
            ends = factor * symbol.least, factor * symbol.most
            least, most = least + min(ends), most + max(ends)
        return least, most

    def without(self, symbol: Symbol) -> Linear:
        """Return the value less its multiple of ``symbol``."""
        return Linear(self.constant, tuple(term for term in self.terms if term[0] != symbol))

    def substituted(self, symbol: Symbol, value: Linear) -> Linear:
        """Return the value with another in place of a symbol."""
        factor = self.terms and dict(self.terms).get(symbol)
        return self.without(symbol).plus(value, factor) if factor else self

    @property
    def stride(self) -> int:
        """The greatest number that divides every factor."""
        return math.gcd(*(factor for _, factor in self.terms))


ZERO = Linear(0)


class Split(Exception):
    """The answer depends on ``symbol``, so the caller must ask again with each of ``cases``."""

    def __init__(self, symbol: Symbol, cases: Iterable[Linear]) -> None:
        self.symbol, self.cases = symbol, list(cases)


def unknown(least: Any = -math.inf, most: Any = math.inf) -> Linear:
    """Return a new value that may be any integer from ``least`` to ``most``."""
    if least == most:
        return Linear(least)
    return Linear(0, ((Symbol(next(_NUMBERS), least, most), 1),))


def _cut(symbol: Symbol, first_above: int) -> Split:
    below, above = unknown(symbol.least, first_above - 1), unknown(first_above, symbol.most)
    return Split(symbol, (below, above))


def exact(value: Linear) -> int:
    """Return the one number that a value stands for, splitting it if it stands for a few."""
    if not value.terms:
        return value.constant
    symbol = max((symbol for symbol, _ in value.terms), key=lambda symbol: symbol.width)
    if symbol.width >= MAX_CASES:
        raise Unprovable(
            "a stage, a phase or a size is known only at run time", "ring-run-time-stage"
        )
    raise Split(symbol, map(Linear, range(symbol.least, symbol.most + 1)))


def is_negative(value: Linear) -> bool:
    """Return whether a value is below zero, or raise the split that comes nearer to an answer."""
    least, most = value.bounds()
    if most < 0 or least >= 0:
        return bool(most < 0)
    stride = value.stride
    value = Linear(value.constant // stride, tuple((s, f // stride) for s, f in value.terms))
    # Cutting would never end if two unbounded symbols are compared, as in `tile < tiles`.
    endless = [term for term in value.terms if math.isinf(term[0].width)]
    if len(endless) > 1 and math.isinf(least) and math.isinf(most):
        for symbol, factor in sorted(endless, key=lambda term: term[0].least):
            if abs(factor) == 1:  # the difference takes this symbol's place
                raise Split(symbol, [unknown().plus(value.without(symbol), -factor)])
    for symbol, factor in sorted(value.terms, key=lambda term: -abs(term[1])):
        for rest in filter(math.isfinite, value.without(symbol).bounds()):
            sign_changes_at = -(rest // factor) if factor > 0 else rest // -factor + 1
            if symbol.least < sign_changes_at <= symbol.most:
                raise _cut(symbol, sign_changes_at)
    return exact(value) < 0


def quotient(value: Linear, divisor: int) -> Linear:
    """Return the value divided by a positive number, rounded down."""
    if not value.terms:
        return Linear(value.constant // divisor)
    whole = tuple((s, factor // divisor) for s, factor in value.terms if factor % divisor == 0)
    rest = Linear(value.constant, tuple(term for term in value.terms if term[1] % divisor))
    for symbol, factor in rest.terms:
        period = divisor // math.gcd(divisor, factor)
        if symbol.width >= 2 * period:
            raise Split(symbol, _in_periods(symbol, period, -(rest.constant // factor) % period))
    result = rest.bounds()[0] // divisor
    while not is_negative(rest.plus(Linear((result + 1) * divisor), -1)):
        result += 1
    return Linear(result, whole)


def _in_periods(symbol: Symbol, period: int, start: int) -> list[Linear]:
    """Return a symbol's values as whole periods from ``start``, and those left at either end."""
    first, last, ends = symbol.least, symbol.most, []
    if math.isfinite(first):
        first = -((start - first) // period)
        ends.append((symbol.least, start + first * period - 1))
    if math.isfinite(last):
        last = (last + 1 - start) // period - 1
        ends.append((start + (last + 1) * period, symbol.most))
    whole = unknown(start, start + period - 1).plus(unknown(first, last), period)
    return [whole, *(unknown(least, most) for least, most in ends if least <= most)]


def product(left: Linear, right: Linear) -> Linear:
    """Return a product. Of a product of symbols, only its sign and a divisor are kept."""
    left_symbols, right_symbols = Linear(0, left.terms), Linear(0, right.terms)
    result = ZERO.plus(left, right.constant).plus(right_symbols, left.constant)
    if not left.terms or not right.terms:
        return result
    is_positive = left_symbols.bounds()[0] >= 0 and right_symbols.bounds()[0] >= 0
    return result.plus(unknown(0) if is_positive else unknown(), left.stride * right.stride)


def remainder_only(value: Linear, period: int, large: int) -> Linear:
    """Widen the value to all that have the same remainder, from ``large`` on."""
    least = value.bounds()[0]
    if not value.terms and abs(value.constant) < large:
        return value
    step = math.gcd(period, value.stride)
    if least < 0:
        return Linear(value.constant % step).plus(unknown(), step)
    return Linear(min(least, large + (least - large) % step)).plus(unknown(0), step)


def without_floor(value: Linear) -> Linear:
    """Widen the value by dropping the lower bound on its unbounded terms."""
    endless = Linear(0, tuple((s, f) for s, f in value.terms if s.most == math.inf and f > 0))
    if not endless.terms or value.bounds()[0] < 0:
        return value
    bounded, stride = value.plus(endless, -1), endless.stride
    # The value is not negative, so the endless terms make at least this many strides.
    return bounded.plus(unknown(-(bounded.bounds()[0] // stride)), stride)


def canonical(values: Sequence[Linear]) -> list[Linear]:
    """Return values that stand for the same tuples of numbers, with symbols in a standard form.

    Symbols start at zero if they have a bound, and two that always occur together become one.
    """
    constants = [value.constant for value in values]
    columns: dict[Symbol, list[int]] = {}
    for row, value in enumerate(values):
        for symbol, factor in value.terms:
            columns.setdefault(symbol, [0] * len(values))[row] = factor
    ranges: dict[tuple[int, ...], tuple[Any, Any]] = {}
    for symbol, column in columns.items():
        least, most = symbol.least, symbol.most
        if math.isinf(least) and math.isfinite(most):
            least, most, column = -most, math.inf, [-factor for factor in column]
        if math.isfinite(least):
            constants = [c + factor * least for c, factor in zip(constants, column, strict=True)]
            least, most = 0, most - least
        others = ranges.get(tuple(column), (0, 0))
        ranges[tuple(column)] = least + others[0], most + others[1]
    endless = [column for column, ends in ranges.items() if ends == (0, math.inf)]
    kept = sorted(
        column
        for column, (least, _) in ranges.items()
        if least < 0 or not any(_is_multiple(column, other) for other in endless)
    )
    symbols = [(Symbol(number, *ranges[column]), column) for number, column in enumerate(kept)]
    return [
        Linear(constant, tuple((symbol, column[row]) for symbol, column in symbols if column[row]))
        for row, constant in enumerate(constants)
    ]


def _is_multiple(column: Sequence[int], other: Sequence[int]) -> bool:
    """Return whether a column of factors is two or more times another."""
    times = math.gcd(*column) // math.gcd(*other)
    return times > 1 and all(a == times * b for a, b in zip(column, other, strict=True))
