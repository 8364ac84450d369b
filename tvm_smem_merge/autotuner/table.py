"""Formats the tuner's trials as text."""

from collections.abc import Sequence

from ..report.records import printable
from ..report.text import aligned
from .search import Trial


def table(trials: Sequence[Trial]) -> str:
    """Return a row for each trial, with its speed relative to its kernel's first candidate."""
    rows, baselines = [("kernel", "candidate", "microseconds", "speed", "")], dict[str, float]()
    for trial in trials:
        baseline = baselines.setdefault(trial.kernel, trial.seconds)
        if trial.fault:
            cells = "", "", printable(trial.fault)
        else:
            verdict = "kept" if trial.is_kept else ""
            cells = f"{trial.seconds * 1e6:,.1f}", f"{baseline / trial.seconds:.2f}", verdict
        rows.append((printable(trial.kernel), trial.candidate, *cells))
    return "\n".join(line.rstrip() for line in aligned(rows, "<<>><"))
