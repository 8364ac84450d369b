"""A static pool on CUDA is cut into arrays wherever no buffer crosses."""

import re

import pytest

from tvm_smem_merge import plan

from ..helpers.kit import ON, assert_is_as_stock, config, kernel, needs, nvcc, source

TOGETHER_THEN_ALONE = """
    a: float32[64]
    b: float32[64]
    c: float32[{}]
    a[tx] = A[0, tx]
    b[tx] = A[1, tx]
    X[0, tx] = a[flip] + b[flip]
    for i in range({}):
        c[i * 64 + tx] = A[i, tx]
    X[1, tx] = c[flip]
"""


def arrays(code):
    return sorted(int(size) for size in re.findall(r"__shared__ .* buf_shmem\w*\[(\d+)\]", code))


@pytest.mark.parametrize("rows, sizes", [(1, [256, 256]), (2, [512])])
def test_arrays_end_where_no_buffer_crosses(rows, sizes):
    func = kernel(TOGETHER_THEN_ALONE.format(rows * 64, rows))
    assert arrays(source(func, ON)) == sizes
    assert_is_as_stock(func)


def test_a_dynamic_pool_is_one_array():
    code = source(kernel(TOGETHER_THEN_ALONE.format(64, 1)), config(scope="dynamic"))
    assert code.count("__shared__") == 1


@needs("nvcc")
def test_the_arrays_take_the_plans_bytes(tmp_path):
    func = kernel(TOGETHER_THEN_ALONE.format(64, 1))
    assert f"{plan(func, 'sm_80').kernels[0].bytes} bytes smem" in nvcc(source(func, ON), tmp_path)
