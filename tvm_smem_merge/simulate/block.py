"""A running thread block: its active threads, loads, stores and barriers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy as shallow_copy
from functools import partial
from typing import Any

import numpy as np

from ..errors import CheckError
from .findings import Site
from .memory import NEVER_WRITTEN, Memory, Pointer
from .ptx.proxy import AsyncProxy
from .ptx.registers import Registers, require_whole_warpgroups
from .races.access import ByteAccess, How, Strong
from .races.detector import check_within_write
from .races.flags import Flags
from .races.global_memory import GlobalHazards
from .races.grid import Grid
from .races.ordering import Clocks, Warps
from .races.shared_memory import Hazards
from .run import Run
from .scheduler import Scheduler
from .values import Array, Element, Value, bytes_of, element, marked, rearranged, words_of

BYTE = element("uint8")


class Block:
    """The state of a running thread block, or of one of its warps under ``run_by_warps``.

    The ``offsets`` that its methods take are in bytes, with a row for each of ``threads``. The
    host runs as a block of one thread, in no ``grid``.
    """

    def __init__(
        self,
        run: Run,
        grid: Grid | None = None,
        size: int = 1,
        warp_size: int = 1,
        dynamic_bytes: int = 0,
    ) -> None:
        self.run, self.grid, self.size, self.dynamic_bytes = run, grid, size, dynamic_bytes
        self.variables: dict[int, Any] = {}
        self.everyone = np.arange(size, dtype=np.int32)
        self.warps = Warps(size, warp_size, run.lockstep)
        self.shared: list[Hazards] = []
        self.global_hazards = GlobalHazards(self.warps, run.findings)
        self.site: Site
        self.jumped = {kind: np.zeros(size, bool) for kind in ("break", "continue", "return")}
        self._flags: Flags | None = None
        self._volatile: Strong | None = None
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

    def run_by_warps(
        self, body: Callable[["Block"], None], has_wgmma: bool, has_fences: bool
    ) -> bool:
        """Run each warp as a coroutine, so that warps can wait for each other.

        Return whether all of them finished.
        """
        self.warps = clocks = Clocks(self.size, self.warps.size, self.run.lockstep)
        self.global_hazards, self._flags = GlobalHazards(clocks, self.run.findings), Flags(clocks)
        # TVM marks the scratch of its reductions as volatile, and there a missing barrier is a
        # fault. So a volatile buffer is taken for a flag only where a fence can make it one.
        self._volatile = Strong(scope="sys") if has_fences else None
        self.scheduler = Scheduler(clocks, self.run.findings, self._forget_accesses)
        warps = [shallow_copy(self) for _ in range(0, self.size, clocks.size)]
        for number, warp in enumerate(warps):
            warp.variables, warp.jumped = {**self.variables}, {**self.jumped}
            warp.addressed, warp.members = {}, self.everyone // clocks.size == number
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
        self.run.watchdog.step(site)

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
        memory = Memory("shared", size, address=top + (alignment - top) % (2 * alignment))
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
        self.global_hazards.barrier()

    def memory_fence(self, strong: Strong) -> None:
        """Run a memory fence, which makes a block run warp by warp."""
        assert isinstance(self.warps, Clocks) and self.grid
        self.warps.memory_fence(self.threads, strong)
        self.grid.fence(strong)

    def report_operand(self, reason: str, thread: int) -> None:
        """Report that a thread gives the current instruction an operand that is not allowed."""
        self.run.findings.add("invalid-operand", [self.site], [thread], reason=reason)

    def require_same_in_warp(self, rows: Array, operand: str) -> None:
        """Report an operand on which the active threads of a warp do not agree."""
        warps = self.threads // self.warps.size
        if (differs := rows != rows[np.searchsorted(warps, warps)]).any():
            reason = f"all the threads of a warp must give the same {operand}"
            self.report_operand(reason, self.threads[differs.any(1).argmax()])

    def require_aligned(self, pointer: Pointer, threads: Array, offsets: Array, size: int) -> None:
        """Report a finding if any address is not a multiple of ``size``."""
        misaligned = (offsets + pointer.memory.address) % size != 0
        if misaligned.any():
            self._report("misaligned", pointer, threads, offsets, misaligned, size)

    def read(
        self,
        pointer: Pointer,
        threads: Array,
        offsets: Array,
        kind: Element,
        how: How = "plain",
        strong: Strong | None = None,
    ) -> Value:
        """Load the elements at ``offsets``, checking bounds and hazards.

        Bytes that were never written get a taint that identifies this statement.
        """
        memory, size = pointer.memory, kind.dtype.itemsize
        strong = strong or (self._volatile if pointer.volatile else None)
        if strong and strong.has_result and self.scheduler:
            self.scheduler.pause()
        places, inside = self._places(pointer, threads, offsets, size)
        data = memory.data.view(kind.dtype)[places]
        taint = memory.taint.view(f"u{size}")[places]
        if self._is_watched(memory):
            access = self._access(False, pointer, threads, places, size, inside, how, strong)
            if not memory.hazards:
                self.check_global_read(memory, access)
            elif (foreign := memory.hazards.read(access)) is not None:
                taint[inside] |= words_of(foreign.reshape(-1, size) * NEVER_WRITTEN)
            if strong and strong.has_result and self._flags:
                self._flags.observe(memory, access, strong)
        if not taint.any():
            return Value(data)
        taint = bytes_of(taint)
        if (fresh := taint == NEVER_WRITTEN).any():
            row, column, _ = np.argwhere(fresh)[0]
            place = pointer.buffer, offsets[row, column], size
            taint[fresh] = self.run.new_taint(self.site, threads[row], *place)
        return marked(data, words_of(taint))

    def check_global_read(self, memory: Memory, access: ByteAccess) -> None:
        """Report the hazards of a read from global memory."""
        if self.grid:
            self.global_hazards.check(memory, access)
            self.grid.read(memory, access)

    def write(
        self,
        pointer: Pointer,
        threads: Array,
        offsets: Array,
        value: Value,
        how: How = "plain",
        strong: Strong | None = None,
    ) -> None:
        """Store a value and its taint at ``offsets``, checking bounds and hazards."""
        memory, size = pointer.memory, value.data.dtype.itemsize
        places, inside = self._places(pointer, threads, offsets, size)
        cells, where = memory.data.view(f"u{size}"), places[inside]
        new = np.broadcast_to(value.data.view(cells.dtype), places.shape)[inside]
        old = cells[where] if self._is_watched(memory) else None
        cells[where] = new
        taint = 0
        if value.taint is not None:
            each_byte = value.taint[..., None] if value.marks is None else bytes_of(value.marks)
            taint = np.broadcast_to(each_byte, (*places.shape, size))[inside]
            if memory.is_argument:
                self.run.stored_by |= dict.fromkeys(np.unique(taint).tolist(), self.site)
        memory.taint.reshape(-1, size)[where] = taint
        if old is not None:
            strong = strong or (self._volatile if pointer.volatile else None)
            access = self._access(True, pointer, threads, places, size, inside, how, strong)
            self._check_write(memory, access, old.view(np.uint8) != new.view(np.uint8))
            check_within_write(self.run.findings, access, is_lost=new != cells[where])

    def _check_write(self, memory: Memory, access: ByteAccess, changes: Array) -> None:
        if memory.hazards:
            memory.hazards.write(access, changes)
        elif self.grid:
            self.global_hazards.check(memory, access, changes)
            self.grid.write(memory, access, changes)
        if access.strong and self._flags and not access.is_asynchronous:
            self._flags.publish(memory, access, access.strong)

    def pending_write(self, target: Pointer, offsets: Array) -> ByteAccess:
        """Check the bounds of bytes that the active threads will write, and return the access."""
        places, inside = self._places(target, self.threads, offsets, 1)
        return self._access(True, target, self.threads, places, 1, inside)

    def _is_watched(self, memory: Memory) -> bool:
        """Return whether other threads may use an allocation at the same time."""
        return memory.scope != "local" and self.grid is not None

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
        elif self.run.watchdog.is_alert and pointer.memory.scope == "global":
            self.run.watchdog.touch(pointer.memory, offsets)
        return offsets // size, inside

    def _access(
        self,
        writes: bool,
        pointer: Pointer,
        threads: Array,
        places: Array,
        size: int,
        inside: Array,
        how: How = "plain",
        strong: Strong | None = None,
    ) -> ByteAccess:
        """Return the record of an access's in-bounds elements, for hazard detection."""
        if pointer.volatile:  # TVM's reductions rely on volatile accesses being ordered in a warp
            self.warps.sync(threads)
        owners, places = threads[:, None].repeat(places.shape[1], 1)[inside], places[inside]
        span = range(places.min() * size, (places.max() + 1) * size) if len(places) else range(0)
        now = self.warps.now
        writes |= how == "mbarrier"  # its word is only read here, as its state is kept apart
        return ByteAccess(
            writes, self.site, pointer.buffer, owners, places, size, now, span, how, strong
        )

    def _report(
        self, kind: str, pointer: Pointer, threads: Array, offsets: Array, wrong: Array, size: int
    ) -> None:
        row, column = np.argwhere(wrong)[0]
        start = offsets[row, column]
        self.run.findings.add(kind, [self.site], [threads[row]], [pointer.buffer], start, size)
