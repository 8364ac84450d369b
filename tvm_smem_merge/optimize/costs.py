"""A model of a kernel's time on one SM, by which changes are weighed against each other.

A block keeps the SM busy for its wavefronts, sectors and instructions, and otherwise waits. The SM
idles only while all of its resident blocks wait. The constants are not fitted to measurements.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property

from tvm import ir, tirx
from tvm.tirx import Stmt

from ..analysis.outline import Access
from ..ir import effects, tree
from ..ir.dtypes import element_bits
from ..planner import policy
from ..planner.budget import Budget
from ..planner.model import Kernel
from .analyzed import AnalyzedKernel
from .sampling import TYPICAL_ITERATIONS, TYPICAL_PARAMETER

LATENCY = 800
"""The cycles that a load from global memory takes on a busy GPU."""
INSTRUCTIONS_PER_CYCLE, SECTORS_PER_CYCLE = 4, 2
MATRIX_PRODUCT = 12
"""The instructions that would take as long as one on the tensor cores."""
INSTRUCTIONS_PER_ACCESS = 2
"""A load or a store, with the arithmetic for its address."""
BARRIER_CYCLES = 30
TYPICAL_SMS = 128
ADDRESS_REGISTERS, MAX_REGISTERS = 32, 255


@dataclass(frozen=True)
class Cost:
    """What one block takes, or what a change adds to that. A saving is negative.

    ``instructions`` and ``registers`` are a thread's. ``latency`` is the cycles for which the block
    waits for global memory. ``bytes`` go by the position of the shared buffer that grows.
    """

    wavefronts: float = 0
    sectors: float = 0
    instructions: float = 0
    latency: float = 0
    registers: float = 0
    barriers: float = 0
    bytes: Mapping[int, int] = field(default_factory=dict)

    def __add__(self, other: Cost) -> Cost:
        *counts, _ = (each.name for each in fields(self))
        sums = {name: getattr(self, name) + getattr(other, name) for name in counts}
        return Cost(**sums, bytes=Counter(self.bytes) + Counter(other.bytes))

    def busy_cycles(self, warps: int) -> float:
        """Return the cycles for which a block of so many warps keeps its SM busy."""
        memory = self.wavefronts + self.sectors / SECTORS_PER_CYCLE
        issue = self.instructions * warps / INSTRUCTIONS_PER_CYCLE
        return memory + issue + self.barriers * BARRIER_CYCLES


class SizeOracle:
    """Tells the optimisations how large a kernel's pool may be, and how large it would become."""

    def __init__(self, budget: Budget, model: Callable[[], Kernel]) -> None:
        self.budget, self._model = budget, model
        self._pool = cache(self._estimate)

    def pool(self, growth: Mapping[int, int]) -> int:
        """Return an estimate of the pool, if the buffers at some positions gain so many bytes."""
        return self._pool(tuple(growth.get(i, 0) for i in range(len(self._kernel.buffers))))

    def _estimate(self, growth: tuple[int, ...]) -> int:
        return self._sizer(growth)

    @cached_property
    def _kernel(self) -> Kernel:
        return self._model()

    @cached_property
    def _sizer(self) -> Callable[[Sequence[int]], int]:
        return policy.sizer(self._kernel)


