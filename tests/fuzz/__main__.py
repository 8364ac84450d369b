"""A long campaign. Each kernel is built and checked under each policy.

The tally also has, for each optimisation, the kernels that it changed.
"""

import argparse
import contextlib
import json
import sys
from collections import Counter
from functools import partial
from itertools import count
from multiprocessing import Pool

import tvm

from tvm_smem_merge.pipeline.lowering import lower
from tvm_smem_merge.pipeline.passes import collecting

from ..helpers.kit import ON
from .bulk import BulkTrial
from .loops import LoopTrial
from .shapes import ShapeTrial
from .tiles import TileTrial
from .trial import REFUSED, Trial
from .values import ValueTrial


def tight_limit(trial):
    """Return a limit a little below the pool that a kernel has under the flag, or None."""
    with collecting() as outcomes, contextlib.suppress(tvm.error.InternalError):
        lower(trial.func, trial.target, ON)
    size = max((int(outcome.pool.size) for outcome in outcomes), default=0)
    return size - 16 if size > 16 else None


def judge(seed, policies, options, target, kind, is_tight):
    trial = (kind or Trial)(seed, **{"target": target} if target else {})
    if is_tight:
        if (limit := tight_limit(trial)) is None:
            return [REFUSED], ""
        options = {**options, "fit": True, "limit_bytes": limit}
    for policy in policies:
        given = {**options, "policy": policy}
        if (fault := trial.fault(**given)) == REFUSED:
            return [REFUSED], ""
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
    parser.add_argument("--target", help="default: sm_80, or for --bulk sm_90a")
    kinds = [
        ("--tiles", TileTrial, "copy tiles"),
        ("--loops", LoopTrial, "can be pipelined"),
        ("--bulk", BulkTrial, "use bulk copies, mbarriers and wgmma"),
        ("--shapes", ShapeTrial, "can be restructured, or made to fit"),
        ("--values", ValueTrial, "keep wrapping and rounded values in locals"),
    ]
    for flag, kind, words in kinds:
        words = f"kernels that {words} instead"
        parser.add_argument(flag, dest="kind", action="store_const", const=kind, help=words)
    parser.add_argument(
        "--tight", action="store_true", help="use fit, under a limit a little below each pool"
    )
    parser.add_argument("--jobs", type=int, help="default: one for each core")
    args = parser.parse_args()
    tally, seeds = Counter(), count(args.first_seed)
    given = {name: getattr(args, name) for name in ("policies", "options", "target", "kind")}
    work = partial(judge, **given, is_tight=args.tight)
    with Pool(args.jobs) as pool:
        while left := args.kernels - tally["passed"] - tally["failed"]:
            for verdicts, details in pool.imap(
                work, [next(seeds) for _ in range(min(left, 500))], 5
            ):
                tally.update(verdicts)
                print(details, end="", flush=True)
            last = args.first_seed + tally["passed"] + tally["failed"] + tally[REFUSED] - 1
            print(f"seeds {args.first_seed} to {last}: {dict(tally)}", flush=True)
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
