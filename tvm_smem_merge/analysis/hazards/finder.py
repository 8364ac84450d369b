"""Finds the hazards within each shared buffer: accesses that a barrier must order, but none does.

    s[tx] = A[0, tx]
    s[tx] = s[tx] + 1.0           no hazard, as each element belongs to one thread
    X[0, tx] = s[63 - tx]         a hazard with each of the stores above

Two accesses are a hazard if a path with no barrier joins them, one of them writes, they are not
both atomic, and different threads may touch the same byte through them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import combinations_with_replacement
from operator import or_
from typing import NamedTuple

from ...ir.tree import Path
from ...planner import liveness, model
from ...planner.bits import highest, mask_of, members
from ...planner.graph import Graph
from ...planner.hazards import Unseparated, unseparated
from ..outline import MemoryEffect, Outline, Statement
from .conflicts import SAME_STATEMENT, Conflicts
from .regions import Region, Regions

_FEW_KINDS = 16
"""Up to this many kinds of access to a buffer are all compared with each other."""
_NEAREST_USES, _NEAREST_CONFLICTS = 32, 2
"""Among more, an access is compared with this many earlier uses, or until this many conflict."""
_LISTED_USES = 8


class SharedAccess(NamedTuple):
    """An effect of the statement at ``path``. An async copy appears again where it ``lands``."""

    path: Path
    effect: MemoryEffect
    lands: bool = False

    @property
    def writes(self) -> bool:
        return self.effect.kind != "read"


class Race(NamedTuple):
    """Two accesses to one buffer that different threads may make to the same bytes."""

    earlier: SharedAccess
    later: SharedAccess


@dataclass(frozen=True)
class Origin:
    """The accesses behind a ``Hazard``. ``earlier`` has one for each of its earlier uses."""

    earlier: dict[int, SharedAccess]
    later: SharedAccess
    is_evident: Callable[[], bool]


def races_of(hazards: Iterable[model.Hazard]) -> Iterator[Race]:
    """Yield the pairs of accesses behind some hazards.

    A hazard with many earlier uses gives only its first and its last few, so that the number of
    pairs stays in proportion to the kernel.
    """
    for hazard in hazards:
        origin: Origin = hazard.origin
        uses = hazard.earlier & -hazard.earlier | highest(hazard.earlier, _LISTED_USES)
        yield from (Race(origin.earlier[use], origin.later) for use in members(uses))


def accesses_in(statements: Sequence[Statement]) -> Iterator[SharedAccess]:
    """Yield the accesses of some statements, and of those nested in them."""
    for item in statements:
        for effect in item.effects:
            # The read of an atomic is part of its write.
            if not effect.is_assumed and not (effect.is_atomic and effect.kind == "read"):
                yield SharedAccess(item.path, effect)
        for block in item.blocks:
            yield from accesses_in(block.items)


def races_within_statements(regions: Regions) -> Iterator[Race]:
    """Yield the accesses that conflict within one run of a statement, where no barrier can go."""
    conflicts = Conflicts(regions)
    for item in regions.outline.body.walk() if regions.threads > 1 else ():
        own = accesses_in([Statement(item.path, item.effects)])
        for a, b in combinations_with_replacement(sorted(own, key=lambda each: each.writes), 2):
            if b.writes and a.effect.buffer == b.effect.buffer and not _are_atomic(a, b):
                pair = regions.of(a.effect), regions.of(b.effect)
                if conflicts.may_conflict(*pair, SAME_STATEMENT, 0):
                    yield Race(a, b)


def hazards_of(kernel: model.Kernel, regions: Regions) -> Iterator[model.Hazard]:
    """Yield the hazards between the uses of a kernel's model.

    A use that stands for several statements is compared with itself too. No barrier can order such
    a hazard, so the caller must then ask again with a finer model.
    """
    if regions.threads == 1:
        return
    uses, outline = _Uses(kernel, regions.outline), regions.outline
    buffers = [buffer for buffer, writers in uses.writers.items() if writers]
    ignoring_warps = [*unseparated(kernel.body, lambda _: False), *uses.compound]
    if not any(isinstance(node, model.WarpBarrier) for node in kernel.nodes):
        yield from _Finder(uses, Conflicts(regions)).hazards(buffers, ignoring_warps)
        return
    # A barrier of each warp leaves only the hazards between different warps.
    yield from _Finder(uses, Conflicts(regions, by_warp=True)).hazards(buffers, ignoring_warps)
    for volatile in (False, True):
        alike = [buffer for buffer in buffers if outline.allocations[buffer].volatile == volatile]
        pairs = unseparated(kernel.body, _any if volatile else _is_instruction)
        yield from _Finder(uses, Conflicts(regions)).hazards(alike, [*pairs, *uses.compound])


def _any(_: model.WarpBarrier) -> bool:
    return True


def _is_instruction(barrier: model.WarpBarrier) -> bool:
    return not barrier.volatile_only


def _are_atomic(a: SharedAccess, b: SharedAccess) -> bool:
    return a.effect.is_atomic and b.effect.is_atomic


class _Uses:
    """The numbered uses of a model, and the accesses behind them.

    The use that follows a wait stands for the copies that land there.
    """

    def __init__(self, kernel: model.Kernel, outline: Outline) -> None:
        self.kernel, self.outline = kernel, outline
        self.by_number = {
            n.number: n for n in kernel.nodes if isinstance(n, model.Use) and n.origin
        }
        self.users: dict[int, int] = defaultdict(int)
        self.writers: dict[int, int] = defaultdict(int)
        self.landings, self.compound = 0, list[Unseparated]()
        self._accesses: dict[int, dict[int, list[SharedAccess]]] = {}
        for number, use in self.by_number.items():
            bit, first, written = 1 << number, use.origin[0], use.writes | use.copies
            if first.event:
                self.landings, written = self.landings | bit, self._landed[id(first.event)]
            elif written and (first.blocks or len(use.origin) > 1):
                self.compound.append(Unseparated(bit, bit, 0, 0))
            for buffer in use.reads | written:
                self.users[buffer] |= bit
            for buffer in written:
                self.writers[buffer] |= bit

    @cached_property
    def _landed(self) -> dict[int, frozenset[int]]:
        """The buffers into which a copy may land at each wait, by the wait's identity."""
        graph = Graph(self.kernel)
        pairs = zip(graph.points, liveness.analyse(graph).landed, strict=True)
        return {id(p): frozenset(members(at)) for p, at in pairs if isinstance(p, model.Wait)}

    def accesses(self, number: int, buffer: int) -> list[SharedAccess]:
        """Return the accesses that a use makes to a buffer."""
        number = 0 if self.landings >> number & 1 else number
        if number not in self._accesses:
            by_buffer = self._accesses[number] = defaultdict(list)
            for access in accesses_in(self.by_number[number].origin) if number else self._copies():
                by_buffer[access.effect.buffer].append(access)
        return self._accesses[number][buffer]

    def _copies(self) -> Iterator[SharedAccess]:
        everything = accesses_in(self.outline.body.items)
        return (each._replace(lands=True) for each in everything if each.effect.kind == "copy")


