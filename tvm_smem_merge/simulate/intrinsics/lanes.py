"""The lanes that take part in a shuffle, a vote or a reduction, according to its member mask."""

from collections.abc import Callable

import numpy as np

from ..block import Block
from ..values import Array, Value, joint_taint, rearranged
from .matrices import WARP

_LANES = np.arange(WARP)


def lane_mask(flags: Array) -> Array:
    """Return a 32-bit mask for each row of ``flags``, which has a column for each lane."""
    return (flags.astype(np.int64) << _LANES).sum(1, keepdims=True).astype(np.uint32)


class Members:
    """The partners of each active thread. A thread that its own mask leaves out is reported.

    Arrays have a row for each active thread. ``present`` has a column for each lane of the thread's
    warp, and is true where that lane is both active and named in the thread's mask.
    """

    def __init__(self, block: Block, masks: Array, warp: int = WARP) -> None:
        self.block, self.lanes, each_lane = block, block.threads[:, None] % warp, np.arange(warp)
        row_of = np.full(block.size + warp, -1)
        row_of[block.threads] = np.arange(len(block.threads))
        self._rows = row_of[block.threads[:, None] - self.lanes + each_lane]
        masks = masks.astype(np.int64)
        is_left_out = masks >> self.lanes & 1 == 0
        if is_left_out.any():
            thread = block.threads[is_left_out.argmax()]
            block.report_operand("the member mask leaves out a thread that runs it", thread)
        is_named = (masks >> each_lane & 1 == 1) | (self.lanes == each_lane)
        self.present = is_named & (self._rows >= 0)

    def gather(self, column: Array) -> Array:
        """Return each lane's entry of a column. It is arbitrary for a lane that is not present."""
        return column[self._rows, 0]

    def taint(self, value: Value) -> Array | None:
        """Return the taint of a result that depends on the value in every partner."""
        if value.taint is None:
            return None
        return (self.gather(value.taint) * self.present).max(1, keepdims=True)

    def shuffle(
        self, mode: str, value: Value, by: Value, segment: Array, clamp: Array
    ) -> tuple[Value, Array]:
        """Run ``shfl.sync``, and return its result and whether each source lane was in range.

        ``segment`` masks the bits of a lane that number its segment, and ``clamp`` is the last lane
        of a segment that may be read, or in the mode "up" the first.
        """
        lane, offset = self.lanes, by.data.astype(np.int64) % self.present.shape[1]
        first = lane & segment
        limit = first | clamp & ~segment
        sources = {"up": lane - offset, "down": lane + offset, "bfly": lane ^ offset}
        source = first | offset & ~segment if mode == "idx" else sources[mode]
        is_within = source >= limit if mode == "up" else source <= limit
        value = self._read(value, np.where(is_within, source, lane))
        if by.taint is not None:
            value = Value(value.data, joint_taint(value.taint, by.taint))
        return value, is_within

    def _read(self, value: Value, lanes: Array) -> Value:
        """Return the value of one lane for each thread, undefined if that lane is not present."""
        rows = np.take_along_axis(self._rows, lanes, 1)[:, 0]
        value = rearranged(value, lambda column: column[rows])
        is_absent = ~np.take_along_axis(self.present, lanes, 1)
        if not is_absent.any():
            return value
        reason = "the shuffle reads a lane that is inactive, or is not in the member mask"
        thread = self.block.threads[is_absent.argmax()]
        number = self.block.run.new_taint(self.block.site, thread, reason=reason)
        return Value(value.data, joint_taint(value.taint, is_absent * np.uint8(number)))

    def vote(self, mode: str, value: Value) -> Value:
        """Return the result of a vote in the mode "ballot", "any", "all" or "uni"."""
        ballot = lane_mask((self.gather(value.data) != 0) & self.present)
        is_all = ballot == lane_mask(self.present)
        results = {
            "ballot": ballot,
            "any": ballot != 0,
            "all": is_all,
            "uni": is_all | (ballot == 0),
        }
        return Value(results[mode].astype(np.uint32), self.taint(value))

    def reduce(self, combine: Callable[[Array], Array], column: Array) -> Array:
        """Return for each thread what ``combine`` makes of its partners' entries of a column."""
        groups, inverse = np.unique(
            np.where(self.present, self._rows, -1), axis=0, return_inverse=True
        )
        totals = np.array([combine(column[rows[rows >= 0], 0]) for rows in groups])
        return totals[inverse.reshape(-1, 1)]
