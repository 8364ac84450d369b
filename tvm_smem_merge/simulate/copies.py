"""Asynchronous copies from global to shared memory that each thread waits for in groups.

These are ``cp.async`` and AMD's direct-to-LDS loads. The source is read when a copy starts, and the
destination is written when it is waited for.
"""

from dataclasses import dataclass, field

import numpy as np

from ..errors import CheckError
from .block import Block
from .findings import Site
from .memory import Pointer
from .races.access import ByteAccess, How
from .races.global_memory import Transfer
from .races.ordering import Clocks
from .values import Array, Value, rearranged

MAX_COPIES = 1_024


@dataclass
class _Copy:
    """An asynchronous copy, with a row for each thread that has not yet waited for it."""

    site: Site
    target: Pointer
    threads: Array
    groups: Array
    offsets: Array
    value: Value
    access: ByteAccess
    source: Transfer | None


@dataclass
class _Queue:
    """The copies in flight of the threads that run together, and the groups that each has closed.

    ``tracked`` has, for each group, the time by which each thread's copies that an mbarrier tracks
    are done.
    """

    commits: Array
    copies: list[_Copy] = field(default_factory=list)
    tracked: dict[int, Array] = field(default_factory=dict)


def _queue(block: Block) -> _Queue:
    if (key := (_Queue, block.members.argmax())) not in block.state:
        block.state[key] = _Queue(np.zeros(block.size, np.int64))
    return block.state[key]


def start(block: Block, target: Pointer, offsets: Array, value: Value) -> None:
    """Start a copy of a value that has just been read asynchronously. ``wait`` later writes it."""
    queue, threads = _queue(block), block.threads
    if target.memory.hazards is None:
        raise CheckError(f"an asynchronous copy must go to shared memory: {block.site.text}")
    if len(queue.copies) >= MAX_COPIES:
        raise CheckError(
            f"check stopped in {block.site.kernel} with {MAX_COPIES:,} asynchronous copies "
            f"that were never waited for, at: {block.site.text}"
        )
    access = block.pending_write(target, offsets)
    target.memory.hazards.start_copy(access)
    groups, source = queue.commits[threads], block.global_hazards.take_transfer()
    queue.copies.append(_Copy(block.site, target, threads, groups, offsets, value, access, source))


def commit(block: Block) -> None:
    """Close the active threads' current group of copies."""
    _queue(block).commits[block.threads] += 1


def wait(block: Block, in_flight: int) -> None:
    """Complete the active threads' copies, except for their latest ``in_flight`` groups."""
    queue, clocks = _queue(block), block.warps
    limits = queue.commits - in_flight
    for copy in queue.copies:
        _land(block, copy, block.active[copy.threads] & (copy.groups < limits[copy.threads]))
    queue.copies = [copy for copy in queue.copies if len(copy.threads)]
    for group, times in list(queue.tracked.items()):
        assert isinstance(clocks, Clocks)
        threads = block.everyone[block.active & (group < limits)]
        known = threads, clocks.copy_columns(threads)
        clocks.known[known] = np.maximum(clocks.known[known], times[threads])
        times[threads] = 0
        if not times.any():
            del queue.tracked[group]


def track(block: Block) -> None:
    """Hand the active threads' copies over to an mbarrier.

    Their data lands now, but a thread may use it only once its clock shows a wait for them: either
    on the mbarrier, or for their group by the thread that made them.
    """
    queue, clocks = _queue(block), block.warps
    assert isinstance(clocks, Clocks)
    for copy in queue.copies:
        due = block.active[copy.threads]
        threads, groups = copy.threads[due], copy.groups[due]
        _land(block, copy, due, "tracked")
        now = clocks.tick(threads)
        for group in np.unique(groups).tolist():
            times = queue.tracked.setdefault(group, np.zeros(block.size, np.int32))
            times[threads[groups == group]] = now
    queue.copies = [copy for copy in queue.copies if len(copy.threads)]


def _land(block: Block, copy: _Copy, due: Array, how: How = "plain") -> None:
    """Write the rows of a copy that are ``due``, and remove them from it."""
    if not due.any() or not (hazards := copy.target.memory.hazards):
        return
    is_done = np.zeros(block.size, bool)
    is_done[copy.threads[due]] = True
    hazards.finish_copy(copy.access, is_done)
    if copy.source:
        block.global_hazards.finish(copy.source, is_done, is_ordinary=how == "plain")
    current, block.site = block.site, copy.site
    landed = rearranged(copy.value, lambda rows: rows[due])
    block.write(copy.target, copy.threads[due], copy.offsets[due], landed, how)
    block.site = current
    copy.value = rearranged(copy.value, lambda rows: rows[~due])
    copy.threads = copy.threads[~due]
    copy.groups = copy.groups[~due]
    copy.offsets = copy.offsets[~due]
