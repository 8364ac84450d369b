"""Describes a copy as a nest of loops and predicates around one store."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...analysis.points import Axis
from ...devices import Backend
from ...errors import Unprovable
from ...ir import effects, tree
from ...ir.dtypes import whole_bytes
from ...ir.vectors import lane


class MaskedLoad(NamedTuple):
    """A value that is ``source`` where ``mask`` holds, and ``fill`` elsewhere."""

    source: ir.TensorLoad
    mask: Expr | None = None
    fill: Expr | None = None


def as_conditional(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Return the condition and the two arms of a ``Select`` or an ``if_then_else``."""
    if isinstance(value, tirx.Select):
        return value.condition, value.true_value, value.false_value
    if isinstance(value, ir.Call) and effects.name_of(value) == "prim.if_then_else":
        condition, if_true, if_false = value.args
        return condition, if_true, if_false
    return None


def masked_load(value: Expr) -> MaskedLoad | None:
    """Find a load from global memory that, under some conditions, is the whole value."""
    if isinstance(value, ir.TensorLoad):
        return MaskedLoad(value) if tree.is_global(value.source) else None
    if not (parts := as_conditional(value)):
        return None
    condition, if_true, if_false = parts
    if condition.ty.dtype != "bool" or not effects.is_pure(value):
        return None
    arms = (condition, if_true, if_false), (tree.negated(condition), if_false, if_true)
    for test, arm, other in arms:
        match masked_load(arm):
            case MaskedLoad(source, None, _):
                return MaskedLoad(source, test, other)
            case MaskedLoad(source, mask, fill):
                both = tirx.if_then_else(test, mask, tirx.const(False, "bool"))
                return MaskedLoad(source, both, tirx.if_then_else(test, fill, other))
    return None


def with_branches(stmt: Stmt) -> Stmt:
    """Return a statement in which each store of a conditional fp8 or bfloat16 is an ``if``.

    On targets without those types TVM stores them as integers, but cannot retype a conditional.
    """

    def branched(store: tirx.BufferStore) -> Stmt:
        parts, dtype = as_conditional(store.value), str(store.value.ty.dtype)
        if not parts or parts[0].ty.dtype != "bool" or not dtype.startswith(("float8", "bfloat")):
            return store
        arms = (tirx.BufferStore(store.buffer, arm, store.indices, store.span) for arm in parts[1:])
        return tirx.IfThenElse(parts[0], *map(branched, arms))

    return tree.mapped(stmt, (tirx.BufferStore, branched))


@dataclass(frozen=True, eq=False)
class Nest:
    """Stores ``value`` to ``destination`` in each iteration of ``loops`` where ``predicates`` hold.

    Each of the block's ``threads`` runs the loops. Both lists of axes have the fastest last.
    ``views`` declare buffers that the nest needs, and ``span`` is its place in the source.
    """

    destination: ir.TensorLoad
    value: Expr
    threads: tuple[Axis, ...]
    loops: tuple[Axis, ...] = ()
    predicates: tuple[Expr, ...] = ()
    is_unrolled: bool = False
    views: tuple[Stmt, ...] = ()
    span: Any = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops and then the threads."""
        return *self.loops, *self.threads

    @property
    def index(self) -> Expr:
        """The destination's index."""
        return self.destination.indices[0]

    @property
    def expressions(self) -> list[Expr]:
        """Everything that the nest evaluates."""
        return [*self.predicates, self.index, self.value]

    @cached_property
    def width(self) -> int:
        """The bytes that one element stores, or 0 if they are not whole."""
        return whole_bytes(self.value.ty.dtype)

    @cached_property
    def load(self) -> MaskedLoad | None:
        """The source, the mask and the fill, or None if the copy converts its values."""
        return masked_load(self.value)

    def with_expressions(self, expressions: list[Expr]) -> Nest:
        """Return the nest with other predicates, another index and another value, in that order."""
        *predicates, index, value = expressions
        destination = tirx.BufferLoad(self.destination.source, [index])
        return replace(self, predicates=tuple(predicates), destination=destination, value=value)

    def substituted(self, values: Mapping[Var, Expr]) -> Nest:
        """Return the nest with values in place of some variables."""
        return self.with_expressions([tree.substituted(expr, values) for expr in self.expressions])

    def split(self, lanes: int, backend: Backend) -> Nest:
        """Return the nest with a further loop over its vector, which takes ``lanes`` at a time."""
        step = Axis(ir.Var("lane", ir.PrimType("int32")), self.value.ty.dtype.lanes // lanes)
        if any(map(_may_outgrow_its_type, tree.find_all(self.value, Expr))):
            raise Unprovable(
                "it computes on vectors of narrow integers, which wrap unlike scalars",
                "vector-narrow-integers",
            )
        buffer, index, views = self.destination.source, self.index, self.views
        dtype = buffer.ty.dtype.dtype
        if dtype.lanes > 1:
            if tree.is_global(buffer) or backend.lacks_scalar_views or index.ty.dtype.lanes > 1:
                raise Unprovable("its vectors cannot be taken apart", "vector-elements")
            size, scope = buffer.ty.shape[0] * dtype.lanes, buffer.ty.storage_scope
            scalars = tree.declared(buffer.name, size, dtype.with_lanes(1), scope)
            views += (tirx.DeclBuffer(scalars, data=buffer.data),)
            buffer, index = scalars, tirx.Ramp(index * dtype.lanes, 1, dtype.lanes)
        part, value = (lane(expr, step.variable * lanes, lanes) for expr in (index, self.value))
        if part is None or value is None:
            raise Unprovable("its vectors cannot be taken apart", "vector-operation")
        destination, loops = tirx.BufferLoad(buffer, [part]), (*self.loops, step)
        return replace(self, destination=destination, value=value, loops=loops, views=views)

    def statement(self) -> Stmt:
        """Return the loops, the predicates and the store."""
        buffer = self.destination.source
        return self.around(tirx.BufferStore(buffer, self.value, [self.index], self.span))

    def around(self, body: Stmt) -> Stmt:
        """Return the loops and the predicates around another statement."""
        for predicate in reversed(self.predicates):
            body = tirx.IfThenElse(predicate, body, None)
        kind = tirx.ForKind.UNROLLED if self.is_unrolled else tirx.ForKind.SERIAL
        for variable, extent in reversed(self.loops):
            first, count = (tirx.const(bound, variable.ty.dtype) for bound in (0, extent))
            body = tirx.For(variable, first, count, kind, body)
        return tree.renewed(body)


def _may_outgrow_its_type(expr: Expr) -> bool:
    """Return whether C would widen an operation on scalars, and keep bits that a lane loses."""
    if not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul | tirx.LShift | tirx.BitwiseNot):
        return False
    dtype = expr.ty.dtype
    return "int" in str(dtype) and dtype.bits < 32 and dtype.lanes > 1