class _Kind(NamedTuple):
    """What decides whether an access conflicts with another."""

    region: Region
    is_atomic: bool
    lands: bool


class _Suspects:
    """The kinds of access that touch a contested byte of one buffer.

    ``made_by`` has each kind's access in each of its uses, ``uses`` has those uses as bits, and
    ``any_of`` has one suspect access for each use.
    """

    def __init__(
        self, made_by: dict[_Kind, dict[int, SharedAccess]], contested: dict[Region, int]
    ) -> None:
        self.made_by, self.contested = made_by, contested
        self.uses = {
            kind: mask_of(own) for kind, own in made_by.items() if kind.region in contested
        }
        self.any_of: dict[int, SharedAccess] = {}
        self._by_effect: dict[tuple[bool, bool], int] = defaultdict(int)
        for kind, uses in self.uses.items():
            self.any_of |= made_by[kind]
            self._by_effect[kind.region.writes, kind.is_atomic] |= uses

    def rivals(self, kind: _Kind) -> int:
        """Return the uses that could race with a kind of access, were their bytes the same."""
        pairs = self._by_effect.items()
        return reduce(or_, (uses for effect, uses in pairs if _may_race(kind, *effect)), 0)

    def may_race(self, a: _Kind, b: _Kind) -> bool:
        share_a_byte = self.contested[a.region] & self.contested[b.region]
        return bool(share_a_byte) and _may_race(a, b.region.writes, b.is_atomic)


