"""Footprints: the bytes that one access covers, over all of a block's threads and its own loops.

    for i in range(2):
        if tx < n:
            a[i * 64 + tx] = 0.0

With 64 threads, this *may* write bytes 0 to 511. It *must* write none, as ``n`` is unknown.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .indices import Grid, IndexExpr, IndexExprs
from .outline import Access, Block, IfStatement, LoopStatement, Statement

Mask = int
"""A set of a buffer's bytes, with one bit for each."""
Iteration = tuple[tuple[IndexExpr, int], ...]
"""Loop variables that are held at one value."""

MAX_POINTS = 1 << 18


class Footprint(NamedTuple):
    """A set of bytes: ``width`` of them at each value of ``start``, or unknown if that is None.

    The access happens only where all ``predicates`` hold. ``loops`` has the counters of the
    enclosing loops that may not run at all.
    """

    start: IndexExpr | None
    width: int = 0
    predicates: frozenset[IndexExpr] = frozenset()
    loops: frozenset[IndexExpr] = frozenset()

    def variables(self) -> frozenset[IndexExpr]:
        parts = (self.start, *self.predicates, *self.loops)
        return frozenset().union(*(part.variables for part in parts if part))

    def includes(self, other: Footprint) -> bool:
        """Return whether this covers ``other`` whenever that happens, without evaluating either."""
        same_bytes = (self.start, self.width) == (other.start, other.width)
        return same_bytes and self.predicates <= other.predicates and self.loops <= other.loops


def starts_on(grid: Grid, footprint: Footprint, every_point: bool = False) -> Any:
    """Return where a footprint starts, at the points of a grid where its predicates hold.

    With ``every_point``, a start is repeated for each point that has it.
    """
    assert footprint.start is not None
    starts = grid.at(footprint.start)
    happens = np.ones(grid.shape if every_point else starts.shape, bool)
    for predicate in footprint.predicates:
        happens = np.logical_and(happens, grid.at(predicate))
    return np.broadcast_to(starts, np.shape(happens))[happens]


class FootprintAnalysis:
    """Finds the footprints of an outline's items, and works out their bytes."""

    def __init__(self, indices: IndexExprs) -> None:
        self.indices = indices
        self.work = 0
        self._footprints: dict[tuple[Statement, int, bool], set[Footprint]] = {}
        self._masks: dict[tuple[Footprint, int, Iteration], Mask | None] = {}

    def of(self, item: Statement, buffer: int, writing: bool) -> set[Footprint]:
        """Return the item's writes or reads of a buffer, under the predicates within the item."""
        if buffer not in (item.writes if writing else item.reads):
            return set()
        if (item, buffer, writing) not in self._footprints:
            self._footprints[item, buffer, writing] = set(self._find(item, buffer, writing))
        return self._footprints[item, buffer, writing]

    def of_all(self, block: Block, buffer: int, writing: bool) -> set[Footprint]:
        """Return the writes or reads of a buffer by all the items of a block."""
        users = block.users.get(buffer, ())
        return set().union(*(self.of(block.items[i], buffer, writing) for i in users))

    def _find(self, item: Statement, buffer: int, writing: bool) -> Iterator[Footprint]:
        for effect in item.effects:
            if effect.buffer == buffer and (effect.kind != "read") == writing:
                yield self.of_access(effect.access())
        blocks = [self.of_all(block, buffer, writing) for block in item.blocks]
        if isinstance(item, IfStatement):
            in_both = set.intersection(*blocks) if len(blocks) > 1 else set()
            yield from in_both
            condition = self.indices.of(item.condition)
            predicates = condition, self.indices.make(np.logical_not, condition)
            for predicate, arm in zip(predicates, blocks, strict=False):
                for footprint in arm - in_both:
                    yield footprint._replace(predicates=footprint.predicates | {predicate})
        elif isinstance(item, LoopStatement):
            if item.variable is None or any(inner.jumps for inner in item.blocks[0].items):
                counter = self.indices.unknown()
            else:
                counter = self.indices.of(item.variable)
            for footprint in blocks[0]:
                if counter.values:  # the loop has a constant range, and runs at least once
                    yield footprint
                else:
                    yield footprint._replace(loops=footprint.loops | {counter})

    def of_access(self, access: Access | None) -> Footprint:
        """Return the footprint of one access, under its own predicate alone."""
        if access is None:
            return Footprint(None)
        indices = self.indices
        start = indices.offset((*access.base, (access.index, access.unit)))
        if access.rows > 1:
            pitch = indices.offset(((access.pitch, access.unit),))
            row_offset = indices.make(operator.mul, indices.lane("row", access.rows), pitch)
            start = indices.make(operator.add, start, row_offset)
        predicates = () if access.predicate is None else [indices.of(access.predicate)]
        return Footprint(start, access.width, frozenset(predicates))

    def must(self, footprint: Footprint, size: int, iteration: Iteration) -> Mask | None:
        """Return the bytes that are certainly accessed, or None if they cannot be computed."""
        if footprint.loops or not all(predicate.exact for predicate in footprint.predicates):
            return None
        return self.may(footprint, size, iteration)

    def may(self, footprint: Footprint, size: int, iteration: Iteration = ()) -> Mask | None:
        """Return a superset of the bytes that are accessed, or None if any byte may be."""
        if (footprint, size, iteration) not in self._masks:
            self._masks[footprint, size, iteration] = self._mask(footprint, size, iteration)
        return self._masks[footprint, size, iteration]

    def _mask(self, footprint: Footprint, size: int, iteration: Iteration) -> Mask | None:
        if footprint.start is None or not footprint.start.exact:
            return None
        predicates = [predicate for predicate in footprint.predicates if predicate.exact]
        variables = footprint.start.variables.union(
            *(predicate.variables for predicate in predicates)
        )
        axes = {var: var.values or range(0) for var in variables - dict(iteration).keys()}
        if (points := math.prod(map(len, axes.values()))) > MAX_POINTS:
            return None
        self.work += 1 + (points + size) // 4096
        starts = starts_on(
            Grid(axes, iteration), footprint._replace(predicates=frozenset(predicates))
        )
        starts = starts[(starts >= 0) & (starts <= size - footprint.width)]
        is_start = np.zeros(size, bool)
        is_start[starts] = True
        mask, width = int.from_bytes(np.packbits(is_start, bitorder="little"), "little"), 1
        while width < footprint.width:  # extend each start to the full width, by doubling
            step = min(width, footprint.width - width)
            mask, width = mask | mask << step, width + step
        return mask
