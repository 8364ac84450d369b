"""Instructions by which the lanes of a warp exchange registers, or wait for each other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..intrinsics.lanes import Members, lane_mask
from ..intrinsics.matrices import WARP, dealt, whole_warps
from ..values import Array, Value, element, joint_taint, rearranged, viewed
from .arithmetic import floats
from .arithmetic.formats import decode, format_of, unsigned
from .operands import Operands

_INTEGER_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_INTEGER_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _members(given: Operands) -> Members:
    return Members(given.block, given.numbers("membermask"))


def shuffle(given: Operands) -> None:
    """Run ``shfl.sync``. What a thread reads from a lane that takes no part is undefined."""
    members, mode = _members(given), given.modifiers["mode"]
    lane, bounds = members.lanes, given.numbers("c")
    (operand, operand_taint, _), segment = given.values("b"), bounds >> 8 & 31
    by, first = operand.astype(np.int64) & 31, lane & segment
    limit = first | bounds & 31 & ~segment
    sources = {"up": lane - by, "down": lane + by, "bfly": lane ^ by, "idx": first | by & ~segment}
    is_within = sources[mode] >= limit if mode == "up" else sources[mode] <= limit
    value = members.read(given.values("a"), np.where(is_within, sources[mode], lane))
    if operand_taint is not None:
        value = Value(value.data, joint_taint(value.taint, operand_taint))
    given.assign("d", value)
    if given.has("p"):
        given.assign("p", Value(is_within.astype(np.uint32), operand_taint))


def vote(given: Operands) -> None:
    """Run ``vote.sync``."""
    given.assign("d", _members(given).vote(given.modifiers["mode"], given.values("a")))


def match(given: Operands) -> None:
    """Run ``match.sync``, which gives the mask of the lanes that hold the same bits."""
    members, value = _members(given), given.values("a")
    bits = unsigned(value.data)
    same = lane_mask((members.gather(bits) == bits) & members.present)
    is_unanimous, taint = same == lane_mask(members.present), members.taint(value)
    if given.modifiers["mode"] == "all":
        same = same * is_unanimous
    given.assign("d", Value(same, taint))
    if given.has("p"):
        given.assign("p", Value(is_unanimous.astype(np.uint32), taint))


def reduce(given: Operands) -> None:
    """Run ``redux.sync``."""
    members, value, modifiers = _members(given), given.values("a"), given.modifiers
    form = format_of(given.types["a"])
    numbers = decode(value.data, form, modifiers)
    combine: Callable[[Array], Array] = _INTEGER_REDUCTIONS[modifiers["op"]].reduce
    if form.precision is not None:
        numbers = np.abs(numbers) if modifiers["abs"] else numbers
        extreme = floats.minimum if modifiers["op"] == "min" else floats.maximum
        combine = lambda row: extreme(modifiers, *row)  # noqa: E731
    result = members.reduce(combine, numbers).astype(form.dtype)
    given.assign("d", Value(result, members.taint(value)))


def elect(given: Operands) -> None:
    """Run ``elect.sync``, which picks the lowest lane that takes part."""
    members = _members(given)
    leader = members.present.argmax(1)[:, None]
    given.assign("d", Value(leader.astype(np.uint32)))
    given.assign("p", Value((leader == members.lanes).astype(np.uint32)))


def active_mask(given: Operands) -> None:
    """Run ``activemask``."""
    everyone = np.full((len(given.block.threads), 1), (1 << WARP) - 1)
    given.assign("d", Value(lane_mask(Members(given.block, everyone).present)))


def synchronise(given: Operands) -> None:
    """Run ``bar.warp.sync``, the one instruction here that does order memory."""
    _members(given)
    given.block.warps.sync(given.block.threads)


def transpose(given: Operands) -> None:
    """Run ``movmatrix``, which transposes an 8x8 matrix that is spread over a warp."""
    whole_warps(given.block)
    halves = viewed(given.values("a"), element("uint16"))
    transposed = rearranged(halves, lambda rows: dealt(rows, 1, transposed=True))
    given.assign("d", viewed(transposed, element("uint32")))
