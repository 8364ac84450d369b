"""Defines a step: a rewrite that proposes changes as data, and applies those that are chosen.

A change only moves data. It keeps the kernel's meaning whichever others are chosen with it, given
that the planner then orders the stores that it ``moves``. It adds no barrier, keeps the shared
buffers in their order, and puts new ones last.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tvm.tirx import Buffer, Stmt

from ..errors import refusal
from ..ir.tree import Path
from ..options import Options
from .analyzed import AnalyzedKernel
from .costs import Cost
from .layout import Part

Change = TypeVar("Change")


class Verdict(NamedTuple):
    """For the report: ``reason`` describes the change if it is ``made``, or else says why not."""

    option: str
    made: bool
    reason: str


class Goal(NamedTuple):
    """A later option that must change all of some buffers."""

    option: str
    buffers: frozenset[int]


@dataclass(frozen=True, eq=False)
class Proposal(Generic[Change]):
    """A possible ``change`` to the shared buffers at some positions. It is None in a refusal."""

    buffers: Collection[int]
    verdicts: Sequence[Verdict]
    change: Change | None = None
    cost: Cost = field(default_factory=Cost)
    """What the change adds to one block's cost."""
    path: Path | None = None
    """The statement that the report points to. None stands for the buffer's first access."""
    moves: Sequence[Stmt] = ()
    """The statements whose stores are made at another time, or by other threads."""
    layouts: Mapping[int, Part] = field(default_factory=dict)
    """The layouts that the change applies, by the positions of their buffers."""
    needs_layout: frozenset[int] = frozenset()
    """The buffers in which the change makes bank conflicts, which a new layout must then cure."""
    subject: Hashable = field(default_factory=object)
    """Proposals with the same subject are alternatives, of which at most one is taken."""
    is_forced: bool = False
    """Whether it is taken even if it is not expected to pay."""
    fallback: int = 0
    """An alternative with a higher number is taken only if none with a lower one fits."""
    goal: Goal | None = None
    """What the change is for. It is dropped if later steps do not reach that."""
    warning: str = ""
    """What the user is told if it is taken."""

    def refused(self, reason: str) -> Proposal[Change]:
        """Return a refusal in place of the proposal."""
        verdicts = [Verdict(v.option, False, reason) if v.made else v for v in self.verdicts]
        return Proposal(self.buffers, verdicts, path=self.path, subject=self.subject)


EVERY_BUFFER = None


class Rejected(NamedTuple):
    """A step that failed its validation, for the buffer with some name or for ``EVERY_BUFFER``."""

    step: str
    buffer: str | None


@dataclass(frozen=True)
class Request:
    """The user's options, the buffers that may not grow, and those that must get a layout."""

    options: Options
    fixed: Collection[int] = ()
    rejected: frozenset[Rejected] = frozenset()
    needs_layout: frozenset[int] = frozenset()

    def allows(self, step: str, buffers: Iterable[Buffer]) -> bool:
        """Return whether the validator has not rejected a step's change to some buffers."""
        names = EVERY_BUFFER, *(buffer.name for buffer in buffers)
        return self.rejected.isdisjoint(Rejected(step, name) for name in names)


@dataclass(frozen=True)
class Step(Generic[Change]):
    """A named rewrite. ``propose`` changes nothing, and offers only what the options allow.

    ``validator`` compares a kernel with what ``apply`` made of it. With none, the step is trusted.
    """

    name: str
    propose: Callable[[AnalyzedKernel, Request], Iterable[Proposal[Change]]]
    apply: Callable[[AnalyzedKernel, Sequence[Change]], Stmt]
    validator: Callable[[AnalyzedKernel, Stmt], None] | None = None

    def proposals(self, kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Change]]:
        """Yield the proposals, with refusals in place of the changes that failed validation."""
        for proposal in self.propose(kernel, request):
            if not request.allows(self.name, map(kernel.buffer_at, proposal.buffers)):
                proposal = proposal.refused(refusal("the change failed its validation", "invalid"))
            yield proposal
