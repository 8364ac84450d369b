"""Defines what an optimisation offers: proposals with their cost, and a way to apply them.

A change keeps the kernel's meaning by itself, whichever others are chosen with it. It keeps the
shared buffers in their order, and puts new ones last. Remapped copies and pipelines get their
barriers from ``sites_for``. Staging, batching and sinking insert their own, without that check.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from tvm.tirx import Buffer, Stmt

from ..errors import Unverified, refusal
from ..ir.tree import Path
from ..options import Options
from ..planner import barriers, verify
from ..planner.model import Ordering
from .analyzed import AnalyzedKernel
from .costs import Cost

Change = TypeVar("Change")


class Verdict(NamedTuple):
    """For the report: ``reason`` describes the change if it is ``made``, or else says why not."""

    option: str
    made: bool
    reason: str


class Goal(NamedTuple):
    """A later option that must change these buffers: all if ``needs_all``, else at least one."""

    option: str
    buffers: frozenset[int]
    needs_all: bool = True


@dataclass(frozen=True, eq=False)
class Proposal(Generic[Change]):
    """A candidate ``change`` to the shared buffers at some positions. It is None in a refusal."""

    buffers: Collection[int]
    verdicts: Sequence[Verdict]
    change: Change | None = None
    cost: Cost = field(default_factory=Cost)
    needs_layout: frozenset[int] = frozenset()
    """The buffers in which the change makes bank conflicts, which a new layout must then cure."""
    subject: Hashable = field(default_factory=object)
    """Proposals with the same subject are alternatives, of which the cheapest is taken."""
    is_forced: bool = True
    """Whether it is taken even if it is not expected to pay."""
    worthwhile: float | None = None
    """The share of the time that it must stay under, if that is not the usual one."""
    fallback: int = 0
    """An alternative with a higher number is taken only if none with a lower one fits."""
    warning: str = ""
    """What the user is told if it is taken."""
    goal: Goal | None = None
    """What a restructuring is for. It is dropped if that is not reached."""
    path: Path | None = None
    """The statement that the report points to. None stands for the buffer's first access."""

    def refused(self, reason: str) -> Proposal[Change]:
        """Return the proposal without its change, and with a reason for that."""
        verdicts = [Verdict(v.option, False, reason) if v.made else v for v in self.verdicts]
        return replace(
            self, verdicts=verdicts, change=None, needs_layout=frozenset(), warning="", goal=None
        )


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
    needs_layout: frozenset[int] = frozenset()
    unpipelined: frozenset[int] = frozenset()
    """The buffers that are known not to get a pipeline."""
    rejected: frozenset[Rejected] = frozenset()

    def allows(self, step: str, buffers: Iterable[Buffer] = ()) -> bool:
        """Return whether the validator has not rejected a step's change to some buffers."""
        names = EVERY_BUFFER, *(buffer.name for buffer in buffers)
        return self.rejected.isdisjoint(Rejected(step, name) for name in names)


@dataclass(frozen=True)
class Optimization(Generic[Change]):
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


def sites_for(ordering: Ordering) -> list[Hashable]:
    """Return where a change needs barriers. The planner places them, and the verifier checks."""
    sites = barriers.order(ordering)
    if objections := verify.unordered(ordering, sites):
        raise Unverified(objections[0])
    return sites
