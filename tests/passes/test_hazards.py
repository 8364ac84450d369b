"""Under the flag no kernel races, whatever ThreadSync misses, and no barrier is added in vain."""

import re

import numpy as np
import pytest
import tvm

from tvm_smem_merge import UnsafeKernelError, check, plan
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes.lowering import lower

from ..fuzz.exchanges import ExchangeTrial
from ..fuzz.verdicts import CANNOT_LOWER, RACES, without_thread_sync
from ..helpers import oclgrind, tint
from ..helpers.breakages import no_hazards, no_verifiers
from ..helpers.kit import ON, config, kernel, needs, script, source, tirx_kernel

A = np.random.default_rng(0).integers(1, 100, (8, 64)).astype("float32")
ARGUMENTS = [A, np.zeros_like(A), 3]
TARGETS = ["sm_80", "gfx90a", "opencl", "metal", "webgpu"]


def two_rows(body):
    """Return a kernel of two rows of 64 threads."""
    launch = '    ty = T.launch_thread("threadIdx.y", 2)\n    tx ='
    return tvm.script.from_source(script(body).replace("    tx =", launch, 1))


def made(body):
    return two_rows(body) if "ty" in body else kernel(body)


def in_turn(func):
    """Return the output of running each statement for all threads in turn, with the flag off."""
    with without_thread_sync():
        return check(func, "sm_80", ARGUMENTS, {"tirx.disable_storage_rewrite": True}).outputs[1]


def assert_right(func, target="sm_80"):
    result = check(func, target, ARGUMENTS, ON)
    assert result.findings == [] and np.array_equal(result.outputs[1], in_turn(func))


