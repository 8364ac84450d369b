"""Gives the bytes of an allocation their cells in the arrays of shadow memory."""

from typing import Protocol

import numpy as np

from ..values import Array
from .access import ByteAccess

_PAGE_BYTES = 64


class Cells(Protocol):
    """Numbers an allocation's bytes. All the numbers that it has given are below ``count``."""

    count: int

    def of(self, access: ByteAccess) -> Array:
        """Return the cell of each byte of an access."""


class Dense:
    """Has a cell for every byte, which suits shared memory, as that is small."""

    def __init__(self, count: int) -> None:
        self.count = count

    def of(self, access: ByteAccess) -> Array:
        return access.bytes


class Paged:
    """Has cells only for the pages that are touched, as a block uses little of a large array."""

    def __init__(self) -> None:
        self.count = 0
        self._numbers: dict[int, int] = {}
        self._latest: tuple[ByteAccess | None, Array] = None, ()

    def of(self, access: ByteAccess) -> Array:
        if access is not self._latest[0]:
            pages, within = np.divmod(access.places * access.size, _PAGE_BYTES)
            distinct, which = np.unique(pages, return_inverse=True)
            numbers = self._numbers
            firsts = np.array([numbers.setdefault(p, len(numbers)) for p in distinct.tolist()], int)
            starts = firsts[which] * _PAGE_BYTES + within
            self.count = len(numbers) * _PAGE_BYTES
            self._latest = access, (starts[:, None] + np.arange(access.size)).ravel()
        return self._latest[1]


class Labels:
    """A number for each byte of a global array that has been given one."""

    def __init__(self) -> None:
        self._cells, self._numbers = Paged(), np.empty(0, np.int32)

    def of(self, access: ByteAccess) -> Array:
        """Return the number of each byte of an access, or -1 where it has none."""
        cells = self._cells.of(access)
        self._numbers = grown(self._numbers, self._cells.count)
        return self._numbers[cells]

    def set(self, access: ByteAccess, number: int, replaces: Array = True) -> None:
        """Label the bytes of an access that have no number, and those that it ``replaces``."""
        is_taken = replaces | (self.of(access) < 0)
        self._numbers[self._cells.of(access)[is_taken]] = number


def grown(array: Array, count: int) -> Array:
    """Return an array with at least ``count`` cells along its last axis. New cells hold -1."""
    old = array.shape[-1]
    if count <= old:
        return array
    larger = np.full((*array.shape[:-1], max(count, old * 3 // 2)), -1, array.dtype)
    larger[..., :old] = array
    return larger
