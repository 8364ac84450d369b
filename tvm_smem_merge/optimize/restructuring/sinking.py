"""Moves a fill down to the first use of its buffer, so that it can take a dead buffer's bytes.

fill(k); fill(v)                  fill(k)
barrier()                         barrier()
use(k)                            use(k)
use(v)                            fill(v); barrier()
                                  use(v)
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from tvm import ir
from tvm.tirx import Stmt

from ...analysis.outline import Block, Statement
from ...analysis.table import Span
from ...errors import Unprovable
from ...ir import effects, tree
from ...ir.tree import Path
from .. import costs, rings
from ..analyzed import AnalyzedKernel


class Sinking(NamedTuple):
    """The ``fills`` of the buffer at ``position`` move to just before ``use``.

    A block runs them about ``runs`` times.
    """

    position: int
    fills: list[Path]
    use: Path
    runs: int

    def __str__(self) -> str:
        return "filled just before its first use"


def sinkings_of(kernel: AnalyzedKernel, position: int) -> Iterator[Sinking]:
    """Yield, for each block, a move of the buffer's first fills past other buffers' uses."""
    allocation = kernel.outline.allocations[position]
    if allocation.pinned or allocation.volatile or allocation.buffer in kernel.table.obstacles:
        return
    if position in kernel.copied_asynchronously:
        return
    for block in kernel.uniformity.blocks_open_to_barriers(kernel.outline.body, True):
        users = [block.items[i] for i in block.users.get(position, ())]
        fills = list(takewhile(lambda item: not item.reads and item.writes == {position}, users))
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
    if not any((item.reads | item.writes) - {position} for item in passed):
        raise Unprovable("it would pass no other buffer's use")
    if any(item.jumps for item in passed):
        raise Unprovable("not all threads that fill it are sure to come to its use together")
    if any(fill.path[:-1] != use.path[:-1] for fill in fills):
        raise Unprovable("its fill and its use are in different scopes")
    if Span(block.items[first].path, block.items[last].path).holds_any(kernel.table.side_effects):
        raise Unprovable("a barrier or a call may order its fills")
    statements = [tree.at(kernel.stmt, fill.path) for fill in fills]
    _require_movable(kernel, statements, position, Span(fills[0].path, (*use.path, -1)))
    loops = kernel.table.within(kernel.buffer_at(position), fills[0].path)[0].scope.loops
    runs = costs.iterations((path, loop) for path, loop in loops if len(path) < len(use.path))
    return Sinking(position, [fill.path for fill in fills], use.path, runs)


def _require_movable(
    kernel: AnalyzedKernel, statements: list[Stmt], position: int, span: Span
) -> None:
    """Check that some statements only fill a buffer, and would do the same at the span's end."""
    if not rings.only_fill(kernel, statements, {position}) or not effects.is_pure(statements):
        raise Unprovable("the statements that fill it also do other work")
    own_locals = rings.assigned_once_in(kernel, statements)
    loaded = [load.source for load in tree.find_all(statements, ir.TensorLoad)]
    if any(loaded.count(local) < kernel.load_counts[local] for local in own_locals):
        raise Unprovable("its fill assigns a local that is read elsewhere")
    for buffer in dict.fromkeys(loaded):
        root = kernel.table.root(buffer)
        if buffer not in own_locals and (reason := kernel.invariance.why_it_may_change(root, span)):
            raise Unprovable(reason)


def apply_sinkings(kernel: AnalyzedKernel, changes: Sequence[Sinking]) -> Stmt:
    """Return the kernel with the fills moved, and a barrier between them and their uses."""
    by_use: dict[Path, list[Stmt]] = {}
    for change in changes:
        by_use.setdefault(change.use, []).extend(tree.at(kernel.stmt, at) for at in change.fills)

    def preceded_by(fills: list[Stmt]) -> tree.Edit:
        return lambda use: [*fills, tree.barrier(), use]

    edits = [tree.replacing(path) for change in changes for path in change.fills]
    edits += [(use, preceded_by(fills)) for use, fills in by_use.items()]
    return tree.edited(kernel.stmt, edits)
