"""Finds the barriers that ThreadSync placed where only some threads may arrive.

    for i in range((n - tx + 127) // 128):
        s[i * 128 + tx] = ...
        barrier                               ThreadSync does not ask whether all threads get here

Such a barrier may hang the block, and proves nothing about the accesses around it.
"""

from collections.abc import Callable

from tvm.tirx import Stmt

from ..analysis.aliases import Aliases
from ..analysis.hazards.detection import with_uniform_loads
from ..analysis.outline import LoopStatement, Outline
from ..analysis.planner_input import PlannerInput, Site, model_of
from ..analysis.uniformity import Uniformity
from ..ir.tree import Path
from ..planner import model


def divergent_barriers(
    kernel: Stmt, given: PlannerInput, aliases: Callable[[], Aliases]
) -> set[Path]:
    """Return the barriers of ThreadSync's that not all threads are sure to reach."""
    outline, inferred = given.outline, given.outline.inferred_barriers
    if not _may_diverge(outline, Uniformity(given.indices, inferred)):
        return set()
    indices = with_uniform_loads(kernel, given, aliases)
    nodes = model.walk(model_of(outline, indices, None, doubted=inferred))
    reached_by_all = {node.site for node in nodes if isinstance(node, model.Barrier)}
    return {path for path in inferred if Site(path) not in reached_by_all}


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
