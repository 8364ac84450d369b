"""mbarriers, with their phases and transaction counts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .. import copies
from ..block import Block
from ..findings import Site
from ..memory import Pointer
from ..races.access import Strong
from ..races.ordering import Clocks, joined
from ..scheduler import MAX_POLLS, Scheduler, Wait
from ..values import Array, Value, element
from .operands import Operands, pointer_at
from .proxy import MBARRIER_BYTES, AsyncProxy, Operation

_WORD = element("uint64")
# The manual's bound on both of an mbarrier's arrival counts, and on its pending bytes.
_MAX_COUNT = (1 << 20) - 1
# An operation is atomic. What it orders is kept in the Mbarrier, not as for a flag.
_OPERATION = Strong(is_update=True, has_result=False)


@dataclass
class Mbarrier:
    """An mbarrier. A phase ends when ``pending`` arrivals and ``bytes`` both reach zero.

    ``count`` is the arrivals that each phase needs. ``column`` is the column of the vector clocks
    that counts its phases. ``arrived`` joins the clocks of the arrivals so far, and ``released`` is
    the clock that a waiter acquires when a phase has ended. ``observed`` counts the phases whose
    end some wait has seen.
    """

    column: int
    count: int
    pending: int
    bytes: int = 0
    phase: int = 0
    arrived: Array = ()
    released: Array = ()
    expected_at: Site | None = None
    observed: int = 0

    def change(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        """Count arrivals and add to the expected bytes, and end the phase if it is complete."""
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected_bytes
        if self.pending <= 0 and self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count
            self.released = joined(self.arrived, np.zeros(self.column + 1))
            self.released[self.column] = self.phase


def clocks_and_scheduler(block: Block) -> tuple[Clocks, Scheduler]:
    """Return the vector clocks and the scheduler of a block that runs warp by warp."""
    assert isinstance(block.warps, Clocks) and block.scheduler
    return block.warps, block.scheduler


def proxy_of(pointer: Pointer) -> AsyncProxy | None:
    """Return the watcher of asynchronous accesses to a pointer's allocation, if it has one."""
    watcher = pointer.memory.hazards and pointer.memory.hazards.watcher
    return watcher if isinstance(watcher, AsyncProxy) else None


def latest_operation(pointer: Pointer) -> Operation | None:
    """Return the operation that the last access through a pointer to shared memory started."""
    return proxy.latest if (proxy := proxy_of(pointer)) else None


def at(block: Block, pointer: Pointer) -> Mbarrier:
    """Return the mbarrier that the active threads point at.

    Using one that is not valid is a finding, and its phase never ends.
    """
    offset, first = block.uniform(Value(pointer.offset), "an mbarrier"), block.threads[:1]
    block.require_aligned(pointer, first, np.array([[offset]]), MBARRIER_BYTES)
    offsets = block.rows(pointer.offset)
    word = block.read(pointer, block.threads, offsets, _WORD, "mbarrier", _OPERATION)
    block.defined(block.spread(word))
    key = Mbarrier, pointer.memory, offset
    if key not in block.state:
        if word.taint is None:  # otherwise it has just been reported as undefined
            _report(block, pointer, "no init has made it valid, or it was invalidated since")
        column = clocks_and_scheduler(block)[0].new_column()
        block.state[key] = Mbarrier(column, count=_MAX_COUNT, pending=_MAX_COUNT)
    return block.state[key]


def _report(block: Block, pointer: Pointer, reason: str) -> None:
    """Report that the first active thread misuses an mbarrier."""
    place = [pointer.buffer], block.rows(pointer.offset)[0, 0], MBARRIER_BYTES
    block.run.findings.add("invalid-mbarrier", [block.site], block.threads[:1], *place, reason)


