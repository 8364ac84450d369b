"""``cvt``. Rounding to a float's format is left to the caller, as for all arithmetic."""

import numpy as np

from ...values import Array
from .formats import ROUNDINGS, Format, Modifiers, format_of, spacing


def convert(modifiers: Modifiers, *sources: Array) -> Array:
    """Run ``cvt``. Of two sources, the first goes to the upper half of the result."""
    numbers, target = np.hstack(sources[::-1]), format_of(modifiers["dtype"])
    if modifiers["rnd"].endswith("i"):
        numbers = ROUNDINGS[modifiers["rnd"].removesuffix("i")](numbers)
    if target.precision is not None:
        return numbers
    if numbers.dtype.kind == "f":
        return _to_integers(numbers, target, modifiers["atype"])
    if modifiers["sat"]:
        old, new = np.iinfo(numbers.dtype), np.iinfo(target.dtype)
        return np.clip(numbers, max(old.min, new.min), min(old.max, new.max))
    return numbers


def _to_integers(numbers: Array, target: Format, source: str) -> Array:
    """Convert whole floats, which always saturates. NaN gives zero unless a type has 64 bits."""
    limits = np.iinfo(target.dtype)
    result = np.clip(np.nan_to_num(numbers), limits.min, limits.max).astype(target.dtype)
    result[numbers >= limits.max] = limits.max  # float64 cannot hold the largest 64-bit integers
    if source == "f64" or target.bits == 64:
        result[np.isnan(numbers)] = limits.min or 1 << target.bits - 1
    return result


def convert_stochastically(modifiers: Modifiers, a: Array, b: Array, random: Array) -> Array:
    """Run ``cvt.rs`` to a pair of 16-bit floats.

    Each half of ``random`` is added to the dropped bits, and a carry rounds away from zero.
    """
    numbers, target = np.hstack([b, a]), format_of(modifiers["dtype"])
    assert target.precision is not None
    scale = 1 << 23 - target.precision
    fractions = np.hstack([random, random >> 16]) % scale / scale
    step = spacing(numbers, target)
    return np.copysign(np.floor(np.abs(numbers) / step + fractions) * step, numbers)
