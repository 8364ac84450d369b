"""Times kernels on a GPU through TVM's runtime, or in a simulator, beside cuBLAS and Triton.

python -m benchmarks.speed [--simulate PATH_OF_ACCEL_SIM]
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import tvm

from tvm_smem_merge.autotuner import search, timing
from tvm_smem_merge.autotuner.gpu import CALLS_PER_ROUND, Gpu, Timer
from tvm_smem_merge.autotuner.machine import require_gpu
from tvm_smem_merge.config import OPTIONS
from tvm_smem_merge.errors import SharedMemoryLimitError
from tvm_smem_merge.passes import lowering

from . import gemm, llm
from .comparison import ALONE, OPTIMIZE, by_hand, head, row
from .custom import attention, experts, sparse
from .simulation import SetupError, Simulator, jobs
from .simulation.tables import Tables
from .simulation.tracer.sass import require_tools
from .tilings import PLAIN_TILINGS, TILINGS, Tiling
from .triton_peer import compiler, launcher
from .triton_peer.tiles import Peer, same_tile
from .variants import launches, variants

Builds = Mapping[str, tuple[Any, dict[str, Any]]]
"""A function and its configuration, by the name of the contender."""
Size = tuple[int, int, int]
SIZE = 4096, 4096, 4096
CUSTOM: dict[str, Callable[[], llm.Case]] = {
    "flash attention": partial(attention.case, heads=32, tokens=2048),
    "fused MoE": partial(experts.case, experts=8, tiles=64, width=4096, depth=2048),
    "block-sparse GEMM": partial(sparse.case, *SIZE),
}
TRITON = {"matmul, fp16": Peer(), "matmul, K by N": Peer(k_by_n=True), "matmul, int8": Peer()}
"""Those of TVM's kernels that Triton also does."""


def race(
    gpu: Gpu,
    target: Any,
    builds: Builds,
    arguments: Sequence[Any],
    triton: Peer | None = None,
    **peers: Timer,
) -> Any:
    """Return the median seconds of each build and peer, and of Triton's best tile, by name.

    The first build gives the expected outputs. Those that differ or do not fit are not timed.
    """
    first, _ = next(iter(builds.values()))
    timers, expected, uploaded = dict(peers), None, gpu.upload(first, arguments)
    libs = {}
    for name, (func, config) in builds.items():
        with suppress(SharedMemoryLimitError):
            libs[name] = lowering.build(func.with_attr("global_symbol", "main"), target, config)
    tiles = launcher.modules(triton, arguments, target) if triton else {}
    for name, lib in (libs | tiles).items():
        outputs = gpu.outputs(lib, "main", gpu.upload(first, arguments))
        if timing.agree(outputs, expected := expected or outputs):
            timers[name] = gpu.timer(lib, "main", uploaded)
        else:
            print(f"WRONG: {name}", file=sys.stderr)
    medians = np.median(timing.interleaved([*timers.values()]), axis=1)
    seconds = dict(zip(timers, medians, strict=True))
    if of_tiles := [seconds.pop(name) for name in tiles if name in seconds]:
        seconds["Triton"] = min(of_tiles)
    return seconds


def cublas(a: Any, b: Any) -> dict[str, Timer]:
    """Return a timer for cuBLAS if PyTorch is installed. TVM's wheel has no cuBLAS."""
    if not find_spec("torch"):
        return {}
    import torch

    left, right = (torch.from_numpy(each).cuda() for each in (a, b))
    multiply = torch._int_mm if a.dtype == np.int8 else torch.mm

    flushed = torch.empty(2 * tvm.cuda().l2_cache_size_bytes, dtype=torch.uint8, device="cuda")

    def one_call() -> float:
        """Time a call as ``Gpu.timer`` does: on an idle GPU, after a flush of L2."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flushed.zero_()
        torch.cuda.synchronize()
        start.record()
        multiply(left, right.T)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return {"cuBLAS": lambda: statistics.median(one_call() for _ in range(CALLS_PER_ROUND))}


def _speed(seconds: Mapping[str, float], name: str, over: str) -> str:
    return f"{seconds[over] / seconds[name]:.2f}" if {name, over} <= seconds.keys() else ""


def drafts(gpu: Gpu, target: Any, tilings: Sequence[Tiling], size: Size) -> Iterator[str]:
    """Compare draft GEMMs under ``optimize`` with the same tile padded and pipelined by hand."""
    rivals = {"draft": "the draft", "hand": "by hand", "cuBLAS": "cuBLAS"}
    if has_triton := compiler.is_installed():
        rivals["Triton"] = "Triton"
    yield head("Draft under optimize", *(f"Over {each}" for each in rivals.values()))
    for tiling in tilings:
        draft, (arguments, _) = gemm.gemm(tiling, size), gemm.problem(tiling, size)
        builds = {
            "draft": (draft, gemm.CONFIG | ALONE),
            "ours": (draft, gemm.CONFIG | OPTIMIZE),
            "hand": (gemm.gemm(by_hand(tiling), size), gemm.CONFIG | ALONE),
        }
        triton = same_tile(tiling) if has_triton else None
        seconds = race(gpu, target, builds, arguments, triton, **cublas(*arguments[:2]))
        yield row(tiling.name, *(_speed(seconds, "ours", each) for each in rivals))


def library(gpu: Gpu, target: Any, cases: Mapping[str, Any]) -> Iterator[str]:
    """Compare each kernel with itself, built with the flag off, and matmuls with Triton's."""
    columns, speeds = ("the flag alone", "optimize", "autotune"), list[list[float]]()
    has_triton = compiler.is_installed() and bool(TRITON.keys() & cases.keys())
    yield head("Over the flag off", *columns, *["optimize over Triton"] * has_triton)
    for name, make in cases.items():
        func, arguments = (case := make()).func.with_attr("global_symbol", "main"), case.arguments()
        tuned = search.tune({"main": func}, target, arguments).options
        configs: list[dict[str, Any]] = [ALONE, OPTIMIZE, {**ALONE, OPTIONS: tuned}, {}]
        builds = {key: (func, c) for key, c in zip((*columns, "off"), configs, strict=True)}
        seconds = race(gpu, target, builds, arguments, TRITON.get(name) if has_triton else None)
        if builds.keys() <= seconds.keys():
            speeds.append([seconds["off"] / seconds[column] for column in columns])
        over_triton = [_speed(seconds, "optimize", "Triton")] * has_triton
        yield row(name, *(_speed(seconds, column, "off") for column in columns), *over_triton)
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
        cells = (f"{summary(each):.2f}" for each in zip(*speeds, strict=True))
        yield row(name, *cells, *[""] * has_triton)


