"""Turns offsets and thread numbers into the author's terms, such as ``tile[3, 16]``."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """How an author's buffer lies in ``length`` elements of ``bits`` bits each.

    ``indices`` gives those of the element at a position, or None if no element is there.
    """

    length: int
    bits: int
    indices: Callable[[int], list[int] | None]

    @classmethod
    def dense(cls, extents: Sequence[int], bits: int) -> "Shape":
        """Return a row-major shape with no padding."""
        strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        return cls.strided(extents, strides, bits)

    @classmethod
    def strided(cls, extents: Sequence[int], strides: Sequence[int], bits: int) -> "Shape":
        """Return a shape with strides in elements. Its outermost index may go out of range."""
        axes = sorted(range(len(strides)), key=lambda axis: (-strides[axis], extents[axis] == 1))

        def indices(position: int) -> list[int]:
            result = [0] * len(strides)
            for axis in axes:
                result[axis], position = divmod(position, strides[axis])
            return result

        return cls(max(map(operator.mul, extents, strides), default=0), bits, indices)


class Placement(NamedTuple):
    """A buffer's first byte in its allocation, its size in bytes, and the bits of an element."""

    start: int
    size: int
    bits: int


class Relayout(NamedTuple):
    """A buffer of ``size`` bytes with a new layout. ``inverse`` gives a byte's old places."""

    size: int
    inverse: Callable[[int], list[int]]


@dataclass
class Scene:
    """The block in which a fault is found: its index, its extents, and where its buffers lie.

    ``block`` and ``extents`` are in the order x, y, z, and are empty on the host. ``shapes`` has
    the shapes of the buffers with each name, and ``arrays`` has those of the arguments.
    ``layouts`` has None for a name that is shared with a buffer that has moved.
    """

    shapes: Mapping[str, Sequence[Shape]] = field(default_factory=dict)
    placements: dict[str, list[Placement]] = field(default_factory=dict)
    arrays: dict[str, Sequence[Shape]] = field(default_factory=dict)
    layouts: Mapping[str, Relayout | None] = field(default_factory=dict)
    block: tuple[int, ...] = ()
    extents: tuple[int, ...] = ()

    def of_block(self, number: int, grid: Sequence[int], extents: Sequence[int]) -> "Scene":
        """Return this scene for one block of a grid. Buffers that it places are its own."""
        block, placements = coordinates(number, grid), dict(self.placements)
        return replace(self, block=block, extents=tuple(extents), placements=placements)

    def add_array(self, name: str, extents: Sequence[int], size: int, bits: int) -> None:
        """Record an argument of ``size`` bytes. It is dense unless its layout is already known."""
        self.place(name, 0, size, bits)
        self.arrays.setdefault(name, [Shape.dense(extents, bits)])

    def place(self, buffer: str, start: int, size: int, bits: int) -> None:
        """Record where a buffer lies. Several buffers may have one name."""
        placement, known = Placement(start, size, bits), self.placements.get(buffer, [])
        if placement not in known:
            self.placements[buffer] = [*known, placement]

    def element(self, buffer: str, offset: int) -> str:
        """Return the author's element at a byte of an allocation, or the bare name if unknown.

        Elements that take turns in one place, as in a buffer with strips, are joined by "or".
        """
        known = self.placements.get(buffer, [])
        around = [each for each in known if each.start <= offset < each.start + each.size] or known
        if not buffer or len(around) != 1:
            return buffer or "an unnamed buffer"
        start, size, bits = around[0]
        places, shapes = [offset - start], self.arrays.get(buffer) or self.shapes.get(buffer, ())
        if buffer in self.layouts:
            if not (layout := self.layouts[buffer]) or not 0 <= places[0] < size:
                return buffer
            size = layout.size
            places = [byte for byte in layout.inverse(places[0]) if byte < size]
        indices = (_indices(shapes, byte, size, bits) for byte in places)
        names = [f"{buffer}[{', '.join(map(str, each))}]" for each in indices if each]
        return " or ".join(dict.fromkeys(names)) or buffer

    def thread_index(self, thread: int) -> tuple[int, ...]:
        """Return a thread's ``threadIdx``, with as many axes as the block has."""
        return coordinates(thread, self.extents)


def _indices(shapes: Sequence[Shape], byte: int, size: int, bits: int) -> list[int] | None:
    """Return the indices of the element at a byte of a buffer, or None if they are in doubt.

    The buffer has ``size`` bytes, and now elements of ``bits`` bits. One of ``shapes`` must account
    for that size, alone or in the copies that a pipeline or virtual threads make. If none does, as
    when the shape is symbolic, the index is flat.
    """
    sized = [(shape, shape.length * shape.bits) for shape in shapes if size and shape.length]
    exact = [shape.indices(byte * 8 // shape.bits) for shape, n in sized if n == size * 8]
    is_inside = 0 <= byte < size
    copied = (
        shape.indices(byte * 8 % n // shape.bits) if is_inside else None
        for shape, n in sized
        if size * 8 % n == 0
    )
    first, *others = exact or [*copied] or [[byte * 8 // bits]]
    return first if all(other == first for other in others) else None


def coordinates(number: int, extents: Sequence[int]) -> tuple[int, ...]:
    """Return the x, y and z of a linear index, without the last axes if their extent is 1."""
    axes = max((axis + 1 for axis, extent in enumerate(extents) if extent > 1), default=1)
    if axes == 1:
        return (number,)
    inner = np.unravel_index(number, (*extents[: axes - 1], number + 1), order="F")
    return tuple(map(int, inner))
