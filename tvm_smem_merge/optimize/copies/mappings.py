"""Assigns the elements of a copy to threads, in another order or in wider groups.

    for i in range(8):                        for i in range(8):
        a[tx * 8 + i] = A[tx * 8 + i]             a[i * 64 + tx] = A[i * 64 + tx]

A mapping is computed in two ways from one description: on numbers, to cost it and to prove facts
about it, and on expressions, to emit it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.ir import Expr, Var

from ...analysis.points import Axis, count_points
from ...ir import tree
from ..memory.traffic import IDLE
from .nests import Nest, masked_load


class IndexField(NamedTuple):
    """A field of an element's number, which is worth ``weight`` and runs to below ``radix``."""

    weight: int
    radix: int


@dataclass(frozen=True)
class Mapping:
    """Says which elements a thread takes in each iteration: ``group`` consecutive slots.

    With no ``fields``, each thread keeps its own elements, in their order. Otherwise the elements
    are numbered along the axes at the positions ``order``, and a slot's number is turned into an
    element's by reordering its fields. Any order of the fields gives each element exactly one slot,
    and neighbouring threads take neighbouring groups of slots. The elements past those that the
    fields can number must be ones where the predicates fail.
    """

    group: int = 1
    order: tuple[int, ...] = ()
    fields: tuple[IndexField, ...] = ()

    @property
    def is_remapping(self) -> bool:
        """Whether some elements go to other threads."""
        return bool(self.fields)

    def fits(self, nest: Nest) -> bool:
        """Return whether the nest's elements make whole groups."""
        if self.is_remapping:
            return self.count % self.group == 0
        return self.group == 1 or (bool(nest.loops) and nest.loops[-1].extent % self.group == 0)

    def elements(self, nest: Nest) -> Any:
        """Return each slot's element, or ``IDLE``, by iteration, thread and member of the group."""
        threads, numbers = count_points(nest.threads), np.arange(count_points(nest.axes))
        if not self.is_remapping:
            return numbers.reshape(-1, self.group, threads).transpose(0, 2, 1)
        slots = _reordered(numbers, nest, self.order)[self._element(np.arange(self.count))]
        slots = np.pad(slots, (0, -len(slots) % (threads * self.group)), constant_values=IDLE)
        return slots.reshape(-1, threads, self.group)

    def member(self, nest: Nest, number: Var) -> Nest:
        """Return the nest of one member of each group. ``number`` says which, counted from 0."""
        member = Axis(number, self.group)
        if not self.is_remapping:
            return self._own_member(nest, member)
        threads = count_points(nest.threads)
        groups = self.count // self.group
        iteration = Axis(counter("iteration"), -(-groups // threads))
        slot = rank([iteration, *nest.threads])
        simplify = simplifier([iteration, *nest.threads, member])
        is_slot = [] if groups % threads == 0 else [simplify(slot < groups)]
        element, values = self._element(slot * self.group + number), dict[Var, Expr]()
        for variable, extent in (nest.axes[position] for position in reversed(self.order)):
            values[variable] = tree.cast(simplify(element % extent), variable.ty.dtype)
            element //= extent
        moved = [_simplified(tree.substituted(e, values), simplify) for e in nest.expressions]
        return replace(nest, loops=(iteration,)).with_expressions([*is_slot, *moved])

    def without_repeats(self, nest: Nest, inputs: Sequence[Any]) -> "Mapping | None":
        """Return the mapping cut down to its first slots, if the others only repeat those.

        ``inputs`` have a value for each element, and a slot repeats another if they agree in all.
        """
        slots = self.elements(nest).ravel()[: self.count]
        columns = np.stack([values[slots] for values in inputs])
        count = len(np.unique(columns[0]))
        if (
            self.count % count
            or (columns != np.tile(columns[:, :count], self.count // count)).any()
        ):
            return None
        fields = []
        for weight, radix in self.fields:
            kept = min(radix, count)
            if radix % kept or count % kept:
                return None
            fields.append(IndexField(weight, kept))
            count //= kept
        return replace(self, fields=tuple(fields))

    def slot(self, nest: Nest) -> Expr:
        """Return the slot of the nest's current element, or of the element that it repeats."""
        element, slot, weight = rank([nest.axes[position] for position in self.order]), tree.ZERO, 1
        for field in self.fields:
            slot += element // field.weight % field.radix * weight
            weight *= field.radix
        simplified: Expr = simplifier(nest.axes)(slot)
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
        """The number of slots."""
        return math.prod(field.radix for field in self.fields)

    def _element(self, slot: Any) -> Any:
        """Return the number of the element that a slot handles. The fields count fastest first."""
        element, weight = 0, 1
        for field in self.fields:
            element += slot // weight % field.radix * field.weight
            weight *= field.radix
        return element


def _simplified(expr: Expr, simplify: Callable[[Expr], Expr]) -> Expr:
    """Simplify an expression, but keep a masked load even if its mask never holds.

    An async copy has been proved for that load, and not for the fill that would take its place.
    """
    load = masked_load(expr)
    if load is None or load.mask is None or load.fill is None:
        return simplify(expr)
    mask = simplify(load.mask)
    if isinstance(mask, tirx.IntImm) and not mask.value:
        return expr
    simplified: Expr = tirx.if_then_else(mask, simplify(load.source), simplify(load.fill))
    return simplified


def rank(axes: Sequence[Axis]) -> Expr:
    """Return the number of an element in int32, given its axes with the fastest last."""
    number = tree.ZERO
    for variable, extent in axes:
        number = number * extent + tree.cast(variable, "int32")
    return number


def by_address(nest: Nest, addresses: Any) -> Iterator[Mapping]:
    """Yield mappings under which consecutive slots have nearby addresses.

    ``addresses`` has one for each element, or ``IDLE``. A schedule may have split a fused loop with
    the threads first or last, so the threads are tried at each place among the loops.
    """
    loops, threads = range(len(nest.loops)), range(len(nest.loops), len(nest.axes))
    for place in reversed(range(len(loops) + 1)):
        order = (*loops[:place], *threads, *loops[place:])
        values = _reordered(addresses, nest, order)
        used = values[: 1 + np.flatnonzero(values != IDLE).max(initial=0)]
        yield Mapping(1, order, _fields(used))


def _reordered(values: Any, nest: Nest, order: Sequence[int]) -> Any:
    return values.reshape([axis.extent for axis in nest.axes]).transpose(order).ravel()


def _fields(addresses: Any) -> tuple[IndexField, ...]:
    """Split the elements' numbers into fields that each have one stride, the shortest first.

    Digits that continue each other are joined, which keeps the emitted indices short.
    """
    strided, weight = [], 1
    while len(line := addresses[::weight]) > 1:
        steps = np.diff(line)
        run = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        divisors = np.flatnonzero(len(line) % np.arange(2, len(line) + 1) == 0) + 2
        radix = int(max(divisors[run % divisors == 0], default=divisors[0]))
        strided.append((abs(int(steps[0])) or math.inf, IndexField(weight, radix)))
        weight *= radix
    fields: list[IndexField] = []
    for _, field in sorted(strided):
        if fields and fields[-1].weight * fields[-1].radix == field.weight:
            last = fields.pop()
            field = IndexField(last.weight, last.radix * field.radix)
        fields.append(field)
    return tuple(fields) or (IndexField(1, 1),)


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
