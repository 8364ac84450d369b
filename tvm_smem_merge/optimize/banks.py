"""Chooses padding or a swizzle for a buffer, from all of its accesses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..analysis.proofs import IndexProver
from ..analysis.survey import Access
from .traffic import ROW, WIDEST, WORD, Count, Phases

_FRAGMENT_ALIGNMENT = 32


@dataclass(frozen=True)
class Swizzle:
    """Permutes the pieces in each 128 bytes, by XOR with the address over ``period``."""

    piece: int
    period: int

    def moved(self, index: Any, unit: int = 1) -> Any:
        """``index`` counts ``unit`` bytes, and may be an array or an expression."""
        row = index >> _log(self.period // unit) & ROW // self.piece - 1
        return index ^ row * (self.piece // unit)

    def size(self, size: int) -> int:
        return size + -size % ROW

    def suits(self, access: Access, facts: IndexProver) -> bool:
        return access.rows == 1 and self.piece % access.width == 0

    def __str__(self) -> str:
        return f"swizzled its {self.piece}-byte pieces by rows of {self.period} bytes"


@dataclass(frozen=True)
class Padding:
    """Leaves ``gap`` bytes free after each ``period``."""

    gap: int
    period: int

    def moved(self, index: Any, unit: int = 1) -> Any:
        return index + index // (self.period // unit) * (self.gap // unit)

    def size(self, size: int) -> int:
        return self.moved(size - 1) + 1

    def suits(self, access: Access, facts: IndexProver) -> bool:
        """No gap may fall within a row, and rows must stay evenly spaced and aligned."""
        is_fragment = access.form == "fragment"
        if self.period % access.width or self.gap % (WIDEST if is_fragment else access.width):
            return False
        pitch = facts.constant(access.pitch) if access.rows > 1 else 0
        if pitch is None or pitch * access.unit % self.period:
            return False
        wanted = min(_FRAGMENT_ALIGNMENT, facts.alignment(access.index) * access.unit)
        if not is_fragment or self.gap % wanted == 0:
            return True
        moved = facts.simplified(self.moved(access.index, access.unit))
        return facts.alignment(moved) * access.unit >= wanted

    def __str__(self) -> str:
        return f"padded each {self.period} bytes with {self.gap}"


class Choice(NamedTuple):
    """With no ``layout``, ``reason`` says why there is none."""

    layout: Swizzle | Padding | None
    wavefronts: Count
    reason: str = ""


def choose(
    accesses: Sequence[Access], phases: Phases, size: int, facts: IndexProver, may_grow: bool
) -> Choice:
    """Return the layout with the fewest wavefronts, and among those the fewest bytes."""
    best = Choice(None, phases.wavefronts(), "no padding or swizzle that suits its accesses helps")
    if not best.wavefronts.excess:
        return best._replace(reason="it has no conflicts")
    if obstacle := facts.survey.obstacles.get(accesses[0].buffer) or _misaligned(accesses, facts):
        return best._replace(reason=obstacle)
    # Fragments may be wider than a gap, as their rows are only ever moved whole.
    piece = max(WORD, *(WIDEST if a.form == "fragment" else a.width for a in accesses))
    pitches = (facts.constant(a.pitch) or 0 for a in accesses if a.rows > 1)
    strides = phases.strides()
    periods = [*strides, *(gap + piece - WORD for gap in strides)]
    periods += [pitch * accesses[0].unit for pitch in pitches]
    pickiest = {(a.width, a.rows): a for a in accesses}.values()
    for layout in sorted(_layouts(piece, size, periods), key=lambda each: each.size(size)):
        if not all(layout.suits(access, facts) for access in pickiest):
            continue
        if (wavefronts := phases.wavefronts(layout.moved)).actual >= best.wavefronts.actual:
            continue
        if not all(layout.suits(access, facts) for access in accesses):
            continue
        if layout.size(size) > size and not may_grow:
            return best._replace(reason="padding could cost a block per SM, or the kernel's fit")
        best = Choice(layout, wavefronts)
        if not wavefronts.excess:
            break
    return best


def _misaligned(accesses: Sequence[Access], facts: IndexProver) -> str:
    """An access that starts on a multiple of its width lies within one piece."""
    for access in accesses:
        lanes = access.width // access.unit
        if access.form != "call" and lanes > 1 and facts.alignment(access.index) % lanes:
            return "a vector or a fragment in it cannot be proved aligned"
    return ""


def _layouts(piece: int, size: int, periods: Sequence[int]) -> Iterator[Swizzle | Padding]:
    powers = [1 << bits for bits in range(2, size.bit_length()) if 1 << bits < size]
    for period in (each for each in powers if each >= ROW):
        yield from (Swizzle(each, period) for each in powers if piece <= each < ROW)
    for period in dict.fromkeys([*periods, *powers]):
        # Only the least gap may add over a quarter, as fragments of short rows have no other cure.
        gaps = (piece * count for count in (1, 2, 3, 4, 8))
        most = min(max(period // 4, piece * (piece == WIDEST)), ROW - 1)
        if 2 * piece <= period < size:
            yield from (Padding(gap, period) for gap in gaps if gap <= most)


def _log(power: int) -> int:
    return power.bit_length() - 1
