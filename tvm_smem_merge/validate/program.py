"""Lists a kernel's statements with the loops, the conditions and the definitions around each."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..ir import effects, pointers, tree
from ..ir.pointers import Pointer
from ..ir.tree import key

CP_ASYNC, LOAD_TO_LDS = "tirx.s_tir.cp_async_raw", "llvm.amdgcn.global.load.lds"
_ASSUMED_TRIPS = 8
"""What a loop whose length is not constant counts as, in the size of a nest."""


@dataclass(eq=False)
class Scope:
    """The inside of a ``loop``, or of the arm in which ``condition`` holds or does not.

    ``nested`` is the most iterations that any nest of loops within it makes.
    """

    outer: Scope | None = None
    position: int = 0
    loop: tirx.For | None = None
    condition: Expr | None = None
    holds: bool = True
    nested: int = 1

    def chain(self) -> Iterator[Scope]:
        """Yield this scope and those around it, innermost first."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer

    @property
    def trips(self) -> int | None:
        """The iterations of its loop, if they are a constant."""
        assert self.loop
        extent, step = self.loop.extent, self.loop.step
        if type(extent) is not tirx.IntImm or not (step is None or type(step) is tirx.IntImm):
            return None
        return max(0, -(-extent.value // (1 if step is None else step.value)))


class Site(NamedTuple):
    """A simple statement, or an expression in a header. ``position`` gives the program order."""

    node: Any
    scope: Scope
    position: int


class Axis(NamedTuple):
    """The definition of a thread or block index."""

    tag: str
    extent: Site


class Program:
    """The sites of a kernel.

    ``writes`` has the stores, the tile stores and the async copies into each buffer, and ``views``
    the pointer at which each view starts, both by keys.
    """

    def __init__(self, kernel: Stmt) -> None:
        self.sites: list[Site] = []
        self.writes: dict[int, list[Site]] = defaultdict(list)
        self.views: dict[int, tuple[Pointer, Site]] = {}
        self.shared: dict[int, Buffer] = {}
        self.threads: dict[str, int] = {}
        self._definitions: dict[int, list[tuple[int, Site | Scope | Axis]]] = defaultdict(list)
        self._read(kernel, Scope())

    def root(self, var: Var) -> Var:
        """Return the buffer that a view or a bound pointer points into."""
        while view := self.views.get(key(var)):
            var = view[0].base
        return var

    def definition(self, var: Var, position: int) -> Site | Scope | Axis | None:
        """Return the binding, the loop or the axis that defines a variable at some position."""
        known = self._definitions.get(key(var), [])
        earlier = bisect_left(known, position, key=lambda each: each[0])
        return known[earlier - 1][1] if earlier else None

    def _add(self, node: Any, scope: Scope) -> Site:
        self.sites.append(Site(node, scope, len(self.sites)))
        return self.sites[-1]

    def _read(self, stmt: Stmt, scope: Scope) -> None:
        match stmt:
            case tirx.BufferStore():
                self.writes[key(self.root(stmt.buffer))].append(self._add(stmt, scope))
            case tirx.Evaluate() if not tree.is_no_op(stmt):
                site = self._add(stmt.value, scope)
                if (copy := async_copy(stmt.value)) and copy.destination:
                    self.writes[key(self.root(copy.destination.base))].append(site)
                elif tile := tile_store(stmt.value):
                    self.writes[key(self.root(tile.destination.base))].append(site)
            case tirx.Bind():
                self._define(stmt.var, self._add(stmt.value, scope))
            case tirx.DeclBuffer():
                self._define(stmt.buffer, self._add(stmt.data, scope))
            case tirx.AllocBuffer() if tree.is_shared(stmt.buffer):
                self.shared[key(stmt.buffer)] = stmt.buffer
            case tirx.For():
                self._loop(stmt, scope)
            case tirx.IfThenElse():
                position = self._add(stmt.condition, scope).position
                for holds, arm in zip((True, False), tree.children(stmt), strict=False):
                    self._read(arm, inside := Scope(scope, position, None, stmt.condition, holds))
                    scope.nested = max(scope.nested, inside.nested)
            case _:
                self._header(stmt, scope)
                for child in tree.children(stmt):
                    self._read(child, scope)

    def _header(self, stmt: Stmt, scope: Scope) -> None:
        """Read what comes before the body of an attribute, or of a ``while``, which runs once."""
        if isinstance(stmt, tirx.While):
            self._add(stmt.condition, scope)
        elif isinstance(stmt, tirx.AttrStmt) and tree.is_kernel(stmt):
            (tag, var), extent = tree.thread_axis(stmt), self._add(stmt.value, scope)
            self._definitions[key(var)].append((extent.position, Axis(tag, extent)))
            if tag.startswith("threadIdx"):
                self.threads[tag] = int(stmt.value)

    def _loop(self, loop: tirx.For, scope: Scope) -> None:
        inside = Scope(scope, self._add(loop.extent, scope).position, loop)
        self._definitions[key(loop.loop_var)].append((inside.position, inside))
        self._read(loop.body, inside)
        scope.nested = max(scope.nested, inside.nested * (inside.trips or _ASSUMED_TRIPS))

    def _define(self, var: Var, site: Site) -> None:
        self._definitions[key(var)].append((site.position, site))
        if not isinstance(var.ty, ir.PrimType) and (pointer := pointed_at(site.node)):
            self.views[key(var)] = pointer, site


class AsyncCopy(NamedTuple):
    """The operands of a ``cp.async``, or of a load to LDS."""

    instruction: str
    destination: Pointer | None
    source: Pointer | None
    size: int
    predicate: Expr | None = None


def async_copy(call: Any) -> AsyncCopy | None:
    """Return the operands of a call, if it is an async copy of a kind that the pass emits."""
    if type(call) is not ir.Call:
        return None
    name, args = effects.name_of(call), call.args
    if name == CP_ASYNC and tree.is_constant(args[1], 0) and tree.is_constant(args[3], 0):
        predicate = args[5] if len(args) > 5 else None
        return AsyncCopy(name, pointed_at(args[0]), pointed_at(args[2]), args[4].value, predicate)
    if effects.llvm_name(call) == LOAD_TO_LDS:
        return AsyncCopy(LOAD_TO_LDS, pointed_at(args[2]), pointed_at(args[1]), args[3].value)
    return None


class TileStore(NamedTuple):
    """The operands of an ``mma_store``, with which a warp stores 16x16 results."""

    destination: Pointer
    source: Pointer
    first: Expr
    stride: Expr


def tile_store(call: Any) -> TileStore | None:
    """Return the operands of a call, if it is such a store."""
    if type(call) is not ir.Call or effects.name_of(call) != "tirx.mma_store_legacy":
        return None
    destination, source = pointed_at(call.args[2]), pointed_at(call.args[3])
    if not destination or not source:
        return None
    return TileStore(destination, source, call.args[4], call.args[5])


def pointed_at(expr: Expr) -> Pointer | None:
    """Return where an expression points, if it is a pointer with a known offset."""
    pointer = pointers.resolve(expr, lambda var: not isinstance(var.ty, ir.PrimType))
    return pointer if pointer and pointer.offset is not None else None
