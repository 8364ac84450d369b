"""Loads and stores of elements by index, including vectors and four-bit integers."""

import numpy as np

from .block import BYTE, Block
from .memory import Pointer
from .values import Array, Element, Value


def load(block: Block, base: Pointer, threads: Array, bits: Array, kind: Element) -> Value:
    """Return the elements that lie ``bits`` bits from the start of the allocation."""
    if kind.bits >= 8:
        return block.read(base, threads, bits >> 3, kind)
    packed = block.read(base, threads, bits >> 3, BYTE)
    # Shifting a nibble to the top of its byte and back sign-extends it, if the type is signed.
    raised = (packed.data << (4 - bits % 8).astype(np.uint8)).view(kind.dtype)
    return Value(raised >> 4, packed.taint)


def store(
    block: Block, base: Pointer, threads: Array, bits: Array, kind: Element, value: Value
) -> None:
    """Store elements at ``bits`` bits from the start of the allocation."""
    if kind.bits < 8:
        # Each thread rewrites the whole byte, so two threads that share a byte are seen to race.
        places = np.clip(bits >> 3, 0, base.memory.size - 1) + threads[:, None] * base.memory.stride
        owned = places * np.int64(block.size) + threads[:, None]
        slots, where = np.unique(owned, return_inverse=True)
        merged, shift = base.memory.data[slots // block.size], (bits % 8).astype(np.uint8)
        where = where.reshape(bits.shape)
        np.bitwise_and.at(merged, where, ~(np.uint8(15) << shift))
        np.bitwise_or.at(merged, where, (value.data.view(np.uint8) & 15) << shift)
        value = Value(merged[where], value.taint)
    block.write(base, threads, bits >> 3, value)


def bit_offsets(block: Block, base: Pointer, index: Array, lanes: int, kind: Element) -> Array:
    """Return the bit offset of each vector lane of each active thread's access.

    ``index`` is in units of the type that ``base`` points at, which may be a vector.
    """
    starts = block.rows(base.offset * 8 + index.astype(np.int64) * base.bits)
    per_element = base.bits // kind.bits
    if per_element > 1:
        starts = (starts[:, :, None] + np.arange(per_element) * kind.bits).reshape(len(starts), -1)
    return starts if starts.shape[1] == lanes else starts.repeat(lanes, 1)


def consecutive(block: Block, base: Pointer, count: int, kind: Element) -> Array:
    """Return the bit offsets of ``count`` consecutive elements from each thread's pointer."""
    return block.rows(base.offset * 8) + np.arange(count) * kind.bits
