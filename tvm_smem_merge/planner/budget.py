"""Decides a pool's limit, how many bytes are worth a barrier, and whether it is dynamic."""

from dataclasses import dataclass

from ..devices import GUESSED_ARCH, OPT_IN_BYTES, Device
from ..options import Options
from .model import Kernel, Plan

NOT_WORTH_A_BARRIER = 64
"""A saving of up to this many bytes does not justify adding a barrier."""


@dataclass(frozen=True)
class Budget:
    """The shared memory that one kernel may use on one device.

    ``has_dynamic`` says that one of its buffers was declared dynamic, and ``symbolic`` that one is
    sized at launch. ``own_bytes`` is the size of the dynamic memory that the author laid out by
    hand, if any. A kernel has only one dynamic array, so our pool must then be static.
    ``stock_bytes`` is what the buffers would take with stock TVM's reuse, if that is known.
    """

    device: Device
    options: Options
    threads: int | None
    has_dynamic: bool
    own_bytes: int | None = None
    symbolic: bool = False
    stock_bytes: int | None = None

    @property
    def limit(self) -> int:
        """The most bytes that the pool may take."""
        limit = max(0, self._total - self._author_bytes)
        is_static = self.options.scope == "static" or self.own_bytes is not None
        return min(limit, self.device.static_limit) if is_static else limit

    @property
    def launch_limit(self) -> int:
        """The most bytes that the pool may take if TVM's runtime is also to launch the kernel.

        On CUDA, the runtime opts in to more than 48 KiB only if the dynamic bytes alone reach 48
        KiB.
        """
        if self.device.generation is not None and 0 < self._author_bytes < OPT_IN_BYTES:
            return min(self.limit, OPT_IN_BYTES - self._author_bytes)
        return self.limit

    @property
    def is_overdrawn(self) -> bool:
        """Whether the memory that the author laid out is over the limit by itself."""
        return self._author_bytes > self._total

    @property
    def is_assumed(self) -> bool:
        """Whether the limit is a guess. CUDA's static limit is the same on every device."""
        is_certain = self.options.scope == "static" and self.device.backend.dynamic == "as-declared"
        return not (self.device.known or self.options.limit_bytes or is_certain)

    @property
    def _total(self) -> int:
        return self.options.limit_bytes or self.device.limit

    @property
    def _author_bytes(self) -> int:
        return self.own_bytes or 0

    def blocks_per_sm(self, size: int, registers: int | None = None) -> int | None:
        """Return how many blocks with a pool of ``size`` bytes fit on an SM, if that is known."""
        if multiprocessor := self.device.multiprocessor:
            return multiprocessor.blocks(size + self._author_bytes, self.threads, registers)
        return None

    def over_next_block(self, size: int, registers: int | None = None) -> int | None:
        """Return how many bytes the pool must shed for one more block to fit on an SM.

        Return None if the SM is unknown, or if shared memory is not what limits occupancy.
        """
        multiprocessor = self.device.multiprocessor
        blocks = self.blocks_per_sm(size, registers) or 0
        if not multiprocessor or (self.blocks_per_sm(0, registers) or 0) <= blocks:
            return None
        return size + self._author_bytes - multiprocessor.room(blocks + 1)

    def tolerated(self, smallest: int) -> int:
        """Return the largest pool that the policy considers as good as ``smallest`` bytes."""
        largest = smallest + NOT_WORTH_A_BARRIER
        # With symbolic sizes, there is no telling whether the kernel fits without a barrier.
        if self.options.policy == "occupancy" and not self.symbolic:
            multiprocessor, blocks = self.device.multiprocessor, self.blocks_per_sm(smallest)
            largest = self.limit
            if multiprocessor and blocks:
                largest = multiprocessor.room(blocks) - self._author_bytes
            # Occupancy is only estimated, and on some devices unknown, so do no worse than TVM.
            if self.stock_bytes is not None:
                largest = min(largest, self.stock_bytes)
        elif smallest <= self.device.static_limit:
            largest = min(largest, self.device.static_limit)
        return max(smallest, min(largest, self.launch_limit))

    def is_dynamic(self, kernel: Kernel, plan: Plan) -> bool:
        """Return whether the pool is dynamic. Raise ValueError if it has no possible scope."""
        scope, support = self.options.scope, self.device.backend.dynamic
        possible = support != "never" and self.own_bytes is None
        if scope == "dynamic" and support == "never":
            raise ValueError(f'scope is "dynamic", but {self.device.name} has only static pools')
        if self.symbolic and (scope == "static" or not possible):
            name = next(buffer.name for buffer in kernel.buffers if buffer.symbolic)
            raise ValueError(
                f"kernel {kernel.name!r} must have a static pool, but {name!r} has a symbolic size"
            )
        needed = self.symbolic or plan.size > self.device.static_limit
        wanted = needed or (self.has_dynamic and support == "as-declared")
        return possible and (scope == "dynamic" or (scope == "auto" and wanted))

    @property
    def limit_source(self) -> str:
        """Where the limit comes from, in words for the user."""
        if self.is_overdrawn:
            subject = f"the author's own {self._author_bytes:,} bytes"
            return f"{subject} are over {self._total:,}, {self._source}"
        if self.own_bytes is not None and not self.is_assumed:
            return f"what can be static beside the author's own {self.own_bytes:,} bytes"
        if self.limit < self._total and self.options.scope == "static":
            return 'the most that can be static, and scope is "static"'
        return self._source

    @property
    def _source(self) -> str:
        name = self.device.name
        if self.options.limit_bytes:
            return "set by limit_bytes"
        if name == GUESSED_ARCH:
            return (
                f"the most for a block on {name}, which TVM assumes when it finds no GPU: "
                'pass the target\'s arch, such as "sm_80", or set limit_bytes'
            )
        if not self.device.known:
            return f"only assumed for {name}: set limit_bytes to your device's"
        return f"the most for a block on {name}"
