"""Chooses how many stages ``fit`` leaves in each of a schedule's own software pipelines.

Pipelines that run one after another share their bytes, so shortening one alone may save nothing.
The search therefore starts with none, and gives each loop in turn the stages that still fit.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from tvm import tirx

from ..analysis.walk import outline_of
from ..ir.sizes import size_in_bytes
from ..optimize.choice import choose
from ..optimize.costs import Cost
from ..optimize.early import schedules
from ..optimize.early.schedules import Shortened
from ..optimize.results import saving_and_price
from .history import Cut, History
from .job import Outcome
from .trials import Trial, fewest_bytes, needs_fit

_Choice = Mapping[tirx.For, Shortened]
"""The new form of each loop that is shortened."""


class _LoopForms(NamedTuple):
    """A loop, the number of its kernel, and its shorter forms from the longest to the shortest."""

    loop: tirx.For
    kernel: int
    forms: list[Shortened]


def with_fewer_stages(original: Trial) -> Trial:
    """Shorten the pipelines of the kernels that are over their limits, if that makes them fit."""
    loops = schedules.pipelined_loops(original.func.body)
    if not loops or not any(map(needs_fit, original.outcomes)):
        return original
    search = _Search(original)
    pipelines = [*filter(None, map(search.pipeline_of, loops))]
    choice: _Choice = {pipeline.loop: pipeline.forms[-1] for pipeline in pipelines}
    for pipeline in pipelines:
        choice = search.with_best_length(choice, pipeline)
    shortened = [pipeline for pipeline in pipelines if pipeline.loop in choice]
    cuts = tuple(cut for pipeline in shortened for cut in search.cuts(choice, pipeline))
    reached = [search.trial(choice).outcomes[pipeline.kernel] for pipeline in shortened]
    made = [each.loop for each, outcome in zip(shortened, reached, strict=True) if outcome.fits]
    best = search.trial({loop: choice[loop] for loop in made})
    still_over = {each.job.name: fewest_bytes(each) for each in reached if not each.fits}
    best.history = History(cuts, still_over)
    return best


class _Search:
    """Lowers a function once for each choice of lengths that is asked about."""

    def __init__(self, original: Trial) -> None:
        self.original = original
        self._trial = cache(
            lambda pairs: original.with_body(schedules.with_loops(original.func.body, dict(pairs)))
        )

    def trial(self, choice: _Choice) -> Trial:
        pairs = frozenset((loop.loop_var, form.stmt) for loop, form in choice.items())
        return self._trial(pairs) if choice else self.original

    def pipeline_of(self, loop: tirx.For) -> _LoopForms | None:
        """Return a loop's pipeline, if it takes bytes in a kernel that needs ``fit``."""
        removed = schedules.removed(loop)
        pairs = zip(self.original.outcomes, self.trial({loop: removed}).outcomes, strict=True)
        for kernel, (outcome, without) in enumerate(pairs):
            if needs_fit(outcome) and _affected(loop, outcome, without):
                return _LoopForms(loop, kernel, [*schedules.shortened(loop), removed])
        return None

    def with_best_length(self, start: _Choice, pipeline: _LoopForms) -> _Choice:
        """Try ever fewer stages for one loop until it fits unaided, and return the best choice."""
        others, tried = _without(start, pipeline.loop), []
        for choice in [others, *({**others, pipeline.loop: form} for form in pipeline.forms)]:
            tried.append(choice)
            if not needs_fit(self.trial(choice).outcomes[pipeline.kernel]):
                break
        return choose(tried, lambda each: self.trial(each).score)

    def cuts(self, choice: _Choice, pipeline: _LoopForms) -> list[Cut]:
        """Return, for the report, what a loop's new length saves and costs."""
        loop, kernel, _ = pipeline
        before = self.trial(_without(choice, loop)).outcomes[kernel]
        after = self.trial(choice).outcomes[kernel]
        (old_size, old_time), (new_size, new_time) = _as_scheduled(before), _as_scheduled(after)
        effect = saving_and_price(old_size - new_size, old_time, new_time)
        description = f"{choice[loop].description}, which {effect}"
        return [Cut(after.job.name, each, description) for each in _affected(loop, before, after)]


def _without(choice: _Choice, loop: tirx.For) -> _Choice:
    return {each: form for each, form in choice.items() if not each.same_as(loop)}


def _affected(loop: tirx.For, before: Outcome, after: Outcome) -> list[int]:
    """Return the positions of the buffers that take fewer bytes once a loop is shortened.

    If none is smaller but the pool is, then those that the loop fills have shorter lives.
    """
    buffers = _compared(before, after)
    if shrunk := [i for i, buffer in enumerate(buffers) if buffer.ratio > 1]:
        return shrunk
    saves_bytes = _as_scheduled(after)[0] < _as_scheduled(before)[0]
    filled = schedules.filled_by(loop) if saves_bytes else set()
    return [i for i, buffer in enumerate(buffers) if buffer.name in filled]


class _Compared(NamedTuple):
    """A shared buffer that was ``ratio`` times as large. The ratio is NaN if it is not known."""

    name: str
    ratio: float


def _compared(before: Outcome, after: Outcome) -> list[_Compared]:
    """Compare each shared buffer in the second form of a kernel with itself in the first."""
    old_sizes = _sizes(before)
    return [
        _Compared(name, old_sizes.get((name, rank), math.nan) / size if size else 1)
        for (name, rank), size in _sizes(after).items()
    ]


def _sizes(outcome: Outcome) -> dict[tuple[str, int], float]:
    """Return each shared buffer's bytes as scheduled, by its name and its rank among namesakes."""
    job, sizes, seen = outcome.job, {}, Counter[str]()
    for allocation in outline_of(job.stmt, job.aliases).allocations:
        name, size = allocation.buffer.name, size_in_bytes(allocation.buffer, job.stmt)
        sizes[name, seen[name]] = size if isinstance(size, int) else math.nan
        seen[name] += 1
    return sizes


def _as_scheduled(outcome: Outcome) -> tuple[int, float]:
    """Return a kernel's bytes and its modelled time, before any of the merge's changes."""
    if (model := outcome.version.unchanged) is None:
        return outcome.plan.size, 1
    return model.sizes.planned, model.estimate(Cost()).cycles()
