"""Copies of unusual shapes and types keep their meaning, and build wherever stock TVM does."""

import re
import warnings

import pytest
import tvm

from benchmarks import amd
from tvm_smem_merge import plan
from tvm_smem_merge.passes.lowering import device_functions, lower

from ..helpers.kit import assert_is_as_stock, config, kernel, script, source, under

OPTIONS = [{"optimize": True}, {"direct_copies": True}, {"coalesce_copies": True}]


def changes(func, target="sm_80", **options):
    return plan(func, target, **options).kernels[0].changes


@pytest.mark.parametrize("options", OPTIONS)
def test_a_views_shape_does_not_bound_a_loop(options):
    body = """
        a: float32[512]
        columns = T.decl_buffer((64, 8), "float32", data=a.data, strides=(1, 64), scope="shared")
        for i in range(n + 5):
            columns[tx, i] = A[i, tx]
        sync()
        for i in range(8):
            X[i, tx] = a[i * 64 + flip]
    """
    assert_is_as_stock(kernel(body), **options)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("lanes", [2, 4, 6, 8])
def test_every_lane_of_a_vector_is_copied(lanes, dtype, options):
    body = f"""
        a: {dtype}[512]
        flat = T.decl_buffer((512,), "{dtype}", data=A.data)
        for v in T.vectorized({lanes}):
            a[tx * 8 + v] = T.if_then_else(n > 0, flat[tx * 8 + v], T.{dtype}(0))
        sync()
        for v in range({lanes}):
            X[v, tx] = a[flip * 8 + v]
    """
    assert_is_as_stock(kernel(body, dtype=dtype), **options)


@pytest.mark.parametrize(
    "value",
    [
        "T.if_then_else(t // 8 + 16 < 14, {load}, 0.0)",
        "T.if_then_else(t // 8 + 16 >= 14, 0.0, {load})",
        "T.if_then_else(t * 8 + i > 600, {load}, {reversed})",
        "T.if_then_else(n > 0, T.if_then_else(t > 70, {load}, {reversed}), 1.0)",
    ],
)
def test_a_mask_that_never_holds_gives_the_fill(value):
    """TVM does not see the range of a thread's number that is made of its warp and its lane."""
    loads = {"load": "A[t // 8, t % 8 * 8 + i]", "reversed": "A[7 - t // 8, 63 - t % 8 * 8 - i]"}
    func = tvm.script.from_source(f"""
@T.prim_func
def main(A: T.Buffer((8, 64), "float32"), X: T.Buffer((8, 64), "float32"), n: T.int32):
    T.device_entry()
    T.cta_id([1])
    warp = T.warp_id([2])
    lane = T.lane_id([32])
    t = T.meta_var(warp * 32 + lane)
    a = T.alloc_buffer((512,), "float32", scope="shared")
    for i in range(8):
        a[t * 8 + i] = {value.format(**loads)}
    T.tvm_storage_sync("shared")
    for i in range(8):
        X[i, t] = a[i * 64 + 63 - t]
""")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the validator warns of a change that it has to drop
        assert_is_as_stock(func, optimize=True)


LOAD = "A[tx // 8, tx % 8 * 8 + i]"
BIG = "T.float32(2**30)"


@pytest.mark.parametrize(
    ("first", "second", "value"),
    [
        (LOAD, "0.0", f"({LOAD} + {BIG}) - x"),
        (LOAD, LOAD, f"((x + {BIG}) - y) * {LOAD}"),
        (f"{LOAD} * 3.0", f"{LOAD} * 3.0", f"((x + {BIG}) - y) * {LOAD}"),
    ],
)
def test_equal_floats_do_not_cancel_once_their_bindings_are_inlined(first, second, value):
    statements = f"x = T.bind({first})\ny = T.bind({second})\na[tx * 8 + i] = {value}"
    fill = under("for i in range(8):", statements)
    func = kernel(f"a: float32[512]\n{fill}\nfor i in range(8):\n    X[i, tx] = a[i * 64 + flip]")
    assert any(each.made for each in changes(func, coalesce_copies=True))
    assert_is_as_stock(func, coalesce_copies=True)


