"""Executes what a warp does together: shuffles, votes and matrix operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..machine import WARP, Array, Machine
from .operands import halves, pack, unsigned
from .table import Modifiers, instruction


def _fragment(machine: Machine, operand: str, dtype: Any, rows: int, columns: int) -> Array:
    """Return each warp's matrix. Registers of 8 rows of 16 bytes run down, then across."""
    name = operand.partition(".")[0]
    tall, wide = rows // 8, columns * np.dtype(dtype).itemsize // 16
    words = np.stack([machine.bits(name, i) for i in range(tall * wide)]).view(dtype)
    tiles = words.reshape(wide, tall, machine.size // WARP, 8, -1).transpose(2, 1, 3, 0, 4)
    return tiles.reshape(-1, rows, columns).astype(np.float32)


def _multiply(
    machine: Machine, shape: str, operands: Sequence[str], dtype: Any, accumulator: Any
) -> None:
    """Compute ``d = a @ b.T + c``. ``shape`` has the digits of m, n and k, as in "16816"."""
    d, a, b, c = operands
    rows, depth = (16, int(shape[3:])) if shape.startswith("168") else (8, int(shape[2:]))
    left, right = _fragment(machine, a, dtype, rows, depth), _fragment(machine, b, dtype, 8, depth)
    product = (left @ right.transpose(0, 2, 1)).reshape(-1, rows // 8, WARP, 2)
    parts = product.transpose(1, 3, 0, 2).reshape(-1, machine.size)
    if accumulator == np.float16:
        pairs = enumerate(parts.reshape(-1, 2, machine.size))
        sums = [pack(*(halves(machine.bits(c, i)) + pair)) for i, pair in pairs]
    else:
        sums = [
            machine.bits(c, i).view(accumulator) + part.astype(accumulator)
            for i, part in enumerate(parts)
        ]
    for i, value in enumerate(sums):
        machine.write(d, value, i)


def _transposed(words: Array) -> Array:
    matrices = words.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1)
    return np.ascontiguousarray(matrices).view(np.uint32).ravel()


@instruction("SHFL")
def shuffle(machine: Machine, modifiers: Modifiers, p: str, d: str, a: str, b: str, c: str) -> None:
    """Read ``a`` from another lane. ``c`` holds the mask of a segment and its last lane."""
    step, limits, lane = unsigned(machine, b) & 31, unsigned(machine, c), machine.lane
    segment = limits >> 8 & 31
    bound = lane & segment | limits & 31 & ~segment
    source = {
        "UP": lane - step,
        "DOWN": lane + step,
        "BFLY": lane ^ step,
        "IDX": lane & segment | step & ~segment,
    }[modifiers[0]]
    inside = source >= bound if modifiers[0] == "UP" else source <= bound
    machine.write(
        d, machine.bits(a)[np.arange(machine.size) - lane + np.where(inside, source, lane)]
    )
    machine.write(p, inside)


@instruction("VOTE", "VOTEU")
def vote(machine: Machine, modifiers: Modifiers, *operands: str) -> None:
    """Test a predicate across the warp, and optionally write the ballot."""
    *ballot, p, a = operands
    yes, no = (
        (machine.lanes & votes).reshape(-1, WARP)
        for votes in (machine.predicate(a), ~machine.predicate(a))
    )
    for d in ballot:
        machine.write(d, (yes << np.arange(WARP)).sum(1).repeat(WARP))
    machine.write(p, (yes.any(1) if modifiers[0] == "ANY" else ~no.any(1)).repeat(WARP))


@instruction("HMMA")
def multiply_half_matrices(machine: Machine, modifiers: Modifiers, *operands: str) -> None:
    """Multiply matrices of halves, and accumulate in halves or floats."""
    _multiply(
        machine,
        modifiers[0],
        operands,
        np.float16,
        np.float16 if "F16" in modifiers else np.float32,
    )


@instruction("IMMA")
def multiply_byte_matrices(machine: Machine, modifiers: Modifiers, *operands: str) -> None:
    """Multiply matrices of bytes, and accumulate in words."""
    _multiply(machine, modifiers[0], operands, np.int8 if "S8" in modifiers else np.uint8, np.int32)


@instruction("MOVM")
def transpose_matrix(machine: Machine, modifiers: Modifiers, d: str, a: str) -> None:
    """Transpose an 8 by 8 matrix of halves across the warp."""
    machine.write(d, _transposed(machine.bits(a)))


@instruction("LDSM")
def load_matrices(machine: Machine, modifiers: Modifiers, d: str, address: str) -> None:
    """Load one, two or four 8 by 8 matrices. Each of the first lanes names a row."""
    count = int(modifiers[2]) if len(modifiers) > 2 else 1
    rows = (
        machine.access("shared", address, 16, machine.lanes & (machine.lane < 8 * count)).reshape(
            -1, 4, 8
        )
        // 4
    )
    for i in range(count):
        words = machine.spaces["shared"].view(np.uint32)[rows[:, i, :, None] + np.arange(4)].ravel()
        machine.write(d, _transposed(words) if "MT88" in modifiers else words, i)
