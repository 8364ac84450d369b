"""Forwards a copy past the local or the variable that carries its values.

staged[0] = A[k, tx]
a[tx] = staged[0]            becomes    a[tx] = A[k, tx]
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ...analysis.proofs import Axis
from ...ir import effects, tree
from ...ir.tree import Edit, Path
from ..analyzed import AnalyzedKernel
from .chunks import Rewrite, arms_of, first_index

# No thread has registers for more.
_MAX_ELEMENTS = 256


class _Store(NamedTuple):
    path: Path
    store: tirx.BufferStore


def forwarded(kernel: AnalyzedKernel) -> Iterator[Rewrite]:
    """Yield a rewrite or a refusal for each local or variable that carries a copy's values."""
    stores = tree.find_all(kernel.stmt, tirx.BufferStore)
    carried = (each.value for each in stores if tree.is_shared(each.buffer))
    if not any(_is_carried(value) for value in carried):
        return
    placed = [_Store(p, s) for p, s in tree.walk(kernel.stmt) if isinstance(s, tirx.BufferStore)]
    ends: dict[Buffer, list[_Store]] = {}
    for each in (
        each for each in placed if kernel.table.root(each.store.buffer) in kernel.positions
    ):
        value, position = each.store.value, kernel.positions[kernel.table.root(each.store.buffer)]
        if isinstance(value, ir.TensorLoad) and tree.is_local(value.source):
            ends.setdefault(value.source, []).append(each)
        elif isinstance(value, ir.Var) and arms_of(value := _bound(kernel, each)):
            yield Rewrite(frozenset([position]), [_storing(each, value)])
    for local, users in ends.items():
        starts = [each for each in placed if each.store.buffer.same_as(local)]
        if starts and all(arms_of(each.store.value) for each in starts):
            yield _through_local(kernel, local, starts, users)


def _is_carried(value: Expr) -> bool:
    return isinstance(value, ir.Var) or (
        isinstance(value, ir.TensorLoad) and tree.is_local(value.source)
    )


def _bound(kernel: AnalyzedKernel, end: _Store) -> Expr:
    """Return the value of a stored variable, if it is invariant or was bound just before."""
    *parent, position = end.path
    before = tree.at(kernel.stmt, (*parent, max(position - 1, 0)))
    if (
        isinstance(before, tirx.Bind)
        and before.var.same_as(end.store.value)
        and effects.is_pure(before)
    ):
        return before.value
    return kernel.prover.inlined(end.store.value)


def _storing(old: _Store, value: Expr) -> tuple[Path, Edit]:
    path, store = old
    return tree.replacing(path, tirx.BufferStore(store.buffer, value, store.indices, store.span))


def _through_local(
    kernel: AnalyzedKernel, local: Buffer, starts: list[_Store], ends: list[_Store]
) -> Rewrite:
    buffers = frozenset(kernel.positions[kernel.table.root(each.store.buffer)] for each in ends)
    loads = sum(each.source.same_as(local) for each in tree.find_all(kernel.stmt, ir.TensorLoad))
    values = [_value_of(kernel, end, starts) for end in ends]
    reasons = [each for each in values if isinstance(each, str)]
    if local not in kernel.plain_locals or loads > len(ends):
        reasons.append("has other uses")
    if reasons:
        return Rewrite(buffers, refusal=f"its copy passes through {local.name}, which {reasons[0]}")
    edits = [_storing(e, v) for e, v in zip(ends, values, strict=True) if not isinstance(v, str)]
    return Rewrite(buffers, edits + [tree.replacing(each.path) for each in starts])


