"""Strips, the narrow type and a wait after the loop save bytes, and change no bit of a result."""

import numpy as np
import pytest
import tvm

from benchmarks import gemm
from benchmarks.tilings import Tiling
from tvm_smem_merge import SharedMemoryLimitError, check, plan
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.optimize import layout
from tvm_smem_merge.optimize.steps.remedies import narrowing, strips

from ..fuzz.epilogues import EpilogueTrial
from ..fuzz.tight import Tight
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers import tint
from ..helpers.fitting import assert_is_right_or_refused, fitted
from ..helpers.kit import (
    ON,
    assert_is_as_stock,
    config,
    kernel,
    needs,
    nvcc,
    pool_bytes,
    source,
    tirx_kernel,
    under,
)

TARGETS = ["sm_80", "gfx942", "opencl", "metal", "webgpu"]
FILL, COPY = "c[i * 64 + tx] = acc[i]", "X[i, tx] = c[i * 64 + flip]"


def staged(fill=FILL, copy=COPY, between="", loop="range(8)", around="", make=kernel):
    """Return a kernel that sends eight accumulators out through a tile of 2,048 bytes."""
    head = 'c: float32[512]\nacc = T.alloc_local((8,), "float32")\n'
    head += 't = T.alloc_local((2,), "float32")\nt[0] = 0.0\nt[1] = 0.0\n'
    head += under("for i in range(8):", "acc[i] = A[i, tx]")
    parts = under("for i in range(8):", fill), between, "sync()", under(f"for i in {loop}:", copy)
    body = "\n".join(filter(None, parts))
    body = under(around, f"sync()\n{body}") if around else body
    return make(f"{head}\n{body}")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [2, 8])
