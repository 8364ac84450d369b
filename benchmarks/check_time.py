"""How long check takes on tensor-core GEMMs of growing size: python -m benchmarks.check_time."""

import math
import time

from tvm_smem_merge import check
from tvm_smem_merge.config import FLAG

from . import gemm
from .tilings import Tiling

SIZES = [(256, 256, 256), (256, 256, 1024), (512, 512, 256), (512, 512, 1024)]


def main() -> None:
    print("| Instruction | M x N x K | Seconds | Seconds for each 256x256x256 |\n|" + " --- |" * 4)
    for tiling in (Tiling(instruction="wmma"), Tiling(instruction="mma", stages=3)):
        for size in SIZES:
            func, (arguments, expected) = gemm.gemm(tiling, size), gemm.problem(tiling, size)
            start = time.process_time()
            result = check(func, "sm_80", arguments, {**gemm.CONFIG, FLAG: True})
            seconds = time.process_time() - start
            assert not result.findings and (result.outputs[2] == expected).all()
            shape, units = "x".join(map(str, size)), math.prod(size) / 256**3
            print(f"| {tiling.instruction} | {shape} | {seconds:.1f} | {seconds / units:.2f} |")


if __name__ == "__main__":
    main()
