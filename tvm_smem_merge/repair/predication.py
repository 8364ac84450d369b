"""Turns control flow into predicated statements, so that barriers can go between them.

if tx < 48:                           if tx < 48: s[tx] = A[tx]
    s[tx] = A[tx]                     if tx < 48: X[tx] = s[47 - tx]
    X[tx] = s[47 - tx]
"""

from collections.abc import Collection, Iterator

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ..analysis.hazards.periods import is_thread_index
from ..analysis.indices import Grid, IndexExprs
from ..analysis.outline import as_predicate
from ..errors import Unprovable
from ..ir import effects, pointers, tree
from ..ir.tree import Path

_DIVISIONS = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod


class Splitter:
    """Takes apart the statements around some ``accesses`` and ``barriers``, given by their paths.

    The barriers end up under no predicate.
    """

    def __init__(
        self, indices: IndexExprs, accesses: Collection[Path], barriers: Collection[Path] = ()
    ) -> None:
        self.indices, self.barriers = indices, barriers
        self.around = {
            path[:depth] for path in (*accesses, *barriers) for depth in range(len(path))
        }

    def split(self, stmt: Stmt, path: Path, predicate: Expr | None = None) -> Iterator[Stmt]:
        """Yield statements for all threads that run ``stmt`` where ``predicate`` holds."""
        children = [(child, (*path, i)) for i, child in enumerate(tree.children(stmt))]
        if isinstance(stmt, tirx.IfThenElse):
            flag, assignment = held("taken", as_predicate(stmt.condition), predicate)
            yield from assignment
            for (arm, at), holds in zip(children, (flag, tree.negated(flag)), strict=False):
                both = holds if predicate is None else tirx.And(predicate, holds)
                yield from self.predicated(arm, at, both)
            return
        assert predicate is not None
        if isinstance(stmt, tirx.SeqStmt):
            for child, at in children:
                yield from self.predicated(child, at, predicate)
        elif self._may_run_everywhere(stmt, predicate):
            yield tree.with_children(
                stmt, [tree.sequence([*self.predicated(*children[0], predicate)])]
            )
        elif any(tree.is_within(barrier, path) for barrier in self.barriers):
            raise Unprovable("a barrier is in a loop that not all threads can run", "split-barrier")
        else:
            yield tirx.IfThenElse(predicate, stmt, None)

    def predicated(self, stmt: Stmt, path: Path, predicate: Expr) -> Iterator[Stmt]:
        """Yield a statement under a predicate. A definition must stay visible to what follows."""
        if path in self.around or isinstance(stmt, tirx.SeqStmt):
            yield from self.split(stmt, path, predicate)
        elif isinstance(stmt, tirx.Bind) and not self._may_hoist(stmt.value, predicate):
            if not isinstance(stmt.value.ty, ir.PrimType):
                raise Unprovable("a pointer cannot be computed by all threads", "split-pointer")
            value, assignment = held(stmt.var.name, stmt.value, predicate)
            yield from (*assignment, tirx.Bind(stmt.var, value))
        elif isinstance(stmt, tirx.DeclBuffer) and not _is_speculatable(stmt.data):
            raise Unprovable("a view cannot be declared by all threads", "split-view")
        elif (
            isinstance(stmt, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer)
            or path in self.barriers
        ):
            yield stmt
        else:
            yield tirx.IfThenElse(predicate, stmt, None)

    def _may_run_everywhere(self, stmt: Stmt, predicate: Expr) -> bool:
        """Return whether all threads can enter a loop or an attribute, and leave it together."""
        if isinstance(stmt, tirx.AttrStmt):
            return not effects.is_asynchronous(stmt.attr_key) and _is_speculatable(stmt.value)
        if not isinstance(stmt, tirx.For):
            return False
        if any(effects.jump_of(inner) for _, inner in tree.walk(stmt)):
            return False
        header = tree.loop_header(stmt)
        return all(self.indices.of(e).uniform and self._may_hoist(e, predicate) for e in header)

    def _may_hoist(self, value: Expr, predicate: Expr) -> bool:
        """Return whether the threads in which a predicate fails may compute a value too.

        They may if all threads get the same value, and some thread is sure to compute it.
        """
        if _is_speculatable(value):
            return True
        holds = self.indices.of(predicate)
        if not (
            self.indices.of(value).uniform
            and holds.exact
            and all(map(is_thread_index, holds.variables))
        ):
            return False
        return bool(
            Grid({each: each.values or range(1) for each in holds.variables}).at(holds).any()
        )


def held(name: str, value: Expr, predicate: Expr | None) -> tuple[Expr, list[Stmt]]:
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
