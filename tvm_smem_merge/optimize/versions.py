"""Records the steps from a kernel to an optimised version, with a note on each change or refusal.

The logger ``tvm_smem_merge`` shows the kernel after each step, at the level DEBUG.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvm.tirx import Stmt

from ..config import LOGGER
from ..ir import tree
from .analyzed import AnalyzedKernel
from .costs import Estimate, Model
from .protocol import Optimization, Proposal
from .validation import Step, Validator

_log = logging.getLogger(LOGGER)


@dataclass(frozen=True)
class Note:
    """What an option did to the shared buffer at position ``buffer``, or why it did nothing."""

    option: str
    buffer: int
    made: bool
    reason: str
    location: str | None = None


class Remedy(NamedTuple):
    """A change that ``fit`` made to the buffer at position ``buffer``, or that was not enough."""

    buffer: int
    description: str


@dataclass(frozen=True)
class Optimized:
    """A version of a kernel, as the merge takes it. The ``notes`` are for the report alone."""

    stmt: Stmt
    notes: Sequence[Note] = ()
    pipelined: frozenset[int] = frozenset()
    """The shared buffers whose contents are prefetched."""
    unpipelined: AnalyzedKernel | None = None
    """The version before its pipelines, which change when a copy runs, but not how often."""
    warnings: Sequence[str] = ()
    estimate: Callable[[], Estimate] | None = None
    """Asks the cost model about this version, if the kernel was modelled."""
    unchanged: Model | None = None
    """The cost model of the kernel as it came."""
    is_fitted: bool = False
    """Whether ``fit`` changed the kernel."""
    nearest: int | None = None
    """The fewest bytes that ``fit`` could reach, if that was not enough."""
    remedies: Sequence[Remedy] = ()
    """The changes that made the kernel fit, or else those that would reach ``nearest``."""


@dataclass(frozen=True)
class Version:
    """A kernel, and the proposals that were taken or refused on the way to it."""

    kernel: AnalyzedKernel
    decisions: tuple[Proposal[Any], ...] = ()
    notes: tuple[Note, ...] = ()
    growth: Mapping[int, int] = field(default_factory=dict)
    """The bytes that each shared buffer has gained."""
    nearest: int | None = None
    remedies: Sequence[Remedy] = ()
    steps: tuple[Step, ...] = ()

    def after(self, optimization: Optimization[Any], chosen: Sequence[Proposal[Any]]) -> Version:
        """Return the version with the chosen changes made, and with the refusals noted."""
        version = self.noting(chosen)
        if changes := [proposal.change for proposal in chosen if proposal.change is not None]:
            stmt = optimization.apply(self.kernel, changes)
            return version.changed_to(stmt, optimization.name, optimization.validator)
        return version

    def noting(self, proposals: Sequence[Proposal[Any]]) -> Version:
        """Return the same kernel with notes on some proposals."""
        taken = (proposal for proposal in proposals if proposal.change is not None)
        growth = sum((Counter(proposal.cost.bytes) for proposal in taken), Counter(self.growth))
        notes = {replace(note, location=None): note for note in self.notes}
        for proposal in proposals:
            for note in _notes(proposal):
                if note not in notes:
                    notes[note] = replace(note, location=self._location(note.buffer, proposal))
        decisions = (*self.decisions, *proposals)
        return replace(self, decisions=decisions, notes=tuple(notes.values()), growth=growth)

    def changed_to(self, stmt: Stmt, name: str, validator: Validator | None = None) -> Version:
        """Return the version that a step made, and log it if it is new."""
        if stmt.same_as(self.kernel.stmt):
            return self
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("after %s:\n%s", name, stmt.script())
        steps = (*self.steps, Step(name, self.kernel, stmt, validator))
        return replace(self, kernel=self.kernel.changed_to(stmt), steps=steps)

    @property
    def needs_layout(self) -> frozenset[int]:
        """The buffers in which the changes so far make bank conflicts."""
        return frozenset().union(*(proposal.needs_layout for proposal in self.decisions))

    def changed_by(self, option: str) -> frozenset[int]:
        """Return the buffers that an option has changed."""
        return frozenset(
            buffer
            for proposal in self.decisions
            for verdict in proposal.verdicts
            for buffer in proposal.buffers
            if verdict.made and verdict.option == option
        )

    def _location(self, position: int, proposal: Proposal[Any]) -> str | None:
        accesses = self.kernel.table.of(self.kernel.buffer_at(position))
        path = proposal.path or (accesses[0].path if accesses else None)
        return tree.location(tree.at(self.kernel.stmt, path)) if path else None


def _notes(proposal: Proposal[Any]) -> Iterator[Note]:
    for option, made, reason in proposal.verdicts:
        yield from (Note(option, buffer, made, reason) for buffer in sorted(proposal.buffers))
