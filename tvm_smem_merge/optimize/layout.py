"""Layouts: maps from an element's place in the author's buffer to its new offset.

    Padding(4, 128)                    a[tx * 32 + i]  becomes  a[tx * 33 + i]
    Swizzle(4, 128, 128)                                        a[tx * 32 + (i ^ tx)]
    Transposed(32, 128, 128, 4)                                 a[i * 32 + tx]
    Padding(4, 128).then(Stages(2, 4224, stage))                a[stage * 1056 + tx * 33 + i]

Only ``Strips`` is not one to one: elements that are never live together share their place.
Every field counts bytes, rows or copies. ``relayout.py`` applies a layout to a kernel.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx
from tvm.ir import Expr, Var

from ..analysis.affine import Affine, AffineAnalysis


class Layout(ABC):
    """A map of a buffer's bytes."""

    @abstractmethod
    def offset(self, byte: Any) -> Any:
        """Return where a byte goes. It may be a number or an array."""

    @abstractmethod
    def inverse(self, offset: int) -> list[int]:
        """Return the bytes that have gone to an offset."""

    @abstractmethod
    def size(self, size: int) -> int:
        """Return the bytes that a buffer takes, given those that it took before."""

    @property
    def parts(self) -> tuple[Part, ...]:
        """The simple layouts that are applied in turn."""
        assert isinstance(self, Part)
        return (self,)

    def then(self, following: Layout) -> Layout:
        """Return the layout that applies this one, and then another."""
        return Composed((*self.parts, *following.parts))


class Part(Layout):
    """A simple layout, which can also map expressions. Those count elements of ``unit`` bytes."""

    @property
    def parameters(self) -> dict[str, int]:
        """The numbers that define the layout, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}

    @abstractmethod
    def index(self, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
        """Return the new index of an access's first element."""

    def lane_stride(self, affine: AffineAnalysis, stride: Expr, unit: int) -> Expr:
        """Return the new distance between the lanes of a vector."""
        return self.index(affine, stride, unit)

    def row_stride(self, affine: AffineAnalysis, stride: Expr, unit: int) -> Expr:
        """Return the new distance between the rows of a fragment."""
        return self.lane_stride(affine, stride, unit)


@dataclass(frozen=True)
class Composed(Layout):
    """Applies several layouts in turn."""

    sequence: tuple[Part, ...]

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.sequence

    def offset(self, byte: Any) -> Any:
        for part in self.parts:
            byte = part.offset(byte)
        return byte

    def inverse(self, offset: int) -> list[int]:
        places = [offset]
        for part in reversed(self.parts):
            places = [byte for place in places for byte in part.inverse(place)]
        return places

    def size(self, size: int) -> int:
        for part in self.parts:
            size = part.size(size)
        return size


