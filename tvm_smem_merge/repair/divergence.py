"""Finds the barriers that ThreadSync placed where only some threads may arrive.

    for i in range((n - tx + 127) // 128):
        s[i * 128 + tx] = ...
        barrier                               ThreadSync does not ask whether all threads get here

Such a barrier may hang the block, and proves nothing about the accesses around it.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm.tirx import Stmt

from ..analysis.aliases import Aliases
from ..analysis.hazards.detection import single_statements, with_uniform_loads
from ..analysis.hazards.finder import Race, races_of
from ..analysis.hazards.regions import Regions
from ..analysis.outline import LoopStatement, Outline
from ..analysis.planner_input import Site, model_of
from ..analysis.table import Span
from ..analysis.uniformity import Uniformity
from ..ir import tree
from ..ir.tree import Path
from ..planner import model


class DivergentBarriers(NamedTuple):
    """Those that no hazard needs, and the hazards for whose sake the others stay."""

    needless: set[Path]
    hazards: list[model.Hazard]


def divergent_barriers(
    kernel: Stmt, regions: Regions, aliases: Callable[[], Aliases]
) -> DivergentBarriers:
    """Find the barriers of ThreadSync's that not all threads are sure to reach.

    One that may lie between the accesses of a hazard stays, as it is right if all do get there.
    """
    outline, inferred = regions.outline, regions.outline.inferred_barriers
    if not _may_diverge(outline, Uniformity(regions.indices, inferred)):
        return DivergentBarriers(set(), [])
    regions = with_uniform_loads(kernel, regions, aliases)
    nodes = model.walk(model_of(outline, regions.indices, None, doubted=inferred))
    reached_by_all = {node.site for node in nodes if isinstance(node, model.Barrier)}
    doubted = {path for path in inferred if Site(path) not in reached_by_all}
    needed, hazards = set[Path](), []
    for hazard in single_statements(regions, doubted).unordered if doubted else ():
        spans = [_between(race, hazard) for race in races_of([hazard])]
        if own := {path for path in doubted if any(span.holds_any([path]) for span in spans)}:
            needed |= own
            hazards.append(hazard)
    return DivergentBarriers(doubted - needed, hazards)


def _between(race: Race, hazard: model.Hazard) -> Span:
    """Return the statements that may run between the two accesses of a race."""
    if hazard.distance:
        loops = race.later.effect.scope.loops  # these lack the loop whose own header it is in
        return Span.of(loops[hazard.depth][0] if hazard.depth < len(loops) else race.later.path)
    first, last = sorted(access.path for access in race)
    depth = tree.common_depth(first, last) + 1
    return Span(first[:depth], last[:depth])


def _may_diverge(outline: Outline, uniformity: Uniformity) -> bool:
    """Return whether a jump or a loop may keep some threads from one of ThreadSync's barriers.

    ThreadSync places none inside a branch, unless the author vouches for its condition.
    """
    for item in outline.body.walk() if outline.inferred_barriers else ():
        if item.jump:
            return True
        if isinstance(item, LoopStatement) and not (
            item.only_accesses or uniformity.is_uniform(item)
        ):
            return True
    return False
