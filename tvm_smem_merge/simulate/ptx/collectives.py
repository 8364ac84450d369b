"""Instructions by which the lanes of a warp exchange registers, or wait for each other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..intrinsics.lanes import Members, lane_mask
from ..intrinsics.matrices import WARP, dealt, whole_warps
from ..races.ordering import Clocks
from ..values import Array, Value, element, rearranged, viewed
from .arithmetic import floats
from .arithmetic.formats import decode, format_of, unsigned
from .operands import Operands

_INTEGER_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_INTEGER_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _members(given: Operands) -> Members:
    return Members(given.block, given.numbers("membermask"))


def shuffle(given: Operands) -> None:
    """Run ``shfl.sync``. What a thread reads from a lane that takes no part is undefined."""
    by, bounds = given.values("b"), given.numbers("c")
    value, is_within = _members(given).shuffle(
        given.modifiers["mode"], given.values("a"), by, bounds >> 8 & 31, bounds & 31
    )
    given.assign("d", value)
    if given.has("p"):
        given.assign("p", Value(is_within.astype(np.uint32), by.taint))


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
    """Run ``bar.warp.sync``, the one instruction here that does order memory.

    A lane that the mask names is ordered even if it is inactive, as it may come by another branch.
    """
    block = given.block
    _members(given)
    if not isinstance(block.warps, Clocks):  # a mask that may leave out lanes brings the clocks
        block.warps.sync(block.threads)
        return
    warp = block.everyone[block.members]
    for mask in np.unique(given.numbers("membermask")).tolist():
        if len(named := warp[mask >> warp.astype(np.int64) % WARP & 1 == 1]):
            block.warps.sync_among(named)


def transpose(given: Operands) -> None:
    """Run ``movmatrix``, which transposes an 8x8 matrix that is spread over a warp."""
    whole_warps(given.block)
    halves = viewed(given.values("a"), element("uint16"))
    transposed = rearranged(halves, lambda rows: dealt(rows, 1, transposed=True))
    given.assign("d", viewed(transposed, element("uint32")))