def _value_of(kernel: AnalyzedKernel, end: _Store, starts: list[_Store]) -> Expr | str:
    """Return what a store's local holds, or what is wrong with the local."""
    earlier = (each for each in reversed(starts) if each.path < end.path)
    matches = ((each, _matched(kernel, each, end, starts)) for each in earlier)
    start, renamed = next((each for each in matches if each[1] is not None), (end, None))
    if renamed is None:
        return "is not filled in the same order as it is read"
    value, outermost = (
        kernel.prover.inlined(start.store.value),
        start.path[: _depth(start, end) + 1],
    )
    inside = {each.var for each in tree.find_all(tree.at(kernel.stmt, outermost), tirx.Bind)}
    if not kernel.prover.is_invariant(value) or not inside.isdisjoint(tree.find_all(value, ir.Var)):
        return "may be filled from memory that changes"
    reads = (a.path for a in kernel.table.accesses if not a.writes and tree.is_shared(a.buffer))
    if any(start.path < path < end.path for path in reads):
        return "prefetches it across other work"
    return tree.substituted(value, renamed)


def _depth(start: _Store, end: _Store) -> int:
    """Return the length of the path to the innermost statement that holds both."""
    return next(i for i, (a, b) in enumerate(zip(start.path, end.path, strict=False)) if a != b)


def _matched(
    kernel: AnalyzedKernel, start: _Store, end: _Store, starts: list[_Store]
) -> dict[Var, Expr] | None:
    """Return the end's loop variable for each of the start's, if each iteration reads what the
    same iteration of the start wrote. Both must be in one sequence, with no other write between."""
    prover, depth, load = kernel.prover, _depth(start, end), end.store.value
    first, second = (_around(kernel.stmt, each.path, depth) for each in (start, end))
    if not first or not second or not isinstance(load, ir.TensorLoad):
        return None

    def elements(around: _Around | None, index: Expr) -> Any:
        """An axis for each loop, and a last one for the lanes of a vector."""
        firsts = around and prover.on_grid(first_index(index), around.loops)
        return None if firsts is None else firsts[..., None] + np.arange(index.ty.dtype.lanes)

    read, written = elements(second, load.indices[0]), elements(first, start.store.indices[0])
    if read is None or not np.array_equal(read, written) or len(np.unique(read)) < read.size:
        return None
    for other in starts:
        if other is not start and start.path[: depth + 1] <= other.path[: depth + 1] <= end.path:
            theirs = elements(_around(kernel.stmt, other.path, depth), other.store.indices[0])
            if theirs is None or np.isin(read, theirs).any():
                return None
    pairs = zip(first.loops, second.loops, strict=True)
    renamed = {a.variable: tree.cast(b.variable, a.variable.ty.dtype) for a, b in pairs}
    given = [tree.substituted(prover.inlined(each), renamed) for each in first.guards]
    wanted = [*map(prover.inlined, second.guards)]
    is_alike = tvm_ffi.structural_equal(given, wanted) and all(map(prover.is_invariant, given))
    return renamed if is_alike else None


class _Around(NamedTuple):
    loops: list[Axis]
    guards: list[Expr]


def _around(kernel: Stmt, path: Path, depth: int) -> _Around | None:
    """Return what is between a sequence at ``depth`` and a statement in it, if that is plain."""
    around, stmt = _Around([], []), tree.at(kernel, path[:depth])
    if not isinstance(stmt, tirx.SeqStmt):
        return None
    for position in path[depth:]:
        if isinstance(stmt, tirx.For) and isinstance(stmt.extent, tirx.IntImm):
            if not tree.is_constant(stmt.min, 0) or stmt.step is not None or _may_jump(stmt):
                return None
            around.loops.append(Axis(stmt.loop_var, stmt.extent.value))
        elif isinstance(stmt, tirx.IfThenElse) and position == 0:
            around.guards.append(stmt.condition)
        elif not isinstance(stmt, tirx.SeqStmt | tirx.AttrStmt):
            return None
        stmt = tree.children(stmt)[position]
    return around if 0 < math.prod(a.extent for a in around.loops) <= _MAX_ELEMENTS else None


def _may_jump(loop: tirx.For) -> bool:
    return not effects.is_pure(loop) or bool(
        tree.find_all(loop, tirx.Break) or tree.find_all(loop, tirx.Continue)
    )
