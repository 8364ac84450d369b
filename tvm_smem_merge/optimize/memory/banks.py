"""Chooses padding or a swizzle for a buffer, from all of its accesses."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ...analysis.affine import Affine, AffineAnalysis
from ...analysis.outline import Access
from ...errors import refusal
from ..layout import BankLayout, Padding, Swizzle
from .traffic import Count, Phases

# wmma needs its tile on a multiple of 32 bytes, and its rows a multiple of 16 apart.
FRAGMENT_ALIGNMENT, FRAGMENT_PITCH = 32, 16
# FREE_REGISTERS cost nothing. DOUBLING more than those count like twice the wavefronts.
FREE_REGISTERS, DOUBLING = 20, 128


class WaveSpan(NamedTuple):
    """The ``size`` bytes that a wave's load to LDS fills, on a multiple of ``alignment``.

    If it ``may_permute``, the whole wave runs the copy, and any lane can do another's part.
    """

    size: int
    alignment: int
    may_permute: bool


class Choice(NamedTuple):
    """A layout with its wavefronts, or the ``reason`` why there is none.

    ``registers`` hold the addresses that a compiler will work out once, outside a loop.
    """

    layout: BankLayout | None
    wavefronts: Count
    reason: str = ""
    registers: int = 0

    @property
    def weight(self) -> float:
        """The wavefronts, raised by a penalty for registers."""
        return self.wavefronts.actual * (1 + max(0, self.registers - FREE_REGISTERS) / DOUBLING)


class Problem(NamedTuple):
    """A buffer of ``size`` bytes with its accesses. With an ``obstacle``, it cannot be moved."""

    accesses: Sequence[Access]
    phases: Phases
    waves: Collection[WaveSpan]
    size: int
    obstacle: str
    affine: AffineAnalysis


def choose(problem: Problem, may_grow: bool) -> Choice:
    """Return the layout with the fewest wavefronts and registers, and then the fewest bytes."""
    accesses, phases, waves, size, obstacle, affine = problem
    best = Choice(None, phases.wavefronts())
    if not accesses:
        return best._replace(reason=obstacle or "it is not used")
    if not best.wavefronts.excess:
        return best._replace(reason="it has no conflicts")
    if obstacle:
        return best._replace(reason=refusal(obstacle, "layout-unknown-access"))
    if not all(_is_aligned(access, affine) for access in accesses):
        reason = "a vector or a fragment in it cannot be proved aligned"
        return best._replace(reason=refusal(reason, "layout-alignment"))
    shapes = {(access.width, access.rows): access for access in accesses}.values()
    for layout in sorted(_layouts(problem), key=lambda layout: layout.size(size)):
        # One access of each shape is tried first, as that rules most layouts out cheaply.
        suits = partial(_suits, layout, affine)
        if not all(_keeps(layout, span) for span in waves) or not all(map(suits, shapes)):
            continue
        if (wavefronts := phases.wavefronts(layout.offset)).actual >= best.weight:
            continue
        choice = Choice(layout, wavefronts, registers=_registers(layout, accesses, affine))
        if choice.weight >= best.weight or not all(map(suits, accesses)):
            continue
        if layout.size(size) > size and not may_grow:
            reason = "padding could exceed the shared memory limit"
            return best._replace(reason=refusal(reason, "layout-limit"))
        best = choice
        if best.weight <= wavefronts.ideal:
            break
    reason = "no padding or swizzle that suits its accesses helps"
    return best if best.layout else best._replace(reason=refusal(reason, "layout-no-gain"))


def _suits(layout: BankLayout, affine: AffineAnalysis, access: Access) -> bool:
    """Return whether an access's rows stay whole, evenly spaced and aligned under a layout."""
    if not isinstance(layout, Padding):
        return access.rows == 1 and layout.granule % access.width == 0
    is_fragment = access.form == "fragment"
    step = FRAGMENT_PITCH if is_fragment else access.width
    if layout.period % access.width or layout.gap % step:
        return False
    pitch = constant_pitch(access, affine)
    if pitch is None or pitch * access.unit % layout.period:
        return False
    wanted = min(FRAGMENT_ALIGNMENT, affine.ranges.alignment(access.index) * access.unit)
    if not is_fragment or layout.gap % wanted == 0:
        return True
    linear, rest = layout.split(affine.for_emission(access.index), access.unit)
    steps = linear.constant, *(term.factor for term in linear.terms)
    return rest == Affine() and all(step * access.unit % wanted == 0 for step in steps)


def _keeps(layout: BankLayout, span: WaveSpan) -> bool:
    """Return whether a wave can still fill its span by one direct-to-LDS load."""
    if isinstance(layout, Padding):
        return layout.period % span.size == span.alignment % span.size == 0
    assert isinstance(layout, Swizzle)
    return span.may_permute and span.size % layout.row == span.alignment % layout.row == 0


def constant_pitch(access: Access, affine: AffineAnalysis) -> int | None:
    """Return the elements between an access's rows, or None if that is not a constant."""
    if access.rows == 1:
        return 0
    pitch = affine.for_proofs(access.pitch)
    return None if pitch.terms else pitch.constant


def _registers(layout: BankLayout, accesses: Sequence[Access], affine: AffineAnalysis) -> int:
    """Return the registers that a compiler would spend on hoisting a layout's addresses.

    Each address that is not linear, and is the same in every iteration of the main loop, takes one.
    """
    counts = {}
    for access in accesses:
        _, rest = layout.split(affine.for_emission(access.index), access.unit)
        used = {each for term in rest.terms for each in term.identity.variables}
        loops = {each for each in used if each.depth is not None and each.depth >= 0}
        if rest.terms and access.scope.loops and all(each.depth for each in loops):
            address = rest.constant, frozenset((term.factor, term.identity) for term in rest.terms)
            counts[address] = math.prod(len(each.values or [0]) for each in loops)
    return sum(counts.values())


def _is_aligned(access: Access, affine: AffineAnalysis) -> bool:
    """Return whether an access is sure to start on a multiple of its width.

    Only then does it lie within one piece, which a layout moves whole.
    """
    lanes = access.width // access.unit
    return access.form == "call" or lanes <= 1 or affine.ranges.alignment(access.index) % lanes == 0


def _layouts(problem: Problem) -> Iterator[BankLayout]:
    """Yield the swizzles and the paddings that are worth trying."""
    accesses, size, memory = problem.accesses, problem.size, problem.phases.memory
    # Fragments may be wider than a gap, as their rows are only ever moved whole.
    widths = (FRAGMENT_PITCH if a.form == "fragment" else a.width for a in accesses)
    piece, row, strides = max(memory.word, *widths), memory.row, problem.phases.strides()
    periods = [*strides, *(stride + piece - memory.word for stride in strides)]
    periods += [(constant_pitch(a, problem.affine) or 0) * a.unit for a in accesses if a.rows > 1]
    powers = [1 << bits for bits in range(2, size.bit_length()) if 1 << bits < size]
    for period in (each for each in powers if each >= row):
        yield from (Swizzle(each, period, row) for each in powers if piece <= each < row)
    for period in dict.fromkeys([*periods, *powers]):
        # A gap is at most a quarter of the period. One piece of the widest size is allowed anyway,
        # as fragments with short rows have no other cure.
        gaps = (piece * count for count in (1, 2, 3, 4, 8))
        most = min(max(period // 4, piece * (piece == memory.widest)), row - 1)
        if 2 * piece <= period < size:
            yield from (Padding(gap, period) for gap in gaps if gap <= most)
