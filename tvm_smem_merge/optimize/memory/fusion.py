"""Models what a compiler makes of reads of shared memory, once it has unrolled the inner loops.

for i, j in T.grid(4, 4):
    c[i, j] += a[tx * 4 + i]        16 reads with conflicts, which become one with none
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from ...analysis.affine import AffineAnalysis
from ...analysis.outline import Access
from ...ir import tree
from ...ir.tree import Path

MAX_UNROLLED = 512
"""A compiler is taken to unroll a nest of loops of up to this many iterations."""


class Fusion(NamedTuple):
    """The reads of ``lanes`` neighbouring iterations of the loop at ``path`` become one."""

    path: Path
    loop: tirx.For
    lanes: int


class Compiler:
    """Reuses and fuses the reads of one kernel. ``is_plain`` says if a loop has no barrier."""

    def __init__(self, affine: AffineAnalysis, is_plain: Callable[[Path], bool]) -> None:
        self.affine, self.is_plain = affine, is_plain

    def reused(self, accesses: Sequence[Access]) -> list[Access]:
        """Return the accesses with each read made once for all the iterations that repeat it."""
        return [self._reused(access) if _is_plain_read(access) else access for access in accesses]

    def fused(self, accesses: Sequence[Access], widest: int) -> list[Access]:
        """Return the accesses with neighbouring reads fused, into at most ``widest`` bytes."""
        result = [self._with_loop_fused(access, widest) for access in accesses]
        while len(wider := self._paired(result, widest)) < len(result):
            result = wider
        return result

    def unrolled_loops(self, access: Access) -> Iterator[tuple[Path, tirx.For]]:
        """Yield the loops around an access that will be unrolled, innermost first."""
        iterations = 1
        for number, (path, loop) in enumerate(reversed(access.scope.loops)):
            if not isinstance(loop, tirx.For) or not isinstance(loop.extent, tirx.IntImm):
                return
            iterations *= loop.extent.value
            if number and (iterations > MAX_UNROLLED or not self.is_plain(path)):
                return
            yield path, loop

    def _reused(self, access: Access) -> Access:
        if not access.scope.loops or not self.is_plain(access.scope.loops[-1][0]):
            return access
        index, repeats = self.affine.indices.of(access.index), 1
        for _, loop in self.unrolled_loops(access) if index.exact else ():
            if self.affine.indices.of(loop.loop_var) not in index.variables:
                repeats *= max(1, int(loop.extent))
        return replace(access, frequency=access.frequency / repeats) if repeats > 1 else access

    def _paired(self, accesses: list[Access], widest: int) -> list[Access]:
        """Fuse each two reads that are the halves of an aligned one."""
        halves: dict[Hashable, list[tuple[int, Access]]] = {}
        for access in accesses:
            if not _can_fuse(access, widest):
                halves[access] = [(0, access)]
                continue
            index = self.affine.for_emission(access.index)
            whole, rest = index.multiples(2 * access.width // access.unit)
            is_half = not rest.terms and rest.constant * access.unit % access.width == 0
            terms = frozenset((term.factor, term.identity) for term in whole.terms)
            place = id(access.scope), access.unit, access.width, terms, whole.constant
            halves.setdefault(place if is_half else access, []).append((index.constant, access))
        paired = []
        for group in halves.values():
            starts = dict(group)
            if len(starts) == 2:
                paired.append(replace(lower := starts[min(starts)], width=2 * lower.width))
            else:
                paired += (access for _, access in group)
        return paired

    def fusing_loop(self, access: Access, widest: int) -> Fusion | None:
        """Return the loop whose neighbouring iterations read neighbouring elements, if any."""
        if not _can_fuse(access, widest) or not (loops := list(self.unrolled_loops(access))):
            return None
        index, count = self.affine.for_emission(access.index), access.width // access.unit
        for lanes in (each for each in (16, 8, 4, 2) if each * access.width <= widest):
            rest = index.multiples(lanes * count)[1]
            steps = [(t.factor, t.identity, t.least, t.most % lanes) for t in rest.terms]
            for path, loop in loops if not rest.constant else ():
                if steps == [(count, self.affine.indices.of(loop.loop_var), 0, lanes - 1)]:
                    return Fusion(path, loop, lanes)
        return None

    def _with_loop_fused(self, access: Access, widest: int) -> Access:
        if not (fusion := self.fusing_loop(access, widest)):
            return access
        lanes, count = fusion.lanes, access.width // access.unit
        first = access.index - tree.cast(
            fusion.loop.loop_var % lanes * count, access.index.ty.dtype
        )
        width, frequency = lanes * access.width, access.frequency / lanes
        return replace(access, index=first, width=width, frequency=frequency)


def _is_plain_read(access: Access) -> bool:
    return access.form == "plain" and not access.writes


def _can_fuse(access: Access, widest: int) -> bool:
    return _is_plain_read(access) and access.rows == 1 and access.width < widest
