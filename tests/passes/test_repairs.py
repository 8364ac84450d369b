"""The faults of TVM's own pipelines and paddings are repaired, or refused by name."""

import contextlib
from functools import partial
from textwrap import indent

import numpy as np
import pytest
import tvm

from tvm_smem_merge import UnsafeKernelError, check, plan
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes import ordering

from ..fuzz.schedules import ScheduleTrial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers.kit import ASYNC_COPY, ON, kernel, needs, nvcc, source, under

A = np.random.default_rng(0).integers(1, 100, (8, 64)).astype("float32")
FILL, USE = "a[tx] = A[k, tx]", "X[k, tx] = a[63 - tx]"
FUNCTION = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8, 64), "float32"), X: T.Buffer((8, 64), "float32"), n: T.int32):
    for tx in T.thread_binding(64, "threadIdx.x"):
"""


def pipelined(statements, trips=8, in_blocks=True, **annotations):
    """Return a pipelined loop with the shared buffers ``a`` and ``b``."""
    annotations.setdefault("order", [*range(len(statements))])
    annotations = {f"software_pipeline_{key}": value for key, value in annotations.items()}
    lines = [f'{name} = T.sblock_alloc_buffer((64,), "float32", scope="shared")' for name in "ab"]
    lines += [under("with T.sblock():", each) if in_blocks else each for each in statements]
    body = under("with T.sblock():", "\n".join(lines))
    loop = under(f"for k in T.serial({trips}, annotations={annotations}):", body)
    return tvm.script.from_source(FUNCTION + indent(loop, " " * 8))


def is_right(func, expected, given, n=8):
    result = check(func, "sm_80", [A, np.zeros_like(A), n], given | ASYNC_COPY)
    return not result.findings and np.array_equal(result.outputs[1][:n], expected[:n])


@pytest.mark.parametrize("in_blocks", [True, False])
def test_a_buffer_that_threads_exchange_between_two_stages_gets_two_versions(in_blocks):
    chain = [FILL, "b[tx] = a[63 - tx]", "X[k, tx] = b[(tx + 32) % 64]"]
    func, expected = (
        pipelined(chain, stage=[0, 1, 2], in_blocks=in_blocks),
        np.roll(A[:, ::-1], 32, 1),
    )
    assert is_right(func, expected, ON) and not is_right(func, expected, {})


def test_one_whose_stages_use_different_parts_keeps_one_version():
    low = ["a[tx % 32] = A[k, tx % 32]", "X[k, tx] = a[31 - tx % 32]"]
    high = [each.replace("a[", "a[32 + ") for each in low]
    func = pipelined(low + high, stage=[0, 0, 1, 1])
    assert plan(func, "sm_80").kernels[0].bytes == 256


def test_a_wait_whose_count_varies_gets_a_constant_one():
    func = pipelined(
        [FILL, "b[tx] = a[63 - tx]", "X[k, tx] = b[tx]"], "n", stage=[0, 1, 3], async_stages=[0]
    )
    with pytest.raises(Exception, match="compile-time constants"):
        source(func, ASYNC_COPY)
    assert "wait_group" in source(func, ON | ASYNC_COPY) and is_right(func, A[:, ::-1], ON, 1)


@pytest.mark.parametrize("n", range(7))
@pytest.mark.parametrize("asynchronous", [{}, {"async_stages": [0]}])
def test_a_pipeline_is_right_at_every_length(n, asynchronous):
    assert is_right(pipelined([FILL, USE], "n", stage=[0, 3], **asynchronous), A[:, ::-1], ON, n)


FILLS = [FILL, "b[tx] = A[k, tx]"]
ONE_USE, TWO_USES = ["X[k, tx] = a[63 - tx] + b[63 - tx]"], [USE, "X[k, tx] += b[63 - tx]"]
COPIES_LAST = partial(
    pipelined, FILLS + ONE_USE, stage=[0, 0, 2], order=[1, 2, 0], async_stages=[0]
)
TWO_QUEUES = partial(pipelined, FILLS + TWO_USES, stage=[0, 1, 3, 3], async_stages=[0, 1])


@pytest.mark.parametrize("trips", [1, 2, 7, 8, "n"])
@pytest.mark.parametrize("make", [COPIES_LAST, TWO_QUEUES])
def test_no_wait_leaves_a_needed_copy_in_flight(make, trips):
    func = make(trips)
    assert is_right(func, 2 * A[:, ::-1], ON, 6 if trips == "n" else trips)


def test_a_loose_wait_is_tightened_no_more_than_it_must_be_and_is_reported():
    func = COPIES_LAST()
    assert not is_right(func, 2 * A[:, ::-1], {})
    loop = source(func, ON | ASYNC_COPY).partition("for (int k = 0")[2]
    assert loop.partition("wait_group_")[2].startswith("async_wait_group_1(")
    assert "copy still in flight" in str(plan(func, "sm_80", ASYNC_COPY))


def test_the_waits_of_a_sound_pipeline_are_left_alone():
    func = pipelined(FILLS + ONE_USE, stage=[0, 0, 3], async_stages=[0])
    assert plan(func, "sm_80", ASYNC_COPY).kernels[0].repairs == ()


def test_the_verifier_sees_a_loose_wait_and_the_last_resort_is_right(monkeypatch):
    monkeypatch.setattr(ordering, "_REPAIRS", ())
    func = COPIES_LAST()
    with pytest.warns(
        MergeWarning, match=r"is in flight\), so it has a barrier before every access\."
    ):
        assert is_right(func, 2 * A[:, ::-1], ON)


PADDED_ROWS = """
    tile: float32[288]
    {}
        tile[T.ramp(tx // 4 * 17 + tx % 4 * 4, 1, 4)] = A[tx // 16, T.ramp(tx % 16 * 4, 1, 4)]
    T.ptx.cp.async_.wait_all()
    sync()
    X[0, tx] = tile[tx // 16 * 17 + tx % 16]
"""


def test_a_misaligned_store_is_split():
    func = kernel(PADDED_ROWS.format("if n > 0:"))
    assert is_right(func, A, ON, n=1) and not is_right(func, A, {}, n=1)
    assert "16 bytes is misaligned" in str(plan(func, "sm_80"))


def test_so_is_one_to_a_loaded_row():
    row = 'T.Cast("int32", A[7, tx // 4]) % 16'
    func = kernel(PADDED_ROWS.format("if n > 0:").replace("tx // 4 * 17", f"{row} * 17"))
    assert plan(func, "sm_80").kernels[0].repairs


@needs("nvcc")
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "int8"])
def test_a_split_store_compiles(dtype, tmp_path):
    func = kernel(PADDED_ROWS.format("if n > 0:").replace("float32", dtype), dtype=dtype)
    assert plan(func, "sm_89").kernels[0].repairs
    nvcc(source(func, ON, "sm_89"), tmp_path, "-arch=sm_89")


def test_an_async_copy_under_a_test_of_its_alignment_is_not_refused():
    body = """
        s: float32[528]
        for k in range(2):
            if (k * 262 + n) % 4 == 0:
                with T.attr(0, "async_scope", 1):
                    s[T.ramp(k * 262 + n + tx * 4, 1, 4)] = A[0, T.ramp(tx % 16 * 4, 1, 4)]
        T.ptx.cp.async_.wait_all()
        X[0, tx] = s[tx * 8]
    """
    assert "cp.async" in source(kernel(body), ON | ASYNC_COPY)


def test_a_misaligned_async_copy_is_refused():
    func = kernel(PADDED_ROWS.format('with T.attr(0, "async_scope", 1):'))
    assert check(func, "sm_80", [A, A, 1], ASYNC_COPY).findings[0].kind == "misaligned"
    with pytest.raises(UnsafeKernelError, match="addresses in 'tile' that are multiples of 16"):
        source(func, ON | ASYNC_COPY)


def test_an_offset_that_the_author_knows_to_be_aligned_is_left_alone():
    body = PADDED_ROWS.replace("* 17", "* 16 + n").format("if n > 0:")
    assert plan(kernel(body), "sm_80").kernels[0].repairs == ()


def test_generated_schedules_are_right():
    faults = [ScheduleTrial(seed).fault() for seed in range(30)]
    assert set(faults) <= {"", CANNOT_LOWER} and faults.count(CANNOT_LOWER) <= 4


EXCHANGE = "s[tx] = A[0, tx]\nX[0, tx] = s[47 - tx]"
LOADED = 'T.Cast("int32", A[1, tx])'
LEAVES = "if tx >= 48:\n    T.thread_return()"
UNSPLIT = {
    "a pointer at a loaded index [needs split-pointer]": under(
        "if tx < 48:",
        f"p = T.bind(T.address_of(X[2, {LOADED}]))\n{EXCHANGE}\nT.cuda.atomic_add(p, 1.0)",
    ),
    "a view at a loaded index [needs split-view]": under(
        "if tx < 48:",
        f'v = T.decl_buffer((1,), "float32", data=T.address_of(X[2, {LOADED}]))\n'
        f"{EXCHANGE}\nv[0] = 1.0",
    ),
    "a barrier in a loop of loaded length [needs split-barrier]": "\n".join(
        [LEAVES, EXCHANGE, under('for k in range(T.Cast("int32", X[3, tx])):', "sync()")]
    ),
    "a return with another arm [needs split-return-form]": (
        f"{LEAVES}\nelse:\n    X[1, tx] = 2.0\n{EXCHANGE}"
    ),
    "a return in an inner branch [needs split-other-jump]": (
        f"if tx >= 40:\n    X[1, tx] = 2.0\n{indent(LEAVES, '    ')}\n{EXCHANGE}"
    ),
}


@pytest.mark.parametrize("name", UNSPLIT)
def test_control_flow_that_not_all_threads_can_run_is_not_split(name):
    with contextlib.suppress(UnsafeKernelError):
        assert not plan(kernel(f"s: float32[64]\n{UNSPLIT[name]}"), "sm_80").kernels[0].repairs
