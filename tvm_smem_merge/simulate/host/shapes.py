"""Reads the shapes and the places that an author gave a function's buffers."""

from collections.abc import Iterable
from typing import Any

from tvm import tirx

from ...ir.tree import find_all
from ...passes.manual_pools import owners
from ..expressions import bits_of
from ..naming import Scene, Shape


def scene_of(written: Any, unflattened: Iterable[Any]) -> Scene:
    """Return what is known of a function's buffers before it runs.

    Shapes come from the function as ``written``, and then from the ``unflattened`` functions, in
    which TVM has shrunk each buffer to the part that is used.
    """
    shapes: dict[str, list[Shape]] = {}
    for func in (written, *unflattened):
        buffers = [allocation.buffer for allocation in find_all(func.body, tirx.AllocBuffer)]
        buffers += [view.buffer for view in find_all(func.body, tirx.DeclBuffer)]
        for buffer in buffers:
            if shape := _shape(buffer):
                shapes.setdefault(str(buffer.name), []).append(shape)
    scene = Scene(shapes)
    # Lowering folds the offsets in an author's pool into the indices.
    for buffer in set(owners(written).values()):
        bits, extents = bits_of(buffer), _integers(buffer.ty.shape)
        if extents:
            size = extents[0] * Shape.dense(extents).strides[0] * bits // 8
            scene.place(str(buffer.name), int(buffer.ty.elem_offset) * bits // 8, size, bits)
    return scene


def _integers(exprs: Iterable[Any]) -> tuple[int, ...]:
    """Return the values of some expressions, or nothing unless all are positive constants."""
    values = tuple(expr.value if isinstance(expr, tirx.IntImm) else 0 for expr in exprs)
    return values if all(value > 0 for value in values) else ()


def _shape(buffer: Any) -> Shape | None:
    """Return a buffer's shape, or None unless it is constant and laid out row by row."""
    extents, strides, layout = _integers(buffer.ty.shape), buffer.ty.strides, buffer.ty.layout
    if not extents or not (layout is None or layout.is_trivial()):
        return None
    if not len(strides):
        return Shape.dense(extents)
    steps = _integers(strides)
    return Shape(extents, steps) if steps and [*steps] == sorted(steps, reverse=True) else None
