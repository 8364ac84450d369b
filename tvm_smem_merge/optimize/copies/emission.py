"""Takes each planned copy out of its root, and writes its new nest after what is left there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Stmt

from ...analysis.points import Axis
from ...ir import tree
from ...ir.tree import Edit, Path, key
from ..analyzed import AnalyzedKernel
from ..step import Proposal, Request, Step
from ..validation import same_stores
from . import marks
from .forwarding import staged_values
from .mappings import Mapping, counter
from .marks import Mark
from .nests import Nest, with_branches
from .recognition import Copy, find_copies


class CopyPlan(NamedTuple):
    """How a copy is to be made: by ``nest`` under ``mapping``, directly if it has a ``mark``."""

    copy: Copy
    nest: Nest
    mapping: Mapping
    mark: Mark | None

    def statements(self) -> list[Stmt]:
        """Return the new copy, after the views that it needs."""
        number = counter("member")
        member = self.mapping.member(self.nest, number)
        if self.mark is None:
            first = member.substituted({number: tree.ZERO})
            return [*self.nest.views, with_branches(first.statement())]
        joined = marks.joined(member, Axis(number, self.mapping.group))
        return [*self.nest.views, self.mark.around(joined.statement())]


def emit_copies(kernel: AnalyzedKernel, plans: Sequence[CopyPlan]) -> Stmt:
    """Return the kernel with the planned copies in place of the old ones."""
    by_root: dict[Path, list[CopyPlan]] = {}
    for plan in plans:
        by_root.setdefault(plan.copy.root, []).append(plan)
    edits = [tree.replacing(store.path) for plan in plans for store in plan.copy.stores]
    edits += _without_staging(kernel, plans)
    for root, its_plans in by_root.items():
        edits.append((root, partial(_after_the_rest, kernel, its_plans)))
    return tree.edited(kernel.stmt, edits)


def propose_forwarding(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[CopyPlan]]:
    """Offer to make each copy that passes through a local without that local."""
    for copy in find_copies(kernel, lambda _: False) if staged_values(kernel) else ():
        if isinstance(copy, Copy) and copy.staged:
            plan = CopyPlan(copy, copy.nest, Mapping(), None)
            yield Proposal(copy.buffers, [], plan, path=copy.stores[0].path)


FORWARDING = Step("forwarding", propose_forwarding, emit_copies, same_stores)


def _without_staging(
    kernel: AnalyzedKernel, plans: Sequence[CopyPlan]
) -> Iterator[tuple[Path, Edit]]:
    """Remove the stores to each staging local that nothing reads any more."""
    forwarded = Counter(staged.local for plan in plans for staged in plan.copy.staged)
    for local, count in forwarded.items():
        if count == kernel.load_counts[local]:
            yield from (tree.replacing(store.path) for store in kernel.table.stores[local])


def _after_the_rest(kernel: AnalyzedKernel, plans: Sequence[CopyPlan], rest: Stmt) -> list[Stmt]:
    copies = [stmt for plan in plans for stmt in plan.statements()]
    return [rest, *copies] if does_work(kernel, rest) else copies


def does_work(kernel: AnalyzedKernel, rest: Stmt) -> bool:
    """Return whether what is left of a root does more than define variables for its own use."""
    for stmt in tree.find_all(rest, tirx.Stmt):
        if isinstance(stmt, tirx.BufferStore):
            if key(stmt.buffer) not in kernel.outline.defined_at:
                return True
        elif isinstance(stmt, tirx.AllocBuffer | tirx.AssertStmt | tirx.While):
            return True
    return False
