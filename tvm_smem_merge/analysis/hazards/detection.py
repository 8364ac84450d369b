"""Adds a kernel's hazards to the planner's model of it."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from tvm.tirx import Stmt

from ...ir.tree import Path
from ...planner import barriers
from ...planner.bits import mask_of, members
from ...planner.model import Body, Buffer, Hazard, Kernel
from ..aliases import Aliases
from ..indices import IndexExprs
from ..planner_input import PlannerInput, model_of
from .finder import Race, SharedAccess, hazards_of, races_of
from .regions import Regions
from .uniform_values import UniformValues


class SingleStatements(NamedTuple):
    """A fine model with no kills, the hazards that its sites can order, and the others."""

    body: Body
    orderable: list[Hazard]
    unordered: list[Hazard]


def with_hazards(
    given: PlannerInput,
    regions: Regions,
    stmt: Stmt,
    aliases: Callable[[], Aliases],
    reuse: bool,
    is_ours: Callable[[SharedAccess], bool] | None = None,
) -> PlannerInput:
    """Return the model with the hazards that barriers must order, and list those that none can.

    Most kernels have none, which the given model is enough to prove. Only the others pay for a
    model of single statements, and only some of those for finding which loaded values are uniform.
    With ``is_ours``, only the hazards in which such an access takes part are kept.
    """
    if next(hazards_of(given.kernel, regions), None) is None:
        return given
    body, orderable, unordered = single_statements(regions)
    if unordered or any(_has_loaded_index(race, regions) for race in races_of(orderable)):
        regions = with_uniform_loads(stmt, regions, aliases)
        body, orderable, unordered = single_statements(regions)
    if is_ours:
        orderable, unordered = [*_involving(is_ours, orderable)], []
    given = replace(given, indices=regions.indices, unordered=unordered)
    if not orderable:
        return given
    if reuse:
        body = model_of(given.outline, given.indices, given.sizes, fine=True)
    return replace(given, kernel=replace(given.kernel, body=body, hazards=tuple(orderable)))


def single_statements(regions: Regions, doubted: Container[Path] = ()) -> SingleStatements:
    """Find the hazards between single statements, without relying on the ``doubted`` barriers."""
    body = model_of(regions.outline, regions.indices, None, fine=True, doubted=doubted)
    kernel = Kernel("", (Buffer("", 0),) * len(regions.outline.allocations), body)
    if not (hazards := tuple(hazards_of(kernel, regions))):
        return SingleStatements(body, [], [])
    return SingleStatements(body, *barriers.split_by_order(replace(kernel, hazards=hazards)))


def with_uniform_loads(stmt: Stmt, regions: Regions, aliases: Callable[[], Aliases]) -> Regions:
    """Return the regions of the same kernel, knowing which loaded values all threads share."""
    outline, trusting = regions.outline, regions.indices.trusting
    values = UniformValues(stmt, aliases, trusting)
    return Regions(
        outline, IndexExprs(outline.definitions, trusting, values.is_uniform), regions.warp
    )


def _involving(is_ours: Callable[[SharedAccess], bool], hazards: list[Hazard]) -> Iterator[Hazard]:
    for hazard in hazards:
        origin, earlier = hazard.origin, hazard.earlier
        if not is_ours(origin.later):
            earlier = mask_of(use for use in members(earlier) if is_ours(origin.earlier[use]))
        if earlier:
            yield hazard._replace(earlier=earlier)


def _has_loaded_index(race: Race, regions: Regions) -> bool:
    """Return whether an access depends on a value that may yet turn out to be uniform."""
    variables = (variable for access in race for variable in regions.of(access.effect).variables)
    return not all(variable.uniform for variable in variables)
