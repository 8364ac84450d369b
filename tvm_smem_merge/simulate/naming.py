"""Turns offsets and thread numbers into the author's terms, such as ``tile[3, 16]``."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """A buffer's shape before it was flattened, and its strides in elements."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, extents: Sequence[int]) -> "Shape":
        """Return a row-major shape with no padding."""
        strides = (math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
        return cls(tuple(extents), tuple(strides))

    def indices(self, position: int) -> list[int]:
        """Return the indices of the element at a flat position. The first may be out of range."""
        indices = []
        for stride in self.strides:
            index, position = divmod(position, stride)
            indices.append(index)
        return indices


class Placement(NamedTuple):
    """A buffer's first byte in its allocation, its size in bytes, and the bits of an element."""

    start: int
    size: int
    bits: int


class Relayout(NamedTuple):
    """A buffer of ``size`` bytes with a new layout. ``inverse`` gives a byte's old place."""

    size: int
    inverse: Callable[[int], int]


@dataclass
class Scene:
    """The block in which a fault is found: its index, its extents, and where its buffers lie.

    ``block`` and ``extents`` are in the order x, y, z, and are empty on the host. ``shapes`` has
    the shapes that each buffer has had while the function was lowered, and ``arrays`` has those of
    the arguments. ``layouts`` has None for a name that is shared with a buffer that has moved.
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
        """Record an argument of ``size`` bytes."""
        self.place(name, 0, size, bits)
        self.arrays[name] = [Shape.dense(extents)]

    def place(self, buffer: str, start: int, size: int, bits: int) -> None:
        """Record where a buffer lies. Several buffers may have one name."""
        placement, known = Placement(start, size, bits), self.placements.get(buffer, [])
        if placement not in known:
            self.placements[buffer] = [*known, placement]

    def element(self, buffer: str, offset: int) -> str:
        """Return the element at a byte of a buffer's allocation, or the bare name if unknown.

        The index is flat unless one of the buffer's shapes accounts for its size.
        """
        known = self.placements.get(buffer, [])
        around = [each for each in known if each.start <= offset < each.start + each.size] or known
        if not buffer or len(around) != 1:
            return buffer or "an unnamed buffer"
        start, size, bits = around[0]
        byte, shapes = offset - start, self.arrays.get(buffer) or self.shapes.get(buffer, ())
        if buffer in self.layouts:
            layout = self.layouts[buffer]
            if layout and 0 <= byte < size:
                byte, size = layout.inverse(byte), layout.size
            else:
                shapes = ()
        indices = [byte * 8 // bits]
        for shape in shapes:
            if size and shape.extents and shape.extents[0] * shape.strides[0] == size * 8 // bits:
                indices = shape.indices(indices[0])
                break
        return f"{buffer}[{', '.join(map(str, indices))}]"

    def thread_index(self, thread: int) -> tuple[int, ...]:
        """Return a thread's ``threadIdx``, with as many axes as the block has."""
        return coordinates(thread, self.extents)


def coordinates(number: int, extents: Sequence[int]) -> tuple[int, ...]:
    """Return the x, y and z of a linear index, without the last axes if their extent is 1."""
    axes = max((axis + 1 for axis, extent in enumerate(extents) if extent > 1), default=1)
    if axes == 1:
        return (number,)
    inner = np.unravel_index(number, (*extents[: axes - 1], number + 1), order="F")
    return tuple(map(int, inner))
