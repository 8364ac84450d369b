"""Translates integer expressions into terms, which a group of threads can evaluate symbolically.

    (k + tx // 128) % 4 < K // 64

Here k is a ``Variable``, ``tx // 128`` is a ``PerThread``, and K is a ``Launch``.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr

from ....ir import effects, tree
from ....ir.opaque import wrapped_value
from ....ir.pointers import Offset
from ...indices import Grid, IndexExprs, LoopVariable, defining_value
from ...outline import Outline
from .linear import MAX_CASES

Threads = int
"""A set of threads, with one bit for each."""
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod, tirx.RShift, tirx.BitwiseAnd


class Variable(NamedTuple):
    """A loop's counter, a scalar local or a binding, of which each thread has its own."""

    name: Hashable
    dtype: str = "int64"


class Launch(NamedTuple):
    """A value that is the same for all threads of a block, throughout the kernel."""

    name: Hashable
    dtype: str = "int64"


@dataclass(frozen=True)
class PerThread:
    """A function of the thread's index: each of its values, with the threads that have it."""

    values: tuple[tuple[int, Threads], ...]


@dataclass(frozen=True)
class Apply:
    """An operator, named by its class of TIR node, whose result has the type ``dtype``."""

    op: type
    args: tuple[Term, ...]
    dtype: str = "int64"


Term = int | Variable | Launch | PerThread | Apply | None
"""None is a value that cannot be followed, such as one that is loaded from memory."""


def parts(term: Term) -> Iterator[Term]:
    """Yield a term and all that is in it."""
    yield term
    if isinstance(term, Apply):
        for arg in term.args:
            yield from parts(arg)


def leaves(term: Term, kind: Any) -> set[Any]:
    """Return the parts of a term that are of one kind."""
    return {part for part in parts(term) if isinstance(part, kind)}


class Translator:
    """Translates the expressions of one kernel. ``scalars`` are the locals that can be followed."""

    def __init__(
        self, outline: Outline, indices: IndexExprs, scalars: Collection[tirx.Buffer]
    ) -> None:
        self.outline, self.indices, self.scalars = outline, indices, scalars
        self.of = cache(self._translate)

    def offset(self, offset: Offset | None) -> Term:
        """Return the term for an offset in bytes."""
        if offset is None:
            return None
        total: Term = 0
        for count, unit in offset:
            total = Apply(tirx.Add, (total, Apply(tirx.Mul, (self.of(count), unit))))
        return total

    def _translate(self, expr: Expr) -> Term:
        if not _is_integer(expr):
            return None
        if isinstance(expr, tirx.IntImm):
            return int(expr.value)
        if (per_thread := self._per_thread(expr)) is not None:
            return per_thread
        if isinstance(expr, ir.Var | ir.TensorLoad):
            return self._named(expr)
        term = self._applied(expr)
        return (self._launch(expr) or term) if _is_hard(term) else term

    def _named(self, expr: ir.Var | ir.TensorLoad) -> Term:
        """Return the term for a variable or a local, which is its definition where that is safe."""
        var = expr if isinstance(expr, ir.Var) else expr.source
        variable = Variable(tree.key(var), str(expr.ty.dtype))
        if (value := defining_value(expr, self.outline.definitions)) is not None:
            term = self.of(value)
            # A local in the definition may have changed by the time that the name is used.
            if all(self._is_counter(each.name) for each in leaves(term, Variable)):
                return term
        if isinstance(expr, ir.TensorLoad):
            return variable if var in self.scalars else None
        return self._launch(expr) or variable

    def _is_counter(self, name: Any) -> bool:
        return isinstance(self.outline.definitions.get(name), LoopVariable)

    def _applied(self, expr: Expr) -> Term:
        op: type = type(expr)
        if isinstance(expr, ir.Call):
            name = effects.name_of(expr)
            if (inner := wrapped_value(expr)) is not None:
                return self.of(inner)
            if name in ("prim.likely", effects.THREAD_INVARIANT):
                return self.of(expr.args[0])
            if name != "prim.if_then_else":
                return None
            op = tirx.Select
        return Apply(op, tuple(map(self.of, tree.operands(expr))), str(expr.ty.dtype))

    def _launch(self, expr: Expr) -> Launch | None:
        """Return an expression as one unknown, if it depends on nothing but the launch."""
        meaning = self.indices.of(expr)
        if not meaning.uniform or any(var.depth is not None for var in meaning.variables):
            return None
        return Launch(meaning, str(expr.ty.dtype))

    def _per_thread(self, expr: Expr) -> Term:
        """Return the values of an expression, if it depends on nothing but the thread's index."""
        meaning = self.indices.of(expr)
        ids = {var: _thread_values(self.outline, var.op) for var in meaning.variables}
        known = {var: values for var, values in ids.items() if values is not None}
        if not meaning.is_function_of(known):
            return None
        values = Grid({}, known.items()).at(meaning)
        if not known:
            return int(values)
        threads: dict[int, Threads] = {}
        for thread, value in enumerate(np.broadcast_to(values, self.outline.threads or 1).tolist()):
            threads[int(value)] = threads.get(int(value), 0) | 1 << thread
        return PerThread(tuple(threads.items()))


def _thread_values(outline: Outline, name: Any) -> Any:
    """Return each thread's value of a thread index, or None if ``name`` is not one.

    ``elect_sync`` always elects the same single lane of each warp, so lane 0 stands in for it.
    """
    ranks = np.arange(outline.threads or 0)
    by_warp = {"tirx.cuda.thread_rank": ranks, "tirx.cuda.elect_sync": ranks % 32 == 0}
    return (outline.thread_ids | by_warp).get(name)


def _is_integer(value: Expr) -> bool:
    """Return whether a value is one integer or boolean."""
    kind = value.ty
    return (
        isinstance(kind, ir.PrimType) and kind.dtype.lanes == 1 and "float" not in str(kind.dtype)
    )


def _is_hard(term: Term) -> bool:
    """Return whether a term is better taken as one unknown than worked out from its operands."""
    if not isinstance(term, Apply):
        return False
    constants = [arg for arg in term.args if isinstance(arg, int)]
    if None in term.args or term.dtype not in ("int32", "int64", "bool"):
        return True
    if term.op is tirx.Cast:
        return term.dtype == "int32"
    if term.op in (tirx.Min, tirx.Max):  # a small bound is usually the length of a prologue
        return not constants or abs(constants[0]) > MAX_CASES
    if term.op in _DIVISIONS:
        return not isinstance(term.args[1], int) or len(leaves(term, Launch)) > 1
    return term.op in (tirx.Mul, tirx.LShift, tirx.BitwiseOr, tirx.BitwiseXor) and not constants
