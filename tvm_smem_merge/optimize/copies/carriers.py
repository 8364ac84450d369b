"""Sees through a local that carries a copy's values from global to shared memory.

for i in range(4):
    held[i] = A[i, tx]
for i in range(4):
    a[i * 64 + tx] = held[i]            this store copies A[i, tx]
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ...analysis.points import Axis, Points
from ...analysis.table import Span, Store
from ...errors import Unprovable
from ...ir import tree
from ...ir.tree import Path
from ...ir.vectors import first_index
from ..analyzed import AnalyzedKernel
from .nests import masked_load


class Forwarded(NamedTuple):
    """What a store to shared memory takes from ``local``: the ``value`` stored at ``origin``."""

    local: Buffer
    origin: Path
    value: Expr


class _Context(NamedTuple):
    """The loops and predicates around a store, and the local's elements at each iteration."""

    loops: list[Axis]
    predicates: list[Expr]
    elements: Any


def forwarded_values(kernel: AnalyzedKernel) -> dict[Path, Forwarded | str]:
    """Return, for each store that drains a carrying local, its value or why that is not known."""
    drains: dict[Buffer, list[Store]] = {}
    for buffer in kernel.positions:
        for store in kernel.table.stores.get(buffer, ()):
            if isinstance(value := store.stmt.value, ir.TensorLoad) and tree.is_local(value.source):
                drains.setdefault(value.source, []).append(store)
    result: dict[Path, Forwarded | str] = {}
    for local, stores in drains.items():
        fills = kernel.table.stores.get(local, [])
        if fills and all(masked_load(fill.stmt.value) for fill in fills):
            try:
                result |= _match_all(kernel, local, fills, stores)
            except Unprovable as reason:
                refusal = f"it passes through {local.name}, and {reason}"
                result |= {store.path: refusal for store in stores}
    return result


def _match_all(
    kernel: AnalyzedKernel, local: Buffer, fills: list[Store], drains: list[Store]
) -> dict[Path, Forwarded]:
    """Pair each drain with the latest fill of its elements, in one pass over both."""
    if local not in kernel.dependences.plain_locals or kernel.load_counts[local] > len(drains):
        raise Unprovable("that local has other uses", "local-other-uses")
    latest: dict[int, Store] = {}
    forwarded: dict[Path, Forwarded] = {}
    for store in sorted([*fills, *drains], key=lambda store: store.path):
        elements = _all_elements(kernel, store)
        if store.stmt.buffer.same_as(local):
            latest |= dict.fromkeys(elements, store)
            continue
        fill = latest.get(elements[0])
        if fill is None or any(latest.get(element) is not fill for element in elements):
            raise Unprovable(
                "that local is not filled in the same order as it is read", "local-several-fills"
            )
        forwarded[store.path] = Forwarded(local, fill.path, _forwarded(kernel, local, fill, store))
    return forwarded


def _forwarded(kernel: AnalyzedKernel, local: Buffer, fill: Store, drain: Store) -> Expr:
    """Return the fill's value in terms of the drain's loops, if each iteration reads its twin."""
    depth, table = tree.common_depth(fill.path, drain.path), kernel.table
    filling, draining = fill.path[: depth + 1], drain.path[: depth + 1]
    written, read = (_context(kernel, store, depth) for store in (fill, drain))
    # A store later in the drain's loop, or earlier in the fill's, runs between other iterations.
    others = (s for path in (filling, draining) for s in table.stores_in(local, Span.of(path)))
    clobbered = {e for store in others if store is not fill for e in _all_elements(kernel, store)}
    if (
        [axis.extent for axis in written.loops] != [axis.extent for axis in read.loops]
        or not np.array_equal(written.elements, read.elements)
        or len(np.unique(read.elements)) < read.elements.size
        or not clobbered.isdisjoint(read.elements.ravel().tolist())
    ):
        raise Unprovable("that local is not filled in the same order as it is read", "local-order")
    span = Span(filling, draining)
    if Span(fill.path, drain.path).holds_any(kernel.shared_reads):
        raise Unprovable("the local prefetches it across other work", "local-prefetches")
    *given, value = _expanded(kernel, [*written.predicates, fill.stmt.value], filling)
    kernel.dependences.require_commute([*given, value], span)
    if kernel.declares_a_buffer_of(filling, [*given, value]):
        raise Unprovable(
            "it uses a view that is declared in the loop that fills the local", "local-inner-view"
        )
    pairs = zip(written.loops, read.loops, strict=True)
    renamed = {old.variable: tree.cast(new.variable, old.variable.ty.dtype) for old, new in pairs}
    wanted = _expanded(kernel, read.predicates, draining)
    if not tvm_ffi.structural_equal(
        [tree.substituted(predicate, renamed) for predicate in given], wanted
    ):
        raise Unprovable(
            "that local is filled and read under different conditions", "local-conditions"
        )
    return tree.substituted(value, renamed)


