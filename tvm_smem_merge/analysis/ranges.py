"""Works out the bounds and the alignment of integer expressions, whose arithmetic may wrap.

    row = T.bind(tx // 8)
    row * 64 + n * 4              a multiple of 4, with no useful bounds, as n is given at launch

TVM's own analyzer assumes that nothing wraps and looks through every cast, so proofs cannot use it.
"""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import product

from tvm import DataType, ir, tirx
from tvm.ir import Expr, Var
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr
from tvm_ffi import StructuralKey

from ..ir import effects, tree
from .indices import Definition, LaunchVariable, LoopVariable, defining_value

Bounds = tuple[int, int]
"""The least and the greatest value."""

Multiples = frozenset[tuple[Var, int]]
"""Variables, each with a power of two that it is assumed to be a multiple of."""

MAX_ALIGNMENT = 1 << 12
# Like TVM, we assume that signed arithmetic on sizes and loaded indices does not overflow. To tell
# such arithmetic from a hash, we ask whether it overflows when each unknown value is this small.
_SMALL: Bounds = 0, 64
_ANY: Bounds = -(1 << 64), 1 << 64
_ARITHMETIC = {tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.Cast, tirx.Ramp}
_ARITHMETIC |= {tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE}
_DIVISIONS = {tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod}
_MONOTONIC: dict[type, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: min,
    tirx.Max: max,
}


class Ranges:
    """Answers questions about one kernel's expressions, looking through bindings and locals."""

    def __init__(self, definitions: Mapping[int, Definition]) -> None:
        self._definitions = definitions
        self._sure, self._typical = _Intervals(definitions, None), _Intervals(definitions, _SMALL)
        self._alignments: dict[tuple[Expr, Multiples], int] = {}

    def bounds(self, expr: Expr) -> Bounds:
        """Return numbers that ``expr`` is never below or above."""
        return self._sure.bounds(expr)

    def alignment(self, expr: Expr, aligned: Multiples = frozenset()) -> int:
        """Return a power of two that divides ``expr``, if the ``aligned`` variables are so."""
        if (expr, aligned) not in self._alignments:
            self._alignments[expr, aligned] = min(self._alignment(expr, aligned), MAX_ALIGNMENT)
        return self._alignments[expr, aligned]

    def _alignment(self, expr: Expr, aligned: Multiples) -> int:
        """Apply the rules that hold for the low bits, which wrapping does not change."""

        def of(part: Expr) -> int:
            return self.alignment(part, aligned)

        if (value := defining_value(expr, self._definitions)) is not None:
            return of(value)
        match expr:
            case tirx.IntImm():
                return expr.value & -expr.value or MAX_ALIGNMENT
            case ir.Var():
                return dict(aligned).get(expr, 1)
            case tirx.Cast() if _is_integer(expr.value.ty.dtype) and _is_integer(expr.ty.dtype):
                return of(expr.value)
            case tirx.Mul():
                return of(expr.a) * of(expr.b)
            case tirx.BitwiseAnd():
                return max(of(expr.a), of(expr.b))
            case tirx.LShift():
                return of(expr.a) << max(0, min(self.bounds(expr.b)[0], 31))
            case tirx.FloorDiv() | tirx.Div() | tirx.RShift() if isinstance(expr.b, tirx.IntImm):
                divisor = 1 << expr.b.value % 64 if type(expr) is tirx.RShift else expr.b.value
                return of(expr.a) // divisor if divisor > 0 and of(expr.a) % divisor == 0 else 1
            case tirx.Add() | tirx.Sub() | tirx.FloorMod() | tirx.Mod() | tirx.Min() | tirx.Max():
                return min(of(expr.a), of(expr.b))
            case tirx.BitwiseOr() | tirx.BitwiseXor():
                return min(of(expr.a), of(expr.b))
        return min(map(of, _alternatives(expr)), default=1)

    def is_exact(self, node: ir.Node | Sequence[ir.Node], variables: Collection[Expr]) -> bool:
        """Return whether TVM's simplifier is right about all arithmetic on ``variables``.

        Only then may other expressions be substituted for them. The simplifier does not see past a
        load, so arithmetic on a loaded value does not count, wherever the load's index comes from.
        """
        parts = dict.fromkeys(tree.find_all(node, Expr))
        suspects = (expr for expr in parts if type(expr) in _ARITHMETIC and self._misleads(expr))
        inputs = [operand for expr in suspects for operand in tree.operands(expr)]
        # TVM stops at a division by a constant zero, even under a condition that rules it out.
        divisors = (tree.operands(expr)[1] for expr in parts if type(expr) in _DIVISIONS)
        inputs += filter(self._may_fold_to_zero, divisors)
        dependent = _dependents(node, variables) if inputs else set()
        return not any(_depends(expr, dependent) for expr in inputs)

    def can_be_constants(
        self, node: ir.Node | Sequence[ir.Node], variables: Collection[Expr]
    ) -> bool:
        """Return whether the code computes the same with constants in place of ``variables``.

        The simplifier would also fold ``x * 0.0``, and cancel ``c[i] - c[0]`` where ``i`` is 0.
        """
        dependent = _dependents(node, variables)

        def may_fold(operation: Expr) -> bool:
            loads = [*dict.fromkeys(map(StructuralKey, tree.find_all(operation, ir.TensorLoad)))]
            counts = Counter(load.key.source for load in loads)
            rivals = [load.key for load in loads if counts[load.key.source] > 1]
            return _depends(operation, dependent) or not dependent.isdisjoint(
                tree.find_all(rivals, Var)
            )

        operations = (e for e in tree.find_all(node, Expr) if isinstance(e, BinaryOpExpr | CmpExpr))
        on_floats = (each for each in operations if _is_float(each.a.ty.dtype))
        return self.is_exact(node, variables) and not any(map(may_fold, on_floats))

    def _may_fold_to_zero(self, expr: Expr) -> bool:
        is_function = isinstance(expr, ir.Call) and not _alternatives(expr)  # such as pow
        return not is_function and self.bounds(expr)[0] <= 0 <= self.bounds(expr)[1]

    def _misleads(self, expr: Expr) -> bool:
        """Return whether one operation wraps or rounds where the simplifier assumes it does not."""
        kind = type(expr)
        is_comparison = isinstance(expr, CmpExpr)
        dtype = (expr.a if isinstance(expr, CmpExpr) else expr).ty.dtype
        if _is_float(dtype):
            # Once such an operation has constant operands, TVM rounds it and does not reassociate.
            may_round = is_comparison or kind in (tirx.Add, tirx.Sub)
            return may_round and not tree.find_all(expr, ir.TensorLoad)
        if is_comparison or (
            kind is not tirx.Cast and is_signed_word(dtype) and not _may_overflow(expr)
        ):
            return False
        operand_types = [operand.ty.dtype for operand in tree.operands(expr)]
        if any(map(_is_float, operand_types)):
            return True
        is_signed = all(map(is_signed_word, [dtype, *operand_types]))
        if is_signed and not _may_overflow(expr):
            return False
        least, most = (self._typical if is_signed else self._sure).unwrapped(expr)
        return _is_integer(dtype) and (least < _limits(dtype)[0] or most > _limits(dtype)[1])


