"""What the merge adds to a build, in paired runs: python -m benchmarks.build_time."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import tvm

from tvm_smem_merge import MergeSharedMemory, demo
from tvm_smem_merge.config import FLAG, OPTIONS, STOCK_FLAG
from tvm_smem_merge.passes.lowering import without_compiling

from . import gemm, library
from .tilings import Tiling

PAIRS = 61
TILINGS = [
    Tiling("int8", "wmma", k=128),
    Tiling("float16", "wmma", stages=3, epilogue="tile", tiles=4, scope="shared.dyn"),
    Tiling("float16", "mma", stages=4, layout="swizzled", scope="shared.dyn"),
]


def kernels() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    yield "demo", demo.gemm(), {}
    for tiling in TILINGS:
        yield tiling.name, gemm.gemm(tiling, (4096, 4096, 4096)), gemm.CONFIG
    for name, make in library.EXAMPLES.items():
        yield name, make().func, {}


def seconds(func: Any, config: dict[str, Any]) -> float:
    start = time.process_time()
    with without_compiling(), tvm.transform.PassContext(config=config):
        tvm.tirx.build(func, library.TARGET)
    return time.process_time() - start


def compare(ours: dict[str, Any]) -> None:
    print("| Kernel | Stock, ms | Ours over stock |\n| --- | --- | --- |")
    ratios = []
    for name, func, config in kernels():
        stock, note = {**config, STOCK_FLAG: True}, ""
        try:
            seconds(func, stock)
        except tvm.error.InternalError:
            stock, note = config, " (flag off: the stock merge crashes)"
        pairs = [(seconds(func, stock), seconds(func, config | ours)) for _ in range(PAIRS)]
        ratios.append(statistics.median(mine / theirs for theirs, mine in pairs))
        baseline = statistics.median(theirs for theirs, _ in pairs)
        print(f"| {name}{note} | {baseline * 1e3:.0f} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}\n")


def chain(buffers: int, phases: int, has_barriers: bool) -> Any:
    """Return a loop in which each phase fills one buffer from the one before."""
    names = [f"s{i}" for i in range(buffers)]
    lines = [
        f'{name} = T.alloc_buffer(({64 * (1 + i % 3)},), "float32", scope="shared")'
        for i, name in enumerate(names)
    ]
    lines += ["for k in range(8):", "    s0[tx] = A[tx]"]
    for i in range(1, phases):
        lines += ['    T.tvm_storage_sync("shared")'] * has_barriers
        lines.append(f"    {names[i % buffers]}[tx] = {names[(i - 1) % buffers]}[63 - tx]")
    lines.append(f"    A[tx] = {names[(phases - 1) % buffers]}[tx]")
    head = ["@T.prim_func(s_tir=True)", 'def main(A: T.Buffer((64,), "float32")):']
    body = ['tx = T.launch_thread("threadIdx.x", 64)', *lines]
    return tvm.script.from_source("\n".join(head + [f"    {line}" for line in body]))


def growth() -> None:
    print("| Buffers | Phases | The pass, ms | Placing every barrier, ms | Peak memory, KiB |")
    print("|" + " --- |" * 5)
    for buffers, phases in ((10, 100), (10, 1000), (20, 200), (200, 200), (200, 2000)):
        mods = [tvm.IRModule({"main": chain(buffers, phases, own)}) for own in (True, False)]
        times = [min(pass_seconds(mod) for _ in range(3)) * 1e3 for mod in mods]
        tracemalloc.start()
        MergeSharedMemory()(mods[0])
        peak = tracemalloc.get_traced_memory()[1] // 1024
        tracemalloc.stop()
        print(
            f"| {buffers} | {phases:,} | {times[0]:,.0f} | {times[1]:,.0f} | {peak:,} |", flush=True
        )


def pass_seconds(mod: Any) -> float:
    start = time.process_time()
    MergeSharedMemory()(mod)
    return time.process_time() - start


if __name__ == "__main__":
    compare({FLAG: True})
    print("With optimize:\n")
    compare({FLAG: True, OPTIONS: {"optimize": True}})
    growth()
