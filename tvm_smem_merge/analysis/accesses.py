"""Finds what an expression does to shared buffers, following views and pointers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tvm import ir

from ..ir import effects
from ..ir.sizes import element_bits, natural_alignment
from ..ir.tree import Expr, Var, key, listed
from .outline import Allocation, Kind, Offset, Region, Touch


class Pointer(NamedTuple):
    """An address in a shared buffer. ``element`` is the bytes that it points at, or 0."""

    buffer: int
    offset: Offset | None = ()
    element: int = 0

    def moved(self, count: Expr, unit: int) -> Pointer:
        offset = (*self.offset, (count, unit)) if self.offset is not None and unit else None
        return Pointer(self.buffer, offset, self.element)


def whole_bytes(dtype: Any) -> int:
    """Return the bytes in a scalar or vector, or 0 if its lanes do not start on bytes."""
    return element_bits(dtype) // 8 if dtype.bits >= 8 and dtype.lanes != 3 else 0


def _region(pointer: Pointer, use: effects.Use, args: list[Expr]) -> Region | None:
    start = pointer if use.skip is None else pointer.moved(args[use.skip], pointer.element)
    if not use.width or start.offset is None:
        return None
    pitch = () if use.stride is None else ((args[use.stride], pointer.element),)
    return Region(start.offset, use.width, use.rows, pitch, use.guard)


class Toucher:
    """Collects touches as ``visit`` calls it back for each load, call and variable."""

    def __init__(self, allocations: list[Allocation]) -> None:
        self.allocations = allocations
        self.pointers: dict[int, Pointer] = {}
        self.visit: Callable[[Any], None]
        self._touches: list[Touch] = []
        self._partial_sync = False

    def callbacks(self, variables: bool) -> list[tuple[type, Callable[..., None]]]:
        """Variables are many, and matter outside calls only if they are bound to pointers."""
        always: list[Any] = [(ir.TensorLoad, self._load), (ir.Call, self._call)]
        return [*always, (ir.Var, self._variable)] if variables else always

    @property
    def has_found(self) -> bool:
        return bool(self._touches) or self._partial_sync

    def take(self) -> tuple[tuple[Touch, ...], bool]:
        """Return the touches since the last call, and whether part of the block synchronised."""
        found = tuple(self._touches), self._partial_sync
        self._touches, self._partial_sync = [], False
        return found

    def access(self, buffer: Var, indices: Any, value: Expr, kind: Kind) -> None:
        """Note a load or store of ``value``. Its indices are visited too."""
        self.visit(indices)
        if (pointer := self.pointers.get(key(buffer))) is None:
            return

        def region() -> Region | None:
            start = self._element(pointer, indices).offset
            return None if start is None else Region(start, pointer.element)

        self._touch(Touch(pointer.buffer, kind, region), natural_alignment(value.ty.dtype))

    def name(self, var: Var, value: Expr, dtype: Any = None) -> Pointer | None:
        """Visit ``value``. If it is a pointer into shared memory, ``var`` now stands for it."""
        pointer = self._pointer(value)
        if pointer is None:
            self.visit(value)
            return None
        self.allocations[pointer.buffer].addressed = True
        if dtype is not None:
            pointer = pointer._replace(element=whole_bytes(dtype))
            self._align(pointer.buffer, natural_alignment(dtype))
        if self.pointers.setdefault(key(var), pointer) is not pointer:
            self._rebound(var, pointer)
        return pointer

    def call(self, name: str, args: list[Expr], result_is_used: bool) -> None:
        self._partial_sync |= effects.syncs_part_of_a_block(name, args, result_is_used)
        for element in effects.assigned_operands(name, args):
            if pointer := self.pointers.get(key(element.source)):
                self._touch(Touch(pointer.buffer, "write"), 1)
        for arg in args:
            if (pointer := self._pointer(arg)) is None:
                self.visit(arg)
                continue
            use = effects.use_of(name, args, pointer.element, result_is_used)
            for kind in use.kinds:
                region = partial(_region, pointer, use, args)
                self._touch(Touch(pointer.buffer, kind, region), use.alignment)
            self._pin(pointer.buffer, use.pins)

    def _rebound(self, var: Var, pointer: Pointer) -> None:
        """A name with two meanings: its offset is unknown, and so maybe is its buffer."""
        earlier = self.pointers[key(var)]
        self.pointers[key(var)] = pointer._replace(offset=None) if pointer.offset else pointer
        if earlier.buffer != pointer.buffer:
            self._escape(earlier)
            self._escape(pointer)

    def _load(self, load: Expr, _: Any) -> None:
        self.access(load.source, load.indices, load, "read")

    def _call(self, call: Expr, _: Any) -> None:
        if pointer := self._pointer(call):
            self._escape(pointer)
        else:
            self.call(effects.name_of(call), listed(call.args), result_is_used=True)

    def _variable(self, var: Var, _: Any) -> None:
        if pointer := self.pointers.get(key(var)):
            self._escape(pointer)

    def _pointer(self, expr: Expr) -> Pointer | None:
        """Return the shared address that ``expr`` is. If it is one, its parts are visited."""
        pointer = self._resolved(expr)
        pointee = pointer and getattr(expr.ty, "element_type", None)
        if pointer and isinstance(pointee, ir.PrimType) and pointee.dtype.bits:
            self._align(pointer.buffer, natural_alignment(pointee.dtype))
        return pointer

    def _resolved(self, expr: Expr) -> Pointer | None:
        if type(expr) is ir.Var:
            pointer = self.pointers.get(key(expr))
            if pointer:
                self.allocations[pointer.buffer].addressed = True
            return pointer
        if type(expr) is not ir.Call:
            return None
        args = listed(expr.args)
        match effects.name_of(expr):
            case "tirx.buffer_data":
                pointer = self._pointer(args[0])
                scalar = pointer and args[0].ty.dtype.dtype.lanes == 1
                return pointer._replace(element=0) if pointer and not scalar else pointer
            case "tirx.address_of" if isinstance(args[0], ir.TensorLoad):
                if pointer := self.pointers.get(key(args[0].source)):
                    self.visit(args[0].indices)
                    return self._element(pointer, args[0].indices)
            case "tirx.tvm_access_ptr":
                if pointer := self._pointer(args[1]):
                    self.visit(args[2])
                    dtype = args[0].ty.dtype
                    self._align(pointer.buffer, natural_alignment(dtype))
                    element = whole_bytes(dtype) if dtype.lanes == 1 else 0
                    return pointer.moved(args[2], element)._replace(element=element)
            case "tirx.handle_add_byte_offset" | "tirx.ptr_byte_offset":
                if pointer := self._pointer(args[0]):
                    self.visit(args[1])
                    return pointer.moved(args[1], 1)._replace(element=0)
            case "tirx.cuda.func_call" if args[0].value == effects.POINTER_OFFSET:
                if pointer := self._pointer(args[1]):
                    self.visit(args[2])
                    return Pointer(pointer.buffer, offset=None)
            case "tirx.cuda.cvta_generic_to_shared":
                return self._pointer(args[0])
            case "tirx.reinterpret" if isinstance(expr.ty, ir.PointerType):
                if pointer := self._pointer(args[0]):
                    return pointer._replace(element=0)
        return None

    def _element(self, pointer: Pointer, indices: Any) -> Pointer:
        return pointer.moved(indices[0], pointer.element if len(indices) == 1 else 0)

    def _touch(self, touch: Touch, alignment: int) -> None:
        self._touches.append(touch)
        self.allocations[touch.buffer].used = True
        self._align(touch.buffer, alignment)

    def _align(self, buffer: int, alignment: int) -> None:
        allocation = self.allocations[buffer]
        allocation.alignment = max(allocation.alignment, alignment)

    def _pin(self, buffer: int, reason: str) -> None:
        allocation = self.allocations[buffer]
        allocation.pinned = allocation.pinned or reason

    def _escape(self, pointer: Pointer) -> None:
        self._pin(pointer.buffer, "its pointer escapes")
        self._touch(Touch(pointer.buffer, "read"), effects.STOCK_ALIGNMENT)
        self._touch(Touch(pointer.buffer, "write"), effects.STOCK_ALIGNMENT)
