"""Compares the simulated speeds of each job's builds, in Markdown tables."""

import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm

from tvm_smem_merge.errors import SharedMemoryLimitError
from tvm_smem_merge.passes.lowering import build_source

from ..comparison import ALONE, OPTIMIZE, head, row
from ..triton_peer.tiles import Peer
from ..variants import launches
from .accel_sim import Simulator
from .figures import Figures, Job, measure
from .peer import fastest
from .tracer.sass import ARCH

_BUILDS: dict[str, dict[str, Any]] = {"off": {}, "the flag alone": ALONE, "optimize": OPTIMIZE}


class Tables:
    """Measures builds as their rows are asked for. ``failures`` names those with no figures."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.failures: list[str] = []

    def lines(
        self, jobs: Mapping[str, Job], by_hand: Mapping[str, Job], triton: Mapping[str, Peer]
    ) -> Iterator[str]:
        """Yield a table of speeds over the flag off, over twins in ``by_hand``, and over Triton.

        The summaries of Triton's column cover the jobs that Triton does.
        """
        has_triton = bool(triton.keys() & jobs.keys())
        rivals = ["by hand"] * bool(by_hand) + ["Triton"] * has_triton
        columns = ["The flag alone", "`optimize`", *(f"`optimize` over {each}" for each in rivals)]
        registers = f"Registers ({', '.join([*_BUILDS, *rivals])})"
        yield head("Simulated speed over the flag off", *columns, registers, "Blocks per SM")
        by_column: list[list[float | None]] = [[] for _ in columns]
        for name, job in jobs.items():
            builds = [self._measure(f"{name}, {key}", job, each) for key, each in _BUILDS.items()]
            if by_hand:
                builds.append(self._measure(f"{name}, by hand", by_hand[name], ALONE))
            if name in triton:
                builds.append(self._triton(f"{name}, Triton", job, triton[name]))
            off, alone, optimized, *others = builds
            speeds = [_speed(alone, off), *(_speed(optimized, each) for each in (off, *others))]
            for column, speed in zip(by_column, speeds, strict=False):
                column.append(speed)
            yield row(
                name,
                *map(_ratio, speeds),
                *[""] * (len(columns) - len(speeds)),
                ", ".join(_registers(each) if each else "-" for each in builds),
                ", ".join(str(each.resident_blocks) if each else "-" for each in builds),
            )
        for label, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
            # A summary that left out a failed build would flatter the rest.
            cells = (summary(filter(None, each)) if all(each) else None for each in by_column)
            yield row(label, *map(_ratio, cells), "", "")

    def footprints(self, jobs: Mapping[str, Job]) -> Iterator[str]:
        """Yield a table of each build's shared memory and speed.

        Speeds are over the flag alone, since with the flag off a kernel may not even build.
        """
        speed = "Simulated speed over the flag alone"
        yield head("Kernel", "Build", "Bytes", "Blocks per SM", "Registers", speed)
        for name, job in jobs.items():
            obstacle = _obstacle_in_stock_tvm(job)
            builds = {
                key: self._measure(f"{name}, {key}", job, config)
                for key, config in _BUILDS.items()
                if config or not obstacle
            }
            if obstacle:
                yield row(name, "off", obstacle, "-", "-", "-")
            for key, each in builds.items():
                counts = (each.shared_bytes, each.resident_blocks, each.registers) if each else ()
                cells = [f"{count:,}" for count in counts] or ["-"] * 3
                yield row(name, key, *cells, _ratio(_speed(each, builds["the flag alone"])))

    def _measure(self, label: str, job: Job, config: Mapping[str, Any]) -> Figures | None:
        return self._attempt(label, lambda: measure(job, config, self.simulator))

    def _triton(self, label: str, job: Job, peer: Peer) -> Figures | None:
        return self._attempt(label, lambda: fastest(job, peer, self.simulator))

    def _attempt(self, label: str, figures: Callable[[], Figures]) -> Figures | None:
        try:
            return figures()
        except (RuntimeError, SharedMemoryLimitError) as error:
            print(f"No figure for {label}: {error}", file=sys.stderr)
            self.failures.append(label)
            return None


def _obstacle_in_stock_tvm(job: Job) -> str | None:
    """Return why a job cannot run with the flag off, if it cannot."""
    func = job.case().func
    try:
        build_source(func, ARCH, job.config)
    except tvm.error.InternalError:
        return "does not build"
    (launch,) = launches(func, ARCH, dict(job.config)).values()
    return None if launch.fits(ARCH) else f"{launch.bytes:,} (does not fit)"


def _speed(build: Figures | None, baseline: Figures | None) -> float | None:
    return baseline.cycles / build.cycles if build and baseline else None


def _registers(build: Figures) -> str:
    return f"{build.registers} (spills)" if build.spilled_bytes else str(build.registers)


def _ratio(speed: float | None) -> str:
    return f"{speed:.2f}" if speed else "-"
