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
from . import async_copies
from .async_copies import Annotation
from .mappings import Mapping, counter
from .nests import Nest, with_branches
from .recognition import Copy


class CopyPlan(NamedTuple):
    """How to make a copy: by ``nest`` under ``mapping``, async if it has an ``annotation``."""

    copy: Copy
    nest: Nest
    mapping: Mapping
    annotation: Annotation | None

    def statements(self) -> list[Stmt]:
        """Return the new copy, after the views that it needs."""
        number = counter("member")
        member = self.mapping.member(self.nest, number)
        if self.annotation is None:
            first = member.substituted({number: tree.ZERO})
            return [*self.nest.views, with_branches(first.statement())]
        joined = async_copies.joined(member, Axis(number, self.mapping.group))
        return [*self.nest.views, self.annotation.around(joined.statement())]


def emit_copies(kernel: AnalyzedKernel, plans: Sequence[CopyPlan]) -> Stmt:
    """Return the kernel with the planned copies in place of the old ones."""
    by_root: dict[Path, list[CopyPlan]] = {}
    for plan in plans:
        by_root.setdefault(plan.copy.root, []).append(plan)
    edits = [tree.replacing(store.path) for plan in plans for store in plan.copy.stores]
    edits += _without_carriers(kernel, plans)
    for root, its_plans in by_root.items():
        edits.append((root, partial(_after_the_rest, kernel, its_plans)))
    return tree.edited(kernel.stmt, edits)


def _without_carriers(
    kernel: AnalyzedKernel, plans: Sequence[CopyPlan]
) -> Iterator[tuple[Path, Edit]]:
    """Remove the stores to each carrying local that nothing reads any more."""
    carriers = Counter(forwarded.local for plan in plans for forwarded in plan.copy.forwarded)
    for local, count in carriers.items():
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
