"""One kernel to merge, and the outcome of merging it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from tvm.tirx import Stmt

from ..analysis.aliases import Aliases
from ..analysis.planner_input import PlannerInput
from ..devices import Device
from ..optimize.results import Optimized
from ..options import Options
from ..planner.budget import Budget
from ..planner.model import Plan
from ..repair.repairs import Repair
from ..rewrite.pool import Pool
from .history import History


class Barriers(Enum):
    """Who has placed the barriers within each of a kernel's buffers."""

    AUTHOR = "the author, as in TIRx, so they are left as they are"
    THREAD_SYNC = "TVM's ThreadSync, so the pass adds those that it missed"
    NOBODY = "nobody, because ThreadSync aborted, so the pass adds them all"


@dataclass(frozen=True)
class Job:
    """One kernel to merge, with its device and its options.

    ``aliases`` returns the views of global memory in the kernel's function. It is a callable
    because few builds need them. ``saved_by_stock`` is the bytes that stock TVM's own reuse would
    save, if they were measured.
    """

    name: str
    stmt: Stmt
    aliases: Callable[[], Aliases]
    device: Device
    options: Options
    history: History = field(default_factory=History)
    saved_by_stock: int | None = None
    barriers: Barriers = Barriers.AUTHOR


@dataclass(frozen=True)
class Outcome:
    """A version of a kernel with its plan and its pool, and all that a report needs."""

    job: Job
    version: Optimized
    given: PlannerInput
    plan: Plan
    pool: Pool
    budget: Budget
    repairs: Sequence[Repair] = ()

    @property
    def fits(self) -> bool:
        """Whether the pool is within the limit. Buffers of symbolic size are not counted."""
        return not self.budget.is_overdrawn and self._is_within(self.budget.limit)

    @property
    def launches(self) -> bool:
        """Whether the pool fits, and TVM's runtime will also launch the kernel."""
        return self.fits and self._is_within(self.budget.launch_limit)

    @property
    def builds(self) -> bool:
        """Whether the build accepts the pool: it fits, or the limit is only assumed."""
        return self.fits or self.budget.is_assumed

    def _is_within(self, limit: int) -> bool:
        if isinstance(self.pool.size, int):
            return self.pool.size <= limit
        placed = zip(self.given.kernel.buffers, self.plan.offsets, strict=True)
        return all(at + buffer.size <= limit for buffer, at in placed if not buffer.symbolic)
