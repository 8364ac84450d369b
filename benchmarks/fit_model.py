"""Fits the cost model's weights to the simulator, and prints the model's error.

python -m benchmarks.fit_model PATH/accel-sim.out

The model is used to compare builds of one kernel, so its error is measured on speed-ups: each
build's, over the flag alone. Each kernel is also predicted by weights that were fitted without it.
"""

import argparse
import math
import statistics
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import combinations, product
from typing import Any, NamedTuple

from tqdm import tqdm

from tvm_smem_merge.config import FLAG, OPTIONS
from tvm_smem_merge.optimize.costs import WEIGHTS, Estimate, Weights
from tvm_smem_merge.optimize.steps.rotation import ROTATION
from tvm_smem_merge.passes.lowering import lower
from tvm_smem_merge.passes.module import collecting

from .simulation import JOBS, Figures, SetupError, Simulator, measure
from .steps import without

# ``fit`` changes none of these kernels, but has the first build modelled like the rest.
BUILDS: list[dict[str, Any]] = [
    {"fit": True},
    {"optimize": True, "pipeline_stages": 1, "direct_copies": False},
    {"optimize": True, "pipeline_stages": 1},
    *({"optimize": True, "direct_copies": True, "pipeline_stages": stages} for stages in (2, 3)),
]
# Without this pull towards the present weights, those that the kernels say little about drift.
STIFFNESS = 0.002
MAX_OVERLAP = 16


class Build(NamedTuple):
    """One build of a kernel, as the model sees it and as the simulator timed it."""

    estimate: Estimate
    figures: Figures


Kernels = dict[str, list[Build]]


def builds_of(name: str, simulator: Simulator) -> list[Build]:
    """Return a job's distinct builds, the one with the flag alone first."""
    job, builds = JOBS[name], dict[Figures, Build]()
    for options, rotates in product(BUILDS, (False, True)):
        config = {FLAG: True, OPTIONS: options}
        with nullcontext() if rotates else without(ROTATION), collecting() as outcomes:
            lower(job.case()[0], "sm_80", {**job.config, **config})
            if estimate := outcomes[-1].version.estimate:
                figures = measure(job, config, simulator)
                builds.setdefault(figures, Build(estimate(), figures))
    return list(builds.values())


def errors(builds: Sequence[Build], weights: Weights) -> list[float]:
    """Return the logarithm of each build's modelled speed-up over its simulated one."""
    ratios = [math.log(b.figures.cycles / b.estimate.cycles(weights)) for b in builds]
    return [ratio - ratios[0] for ratio in ratios[1:]]


def errors_by_kind(kernels: Kernels, weights: Weights) -> dict[str, list[float]]:
    """Return the errors of each change from one build to a later one, by what it does to blocks."""
    found: dict[str, list[float]] = {"keeps its blocks": [], "costs some": [], "leaves one": []}
    kinds = list(found)
    for builds in kernels.values():
        for old, new in combinations(builds[1:], 2):
            before, after = old.estimate.blocks, new.estimate.blocks
            found[kinds[0 if after >= before else 1 if after > 1 else 2]] += errors(
                [old, new], weights
            )
    return found


def fitted(kernels: Kernels) -> Weights:
    """Return the weights with the least squared error, by a compass search on their logarithms."""

    def loss(weights: Weights) -> float:
        total = 0.0
        for builds in kernels.values():
            own = [0.0, *errors(builds, weights)]
            mean = statistics.fmean(own)
            total += sum((error - mean) ** 2 for error in own)
        drift = sum(math.log(new / old) ** 2 for new, old in zip(weights, WEIGHTS, strict=True))
        return total + STIFFNESS * drift if 1 <= weights.overlap <= MAX_OVERLAP else math.inf

    best, step = WEIGHTS, 2.0
    while step > 1.02:
        neighbours = [
            best._replace(**{name: value * factor})
            for name, value in best._asdict().items()
            for factor in (step, 1 / step)
        ]
        if (better := min([best, *neighbours], key=loss)) is best:
            step = math.sqrt(step)
        best = better
    return best


def summary(found: Sequence[float]) -> str:
    """Describe some errors by their median, their 90th percentile and their largest."""
    percents = sorted(100 * (math.exp(abs(error)) - 1) for error in found)
    median, high = statistics.median(percents), percents[len(percents) * 9 // 10]
    return f"median {median:.0f}%, nine in ten within {high:.0f}%, largest {percents[-1]:.0f}%"


def report(kernels: Kernels) -> str:
    """Return the error of the present weights, and the weights that fit best with theirs."""
    present = [error for builds in kernels.values() for error in errors(builds, WEIGHTS)]
    held_out = [
        error
        for name, builds in kernels.items()
        for error in errors(builds, fitted({k: v for k, v in kernels.items() if k != name}))
    ]
    best = ", ".join(f"{name}={value:.3g}" for name, value in fitted(kernels)._asdict().items())
    kinds = "".join(
        f"error on a further change that {kind}: {summary(found)}\n"
        for kind, found in errors_by_kind(kernels, WEIGHTS).items()
        if found
    )
    return (
        f"{len(present)} simulated speed-ups of {len(kernels)} kernels\n"
        f"error of the present weights: {summary(present)}\n"
        f"{kinds}"
        f"error on a kernel that is left out of the fit: {summary(held_out)}\n"
        f"best fit: {best}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_model", description=__doc__)
    parser.add_argument("simulator", metavar="ACCEL_SIM", help="the path of accel-sim.out")
    parser.add_argument("--simulator-source", metavar="FOLDER", help="Accel-Sim's folder")
    given = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    names = [name for name in JOBS if not name.startswith("hand_")]
    try:
        simulator = Simulator.find(given.simulator, given.simulator_source)
        kernels = {name: builds_of(name, simulator) for name in tqdm(names, disable=None)}
    except SetupError as error:
        print(f"Cannot simulate: {error}", file=sys.stderr)
        return 2
    print(report({name: builds for name, builds in kernels.items() if len(builds) > 1}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
