"""Allocations as real bytes, and pointers into them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .races.shared_memory import Hazards
from .values import Array

NEVER_WRITTEN = 255
"""The taint of an unwritten byte. A smaller nonzero taint identifies a read of such a byte."""
_FRESH_BYTE = 0xA5
Scope = Literal["global", "shared", "local"]


class Memory:
    """One allocation: its bytes, and a taint for each.

    A local buffer has ``copies`` above 1, one for each thread, ``stride`` bytes apart. ``address``
    is the simulated address, against which alignment is checked.
    """

    def __init__(self, scope: Scope, size: int, address: int = 256, copies: int = 1) -> None:
        self.scope = scope
        padded = max(16, -(-size // 16) * 16)
        self.size, self.address, self.stride = size, address, padded if copies > 1 else 0
        self.data = np.full(padded * copies, _FRESH_BYTE, np.uint8)
        self.taint = np.full(padded * copies, NEVER_WRITTEN, np.uint8)
        self.hazards: Hazards | None = None
        self.is_argument = False

    def fill_with_zeros(self) -> None:
        """Set each byte that was never written to zero, and mark it as defined."""
        if not self.is_argument:
            fresh = self.taint == NEVER_WRITTEN
            self.data[fresh] = self.taint[fresh] = 0


@dataclass(frozen=True)
class Pointer:
    """A pointer into ``memory``, for each thread.

    ``offset`` is in bytes, and has a row for each thread or one row for all. Accesses must stay in
    the bytes ``low:high``, which belong to ``buffer``. ``bits`` is the size of the pointee.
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
        """Return a pointer to the start of an allocation."""
        return cls(memory, buffer, np.zeros((1, 1), np.int64), 0, memory.size, bits, volatile)

    def moved(self, count: Array, bits: int | None = None) -> Pointer:
        """Return the pointer advanced by ``count`` elements, of ``bits`` bits each if given.

        As in TVM's generated code, pointer arithmetic drops ``volatile``.
        """
        step = count.astype(np.int64) * (bits or self.bits) // 8
        return replace(self, offset=self.offset + step, volatile=False)
