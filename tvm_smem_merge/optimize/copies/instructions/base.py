"""Says what a target must provide for direct copies, and does the part that all targets share."""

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
from ...layouts import WaveSpan
from ..marks import Chunk, Mark, is_mark, map_marks, marks_in


class Landing(NamedTuple):
    """Where a copy's instructions write, with a row for each iteration and a column per thread.

    ``offsets`` are bytes from ``origin``, which all threads share, and are valid where ``active``
    holds. If ``is_interchangeable()``, the whole block runs the copy, and any thread that takes
    part can do another's work.
    """

    offsets: Any
    active: Any
    origin: Affine
    is_interchangeable: Callable[[], bool]


class DirectCopyInstruction(ABC):
    """Plans and emits one target's direct copies. The device's ``memory`` has their sizes."""

    def __init__(self, memory: MemoryModel) -> None:
        self.memory = memory

    @abstractmethod
    def source_alignment(self, size: int) -> int:
        """Return the alignment that the source of a copy of ``size`` bytes needs."""

    def wave_span(self, landing: Landing, size: int) -> WaveSpan | None:
        """Return what a wave fills at once, or None if each thread names its own destination.

        Raise ``Unprovable`` if the instruction cannot write to these places.
        """
        return None

    @abstractmethod
    def copy(self, chunk: Chunk, mark: Mark, span: Any) -> Stmt:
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
        """Return the statements that must come between ordinary accesses and direct copies."""
        return []

    def lower(self, kernel: Stmt) -> Stmt:
        """Return the kernel with real instructions in place of all marks, commits and waits."""

        def event(attr: tirx.AttrStmt) -> Stmt:
            if attr.attr_key == WAIT:
                groups, copies = attr.node
                return self.wait(groups, copies, attr.value)
            return self.commit() if attr.attr_key == COMMIT else attr

        return tree.mapped(self._lower_runs(kernel), (tirx.AttrStmt, event))

    def _lower_runs(self, stmt: Stmt) -> Stmt:
        """Lower each run of neighbouring marks as one."""
        if is_mark(stmt):
            return self._lower_run(stmt)
        if not marks_in(stmt):
            return stmt
        if not isinstance(stmt, tirx.SeqStmt):
            return tree.with_children(stmt, [*map(self._lower_runs, tree.children(stmt))])
        lowered: list[Stmt] = []
        for are_marks, run in groupby(tree.children(stmt), key=is_mark):
            if are_marks:
                lowered.append(self._lower_run(tree.sequence(list(run))))
            else:
                lowered += map(self._lower_runs, run)
        return tree.sequence(lowered)

    def _lower_run(self, run: Stmt) -> Stmt:
        """Lower some marks under one test of alignment, with a fall-back for when it fails.

        TVM accepts a tensor at any address. A compiler would turn a short fall-back into predicated
        instructions, which take time even when they are skipped, so neighbours share theirs.
        """
        fast = map_marks(run, partial(_map_chunk, self.copy))
        tests = [test for attr in marks_in(run) for test in self._alignment_tests(attr)]
        if tests:
            distinct = (each.key for each in dict.fromkeys(map(tvm_ffi.StructuralKey, tests)))
            slow = tree.renewed(map_marks(run, partial(_map_chunk, _by_elements)))
            fast = tirx.IfThenElse(reduce(tirx.And, distinct), fast, slow)
        return tree.sequence([*self.before_copies(), fast])

    def _alignment_tests(self, attr: tirx.AttrStmt) -> list[Expr]:
        mark = Mark.of(attr)
        if not mark.alignment:
            return []
        (store,) = tree.find_all(attr, tirx.BufferStore)
        tensor = Chunk.of(store, mark).source.source
        elements = mark.alignment // element_bytes(tensor)
        offsets = (is_multiple(tree.cast(offset, "uint64"), elements) for offset in mark.offsets)
        return [self.is_aligned(tensor.data, mark.alignment), *offsets]


def is_multiple(number: Expr, divisor: int) -> Expr:
    """Return the test of whether a uint64 is a multiple of a power of two."""
    low_bits = tirx.BitwiseAnd(number, tirx.const(divisor - 1, "uint64"))
    return tirx.EQ(low_bits, tirx.const(0, "uint64"))


def masked(chunk: Chunk, copy: Stmt) -> Stmt:
    """Return ``copy`` where the chunk's mask holds, and ordinary stores of its fill elsewhere."""
    if chunk.mask is None:
        return copy
    return tirx.IfThenElse(chunk.mask, copy, tree.sequence(chunk.fills))


def _map_chunk(emit: Callable[[Chunk, Mark, Any], Stmt], mark: Mark, nest: Stmt) -> Stmt:
    def emitted(store: tirx.BufferStore) -> Stmt:
        return emit(Chunk.of(store, mark), mark, store.span)

    return tree.mapped(nest, (tirx.BufferStore, emitted))


def _by_elements(chunk: Chunk, mark: Mark, span: Any) -> Stmt:
    """Copy a chunk one element at a time. If either buffer's elements are vectors, go by those."""
    sides, step = (chunk.destination, chunk.source), ir.Var("element", ir.PrimType("int32"))
    dtype = max((side.ty.dtype for side in sides), key=lambda dtype: dtype.lanes)

    def place(side: ir.TensorLoad) -> tuple[Buffer, list[Expr]]:
        count = dtype.lanes // side.ty.dtype.lanes
        return side.source, [run_of(side.indices[0] + step * count, count)]

    buffer, indices = place(chunk.destination)
    store = tirx.BufferStore(buffer, tirx.BufferLoad(*place(chunk.source)), indices, span)
    loop = tirx.For(step, 0, mark.size // whole_bytes(dtype), tirx.ForKind.SERIAL, store)
    return masked(chunk, loop)
