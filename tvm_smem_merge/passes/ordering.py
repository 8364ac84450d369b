"""Analyses a kernel for the planner, with its hazards, and repairs what barriers cannot order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tvm.tirx import BufferStore, Evaluate, Stmt

from ..analysis.hazards.detection import with_hazards
from ..analysis.hazards.finder import Race, SharedAccess, races_of, races_within_statements
from ..analysis.hazards.regions import Regions
from ..analysis.outline import Outline
from ..analysis.planner_input import PlannerInput
from ..analysis.walk import outline_of
from ..errors import UnsafeKernelError
from ..ir import tree
from ..optimize.results import Optimized
from ..repair.alignment import with_aligned_stores
from ..repair.branches import with_branches_split, with_returns_predicated
from ..repair.divergence import divergent_barriers
from ..repair.repairs import Repair, Repaired
from ..repair.waits import with_constant_waits, with_tighter_waits
from .job import Barriers, Job
from .planning import analyzed

_REPAIRS = with_aligned_stores, with_constant_waits, with_tighter_waits
_Split = Callable[[Stmt, PlannerInput, list[Race]], Repaired | None]


class Ordered(NamedTuple):
    """A kernel after its repairs, and the planner's model of it."""

    stmt: Stmt
    given: PlannerInput
    repairs: tuple[Repair, ...] = ()


def ordered(job: Job, version: Optimized, outline: Outline, reuse: bool) -> Ordered:
    """Return a kernel and its model, with the hazards that the pass is responsible for."""
    stmt = version.stmt
    given, repairs = analyzed(job, stmt, outline, reuse), tuple[Repair, ...]()
    if job.barriers is Barriers.AUTHOR and version.moved_lines:
        is_moved = partial(_is_moved, version, outline)
        given = with_hazards(given, _regions_of(job, given), stmt, job.aliases, reuse, is_moved)
    if job.barriers is Barriers.AUTHOR or not outline.allocations:
        return Ordered(stmt, given)
    regions = _regions_of(job, given)
    for repair in (partial(_without_needless_barriers, job), *_REPAIRS):
        if repaired := repair(stmt, regions):
            stmt, repairs = repaired.stmt, (*repairs, *repaired.repairs)
            given = analyzed(job, stmt, outline_of(stmt, job.aliases), reuse)
            regions = _regions_of(job, given)
    result = Ordered(stmt, with_hazards(given, regions, stmt, job.aliases, reuse), repairs)
    for split in (with_returns_predicated, with_branches_split):
        result = _with_room_for_barriers(job, result, split, reuse)
    if job.barriers is Barriers.NOBODY:
        _refuse_exchanges(job, result)
    return result


def without_needless_barriers(job: Job, outline: Outline) -> Stmt:
    """Return a job's kernel without the barriers that would make divergent code seem uniform."""
    if job.barriers is Barriers.AUTHOR:
        return job.stmt
    regions = _regions_of(job, analyzed(job, job.stmt, outline, reuse=False))
    repaired = _without_needless_barriers(job, job.stmt, regions)
    return repaired.stmt if repaired else job.stmt


def unordered_races(job: Job, stmt: Stmt, given: PlannerInput) -> Iterator[Race]:
    """Yield the pairs of accesses that may race, because no barrier can go between them."""
    if job.barriers is not Barriers.AUTHOR and given.kernel.buffers:
        yield from races_of(given.unordered)
        regions = _regions_of(job, given)
        yield from races_of(divergent_barriers(stmt, regions, job.aliases).hazards)
        yield from races_within_statements(regions)


def _is_moved(version: Optimized, outline: Outline, access: SharedAccess) -> bool:
    """Return whether a step may have moved an access. A statement without a line may be any."""
    if access.lands:
        return bool(outline.annotated_copies)
    stmt = tree.at(version.stmt, access.path)
    if access.writes and isinstance(stmt, Evaluate):  # such as the store of a fragment
        return tree.location(stmt) in version.moved_lines
    stores = tree.find_all(stmt, BufferStore)
    return any(tree.location(store) in {None, *version.moved_lines} for store in stores)


def _regions_of(job: Job, given: PlannerInput) -> Regions:
    """Return what evaluates the accesses of a kernel."""
    return Regions(given.outline, given.indices, job.device.memory.warp)


def _without_needless_barriers(job: Job, stmt: Stmt, regions: Regions) -> Repaired | None:
    """Drop the barriers that ThreadSync placed in divergent code, where no hazard needs them."""
    needless = divergent_barriers(stmt, regions, job.aliases).needless
    return Repaired(tree.edited(stmt, map(tree.replacing, needless)), ()) if needless else None


def _with_room_for_barriers(job: Job, before: Ordered, repair: _Split, reuse: bool) -> Ordered:
    """Split the control flow around hazards, if that lets barriers order some of them."""
    races = [*races_of(before.given.unordered)]
    if not races or not (split := repair(before.stmt, before.given, races)):
        return before
    given = analyzed(job, split.stmt, outline_of(split.stmt, job.aliases), reuse)
    given = with_hazards(given, _regions_of(job, given), split.stmt, job.aliases, reuse)
    if _unordered_pairs(given) >= _unordered_pairs(before.given):
        return before
    return Ordered(split.stmt, given, (*before.repairs, *split.repairs))


def _unordered_pairs(given: PlannerInput) -> int:
    return sum(hazard.earlier.bit_count() for hazard in given.unordered)


def _refuse_exchanges(job: Job, kernel: Ordered) -> None:
    """Raise UnsafeKernelError if threads evidently exchange values where no barrier can go."""
    for hazard in kernel.given.unordered:
        exchanges = (r for r in races_of([hazard]) if r.earlier.writes != r.later.writes)
        if (race := next(exchanges, None)) and hazard.origin.is_evident():
            name = kernel.given.kernel.buffers[hazard.buffer].name
            raise UnsafeKernelError(
                f"in kernel {job.name!r}, threads exchange values through {name!r} "
                f"({_lines(kernel.stmt, race)}), where no barrier can go, as not all threads are "
                "sure to get there. If they all do, wrap the extent or the condition in "
                "T.tvm_thread_invariant."
            )


def _lines(kernel: Stmt, race: Race) -> str:
    places = (tree.location(tree.at(kernel, access.path)) for access in race)
    verbs = ("written" if access.writes else "read" for access in race)
    return ", then ".join(f"{v} at {at}" if at else v for v, at in zip(verbs, places, strict=True))
