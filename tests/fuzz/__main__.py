"""A long campaign. Each kernel is built and checked under each policy.

The tally also has, for each optimisation, the kernels that it changed.
"""

import argparse
import json
import sys
from collections import Counter
from functools import partial
from importlib import import_module
from itertools import count
from multiprocessing import Pool

import pytest

from ..helpers import breakages
from .bulk import BulkTrial, ring_trial
from .copies import CopyTrial
from .epilogues import EpilogueTrial
from .exchanges import ExchangeTrial
from .fills import FillTrial
from .loops import LoopTrial
from .matrix import MatrixTrial
from .mutants import MutantTrial
from .products import ProductTrial
from .schedules import ScheduleTrial
from .shapes import ShapeTrial
from .tight import Tight
from .tiles import TileTrial
from .trial import Trial
from .values import ValueTrial
from .verdicts import CANNOT_LOWER


def judge(seed, policies, options, target, kind, tight):
    trial = (kind or Trial)(seed, **{"target": target} if target else {})
    trial = trial if tight is None else Tight(trial, tight)
    for policy in policies:
        given = {**options, "policy": policy}
        if (fault := trial.fault(**given)) == CANNOT_LOWER:
            return [CANNOT_LOWER], ""
        if fault:
            small = trial.shrunk(**given)
            return ["failed"], f"seed {seed}, {given}:\n{small.fault(**given)}\n{small.script}"
    return ["passed", *getattr(trial, "made", ()), *getattr(trial, "tally", ())], ""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--kernels", type=int, default=20_000, help="how many must be judged")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--policies", nargs="+", default=["smallest", "occupancy"])
    parser.add_argument("--options", type=json.loads, default={}, help="further options, as JSON")
    parser.add_argument("--target", help="default: sm_80, or for --bulk and --rings sm_90a")
    kinds = [
        ("--exchanges", ExchangeTrial, "have no barriers, and every kind of hazard"),
        ("--tiles", TileTrial, "copy tiles"),
        ("--copies", CopyTrial, "copy any type through views, vectors and masks"),
        ("--mutants", MutantTrial, "are real ones with a few changes"),
        ("--matrix", MatrixTrial, "are only built, for each type, width, mask and target"),
        ("--loops", LoopTrial, "can be pipelined"),
        ("--products", ProductTrial, "run MMAs in a loop, and store their results"),
        ("--bulk", BulkTrial, "use bulk copies, mbarriers and wgmma"),
        ("--rings", ring_trial, "have a ring whose length comes at launch"),
        ("--shapes", ShapeTrial, "can be restructured, or made to fit"),
        ("--fills", FillTrial, "fill their buffers early"),
        ("--epilogues", EpilogueTrial, "stage their results, widen a tile, or leave a ring busy"),
        ("--schedules", ScheduleTrial, "are scheduled with pipelines of their own"),
        ("--values", ValueTrial, "keep wrapping and rounded values in locals"),
    ]
    for flag, kind, words in kinds:
        words = f"kernels that {words} instead"
        parser.add_argument(flag, dest="kind", action="store_const", const=kind, help=words)
    parser.add_argument(
        "--tight",
        nargs="?",
        type=int,
        const=0,
        metavar="PERCENT",
        help="use fit, under a limit that is 16 bytes below each pool, or so many percent",
    )
    parser.add_argument(
        "--without-hazards",
        action="store_true",
        help="take the hazard analysis and the verifier out, to see the campaign fail",
    )
    parser.add_argument(
        "--forced",
        action="store_true",
        help="take every preparation and every rotation, whatever the cost model expects",
    )
    parser.add_argument("--jobs", type=int, help="default: one for each core")
    args = parser.parse_args()
    if args.without_hazards:
        breakages.no_hazards(patch := pytest.MonkeyPatch())
        breakages.no_verifiers(patch)
    if args.kind in (ProductTrial, EpilogueTrial):
        import_module("tvm.s_tir.tensor_intrin.cuda")  # TVM cannot emit an mma_store without it
    if args.forced:
        breakages.every_preparation_pays(patch := pytest.MonkeyPatch())
        breakages.every_rotation_pays(patch)
    tally, seeds = Counter(), count(args.first_seed)
    given = {
        name: getattr(args, name) for name in ("policies", "options", "target", "kind", "tight")
    }
    work = partial(judge, **given)
    with Pool(args.jobs) as pool:
        while left := args.kernels - tally["passed"] - tally["failed"]:
            for verdicts, details in pool.imap(
                work, [next(seeds) for _ in range(min(left, 500))], 5
            ):
                tally.update(verdicts)
                print(details, end="", flush=True)
            last = args.first_seed + tally["passed"] + tally["failed"] + tally[CANNOT_LOWER] - 1
            print(f"seeds {args.first_seed} to {last}: {dict(tally)}", flush=True)
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
