"""Evaluates real index expressions for a block's threads, on a sample of its loops' trips.

What is not known at build time gets a stand-in, so these values are for counting, not for proofs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx

from .accesses import Access, Survey
from .facts import Axis
from .formulas import Formula, Formulas
from .outline import Definition
from .tree import Expr, key

TYPICAL_PARAMETER, TYPICAL_TRIPS = 1024, 8
# Fewer trips are sampled in a kernel with many accesses or threads.
POINTS, FEWEST_TRIPS, MOST_TRIPS = 1 << 17, 4, 64


def _scattered(index: Any, _: Any) -> Any:
    return (np.asarray(index, np.int64) * 2654435761 >> 7) % 1021


class _Guesses(Formulas):
    """A load from memory is scattered by its index. A thread's own value is the same for all."""

    def of(self, expr: Expr) -> Formula:
        if isinstance(expr, ir.TensorLoad) and expr.source.ty.storage_scope != "local":
            return self.make(_scattered, self.of(expr.indices[0]), self.unknown())
        return self.unknown() if isinstance(expr, tirx.FloatImm) else super().of(expr)

    def _typed(self, expr: Expr, value: Formula) -> Formula:
        return value


def _stand_in(variable: Formula) -> int:
    return TYPICAL_PARAMETER if variable.op[0] == "parameter" else 0


def guessed_on_grid(expr: Expr, axes: Sequence[Axis], definitions: Mapping[int, Definition]) -> Any:
    """Return the value at every point of ``axes``, with other loops on their first trip."""
    free = {key(axis.variable) for axis in axes}
    guesses = _Guesses({name: value for name, value in definitions.items() if name not in free})
    formula, shape = guesses.of(expr), [axis.extent for axis in axes]
    known: dict[Formula, Any] = {variable: _stand_in(variable) for variable in formula.variables}
    variables = (guesses.of(axis.variable) for axis in axes)
    known.update(zip(variables, np.ix_(*map(np.arange, shape)), strict=True))
    with np.errstate(all="ignore"):
        return np.broadcast_to(formula.evaluate(known), shape)


class Sampler:
    """Values have a row for each sampled trip, and a column for each thread."""

    def __init__(self, survey: Survey) -> None:
        extents = [int(survey.outline.extents.get(f"threadIdx.{axis}", 1)) for axis in "zyx"]
        self.threads = math.prod(extents)
        ids = np.unravel_index(np.arange(self.threads), extents)
        self._ids = {f"threadIdx.{axis}": each for axis, each in zip("zyx", ids, strict=True)}
        affordable = max(1, POINTS // (self.threads * max(len(survey.accesses), 1)))
        self.trips = min(max(1 << affordable.bit_length() - 1, FEWEST_TRIPS), MOST_TRIPS)
        self._guesses = _Guesses(survey.outline.definitions)
        self._known: dict[Formula, Any] = {}

    def values(self, expr: Expr) -> Any:
        formula = self._guesses.of(expr)
        for variable in formula.variables - self._known.keys():
            self._known[variable] = self._sample(variable)
        with np.errstate(all="ignore"):
            return np.broadcast_to(formula.evaluate(self._known), (self.trips, self.threads))

    def _sample(self, variable: Formula) -> Any:
        if variable.op in self._ids:
            return self._ids[variable.op]
        if variable.op[0] != "loop":
            return _stand_in(variable)
        trips, rng = variable.values or range(TYPICAL_TRIPS), np.random.default_rng(variable.depth)
        picked = np.resize(rng.permutation(min(len(trips), 1024)), self.trips)
        return trips.start + trips.step * rng.permutation(picked)[:, None]

    def active(self, access: Access) -> Any:
        """A guard that is not known at build time is taken to hold."""
        active = np.broadcast_to(
            np.arange(self.threads) % 32 < access.lanes, (self.trips, self.threads)
        )
        for guard in access.scope.guards:
            if self._guesses.of(guard).exact:
                active = np.logical_and(active, self.values(guard))
        return active

    def weight(self, access: Access) -> float:
        """Return how many of the access's trips each sampled one stands for."""
        counts = (
            self._guesses.of(loop.loop_var).values if isinstance(loop, tirx.For) else None
            for _, loop in access.scope.loops
        )
        return math.prod(TYPICAL_TRIPS if c is None else len(c) for c in counts) / self.trips
