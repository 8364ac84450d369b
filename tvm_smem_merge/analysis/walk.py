"""Reads a kernel's statements into an outline."""

from __future__ import annotations

from functools import partial
from typing import Any

from tvm import ir, tirx

from ..errors import CannotPool
from ..ir import effects, tree
from ..ir.sizes import natural_alignment, thread_tag, thread_variable
from ..ir.tree import Path, Stmt, Var, key
from ..planner import model
from .accesses import Pointer, Toucher, whole_bytes
from .outline import (
    Allocation,
    Block,
    Definition,
    IfStatement,
    Kind,
    LaunchVariable,
    LoopStatement,
    LoopVariable,
    Outline,
    Statement,
)

MOST_DEPTH = 2_000


def scan(kernel: Stmt) -> Outline:
    """Paths in the outline start at ``kernel``."""
    quick = _scanned(kernel, tree.SHARED_SCOPES, variables=False)
    if quick.outline.own_bytes is not None:
        return _scanned(kernel, ("shared",), variables=True).outline
    if quick.binds_pointers:
        return _scanned(kernel, tree.SHARED_SCOPES, variables=True).outline
    return quick.outline


def _scanned(kernel: Stmt, scopes: tuple[str, ...], variables: bool) -> _Scanner:
    scanner = _Scanner(scopes)
    walk = partial(scanner.statement, kernel, (), scanner.outline.body.items)
    tree.with_visitor(kernel, scanner.toucher, scanner.toucher.callbacks(variables), walk)
    return scanner


