"""Analyses a kernel for the planner, with its hazards, and repairs what barriers cannot order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tvm.tirx import Stmt

from ..analysis.hazards.detection import unordered_without, with_hazards
from ..analysis.hazards.finder import Race, races_of, races_within_statements
from ..analysis.hazards.regions import Regions
from ..analysis.outline import Outline
from ..analysis.planner_input import PlannerInput
from ..analysis.walk import outline_of
from ..errors import UnsafeKernelError
from ..ir import tree
from ..repair.alignment import with_aligned_stores
from ..repair.branches import with_branches_split
from ..repair.divergence import divergent_barriers
from ..repair.repairs import Repair
from ..repair.waits import with_tighter_waits
from .job import Barriers, Job
from .planning import analyzed


class Ordered(NamedTuple):
    """A kernel after its repairs, and the planner's model of it."""

    stmt: Stmt
    given: PlannerInput
    repairs: tuple[Repair, ...] = ()


def ordered(job: Job, stmt: Stmt, outline: Outline, reuse: bool) -> Ordered:
    """Return a kernel and its model, with the hazards that the pass is responsible for."""
    given, repairs = analyzed(job, stmt, outline, reuse), tuple[Repair, ...]()
    if job.barriers is Barriers.AUTHOR or not outline.allocations:
        return Ordered(stmt, given)
    regions = _regions_of(job, given)
    for repair in (with_aligned_stores, with_tighter_waits):
        if repaired := repair(stmt, regions):
            stmt, repairs = repaired.stmt, (*repairs, *repaired.repairs)
            given = analyzed(job, stmt, outline_of(stmt, job.aliases), reuse)
            regions = _regions_of(job, given)
    result = Ordered(stmt, with_hazards(given, regions, stmt, job.aliases, reuse), repairs)
    result = _without_divergent_barriers(job, _with_branches_split(job, result, reuse), reuse)
    if job.barriers is Barriers.NOBODY:
        _refuse_exchanges(job, result)
    return result


def unordered_races(job: Job, given: PlannerInput) -> Iterator[Race]:
    """Yield the pairs of accesses that may race, because no barrier can go between them."""
    if job.barriers is not Barriers.AUTHOR and given.kernel.buffers:
        yield from races_of(given.unordered)
        yield from races_within_statements(_regions_of(job, given))


def _regions_of(job: Job, given: PlannerInput) -> Regions:
    """Return what evaluates the accesses of a kernel."""
    return Regions(given.outline, given.indices, job.device.memory.warp)


def _analyzed_again(job: Job, stmt: Stmt, reuse: bool) -> PlannerInput:
    given = analyzed(job, stmt, outline_of(stmt, job.aliases), reuse)
    return with_hazards(given, _regions_of(job, given), stmt, job.aliases, reuse)


def _without_divergent_barriers(job: Job, before: Ordered, reuse: bool) -> Ordered:
    """Drop the barriers that ThreadSync placed in divergent code, if no hazard needs them."""
    if not (doubted := divergent_barriers(before.stmt, before.given, job.aliases)):
        return before
    stmt = tree.edited(before.stmt, map(tree.replacing, doubted))
    after = _with_branches_split(
        job, Ordered(stmt, _analyzed_again(job, stmt, reuse), before.repairs), reuse
    )
    if not after.given.unordered:
        return after
    # The kernel stays as stock TVM builds it, which is right if all threads do get there.
    unordered = unordered_without(doubted, before.given, _regions_of(job, before.given))
    return before._replace(given=replace(before.given, unordered=unordered))


def _with_branches_split(job: Job, before: Ordered, reuse: bool) -> Ordered:
    """Split the branches that hold hazards, if that lets barriers order some of them."""
    races = [*races_of(before.given.unordered)]
    if not races or not (split := with_branches_split(before.stmt, before.given, races)):
        return before
    given = _analyzed_again(job, split.stmt, reuse)
    if len([*races_of(given.unordered)]) >= len(races):
        return before
    return Ordered(split.stmt, given, (*before.repairs, *split.repairs))


def _refuse_exchanges(job: Job, kernel: Ordered) -> None:
    """Raise UnsafeKernelError if threads evidently exchange values where no barrier can go."""
    for hazard in kernel.given.unordered:
        exchanges = (r for r in races_of([hazard]) if r.earlier.writes != r.later.writes)
        if (race := next(exchanges, None)) and hazard.origin.is_evident():
            name = kernel.given.kernel.buffers[hazard.buffer].name
            raise UnsafeKernelError(
                f"in kernel {job.name!r}, threads exchange values through {name!r} "
                f"({_lines(kernel.stmt, race)}), but no barrier can go in between, because only "
                "some threads get there. Move the exchange out of the divergent loop or branch."
            )


def _lines(kernel: Stmt, race: Race) -> str:
    places = (tree.location(tree.at(kernel, access.path)) for access in race)
    verbs = ("written" if access.writes else "read" for access in race)
    return ", then ".join(f"{v} at {at}" if at else v for v, at in zip(verbs, places, strict=True))
