"""Takes each planned copy out of its root, and writes its new nest after what is left there."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Stmt

from ...analysis.planner_input import Site
from ...analysis.points import Axis
from ...ir import tree
from ...ir.tree import Edit, Path, key
from ..analyzed import AnalyzedKernel
from . import marks
from .dependences import barrier_sites
from .mappings import Mapping, counter
from .marks import Mark
from .nests import Nest, with_branches
from .recognition import Copy, find_copies
from .staging import staged_values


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
    """Return the kernel with the planned copies in place of the old ones, and their barriers."""
    remapped = [(plan.copy, plan.nest) for plan in plans if plan.mapping.moves_points]
    sites = barrier_sites(kernel, remapped)
    by_root: dict[Path, list[CopyPlan]] = {}
    for plan in plans:
        by_root.setdefault(plan.copy.root, []).append(plan)
    edits = [tree.replacing(store.path) for plan in plans for store in plan.copy.stores]
    edits += _without_staging(kernel, plans)
    for root, its_plans in by_root.items():
        edits.append((root, partial(_after_the_rest, kernel, root, its_plans, sites)))
    return tree.edited(kernel.stmt, edits)


def with_staging_removed(kernel: AnalyzedKernel) -> Stmt:
    """Return the kernel with each copy that passes through a local made without it."""
    if not staged_values(kernel):
        return kernel.stmt
    copies = (each for each in find_copies(kernel, lambda _: False) if isinstance(each, Copy))
    plans = [CopyPlan(copy, copy.nest, Mapping(), None) for copy in copies if copy.staged]
    return emit_copies(kernel, plans) if plans else kernel.stmt


def _without_staging(
    kernel: AnalyzedKernel, plans: Sequence[CopyPlan]
) -> Iterator[tuple[Path, Edit]]:
    """Remove the stores to each staging local that nothing reads any more."""
    forwarded = Counter(staged.local for plan in plans for staged in plan.copy.staged)
    for local, count in forwarded.items():
        if count == kernel.load_counts[local]:
            yield from (tree.replacing(store.path) for store in kernel.table.stores[local])


def _after_the_rest(
    kernel: AnalyzedKernel,
    root: Path,
    plans: Sequence[CopyPlan],
    sites: Collection[Hashable],
    rest: Stmt,
) -> list[Stmt]:
    statements = [rest] if does_work(kernel, rest) else []
    statements += (stmt for plan in plans for stmt in plan.statements())
    if Site(root) in sites:
        statements.insert(0, tree.barrier())
    if Site(root, after=True) in sites:
        statements.append(tree.barrier())
    return statements


def does_work(kernel: AnalyzedKernel, rest: Stmt) -> bool:
    """Return whether what is left of a root does more than define variables for its own use."""
    for stmt in tree.find_all(rest, tirx.Stmt):
        if isinstance(stmt, tirx.BufferStore):
            if key(stmt.buffer) not in kernel.outline.defined_at:
                return True
        elif isinstance(stmt, tirx.AllocBuffer | tirx.AssertStmt | tirx.While):
            return True
    return False