def tiles(gpu: Gpu, target: Any, tilings: Sequence[Tiling], size: Size) -> Iterator[str]:
    """Compare our best tile with the best that fits with a static array for each buffer."""
    builds, arch = dict[str, tuple[Any, dict[str, Any]]](), str(target.attrs["arch"])
    for tiling in tilings:
        func, unmerged = gemm.gemm(tiling, size), variants(tiling)["unmerged"].config
        builds[f"ours {tiling.name}"] = func, gemm.CONFIG | ALONE
        if not any(each.dynamic for each in launches(func, arch, unmerged).values()):
            builds[f"static {tiling.name}"] = func, unmerged
    arguments, _ = gemm.problem(tilings[0], size)
    seconds = race(gpu, target, builds, arguments, None, **cublas(*arguments[:2]))
    ours, static = (
        min((name for name in seconds if name.startswith(kind)), key=seconds.get)
        for kind in ("ours", "static")
    )
    yield head("Our best tile", "Over the best unmerged static tile", "Over cuBLAS")
    yield row(ours.removeprefix("ours "), *(_speed(seconds, ours, o) for o in (static, "cuBLAS")))


def on_gpu(only: str | None) -> int:
    """Print the tables of speeds on the local GPU, and return the exit status."""
    try:
        device = require_gpu(lowering.as_target("sm_80"))  # cp.async needs at least this
    except RuntimeError as error:
        print(f"No GPU can be used here: {error}", file=sys.stderr)
        return 2
    target = tvm.target.Target.from_device(device)
    gpu, halves = Gpu(target), [each for each in TILINGS if each.dtype == "float16"]
    tables = {
        "drafts": drafts(gpu, target, PLAIN_TILINGS, SIZE),
        "library": library(gpu, target, llm.CASES),
        "custom": library(gpu, target, CUSTOM),
        "tiles": tiles(gpu, target, halves, SIZE),
    }
    print(f"{device.device_name}. Each figure is a ratio of speeds, from interleaved medians.")
    for name in [only] if only else tables:
        for line in tables[name]:
            print(line, flush=True)
    return 0


def in_simulator(simulator: Simulator, only: str | None, pattern: str) -> int:
    """Print the tables of simulated speeds, and return 1 if a build got no figure."""
    groups = {
        "drafts": jobs.DRAFTS,
        "library": jobs.LIBRARY,
        "custom": jobs.CUSTOM,
        "schedules": jobs.SCHEDULES,
        "fitting": jobs.FITTING,
    }
    chosen = {
        group: {name: job for name, job in groups[group].items() if re.search(pattern, name)}
        for group in ([only] if only else ["library", "drafts", "custom", "schedules"])
    }
    if not any(chosen.values()):
        names = ", ".join(name for group in chosen for name in groups[group])
        raise SetupError(f"{pattern!r} matches none of {names}")
    require_tools()
    tables, triton = Tables(simulator), jobs.TRITON if compiler.is_installed() else {}
    print("One SM of an A100, simulated by Accel-Sim. Each speed is a ratio of simulated cycles.")
    for group, members in chosen.items():
        if not members:
            continue
        if group == "schedules":
            lines = tables.footprints(members)
        else:
            lines = tables.lines(members, jobs.BY_HAND if group == "drafts" else {}, triton)
        for line in lines:
            print(line, flush=True)
    return 1 if tables.failures else 0


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from error


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--only",
        choices=("drafts", "library", "custom", "schedules", "tiles", "fitting"),
        help="print one table: tiles needs a GPU, and schedules and fitting the simulator",
    )
    group = parser.add_argument_group("with no GPU")
    group.add_argument("--simulate", metavar="ACCEL_SIM", help="the path of accel-sim.out")
    group.add_argument(
        "--simulator-source", metavar="FOLDER", help="Accel-Sim's folder, if the program is outside"
    )
    group.add_argument(
        "--kernels", metavar="REGEX", type=_pattern, default="", help="simulate those that match"
    )
    given = parser.parse_args(argv)
    if given.simulate is None:
        if given.only in ("schedules", "fitting"):
            parser.error(f"--only {given.only} needs --simulate")
        if given.kernels or given.simulator_source:
            parser.error("--kernels and --simulator-source need --simulate")
        return on_gpu(given.only)
    if given.only == "tiles":
        parser.error("--only tiles needs a GPU")
    try:
        simulator = Simulator.find(given.simulate, given.simulator_source)
        return in_simulator(simulator, given.only, given.kernels)
    except SetupError as error:
        print(f"Cannot simulate: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
