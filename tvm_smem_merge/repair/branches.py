"""Splits a divergent branch into predicated statements, so that barriers can go between them.

if tx < 48:                           p = tx < 48
    s[tx] = A[tx]                     if p: s[tx] = A[tx]
    X[tx] = s[47 - tx]                if p: X[tx] = s[47 - tx]
"""

from collections.abc import Callable, Collection, Iterator

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ..analysis.hazards.finder import Race
from ..analysis.outline import IfStatement, Outline, Statement, as_guard
from ..analysis.planner_input import PlannerInput
from ..analysis.uniformity import Uniformity
from ..ir import effects, pointers, tree
from ..ir.tree import Path
from .repairs import Repair, Repaired

_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod


class _CannotSplit(Exception):
    """A statement in the branch can neither be predicated nor be run by all threads."""


def with_branches_split(kernel: Stmt, given: PlannerInput, races: list[Race]) -> Repaired | None:
    """Return the kernel with the branches around some races split, or None if none can be."""
    uniformity, by_branch = Uniformity(given.indices), dict[Path, list[Race]]()
    branches = {item.path: item for item in _outermost_divergent(given.outline, uniformity)}
    for race in races:
        common = race.earlier.path[: tree.common_depth(race.earlier.path, race.later.path)]
        for path in (common[:depth] for depth in range(len(common) + 1)):
            if path in branches:
                by_branch.setdefault(path, []).append(race)
    edits, repairs = [], []
    for path, own in by_branch.items():
        accesses = {access.path for race in own for access in race}
        around = {access[:depth] for access in accesses for depth in range(len(access))}
        branch = tree.at(kernel, path)
        try:
            new = [*_Splitter(around, lambda e: given.indices.of(e).uniform).split(branch, path)]
        except _CannotSplit:
            continue
        edits.append(tree.replacing(path, *new))
        description = "a branch that only some threads take is split, to make room for a barrier"
        repairs.append(Repair(own[0].later.effect.buffer, description, tree.location(branch)))
    return Repaired(tree.edited(kernel, edits), repairs) if edits else None


def _outermost_divergent(outline: Outline, uniformity: Uniformity) -> Iterator[Statement]:
    """Yield the branches that all threads reach, but may take differently."""
    for block in uniformity.blocks_open_to_barriers(outline.body, is_entered_by_all=True):
        for item in block.items:
            if isinstance(item, IfStatement) and not item.jumps and not uniformity.is_uniform(item):
                yield item


class _Splitter:
    """Takes apart the statements at the paths ``around``, which enclose the racing accesses."""

    def __init__(self, around: Collection[Path], is_uniform: Callable[[Expr], bool]) -> None:
        self.around, self.is_uniform = around, is_uniform

    def split(self, stmt: Stmt, path: Path, predicate: Expr | None = None) -> Iterator[Stmt]:
        """Yield statements for all threads that run ``stmt`` where ``predicate`` holds."""
        children = [(child, (*path, i)) for i, child in enumerate(tree.children(stmt))]
        if isinstance(stmt, tirx.IfThenElse):
            flag, assignment = _held("taken", as_guard(stmt.condition), predicate)
            yield from assignment
            for (arm, at), holds in zip(children, (flag, tirx.Not(flag)), strict=False):
                both = holds if predicate is None else tirx.And(predicate, holds)
                yield from self._predicated(arm, at, both)
            return
        assert predicate is not None
        if isinstance(stmt, tirx.SeqStmt):
            for child, at in children:
                yield from self._predicated(child, at, predicate)
        elif self._may_run_everywhere(stmt):
            yield tree.with_children(
                stmt, [tree.sequence([*self._predicated(*children[0], predicate)])]
            )
        else:
            yield tirx.IfThenElse(predicate, stmt, None)

    def _predicated(self, stmt: Stmt, path: Path, predicate: Expr) -> Iterator[Stmt]:
        """Yield a statement under a predicate. A definition must stay visible to what follows."""
        if path in self.around or isinstance(stmt, tirx.SeqStmt):
            yield from self.split(stmt, path, predicate)
        elif isinstance(stmt, tirx.Bind) and not _is_speculatable(stmt.value):
            if not isinstance(stmt.value.ty, ir.PrimType):
                raise _CannotSplit
            value, assignment = _held(stmt.var.name, stmt.value, predicate)
            yield from (*assignment, tirx.Bind(stmt.var, value))
        elif isinstance(stmt, tirx.DeclBuffer) and not _is_speculatable(stmt.data):
            raise _CannotSplit
        elif isinstance(stmt, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer):
            yield stmt
        else:
            yield tirx.IfThenElse(predicate, stmt, None)

    def _may_run_everywhere(self, stmt: Stmt) -> bool:
        """Return whether all threads can enter a loop or an attribute, and leave it together."""
        if isinstance(stmt, tirx.AttrStmt):
            return not effects.is_asynchronous(stmt.attr_key) and _is_speculatable(stmt.value)
        if not isinstance(stmt, tirx.For):
            return False
        if any(effects.jump_of(inner) for _, inner in tree.walk(stmt)):
            return False
        return all(_is_speculatable(e) and self.is_uniform(e) for e in tree.loop_header(stmt))


def _held(name: str, value: Expr, predicate: Expr | None) -> tuple[Expr, list[Stmt]]:
    """Return an expression for a value as it is now, and the statements that must come first.

    The value is computed only where the predicate holds, and is zero elsewhere.
    """
    if _is_speculatable(value):
        return value, []
    local = tree.declared(name, 1, value.ty.dtype, "local")
    store = tirx.BufferStore(local, value, [0])
    statements: list[Stmt] = [tirx.AllocBuffer(local), store]
    if predicate is not None:
        zero = tirx.BufferStore(local, tree.zero(value.ty.dtype), [0])
        statements[1:] = zero, tirx.IfThenElse(predicate, store, None)
    return tirx.BufferLoad(local, [0]), statements


def _is_speculatable(value: Expr) -> bool:
    """Return whether any thread may compute a value at any time, as it cannot load or trap."""
    if isinstance(value, ir.Call) and (pointer := pointers.resolve(value, lambda _: True)):
        return all(map(_is_speculatable, pointer.operands))
    divisions = (division for kind in _DIVISIONS for division in tree.find_all(value, kind))
    if not all(isinstance(division.b, tirx.IntImm) for division in divisions):
        return False
    return not tree.find_all(value, ir.TensorLoad) and effects.is_pure(value)
