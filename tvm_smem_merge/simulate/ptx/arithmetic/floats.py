"""Floating-point arithmetic, on float64. The caller rounds each result to its own type."""

from functools import reduce

import numpy as np

from ...values import Array
from .formats import Modifiers, format_of


def add(modifiers: Modifiers, a: Array, b: Array) -> Array:
    """Return ``a + b``, such that rounding it to a narrower type rounds the exact sum.

    An inexact sum is moved to its odd neighbour, so that it is never mistaken for a tie or for a
    number of the narrower type.
    """
    total = a + b
    if modifiers.get("rnd") == "rm":  # an exact zero is negative in this mode alone
        total = -(-a - b)
    if modifiers.get("type") == "f64":
        return total
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    is_moved = np.isfinite(error) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(is_moved, np.nextafter(total, np.copysign(np.inf, error)), total)


def minimum(modifiers: Modifiers, *operands: Array) -> Array:
    """Run ``min``, on floats or on integers."""
    return _extreme(modifiers, operands, is_max=False)


def maximum(modifiers: Modifiers, *operands: Array) -> Array:
    """Run ``max``, on floats or on integers."""
    return _extreme(modifiers, operands, is_max=True)


def _extreme(modifiers: Modifiers, operands: tuple[Array, ...], is_max: bool) -> Array:
    """Return the largest or the smallest operand. NaN is ignored unless ``NaN`` is given."""

    def pick(a: Array, b: Array) -> Array:
        # Of two zeros, the negative one is the smaller.
        is_less = (a < b) | ((a == b) & np.signbit(a))
        result = np.where(is_less != is_max, a, b)
        if modifiers.get("nan"):
            return np.where(np.isnan(a) | np.isnan(b), np.nan, result)
        return np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))

    result = reduce(pick, map(np.abs, operands) if modifiers.get("abs") else operands)
    if modifiers.get("xorsign"):
        return np.where(np.signbit(operands[0]) ^ np.signbit(operands[1]), -result, result)
    return np.maximum(result, 0) if modifiers.get("relu") else result


def has_property(modifiers: Modifiers, a: Array) -> Array:
    """Run ``testp``, for which zero counts as a normal number."""
    is_subnormal = (a != 0) & (np.abs(a) < np.finfo(format_of(modifiers["type"]).dtype).tiny)
    return {
        "finite": np.isfinite(a),
        "infinite": np.isinf(a),
        "number": ~np.isnan(a),
        "notanumber": np.isnan(a),
        "normal": np.isfinite(a) & ~is_subnormal,
        "subnormal": is_subnormal,
    }[modifiers["op"]]
