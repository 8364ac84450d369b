"""Finds the copies between global and shared memory, and describes each as a ``Copy``.

    for i in range(4):                        one copy, whose root is this loop
        row = T.bind(i * 2 + tx // 32)
        if row < n:
            a[i * 64 + tx] = A[Ids[row], tx]      its source, under the mask row < n
        else:
            a[i * 64 + tx] = 0.0                  its fill
        total[0] += i                             other work, which stays in the loop

A copy's root is the outermost statement that the copy can be taken out of, to run right after it.
The larger the root, the more freedom the planner has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ...analysis.dependences import Effects
from ...analysis.indices import defining_value
from ...analysis.outline import as_predicate
from ...analysis.points import Axis, Coverage, Points, iteration_predicates
from ...analysis.table import Span, Store
from ...errors import Unprovable
from ...ir import tree
from ...ir.sizes import element_bytes
from ...ir.tree import Path
from ...ir.vectors import first_index
from ..analyzed import AnalyzedKernel
from ..costs import iterations
from .carriers import Forwarded, forwarded_values
from .nests import Nest, masked_load


@dataclass(frozen=True, eq=False)
class Copy:
    """A copy that can be taken out of the statement at ``root``.

    ``nest`` has its destination, source, mask, fill and conversion, and replaces the ``stores``.
    """

    root: Path
    stores: tuple[Store, ...]
    nest: Nest
    buffers: tuple[int, ...]
    """The positions of the shared buffers that it fills or reads."""
    runs: int
    """About how often a block runs the root."""
    forwarded: tuple[Forwarded, ...]
    confined_by: str
    """Why its root is not a larger statement. A barrier or other side effect is not reported."""


class NotACopy(NamedTuple):
    """A store between global and shared memory that cannot be changed, and the reason."""

    store: Store
    buffers: tuple[int, ...]
    reason: str


class _Found(NamedTuple):
    nest: Nest
    stores: tuple[Store, ...]


def find_copies(
    kernel: AnalyzedKernel, is_wanted: Callable[[Store], bool]
) -> list[Copy | NotACopy]:
    """Describe the wanted stores between global and shared memory, in program order."""
    return list(_Recognizer(kernel).copies(is_wanted))


class _Recognizer:
    def __init__(self, kernel: AnalyzedKernel) -> None:
        self.kernel, self.table, self.invariance = kernel, kernel.table, kernel.invariance
        self.forwarded = forwarded_values(kernel)
        self.failures: dict[tuple[Path, Buffer], str] = {}

    def copies(self, is_wanted: Callable[[Store], bool]) -> Iterator[Copy | NotACopy]:
        stores = (store for stores in self.table.stores.values() for store in stores)
        taken: set[Path] = set()
        for store in sorted(filter(self._crosses, stores), key=lambda store: store.path):
            if store.path in taken or not (store.path in self.forwarded or is_wanted(store)):
                continue
            try:
                copies = self._copies_around(store)
            except Unprovable as reason:
                yield NotACopy(store, self._shared_buffers([store]), str(reason))
                continue
            taken.update(member.path for copy in copies for member in copy.stores)
            yield from copies

    def _crosses(self, store: Store) -> bool:
        """Return whether a store moves values from global to shared memory, or the other way."""
        if not store.accesses or not store.accesses[0].writes:
            return False
        if store.path in self.forwarded:
            return True
        sides = {tree.is_global(access.buffer) for access in store.accesses}
        is_shared = not tree.is_global(store.accesses[0].buffer)
        return len(sides) == 2 or (is_shared and self._carried_load(store) is not None)

    def _carried_load(self, store: Store) -> Var | None:
        """Return the variable that is stored, if it is bound to a load from global memory."""
        value = store.stmt.value
        if not isinstance(value, ir.Var):
            return None
        bound = defining_value(value, self.kernel.outline.definitions)
        return value if bound is not None and masked_load(bound) else None

    def _copies_around(self, store: Store) -> list[Copy]:
        """Return the copies into a store's buffer, from the outermost root that they can leave."""
        buffer, obstacle = self.table.root(store.stmt.buffer), ""
        for root in self._possible_roots(store.path):
            if (root, buffer) not in self.failures:
                try:
                    found = self._take_out(root, buffer)
                except Unprovable as reason:
                    self.failures[root, buffer] = str(reason)
                else:
                    copies = (f for f in found if any(map(self._crosses, f.stores)))
                    return [self._copy(root, each, obstacle) for each in copies]
            if not Span.of(root).holds_any(self.table.side_effects):
                obstacle = self.failures[root, buffer]
        raise Unprovable(self.failures[store.path, buffer])

    def _possible_roots(self, path: Path) -> Iterator[Path]:
        """Yield the loops and the branches around a store, outermost first, and then the store."""
        parent = None
        for depth in range(len(path)):
            stmt = tree.at(self.kernel.stmt, path[:depth])
            if isinstance(stmt, tirx.For | tirx.IfThenElse):
                has_pragma = isinstance(stmt, tirx.For) and _is_unroll_pragma(parent)
                yield path[: depth - 1] if has_pragma else path[:depth]
            parent = stmt
        yield path

    def _take_out(self, root: Path, buffer: Buffer) -> list[_Found]:
        """Return all stores to a buffer in ``root`` as nests, if they can run after the rest."""
        kernel, table, span = self.kernel, self.table, Span.of(root)
        kernel.dependences.require_commute(Effects(writes=[buffer]), span)
        stores = table.stores_in(buffer, span)
        found = self._nests(tree.at(kernel.stmt, root), root, root, stores)
        if stores[0].path != root:
            expressions = [expr for nest, _ in found for expr in nest.expressions]
            kernel.dependences.require_commute(expressions, span)
            destinations = [nest.destination for nest, _ in found]
            if kernel.declares_a_buffer_of(root, [*expressions, *destinations]):
                raise Unprovable(
                    "it uses a buffer that is declared in its loop", "copy-inner-buffer"
                )
        coverage = Coverage()
        if not all(self._covers_new_bytes(coverage, nest) for nest, _ in found):
            raise Unprovable("it may write an element more than once", "copy-writes-twice")
        return found

    def _covers_new_bytes(self, coverage: Coverage, nest: Nest) -> bool:
        if not nest.width:
            raise Unprovable("its elements do not fill whole bytes", "copy-packed-elements")
        index, axes, width = first_index(nest.index), nest.axes, nest.width
        if isinstance(index, tirx.Ramp):
            lane = Axis(Var("lane", index.base.ty), index.ty.dtype.lanes)
            index, axes = index.base + lane.variable * index.stride, (*axes, lane)
            width //= lane.extent
        unit, points = element_bytes(nest.destination.source), Points(self.kernel.affine, axes)
        return coverage.add(points.extent_of(index, unit, width, nest.predicates))

    def _nests(self, stmt: Stmt, path: Path, root: Path, stores: Sequence[Store]) -> list[_Found]:
        """Return the nests that some stores make within the statement at ``path``."""
        if stores[0].path == path:
            return [_Found(self._leaf(stores[0], root), (stores[0],))]
        inner: dict[int, list[_Found]] = {}
        for position, group in groupby(stores, key=lambda store: store.path[len(path)]):
            child = tree.at(stmt, (position,))
            inner[position] = self._nests(child, (*path, position), root, list(group))
        nests = [found for group in inner.values() for found in group]
        if isinstance(stmt, tirx.For):
            return [_Found(self._in_loop(stmt, nest, root), own) for nest, own in nests]
        if isinstance(stmt, tirx.IfThenElse):
            (condition,) = self._expanded([as_predicate(stmt.condition)], root)
            return self._in_branch(condition, inner.get(0, []), inner.get(1, []))
        if isinstance(stmt, tirx.SeqStmt) or _is_unroll_pragma(stmt):
            return nests
        raise Unprovable("it is inside a `while` loop or an attribute", "copy-in-while")

    def _leaf(self, store: Store, root: Path) -> Nest:
        value, forwarded = store.stmt.value, self.forwarded.get(store.path)
        if isinstance(forwarded, str):
            raise Unprovable(forwarded)
        if forwarded:
            value = forwarded.value
            self.kernel.dependences.require_commute(value, Span.between(forwarded.origin, root))
        elif (carrier := self._carried_load(store)) is not None:
            value = self.invariance.bound_value(carrier, root)
        index, value = self._expanded([store.stmt.indices[0], value], root)
        threads = tuple(self.kernel.overlap.thread_axes(store.scope))
        destination = tirx.BufferLoad(store.stmt.buffer, [index])
        return Nest(destination, value, threads, span=store.stmt.span)

    def _in_loop(self, loop: tirx.For, nest: Nest, root: Path) -> Nest:
        index = nest.index.base if isinstance(nest.index, tirx.Ramp) else nest.index
        overlap, buffer = self.kernel.overlap, nest.destination.source
        axis = overlap.loop_axis(loop, buffer, index)
        own = self._expanded(iteration_predicates([loop]), root)
        return replace(
            nest,
            loops=(axis, *nest.loops),
            predicates=(
                *own,
                *nest.predicates,
                *overlap.bounds_predicates(loop, axis, buffer, index),
            ),
            is_unrolled=nest.is_unrolled or loop.kind == tirx.ForKind.UNROLLED,
        )

    def _in_branch(
        self, condition: Expr, then: list[_Found], otherwise: list[_Found]
    ) -> list[_Found]:
        """Join two arms that store to the same elements. Otherwise each gets a predicate."""
        if len(then) == len(otherwise):
            joined = [self._joined(condition, a, b) for a, b in zip(then, otherwise, strict=True)]
            if all(joined):
                return [found for found in joined if found]
        predicated = (condition, then), (tree.negated(condition), otherwise)
        return [
            _Found(replace(nest, predicates=(predicate, *nest.predicates)), stores)
            for predicate, arm in predicated
            for nest, stores in arm
        ]

    def _joined(self, condition: Expr, then: _Found, otherwise: _Found) -> _Found | None:
        first, second = then.nest, otherwise.nest
        if [axis.extent for axis in first.loops] != [axis.extent for axis in second.loops]:
            return None
        renamed = {
            old.variable: tree.cast(new.variable, old.variable.ty.dtype)
            for old, new in zip(second.loops, first.loops, strict=True)
        }
        *predicates, index, value = (tree.substituted(expr, renamed) for expr in second.expressions)
        is_alike = (
            first.destination.source.same_as(second.destination.source)
            and len(predicates) == len(first.predicates)
            and all(map(self._are_equal, [*first.predicates, first.index], [*predicates, index]))
        )
        if not is_alike:
            return None
        nest = replace(first, value=tirx.if_then_else(condition, first.value, value))
        return _Found(nest, then.stores + otherwise.stores)

    def _are_equal(self, first: Expr, second: Expr) -> bool:
        indices = self.kernel.indices
        return tvm_ffi.structural_equal(first, second) or indices.of(first) is indices.of(second)

    def _expanded(self, exprs: list[Expr], root: Path) -> list[Expr]:
        """Return the expressions free of the variables that are defined inside the root."""
        return self.invariance.expanded(exprs, root, lambda _, path: tree.is_within(path, root))

    def _copy(self, root: Path, found: _Found, obstacle: str) -> Copy:
        """Complete a copy. ``obstacle`` is why its root is not the statement around it."""
        nest, stores = found
        outer = [(path, loop) for path, loop in stores[0].scope.loops if len(path) < len(root)]
        forwarded = (self.forwarded.get(store.path) for store in stores)
        carriers = tuple(each for each in forwarded if isinstance(each, Forwarded))
        buffers = self._shared_buffers(stores)
        return Copy(root, stores, nest, buffers, iterations(outer), carriers, obstacle)

    def _shared_buffers(self, stores: Sequence[Store]) -> tuple[int, ...]:
        """Return the buffer that some stores fill, or else those that they read."""
        positions, accesses = self.kernel.positions, stores[0].accesses
        if accesses[0].buffer in positions:
            return (positions[accesses[0].buffer],)
        read = (access.buffer for store in stores for access in store.accesses)
        return tuple(sorted({positions[buffer] for buffer in read if buffer in positions}))


def _is_unroll_pragma(stmt: Stmt | None) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and "unroll" in stmt.attr_key
