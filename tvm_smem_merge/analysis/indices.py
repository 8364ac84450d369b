"""Index expressions, with bindings expanded, that can be compared and evaluated on a grid.

    row = T.bind(tx // 8)
    a[row * 64 + i]          add(mul(floor_divide(threadIdx.x, 8), 64), loop at depth 0)

Integers have their true widths, and wrap as on a GPU. A load is an unknown value, unless it
is from a local that is assigned once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr

from ..ir import effects
from ..ir.opaque import wrapped_value
from ..ir.pointers import Offset
from ..ir.tree import dtype_of, is_global, key

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Div: lambda a, b: np.floor_divide(a - np.fmod(a, b), b),
    tirx.Mod: np.fmod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LShift: np.left_shift,
    tirx.RShift: np.right_shift,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
# C widens narrower operands and LLVM does not, so arithmetic on them depends on the back end.
_ARITHMETIC = {"bool", "int32", "uint32", "int64", "uint64"}
_UNTYPED: dict[Any, tuple[Any, str]] = {}


class LoopVariable(NamedTuple):
    """The variable of ``loop``, which is inside ``depth`` other loops."""

    loop: tirx.For
    depth: int


class LaunchVariable(NamedTuple):
    """A thread or block index."""

    tag: str
    extent: Expr


Definition = Expr | LoopVariable | LaunchVariable | None
"""What defines a variable, or None if it is defined more than once."""


def defining_value(expr: Expr, definitions: Mapping[int, Definition]) -> Expr | None:
    """Return the value behind a bound variable, a local that is assigned once, or a wrapper."""
    if type(expr) is ir.Var:
        value = definitions.get(key(expr))
    elif type(expr) is ir.TensorLoad:
        value = definitions.get(key(expr.source))
    else:
        return wrapped_value(expr)
    return value if isinstance(value, Expr) else None


@cache
def in_types(function: Callable[..., Any], *dtypes: str) -> Callable[..., Any]:
    """Return ``function`` with its arguments cast to ``dtypes``, so that it wraps as on a GPU."""
    types = [*map(np.dtype, dtypes)]

    def typed(*args: Any) -> Any:
        pairs = zip(args, types, strict=True)
        return function(*[np.asarray(arg).astype(dtype, copy=False) for arg, dtype in pairs])

    _UNTYPED[typed] = function, dtypes[0]
    return typed


def untyped(op: Any) -> tuple[Any, str]:
    """Return the function behind an operation, and the type of its first operand."""
    return _UNTYPED.get(op, (op, "int64"))


@cache
def _scalar(dtype: Any) -> str:
    return str(dtype.with_lanes(1))


class IndexExpr:
    """An operation, a constant, or a variable. Equal expressions are the same object.

    - ``uniform``: all threads that evaluate it together get the same value.
    - ``variables``: the variables that it uses, and those that their bounds use.
    - ``values``: for a variable with a constant range, that range.
    - ``exact``: it can be evaluated, given values for its variables.
    """

    __slots__ = ("args", "depth", "exact", "op", "uniform", "values", "variables")

    def __init__(self, op: Any, args: tuple[IndexExpr, ...] = ()) -> None:
        self.op, self.args = op, args
        self.uniform, self.exact = True, not isinstance(op, (str, tuple))
        self.variables: frozenset[IndexExpr] = frozenset()
        for arg in args:
            self.uniform &= arg.uniform
            self.exact &= arg.exact
            self.variables |= arg.variables
        self.values: range | None = None
        self.depth: int | None = None
        """For a loop's variable, the number of loops around that loop; -1 for an unknown value."""

    def is_function_of(self, variables: Container[IndexExpr]) -> bool:
        """Return whether values for ``variables`` suffice to evaluate it, ignoring their bounds."""
        pending, seen = [self], {self}
        while pending:
            if (part := pending.pop()) not in variables:
                if isinstance(part.op, (str, tuple)):
                    return False
                pending += set(part.args) - seen
                seen.update(part.args)
        return True


