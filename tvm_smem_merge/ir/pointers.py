"""Resolves a pointer expression to the variable that it starts from, and an offset.

T.address_of(a[i])                       a, plus i elements
T.tvm_access_ptr(half, a.data, i, ...)   a, plus i halves
T.handle_add_byte_offset(p, 8)           p, plus 8 bytes
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from tvm import DataType, ir, tirx
from tvm.ir import Expr, Var

from .dtypes import natural_alignment, whole_bytes
from .effects import moves_pointer, name_of
from .tree import ZERO, is_buffer

Offset = tuple[tuple[Expr, int], ...]
"""A byte offset: the sum of each expression times its factor."""

_TO_SHARED = "tirx.cuda.cvta_generic_to_shared"


class Pointer(NamedTuple):
    """An address that is ``offset`` bytes past ``base``, which is a buffer or a bound pointer.

    ``dtype`` is the type that it points at. It and ``offset`` are None if they are unknown.
    ``operands`` are the expressions that computing the address evaluates, and ``alignment`` is what
    the types on the way require of ``base``. ``is_through_element`` says that it comes from
    ``address_of`` an element, and not from the buffer's data pointer.
    """

    base: Var
    dtype: DataType | None
    offset: Offset | None = ()
    operands: tuple[Expr, ...] = ()
    alignment: int = 1
    is_through_element: bool = False

    @property
    def element_index(self) -> Expr | None:
        """The index of the buffer element that this points at, or None if that is not evident."""
        base, offset = self.base, self.offset
        if not is_buffer(base) or self.dtype != base.ty.dtype.dtype or offset is None:
            return None
        if len(offset) > 1 and any(unit != whole_bytes(base.ty.dtype.dtype) for _, unit in offset):
            return None
        return reduce(operator.add, (count for count, _ in offset)) if offset else ZERO

    def moved(self, count: Expr, unit: int, dtype: DataType | None) -> Pointer:
        """Return the pointer to ``dtype`` that is ``count`` times ``unit`` bytes further on.

        A ``unit`` of 0 makes the offset unknown.
        """
        first = count.base if isinstance(count, tirx.Ramp) else count
        is_known = unit and first.ty.dtype.lanes == 1
        offset = (*self.offset, (first, unit)) if self.offset is not None and is_known else None
        alignment = max(self.alignment, natural_alignment(dtype) if dtype else 1)
        operands = (*self.operands, count)
        return Pointer(self.base, dtype, offset, operands, alignment, self.is_through_element)


def resolve(expr: Expr, is_wanted: Callable[[Var], object]) -> Pointer | None:
    """Return what ``expr`` points at, if it is a pointer that starts from a wanted variable."""
    if type(expr) is Var:
        pointer = Pointer(expr, _pointee(expr)) if is_wanted(expr) else None
    else:
        pointer = _of_call(expr, is_wanted) if type(expr) is ir.Call else None
    if pointer and (pointee := _pointee(expr)):
        return pointer._replace(alignment=max(pointer.alignment, natural_alignment(pointee)))
    return pointer


def in_place_of(pointer: Expr, element: ir.TensorLoad) -> Expr:
    """Return an element's address in the form that ``pointer`` has: generic or shared."""
    address = tirx.address_of(element)
    if isinstance(pointer, ir.Call) and name_of(pointer) == _TO_SHARED:
        return ir.Call(pointer.op, [address], ret_ty=pointer.ty)
    return address


def _pointee(expr: Expr) -> DataType | None:
    """Return the type that a buffer or a typed pointer points at, or None if it has none."""
    kind = expr.ty.dtype if is_buffer(expr) else getattr(expr.ty, "element_type", None)
    if type(kind) is not ir.PrimType:
        return None
    dtype = kind.dtype
    return dtype if dtype.bits else None  # void has no bits


def _of_call(call: ir.Call, is_wanted: Callable[[Var], object]) -> Pointer | None:
    match name_of(call):
        case name if name in ("tirx.buffer_data", _TO_SHARED):
            return resolve(call.args[0], is_wanted)
        case "tirx.address_of" if isinstance(load := call.args[0], ir.TensorLoad):
            if is_wanted(load.source):
                indices, dtype = list(load.indices), load.source.ty.dtype.dtype
                pointer = Pointer(load.source, dtype, is_through_element=True)
                unit = whole_bytes(dtype) if len(indices) == 1 else 0  # 0: the offset is unknown
                for index in indices:
                    pointer = pointer.moved(index, unit, dtype)
                return pointer
        case "tirx.tvm_access_ptr":
            if start := resolve(call.args[1], is_wanted):
                dtype = call.args[0].ty.dtype
                return start.moved(call.args[2], whole_bytes(dtype), dtype)
        case "tirx.handle_add_byte_offset" | "tirx.ptr_byte_offset" | "tirx.ptx.addr":
            if start := resolve(call.args[0], is_wanted):
                return start.moved(call.args[1], 1, None)
        case "tirx.cuda.func_call" if moves_pointer(name_of(call), call.args):
            if start := resolve(call.args[1], is_wanted):
                # The helper is a C++ template, so its offset counts elements of the pointee type.
                kind = start.dtype if start.is_through_element else None
                return start.moved(call.args[2], whole_bytes(kind) if kind else 0, kind)
        case "tirx.reinterpret" if isinstance(call.ty, ir.PointerType):
            if start := resolve(call.args[0], is_wanted):
                return start._replace(dtype=None)
    return None
