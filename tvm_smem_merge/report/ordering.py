"""Describes the accesses that each added barrier orders, and those that no barrier can."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm.ir import Expr, Var

from ..analysis.hazards.finder import Race, SharedAccess, accesses_in, races_of
from ..analysis.indices import Definition, defining_value
from ..ir import tree
from ..passes.job import Outcome
from ..passes.ordering import unordered_races
from ..planner.explain import Explanation
from ..planner.model import AddedBarrier, Use
from .records import AccessReport, BarrierReport, HazardReport

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_MAX_INDEX = 60
"""The most characters of an index that are shown."""


def added_barriers(outcome: Outcome, explanation: Explanation) -> Iterator[BarrierReport]:
    """Yield the report on each barrier that the pass adds."""
    steps, neighbours = explanation.added_barriers, explanation.neighbours
    for barrier, step, uses in zip(outcome.plan.barriers, steps, neighbours, strict=True):
        if barrier.hazard:
            accesses: Any = next(races_of([barrier.hazard]))
            reason = _kind_of(accesses)
        else:
            accesses = [*_accesses_around(barrier, *uses)]
            reason = "precaution" if barrier.earlier == barrier.later else "reuse"
        described = tuple(_described(outcome, access) for access in accesses)
        location = _location(outcome, barrier.site)
        yield BarrierReport(step, barrier.earlier, barrier.later, location, reason, described)


def unordered_hazards(outcome: Outcome) -> tuple[HazardReport, ...]:
    """Return the pairs of accesses that may race although no barrier can go between them."""
    reports = (
        HazardReport(_kind_of(race), (_described(outcome, race[0]), _described(outcome, race[1])))
        for race in unordered_races(outcome.job, outcome.version.stmt, outcome.given)
    )
    return tuple(dict.fromkeys(reports))


def if_editable(location: str | None) -> str | None:
    """Return a location, unless it is in TVM or another installed package.

    Users do not edit those files, and their paths would make a stored report differ by machine.
    """
    path = Path(location or "")
    is_in_tvm = path.is_relative_to(Path(tvm.__file__).parent)
    return None if is_in_tvm or _PACKAGE_FOLDERS.intersection(path.parts) else location


def _kind_of(race: Race) -> str:
    earlier, later = ("write" if access.writes else "read" for access in race)
    return f"{later}-after-{earlier}"


def _accesses_around(barrier: AddedBarrier, before: Use, after: Use) -> list[SharedAccess]:
    """Return the last access to the earlier buffer in one use, and the first to the later one."""
    earlier = [each for each in accesses_in(before.origin) if each.effect.buffer == barrier.earlier]
    later = [each for each in accesses_in(after.origin) if each.effect.buffer == barrier.later]
    return [earlier[-1], later[0]] if earlier and later else []


def _described(outcome: Outcome, access: SharedAccess) -> AccessReport:
    effect, bound = access.effect, access.effect.bound()
    kind = "atomic" if effect.is_atomic else "copy" if effect.kind == "bulk" else effect.kind
    definitions = outcome.given.outline.definitions
    index = str(_as_written(bound.index, definitions)) if bound and not bound.base else ""
    location = if_editable(tree.location(tree.at(outcome.version.stmt, access.path)))
    is_shown = 0 < len(index) <= _MAX_INDEX and "\n" not in index
    return AccessReport(effect.buffer, kind, index if is_shown else None, location)


def _as_written(index: Expr, definitions: Mapping[int, Definition]) -> Expr:
    """Return an index without the variables that TVM made for common subexpressions."""

    def expanded(var: Var) -> Expr:
        value = defining_value(var, definitions) if var.name.startswith("cse_") else None
        return var if value is None else _as_written(value, definitions)

    return tree.mapped(index, (Var, expanded))


def _location(outcome: Outcome, site: Any) -> str | None:
    """Return the source file and line of the statement next to an added barrier.

    A barrier goes before the statement at its site, or after the last statement there.
    """
    stmt = tree.at(outcome.version.stmt, site.path)
    parts = reversed(tree.parts(stmt)) if site.after else [stmt]
    return if_editable(next(filter(None, map(tree.location, parts)), None))
