"""Splits the divergent branches and returns that leave a hazard no place for its barrier."""

from collections.abc import Iterator
from itertools import filterfalse

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ..analysis.hazards.finder import Race
from ..analysis.outline import IfStatement, as_predicate
from ..analysis.planner_input import PlannerInput, Site, model_of
from ..analysis.uniformity import Uniformity
from ..errors import Unprovable
from ..ir import effects, tree
from ..ir.tree import Path
from ..planner import model
from .predication import Splitter, held
from .repairs import Repair, Repaired


def with_branches_split(kernel: Stmt, given: PlannerInput, races: list[Race]) -> Repaired | None:
    """Return the kernel with the branches around some races split, or None if none can be."""
    branches, by_branch = _divergent_branches(given), dict[Path, list[Race]]()
    for race in races:
        common = race.earlier.path[: tree.common_depth(race.earlier.path, race.later.path)]
        for path in (common[:depth] for depth in range(len(common) + 1)):
            if path in branches:
                by_branch.setdefault(path, []).append(race)
    edits, repairs = [], []
    for path, own in by_branch.items():
        accesses = {access.path for race in own for access in race}
        branch = tree.at(kernel, path)
        try:
            new = [*Splitter(given.indices, accesses).split(branch, path)]
        except Unprovable:
            continue
        edits.append(tree.replacing(path, *new))
        description = "a branch that only some threads take is split, to make room for a barrier"
        repairs.append(Repair(own[0].later.effect.buffer, description, tree.location(branch)))
    return Repaired(tree.edited(kernel, edits), repairs) if edits else None


def _divergent_branches(given: PlannerInput) -> set[Path]:
    """Return the branches without jumps that all threads reach, but may take differently."""
    nodes = model.walk(model_of(given.outline, given.indices, None, fine=True))
    sites = {node.site for node in nodes if isinstance(node, model.BarrierSite)}
    reached = (item for item in given.outline.body.walk() if Site(item.path) in sites)
    branches = (item for item in reached if isinstance(item, IfStatement) and not item.jumps)
    return {item.path for item in filterfalse(Uniformity(given.indices).is_uniform, branches)}


def with_returns_predicated(
    kernel: Stmt, given: PlannerInput, races: list[Race]
) -> Repaired | None:
    """Return the kernel with predicates in place of its early returns, or None if it cannot be.

    Each must have the form ``if c: ...; return``, in the sequence with which the kernel ends.
    """
    items, uniformity = given.outline.body.items, Uniformity(given.indices)
    exits = [item.path for item in items if item.jumps]
    if not any(map(uniformity.divergent_exits, items)) or any(item.partial_sync for item in items):
        return None
    sequence, first = exits[0][:-1], exits[0]
    later = [race for race in races if race.later.path > first]
    if not later or any(path[:-1] != sequence for path in exits) or not _is_last(kernel, sequence):
        return None
    barriers = [each.path for each in given.outline.body.walk() if each.event == model.Barrier()]
    splitter = Splitter(given.indices, [access.path for race in later for access in race], barriers)
    try:
        new = [*_without_returns(tree.at(kernel, sequence), sequence, exits, splitter)]
    except Unprovable:
        return None
    description = "an early return becomes a predicate, to make room for a barrier"
    repair = Repair(
        later[0].later.effect.buffer, description, tree.location(tree.at(kernel, first))
    )
    return Repaired(tree.edited(kernel, [tree.replacing(sequence, *new)]), [repair])


def _is_last(kernel: Stmt, path: Path) -> bool:
    """Return whether the statement at a path is a sequence after which nothing runs."""
    for position in path:
        children = tree.children(kernel)
        if not isinstance(kernel, tirx.SeqStmt | tirx.AttrStmt) or position + 1 < len(children):
            return False
        kernel = children[position]
    return isinstance(kernel, tirx.SeqStmt)


def _without_returns(
    sequence: Stmt, path: Path, exits: list[Path], splitter: Splitter
) -> Iterator[Stmt]:
    """Yield a sequence's statements, each for the threads that would not have returned by then."""
    is_alive: Expr | None = None
    for position, stmt in enumerate(tree.children(sequence)):
        if (*path, position) not in exits:
            yield from (
                [stmt]
                if is_alive is None
                else splitter.predicated(stmt, (*path, position), is_alive)
            )
            continue
        if not isinstance(stmt, tirx.IfThenElse) or stmt.else_case is not None:
            raise Unprovable("a return is not in a branch with one arm", "split-return-form")
        *before, last = tree.parts(stmt.then_case)
        has_other_jumps = any(
            effects.jump_of(inner) for _, inner in tree.walk(tree.sequence(before))
        )
        if effects.jump_of(last) != "return" or has_other_jumps:
            raise Unprovable("a return is not all that ends its branch", "split-other-jump")
        returns, assignment = held("returns", as_predicate(stmt.condition), is_alive)
        yield from assignment
        leaves = returns if is_alive is None else tirx.And(is_alive, returns)
        yield from [tirx.IfThenElse(leaves, tree.sequence(before), None)] if before else []
        stays = tree.negated(returns)
        is_alive = stays if is_alive is None else tirx.And(is_alive, stays)
