"""Fast paths for the commonest accesses: every thread loads or stores one scalar, with no fault.

A fast path that does not apply returns before it has any effect, and the caller then uses
``elements.py``.
"""

import numpy as np

from .block import Block
from .memory import Pointer
from .races.access import ByteAccess
from .values import Array, Element, Value


def load(block: Block, base: Pointer, index: Array, kind: Element) -> Value | None:
    """Return the element at each thread's index, or None if the fast path does not apply."""
    if (span := _span(block, base, index, kind)) is None:
        return None
    memory, size = base.memory, kind.dtype.itemsize
    if memory.stride:
        if len(index) > 1 or np.count_nonzero(_per_thread(memory.taint, block, span)):
            return None
        return Value(_per_thread(memory.data, block, span).copy().view(kind.dtype))
    places = index.astype(np.int64) + base.offset.item() // size
    if np.count_nonzero(memory.taint.view(f"u{size}").take(places)):
        return None
    if memory.hazards and not memory.hazards.is_own(base.buffer, span):
        return None
    elements, now = block.rows(places)[:, 0], block.warps.now
    access = ByteAccess(False, block.site, base.buffer, block.everyone, elements, size, now, span)
    if memory.hazards:
        memory.hazards.check(access)
    elif memory.scope == "global":
        block.check_global_read(memory, access)
        if block.run.watchdog.is_alert:
            block.run.watchdog.touch(memory, places * size)
    return Value(memory.data.view(kind.dtype).take(places))


def store(block: Block, base: Pointer, index: Array, kind: Element, value: Value) -> bool:
    """Store to one element of each thread's local, and return whether that was done."""
    if not base.memory.stride or len(index) > 1 or value.taint is not None:
        return False
    if value.data.dtype != kind.dtype or (span := _span(block, base, index, kind)) is None:
        return False
    _per_thread(base.memory.data, block, span).view(kind.dtype)[:] = value.data
    _per_thread(base.memory.taint, block, span)[:] = 0
    return True


def _span(block: Block, base: Pointer, index: Array, kind: Element) -> range | None:
    """Return the byte range that covers every thread's element, or None for the slow path."""
    memory, size = base.memory, kind.bits // 8
    if not block.is_whole or base.volatile or base.bits != kind.bits or not size:
        return None
    if len(base.offset) > 1 or block.registers:
        return None
    start = base.offset.item()
    if start % size or memory.address % size:
        return None
    first = start + index.item(index.argmin()) * size
    past = start + index.item(index.argmax()) * size + size
    return range(first, past) if base.low <= first and past <= min(base.high, memory.size) else None


def _per_thread(array: Array, block: Block, span: range) -> Array:
    """Return a view of the bytes ``span`` in each thread's copy of a local buffer."""
    return array.reshape(block.size, -1)[:, span.start : span.stop]
