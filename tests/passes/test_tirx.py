"""Kernels for the tirx pipeline, whose authors place their own barriers."""

import numpy as np
import pytest
import tvm

from tvm_smem_merge import check, plan
from tvm_smem_merge.passes.lowering import as_target

from ..helpers.kit import ON, OPTIONS, needs, nvcc
from ..helpers.tirx_pipeline import kernel, source

TWO_PHASES = """
a = T.alloc_buffer((128,), "float32", scope="shared")
b = T.alloc_buffer((128,), "float32", scope="shared")
a[tx] = A[0, tx]
T.cuda.cta_sync()
X[0, tx] = a[127 - tx]
b[tx] = A[1, tx]
T.cuda.cta_sync()
X[1, tx] = b[127 - tx]
"""
# Each hands buffer t to what is not followed, and gives the alignment that it must have.
HANDED_OVER = {
    "a load that is not waited for": (
        """
bar = T.shared_scalar("uint64")
if tx == 0:
    T.ptx.mbarrier.init.shared.b64(T.address_of(bar), T.uint32(1))
    T.ptx["cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"](
        t.data, A.data, T.uint32(512), T.address_of(bar)
    )
    T.ptx.mbarrier.arrive.expect_tx.shared.b64(T.address_of(bar), T.uint32(512))
""",
        128,
    ),
    "a descriptor that escapes": (
        """
descriptor: T.uint64
T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptor), t.data, 1, 64, 3)
X[2, tx] = T.Cast("float32", descriptor)""",
        1024,
    ),
    "cluster": (
        """
remote: T.uint64
T.ptx.mapa.u64(remote, t.ptr_to([0]), T.uint32(1))
X[2, tx] = T.Cast("float32", remote)""",
        128,
    ),
}


def test_the_authors_barriers_stay_and_ours_is_added():
    func, a = kernel(TWO_PHASES), np.arange(1024, dtype="float32").reshape(8, 128)
    body = source(func).rpartition("__global__")[2]
    assert "buf_shmem_ptr[512];" in body and "buf_shmem" not in source(func, {})
    assert (body.count("cta_sync()"), body.count("__syncthreads()")) == (2, 1)
    result = check(func, "sm_90", [a, np.zeros_like(a)], ON)
    assert not result.findings and (result.outputs[1][:2] == a[:2, ::-1]).all()


@pytest.mark.parametrize("sync", ["T.cuda.warp_sync()", "X[1, tx] = T.cuda.syncthreads_or(tx > 3)"])
def test_a_direct_copy_lands_before_any_kind_of_synchronisation(sync):
    func = kernel(f"""
a = T.alloc_buffer((128,), "float32", scope="shared")
a[tx] = A[0, tx]
{sync}
X[0, tx] = a[tx ^ 1]
""")
    body = source(func, {**ON, OPTIONS: {"direct_copies": True}}).rpartition("__global__")[2]
    assert "sync" in body.partition("wait_group_0")[2].replace("async", "")


def test_tile_copies_are_understood():
    func = kernel("""
a = T.alloc_buffer((4, 128), "float32", scope="shared")
b = T.alloc_buffer((4, 128), "float32", scope="shared")
Tx.cta.copy(a, A[0:4, :])
T.cuda.cta_sync()
Tx.cta.copy(X[0:4, :], a)
Tx.cta.copy(b, A[4:8, :])
T.cuda.cta_sync()
Tx.cta.copy(X[4:8, :], b)
""")
    code = source(func)
    assert "alignas(16) uchar buf_shmem_ptr[2048];" in code
    assert code.rpartition("__global__")[2].count("__syncthreads()") == 1


def test_the_authors_own_pool_is_left_alone():
    own = """
pool = T.SMEMPool()
p = pool.alloc((128,), "float32")
q = pool.alloc((128,), "float32", align=1024)
pool.commit()
p[tx] = A[2, tx]
q[tx] = A[3, tx]
T.cuda.cta_sync()
X[2, tx] = p[127 - tx] + q[127 - tx]
"""
    func = kernel(TWO_PHASES + own)
    ours, stock = (
        [line for line in source(func, config).splitlines() if "pool_buf" in line]
        for config in (ON, {})
    )
    assert ours == stock and len(ours) == 4
    # 512 bytes would do, but the author's pool comes after ours, and was aligned to 1,024.
    assert "buf_shmem_ptr[1024];" in source(func)
    assert "1,536 bytes laid out by hand are left alone" in str(plan(func, "sm_90a"))
    assert source(kernel(own)) == source(kernel(own), {})


@needs("nvcc")
@pytest.mark.parametrize("name", HANDED_OVER)
def test_a_buffer_that_is_handed_over_stays_live_and_aligned(name, tmp_path):
    use, alignment = HANDED_OVER[name]
    t = 't = T.alloc_buffer((128,), "float32", scope="shared", align=128)'
    func = kernel(TWO_PHASES + t + use)
    (reported,) = plan(func, "sm_90a").kernels
    buffers = {buffer.name: buffer for buffer in reported.buffers}
    assert buffers["a"].offset == buffers["b"].offset != buffers["t"].offset
    assert buffers["t"].pinned and buffers["t"].offset % alignment == 0
    code = source(func)
    assert f"alignas({alignment}) uchar buf_shmem_ptr" in code
    assert f"{reported.bytes} bytes smem" in nvcc(code, tmp_path, "-arch=sm_90a")


def test_no_barrier_is_added_among_named_barriers():
    func = kernel(f"""{TWO_PHASES}
t = T.alloc_buffer((128,), "float32", scope="shared")
if tx < 64:
    t[tx] = A[2, tx]
    T.ptx.bar.arrive(1, 128)
else:
    T.ptx.bar.sync(1, 128)
    X[2, tx] = t[127 - tx]""")
    a = np.arange(1024, dtype="float32").reshape(8, 128)
    result = check(func, "sm_90", [a, np.zeros_like(a)], ON)
    assert not result.findings and (result.outputs[1][2, 64:] == a[2, 63::-1]).all()
    assert plan(func, "sm_90a").kernels[0].bytes == 512


def test_a_module_that_has_been_through_lower_tirx_keeps_its_pipeline():
    func = kernel("""
a = T.alloc_buffer((4, 128), "float32", scope="shared")
Tx.cta.copy(a, A[0:4, :])
T.cuda.cta_sync()
Tx.cta.copy(X[0:4, :], a)""")
    with as_target("sm_90a"):
        mod = tvm.tirx.transform.LowerTIRx()(tvm.IRModule({"main": func}))
    assert plan(mod, "sm_90a").kernels[0].bytes == 2048


def test_a_loop_with_steps_locals_and_warp_indices_is_pipelined():
    func = kernel("""
warp = T.warp_id([4])
lane = T.lane_id([32])
a = T.alloc_buffer((256,), "float32", scope="shared")
tile = 0
while tile < 2:
    for k in range(0, 6, 2):
        for e in range(warp * 32 + lane, 256, 128):
            row = k + e // 128
            a[e] = A[row, e % 128]
        T.cuda.cta_sync()
        X[tile, tx] = X[tile, tx] + a[255 - tx]
        T.cuda.cta_sync()
    tile = tile + 1
""")
    a, given = np.arange(1024, dtype="float32").reshape(8, 128), {"pipeline_stages": 3}
    result = check(func, "sm_90", [a, np.zeros_like(a)], {**ON, OPTIONS: given})
    assert not result.findings and (result.outputs[1][:2] == a[1:6:2, ::-1].sum(0)).all()
    assert "prefetched" in str(plan(func, "sm_90", **given))
