"""Checks and times the kernels beside this file. It needs a GPU, numpy and CuPy, but no TVM."""

from __future__ import annotations

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Entry = dict[str, Any]
Launch = Callable[[], None]

HERE = Path(__file__).parent
WARM_UP_ROUNDS, ROUNDS, LEAST_ROUNDS = 2, 15, 3
# Back to back, so that the cost of a launch is hidden.
LAUNCHES_PER_TIMING = 3


class Gpu:
    """All that needs a GPU."""

    def __init__(self) -> None:
        import cupy

        self.xp, runtime = cupy, cupy.cuda.runtime
        facts = runtime.getDeviceProperties(0)
        self.card, self.limit = facts["name"].decode(), facts["sharedMemPerBlockOptin"]
        self.driver = "CUDA {}.{}".format(*divmod(runtime.driverGetVersion() // 10, 100))

    def compile(self, source: str) -> Any:
        module = self.xp.RawModule(code=source, options=("--std=c++17",))
        module.compile()
        return module

    def kernel(self, module: Any, entry: Entry, arrays: list[Any]) -> Launch:
        kernel, dynamic = module.get_function(entry["name"]), entry["bytes"] * entry["dynamic"]
        kernel.max_dynamic_shared_size_bytes = dynamic
        shape = tuple(entry["grid"]), tuple(entry["block"])
        return partial(kernel, *shape, tuple(arrays), shared_mem=dynamic)

    def cublas(self, a: Any, b: Any, c: Any) -> Launch:
        """cuBLAS is column-major, so it is asked for ``C.T = B @ A.T``."""
        cublas, (m, k), n = self.xp.cuda.cublas, a.shape, len(b)
        # The values of cudaDataType and cublasComputeType_t.
        operand, result, compute = (3, 10, 72) if a.dtype == np.int8 else (2, 0, 68)
        handle, factors = self.xp.cuda.device.get_cublas_handle(), np.array([1, 0], c.dtype)
        return lambda: cublas.gemmEx(
            *(handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, n, m, k, factors.ctypes.data),
            *(b.data.ptr, operand, k, a.data.ptr, operand, k, factors[1:].ctypes.data),
            *(c.data.ptr, result, n, compute, cublas.CUBLAS_GEMM_DEFAULT),
        )

    def milliseconds(self, launch: Launch) -> float:
        start, end = self.xp.cuda.Event(), self.xp.cuda.Event()
        launch()  # keeps the GPU busy while the timed launches are queued
        start.record()
        for _ in range(LAUNCHES_PER_TIMING):
            launch()
        end.record()
        end.synchronize()
        return float(self.xp.cuda.get_elapsed_time(start, end)) / LAUNCHES_PER_TIMING


class Problem:
    """Random inputs by parameter name, the right output, and the work in one run."""

    def __init__(self, xp: Any, kind: str, dtype: str, shape: list[int]) -> None:
        self.xp, rng = xp, np.random.default_rng(0)
        self.name = f"{kind} {dtype} {'x'.join(map(str, shape))}"

        def noise(*extents: int) -> Any:
            scale = 40 if dtype == "int8" else 1
            values = (rng.standard_normal(extents, np.float32) * scale).clip(-127, 127)
            return xp.asarray(values.astype(dtype))

        if kind == "gemm":
            m, n, k = shape
            self.inputs = {"A": noise(m, k), "B": noise(n, k)}
            a, b = (each.astype("float64") for each in self.inputs.values())
            self.expected = (a @ b.T).astype("int32" if dtype == "int8" else "float32")
            self.tolerance = 0 if dtype == "int8" else 2e-3 * math.sqrt(k)
            self.unit, self.work = "TFLOPS", 2 * m * n * k / 1e12
        else:
            a = noise(shape[0], shape[-1])
            self.inputs = {"A": a, "Ids": xp.asarray(rng.integers(0, len(a), shape[1], np.int32))}
            self.expected = a.T if kind == "transpose" else a[self.inputs["Ids"]]
            self.tolerance, self.unit, self.work = 0, "GB/s", 2 * self.expected.nbytes / 1e9
        self.output = xp.empty(self.expected.shape, self.expected.dtype)

    def arrays(self, entry: Entry) -> list[Any]:
        return [self.inputs.get(name, self.output) for name in entry["parameters"]]

    def is_solved_by(self, launch: Launch) -> bool:
        self.output.fill(2**30 if self.output.dtype.kind == "i" else np.nan)
        launch()
        return bool((abs(self.output - self.expected) <= self.tolerance).all())


def time_interleaved(gpu: Gpu, launches: list[Launch], deadline: float) -> list[list[float]]:
    """Each round takes the kernels in a new order, so that a drifting clock favours none."""
    samples: list[list[float]] = [[] for _ in launches]
    rng = random.Random(0)
    for done in range(-WARM_UP_ROUNDS, ROUNDS):
        if done >= LEAST_ROUNDS and time.monotonic() > deadline:
            break
        for i in rng.sample(range(len(launches)), len(launches)):
            samples[i].append(gpu.milliseconds(launches[i]))
    return [each[WARM_UP_ROUNDS:] for each in samples]


def measure(
    gpu: Gpu, problem: Problem, entries: list[Entry], modules: dict[str, Any], deadline: float
) -> list[Entry]:
    """Return a row for each kernel. One whose output is wrong is not timed."""
    rows = [
        {key: entry[key] for key in ("tile", "variant", "bytes", "dynamic")} for entry in entries
    ]
    launches = [gpu.kernel(modules[e["file"]], e, problem.arrays(e)) for e in entries]
    if problem.unit == "TFLOPS":
        rows.append({"tile": "", "variant": "cuBLAS", "bytes": 0, "dynamic": False})
        launches.append(gpu.cublas(problem.inputs["A"], problem.inputs["B"], problem.output))
    for row, launch in zip(rows, launches, strict=True):
        row |= {
            "problem": problem.name,
            "unit": problem.unit,
            "right": problem.is_solved_by(launch),
        }
    right = [i for i, row in enumerate(rows) if row["right"]]
    for i, times in zip(
        right, time_interleaved(gpu, [launches[i] for i in right], deadline), strict=True
    ):
        low, median, high = map(float, np.percentile(times, [25, 50, 75]))
        rate = problem.work / median * 1e3
        rows[i] |= {
            "ms": median,
            "spread": (high - low) / median,
            "rounds": len(times),
            "rate": rate,
        }
    return rows


_CONTENDERS: dict[str, Callable[[Entry], bool]] = {
    "ours": lambda row: row["variant"] == "ours",
    "ours with layout options": lambda row: row["variant"].startswith("ours-"),
    "unmerged static": lambda row: (
        row["variant"] in ("unmerged", "flag-off") and not row["dynamic"]
    ),
    "stock dynamic": lambda row: row["variant"] == "stock-dynamic",
    "cuBLAS": lambda row: row["variant"] == "cuBLAS",
}


def summarise(rows: list[Entry]) -> Entry:
    """Return one problem's best tile for each contender, and each tile against itself unmerged."""
    timed = [row for row in rows if row["right"]]
    fields = {name: [row for row in timed if belongs(row)] for name, belongs in _CONTENDERS.items()}
    best = {
        name: max(field, key=lambda row: row["rate"]) for name, field in fields.items() if field
    }
    unmerged = {row["tile"]: row["rate"] for row in timed if row["variant"] == "unmerged"}
    ratios = {
        r["tile"]: r["rate"] / unmerged[r["tile"]] for r in fields["ours"] if r["tile"] in unmerged
    }
    plain = {row["tile"]: row["rate"] for row in fields["ours"]}
    tuned = (row for row in fields["ours with layout options"] if row["tile"] in plain)
    gains = {f"{r['tile']} {r['variant']}": r["rate"] / plain[r["tile"]] for r in tuned}
    return {
        "problem": rows[0]["problem"],
        "unit": rows[0]["unit"],
        "best": best,
        "over_unmerged": ratios,
        "layout_over_ours": gains,
    }


def table(results: Entry) -> str:
    head = ["Problem", *_CONTENDERS, "Ours over unmerged static", "Worst tile over itself unmerged"]
    lines = [head, ["---"] * len(head)]
    for each in results["summary"]:
        best, line = each["best"], [f"{each['problem']}, {each['unit']}"]
        for name in _CONTENDERS:
            line.append(
                f"{best[name]['rate']:.0f} ± {best[name]['spread']:.1%}" if name in best else ""
            )
        rates = [best[name]["rate"] for name in ("ours", "unmerged static") if name in best]
        line.append(f"{rates[0] / rates[1]:.2f}" if len(rates) == 2 else "")
        line.append(f"{min(each['over_unmerged'].values()):.2f}" if each["over_unmerged"] else "")
        lines.append(line)
    wrong = [
        f"WRONG: {r['tile']} {r['variant']}, {r['problem']}"
        for r in results["rows"]
        if not r["right"]
    ]
    skipped = [f"Skipped for lack of time: {name}" for name in results["skipped"]]
    card = f"{results['card']}, driver for {results['driver']}. Medians ± the interquartile range."
    return "\n".join([card, "", *(f"| {' | '.join(line)} |" for line in lines), *wrong, *skipped])


def prepare(gpu: Gpu, folder: Path) -> tuple[dict[str, list[Entry]], dict[str, Any]]:
    """Return the kernels that fit the card by problem, and their modules by file."""
    entries = [
        e for e in json.loads((folder / "kernels.json").read_text()) if e["bytes"] <= gpu.limit
    ]
    files = list(dict.fromkeys(entry["file"] for entry in entries))
    print(f"Compiling {len(files)} files", file=sys.stderr)
    with ThreadPoolExecutor() as pool:
        modules = list(pool.map(lambda file: gpu.compile((folder / file).read_text()), files))
    by_problem: dict[str, list[Entry]] = {}
    for entry in entries:
        by_problem.setdefault(json.dumps(entry["problem"]), []).append(entry)
    return by_problem, dict(zip(files, modules, strict=True))


def benchmark(gpu: Gpu, folder: Path, seconds: float) -> Entry:
    end = time.monotonic() + seconds
    by_problem, modules = prepare(gpu, folder)
    results: Entry = {
        "card": gpu.card,
        "driver": gpu.driver,
        "summary": [],
        "rows": [],
        "skipped": [],
    }
    for done, (key, entries) in enumerate(by_problem.items()):
        if (left := end - time.monotonic()) <= 0:
            results["skipped"].append(key)
            continue
        problem = Problem(gpu.xp, **json.loads(key))
        print(f"[{done + 1}/{len(by_problem)}] {problem.name}", file=sys.stderr)
        deadline = time.monotonic() + left / (len(by_problem) - done + 1)
        rows = measure(gpu, problem, entries, modules, deadline)
        results["rows"] += rows
        results["summary"].append(summarise(rows))
    return results


def run_one_block_of_each(gpu: Gpu, folder: Path) -> None:
    """Shared memory is private to a block, so one shows any race, and is quick to watch."""
    by_problem, modules = prepare(gpu, folder)
    for key, entries in by_problem.items():
        if fresh := [entry for entry in entries if entry["file"] in modules]:
            problem = Problem(gpu.xp, **json.loads(key))
            for entry in fresh:
                one_block = {**entry, "grid": [1, 1, 1]}
                problem.is_solved_by(
                    gpu.kernel(modules.pop(entry["file"]), one_block, problem.arrays(entry))
                )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7, help="when to stop timing (default: 7)")
    parser.add_argument("--out", type=Path, default=HERE / "results.json")
    parser.add_argument("--racecheck", action="store_true", help="look for races instead of timing")
    parser.add_argument("--one-block", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    try:
        gpu = Gpu()
    except (ImportError, RuntimeError) as error:
        print(f"No GPU can be used here: {str(error).strip().splitlines()[0]}", file=sys.stderr)
        return 2
    if args.racecheck:
        if not shutil.which("compute-sanitizer"):
            parser.error("--racecheck needs compute-sanitizer, from the CUDA toolkit")
        sanitizer = ["compute-sanitizer", "--tool=racecheck", "--error-exitcode=1"]
        only_ours = ["--kernel-name", "kns=_kernel"]
        return subprocess.call([*sanitizer, *only_ours, sys.executable, __file__, "--one-block"])
    if args.one_block:
        run_one_block_of_each(gpu, HERE)
        return 0
    results = benchmark(gpu, HERE, args.minutes * 60)
    args.out.write_text(json.dumps(results, indent=1))
    print(table(results))
    return int(not all(row["right"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