def masked(condition, dtype="float32", mask_type="int8"):
    """Return a loop that fills a tile, with zeros where a condition on the array M fails."""
    body = f"""
        a: {dtype}[256]
        for k in range(2):
            for i in range(4):
                a[i * 64 + tx] = T.if_then_else({condition}, A[k * 4 + i, tx], T.{dtype}(0))
            for i in range(4):
                X[k * 4 + i, tx] = a[i * 64 + flip]
    """
    text = script(body, dtype=dtype).replace(
        "n: T.int32", f'n: T.int32, M: T.Buffer((2, 4), "{mask_type}")'
    )
    return tvm.script.from_source(text)


@pytest.mark.parametrize(
    ("condition", "mask_type"), [("M[0, i] + M[1, i]", "bool"), ('T.Cast("bool", M[0, i])', "int8")]
)
def test_the_predicate_of_an_async_copy_is_zero_or_one(condition, mask_type):
    code = source(masked(condition, mask_type=mask_type), config(direct_copies=True))
    calls = re.findall(r"(?m)^ +ptx_cp_async_legacy_pred.*", code)
    assert calls and all(call.rstrip(");").endswith("? 1 : 0") for call in calls)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_masked_copy_of_a_legalised_type_builds(dtype, target):
    func, given = masked("i < n", dtype), config(optimize=True, pipeline_stages=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* stages")
        assert (amd.assembly if target == "gfx942" else source)(func, given, target)


@pytest.mark.parametrize(
    "body",
    [
        """
        a: float8_e4m3fn[192]
        rows = T.decl_buffer((2, 192), "float8_e4m3fn", data=A.data)
        for k in range(2):
            for i, v in T.grid(n - 2, 3):
                row, e = T.meta_var(((i * 64 + tx) // 64, (i * 64 + tx) % 64 * 3 + v))
                one = T.meta_var(T.Cast("float8_e4m3fn", 1))
                a[row * 192 + e] = T.if_then_else(row + k < n, rows[row + k, e], one)
            for v in range(3):
                X[k * 3 + v, tx] = a[tx * 3 + v]
        """,
        """
        a: float8_e4m3fn[512]
        for i in range(8):
            a[i * 64 + tx] = A[i, tx]
        for i in range(8):
            if tx < n:
                X[tx // 8, tx % 8 * 8 + i] = a[flip * 8 + i]
            else:
                X[tx // 8, tx % 8 * 8 + i] = a[tx * 8 + i]
        """,
    ],
    ids=["the fill of a staged operand", "two arms that are joined"],
)
def test_a_conditional_that_the_pass_makes_of_fp8_builds(body):
    options = {"coalesce_copies": True, "pipeline_stages": 2}
    func = kernel(body, dtype="float8_e4m3fn")
    assert any(change.made for change in changes(func, **options))
    assert source(func, config(**options))


def test_seven_lanes_promise_no_alignment():
    body = """
        a: uint8[448]
        flat = T.decl_buffer((512,), "uint8", data=A.data)
        a[T.ramp(tx * 7, 1, 7)] = flat[T.ramp(tx * 7, 1, 7)]
        X[0, tx] = a[flip * 7]
    """
    func = kernel(body, dtype="uint8")
    (lowered,) = device_functions(lower(func, "gfx942", config(direct_copies=True))).values()
    assert "ptrmask" in lowered.script(), "the pointer is not tested"


@pytest.mark.parametrize("size", [320, 330, 350])
def test_a_loop_of_unknown_length_stays_within_its_stage(size):
    body = f"""
        a: float32[{size}]
        view = T.decl_buffer(({size},), "float32", data=a.data, scope="shared")
        for k in range(n):
            for i in range(n + 2):
                view[i * 64 + tx] = A[k + i, tx]
            sync()
            X[k, tx] = a[flip * 5]
            sync()
    """
    assert_is_as_stock(kernel(body), pipeline_stages=2)
    assert "cp.async" in source(kernel(body), config(pipeline_stages=2))


def test_a_vector_store_that_was_misaligned_may_be_remapped():
    body = """
        a: float32[516]
        flat = T.decl_buffer((512,), "float32", data=A.data)
        for i in range(4):
            a[T.ramp(tx * 8 + i * 2 + 1, 1, 2)] = flat[T.ramp(tx * 8 + i * 2, 1, 2)]
        X[0, tx] = a[flip * 8 + 1]
    """
    assert any(each.made for each in changes(kernel(body), coalesce_copies=True))


def test_a_condition_for_each_lane_builds():
    """TVM makes such a condition when it rounds a vector to fp8."""
    body = """
        a: float32[256]
        for i in range(4):
            a[i * 64 + tx] = T.Cast("float32", A[i, tx])
        for v in T.vectorized(4):
            X[tx // 16, tx % 16 * 4 + v] = T.Cast("float8_e4m3fn", a[flip * 4 + v])
    """
    assert lower(kernel(body, dtype="float8_e4m3fn"), "sm_80", config(optimize=True))


def test_a_gather_of_vectors_builds_for_metal():
    """[needs vector-elements]"""
    body = """
        a: int8[512]
        for i in range(2):
            for v in T.vectorized(4):
                a[(i * 64 + tx) * 4 + v] = A[tx % 2 * 4 + v, i * 32 + tx // 2]
        for v in T.vectorized(4):
            X[tx // 16, tx % 16 * 4 + v] = a[flip * 8 + v]
    """
    assert source(kernel(body, dtype="int8"), config(coalesce_copies=True), "metal")


STRIDED = "for i in range(8):\n    a[tx * 8 + i] = A[tx // 8, tx % 8 * 8 + i]"
USE = "sync()\nfor i in range(8):\n    X[i, tx] = a[i * 64 + flip]"
FLAG = "T.cuda.atomic_add(T.address_of(X[0, tx // 32]), T.float32({}))"
WAIT = under(f"while {FLAG.format(0)} == 0.0:", "T.evaluate(0)")


@pytest.mark.parametrize(
    ("steps", "is_moved"),
    [
        ([WAIT, STRIDED, USE], False),
        ([WAIT, "sync()", STRIDED, USE], True),
        ([STRIDED, FLAG.format(1), USE], False),
        ([STRIDED, USE, FLAG.format(1)], True),
    ],
)
def test_a_copy_moves_to_other_warps_only_if_a_barrier_parts_it_from_a_handover(steps, is_moved):
    func = kernel("\n".join(["a: float32[512]", *steps]))
    (change,) = (
        each for each in changes(func, coalesce_copies=True) if each.option == "coalesce_copies"
    )
    assert change.made == is_moved and (is_moved or "its own part" in change.reason)


def test_a_pipeline_stays_although_a_namesake_in_another_kernel_gets_ours():
    allocation = 'tile = T.sblock_alloc_buffer((64,), "float32", scope="shared")'
    stages = {"software_pipeline_stage": [0, 2], "software_pipeline_order": [0, 1]}

    def own_kernel(annotations, value):
        steps = f"tile[tx] = {value}", "X[k, tx] = tile[63 - tx]"
        blocks = "\n".join([allocation, *(under("with T.sblock():", step) for step in steps)])
        loop = under(
            f"for k in T.serial(8, annotations={annotations}):", under("with T.sblock():", blocks)
        )
        return under('for tx in T.thread_binding(64, "threadIdx.x"):', loop)

    kernels = own_kernel(stages, "T.exp(A[k, tx] + X[k, tx])"), own_kernel({}, "A[k, tx]")
    head = script("").partition("\n    bx")[0]
    func = tvm.script.from_source(under(head, "\n".join(kernels)))
    first, second = plan(func, "sm_80", pipeline_stages=2).kernels
    assert (first.bytes, second.bytes) == (3 * 256, 2 * 256)
