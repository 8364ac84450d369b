"""Writes an index as a constant plus a sum of terms, so that each term can be handled by itself.

row = T.bind(tx // 8 + 16)
a[row * 64 + i * 8 + 3]        64 times (tx // 8), 8 times i, and 1,027
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr

from ..ir import tree
from ..ir.opaque import opaque
from .indices import Definition, IndexExpr, IndexExprs, defining_value
from .ranges import Ranges, is_signed_word

# Terms up to this size can be added up in int32 with no risk of overflow.
_MAX_TERM = 1 << 24


class Term(NamedTuple):
    """``factor`` times ``part // step``. That quotient is exact, and from ``least`` to ``most``."""

    factor: int
    part: Expr
    step: int
    identity: IndexExpr
    least: int
    most: int


class Affine(NamedTuple):
    """A sum of terms and a constant."""

    terms: tuple[Term, ...] = ()
    constant: int = 0

    def multiples(self, step: int) -> tuple[Affine, Affine]:
        """Split the sum into the part whose factors are multiples of ``step``, and the rest."""
        whole = tuple(term for term in self.terms if term.factor % step == 0)
        rest = tuple(term for term in self.terms if term.factor % step)
        return Affine(whole, self.constant // step * step), Affine(rest, self.constant % step)

    def plus(self, other: Affine) -> Affine:
        """Return the sum of two sums that share no term."""
        return Affine(self.terms + other.terms, self.constant + other.constant)

    def scaled(self, times: int, over: int = 1) -> Affine:
        """Multiply the sum by a fraction. ``over`` must divide every factor, and the constant."""
        terms = tuple(term._replace(factor=term.factor // over * times) for term in self.terms)
        return Affine(terms, self.constant // over * times)

    def bounds(self) -> tuple[int, int]:
        """Return numbers that the sum is never below or above."""
        ends = [(term.factor * term.least, term.factor * term.most) for term in self.terms]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))

    def is_below(self, limit: int) -> bool:
        """Return whether the sum is always at least zero, and less than ``limit``."""
        least, most = self.bounds()
        return least >= 0 and most < limit

    def expr(self, start: Expr = tree.ZERO) -> Expr:
        """Return ``start`` plus the sum. The constant comes last, where it becomes an immediate."""
        parts = (tree.cast(term.part, "int32") // term.step * term.factor for term in self.terms)
        return sum(parts, start) + self.constant


class AffineAnalysis:
    """Takes the indices of one kernel apart."""

    def __init__(
        self, definitions: Mapping[int, Definition], indices: IndexExprs, ranges: Ranges
    ) -> None:
        self.definitions, self.indices, self.ranges = definitions, indices, ranges
        self._sums: dict[tuple[Expr, bool], Affine] = {}

    def for_proofs(self, index: Expr) -> Affine:
        """Return the index with every binding and local looked through. It must not be emitted."""
        return self._sum(index, is_emitted=False)

    def for_emission(self, index: Expr) -> Affine:
        """Return the index in terms that can be emitted in any order, in int32.

        Locals stay as they are, and an index whose terms cannot be bounded stays in one piece.
        """
        total = self._sum(index, is_emitted=True)
        ends = (term.factor * end for term in total.terms for end in (term.least, term.most))
        if max(map(abs, (total.constant, *ends))) <= _MAX_TERM:
            return total
        return self._one_term(index, is_emitted=True)

    def _sum(self, expr: Expr, is_emitted: bool) -> Affine:
        if (expr, is_emitted) not in self._sums:
            self._sums[expr, is_emitted] = self._take_apart(expr, is_emitted)
        return self._sums[expr, is_emitted]

    def _take_apart(self, expr: Expr, is_emitted: bool) -> Affine:
        def of(part: Expr) -> Affine:
            return self._sum(part, is_emitted)

        match expr:
            case tirx.IntImm():
                return Affine((), expr.value)
            case _ if not is_signed_word(expr.ty.dtype):
                return self._one_term(expr, is_emitted)
            case tirx.Add():
                return _total([of(expr.a), of(expr.b)])
            case tirx.Sub():
                return _total([of(expr.a), of(expr.b).scaled(-1)])
            case tirx.Mul(b=tirx.IntImm() as factor):
                return of(expr.a).scaled(factor.value)
            case tirx.Cast() if is_signed_word(expr.value.ty.dtype):
                return of(expr.value)
        value = defining_value(expr, self.definitions)
        if value is None or (is_emitted and not self._may_inline(expr, value)):
            return self._one_term(expr, is_emitted)
        return of(value)

    def _may_inline(self, expr: Expr, value: Expr) -> bool:
        """Return whether ``expr`` is a binding that TVM's simplifier inlines anyway."""
        is_binding = isinstance(expr, ir.Var) and not tree.find_all(value, ir.TensorLoad)
        return is_binding and self.indices.of(expr).exact

    def _one_term(self, expr: Expr, is_emitted: bool) -> Affine:
        step, (least, most) = self.ranges.alignment(expr), self.ranges.bounds(expr)
        identity = self.indices.of(expr)
        if is_emitted and not self._is_exact(expr):
            expr = opaque(tree.cast(expr, "int32"))
        return Affine((Term(step, expr, step, identity, least // step, most // step),))

    def _is_exact(self, expr: Expr) -> bool:
        """Return whether more arithmetic can be put around a term without misleading TVM."""
        variables = tree.find_all(expr, ir.Var)
        values = (defining_value(var, self.definitions) for var in variables)
        inlined = (v for v in values if v is not None and not tree.find_all(v, ir.TensorLoad))
        sources = [*variables, *tree.find_all(expr, ir.TensorLoad)]
        return self.ranges.is_exact(expr, sources) and all(map(self._is_exact, inlined))


def _total(sums: Iterable[Affine]) -> Affine:
    terms, constant = dict[IndexExpr, Term](), 0
    for addend in sums:
        constant += addend.constant
        for term in addend.terms:
            earlier = terms[term.identity].factor if term.identity in terms else 0
            terms[term.identity] = term._replace(factor=earlier + term.factor)
    return Affine(tuple(term for term in terms.values() if term.factor), constant)
