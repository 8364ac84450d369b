"""Allocations as real bytes, and pointers into them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .hazards import Hazards
from .values import Array

NEVER_WRITTEN = 255
"""The taint of a fresh byte. Smaller numbers say which read first met such a byte."""
_FRESH_BYTE = 0xA5


class Memory:
    """One allocation. With ``copies`` above 1, each thread has its own, ``stride`` bytes apart.

    Its ``address`` has the alignment that was asked for, and no more.
    """

    def __init__(self, size: int, address: int = 256, copies: int = 1) -> None:
        padded = max(16, -(-size // 16) * 16)
        self.size, self.address, self.stride = size, address, padded if copies > 1 else 0
        self.data = np.full(padded * copies, _FRESH_BYTE, np.uint8)
        self.taint = np.full(padded * copies, NEVER_WRITTEN, np.uint8)
        self.hazards: Hazards | None = None
        self.is_argument = False

    def fill_with_zeros(self) -> None:
        """Give a value to each byte that was never written."""
        if not self.is_argument:
            fresh = self.taint == NEVER_WRITTEN
            self.data[fresh] = self.taint[fresh] = 0


@dataclass(frozen=True)
class Pointer:
    """``offset`` has a row for each thread, or one. ``buffer`` owns the bytes ``low:high``.

    ``bits`` is the size of what it points at.
    """

    memory: Memory
    buffer: str
    offset: Array
    low: int
    high: int
    bits: int = 8
    volatile: bool = False

    @classmethod
    def to(cls, memory: Memory, buffer: str, bits: int = 8, volatile: bool = False) -> Pointer:
        return cls(memory, buffer, np.zeros((1, 1), np.int64), 0, memory.size, bits, volatile)

    def moved(self, count: Array, bits: int | None = None) -> Pointer:
        """Like TVM's generated code, pointer arithmetic drops ``volatile``."""
        step = count.astype(np.int64) * (bits or self.bits) // 8
        return replace(self, offset=self.offset + step, volatile=False)
