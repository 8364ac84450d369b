"""Short ways for the commonest loads and stores: of one scalar by every thread, with no fault.

Each gives up before it has done anything, and ``elements.py`` then does the work.
"""

import numpy as np

from .block import Block
from .hazards import ByteAccess
from .memory import Pointer
from .values import Array, Element, Value


def load(block: Block, base: Pointer, index: Array, kind: Element) -> Value | None:
    """Return the element at each thread's index."""
    if (span := _span(block, base, index, kind)) is None:
        return None
    memory, size = base.memory, kind.dtype.itemsize
    if memory.stride:
        if len(index) > 1 or np.count_nonzero(_own(memory.taint, block, span)):
            return None
        return Value(_own(memory.data, block, span).copy().view(kind.dtype))
    places = index.astype(np.int64) + base.offset.item() // size
    if np.count_nonzero(memory.taint.view(f"u{size}").take(places)):
        return None
    if hazards := memory.hazards:
        if not hazards.is_own(base.buffer, span):
            return None
        where = block.everyone, block.rows(places)[:, 0], size, block.warps.now, span
        hazards.check(ByteAccess("read", block.site, base.buffer, *where))
    return Value(memory.data.view(kind.dtype).take(places))


def store(block: Block, base: Pointer, index: Array, kind: Element, value: Value) -> bool:
    """Store to one element of each thread's local, and return whether that was done."""
    if not base.memory.stride or len(index) > 1 or value.taint is not None:
        return False
    if value.data.dtype != kind.dtype or (span := _span(block, base, index, kind)) is None:
        return False
    _own(base.memory.data, block, span).view(kind.dtype)[:] = value.data
    _own(base.memory.taint, block, span)[:] = 0
    return True


def _span(block: Block, base: Pointer, index: Array, kind: Element) -> range | None:
    """Return the bytes around all threads' elements, if those are aligned and in bounds."""
    memory, size = base.memory, kind.bits // 8
    if not block.is_whole or base.volatile or base.bits != kind.bits or not size:
        return None
    if len(base.offset) > 1 or ((start := base.offset.item()) | memory.address) % size:
        return None
    first = start + index.item(index.argmin()) * size
    past = start + index.item(index.argmax()) * size + size
    return range(first, past) if base.low <= first and past <= min(base.high, memory.size) else None


def _own(array: Array, block: Block, span: range) -> Array:
    """Return a row of bytes for each thread."""
    return array.reshape(block.size, -1)[:, span.start : span.stop]
