"""``fit`` brings a kernel within its limit, changes no other, and keeps every kernel right."""

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.relax.frontend.nn.llm import kv_cache

from benchmarks import library
from tvm_smem_merge import SharedMemoryLimitError, check, plan, tuning
from tvm_smem_merge.devices import BROWSER_BYTES

from ..fuzz.fills import FillTrial
from ..fuzz.schedules import ScheduleTrial
from ..fuzz.shapes import ShapeTrial
from ..fuzz.tight import Tight
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers import tint
from ..helpers.fitting import assert_is_right_or_refused, fitted
from ..helpers.kit import ON, assert_is_as_stock, config, kernel, pool_bytes, source, under, within

EARLY_FILL = """
        k: float32[64]
        v: float32[64]
        row = T.alloc_local((1,), "int32")
        row[0] = 1
        for i in range(3):
            k[tx] = A[i, tx]
            {}
            X[i + 3, tx] = v[flip]
"""
FILL, USE = "v[tx] = A[row[0], tx]", "X[i, tx] = k[flip]"


def early_fill(*lines):
    return kernel(within(EARLY_FILL, "\n            ".join(lines)))


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "opencl", "metal", "webgpu"])
def test_a_fill_moves_down_to_take_a_dead_buffers_bytes(target):
    func = early_fill(FILL, USE)
    planned, (reason,) = fitted(func, 256, target)
    assert planned.bytes == 256 and "just before its first use" in reason
    assert "saves the kernel 256 bytes; the cost model expects" in reason
    assert_is_as_stock(func, target, fit=True, limit_bytes=256)


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "opencl", "metal", "webgpu"])
def test_a_loop_that_fills_two_buffers_is_split(target):
    func = kernel("""
        k: float32[128]
        v: float32[128]
        row = T.alloc_local((1,), "int32")
        for j in range(2):
            row[0] = j + n
            if j < n - 2:
                k[j * 64 + tx] = A[row[0], tx]
                v[j * 64 + tx] = A[row[0] + 2, tx]
            else:
                k[j * 64 + tx] = 1.0
                v[j * 64 + tx] = 2.0
        X[0, tx] = k[flip] + k[flip + 64]
        X[1, tx] = v[flip] + v[flip + 64]
    """)
    assert pool_bytes(func, config(fit=True, limit_bytes=512), target) == 512
    assert_is_as_stock(func, target, fit=True, limit_bytes=512)


CANNOT_MOVE = {
    "its index changes": [FILL, "row[0] = row[0] + 1", USE],
    "its source changes [needs tensor-written]": ["v[tx] = X[i, tx]", USE],
    "it does other work": [
        "for j in range(2):\n                v[tx] = A[j, tx]\n                row[0] = row[0] + 1",
        'X[i, tx] = k[flip] + T.Cast("float32", row[0])',
    ],
    "it also writes global memory [needs sink-other-work]": [
        "for j in range(2):\n                v[tx] = A[j, tx]\n                X[7, tx] = A[i, tx]",
        "X[i, tx] = k[flip] + X[7, tx]",
    ],
    "it may be skipped [needs sink-jump]": [
        FILL,
        USE,
        "if i == n - 1:\n                continue",
    ],
}


@pytest.mark.parametrize("name", CANNOT_MOVE)
def test_a_fill_that_cannot_move_stays(name):
    func = early_fill(*CANNOT_MOVE[name])
    assert_is_right_or_refused(func, 256)


def in_a_loop_of(rounds, *lines):
    """Return the early fill inside a loop whose count of ``rounds`` is kept in a local."""
    body = under("for i in range(n):", "\n".join(lines))
    loop = under("while left[0] > 0:", f"left[0] = left[0] - 1\n{body}")
    buffers = 'k: float32[64]\nv: float32[64]\nleft = T.alloc_local((1,), "int32")'
    return kernel(f"{buffers}\nleft[0] = {rounds}\n{loop}")


@pytest.mark.parametrize("target", ["sm_80", "webgpu"])
def test_a_fill_moves_beside_a_barrier_in_a_loop_not_known_to_be_uniform(target):
    uses = "X[i, tx] = k[flip]", "X[i + 3, tx] = v[flip]", "sync()"
    func = in_a_loop_of("n", "k[tx] = A[i, tx]", "v[tx] = A[i + 1, tx]", "sync()", *uses)
    assert fitted(func, 256, target)[0].bytes == 256
    assert_is_as_stock(func, target, fit=True, limit_bytes=256)


