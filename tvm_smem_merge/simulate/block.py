"""A running thread block: its active threads, loads, stores, copies and barriers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..errors import CheckError
from .findings import Findings, Site
from .hazards import ByteAccess, Hazards, How
from .memory import NEVER_WRITTEN, Memory, Pointer
from .naming import Scene
from .ordering import Clocks, Warps
from .ptx.proxy import AsyncProxy
from .ptx.registers import Registers, require_whole_warpgroups
from .scheduler import Scheduler
from .values import Array, Element, Value, bytes_of, element, marked, rearranged, words_of
from .watchdog import ADVICE, Watchdog

MAX_STEPS = 2_000_000
MAX_COPIES = 1_024
BYTE = element("uint8")


@dataclass(frozen=True)
class _UndefinedRead:
    """A read of an undefined value. It is reported only if the value is then used.

    It is either of bytes that one of ``buffers`` never wrote, or has another ``reason``.
    """

    site: Site
    thread: int
    buffers: tuple[str, ...]
    start: int
    size: int
    reason: str
    scene: Scene


@dataclass
class Run:
    """The state of one check, which all its blocks and launches share."""

    lockstep: bool
    has_warp_barriers: bool
    """Whether a barrier of scope "warp" has any effect. On CUDA, TVM emits nothing for it."""
    direct_sizes: tuple[int, ...] = ()
    """The sizes in bytes of the target's direct-to-LDS loads from global to shared memory."""
    findings: Findings = field(default_factory=Findings)
    watchdog: Watchdog = field(default_factory=Watchdog)
    steps: int = 0
    origins: dict[Site, int] = field(default_factory=dict)
    """The taint that each statement gives to the unwritten bytes that it reads."""
    undefined_reads: dict[int, _UndefinedRead] = field(default_factory=dict)
    """For each taint, the first read that produced it."""
    stored_by: dict[int, Site] = field(default_factory=dict)
    """For each taint, the statement that last stored it into an argument."""

    def report_undefined(self, taint: int, use: Site) -> None:
        """Report that the statement ``use`` depends on the undefined read with this taint."""
        read = self.undefined_reads[taint]
        details = read.buffers, read.start, read.size, read.reason, read.scene
        self.findings.add("undefined", (read.site, use), [read.thread], *details)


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
    """The state of a running thread block, or of one of its warps under ``run_by_warps``.

    The ``offsets`` that its methods take are in bytes, with a row for each of ``threads``.
    """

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
        # For each group, the time by which each thread's copies that an mbarrier tracks are done.
        self._tracked: dict[int, Array] = {}
        self.registers: Registers | None = None
        """The watcher of the warp's registers, in a kernel that has wgmma."""
        self.allocations: dict[int, Pointer] = {}
        """The shared allocations, by the slot of their variable."""
        self.addressed: dict[str, Pointer] = {}
        """The shared buffers and arguments whose address became an integer, the latest last."""
        self.state: dict[Any, Any] = {}
        """State that instructions keep for the whole block, such as its mbarriers."""
        self.scheduler: Scheduler | None = None
        self.members = np.ones(size, bool)
        self.activate(self.members)

    def run_by_warps(self, body: Callable[["Block"], None], has_wgmma: bool) -> bool:
        """Run each warp as a coroutine, so that warps can wait for each other.

        Return whether all of them finished.
        """
        self.warps = clocks = Clocks(self.size, self.warps.size, self.run.lockstep)
        self.scheduler = Scheduler(clocks, self.run.findings, self._forget_accesses)
        warps = [shallow_copy(self) for _ in range(0, self.size, clocks.size)]
        for number, warp in enumerate(warps):
            warp.variables, warp.jumped, warp._copies = {**self.variables}, {**self.jumped}, []
            warp.addressed, warp.members = {}, self.everyone // clocks.size == number
            warp._tracked = {}
            if has_wgmma:
                warp.registers = Registers(number * clocks.size, self.run.findings)
            warp.activate(warp.members)
        if not self.scheduler.run([partial(body, warp) for warp in warps]):
            return False
        require_whole_warpgroups([warp.registers for warp in warps if warp.registers], clocks.size)
        return True

    def activate(self, active: Array) -> bool:
        """Set the mask of active threads, and return whether any thread is active."""
        self.active, self.threads = active, self.everyone[active]
        self.is_whole = len(self.threads) == self.size
        return len(self.threads) > 0

    def narrow(self, condition: Array) -> bool:
        """Deactivate the threads for which a condition is false, and return whether any remain."""
        if len(condition) == 1 and condition.item():
            return len(self.threads) > 0
        return self.activate(self.active & (condition[:, 0] != 0))

    @contextmanager
    def instead(self, active: Array) -> Iterator[bool]:
        """Set the active threads for a ``with`` statement, and yield whether there are any."""
        outer = self.active
        yield self.activate(active)
        self.activate(outer)

    def only(self, condition: Array) -> AbstractContextManager[bool]:
        """Return a context in which only the active threads that meet a condition run.

        It yields whether there are any.
        """
        return self.instead(self.active & condition[:, 0])

    def step(self, site: Site) -> None:
        """Record that a statement starts, and stop the check if it has run too many."""
        self.site = site
        self.run.steps += 1
        if self.run.steps > MAX_STEPS:
            raise CheckError(
                f"check stopped in {site.kernel} after {MAX_STEPS:,} steps, at: {site.text}. "
                f"The kernel may loop for ever. {ADVICE}"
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
        """Return a value's data, and report a finding if it is undefined for an active thread.

        This is for values that decide an address or a branch.
        """
        if value.taint is not None and (taint := self.rows(value.taint).max(initial=0)):
            self.run.report_undefined(int(taint), self.site)
        return value.data

    def uniform(self, value: Value, what: str) -> int:
        """Return an integer that all active threads must agree on. ``what`` names it in errors."""
        rows = self.rows(self.defined(value))
        if (rows != rows[0]).any():
            raise CheckError(f"check needs {what} to be the same for all threads: {self.site.text}")
        return int(rows[0, 0])

    def allocate_shared(self, size: int, alignment: int) -> Memory:
        """Allocate shared memory, and watch it for hazards.

        Its address is a multiple of ``alignment`` but not of twice that, so that a kernel which
        relies on more alignment than it declared is caught.
        """
        top = self.state.get("top", 0)
        memory = Memory(size, address=top + (alignment - top) % (2 * alignment))
        self.state["top"] = memory.address + size
        memory.hazards = Hazards(len(memory.data), self.warps, self.run.findings)
        if isinstance(self.warps, Clocks):
            memory.hazards.watcher = AsyncProxy(len(memory.data), self.warps, self.run.findings)
        self.shared.append(memory.hazards)
        return memory

    def require_converged(self) -> None:
        """Report a finding if some threads do not reach the current block-wide barrier."""
        missing = self.everyone[self.members & ~self.active]
        if len(missing):
            self.run.findings.add("divergent-barrier", [self.site], (self.threads[0], missing[0]))

    def barrier(self) -> None:
        """Run a block-wide barrier."""
        self.require_converged()
        if self.scheduler:
            self.scheduler.arrive(self.site, self.everyone[self.members], 0, self.size, waits=True)
        else:
            self._forget_accesses()

    def _forget_accesses(self) -> None:
        for hazards in self.shared:
            hazards.barrier()

    def report_operand(self, reason: str, thread: int) -> None:
        """Report that a thread gives the current instruction an operand that is not allowed."""
        self.run.findings.add("invalid-operand", [self.site], [thread], reason=reason)

    def new_taint(
        self, thread: int, buffer: str = "", start: int = 0, size: int = 0, reason: str = ""
    ) -> int:
        """Return the taint for undefined values that the current statement reads."""
        run, buffers = self.run, (buffer,) if size else ()
        number = run.origins.setdefault(self.site, min(len(run.origins) + 1, NEVER_WRITTEN - 1))
        read = _UndefinedRead(self.site, thread, buffers, start, size, reason, run.findings.scene)
        run.undefined_reads.setdefault(number, read)
        return number

    def require_aligned(self, pointer: Pointer, threads: Array, offsets: Array, size: int) -> None:
        """Report a finding if any address is not a multiple of ``size``."""
        misaligned = (offsets + pointer.memory.address) % size != 0
        if misaligned.any():
            self._report("misaligned", pointer, threads, offsets, misaligned, size)

    def read(
        self, pointer: Pointer, threads: Array, offsets: Array, kind: Element, how: How = "plain"
    ) -> Value:
        """Load the elements at ``offsets``, checking bounds and hazards.

        Bytes that were never written get a taint that identifies this statement.
        """
        memory, size = pointer.memory, kind.dtype.itemsize
        places, inside = self._places(pointer, threads, offsets, size)
        data = memory.data.view(kind.dtype)[places]
        taint = memory.taint.view(f"u{size}")[places]
        if memory.hazards:
            access = self._access("read", pointer, threads, places, size, inside, how)
            if (foreign := memory.hazards.read(access)) is not None:
                taint[inside] |= words_of(foreign.reshape(-1, size) * NEVER_WRITTEN)
        if not taint.any():
            return Value(data)
        taint = bytes_of(taint)
        if (fresh := taint == NEVER_WRITTEN).any():
            row, column, _ = np.argwhere(fresh)[0]
            taint[fresh] = self.new_taint(threads[row], pointer.buffer, offsets[row, column], size)
        return marked(data, words_of(taint))

    def write(
        self, pointer: Pointer, threads: Array, offsets: Array, value: Value, how: How = "plain"
    ) -> None:
        """Store a value and its taint at ``offsets``, checking bounds and hazards."""
        memory, size = pointer.memory, value.data.dtype.itemsize
        places, inside = self._places(pointer, threads, offsets, size)
        cells, where = memory.data.view(f"u{size}"), places[inside]
        new = np.broadcast_to(value.data.view(cells.dtype), places.shape)[inside]
        old = cells[where] if memory.hazards else None
        cells[where] = new
        taint = 0
        if value.taint is not None:
            each_byte = value.taint[..., None] if value.marks is None else bytes_of(value.marks)
            taint = np.broadcast_to(each_byte, (*places.shape, size))[inside]
            if memory.is_argument:
                self.run.stored_by |= dict.fromkeys(np.unique(taint).tolist(), self.site)
        memory.taint.reshape(-1, size)[where] = taint
        if memory.hazards and old is not None:
            access = self._access("write", pointer, threads, places, size, inside, how)
            memory.hazards.write(access, *(a.view(np.uint8) for a in (old, new, cells[where])))

    def start_copy(self, target: Pointer, offsets: Array, value: Value) -> None:
        """Start an asynchronous copy into shared memory. ``wait`` later writes the value."""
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
        """Close the active threads' current group of asynchronous copies."""
        self._commits[self.threads] += 1

    def wait(self, in_flight: int) -> None:
        """Complete the active threads' copies, except for their latest ``in_flight`` groups."""
        limits = self._commits - in_flight
        for copy in self._copies:
            self._land(copy, self.active[copy.threads] & (copy.groups < limits[copy.threads]))
        self._copies = [copy for copy in self._copies if len(copy.threads)]
        for group, times in list(self._tracked.items()):
            assert isinstance(self.warps, Clocks)
            threads = self.everyone[self.active & (group < limits)]
            known = threads, self.warps.copy_columns(threads)
            self.warps.known[known] = np.maximum(self.warps.known[known], times[threads])
            times[threads] = 0
            if not times.any():
                del self._tracked[group]

    def track_copies(self) -> None:
        """Hand the active threads' copies over to an mbarrier.

        Their data lands now, but a thread may use it only once its clock shows a wait for them:
        either on the mbarrier, or for their group by the thread that made them.
        """
        assert isinstance(self.warps, Clocks)
        for copy in self._copies:
            due = self.active[copy.threads]
            threads, groups = copy.threads[due], copy.groups[due]
            self._land(copy, due, "tracked")
            now = self.warps.tick(threads)
            for group in np.unique(groups).tolist():
                times = self._tracked.setdefault(group, np.zeros(self.size, np.int32))
                times[threads[groups == group]] = now
        self._copies = [copy for copy in self._copies if len(copy.threads)]

    def _land(self, copy: _Copy, due: Array, how: How = "plain") -> None:
        """Write the rows of a copy that are ``due``, and remove them from it."""
        if not due.any() or not (hazards := copy.target.memory.hazards):
            return
        is_done = np.zeros(self.size, bool)
        is_done[copy.threads[due]] = True
        hazards.finish_copy(copy.access, is_done)
        current, self.site = self.site, copy.site
        landed = rearranged(copy.value, lambda rows: rows[due])
        self.write(copy.target, copy.threads[due], copy.offsets[due], landed, how)
        self.site = current
        copy.value = rearranged(copy.value, lambda rows: rows[~due])
        copy.threads = copy.threads[~due]
        copy.groups = copy.groups[~due]
        copy.offsets = copy.offsets[~due]

    def _places(
        self, pointer: Pointer, threads: Array, offsets: Array, size: int
    ) -> tuple[Array, Array]:
        """Return the elements' indices in memory, and which of them are in bounds."""
        last = min(pointer.high, pointer.memory.size) - size
        inside = (offsets >= pointer.low) & (offsets <= last)
        if not inside.all():
            self._report("out-of-bounds", pointer, threads, offsets, ~inside, size)
            offsets = np.where(inside, offsets, 0)
        if pointer.memory.stride:
            if self.registers:
                self.registers.access(self.site, pointer, offsets)
            offsets = offsets + threads[:, None].astype(np.int64) * pointer.memory.stride
        elif self.run.watchdog.is_alert and not pointer.memory.hazards:
            self.run.watchdog.touch(pointer.memory, offsets)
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
        """Return the record of an access's in-bounds elements, for hazard detection."""
        if pointer.volatile:  # TVM's reductions rely on volatile accesses being ordered in a warp
            self.warps.sync(threads)
        owners, places = threads[:, None].repeat(places.shape[1], 1)[inside], places[inside]
        span = range(places.min() * size, (places.max() + 1) * size) if len(places) else range(0)
        return ByteAccess(
            kind="atomic" if how in ("atomic", "mbarrier") else kind,
            site=self.site,
            buffer=pointer.buffer,
            owners=owners,
            places=places,
            size=size,
            time=self.warps.now,
            span=span,
            how=how,
        )

    def _report(
        self, kind: str, pointer: Pointer, threads: Array, offsets: Array, wrong: Array, size: int
    ) -> None:
        row, column = np.argwhere(wrong)[0]
        start = offsets[row, column]
        self.run.findings.add(kind, [self.site], [threads[row]], [pointer.buffer], start, size)
