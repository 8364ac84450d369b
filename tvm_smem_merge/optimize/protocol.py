"""What every optimisation offers: proposals with their modelled cost, and a way to apply them.

A change keeps the kernel's meaning by itself, whichever others are chosen with it. It keeps the
shared buffers in their order, and gets its barriers and waits from ``sites_for``.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tvm.tirx import Stmt

from ..errors import Unverified
from ..ir.tree import Path
from ..options import Options
from ..planner import barriers, verify
from ..planner.model import Ordering
from .analyzed import AnalyzedKernel
from .costs import Cost

Change = TypeVar("Change")


@dataclass(frozen=True, eq=False)
class Proposal(Generic[Change]):
    """A candidate ``change`` and what it does, or with none, the reason why not.

    ``buffers`` are the positions of the shared buffers concerned. ``needs_layout`` are those in
    which the change makes bank conflicts, which a new layout must then cure. Of the proposals with
    one ``subject``, the cheapest is taken. One that ``is_needed`` is taken even if it does not pay.
    """

    buffers: Collection[int]
    reason: str
    change: Change | None = None
    cost: Cost = field(default_factory=Cost)
    needs_layout: frozenset[int] = frozenset()
    subject: Hashable = field(default_factory=object)
    is_needed: bool = True
    path: Path | None = None
    """Of the statement that it is about, unless that is the buffer's first access."""


@dataclass(frozen=True)
class Request:
    """The user's options, the buffers that may not grow, and those that must get a layout."""

    options: Options
    fixed: Collection[int] = ()
    needs_layout: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Optimization(Generic[Change]):
    """``option`` names it. ``propose`` offers nothing that the request does not ask for."""

    option: str
    propose: Callable[[AnalyzedKernel, Request], Iterable[Proposal[Change]]]
    apply: Callable[[AnalyzedKernel, Sequence[Change]], Stmt]

    def applied(self, kernel: AnalyzedKernel, changes: Sequence[Change]) -> AnalyzedKernel:
        """Return the changed kernel. Each version is made, and analysed, at most once."""
        name = self.option, *map(id, changes)
        if changes and name not in kernel.versions:
            kernel.versions[name] = kernel.changed_to(self.apply(kernel, changes)), changes
        return kernel.versions[name][0] if changes else kernel


def sites_for(ordering: Ordering) -> list[Hashable]:
    """Return where a change needs barriers or waits: by the planner's placer, and verified."""
    sites = barriers.order(ordering)
    if objections := verify.unordered(ordering, sites):
        raise Unverified(objections[0])
    return sites
