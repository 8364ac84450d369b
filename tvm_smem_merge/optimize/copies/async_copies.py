"""Represents async copies and their waits in the IR, in a form that belongs to no target.

    with T.attr(facts, "tvm_smem_merge.direct_copy", rank):
        for i in range(2):
            a[ramp(i * 256 + tx * 4, 1, 4)] = T.if_then_else(i < n, A[ramp(..., 1, 4)], 0.0)

An annotation holds a nest with one store, each run of which becomes one instruction. The nest
writes no byte twice. Layouts and pipelining treat the store like any other, and the planner knows
that it is asynchronous. The modules in ``instructions/`` replace all annotations at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ...analysis.points import Axis
from ...ir import tree
from ...ir.effects import COMMIT, DIRECT_COPY, WAIT
from ...ir.vectors import first_index, run_of
from ..memory.banks import WaveSpan
from .nests import Nest, masked_load, with_branches


class Annotation(NamedTuple):
    """What is known of an async copy, besides its nest."""

    size: int
    """The bytes that one instruction copies."""
    group: int
    """The number of the original stores that one instruction replaces."""
    rank: Expr
    """The thread's number in its block."""
    alignment: int = 0
    """If not 0, the source's pointer must be tested at run time for this alignment."""
    offsets: tuple[Expr, ...] = ()
    """Parameters that count the source's elements, and must be tested for the same alignment."""
    wave: WaveSpan | None = None
    """What a wave fills at once, if the instruction makes its lanes land side by side."""
    is_prefetch: bool = False
    """Whether a pipeline waits for it."""

    def around(self, nest: Stmt) -> Stmt:
        """Return the annotated statement."""
        numbers = [self.size, self.group, self.alignment, self.is_prefetch]
        facts = [numbers, list(self.offsets), list(self.wave or ())]
        return tirx.AttrStmt(facts, DIRECT_COPY, self.rank, nest)

    @classmethod
    def of(cls, stmt: tirx.AttrStmt) -> Annotation:
        """Read the annotation of an annotated statement."""
        (size, group, alignment, is_prefetch), offsets, wave = stmt.node
        span = WaveSpan(*wave) if wave else None
        return cls(size, group, stmt.value, alignment, tuple(offsets), span, is_prefetch)


class Chunk(NamedTuple):
    """The store of an annotation, taken apart. ``fill`` does its work where ``mask`` fails."""

    destination: ir.TensorLoad
    source: ir.TensorLoad
    mask: Expr | None = None
    fill: Stmt | None = None

    @classmethod
    def of(cls, store: tirx.BufferStore, annotation: Annotation) -> Chunk:
        """Take an annotated store apart. Each side is given by its first element."""
        load = masked_load(store.value)
        assert load
        destination = tirx.BufferLoad(store.buffer, [first_index(store.indices[0])])
        source = tirx.BufferLoad(load.source.source, [first_index(load.source.indices[0])])
        fill = (
            None if load.fill is None else with_branches(_fill(store, load.fill, annotation.group))
        )
        return cls(destination, source, load.mask, fill)


def _fill(store: tirx.BufferStore, value: Expr, group: int) -> Stmt:
    """Return the ordinary stores of a group's fill, which ``joined`` has put together."""
    first, count = first_index(store.indices[0]), store.indices[0].ty.dtype.lanes // group

    def member(number: Expr, part: Expr) -> Stmt:
        index = run_of(first + tree.cast(number * count, first.ty.dtype), count)
        return tirx.BufferStore(store.buffer, part, [index], store.span)

    if group == 1:
        return member(tree.ZERO, value)
    assert isinstance(value, tirx.Shuffle)
    binding = value.vectors[0]
    assert isinstance(binding, tirx.Let)
    stores = member(binding.var, binding.body)
    if tree.find_all(binding.body, ir.TensorLoad):
        return rolled_loop(binding.var, group, stores)
    return tirx.For(binding.var, 0, group, tirx.ForKind.SERIAL, stores)


