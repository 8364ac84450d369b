"""Chooses padding or a swizzle for a buffer, from all of its accesses."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..analysis.outline import Access
from ..analysis.proofs import IndexProver
from ..analysis.sums import Sum, Sums
from ..analysis.waves import Span
from ..devices import MemoryModel
from .traffic import Count, Phases

# wmma needs its tile on a multiple of 32 bytes, and its rows a multiple of 16 apart.
_FRAGMENT_ALIGNMENT, _FRAGMENT_PITCH = 32, 16
# A few registers cost nothing, and this many more are as bad as twice the wavefronts.
FREE_REGISTERS, DOUBLING = 8, 128


@dataclass(frozen=True)
class Swizzle:
    """Permutes the pieces in each ``row`` of banks, by XOR with the address over ``period``."""

    piece: int
    period: int
    row: int

    def moved(self, index: Any, unit: int = 1) -> Any:
        """``index`` counts ``unit`` bytes, and may be an array or an expression."""
        row = index >> (self.period // unit).bit_length() - 1 & self.row // self.piece - 1
        return index ^ row * (self.piece // unit)

    def split(self, index: Sum, unit: int) -> tuple[Sum, Sum]:
        """Return the part of a moved index that is still a sum, and the part yet to be moved."""
        outer, rest = index.multiples(self.period * self.row // self.piece // unit)
        pieces, inner = rest.multiples(self.piece // unit)
        if not inner.is_below(self.piece // unit):
            return outer, rest
        return Sum(outer.terms + inner.terms, outer.constant + inner.constant), pieces

    def size(self, size: int) -> int:
        return size + -size % self.row

    def suits(self, access: Access, prover: IndexProver) -> bool:
        return access.rows == 1 and self.piece % access.width == 0

    def keeps(self, span: Span) -> bool:
        """Return whether a wave can still fill its span by one direct load."""
        return span.may_permute and span.size % self.row == span.alignment % self.row == 0

    def __str__(self) -> str:
        return f"swizzled its {self.piece}-byte pieces by rows of {self.period} bytes"


@dataclass(frozen=True)
class Padding:
    """Leaves ``gap`` bytes free after each ``period``."""

    gap: int
    period: int

    def moved(self, index: Any, unit: int = 1) -> Any:
        return index + index // (self.period // unit) * (self.gap // unit)

    def split(self, index: Sum, unit: int) -> tuple[Sum, Sum]:
        """Return the part of a moved index that is still a sum, and the part yet to be moved."""
        rows, rest = index.multiples(self.period // unit)
        rows = rows.scaled((self.period + self.gap) // unit, self.period // unit)
        if not rest.is_below(self.period // unit):
            return rows, rest
        return Sum(rows.terms + rest.terms, rows.constant + rest.constant), Sum()

    def size(self, size: int) -> int:
        return self.moved(size - 1) + 1

    def suits(self, access: Access, prover: IndexProver) -> bool:
        """No gap may fall within a row, and rows must stay evenly spaced and aligned."""
        is_fragment = access.form == "fragment"
        step = _FRAGMENT_PITCH if is_fragment else access.width
        if self.period % access.width or self.gap % step:
            return False
        pitch = prover.constant(access.pitch) if access.rows > 1 else 0
        if pitch is None or pitch * access.unit % self.period:
            return False
        wanted = min(_FRAGMENT_ALIGNMENT, prover.alignment(access.index) * access.unit)
        if not is_fragment or self.gap % wanted == 0:
            return True
        moved = prover.simplified(self.moved(access.index, access.unit))
        return prover.alignment(moved) * access.unit >= wanted

    def keeps(self, span: Span) -> bool:
        """Return whether a wave can still fill its span by one direct load."""
        return self.period % span.size == span.alignment % span.size == 0

    def __str__(self) -> str:
        return f"padded with {self.gap} bytes after every {self.period}"


Layout = Swizzle | Padding


class Choice(NamedTuple):
    """With no ``layout``, ``reason`` says why there is none.

    ``registers`` hold the addresses that a compiler will work out once, outside a loop.
    """

    layout: Layout | None
    wavefronts: Count
    reason: str = ""
    registers: int = 0

    @property
    def weight(self) -> float:
        return self.wavefronts.actual * (1 + max(0, self.registers - FREE_REGISTERS) / DOUBLING)


def choose(
    accesses: Sequence[Access],
    phases: Phases,
    size: int,
    sums: Sums,
    may_grow: bool,
    spans: Collection[Span],
) -> Choice:
    """Return the layout with the fewest wavefronts and registers, and then the fewest bytes."""
    prover = sums.prover
    best = Choice(None, phases.wavefronts(), "no padding or swizzle that suits its accesses helps")
    if not best.wavefronts.excess:
        return best._replace(reason="it has no conflicts")
    if obstacle := prover.table.obstacles.get(accesses[0].buffer) or _misaligned(accesses, prover):
        return best._replace(reason=obstacle)
    # Fragments may be wider than a gap, as their rows are only ever moved whole.
    memory = phases.memory
    widths = (_FRAGMENT_PITCH if a.form == "fragment" else a.width for a in accesses)
    piece = max(memory.word, *widths)
    pitches = (prover.constant(a.pitch) or 0 for a in accesses if a.rows > 1)
    strides = phases.strides()
    periods = [*strides, *(gap + piece - memory.word for gap in strides)]
    periods += [pitch * accesses[0].unit for pitch in pitches]
    pickiest = {(a.width, a.rows): a for a in accesses}.values()
    for layout in sorted(_layouts(piece, size, periods, memory), key=lambda each: each.size(size)):
        if not all(map(layout.keeps, spans)) or not all(layout.suits(a, prover) for a in pickiest):
            continue
        if (wavefronts := phases.wavefronts(layout.moved)).actual >= best.weight:
            continue
        choice = Choice(layout, wavefronts, registers=_registers(layout, accesses, sums))
        if choice.weight >= best.weight or not all(layout.suits(a, prover) for a in accesses):
            continue
        if layout.size(size) > size and not may_grow:
            return best._replace(reason="padding could cost the kernel's fit")
        best = choice
        if best.weight <= wavefronts.ideal:
            break
    return best


def _registers(layout: Layout, accesses: Sequence[Access], sums: Sums) -> int:
    """An address that is no sum, and is the same on each iteration of a loop, takes a register."""
    counts = {}
    for access in accesses:
        _, rest = layout.split(sums.of(access.index), access.unit)
        used = {each for term in rest.terms for each in term.identity.variables}
        loops = {each for each in used if each.depth is not None and each.depth >= 0}
        if rest.terms and access.scope.loops and all(each.depth for each in loops):
            address = rest.constant, frozenset((term.factor, term.identity) for term in rest.terms)
            counts[address] = math.prod(len(each.values or [0]) for each in loops)
    return sum(counts.values())


def _misaligned(accesses: Sequence[Access], prover: IndexProver) -> str:
    """An access that starts on a multiple of its width lies within one piece."""
    for access in accesses:
        lanes = access.width // access.unit
        if access.form != "call" and lanes > 1 and prover.alignment(access.index) % lanes:
            return "a vector or a fragment in it cannot be proved aligned"
    return ""


def _layouts(
    piece: int, size: int, periods: Sequence[int], memory: MemoryModel
) -> Iterator[Layout]:
    row = memory.row
    powers = [1 << bits for bits in range(2, size.bit_length()) if 1 << bits < size]
    for period in (each for each in powers if each >= row):
        yield from (Swizzle(each, period, row) for each in powers if piece <= each < row)
    for period in dict.fromkeys([*periods, *powers]):
        # Only the least gap may add over a quarter, as fragments of short rows have no other cure.
        gaps = (piece * count for count in (1, 2, 3, 4, 8))
        most = min(max(period // 4, piece * (piece == memory.widest)), row - 1)
        if 2 * piece <= period < size:
            yield from (Padding(gap, period) for gap in gaps if gap <= most)
