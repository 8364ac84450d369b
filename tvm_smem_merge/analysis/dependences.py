"""Decides whether code may run at another time, from what it reads and writes and what it passes.

    for k in range(length[0]):        the loop does not write length, so this load commutes with it
        a[tx] = A[k, tx]              and so does this one, unless the loop may wait for another
                                      block, which may write A
        b[tx] = A[row[0], tx]         this one does not, as the loop writes row
        row[0] = row[0] + 2

Every step that moves code asks here, and gets the reason if it may not. The order of different
threads' accesses to shared memory is not its concern, as the barrier planner restores that.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..errors import Unprovable, refusal
from ..ir import effects, tree
from .locals import plain_locals
from .outline import Outline
from .table import AccessTable, Span

Code = ir.Node | Sequence[ir.Node]
_STRUCTURE = tirx.For, tirx.SeqStmt, tirx.Bind, tirx.IfThenElse, tirx.AttrStmt, tirx.DeclBuffer


class Effects(NamedTuple):
    """The buffers that some code loads and stores, with each view counted as its root.

    The code ``is_pure`` if it does nothing else: it has no jump, barrier or call with side effects.
    """

    reads: Sequence[Buffer] = ()
    writes: Collection[Buffer] = ()
    is_pure: bool = True


def is_constant(expr: Expr, outline: Outline) -> bool:
    """Return whether an expression commutes with everything, while its variables are in scope."""
    sources = (load.source for load in tree.find_all(expr, ir.TensorLoad))
    return effects.is_pure(expr) and all(tree.key(each) in outline.defined_at for each in sources)


class Dependences:
    """Answers these questions for one kernel."""

    def __init__(self, kernel: Stmt, outline: Outline, table: AccessTable) -> None:
        self.kernel, self.outline, self.table = kernel, outline, table

    @cached_property
    def plain_locals(self) -> set[Buffer]:
        """The locals that only their own loads and stores reach."""
        return plain_locals(self.kernel)

    def temporaries(self, code: Code) -> list[Buffer]:
        """Return the locals that some code assigns, and that act as bound variables."""
        stored = (store.buffer for store in tree.find_all(code, tirx.BufferStore))
        return [buffer for buffer in stored if tree.key(buffer) in self.outline.defined_at]

    def effects(self, code: Code) -> Effects:
        """Return the effects of expressions or statements, other than on their temporaries."""
        written, is_pure = list[Buffer](), effects.is_pure(code)
        for stmt in tree.find_all(code, tirx.Stmt):
            if isinstance(stmt, tirx.BufferStore | tirx.AllocBuffer):
                written.append(stmt.buffer)
            else:
                is_pure &= isinstance(stmt, _STRUCTURE) or tree.is_no_op(stmt)
        loaded = dict.fromkeys(load.source for load in tree.find_all(code, ir.TensorLoad))
        own, root = self.temporaries(code) if written else (), self.table.root
        reads, writes = ([root(b) for b in each if b not in own] for each in (loaded, written))
        return Effects(reads, set(writes), is_pure)

    def require_commute(self, moved: Code | Effects, passed: Span) -> None:
        """Raise ``Unprovable`` unless some code does the same at either end of a span."""
        found = moved if isinstance(moved, Effects) else self.effects(moved)
        if reason := self.why_not_commute(found, passed):
            raise Unprovable(reason)

    def why_not_commute(self, moved: Effects, passed: Span) -> str:
        """Return why code with some effects cannot move past a span, or "" if it can.

        The span may hold the moved code itself, so writes are not compared with writes. Whoever
        moves one past another proves with ``points.py`` that their elements differ.
        """
        if not moved.is_pure:
            return refusal("it makes a call that may have side effects", "impure-call")
        reasons = (
            *(self._why_write_is_seen(buffer, passed) for buffer in moved.writes),
            *(self._why_read_may_change(buffer, passed) for buffer in moved.reads),
        )
        return next(filter(None, reasons), "")

    def _why_write_is_seen(self, buffer: Buffer, span: Span) -> str:
        table = self.table
        if span.holds_any(table.side_effects):
            reason = "it is beside a barrier, a jump or a call with side effects"
            return refusal(reason, "copy-beside-effect")
        if span.holds_any(table.unlisted) or buffer in table.partly_listed:
            reason = "it is beside an access that cannot be analysed"
            return refusal(reason, "copy-beside-unknown-access")
        if not all(access.writes for access in table.during(buffer, span)):
            reason = f"{buffer.name} is also read where it is written"
            return refusal(reason, "copy-reads-destination")
        return ""

    def _why_read_may_change(self, buffer: Buffer, span: Span) -> str:
        table, name = self.table, buffer.name
        if tree.is_global(buffer):
            if buffer in table.changing:
                return refusal(f"it reads {name}, which the kernel may write", "tensor-written")
            if span.holds_any(table.external_syncs):
                cause = "another block may write while this one synchronises"
                return refusal(f"it reads {name}, which {cause}", "tensor-handed-over")
            return ""
        if tree.is_shared(buffer):
            if span.holds_any(table.side_effects) or span.holds_any(table.unlisted):
                return refusal(
                    f"it reads {name}, which other threads may write meanwhile", "shared-written"
                )
        elif buffer not in self.plain_locals:
            return refusal(f"it reads {name}, whose address is taken", "local-escapes")
        if table.stores_in(buffer, span):
            return refusal(f"it reads {name}, which is written meanwhile", "written-meanwhile")
        return ""

    def why_barriers_matter(self, stmt: Stmt, replanned: Collection[Buffer]) -> str:
        """Return why a statement does not commute with a barrier, or "" if it does.

        Its accesses to the ``replanned`` shared buffers do not count, as the planner orders those.
        """
        calls = (call for call in tree.find_all(stmt, ir.Call) if not effects.is_function(call))
        jumps = (tree.find_all(stmt, kind) for kind in (tirx.Break, tirx.Continue, tirx.Return))
        if any(jumps) or not all(map(effects.is_matrix_operation, map(effects.name_of, calls))):
            return refusal("the loop makes a call with side effects", "barrier-orders-call")
        for var in dict.fromkeys(tree.find_all(stmt, Var)):
            root = self.table.root(var) if tree.is_buffer(var) else var
            if root not in replanned and self._is_communicated(root):
                reason = f"the loop's barriers may also order its uses of {root.name}"
                return refusal(reason, "barrier-orders-memory")
        return ""

    def _is_communicated(self, var: Var) -> bool:
        """Return whether one thread may write through a variable what another reads."""
        if not tree.is_buffer(var):
            return not isinstance(var.ty, ir.PrimType)
        if tree.is_global(var):
            return var in self.table.changing
        return tree.is_shared(var)  # TVM exchanges a warp's buffer by shuffles, which need none