# Each kernel, and the reasons for the barriers that it lacks.
HAZARDS = {
    "one row writes for all": (
        "s: float32[64]\nif ty == 0:\n    s[tx] = A[7, tx]\nX[ty, tx] = s[tx]",
        ["read-after-write"],
    ),
    "two threads write in turn": (
        "s: float32[64]\ns[tx] = 0.0\nif tx < 50:\n    s[flip] = A[0, tx]\nX[0, tx] = s[flip]",
        ["write-after-write"],
    ),
    "a store races with itself in a loop": (
        "s: float32[64]\nfor k in range(n):\n    s[(tx + k) % 64] = A[k, tx]\nX[0, tx] = s[flip]",
        ["write-after-write"],
    ),
    "only one arm has a barrier": (
        """
        s: float32[64]
        s[tx] = A[0, tx]
        if T.tvm_thread_invariant(n > 6):
            sync()
            X[0, tx] = s[flip] + 1.0
        else:
            X[0, tx] = s[flip]
        """,
        ["read-after-write"],
    ),
    "the loop with the barrier may not run": (
        """
        s: float32[64]
        s[tx] = A[0, tx]
        for k in range(n - 3):
            sync()
        X[0, tx] = s[flip]
        """,
        ["read-after-write"],
    ),
    "the back edge of a while": (
        """
        s: float32[64]
        k = T.alloc_buffer((1,), "int32", scope="local")
        k[0] = 0
        while T.tvm_thread_invariant(k[0] < n):
            s[tx] = A[k[0], tx]
            X[k[0], tx] = s[flip]
            k[0] = k[0] + 1
        """,
        ["write-after-read"],
    ),
    "a load in a condition": (
        "s: float32[64]\ns[tx] = A[0, tx]\nif s[flip] > 50.0:\n    X[0, tx] = 1.0",
        ["read-after-write"],
    ),
    "a load in an extent": (
        """
        s: int32[64]
        s[tx] = T.Cast("int32", A[0, tx]) % 8
        for k in range(s[flip]):
            X[k, tx] = 1.0
        """,
        ["read-after-write"],
    ),
    "an exchange under a condition on a parameter": (
        "s: float32[64]\nif n > 2:\n    s[tx] = A[0, tx]\n    X[0, tx] = s[flip]",
        ["read-after-write"],
    ),
    "an exchange in a loop whose length is loaded": (
        """
        s: float32[64]
        if n > 2:
            for k in range(T.Cast("int32", A[0, 0]) % 3 + 2):
                s[tx] = A[k, tx]
                X[k, tx] = s[flip]
        """,
        ["read-after-write", "write-after-read"],
    ),
    "an exchange under a condition on the thread": (
        "s: float32[64]\nif tx < 48:\n    s[tx] = A[0, tx]\n    X[0, tx] = s[47 - tx]",
        ["read-after-write"],
    ),
    "such an exchange before some threads return": (
        """
        s: float32[64]
        if tx < 48:
            s[tx] = A[0, tx]
            X[0, tx] = s[47 - tx]
        if tx >= n * 10:
            T.thread_return()
        X[1, tx] = 1.0
        """,
        ["read-after-write"],
    ),
    "an exchange after some threads have returned": (
        """
        s: float32[64]
        if tx >= n * 16:
            X[7, tx] = 1.0
            T.thread_return()
        s[tx] = 0.0
        if A[0, tx] > 100.0:
            T.thread_return()
        s[47 - tx] = A[0, tx]
        X[0, tx] = s[tx]
        """,
        ["write-after-write"],
    ),
    "such an exchange in a loop whose length is loaded": (
        """
        s: float32[64]
        if tx < 48:
            for k in range(T.Cast("int32", A[0, 0]) % 3 + 8 // n):
                s[tx] = A[k, tx]
                X[k, tx] = s[47 - tx]
        """,
        ["read-after-write", "write-after-read"],
    ),
    "an exchange between the arms of a branch": (
        "s: float32[64]\nif tx < 32:\n    s[tx] = A[0, tx]\nelse:\n    X[0, tx] = s[flip]",
        ["read-after-write"],
    ),
    "a branch overwrites what its condition reads": (
        """
        s: float32[64]
        s[tx] = A[0, tx]
        if s[flip] > 50.0:
            old = T.bind(s[tx])
            s[tx] = old + 1.0
        X[0, tx] = s[tx]
        """,
        ["read-after-write", "write-after-read"],
    ),
}
# TVM emits a return for CUDA alone.
PORTABLE = [body for body, _ in HAZARDS.values() if "thread_return" not in body]
HISTOGRAM = """
    bins: int32[64]
    bins[tx] = 0
    T.cuda.atomic_add(T.address_of(bins[T.Cast("int32", A[0, tx]) % 64]), 1)
    T.cuda.atomic_add(T.address_of(bins[T.Cast("int32", A[1, tx]) % 64]), 1)
    X[0, tx] = T.Cast("float32", bins[tx])
"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_gets_its_barrier(name, target):
    body, reasons = HAZARDS[name]
    assert_right(made(body), target)
    (report,) = plan(made(body), target).kernels
    assert [barrier.reason for barrier in report.added_barriers] == reasons
    assert report.unordered == ()


@pytest.mark.parametrize("body", [HISTOGRAM, *(body for body, _ in HAZARDS.values())])
def test_each_races_without_the_analysis(body, monkeypatch):
    no_hazards(monkeypatch)
    no_verifiers(monkeypatch)
    assert {finding.kind for finding in check(made(body), "sm_80", ARGUMENTS, ON).findings} & {
        *RACES
    }


@pytest.mark.parametrize("body", [HISTOGRAM, *PORTABLE])
def test_the_verifier_sees_each_without_the_analysis(body, monkeypatch):
    no_hazards(monkeypatch)
    with pytest.warns(MergeWarning, match="two threads access .* with no barrier in between"):
        source(made(body))


def test_a_shuffle_of_a_uniform_value_is_uniform():
    body = """
        s: float32[64]
        for k in range(T.tvm_warp_shuffle(T.uint32(4294967295), n, 0, 32, 32)):
            s[tx] = 0.0
            s[flip] = A[k, tx]
            X[k, tx] = s[flip]
    """
    assert_right(kernel(body))


def test_two_atomics_need_no_barrier_between_them():
    assert_right(kernel(HISTOGRAM))
    assert source(kernel(HISTOGRAM)).count("__syncthreads") == 2


@tint.needed
def test_wgsl_accepts_the_barriers():
    funcs = [*map(made, PORTABLE)]
    funcs += [ExchangeTrial(seed, "webgpu").func for seed in range(30)]
    assert set(tint.errors([source(func, ON, "webgpu") for func in funcs])) == {""}


@needs("oclgrind-kernel")
@pytest.mark.parametrize("body", [body for body in PORTABLE if "ty" not in body])
def test_oclgrind_sees_no_race(body, tmp_path):
    arguments = dict(zip("AXn", ARGUMENTS, strict=True))
    outputs, complaints = oclgrind.run(source(kernel(body), ON, "opencl"), 64, arguments, tmp_path)
    assert (complaints, outputs["X"]) == ("", in_turn(kernel(body)).ravel().tolist())


# ThreadSync aborts on each of these, so every barrier would be ours.
ABORT = "t: float32[64]\nt[tx] = 1.0\nif t[tx] > 0.0:\n    X[7, tx] = 1.0\n"
NO_HAZARDS = {
    "a thread's own element": "s[tx] = A[0, tx]\ns[tx] = s[tx] + 1.0\nX[0, tx] = s[tx]",
    "one index in two spellings": "s[tx // 8 * 8 + (tx & 7)] = A[0, tx]\nX[0, tx] = s[tx]",
    "a shift by a parameter": "s[tx + n] = A[0, tx]\nX[0, tx] = s[tx + n]",
    "a shift by a loaded value": (
        'at = T.bind(T.Cast("int32", A[0, 0]) % 8)\ns[tx + at] = A[0, tx]\nX[0, tx] = s[tx + at]'
    ),
    "a column of a loop of any length": (
        "for k in range(n):\n    s[k % 2 * 64 + tx] = A[k, tx]\n    X[k, tx] = s[k % 2 * 64 + tx]"
    ),
    "two halves": "s[tx] = A[0, tx]\ns[64 + flip] = A[1, tx]\nX[0, tx] = s[tx] + s[64 + flip]",
    "a single thread": "if tx == 3:\n    s[0] = A[0, 0]\n    X[0, 0] = s[0]",
}


@pytest.mark.parametrize("name", NO_HAZARDS)
def test_accesses_of_one_thread_get_no_barrier(name):
    func = kernel(f"s: float32[128]\n{NO_HAZARDS[name]}\n{ABORT}")
    assert_right(func)
    assert "__syncthreads" not in source(func, config(pools={"s": "s", "t": "t"}))


def test_a_barrier_stays_outside_a_loop_and_serves_reuse_too():
    body = """
        s: float32[64]
        t: float32[64]
        u: float32[64]
        u[tx] = A[2, tx]
        X[7, tx] = u[tx]
        if n > 2:
            s[tx] = A[0, tx]
            for k in range(4):
                X[k, tx] = s[flip]
                t[tx] = X[k, tx]
                X[k, tx] = t[tx] + 1.0
    """
    assert_right(kernel(body))
    (report,) = plan(kernel(body), "sm_80").kernels
    (barrier,), ((first, _),) = report.added_barriers, report.loops
    assert barrier.step < first and report.bytes == 512


def test_a_needless_barrier_of_thread_syncs_is_taken_out_of_a_divergent_loop():
    body = """
        s: float32[256]
        for i in range((n * 50 - tx + 63) // 64):
            s[i * 64 + tx] = A[i, tx]
            s[i * 64 + tx] = s[i * 64 + (tx // 8 * 8 | tx & 7)] + 1.0
            X[i, tx] = s[i * 64 + tx]
    """
    (finding, *_) = check(kernel(body), "sm_80", ARGUMENTS, {}).findings
    assert finding.kind == "divergent-barrier"
    assert_right(kernel(body))


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"pipeline_stages": 2}])
def test_that_holds_under_the_options_and_beside_a_race_elsewhere(options):
    func = two_rows("""
        s: float32[128]
        t: float32[64]
        for k in range(1 + 3 * ty):
            s[ty * 64 + tx] = A[k, tx]
            X[ty * 2 + k, tx] = s[ty * 64 + tx]
        for i in range(tx % 3 + 1):
            t[tx ^ i] = 1.0
    """)
    stock, ours = (check(func, "sm_80", ARGUMENTS, given) for given in ({}, config(**options)))
    assert "divergent-barrier" in {finding.kind for finding in stock.findings}
    assert "divergent-barrier" not in {finding.kind for finding in ours.findings}


def test_one_that_is_needed_there_stays_and_its_hazard_is_listed():
    body = """
        s: float32[64]
        for i in range((n * 21 - tx + 64) // 64):
            s[tx] = A[i, tx]
            X[i, tx] = s[flip]
    """
    assert_right(kernel(body))
    assert plan(kernel(body), "sm_80").kernels[0].unordered


def test_the_report_gives_both_accesses_of_each_barrier():
    body = (
        "a: float32[64]\nb: float32[64]\nif n > 2:\n    a[tx] = A[0, tx]\n    X[0, tx] = a[flip]\n"
    )
    text = str(plan(kernel(f"{body}b[tx] = A[1, tx]\nX[1, tx] = b[tx]"), "sm_80"))
    assert re.findall(r"barrier at step \d+: (.*)\n +(.*)\n +(.*)", text) == [
        (
            "a thread reads what another wrote to a",
            "first a write to a[threadIdx_x], at <str>:10",
            "then  a read of a[63 - threadIdx_x], at <str>:11",
        ),
        (
            "b reuses bytes of a",
            "first a read of a[63 - threadIdx_x], at <str>:11",
            "then  a write to b[threadIdx_x], at <str>:12",
        ),
    ]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s: float32[64]\ns[tx] = A[ty, tx]\nX[ty, tx] = s[flip]", "write-after-write"),
        (
            "s: float32[64]\ns[tx] = 1.0\nsync()\ns[tx] = s[flip]\nX[0, tx] = s[tx]",
            "write-after-read",
        ),
        (
            "s: float32[64]\nfor i in range(tx % 3 + 1):\n    s[tx ^ i] = 1.0\nX[0, tx] = s[tx]",
            "write-after-write",
        ),
    ],
)
def test_what_no_barrier_can_order_builds_as_in_stock_and_is_listed(body, reason):
    assert source(made(body)).count("__syncthreads") == source(made(body), {}).count(
        "__syncthreads"
    )
    report = plan(made(body), "sm_80")
    assert {hazard.reason for hazard in report.kernels[0].unordered} == {reason}
    assert "may race, with no place for a barrier" in str(report)


DIVERGENT_EXCHANGE = """
    swapped: float32[64]
    if n > 2:
        for i in range(tx % 3):
            swapped[tx] = A[i, tx]
            X[i, tx] = swapped[flip]
"""


@pytest.mark.parametrize("run", [source, lambda func: check(func, "sm_80", ARGUMENTS, ON)])
def test_an_exchange_that_neither_tvm_nor_a_barrier_can_order_is_refused(run):
    with pytest.raises(tvm.error.InternalError, match="Cannot insert syncs"):
        source(kernel(DIVERGENT_EXCHANGE), {})
    with pytest.raises(
        UnsafeKernelError, match=r"'swapped' \(written at <str>:10, then read at <str>:11"
    ):
        run(kernel(DIVERGENT_EXCHANGE))


def test_a_private_row_with_a_loaded_column_is_not_refused():
    body = """
        s: float32[256]
        if n > 2:
            for i in range(tx % 3):
                s[tx * 4 + T.Cast("int32", A[i, tx]) % 4] = A[i, tx]
                if s[tx * 4 + T.Cast("int32", A[i, tx]) % 4] > 50.0:
                    X[i, tx] = 1.0
    """
    assert_right(kernel(body))


@pytest.mark.parametrize("given", [{}, config(merge=False)])
def test_thread_sync_still_aborts_where_we_place_no_barriers(given):
    with pytest.raises(tvm.error.InternalError):
        source(kernel(HAZARDS["a load in a condition"][0]), given)


def test_a_function_that_cannot_have_a_pool_still_gets_its_barriers():
    body = """
        a: int4[64]
        if n > 2:
            a[tx] = T.Cast("int4", 1)
            X[0, tx] = T.Cast("float32", a[flip])
    """
    with pytest.warns(MergeWarning, match="is not merged"):
        lowered = lower(kernel(body), "gfx90a", ON)
    assert re.search(r"call_llvm_intrin.*\n.*tvm_storage_sync", lowered.script())


def test_in_tirx_the_author_places_the_barriers():
    func = tirx_kernel("s: float32[64]\ns[tx] = A[0, tx]\nX[0, tx] = s[flip]")
    assert "__syncthreads" not in source(func)
    assert plan(func, "sm_80").kernels[0].unordered == ()


@pytest.mark.parametrize("target", TARGETS)
def test_generated_exchanges_are_right(target):
    first = 40 * TARGETS.index(target)
    faults = [ExchangeTrial(seed, target).fault() for seed in range(first, first + 20)]
    assert set(faults) <= {"", CANNOT_LOWER} and faults.count(CANNOT_LOWER) <= 2


def test_generated_exchanges_race_without_the_analysis(monkeypatch):
    no_hazards(monkeypatch)
    no_verifiers(monkeypatch)
    assert sum(ExchangeTrial(seed).fault().startswith(RACES) for seed in range(10)) >= 5
