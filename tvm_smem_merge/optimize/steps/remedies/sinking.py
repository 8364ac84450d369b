"""Moves a fill down to the first use of its buffer, so that it can take a dead buffer's bytes.

fill(k); fill(v)                  fill(k)
barrier()                         barrier()
use(k)                            use(k)
use(v)                            fill(v)
                                  use(v)

A loop that fills both buffers is split in two, and only the copy that fills ``v`` moves.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Stmt

from ....analysis.outline import Block, Statement
from ....analysis.table import Span
from ....errors import Unprovable
from ....ir import tree
from ....ir.tree import Path
from ....options import FIT
from ... import costs
from ...analyzed import AnalyzedKernel
from ...costs import Cost
from ...step import Proposal, Request, Step, Verdict
from ...validation import same_stores
from ..loop_bodies import with_own_locals


class Sinking(NamedTuple):
    """The ``fills`` of the buffer at ``position`` move to just before ``use``.

    A block runs them about ``runs`` times. ``is_split`` says that they also fill other buffers.
    """

    position: int
    fills: list[Path]
    use: Path
    runs: int
    is_split: bool


def propose_sinkings(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[Sinking]]:
    """Offer each move of a buffer's first fills past other buffers' uses."""
    verdicts = [Verdict(FIT, True, "filled just before its first use")]
    for change in (each for i in kernel.positions.values() for each in _sinkings_of(kernel, i)):
        # The fill no longer overlaps the others, and needs a barrier on either side.
        cost = Cost(round_trips=change.runs, barriers=2 * change.runs)
        fills = [tree.at(kernel.stmt, path) for path in change.fills]
        yield Proposal([change.position], verdicts, change, cost, change.use, moves=fills)


def _sinkings_of(kernel: AnalyzedKernel, position: int) -> Iterator[Sinking]:
    allocation = kernel.outline.allocations[position]
    if allocation.pinned or allocation.volatile or allocation.buffer in kernel.table.obstacles:
        return
    if position in kernel.copied_asynchronously:
        return
    for block in kernel.uniformity.blocks_open_to_barriers(kernel.outline.body, True):
        users = [block.items[i] for i in block.users.get(position, ())]
        fills = list(takewhile(lambda item: not item.reads and position in item.writes, users))
        if fills and len(fills) < len(users):
            try:
                yield _sinking(kernel, position, block, fills, users[len(fills)])
            except Unprovable:
                continue


def _sinking(
    kernel: AnalyzedKernel, position: int, block: Block, fills: list[Statement], use: Statement
) -> Sinking:
    """Prove that some fills can move to just before ``use``, or raise ``Unprovable``."""
    first, last = block.positions[fills[0]], block.positions[fills[-1]]
    passed = block.items[first : block.positions[use]]
    if not any((item.reads | item.writes) - {position} for item in passed if item not in fills):
        raise Unprovable("it would pass no other buffer's use", "sink-no-gain")
    if any(item.jumps for item in passed):
        raise Unprovable(
            "not all threads that fill it are sure to come to its use together", "sink-jump"
        )
    if any(fill.path[:-1] != use.path[:-1] for fill in fills):
        raise Unprovable("its fill and its use are in different scopes", "sink-scopes")
    if Span(block.items[first].path, block.items[last].path).holds_any(kernel.table.side_effects):
        raise Unprovable("a barrier or a call may order its fills", "sink-ordered-fills")
    statements = [tree.at(kernel.stmt, fill.path) for fill in fills]
    filled = set[int]().union(*(fill.writes for fill in fills))
    effects = kernel.dependences.effects(statements)
    if not {*map(kernel.positions.get, effects.writes)} <= filled:
        raise Unprovable("the statements that fill it also do other work", "sink-other-work")
    # Nothing before its first use can see the writes.
    kernel.dependences.require_commute(
        effects._replace(writes=()), Span(fills[0].path, (*use.path, -1))
    )
    loops = kernel.table.within(kernel.buffer_at(position), fills[0].path)[0].scope.loops
    runs = costs.iterations((path, loop) for path, loop in loops if len(path) < len(use.path))
    return Sinking(position, [fill.path for fill in fills], use.path, runs, len(filled) > 1)


def apply_sinkings(kernel: AnalyzedKernel, changes: Sequence[Sinking]) -> Stmt:
    """Return the kernel with the fills moved."""
    by_use: dict[Path, list[Stmt]] = {}
    for change in changes:
        by_use.setdefault(change.use, []).extend(_moved(kernel, change))

    def left_behind(change: Sinking) -> tree.Edit:
        if not change.is_split:
            return lambda _: []
        return lambda fill: [_without_stores(kernel, fill, {change.position})]

    def preceded_by(fills: list[Stmt]) -> tree.Edit:
        return lambda use: [*fills, use]

    edits = [(path, left_behind(change)) for change in changes for path in change.fills]
    edits += [(use, preceded_by(fills)) for use, fills in by_use.items()]
    return tree.edited(kernel.stmt, edits)


def _moved(kernel: AnalyzedKernel, change: Sinking) -> Sequence[Stmt]:
    """Return the statements that fill a buffer in its new place."""
    fills = [tree.at(kernel.stmt, path) for path in change.fills]
    if not change.is_split:
        return fills
    others = set(kernel.positions.values()) - {change.position}
    copy = _without_stores(kernel, tree.sequence(with_own_locals(kernel, fills)), others)
    return tree.parts(tree.renewed(copy))


def _without_stores(kernel: AnalyzedKernel, stmt: Stmt, positions: set[int]) -> Stmt:
    """Return a statement without its stores to some shared buffers."""

    def dropped(store: tirx.BufferStore) -> Stmt:
        position = kernel.positions.get(kernel.table.root(store.buffer))
        return tirx.Evaluate(0) if position in positions else store

    return tree.mapped(stmt, (tirx.BufferStore, dropped))


SINKING = Step("sinking", propose_sinkings, apply_sinkings, same_stores)
