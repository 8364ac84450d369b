"""Counts each buffer's wavefronts or sectors, before and after the optimisations."""

from typing import TypeGuard

from tvm import tirx
from tvm.tirx import Buffer, Stmt

from ..analysis.walk import outline_of
from ..ir import tree
from ..ir.effects import COMMIT
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.copies import marks
from ..optimize.normalize import normalized
from ..pipeline.merge import Outcome, why_not_modelled
from .records import Traffic


def traffic_of(outcome: Outcome) -> tuple[Traffic, ...]:
    """Return a row for each buffer that the kernel uses, or none if the model cannot count."""
    job, version = outcome.job, outcome.version
    if why_not_modelled(outcome.given.outline):
        return ()
    original = normalized(job.stmt, outline_of(job.stmt, job.aliases))
    before = after = AnalyzedKernel(original, job.aliases(), job.device)
    if version.pipelined:
        after = before.changed_to(tree.mapped(version.stmt, (tirx.For, _without_lookahead)))
    elif not version.stmt.same_as(job.stmt):
        after = before.changed_to(version.stmt)
    # A new layout replaces the Buffer object, so shared buffers are matched by position.
    pairs = [*zip(before.positions, after.positions, strict=True)]
    used = dict.fromkeys(access.buffer for access in before.table.accesses)
    pairs += [(buffer, buffer) for buffer in used if buffer not in before.positions]

    def row(old: Buffer, new: Buffer) -> Traffic:
        actual, ideal = map(round, before.count(old))
        new_actual, new_ideal = map(round, after.count(new))
        is_read = not all(access.writes for access in before.table.of(old))
        position = before.positions.get(old)
        return Traffic(str(old.name), position, actual, ideal, new_actual, new_ideal, is_read)

    return tuple(row(old, new) for old, new in pairs if old in used)


def _without_lookahead(loop: tirx.For) -> Stmt:
    """Make a pipelined loop fetch each iteration's data in that iteration, and empty its prologue.

    A pipeline changes when a copy runs, but not how often. The model samples iterations and assumes
    a trip count where that is symbolic, so it would count the prologue's copies twice.
    """
    body = list(tree.parts(loop.body))
    for position, fetch in enumerate(body[:-1]):
        if _is_prefetch(fetch, body[position + 1]):
            # The test is `ahead < remaining` in the loop, and `stage < extent` in the prologue.
            test = fetch.condition
            if isinstance(test, tirx.LT) and isinstance(ahead := test.a, tirx.IntImm):
                earlier = {loop.loop_var: loop.loop_var - ahead}
                body[position] = tree.substituted(fetch.then_case, earlier)
            else:
                body[position] = tirx.Evaluate(0)
            return tree.with_children(loop, [tree.sequence(body)])
    return loop


def _is_prefetch(stmt: Stmt, following: Stmt) -> TypeGuard[tirx.IfThenElse]:
    """Return whether a statement is a pipeline's guarded fetch, which a commit always follows."""
    is_committed = isinstance(following, tirx.AttrStmt) and following.attr_key == COMMIT
    if not is_committed or not isinstance(stmt, tirx.IfThenElse):
        return False
    copies = marks.marks_in(stmt)
    return bool(copies) and all(marks.Mark.of(copy).is_prefetch for copy in copies)
