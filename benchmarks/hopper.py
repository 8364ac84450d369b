"""A warp-specialised Hopper GEMM with rings of growing depth: python -m benchmarks.hopper."""

import textwrap
from typing import Any

import numpy as np
import tvm
from tvm.backend.cuda.tile_primitive.tma_utils import mma_shared_layout

from tvm_smem_merge import check, plan
from tvm_smem_merge.config import FLAG

ARCH, ROWS, COLUMNS, DEPTH, SWIZZLE = "sm_90a", 128, 256, 64, 3
SM_COUNT = 132

SCRIPT = """
@T.prim_func
def gemm(left_matrix: T.handle, right_matrix: T.handle, C: T.Buffer(({m}, {n}), "float16")):
    K = {k}
    A = T.match_buffer(left_matrix, ({m}, K), "float16")
    B = T.match_buffer(right_matrix, ({n}, K), "float16")
    T.device_entry()
    block = T.cta_id([{blocks}])
    thread = T.thread_id([288])
    A_ring = T.alloc_buffer(({stages}, 128, 64), "float16", scope="shared", layout=A_LAYOUT)
    B_ring = T.alloc_buffer(({stages}, 256, 64), "float16", scope="shared", layout=B_LAYOUT)
    C_tile = T.alloc_buffer((128, 264), "float16", scope="shared")
    filled = T.alloc_buffer(({stages},), "uint64", scope="shared")
    emptied = T.alloc_buffer(({stages},), "uint64", scope="shared")
    sums = T.alloc_buffer((128,), "float32", scope="local")
    left: T.uint64
    right: T.uint64
    count: T.int32 = 0
    if thread < {stages}:
        T.ptx.mbarrier.init.shared.b64(filled.ptr_to([thread]), T.uint32(1))
        T.ptx.mbarrier.init.shared.b64(emptied.ptr_to([thread]), T.uint32(2))
        T.ptx.fence.proxy.async_.shared__cta()
    T.cuda.cta_sync()
"""
# Two warpgroups each multiply 64 rows of the tile, and the last warp fetches for them.
TILE = """
across, down = T.meta_var((tile % ({n} // 256), tile // ({n} // 256)))
if thread == 256:
    for k in range((K + 63) // 64):
        stage, lap = T.meta_var((count % {stages}, count // {stages}))
        done = T.meta_var(filled.ptr_to([stage]))
        T.cuda.mbarrier_wait(emptied.ptr_to([stage]), (lap + 1) % 2)
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(done, T.uint32(384 * 64 * 2))
        a = T.meta_var(A[down * 128 : down * 128 + 128, k * 64 : k * 64 + 64])
        b = T.meta_var(B[across * 256 : across * 256 + 256, k * 64 : k * 64 + 64])
        Tx.copy_async(A_ring[stage, :, :], a, dispatch="{dispatch}", mbar=done)
        Tx.copy_async(B_ring[stage, :, :], b, dispatch="{dispatch}", mbar=done)
        count = count + 1
if thread < 256:
    for i in T.unroll(128):
        sums[i] = T.float32(0)
    for k in range((K + 63) // 64):
        stage, lap = T.meta_var((count % {stages}, count // {stages}))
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
        count = count + 1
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
ONE_TILE = "tile = T.meta_var(block)" + TILE
# The count runs on from tile to tile. The barrier keeps the next loads from the epilogue's bytes.
PERSISTENT = "for tile in T.serial(block, {tiles}, step={blocks}):" + textwrap.indent(
    TILE + "T.cuda.cta_sync()", "    "
)


def gemm(stages: int, m: int, n: int, k: int | None = None, blocks: int | None = None) -> Any:
    """Return ``C = A @ B.T``.

    Without ``k``, K is given at launch. With ``blocks``, so many persistent blocks share the tiles.
    """
    registers = ", ".join(f"sums[{i}]" for i in range(128))
    layouts = {
        name: mma_shared_layout("float16", SWIZZLE, (stages, rows, DEPTH))
        for name, rows in (("A_LAYOUT", ROWS), ("B_LAYOUT", COLUMNS))
    }
    tiles = m // ROWS * (n // COLUMNS)
    script = (SCRIPT + textwrap.indent(PERSISTENT if blocks else ONE_TILE, "    ")).format(
        stages=stages,
        m=m,
        n=n,
        k="T.int32()" if k is None else f"T.meta_var({k})",
        # TVM's automatic dispatch must prove at build time that the rows are aligned.
        dispatch="tma_explicit" if k is None else "tma_auto",
        tiles=tiles,
        blocks=blocks or tiles,
        registers=registers,
    )
    names = {"T": tvm.script.tirx, "Tx": tvm.script.tirx.tile, **layouts}
    return tvm.script.from_source(script, names)


def is_right(stages: int, at_launch: bool = False, persistent: bool = False) -> bool:
    """Check one block, which goes round the ring more than once. A persistent one has two tiles."""
    rng, k, m = np.random.default_rng(0), (stages + 2) * DEPTH, 2 * ROWS if persistent else ROWS
    a, b = (rng.integers(-2, 3, (rows, k)).astype("float16") for rows in (m, COLUMNS))
    func = gemm(stages, m, COLUMNS, None if at_launch else k, 1 if persistent else None)
    result = check(func, ARCH, [a, b, np.zeros((m, COLUMNS), "float16")], {FLAG: True})
    return not result.findings and np.array_equal(
        result.outputs[2], a.astype(int) @ b.T.astype(int)
    )


def main() -> None:
    """Print the table."""
    print("| Stages | K | Blocks | Unmerged bytes | Ours | Registers | Spill | Right |")
    print("|" + " --- |" * 8)
    forms = [(stages, 4096, None) for stages in (2, 3, 4)]
    for stages, k, blocks in [*forms, (4, None, None), (4, 4096, SM_COUNT), (4, None, SM_COUNT)]:
        (kernel,) = plan(gemm(stages, 4096, 4096, k, blocks), ARCH, ptxas=True).kernels
        sizes = (int(size) for size in (kernel.unmerged_bytes, kernel.bytes))
        cells = (f"{size:,}{' (does not fit)' if size > kernel.limit else ''}" for size in sizes)
        form = stages, k or "at launch", "persistent" if blocks else "one for each tile"
        right = is_right(stages, k is None, blocks is not None)
        row = *form, *cells, kernel.registers, kernel.spilled_bytes, right
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
