"""Lists a kernel's accesses to shared and global memory, with their real index expressions."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx

from ..ir import effects, tree
from ..ir.sizes import is_symbolic, thread_tag, thread_variable
from ..ir.tree import Expr, Path, Stmt, Var
from ..ir.vectors import lane
from .accesses import whole_bytes
from .outline import Outline


class Aliases(NamedTuple):
    """``roots`` has the buffer at whose start a view lies. ``unknown`` ones may overlap anyhow."""

    roots: dict[Var, Var]
    unknown: set[Var]


@dataclass(frozen=True)
class Scope:
    """What surrounds a statement. ``threads`` are by tag, and each loop has its path."""

    threads: tuple[tuple[str, Var], ...] = ()
    loops: tuple[tuple[Path, Stmt], ...] = ()
    guards: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Access:
    """``width`` bytes at ``index``, and again on ``rows`` rows, ``pitch`` apart.

    ``index`` and ``pitch`` count elements of ``unit`` bytes. ``form`` is "plain", "call" for an
    instruction that demands alignment to its width, or "fragment" for a tile that a warp takes as
    one. Only the first ``lanes`` threads of a warp give an address.
    """

    buffer: Var
    path: Path
    scope: Scope
    writes: bool
    index: Expr
    unit: int
    width: int
    rows: int = 1
    pitch: Expr = None
    form: str = "plain"
    lanes: int = 32


class Transfer(NamedTuple):
    """A store that may be a copy between global and shared memory. ``accesses[0]`` is its own."""

    store: Stmt
    accesses: list[Access]


@dataclass
class Survey:
    """``obstacles`` says why a shared buffer's elements must stay where they are.

    ``changing`` has the global buffers that the kernel may write, and ``opaque`` those of them
    that it uses in ways that ``accesses`` does not list.
    """

    outline: Outline
    roots: dict[Var, Var]
    accesses: list[Access] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    obstacles: dict[Var, str] = field(default_factory=dict)
    changing: set[Var] = field(default_factory=set)
    opaque: set[Var] = field(default_factory=set)
    effects: list[Path] = field(default_factory=list)
    """The statements with a call that might order one thread's accesses with another's."""
    has_async_copies: bool = False

    def root(self, buffer: Var) -> Var:
        return self.roots.get(buffer, buffer)

    def of(self, buffer: Var) -> list[Access]:
        return self._by_buffer.get(buffer, [])

    def within(self, buffer: Var, path: Path) -> list[Access]:
        """Return a buffer's accesses in one statement. Program order is the order of paths."""
        accesses, past = self.of(buffer), (*path, math.inf)
        first, last = (bisect_left(accesses, p, key=lambda a: a.path) for p in (path, past))
        return accesses[first:last]

    def has_effects(self, first: Path, past: tuple[float, ...]) -> bool:
        return bisect_left(self.effects, first) < bisect_left(self.effects, past)

    @cached_property
    def _by_buffer(self) -> dict[Var, list[Access]]:
        found: dict[Var, list[Access]] = {}
        for access in self.accesses:
            found.setdefault(access.buffer, []).append(access)
        return found


def is_global(buffer: Var) -> bool:
    return isinstance(buffer.ty, tirx.BufferType) and buffer.ty.storage_scope == "global"


def aliases_in(func: Any) -> Aliases:
    roots, unknown = aliases = Aliases({}, set())
    for view in tree.found(func.body, tirx.DeclBuffer):
        if (base := _buffer_of(view.data)) is not None:
            roots[view.buffer] = roots.get(base, base)
        elif is_global(view.buffer):
            unknown |= {view.buffer, *(roots.get(v, v) for v in tree.found(view.data, ir.Var))}
    return aliases


def _buffer_of(pointer: Expr) -> Var | None:
    if isinstance(pointer, ir.Call) and effects.name_of(pointer) == "tirx.buffer_data":
        pointer = pointer.args[0]
    is_buffer = isinstance(pointer, ir.Var) and isinstance(pointer.ty, tirx.BufferType)
    return pointer if is_buffer else None


