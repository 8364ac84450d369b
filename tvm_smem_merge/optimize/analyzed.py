"""One version of a kernel with its analyses, each worked out on demand and at most once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeVar

from tvm.tirx import Buffer, Stmt

from ..analysis.outline import Block, Outline, Statement
from ..analysis.proofs import IndexProver
from ..analysis.stability import plain_locals
from ..analysis.sums import Sums
from ..analysis.table import AccessTable, Aliases
from ..analysis.uniformity import Uniformity
from ..analysis.walk import outline_and_table_of
from ..devices import Device
from ..ir.sizes import size_in_bytes
from ..ir.tree import is_global
from . import layouts, traffic
from .copies.lds import WaveLoad, wave_loads
from .sampling import Sampler
from .traffic import Count

Result = TypeVar("Result")


class AnalyzedKernel:
    """The kernel's block must be of constant size.

    ``versions`` keeps what changes made of it, and ``previous`` is what it was made from.
    """

    def __init__(self, stmt: Stmt, aliases: Aliases, device: Device) -> None:
        self.stmt, self.aliases, self.device, self.memory = stmt, aliases, device, device.memory
        self.versions: dict[Any, tuple[AnalyzedKernel, Any]] = {}
        self.previous: AnalyzedKernel | None = None
        self._results: dict[Any, Any] = {}
        self.phases = cache(lambda buffer: traffic.phases(self.table.of(buffer), self.sampler))
        self.best_layout = cache(self._best_layout)

    def of(self, stmt: Stmt) -> AnalyzedKernel:
        """Return another version of the kernel."""
        return self if stmt.same_as(self.stmt) else AnalyzedKernel(stmt, self.aliases, self.device)

    def changed_to(self, stmt: Stmt) -> AnalyzedKernel:
        """Return the version that a change makes of this one."""
        changed = AnalyzedKernel(stmt, self.aliases, self.device)
        changed.previous = self
        return changed

    def result_of(self, analysis: Callable[[AnalyzedKernel], Result]) -> Result:
        """Return what an analysis that several optimisations need makes of this version."""
        if analysis not in self._results:
            self._results[analysis] = analysis(self)
        return self._results[analysis]

    @cached_property
    def prover(self) -> IndexProver:
        trusting = not self.device.backend.proves_uniformity
        return IndexProver(*outline_and_table_of(self.stmt, self.aliases), trusting)

    @property
    def outline(self) -> Outline:
        return self.prover.outline

    @property
    def table(self) -> AccessTable:
        return self.prover.table

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.outline, self.memory)

    @cached_property
    def positions(self) -> dict[Buffer, int]:
        """The shared buffers, in order."""
        return {each.buffer: i for i, each in enumerate(self.outline.allocations)}

    @cached_property
    def run_by_all(self) -> list[tuple[Block, Statement]]:
        """The items around which a barrier may go, with their blocks."""
        return list(Uniformity(self.prover.indices).run_by_all(self.outline.body))

    @cached_property
    def plain_locals(self) -> set[Buffer]:
        return plain_locals(self.stmt)

    @cached_property
    def sums(self) -> Sums:
        return Sums(self.prover)

    def wave_loads(self, buffer: Buffer) -> list[WaveLoad]:
        """Return the direct copies into a buffer, if their lanes must land side by side."""
        loads = wave_loads(self.stmt) if self.memory.lands_by_lane else []
        return [each for each in loads if self.table.root(each.target.source).same_as(buffer)]

    def size(self, buffer: Buffer) -> int:
        """Return a buffer's bytes, or 0 if they are symbolic."""
        return size if isinstance(size := size_in_bytes(buffer, self.stmt), int) else 0

    def count(self, buffer: Buffer) -> Count:
        """Return a global buffer's sectors, or a shared one's wavefronts."""
        if is_global(buffer):
            return traffic.requests(self.table.of(buffer), self.sampler)
        return self.phases(buffer).wavefronts()

    def _best_layout(self, buffer: Buffer, may_grow: bool) -> layouts.Choice:
        if not (accesses := self.table.of(buffer)):
            return layouts.Choice(None, Count(), self.table.obstacles.get(buffer, "it is not used"))
        phases, size = self.phases(buffer), self.size(buffer)
        spans = {each.span for each in self.wave_loads(buffer)}
        return layouts.choose(accesses, phases, size, self.sums, may_grow, spans)
