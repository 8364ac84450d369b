"""Chooses padding or a swizzle for a buffer, from all of its accesses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..analysis.outline import Access
from ..analysis.proofs import IndexProver
from ..devices import MemoryModel
from .traffic import Count, Phases

# wmma needs its tile on a multiple of 32 bytes, and its rows a multiple of 16 apart.
_FRAGMENT_ALIGNMENT, _FRAGMENT_PITCH = 32, 16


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

    def size(self, size: int) -> int:
        return size + -size % self.row

    def suits(self, access: Access, prover: IndexProver) -> bool:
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

    def __str__(self) -> str:
        return f"padded with {self.gap} bytes after every {self.period}"


Layout = Swizzle | Padding


class Choice(NamedTuple):
    """With no ``layout``, ``reason`` says why there is none."""

    layout: Layout | None
    wavefronts: Count
    reason: str = ""


def choose(
    accesses: Sequence[Access], phases: Phases, size: int, prover: IndexProver, may_grow: bool
) -> Choice:
    """Return the layout with the fewest wavefronts, and among those the fewest bytes."""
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
        if not all(layout.suits(access, prover) for access in pickiest):
            continue
        if (wavefronts := phases.wavefronts(layout.moved)).actual >= best.wavefronts.actual:
            continue
        if not all(layout.suits(access, prover) for access in accesses):
            continue
        if layout.size(size) > size and not may_grow:
            return best._replace(reason="padding could cost a block per SM, or the kernel's fit")
        best = Choice(layout, wavefronts)
        if not wavefronts.excess:
            break
    return best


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
