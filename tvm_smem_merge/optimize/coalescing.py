"""Shares out a strided copy so that neighbouring threads take neighbouring global addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..analysis.outline import Block, IfStatement, LoopStatement, Statement
from ..analysis.proofs import Axis, IndexProver
from ..analysis.survey import Access, Transfer, is_global
from ..analysis.uniformity import Uniformity
from ..errors import warn
from ..ir import tree
from ..ir.tree import Edit, Path, Var
from ..planner import model
from . import nests, traffic
from .analyzed import AnalyzedKernel
from .nests import Digit, Nest
from .sampling import guessed_on_grid

# A gather's addresses are guessed, so a small gain may be chance.
WORTHWHILE = 0.8
# Each copy is compared with its neighbours, quickly, but in time that grows with their number.
MOST_COPIES = 512


class Strided(NamedTuple):
    """A copy, and the access to global memory that wastes the most sectors in it."""

    transfer: Transfer
    far: Access


class Remap(NamedTuple):
    """What becomes of one strided copy. With no ``edits``, ``reason`` says why."""

    buffers: frozenset[Var]
    reason: str
    path: Path = ()
    edits: tuple[tuple[Path, Edit], ...] = ()


@dataclass(frozen=True)
class _Place:
    """An item that the whole block runs, and the place of the branch or loop that it is in."""

    block: Block
    position: int
    outer: _Place | None

    @property
    def item(self) -> Statement:
        return self.block.items[self.position]


def strided(study: AnalyzedKernel) -> list[Strided]:
    found = []
    for transfer in study.survey.transfers:
        sides = [access for access in transfer.accesses if is_global(access.buffer)]
        excesses = [traffic.requests([side], study.sampler).excess for side in sides]
        if any(excesses):
            found.append(Strided(transfer, sides[excesses.index(max(excesses))]))
    return found


def remaps(study: AnalyzedKernel, copies: Sequence[Strided]) -> list[Remap]:
    if len(copies) > MOST_COPIES:
        warn(f"a kernel has more than {MOST_COPIES} strided copies, so none is coalesced")
        return []
    uniformity = Uniformity(study.facts.formulas)
    places = list(_places(study.survey.outline.body, None, uniformity)) if copies else []
    return [_remap(study, copy, places) for copy in copies]


def _remap(study: AnalyzedKernel, copy: Strided, places: Sequence[_Place]) -> Remap:
    """Take the outermost statement that holds only copies, and move this one out of it."""
    own, *_ = accesses = copy.transfer.accesses
    buffers = frozenset(access.buffer for access in accesses if not is_global(access.buffer))
    paths, reasons = [transfer.accesses[0].path for transfer in study.survey.transfers], []
    for place in (each for each in places if tree.is_within(own.path, each.item.path)):
        path = place.item.path
        stores = [tree.at(study.stmt, each) for each in paths if tree.is_within(each, path)]
        if nests.holds_only(stmt := tree.at(study.stmt, path), stores):
            nest = nests.nest_of(stmt, path, *copy, study.facts)
            edit = nest if isinstance(nest, str) else _edit(nest, place, copy.transfer, study.facts)
            if not isinstance(edit, str):
                return Remap(buffers, "", path, ((own.path, lambda _: []), (path, edit)))
            reasons.append(edit)
    return Remap(buffers, next(iter(reasons), "the whole block does not run it, or not by itself"))


def _places(block: Block, outer: _Place | None, uniformity: Uniformity) -> Iterator[_Place]:
    if uniformity.divergent_exits(block) or any(item.partial_sync for item in block.items):
        return
    for position, item in enumerate(block.items):
        yield (place := _Place(block, position, outer))
        if isinstance(item, IfStatement | LoopStatement) and uniformity.is_uniform(item):
            for inner in item.blocks:
                yield from _places(inner, place, uniformity)


def _edit(nest: Nest, place: _Place, transfer: Transfer, facts: IndexProver) -> Edit | str:
    own, survey, item = transfer.accesses[0], facts.survey, place.item
    if own.buffer in survey.opaque or not facts.are_disjoint([(own, item.path)]):
        return "it cannot be proved to write each element only once"
    if item.reads & item.writes or survey.within(own.buffer, item.path)[1:]:
        return "its loop uses the same buffer again"
    used = item.reads | item.writes
    if any(survey.outline.allocations[i].pinned for i in used):
        return "a pointer into its buffer escapes"
    if any(used & each.copies for each in survey.outline.body.items):
        return "asynchronous copies fill its buffer"
    if is_global(own.buffer) and not facts.is_only_written(place.block, own.buffer):
        return "the kernel may use the same global elements elsewhere"
    if not (numbering := _best_numbering(nest, facts)):
        return "no order of its elements takes much fewer sectors"
    copy, clashes = nests.shared_out(nest, *numbering, facts), _clash_test(own, place, facts)
    before, after = ([tree.barrier()] * _is_exposed(place, step, clashes) for step in (-1, 1))
    return lambda rest: [*[rest] * bool(nests.count_stores(rest)), *before, copy, *after]


def _best_numbering(nest: Nest, facts: IndexProver) -> tuple[list[Axis], list[Digit]] | None:
    """A fused loop may have been split with the threads last or first, so both are tried."""
    threads = math.prod(axis.extent for axis in nest.threads)

    def addresses(order: list[Axis]) -> Any:
        guards = (facts.on_grid(guard, order) for guard in nest.guards)
        values = guessed_on_grid(nest.address, order, facts.definitions).astype(np.int64)
        values = values - values.min() // traffic.ROW * traffic.ROW
        for holds in (each for each in guards if each is not None):
            values = np.where(holds, values, traffic.IDLE)
        return values.ravel()

    def cost(by_turn: Any) -> float:
        by_turn = np.pad(by_turn, (0, -len(by_turn) % threads), constant_values=traffic.IDLE)
        return traffic.sectors(by_turn.reshape(-1, threads), nest.width).actual

    best, fewest = None, WORTHWHILE * cost(addresses([*nest.loops, *nest.threads]))
    orders = (nest.loops[:i] + nest.threads + nest.loops[i:] for i in range(len(nest.loops) + 1))
    for order in orders:
        values = addresses(order)
        values = values[: 1 + np.flatnonzero(values != traffic.IDLE).max(initial=0)]
        digits = _digits(values)
        if (sectors := cost(values[nests.renumbered(np.arange(len(values)), digits)])) < fewest:
            best, fewest = (order, digits), sectors
    return best


def _digits(addresses: Any) -> list[Digit]:
    """Split the points' numbers into digits that each have one stride, the shortest first."""
    found, weight = [], 1
    while len(line := addresses[::weight]) > 1:
        steps = np.diff(line)
        run = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        divisors = [d for d in range(2, len(line) + 1) if len(line) % d == 0]
        radix = max((d for d in divisors if run % d == 0), default=divisors[0])
        found.append((abs(int(steps[0])) or math.inf, Digit(weight, radix)))
        weight *= radix
    return [digit for _, digit in sorted(found)] or [Digit(1, 1)]


