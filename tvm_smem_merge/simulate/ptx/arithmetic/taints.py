"""Decides which bytes of an instruction's result are undefined, given those of its sources.

Kernels often leave one half of a packed pair undefined, and then use only the other half.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ...intrinsics import bytewise
from ...values import Array, Value, bytes_of, marked, marks_of, words_of
from .formats import Format

_BYTEWISE = {"shl": bytewise.shift_left, "shr": bytewise.shift_right, "and": bytewise.mask}
_BYTEWISE |= {"or": bytewise.merge, "xor": bytewise.merge}


def tainted(
    instruction: str, result: Array, form: Format, sources: Sequence[tuple[Value, Format]]
) -> Value:
    """Return an instruction's result, of the format ``form``, with its taint."""
    values = [value for value, _ in sources]
    if instruction in _BYTEWISE and form.name != "pred":
        return _BYTEWISE[instruction](result, *values)
    if form.lanes == 1 or form.bits < 8:
        return bytewise.whole(result, *values)
    lanes = [_by_lane(value, kind.lanes if kind.bits >= 8 else 1) for value, kind in sources]
    if instruction.startswith("cvt") and len(lanes) > 1:  # the first source fills the upper half
        lanes[:2] = [np.hstack([lanes[1], lanes[0]])]
    taint = np.broadcast_to(reduce(np.maximum, lanes), (len(result), form.lanes))
    return marked(result, words_of(taint.repeat(form.bits // 8, 1)[:, None]))


def _by_lane(value: Value, lanes: int) -> Array:
    """Return the taint of each element that is packed into a register."""
    return bytes_of(marks_of(value)).reshape(len(value.data), lanes, -1).max(-1)
