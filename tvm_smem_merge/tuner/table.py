"""The tuner's trials as text."""

from collections.abc import Sequence

from ..report.records import printable
from ..report.text import aligned
from .search import Trial


def table(trials: Sequence[Trial]) -> str:
    """Speed is over that of each kernel's first candidate. Builds that came out alike show once."""
    rows, firsts = [("kernel", "candidate", "microseconds", "speed", "")], dict[str, float]()
    for each in trials:
        first = firsts.setdefault(each.kernel, each.seconds)
        times = (
            ("", "")
            if each.fault
            else (f"{each.seconds * 1e6:,.1f}", f"{first / each.seconds:.2f}")
        )
        verdict = printable(each.fault) or "kept" * each.is_kept
        rows.append((printable(each.kernel), each.candidate, *times, verdict))
    return "\n".join(line.rstrip() for line in aligned(rows, "<<>><"))
