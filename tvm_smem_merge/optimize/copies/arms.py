"""Joins the two arms of a branch, so that a copy and its fill are one store.

if row < n:                        a[tx] = T.if_then_else(row < n, A[Ids[row], tx], 0.0)
    page = T.bind(Ids[row])
    a[tx] = A[page, tx]
else:
    a[tx] = 0.0
"""

from collections.abc import Callable, Iterator

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...analysis.outline import as_guard
from ...ir import effects, tree
from ...ir.bindings import inliner
from ...ir.tree import Path
from ..analyzed import AnalyzedKernel
from .chunks import Rewrite, arms_of


def joined_arms(kernel: AnalyzedKernel) -> Iterator[Rewrite]:
    """Yield a rewrite for each innermost branch around a copy whose arms store alike."""
    owns = (each.accesses[0] for each in kernel.table.transfers if arms_of(each.store.value))
    done: list[Path] = []
    for own in (each for each in owns if each.scope.conditions and not tree.is_global(each.buffer)):
        if any(tree.is_within(own.path, path) for path in done[-1:]):
            continue
        paths = (own.path[:end] for end in reversed(range(len(own.path))))
        path = next(p for p in paths if isinstance(tree.at(kernel.stmt, p), tirx.IfThenElse))
        branch = tree.at(kernel.stmt, path)
        assert isinstance(branch, tirx.IfThenElse)
        if not any(tree.is_within(each, path) for each in done) and (
            new := _joined(kernel, branch)
        ):
            done.append(path)
            roots = (kernel.table.root(s.buffer) for s in tree.find_all(new, tirx.BufferStore))
            buffers = frozenset(kernel.positions[root] for root in roots)
            yield Rewrite(buffers, [tree.replacing(path, new)])


def _joined(kernel: AnalyzedKernel, branch: tirx.IfThenElse) -> Stmt | None:
    """As the branch reads no shared memory and writes no other, its condition stays as it is."""
    loads = tree.find_all(branch, ir.TensorLoad)
    if branch.else_case is None or any(tree.is_shared(each.source) for each in loads):
        return None
    bound = {each.var: each.value for each in tree.find_all(branch, tirx.Bind)}
    inlined, condition = inliner(bound.get), as_guard(branch.condition)

    def joined(yes: Stmt, no: Stmt, same: Callable[[Expr], Expr]) -> Stmt | None:
        """``same`` puts an expression of the second arm in terms of the first arm's loops."""
        firsts, seconds = (
            [s for s in tree.parts(arm) if type(s) is not tirx.Bind] for arm in (yes, no)
        )
        new = [pair(a, b, same) for a, b in zip(firsts, seconds, strict=False)]
        is_whole = len(firsts) == len(seconds) and all(each is not None for each in new)
        return tree.sequence([each for each in new if each is not None]) if is_whole else None

    def pair(a: Stmt, b: Stmt, same: Callable[[Expr], Expr]) -> Stmt | None:
        if isinstance(a, tirx.For) and isinstance(b, tirx.For):
            ranges = ([loop.min, loop.extent, loop.step] for loop in (a, b))
            if tvm_ffi.structural_equal(*ranges):
                renamed = {b.loop_var: a.loop_var}
                body = joined(a.body, b.body, lambda e: tree.substituted(same(e), renamed))
                return body and tree.with_children(a, [body])
        elif isinstance(a, tirx.BufferStore) and isinstance(b, tirx.BufferStore):
            index, is_shared = (
                inlined(a.indices[0]),
                kernel.table.root(a.buffer) in kernel.positions,
            )
            indices = (kernel.prover.inlined(each) for each in (index, same(b.indices[0])))
            if is_shared and a.buffer.same_as(b.buffer) and tvm_ffi.structural_equal(*indices):
                value = tirx.if_then_else(condition, inlined(a.value), same(b.value))
                return tirx.BufferStore(a.buffer, value, [index], a.span)
        return None

    new = joined(branch.then_case, branch.else_case, inlined) if effects.is_pure(branch) else None
    return new if new and bound.keys().isdisjoint(tree.find_all(new, ir.Var)) else None
