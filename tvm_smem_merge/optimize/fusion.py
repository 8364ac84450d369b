"""Models what a buffer's reads cost once a compiler has fused neighbouring ones.

x = a[tx * 2] + a[tx * 2 + 1]        two reads with conflicts, which become one with none
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tvm import tirx

from ..analysis.outline import Access
from ..ir import tree
from .analyzed import AnalyzedKernel
from .traffic import Phases


def as_compiled(kernel: AnalyzedKernel, accesses: Sequence[Access], unfused: Phases) -> Phases:
    """Return the phases of some accesses once reads are fused, given those from before.

    A layout may keep reads from being fused, so this is what it has to beat.
    """
    fused = [_with_loop_fused(access, kernel) for access in accesses]
    while len(wider := _paired(fused, kernel)) < len(fused):
        fused = wider
    if fused == list(accesses):
        return unfused
    return min(unfused, kernel.phases_of(fused), key=lambda phases: phases.wavefronts().actual)


def _paired(accesses: list[Access], kernel: AnalyzedKernel) -> list[Access]:
    """Fuse each two reads that are the halves of an aligned one."""
    halves: dict[Hashable, list[Access]] = {}
    for access in accesses:
        whole, rest = kernel.affine.for_emission(access.index).multiples(
            2 * access.width // access.unit
        )
        is_half = _can_fuse(access, kernel) and not rest.terms
        is_half &= rest.constant * access.unit % access.width == 0
        terms = frozenset((term.factor, term.identity) for term in whole.terms)
        place = id(access.scope), access.unit, access.width, terms, whole.constant
        halves.setdefault(place if is_half else access, []).append(access)
    paired = []
    for group in halves.values():
        starts = {kernel.affine.for_emission(each.index).constant: each for each in group}
        lower = starts[min(starts)]
        paired += [replace(lower, width=2 * lower.width)] if len(starts) == 2 else group
    return paired


def _with_loop_fused(access: Access, kernel: AnalyzedKernel) -> Access:
    """Fuse the reads of neighbouring iterations, which the compiler is taken to unroll."""
    loop = access.scope.loops[-1][1] if access.scope.loops else None
    if not _can_fuse(access, kernel) or not isinstance(loop, tirx.For):
        return access
    index, count = kernel.affine.for_emission(access.index), access.width // access.unit
    for lanes in (each for each in (16, 8, 4, 2) if each * access.width <= kernel.memory.widest):
        rest = index.multiples(lanes * count)[1]
        steps = [(term.factor, term.identity, term.least, term.most % lanes) for term in rest.terms]
        if not rest.constant and steps == [(count, kernel.indices.of(loop.loop_var), 0, lanes - 1)]:
            is_first = tirx.EQ(loop.loop_var % lanes, tree.zero(loop.loop_var.ty.dtype))
            return replace(access, width=lanes * access.width, predicate=is_first)
    return access


def _can_fuse(access: Access, kernel: AnalyzedKernel) -> bool:
    is_read = access.form == "plain" and access.rows == 1 and not access.writes
    return is_read and access.width < kernel.memory.widest
