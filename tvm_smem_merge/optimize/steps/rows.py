"""Reads a flat shared buffer as rows of a given pitch, from the indices of its accesses.

a[tx // 8 * 72 + tx % 8 * 8 + i]        with i below 8: rows of 72 elements, of which 64 are used
"""

import math
from typing import NamedTuple

from tvm.tirx import Buffer

from ...analysis.outline import Access
from ...errors import Unprovable
from ..analyzed import AnalyzedKernel
from ..layout import Restrided
from ..memory.banks import FRAGMENT_ALIGNMENT, constant_pitch


class Rows(NamedTuple):
    """``height`` rows that are ``pitch`` bytes apart. No access goes past the first ``used``."""

    height: int
    pitch: int
    used: int


def rows_of(kernel: AnalyzedKernel, buffer: Buffer, pitch: int) -> Rows:
    """Prove that no access crosses the end of a row of ``pitch`` bytes, or raise ``Unprovable``."""
    if obstacle := kernel.table.obstacles.get(buffer):
        raise Unprovable(obstacle, "rows-unknown-access")
    used = 0
    for access in kernel.table.of(buffer):
        stride = constant_pitch(access, kernel.affine)
        if pitch % access.unit or stride is None or stride * access.unit % pitch:
            raise Unprovable("an access to it does not step by whole rows", "rows-stride")
        _, column = kernel.affine.for_emission(access.index).multiples(pitch // access.unit)
        least, most = column.bounds()
        used = max(used, most * access.unit + access.width)
        if least < 0 or used > pitch:
            raise Unprovable(
                "an access to it cannot be proved to stay within a row", "rows-crossed"
            )
    return Rows(-(-kernel.size(buffer) // pitch), pitch, used)


def require_aligned(kernel: AnalyzedKernel, access: Access, layout: Restrided, width: int) -> None:
    """Raise ``Unprovable`` unless an access of ``width`` bytes is aligned under a new layout."""
    new_index = layout.linear(kernel.affine, access.index, access.unit)
    needed = FRAGMENT_ALIGNMENT if access.form == "fragment" else width & -width
    step = math.gcd(new_index.constant, *(term.factor for term in new_index.terms))
    if step * access.unit % needed:
        raise Unprovable(
            "a vector or a fragment in it would no longer be aligned", "rows-alignment"
        )
