"""How many bytes a kernel may have, how many are worth a barrier, and where its pool lives."""

from dataclasses import dataclass

from ..devices import GUESSED_ARCH, OPT_IN_BYTES, Device
from ..options import Options
from .model import Kernel, Plan

NOT_WORTH_A_BARRIER = 64


@dataclass(frozen=True)
class Budget:
    """``has_dynamic``: one of the kernel's buffers was declared dynamic.

    ``own_bytes`` are those that the author laid out. They hold the kernel's one dynamic array.
    """

    device: Device
    options: Options
    threads: int | None
    has_dynamic: bool
    own_bytes: int | None = None
    symbolic: bool = False

    @property
    def limit(self) -> int:
        limit = max(0, self._total - self._taken)
        is_static = self.options.scope == "static" or self.own_bytes is not None
        return min(limit, self.device.static_limit) if is_static else limit

    @property
    def launch_limit(self) -> int:
        """The most that the pool may take if TVM's runtime is also to launch the kernel.

        On CUDA it opts in to more than 48 KiB only if the dynamic bytes alone reach that.
        """
        if self.device.generation is not None and 0 < self._taken < OPT_IN_BYTES:
            return min(self.limit, OPT_IN_BYTES - self._taken)
        return self.limit

    @property
    def is_overdrawn(self) -> bool:
        """Whether the author's own bytes alone are over the limit."""
        return self._taken > self._total

    @property
    def is_assumed(self) -> bool:
        """Whether the limit is a guess. CUDA's static limit never is."""
        is_certain = self.options.scope == "static" and self.device.backend.dynamic == "as-declared"
        return not (self.device.known or self.options.limit_bytes or is_certain)

    @property
    def _total(self) -> int:
        return self.options.limit_bytes or self.device.limit

    @property
    def _taken(self) -> int:
        return self.own_bytes or 0

    def blocks_per_sm(self, size: int, registers: int | None = None) -> int | None:
        if multiprocessor := self.device.multiprocessor:
            return multiprocessor.blocks(size + self._taken, self.threads, registers)
        return None

    def over_next_block(self, size: int, registers: int | None = None) -> int | None:
        """Return how many bytes must go for one more block on an SM, if that would do it."""
        multiprocessor, blocks = (
            self.device.multiprocessor,
            self.blocks_per_sm(size, registers) or 0,
        )
        if not multiprocessor or (self.blocks_per_sm(0, registers) or 0) <= blocks:
            return None
        return size + self._taken - multiprocessor.room(blocks + 1)

    def tolerated(self, smallest: int) -> int:
        """Return the largest pool that is as good as one of ``smallest`` bytes."""
        most = smallest + NOT_WORTH_A_BARRIER
        # With symbolic sizes, there is no telling whether the kernel fits without a barrier.
        if self.options.policy == "occupancy" and not self.symbolic:
            multiprocessor, blocks = self.device.multiprocessor, self.blocks_per_sm(smallest)
            most = self.limit
            if multiprocessor and blocks:
                most = multiprocessor.room(blocks) - self._taken
        elif smallest <= self.device.static_limit:
            most = min(most, self.device.static_limit)
        return max(smallest, min(most, self.launch_limit))

    def is_dynamic(self, kernel: Kernel, plan: Plan) -> bool:
        scope, habit = self.options.scope, self.device.backend.dynamic
        possible = habit != "never" and self.own_bytes is None
        if scope == "dynamic" and habit == "never":
            raise ValueError(f'scope is "dynamic", but {self.device.name} has only static pools')
        if self.symbolic and (scope == "static" or not possible):
            name = next(buffer.name for buffer in kernel.buffers if buffer.symbolic)
            raise ValueError(
                f"kernel {kernel.name!r} must have a static pool, but {name!r} has a symbolic size"
            )
        needed = self.symbolic or plan.size > self.device.static_limit
        wanted = needed or (self.has_dynamic and habit == "as-declared")
        return possible and (scope == "dynamic" or (scope == "auto" and wanted))

    @property
    def limit_source(self) -> str:
        if self.is_overdrawn:
            own = f"the author's own {self._taken:,} bytes"
            return f"{own} are over {self._total:,}, {self._source}"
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
                f"the most for a block on {name}, which TVM takes when it finds no GPU: "
                'pass the target\'s arch, such as "sm_80", or set limit_bytes'
            )
        if not self.device.known:
            return f"only assumed for {name}: set limit_bytes to your device's"
        return f"the most for a block on {name}"
