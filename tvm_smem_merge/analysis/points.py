"""Evaluates indices at every point of a block's threads and of some loops, to prove facts on them.

    for i in range(4):
        a[i * 256 + tx * 4 + n * 8] = ...

With 64 threads there are 256 points. The index is ``n * 8`` plus a known number at each point. No
two of those numbers are equal, so no element is written twice, whatever n is.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer

from ..errors import Unprovable
from ..ir import tree
from ..ir.sizes import element_bytes, size_in_bytes
from ..ir.tree import Path
from .affine import Affine, AffineAnalysis
from .footprints import Footprint, starts_on
from .indices import Grid, IndexExpr, defining_value, in_types
from .outline import Access, Block, Outline, Scope
from .table import AccessTable

MAX_POINTS = 1 << 16
# Offsets that are further apart than this could be equal once a sum has wrapped.
_MAX_SPREAD = 1 << 30


class Axis(NamedTuple):
    """A thread index or a loop's variable, which runs from 0 to below ``extent``."""

    variable: Var
    extent: int


def count_points(axes: Sequence[Axis]) -> int:
    """Return the number of combinations of the axes' values."""
    return math.prod(axis.extent for axis in axes)


class Points:
    """All combinations of the values of some axes, in a flat order with the last axis fastest."""

    def __init__(self, affine: AffineAnalysis, axes: Sequence[Axis]) -> None:
        if not 0 < count_points(axes) <= MAX_POINTS:
            raise Unprovable(
                f"it does not run between 1 and {MAX_POINTS:,} times in a block", "point-count"
            )
        self.affine, self.indices = affine, affine.indices
        self.ranges = {self.indices.of(variable): range(extent) for variable, extent in axes}
        self.grid = Grid(self.ranges)

    def values(self, expr: Expr) -> Any:
        """Return the value at each point, or None if it depends on anything but the axes."""
        value = self.indices.of(expr)
        return self._flat(value) if value.is_function_of(self.ranges) else None

    def where(self, predicates: Sequence[Expr]) -> Any:
        """Return which points may pass all predicates. One that cannot be evaluated may hold."""
        known = (values for values in map(self.values, predicates) if values is not None)
        return reduce(np.logical_and, known, np.ones(math.prod(self.grid.shape), bool))

    def split(self, index: Expr) -> tuple[Any, Affine]:
        """Split an index into a number at each point, and the terms that cannot be evaluated."""
        known, unknown = self._split(index)
        return self._flat(known), unknown

    def inputs(self, expr: Expr) -> Iterator[Any]:
        """Yield the values through which ``expr`` depends on the axes.

        Two points that agree on all of these get the same value, if the loads in it are invariant.
        """
        seen, pending = {expr}, [expr]
        while pending:
            part = pending.pop()
            is_scalar = isinstance(part.ty, ir.PrimType) and part.ty.dtype.lanes == 1
            if isinstance(part, tirx.IntImm):
                continue
            if is_scalar and (values := self.values(part)) is not None:
                yield values
                continue
            value = defining_value(part, self.affine.definitions)
            new = set(tree.operands(part) if value is None else [value]) - seen
            seen |= new
            pending += new

    def extent_of(self, index: Expr, unit: int, width: int, predicates: Sequence[Expr]) -> Extent:
        """Return the bytes that an access touches over all the points."""
        known, unknown = self._split(index)
        if not all(term.identity.uniform for term in unknown.terms) or any(
            not term.identity.variables.isdisjoint(self.ranges) for term in unknown.terms
        ):
            raise Unprovable("the elements that it writes cannot be worked out", "unknown-elements")
        conditions = (self.indices.of(predicate) for predicate in predicates)
        known_predicates = frozenset(c for c in conditions if c.is_function_of(self.ranges))
        starts = starts_on(self.grid, Footprint(known, width, known_predicates), every_point=True)
        origin = frozenset((term.factor * unit, term.identity) for term in unknown.terms)
        return Extent(origin, starts.astype(np.int64) * unit, width)

    def _split(self, index: Expr) -> tuple[IndexExpr, Affine]:
        total, make = self.affine.for_proofs(index), self.indices.make
        add, multiply = (in_types(op, "int64", "int64") for op in (operator.add, operator.mul))
        known = [term for term in total.terms if term.identity.is_function_of(self.ranges)]
        parts = (make(multiply, t.identity, make(t.factor // t.step)) for t in known)
        offset = reduce(partial(make, add), parts, make(total.constant))
        if np.ptp(self.grid.at(offset)) > _MAX_SPREAD:
            raise Unprovable("its index may wrap", "index-wraps")
        identities = {term.identity for term in known}
        return offset, Affine(tuple(t for t in total.terms if t.identity not in identities))

    def _flat(self, value: IndexExpr) -> Any:
        return np.broadcast_to(self.grid.at(value), self.grid.shape).astype(np.int64).ravel()


class Extent(NamedTuple):
    """``width`` bytes at each of ``starts``, counted from an ``origin`` that all threads share."""

    origin: Hashable
    starts: Any
    width: int


class Coverage:
    """Collects the bytes that some accesses to one buffer touch, and notices any overlap."""

    def __init__(self) -> None:
        self.origin: Hashable = None
        self.touched: set[int] = set()
        self.is_disjoint = True

    def add(self, extent: Extent | None) -> bool:
        """Add an extent, or None for an unknown one. Return whether all so far are disjoint."""
        if extent is None or self.origin not in (None, extent.origin):
            self.is_disjoint = False
        elif self.is_disjoint:
            new = (extent.starts[:, None] + np.arange(extent.width)).ravel().tolist()
            expected = len(self.touched) + len(new)
            self.touched.update(new)
            self.origin, self.is_disjoint = extent.origin, len(self.touched) == expected
        return self.is_disjoint


class OverlapAnalysis:
    """Proves that the accesses of one kernel do not overlap."""

    def __init__(self, outline: Outline, table: AccessTable, affine: AffineAnalysis) -> None:
        self.outline, self.table, self.affine = outline, table, affine
        self.extent = cache(self._extent)
        self.writes_are_disjoint = cache(self._writes_are_disjoint)
        self.is_only_written = cache(self._is_only_written)

    def thread_axes(self, scope: Scope) -> list[Axis]:
        """Return the thread indices around a statement, with the fastest last."""
        threads = {tag: var for tag, var in scope.threads if tag.startswith("threadIdx")}
        if any(tag.startswith("thread") for tag in self.outline.extents.keys() - threads):
            raise Unprovable("it is outside the binding of some thread index", "unbound-thread")
        tags = sorted(threads, reverse=True)
        return [Axis(threads[tag], int(self.outline.extents[tag])) for tag in tags]

    def loop_axis(self, loop: tirx.For | tirx.While, buffer: Buffer, index: Expr) -> Axis:
        """Return an axis that covers every iteration of a loop around an access, and maybe more."""
        if not isinstance(loop, tirx.For) or not tree.counts_from_zero(loop):
            raise Unprovable("its loop is not a `for` from 0 with step 1", "loop-form")
        most = self.affine.ranges.bounds(loop.extent)[1]
        if not isinstance(loop.extent, tirx.IntImm) and not tree.is_global(buffer):
            most = int(min(most, self._iterations_in_bounds(loop, buffer, index)))
        if most > MAX_POINTS:
            raise Unprovable("its loop's extent is not known at build time", "loop-extent")
        return Axis(loop.loop_var, most)

    def bounds_predicates(
        self, loop: tirx.For, axis: Axis, buffer: Buffer, index: Expr
    ) -> list[Expr]:
        """Return a predicate if a loop of unknown length may end partly outside the buffer.

        No valid input gets there. But once the buffer has stages, nothing else would show that the
        access stays out of the next one.
        """
        if isinstance(loop.extent, tirx.IntImm) or tree.is_global(buffer):
            return []
        step, rest, count = self._growth(loop, buffer, index)
        is_outside = count <= step * (axis.extent - 1) + rest.bounds()[1] < math.inf
        return [index < tirx.const(count, index.ty.dtype)] if is_outside else []

    def _iterations_in_bounds(self, loop: tirx.For, buffer: Buffer, index: Expr) -> float:
        """Return after how many iterations a growing index would leave its buffer."""
        step, rest, count = self._growth(loop, buffer, index)
        least = rest.bounds()[0]
        return (
            math.inf if step <= 0 or least < 0 or count == math.inf else -((least - count) // step)
        )

    def _growth(self, loop: tirx.For, buffer: Buffer, index: Expr) -> tuple[int, Affine, Any]:
        """Return an index's step in a loop, its other terms, and the elements that there are."""
        total, counter = self.affine.for_proofs(index), self.affine.indices.of(loop.loop_var)
        step = sum(term.factor for term in total.terms if term.identity is counter)
        rest = Affine(tuple(t for t in total.terms if t.identity is not counter), total.constant)
        size = size_in_bytes(self.table.root(buffer), loop)  # a view's shape does not bound it
        return step, rest, -(-size // element_bytes(buffer)) if isinstance(size, int) else math.inf

    def are_disjoint(self, accesses: Sequence[tuple[Access, Path]]) -> bool:
        """Return whether no byte is touched twice as the block runs each statement at its path."""
        coverage = Coverage()
        return all(coverage.add(self.extent(access, path)) for access, path in accesses)

    def _writes_are_disjoint(self, block: Block, buffer: Buffer) -> bool:
        """Return whether the items of a block that hold no barrier write no byte twice."""
        writes = self._writes(block, buffer)
        return buffer not in self.table.obstacles and self.are_disjoint(writes)

    def _is_only_written(self, block: Block, buffer: Buffer) -> bool:
        """Return whether such disjoint writes in ``block`` are all that the kernel does to it."""
        is_all = len(self._writes(block, buffer)) == len(self.table.of(buffer))
        return is_all and self.writes_are_disjoint(block, buffer)

    def _writes(self, block: Block, buffer: Buffer) -> list[tuple[Access, Path]]:
        paths = (item.path for item in block.items if item.only_accesses)
        accesses = ((access, path) for path in paths for access in self.table.within(buffer, path))
        return [(access, path) for access, path in accesses if access.writes]

    def _extent(self, access: Access, within: Path) -> Extent | None:
        """Return the bytes that an access touches as the block runs the statement at ``within``."""
        loops = [loop for path, loop in access.scope.loops if len(path) >= len(within)]
        try:
            axes = [self.loop_axis(loop, access.buffer, access.index) for loop in loops]
            index, predicates = access.index, [*access.predicates, *iteration_predicates(loops)]
            if access.rows > 1:
                axes.append(row := Axis(ir.Var("row", access.pitch.ty), access.rows))
                index += row.variable * access.pitch
            points = Points(self.affine, [*axes, *self.thread_axes(access.scope)])
            return points.extent_of(index, access.unit, access.width, predicates)
        except Unprovable:
            return None


def iteration_predicates(loops: Sequence[tirx.For | tirx.While]) -> list[Expr]:
    """Return, for each loop whose extent is not constant, the test of whether an iteration runs."""
    counted = (loop for loop in loops if isinstance(loop, tirx.For))
    varying = (loop for loop in counted if not isinstance(loop.extent, tirx.IntImm))
    return [loop.loop_var < loop.extent for loop in varying]
