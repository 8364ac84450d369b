"""Finding statements by their position, and editing them there.

Positions stand in for identity, as TVM may use one statement object in several places.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm import s_tir, tirx

Stmt = Any
Expr = Any
Var = Any
Path = tuple[int, ...]
Edit = Callable[[Stmt], Sequence[Stmt]]
"""Gives the statements that take one's place."""

SHARED_SCOPES = ("shared", "shared.dyn")


def is_shared(buffer: Var) -> bool:
    return buffer.ty.storage_scope in SHARED_SCOPES


def require_lowered(stmt: Stmt) -> None:
    if isinstance(stmt, s_tir.SBlockRealize | s_tir.SBlock | tirx.TilePrimitiveCall):
        raise ValueError(
            f"MergeSharedMemory needs lowered TIR, but met a {type(stmt).__name__}. "
            "Run it just before SplitHostDevice."
        )


def children(stmt: Stmt) -> Sequence[Stmt]:
    if isinstance(stmt, tirx.SeqStmt):
        return list(stmt.seq)
    if isinstance(stmt, tirx.For | tirx.While | tirx.AttrStmt):
        return [stmt.body]
    if isinstance(stmt, tirx.IfThenElse):
        return [arm for arm in (stmt.then_case, stmt.else_case) if arm is not None]
    return ()


def with_children(stmt: Stmt, new: Sequence[Stmt]) -> Stmt:
    if isinstance(stmt, tirx.SeqStmt):
        return sequence(new)
    if isinstance(stmt, tirx.AttrStmt):
        return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, new[0], stmt.span)
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, new[0], stmt.span)
    if isinstance(stmt, tirx.IfThenElse):
        return tirx.IfThenElse(stmt.condition, new[0], new[1] if new[1:] else None, stmt.span)
    header = stmt.loop_var, stmt.min, stmt.extent, stmt.kind
    return tirx.For(*header, new[0], stmt.thread_binding, stmt.annotations, stmt.step, stmt.span)


def sequence(statements: Iterable[Stmt]) -> Stmt:
    flat = [
        each for stmt in statements
        for each in (stmt.seq if isinstance(stmt, tirx.SeqStmt) else [stmt])
    ]  # fmt: skip
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)


def kernels(stmt: Stmt, path: Path = ()) -> Iterator[tuple[Path, Stmt]]:
    """Yield each outermost thread binding. TVM makes a kernel of each."""
    if isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent":
        yield path, stmt
    else:
        require_lowered(stmt)
        for position, child in enumerate(children(stmt)):
            yield from kernels(child, (*path, position))


def edited(root: Stmt, edits: Iterable[tuple[Path, Edit]]) -> Stmt:
    """Apply edits, inner ones first and otherwise in order. Only their ancestors are rebuilt."""
    return sequence(_edited(root, list(edits), 0))


def _edited(stmt: Stmt, edits: list[tuple[Path, Edit]], depth: int) -> Sequence[Stmt]:
    below: dict[int, list[tuple[Path, Edit]]] = {}
    for path, edit in edits:
        if len(path) > depth:
            below.setdefault(path[depth], []).append((path, edit))
    if below:
        new = list(children(stmt))
        for position, inner in below.items():
            result = _edited(new[position], inner, depth + 1)
            if not result and isinstance(stmt, tirx.SeqStmt):
                new[position] = None
            else:
                new[position] = sequence(result)
        stmt = with_children(stmt, [child for child in new if child is not None])
    statements: Sequence[Stmt] = [stmt]
    for path, edit in edits:
        if len(path) == depth:
            statements = edit(sequence(statements))
    return statements
