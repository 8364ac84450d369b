"""Bounds, alignments and affine forms agree with numpy, on integer expressions that wrap."""

import operator
from typing import Any, NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import ir, tirx

from tvm_smem_merge.analysis.affine import AffineAnalysis
from tvm_smem_merge.analysis.indices import IndexExprs, LaunchVariable
from tvm_smem_merge.analysis.ranges import Ranges
from tvm_smem_merge.ir.tree import key

WORDS = ["int32", "uint32", "int64"]
TYPES = [*WORDS, "int8", "uint8", "int16"]
TX, N = (ir.Var(name, ir.PrimType("int32")) for name in ("tx", "n"))
# Each thread is paired with each value of n, which is given at launch and is a multiple of 4.
N_VALUES = np.array([0, 4, -4, 12, 1000, -(2**31), 2**31 - 4], "int32")
VALUES = {TX: np.tile(np.arange(64, dtype="int32"), len(N_VALUES)), N: np.repeat(N_VALUES, 64)}
CONSTANTS = [0, 1, 2, 3, 4, 8, 12, 64, 255, 4096, 2**24, 2**30, 1664525000, 2246822519, -1, -4, -7]
TOTAL = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
}
DIVISIONS = {
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Div: lambda a, b: (a - np.fmod(a, b)) // b,
    tirx.Mod: np.fmod,
}
SHIFTS = {tirx.LShift: np.left_shift, tirx.RShift: np.right_shift}


class NodeValues:
    """Holds numpy's values for each node. A dict would confuse equal constants of two types."""

    def __init__(self):
        self._pairs = {key(variable): (variable, values) for variable, values in VALUES.items()}

    def __getitem__(self, expr):
        return self._pairs[key(expr)][1]

    def __setitem__(self, expr, values):
        self._pairs[key(expr)] = expr, values

    def items(self):
        return self._pairs.values()


class Sample(NamedTuple):
    """An expression, numpy's values for each of its nodes, and the definitions of its variables."""

    expr: Any
    values: NodeValues
    definitions: dict

    def __repr__(self):
        bindings = [value for value in self.definitions.values() if isinstance(value, ir.Expr)]
        return f"{self.expr}, with the bindings {bindings}"


