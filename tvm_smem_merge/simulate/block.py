"""A thread block as it runs: who is active, and its loads, stores, copies and barriers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from ..errors import CheckError
from .findings import Findings, Site
from .hazards import ByteAccess, Hazards
from .memory import NEVER_WRITTEN, Memory, Pointer
from .ordering import Clocks, Warps
from .ptx.proxy import AsyncProxy
from .scheduler import Scheduler
from .values import Array, Element, Value, element, rearranged

MAX_STEPS = 2_000_000
MAX_COPIES = 1_024
BYTE = element("uint8")
How = Literal["plain", "atomic", "asynchronous"]


@dataclass(frozen=True)
class _UndefinedRead:
    site: Site
    buffer: str
    thread: int
    start: int
    size: int


@dataclass
class Run:
    """What lasts from one block to the next."""

    lockstep: bool
    has_warp_barriers: bool
    """TVM emits nothing for a barrier of scope "warp" on CUDA."""
    direct_sizes: tuple[int, ...] = ()
    """Of the target's direct loads."""
    findings: Findings = field(default_factory=Findings)
    steps: int = 0
    origins: dict[Site, int] = field(default_factory=dict)
    undefined_reads: dict[int, _UndefinedRead] = field(default_factory=dict)
    stored_by: dict[int, Site] = field(default_factory=dict)

    def report_undefined(self, taint: int, use: Site) -> None:
        read = self.undefined_reads[taint]
        place = [read.thread], [read.buffer], read.start, read.size
        self.findings.add("undefined", (read.site, use), *place)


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


