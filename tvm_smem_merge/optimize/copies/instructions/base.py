"""Says what a target must provide for async copies, and does the part that all targets share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ....analysis.affine import Affine
from ....devices import MemoryModel
from ....ir import tree
from ....ir.dtypes import whole_bytes
from ....ir.effects import COMMIT, WAIT
from ....ir.sizes import element_bytes
from ....ir.vectors import run_of
from ...memory.banks import WaveSpan
from ..async_copies import (
    Annotation,
    Chunk,
    annotations_in,
    is_annotation,
    map_annotations,
    rolled_loop,
)
from .unswitching import unswitched

IS_ALIGNED = "is_aligned"
"""The name of each local that holds the result of a test of alignment."""


class DestinationLayout(NamedTuple):
    """Where a copy's instructions write, with a row for each iteration and a column per thread.

    ``offsets`` are bytes from ``origin``, which all threads share, and are valid where ``active``
    holds. If ``is_interchangeable()``, the whole block runs the copy, and any thread that takes
    part can do another's work.
    """

    offsets: Any
    active: Any
    origin: Affine
    is_interchangeable: Callable[[], bool]


class AsyncCopyInstruction(ABC):
    """Plans and emits one target's async copies. The device's ``memory`` has their sizes."""

    can_scatter = True
    """Whether each thread names its own destination, so that a copy can skip padding."""

    def __init__(self, memory: MemoryModel) -> None:
        self.memory = memory

    @abstractmethod
    def source_alignment(self, size: int) -> int:
        """Return the alignment that the source of a copy of ``size`` bytes needs."""

    def wave_span(self, destination: DestinationLayout, size: int) -> WaveSpan | None:
        """Return what a wave fills at once, or None if each thread names its own destination.

        Raise ``Unprovable`` if the instruction cannot write to these places.
        """
        return None

    @abstractmethod
    def copy(self, chunk: Chunk, annotation: Annotation, span: Any) -> Stmt:
        """Return the statement that starts to copy one chunk, or fills it where its mask fails."""

    @abstractmethod
    def commit(self) -> Stmt:
        """Return the statement that closes a group of copies."""

    @abstractmethod
    def wait(self, groups: int, copies: int, are_issued: Expr) -> Stmt:
        """Return the wait that leaves some groups in flight.

        If ``are_issued`` holds, those groups have at least ``copies`` instructions in all.
        """

    @abstractmethod
    def is_aligned(self, pointer: Expr, alignment: int) -> Expr:
        """Return the run-time test of whether a pointer is a multiple of ``alignment``."""

    def before_copies(self) -> list[Stmt]:
        """Return the statements that must come between ordinary accesses and async copies."""
        return []

    def lower(self, kernel: Stmt, unswitch: bool = False) -> Stmt:
        """Return the kernel with instructions in place of all annotations, commits and waits.

        With ``unswitch``, the fall-back for misaligned tensors gets loops of its own.
        """

        def event(attr: tirx.AttrStmt) -> Stmt:
            if attr.attr_key == WAIT:
                groups, copies = attr.node
                return self.wait(groups, copies, attr.value)
            return self.commit() if attr.attr_key == COMMIT else attr

        lowering = _Lowering(self, kernel)
        lowered = lowering.lower_runs(kernel)
        lowered = unswitched(lowered, lowering.results.values()) if unswitch else lowered
        lowered = tree.mapped(lowered, (tirx.AttrStmt, event))
        return tree.edited(lowered, [((0,), lambda body: [*lowering.prologue, body])])


class _Lowering:
    """Lowers the annotations of one kernel, with tests of alignment and their fall-backs.

    TVM accepts a tensor at any address. Each test is made once, by the kernel's ``prologue``.
    """

    def __init__(self, instruction: AsyncCopyInstruction, kernel: Stmt) -> None:
        self.instruction = instruction
        self.views = {view.buffer for view in tree.find_all(kernel, tirx.DeclBuffer)}
        self.prologue: list[Stmt] = []
        self.results: dict[tvm_ffi.StructuralKey, Expr] = {}

    def lower_runs(self, stmt: Stmt) -> Stmt:
        """Lower each run of neighbouring annotations as one, so that they share a branch."""
        if is_annotation(stmt):
            return self._lower_run(stmt)
        if not annotations_in(stmt):
            return stmt
        if not isinstance(stmt, tirx.SeqStmt):
            return tree.with_children(stmt, [*map(self.lower_runs, tree.children(stmt))])
        lowered: list[Stmt] = []
        for share_a_branch, run in groupby(tree.children(stmt), key=_can_share_a_branch):
            if share_a_branch:
                lowered.append(self._lower_run(tree.sequence(list(run))))
            else:
                lowered += map(self.lower_runs, run)
        return tree.sequence(lowered)

    def _lower_run(self, run: Stmt) -> Stmt:
        copy, is_aligned = self.instruction.copy, self._is_aligned(run)

        def tested_under_its_mask(chunk: Chunk, annotation: Annotation, span: Any) -> Stmt:
            assert is_aligned is not None
            arguments = Chunk(chunk.destination, chunk.source), annotation, span
            slow = tree.renewed(_by_elements(*arguments))
            return masked(chunk, tirx.IfThenElse(is_aligned, copy(*arguments), slow))

        if is_aligned is None:
            lowered = _map_chunks(run, copy)
        elif all(map(_can_share_a_branch, tree.parts(run))):
            slow = tree.renewed(_map_chunks(run, _by_elements))
            lowered = tirx.IfThenElse(is_aligned, _map_chunks(run, copy), slow)
        else:
            lowered = _map_chunks(run, tested_under_its_mask)
        return tree.sequence([*self.instruction.before_copies(), lowered])

    def _is_aligned(self, run: Stmt) -> Expr | None:
        """Return the condition under which all copies of a run can be async, if there is one."""
        tests = [test for attr in annotations_in(run) for test in self._tests(attr)]
        if not tests:
            return None
        distinct = (each.key for each in dict.fromkeys(map(tvm_ffi.StructuralKey, tests)))
        test = reduce(tirx.And, distinct)
        if not self.views.isdisjoint(tree.find_all(test, ir.Var)):
            return test  # the tensor is a view, which the prologue cannot name
        if (key := tvm_ffi.StructuralKey(test)) not in self.results:
            local = tree.declared(IS_ALIGNED, 1, "int32", "local")
            store = tirx.BufferStore(local, tree.cast(test, "int32"), [0])
            self.prologue += [tirx.AllocBuffer(local), store]
            self.results[key] = tirx.NE(tirx.BufferLoad(local, [0]), tree.ZERO)
        return self.results[key]

    def _tests(self, attr: tirx.AttrStmt) -> list[Expr]:
        annotation = Annotation.of(attr)
        if not annotation.alignment:
            return []
        tensor = _chunk_of(attr).source.source
        elements = annotation.alignment // element_bytes(tensor)
        offsets = (
            is_multiple(tree.cast(offset, "uint64"), elements) for offset in annotation.offsets
        )
        return [self.instruction.is_aligned(tensor.data, annotation.alignment), *offsets]


def _chunk_of(attr: tirx.AttrStmt) -> Chunk:
    (store,) = tree.find_all(attr, tirx.BufferStore)
    return Chunk.of(store, Annotation.of(attr))


def _can_share_a_branch(stmt: Stmt) -> bool:
    """Return whether this is an async copy with a fill short enough to stand in both arms."""
    if not is_annotation(stmt):
        return False
    fill = _chunk_of(stmt).fill
    stores = [] if fill is None else tree.find_all(fill, tirx.BufferStore)
    return not any(tree.find_all(store.value, ir.TensorLoad) for store in stores)


def is_multiple(number: Expr, divisor: int) -> Expr:
    """Return the test of whether a uint64 is a multiple of a power of two."""
    low_bits = tirx.BitwiseAnd(number, tirx.const(divisor - 1, "uint64"))
    return tirx.EQ(low_bits, tirx.const(0, "uint64"))


def masked(chunk: Chunk, copy: Stmt) -> Stmt:
    """Return ``copy`` where the chunk's mask holds, and ordinary stores of its fill elsewhere."""
    return copy if chunk.mask is None else tirx.IfThenElse(chunk.mask, copy, chunk.fill)


