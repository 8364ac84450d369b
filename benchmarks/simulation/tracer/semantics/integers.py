"""Executes moves, integer arithmetic and logic."""

import re
from collections.abc import Sequence

import numpy as np

from ..machine import Array, Machine
from .operands import COMPARISONS, MASK, integer, set_predicates, unsigned
from .table import Modifiers, instruction


def _split(operands: Sequence[str]) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
    """Return the leading predicates, the values and the trailing predicates."""
    values = [i for i, each in enumerate(operands) if not re.fullmatch(r"!?U?P[\dT]", each)]
    first, end = values[0], values[-1] + 1
    return operands[:first], operands[first:end], operands[end:]


def _carries(machine: Machine, predicates: Sequence[str]) -> Array:
    return sum(machine.predicate(operand).astype(np.int64) for operand in predicates)


def _write_sum(machine: Machine, d: str, total: Array, carry_out: Sequence[str]) -> None:
    machine.write(d, total)
    for i, operand in enumerate(carry_out):
        machine.write(operand, total >> 32 > i)


def _truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    result = np.zeros_like(a)
    for i in range(8):
        if table >> i & 1:
            result = result | (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    return result


@instruction("MOV", "UMOV", "R2UR", "ULDC", "CS2R")
def move(machine: Machine, modifiers: Modifiers, d: str, a: str, *lane_mask: str) -> None:
    """Copy one word, or two."""
    for word in range(2 if "64" in modifiers or (a == "SRZ" and "32" not in modifiers) else 1):
        machine.write(d, machine.bits(a, word), word)


@instruction("S2R", "S2UR")
def read_special(machine: Machine, modifiers: Modifiers, d: str, a: str) -> None:
    """Read the index of the lane, the thread or the block."""
    machine.write(d, machine.special[a])


@instruction("IADD3", "UIADD3")
def add(machine: Machine, modifiers: Modifiers, d: str, *operands: str) -> None:
    """Add three integers and any carries."""
    carry_out, values, carry_in = _split(operands)
    total = sum(unsigned(machine, value) for value in values) + _carries(machine, carry_in)
    _write_sum(machine, d, total, carry_out)


@instruction("IMAD", "UIMAD")
def multiply_add(machine: Machine, modifiers: Modifiers, d: str, *operands: str) -> None:
    """Compute ``a * b + c``: its low word, its high word, or both."""
    carry_out, (a, b, c), carry_in = _split(operands)
    signed = "U32" not in modifiers
    product = integer(machine, a, signed) * integer(machine, b, signed)
    if not {"WIDE", "HI"} & {*modifiers}:
        total = (product & MASK) + unsigned(machine, c) + _carries(machine, carry_in)
        _write_sum(machine, d, total, carry_out)
        return
    low = (product & MASK) + machine.bits(c) + _carries(machine, carry_in)
    high = (product >> 32 & MASK) + machine.bits(c, 1) + (low >> 32)
    if "WIDE" in modifiers:
        machine.write(d, low)
    machine.write(d, high, int("WIDE" in modifiers))
    for operand in carry_out:
        machine.write(operand, high > MASK)


@instruction("LEA", "ULEA")
def shift_add(machine: Machine, modifiers: Modifiers, d: str, *operands: str) -> None:
    """Add ``b`` to the low or the high word of a shifted ``a``."""
    carry_out, (a, b, *high, shift), carry_in = _split(operands)
    wide = integer(machine, a, "SX32" in modifiers) + sum(unsigned(machine, c) << 32 for c in high)
    part = wide >> 32 - int(shift, 16) if "HI" in modifiers else wide << int(shift, 16)
    total = (part & MASK) + unsigned(machine, b) + _carries(machine, carry_in)
    _write_sum(machine, d, total, carry_out)


@instruction("LOP3", "ULOP3")
def bitwise(machine: Machine, modifiers: Modifiers, *operands: str) -> None:
    """Apply a truth table to the bits of three words."""
    nonzero, (d, a, b, c, table), (other,) = _split(operands)
    result = _truth_table(int(table, 16), machine.bits(a), machine.bits(b), machine.bits(c))
    also = machine.predicate(other)
    machine.write(d, result)
    truth = (result != 0) & also if "PAND" in modifiers else (result != 0) | also
    for operand in nonzero:
        machine.write(operand, truth)


@instruction("PLOP3", "UPLOP3")
def predicate_logic(
    machine: Machine,
    modifiers: Modifiers,
    p: str,
    q: str,
    a: str,
    b: str,
    c: str,
    first: str,
    second: str,
) -> None:
    """Apply two truth tables to three predicates."""
    inputs = [machine.predicate(operand) for operand in (a, b, c)]
    machine.write(p, _truth_table(int(first, 16), *inputs))
    machine.write(q, _truth_table(int(second, 16), *inputs))


@instruction("SHF", "USHF")
def funnel_shift(
    machine: Machine, modifiers: Modifiers, d: str, low: str, shift: str, high: str
) -> None:
    """Shift a pair of words, and keep one of them."""
    width = 64 if {"U64", "S64"} & {*modifiers} else 32
    count = unsigned(machine, shift)
    count = count % width if "W" in modifiers else count.clip(0, min(width, 63))
    wide = unsigned(machine, low) | unsigned(machine, high) << 32
    if not {"S32", "S64"} & {*modifiers}:
        wide, count = wide.view(np.uint64), count.view(np.uint64)
    wide = wide << count if "L" in modifiers else wide >> count
    machine.write(d, wide >> 32 if "HI" in modifiers else wide)


@instruction("ISETP", "UISETP")
def compare(
    machine: Machine,
    modifiers: Modifiers,
    p: str,
    q: str,
    a: str,
    b: str,
    other: str,
    low_words: str = "",
) -> None:
    """Compare integers. For 64 bits, ``low_words`` holds the comparison of the low words."""
    x, y = (integer(machine, operand, "U32" not in modifiers) for operand in (a, b))
    truth = COMPARISONS[modifiers[0]](x, y)
    truth = np.where(x == y, machine.predicate(low_words), truth) if low_words else truth
    set_predicates(machine, modifiers, p, q, truth, other)


@instruction("SEL", "USEL")
def select(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str, p: str) -> None:
    """Take ``a`` where ``p`` holds, and ``b`` elsewhere."""
    machine.write(d, np.where(machine.predicate(p), unsigned(machine, a), unsigned(machine, b)))


@instruction("IMNMX")
def min_or_max(machine: Machine, modifiers: Modifiers, d: str, a: str, b: str, p: str) -> None:
    """Take the minimum where ``p`` holds, and the maximum elsewhere."""
    x, y = (integer(machine, operand, "U32" not in modifiers) for operand in (a, b))
    machine.write(d, np.where(machine.predicate(p), np.minimum(x, y), np.maximum(x, y)))


@instruction("IABS")
def absolute(machine: Machine, modifiers: Modifiers, d: str, a: str) -> None:
    """Take the absolute value."""
    machine.write(d, abs(integer(machine, a, True)))


@instruction("SGXT", "USGXT")
def extend(machine: Machine, modifiers: Modifiers, d: str, a: str, width: str) -> None:
    """Extend the low ``width`` bits with their sign, or with zeros."""
    spare = 64 - unsigned(machine, width)
    top = unsigned(machine, a) << spare
    if "U32" in modifiers:
        top, spare = top.view(np.uint64), spare.view(np.uint64)
    machine.write(d, top >> spare)


@instruction("PRMT", "UPRMT")
def permute(machine: Machine, modifiers: Modifiers, d: str, a: str, selector: str, b: str) -> None:
    """Pick four of the eight bytes of ``a`` and ``b``, or their signs."""
    wide = unsigned(machine, a) | unsigned(machine, b) << 32
    choices, result = unsigned(machine, selector), np.zeros_like(wide)
    for i in range(4):
        choice = choices >> 4 * i
        byte = wide >> 8 * (choice & 7) & 0xFF
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    machine.write(d, result)


@instruction("P2R")
def pack_predicates(
    machine: Machine, modifiers: Modifiers, d: str, all_predicates: str, a: str, mask: str
) -> None:
    """Store predicates as bits of a register."""
    flags = sum(machine.predicate(f"P{i}").astype(np.int64) << i for i in range(7))
    shift = 8 * int(modifiers[0][1]) if modifiers else 0
    chosen = int(mask, 16) << shift
    machine.write(d, unsigned(machine, a) & ~chosen | flags << shift & chosen)


@instruction("R2P")
def unpack_predicates(
    machine: Machine, modifiers: Modifiers, all_predicates: str, a: str, mask: str
) -> None:
    """Load predicates from bits of a register."""
    name, _, byte = a.partition(".B")
    flags = unsigned(machine, name) >> 8 * int(byte or 0)
    for i in range(7):
        if int(mask, 16) >> i & 1:
            machine.write(f"P{i}", flags >> i & 1 > 0)
