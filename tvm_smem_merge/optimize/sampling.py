"""Evaluates real index expressions for a block's threads, on a sample of its loops' trips.

What is not known at build time gets a stand-in, so these values are for counting, not for proofs.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx

from ..analysis.indices import IndexExpr, IndexExprs, in_types
from ..analysis.outline import Definition
from ..analysis.proofs import Axis
from ..analysis.survey import Access, Scope, Survey
from ..ir.tree import Expr, key

TYPICAL_PARAMETER, TYPICAL_ITERATIONS = 1024, 8
# Fewer runs of an access are sampled in a block of many threads.
POINTS, FEWEST_RUNS = 2048, 8


def _scattered(index: Any, _: Any) -> Any:
    return (np.asarray(index).astype(np.int64) * 2654435761 >> 7) % 1021


class _Guesses(IndexExprs):
    """A load from memory is scattered by its index. A thread's own value is the same for all."""

    def of(self, expr: Expr) -> IndexExpr:
        if isinstance(expr, ir.TensorLoad) and expr.source.ty.storage_scope != "local":
            return self.make(_scattered, self.of(expr.indices[0]), self.unknown())
        return self.unknown() if isinstance(expr, tirx.FloatImm) else super().of(expr)

    def _inexact(self, function: Any, dtypes: Sequence[str]) -> Any:
        return in_types(function, *["int64"] * len(dtypes))


def _is_small_constant(expr: Expr) -> bool:
    return type(expr) is tirx.IntImm and abs(expr.value) < 1 << 31


def _stand_in(variable: IndexExpr) -> int:
    return TYPICAL_PARAMETER if variable.op[0] == "parameter" else 0


def guessed_on_grid(expr: Expr, axes: Sequence[Axis], definitions: Mapping[int, Definition]) -> Any:
    """Return the value at every point of ``axes``, with other loops on their first trip."""
    free = {key(axis.variable) for axis in axes}
    guesses = _Guesses({name: value for name, value in definitions.items() if name not in free})
    formula, shape = guesses.of(expr), [axis.extent for axis in axes]
    known: dict[IndexExpr, Any] = {variable: _stand_in(variable) for variable in formula.variables}
    variables = (guesses.of(axis.variable) for axis in axes)
    known.update(zip(variables, np.ix_(*map(np.arange, shape)), strict=True))
    with np.errstate(all="ignore"):
        return np.broadcast_to(formula.evaluate(known), shape)


class Sample(NamedTuple):
    """Runs of accesses like ``access``, with a row for each run and a column for each thread.

    Each run stands for ``weight`` real ones.
    """

    access: Access
    indices: Any
    pitches: Any
    active: Any
    weight: float


class Sampler:
    def __init__(self, survey: Survey) -> None:
        extents = [int(survey.outline.extents.get(f"threadIdx.{axis}", 1)) for axis in "zyx"]
        self.threads = math.prod(extents)
        ids = np.unravel_index(np.arange(self.threads), extents)
        self._ids = {f"threadIdx.{axis}": each for axis, each in zip("zyx", ids, strict=True)}
        self._runs = 1 << max(POINTS // self.threads, FEWEST_RUNS).bit_length() - 1
        self._guesses = _Guesses(survey.outline.definitions)
        self._known: dict[IndexExpr, Any] = {}

    def samples(self, accesses: Sequence[Access]) -> Iterator[Sample]:
        """Unrolled accesses differ by a constant, and are sampled like the trips of a loop."""
        alike: dict[Any, tuple[Access, list[int]]] = {}
        for access in accesses:
            base, shift = access.index, 0
            while type(base) is tirx.Add and _is_small_constant(term := base.b):
                base, shift = base.a, shift + term.value
            shape = access.unit, access.width, access.rows, access.form, access.lanes
            pitch = self._guesses.of(access.pitch) if access.rows > 1 else None
            kind = self._guesses.of(base), pitch, self._surroundings(access.scope), shape
            alike.setdefault(kind, (access, []))[1].append(shift)
        for (base, pitch, (guards, trips), _), (access, shifts) in alike.items():
            indices = self._values(base) + (self._picks(shifts, -1) if shifts[1:] else shifts[0])
            active = np.arange(self.threads)[None] % 32 < access.lanes
            for guard in guards:
                active = np.logical_and(active, self._values(guard))
            pitches = self._values(pitch) if pitch else 0
            indices, pitches, active = np.broadcast_arrays(indices, pitches, active)
            yield Sample(access, indices, pitches, active, trips * len(shifts) / len(indices))

    def _surroundings(self, scope: Scope) -> tuple[tuple[IndexExpr, ...], int]:
        """Return the guards that are known at build time, and the trips. Other guards hold."""
        guards = tuple(guard for guard in map(self._guesses.of, scope.guards) if guard.exact)
        ranges = (
            self._guesses.of(loop.loop_var).values if isinstance(loop, tirx.For) else None
            for _, loop in scope.loops
        )
        return guards, math.prod(
            TYPICAL_ITERATIONS if each is None else len(each) for each in ranges
        )

    def _values(self, formula: IndexExpr) -> Any:
        for variable in formula.variables - self._known.keys():
            if variable.op in self._ids:
                self._known[variable] = self._ids[variable.op]
            elif variable.op[0] == "loop":
                trips = variable.values or range(TYPICAL_ITERATIONS)
                self._known[variable] = self._picks(trips, variable.depth or 0)
            else:
                self._known[variable] = _stand_in(variable)
        with np.errstate(all="ignore"):
            return np.asarray(formula.evaluate(self._known)).astype(np.int64)

    def _picks(self, values: Sequence[int], seed: int) -> Any:
        """Return a value for each run, all about equally often."""
        return np.array([values[i] for i in _shuffled(len(values), self._runs, seed)])[:, None]


@cache
def _shuffled(count: int, runs: int, seed: int) -> list[int]:
    rng = random.Random(seed + 1)
    picks = (rng.sample(range(count), min(count, runs)) * runs)[:runs]
    return rng.sample(picks, runs)
