"""Indices as sums of bounded terms, so that a new layout can move each term by itself.

row = T.bind(tx // 8 + 16)
a[row * 64 + i * 8 + 3]        64 times (tx // 8), 8 times i, and 1,027
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr

from ..ir import tree
from .indices import IndexExpr
from .proofs import IndexProver

# Terms up to this size are added up with no fear of overflow.
_LARGEST_TERM = 1 << 24


class Term(NamedTuple):
    """``factor`` times an int32 ``value``, which lies from ``least`` to ``most``."""

    factor: int
    value: Expr
    identity: IndexExpr
    least: int
    most: int


class Sum(NamedTuple):
    """Terms and a constant."""

    terms: tuple[Term, ...] = ()
    constant: int = 0

    def multiples(self, step: int) -> tuple[Sum, Sum]:
        """Return the part that is plainly a multiple of ``step``, and the rest."""
        whole = tuple(term for term in self.terms if term.factor % step == 0)
        rest = tuple(term for term in self.terms if term.factor % step)
        return Sum(whole, self.constant // step * step), Sum(rest, self.constant % step)

    def scaled(self, times: int, over: int = 1) -> Sum:
        """``over`` must divide every factor, and the constant."""
        terms = tuple(term._replace(factor=term.factor // over * times) for term in self.terms)
        return Sum(terms, self.constant // over * times)

    def is_below(self, limit: int) -> bool:
        """Return whether it is always at least zero, and less than ``limit``."""
        ends = [(term.factor * term.least, term.factor * term.most) for term in self.terms]
        least, most = (self.constant + sum(map(end, ends)) for end in (min, max))
        return least >= 0 and most < limit

    def expr(self, start: Expr = tree.ZERO) -> Expr:
        """Return ``start`` plus the sum. The constant comes last, where it becomes an immediate."""
        return sum((term.value * term.factor for term in self.terms), start) + self.constant


class Sums:
    """Takes one kernel's indices apart."""

    def __init__(self, prover: IndexProver) -> None:
        self.prover = prover
        self._found: dict[Expr, Sum] = {}

    def of(self, index: Expr) -> Sum:
        """An index whose terms cannot be bounded stays in one piece."""
        total = self._sum(index)
        ends = (term.factor * end for term in total.terms for end in (term.least, term.most))
        is_bounded = max(map(abs, (total.constant, *ends))) <= _LARGEST_TERM
        return total if is_bounded else self._whole(index)

    def _sum(self, expr: Expr) -> Sum:
        if expr not in self._found:
            self._found[expr] = self._taken_apart(expr)
        return self._found[expr]

    def _taken_apart(self, expr: Expr) -> Sum:
        match expr:
            case tirx.IntImm():
                return Sum((), expr.value)
            case _ if not _is_signed_word(expr):
                pass
            case tirx.Add():
                return _total([self._sum(expr.a), self._sum(expr.b)])
            case tirx.Sub():
                return _total([self._sum(expr.a), self._sum(expr.b).scaled(-1)])
            case tirx.Mul(b=tirx.IntImm() as factor):
                return self._sum(expr.a).scaled(factor.value)
            case tirx.Cast() if _is_signed_word(expr.value):
                return self._sum(expr.value)
            case ir.Var() if isinstance(value := self.prover.definitions.get(tree.key(expr)), Expr):
                if self.prover.indices.of(expr).exact:
                    return self._sum(value)
        return self._whole(expr)

    def _whole(self, expr: Expr) -> Sum:
        step, (least, most) = self.prover.alignment(expr), self.prover.bounds(expr)
        value, identity = tree.cast(expr, "int32") // step, self.prover.indices.of(expr)
        return Sum((Term(step, value, identity, least // step, most // step),))


def _is_signed_word(expr: Expr) -> bool:
    return str(expr.ty.dtype) in ("int32", "int64")


def _total(sums: Iterable[Sum]) -> Sum:
    terms, constant = dict[IndexExpr, Term](), 0
    for each in sums:
        constant += each.constant
        for term in each.terms:
            earlier = terms[term.identity].factor if term.identity in terms else 0
            terms[term.identity] = term._replace(factor=earlier + term.factor)
    return Sum(tuple(terms.values()), constant)
