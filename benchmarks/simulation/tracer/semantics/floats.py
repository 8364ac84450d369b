"""Executes arithmetic on floats and halves, and conversions."""

import operator
from typing import Any

import numpy as np

from ...errors import TraceError
from ..machine import Machine
from .operands import COMPARISONS, half_operands, pack, real, set_predicates, unsigned
from .table import Modifiers, instruction

_FUNCTIONS: dict[str, Any] = {
    "EX2": np.exp2,
    "LG2": np.log2,
    "RCP": np.reciprocal,
    "SQRT": np.sqrt,
    "TANH": np.tanh,
    "RSQ": lambda x: x**-0.5,
    "SIN": lambda x: np.sin(2 * np.pi * x),
    "COS": lambda x: np.cos(2 * np.pi * x),
}
_SCALES = {"D2": 0.5, "D4": 0.25, "D8": 0.125, "M2": 2, "M4": 4, "M8": 8}
_ROUNDINGS = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}


@instruction("FADD")
def add(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str) -> None:
    """Add two floats."""
    machine.write(d, real(machine, a) + real(machine, b))


@instruction("FMUL")
def multiply(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str) -> None:
    """Multiply two floats, and scale the product by a power of two."""
    scale = np.float32(next((_SCALES[word] for word in modifiers if word in _SCALES), 1))
    machine.write(d, real(machine, a) * real(machine, b) * scale)


@instruction("FFMA")
def multiply_add(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str, c: str) -> None:
    """Compute ``a * b + c`` in double precision, and round it."""
    total = real(machine, a).astype(np.float64) * real(machine, b) + real(machine, c)
    machine.write(d, total.astype(np.float32))


@instruction("FMNMX")
def min_or_max(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str, p: str) -> None:
    """Take the minimum where ``p`` holds, and the maximum elsewhere."""
    x, y = real(machine, a), real(machine, b)
    machine.write(d, np.where(machine.predicate(p), np.fmin(x, y), np.fmax(x, y)))


@instruction("FSEL")
def select(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str, p: str) -> None:
    """Take ``a`` where ``p`` holds, and ``b`` elsewhere."""
    machine.write(d, np.where(machine.predicate(p), real(machine, a), real(machine, b)))


@instruction("FSETP")
def compare(
    machine: Machine, modifiers: Modifiers, p: str, q: str, a: str, b: str, other: str
) -> None:
    """Compare floats. A comparison that ends in U also holds if either is NaN."""
    x, y = real(machine, a), real(machine, b)
    ordered = COMPARISONS[modifiers[0][:2]](x, y)
    truth = np.where(np.isnan(x) | np.isnan(y), modifiers[0].endswith("U"), ordered)
    set_predicates(machine, modifiers, p, q, truth, other)


@instruction("MUFU")
def special_function(machine: Machine, modifiers: Modifiers, d: str, a: str) -> None:
    """Apply a function such as the reciprocal. Angles are in turns."""
    machine.write(d, _FUNCTIONS[modifiers[0]](real(machine, a)).astype(np.float32))


@instruction("I2F", "I2FP")
def from_integer(machine: Machine, modifiers: Modifiers, d: str, a: str) -> None:
    """Convert an integer, or a part of a register, to a float or a half."""
    name, _, part = a.partition(".")
    kind = next((word for word in modifiers if word[0] in "SU"), "S32")
    if kind.endswith("64"):
        value = unsigned(machine, name) | machine.bits(name, 1).astype(np.int64) << 32
    else:
        shift = {"B": 8, "H": 16}[part[0]] * int(part[1]) if part else 0
        dtype = kind.replace("U", "uint").replace("S", "int")
        value = (unsigned(machine, name) >> shift).astype(dtype)
    machine.write(d, pack(value, value * 0) if "F16" in modifiers else value.astype(np.float32))


@instruction("F2I")
def to_integer(machine: Machine, modifiers: Modifiers, d: str, a: str) -> None:
    """Round a float to an integer, with saturation."""
    rounding = next((_ROUNDINGS[word] for word in modifiers if word in _ROUNDINGS), np.rint)
    limits = np.iinfo(np.uint32 if "U32" in modifiers else np.int32)
    rounded = np.nan_to_num(rounding(real(machine, a).astype(np.float64)))
    machine.write(d, rounded.clip(limits.min, limits.max).astype(np.int64))


@instruction("F2FP")
def to_halves(machine: Machine, modifiers: Modifiers, d: str, high: str, low: str) -> None:
    """Round two floats to a pair of halves."""
    if "BF16" in modifiers:
        raise TraceError("the tracer does not know bfloat16")
    machine.write(d, pack(real(machine, low), real(machine, high)))


@instruction("HADD2")
def add_halves(machine: Machine, modifiers: Modifiers, d: str, *operands: str) -> None:
    """Add pairs of halves. With F32, widen the low sum."""
    total = operator.add(*half_operands(machine, operands))
    machine.write(d, total[0].astype(np.float32) if "F32" in modifiers else pack(*total))


@instruction("HMUL2")
def multiply_halves(machine: Machine, modifiers: Modifiers, d: str, *operands: str) -> None:
    """Multiply pairs of halves."""
    machine.write(d, pack(*operator.mul(*half_operands(machine, operands))))


@instruction("HFMA2")
def multiply_add_halves(machine: Machine, modifiers: Modifiers, d: str, *operands: str) -> None:
    """Compute ``a * b + c`` on pairs of halves."""
    a, b, c = half_operands(machine, operands)
    machine.write(d, pack(*(a * b + c)))
