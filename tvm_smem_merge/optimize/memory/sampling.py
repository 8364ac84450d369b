"""Evaluates real index expressions for a block's threads, on a sample of its loops' iterations.

What is not known at build time gets a stand-in, so these values are for counting, not for proofs.
"""

import math
import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr

from ...analysis.indices import Grid, IndexExpr, IndexExprs, in_types
from ...analysis.outline import Access, Outline
from ...analysis.points import Axis
from ...devices import MemoryModel

TYPICAL_PARAMETER, TYPICAL_ITERATIONS = 1024, 8
# Fewer runs of an access are sampled in a block of many threads.
POINTS, FEWEST_RUNS = 2048, 8


def _scattered(index: Any, _: Any) -> Any:
    return (np.asarray(index).astype(np.int64) * 2654435761 >> 7) % 1021


class _Guesses(IndexExprs):
    """Guesses what is not known at build time.

    A value that is loaded from memory is a hash of its index. An unknown local is the same for all.
    """

    def of(self, expr: Expr) -> IndexExpr:
        if isinstance(expr, ir.TensorLoad) and expr.source.ty.storage_scope != "local":
            return self.make(_scattered, self.of(expr.indices[0]), self.unknown())
        return self.unknown() if isinstance(expr, tirx.FloatImm) else super().of(expr)

    def _inexact(self, function: Any, dtypes: Sequence[str]) -> Any:
        return in_types(function, *["int64"] * len(dtypes))


def _stand_in(variable: IndexExpr) -> int:
    return TYPICAL_PARAMETER if variable.op[0] == "parameter" else 0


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
    """Samples the accesses of one kernel, whose block must be of constant size."""

    def __init__(self, outline: Outline, memory: MemoryModel) -> None:
        self.memory = memory
        self.threads, self._ids = outline.threads or 1, outline.thread_ids
        self._runs = 1 << max(POINTS // self.threads, FEWEST_RUNS).bit_length() - 1
        self._guesses = _Guesses(outline.definitions)
        self._grid = Grid({})

    def guess(self, expr: Expr, axes: Sequence[Axis]) -> Any:
        """Return the value at each point of ``axes``, with other loops on their first iteration."""
        value = self._guesses.of(expr)
        ranges = {self._guesses.of(variable): range(extent) for variable, extent in axes}
        grid = Grid(ranges, ((variable, _stand_in(variable)) for variable in value.variables))
        return np.broadcast_to(grid.at(value), grid.shape).astype(np.int64).ravel()

    def samples(self, accesses: Sequence[Access]) -> Iterator[Sample]:
        """Yield a sample for each group of accesses whose indices differ only by a constant.

        Unrolling makes such groups, so their members are sampled like the iterations of a loop.
        """
        alike: dict[Any, tuple[Access, list[int]]] = {}
        for access in accesses:
            base, shift = access.index, 0
            while type(base) is tirx.Add and type(term := base.b) is tirx.IntImm:
                if abs(term.value) >= 1 << 31:
                    break
                base, shift = base.a, shift + term.value
            shape = access.unit, access.width, access.rows, access.form, access.lanes
            pitch = self._guesses.of(access.pitch) if access.rows > 1 else None
            kind = self._guesses.of(base), pitch, self._surroundings(access), shape
            alike.setdefault(kind, (access, []))[1].append(shift)
        for (base, pitch, (predicates, iterations), _), (access, shifts) in alike.items():
            indices = self._values(base) + (
                self._picks(shifts, -1) if len(shifts) > 1 else shifts[0]
            )
            active = np.arange(self.threads)[None] % self.memory.warp < (access.lanes or math.inf)
            for predicate in predicates:
                active = np.logical_and(active, self._values(predicate))
            pitches = self._values(pitch) if pitch else 0
            indices, pitches, active = np.broadcast_arrays(indices, pitches, active)
            yield Sample(access, indices, pitches, active, iterations * len(shifts) / len(indices))

    def _surroundings(self, access: Access) -> tuple[tuple[IndexExpr, ...], float]:
        """Return the predicates known at build time, and the iterations. The others hold."""
        predicates = tuple(
            predicate for predicate in map(self._guesses.of, access.predicates) if predicate.exact
        )
        ranges = (
            self._guesses.of(loop.loop_var).values if isinstance(loop, tirx.For) else None
            for _, loop in access.scope.loops
        )
        counts = (TYPICAL_ITERATIONS if each is None else len(each) for each in ranges)
        return predicates, math.prod(counts) * access.frequency

    def _values(self, value: IndexExpr) -> Any:
        known = self._grid.known
        for variable in value.variables - known.keys():
            if variable.op in self._ids:
                known[variable] = self._ids[variable.op]
            elif variable.op[0] == "loop":
                iterations = variable.values or range(TYPICAL_ITERATIONS)
                known[variable] = self._picks(iterations, variable.depth or 0)
            else:
                known[variable] = _stand_in(variable)
        return self._grid.at(value).astype(np.int64)

    def _picks(self, values: Sequence[int], seed: int) -> Any:
        """Return a value for each run, all about equally often."""
        return np.array([values[i] for i in _shuffled(len(values), self._runs, seed)])[:, None]


@cache
def _shuffled(count: int, runs: int, seed: int) -> list[int]:
    rng = random.Random(seed + 1)
    picks = (rng.sample(range(count), min(count, runs)) * runs)[:runs]
    return rng.sample(picks, runs)
