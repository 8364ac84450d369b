"""Counts the wavefronts in which shared memory serves an access."""

import numpy as np

from .tracer.machine import WARP, Access, Array

_BANKS, _WORD = 32, 4
_ROW = _BANKS * _WORD


def wavefronts(access: Access) -> Array:
    """Return the count for each warp. Accel-Sim's own looks only at an access's first word.

    Wide accesses are served a half or a quarter of a warp at a time. Twice as many lanes are
    served together where neighbours, or lanes two apart, all share their addresses.
    """
    width = max(access.width, _WORD)
    slots = np.where(access.lanes, access.addresses // width, -1).reshape(-1, WARP)
    per_row = _ROW // width
    if width == _WORD:
        return _count(slots, per_row, WARP)
    is_paired = _shares_addresses(slots, 1) | _shares_addresses(slots, 2)
    return np.where(is_paired, _count(slots, per_row, 2 * per_row), _count(slots, per_row, per_row))


def _shares_addresses(slots: Array, distance: int) -> Array:
    """Return for each warp whether all its active lanes that are ``distance`` apart agree."""
    others = slots[:, np.arange(WARP) ^ distance]
    return ((slots == others) | (slots < 0) | (others < 0)).all(1)


def _count(slots: Array, per_row: int, lanes: int) -> Array:
    """Sum, over each warp's phases of ``lanes`` lanes, the most distinct slots in one bank."""
    phases = np.sort(slots.reshape(-1, lanes), 1)
    is_distinct = (phases >= 0) & (np.diff(phases, prepend=-1) > 0)
    cells = np.arange(len(phases))[:, None] * _BANKS + phases % per_row
    in_bank = np.bincount(cells[is_distinct], minlength=len(phases) * _BANKS)
    return in_bank.reshape(len(slots), -1, _BANKS).max(2).sum(1)
