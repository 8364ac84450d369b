"""The pass alone, with its whole expected output beside the input."""

from contextlib import nullcontext

import pytest
import tvm

from tvm_smem_merge import MergeSharedMemory, MergeWarning
from tvm_smem_merge.ir.sizes import declared_bytes

from ..helpers.kit import kernel


def function(body):
    return tvm.script.from_source(
        f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "float32"), n: T.int32):
    tx = T.launch_thread("threadIdx.x", 64){body}"""
    )


def assert_merges(before, after, **options):
    merged = MergeSharedMemory(**options)(tvm.IRModule({"main": function(before)}))["main"]
    assert merged.without_attr("tir.shared_memory_merged").script() == function(after).script()


POOL = 'buf_shmem = T.alloc_buffer(({},), "uint8", scope="{}", align=16)'


def test_buffers_become_pointers_and_reuse_brings_a_barrier():
    assert_merges(
        """
    a = T.alloc_buffer((64,), "float32", scope="shared")
    b = T.alloc_buffer((64,), "float16", scope="shared")
    a[tx] = A[tx]
    T.tvm_storage_sync("shared")
    A[tx] = a[63 - tx]
    b[tx] = T.float16(1)
    A[tx] = T.Cast("float32", b[tx])
    """,
        f"""
    {POOL.format(256, "shared")}
    a_ptr = T.decl_buffer((64,), "float32", data=T.address_of(buf_shmem[0]))
    a = T.decl_buffer((64,), "float32", data=a_ptr.data)
    b_ptr = T.decl_buffer((64,), "float16", data=T.address_of(buf_shmem[0]))
    b = T.decl_buffer((64,), "float16", data=b_ptr.data)
    a[tx] = A[tx]
    T.tvm_storage_sync("shared")
    A[tx] = a[63 - tx]
    T.tvm_storage_sync("shared")
    b[tx] = T.float16(1)
    A[tx] = T.Cast("float32", b[tx])
    """,
    )


def test_a_loop_gets_a_barrier_on_its_back_edge_and_dynamic_barriers_become_plain():
    assert_merges(
        """
    a = T.alloc_buffer((64,), "float32", scope="shared.dyn")
    b = T.alloc_buffer((64,), "float32", scope="shared.dyn")
    for i in range(n):
        a[tx] = A[tx]
        A[tx] = a[tx]
        T.tvm_storage_sync("shared.dyn")
        b[tx] = A[tx]
        A[tx] = b[tx]
    """,
        f"""
    {POOL.format(256, "shared.dyn")}
    a_ptr = T.decl_buffer((64,), "float32", data=T.address_of(buf_shmem[0]))
    a = T.decl_buffer((64,), "float32", data=a_ptr.data)
    b_ptr = T.decl_buffer((64,), "float32", data=T.address_of(buf_shmem[0]))
    b = T.decl_buffer((64,), "float32", data=b_ptr.data)
    for i in range(n):
        a[tx] = A[tx]
        A[tx] = a[tx]
        T.tvm_storage_sync("shared")
        b[tx] = A[tx]
        A[tx] = b[tx]
        T.tvm_storage_sync("shared")
    """,
    )


def test_symbolic_sizes_give_a_maximum():
    assert_merges(
        """
    a = T.alloc_buffer((n,), "float32", scope="shared.dyn")
    b = T.alloc_buffer((64,), "float32", scope="shared.dyn")
    a[tx] = A[tx]
    T.tvm_storage_sync("shared")
    b[tx] = A[tx]
    """,
        f"""
    {POOL.format("T.max(n, 64) * 4", "shared.dyn")}
    a_ptr = T.decl_buffer((n,), "float32", data=T.address_of(buf_shmem[0]))
    a = T.decl_buffer((n,), "float32", data=a_ptr.data)
    b_ptr = T.decl_buffer((64,), "float32", data=T.address_of(buf_shmem[0]))
    b = T.decl_buffer((64,), "float32", data=b_ptr.data)
    a[tx] = A[tx]
    T.tvm_storage_sync("shared")
    b[tx] = A[tx]
    """,
    )


@pytest.mark.parametrize(
    "last_use",
    [
        "if a[0] > 0:\n        A[tx] = 1",
        "for i in range(a[0]):\n        A[tx] = 1",
        "while a[0] > tx:\n        A[tx] = 1",
        'A[tx] = T.Cast("float32", T.call_extern("int32", "peek", hidden))',
    ],
)
def test_a_use_may_stand_anywhere(last_use):
    hide = 'hidden = T.bind(T.reinterpret("uint64", a.data))' if "hidden" in last_use else ""
    before = f"""
    a = T.alloc_buffer((64,), "int32", scope="shared")
    b = T.alloc_buffer((64,), "int32", scope="shared")
    {hide}
    a[tx] = n
    b[tx] = n
    {last_use}
    """
    with pytest.warns(MergeWarning, match="shares no bytes") if hide else nullcontext():
        merged = MergeSharedMemory()(tvm.IRModule({"main": function(before)}))
    assert declared_bytes(merged["main"].body) == 512


def test_a_kernel_without_shared_memory_is_unchanged():
    assert_merges("\n    A[tx] = 1.0", "\n    A[tx] = 1.0")


def test_unlowered_tir_is_refused():
    blocks = kernel("""
        with T.sblock("copy"):
            X[0, tx] = A[0, tx]
    """)
    with pytest.raises(ValueError, match="needs lowered TIR"):
        MergeSharedMemory()(tvm.IRModule({"main": blocks}))
