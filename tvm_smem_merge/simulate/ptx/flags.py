"""Orders threads that signal each other through a flag in shared memory.

A strong write leaves a vector clock at its address, and a strong read of that address finds it.
These are the release and acquire patterns of PTX's memory model. Each function does nothing for
global memory, or in a block that does not run warp by warp.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ordering import Clocks
from ..values import Array
from .operands import Operands


def _flags(given: Operands) -> Iterator[tuple[Clocks, Any, Array]]:
    """Yield the clocks, each flag's key in the block's state, and the threads that access it."""
    block, pointer = given.block, given.pointer("addr")
    if isinstance(block.warps, Clocks) and pointer.memory.hazards:
        offsets = block.rows(pointer.offset)[:, 0]
        for offset in np.unique(offsets).tolist():
            yield block.warps, ("flag", pointer.memory, offset), block.threads[offsets == offset]


def before_read(given: Operands) -> None:
    """Let the other warps run before a strong read, which may poll for their write."""
    if given.block.scheduler and given.pointer("addr").memory.hazards:
        given.block.scheduler.pause()


def observe(given: Operands) -> None:
    """Order the active threads after the writes that their strong read has seen."""
    is_relaxed = given.modifiers["sem"] not in ("acquire", "acq_rel")
    for clocks, key, threads in _flags(given):
        if len(clock := given.block.state.get(key, ())):
            clocks.observe(threads, clock, is_relaxed)


def publish(given: Operands, is_update: bool) -> None:
    """Leave the active threads' clocks at the address of their strong write.

    An atomic update also passes on the clock of the value that it replaces.
    """
    state, is_relaxed = given.block.state, given.modifiers["sem"] not in ("release", "acq_rel")
    for clocks, key, threads in _flags(given):
        clock = state.get(key, ()) if is_update else ()
        for thread in threads.tolist():
            clock = clocks.publish(thread, clock, is_relaxed)
        state[key] = clock
