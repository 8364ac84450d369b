"""Divergence analysis: finds the loaded values and the locals that all of a block's threads share.

count = counts[bx]                    uniform, as the kernel never writes counts
while done[0] < count:                uniform, if every store to the local done is
    if best[0] > 0: ...               uniform, as barriers order the stores to the shared best
"""

from collections.abc import Callable
from functools import cached_property

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ...ir import effects, tree
from ...ir.opaque import wrapped_value
from ...ir.tree import Path, key
from ..aliases import Aliases
from ..locals import plain_locals
from ..table import AccessTable
from ..walk import outline_and_table_of


class UniformValues:
    """Decides which expressions of one kernel have the same value in all threads.

    Unless ``trusting``, it accepts only what WGSL's compiler does: not ``tvm_thread_invariant``, a
    thread axis of extent 1, or a load from shared memory.
    """

    def __init__(self, kernel: Stmt, aliases: Callable[[], Aliases], trusting: bool) -> None:
        self.kernel, self.aliases, self.trusting = kernel, aliases, trusting
        self._divergent: set[int] = set()
        self._left_early: set[Path] = set()
        self._is_solved = False

    def is_uniform(self, expr: Expr) -> bool:
        """Return whether an expression is a scalar that all threads share."""
        while not self._is_solved:
            before = len(self._divergent), len(self._left_early)
            self._visit(self.kernel, (), together=True)
            self._is_solved = before == (len(self._divergent), len(self._left_early))
        is_scalar = isinstance(expr.ty, ir.PrimType) and expr.ty.dtype.lanes == 1
        return is_scalar and self._holds(expr)

    @cached_property
    def _table(self) -> AccessTable:
        return outline_and_table_of(self.kernel, self.aliases())[1]

    @cached_property
    def _locals(self) -> set[Buffer]:
        return plain_locals(self.kernel)

    def _holds(self, *exprs: Expr) -> bool:
        """Return whether expressions are uniform, given the variables found divergent so far."""
        for expr in exprs:
            if isinstance(expr, ir.Var) and key(expr) in self._divergent:
                return False
            if isinstance(expr, ir.Call):
                if effects.name_of(expr) == effects.THREAD_INVARIANT and self.trusting:
                    continue
                if effects.name_of(expr) == "tirx.tvm_warp_shuffle" and self.trusting:
                    if self._holds(expr.args[1]):  # whichever lane it comes from
                        continue
                    return False
                if wrapped_value(expr) is None and not effects.is_function(expr):
                    return False
            if isinstance(expr, ir.TensorLoad) and not self._has_uniform_contents(expr.source):
                return False
            if not self._holds(*tree.operands(expr)):
                return False
        return True

    def _has_uniform_contents(self, buffer: Buffer) -> bool:
        if tree.is_shared(buffer):
            return self.trusting
        if tree.is_global(buffer):
            return self._table.root(buffer) not in self._table.changing
        return buffer in self._locals and key(buffer) not in self._divergent

    def _visit(self, stmt: Stmt, path: Path, together: bool) -> bool:
        """Mark what a statement makes divergent, and return whether some threads may jump out."""
        match stmt:
            case tirx.Bind() if not self._holds(stmt.value):
                self._divergent.add(key(stmt.var))
            case tirx.BufferStore() if tree.is_local(stmt.buffer):
                if not (together and self._holds(stmt.value, *stmt.indices)):
                    self._divergent.add(key(stmt.buffer))
            case tirx.AttrStmt(attr_key="thread_extent"):
                tag, var = tree.thread_axis(stmt)
                is_single = self.trusting and tree.is_constant(stmt.value, 1)
                if not tag.startswith("blockIdx") and not is_single:
                    self._divergent.add(key(var))
            case tirx.IfThenElse():
                together = together and self._holds(stmt.condition)
            case tirx.For() | tirx.While():
                is_uniform = self._holds(*tree.loop_header(stmt))
                if isinstance(stmt, tirx.For) and not is_uniform:
                    self._divergent.add(key(stmt.loop_var))
                together = together and is_uniform and path not in self._left_early
                if self._visit(stmt.body, (*path, 0), together):
                    self._left_early.add(path)
                return False
            case _ if effects.jump_of(stmt) in ("break", "continue"):
                return not together
        children = enumerate(tree.children(stmt))
        return any([self._visit(child, (*path, i), together) for i, child in children])  # noqa: C419
