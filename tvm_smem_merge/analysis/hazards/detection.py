"""Adds a kernel's hazards to the planner's model of it."""

from collections.abc import Callable, Container
from dataclasses import replace

from tvm.tirx import Stmt

from ...ir.tree import Path
from ...planner import barriers
from ...planner.model import Hazard, Kernel
from ..aliases import Aliases
from ..indices import IndexExprs
from ..planner_input import PlannerInput, model_of
from .finder import Race, hazards_of, races_of
from .regions import Regions
from .uniform_values import UniformValues


def with_hazards(
    given: PlannerInput, regions: Regions, stmt: Stmt, aliases: Callable[[], Aliases], reuse: bool
) -> PlannerInput:
    """Return the model with the hazards that barriers must order, and list those that none can.

    Most kernels have none, which the given model is enough to prove. Only the others pay for a
    model of single statements, and only some of those for finding which loaded values are uniform.
    """
    if next(hazards_of(given.kernel, regions), None) is None:
        return given
    outline, indices = given.outline, given.indices
    kernel, unordered = _with_single_statements(given, regions)
    if unordered or any(_has_loaded_index(race, regions) for race in races_of(kernel.hazards)):
        indices = with_uniform_loads(stmt, given, aliases)
        kernel, unordered = _with_single_statements(given, Regions(outline, indices, regions.warp))
    if not kernel.hazards:
        return replace(given, indices=indices, unordered=unordered)
    if reuse:
        kernel = replace(kernel, body=model_of(outline, indices, given.sizes, fine=True))
    return replace(given, kernel=kernel, indices=indices, unordered=unordered)


def with_uniform_loads(
    stmt: Stmt, given: PlannerInput, aliases: Callable[[], Aliases]
) -> IndexExprs:
    """Return a translator of indices that knows which loaded values all threads share."""
    trusting = given.indices.trusting
    return IndexExprs(
        given.outline.definitions, trusting, UniformValues(stmt, aliases, trusting).is_uniform
    )


def unordered_without(
    doubted: Container[Path], given: PlannerInput, regions: Regions
) -> list[Hazard]:
    """Return the hazards that no barrier can order, if some barriers are not relied on."""
    return _with_single_statements(given, regions, doubted)[1]


def _with_single_statements(
    given: PlannerInput, regions: Regions, doubted: Container[Path] = ()
) -> tuple[Kernel, list[Hazard]]:
    """Return a fine model with no kills, with the hazards that can be ordered, and the others."""
    body = model_of(given.outline, regions.indices, None, fine=True, doubted=doubted)
    kernel = replace(given.kernel, body=body, hazards=())
    hazards = tuple(hazards_of(kernel, regions))
    orderable, others = (
        barriers.split_by_order(replace(kernel, hazards=hazards)) if hazards else ([], [])
    )
    return replace(kernel, hazards=tuple(orderable)), others


def _has_loaded_index(race: Race, regions: Regions) -> bool:
    """Return whether an access depends on a value that may yet turn out to be uniform."""
    variables = (variable for access in race for variable in regions.of(access.effect).variables)
    return not all(variable.uniform for variable in variables)
