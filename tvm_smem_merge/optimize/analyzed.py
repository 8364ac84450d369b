"""Holds one version of a kernel with its analyses, each of which is run on demand and only once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, cached_property

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..analysis.affine import AffineAnalysis
from ..analysis.aliases import Aliases
from ..analysis.dependences import Dependences
from ..analysis.indices import IndexExprs, defining_value
from ..analysis.outline import Access, Block, Outline, Statement
from ..analysis.points import OverlapAnalysis
from ..analysis.ranges import Ranges
from ..analysis.table import AccessTable, Span
from ..analysis.uniformity import Uniformity
from ..analysis.walk import outline_and_table_of
from ..devices import Device
from ..ir import tree
from ..ir.sizes import size_in_bytes
from ..ir.tree import Path
from .copies.nests import masked_load
from .invariance import Invariance
from .memory import banks, traffic
from .memory.fusion import Compiler
from .memory.sampling import Sampler
from .memory.traffic import Count, Phases


class AnalyzedKernel:
    """A kernel whose block is of constant size, with what the optimisations ask about it."""

    def __init__(self, stmt: Stmt, aliases: Aliases, device: Device) -> None:
        self.stmt, self.aliases, self.device, self.memory = stmt, aliases, device, device.memory
        self.phases = cache(lambda buffer: self.phases_of(self.table.of(buffer)))
        self.compiled = cache(self._compiled)

    def changed_to(self, stmt: Stmt) -> AnalyzedKernel:
        """Return another version of the kernel."""
        return self if stmt.same_as(self.stmt) else AnalyzedKernel(stmt, self.aliases, self.device)

    @cached_property
    def _walked(self) -> tuple[Outline, AccessTable]:
        return outline_and_table_of(self.stmt, self.aliases)

    @property
    def outline(self) -> Outline:
        return self._walked[0]

    @property
    def table(self) -> AccessTable:
        return self._walked[1]

    @cached_property
    def indices(self) -> IndexExprs:
        return IndexExprs(self.outline.definitions, not self.device.backend.proves_uniformity)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.outline.definitions)

    @cached_property
    def affine(self) -> AffineAnalysis:
        return AffineAnalysis(self.outline.definitions, self.indices, self.ranges)

    @cached_property
    def overlap(self) -> OverlapAnalysis:
        return OverlapAnalysis(self.outline, self.table, self.affine)

    @cached_property
    def dependences(self) -> Dependences:
        return Dependences(self.stmt, self.outline, self.table)

    @cached_property
    def invariance(self) -> Invariance:
        return Invariance(self.dependences)

    @cached_property
    def uniformity(self) -> Uniformity:
        return Uniformity(self.indices)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.outline, self.memory)

    @cached_property
    def warps(self) -> int:
        """The number of warps in a block."""
        return -(-(self.outline.threads or 1) // self.memory.warp)

    @cached_property
    def positions(self) -> dict[Buffer, int]:
        """The position of each shared buffer among the allocations."""
        return {allocation.buffer: i for i, allocation in enumerate(self.outline.allocations)}

    @cached_property
    def run_by_all(self) -> dict[Path, tuple[Block, Statement]]:
        """The items before and after which a barrier may go, with their blocks, by their paths."""
        items = self.uniformity.run_by_all(self.outline.body)
        return {item.path: (block, item) for block, item in items}

    @cached_property
    def load_counts(self) -> Counter[Buffer]:
        """How many loads of each buffer the kernel has."""
        return Counter(load.source for load in tree.find_all(self.stmt, ir.TensorLoad))

    @cached_property
    def shared_reads(self) -> list[Path]:
        """The statements that read shared memory."""
        reads = (access for access in self.table.accesses if not access.writes)
        return [access.path for access in reads if access.buffer in self.positions]

    @cached_property
    def fills(self) -> list[tuple[Access, Access]]:
        """Each store that fills shared memory, paired with each of its reads of global memory."""
        stores = (store for buffer in self.positions for store in self.table.stores.get(buffer, ()))
        return [
            (store.accesses[0], source)
            for store in stores
            for source in store.accesses
            if store.accesses[0].writes and tree.is_global(source.buffer)
            if len(self.table.within(store.accesses[0].buffer, store.path)) == 1
        ]

    @cached_property
    def rare_reads(self) -> set[Access]:
        """The reads that a masked copy makes only where its mask fails, which seldom happens."""
        rare: set[Access] = set()
        for store in (store for b in self.positions for store in self.table.stores.get(b, ())):
            load = masked_load(store.stmt.value) if len(store.accesses) > 2 else None
            if load and load.fill is not None and tree.find_all(load.fill, ir.TensorLoad):
                index = load.source.indices[0]
                first = index.base if isinstance(index, tirx.Ramp) else index
                reads = store.accesses[1:]
                # The fill may load the same index. The read with the fewest predicates is the
                # source.
                alike = (read for read in reads if read.index.same_as(first))
                source = min(alike, key=lambda read: len(read.predicates), default=None)
                in_fill = {each.source for each in tree.find_all(load.fill, ir.TensorLoad)}
                in_fill -= {each.source for each in tree.find_all(index, ir.TensorLoad)}
                roots = set(map(self.table.root, in_fill))
                rare.update(read for read in reads if read is not source and read.buffer in roots)
        return rare

    @cached_property
    def copied_asynchronously(self) -> set[int]:
        """The shared buffers that asynchronous copies fill."""
        return set().union(*(item.copies for item in self.outline.body.items))

    def buffer_at(self, position: int) -> Buffer:
        """Return the shared buffer at a position."""
        return self.outline.allocations[position].buffer

    def has_barrier_beside(self, path: Path) -> bool:
        """Return whether a statement that all threads run has a barrier in the same block."""
        return self.run_by_all[path][0].has_barrier

    def consuming_loop(self, fill: Access) -> Path | None:
        """Return the innermost loop around a fill that also reads its buffer."""
        for path, _ in reversed(fill.scope.loops):
            if not all(access.writes for access in self.table.within(fill.buffer, path)):
                return path
        return None

    def shared_buffers_in(self, exprs: Sequence[Expr]) -> set[int]:
        """Return the positions of the shared buffers that some expressions load."""
        roots = (self.table.root(load.source) for load in tree.find_all(exprs, ir.TensorLoad))
        return {self.positions[root] for root in roots if root in self.positions}

    def declares_a_buffer_of(self, path: Path, exprs: Sequence[Expr]) -> bool:
        """Return whether some expressions use a buffer that is declared in a statement."""
        stmt = tree.at(self.stmt, path)
        declared = {view.buffer for view in tree.find_all(stmt, tirx.DeclBuffer)}
        declared |= {allocation.buffer for allocation in tree.find_all(stmt, tirx.AllocBuffer)}
        return bool(declared) and not declared.isdisjoint(tree.find_all(exprs, Var))

    def parameters_in(self, exprs: Sequence[Expr]) -> list[Var]:
        """Return the integers that are given at launch, and that some expressions depend on."""
        definitions = self.outline.definitions
        pending, seen = list(exprs), set(exprs)
        parameters: list[Var] = []
        while pending:
            expr = pending.pop()
            if (value := defining_value(expr, definitions)) is not None:
                parts = [value]
            elif isinstance(expr, ir.TensorLoad | tirx.Let):
                continue
            elif isinstance(expr, Var):
                is_integer = isinstance(expr.ty, ir.PrimType) and "int" in str(expr.ty.dtype)
                if is_integer and tree.key(expr) not in definitions:
                    parameters.append(expr)
                continue
            else:
                parts = tree.operands(expr)
            pending += (part for part in parts if part not in seen)
            seen.update(parts)
        return list(dict.fromkeys(parameters))

    def size(self, buffer: Buffer) -> int:
        """Return a buffer's bytes, or 0 if they are symbolic."""
        return size if isinstance(size := size_in_bytes(buffer, self.stmt), int) else 0

    def phases_of(self, accesses: Sequence[Access]) -> Phases:
        """Return the phases of some accesses to one shared buffer."""
        return traffic.phases(traffic.requests_of(accesses, self.sampler), self.memory)

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(
            self.affine, lambda path: not Span.of(path).holds_any(self.table.side_effects)
        )

    def _compiled(self, buffer: Buffer, widest: int) -> tuple[list[Access], Phases]:
        """Return a buffer's accesses as a compiler leaves them, with their phases.

        It reuses repeated reads, and fuses neighbouring ones into at most ``widest`` bytes.
        """
        accesses = self.table.of(buffer)
        compiled = self.compiler.fused(self.compiler.reused(accesses), widest)
        return compiled, self.phases(buffer) if compiled == accesses else self.phases_of(compiled)

    def count(self, buffer: Buffer) -> Count:
        """Return a global buffer's sectors, or a shared one's wavefronts."""
        if tree.is_global(buffer):
            likely = [access for access in self.table.of(buffer) if access not in self.rare_reads]
            return traffic.sectors_of(likely, self.sampler)
        return self.phases(buffer).wavefronts()

    def layout_problem(
        self,
        buffer: Buffer,
        accesses: Sequence[Access],
        phases: Phases,
        waves: Collection[banks.WaveSpan],
    ) -> banks.Problem:
        """Return all that the choice of a layout depends on, if a buffer had these accesses."""
        obstacle = self.table.obstacles.get(buffer, "")
        return banks.Problem(accesses, phases, waves, self.size(buffer), obstacle, self.affine)
