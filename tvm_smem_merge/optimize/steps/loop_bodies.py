"""Takes a loop's body apart into its fills, its barriers and the rest, to run the fills early."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Var
from tvm.tirx import Stmt

from ...analysis.outline import Block, LoopStatement
from ...ir import effects, tree
from ...ir.tree import Path
from ...planner import model
from ..analyzed import AnalyzedKernel


class Body(NamedTuple):
    """The statements of a loop's body, and what some of them are, by their positions."""

    kernel: AnalyzedKernel
    buffers: Collection[int]
    statements: Sequence[Stmt]
    fills: list[int]
    """Those that write the ``buffers``."""
    barriers: list[int]

    @classmethod
    def of(cls, kernel: AnalyzedKernel, path: Path, buffers: Collection[int]) -> Body:
        """Return the body of the loop at ``path``, which fills some shared buffers."""
        statements, fills = tree.parts(tree.at(kernel.stmt, (*path, 0))), set[int]()
        for position in buffers:
            writes = (a for a in kernel.table.of(kernel.buffer_at(position)) if a.writes)
            fills.update(a.path[len(path) + 1] if len(statements) > 1 else 0 for a in writes)
        barriers = [position for position, stmt in enumerate(statements) if is_barrier(stmt)]
        return cls(kernel, buffers, statements, sorted(fills), barriers)

    def needed_by(self, fills: Collection[int]) -> list[int]:
        """Return the positions of some fills and of the definitions that they need, in order."""
        needed, used = list[int](), set[Var]()
        for position, stmt in reversed(list(enumerate(self.statements))):
            if position in fills or not used.isdisjoint(self._defined_by(stmt)):
                needed.insert(0, position)
                used.update(tree.find_all(stmt, ir.Var))
        return needed

    def _defined_by(self, stmt: Stmt) -> list[Var]:
        """Return the variable, the view or the local that a statement defines, if any."""
        if isinstance(stmt, tirx.BufferStore):
            return [*self.kernel.dependences.temporaries(stmt)]
        if isinstance(stmt, tirx.DeclBuffer | tirx.AllocBuffer):
            return [stmt.buffer]
        if isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == effects.KNOWN_VALUE:
            return [stmt.node]
        return [stmt.var] if isinstance(stmt, tirx.Bind) else []

    def why_barriers_matter(self, stmt: Stmt) -> str:
        """Return what a barrier may order in a statement, other than uses of the filled buffers."""
        filled = [*map(self.kernel.buffer_at, self.buffers)]
        return self.kernel.dependences.why_barriers_matter(stmt, filled)

    def rest(self) -> tuple[list[int], list[int], list[int]]:
        """Return the statements that are no fills, with as few of the barriers as will do.

        A barrier moves up until a statement stops it, and all that reach the top become one. If
        nothing would stop the last from moving down, it runs at the top and after the loop instead.
        The three lists have the positions of what runs at the top, next, and after the loop.
        """
        hoisted, others, is_stopped = list[int](), list[int](), False
        for position, stmt in enumerate(self.statements):
            if position in self.barriers:
                (others if is_stopped else hoisted).append(position)
                is_stopped = False
            elif position not in self.fills:
                others.append(position)
                is_stopped = is_stopped or bool(self.why_barriers_matter(stmt))
        after = [] if is_stopped else [each for each in others if each in self.barriers][-1:]
        return [*hoisted, *after][:1], [each for each in others if each not in after], after


def place_of(kernel: AnalyzedKernel, path: Path) -> tuple[Block, LoopStatement] | None:
    """Return the item of a loop and the block that it is in, if all threads come to it."""
    for at in (path, path[:-1]):  # the item starts at the loop's pragma, if it has one
        block, item = kernel.run_by_all.get(at, (None, None))
        if block and isinstance(item, LoopStatement) and item.blocks[0].path[:-1] == path:
            return block, item
    return None


def with_own_locals(kernel: AnalyzedKernel, moved: Sequence[Stmt]) -> list[Stmt]:
    """Return statements that are to run elsewhere, with allocations of the locals they assign."""
    allocated = {allocation.buffer for allocation in tree.find_all(moved, tirx.AllocBuffer)}
    assigned = (each for each in kernel.dependences.temporaries(moved) if each not in allocated)
    return [*map(tirx.AllocBuffer, assigned), *moved]


def is_barrier(stmt: Stmt) -> bool:
    """Return whether a statement is a barrier of the whole block."""
    if not isinstance(stmt, tirx.Evaluate) or not isinstance(call := stmt.value, ir.Call):
        return False
    return effects.control_effects(effects.name_of(call), list(call.args)) == [model.Barrier()]