@tint.needed
@pytest.mark.filterwarnings("ignore:these kernels take more than")
def test_tvms_attention_comes_to_fit_every_browser():
    """[reaches rows-stride]"""
    example, target = library.attention_prefill(), tvm.target.Target("webgpu")
    widths = library.HEAD_WIDTH, library.HEAD_WIDTH
    func = kv_cache._attention_prefill_ragged(1, library.HEADS, *widths, "float16", {}, target)
    given = config(fit=True, limit_bytes=BROWSER_BYTES)
    assert pool_bytes(func, given, "webgpu") <= BROWSER_BYTES < pool_bytes(func, ON, "webgpu")
    assert tint.errors([source(func, given, "webgpu")]) == [""]
    result = check(func, "webgpu", example.arguments, given)
    assert result.findings == []
    np.testing.assert_allclose(result.outputs[example.output], example.expected, atol=2e-3)


def test_a_fill_stays_where_only_some_threads_come():
    """[reaches unpad-no-padding]"""
    fills = "k[tx] = A[i, tx]", "v[tx] = A[i + 1, tx]"
    uses = "X[i, tx] = k[tx]", "X[3, tx] = v[tx]"
    assert_is_right_or_refused(in_a_loop_of("tx % 2", *fills, *uses), 256)


PADDED = """
        a: float32[576]
        b: float32[1088]
        for i in range(8):
            a[tx * 9 + i] = A[i, tx]
        for i in range(16):
            b[tx * 17 + i] = A[i % 8, tx] + 1.0
        for i in range(8):
            X[i, tx] = a[flip * 9 + i] + b[flip * 17 + i + 8] + b[flip * 17 + i]
"""


def test_only_as_much_padding_goes_as_has_to():
    func = kernel(PADDED)
    for limit, count in (6648, 0), (6396, 1), (6144, 2):
        planned, reasons = fitted(func, limit)
        assert planned.bytes == limit and len(reasons) == count
        assert_is_as_stock(func, fit=True, limit_bytes=limit)
    assert all(row.after == row.ideal_after for row in planned.traffic if row.buffer is not None)


def test_padding_that_is_used_stays():
    """[reaches sink-no-gain]"""
    func = kernel(PADDED + "        a[tx * 9 + 8] = 1.0\n        X[0, tx] = a[flip * 9 + 8]")
    assert_is_right_or_refused(func, 6144)


def test_a_kernel_that_fits_or_cannot_is_left_as_it_was():
    func = kernel(PADDED)
    assert source(func, config(fit=True)) == source(func, ON)
    planned, reasons = fitted(func, 6000)
    assert (planned.bytes, planned.fits, reasons) == (6648, False, [])


def test_optimize_turns_it_on_unless_it_is_off():
    func, given = early_fill(FILL, USE), {"optimize": True, "limit_bytes": 256}
    fits = [plan(func, "sm_80", **given, fit=fit).kernels[0].fits for fit in (None, False)]
    assert fits == [True, False]


def reversed_rows(name, width):
    a = te.placeholder((8, width), "float32", f"{name}_input")
    return [a, te.compute((8, width), lambda i, j: a[i, width - 1 - j] + 1.0, name)]


def pipeline(schedule, name, stages, is_asynchronous=False):
    """Have a block of a schedule copy through a tile of one row, in a pipeline of its own."""
    block = schedule.get_sblock(name)
    rows, columns = schedule.get_loops(block)
    grid, rows = schedule.split(rows, [1, None])
    tile = schedule.cache_read(block, 0, "shared")
    schedule.compute_at(tile, rows)
    schedule.bind(grid, "blockIdx.x")
    for loop in (columns, schedule.get_loops(tile)[-1]):
        schedule.bind(loop, "threadIdx.x")
    schedule.annotate(rows, "software_pipeline_stage", [0, stages - 1])
    schedule.annotate(rows, "software_pipeline_order", [0, 1])
    if is_asynchronous:
        schedule.annotate(rows, "software_pipeline_async_stages", [0])


def pipelined_copy(stages, is_asynchronous):
    """Return a function that copies through a tile of 256 bytes for each stage."""
    schedule = tvm.s_tir.Schedule(te.create_prim_func(reversed_rows("X", 64)))
    pipeline(schedule, "X", stages, is_asynchronous)
    return schedule.mod["main"]


