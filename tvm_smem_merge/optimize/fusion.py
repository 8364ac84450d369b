"""Models what a buffer's reads cost once a compiler has fused neighbouring ones.

x = a[tx * 2] + a[tx * 2 + 1]        two reads with conflicts, which become one with none
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tvm import tirx

from ..analysis.affine import AffineAnalysis
from ..analysis.outline import Access
from ..ir import tree


def fused(accesses: Sequence[Access], affine: AffineAnalysis, widest: int) -> list[Access]:
    """Return the accesses with neighbouring reads fused, into at most ``widest`` bytes."""
    result = [_with_loop_fused(access, affine, widest) for access in accesses]
    while len(wider := _paired(result, affine, widest)) < len(result):
        result = wider
    return result


def _paired(accesses: list[Access], affine: AffineAnalysis, widest: int) -> list[Access]:
    """Fuse each two reads that are the halves of an aligned one."""
    halves: dict[Hashable, list[Access]] = {}
    for access in accesses:
        whole, rest = affine.for_emission(access.index).multiples(2 * access.width // access.unit)
        is_half = _can_fuse(access, widest) and not rest.terms
        is_half &= rest.constant * access.unit % access.width == 0
        terms = frozenset((term.factor, term.identity) for term in whole.terms)
        place = id(access.scope), access.unit, access.width, terms, whole.constant
        halves.setdefault(place if is_half else access, []).append(access)
    paired = []
    for group in halves.values():
        starts = {affine.for_emission(each.index).constant: each for each in group}
        lower = starts[min(starts)]
        paired += [replace(lower, width=2 * lower.width)] if len(starts) == 2 else group
    return paired


def _with_loop_fused(access: Access, affine: AffineAnalysis, widest: int) -> Access:
    """Fuse the reads of neighbouring iterations, which the compiler is taken to unroll."""
    loop = access.scope.loops[-1][1] if access.scope.loops else None
    if not _can_fuse(access, widest) or not isinstance(loop, tirx.For):
        return access
    index, count = affine.for_emission(access.index), access.width // access.unit
    for lanes in (each for each in (16, 8, 4, 2) if each * access.width <= widest):
        rest = index.multiples(lanes * count)[1]
        steps = [(term.factor, term.identity, term.least, term.most % lanes) for term in rest.terms]
        if not rest.constant and steps == [(count, affine.indices.of(loop.loop_var), 0, lanes - 1)]:
            is_first = tirx.EQ(loop.loop_var % lanes, tree.zero(loop.loop_var.ty.dtype))
            return replace(access, width=lanes * access.width, predicate=is_first)
    return access


def _can_fuse(access: Access, widest: int) -> bool:
    is_read = access.form == "plain" and access.rows == 1 and not access.writes
    return is_read and access.width < widest
