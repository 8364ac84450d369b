"""What the pass adds for rare inputs, or for the pool's sake, costs the usual kernel nothing."""

import re

import pytest

from tvm_smem_merge import plan

from ..helpers.kit import ON, assert_is_as_stock, config, kernel, source

PIPELINED = """
    a: float32[64]
    for k in range({count}):
        a[tx] = A[k, tx]
        X[k, tx] = a[flip]
"""
DOT_PRODUCT = """
    a: float16[512]
    b: float16[64]{scope}
    total = T.alloc_local((1,), "float16")
    total[0] = T.float16(0)
    b[tx] = A[0, tx]
    for i in range(8):
        a[i * 64 + tx] = A[i, tx]
    for d in range(64):
        total[0] = T.max(total[0], a[tx // 8 * 64 + d] + b[d])
    X[0, tx] = total[0]
"""


@pytest.mark.parametrize("count", ["6", "n"])
def test_the_fall_back_for_misaligned_tensors_has_a_loop_of_its_own(count):
    func = kernel(PIPELINED.format(count=count))
    code = source(func, config(pipeline_stages=3))
    fast, slow = re.split(r"(?m)^  \} else \{$", code[code.index("  if (is_aligned") :])
    assert code.count("if (is_aligned") == 1
    assert "cp_async_legacy" in fast and "element" not in fast
    assert "cp_async_legacy" not in slow and "X_ptr" in slow
    assert plan(func, "sm_80", pipeline_stages=3).kernels[0].barriers == fast.count("__syncthreads")
    assert_is_as_stock(func, pipeline_stages=3)


def test_a_long_loop_is_not_unrolled():
    body = DOT_PRODUCT.format(scope=" dyn").replace("range(64)", "range(2048)")
    body = body.replace("[512]", "[2560]").replace("b[d]", "b[tx]")
    assert "#pragma unroll" not in source(kernel(body, dtype="float16"))


def test_no_prologue_divides_by_its_first_iteration():
    func = kernel(
        PIPELINED.format(count=6).replace("A[k, tx]", "A[T.if_then_else(k > 0, 7 // k, 0), tx]")
    )
    assert_is_as_stock(func, pipeline_stages=2)


@pytest.mark.parametrize(
    ("scope", "given", "is_unrolled"),
    [("", ON, False), (" dyn", ON, True), ("", config(optimize=True), True)],
)
def test_a_loop_is_unrolled_so_that_its_reads_are_fused(scope, given, is_unrolled):
    code = source(kernel(DOT_PRODUCT.format(scope=scope), dtype="float16"), given)
    assert bool(re.search(r"#pragma unroll\s+for \(int d = 0", code)) == is_unrolled


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        (
            "[needs pipeline-fill-reads-shared]",
            "ids[tx] = (tx + k) % 8\n"
            "            a[tx] = A[ids[0], tx]\n            X[k, tx] = a[flip]",
            "the fill of a reads ids",
        ),
        (
            "[needs pipeline-conditional-fill]",
            "if T.tvm_thread_invariant(A[k, 0] > 30.0):\n"
            "                a[tx] = A[k, tx]\n                X[k, tx] = a[flip]",
            "under a condition on A",
        ),
    ],
)
def test_a_loop_that_is_not_pipelined_is_told_the_real_cause(name, body, cause):
    func = kernel(f"""
        a: float32[64]
        ids: int32[64]
        for k in range(6):
            {body}
    """)
    assert_is_as_stock(func, pipeline_stages=2)
    assert cause in " ".join(str(plan(func, "sm_80", pipeline_stages=2)).split())


def test_an_index_made_from_another_scalar_does_not_stop_a_pipeline():
    func = kernel("""
        a: float32[64]
        tile: T.int32 = T.Cast("int32", A[0, 1]) % 4
        first: T.int32 = tile // 2 + tile % 2
        for k in range(4):
            a[tx] = A[first + k, tx]
            X[k, tx] = a[flip]
    """)
    assert "prefetched through 3 stages" in str(plan(func, "sm_80", pipeline_stages=3))
    assert_is_as_stock(func, pipeline_stages=3)
