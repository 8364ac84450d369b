"""Reduces a kernel's IR to the steps that the verifier runs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..ir import effects, pointers, ptx, tree
from ..ir.dtypes import element_bits, whole_bytes
from ..ir.labels import Labels
from ..ir.pointers import Offset
from ..ir.sizes import size_in_bytes
from ..ir.tree import key
from ..ir.vectors import first_index, is_contiguous
from ..planner.model import Barrier, Commit, Wait
from .program import (
    Access,
    Assignment,
    Body,
    Branch,
    Fault,
    Kind,
    Loop,
    Program,
    Region,
    Shape,
    Statement,
    Step,
    Term,
)

_CONSTANTS = {tirx.IntImm, tirx.FloatImm, ir.StringImm}
_ONE = tirx.const(1, "int32")
_TAKE_NO_VALUES = {"tirx.buffer_data", "tirx.type_annotation"}
_LLVM_INTRINSIC = "tirx.call_llvm_intrin"
_WIDEST_STORE = 16
_ANY_LOADS = 63
"""The largest count of ``s_waitcnt``, with which it waits for no load."""


class _Place(NamedTuple):
    """Where a variable points: ``offset`` bytes into an array, for the sake of some buffer."""

    array: Buffer
    offset: Offset | None = ()
    buffer: int | None = None


def read(kernel: Stmt, labels: Labels, fence: str | None) -> Program:
    """Return a kernel's steps. ``fence`` names the LLVM intrinsic that each barrier must follow."""
    reader = _Reader(kernel, labels, fence)
    callbacks = [(ir.TensorLoad, reader.load), (ir.Call, reader.call)]
    tree.with_visitor(kernel, reader, callbacks, partial(reader.statement, kernel))
    return reader.program