class Block:
    """Offsets given to its methods have a row for each of ``threads``, and are in bytes."""

    def __init__(self, run: Run, size: int = 1, warp_size: int = 1, dynamic_bytes: int = 0) -> None:
        self.run, self.size, self.dynamic_bytes = run, size, dynamic_bytes
        self.variables: dict[int, Any] = {}
        self.everyone = np.arange(size, dtype=np.int32)
        self.warps = Warps(size, warp_size, run.lockstep)
        self.shared: list[Hazards] = []
        self.site: Site
        self.jumped = {kind: np.zeros(size, bool) for kind in ("break", "continue", "return")}
        self._copies: list[_Copy] = []
        self._commits = np.zeros(size, np.int64)
        self.allocations: dict[int, Pointer] = {}
        """The shared ones, by the slot of their variable."""
        self.addressed: dict[str, Pointer] = {}
        """The shared buffers whose address was made a number, the latest last."""
        self.state: dict[Any, Any] = {}
        """What instructions keep for the block, such as its mbarriers."""
        self.scheduler: Scheduler | None = None
        self.members = np.ones(size, bool)
        self.activate(self.members)

    def run_by_warps(self, body: Callable[["Block"], None]) -> bool:
        """Run each warp by itself, so that one can wait for another. Return whether all ended."""
        self.warps = clocks = Clocks(self.size, self.warps.size, self.run.lockstep)
        self.scheduler = Scheduler(clocks, self.run.findings, self._forget_accesses)
        warps = [shallow_copy(self) for _ in range(0, self.size, clocks.size)]
        for number, warp in enumerate(warps):
            warp.variables, warp.jumped, warp._copies = {**self.variables}, {**self.jumped}, []
            warp.addressed, warp.members = {}, self.everyone // clocks.size == number
            warp.activate(warp.members)
        return self.scheduler.run([partial(body, warp) for warp in warps])

    def activate(self, active: Array) -> bool:
        self.active, self.threads = active, self.everyone[active]
        self.is_whole = len(self.threads) == self.size
        return len(self.threads) > 0

    def narrow(self, condition: Array) -> bool:
        """Leave active the threads for which a condition holds, and return if there are any."""
        if len(condition) == 1 and condition.item():
            return len(self.threads) > 0
        return self.activate(self.active & (condition[:, 0] != 0))

    @contextmanager
    def instead(self, active: Array) -> Iterator[bool]:
        """Make other threads the active ones, and give whether there are any."""
        outer = self.active
        yield self.activate(active)
        self.activate(outer)

    def only(self, condition: Array) -> AbstractContextManager[bool]:
        """Narrow the active threads, and give whether there are any."""
        return self.instead(self.active & condition[:, 0])

    def step(self, site: Site) -> None:
        self.site = site
        self.run.steps += 1
        if self.run.steps > MAX_STEPS:
            raise CheckError(
                f"check stopped in {site.kernel} after {MAX_STEPS:,} steps, at: {site.text}. "
                "The kernel may not end; otherwise check a smaller problem."
            )

    def rows(self, array: Array) -> Array:
        """Return the active threads' rows."""
        if len(array) == 1:
            return array.repeat(len(self.threads), 0)
        return array if self.is_whole else array[self.threads]

    def spread(self, value: Value) -> Value:
        """Turn a row for each active thread into a row for each thread."""

        def widened(rows: Array) -> Array:
            full = np.zeros((self.size, rows.shape[1]), rows.dtype)
            full[self.threads] = rows
            return full

        return value if self.is_whole else rearranged(value, widened)

    def defined(self, value: Value) -> Array:
        """Return the data of a value that steers the kernel."""
        if value.taint is not None and (taint := self.rows(value.taint).max(initial=0)):
            self.run.report_undefined(int(taint), self.site)
        return value.data

    def uniform(self, value: Value, what: str) -> int:
        rows = self.rows(self.defined(value))
        if (rows != rows[0]).any():
            raise CheckError(f"check needs {what} to be the same for all threads: {self.site.text}")
        return int(rows[0, 0])

    def allocate_shared(self, size: int, alignment: int) -> Memory:
        """Its address is the next that has this alignment and no more."""
        top = self.state.get("top", 0)
        memory = Memory(size, address=top + (alignment - top) % (2 * alignment))
        self.state["top"] = memory.address + size
        memory.hazards = Hazards(len(memory.data), self.warps, self.run.findings)
        if isinstance(self.warps, Clocks):
            memory.hazards.watcher = AsyncProxy(len(memory.data), self.warps, self.run.findings)
        self.shared.append(memory.hazards)
        return memory

    def barrier(self) -> None:
        if len(missing := self.everyone[self.members & ~self.active]):
            self.run.findings.add("divergent-barrier", [self.site], (self.threads[0], missing[0]))
        if self.scheduler:
            self.scheduler.arrive(self.site, self.everyone[self.members], 0, self.size, waits=True)
        else:
            self._forget_accesses()

    def _forget_accesses(self) -> None:
        for hazards in self.shared:
            hazards.barrier()

    def require_aligned(self, pointer: Pointer, threads: Array, offsets: Array, size: int) -> None:
        if (wrong := (offsets + pointer.memory.address) % size).any():
            self._report("misaligned", pointer, threads, offsets, wrong != 0, size)

    def read(
        self, pointer: Pointer, threads: Array, offsets: Array, kind: Element, how: How = "plain"
    ) -> Value:
        memory, size = pointer.memory, kind.dtype.itemsize
        places, inside = self._places(pointer, threads, offsets, size)
        data = memory.data.view(kind.dtype)[places]
        taint = memory.taint.view(f"u{size}")[places]
        if memory.hazards:
            access = self._access("read", pointer, threads, places, size, inside, how)
            if (foreign := memory.hazards.read(access)) is not None:
                taint[inside] |= foreign.reshape(-1, size).any(1) * taint.dtype.type(NEVER_WRITTEN)
        if not taint.any():
            return Value(data)
        taint = np.ascontiguousarray(taint).view(np.uint8).reshape(*taint.shape, size).max(-1)
        if (fresh := taint == NEVER_WRITTEN).any():
            row, column = np.argwhere(fresh)[0]
            run = self.run
            number = run.origins.setdefault(self.site, min(len(run.origins) + 1, NEVER_WRITTEN - 1))
            where = pointer.buffer, threads[row], offsets[row, column]
            first = _UndefinedRead(self.site, *where, size)
            run.undefined_reads.setdefault(number, first)
            taint[fresh] = number
        return Value(data, taint)

    def write(
        self, pointer: Pointer, threads: Array, offsets: Array, value: Value, how: How = "plain"
    ) -> None:
        memory, size = pointer.memory, value.data.dtype.itemsize
        places, inside = self._places(pointer, threads, offsets, size)
        cells, where = memory.data.view(f"u{size}"), places[inside]
        new = np.broadcast_to(value.data.view(cells.dtype), places.shape)[inside]
        old = cells[where] if memory.hazards else None
        cells[where] = new
        taint = 0
        if value.taint is not None:
            taint = np.broadcast_to(value.taint, places.shape)[inside][:, None]
            if memory.is_argument:
                self.run.stored_by |= dict.fromkeys(np.unique(taint).tolist(), self.site)
        memory.taint.reshape(-1, size)[where] = taint
        if memory.hazards and old is not None:
            access = self._access("write", pointer, threads, places, size, inside, how)
            memory.hazards.write(access, *(a.view(np.uint8) for a in (old, new, cells[where])))

    def start_copy(self, target: Pointer, offsets: Array, value: Value) -> None:
        if target.memory.hazards is None:
            raise CheckError(f"an asynchronous copy must go to shared memory: {self.site.text}")
        if len(self._copies) >= MAX_COPIES:
            raise CheckError(
                f"check stopped in {self.site.kernel} with {MAX_COPIES:,} asynchronous copies "
                f"that were never waited for, at: {self.site.text}"
            )
        places, inside = self._places(target, self.threads, offsets, 1)
        access = self._access("write", target, self.threads, places, 1, inside)
        target.memory.hazards.start_copy(access)
        groups = self._commits[self.threads]
        self._copies.append(_Copy(self.site, target, self.threads, groups, offsets, value, access))

    def commit(self) -> None:
        self._commits[self.threads] += 1

    def wait(self, in_flight: int) -> None:
        """Land the active threads' copies, but for their latest ``in_flight`` groups."""
        waiting = self.site
        for copy in self._copies:
            is_old = copy.groups < self._commits[copy.threads] - in_flight
            due = self.active[copy.threads] & is_old
            if due.any() and (hazards := copy.target.memory.hazards):
                have_waited = np.zeros(self.size, bool)
                have_waited[copy.threads[due]] = True
                hazards.finish_copy(copy.access, have_waited)
                self.site = copy.site
                landed = rearranged(copy.value, lambda rows, due=due: rows[due])
                self.write(copy.target, copy.threads[due], copy.offsets[due], landed)
                copy.value = rearranged(copy.value, lambda rows, due=due: rows[~due])
                rest = (each[~due] for each in (copy.threads, copy.groups, copy.offsets))
                copy.threads, copy.groups, copy.offsets = rest
        self._copies = [copy for copy in self._copies if len(copy.threads)]
        self.site = waiting

    def _places(
        self, pointer: Pointer, threads: Array, offsets: Array, size: int
    ) -> tuple[Array, Array]:
        """Return the elements' indices in memory, and which of them are in bounds."""
        last = min(pointer.high, pointer.memory.size) - size
        inside = (offsets >= pointer.low) & (offsets <= last)
        if not inside.all():
            self._report("out-of-bounds", pointer, threads, offsets, ~inside, size)
            offsets = offsets * inside
        if pointer.memory.stride:
            offsets = offsets + threads[:, None].astype(np.int64) * pointer.memory.stride
        return offsets // size, inside

    def _access(
        self,
        kind: str,
        pointer: Pointer,
        threads: Array,
        places: Array,
        size: int,
        inside: Array,
        how: How = "plain",
    ) -> ByteAccess:
        if pointer.volatile:  # TVM's reductions rely on this within a warp
            self.warps.sync(threads)
        owners, places = threads[:, None].repeat(places.shape[1], 1)[inside], places[inside]
        span = range(places.min() * size, (places.max() + 1) * size) if len(places) else range(0)
        place = self.site, pointer.buffer, owners, places, size, self.warps.now, span
        return ByteAccess("atomic" if how == "atomic" else kind, *place, how == "asynchronous")

    def _report(
        self, kind: str, pointer: Pointer, threads: Array, offsets: Array, wrong: Array, size: int
    ) -> None:
        row, column = np.argwhere(wrong)[0]
        place = [threads[row]], [pointer.buffer], offsets[row, column], size
        self.run.findings.add(kind, [self.site], *place)