def test_a_kernel_that_cannot_fit_does_not_stop_the_others_of_its_function():
    tensors = reversed_rows("narrow", 64) + reversed_rows("wide", 256)
    schedule = tvm.s_tir.Schedule(te.create_prim_func(tensors))
    for name in ("narrow", "wide"):
        pipeline(schedule, name, 4)
    kernels = plan(schedule.mod["main"], "sm_80", fit=True, limit_bytes=32).kernels
    assert sorted((each.bytes, each.fits) for each in kernels) == [(32, True), (4096, False)]


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("stages", [3, 2, 1])
def test_a_schedule_keeps_as_many_stages_as_fit(stages, is_asynchronous):
    func, limit = pipelined_copy(4, is_asynchronous), stages * 256
    given = config(fit=True, limit_bytes=limit) | {"tirx.use_async_copy": is_asynchronous}
    (planned,) = plan(func, "sm_80", given).kernels
    (change,) = (change for change in planned.changes if change.made)
    assert planned.bytes == limit and f"from 4 stages to {stages}, " in change.reason
    a = np.random.default_rng(0).random((8, 64), "float32")
    result = check(func, "sm_80", [a, a * 0], given)
    assert not result.findings and np.array_equal(result.outputs[1], a[:, ::-1] + 1)


def test_the_error_says_what_fit_would_reach():
    with pytest.raises(SharedMemoryLimitError, match=r"(?s)fit=True.*512 bytes.*4 stages to 2"):
        source(pipelined_copy(4, False), config(limit_bytes=600))
    with pytest.raises(SharedMemoryLimitError, match=r"(?s)fit=True.*256 bytes.*first use"):
        source(early_fill(FILL, USE), config(limit_bytes=256))


@pytest.mark.parametrize("fit", [None, True])
def test_the_error_says_how_near_fit_comes(fit):
    with pytest.raises(SharedMemoryLimitError, match=r"(?s)Even .*fit.* 6,144 bytes.*[Ss]hrink.*b"):
        source(kernel(PADDED), config(limit_bytes=6000, fit=fit))
    with pytest.raises(SharedMemoryLimitError, match=r"(?s)Even .*fit.* 32 bytes"):
        source(pipelined_copy(4, False), config(limit_bytes=20, fit=fit))


def test_a_plan_beside_a_buffer_that_cannot_be_analysed_is_not_called_optimal():
    escaping = 'T.call_extern("int32", "keep", k.data)'
    (planned,) = plan(early_fill(escaping, USE, FILL), "sm_80").kernels
    assert planned.bytes == planned.lower_bound and not planned.optimal
    assert "only while k must stay live" in str(plan(early_fill(escaping, USE, FILL), "sm_80"))


@pytest.mark.parametrize("fit", [False, True])
@pytest.mark.xdist_group("models")
def test_metaschedule_keeps_a_candidate_that_fit_can_save(fit):
    *_, fits_when_merged = tuning.postprocs(library.TARGET, limit_bytes=512, fit=fit)
    assert fits_when_merged.apply(tvm.s_tir.Schedule(pipelined_copy(4, False))) == fit


def test_packed_rows_of_a_fragment_stay_16_bytes_apart():
    func = kernel("""
        b: int8[256]
        right = T.alloc_buffer((16, 8), "int8", scope="wmma.matrix_b")
        for i in range(4):
            b[(i * 4 + tx // 8) * 16 + tx % 8] = A[i, tx]
        b[255 - tx % 8 - 8] = A[7, tx % 8]
        tile = T.meta_var(T.tvm_access_ptr(T.type_annotation("int8"), b.data, 0, 256, 1))
        T.tvm_load_matrix_sync(right.data, 32, 8, 16, 0, tile, 16, "row_major")
    """, threads=32, dtype="int8")  # fmt: skip
    assert not fitted(func, 128)[0].fits


@pytest.mark.parametrize(
    ("kind", "percent", "remedies"),
    [(ShapeTrial, 0, {"packed"}), (FillTrial, 0, {"first use"}), (ScheduleTrial, 30, {"stages"})],
)
def test_generated_kernels_are_right_under_a_tight_limit(kind, percent, remedies):
    trials = [Tight(kind(seed), percent) for seed in range(12)]
    assert {trial.fault() for trial in trials} - {CANNOT_LOWER} == {""}
    assert remedies <= set().union(*(trial.made for trial in trials))
