"""Asks the verifier about an emitted kernel, and sets aside the faults that are not ours."""

from functools import cached_property

from tvm.tirx import Stmt

from ..analysis.planner_input import PlannerInput
from ..analysis.walk import outline_of
from ..ir.labels import Labels
from ..optimize.results import Optimized
from ..verify.program import Checks, Fault
from ..verify.running import faults_in
from .job import Barriers, Job, Outcome
from .ordering import ordered, unordered_races


def objections(outcome: Outcome, emitted: Stmt, labels: Labels) -> list[str]:
    """Return the faults of an emitted kernel that the pass caused, or should have prevented."""
    job = outcome.job
    if not outcome.given.kernel.buffers:
        return []
    is_changed = not outcome.version.stmt.same_as(job.stmt)
    checks = Checks(
        warp=job.device.memory.warp,
        fence=job.device.fence[0] if job.device.fence else None,
        within_buffers=is_changed or job.barriers is not Barriers.AUTHOR,
        every_address=is_changed or job.device.backend.access != "pointers",
    )
    excuses = _Excuses(outcome, checks)
    return sorted(str(f) for f in faults_in(emitted, labels, checks) if not excuses.cover(f))


class _Excuses:
    """Knows the faults that a kernel may keep. Few kernels have any, so all is found on demand."""

    def __init__(self, outcome: Outcome, checks: Checks) -> None:
        self.outcome, self.checks = outcome, checks

    def cover(self, fault: Fault) -> bool:
        """Return whether a fault is a race that the report lists, or else the author's own."""
        job, given = self.outcome.job, self.outcome.given
        is_ours = set(fault.buffers) <= {buffer.name for buffer in given.kernel.buffers}
        if is_ours and job.barriers is not Barriers.AUTHOR:
            if fault.kind == "race":
                return fault.buffers[0] in self._listed
            if fault.kind == "in flight" and given.outline.has_scheduled_copies:
                return False
        return fault.kind != "fence" and fault in self._in_the_input

    @cached_property
    def _listed(self) -> set[str]:
        """The names of the buffers with hazards that no barrier can order."""
        job, version = self.outcome.job, self.outcome.version
        listed = _racing(job, version.stmt, self.outcome.given)
        if not version.moved_lines:
            return listed
        # A step's own hazards must all be ordered.
        stmt, given, _ = ordered(job, Optimized(job.stmt), outline_of(job.stmt, job.aliases), False)
        return listed & _racing(job, stmt, given)

    @cached_property
    def _in_the_input(self) -> set[Fault]:
        return faults_in(self.outcome.job.stmt, Labels(), self.checks)


def _racing(job: Job, stmt: Stmt, given: PlannerInput) -> set[str]:
    races = unordered_races(job, stmt, given)
    return {given.kernel.buffers[race.later.effect.buffer].name for race in races}
