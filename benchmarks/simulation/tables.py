"""Compares the simulated speeds of each job's builds, in Markdown tables."""

import statistics
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tvm_smem_merge.errors import SharedMemoryLimitError

from ..comparison import ALONE, OPTIMIZE, head, row
from .accel_sim import Simulator
from .figures import Figures, Job, measure

_BUILDS: dict[str, dict[str, Any]] = {"off": {}, "the flag alone": ALONE, "optimize": OPTIMIZE}


class Tables:
    """Measures builds as their rows are asked for. ``failures`` names those with no figures."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.failures: list[str] = []

    def lines(self, jobs: Mapping[str, Job], by_hand: Mapping[str, Job]) -> Iterator[str]:
        """Yield a table of speeds over the flag off, and over any twins in ``by_hand``."""
        columns = ["The flag alone", "`optimize`"] + ["`optimize` over by hand"] * bool(by_hand)
        order = ", ".join([*_BUILDS, *["by hand"] * bool(by_hand)])
        yield head(
            "Simulated speed over the flag off", *columns, f"Registers ({order})", "Blocks per SM"
        )
        table = []
        for name, job in jobs.items():
            builds = [self._measure(f"{name}, {key}", job, each) for key, each in _BUILDS.items()]
            off, alone, optimized = builds
            speeds = [_speed(alone, off), _speed(optimized, off)]
            if by_hand:
                builds.append(self._measure(f"{name}, by hand", by_hand[name], ALONE))
                speeds.append(_speed(optimized, builds[-1]))
            table.append(speeds)
            registers = ", ".join(str(each.registers) if each else "-" for each in builds)
            blocks = ", ".join(str(each.resident_blocks) if each else "-" for each in builds)
            yield row(name, *(f"{each:.2f}" if each else "-" for each in speeds), registers, blocks)
        by_column = [[each for each in column if each] for column in zip(*table, strict=True)]
        for label, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
            # A summary that left out a failed build would flatter the rest.
            cells = (f"{summary(c):.2f}" if len(c) == len(table) else "-" for c in by_column)
            yield row(label, *cells, "", "")

    def _measure(self, label: str, job: Job, config: Mapping[str, Any]) -> Figures | None:
        try:
            return measure(job, config, self.simulator)
        except (RuntimeError, SharedMemoryLimitError) as error:
            print(f"No figure for {label}: {error}", file=sys.stderr)
            self.failures.append(label)
            return None


def _speed(build: Figures | None, baseline: Figures | None) -> float | None:
    return baseline.cycles / build.cycles if build and baseline else None