def initialize(given: Operands) -> None:
    """Run ``mbarrier.init``. It counts as a plain write, which a valid mbarrier does not allow."""
    block = given.block
    for thread in given.each_thread():
        pointer, count = pointer_at(block, given.raw("addr")), given.number("count")
        offsets = block.rows(pointer.offset)
        block.require_aligned(pointer, block.threads, offsets, MBARRIER_BYTES)
        if not 1 <= count <= _MAX_COUNT:
            _report(block, pointer, f"its count is {count:,}, but must be 1 to {_MAX_COUNT:,}")
        block.write(pointer, block.threads, offsets, Value(np.array([[count]], np.uint64)))
        block.state[Mbarrier, pointer.memory, offsets.item()] = Mbarrier(
            clocks_and_scheduler(block)[0].new_column(), count, count
        )
        if proxy := proxy_of(pointer):
            proxy.mbarriers[offsets.item()] = block.site, pointer.buffer, thread
        else:
            _report(block, pointer, "it is not in shared memory")


def invalidate(given: Operands) -> None:
    """Run ``mbarrier.inval``. It counts as a write, so it must follow every other thread's use."""
    block = given.block
    for _ in given.each_thread():
        pointer = given.pointer("addr")
        at(block, pointer)
        offsets = block.rows(pointer.offset)
        if proxy := proxy_of(pointer):
            proxy.mbarriers.pop(offsets.item(), None)
        block.write(pointer, block.threads, offsets, Value(np.zeros((1, 1), np.uint64)))
        del block.state[Mbarrier, pointer.memory, offsets.item()]


def _count(block: Block, pointer: Pointer, mbarrier: Mbarrier, arrivals: int, size: int) -> None:
    """Count arrivals and expected bytes, and report what the manual does not allow of them."""
    if arrivals and mbarrier.observed < mbarrier.phase:
        _report(block, pointer, "a thread arrives before any wait has seen the last phase end")
    elif arrivals > mbarrier.pending:
        _report(block, pointer, f"a phase gets more arrivals than its count of {mbarrier.count:,}")
    if abs(mbarrier.bytes + size) > _MAX_COUNT:
        _report(block, pointer, f"a phase can expect at most {_MAX_COUNT:,} bytes")
    mbarrier.change(arrivals, size)


def _each_thread_at(given: Operands) -> Iterator[tuple[int, Pointer, Mbarrier]]:
    """Yield each active thread in turn, with the mbarrier that its operand ``addr`` points at.

    An mbarrier is checked once for all the threads that use it, as that is the slow part.
    """
    block, address = given.block, given.raw("addr")
    keys = address.offset if isinstance(address, Pointer) else block.defined(address)
    keys = np.broadcast_to(keys, (block.size, 1))
    for key in np.unique(block.rows(keys)):
        with block.only(keys == key):
            pointer = pointer_at(block, address)
            mbarrier = at(block, pointer)
            for thread in given.each_thread():
                yield thread, pointer, mbarrier


def update(given: Operands) -> None:
    """Run any form of ``arrive``, ``arrive_drop``, ``expect_tx`` or ``complete_tx``."""
    block, modifiers = given.block, given.modifiers
    phases = np.zeros((block.size, 1), np.uint64)
    action, clocks = modifiers["action"], clocks_and_scheduler(block)[0]
    # In the forms of arrive.expect_tx that return a state, TVM's table calls the bytes "count".
    size_name = "count" if modifiers.get("expect_tx") and given.has("count") else "tx_count"
    has_count = given.has("count") and size_name != "count"
    for thread, pointer, mbarrier in _each_thread_at(given):
        arrivals = given.number("count") if has_count else int("arrive" in action)
        size = given.number(size_name) if given.has(size_name) else 0
        if has_count and not arrivals:
            _report(block, pointer, "an arrival's count must be at least 1")
        if arrivals:
            is_relaxed = modifiers["sem"] == "relaxed"
            mbarrier.arrived = clocks.publish(thread, mbarrier.arrived, is_relaxed)
        if size:
            mbarrier.expected_at = block.site
        if action == "arrive_drop":
            mbarrier.count -= arrivals
        phase = mbarrier.phase
        _count(block, pointer, mbarrier, arrivals, -size if action == "complete_tx" else size)
        if modifiers.get("nocomplete") and mbarrier.phase != phase:
            _report(block, pointer, "an arrival with noComplete ends the phase")
        phases[thread] = phase
    if given.has("state"):
        given.assign("state", Value(block.rows(phases)))


