"""Leaves the unrolling of plain loops to the device's compiler, through a pragma.

A copy that TVM has unrolled cannot be remapped, and an unrolled kernel is slow to analyse.
"""

from tvm import ir, tirx
from tvm.tirx import Stmt

from ..ir import effects, tree


def with_unrolling_deferred(kernel: Stmt, only_copies: bool) -> Stmt:
    """For a kernel that UnrollLoop has yet to see. Some back ends drop the pragma."""
    attributes = (each.attr_key for each in tree.find_all(kernel, tirx.AttrStmt))
    kinds = (loop.kind for loop in tree.find_all(kernel, tirx.For))
    is_asked = any("unroll" in each for each in attributes) or tirx.ForKind.UNROLLED in kinds
    return _deferred(kernel, only_copies) if is_asked else kernel


def _deferred(stmt: Stmt, only_copies: bool) -> Stmt:
    if isinstance(stmt, tirx.For) and _is_plain(stmt, only_copies):
        return tirx.AttrStmt(0, "pragma_unroll_explicit", 0, stmt)
    old = tree.children(stmt)
    new = [_deferred(child, only_copies) for child in old]
    return stmt if all(map(Stmt.same_as, old, new)) else tree.with_children(stmt, new)


def _is_plain(loop: tirx.For, only_copies: bool) -> bool:
    """A call or a shuffle may need constants, and a loop that both reads and writes shared memory
    may get other barriers if it is not unrolled."""
    loaded = [each.source for each in tree.find_all(loop, ir.TensorLoad)]
    stored = [each.buffer for each in tree.find_all(loop, tirx.BufferStore)]
    if any(map(tree.is_shared, loaded)) == any(map(tree.is_shared, stored)):
        return False
    is_copy = any(map(tree.is_global, loaded + stored)) and not any(map(tree.is_local, stored))
    is_special = any(tree.find_all(loop, kind) for kind in (tirx.AttrStmt, tirx.Shuffle))
    return (is_copy or not only_copies) and not is_special and effects.is_pure(loop)