class Grid:
    """Evaluates expressions at every combination of the values of ``axes``, one dimension each.

    ``known`` has the other variables, as numbers or as arrays that broadcast.
    """

    def __init__(
        self, axes: Mapping[IndexExpr, range], known: Iterable[tuple[IndexExpr, Any]] = ()
    ) -> None:
        self.shape = [*map(len, axes.values())]
        values = np.ix_(*(np.arange(axis.start, axis.stop, axis.step) for axis in axes.values()))
        self.known = dict(known) | dict(zip(axes, values, strict=True))

    def at(self, expr: IndexExpr) -> Any:
        """Return the values, in an array that broadcasts to ``shape``."""
        with np.errstate(all="ignore"):
            return np.asarray(self._value(expr))

    def _value(self, expr: IndexExpr) -> Any:
        if expr not in self.known:
            op = expr.op
            self.known[expr] = op if isinstance(op, int) else op(*map(self._value, expr.args))
        return self.known[expr]


class IndexExprs:
    """Translates one kernel's expressions into ``IndexExpr``.

    If ``trusting``, a value counts as uniform when ``tvm_thread_invariant`` says so, as does the
    index of a thread axis of extent 1. WGSL's compiler accepts neither. ``is_uniform`` is asked
    about each load or call whose value is unknown.
    """

    def __init__(
        self,
        definitions: Mapping[int, Definition],
        trusting: bool = True,
        is_uniform: Callable[[Expr], bool] = lambda _: False,
    ) -> None:
        self._definitions, self.trusting, self._is_uniform = definitions, trusting, is_uniform
        self.bound_by: dict[IndexExpr, int] = {}
        """For an unknown value that is part of a binding, the key of the bound variable."""
        self._made: dict[Hashable, IndexExpr] = {}
        self._variables: dict[int, IndexExpr] = {}

    def make(self, op: Any, *args: IndexExpr) -> IndexExpr:
        """Return the unique expression for ``op`` applied to ``args``.

        ``op`` is an integer, a function, or a name for something that cannot be evaluated.
        """
        return self._made.get((op, args)) or self._made.setdefault((op, args), IndexExpr(op, args))

    def lane(self, axis: str, count: int) -> IndexExpr:
        """Return a variable for the parts of one access: a vector's lanes or a tile's rows."""
        return self._variable((axis, count), values=range(count), uniform=True)

    def offset(self, terms: Offset) -> IndexExpr:
        """Return a byte offset as a sum in 64 bits, so that it does not wrap."""
        multiply, add = (in_types(op, "int64", "int64") for op in (operator.mul, operator.add))
        scaled = [self.make(multiply, self.of(count), self.make(unit)) for count, unit in terms]
        return reduce(partial(self.make, add), scaled or [self.make(0)])

    def _apply(self, function: Callable[..., Any], dtype: str, *args: IndexExpr) -> IndexExpr:
        return self._typed(function, [dtype] * len(args), args, dtype in _ARITHMETIC)

    def _select(self, expr: Expr, *parts: Expr) -> IndexExpr:
        dtype = _scalar(expr.ty.dtype) if isinstance(expr.ty, ir.PrimType) else "handle"
        args = [*map(self.of, parts)]
        return self._typed(np.where, ["bool", dtype, dtype], args, dtype in _INTEGERS)

    def _typed(
        self, function: Any, dtypes: Sequence[str], args: Sequence[IndexExpr], is_exact: bool
    ) -> IndexExpr:
        op = in_types(function, *dtypes) if is_exact else self._inexact(function, dtypes)
        return self.make(op, *args)

    def _inexact(self, function: Any, dtypes: Sequence[str]) -> Any:
        return function, *dtypes

    def of(self, expr: Expr) -> IndexExpr:
        """Translate a TIR expression."""
        if binary := _BINARY.get(type(expr)):
            left, right = cast(tirx.Add, expr).a, cast(tirx.Add, expr).b
            return self._apply(binary, _scalar(dtype_of(left)), self.of(left), self.of(right))
        if type(expr) is tirx.IntImm:
            return self.make(int(expr.value))
        if type(expr) is ir.Var:
            if (var := key(expr)) not in self._variables:
                self._variables[var] = self._defined(var)
            return self._variables[var]
        match expr:
            case ir.TensorLoad() if key(expr.source) in self._definitions:
                return self.of(expr.source)
            case ir.TensorLoad() if is_global(expr.source) and self._is_uniform(expr):
                # Such a tensor is read-only, so equal indices give equal values.
                return self.make(("load", key(expr.source)), *map(self.of, expr.indices))
            case tirx.FloatImm():
                return self.make((str(expr.ty.dtype), expr.value))
            case tirx.Cast():
                dtype = _scalar(expr.ty.dtype)
                return self._typed(np.asarray, [dtype], [self.of(expr.value)], dtype in _INTEGERS)
            case tirx.Not():
                return self.make(np.logical_not, self.of(expr.a))
            case tirx.Broadcast():
                return self.of(expr.value)
            case tirx.Ramp() if isinstance(expr.lanes, tirx.IntImm):
                dtype, lane = _scalar(expr.ty.dtype), self.lane("lane", expr.lanes.value)
                step = self._apply(operator.mul, dtype, lane, self.of(expr.stride))
                return self._apply(operator.add, dtype, self.of(expr.base), step)
            case tirx.Select():
                return self._select(expr, expr.condition, expr.true_value, expr.false_value)
            case ir.Call():
                return self._call(expr)
        return self.unknown(self._is_uniform(expr))

    def _call(self, call: ir.Call) -> IndexExpr:
        name, args = effects.name_of(call), call.args
        if name == "prim.likely":
            return self.of(args[0])
        if (value := wrapped_value(call)) is not None:
            return self.of(value)
        if name == "prim.if_then_else":
            return self._select(call, *args)
        if name in ("tirx.cuda.elect_sync", "tirx.cuda.thread_rank"):  # the same each time
            return self._variable(name, uniform=False)
        if name == effects.THREAD_INVARIANT:
            inner = self.of(args[0])
            return inner if inner.uniform else self.unknown(uniform=self.trusting)
        return self.unknown(self._is_uniform(call))

    def _defined(self, var: int) -> IndexExpr:
        if var not in self._definitions:  # a parameter, or a value of the host's
            return self._variable(("parameter", len(self._made)), uniform=True)
        match self._definitions[var]:
            case None:
                return self.unknown()
            case LaunchVariable(tag, extent):
                if tag.startswith("blockIdx"):
                    return self._variable(tag, uniform=True)
                count = extent.value if isinstance(extent, tirx.IntImm) else None
                values = range(count) if count and tag.startswith("threadIdx") else None
                return self._variable(tag, values=values, uniform=count == 1 and self.trusting)
            case LoopVariable(loop, depth):
                step = self.make(1) if loop.step is None else self.of(loop.step)
                return self._loop(depth, self.of(loop.min), self.of(loop.extent), step)
            case value:
                bound = self.of(value)
                for variable in bound.variables:
                    if variable.depth == -1:
                        self.bound_by.setdefault(variable, var)
                return bound

    def _loop(self, depth: int, first: IndexExpr, extent: IndexExpr, step: IndexExpr) -> IndexExpr:
        """Return the variable for a loop's counter.

        Loops with the same range and depth share one variable, so their footprints compare equal.
        """
        is_constant = all(isinstance(bound.op, int) for bound in (first, extent, step)) and step.op
        values = range(first.op, first.op + extent.op, step.op) if is_constant else None
        uniform, bounds = first.uniform and step.uniform, (first, extent, step)
        return self._variable(("loop", depth), *bounds, uniform=uniform, values=values, depth=depth)

    def counter(self, variable: IndexExpr, values: range | None) -> IndexExpr:
        """Return a variable that counts the iterations of a loop from 0, given the loop's own."""
        name = "counter", variable
        return self._variable(name, uniform=True, values=values, depth=variable.depth)

    def unknown(self, uniform: bool = False) -> IndexExpr:
        """Return a new variable, which equals no other."""
        return self._variable(("unknown", len(self._made)), uniform=uniform, depth=-1)

    def _variable(
        self,
        name: Hashable,
        *bounds: IndexExpr,
        uniform: bool,
        values: Any = None,
        depth: Any = None,
    ) -> IndexExpr:
        variable = self.make(name, *bounds)
        variable.values, variable.exact = values, values is not None
        variable.uniform, variable.depth = uniform, depth
        variable.variables |= {variable}
        return variable