def arrive_after_copies(given: Operands) -> None:
    """Run ``cp.async.mbarrier.arrive``, which arrives once the thread's copies are complete.

    It publishes those copies, and nothing else that the thread did. Without ``noinc`` it first
    raises the pending count by one, so the count does not change.
    """
    block, clocks = given.block, clocks_and_scheduler(given.block)[0]
    copies.track(block)
    now = clocks.tick(block.threads)
    for thread, pointer, mbarrier in _each_thread_at(given):
        column = clocks.copy_columns(thread)
        mbarrier.arrived = joined(mbarrier.arrived, np.zeros(column + 1))
        mbarrier.arrived[column] = now
        _count(block, pointer, mbarrier, 1 if given.modifiers["noinc"] else 0, 0)


def wait(
    block: Block,
    _: str,
    address: Pointer | Value,
    parity: Value,
    polls: bool = False,
    is_relaxed: bool = False,
) -> Array:
    """Wait for the phase of this parity to end, and return for each thread whether it did.

    With ``polls``, the wait is given up when no other warp can run.
    """
    pointer, is_over = pointer_at(block, address), np.zeros((block.size, 1), bool)
    # Threads may wait for different mbarriers or parities. One key encodes both.
    keys = np.broadcast_to(pointer.offset * 2 + block.defined(parity) % 2, is_over.shape)
    for key in np.unique(block.rows(keys)):
        with block.only(keys == key):
            mbarrier = replace(pointer, offset=np.array([[key // 2]]))
            is_over[block.threads] = _wait_for(block, mbarrier, key % 2, polls, is_relaxed)
    return is_over


def _wait_for(block: Block, pointer: Pointer, parity: int, polls: bool, is_relaxed: bool) -> bool:
    (clocks, scheduler), mbarrier = clocks_and_scheduler(block), at(block, pointer)

    def give_up() -> bool:
        if polls and scheduler.polls < MAX_POLLS:
            scheduler.polls += 1
            return True
        if mbarrier.pending <= 0:
            sites = [*filter(None, [mbarrier.expected_at]), block.site]
            place = [pointer.buffer], pointer.offset.item(), MBARRIER_BYTES
            block.run.findings.add("incomplete-transaction", sites, block.threads[:1], *place)
            scheduler.explain()
        return False

    waiting = Wait(block.site, block.threads[0], lambda: mbarrier.phase % 2 != parity, give_up)
    if is_over := scheduler.wait(waiting):
        mbarrier.observed = mbarrier.phase
        clocks.observe(block.threads, mbarrier.released, is_relaxed)
    return is_over


def _require_recent(given: Operands, states: Value) -> None:
    """Report a wait on the state of a phase that is neither the current one nor the one before."""
    for _, pointer, mbarrier in _each_thread_at(given):
        if given.block.rows(states.data).item() < mbarrier.phase - 1:
            _report(given.block, pointer, "a wait's state is from before the previous phase")


def poll(given: Operands) -> None:
    """Run ``test_wait`` or ``try_wait``. Either returns false only when no other warp can run."""
    phase = given.raw("phase" if given.has("phase") else "state")
    parity = Value(phase.data.astype(np.int64), phase.taint)
    is_relaxed = given.modifiers["sem"] == "relaxed"
    if given.has("state"):
        _require_recent(given, parity)
    is_over = wait(given.block, "", given.raw("addr"), parity, polls=True, is_relaxed=is_relaxed)
    given.assign("wait_complete", Value(given.block.rows(is_over).astype(np.uint32)))
