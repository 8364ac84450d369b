"""Compiles a matmul with Triton, which needs no GPU.

This script runs in a process of its own and must not import TVM, as each brings its own LLVM.
It reads a list of requests as JSON, and leaves their builds in the file that its argument names.
"""

import json
import pickle
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_POINTERS = {"float16": "*fp16", "float32": "*fp32", "int8": "*i8", "int32": "*i32"}


@triton.jit
def matmul(
    left: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """Compute one tile. It accumulates in the result's type, as TVM's kernels do."""
    rows = tl.program_id(1) * DOWN + tl.arange(0, DOWN)
    columns = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)
    inner = tl.arange(0, STEP)
    # Rows past the end read the first rows again, so that the loop needs no mask.
    read_rows = rows % height if MASKED else rows
    in_left = read_rows[:, None] * DEPTH + inner[None, :]
    in_weight = inner[:, None] * K_STRIDE + columns[None, :] * N_STRIDE
    sums = tl.zeros((DOWN, ACROSS), result.dtype.element_ty)
    for start in range(0, DEPTH, STEP):
        left_tile = tl.load(left + start + in_left)
        weight_tile = tl.load(weight + start * K_STRIDE + in_weight)
        sums = tl.dot(left_tile, weight_tile, sums, out_dtype=sums.dtype)
    places = result + rows[:, None] * WIDTH + columns[None, :]
    tl.store(places, sums, rows[:, None] < height if MASKED else None)


def build(
    capability: int, dtypes: list[str], constants: dict[str, int], options: dict[str, int]
) -> tuple[bytes, str, int]:
    """Return the cubin, the PTX and the bytes of shared memory of one tile's kernel."""
    kinds = [*(_POINTERS[each] for each in dtypes), "i32"]
    signature = dict(zip(matmul.arg_names, kinds, strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    # Triton's own launcher would see that the arrays are aligned. Without this, loads are narrow.
    hints = {(position,): [["tt.divisibility", 16]] for position in range(len(dtypes))}
    target = GPUTarget("cuda", capability, 32)
    kernel = triton.compile(ASTSource(matmul, signature, constants, hints), target, options)
    return kernel.asm["cubin"], kernel.asm["ptx"], kernel.metadata.shared


if __name__ == "__main__":
    builds = [build(**request) for request in json.load(sys.stdin)]
    Path(sys.argv[1]).write_bytes(pickle.dumps(builds))
