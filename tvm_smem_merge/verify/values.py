"""Evaluates expressions on demand, for all threads at once, with samples for unknown values.

An array's last axis is the threads, and the one before it a vector's lanes. Each further axis is
the counter of a loop that has no barrier.
"""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr

from ..ir import effects, tree
from ..ir.tree import key
from .program import Term

PARAMETER = 499
"""The sample for a parameter. It is large enough for a pipeline to reach its steady state."""
_MAX_THREADS = 1024
OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Div: lambda a, b: (a - np.fmod(a, b)) // b,
    tirx.Mod: np.fmod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.Or: np.logical_or,
}


class Value(NamedTuple):
    """What an expression gives in each thread.

    ``is_sample`` says, for all threads or for each, that another input could give another value.
    ``varies`` says that another iteration of a loop with barriers could.
    """

    data: Any
    is_sample: Any = False
    varies: bool = False


def combined(function: Callable[..., Any], *values: Value) -> Value:
    """Apply a function to the data of some values."""
    is_sample, varies = False, False
    for value in values:
        is_sample, varies = is_sample | value.is_sample, varies or value.varies
    return Value(function(*[value.data for value in values]), is_sample, varies)


class Lazy:
    """A value that is computed when it is first needed."""

    __slots__ = ("_compute", "_value")

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute: Callable[[], Value] | None = compute

    def __call__(self) -> Value:
        if self._compute:
            self._value, self._compute = self._compute(), None
        return self._value