class BankLayout(Part):
    """Moves whole pieces of a buffer. Its ``offset`` also takes an expression in any ``unit``."""

    @abstractmethod
    def offset(self, index: Any, unit: int = 1) -> Any: ...

    @abstractmethod
    def split(self, index: Affine, unit: int) -> tuple[Affine, Affine]:
        """Return the part of a moved index that is still a sum, and the part yet to be moved."""

    @property
    @abstractmethod
    def granule(self) -> int:
        """The most bytes that stay together and aligned."""

    def index(self, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
        """Move only the terms that decide the bank.

        A compiler hoists those out of inner loops, and the rest become immediate offsets.
        """
        linear, rest = self.split(affine.for_emission(index), unit)
        # Move whole vectors, so that TVM can still see that the access is aligned.
        lanes = math.gcd(self.granule // unit, rest.constant, *(t.factor for t in rest.terms))
        return linear.expr(self.offset(rest.scaled(1, lanes).expr(), unit * lanes) * lanes)

    def lane_stride(self, affine: AffineAnalysis, stride: Expr, unit: int) -> Expr:
        moved: Expr = self.offset(stride, unit)
        return moved


@dataclass(frozen=True)
class Swizzle(BankLayout):
    """Permutes the pieces in each ``row`` of banks, by XOR with ``address // period``."""

    piece: int
    period: int
    row: int

    def offset(self, index: Any, unit: int = 1) -> Any:
        row = index >> (self.period // unit).bit_length() - 1 & self.row // self.piece - 1
        return index ^ row * (self.piece // unit)

    def inverse(self, offset: int) -> list[int]:
        return [int(self.offset(offset))]

    def size(self, size: int) -> int:
        return size + -size % self.row

    def split(self, index: Affine, unit: int) -> tuple[Affine, Affine]:
        outer, rest = index.multiples(self.period * self.row // self.piece // unit)
        pieces, inner = rest.multiples(self.piece // unit)
        return (outer.plus(inner), pieces) if inner.is_below(self.piece // unit) else (outer, rest)

    @property
    def granule(self) -> int:
        return self.piece

    def __str__(self) -> str:
        return f"swizzled its {self.piece}-byte pieces by rows of {self.period} bytes"


@dataclass(frozen=True)
class Padding(BankLayout):
    """Leaves ``gap`` bytes free after each ``period``."""

    gap: int
    period: int

    def offset(self, index: Any, unit: int = 1) -> Any:
        return index + index // (self.period // unit) * (self.gap // unit)

    def inverse(self, offset: int) -> list[int]:
        return [offset - offset // (self.period + self.gap) * self.gap]

    def size(self, size: int) -> int:
        return int(self.offset(size - 1)) + 1

    def split(self, index: Affine, unit: int) -> tuple[Affine, Affine]:
        rows, rest = index.multiples(self.period // unit)
        rows = rows.scaled((self.period + self.gap) // unit, self.period // unit)
        return (rows.plus(rest), Affine()) if rest.is_below(self.period // unit) else (rows, rest)

    @property
    def granule(self) -> int:
        common = math.gcd(self.gap, self.period)
        return common & -common

    def __str__(self) -> str:
        return f"padded with {self.gap} bytes after every {self.period}"


@dataclass(frozen=True)
class Strips(BankLayout):
    """Deals the pieces of ``period`` bytes to ``count`` strips in turn, which share their place."""

    count: int
    period: int

    def strip(self, byte: Any) -> Any:
        """Return the strip that a byte is in."""
        return byte // self.period % self.count

    def strip_of(self, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
        """Return the strip that an element is in."""
        length = self.period // unit
        step, coarse, _ = _coarsened(affine.for_emission(index), length)
        return coarse.scaled(1, step).expr() // (length // step) % self.count

    def offset(self, index: Any, unit: int = 1) -> Any:
        length = self.period // unit
        return index // (length * self.count) * length + index % length

    def inverse(self, offset: int) -> list[int]:
        first = offset // self.period * self.period * self.count + offset % self.period
        return [first + strip * self.period for strip in range(self.count)]

    def size(self, size: int) -> int:
        return -(-size // (self.period * self.count)) * self.period

    def split(self, index: Affine, unit: int) -> tuple[Affine, Affine]:
        length = self.period // unit
        outer, rest = index.multiples(length * self.count)
        _, coarse, fine = _coarsened(rest, length)
        return outer.scaled(1, self.count).plus(fine), coarse

    @property
    def granule(self) -> int:
        return self.period & -self.period


def _coarsened(index: Affine, length: int) -> tuple[int, Affine, Affine]:
    """Split off the most terms that cannot carry an index into another piece of some length.

    Return a divisor of that length, the part that is a multiple of it, and the part below it.
    """
    steps = {length, 1, *(math.gcd(length, term.factor) for term in index.terms)}
    step = max(step for step in steps if index.multiples(step)[1].is_below(step))
    return step, *index.multiples(step)


@dataclass(frozen=True)
class Narrowed(Part):
    """Keeps each element of ``wide`` bytes in a type of ``narrow`` bytes, at the same index."""

    wide: int
    narrow: int

    def offset(self, byte: Any) -> Any:
        return byte // self.wide * self.narrow

    def inverse(self, offset: int) -> list[int]:
        return [offset // self.narrow * self.wide]

    def size(self, size: int) -> int:
        return size // self.wide * self.narrow

    def index(self, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
        return index


@dataclass(frozen=True)
class Restrided(Part):
    """Reads a buffer as ``height`` rows, ``pitch`` apart, and gives rows and columns new steps."""

    height: int
    pitch: int

    @abstractmethod
    def steps(self, unit: int) -> tuple[int, int]:
        """Return the new distances between rows and between columns, in elements."""

    def linear(self, affine: AffineAnalysis, index: Expr, unit: int) -> Affine:
        """Return the new index as a sum. That is right if its column stays within the row."""
        rows, columns = affine.for_emission(index).multiples(self.pitch // unit)
        row_step, column_step = self.steps(unit)
        return rows.scaled(row_step, self.pitch // unit).plus(columns.scaled(column_step))

    def index(self, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
        length, (row_step, column_step) = self.pitch // unit, self.steps(unit)
        if affine.for_emission(index).multiples(length)[1].is_below(length):
            return self.linear(affine, index, unit).expr()
        # Loads in this index may have been moved since the proof, which can hide its bounds.
        return index // length * row_step + index % length * column_step


@dataclass(frozen=True)
class Packed(Restrided):
    """Takes away the padding at the end of each row, which leaves rows ``new_pitch`` apart."""

    new_pitch: int

    def steps(self, unit: int) -> tuple[int, int]:
        return self.new_pitch // unit, 1

    def offset(self, byte: Any) -> Any:
        return byte // self.pitch * self.new_pitch + byte % self.pitch

    def inverse(self, offset: int) -> list[int]:
        return [offset // self.new_pitch * self.pitch + offset % self.new_pitch]

    def size(self, size: int) -> int:
        return self.height * self.new_pitch

    def __str__(self) -> str:
        return f"packed into rows of {self.new_pitch} bytes instead of {self.pitch}"


@dataclass(frozen=True)
class Transposed(Restrided):
    """Stores the first ``width`` bytes of the rows column by column, in elements of ``unit``."""

    width: int
    unit: int

    def steps(self, unit: int) -> tuple[int, int]:
        return 1, self.height

    def offset(self, byte: Any) -> Any:
        column, within = divmod(byte % self.pitch, self.unit)
        return (column * self.height + byte // self.pitch) * self.unit + within

    def inverse(self, offset: int) -> list[int]:
        column, row = divmod(offset // self.unit, self.height)
        return [row * self.pitch + column * self.unit + offset % self.unit]

    def size(self, size: int) -> int:
        return self.height * self.width

    def row_stride(self, affine: AffineAnalysis, stride: Expr, unit: int) -> Expr:
        """Return the distance between columns, as the fragment is loaded the other way round."""
        return tirx.const(self.height, "int32")


@dataclass(frozen=True)
class Stages(Part):
    """Keeps ``count`` copies of a buffer, ``pitch`` apart. The variable ``stage`` selects one."""

    count: int
    pitch: int
    stage: Var = field(compare=False)

    def offset(self, byte: Any) -> Any:
        """Return where a byte lies in the first stage."""
        return byte

    def inverse(self, offset: int) -> list[int]:
        return [offset % self.pitch]

    def size(self, size: int) -> int:
        return (self.count - 1) * self.pitch + size

    def index(self, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
        return affine.for_emission(index).expr(self.stage * (self.pitch // unit))

    def lane_stride(self, affine: AffineAnalysis, stride: Expr, unit: int) -> Expr:
        return stride
