"""Walks a kernel's statements to build its outline, and on request its access table."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ..errors import CannotPool
from ..ir import effects, tree
from ..ir.dtypes import natural_alignment
from ..ir.effects import STOCK_ALIGNMENT, Jump
from ..ir.sizes import is_symbolic
from ..ir.tree import Path, key
from ..planner import model
from .accesses import AccessFinder, Origin
from .aliases import Aliases
from .asynchronous.completion import Completion, completion
from .indices import Definition, LaunchVariable, LoopVariable
from .locals import ScalarLocal, single_assignments
from .outline import (
    Allocation,
    Block,
    IfStatement,
    LoopStatement,
    MemoryEffect,
    Outline,
    Scope,
    Statement,
    as_predicate,
)
from .table import AccessTable, Store

MAX_DEPTH = 2_000


def outline_of(kernel: Stmt, aliases: Callable[[], Aliases] | None = None) -> Outline:
    """Return a kernel's outline, with paths that start at ``kernel``.

    ``aliases`` supplies the function's tensor maps, and the foreign functions that keep no pointer.
    Without it, none of those is known.
    """
    return _walked(kernel, aliases or partial(Aliases, {}, set(), {}, {}), has_table=False).outline


def outline_and_table_of(kernel: Stmt, aliases: Aliases) -> tuple[Outline, AccessTable]:
    """Return a kernel's outline and the table of its accesses, for the optimisations.

    Here an ``if`` whose two arms store to the same element counts as one store.
    """
    walker = _walked(kernel, lambda: aliases, has_table=True)
    outline, table = walker.outline, walker.finder.table
    assert table
    for allocation in outline.allocations:
        if allocation.pinned or allocation.volatile or is_symbolic(allocation.buffer):
            other = "it is volatile" if allocation.volatile else "its size is symbolic"
            table.obstacles[allocation.buffer] = allocation.pinned or other
    return outline, table


def _walked(kernel: Stmt, aliases: Callable[[], Aliases], has_table: bool) -> "_Walker":
    """Walk a kernel, and return the walker with its results.

    Most kernels take one walk. Another is needed if the first finds a bound pointer or a pool laid
    out by the author, and another to record where asynchronous operations complete.
    """

    def run(scopes: tuple[str, ...], variables: bool, ends: Completion) -> _Walker:
        walker = _Walker(scopes, AccessTable(aliases()) if has_table else None, ends, aliases)
        walk = partial(walker.statement, kernel, (), Scope(), walker.outline.body.items)
        tree.with_visitor(kernel, walker.finder, walker.finder.callbacks(variables), walk)
        for local, path, value in single_assignments(kernel, [*walker.finder.scalars.values()]):
            walker.outline.definitions[key(local)] = value
            walker.outline.defined_at[key(local)] = path
        return walker

    scopes: tuple[str, ...] = tree.SHARED_SCOPES
    walker = run(scopes, False, Completion())
    if walker.outline.own_bytes is not None or walker.outline.binds_pointers:
        scopes = scopes if walker.outline.own_bytes is None else ("shared",)
        walker = run(scopes, True, Completion())
    if calls := walker.finder.async_calls:
        known = aliases()
        if (ends := known.completions.get(kernel)) is None:
            ends = completion(kernel, walker.outline, calls, known.tensor_maps)
            known.completions[kernel] = ends
        walker = run(scopes, True, ends)
        ends.apply(walker.outline.allocations)
    return walker


_Items = list[Statement]


class _Walker:
    """One walk over a kernel.

    Only buffers in ``scopes`` are pooled. ``ends`` says where asynchronous operations complete, if
    an earlier walk found any.
    """

    def __init__(
        self,
        scopes: tuple[str, ...],
        table: AccessTable | None,
        ends: Completion,
        aliases: Callable[[], Aliases],
    ) -> None:
        self.outline, self.scopes, self.ends = Outline(), scopes, ends
        self.finder = AccessFinder(self.outline, table, aliases)
        self.is_asynchronous, self.block = False, self.outline.body

    def statement(self, stmt: Stmt, path: Path, scope: Scope, items: _Items) -> None:
        """Add to ``items`` whatever matters in ``stmt``."""
        self.outline.statements += 1
        if len(path) > MAX_DEPTH:
            raise CannotPool(f"its statements nest more than {MAX_DEPTH:,} deep")
        self.finder.path, self.finder.scope = path, scope
        _READERS.get(type(stmt), _Walker._other)(self, stmt, path, items)

    def _take_fields(self, path: Path) -> dict[str, Any]:
        """Return the ``Statement`` fields for the expressions just visited, and start afresh."""
        finder = self.finder
        fields = {
            "path": path,
            "effects": tuple(finder.effects),
            "partial_sync": finder.partial_sync,
        }
        for effect in finder.effects:
            if self.outline.allocations[effect.buffer].volatile:
                self.outline.volatile_users.append(path)
                break
        finder.effects, finder.partial_sync = [], False
        return fields

    def _add_simple(self, path: Path, items: _Items) -> None:
        if self.finder.effects or self.finder.partial_sync:
            items.append(Statement(**self._take_fields(path)))

    def _add_compound(self, item: Statement, items: _Items) -> None:
        if item.effects or item.partial_sync or any(block.items for block in item.blocks):
            items.append(item)

    def _block(self, stmt: Stmt, path: Path, scope: Scope) -> Block:
        outer, self.block = self.block, Block(path)
        self.statement(stmt, path, scope, self.block.items)
        block, self.block = self.block, outer
        return block

    def _define(self, var: Var, definition: Definition) -> None:
        definitions, name = self.outline.definitions, key(var)
        definitions[name] = None if name in definitions else definition

    def _sequence(self, stmt: tirx.SeqStmt, path: Path, items: _Items) -> None:
        scope = self.finder.scope
        for position, child in enumerate(tree.elements(stmt.seq)):
            self.statement(child, (*path, position), scope, items)

    def _store(self, stmt: tirx.BufferStore, path: Path, items: _Items) -> None:
        value, table = stmt.value, self.finder.table
        first = len(table.accesses) if table else 0
        self.finder.element(
            stmt.buffer, stmt.indices, value, "copy" if self.is_asynchronous else "write"
        )
        self.finder.visit(value)
        self._add_simple(path, items)
        if scalar := self.finder.scalars.get(key(stmt.buffer)):
            scalar.stores.append((path, value))
        if table:
            store = Store(path, stmt, self.finder.scope, table.accesses[first:])
            table.stores.setdefault(table.root(stmt.buffer), []).append(store)

    def _jump(self, jump: Jump, path: Path, items: _Items) -> None:
        items.append(Statement(path, jump=jump))
        if table := self.finder.table:
            table.side_effects.append(path)
            table.jump_scopes.append(self.finder.scope)

    def _evaluate(self, stmt: tirx.Evaluate, path: Path, items: _Items) -> None:
        if not isinstance(call := stmt.value, ir.Call):
            self.finder.visit(call)
            return self._add_simple(path, items)
        name, args = effects.name_of(call), tree.elements(call.args)
        self.finder.note_side_effects(call, name)
        if not (control := effects.control_effects(name, args)):
            if barrier := effects.warp_barrier(name, args):
                self.block.warp_barriers[len(items)] = barrier
            self.finder.call(call, name, args, result_is_used=False)
            self.finder.effects += (
                MemoryEffect(buffer, "read", scope=self.finder.scope)
                for buffer in self.ends.reads.get(path, ())
            )
            self.finder.partial_sync |= path in self.ends.partial_syncs
            return self._add_simple(path, items)
        for effect in control:
            if isinstance(effect, str):
                self._jump(effect, path, items)
            else:
                items.append(Statement(path, event=effect))
        items += (
            Statement(path, event=model.Kill(i)) for i in sorted(self.ends.kills.get(path, ()))
        )
        if name == "tirx.tvm_storage_sync" and len(args) == 1:
            self.outline.inferred_barriers.add(path)
        if name == "tirx.tvm_storage_sync" and args[0].value == "shared.dyn":
            self.outline.dynamic_barriers.append(path)

    def _bind(self, stmt: tirx.Bind, path: Path, items: _Items) -> None:
        var, value = stmt.var, stmt.value
        self.outline.binds_pointers |= self.finder.name(var, value) is not None
        self._define(var, self._unshuffled(value))
        self.outline.defined_at[key(var)] = path
        self._add_simple(path, items)

    def _unshuffled(self, value: Expr) -> Expr:
        """Return ``threadIdx.x // 32`` for a warp shuffle of it, and any other value unchanged.

        TIRx broadcasts a warp's index from its first lane, although every lane has the same value.
        """
        if type(value) is not ir.Call or effects.name_of(value) != "tirx.tvm_warp_shuffle":
            return value
        tags = [tag for tag, _ in self.finder.scope.threads if tag.startswith("threadIdx")]
        index = value.args[1]
        while isinstance(index, Var):
            bound = self.outline.definitions.get(key(index))
            if not isinstance(bound, Expr):
                break
            index = bound
        if tags != ["threadIdx.x"] or not isinstance(index, tirx.FloorDiv):
            return value
        is_thread = index.a.same_as(dict(self.finder.scope.threads)["threadIdx.x"])
        is_warp_index = is_thread and tree.is_constant(index.b, 32)
        return index if is_warp_index and tree.is_constant(value.args[4], 32) else value

    def _allocate(self, stmt: tirx.AllocBuffer, path: Path, _: _Items) -> None:
        buffer, allocations = stmt.buffer, self.outline.allocations
        if buffer.ty.storage_scope not in self.scopes:
            if tree.is_local(buffer) and all(tree.is_constant(n, 1) for n in buffer.ty.shape):
                self.finder.scalars.setdefault(key(buffer), ScalarLocal(buffer))
            return
        origin = self.finder.shared.setdefault(key(buffer), Origin(buffer, len(allocations)))
        if origin.position == len(allocations):
            dtype, asked = buffer.ty.dtype.dtype, buffer.ty.data_alignment
            requests = {asked, int(stmt.annotations.get("buffer_data_alignment", asked))}
            alignment = max({natural_alignment(dtype)} | requests - {STOCK_ALIGNMENT})
            allocations.append(Allocation(buffer, "tirx.volatile" in stmt.annotations, alignment))
        allocations[origin.position or 0].paths.append(path)

    def _declare(self, stmt: tirx.DeclBuffer, path: Path, items: _Items) -> None:
        view = stmt.buffer
        if (origin := self.finder.name(view, stmt.data)) and origin.position is not None:
            allocation = self.outline.allocations[origin.position]
            if origin.offset == ():
                allocation.views.append(view)
                if self.finder.table:
                    self.finder.table.roots[view] = allocation.buffer
            needs = {allocation.alignment, natural_alignment(view.ty.dtype.dtype)}
            allocation.alignment = max(needs | {view.ty.data_alignment} - {STOCK_ALIGNMENT})
        self._add_simple(path, items)

    def _attribute(self, stmt: tirx.AttrStmt, path: Path, items: _Items) -> None:
        name, value, body, first = stmt.attr_key, stmt.value, stmt.body, len(items)
        was_asynchronous, scope = self.is_asynchronous, self.finder.scope
        if name == "thread_extent":
            tag, var = tree.thread_axis(stmt)
            extent = self.outline.extents.setdefault(tag, value)
            self.outline.definitions[key(var)] = LaunchVariable(tag, extent)
            scope = scope._replace(threads=(*scope.threads, (tag, var)))
        elif name == "async_scope":
            self.is_asynchronous = True
        elif name == "async_wait_inflight_count" and isinstance(value, tirx.IntImm):
            items.append(Statement(path, event=model.Wait(value.value)))
            self.outline.scheduled_waits.append(path)
        elif name == "async_wait_inflight_count":
            self.outline.variable_waits.append(path)
        elif name == effects.DIRECT_COPY:
            self.is_asynchronous = True
            self.outline.annotated_copies.append(path)
        elif name == effects.COMMIT:
            items.append(Statement(path, event=model.Commit()))
        elif name == effects.WAIT:
            items.append(Statement(path, event=model.Wait(int(stmt.node[0]))))
        elif name == effects.KILL:
            items.append(Statement(path, event=model.Kill(int(value))))
        elif name == effects.KNOWN_VALUE:
            self.outline.definitions[key(stmt.node)] = value
        elif name == "tirx.dyn_smem_bytes" and isinstance(value, tirx.IntImm):
            self.outline.own_bytes = value.value
        else:
            self.finder.visit(value)
            self._add_simple(path, items)
        if self.finder.table:
            self.finder.table.has_async_copies |= effects.is_asynchronous(name)
        self.statement(body, (*path, 0), scope, items)
        self.is_asynchronous = was_asynchronous
        if name == "async_commit_queue_scope":
            self.outline.has_scheduled_copies = True
            items.append(Statement(path, event=model.Commit()))
        elif "unroll" in name and isinstance(body, tirx.For) and len(items) > first:
            items[-1].path = path  # nothing may come between a pragma and its loop
        elif name.startswith(effects.OWN_ATTRIBUTE) and len(items) > first:
            items[first].path = path  # nor between an annotation and its copy

    def _if(self, stmt: tirx.IfThenElse, path: Path, items: _Items) -> None:
        if self.finder.table and (store := _as_one_store(stmt)):
            return self._store(store, path, items)
        condition, scope = stmt.condition, self.finder.scope
        self.finder.visit(condition)
        fields = self._take_fields(path)
        scopes = scope.under(condition), scope.under(condition, holds=False)
        arms = (
            self._block(arm, (*path, i), scopes[i]) for i, arm in enumerate(tree.children(stmt))
        )
        self._add_compound(IfStatement(**fields, blocks=(*arms,), condition=condition), items)

    def _loop(self, stmt: tirx.For | tirx.While, path: Path, items: _Items) -> None:
        scope, header = self.finder.scope, dict[str, Any]()
        if isinstance(stmt, tirx.For):
            header["variable"] = stmt.loop_var
            self._define(stmt.loop_var, LoopVariable(stmt, len(scope.loops)))
        else:
            header["condition"] = stmt.condition
            if self.finder.table and _may_poll(stmt):
                self.finder.table.external_syncs.append(path)
        for test in tree.loop_header(stmt):
            self.finder.visit(test)
        fields = self._take_fields(path)
        body = self._block(stmt.body, (*path, 0), scope.inside(path, stmt))
        self._add_compound(LoopStatement(**fields, blocks=(body,), **header), items)

    def _other(self, stmt: Stmt, path: Path, items: _Items) -> None:
        tree.require_lowered(stmt)
        if isinstance(stmt, tirx.AssertStmt):
            self.finder.visit(stmt.condition)
        elif isinstance(stmt, tirx.Return):
            self.finder.visit(stmt.value)
        self._add_simple(path, items)
        if jump := effects.jump_of(stmt):
            self._jump(jump, path, items)


def _may_poll(loop: tirx.While) -> bool:
    """Return whether a loop may be waiting for a flag in global memory."""
    return any(tree.is_global(load.source) for load in tree.find_all(loop, ir.TensorLoad))


def _as_one_store(branch: tirx.IfThenElse) -> tirx.BufferStore | None:
    """Return an ``if`` whose arms store to the same element as one store, or else None."""
    a, b = branch.then_case, branch.else_case
    if not (isinstance(a, tirx.BufferStore) and isinstance(b, tirx.BufferStore)):
        return None
    if not a.buffer.same_as(b.buffer) or not tvm_ffi.structural_equal(a.indices, b.indices):
        return None
    value = tirx.if_then_else(as_predicate(branch.condition), a.value, b.value)
    return tirx.BufferStore(a.buffer, value, a.indices, a.span)


_READERS: dict[type, Callable[[_Walker, Any, Path, _Items], None]] = {
    tirx.SeqStmt: _Walker._sequence,
    tirx.BufferStore: _Walker._store,
    tirx.Evaluate: _Walker._evaluate,
    tirx.Bind: _Walker._bind,
    tirx.AllocBuffer: _Walker._allocate,
    tirx.DeclBuffer: _Walker._declare,
    tirx.AttrStmt: _Walker._attribute,
    tirx.IfThenElse: _Walker._if,
    tirx.For: _Walker._loop,
    tirx.While: _Walker._loop,
}
