"""mbarriers, with their phases and transaction counts, and named barriers."""

from dataclasses import dataclass, replace

import numpy as np

from ..block import Block
from ..findings import Site
from ..memory import Pointer
from ..ordering import Clocks
from ..scheduler import MAX_POLLS, Scheduler, Wait
from ..values import Array, Value, element
from .operands import Operands, pointer_at
from .proxy import MBARRIER_BYTES, AsyncProxy

_WORD = element("uint64")
_WARPGROUP = 128


@dataclass
class Mbarrier:
    """An mbarrier. A phase ends when ``pending`` arrivals and ``bytes`` both reach zero.

    ``count`` is the arrivals that each phase needs. ``column`` is the column of the vector clocks
    that counts its phases. ``arrived`` joins the clocks of the arrivals so far, and ``released`` is
    the clock that a waiter acquires when a phase has ended.
    """

    column: int
    count: int
    pending: int
    bytes: int = 0
    phase: int = 0
    arrived: Array = ()
    released: Array = ()
    expected_at: Site | None = None

    def change(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        """Count arrivals and add to the expected bytes, and end the phase if it is complete."""
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected_bytes
        if self.pending <= 0 and self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count
            self.released = np.pad(self.arrived, (0, max(0, self.column + 1 - len(self.arrived))))
            self.released[self.column] = self.phase


def clocks_and_scheduler(block: Block) -> tuple[Clocks, Scheduler]:
    """Return the vector clocks and the scheduler of a block that runs warp by warp."""
    assert isinstance(block.warps, Clocks) and block.scheduler
    return block.warps, block.scheduler


def proxy_of(pointer: Pointer) -> AsyncProxy | None:
    """Return the watcher of asynchronous accesses to a pointer's allocation, if it has one."""
    watcher = pointer.memory.hazards and pointer.memory.hazards.watcher
    return watcher if isinstance(watcher, AsyncProxy) else None


def at(block: Block, pointer: Pointer) -> Mbarrier:
    """Return the mbarrier that the active threads point at.

    Using one that was never initialised is a finding, and its phase never ends.
    """
    offset, first = block.uniform(Value(pointer.offset), "an mbarrier"), block.threads[:1]
    block.require_aligned(pointer, first, np.array([[offset]]), MBARRIER_BYTES)
    places = block.rows(pointer.offset)
    block.defined(block.spread(block.read(pointer, block.threads, places, _WORD, "atomic")))
    key = Mbarrier, pointer.memory, offset
    if key not in block.state:
        block.state[key] = Mbarrier(
            clocks_and_scheduler(block)[0].new_column(), count=1 << 20, pending=1 << 20
        )
    return block.state[key]


def initialize(given: Operands) -> None:
    """Run ``mbarrier.init``."""
    block = given.block
    for _ in given.each_thread():
        pointer, count = given.pointer("addr"), given.number("count")
        offsets = block.rows(pointer.offset)
        block.require_aligned(pointer, block.threads, offsets, MBARRIER_BYTES)
        block.write(pointer, block.threads, offsets, Value(np.array([[count]], np.uint64)))
        block.state[Mbarrier, pointer.memory, offsets.item()] = Mbarrier(
            clocks_and_scheduler(block)[0].new_column(), count, count
        )
        if proxy := proxy_of(pointer):
            proxy.mbarriers[offsets.item()] = block.site, pointer.buffer


def invalidate(given: Operands) -> None:
    """Run ``mbarrier.inval``. It counts as a write, so it must follow every other thread's use."""
    block = given.block
    for _ in given.each_thread():
        pointer = given.pointer("addr")
        at(block, pointer)
        offsets = block.rows(pointer.offset)
        block.write(pointer, block.threads, offsets, Value(np.zeros((1, 1), np.uint64)))
        del block.state[Mbarrier, pointer.memory, offsets.item()]
        if proxy := proxy_of(pointer):
            proxy.mbarriers.pop(offsets.item(), None)


def update(given: Operands) -> None:
    """Run any form of ``arrive``, ``arrive_drop``, ``expect_tx`` or ``complete_tx``."""
    block, action, phases = given.block, given.modifiers["action"], []
    for _ in given.each_thread():
        mbarrier = at(block, given.pointer("addr"))
        arrivals = given.number("count") if given.has("count") else int("arrive" in action)
        expected = given.number("tx_count") if given.has("tx_count") else 0
        if arrivals:
            mbarrier.arrived = clocks_and_scheduler(block)[0].release(
                block.threads, mbarrier.arrived
            )
        if expected:
            mbarrier.expected_at = block.site
        if action == "arrive_drop":
            mbarrier.count -= arrivals
        phases.append([mbarrier.phase])
        mbarrier.change(arrivals, -expected if action == "complete_tx" else expected)
    if given.has("state"):
        given.assign("state", Value(np.array(phases, np.uint64)))


def arrive_after_copies(given: Operands) -> None:
    """Run ``cp.async.mbarrier.arrive``, which arrives once the thread's copies are complete.

    Without ``noinc`` it first raises the pending count by one, so the count does not change.
    """
    block = given.block
    block.commit()
    block.wait(0)
    for _ in given.each_thread():
        mbarrier = at(block, given.pointer("addr"))
        mbarrier.arrived = clocks_and_scheduler(block)[0].release(block.threads, mbarrier.arrived)
        mbarrier.change(arrivals=1 if given.modifiers["noinc"] else 0)


def wait(
    block: Block, _: str, address: Pointer | Value, parity: Value, polls: bool = False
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
            is_over[block.threads] = _wait_for(block, mbarrier, key % 2, polls)
    return is_over


def _wait_for(block: Block, pointer: Pointer, parity: int, polls: bool) -> bool:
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
        clocks.acquire(block.threads, mbarrier.released)
    return is_over


def poll(given: Operands) -> None:
    """Run ``test_wait`` or ``try_wait``. Either returns false only when no other warp can run."""
    phase = given.raw("phase" if given.has("phase") else "state")
    parity = Value(phase.data.astype(np.int64), phase.taint)
    is_over = wait(given.block, "", given.raw("addr"), parity, polls=True)
    given.assign("wait_complete", Value(given.block.rows(is_over).astype(np.uint32)))


def named_barrier(given: Operands) -> None:
    """Run ``bar`` or ``barrier``, with ``sync`` or ``arrive``."""
    block, waits = given.block, given.modifiers["action"] == "sync"
    count = given.number("b") if given.has("b") else block.size
    clocks_and_scheduler(block)[1].arrive(
        block.site, block.threads, given.number("a"), count, waits
    )


def warpgroup_barrier(block: Block, _: str, number: Value) -> None:
    """Run ``warpgroup_sync``, a named barrier for 128 threads."""
    name = block.uniform(number, "a barrier's number")
    clocks_and_scheduler(block)[1].arrive(block.site, block.threads, name, _WARPGROUP, waits=True)
