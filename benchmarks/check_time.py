"""How long check takes on GEMMs of growing size: python -m benchmarks.check_time."""

import math
import time
from collections.abc import Iterator
from typing import Any

import tvm

from tvm_smem_merge import check
from tvm_smem_merge.config import FLAG, OPTIONS

from . import gemm
from .tilings import Tiling

SIZES = [(256, 256, 256), (256, 256, 1024), (512, 512, 256), (512, 512, 1024)]

# Without tensor cores. Each of 16x16 threads has a square of results, of the side ``own``.
PLAIN = """
@T.prim_func(s_tir=True)
def gemm(
    A: T.Buffer((256, 256), "float32"),
    B: T.Buffer((256, 256), "float32"),
    C: T.Buffer((256, 256), "float32"),
):
    by = T.launch_thread("blockIdx.y", 16 // {own})
    bx = T.launch_thread("blockIdx.x", 16 // {own})
    ty = T.launch_thread("threadIdx.y", 16)
    tx = T.launch_thread("threadIdx.x", 16)
    a = T.alloc_buffer((16 * {own}, 16), "float32", scope="shared")
    b = T.alloc_buffer((16 * {own}, 16), "float32", scope="shared")
    c = T.alloc_buffer(({own}, {own}), "float32", scope="local")
    for i, j in T.grid({own}, {own}):
        c[i, j] = T.float32(0)
    for tile in range(16):
        for i in range({own}):
            a[i * 16 + ty, tx] = A[(by * {own} + i) * 16 + ty, tile * 16 + tx]
            b[i * 16 + ty, tx] = B[(bx * {own} + i) * 16 + ty, tile * 16 + tx]
        for k, i, j in T.grid(16, {own}, {own}):
            c[i, j] += a[i * 16 + ty, k] * b[j * 16 + tx, k]
    for i, j in T.grid({own}, {own}):
        C[(by * {own} + i) * 16 + ty, (bx * {own} + j) * 16 + tx] = c[i, j]
"""


def cases() -> Iterator[tuple[str, tuple[int, int, int], Any, Any, dict[str, Any]]]:
    """Yield a name, a size, the function, its arguments and result, and its configuration."""
    (a, b, c), product = gemm.problem(Tiling(), SIZES[0])
    problem = [each.astype("float32") for each in (a, b, c)], product
    for own in (1, 4):
        func = tvm.script.from_source(PLAIN.format(own=own))
        name = f"fp32, {16 * own}x{16 * own} tiles, 3 stages"
        yield name, SIZES[0], func, problem, {OPTIONS: {"pipeline_stages": 3}}
    for tiling in (Tiling(instruction="wmma"), Tiling(instruction="mma", stages=3)):
        for size in SIZES:
            func = gemm.gemm(tiling, size)
            yield tiling.instruction, size, func, gemm.problem(tiling, size), gemm.CONFIG


def main() -> None:
    print("| Kernel | M x N x K | Seconds | Seconds for each 256x256x256 |\n|" + " --- |" * 4)
    for name, size, func, (arguments, expected), config in cases():
        start = time.process_time()
        result = check(func, "sm_80", arguments, {**config, FLAG: True})
        seconds = time.process_time() - start
        assert not result.findings and (result.outputs[2] == expected).all()
        shape, units = "x".join(map(str, size)), math.prod(size) / 256**3
        print(f"| {name} | {shape} | {seconds:.1f} | {seconds / units:.2f} |")


if __name__ == "__main__":
    main()
