"""How many bytes a kernel may have, how many are worth a barrier, and where its pool lives."""

from __future__ import annotations

from dataclasses import dataclass

from .devices import Device
from .options import Options
from .planner.model import Kernel, Plan

NOT_WORTH_A_BARRIER = 64


@dataclass(frozen=True)
class Budget:
    """``has_dynamic``: one of the kernel's buffers was declared dynamic."""

    device: Device
    options: Options
    threads: int | None
    has_dynamic: bool
    symbolic: bool

    @property
    def limit(self) -> int:
        limit = self.options.limit_bytes or self.device.limit
        return min(limit, self.device.static_limit) if self.options.scope == "static" else limit

    def blocks_per_sm(self, size: int) -> int | None:
        multiprocessor = self.device.multiprocessor
        return multiprocessor.blocks(size, self.threads) if multiprocessor else None

    def over_next_block(self, size: int) -> int | None:
        """Return how many bytes must go for one more block on an SM, if that would do it."""
        multiprocessor, blocks = self.device.multiprocessor, self.blocks_per_sm(size) or 0
        if not multiprocessor or multiprocessor.blocks(0, self.threads) <= blocks:
            return None
        return size - multiprocessor.room(blocks + 1)

    def tolerated(self, smallest: int) -> int:
        """Return the largest pool that is as good as one of ``smallest`` bytes."""
        most = smallest + NOT_WORTH_A_BARRIER
        # With symbolic sizes, there is no telling whether the kernel fits without a barrier.
        if self.options.policy == "occupancy" and not self.symbolic:
            multiprocessor, blocks = self.device.multiprocessor, self.blocks_per_sm(smallest)
            most = multiprocessor.room(blocks) if multiprocessor and blocks else self.limit
        elif smallest <= self.device.static_limit:
            most = min(most, self.device.static_limit)
        return max(smallest, min(most, self.limit))

    def is_dynamic(self, kernel: Kernel, plan: Plan) -> bool:
        scope, possible = self.options.scope, self.device.backend.has_dynamic
        if scope == "dynamic" and not possible:
            raise ValueError(f'scope is "dynamic", but {self.device.name} has only static pools')
        if self.symbolic and (scope == "static" or not possible):
            name = next(buffer.name for buffer in kernel.buffers if buffer.symbolic)
            raise ValueError(
                f"kernel {kernel.name!r} must have a static pool, but {name!r} has a symbolic size"
            )
        wanted = self.has_dynamic or self.symbolic or plan.size > self.device.static_limit
        return scope == "dynamic" or (scope == "auto" and possible and wanted)

    def fits(self, kernel: Kernel, plan: Plan) -> bool:
        """Symbolic sizes are known only at launch, so they count as nothing here."""
        placed = zip(kernel.buffers, plan.offsets, strict=True)
        return all(offset + b.size <= self.limit for b, offset in placed if not b.symbolic)

    @property
    def limit_source(self) -> str:
        if self.limit == self.options.limit_bytes:
            return "set by limit_bytes"
        if self.options.scope == "static":
            return 'the most that can be static, and scope is "static"'
        if not self.device.known:
            return (
                f"assumed for {self.device.name}, which is unknown or was guessed: "
                'pass the target\'s arch, such as "sm_80", or set limit_bytes'
            )
        return f"the most for a block on {self.device.name}"