def rolled_loop(variable: Var, extent: int, body: Stmt) -> Stmt:
    """Return a loop that the device's compiler may not unroll, for a path that is seldom taken.

    Unrolled, it would hold several iterations' values in registers, which every path pays for.
    """
    annotations = {"disable_unroll": True}
    return tirx.For(variable, 0, extent, tirx.ForKind.SERIAL, body, None, annotations)


def joined(member: Nest, group: Axis) -> Nest:
    """Return one nest whose store does the work of a whole group, which must be contiguous.

    ``member`` does the work of the member whose number is the group's variable.
    """
    first = member.substituted({group.variable: tree.ZERO})
    assert first.load and member.load

    def widened(element: ir.TensorLoad) -> ir.TensorLoad:
        index = element.indices[0]
        run = run_of(first_index(index), index.ty.dtype.lanes * group.extent)
        return tirx.BufferLoad(element.source, [run])

    value: Expr = widened(first.load.source)
    if first.load.mask is not None:
        fill = first.load.fill
        if group.extent > 1:
            assert member.load.fill is not None
            numbers = (tirx.const(number, "int32") for number in range(group.extent))
            fills = [tree.renewed(tirx.Let(group.variable, n, member.load.fill)) for n in numbers]
            fill = tirx.Shuffle(fills, [*range(value.ty.dtype.lanes)])
        value = tirx.if_then_else(first.load.mask, value, fill)
    return first.with_expressions([*first.predicates, widened(first.destination).indices[0], value])


def is_annotation(stmt: Stmt) -> TypeGuard[tirx.AttrStmt]:
    """Return whether a statement is an annotated async copy."""
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == DIRECT_COPY


def annotations_in(stmt: Stmt) -> list[tirx.AttrStmt]:
    """Return the annotated async copies in a statement."""
    return [attr for attr in tree.find_all(stmt, tirx.AttrStmt) if is_annotation(attr)]


def map_annotations(stmt: Stmt, change: Callable[[Annotation, Stmt], Stmt]) -> Stmt:
    """Replace each annotated statement by what ``change`` makes of its annotation and its nest."""

    def changed(attr: tirx.AttrStmt) -> Stmt:
        return change(Annotation.of(attr), attr.body) if is_annotation(attr) else attr

    return tree.mapped(stmt, (tirx.AttrStmt, changed))


def commit() -> Stmt:
    """Return what closes a thread's group of async copies."""
    return tirx.AttrStmt(0, COMMIT, 0, tirx.Evaluate(0))


def wait(groups: int = 0, fills: Stmt | None = None, are_issued: Expr | None = None) -> Stmt:
    """Return what waits for all of a thread's groups but the latest ``groups``.

    Some targets count instructions instead of groups. For those, ``fills`` is what a group holds,
    and ``are_issued`` is true if the groups left in flight hold it, and false if any is empty.
    """
    copies = 0 if fills is None else groups * _least_copies(fills)
    condition = tirx.const(True, "bool") if are_issued is None else are_issued
    return tirx.AttrStmt([groups, copies], WAIT, condition, tirx.Evaluate(0))


def _least_copies(stmt: Stmt, is_annotated: bool = False) -> int:
    """Return how many instructions a statement's annotations are sure to issue in every thread."""
    match stmt:
        case tirx.BufferStore():
            return int(is_annotated and isinstance(stmt.value, ir.TensorLoad))
        case tirx.For(extent=tirx.IntImm() as extent) if stmt.step is None:
            return max(extent.value, 0) * _least_copies(stmt.body, is_annotated)
        case tirx.AttrStmt() if stmt.attr_key == DIRECT_COPY:
            return 0 if Annotation.of(stmt).alignment else _least_copies(stmt.body, True)
        case tirx.AttrStmt() | tirx.SeqStmt():
            return sum(_least_copies(child, is_annotated) for child in tree.children(stmt))
    return 0
