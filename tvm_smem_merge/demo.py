"""An int8 tensor-core GEMM whose buffers are over CUDA's static limit until they are merged."""

import re
from typing import Any

import tvm

from .config import FLAG
from .devices import OPT_IN_BYTES
from .ir.sizes import declared_bytes
from .passes.lowering import build_source, device_functions, lower
from .plugin import install

install()

ARCH = "sm_80"

# It is written by hand, since a schedule needs tensor intrinsics that take 25 s to import.
# Four warps each own a 64x64 quarter of a 128x128 tile, and stage it out 16 rows at a time.
SCRIPT = """
@T.prim_func(s_tir=True)
def gemm(
    A: T.Buffer(({n}, {n}), "int8"),
    B: T.Buffer(({n}, {n}), "int8"),
    C: T.Buffer(({n}, {n}), "int32"),
):
    by = T.launch_thread("blockIdx.y", {n} // 128)
    bx = T.launch_thread("blockIdx.x", {n} // 128)
    warp = T.launch_thread("threadIdx.y", 4)
    lane = T.launch_thread("threadIdx.x", 32)
    A_shared = T.alloc_buffer((16384,), "int8", scope="shared")
    B_shared = T.alloc_buffer((16384,), "int8", scope="shared")
    C_shared = T.alloc_buffer((6400,), "int32", scope="shared")
    a = T.alloc_buffer((1024,), "int8", scope="wmma.matrix_a")
    b = T.alloc_buffer((1024,), "int8", scope="wmma.matrix_b")
    c = T.alloc_buffer((4096,), "int32", scope="wmma.accumulator")
    for f in range(16):
        T.tvm_fill_fragment(c.data, 16, 16, 16, f, T.float32(0))
    for k in range({n} // 128):
        for i in range(8):
            row = T.meta_var(i * 16 + warp * 4 + lane // 8)
            for v in T.vectorized(16):
                column = T.meta_var(lane % 8 * 16 + v)
                A_shared[row * 128 + column] = A[by * 128 + row, k * 128 + column]
                B_shared[row * 128 + column] = B[bx * 128 + row, k * 128 + column]
        for step in range(8):
            for i in range(4):
                tile = T.meta_var(i * 2048 + step * 16)
                in_a = T.meta_var(A_shared.access_ptr("r", offset=warp // 2 * 8192 + tile))
                in_b = T.meta_var(B_shared.access_ptr("r", offset=warp % 2 * 8192 + tile))
                T.tvm_load_matrix_sync(a.data, 16, 16, 16, i, in_a, 128, "row_major")
                T.tvm_load_matrix_sync(b.data, 16, 16, 16, i, in_b, 128, "col_major")
            for i, j in T.grid(4, 4):
                T.tvm_mma_sync(c.data, i * 4 + j, a.data, i, b.data, j, c.data, i * 4 + j)
    for i in range(4):
        for j in range(4):
            out = T.meta_var(C_shared.access_ptr("w", offset=warp * 1600 + j * 16))
            T.tvm_store_matrix_sync(c.data, 16, 16, 16, i * 4 + j, out, 100, "row_major")
        for pair in range(8):
            row = T.meta_var(pair * 2 + lane // 16)
            for v in T.vectorized(4):
                column = T.meta_var(lane % 16 * 4 + v)
                C[by * 128 + warp // 2 * 64 + i * 16 + row, bx * 128 + warp % 2 * 64 + column] = (
                    C_shared[warp * 1600 + row * 100 + column]
                )
"""


def gemm(size: int = 1024) -> Any:
    """Return ``C = A @ B.T`` for square matrices."""
    return tvm.script.from_source(SCRIPT.format(n=size))


def text() -> str:
    """Build the GEMM with the flag off and on, and describe both builds."""
    function, lines = gemm(), [f"An int8 tensor-core GEMM with 128x128x128 tiles, for {ARCH}."]
    for title, config in (("Flag off", {}), (f"With {FLAG}", {FLAG: True})):
        (kernel,) = device_functions(lower(function, ARCH, config)).values()
        size = int(declared_bytes(kernel.body))
        source = build_source(function, ARCH, config)
        verdict = "over" if size > OPT_IN_BYTES else "within"
        lines += ["", f"{title}: {size:,} bytes, {verdict} CUDA's static limit of {OPT_IN_BYTES:,}"]
        lines += re.findall(r".*(?:__shared__|buf_shmem).*", source)
    return "\n".join(lines)
