"""A warp-specialised Hopper GEMM with rings of growing depth: python -m benchmarks.hopper."""

from typing import Any

import numpy as np
import tvm
from tvm.backend.cuda.tile_primitive.tma_utils import mma_shared_layout

from tvm_smem_merge import check, plan
from tvm_smem_merge.config import FLAG

ARCH, ROWS, COLUMNS, DEPTH, SWIZZLE = "sm_90a", 128, 256, 64, 3

# Two warpgroups each multiply 64 rows of the tile, and the last warp fetches for them.
SCRIPT = """
@T.prim_func
def gemm(
    A: T.Buffer(({m}, {k}), "float16"),
    B: T.Buffer(({n}, {k}), "float16"),
    C: T.Buffer(({m}, {n}), "float16"),
):
    T.device_entry()
    across, down = T.cta_id([{n} // 256, {m} // 128])
    thread = T.thread_id([288])
    A_ring = T.alloc_buffer(({stages}, 128, 64), "float16", scope="shared", layout=A_LAYOUT)
    B_ring = T.alloc_buffer(({stages}, 256, 64), "float16", scope="shared", layout=B_LAYOUT)
    C_tile = T.alloc_buffer((128, 264), "float16", scope="shared")
    filled = T.alloc_buffer(({stages},), "uint64", scope="shared")
    emptied = T.alloc_buffer(({stages},), "uint64", scope="shared")
    sums = T.alloc_buffer((128,), "float32", scope="local")
    left: T.uint64
    right: T.uint64
    if thread < {stages}:
        T.ptx.mbarrier.init.shared.b64(filled.ptr_to([thread]), T.uint32(1))
        T.ptx.mbarrier.init.shared.b64(emptied.ptr_to([thread]), T.uint32(2))
        T.ptx.fence.proxy.async_.shared__cta()
    T.cuda.cta_sync()
    if thread == 256:
        for tile in range({k} // 64):
            stage, lap = T.meta_var((tile % {stages}, tile // {stages}))
            done = T.meta_var(filled.ptr_to([stage]))
            T.cuda.mbarrier_wait(emptied.ptr_to([stage]), (lap + 1) % 2)
            T.ptx.mbarrier.arrive.expect_tx.shared.b64(done, T.uint32(384 * 64 * 2))
            a = T.meta_var(A[down * 128 : down * 128 + 128, tile * 64 : tile * 64 + 64])
            b = T.meta_var(B[across * 256 : across * 256 + 256, tile * 64 : tile * 64 + 64])
            Tx.copy_async(A_ring[stage, :, :], a, dispatch="tma_auto", mbar=done)
            Tx.copy_async(B_ring[stage, :, :], b, dispatch="tma_auto", mbar=done)
    if thread < 256:
        for i in T.unroll(128):
            sums[i] = T.float32(0)
        for tile in range({k} // 64):
            stage, lap = T.meta_var((tile % {stages}, tile // {stages}))
            T.cuda.mbarrier_wait(filled.ptr_to([stage]), lap % 2)
            T.ptx.wgmma.fence.sync.aligned()
            for step in T.unroll(4):
                a = T.meta_var(A_ring.ptr_to([stage, thread // 128 * 64, step * 16]))
                b = T.meta_var(B_ring.ptr_to([stage, 0, step * 16]))
                T.cuda.wgmma.encode_matrix_descriptor(T.address_of(left), a, 1, 64, 3)
                T.cuda.wgmma.encode_matrix_descriptor(T.address_of(right), b, 1, 64, 3)
                T.ptx["wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16"](
                    {registers}, left, right, True, 1, 1, 0, 0
                )
            T.ptx.wgmma.commit_group.sync.aligned()
            T.ptx.wgmma.wait_group.sync.aligned(0)
            T.cuda.warpgroup_sync(1 + thread // 128)
            if thread % 128 == 0:
                T.ptx.mbarrier.arrive.shared.b64(emptied.ptr_to([stage]), T.uint32(1))
    T.cuda.cta_sync()
    if thread < 256:
        warp, group, member = T.meta_var((thread // 32, thread % 32 // 4, thread % 4))
        for eighth in T.unroll(32):
            for i in T.unroll(4):
                C_tile[warp * 16 + i // 2 * 8 + group, eighth * 8 + member * 2 + i % 2] = T.Cast(
                    "float16", sums[eighth * 4 + i]
                )
    T.cuda.cta_sync()
    if thread < 256:
        for i in range(16):
            for v in T.vectorized(8):
                row, column = T.meta_var((i * 8 + thread // 32, thread % 32 * 8 + v))
                C[down * 128 + row, across * 256 + column] = C_tile[row, column]
"""


def gemm(stages: int, m: int, n: int, k: int) -> Any:
    """Return ``C = A @ B.T``."""
    registers = ", ".join(f"sums[{i}]" for i in range(128))
    layouts = {
        name: mma_shared_layout("float16", SWIZZLE, (stages, rows, DEPTH))
        for name, rows in (("A_LAYOUT", ROWS), ("B_LAYOUT", COLUMNS))
    }
    script = SCRIPT.format(stages=stages, m=m, n=n, k=k, registers=registers)
    names = {"T": tvm.script.tirx, "Tx": tvm.script.tirx.tile, **layouts}
    return tvm.script.from_source(script, names)


def is_right(stages: int) -> bool:
    """Check one tile, whose loop goes round the ring more than once."""
    rng, k = np.random.default_rng(0), (stages + 2) * DEPTH
    a, b = (rng.integers(-2, 3, (rows, k)).astype("float16") for rows in (ROWS, COLUMNS))
    arguments = [a, b, np.zeros((ROWS, COLUMNS), "float16")]
    result = check(gemm(stages, ROWS, COLUMNS, k), ARCH, arguments, {FLAG: True})
    return not result.findings and np.array_equal(
        result.outputs[2], a.astype(int) @ b.T.astype(int)
    )


def main() -> None:
    print("| Stages | Unmerged bytes | Ours | Registers | Spill | Right |\n|" + " --- |" * 6)
    for stages in (2, 3, 4):
        (kernel,) = plan(gemm(stages, 4096, 4096, 4096), ARCH, ptxas=True).kernels
        sizes = (int(size) for size in (kernel.unmerged_bytes, kernel.bytes))
        cells = (f"{size:,}{' (does not fit)' * (size > kernel.limit)}" for size in sizes)
        row = stages, *cells, kernel.registers, kernel.spilled_bytes, is_right(stages)
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
