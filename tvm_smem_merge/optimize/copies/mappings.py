"""Assigns the points of a copy to threads, in another order or in wider groups.

    for i in range(8):                        for i in range(8):
        a[tx * 8 + i] = A[tx * 8 + i]             a[i * 64 + tx] = A[i * 64 + tx]

A mapping is computed in two ways from one description: on numbers, to cost it and to prove facts
about it, and on expressions, to emit it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.ir import Expr, Var

from ...analysis.points import Axis, count_points
from ...ir import tree
from ..memory.traffic import IDLE
from .nests import Nest


class Digit(NamedTuple):
    """A digit of a point's number, which is worth ``weight`` and runs to below ``radix``."""

    weight: int
    radix: int


@dataclass(frozen=True)
class Mapping:
    """Says which points a thread takes in each iteration: ``group`` consecutive turns.

    With no ``digits``, each thread keeps its own points, in their order. Otherwise the points are
    numbered along the axes at the positions ``order``, and a turn's number is turned into a point's
    by reordering its digits. Any order of the digits gives each point exactly one turn, and
    neighbouring threads take neighbouring groups of turns. The points past those that the digits
    can number must be ones where the guards fail.
    """

    group: int = 1
    order: tuple[int, ...] = ()
    digits: tuple[Digit, ...] = ()

    @property
    def moves_points(self) -> bool:
        """Whether some points go to other threads."""
        return bool(self.digits)

    def fits(self, nest: Nest) -> bool:
        """Return whether the nest's points make whole groups."""
        if self.moves_points:
            return self.count % self.group == 0
        return self.group == 1 or (bool(nest.loops) and nest.loops[-1].extent % self.group == 0)

    def points(self, nest: Nest) -> Any:
        """Return each turn's point, or ``IDLE``, by iteration, thread and member of the group."""
        threads, numbers = count_points(nest.threads), np.arange(count_points(nest.axes))
        if not self.moves_points:
            return numbers.reshape(-1, self.group, threads).transpose(0, 2, 1)
        turns = _reordered(numbers, nest, self.order)[self._point(np.arange(self.count))]
        turns = np.pad(turns, (0, -len(turns) % (threads * self.group)), constant_values=IDLE)
        return turns.reshape(-1, threads, self.group)

    def member(self, nest: Nest, number: Var) -> Nest:
        """Return the nest of one member of each group. ``number`` says which, counted from 0."""
        member = Axis(number, self.group)
        if not self.moves_points:
            return self._own_member(nest, member)
        threads = count_points(nest.threads)
        groups = self.count // self.group
        iteration = Axis(counter("iteration"), -(-groups // threads))
        turn = rank([iteration, *nest.threads])
        simplify = simplifier([iteration, *nest.threads, member])
        is_turn = [] if groups % threads == 0 else [simplify(turn < groups)]
        point, values = self._point(turn * self.group + number), dict[Var, Expr]()
        for variable, extent in (nest.axes[position] for position in reversed(self.order)):
            values[variable] = tree.cast(simplify(point % extent), variable.ty.dtype)
            point //= extent
        moved = [simplify(tree.substituted(expr, values)) for expr in nest.expressions]
        return replace(nest, loops=(iteration,)).with_expressions([*is_turn, *moved])

    def without_repeats(self, nest: Nest, inputs: Sequence[Any]) -> "Mapping | None":
        """Return the mapping cut down to its first turns, if the others only repeat those.

        ``inputs`` have a value for each point, and a turn repeats another if they agree in all.
        """
        turns = self.points(nest).ravel()[: self.count]
        columns = np.stack([values[turns] for values in inputs])
        count = len(np.unique(columns[0]))
        if (
            self.count % count
            or (columns != np.tile(columns[:, :count], self.count // count)).any()
        ):
            return None
        digits = []
        for weight, radix in self.digits:
            kept = min(radix, count)
            if radix % kept or count % kept:
                return None
            digits.append(Digit(weight, kept))
            count //= kept
        return replace(self, digits=tuple(digits))

    def turn(self, nest: Nest) -> Expr:
        """Return the turn of the nest's current point, or of the point that it repeats."""
        point, turn, weight = rank([nest.axes[position] for position in self.order]), tree.ZERO, 1
        for digit in self.digits:
            turn += point // digit.weight % digit.radix * weight
            weight *= digit.radix
        simplified: Expr = simplifier(nest.axes)(turn)
        return simplified

    def _own_member(self, nest: Nest, member: Axis) -> Nest:
        if self.group == 1:
            return nest
        *outer, (variable, extent) = nest.loops
        grouped = replace(nest, loops=(*outer, Axis(variable, extent // self.group)))
        value = variable * self.group + tree.cast(member.variable, variable.ty.dtype)
        return grouped.substituted({variable: value})

    @property
    def count(self) -> int:
        """The number of turns."""
        return math.prod(digit.radix for digit in self.digits)

    def _point(self, turn: Any) -> Any:
        """Return the number of the point that a turn handles. The digits count fastest first."""
        point, weight = 0, 1
        for digit in self.digits:
            point += turn // weight % digit.radix * digit.weight
            weight *= digit.radix
        return point


def rank(axes: Sequence[Axis]) -> Expr:
    """Return the number of a point in int32, given its axes with the fastest last."""
    number = tree.ZERO
    for variable, extent in axes:
        number = number * extent + tree.cast(variable, "int32")
    return number


def by_address(nest: Nest, addresses: Any) -> Iterator[Mapping]:
    """Yield mappings under which consecutive turns have nearby addresses.

    ``addresses`` has one for each point, or ``IDLE``. A schedule may have split a fused loop with
    the threads first or last, so the threads are tried at each place among the loops.
    """
    loops, threads = range(len(nest.loops)), range(len(nest.loops), len(nest.axes))
    for place in reversed(range(len(loops) + 1)):
        order = (*loops[:place], *threads, *loops[place:])
        values = _reordered(addresses, nest, order)
        used = values[: 1 + np.flatnonzero(values != IDLE).max(initial=0)]
        yield Mapping(1, order, _digits(used))


def _reordered(values: Any, nest: Nest, order: Sequence[int]) -> Any:
    return values.reshape([axis.extent for axis in nest.axes]).transpose(order).ravel()


def _digits(addresses: Any) -> tuple[Digit, ...]:
    """Split the points' numbers into digits that each have one stride, the shortest first.

    Digits that continue each other are joined, which keeps the emitted indices short.
    """
    strided, weight = [], 1
    while len(line := addresses[::weight]) > 1:
        steps = np.diff(line)
        run = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        divisors = np.flatnonzero(len(line) % np.arange(2, len(line) + 1) == 0) + 2
        radix = int(max(divisors[run % divisors == 0], default=divisors[0]))
        strided.append((abs(int(steps[0])) or math.inf, Digit(weight, radix)))
        weight *= radix
    digits: list[Digit] = []
    for _, digit in sorted(strided):
        if digits and digits[-1].weight * digits[-1].radix == digit.weight:
            last = digits.pop()
            digit = Digit(last.weight, last.radix * digit.radix)
        digits.append(digit)
    return tuple(digits) or (Digit(1, 1),)


def counter(name: str) -> Var:
    """Return a new variable of type int32."""
    return Var(name, ir.PrimType("int32"))


def simplifier(axes: Sequence[Axis]) -> Any:
    """Return TVM's simplifier, which is told the ranges of some axes."""
    analyzer = tvm.sym.Analyzer()
    for variable, extent in axes:
        ends = (tirx.const(end, variable.ty.dtype) for end in (0, extent))
        analyzer.bind(variable, ir.Range(*ends))
    return analyzer.simplify
