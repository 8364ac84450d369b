"""Converts between a register's bits and the numbers that a PTX type packs into it.

Numbers have a row for each thread and a column for each packed element, the lowest bits first.
Floats of every format are held as float64, and are rounded only when they are encoded.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ....errors import CheckError
from ...values import Array

Modifiers = Mapping[str, str]


class Format(NamedTuple):
    """A PTX type: ``lanes`` elements of ``dtype``, which lie ``bits`` apart in a register.

    ``precision`` is a float's bits of mantissa, and is None for an integer.
    """

    name: str
    dtype: np.dtype[Any]
    bits: int
    lanes: int
    precision: int | None


# Each float's numpy type, the bits that it takes in a register, and its bits of mantissa.
_FLOATS = {
    "f64": ("float64", 64, 52),
    "f32": ("float32", 32, 23),
    "tf32": ("float32", 32, 10),
    "f16": ("float16", 16, 10),
    "bf16": ("bfloat16", 16, 7),
    "e4m3": ("float8_e4m3fn", 8, 3),
    "e5m2": ("float8_e5m2", 8, 2),
    "ue8m0": ("float8_e8m0fnu", 8, 0),
    "e2m3": ("float6_e2m3fn", 8, 3),
    "e3m2": ("float6_e3m2fn", 8, 2),
    "e2m1": ("float4_e2m1fn", 4, 1),
}
_limits: Callable[[Any], Any] = cache(ml_dtypes.finfo)
_WITHOUT_NAN = "e2m3", "e3m2", "e2m1"
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@cache
def format_of(token: str) -> Format:
    """Return the format of a PTX type such as "s32" or "bf16x2"."""
    name, _, count = token.partition("x")
    lanes = int(count or 1)
    if name in _FLOATS:
        dtype, bits, precision = _FLOATS[name]
        return Format(name, np.dtype(dtype), bits, lanes, precision)
    if name == "pred":
        return Format(name, np.dtype(bool), 32, 1, None)
    # TVM's table writes "b32i" for a "b32" that takes no float.
    if integer := re.fullmatch(r"([bus])(8|16|32|64)i?", name):
        sign = "int" if integer[1] == "s" else "uint"
        return Format(name, np.dtype(sign + integer[2]), int(integer[2]), lanes, None)
    raise CheckError(f"check does not model the PTX type {token}")


def unsigned(data: Array) -> Array:
    """Return an array's bits as unsigned integers of the same width."""
    return data.view(f"u{data.itemsize}")


def decode(registers: Array, form: Format, modifiers: Modifiers) -> Array:
    """Return the numbers in each thread's registers."""
    if form.name == "pred":
        return registers != 0
    words = unsigned(registers)
    if form.lanes > 1:
        shifts = (np.arange(form.lanes) * form.bits).astype(words.dtype)
        words = words >> shifts & (1 << form.bits) - 1
    numbers = words.astype(f"u{form.dtype.itemsize}").view(form.dtype)
    if form.precision is None:
        return numbers
    return _flushed(numbers.astype(np.float64), form, modifiers)


def encode(numbers: Array, form: Format, modifiers: Modifiers) -> Array:
    """Return the registers that hold these numbers, after rounding and clamping them."""
    if form.name == "pred":
        return (numbers != 0).astype(np.uint32)
    if form.precision is not None:
        numbers = _rounded(_clamped(numbers.astype(np.float64), modifiers), form, modifiers)
        numbers = _flushed(numbers, form, modifiers)
    elements = numbers.astype(form.dtype)
    if form.lanes == 1:
        return elements
    word = np.dtype(f"u{form.bits * form.lanes // 8}")
    shifts = (np.arange(form.lanes) * form.bits).astype(word)
    return np.bitwise_or.reduce(unsigned(elements).astype(word) << shifts, 1, keepdims=True)


def _flushed(numbers: Array, form: Format, modifiers: Modifiers) -> Array:
    """Apply ``ftz``, which turns subnormal numbers into zeros of the same sign."""
    # In an instruction with two types, such as cvt, only the 32-bit floats are flushed.
    is_exempt = form.name != "f32" and "atype" in modifiers
    if not modifiers.get("ftz") or is_exempt:
        return numbers
    is_subnormal = np.abs(numbers) < float(_limits(form.dtype).smallest_normal)
    return np.where(is_subnormal, np.copysign(0, numbers), numbers)


def _clamped(numbers: Array, modifiers: Modifiers) -> Array:
    """Apply ``sat``, which also turns NaN into zero, and ``relu``, which keeps it."""
    if modifiers.get("sat"):
        return np.where(numbers > 0, np.minimum(numbers, 1), 0)
    if modifiers.get("relu"):
        return np.where(numbers <= 0, 0, numbers)
    return numbers


def spacing(numbers: Array, form: Format) -> Array:
    """Return the distance between the two floats of this format that enclose each number."""
    exponents = np.maximum(np.frexp(numbers)[1] - 1, _limits(form.dtype).minexp)
    return np.ldexp(1.0, exponents - form.precision)


def _rounded(numbers: Array, form: Format, modifiers: Modifiers) -> Array:
    """Round to a format's precision and range. Approximate instructions round to nearest."""
    if form.name == "f64":
        return numbers
    assert form.precision is not None
    mode = modifiers.get("rnd") or modifiers.get("mode", "")
    mode = mode if mode in ROUNDINGS else "rn"
    limits = _limits(form.dtype)
    if form.name == "ue8m0":  # this format has neither a sign nor a zero
        numbers = np.maximum(np.abs(numbers), float(limits.smallest_normal))
    step = spacing(numbers, form)
    result = ROUNDINGS[mode](numbers / step) * step
    largest = min(float(limits.max), (2 - 2.0**-form.precision) * 2.0 ** (limits.maxexp - 1))
    if modifiers.get("satfinite"):
        result = np.clip(result, -largest, largest)
        return np.nan_to_num(result, nan=largest) if form.name in _WITHOUT_NAN else result
    # A finite number overflows to infinity unless it is rounded towards zero.
    is_inwards = {"rz": True, "rm": numbers > 0, "rp": numbers < 0}.get(mode, False)
    overflow = np.where(is_inwards & np.isfinite(numbers), largest, np.inf)
    return np.where(np.abs(result) > largest, np.copysign(overflow, numbers), result)