class Model:
    """Estimates the time of one version of a kernel, and of changes to it."""

    def __init__(self, kernel: AnalyzedKernel, sizes: SizeOracle) -> None:
        self.kernel, self.sizes, self.budget, self.warps = kernel, sizes, sizes.budget, kernel.warps

    def cycles(self, added: Cost) -> float:
        """Return the SM's time for each block, which is infinite if the pool does not fit."""
        cost, pool = self._cost + added, self.sizes.pool(added.bytes)
        if pool > self.budget.launch_limit:
            return math.inf
        # A block must fit an SM, so a compiler spills what is over.
        most = min(MAX_REGISTERS, 2048 // (self.warps + -self.warps % 4))
        spilled = max(0, cost.registers - most)
        blocks = self.budget.blocks_per_sm(pool, int(cost.registers - spilled)) or 1
        blocks = min(blocks, self._grid_blocks_per_sm)
        busy = max(cost.busy_cycles(self.warps), 1) * (1 + spilled / ADDRESS_REGISTERS)
        # Each instruction also waits about a cycle for its operands.
        waiting = max(0, cost.latency) + cost.instructions
        return busy / (1 - (waiting / (waiting + busy)) ** blocks)

    @cached_property
    def _grid_blocks_per_sm(self) -> int:
        """A small grid leaves an SM fewer blocks than it has room for."""
        extents = self.kernel.outline.extents
        grid = (extent for tag, extent in extents.items() if tag.startswith("blockIdx"))
        blocks = math.prod(getattr(extent, "value", TYPICAL_PARAMETER) for extent in grid)
        return max(1, -(-blocks // TYPICAL_SMS))

    @cached_property
    def _cost(self) -> Cost:
        kernel, memory = self.kernel, self.kernel.memory
        far = _copied(kernel)
        moved = sum(iterations(each.scope.loops) * each.width * each.rows for each in far)
        return Cost(
            wavefronts=sum(kernel.count(buffer).actual for buffer in kernel.positions),
            sectors=moved * self.warps * memory.warp / memory.sector,
            instructions=instructions(kernel.stmt),
            latency=LATENCY * _round_trips(kernel, far),
            registers=ADDRESS_REGISTERS + _declared_registers(kernel.stmt, memory.warp),
        )


def iterations(loops: Iterable[tuple[tree.Path, tirx.For | tirx.While]]) -> int:
    """Return how often the body of the innermost of some loops runs."""
    return math.prod(_extent(loop) for _, loop in loops)


def instructions(stmt: Stmt) -> float:
    """Return a rough count for one thread: one for each lane that is stored, and one to spare."""
    match stmt:
        case tirx.BufferStore():
            return 1 + stmt.value.ty.dtype.lanes * tree.is_local(stmt.buffer)
        case tirx.Evaluate(value=ir.Call() as call):
            return MATRIX_PRODUCT if effects.is_matrix_product(effects.name_of(call)) else 1
        case tirx.For() | tirx.While():
            return _extent(stmt) * instructions(stmt.body)
        case tirx.IfThenElse():
            return max(map(instructions, tree.children(stmt)))
    return sum(map(instructions, tree.children(stmt)))


def _extent(loop: tirx.For | tirx.While) -> int:
    if isinstance(loop, tirx.For) and isinstance(loop.extent, tirx.IntImm):
        return max(loop.extent.value, 0)
    return TYPICAL_ITERATIONS


def _copied(kernel: AnalyzedKernel) -> list[Access]:
    """Return the reads of global memory that fill shared memory. Most others hit a cache."""
    accesses = kernel.table.accesses
    fills = {each.path for each in accesses if each.writes and tree.is_shared(each.buffer)}
    return [each for each in accesses if each.path in fills and tree.is_global(each.buffer)]


def _round_trips(kernel: AnalyzedKernel, far: Sequence[Access]) -> int:
    """Count the waits for global memory. A loop that fills and reads a buffer has one a round."""
    near = (a for a in kernel.table.accesses if not a.writes and not tree.is_global(a.buffer))
    computing = {path for access in near for path, _ in access.scope.loops}
    trips: dict[tree.Path, int] = {(): 1}
    for access in far:
        if loops := [each for each in access.scope.loops if each[0] in computing]:
            trips[loops[-1][0]] = iterations(loops)
    return sum(trips.values())


def _declared_registers(kernel: Stmt, warp: int) -> float:
    """Count the registers that hold a thread's arrays. A single vector is taken to be brief."""
    words = []
    for buffer in (each.buffer for each in tree.find_all(kernel, tirx.AllocBuffer)):
        if not tree.is_shared(buffer):
            count = math.prod(getattr(extent, "value", 1) for extent in buffer.ty.shape)
            sharers = 1 if tree.is_local(buffer) else warp
            words.append(count * element_bits(buffer.ty.dtype.dtype) / sharers / 32)
    return sum(each for each in words if each > 4)
