"""Reads the shapes, the layouts and the places that an author gave a function's buffers."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from tvm import ir, s_tir, tirx

from ...ir.tree import find_all, is_buffer, is_shared
from ...passes.manual_pools import owners
from ..block import Block
from ..expressions import bits_of
from ..naming import Scene, Shape
from ..statements import Statements
from ..values import Value
from .lowering import Lowered


def scene_of(written: Any, lowered: Lowered, host: Block) -> Scene:
    """Return what is known of a function's buffers before it runs. ``host`` evaluates layouts.

    Shapes are taken once TVM has shrunk each buffer to the part that is used. TIRx's pipeline has
    no such step, so there they come from the function as ``written``.
    """
    widened = {
        str(buffer.name): buffer.ty.dtype.dtype.bits
        for func in lowered.legalized.values()
        for buffer in _buffers(func)
        if str(buffer.ty.dtype.dtype).startswith(("float16", "float32"))
    }
    shapes: dict[str, list[Shape]] = {}
    for func in lowered.compacted.values() or [written]:
        blocks = find_all(func.body, s_tir.SBlock)
        marked = (block for block in blocks if block.annotations.get("permuted_layout"))
        permuted = {region.source for block in marked for region in (*block.reads, *block.writes)}
        for buffer in _buffers(func):
            name, dtype = str(buffer.name), buffer.ty.dtype.dtype
            if shape := _shape(buffer, host, buffer in permuted):
                # For a device that lacks these types, TVM keeps them in wider ones.
                if str(dtype).startswith(("bfloat", "float8")) and name in widened:
                    shape = shape._replace(bits=widened[name] * dtype.lanes)
                shapes.setdefault(name, []).append(shape)
    scene = Scene(shapes)
    for parameter in filter(is_buffer, written.params):
        if _has_layout(parameter) and (shape := _shape(parameter, host)):
            scene.arrays[str(parameter.name)] = [shape]
    # Lowering folds the offsets in an author's pool into the indices.
    for buffer in set(owners(written).values()):
        if shape := _shape(buffer, host):
            start = int(buffer.ty.elem_offset) * shape.bits // 8
            scene.place(str(buffer.name), start, shape.length * shape.bits // 8, shape.bits)
    return scene


def _buffers(func: Any) -> list[Any]:
    """Return the buffers that a function allocates or declares."""
    blocks = find_all(func.body, s_tir.SBlock)
    buffers = [buffer for block in blocks for buffer in block.alloc_buffers]
    buffers += [allocation.buffer for allocation in find_all(func.body, tirx.AllocBuffer)]
    return buffers + [view.buffer for view in find_all(func.body, tirx.DeclBuffer)]


def _integers(exprs: Iterable[Any]) -> tuple[int, ...]:
    """Return the values of some expressions, or nothing unless all are positive constants."""
    values = tuple(expr.value if isinstance(expr, tirx.IntImm) else 0 for expr in exprs)
    return values if all(value > 0 for value in values) else ()


def _has_layout(buffer: Any) -> bool:
    return buffer.ty.layout is not None and not buffer.ty.layout.is_trivial()


def _shape(buffer: Any, host: Block, is_permuted: bool = False) -> Shape | None:
    """Return a buffer's shape, or None unless its extents and its strides are constant."""
    if not (extents := _integers(buffer.ty.shape)):
        return None
    shape = Shape.dense(extents, bits_of(buffer))
    if _has_layout(buffer):
        return shape._replace(indices=partial(_laid_out, buffer.ty.layout, extents, host))
    if len(buffer.ty.strides):
        if not (strides := _integers(buffer.ty.strides)):
            return None
        strided = Shape.strided(extents, strides, shape.bits)
        # Beside a layout, strides decide only the size of the allocation.
        shape = strided if buffer.ty.layout is None else shape._replace(length=strided.length)
    if is_permuted and is_shared(buffer) and len(extents) > 1:
        return shape._replace(indices=partial(_unpermuted, shape, extents[-1]))
    return shape


def _laid_out(
    layout: Any, extents: tuple[int, ...], host: Block, position: int
) -> list[int] | None:
    """Return the indices of the element that one of TIRx's layouts puts at a position.

    Return None if there is none, or several, as where a layout deals elements out to threads.
    """
    number, statements = ir.Var("number", ir.PrimType("int32")), Statements("a layout")
    place = layout.apply(number).get("m")
    if place is None or any(not var.same_as(number) for var in find_all(place, ir.Var)):
        return None
    host.variables = {
        statements.slot(number): Value(np.arange(math.prod(extents), dtype=np.int32)[None])
    }
    found = np.flatnonzero(statements.value(place)(host).data == position)
    return [*map(int, np.unravel_index(found[0], extents))] if len(found) == 1 else None


def _unpermuted(shape: Shape, row_length: int, position: int) -> list[int] | None:
    """Return the indices of the element that TVM's InjectPermutedLayout has put at a position.

    That pass swaps the pieces of eight elements in a row, by XOR with the row's number. Rows that
    are no multiple of 64 elements swap in pairs.
    """
    if (indices := shape.indices(position)) is None:
        return None
    *outer, row, column = indices
    return [*outer, row, column ^ row % 8 // (2 if row_length % 64 else 1) * 8]
