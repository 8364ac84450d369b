"""Models a kernel's time on one SM, so that changes can be weighed against each other.

A block keeps the SM's units busy, and otherwise waits. The units partly overlap, and the SM idles
only while all of its resident blocks wait. ``benchmarks/fit_model.py`` fits ``WEIGHTS`` to a
simulated A100, and docs/benchmarks.md gives the error.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from typing import NamedTuple

from tvm import ir, tirx
from tvm.tirx import Stmt

from ..analysis.outline import Access, Block, LoopStatement
from ..ir import effects, tree
from ..ir.dtypes import element_bits
from ..ir.tree import Path
from ..options import BANKS
from ..planner import model, policy
from ..planner.budget import Budget
from .analyzed import AnalyzedKernel
from .copies.nests import masked_load
from .memory import traffic
from .memory.sampling import TYPICAL_ITERATIONS, TYPICAL_PARAMETER


class Weights(NamedTuple):
    """The cycles that one of each thing takes. A wavefront takes one.

    ``instruction`` and ``mma`` are for one warp. ``dependency`` is how long an instruction
    waits for its operands, and ``stall`` how long the tensor cores wait for an iteration's first
    fragments. The units' times combine as a p-norm with ``p = overlap``.
    """

    sector: float
    instruction: float
    mma: float
    barrier: float
    round_trip: float
    dependency: float
    stall: float
    overlap: float


WEIGHTS = Weights(
    sector=1.12,
    instruction=0.57,
    mma=4.1,
    barrier=6.6,
    round_trip=380,
    dependency=0.17,
    stall=95,
    overlap=3,
)
PIPELINED = 0.96
"""Scales the time of a pipelined kernel, as the simulator undervalues prefetching."""
FEWER_BLOCKS, LONE_BLOCK = 1.02, 1.1
"""Scale the time of a change whose bytes cost a quarter of an SM's blocks, or that leaves one.

The model tends to overrate those, so a smaller gain is no reason to make them.
"""
INSTRUCTIONS_PER_ACCESS = 2
"""A load or a store, with the arithmetic for its address."""
TYPICAL_SMS, SCHEDULERS = 108, 4
ADDRESS_REGISTERS, MAX_REGISTERS = 24, 255
LIVE_OPERANDS = 0.25
LEAST_WITH_MMAS = 48
"""Under TVM's flags, ptxas has given every tensor-core kernel more registers than this."""
# A prefetch hides most of its latency behind this many of a warp's instructions, or MMAs.
_HIDING_INSTRUCTIONS, _INSTRUCTIONS_PER_MMA = 3200, 12
# A shuffle or a transcendental function takes about as long as this many instructions.
_INSTRUCTIONS_PER_CALL = 8
_MAX_IN_FLIGHT = 64

_Nest = tuple[tuple[Path, tirx.For | tirx.While], ...]


@dataclass(frozen=True)
class Cost:
    """What one block takes, or what a change adds to that. A saving is negative.

    ``instructions``, ``mmas`` and ``registers`` are a thread's. ``round_trips`` are
    the block's waits for global memory, ``stalls`` the iterations that start by loading fragments,
    and ``pipelines`` the loops that prefetch all their fills.
    ``bytes`` go by the position of the buffer that grows.
    """

    wavefronts: float = 0
    sectors: float = 0
    instructions: float = 0
    mmas: float = 0
    round_trips: float = 0
    registers: float = 0
    barriers: float = 0
    stalls: float = 0
    pipelines: float = 0
    bytes: Mapping[int, int] = field(default_factory=dict)

    def __add__(self, other: Cost) -> Cost:
        *counts, _ = (each.name for each in fields(self))
        sums = {name: getattr(self, name) + getattr(other, name) for name in counts}
        growth = Counter(self.bytes)
        growth.update(other.bytes)
        return Cost(**sums, bytes=growth)

    def busy_cycles(self, warps: int, weights: Weights = WEIGHTS) -> list[float]:
        """Return the cycles for which a block of so many warps keeps each unit of its SM busy."""
        return [
            self.wavefronts,
            self.sectors * weights.sector,
            self.instructions * warps * weights.instruction,
            self.mmas * warps * weights.mma,
        ]

    def waiting_cycles(self, weights: Weights = WEIGHTS) -> float:
        """Return the cycles for which a block waits, and leaves its SM to other blocks."""
        for_memory = max(0, self.round_trips) * weights.round_trip
        return for_memory + self.instructions * weights.dependency + self.barriers * weights.barrier