class _Builder:
    """Draws an expression, and works out each node in numpy as it goes."""

    def __init__(self, draw):
        self.draw, self.values = draw, NodeValues()
        self.definitions = {key(TX): LaunchVariable("threadIdx.x", tirx.const(64, "int32"))}

    def pick(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def noted(self, expr, values):
        assert str(values.dtype) == str(expr.ty.dtype)
        self.values[expr] = values
        return expr

    def constant(self, dtype, choices=CONSTANTS):
        limits = np.iinfo(dtype)
        value = self.pick(each for each in choices if limits.min <= each <= limits.max)
        return self.noted(tirx.const(value, dtype), np.full(len(VALUES[TX]), value, dtype))

    def cast(self, expr, dtype):
        if str(expr.ty.dtype) == dtype:
            return expr
        return self.noted(tirx.Cast(dtype, expr), self.values[expr].astype(dtype))

    def binary(self, table, a, b, kind=None):
        kind = kind or self.pick(table)
        return self.noted(kind(a, b), table[kind](self.values[a], self.values[b]))

    def expression(self, dtype, depth):
        """Return an expression. No divisor is 0 or -1, and no shift is as long as its type."""
        if depth == 0:
            leaf = self.pick([TX, N, TX, None])
            return self.constant(dtype) if leaf is None else self.cast(leaf, dtype)

        def operand(dtype=dtype):
            return self.expression(dtype, self.pick(reversed(range(depth))))

        match self.pick(["total", "scale", "sum", "divide", "shift", "cast", "select", "bind"]):
            case "total":
                return self.binary(TOTAL, operand(), operand())
            case "scale":
                return self.binary(TOTAL, operand(), self.constant(dtype), tirx.Mul)
            case "sum":
                return self.binary(TOTAL, operand(), operand(), self.pick([tirx.Add, tirx.Sub]))
            case "divide":
                divisor = self.constant(dtype, [1, 2, 3, 4, 12, 64, 2**30, -4, -7])
                if self.draw(st.booleans()):
                    low = self.binary(TOTAL, operand(), self.constant(dtype, [63]), tirx.BitwiseAnd)
                    divisor = self.binary(TOTAL, low, self.constant(dtype, [1, 4]), tirx.Add)
                return self.binary(DIVISIONS, operand(), divisor)
            case "shift":
                count = self.constant(dtype, [1, 2, 5, 28, 31])
                if self.draw(st.booleans()):
                    count = self.binary(TOTAL, operand(), count, tirx.BitwiseAnd)
                if self.draw(st.booleans()):  # the same count, but intervals cannot bound it
                    noise = operand()
                    count = self.binary(TOTAL, count, noise, tirx.BitwiseXor)
                    count = self.binary(TOTAL, count, noise, tirx.BitwiseXor)
                return self.binary(SHIFTS, operand(), count)
            case "cast":
                return self.cast(self.cast(operand(self.pick(WORDS)), self.pick(TYPES)), dtype)
            case "select":
                a, b = operand(), operand()
                make = self.pick([tirx.Select, tirx.if_then_else])
                chosen = np.where(VALUES[TX] < 20, self.values[a], self.values[b])
                return self.noted(make(TX < 20, a, b), chosen)
        value, variable = operand(), ir.Var("bound", ir.PrimType(dtype))
        self.definitions[key(variable)] = value
        return self.noted(variable, self.values[value])


@st.composite
def samples(draw):
    builder = _Builder(draw)
    expr = builder.expression(builder.pick(WORDS), depth=4)
    return Sample(expr, builder.values, builder.definitions)


@settings(max_examples=400)
@given(samples())
def test_every_value_is_within_its_bounds(sample):
    ranges = Ranges(sample.definitions)
    for expr, values in sample.values.items():
        least, most = ranges.bounds(expr)
        assert least <= int(values.min()) and int(values.max()) <= most, expr


@settings(max_examples=400)
@given(samples(), st.sampled_from([frozenset(), frozenset({(N, 4)})]))
def test_every_value_is_a_multiple_of_its_alignment(sample, multiples):
    ranges = Ranges(sample.definitions)
    for expr, values in sample.values.items():
        alignment = ranges.alignment(expr, multiples)
        assert alignment.bit_count() == 1 and not (values.astype("int64") % alignment).any(), expr


def _overflows(expr, values):
    """Return whether a signed sum, product or cast overflows, which an affine form ignores."""
    if str(expr.ty.dtype) not in ("int32", "int64"):
        return False
    if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
        exact = TOTAL[type(expr)](values[expr.a].astype(object), values[expr.b].astype(object))
        return (exact != values[expr]).any()
    if isinstance(expr, tirx.Cast) and str(expr.value.ty.dtype) == "int64":
        return (values[expr.value] != values[expr]).any()
    return False


@settings(max_examples=400)
@given(samples())
def test_an_affine_form_has_the_value_of_its_expression(sample):
    """Compare exactly, or in the low 32 bits where signed arithmetic overflows."""
    definitions = sample.definitions
    analysis = AffineAnalysis(definitions, IndexExprs(definitions), Ranges(definitions))
    may_differ = False
    for expr, values in sample.values.items():  # operands come before their operations
        may_differ |= _overflows(expr, sample.values)
        form = analysis.for_proofs(expr)
        total = np.full(len(values), form.constant, object)
        for term in form.terms:
            part = sample.values[term.part].astype(object)
            quotient = part // term.step
            assert not (part % term.step).any(), expr
            assert term.least <= quotient.min() and quotient.max() <= term.most, expr
            total += term.factor * quotient
        difference = total - values.astype(object)
        assert not (difference % 2**32 if may_differ else difference).any(), expr