def element_pointed_at(pointer: Expr) -> tuple[Var, Expr] | None:
    """Return the buffer and the index, if ``pointer`` is plainly the address of an element."""
    if (buffer := _buffer_of(pointer)) is not None:
        return buffer, tirx.const(0, "int32")
    if not isinstance(pointer, ir.Call):
        return None
    args = tree.listed(pointer.args)
    match effects.name_of(pointer):
        case "tirx.address_of" if isinstance(args[0], ir.TensorLoad):
            index = args[0].indices[0]
            return (args[0].source, index) if index.ty.dtype.lanes == 1 else None
        case "tirx.tvm_access_ptr" if (buffer := _buffer_of(args[1])) is not None:
            return (buffer, args[2]) if buffer.ty.dtype.dtype == args[0].ty.dtype else None
        case "tirx.cuda.cvta_generic_to_shared":
            return element_pointed_at(args[0])
    return None


def survey(kernel: Stmt, outline: Outline, aliases: Aliases) -> Survey:
    walker = _Walker(outline, aliases)
    callbacks = [(ir.TensorLoad, walker.load), (ir.Call, walker.call)]
    tree.with_visitor(kernel, walker, callbacks, lambda: walker.statement(kernel, ()))
    return walker.survey


class _Walker:
    def __init__(self, outline: Outline, aliases: Aliases) -> None:
        views = {view: each.buffer for each in outline.allocations for view in each.views}
        self.survey = Survey(outline, {**aliases.roots, **views})
        self.survey.changing |= aliases.unknown
        self.survey.opaque |= aliases.unknown
        self.pooled = {each.buffer for each in outline.allocations}
        self.scope, self.path = Scope(), Path()
        self.visit: Any
        for each in outline.allocations:
            if each.pinned or each.volatile or is_symbolic(each.buffer):
                other = "it is volatile" if each.volatile else "its size is symbolic"
                self._obstruct(each.buffer, each.pinned or other)

    @contextmanager
    def _inside(self, **more: Any) -> Iterator[None]:
        outer = self.scope
        self.scope = replace(outer, **{k: (*getattr(outer, k), v) for k, v in more.items()})
        yield
        self.scope = outer

    def statement(self, stmt: Stmt, path: Path) -> None:
        self.path = path
        match stmt := _as_one_store(stmt):
            case tirx.BufferStore():
                self._store(stmt)
            case tirx.Evaluate() | tirx.Bind():
                self._value(stmt.value)
            case tirx.DeclBuffer() if stmt.buffer not in self.survey.roots:
                self._value(stmt.data)
            case tirx.IfThenElse():
                self.visit(stmt.condition)
                guards = _either_way(stmt.condition)
                for position, arm in enumerate(tree.children(stmt)):
                    with self._inside(guards=guards[position]):
                        self.statement(arm, (*path, position))
            case tirx.For() | tirx.While():
                self.visit([stmt.min, stmt.extent] if type(stmt) is tirx.For else stmt.condition)
                with self._inside(loops=(path, stmt)):
                    self.statement(stmt.body, (*path, 0))
            case tirx.AttrStmt() if stmt.attr_key == "thread_extent":
                with self._inside(threads=(thread_tag(stmt), thread_variable(stmt))):
                    self.statement(stmt.body, (*path, 0))
            case _:
                self.survey.has_async_copies |= "async" in getattr(stmt, "attr_key", "")
                for position, child in enumerate(tree.children(stmt)):
                    self.statement(child, (*path, position))

    def _store(self, store: Stmt) -> None:
        accesses, first = self.survey.accesses, len(self.survey.accesses)
        self._plain(store.buffer, store.indices[0], writes=True)
        is_one_access = len(accesses) == first + 1
        self.visit(store.indices)
        self._value(store.value)
        if is_one_access and len({is_global(each.buffer) for each in accesses[first:]}) == 2:
            self.survey.transfers.append(Transfer(store, accesses[first:]))

    def load(self, load: Expr, _: Any) -> None:
        self._plain(load.source, load.indices[0], writes=False)
        self.visit(load.indices)

    def _plain(self, buffer: Var, index: Expr, writes: bool) -> None:
        unit, lanes = whole_bytes(buffer.ty.dtype.dtype), index.ty.dtype.lanes
        if lanes == 1:
            self._add(buffer, writes, index, unit, unit)
        elif isinstance(index, tirx.Ramp) and tree.is_constant(index.stride, 1):
            self._add(buffer, writes, index.base, unit, unit * lanes)
        elif isinstance(index, tirx.Ramp):
            self._add(buffer, writes, index.base, unit, unit, rows=lanes, pitch=index.stride)
        else:
            if writes or not is_global(buffer):
                self._obstruct(buffer, "it is accessed through a vector of indices")
            for each in (lane(index, tirx.const(i, "int32")) for i in range(lanes)):
                if each is not None:
                    self._add(buffer, writes, each, unit, unit)

    def call(self, call: Expr, _: Any) -> None:
        name, args = effects.name_of(call), tree.listed(call.args)
        self.survey.has_async_copies |= "cp_async" in name
        if not effects.is_function(call):
            self.survey.effects.append(self.path)
        for element in effects.assigned_operands(name, args):
            self._obstruct(element.source, f"an element is handed to {name or 'a function'}")
        if name == "tirx.address_of" and isinstance(args[0], ir.TensorLoad):
            self._obstruct(args[0].source, "a pointer into it is kept")
        elif name == "prim.if_then_else":
            self.visit(args[0])
            for guard, arm in zip(_either_way(args[0]), args[1:], strict=True):
                with self._inside(guards=guard):
                    self._value(arm)
            return
        for position, arg in enumerate(args):
            if element := element_pointed_at(arg):
                self.visit(element[1])
                self._through_pointer(*element, name, args, position)
            else:
                self.visit(arg)

    def _through_pointer(
        self, buffer: Var, index: Expr, name: str, args: list[Expr], position: int
    ) -> None:
        unit = whole_bytes(buffer.ty.dtype.dtype)
        use = effects.use_of(name, args, unit, result_is_used=False)
        if is_global(buffer) and use.width and use.kinds == ("copy",):
            index = index if use.skip is None else index + args[position + 1]
            is_predicated = use.skip is not None and len(args) > 5
            with self._inside(**({"guards": args[5]} if is_predicated else {})):
                self._add(buffer, False, index, unit, use.width, form="call")
        elif is_global(buffer) or not use.width or _counts_lanes(buffer, use, args):
            self._obstruct(buffer, f"its pointer is handed to {name or 'a function'}")
        else:
            index = index if use.skip is None else index + args[use.skip]
            shape: dict[str, Any] = {"form": "call"}
            if use.stride is not None:
                shape = {"form": "fragment", "rows": use.rows, "pitch": args[use.stride]}
            elif "ldmatrix" in name:
                shape["lanes"] = 8 * args[1].value
            self._add(buffer, use.kinds != ("read",), index, unit, use.width, **shape)

    def _value(self, expr: Expr) -> None:
        if element := element_pointed_at(expr):
            self._obstruct(element[0], "a pointer into it is kept")
            self.visit(element[1])
        else:
            self.visit(expr)

    def _add(
        self, buffer: Var, writes: bool, index: Expr, unit: int, width: int, **shape: Any
    ) -> None:
        root = self.survey.root(buffer)
        if root not in self.pooled and not is_global(root):
            return
        if not unit:
            return self._obstruct(root, "its elements do not fill whole bytes or vectors")
        if writes and is_global(root):
            self.survey.changing.add(root)
        if root in self.pooled and not effects.is_pure(index):
            self._obstruct(root, "an index into it has a side effect")
        place = root, self.path, self.scope
        self.survey.accesses.append(Access(*place, writes, index, unit, width, **shape))

    def _obstruct(self, buffer: Var, reason: str) -> None:
        root = self.survey.root(buffer)
        self.survey.obstacles.setdefault(root, reason)
        if is_global(root):
            self.survey.changing.add(root)
            self.survey.opaque.add(root)


def _counts_lanes(buffer: Var, use: effects.Use, args: list[Expr]) -> bool:
    """For a buffer of vectors, a call's own offset or stride may not count whole elements."""
    counts = (args[position] for position in (use.skip, use.stride) if position is not None)
    return buffer.ty.dtype.dtype.lanes > 1 and not all(tree.is_constant(c, 0) for c in counts)


def _either_way(condition: Expr) -> tuple[Expr, Expr]:
    """A condition may be an integer."""
    holds = condition if condition.ty.dtype == "bool" else tirx.Cast("bool", condition)
    return holds, tirx.Not(holds)


def _as_one_store(stmt: Stmt) -> Stmt:
    """An ``if`` whose arms store to one element is a store of one value or the other."""
    if type(stmt) is not tirx.IfThenElse:
        return stmt
    a, b = stmt.then_case, stmt.else_case
    if not (type(a) is type(b) is tirx.BufferStore and a.buffer.same_as(b.buffer)):
        return stmt
    if not tvm_ffi.structural_equal(a.indices, b.indices):
        return stmt
    value = tirx.if_then_else(_either_way(stmt.condition)[0], a.value, b.value)
    return tirx.BufferStore(a.buffer, value, a.indices)
