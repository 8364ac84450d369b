"""Counts each buffer's wavefronts or sectors, before and after the optimisations."""

from tvm.tirx import Buffer

from ..analysis.walk import outline_of
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.normalize import normalized
from ..passes.job import Outcome
from ..passes.merge import why_not_modelled
from .records import Traffic


def traffic_of(outcome: Outcome) -> tuple[Traffic, ...]:
    """Return a row for each buffer that the kernel uses, or none if the model cannot count."""
    job, version = outcome.job, outcome.version
    if why_not_modelled(outcome.given.outline):
        return ()
    original = normalized(job.stmt, outline_of(job.stmt, job.aliases))
    before = after = AnalyzedKernel(original, job.aliases(), job.device)
    if version.unpipelined and not version.stmt.same_as(job.stmt):
        # The model samples iterations, so it would count the copies of a prologue twice.
        after = version.unpipelined
    # A new layout replaces the Buffer object, so shared buffers are matched by position.
    # Those that stage a copy's operands come last, and have no count from before.
    pairs = [*zip(before.positions, after.positions, strict=False)]
    used = dict.fromkeys(access.buffer for access in before.table.accesses)
    pairs += [(buffer, buffer) for buffer in used if buffer not in before.positions]

    def row(old: Buffer, new: Buffer) -> Traffic:
        actual, ideal = map(round, before.count(old))
        new_actual, new_ideal = map(round, after.count(new))
        is_read = not all(access.writes for access in before.table.of(old))
        position = before.positions.get(old)
        return Traffic(str(old.name), position, actual, ideal, new_actual, new_ideal, is_read)

    return tuple(row(old, new) for old, new in pairs if old in used)