class Estimate(NamedTuple):
    """A block's cost, its warps, the blocks on an SM, and the registers that a thread spills.

    ``total`` is how many blocks the SM runs in all.
    """

    cost: Cost
    warps: int
    blocks: int
    spilled: float
    total: int

    def cycles(self, weights: Weights = WEIGHTS) -> float:
        """Return the SM's time for each block."""
        units = (max(0, cycles) for cycles in self.cost.busy_cycles(self.warps, weights))
        busy = sum(cycles**weights.overlap for cycles in units) ** (1 / weights.overlap)
        busy = max(busy, 1) * (1 + self.spilled / ADDRESS_REGISTERS)
        waiting = max(0, self.cost.waiting_cycles(weights))
        # A second wave that is not full hides less. After that, blocks no longer start together.
        rest = self.total - self.blocks if self.total < 2 * self.blocks else 0
        waves = {self.blocks: self.total - rest, rest: rest}
        idle = waiting / (waiting + busy)
        # Only the other warps of a scheduler can keep its tensor core busy during a stall.
        stalled = self.cost.stalls * weights.stall * SCHEDULERS / self.warps
        times = (n * (busy / (1 - idle**size) + stalled / size) for size, n in waves.items() if n)
        cycles = float(sum(times) / self.total)
        return cycles * PIPELINED if self.cost.pipelines else cycles

    def cycles_in_place_of(self, other: Estimate) -> float:
        """Return the time by which this is compared with a version that it would replace."""
        if self.blocks == 1 < other.blocks:
            return self.cycles() * LONE_BLOCK
        are_far_fewer = self.blocks <= 0.75 * other.blocks and self.cost.bytes != other.cost.bytes
        return self.cycles() * (FEWER_BLOCKS if are_far_fewer else 1)


class SizeOracle:
    """Tells the optimisations how large a kernel's pool may be, and how large it would become."""

    def __init__(
        self, budget: Budget, kernel: Callable[[], model.Kernel], plan: Callable[[], int]
    ) -> None:
        """Take functions that build the planner's model, and that give the planned pool's size."""
        self.budget, self._build_kernel, self._plan = budget, kernel, plan
        self._pool = cache(lambda growth: self._sizer(growth))

    def pool(self, growth: Mapping[int, int]) -> int:
        """Return an estimate of the pool, if the buffers at some positions gain so many bytes."""
        return self._pool(tuple(growth.get(i, 0) for i in range(len(self._kernel.buffers))))

    @cached_property
    def planned(self) -> int:
        """The size of the planner's best pool, with no growth."""
        return self._plan()

    @cached_property
    def _kernel(self) -> model.Kernel:
        return self._build_kernel()

    @cached_property
    def _sizer(self) -> Callable[[Sequence[int]], int]:
        return policy.sizer(self._kernel)


Oracles = Callable[[AnalyzedKernel], SizeOracle]