_ClashTest = Callable[[Statement, bool], bool]
"""Given whether it runs on the same trip, must an item be ordered with the copy?"""


def _clash_test(own: Access, place: _Place, facts: IndexProver) -> _ClashTest:
    copy = place.item

    def clashes(item: Statement, same_trip: bool) -> bool:
        if item.writes & copy.reads or item.reads & copy.writes:
            return True
        if own.buffer in facts.survey.obstacles:  # then not every write is listed
            return bool(item.writes & copy.writes)
        is_beside = same_trip and item in place.block.positions and item.is_one_access
        if is_beside and facts.writes_are_disjoint(place.block, own.buffer):
            return False
        theirs = [(a, item.path) for a in facts.survey.within(own.buffer, item.path)]
        return bool(theirs) and not (is_beside and facts.are_disjoint([(own, copy.path), *theirs]))

    return clashes


def _is_exposed(place: _Place | None, step: int, clashes: _ClashTest) -> bool:
    """Return whether a path from the copy, forward or back, may meet a clash before a barrier."""

    def meets(items: Sequence[Statement], same_trip: bool) -> bool | None:
        for item in items:
            if isinstance(item.event, model.Barrier):
                return False
            if item.jumps or clashes(item, same_trip):
                return True
        return None

    while place:
        items, owner = place.block.items, place.outer and place.outer.item
        beyond = items[place.position + 1 :] if step > 0 else items[: place.position][::-1]
        if (verdict := meets(beyond, same_trip=True)) is not None:
            return verdict
        if owner and owner.touches:
            return True
        # Round a loop, the path comes to the copy itself at the latest.
        if isinstance(owner, LoopStatement) and (
            place.block.has_jumps or meets(items[::step], False)
        ):
            return True
        place = place.outer
    return False