def test_a_staged_result_goes_out_in_as_few_strips_as_fit(count, target):
    planned, (reason,) = fitted(staged(), 2048 // count, target)
    assert planned.bytes == 2048 // count and f"in {count} strips" in reason
    assert [part.kind for part in planned.buffers[0].layout] == ["strips"]
    assert_is_as_stock(staged(), target, fit=True, limit_bytes=2048 // count)


IN_STRIPS = {
    "an elementwise epilogue": staged(copy="X[i, tx] = T.max(c[i * 64 + flip] - X[i, tx], 0.0)"),
    "a ragged edge": staged(copy=under("if i * 64 + tx < n * 99:", COPY)),
    "a ragged loop": staged(loop="range(T.min(n + 2, 8))"),
    "a running sum": staged(copy="t[0] = t[0] * 0.5 + c[i * 64 + flip]\nX[i, tx] = t[0]"),
    "an element written twice": staged(copy="X[i % 3, tx] = c[i * 64 + flip]"),
    "a bound value": staged(copy="v = T.bind(c[i * 64 + flip])\nX[i, tx] = v * v"),
    "unrolled scalars": staged(
        copy="at: T.int32 = i * 64 + flip\nv: T.float32 = c[at]\nX[i, tx] = v", loop="T.unroll(8)"
    ),
    "scalars that TVM lays together": staged(
        copy="v: T.float32 = c[i * 64 + flip]\nw: T.float32 = v * 2.0\nX[i, tx] = w"
    ),
    "a guarded read past the end": staged(
        copy="X[i, tx] = T.if_then_else(i < 7, c[i * 64 + 64 + tx], 0.0)"
    ),
    "a fill in another order": staged(fill="c[(i * 3 % 8) * 64 + tx] = acc[i]"),
    "a row for each thread": staged(fill="c[tx * 8 + i] = acc[i]"),
    "a persistent block": staged(fill=f"{FILL} + k", around="for k in range(n):"),
    "TIRx, which gets the barrier between strips": staged(make=tirx_kernel),
}


@pytest.mark.parametrize("name", IN_STRIPS)
def test_strips_keep_the_result(name):
    assert_is_as_stock(IN_STRIPS[name], fit=True, limit_bytes=512)


def test_a_scalar_that_a_loop_carries_keeps_one_local():
    carried = (
        "v: T.float32 = 1.0\nfor j in range(2):\n    v = v * 2.0\n    t[1] = t[1] + v\nX[i, tx] = v"
    )
    func = staged(copy=f"{carried} + t[1] + c[i * 64 + flip]")
    assert_is_as_stock(func, fit=True, limit_bytes=512)


NOT_IN_STRIPS = {
    "[needs strips-order]": staged(copy="X[i % 3, tx] = c[(7 - i) * 64 + (tx + i * 9) % 64]"),
    "[needs strips-straddled]": staged(copy=f"{COPY} + c[511 - i * 64]"),
    "an index that an earlier statement of the fill assigns": staged(
        fill=under(
            "if i < 4:",
            "t[0] = acc[i]\nrow: T.int32 = i * 64 + tx\nc[row] = t[0]\nc[511 - row] = acc[i + 4]",
        ),
        around="if n == 3:",
    ),
    "a strided vector that straddles strips in some threads": staged(
        copy="X[tx // 32, T.ramp(tx % 32 * 2, 1, 2)] = c[T.ramp(tx * 4 + 100, 8, 2)]",
        loop="range(1)",
        around="if n == 3:",
    ),
    "[needs strips-loop-carried]": staged(
        fill=under("if k == 0:", FILL), around="for k in range(2):"
    ),
    "[needs strips-shared-local]": staged(
        fill=f"t[0] = t[0] + acc[i]\n{FILL}", copy=f"{COPY} + t[0]"
    ),
    "[needs strips-other-writes]": staged(
        fill=f"X[7 - i, tx] = 1.0\n{FILL}", copy=f"{COPY} + X[i, tx]"
    ),
    "[needs strips-other-work]": staged(between="sync()\nt[0] = t[0] + 1.0", copy=f"{COPY} + t[0]"),
    "[needs strips-call]": staged(
        fill="c[tx * 8 + i] = acc[i]",
        copy="X[i, tx] = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), c[tx * 8 + i], 0, 32, 32)",
    ),
    "[needs strips-binding]": staged(
        between="t[0] = 1.0\nlate = T.bind(t[0])", copy=f"{COPY} + late"
    ),
    "[needs strips-index]": staged(copy="X[i, tx] = c[(i + n) % 8 * 64 + flip]"),
    "[needs tensor-written]": staged(fill=f"{FILL} + X[7 - i, tx]"),
}


@pytest.mark.parametrize("name", NOT_IN_STRIPS)
def test_a_result_that_cannot_go_out_in_strips_stays_whole(name):
    assert_is_right_or_refused(NOT_IN_STRIPS[name], 256)


def test_there_are_no_strips_where_only_some_threads_come():
    """[needs strips-divergent]"""
    fill = under("for i in range(8):", "c[i * 64 + tx] = A[i, tx]")
    copy = under("for i in range(8):", "X[i, tx] = c[i * 64 + tx]")
    branch = under("if tx < 40:", f"{fill}\n{copy}")
    assert_is_right_or_refused(tirx_kernel(f"c: float32[512]\n{branch}"), 256)


@pytest.mark.parametrize("instruction", ["wmma", "mma"])
@pytest.mark.parametrize("tiles", [1, 2])
def test_a_tensor_core_gemm_comes_down_to_its_operands(instruction, tiles):
    tiling = Tiling(
        instruction=instruction, m=64, n=64, layout="plain", epilogue="tile", tiles=tiles
    )
    func, given = (
        gemm.gemm(tiling, size := tiling.small_problem()),
        config(fit=True, limit_bytes=12288),
    )
    arguments, expected = gemm.problem(tiling, size)
    assert pool_bytes(func) > 20000 and pool_bytes(func, given) == 10240
    result = check(func, "sm_80", arguments, given)
    assert not result.findings and np.array_equal(result.outputs[2], expected)


def test_a_warps_buffer_is_stored_by_all_lanes_together():
    """[reaches strips-lanes]"""
    func = kernel("""
        c: float32[512]
        held = T.alloc_buffer((512,), "float32", scope="warp")
        for j in range(2):
            T.cuda.mma_fill_legacy(8, held.data, j * 256, dtype="float32")
        for e in range(8):
            held[tx * 8 + e] = A[e, tx]
        for j in range(2):
            tile = T.meta_var(c.access_ptr("w", offset=j * 256))
            T.cuda.mma_store_legacy(16, 16, tile, held.data, j * 256, 16, dtype="float32")
        sync()
        for i in range(16):
            X[i % 8, tx] = X[i % 8, tx] + c[i * 32 + flip]
    """, threads=32)  # fmt: skip
    assert_is_as_stock(func, fit=True, limit_bytes=512)
    assert not fitted(func, 256)[0].fits


def widened(value='T.Cast("float32", A[i, tx])', wide="float32", dtype="float16", more=""):
    """Return a kernel with a tile of 128 elements, which it reads from both ends at once."""
    fill = under("for i in range(2):", f"a[i * 64 + tx] = {value}")
    use = f'X[0, tx] = T.Cast("{dtype}", (a[flip] - a[64 + tx]) / T.Cast("{wide}", 8))'
    use = use.replace(" / ", " // ") if "int" in wide else use
    return kernel("\n".join(filter(None, [f"a: {wide}[128]", fill, more, use])), dtype=dtype)


@pytest.mark.parametrize("target", TARGETS)
def test_a_widened_tile_is_kept_narrow(target):
    planned, (reason,) = fitted(widened(), 256, target)
    assert planned.bytes == 256 and "kept as float16 and widened to float32" in reason
    assert_is_as_stock(widened(), target, fit=True, limit_bytes=256)


def masked(fill):
    return widened(f'T.if_then_else(tx < n, T.Cast("float32", A[i, tx]), T.float32({fill}))')


@pytest.mark.parametrize(
    "func",
    [masked(0), masked(-0.0), masked(-1.5), widened('T.Cast("int32", A[i, tx])', "int32", "int8")],
)
def test_masks_and_integers_are_kept_narrow(func):
    assert_is_as_stock(func, fit=True, limit_bytes=256)


@needs("nvcc")
@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
def test_bfloat16_is_kept_narrow_however_tvm_widens_it(target, tmp_path):
    func = kernel("""
        a: float32[128]
        for i in range(2):
            a[i * 64 + tx] = T.if_then_else(tx < n * 9, T.Cast("float32", A[i, tx]), 0.0)
        X[0, tx] = T.Cast("bfloat16", a[flip] + a[64 + tx])
    """, dtype="bfloat16")  # fmt: skip
    assert_is_as_stock(func, target, fit=True, limit_bytes=256)
    nvcc(source(func, config(fit=True, limit_bytes=256), target), tmp_path, f"-arch={target}")


STAYS_WIDE = {
    "[needs narrow-constant]": masked(4099),
    "[needs narrow-mixed]": widened(more='sync()\na[tx] = T.Cast("float32", n * 1367)\nsync()'),
    "[needs narrow-other-use]": widened(
        more='view = T.decl_buffer((128,), "int32", data=a.data, scope="shared")\nsync()\n'
        'X[1, tx] = T.Cast("float16", view[flip] >> 20)'
    ),
    "[needs narrow-lanes]": widened(
        more='sync()\nX[1, tx] = T.Cast("float16", T.Shuffle([a[T.ramp(tx, 1, 5)]], [4]))'
    ),
    "[needs narrow-promoted]": widened('T.Cast("int32", A[i, tx] * A[2, tx])', "int32", "int8"),
    "an inverted byte": widened('T.Cast("int32", ~A[i, tx])', "int32", "uint8"),
    "four bytes in a word": widened(
        'T.reinterpret("int32", A[i, T.ramp(tx % 16 * 4, 1, 4)])', "int32", "int8"
    ),
    "[needs narrow-broadcast]": widened(
        'T.Cast("int32", A[i, tx])',
        "int32",
        "int8",
        'sync()\na[T.ramp(tx % 32 * 4, 1, 4)] = T.Broadcast(T.Cast("int32", A[2, tx % 32]), 4)',
    ),
}


@pytest.mark.parametrize("name", STAYS_WIDE)
def test_a_tile_that_cannot_be_narrow_stays_wide(name):
    assert_is_right_or_refused(STAYS_WIDE[name], 256)


@tint.needed
def test_the_remedies_give_valid_wgsl():
    given = config(fit=True, limit_bytes=256)
    assert tint.errors([source(func, given, "webgpu") for func in (staged(), widened())]) == [
        "",
        "",
    ]


RING = """
    ring: float32[128]
    out: int32[128]
    total = T.alloc_local((1,), "float32")
    total[0] = 0.0
    T.ptx.cp.async_.ca.shared.global_(T.address_of(ring[tx]), T.address_of(A[0, tx]), 4)
    T.ptx.cp.async_.commit_group()
    for k in range(n):
        T.ptx.cp.async_.wait_group(0)
        sync()
        slot = T.meta_var(T.address_of(ring[(k + 1) % 2 * 64 + tx]))
        T.ptx.cp.async_.ca.shared.global_(slot, T.address_of(A[k + 1, tx]), 4)
        T.ptx.cp.async_.commit_group()
        total[0] = total[0] + ring[k % 2 * 64 + flip]
    out[tx] = T.Cast("int32", total[0])
    out[64 + tx] = tx
    sync()
    X[0, tx] = T.Cast("float32", out[flip] * out[64 + tx])
"""


@pytest.mark.parametrize("make", [kernel, tirx_kernel])
def test_a_wait_after_the_loop_frees_a_ring(make):
    planned, (reason,) = fitted(make(RING), 512)
    assert planned.bytes == 512 < pool_bytes(make(RING)) and "waited for" in reason
    # Stock TVM is no reference here, as it gives the ring's bytes away with no wait.
    a = np.random.default_rng(0).integers(1, 100, (8, 64)).astype("float32")
    result = check(make(RING), "sm_80", [a, a * 0, 3], config(fit=True, limit_bytes=512))
    assert not result.findings and (result.outputs[1][0] == a[:3].sum(0) * np.arange(64)).all()


@pytest.mark.parametrize(
    ("func", "remedy"), [(staged(), "4 strips"), (widened(), "float16"), (kernel(RING), "waited")]
)
def test_without_fit_the_remedy_is_named(func, remedy):
    limit = 256 if remedy == "float16" else 512
    with pytest.raises(SharedMemoryLimitError, match=f"(?s)With fit=True.*{remedy}"):
        source(func, config(limit_bytes=limit))
    assert "optimal for these lifetimes" in str(plan(func, "sm_80"))
    assert source(func, config(fit=True)) == source(func, ON)


@pytest.mark.parametrize(("grid", "is_taken"), [(4096, True), (128, False)])
def test_optimize_takes_strips_if_they_put_more_blocks_on_an_sm(grid, is_taken):
    func = gemm.gemm(Tiling(instruction="wmma", epilogue="tile"), (grid, grid, 512))
    (planned,) = plan(func, "sm_86", config(optimize=True) | gemm.CONFIG).kernels
    reasons = [change.reason for change in planned.changes if change.made]
    assert any("strips, for 2 blocks on an SM instead of 1" in each for each in reasons) == is_taken


FAULTS = {
    "a strip runs everything": (strips, "_only_if", lambda _, body: [body]),
    "the strips overlap": (layout.Strips, "index", lambda _, __, index, ___: index % 32),
    "the strips do not shrink": (layout.Strips, "index", lambda _, __, index, ___: index),
    "a load is converted twice": (
        narrowing.Operation,
        "applied",
        lambda _, value: tvm.tirx.Cast("float32", tvm.tirx.Cast("int16", value)),
    ),
    "a constant is rounded": (
        narrowing,
        "_narrowed_constant",
        lambda *_: tvm.tirx.const(1, "float16"),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_validator_drops_a_faulty_remedy(name, monkeypatch):
    monkeypatch.setattr(*FAULTS[name])
    with pytest.warns(MergeWarning, match="failed its validation"):
        assert not fitted(staged() if "strip" in name else masked(-1.5), 256)[0].fits


@pytest.mark.parametrize("target", ["sm_80", "opencl"])
def test_generated_epilogues_are_right_under_a_tight_limit(target):
    trials = [Tight(EpilogueTrial(seed, target), 30) for seed in range(8)]
    assert {trial.fault() for trial in trials} - {CANNOT_LOWER} == {""}
    assert "strips" in set().union(*(trial.made for trial in trials))