def _dependents(node: ir.Node | Sequence[ir.Node], variables: Collection[Expr]) -> set[Expr]:
    """Return some variables, with the bindings of them that the simplifier inlines."""
    dependent: set[Expr] = set(variables)
    for bind in tree.find_all(node, tirx.Bind):
        uses = tree.find_all(bind.value, Var)
        if not dependent.isdisjoint(uses) and not any(map(tree.is_buffer, uses)):
            dependent.add(bind.var)
    return dependent


def _depends(expr: Expr, variables: Collection[Expr]) -> bool:
    """Return whether an expression uses some variables, other than in the index of a load."""
    if isinstance(expr, ir.TensorLoad):
        return expr in variables
    return expr in variables or any(_depends(each, variables) for each in tree.operands(expr))


class _Intervals:
    """Does interval arithmetic. An unknown value has the bounds ``unknown``, or else its type's."""

    def __init__(self, definitions: Mapping[int, Definition], unknown: Bounds | None) -> None:
        self._definitions, self._unknown = definitions, unknown
        self._known: dict[Expr, Bounds] = {}

    def bounds(self, expr: Expr) -> Bounds:
        """Return the bounds of the value, which are those of its type if it may wrap."""
        if expr not in self._known:
            (least, most), limits = self.unwrapped(expr), _limits(expr.ty.dtype)
            fits = limits[0] <= least and most <= limits[1]
            self._known[expr] = (least, most) if fits else limits
        return self._known[expr]

    def unwrapped(self, expr: Expr) -> Bounds:
        """Return the bounds that the outermost operation would have if it could not wrap."""
        if (value := defining_value(expr, self._definitions)) is not None:
            return self.bounds(value)
        match expr:
            case _ if not _is_integer(expr.ty.dtype):
                return _limits(expr.ty.dtype)
            case tirx.IntImm():
                return expr.value, expr.value
            case ir.Var():
                return self._of_variable(expr)
            case tirx.Cast() if _is_float(expr.value.ty.dtype):
                return self._unknown or _limits(expr.ty.dtype)
            case tirx.Cast() | tirx.Broadcast():
                return self.bounds(expr.value)
            case tirx.Ramp():
                (least, most), steps = self.bounds(expr.base), self.bounds(expr.stride)
                last = expr.ty.dtype.lanes - 1
                return least + min(0, steps[0] * last), most + max(0, steps[1] * last)
            case BinaryOpExpr():
                bounds = _of_binary(type(expr), self.bounds(expr.a), self.bounds(expr.b))
                return bounds or _limits(expr.ty.dtype)
        ends = [end for arm in _alternatives(expr) for end in self.bounds(arm)]
        return (min(ends), max(ends)) if ends else self._unknown or _limits(expr.ty.dtype)

    def _of_variable(self, var: Var) -> Bounds:
        match self._definitions.get(tree.key(var)):
            case LaunchVariable(_, extent):
                return 0, max(0, self.bounds(extent)[1] - 1)
            case LoopVariable(loop, _):
                least, most = self.bounds(loop.min)
                return least, most + max(0, self.bounds(loop.extent)[1] - 1)
        return self._unknown or _limits(var.ty.dtype)