class _Reader:
    def __init__(self, kernel: Stmt, labels: Labels, fence: str | None) -> None:
        self.kernel, self.labels, self.fence, self.program = kernel, labels, fence, Program()
        self.visit: Callable[[Any], None]
        self.body, self.places = self.program.body, dict[int, _Place]()
        self.regions: dict[tuple[int, int | None], Region] = {}
        self.accesses: list[Access] = []
        self.predicates: tuple[tuple[Term, bool], ...] = ()
        self.is_asynchronous = self.is_fenced = False

    def statement(self, stmt: Stmt) -> None:
        """Add a statement's steps to the current body."""
        _READERS.get(type(stmt), _Reader._other)(self, stmt)

    def _sequence(self, stmt: tirx.SeqStmt) -> None:
        for child in tree.children(stmt):
            self.statement(child)

    def _store(self, stmt: tirx.BufferStore) -> None:
        value, name = stmt.value, key(stmt.buffer)
        self.visit(value)
        self.visit(stmt.indices)
        if name in self.places:
            # TVM splits a vector load that may be misaligned, but not a contiguous store.
            dtype, alignment = tree.dtype_of(value), 1
            if dtype.lanes > 1 and is_contiguous(stmt.indices[0]):
                alignment = (
                    math.gcd(element_bits(dtype) // 8, _WIDEST_STORE) if whole_bytes(dtype) else 1
                )
            self._element(stmt, stmt.buffer, "copy" if self.is_asynchronous else "write", alignment)
        self._end_statement()
        if name in self.program.stores:
            self.program.stores[name] += 1
            self.body.steps.append(Assignment(name, Term(value, {})))
            self.body.matters = True

    def _evaluate(self, stmt: tirx.Evaluate) -> None:
        if type(call := stmt.value) is not ir.Call:
            return None
        name, args = effects.name_of(call), tree.elements(call.args)
        was_fenced, self.is_fenced = self.is_fenced, False
        if name == _LLVM_INTRINSIC:
            return self._llvm_intrinsic(call, args)
        self.program.has_warp_barriers |= effects.warp_barrier(name, args) is not None
        if not (events := effects.control_effects(name, args)):
            self._operands(name, args, is_statement=True)
            return self._end_statement()
        if self.fence and not was_fenced and Barrier() in events:
            self.program.faults.add(Fault("fence"))
        for event in events:
            self._event(event)

    def _llvm_intrinsic(self, call: ir.Call, args: list[Any]) -> None:
        """Read AMD's direct-to-LDS loads, each of them a group, and the waits that count them."""
        name = effects.llvm_name(call)
        self.is_fenced = name == self.fence
        if name == "llvm.amdgcn.global.load.lds" and (place := self._pointed_at(args[2])):
            self.visit(args[1])
            shape = Shape(place.offset or (), args[3].value, is_per_wave=True)
            self._add(place, "copy", lambda: shape)
        else:
            self._operands(_LLVM_INTRINSIC, args)
        self._end_statement()
        if name == "llvm.amdgcn.s.waitcnt" and isinstance(args[1], tirx.IntImm):
            loads_left = args[1].value & 15 | (args[1].value >> 14 & 3) << 4
            if loads_left < _ANY_LOADS:
                self._event(Wait(loads_left), groups=min(loads_left, 4))

    def _bind(self, stmt: tirx.Bind) -> None:
        if isinstance((value := stmt.value).ty, ir.PointerType):
            self._name(stmt.var, value)
        else:
            self.visit(value)
        self._end_statement()
        self.body.steps.append(Assignment(key(stmt.var), Term(value, {})))

    def _allocate(self, stmt: tirx.AllocBuffer) -> None:
        kind = (buffer := stmt.buffer).ty
        if (scope := kind.storage_scope) in tree.SHARED_SCOPES:
            self.places[key(buffer)] = _Place(buffer)
            self.program.arrays[key(buffer)] = size_in_bytes(buffer, self.kernel)
        elif scope == "local" and "float" not in str(kind.dtype.dtype) and _is_scalar(buffer):
            self.program.stores.setdefault(key(buffer), 0)

    def _declare(self, stmt: tirx.DeclBuffer) -> None:
        if tree.is_shared(stmt.buffer):
            self._name(stmt.buffer, stmt.data)
            self._end_statement()

    def _name(self, var: Var, pointer: Expr) -> None:
        """Record where a view or a bound pointer points."""
        if not (place := self._pointed_at(pointer)):
            return
        if (buffer := self.labels.buffer_of(var)) is not None:
            place = place._replace(buffer=buffer)
        elif self._label_of(pointer) is not None and place.offset and tree.is_buffer(var):
            self.program.pointers.append((self._region(place), place.offset))
        self.places[key(var)] = place

    def _attribute(self, stmt: tirx.AttrStmt) -> None:
        name, was_asynchronous = stmt.attr_key, self.is_asynchronous
        if name == "thread_extent":
            tag, var = tree.thread_axis(stmt)
            self.program.threads[key(var)] = tag
            self.program.extents.setdefault(tag, stmt.value)
        elif name == "async_wait_inflight_count" and isinstance(stmt.value, tirx.IntImm):
            self._event(Wait(stmt.value.value))
        self.is_asynchronous |= name == "async_scope"
        self.statement(stmt.body)
        self.is_asynchronous = was_asynchronous
        if name == "async_commit_queue_scope":
            self._event(Commit())

    def _if(self, stmt: tirx.IfThenElse) -> None:
        self.visit(stmt.condition)
        self._end_statement()
        arms = [*map(self._nested, tree.children(stmt))]
        if any(arm.matters for arm in arms):
            self.body.steps.append(Branch(Term(stmt.condition, {}), arms))

    def _loop(self, stmt: tirx.For | tirx.While) -> None:
        header, first = tree.loop_header(stmt), len(self.body.steps)
        for part in header:
            if type(part) is not tirx.IntImm:
                self.visit(part)
        self._end_statement()
        test = self.body.steps[first:]
        if (body := self._nested(stmt.body)).matters:
            is_for = isinstance(stmt, tirx.For)
            counter = key(stmt.loop_var) if isinstance(stmt, tirx.For) else None
            terms = [Term(part, {}) for part in [*header, _ONE][: 3 if is_for else 1]]
            self.body.steps.append(Loop(counter, terms, test, body))

    def _other(self, stmt: Stmt) -> None:
        if jump := effects.jump_of(stmt):
            self._event(jump)

    def _nested(self, stmt: Stmt) -> Body:
        outer, self.body = self.body, Body()
        self.statement(stmt)
        inner, self.body = self.body, outer
        outer.include(inner)
        return inner

    def _event(self, event: Step, groups: int | None = None) -> None:
        """Add an event. ``groups`` is how many iterations' copies a wait may leave in flight."""
        self.body.steps.append(event)
        self.body.matters = self.body.has_events = True
        if isinstance(event, Wait):
            groups = event.in_flight if groups is None else groups
            self.program.most_in_flight = max(self.program.most_in_flight, groups)

    def _end_statement(self) -> None:
        """Make one step of the accesses that were found since the last."""
        if self.accesses:
            self.body.steps.append(Statement(self.accesses))
            self.body.matters, self.accesses = True, []

    def load(self, load: ir.TensorLoad, _: Any) -> None:
        self.visit(load.indices)
        if key(source := load.source) in self.places:
            self._element(load, source, "read")

    def call(self, call: ir.Call, _: Any) -> None:
        if (name := effects.name_of(call)) in _TAKE_NO_VALUES:
            return None
        args = tree.elements(call.args)
        if name != "prim.if_then_else":
            return self._operands(name, args)
        self.visit(args[0])
        outer, condition = self.predicates, Term(args[0], {})
        for holds, arm in ((True, args[1]), (False, args[2])):
            self.predicates = (*outer, (condition, holds))
            self.visit(arm)
        self.predicates = outer

    def _element(self, node: Any, buffer: Buffer, kind: Kind, alignment: int = 1) -> None:
        """Record a load or a store."""
        place = self.places[key(buffer)]
        if place.buffer is None:
            place = place._replace(buffer=self.labels.buffer_of(node))
        self._add(place, kind, partial(_shape_of_element, node, buffer, place.offset), alignment)

    def _operands(self, name: str, args: list[Any], is_statement: bool = False) -> None:
        """Record what a call does through its pointers, and visit its other arguments."""
        if name == "tirx.address_of" and isinstance(args[0], ir.TensorLoad):
            return self.visit(args[0].indices)
        for position, arg in enumerate(args):
            if type(arg) in _CONSTANTS:
                continue
            if not (pointer := pointers.resolve(arg, self._is_shared)):
                self.visit(arg)
                continue
            place, dtype = self._place_of(pointer, arg), pointer.dtype
            unit = whole_bytes(dtype) if dtype and dtype.lanes == 1 else 0
            if is_statement and (step := ptx.operation(name, args)):
                operand = effects.operand_of(step, position, name, args)
            else:
                operand = effects.operand_at(position, name, args, unit)
            self._operand(place, operand, args, unit)
            if operand.writes and operand.completion == "token":
                self._region(place).is_filled_in_bulk = True

    def _operand(self, place: _Place, operand: effects.Operand, args: list[Any], unit: int) -> None:
        skip, pitch = (
            () if at is None or tree.is_constant(args[at], 0) else ((args[at], unit),)
            for at in (operand.skip, operand.stride)
        )
        is_known = operand.width and (unit or not (skip or pitch))
        shape = None
        if is_known and place.offset is not None:
            shape = Shape((*place.offset, *skip), operand.width, operand.rows, pitch, operand.lanes)
        outer = self.predicates
        if operand.predicate is not None:
            self.predicates = (*outer, (Term(operand.predicate, {}), True))
        kinds: list[Kind] = ["read"] if operand.reads and not operand.is_atomic else []
        if operand.writes:
            is_copy = operand.completion == "group"
            kinds.append("atomic" if operand.is_atomic else "copy" if is_copy else "write")
        for kind in kinds:
            alignment = 1 if operand.is_bound or operand.stride else operand.alignment
            self._add(place, kind, lambda: shape, alignment)
        self.predicates = outer

    def _add(
        self, place: _Place, kind: Kind, shape: Callable[[], Shape | None], alignment: int = 1
    ) -> None:
        region = self._region(place)
        self.accesses.append(Access(region, kind, shape, alignment, self.predicates))
        if kind != "read":
            self.body.written.add(region)
            self.body.has_copies |= kind == "copy"

    def _is_shared(self, var: Var) -> bool:
        return key(var) in self.places

    def _pointed_at(self, expr: Expr) -> _Place | None:
        """Return the place in shared memory that an expression points at, if any."""
        pointer = pointers.resolve(expr, self._is_shared)
        return self._place_of(pointer, expr) if pointer else None

    def _place_of(self, pointer: pointers.Pointer, expr: Expr) -> _Place:
        for operand in pointer.operands:
            self.visit(operand)
        array, start, buffer = self.places[key(pointer.base)]
        offset = None if start is None or pointer.offset is None else start + pointer.offset
        return _Place(array, offset, self._label_of(expr) if buffer is None else buffer)

    def _label_of(self, pointer: Expr) -> int | None:
        """Return the buffer whose element a pointer is the address of, if that has a label."""
        return self.labels.buffer_of(pointer.args[0]) if type(pointer) is ir.Call else None

    def _region(self, place: _Place) -> Region:
        """Return the region of a place. With no label, it is the whole array."""
        array = key(place.array)
        if not (region := self.regions.get((array, place.buffer))):
            if place.buffer is None:
                region = Region(str(place.array.name), array, 0, self.program.arrays[array])
            else:
                name, start, size = self.labels.slots[place.buffer]
                region = Region(name, array, start, size)
            self.regions[array, place.buffer] = region
            self.program.regions.append(region)
        return region


def _shape_of_element(node: Any, buffer: Buffer, start: Offset | None) -> Shape | None:
    """Return the bytes of a load or a store, given where its buffer starts."""
    unit, index = whole_bytes(buffer.ty.dtype.dtype), node.indices[0]
    if not unit or start is None:
        return None
    lanes = tree.dtype_of(index).lanes if is_contiguous(index) else 1
    return Shape((*start, (first_index(index), unit)), unit * lanes)


def _is_scalar(buffer: Buffer) -> bool:
    return all(tree.is_constant(extent, 1) for extent in buffer.ty.shape)


_READERS: dict[type, Callable[[_Reader, Any], None]] = {
    tirx.SeqStmt: _Reader._sequence,
    tirx.BufferStore: _Reader._store,
    tirx.Evaluate: _Reader._evaluate,
    tirx.Bind: _Reader._bind,
    tirx.AllocBuffer: _Reader._allocate,
    tirx.DeclBuffer: _Reader._declare,
    tirx.AttrStmt: _Reader._attribute,
    tirx.IfThenElse: _Reader._if,
    tirx.For: _Reader._loop,
    tirx.While: _Reader._loop,
}