class _Scanner:
    def __init__(self, scopes: tuple[str, ...]) -> None:
        self.outline, self.scopes = Outline(), scopes
        self.toucher = Toucher(self.outline.allocations)
        self.depth, self.binds_pointers = 0, False
        self.store_kind: Kind = "write"

    def statement(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        """Add to ``items`` whatever matters in ``stmt``."""
        self.outline.statements += 1
        if len(path) > MOST_DEPTH:
            raise CannotPool(f"its statements nest more than {MOST_DEPTH:,} deep")
        _READERS.get(type(stmt), _Scanner._other)(self, stmt, path, items)

    def _own(self, path: Path) -> dict[str, Any]:
        """Return the fields of an item for the expressions just visited."""
        touches, partial_sync = self.toucher.take()
        if any(self.outline.allocations[touch.buffer].volatile for touch in touches):
            self.outline.volatile_users.append(path)
        return {"path": path, "touches": touches, "partial_sync": partial_sync}

    def _add_step(self, path: Path, items: list[Statement]) -> None:
        if self.toucher.has_found:
            items.append(Statement(**self._own(path)))

    def _block(self, stmt: Stmt, path: Path) -> Block:
        block = Block(path)
        self.statement(stmt, path, block.items)
        return block

    def _define(self, var: Var, definition: Definition) -> None:
        definitions = self.outline.definitions
        definitions[key(var)] = None if key(var) in definitions else definition

    def _sequence(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        for position, child in enumerate(tree.listed(stmt.seq)):
            self.statement(child, (*path, position), items)

    def _store(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        value = stmt.value
        self.toucher.visit(value)
        self.toucher.access(stmt.buffer, stmt.indices, value, self.store_kind)
        self._add_step(path, items)

    def _evaluate(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        value = stmt.value
        if not isinstance(value, ir.Call):
            self.toucher.visit(value)
        else:
            name, args = effects.name_of(value), tree.listed(value.args)
            if control := effects.control_items(name, args, path):
                items += control
                if name == "tirx.tvm_storage_sync" and args[0].value == "shared.dyn":
                    self.outline.dynamic_barriers.append(path)
                return
            self.toucher.call(name, args, result_is_used=False)
        self._add_step(path, items)

    def _bind(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        var, value = stmt.var, stmt.value
        self.binds_pointers |= self.toucher.name(var, value) is not None
        self._define(var, value)
        self._add_step(path, items)

    def _allocate(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        buffer, allocations = stmt.buffer, self.outline.allocations
        if buffer.ty.storage_scope not in self.scopes:
            return
        if key(buffer) not in self.toucher.pointers:
            dtype, asked = buffer.ty.dtype.dtype, buffer.ty.data_alignment
            requests = {asked, int(stmt.annotations.get("buffer_data_alignment", asked))}
            alignment = max({natural_alignment(dtype)} | requests - {effects.STOCK_ALIGNMENT})
            self.toucher.pointers[key(buffer)] = Pointer(len(allocations), (), whole_bytes(dtype))
            allocations.append(Allocation(buffer, "tirx.volatile" in stmt.annotations, alignment))
        allocations[self.toucher.pointers[key(buffer)].buffer].paths.append(path)

    def _declare(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        view = stmt.buffer
        if pointer := self.toucher.name(view, stmt.data, view.ty.dtype.dtype):
            allocation = self.outline.allocations[pointer.buffer]
            if pointer.offset == ():
                allocation.views.append(view)
            if (asked := view.ty.data_alignment) != effects.STOCK_ALIGNMENT:
                allocation.alignment = max(allocation.alignment, asked)
        self._add_step(path, items)

    def _attribute(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        name, body, first = stmt.attr_key, stmt.body, len(items)
        outer_kind = self.store_kind
        if name == "thread_extent":
            tag = thread_tag(stmt)
            extent = self.outline.extents.setdefault(tag, stmt.value)
            self.outline.definitions[key(thread_variable(stmt))] = LaunchVariable(tag, extent)
        elif name == "async_scope":
            self.store_kind = "copy"
        elif name == "async_wait_inflight_count" and isinstance(stmt.value, tirx.IntImm):
            items.append(Statement(path, event=model.Wait(stmt.value.value)))
        elif name == "tirx.dyn_smem_bytes":
            self.outline.own_bytes = int(stmt.value)
        else:
            self.toucher.visit(stmt.value)
            self._add_step(path, items)
        self.statement(body, (*path, 0), items)
        self.store_kind = outer_kind
        if name == "async_commit_queue_scope":
            items.append(Statement(path, event=model.Commit()))
        elif "unroll" in name and isinstance(body, tirx.For) and items[first:]:
            items[-1].path = path  # nothing may come between a pragma and its loop

    def _if(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        condition = stmt.condition
        self.toucher.visit(condition)
        own = self._own(path)
        arms = [self._block(arm, (*path, i)) for i, arm in enumerate(tree.children(stmt))]
        self._add_compound(IfStatement(**own, blocks=tuple(arms), condition=condition), items)

    def _for(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        for bound in (stmt.min, stmt.extent, stmt.step):
            if bound is not None:
                self.toucher.visit(bound)
        self._define(stmt.loop_var, LoopVariable(stmt, self.depth))
        self._repeat(stmt, path, items, variable=stmt.loop_var)

    def _while(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        self.toucher.visit(stmt.condition)
        self._repeat(stmt, path, items, condition=stmt.condition)

    def _repeat(self, stmt: Stmt, path: Path, items: list[Statement], **header: Any) -> None:
        own = self._own(path)
        self.depth += 1
        body = self._block(stmt.body, (*path, 0))
        self.depth -= 1
        self._add_compound(LoopStatement(**own, blocks=(body,), **header), items)

    def _add_compound(self, item: Statement, items: list[Statement]) -> None:
        if item.touches or item.partial_sync or any(block.items for block in item.blocks):
            items.append(item)

    def _other(self, stmt: Stmt, path: Path, items: list[Statement]) -> None:
        tree.require_lowered(stmt)
        if isinstance(stmt, tirx.AssertStmt):
            self.toucher.visit(stmt.condition)
        elif isinstance(stmt, tirx.Return):
            self.toucher.visit(stmt.value)
        self._add_step(path, items)
        if jump := _JUMPS.get(type(stmt)):
            items.append(Statement(path, jump=jump))


_JUMPS: dict[type, Any] = {tirx.Break: "break", tirx.Continue: "continue", tirx.Return: "return"}
_READERS = {
    tirx.SeqStmt: _Scanner._sequence,
    tirx.BufferStore: _Scanner._store,
    tirx.Evaluate: _Scanner._evaluate,
    tirx.Bind: _Scanner._bind,
    tirx.AllocBuffer: _Scanner._allocate,
    tirx.DeclBuffer: _Scanner._declare,
    tirx.AttrStmt: _Scanner._attribute,
    tirx.IfThenElse: _Scanner._if,
    tirx.For: _Scanner._for,
    tirx.While: _Scanner._while,
}