class Variables:
    """Every value that each variable has had, so that an expression can be evaluated later on.

    ``time`` counts the assignments so far. ``threads`` gives the tag of each thread index by its
    key, and ``extents`` the extent of each tag.
    """

    def __init__(self, threads: Mapping[int, str], extents: Mapping[str, Expr], warp: int) -> None:
        self.time, self.warp = 0, warp
        self._history: dict[int, tuple[list[int], list[Callable[[], Value] | None]]] = {}
        shape = {"threadIdx.x": 1, "threadIdx.y": 1, "threadIdx.z": 1}
        for tag in extents.keys() & shape.keys():
            shape[tag] = max(1, min(self.number(extents[tag]), _MAX_THREADS))
        self.size, stride = min(math.prod(shape.values()), _MAX_THREADS), 1
        indices = {}
        for tag, extent in shape.items():
            indices[tag], stride = Lazy(partial(self._index, stride, extent)), stride * extent
        for name, tag in threads.items():
            self.assign(name, indices.get(tag, _first_block))

    @cached_property
    def ranks(self) -> Any:
        """Each thread's number in the block."""
        return np.arange(self.size, dtype=np.int32)

    def _index(self, stride: int, extent: int) -> Value:
        return Value(self.ranks // stride % extent)

    def number(self, value: int | Expr) -> int:
        """Return a value that is known at launch."""
        if type(value) is tirx.IntImm:
            return value.value
        return value if isinstance(value, int) else int(self.of(value, 0, {}).data)

    def assign(self, name: int, value: Callable[[], Value] | None) -> None:
        times, values = self._history.setdefault(name, ([], []))
        times.append(self.time)
        values.append(value)
        self.time += 1

    def lookup(self, name: int, time: int) -> Callable[[], Value] | None:
        """Return what gives a variable's value at some time, or None if it had none."""
        times, values = self._history.get(name) or ((), ())
        position = bisect_left(times, time)
        return values[position - 1] if position else None

    def assigned_since(self, names: Iterable[int], time: int) -> list[int]:
        """Return those of some variables that have been assigned since some time."""
        return [n for n in names if n in self._history and self._history[n][0][-1] >= time]

    def later(self, term: Term) -> Lazy:
        """Return what gives the value that a term has now."""
        time = self.time
        return Lazy(lambda: self.of(term.expr, time, term.constant_parts))

    def of(self, expr: Any, time: int, constant_parts: dict[int, Value]) -> Value:
        """Return the value of an expression at some time."""
        if (value := constant_parts.get(name := key(expr))) is None:
            value = self._compute(expr, time, constant_parts)
            if not value.varies:
                constant_parts[name] = value
        return value

    def _compute(self, expr: Any, time: int, parts: dict[int, Value]) -> Value:
        kind = type(expr)
        if operation := OPERATIONS.get(kind):
            a, b = self.of(expr.a, time, parts), self.of(expr.b, time, parts)
            return Value(operation(a.data, b.data), a.is_sample | b.is_sample, a.varies or b.varies)
        if kind is tirx.IntImm:
            return Value(numpy_type(tree.dtype_of(expr))(expr.value))
        name = key(expr) if kind is ir.Var else key(expr.source) if kind is ir.TensorLoad else None
        if name and (known := self.lookup(name, time)):
            return known()
        return self._other(expr, lambda part: self.of(part, time, parts))

    def _other(self, expr: Any, of: Callable[[Expr], Value]) -> Value:
        if not isinstance(expr.ty, ir.PrimType):
            return Value(np.int64(0), is_sample=True)
        dtype = numpy_type(tree.dtype_of(expr))
        match expr:
            case ir.Var():
                return Value(np.int64(PARAMETER).astype(dtype), is_sample=True)
            case ir.TensorLoad():
                return _loaded(of(expr.indices[0]), dtype)
            case tirx.FloatImm():
                return Value(dtype(expr.value), is_sample=True)
            case tirx.Cast():
                return combined(lambda data: data.astype(dtype), of(expr.value))
            case tirx.And():
                return both(of(expr.a), of(expr.b))
            case tirx.Not():
                return combined(np.logical_not, of(expr.a))
            case tirx.BitwiseNot():
                return combined(np.invert, of(expr.a))
            case tirx.Select():
                return combined(
                    np.where, *map(of, (expr.condition, expr.true_value, expr.false_value))
                )
            case tirx.Broadcast():
                return of(expr.value)
            case tirx.Ramp():
                lanes = np.arange(tree.dtype_of(expr).lanes, dtype=dtype)[:, None]
                return combined(
                    lambda base, step: base + step * lanes, of(expr.base), of(expr.stride)
                )
            case tirx.Shuffle() if len(expr.vectors) == len(expr.indices) == 1:
                return combined(_lane, of(expr.vectors[0]), of(expr.indices[0]))
            case ir.Call():
                return self._call(effects.name_of(expr), tree.elements(expr.args), dtype, of)
        return Value(dtype(dtype is np.bool_), is_sample=True)

    def _call(self, name: str, args: list[Any], dtype: Any, of: Callable[[Expr], Value]) -> Value:
        if name == "prim.if_then_else":
            return combined(np.where, *map(of, args))
        if name == "prim.likely":
            return of(args[0])
        if name == effects.THREAD_INVARIANT:
            # The author may vouch for a loaded value, of which the samples know nothing.
            value = of(args[0])
            is_vouched_for = np.any(value.is_sample) and dtype is np.bool_ and np.ndim(value.data)
            return value._replace(data=value.data[..., :1]) if is_vouched_for else value
        if (
            name == "tirx.tvm_warp_shuffle"
            and np.shape((value := of(args[1])).data) == self.ranks.shape
        ):
            is_warp_uniform = (value.data == value.data[self.ranks // self.warp * self.warp]).all()
            return value if is_warp_uniform else value._replace(is_sample=True)
        return Value(dtype(dtype is np.bool_), is_sample=True)


def both(a: Value, b: Value) -> Value:
    """Return the conjunction of two conditions. It is certain wherever one is certainly false."""
    data, varies = np.logical_and(a.data, b.data), a.varies or b.varies
    if a.is_sample is False and b.is_sample is False:
        return Value(data, False, varies)
    may_hold = np.logical_or(a.data, a.is_sample) & np.logical_or(b.data, b.is_sample)
    return Value(data, may_hold & (a.is_sample | b.is_sample), varies)


def _first_block() -> Value:
    return Value(np.int32(0), is_sample=True)


def _loaded(index: Value, dtype: Any) -> Value:
    """Return samples for a load, which agree where the indices do.

    Integers grow with the index, as the offsets of a ragged tensor do.
    """
    data = np.sin(index.data * 7.0) if dtype is np.float32 else (index.data + 1) * 131
    return Value((data % 2 if dtype is np.bool_ else data).astype(dtype), True, index.varies)


def _lane(data: Any, lane: int) -> Any:
    has_lanes = np.ndim(data) > 1 and data.shape[-2] > 1
    return data[..., lane : lane + 1, :] if has_lanes else data


@cache
def numpy_type(dtype: Any) -> Any:
    """Return the type in which the lanes of a value are evaluated."""
    name = str(dtype.with_lanes(1))
    if name == "bool" or ("int" in name and dtype.bits >= 8):
        return np.dtype(name).type
    return np.float32 if "float" in name else np.int32
