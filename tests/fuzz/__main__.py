"""A long campaign. Each kernel is built and checked under each policy.

The tally also has, for each optimisation, the kernels that it changed.
"""

import argparse
import json
import sys
from collections import Counter
from functools import partial
from itertools import count
from multiprocessing import Pool

from .bulk import BulkTrial
from .loops import LoopTrial
from .tiles import TileTrial
from .trial import REFUSED, Trial
from .values import ValueTrial


def judge(seed, policies, options, target, kind):
    trial = (kind or Trial)(seed, **{"target": target} if target else {})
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
        ("--values", ValueTrial, "keep wrapping and rounded values in locals"),
    ]
    for flag, kind, words in kinds:
        words = f"kernels that {words} instead"
        parser.add_argument(flag, dest="kind", action="store_const", const=kind, help=words)
    parser.add_argument("--jobs", type=int, help="default: one for each core")
    args = parser.parse_args()
    tally, seeds = Counter(), count(args.first_seed)
    work = partial(
        judge, policies=args.policies, options=args.options, target=args.target, kind=args.kind
    )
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
