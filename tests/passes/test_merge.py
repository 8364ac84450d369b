"""Whole builds under the flag."""

import re
from dataclasses import replace

import pytest
import tvm

from tvm_smem_merge import SharedMemoryLimitError, demo
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.planner import policy

from ..helpers.kit import (
    ON,
    STOCK,
    TWO_PHASES,
    config,
    kernel,
    needs,
    nvcc,
    offsets,
    pool_bytes,
    source,
)
from ..helpers.samples import SAMPLES


def tiles(*words):
    """Return a kernel whose float32 buffers are all live together."""
    lines = [f"t{i}: float32[{size}]" for i, size in enumerate(words)]
    for i, size in enumerate(words):
        lines += [f"for j in range({size // 64}):", f"    t{i}[j * 64 + tx] = A[j % 8, tx]"]
    total = " + ".join(f"t{i}[(n + tx) % {size}]" for i, size in enumerate(words))
    return kernel("\n".join([*lines, f"X[0, tx] = {total}"]))


@pytest.mark.parametrize("name", SAMPLES)
def test_pool_size(name):
    body, size = SAMPLES[name]
    assert pool_bytes(kernel(body)) == size


@needs("nvcc")
@pytest.mark.parametrize("name", ["straight", "a reduction's scratch", "vectors beside odd bytes"])
def test_ptxas_agrees(name, tmp_path):
    body, size = SAMPLES[name]
    assert f" {size} bytes smem" in nvcc(source(kernel(body)), tmp_path)


@needs("nvcc")
def test_ptxas_takes_the_demo_only_when_it_is_merged(tmp_path):
    assert " 32768 bytes smem" in nvcc(source(demo.gemm()), tmp_path)
    with pytest.raises(AssertionError, match="too much shared data"):
        nvcc(source(demo.gemm(), {}), tmp_path)


def test_buffers_keep_their_names():
    assert offsets(kernel(TWO_PHASES)) == {"a": 0, "b": 0}


def test_volatile_survives_and_does_not_spread():
    code = source(kernel(SAMPLES["a reduction's scratch"][0]))
    assert len(re.findall(r"\(\(volatile float\*\)\w+\)\[", code)) == 2
    assert "  a_ptr[((int)threadIdx.x)] =" in code


def test_fp8_takes_a_byte_where_the_target_has_it():
    func = kernel(
        """
        a: float8_e4m3fn[64]
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]
        """,
        dtype="float8_e4m3fn",
    )
    assert pool_bytes(func, target="sm_90") == 64
    assert "buf_shmem" in source(func, target="sm_90") and "buf_shmem" in source(func)


def test_an_explicit_alignment_is_kept():
    func = kernel("""
        a: float32[64]
        b = T.alloc_buffer((64,), "float32", scope="shared", align=1024)
        a[tx] = A[0, tx]
        b[tx] = A[1, tx]
        X[0, tx] = a[flip] + b[flip]
    """)
    assert offsets(func) == {"b": 0, "a": 256}
    assert "alignas(1024) uchar buf_shmem" in source(func)


def test_each_kernel_has_its_own_pool():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "float32")):
    with T.launch_thread("threadIdx.x", 64) as tx:
        a = T.alloc_buffer((64,), "float32", scope="shared")
        a[tx] = A[tx]
        A[tx] = a[63 - tx]
    with T.launch_thread("threadIdx.x", 32) as ty:
        b = T.alloc_buffer((32,), "float32", scope="shared")
        b[ty] = A[ty]
        A[ty] = b[31 - ty]
""")
    assert sorted(re.findall(r"uchar buf_shmem\w*\[(\d+)\]", source(func))) == ["128", "256"]


def test_other_scopes_keep_storage_rewrites_reuse():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,), "float32")):
    first = T.alloc_buffer((64,), "float32")
    second = T.alloc_buffer((64,), "float32")
    with T.launch_thread("threadIdx.x", 64) as t0:
        first[t0] = A[t0]
    with T.launch_thread("threadIdx.x", 64) as t1:
        A[t1] = first[63 - t1]
    with T.launch_thread("threadIdx.x", 64) as t2:
        second[t2] = A[t2]
    with T.launch_thread("threadIdx.x", 64) as t3:
        A[t3] = second[63 - t3]
""")
    assert "second" not in source(func, ON) + source(func, {})
    assert "second" in source(func, STOCK)


def test_a_size_that_varies_with_a_loop_is_taken_at_its_largest():
    func = kernel("""
        for k in range(4):
            a: float32[64 * k + 64] dyn
            for j in range(k + 1):
                a[j * 64 + tx] = A[j, tx]
            X[k, tx] = a[k * 64 + flip]
    """)
    assert pool_bytes(func) == 1024


@pytest.mark.parametrize(
    ("func", "scope", "is_dynamic"),
    [
        (tiles(6144, 6144), "auto", False),
        (tiles(6144, 6208), "auto", True),
        (tiles(64), "dynamic", True),
        (kernel(TWO_PHASES.replace("int32[64]", "int32[64] dyn")), "auto", True),
        (kernel(TWO_PHASES.replace("int32[64]", "int32[64] dyn")), "static", False),
    ],
    ids=range(5),
)
def test_scope(func, scope, is_dynamic):
    assert ("extern __shared__" in source(func, config(scope=scope))) == is_dynamic


def test_a_symbolic_pool_cannot_be_static():
    with pytest.raises(ValueError, match="'a' has a symbolic size"):
        source(kernel(TWO_PHASES.replace("float32[64]", "float32[n]")), config(scope="static"))


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("sm_75", {}, ["65,536", "sm_75"]),
        ("sm_90", {"limit_bytes": 70_000}, ["70,000", "limit_bytes"]),
        ("sm_90", {"scope": "static"}, ["49,152", "static"]),
        ("sm_50", {}, ["49,152", "pass the target's arch"]),
    ],
)
def test_a_pool_over_the_limit_is_explained(target, options, words):
    with pytest.raises(SharedMemoryLimitError) as error:
        source(tiles(8192, 16384), config(**options), target)
    for word in [*words, "main_kernel", "98,304", "t0", "32,768", "t1"]:
        assert word in str(error.value)


def test_a_pool_at_the_limit_fits():
    assert pool_bytes(tiles(8192, 8192), target="sm_75") == 65536


def test_a_plan_that_fails_its_check_gives_way_to_one_without_reuse(monkeypatch):
    plan = policy.plan
    monkeypatch.setattr(policy, "plan", lambda *given: replace(plan(*given), barriers=()))
    with pytest.warns(MergeWarning, match="no barrier separates 'a' from 'b'"):
        assert pool_bytes(kernel(TWO_PHASES)) == 512
