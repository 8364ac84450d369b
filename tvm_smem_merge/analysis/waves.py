"""What the lanes of a wave have in common: AMD's direct loads name one place for them all.

    a[k * 256 + tx] = A[Ids[k], tx]

With waves of 64, the lanes of each land side by side, from a multiple of 64 on.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tvm import ir
from tvm.ir import Expr

from ..ir import tree
from .indices import Grid, IndexExpr
from .outline import Access
from .proofs import MAX_POINTS, Axis
from .sums import Sums

# Another lane's indices are written out in each use, and TVM's simplifier is slow on long ones.
MAX_PERMUTED_NODES = 2_000


class Span(NamedTuple):
    """The ``size`` bytes that a wave fills at once, which start on a multiple of ``alignment``.

    If it ``may_permute``, the whole wave runs the copy, and any lane can do another's part.
    """

    size: int
    alignment: int
    may_permute: bool


def rank(threads: Sequence[Axis]) -> Expr:
    """Return a thread's number in its block, given its indices with the fastest last."""
    number = tree.ZERO
    for variable, extent in threads:
        number = number * extent + tree.cast(variable, "int32")
    return number


class Waves:
    """Waves are of ``size`` threads with consecutive numbers. What is not proved is denied."""

    def __init__(self, sums: Sums, threads: Sequence[Axis], size: int) -> None:
        self.sums, self.prover, self.threads, self.size = sums, sums.prover, threads, size
        self.ranks = np.arange(math.prod(axis.extent for axis in threads))
        ids = np.unravel_index(self.ranks, [axis.extent for axis in threads] or [1])
        self.ids = {
            self.prover.indices.of(a.variable): i for a, i in zip(threads, ids, strict=False)
        }
        self.agrees = cache(self._agrees)

    def span(self, own: Access, index: Expr, width: int, sources: Sequence[Expr]) -> Span | str:
        """Return what a wave fills, if each lane of a store takes ``width`` bytes at ``index``.

        ``sources`` are all else that the copy evaluates.
        """
        conditions = [self.prover.indices.of(each) for each, _ in own.scope.conditions]
        bounds = [b for _, loop in own.scope.loops for b in self._bounds(loop)]
        is_whole = all(map(self.agrees, [*bounds, *conditions]))
        is_whole &= not any(item.jump for item in self.prover.outline.body.walk())
        first = self._first_lanes(index, width // own.unit)
        if first is None or (not is_whole and first[1] < 0):
            return "its lanes cannot be proved to land side by side"
        may_permute = (
            is_whole and len(self.ranks) % self.size == 0 and all(map(self._is_free, sources))
        )
        size, uses = (
            len(tree.find_all(self.prover.inlined(e), k))
            for e, k in ((index, Expr), ([*sources], ir.Var))
        )
        return Span(
            self.size * width,
            first[0] * own.unit,
            may_permute and size * uses <= MAX_PERMUTED_NODES,
        )

    def _bounds(self, loop: Any) -> list[IndexExpr]:
        parts = (getattr(loop, name, None) for name in ("min", "extent", "step", "condition"))
        return [self.prover.indices.of(each) for each in parts if each is not None]

    def _first_lanes(self, index: Expr, step: int) -> tuple[int, int] | None:
        """Return a divisor of every wave's first index, and the least that it can be."""
        total = self.sums.of(index)
        exact = [term for term in total.terms if term.identity.exact]
        rest = [term for term in total.terms if not term.identity.exact]
        values = self._values([self.prover.indices.of(term.value) for term in exact])
        if values is None or not all(self.agrees(term.identity) for term in rest):
            return None
        firsts = total.constant - self.ranks % self.size * step
        for term, value in zip(exact, values, strict=True):
            firsts = firsts + term.factor * value.astype(np.int64)
        if not self._is_same_in_waves(firsts):
            return None
        divisor = math.gcd(int(np.gcd.reduce(firsts, None)), 1 << 12, *(t.factor for t in rest))
        ends = (min(term.factor * term.least, term.factor * term.most) for term in rest)
        return divisor, int(firsts.min()) + sum(ends)

    def _agrees(self, expr: IndexExpr) -> bool:
        """Return whether the lanes of a wave that evaluate it together get one value."""
        if expr.uniform:
            return True
        if not expr.exact:  # a loop's variable has its bounds for arguments
            return bool(expr.args) and all(map(self.agrees, expr.args))
        values = self._values([expr])
        return values is not None and self._is_same_in_waves(values[0])

    def _values(self, exprs: Sequence[IndexExpr]) -> list[Any] | None:
        """The last axis is the threads', and the others are those of loops."""
        loops = {v: v.values or range(0) for e in exprs for v in e.variables if v not in self.ids}
        if not 0 < math.prod(map(len, loops.values())) * len(self.ranks) <= MAX_POINTS:
            return None
        last = self.prover.indices.lane("rank", len(self.ranks))
        grid = Grid({**loops, last: range(len(self.ranks))}, self.ids.items())
        return [np.broadcast_to(grid.at(each), grid.shape) for each in exprs]

    def _is_same_in_waves(self, values: Any) -> bool:
        return bool((values == values[..., self.ranks // self.size * self.size]).all())

    def _is_free(self, expr: Expr) -> bool:
        """Return whether one lane can work out another's value, from that lane's indices."""
        expr, own = self.prover.inlined(expr), {axis.variable for axis in self.threads}
        others = (v for v in tree.find_all(expr, ir.Var) if v not in own and not tree.is_buffer(v))
        is_shared = all(self.agrees(self.prover.indices.of(var)) for var in others)
        return is_shared and self.prover.is_invariant(expr)
