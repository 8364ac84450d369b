"""For the rarer refusals of the copies and of their analyses, a kernel that needs each.

As in ``../test_refusals.py``, each kernel is compared with stock TVM's build of it.
"""

import pytest
import tvm
from tvm import tirx

from tvm_smem_merge import MergeSharedMemory
from tvm_smem_merge.passes.lowering import as_target

from ...helpers.kit import assert_is_as_stock, kernel, tirx_kernel, within

COPIED = """
        a: float32[512]
        row = T.alloc_local((1,), "int32")
        row[0] = 0
        for i in range(8):
            a[i * 64 + tx] = 5.0
        sync()
        {}
        sync()
        for i in range(8):
            X[i, tx] = X[i, tx] + a[i * 64 + flip]
"""
COPIES = {
    # Two copies of one element would be in flight, and either might land last.
    "a signed index that wraps onto itself [needs index-wraps]": """
        for i in range(2):
            far = i * 1073741824
            a[far * 4 + tx] = A[i, tx]
    """,
    # There would be no points at which to evaluate the index.
    "a loop that does not run [needs point-count]": """
        count = 0
        for i in range(count):
            a[i * 64 + tx] = A[i, tx]
    """,
    # One of the two masks, or one of the two fills, would be lost.
    "a mask within a mask [needs copy-mask-varies]": """
        a[tx] = T.if_then_else(tx % 8 < n, T.if_then_else(tx < 40, A[0, tx], 6.0), 7.0)
    """,
}


@pytest.mark.parametrize("make", [kernel, tirx_kernel])
@pytest.mark.parametrize("name", COPIES)
def test_a_direct_copy_stays_right(name, make):
    assert_is_as_stock(make(within(COPIED, COPIES[name])), direct_copies=True)


STRIDED = {
    # Every thread stores the same values to the local, but some leave the loop sooner.
    "a local whose loop some threads leave early [needs remap-private-value]": """
        for k in range(3):
            if k > tx % 3:
                break
            row[0] = row[0] + 1
        for i in range(8):
            a[tx * 8 + i] = A[row[0], tx % 8 * 8 + i] + A[tx // 8, tx % 8 * 8 + i]
    """,
}


@pytest.mark.parametrize("make", [kernel, tirx_kernel])
@pytest.mark.parametrize("name", STRIDED)
def test_a_strided_copy_stays_right(name, make):
    assert_is_as_stock(make(within(COPIED, STRIDED[name])), coalesce_copies=True)


def test_doubles_are_not_cut_into_loads_of_words():
    """[needs copy-wide-elements]"""
    body = "a: float64[64]\na[tx] = A[0, tx]\nX[0, tx] = a[flip]"
    assert_is_as_stock(kernel(body, dtype="float64"), "gfx942", direct_copies=True)


def test_a_copy_outside_the_binding_of_a_thread_index_stays_right():
    """Run the pass before the build, which would otherwise move the binding above the copy.

    A wave has two rows of threads, and the second row's loads would land after the first's.

    [needs unbound-thread]
    """
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((32,), "float32"), X: T.Buffer((64,), "float32")):
    tx = T.launch_thread("threadIdx.x", 32)
    a = T.alloc_shared((64,), "float32")
    a[tx] = A[tx]
    with T.launch_thread("threadIdx.y", 2) as ty:
        X[ty * 32 + tx] = a[tx]
""")
    with as_target("gfx942"):
        merged = MergeSharedMemory(direct_copies=True)(tvm.IRModule({"main": func}))["main"]
    assert "global.load.lds" not in merged.script()


def test_no_view_is_used_outside_the_loop_that_declares_it():
    """Look at the pass alone, as a later pass of TVM's replaces the view with its buffer.

    [needs local-inner-view]
    """
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((128,), "float32"), X: T.Buffer((64,), "float32")):
    tx = T.launch_thread("threadIdx.x", 64)
    a = T.alloc_shared((128,), "float32")
    held = T.alloc_local((2,), "float32")
    for i in range(2):
        view = T.decl_buffer((128,), "float32", data=A.data)
        held[i] = view[i * 64 + tx]
    for i in range(2):
        a[i * 64 + tx] = held[i]
    X[tx] = a[tx] + a[64 + tx]
""")
    with as_target("sm_80"):
        merged = MergeSharedMemory(direct_copies=True)(tvm.IRModule({"main": func}))["main"]
    assert tirx.analysis.verify_well_formed(merged, assert_mode=False)
