"""Reads a flat shared buffer as rows of a given pitch, from the indices of its accesses.

a[tx // 8 * 72 + tx % 8 * 8 + i]        with i below 8: rows of 72 elements, of which 64 are used
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tvm.ir import Expr
from tvm.tirx import Buffer

from ...analysis.affine import Affine, AffineAnalysis
from ...analysis.outline import Access
from ...errors import Unprovable
from ..analyzed import AnalyzedKernel
from ..layouts import FRAGMENT_ALIGNMENT, constant_pitch


class Rows(NamedTuple):
    """``height`` rows that are ``pitch`` bytes apart. No access goes past the first ``used``."""

    height: int
    pitch: int
    used: int


class Position(NamedTuple):
    """An index as a row and a column. The column counts the index's own elements."""

    row: Affine
    column: Affine

    @classmethod
    def of(cls, affine: AffineAnalysis, index: Expr, pitch: int) -> "Position":
        """Split an index, given the elements in a row. The column may lie outside the row."""
        rows, column = affine.for_emission(index).multiples(pitch)
        return cls(rows.scaled(1, pitch), column)

    def linear(self, row_step: int, column_step: int) -> Affine:
        """Return the index in a layout with these distances between rows and between columns."""
        rows, columns = self.row.scaled(row_step), self.column.scaled(column_step)
        return Affine(rows.terms + columns.terms, rows.constant + columns.constant)


def rows_of(kernel: AnalyzedKernel, buffer: Buffer, pitch: int) -> Rows:
    """Prove that no access crosses the end of a row of ``pitch`` bytes, or raise ``Unprovable``."""
    if obstacle := kernel.table.obstacles.get(buffer):
        raise Unprovable(obstacle, "rows-unknown-access")
    used = 0
    for access in kernel.table.of(buffer):
        stride = constant_pitch(access, kernel.affine)
        if pitch % access.unit or stride is None or stride * access.unit % pitch:
            raise Unprovable("an access to it does not step by whole rows", "rows-stride")
        least, most = position_of(kernel, access, pitch).column.bounds()
        used = max(used, most * access.unit + access.width)
        if least < 0 or used > pitch:
            raise Unprovable(
                "an access to it cannot be proved to stay within a row", "rows-crossed"
            )
    return Rows(-(-kernel.size(buffer) // pitch), pitch, used)


def position_of(kernel: AnalyzedKernel, access: Access, pitch: int) -> Position:
    """Return where an access starts, among rows of ``pitch`` bytes."""
    return Position.of(kernel.affine, access.index, pitch // access.unit)


def require_aligned(access: Access, new_index: Affine, width: int) -> None:
    """Raise ``Unprovable`` unless an access of ``width`` bytes is aligned at its new index."""
    needed = FRAGMENT_ALIGNMENT if access.form == "fragment" else width & -width
    step = math.gcd(new_index.constant, *(term.factor for term in new_index.terms))
    if step * access.unit % needed:
        raise Unprovable(
            "a vector or a fragment in it would no longer be aligned", "rows-alignment"
        )


def index_map(
    affine: AffineAnalysis, pitch: int, steps: Callable[[int], tuple[int, int]]
) -> Callable[[Expr, int], Expr]:
    """Return the map from old indices to new ones. ``steps`` gives the new steps for each unit."""

    def moved(index: Expr, unit: int) -> Expr:
        position, (row_step, column_step) = Position.of(affine, index, pitch // unit), steps(unit)
        if position.column.is_below(pitch // unit):
            return position.linear(row_step, column_step).expr()
        # Loads in this index may have been moved since the proof, which can hide its bounds.
        return index // (pitch // unit) * row_step + index % (pitch // unit) * column_step

    return moved
