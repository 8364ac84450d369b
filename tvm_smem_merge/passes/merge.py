"""Merges one kernel in five steps: optimise, analyse, plan, emit and verify."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tvm.tirx import AllocBuffer, Stmt

from ..analysis.outline import Outline
from ..analysis.walk import outline_of
from ..errors import BUG, Unverified, warn
from ..ir import tree
from ..optimize import search
from ..optimize.analyzed import AnalyzedKernel
from ..optimize.costs import SizeOracle
from ..optimize.normalize import normalized
from ..optimize.results import Note, Optimized, Remedy
from ..options import FIT, OPTIMIZATIONS
from ..repair.waits import with_complete_waits
from ..rewrite.retype import all_static, bools_as_words
from . import emission, planning, verification
from .job import Barriers, Job, Outcome
from .ordering import ordered, without_needless_barriers
from .planning import analyzed, budget_of, may_reuse, planned, with_every_barrier


def merge_kernel(job: Job) -> tuple[Stmt, Outcome]:
    """Return a kernel with its shared buffers in one pool, and what was decided on the way."""
    job = _with_supported_types(job)
    for version in _optimize(job):  # each is smaller than the one before
        outcome = _outcome(job, _with_history(job, version))
        if outcome.launches:
            break
    for warning in version.warnings:
        warn(f"in kernel {job.name!r}, {warning}")
    stmt, problems = _emitted(outcome)
    if not problems:
        return stmt, outcome
    for consequence, outcome in _fallbacks(job):  # noqa: B007
        stmt, others = _emitted(outcome)
        if not others:
            break
    else:
        consequence += f", and may still be wrong ({others[0]})"
    warn(f"kernel {job.name!r} failed its check ({problems[0]}), so {consequence}. {BUG}")
    return stmt, outcome


def _emitted(outcome: Outcome) -> tuple[Stmt, list[str]]:
    """Return the kernel that goes to code generation, and the verifier's objections to it."""
    labels = emission.labels_of(outcome)
    stmt = emission.emitted(outcome, labels)
    return stmt, verification.objections(outcome, stmt, labels)


def _fallbacks(job: Job) -> Iterator[tuple[str, Outcome]]:
    """Yield ever more cautious outcomes for a kernel, each with what it gives up."""
    plain = _with_history(job, Optimized(job.stmt))
    if any(map(job.options.allows, (*OPTIMIZATIONS, FIT))):
        yield "it is not optimised", _outcome(job, plain)
    yield "its buffers share no bytes", _outcome(job, plain, reuse=False)
    if job.barriers is not Barriers.AUTHOR:
        outcome = _outcome(job, replace(plain, stmt=with_complete_waits(job.stmt)), reuse=False)
        yield "it has a barrier before every access", with_every_barrier(outcome)


def synchronized(job: Job) -> Stmt:
    """Return a kernel that cannot have a pool, with the barriers that its hazards need."""
    stmt, given, _ = ordered(
        job, Optimized(job.stmt), outline_of(job.stmt, job.aliases), reuse=False
    )
    return emission.with_barriers_only(job, stmt, given)


def _outcome(job: Job, version: Optimized, reuse: bool = True) -> Outcome:
    """Repair, analyse and plan one version of a kernel."""
    outline = outline_of(version.stmt, job.aliases)
    reuse = reuse and may_reuse(job, version.stmt, outline)
    stmt, given, repairs = ordered(job, version, outline, reuse)
    return replace(planned(job, replace(version, stmt=stmt), given, reuse), repairs=repairs)


def _with_history(job: Job, version: Optimized) -> Optimized:
    """Add what ``fit`` did to the kernel's schedule to a version's notes."""
    own = (cut for cut in job.history.cuts if cut.kernel == job.name)
    cuts = [Remedy(cut.buffer, cut.description) for cut in own]
    is_enough = job.name not in job.history.nearest
    notes = [Note(FIT, cut.buffer, *cut.verdict(is_enough)[1:]) for cut in cuts]
    return replace(
        version,
        notes=[*notes, *version.notes],
        nearest=job.history.nearest.get(job.name, version.nearest),
        remedies=[*cuts, *version.remedies],
    )


def _with_supported_types(job: Job) -> Job:
    """Retype the shared buffers that the back end could not declare."""
    stmt, backend = job.stmt, job.device.backend
    if backend.dynamic == "never":
        stmt = all_static(stmt)
    if backend.access == "elements":
        stmt = bools_as_words(stmt)
    return replace(job, stmt=stmt)


def _optimize(job: Job) -> Iterator[Optimized]:
    """Yield the versions of the kernel that the options ask for, from fastest to smallest."""
    allowed = [option for option in (*OPTIMIZATIONS, FIT) if job.options.allows(option)]
    allocations = tree.find_all(job.stmt, AllocBuffer) if allowed else ()
    if not any(tree.is_shared(allocation.buffer) for allocation in allocations):
        yield Optimized(job.stmt)
        return
    kernel = AnalyzedKernel(job.stmt, job.aliases(), job.device)
    if not (stmt := without_needless_barriers(job, kernel.outline)).same_as(job.stmt):
        kernel = kernel.changed_to(stmt)
    outline = kernel.outline
    obstacle = why_not_modelled(outline)
    warned = [option for option in OPTIMIZATIONS if job.options.demands(option)]
    if not obstacle:
        kernel = kernel.changed_to(normalized(stmt, outline))
        try:
            yield from search.versions(kernel, job.stmt, job.options, partial(_oracle, job))
            return
        except Unverified as objection:
            obstacle, warned = f"a change failed its check ({objection}). {BUG}", allowed
    if warned:
        warn(f"{', '.join(warned)} changed nothing, as {obstacle}")
    buffers = range(len(outline.allocations))
    yield Optimized(job.stmt, [Note(o, i, False, obstacle) for o in allowed for i in buffers])


def _oracle(job: Job, kernel: AnalyzedKernel) -> SizeOracle:
    """Return what estimates the pool of one version of the kernel."""
    stmt, outline = kernel.stmt, kernel.outline

    def planned_bytes() -> int:
        reuse = may_reuse(job, stmt, outline)
        given = analyzed(job, stmt, outline, reuse)
        return int(planned(job, Optimized(stmt), given, reuse).pool.size)

    return SizeOracle(
        budget_of(job, outline),
        kernel=lambda: analyzed(job, stmt, outline).kernel,
        plan=planned_bytes,
    )


def why_not_modelled(outline: Outline) -> str:
    """Return why the cost model cannot count a kernel's traffic, or "" if it can."""
    if outline.threads is None:
        return "the block's size is not constant"
    return "the kernel is too large" if outline.statements > planning.MAX_STATEMENTS else ""