def _map_chunks(run: Stmt, emit: Callable[[Chunk, Annotation, Any], Stmt]) -> Stmt:
    """Replace each annotation by its nest, with what ``emit`` gives in place of the store."""

    def emitted(annotation: Annotation, store: tirx.BufferStore) -> Stmt:
        return emit(Chunk.of(store, annotation), annotation, store.span)

    return map_annotations(
        run,
        lambda annotation, nest: tree.mapped(
            nest, (tirx.BufferStore, partial(emitted, annotation))
        ),
    )


def _by_elements(chunk: Chunk, annotation: Annotation, span: Any) -> Stmt:
    """Copy a chunk one element at a time. If either buffer's elements are vectors, go by those."""
    sides, step = (chunk.destination, chunk.source), ir.Var("element", ir.PrimType("int32"))
    dtype = max((side.ty.dtype for side in sides), key=lambda dtype: dtype.lanes)

    def place(side: ir.TensorLoad) -> tuple[Buffer, list[Expr]]:
        count = dtype.lanes // side.ty.dtype.lanes
        return side.source, [run_of(side.indices[0] + step * count, count)]

    buffer, indices = place(chunk.destination)
    store = tirx.BufferStore(buffer, tirx.BufferLoad(*place(chunk.source)), indices, span)
    return masked(chunk, rolled_loop(step, annotation.size // whole_bytes(dtype), store))
