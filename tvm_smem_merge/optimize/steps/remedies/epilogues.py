"""Takes apart the statements that stage a result through a shared buffer, to run them in strips.

for i in range(8):                  the fill, whose store is one task
    c[tx * 8 + i] = acc[i]
barrier()
for i in range(8):                  the copy out
    row = i * 64 + tx                   a definition, which may run any number of times
    value[0] = c[row]                   one task, of two statements
    C[row] = max(value[0], 0.0)
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ....analysis.dependences import Effects
from ....analysis.indices import defining_value
from ....analysis.kills import KillAnalysis
from ....analysis.outline import Access, Block, Scope
from ....analysis.table import Span
from ....errors import Unprovable
from ....ir import effects, tree
from ....ir.opaque import opaque
from ....ir.tree import Path
from ...analyzed import AnalyzedKernel
from ..loop_bodies import is_barrier

_Statements = Sequence[tuple[Path, Stmt]]
_FRAGMENT_STORE = "tirx.tvm_store_matrix_sync"


class Task(NamedTuple):
    """Neighbouring statements that must run together and only once, and that use the buffer.

    ``scope`` has the epilogue's own loops and conditions around them. ``first`` is the index of
    their first access, in terms that are defined before them.
    """

    span: Span
    statements: Sequence[Stmt]
    scope: Scope
    accesses: Sequence[Access]
    first: Expr


class Epilogue(NamedTuple):
    """The statements in ``span``, whose tasks fill a buffer and then copy it out.

    Each other statement is a barrier or a definition. Those at ``definitions`` must run first.
    """

    span: Span
    fills: Sequence[Task]
    copies: Sequence[Task]
    definitions: Sequence[Path]
    has_ordered_fills: bool
    """Whether the fills also assign locals, so that each thread must run them in their order."""


def epilogue_of(kernel: AnalyzedKernel, buffer: Buffer) -> Epilogue | None:
    """Return the epilogue of a buffer that is filled and then read, or raise ``Unprovable``.

    Return None for a buffer that is used in any other way.
    """
    accesses, position = kernel.table.of(buffer), kernel.positions[buffer]
    writes = [access.path for access in accesses if access.writes]
    reads = [access.path for access in accesses if not access.writes]
    if not writes or not reads or buffer in kernel.table.obstacles:
        return None
    depth = tree.common_depth(writes[0], reads[-1])
    parent = tree.at(kernel.stmt, writes[0][:depth])
    if not isinstance(parent, tirx.SeqStmt) or writes[-1][: depth + 1] >= reads[0][: depth + 1]:
        return None
    if position in kernel.copied_asynchronously:
        return None
    block = _block_of(kernel, position, Span(writes[0], reads[-1]))
    statements = _children(writes[0][:depth], parent)
    between = range(writes[-1][depth] + 1, reads[0][depth])
    barriers = [i for i in between if _synchronises(statements[i][1])]
    middle = (
        slice(barriers[0], barriers[-1] + 1) if barriers else slice(between.start, between.start)
    )
    finder = _Finder(kernel, buffer, Span(writes[0][: depth + 1], writes[0][:depth]))
    fills = [*finder.tasks(statements[writes[0][depth] : middle.start], Scope())]
    if not all(_synchronises(s) or finder.is_definition(s) for _, s in statements[middle]):
        raise Unprovable("other work lies between its fill and its use", "strips-other-work")
    copies = [*finder.tasks(statements[middle.stop :], Scope(), takes_rest=False)]
    span = Span(writes[0][: depth + 1], copies[-1].span.last[: depth + 1])
    _require_scoped(kernel, fills, statements[middle.start :])
    locals_ = _require_independent(kernel, buffer, fills, copies)
    if outer := [path for path, _ in accesses[0].scope.loops if len(path) < depth]:
        _require_dead_before(kernel, position, block, len(outer))
    own = statements[span.first[-1] : span.last[-1] + 1]
    tasks = [task.span for task in (*fills, *copies)]
    outermost = (path for path, stmt in own if not _synchronises(stmt) and not finder.uses(path))
    # A local that is allocated outside the tasks must keep its value from one strip to the next.
    parts = (part for path, stmt in own for part in tree.walk(stmt, path))
    hoisted = {*outermost, *(path for path, stmt in parts if isinstance(stmt, tirx.AllocBuffer))}
    definitions = [path for path in sorted(hoisted) if not any(t.holds_any([path]) for t in tasks)]
    return Epilogue(span, fills, copies, definitions, bool(locals_))


def _children(path: Path, stmt: Stmt) -> _Statements:
    return [((*path, i), child) for i, child in enumerate(tree.children(stmt))]


def _synchronises(stmt: Stmt) -> bool:
    """Return whether a statement is a barrier of the block, or of each warp."""
    if not isinstance(stmt, tirx.Evaluate) or not isinstance(call := stmt.value, ir.Call):
        return False
    return is_barrier(stmt) or bool(effects.warp_barrier(effects.name_of(call), list(call.args)))


def _block_of(kernel: AnalyzedKernel, position: int, uses: Span) -> Block:
    """Return the innermost block with all uses of a buffer, if barriers may go into it."""
    for block in kernel.uniformity.blocks_open_to_barriers(kernel.outline.body, True):
        users = [block.items[i].path for i in block.users.get(position, ())]
        if len(users) > 1 and users[0] <= uses.first and tree.is_within(uses.last, users[-1]):
            return block
    raise Unprovable("not all threads are sure to come to its uses together", "strips-divergent")


def _require_scoped(kernel: AnalyzedKernel, fills: Sequence[Task], later: _Statements) -> None:
    """Raise ``Unprovable`` if later statements use a variable that a fill defines."""
    defined = {_defined_by(kernel, stmt) for task in fills for stmt in task.statements}
    if not defined.isdisjoint(tree.find_all([stmt for _, stmt in later], Var)):
        raise Unprovable("its fill binds a value that is used later", "strips-binding")


def _require_independent(
    kernel: AnalyzedKernel, buffer: Buffer, fills: Sequence[Task], copies: Sequence[Task]
) -> set[Buffer]:
    """Prove that a fill may run after a copy. Return the locals that the fills assign."""
    filling, copying = ([s for task in own for s in task.statements] for own in (fills, copies))
    without_fragments = tree.mapped(tree.sequence(filling), (tirx.Evaluate, _as_plain_read))
    fill, copy = kernel.dependences.effects(without_fragments), kernel.dependences.effects(copying)
    if not fill.is_pure or not copy.is_pure:
        raise Unprovable("its fill or its use makes a call with side effects", "strips-call")
    locals_ = {*fill.writes, *kernel.dependences.temporaries(filling)} - {buffer}
    private = {*locals_, *(each for each in copy.writes if not tree.is_global(each))}
    if not private <= kernel.dependences.plain_locals:
        raise Unprovable("its fill or its use also writes other memory", "strips-other-writes")
    if not locals_.isdisjoint(tree.find_all(copying, Var)):
        raise Unprovable("its fill assigns a local that its use needs", "strips-shared-local")
    later = Span(copies[0].span.first, copies[-1].span.last)
    # The copies write no local whose address is taken, as that of an MMA's accumulators is.
    exposed = (each for each in fill.reads if tree.is_global(each) or tree.is_shared(each))
    plain = (each for each in fill.reads if each in kernel.dependences.plain_locals)
    kernel.dependences.require_commute(Effects([*exposed, *plain]), later)
    return locals_


def _as_plain_read(stmt: tirx.Evaluate) -> Stmt:
    """Return a statement with no effect but the loads of a call that stores a fragment."""
    if not isinstance(call := stmt.value, ir.Call) or effects.name_of(call) != _FRAGMENT_STORE:
        return stmt
    loads = (load for load in tree.find_all(call, ir.TensorLoad) if not tree.is_shared(load.source))
    return tree.sequence([tirx.Bind(Var("loaded", load.ty), load) for load in loads])


def _require_dead_before(kernel: AnalyzedKernel, position: int, block: Block, depth: int) -> None:
    analysis = KillAnalysis(kernel.outline, [*map(kernel.size, kernel.positions)], kernel.indices)
    items = [block.items[i] for i in block.users[position]]
    if not analysis.is_dead_before(items, position, depth):
        raise Unprovable("it may hold values from an earlier iteration", "strips-loop-carried")


def _defined_by(kernel: AnalyzedKernel, stmt: Stmt) -> Var | None:
    """Return the variable, the buffer or the local that is assigned once, if it defines one."""
    if isinstance(stmt, tirx.BufferStore):
        return next(iter(kernel.dependences.temporaries(stmt)), None)
    if isinstance(stmt, tirx.DeclBuffer | tirx.AllocBuffer):
        return stmt.buffer
    return stmt.var if isinstance(stmt, tirx.Bind) else None


class _Finder:
    """Finds the smallest tasks of one epilogue, which lies in the span ``within``."""

    def __init__(self, kernel: AnalyzedKernel, buffer: Buffer, within: Span) -> None:
        self.kernel, self.buffer, self.within = kernel, buffer, within
        self.repeatable: set[Buffer] = set()
        """The locals that definitions outside the tasks assign."""

    def uses(self, path: Path) -> bool:
        return bool(self.kernel.table.within(self.buffer, path))

    def is_definition(self, stmt: Stmt) -> bool:
        """Return whether a statement only defines a value that no task changes, and note it."""
        if _defined_by(self.kernel, stmt) is None or not self._is_fixed(stmt):
            return tree.is_no_op(stmt)
        self.repeatable.update(self.kernel.dependences.temporaries(stmt))
        return True

    def _is_fixed(self, code: ir.Node | Sequence[ir.Node]) -> bool:
        found = self.kernel.dependences.effects(code)
        reads = [each for each in found.reads if each not in self.repeatable]
        if any(map(tree.is_shared, reads)):
            return False
        return not self.kernel.dependences.why_not_commute(
            Effects(reads, (), found.is_pure), self.within
        )

    def tasks(
        self, statements: _Statements, scope: Scope, takes_rest: bool = True
    ) -> Iterator[Task]:
        """Yield the tasks of a sequence. Those after its last use join it if ``takes_rest``.

        A task runs from a use of the buffer to the next, or further if its variables are needed.
        """
        users = [i for i, (path, _) in enumerate(statements) if self.uses(path)]
        last_use: dict[Var | None, int] = {
            var: i for i, (_, stmt) in enumerate(statements) for var in tree.find_all(stmt, Var)
        }
        start = 0
        while users:
            while start < users[0] and self.is_definition(statements[start][1]):
                start += 1
            end, at = users[0], start
            while at <= end:
                end = max(end, last_use.get(_defined_by(self.kernel, statements[at][1]), 0))
                if (at := at + 1) > end:
                    users = [i for i in users if i > end]
                    stop = users[0] if users else len(statements) if takes_rest else end
                    end = max([end, *self._others(statements, range(end + 1, stop))])
            yield from self._smallest(statements[start : end + 1], scope)
            start = end + 1

    def _others(self, statements: _Statements, positions: range) -> list[int]:
        """Return which of some statements are no definitions, without noting those that are."""
        known = set(self.repeatable)
        others = [i for i in positions if not self.is_definition(statements[i][1])]
        self.repeatable = known if others else self.repeatable
        return others

    def _smallest(self, run: _Statements, scope: Scope) -> Iterator[Task]:
        """Yield the tasks inside a loop or a branch if it can be repeated, or else the whole."""
        path, stmt = run[0]
        if len(run) > 1 or not (inside := self._inside(path, stmt, scope)):
            span = Span(path, run[-1][0])
            accesses = self.kernel.table.during(self.buffer, span)
            index = self._before(span, accesses[0])
            yield Task(span, [each for _, each in run], scope, accesses, index)
            return
        for (at, child), inner in zip(_children(path, stmt), inside, strict=True):
            is_sequence = isinstance(child, tirx.SeqStmt)
            yield from self.tasks(_children(at, child) if is_sequence else [(at, child)], inner)

    def _inside(self, path: Path, stmt: Stmt, scope: Scope) -> list[Scope]:
        """Return the scope of each child of a statement, if its header may run in every strip."""
        if not all(self.uses(at) for at, _ in _children(path, stmt)):
            return []
        if isinstance(stmt, tirx.For) and self._is_fixed(tree.loop_header(stmt)):
            return [scope.inside(path, stmt)]
        if isinstance(stmt, tirx.IfThenElse) and self._is_fixed(stmt.condition):
            arms = scope.under(stmt.condition), scope.under(stmt.condition, holds=False)
            return [*arms[: len(tree.children(stmt))]]
        return [scope] if isinstance(stmt, tirx.AttrStmt) else []

    def _before(self, span: Span, access: Access) -> Expr:
        """Return an access's index in the first iteration of a task's own loops."""
        outline = self.kernel.outline
        loops = (loop for path, loop in access.scope.loops if path >= span.first)
        starts: dict[Expr, Expr] = {e.loop_var: e.min for e in loops if isinstance(e, tirx.For)}

        def inlined(expr: Expr) -> Expr:
            name = tree.key(expr.source if isinstance(expr, ir.TensorLoad) else expr)
            is_own = not tree.is_buffer(expr) and outline.defined_at.get(name, ()) >= span.first
            value = defining_value(expr, outline.definitions) if is_own else starts.get(expr)
            return expr if value is None else opaque(expanded(value))

        def expanded(expr: Expr) -> Expr:
            return tree.mapped(expr, (Var, inlined), (ir.TensorLoad, inlined))

        return expanded(access.index)
