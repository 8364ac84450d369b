"""Takes the tests of alignment out of the loops that copy and compute.

for k in range(n):                          if is_aligned:
    if is_aligned: cp_async(...)                for k in range(n): cp_async(...), compute(k)
    else: copy_elements(...)                else:
    compute(k)                                  for k in range(n): copy_elements(...), compute(k)

In one loop, a compiler would keep the addresses of both kinds of copy in registers throughout.
"""

from collections.abc import Collection, Sequence
from functools import partial, reduce

from tvm import tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ....ir import tree
from ....ir.effects import WAIT


def unswitched(stmt: Stmt, tests: Collection[Expr]) -> Stmt:
    """Return a kernel with two versions of each outermost loop that waits for tested copies.

    The copies beside the loop, such as its prologue, go with it. The ``tests`` are the same for all
    threads and iterations. The second version takes every fall-back, whichever test has failed.
    """
    if not (tests := _used(tests, stmt)):
        return stmt
    parts = tree.parts(stmt)
    copying = [position for position, part in enumerate(parts) if _used(tests, part)]
    if not any(_is_waiting_loop(parts[position]) for position in copying):
        return tree.with_children(stmt, [unswitched(each, tests) for each in tree.children(stmt)])
    start, end = copying[0], _end_of_scope(parts, copying[0], copying[-1] + 1)
    both = tree.sequence(parts[start:end])
    fast, slow = (tree.mapped(both, (tirx.IfThenElse, partial(_arm, tests, i))) for i in range(2))
    branch = tirx.IfThenElse(reduce(tirx.And, tests), fast, tree.renewed(slow))
    return tree.sequence([*parts[:start], branch, *parts[end:]])


def _used(tests: Collection[Expr], stmt: Stmt) -> list[Expr]:
    branches = tree.find_all(stmt, tirx.IfThenElse) if tests else ()
    return [test for test in tests if any(each.condition.same_as(test) for each in branches)]


def _is_waiting_loop(stmt: Stmt) -> bool:
    """Return whether a statement is a loop, perhaps under a pragma, that waits for copies."""
    has_pragma = isinstance(stmt, tirx.AttrStmt) and not tree.is_kernel(stmt)
    is_loop = isinstance(tree.children(stmt)[0] if has_pragma else stmt, tirx.For | tirx.While)
    return is_loop and any(attr.attr_key == WAIT for attr in tree.find_all(stmt, tirx.AttrStmt))


def _end_of_scope(parts: Sequence[Stmt], start: int, end: int) -> int:
    """Extend a range of statements until nothing after it uses what it defines."""
    defined = set[Var]()
    for position, stmt in enumerate(parts[start:], start):
        if position >= end and not defined.isdisjoint(tree.find_all(stmt, Var)):
            return _end_of_scope(parts, start, position + 1)
        if position < end and isinstance(stmt, tirx.Bind | tirx.AllocBuffer | tirx.DeclBuffer):
            defined.add(stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer)
    return end


def _arm(tests: Collection[Expr], number: int, branch: tirx.IfThenElse) -> Stmt:
    is_test = any(map(branch.condition.same_as, tests))
    return tree.children(branch)[number] if is_test else branch