def _expanded(kernel: AnalyzedKernel, exprs: list[Expr], within: Path) -> list[Expr]:
    """Return the expressions free of the variables that are defined in a statement."""
    return kernel.invariance.expanded(exprs, within, lambda _, path: tree.is_within(path, within))


def _context(kernel: AnalyzedKernel, store: Store, depth: int) -> _Context:
    """Return what lies between the sequence at ``depth`` and a store, which must be simple."""
    loops, predicates = list[Axis](), list[Expr]()
    sequence, *inner = _ancestors(kernel, store.path, depth)
    is_simple = isinstance(sequence, tirx.SeqStmt)
    for stmt, position in zip(inner, store.path[depth + 1 :], strict=True):
        if isinstance(stmt, tirx.For) and isinstance(stmt.extent, tirx.IntImm):
            is_simple &= tree.counts_from_zero(stmt)
            loops.append(Axis(stmt.loop_var, stmt.extent.value))
        elif isinstance(stmt, tirx.IfThenElse) and position == 0:
            predicates.append(stmt.condition)
        else:
            is_simple &= isinstance(stmt, tirx.SeqStmt | tirx.AttrStmt)
    if not is_simple or Span.of(store.path[: depth + 1]).holds_any(kernel.table.side_effects):
        raise Unprovable(
            "that local is not filled and read by simple loops in one sequence",
            "local-control-flow",
        )
    return _Context(loops, predicates, _elements(kernel, store, loops))


def _ancestors(kernel: AnalyzedKernel, path: Path, depth: int) -> Iterator[tirx.Stmt]:
    return (tree.at(kernel.stmt, path[:end]) for end in range(depth, len(path)))


def _all_elements(kernel: AnalyzedKernel, store: Store) -> list[int]:
    """Return every element of the local that a fill or a drain may use."""
    used = kernel.indices.of(first_index(_local_index(store))).variables
    loops = (loop for _, loop in store.scope.loops if isinstance(loop, tirx.For))
    axes = [
        Axis(loop.loop_var, loop.extent.value)
        for loop in loops
        if isinstance(loop.extent, tirx.IntImm)
        and tree.counts_from_zero(loop)
        and kernel.indices.of(loop.loop_var) in used
    ]
    return _elements(kernel, store, axes).ravel().tolist()


def _elements(kernel: AnalyzedKernel, store: Store, loops: list[Axis]) -> Any:
    """Return the local's elements, with a row for each iteration and a column for each lane."""
    index = _local_index(store)
    first = first_index(index)
    firsts = Points(kernel.affine, loops).values(first) if first.ty.dtype.lanes == 1 else None
    if firsts is None:
        raise Unprovable(
            "the elements of that local that it uses are not known at build time",
            "local-unknown-elements",
        )
    return firsts[:, None] + np.arange(index.ty.dtype.lanes)


def _local_index(store: Store) -> Expr:
    value = store.stmt.value
    if tree.is_local(store.stmt.buffer):
        return store.stmt.indices[0]
    assert isinstance(value, ir.TensorLoad)
    return value.indices[0]