class Model:
    """Estimates the time of one version of a kernel, and of changes to it."""

    def __init__(self, kernel: AnalyzedKernel, sizes: SizeOracle) -> None:
        # If layouts are demanded, count conflicts as written, without a compiler's fusing of reads.
        self.is_literal = sizes.budget.options.demands(BANKS)
        self.kernel, self.sizes, self.budget, self.warps = kernel, sizes, sizes.budget, kernel.warps

    def estimate(self, added: Cost, pool: int | None = None) -> Estimate:
        """Return all that the time depends on. A pool over the limit gets one block to an SM."""
        cost, pool = self._cost + added, self.sizes.pool(added.bytes) if pool is None else pool
        # A block must fit an SM, so a compiler spills what is over.
        most = min(MAX_REGISTERS, 2048 // (self.warps + -self.warps % 4))
        spilled = max(0, cost.registers - most)
        registers = max(cost.registers - spilled, LEAST_WITH_MMAS if cost.mmas else 0)
        blocks = self.budget.blocks_per_sm(pool, int(registers)) or 1
        total = self._grid_blocks_per_sm
        return Estimate(cost, self.warps, min(blocks, total), spilled, total)

    @cached_property
    def _grid_blocks_per_sm(self) -> int:
        """The blocks that the grid has for each SM, which may be fewer than there is room for."""
        extents = self.kernel.outline.extents
        grid = (extent for tag, extent in extents.items() if tag.startswith("blockIdx"))
        blocks = math.prod(getattr(extent, "value", TYPICAL_PARAMETER) for extent in grid)
        return max(1, -(-blocks // TYPICAL_SMS))

    @cached_property
    def _cost(self) -> Cost:
        kernel = self.kernel
        sources = _sources(kernel)
        likely = [
            access
            for access in kernel.table.accesses
            if access.buffer not in kernel.positions and access not in kernel.rare_reads
        ]
        wavefronts = 0.0
        for buffer in kernel.positions:
            if self.is_literal:
                accesses, phases = kernel.table.of(buffer), kernel.phases(buffer)
            else:
                accesses, phases = kernel.compiled(buffer, kernel.memory.widest)
            likely += accesses
            wavefronts += phases.wavefronts().actual
        instructions, mmas = count_instructions(kernel.stmt)
        declared = _declared_registers(kernel.stmt, kernel.memory.warp)
        loops = _main_loops(kernel, sources)
        return Cost(
            wavefronts=wavefronts,
            sectors=traffic.sectors_of(sources, kernel.sampler).actual,
            instructions=instructions + count_accesses(likely),
            mmas=mmas,
            round_trips=_round_trips(kernel, loops),
            stalls=sum(iterations(nest) for nest in loops if count_instructions(nest[-1][1])[1]),
            registers=ADDRESS_REGISTERS + declared + _registers_in_flight(kernel, sources),
            barriers=sum(runs for event, runs in _events(kernel, kernel.outline.body, 1) if event),
        )


def iterations(loops: Iterable[tuple[Path, tirx.For | tirx.While]]) -> int:
    """Return how often the body of the innermost of some loops runs."""
    return math.prod(_extent(loop) for _, loop in loops)


def count_instructions(stmt: Stmt) -> tuple[float, float]:
    """Return a thread's arithmetic instructions and MMAs, roughly.

    A store that is no plain copy counts by its lanes and calls. An MMA is of wmma's size.
    """
    match stmt:
        case tirx.BufferStore():
            is_copy = isinstance(stmt.value, ir.TensorLoad) or masked_load(stmt.value) is not None
            if is_copy and not tree.is_local(stmt.buffer):
                return 0, 0
            calls = len(tree.find_all(stmt.value, ir.Call))
            return stmt.value.ty.dtype.lanes + calls * _INSTRUCTIONS_PER_CALL, 0
        case tirx.Evaluate(value=ir.Call() as call):
            name = effects.name_of(call)
            if not effects.is_matrix_product(name):
                return 1, 0
            return 1, (1 if name.endswith("tvm_mma_sync") else 0.5)
        case tirx.For() | tirx.While():
            instructions, mmas = count_instructions(stmt.body)
            return _extent(stmt) * instructions, _extent(stmt) * mmas
        case tirx.IfThenElse():
            return max(map(count_instructions, tree.children(stmt)))
    counts = [count_instructions(child) for child in tree.children(stmt)]
    return sum(count[0] for count in counts), sum(count[1] for count in counts)


def exposed_latency(loop: tirx.For | tirx.While, warps: int, ahead: int) -> float:
    """Return the share of a load's latency that is left, if it is issued some iterations ahead."""
    if not ahead:
        return 1
    instructions, mmas = count_instructions(loop.body)
    work = (instructions + mmas * _INSTRUCTIONS_PER_MMA) * (warps + 4)
    # Latency is taken to be exponentially distributed. This is the share that outlasts the work.
    return math.exp(-ahead * work / _HIDING_INSTRUCTIONS) / ahead


def count_accesses(accesses: Iterable[Access]) -> float:
    """Return the instructions that a thread issues for some accesses."""
    return sum(
        iterations(each.scope.loops) * each.frequency * (each.rows if each.form == "plain" else 1)
        for each in accesses
    )


def _extent(loop: tirx.For | tirx.While) -> int:
    if isinstance(loop, tirx.For) and isinstance(loop.extent, tirx.IntImm):
        return max(loop.extent.value, 0)
    return TYPICAL_ITERATIONS


def _events(kernel: AnalyzedKernel, block: Block, runs: int) -> Iterator[tuple[bool, int]]:
    """Yield, for each item, whether it is a barrier and how often it runs."""
    for item in block.items:
        yield item.event == model.Barrier(), runs
        for inner in item.blocks:
            loop = (
                tree.at(kernel.stmt, inner.path[:-1]) if isinstance(item, LoopStatement) else None
            )
            count = _extent(loop) if isinstance(loop, tirx.For | tirx.While) else 1
            yield from _events(kernel, inner, runs * count)


def _sources(kernel: AnalyzedKernel) -> list[Access]:
    """Return the reads of global memory that fill shared memory. Most others hit a cache."""
    accesses, stores = kernel.table.accesses, kernel.table.stores
    fills = {
        access.path for access in accesses if access.writes and access.buffer in kernel.positions
    }
    values = (store.stmt.value for buffer in kernel.positions for store in stores.get(buffer, ()))
    carriers = {
        v.source for v in values if isinstance(v, ir.TensorLoad) and tree.is_local(v.source)
    }
    fills.update(store.path for local in carriers for store in stores.get(local, ()))
    reads = (
        access for access in accesses if access.path in fills and tree.is_global(access.buffer)
    )
    return [access for access in reads if access not in kernel.rare_reads]


def _computing_loops(kernel: AnalyzedKernel) -> set[Path]:
    """Return the loops that read shared memory."""
    reads = (a for a in kernel.table.accesses if not a.writes and a.buffer in kernel.positions)
    return {path for access in reads for path, _ in access.scope.loops}


def _registers_in_flight(kernel: AnalyzedKernel, sources: Sequence[Access]) -> float:
    """Count the registers of the ordinary loads that a main loop issues together."""
    computing, annotations, words = _computing_loops(kernel), kernel.outline.annotated_copies, 0.0
    for source in sources:
        stmt, own = tree.at(kernel.stmt, source.path), source.scope.loops
        inner = [each for each in own if each[0] not in computing]
        is_direct = any(tree.is_within(source.path, annotation) for annotation in annotations)
        if len(inner) < len(own) and isinstance(stmt, tirx.BufferStore) and not is_direct:
            # A local's own registers are counted with the arrays, which leaves the addresses.
            each_load = 2 if tree.is_local(stmt.buffer) else source.rows * source.width / 4
            words += iterations(inner) * each_load
    return min(words, _MAX_IN_FLIGHT)


def _main_loops(kernel: AnalyzedKernel, sources: Sequence[Access]) -> dict[_Nest, int]:
    """Return the loops that fill and read shared memory, with how far ahead each fetches."""
    computing, ahead = _computing_loops(kernel), dict[_Nest, int]()
    for source in sources:
        if nest := tuple(each for each in source.scope.loops if each[0] in computing):
            distance = _prefetch_distance(kernel, source, nest[-1][0])
            ahead[nest] = min(ahead.get(nest, distance), distance)
    return ahead


def _round_trips(kernel: AnalyzedKernel, loops: Mapping[_Nest, int]) -> float:
    """Count the waits for global memory: one for each iteration of the main loops."""
    exposed = (
        iterations(nest) * exposed_latency(nest[-1][1], kernel.warps, ahead)
        for nest, ahead in loops.items()
    )
    return 1 + sum(exposed)


def _prefetch_distance(kernel: AnalyzedKernel, source: Access, loop: Path) -> int:
    """Return how many iterations ahead the kernel's author issues a read of global memory."""
    stmt = tree.at(kernel.stmt, source.path)
    if isinstance(stmt, tirx.BufferStore):
        # A value that is converted on its way into a local is waited for at once.
        is_held = tree.is_local(stmt.buffer) and masked_load(stmt.value) is not None
        following = (a for a in kernel.table.accesses if a.path > source.path)
        shared = next((access for access in following if access.buffer in kernel.positions), None)
        return int(is_held and shared is not None and not shared.writes)
    items = (item for item in kernel.outline.body.walk() if tree.is_within(item.path, loop))
    return min((i.event.in_flight for i in items if isinstance(i.event, model.Wait)), default=0)


def _declared_registers(kernel: Stmt, warp: int) -> float:
    """Count the registers that hold a thread's arrays, ignoring those of four words or fewer."""
    words = []
    for buffer in (each.buffer for each in tree.find_all(kernel, tirx.AllocBuffer)):
        if not tree.is_shared(buffer):
            count = math.prod(getattr(extent, "value", 1) for extent in buffer.ty.shape)
            sharers = 1 if tree.is_local(buffer) else warp
            # An operand's fragment lives only from its load to its MMAs.
            share = LIVE_OPERANDS if "matrix_" in buffer.ty.storage_scope else 1
            words.append(share * count * element_bits(buffer.ty.dtype.dtype) / sharers / 32)
    return sum(each for each in words if each > 4)
