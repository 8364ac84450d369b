"""Reads operands as integers, floats or pairs of halves, and writes the results of comparisons."""

import operator
from collections.abc import Callable

import numpy as np

from ..machine import Array, Machine
from .table import Modifiers

MASK = 2**32 - 1
COMPARISONS = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def unsigned(machine: Machine, operand: str) -> Array:
    """Read 32 bits into 64. A negated register is its complement plus one, for the carry's sake."""
    if operand[0] in "-~" and not operand[1].isdigit():
        return MASK - unsigned(machine, operand[1:]) + (operand[0] == "-")
    return machine.bits(operand).astype(np.int64)


def integer(machine: Machine, operand: str, signed: bool) -> Array:
    """Read a signed or an unsigned 32-bit integer."""
    value = unsigned(machine, operand) & MASK
    return value - (value >> 31 << 32) if signed else value


def _single(machine: Machine, operand: str) -> Array:
    return machine.bits(operand).view(np.float32)


def real(machine: Machine, operand: str, read: Callable[[Machine, str], Array] = _single) -> Array:
    """Read a float, with any sign or bars around it. ``read`` decodes a register or constant."""
    if operand[0] == "-":
        return -real(machine, operand[1:], read)
    if operand[0] == "|":
        return abs(real(machine, operand.replace("|", ""), read))
    if operand[0] in "RUc":
        return read(machine, operand)
    return np.full(machine.size, float(operand.replace("QNAN", "nan")), np.float32)


def halves(bits: Array) -> Array:
    """Unpack words into a row of their low halves and a row of their high halves."""
    return np.ascontiguousarray(bits).view(np.float16).reshape(-1, 2).T.astype(np.float32)


def pack(low: Array, high: Array) -> Array:
    """Round two floats to halves, and pack them into a word."""
    return np.stack([low, high], 1).astype(np.float16).view(np.uint32)[:, 0]


def _half_pair(machine: Machine, operand: str) -> Array:
    """Read the halves that an operand such as ``R2.H0_H0`` selects."""
    name, _, choice = operand.partition(".")
    return halves(machine.bits(name))[[int(choice[1]), int(choice[4])] if choice else [0, 1]]


def half_operands(machine: Machine, operands: tuple[str, ...]) -> list[Array]:
    """Read pairs of halves. An immediate is printed as two numbers, the high half first."""
    values, rest = [], list(operands)
    while rest:
        first = rest.pop(0)
        if first.lstrip("-|")[0] in "RUc":
            pair = real(machine, first, _half_pair)
        else:
            pair = np.stack([real(machine, rest.pop(0)), real(machine, first)])
        values.append(pair.astype(np.float64))
    return values


def set_predicates(
    machine: Machine, modifiers: Modifiers, p: str, q: str, truth: Array, other: str
) -> None:
    """Write ``truth`` to ``p`` and its negation to ``q``, each combined with ``other``."""
    (combine,) = (_LOGIC[word] for word in modifiers if word in _LOGIC)
    also = machine.predicate(other)
    machine.write(p, combine(truth, also))
    machine.write(q, combine(~truth, also))