def _may_overflow(expr: Expr) -> bool:
    """Return whether a signed operation can overflow on small operands, as a quick first test."""
    if isinstance(expr, tirx.Add | tirx.Sub):
        constants = (side for side in (expr.a, expr.b) if isinstance(side, tirx.IntImm))
        return any(abs(constant.value) >= 1 << 24 for constant in constants)
    if isinstance(expr, tirx.Cast):
        return expr.ty.dtype.bits < expr.value.ty.dtype.bits
    return isinstance(expr, tirx.Mul | tirx.LShift | tirx.Ramp)


def _of_binary(kind: type, a: Bounds, b: Bounds) -> Bounds | None:
    """Return the bounds of an operation's result, or None if it may be any value of its type."""

    def at_corners(function: Callable[[int, int], int]) -> Bounds:
        values = [function(left, right) for left, right in product(a, b)]
        return min(values), max(values)

    if kind in _MONOTONIC:
        return at_corners(_MONOTONIC[kind])
    if kind in (tirx.LShift, tirx.RShift) and 0 <= b[0] <= b[1] < 64:
        return at_corners(operator.lshift if kind is tirx.LShift else operator.rshift)
    if kind is tirx.LShift:
        return _ANY
    if b[0] > 0 and (kind is tirx.FloorDiv or (kind is tirx.Div and a[0] >= 0)):
        return at_corners(operator.floordiv)
    if b[0] > 0 and (kind is tirx.FloorMod or (kind is tirx.Mod and a[0] >= 0)):
        return 0, (min(a[1], b[1] - 1) if a[0] >= 0 else b[1] - 1)
    if kind is tirx.BitwiseAnd and max(a[0], b[0]) >= 0:
        return 0, min(most for least, most in (a, b) if least >= 0)
    if kind in (tirx.BitwiseOr, tirx.BitwiseXor) and min(a[0], b[0]) >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return None


def _alternatives(expr: Expr) -> list[Expr]:
    """Return the two arms of a selection, and nothing for any other expression."""
    if isinstance(expr, tirx.Select):
        return [expr.true_value, expr.false_value]
    if isinstance(expr, ir.Call) and effects.name_of(expr) == "prim.if_then_else":
        return [expr.args[1], expr.args[2]]
    return []


@cache
def is_signed_word(dtype: DataType) -> bool:
    """Return whether a type's lanes are int32 or int64, the types of index arithmetic."""
    return str(dtype.with_lanes(1)) in ("int32", "int64")


@cache
def _is_float(dtype: DataType) -> bool:
    return "float" in str(dtype)


@cache
def _is_integer(dtype: DataType) -> bool:
    return str(dtype).startswith(("int", "uint"))


@cache
def _limits(dtype: DataType) -> Bounds:
    if str(dtype).startswith("bool"):
        return 0, 1
    if str(dtype).startswith("uint"):
        return 0, (1 << dtype.bits) - 1
    half = 1 << dtype.bits - 1
    return (-half, half - 1) if _is_integer(dtype) else _ANY
