"""Gives sample values to whatever is known only at run time, along one axis of an array.

An array's last axis is a vector's lanes, the one before it the threads, and the one before that
the samples. Each further axis is a loop, with the outermost loop last.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np


class Sample(NamedTuple):
    """One input to a kernel.

    ``size`` is the value of each parameter, and the step between the first integers of each
    buffer, as between the offsets of a ragged tensor. ``progress`` says which block runs, and which
    iteration of an outer loop, from 0 for the first to 1 for the last. In an ``irregular`` sample
    the parameters differ, loaded integers are small and of either sign, and tensors are misaligned.
    """

    size: int
    progress: float
    irregular: bool = False


SAMPLES = (
    Sample(0, 0),
    Sample(1, 0),
    Sample(37, 1),
    Sample(48, 0.3),  # rows of this length keep vectors aligned
    Sample(1 << 16, 0),  # more than fits, so that a loop reaches the end of its buffer
    Sample(200, 0.5, irregular=True),
)
SAMPLE_AXIS = -3
NUMBERS = np.arange(len(SAMPLES)).reshape(-1, 1, 1)
SIZES, PROGRESS, IRREGULAR = (
    np.array(column).reshape(-1, 1, 1) for column in zip(*SAMPLES, strict=True)
)
_OFFSETS = 4
"""How many of a buffer's first integers are multiples of the sample's size."""
_MAX_LOADED = 4096
"""The bound on the other signed integers. They may be indices, whose products must not overflow."""


def scrambled(numbers: Any, name: str) -> Any:
    """Return 32 bits for each number, which look random and depend on a name."""
    bits = np.asarray(numbers).astype(np.uint32) + np.uint32(zlib.crc32(name.encode()))
    bits = bits * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    return bits ^ bits >> 13


def parameter(name: str, dtype: Any) -> Any:
    """Return the samples of a scalar that the kernel is given."""
    if np.issubdtype(dtype, np.floating):
        return contents(name, np.zeros(1), dtype)
    return np.where(IRREGULAR, 1 + scrambled([0], name) % SIZES, SIZES).astype(dtype)


def contents(name: str, elements: Any, dtype: Any) -> Any:
    """Return what some elements of a buffer hold when the kernel starts."""
    bits = scrambled(elements, name)
    if np.issubdtype(dtype, np.floating):
        return (bits.astype(dtype) * dtype(2.0**-29) - dtype(4)).astype(dtype)
    if dtype is np.bool_:
        return bits & 1 << 16 > 0
    if dtype in (np.int32, np.int64):
        bits = bits % np.minimum(2 * SIZES + 128, _MAX_LOADED)
    regular = np.where((elements >= 0) & (elements < _OFFSETS), SIZES * (elements + 1), bits)
    return np.where(IRREGULAR, bits.astype(np.int64) % 8 - 2, regular).astype(dtype)


def chosen_among(count: Any) -> Any:
    """Return the block, or the iteration, that each sample takes of ``count``."""
    return np.rint(np.maximum(count.astype(np.int64) - 1, 0) * PROGRESS).astype(np.int64)
