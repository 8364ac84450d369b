"""A condition that the pass negates keeps its meaning when a float in it is NaN."""

import numpy as np
import pytest
import tvm

from tvm_smem_merge import check

from ..helpers.kit import config, script, under

A = np.arange(1, 513, dtype="float32").reshape(8, 64)
LOAD = "A[tx // 8, tx % 8 * 8 + i]"
READ_BACK = under("for i in range(8):", "X[i, tx] = a[i * 64 + tx]")


def output(body, **options):
    """Return what a kernel writes to X if its parameter f is NaN."""
    func = tvm.script.from_source(script(body).replace("n: T.int32", "f: T.float32"))
    result = check(func, "sm_80", [A, A * 0, np.nan], config(**options))
    assert not result.findings
    return result.outputs[1]


COPIES = {
    "a masked load": f"a[tx * 8 + i] = T.if_then_else(f < 0.5, 0.0, {LOAD})",
    "a selected load": f"a[tx * 8 + i] = T.Select(f >= 0.5, T.float32(0), {LOAD})",
    "a bound test": f"low = T.bind(f < 0.5)\na[tx * 8 + i] = T.if_then_else(low, 0.0, {LOAD})",
    "a test of several": f"a[tx * 8 + i] = T.if_then_else(f < 0.5 and tx < 99, 0.0, {LOAD})",
    "two arms that are joined": (
        f"if f < 0.5:\n    a[tx * 8 + i] = 0.0\nelse:\n    a[tx * 8 + i] = {LOAD}"
    ),
    "two arms that stay apart": (
        f"if f < 0.5:\n    b[i * 64 + tx] = A[7 - i, tx]\nelse:\n    a[tx * 8 + i] = {LOAD}"
    ),
}


@pytest.mark.parametrize("option", ["optimize", "direct_copies", "coalesce_copies"])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_in_the_second_arm_is_made(name, option):
    fill = under("for i in range(8):", COPIES[name])
    body = "\n".join(["a: float32[512]", "b: float32[512]", fill, READ_BACK])
    assert (output(body, **{option: True}) == A).all()


def test_an_operand_in_the_second_arm_is_staged():
    body = """
        a: float32[256]
        for k in range(2):
            for i in range(4):
                a[i * 64 + tx] = T.if_then_else(f < 0.5, 0.0, A[k * 4 + i, tx] * 2.0)
            for i in range(4):
                X[k * 4 + i, flip] = a[i * 64 + flip]
    """
    assert (output(body, direct_copies=True, pipeline_stages=2) == A * 2).all()


def test_the_second_arm_of_a_split_branch_runs():
    body = """
        a: float32[64]
        if f * T.Cast("float32", tx) < 8.0:
            X[1, tx] = 1.0
        else:
            a[tx] = A[0, tx]
            X[0, tx] = a[flip]
    """
    assert (output(body)[0] == A[0, ::-1]).all()


def test_the_threads_that_do_not_return_go_on():
    body = """
        a: float32[64]
        if f * T.Cast("float32", tx) < 8.0:
            T.thread_return()
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]
    """
    assert (output(body)[0] == A[0, ::-1]).all()
