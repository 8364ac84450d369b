"""What the search hands to the merge: a version of the kernel, and notes on every decision."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvm.tirx import Stmt

from ..ir import tree
from ..options import FIT
from .analyzed import AnalyzedKernel
from .costs import Estimate, Model
from .layout import Layout
from .step import Proposal, Verdict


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

    def verdict(self, is_enough: bool) -> Verdict:
        """Return the report's verdict. A remedy is made only if the kernel then fits."""
        prefix = "" if is_enough else "this change would not be enough: "
        return Verdict(FIT, is_enough, prefix + self.description)


def saving_and_price(saved: int, time_before: float, time_after: float) -> str:
    """Describe what a remedy does to a kernel's bytes, and to its modelled time."""
    percent = round(100 * (time_after / time_before - 1))
    price = f"{percent}% more time" if percent > 0 else "no more time"
    return f"saves the kernel {saved:,} bytes; the cost model expects {price}"


@dataclass(frozen=True)
class Optimized:
    """A version of a kernel, as the merge takes it. The ``notes`` are for the report alone."""

    stmt: Stmt
    notes: Sequence[Note] = ()
    warnings: Sequence[str] = ()
    moved_lines: frozenset[str | None] = frozenset()
    """The source lines of the stores that are now made at another time, or by other threads."""
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    """For each shared buffer that was laid out anew, the map from the author's bytes."""
    pipelined: frozenset[int] = frozenset()
    """The shared buffers whose contents are prefetched."""
    unpipelined: AnalyzedKernel | None = None
    """The version before its pipelines, which change when a copy runs, but not how often."""
    estimate: Callable[[], Estimate] | None = None
    """Asks the cost model about this version, if the kernel was modelled."""
    unchanged: Model | None = None
    """The cost model of the kernel as it came."""
    remedies: Sequence[Remedy] = ()
    """The changes that made the kernel fit, or else those that would reach ``nearest``."""
    nearest: int | None = None
    """The fewest bytes that ``fit`` could reach, if that was not enough."""
    other_changes: Sequence[str] = ()
    """For the report: what was done to the kernel or was refused, other than to a shared buffer."""


class Decision(NamedTuple):
    """A proposal that was taken or refused, with the version of the kernel that it was about."""

    kernel: AnalyzedKernel
    proposal: Proposal[Any]

    def location(self, position: int) -> str | None:
        """Return the source line that the report gives for one of its buffers."""
        accesses = self.kernel.table.of(self.kernel.buffer_at(position))
        path = self.proposal.path or (accesses[0].path if accesses else None)
        return tree.location(tree.at(self.kernel.stmt, path)) if path else None


def other_changes(decisions: Iterable[Decision]) -> list[str]:
    """Return a sentence for each verdict that is about no shared buffer, without repeats."""
    verdicts = (v for _, proposal in decisions if not proposal.buffers for v in proposal.verdicts)
    return [*dict.fromkeys(f"{verdict.option}: {verdict.reason}" for verdict in verdicts)]


def notes_on(decisions: Iterable[Decision]) -> list[Note]:
    """Return a note for each verdict on each buffer, without repeats."""
    notes: dict[Note, Note] = {}
    for decision in decisions:
        for option, made, reason in decision.proposal.verdicts:
            for buffer in sorted(decision.proposal.buffers):
                if (note := Note(option, buffer, made, reason)) not in notes:
                    notes[note] = replace(note, location=decision.location(buffer))
    return list(notes.values())
