"""Reads the shapes, the layouts and the places that an author gave a function's buffers."""

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from tvm import s_tir, tirx

from ...ir.tree import find_all, is_shared
from ...passes.manual_pools import owners
from ..expressions import bits_of
from ..naming import Scene, Shape


def scene_of(written: Any, compacted: Iterable[Any]) -> Scene:
    """Return what is known of a function's buffers before it runs.

    Shapes come from the ``compacted`` functions, in which TVM has shrunk each buffer to the part
    that is used. TIRx's pipeline has no such step, so there they come from the one as ``written``.
    """
    shapes: dict[str, list[Shape]] = {}
    for func in [*compacted] or [written]:
        blocks = find_all(func.body, s_tir.SBlock)
        buffers = [buffer for block in blocks for buffer in block.alloc_buffers]
        buffers += [allocation.buffer for allocation in find_all(func.body, tirx.AllocBuffer)]
        buffers += [view.buffer for view in find_all(func.body, tirx.DeclBuffer)]
        marked = (block for block in blocks if block.annotations.get("permuted_layout"))
        permuted = {region.source for block in marked for region in (*block.reads, *block.writes)}
        for buffer in buffers:
            if shape := _shape(buffer, buffer in permuted):
                shapes.setdefault(str(buffer.name), []).append(shape)
    scene = Scene(shapes)
    # Lowering folds the offsets in an author's pool into the indices.
    for buffer in set(owners(written).values()):
        if shape := _shape(buffer, is_permuted=False):
            start = int(buffer.ty.elem_offset) * shape.bits // 8
            scene.place(str(buffer.name), start, shape.length * shape.bits // 8, shape.bits)
    return scene


def _integers(exprs: Iterable[Any]) -> tuple[int, ...]:
    """Return the values of some expressions, or nothing unless all are positive constants."""
    values = tuple(expr.value if isinstance(expr, tirx.IntImm) else 0 for expr in exprs)
    return values if all(value > 0 for value in values) else ()


def _shape(buffer: Any, is_permuted: bool) -> Shape | None:
    """Return a buffer's shape, or None unless its extents and its layout are constant."""
    extents, strides, layout = _integers(buffer.ty.shape), buffer.ty.strides, buffer.ty.layout
    if not extents:
        return None
    shape = Shape.dense(extents, bits_of(buffer))
    if layout is not None and not layout.is_trivial():
        # The layout of a local buffer may deal its elements out to threads.
        positions = cache(partial(_positions, layout, extents))
        return shape._replace(indices=lambda at: positions().get(at)) if is_shared(buffer) else None
    if len(strides):
        if not (steps := _integers(strides)):
            return None
        shape = Shape.strided(extents, steps, shape.bits)
    if is_permuted and is_shared(buffer) and len(extents) > 1:
        return shape._replace(indices=partial(_unpermuted, shape, extents[-1]))
    return shape


def _positions(layout: Any, extents: tuple[int, ...]) -> dict[int, list[int] | None]:
    """Return the indices of the element at each position of one of TIRx's layouts."""
    dense = Shape.dense(extents, 8)
    places = (layout.apply(number).get("m") for number in range(math.prod(extents)))
    return {
        place.value: dense.indices(number)
        for number, place in enumerate(places)
        if isinstance(place, tirx.IntImm)
    }


def _unpermuted(shape: Shape, row_length: int, position: int) -> list[int] | None:
    """Return the indices of the element that TVM's InjectPermutedLayout has put at a position.

    That pass swaps the pieces of eight elements in a row, by XOR with the row's number. Rows that
    are no multiple of 64 elements swap in pairs.
    """
    if (indices := shape.indices(position)) is None:
        return None
    *outer, row, column = indices
    return [*outer, row, column ^ row % 8 // (2 if row_length % 64 else 1) * 8]
