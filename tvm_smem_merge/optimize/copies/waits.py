"""Adds a commit and a wait after the async copies that no pipeline waits for.

A copy is waited for before its thread next uses the buffer or may synchronise. To every thread it
then looks just as the ordinary copy did, so the kernel's own barriers are enough.
"""

from collections.abc import Iterable, Iterator, Sequence

from tvm import tirx
from tvm.tirx import Stmt

from ...analysis.dependences import Effects
from ...analysis.outline import Block, IfStatement, Statement
from ...analysis.planner_input import Site
from ...analysis.points import Coverage, Extent
from ...analysis.table import Span
from ...ir import tree
from ...ir.tree import Path
from ..analyzed import AnalyzedKernel
from ..step import Proposal, Request, Step
from . import async_copies


def propose_waits(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[Site]]:
    """Offer the places for those commits and waits. None may be left out."""
    if not all(
        async_copies.Annotation.of(attr).is_prefetch
        for attr in async_copies.annotations_in(kernel.stmt)
    ):
        for site in Placer(kernel).sites(kernel.outline.body):
            yield Proposal((), [], site, path=site.path, is_forced=True)


def apply_waits(kernel: AnalyzedKernel, sites: Sequence[Site]) -> Stmt:
    return tree.edited(
        kernel.stmt, [s.inserting(async_copies.commit(), async_copies.wait()) for s in sites]
    )


WAITS = Step("waits", propose_waits, apply_waits)


class Placer:
    """Finds how long the async copies of one kernel can stay in flight."""

    def __init__(self, kernel: AnalyzedKernel) -> None:
        self.kernel = kernel
        self.annotations = [
            path for path in kernel.outline.annotated_copies if not self._is_prefetch(path)
        ]
        self.is_annotation = set(self.annotations).__contains__

    def _is_prefetch(self, path: Path) -> bool:
        attr = tree.at(self.kernel.stmt, path)
        assert isinstance(attr, tirx.AttrStmt)
        return async_copies.Annotation.of(attr).is_prefetch

    def sites(self, block: Block) -> Iterator[Site]:
        """Yield the places for waits. Each block of statements waits for its own copies."""
        in_flight: dict[int, Coverage] = {}
        last = block.path
        for item in block.items:
            # A call may synchronise, as within a warp, although it has no item of its own.
            if in_flight and not self._commute(in_flight, Span(last, (*item.path, -1))):
                yield Site(last, after=True)
                in_flight = {}
            if in_flight and not self._may_overtake(item, in_flight):
                yield Site(item.path)
                in_flight = {}
            if Span.of(item.path).holds_any(self.annotations):
                if self.can_wait_after(item):
                    for buffer in item.copies - in_flight.keys():
                        in_flight[buffer] = Coverage()
                        self._cover(in_flight[buffer], buffer, item.path)
                else:
                    for inner in item.blocks:
                        yield from self.sites(inner)
            last = item.path
        if in_flight:
            yield Site(last, after=True)

    def _commute(self, copied: Iterable[int], span: Span) -> bool:
        """Return whether copies into some buffers may as well land after a span as before it."""
        writes = Effects(writes=[*map(self.kernel.buffer_at, copied)])
        return not self.kernel.dependences.why_not_commute(writes, span)

    def can_wait_after(self, item: Statement) -> bool:
        """Return whether the copies in an item can stay in flight until its end.

        Copies in flight land in any order, so none may overlap another write.
        """
        if self.is_annotation(item.path):
            return True
        if not item.only_accesses or not self._commute(item.copies, Span.of(item.path)):
            return False
        # A thread takes only one arm of a branch, so the two may write the same bytes.
        is_branch = isinstance(item, IfStatement)
        paths = [arm.path for arm in item.blocks] if is_branch else [item.path]
        return all(self._cover(Coverage(), b, path) for b in item.copies for path in paths)

    def _may_overtake(self, item: Statement, in_flight: dict[int, Coverage]) -> bool:
        """Return whether an item can run before the copies in flight have landed."""
        if not item.only_accesses or not self._commute(in_flight, Span.of(item.path)):
            return False
        return all(self._cover(in_flight[b], b, item.path) for b in item.writes & in_flight.keys())

    def _cover(self, coverage: Coverage, position: int, path: Path) -> bool:
        """Add what a statement writes of a buffer, and return whether nothing overlaps so far."""
        kernel = self.kernel
        accesses = kernel.table.within(kernel.buffer_at(position), path)
        extents: Iterator[Extent | None] = (kernel.overlap.extent(a, path) for a in accesses)
        return all(map(coverage.add, extents))