def _may_race(kind: _Kind, other_writes: bool, other_is_atomic: bool) -> bool:
    return (kind.region.writes or other_writes) and not (kind.is_atomic and other_is_atomic)


class _Finder:
    """Keeps the pairs of uses that conflict."""

    def __init__(self, uses: _Uses, conflicts: Conflicts) -> None:
        self.uses, self.conflicts = uses, conflicts

    def hazards(self, buffers: Sequence[int], pairs: list[Unseparated]) -> Iterator[model.Hazard]:
        for buffer in buffers:
            for involved, group in self._groups(buffer, pairs):
                yield from self._in_group(buffer, involved, group)

    def _groups(
        self, buffer: int, pairs: list[Unseparated]
    ) -> Iterator[tuple[int, list[Unseparated]]]:
        """Yield the pairs that matter to a buffer, in runs that share uses, each with its uses."""
        users, writers = self.uses.users[buffer], self.uses.writers[buffer]
        later_users, involved, group = users & ~self.uses.landings, 0, list[Unseparated]()
        for earlier, later, depth, distance in pairs:
            if not (earlier | later) & writers:
                continue
            earlier &= users if later & later_users & writers else writers
            later &= later_users if earlier & writers else later_users & writers
            if earlier and later:
                if group and not (earlier | later) & involved:
                    yield involved, group
                    involved, group = 0, []
                involved |= earlier | later
                group.append(Unseparated(earlier, later, depth, distance))
        if group:
            yield involved, group

    def _in_group(
        self, buffer: int, involved: int, group: list[Unseparated]
    ) -> Iterator[model.Hazard]:
        made_by: dict[_Kind, dict[int, SharedAccess]] = defaultdict(dict)
        for number in members(involved):
            for access in self.uses.accesses(number, buffer):
                made_by[self._kind(access)].setdefault(number, access)
        contested = self.conflicts.contested(dict.fromkeys(kind.region for kind in made_by))
        suspects = _Suspects(made_by, contested)
        for earlier, later, depth, distance in group if suspects.uses else ():
            for number in members(later):
                for own in dict.fromkeys(map(self._kind, self.uses.accesses(number, buffer))):
                    if own in suspects.uses:
                        hazard = model.Hazard(earlier, number, depth, distance, buffer)
                        yield from self._ending_in(own, hazard, suspects)

    def _ending_in(
        self, own: _Kind, possible: model.Hazard, suspects: _Suspects
    ) -> Iterator[model.Hazard]:
        """Yield the parts of a possible hazard that conflict with one access of its later use.

        Among many kinds of access only the nearest are compared, and the others are taken to
        conflict. That keeps the work linear, and seldom costs a barrier, as one that orders the
        nearest mostly orders the others too.
        """
        later, left = suspects.made_by[own][possible.later], possible.earlier & suspects.rivals(own)
        is_crowded, conflicts = len(suspects.uses) > _FEW_KINDS, 0
        for _ in range(_NEAREST_USES if is_crowded else 1):
            if not left or conflicts >= _NEAREST_CONFLICTS:
                break
            nearest = left.bit_length() - 1
            near = map(self._kind, self.uses.accesses(nearest, possible.buffer))
            for other in dict.fromkeys(near) if is_crowded else suspects.uses:
                uses = suspects.uses.get(other, 0) & possible.earlier
                if not uses & left or not suspects.may_race(other, own):
                    continue
                # A copy lands in an iteration that need not be the one that started it.
                iterations = (0, 0) if other.lands else (possible.depth, possible.distance)
                if self.conflicts.may_conflict(other.region, own.region, *iterations):
                    is_evident = partial(
                        self.conflicts.is_evident, other.region, own.region, *iterations
                    )
                    yield possible._replace(
                        earlier=uses, origin=Origin(suspects.made_by[other], later, is_evident)
                    )
                    left, conflicts = left & ~uses, conflicts + 1
            left &= ~(1 << nearest) if is_crowded else 0
        if left:
            yield possible._replace(
                earlier=left, origin=Origin(suspects.any_of, later, lambda: False)
            )

    def _kind(self, access: SharedAccess) -> _Kind:
        region = self.conflicts.regions.of(access.effect)
        return _Kind(region, access.effect.is_atomic, access.lands)
