"""What each step of the optimiser gains, in a simulator, found by turning each off in turn.

python -m benchmarks.steps PATH_OF_ACCEL_SIM [--kernels REGEX]
"""

import argparse
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from tvm_smem_merge.optimize import steps
from tvm_smem_merge.optimize.step import Step

from .comparison import OPTIMIZE, head, row
from .simulation import Job, Simulator, jobs, measure

_OPTIONAL_FINISHES = (step for step in steps.FINISHES if step is not steps.WAITS)
STEPS = steps.FORWARDING, *steps.PREPARATIONS, *steps.OPTIMIZATIONS, *_OPTIONAL_FINISHES


def without(step: Step[Any]) -> Any:
    """Return a context in which a step proposes nothing."""
    proposals = Step.proposals
    return mock.patch.object(
        Step, "proposals", lambda own, *given: () if own is step else proposals(own, *given)
    )


def gains(kernels: Mapping[str, Job], cycles: Callable[[Job], float]) -> Iterator[str]:
    """Yield a table of the cycles under ``optimize`` without each step, over those with it."""
    yield head("Step", "Kernels changed", "Their geometric mean", "Best", "Worst")
    with_all = {name: cycles(job) for name, job in kernels.items()}
    for step in STEPS:
        with without(step):
            ratios = {name: cycles(job) / with_all[name] for name, job in kernels.items()}
        changed = sorted((ratio, name) for name, ratio in ratios.items() if ratio != 1)
        if not changed:
            yield row(step.name, "0", "", "", "")
            continue
        mean = statistics.geometric_mean(ratio for ratio, _ in changed)
        ends = (f"{ratio:.2f} ({name})" for ratio, name in (changed[-1], changed[0]))
        yield row(step.name, str(len(changed)), f"{mean:.2f}", *ends)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("simulator", help="the path of accel-sim.out")
    parser.add_argument("--kernels", metavar="REGEX", default="", help="simulate those that match")
    given = parser.parse_args()
    simulator = Simulator.find(given.simulator)
    every = jobs.LIBRARY | jobs.DRAFTS | jobs.CUSTOM | jobs.FITTING
    chosen = {name: job for name, job in every.items() if re.search(given.kernels, name)}
    for line in gains(chosen, lambda job: measure(job, OPTIMIZE, simulator).cycles):
        print(line, flush=True)


if __name__ == "__main__":
    main()
