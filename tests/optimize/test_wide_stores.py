"""Results go out to neighbouring elements in vector stores, if the tensor is aligned."""

import re

import pytest

from tvm_smem_merge import MergeWarning, plan
from tvm_smem_merge.optimize.copies.instructions.cp_async import CpAsync
from tvm_smem_merge.optimize.steps import wide_stores

from ..helpers.kit import assert_is_as_stock, config, kernel, needs, nvcc, source

RESULTS = """
    a: {dtype}[64]
    flat = T.decl_buffer((512,), "{dtype}", data=X.data)
    c = T.alloc_local((4,), "{dtype}")
    a[tx] = A[0, tx]
    for i in range(4):
        c[i] = a[(flip + i) % 64]
    for i in {loop}(4):
        {store}
"""
PAIRS = "flat[i // 2 * 128 + tx * 2 + i % 2]"
TILE = """
    a: float32[32]
    c = T.alloc_buffer(({size},), "float32", scope="{scope}")
    a[tx] = A[0, tx]
    T.cuda.mma_fill_legacy(8, c.data, 0, dtype="float32")
    for i in range(8):
        c[{mine}] = a[(flip + i) % 32]
    T.cuda.mma_store_legacy(16, 16, X.access_ptr("w"), c.data, 0, 16, dtype="float32")
"""


def results(store, dtype="float32", loop="range"):
    return kernel(RESULTS.format(store=store, dtype=dtype, loop=loop), dtype=dtype)


def changes(func, target="sm_80"):
    return plan(func, target, coalesce_copies=True).kernels[0].other_changes


@pytest.mark.parametrize(
    ("store", "dtype", "loop", "width"),
    [
        (f"{PAIRS} = c[i]", "float32", "range", 8),
        (f"{PAIRS} = c[i] + A[1, i]", "float16", "T.unroll", 4),
        (f"if tx < n * 9:\n            {PAIRS} = c[3 - i]", "int32", "T.unroll", 8),
        ("flat[tx * 4 + i] = c[i]", "float32", "range", 16),
        ("flat[tx * 4 + i] = c[i]", "int8", "range", 4),
        ("flat[tx * 4 + i + 1] = c[i]", "float32", "range", 8),
    ],
)
def test_neighbouring_results_are_stored_together(store, dtype, loop, width):
    func = results(store, dtype, loop)
    assert changes(func) == (f"coalesce_copies: flat is stored {width} bytes at a time",)
    assert_is_as_stock(func, coalesce_copies=True)


@pytest.mark.parametrize(
    "store",
    [
        "flat[i * 64 + tx] = c[i]",
        "flat[tx * 5 + i] = c[i]",
        "flat[tx * 4 + i + n] = c[i]",
        f"if tx * 2 + i % 2 < n * 9:\n            {PAIRS} = c[i]",
    ],
)
def test_results_that_may_not_fill_an_aligned_vector_stay_apart(store):
    assert changes(results(store)) == ()


@pytest.mark.parametrize(
    "name, store",
    [
        ("[needs stores-inexact-index]", f"{PAIRS} = (c[i] * 1e9 + c[1]) - c[0] * 1e9"),
        ("[needs stores-inexact-index]", f'{PAIRS} = (c[i] - 200.0) * T.Cast("float32", i)'),
        ("[needs stores-inexact-index]", f"if i > 1:\n            {PAIRS} = c[4 % i]"),
        ("[reaches copy-reads-destination]", "flat[tx * 4 + i] = c[i] + flat[tx * 4]"),
        (
            "[needs stores-inexact-index]",
            f'{PAIRS} = c[i] * T.Cast("float32", T.Cast("int32", T.Cast("uint8", i * 100)))',
        ),
    ],
)
def test_stores_that_would_change_stay_apart(name, store):
    assert_is_as_stock(results(store), coalesce_copies=True)
    assert "are not joined" in changes(results(store))[0]


@pytest.mark.parametrize(
    "store", ["flat[tx * 4 + i] = c[i] + own[0]", "own[i] = c[i] + flat[tx * 4]"]
)
def test_no_store_passes_a_load_through_a_view_into_its_tensor(store):
    view = 'own = T.decl_buffer((4,), "float32", data=T.address_of(flat[tx * 4]))\n    a[tx] ='
    body = RESULTS.format(store=store, dtype="float32", loop="range").replace("a[tx] =", view)
    assert_is_as_stock(kernel(body), coalesce_copies=True)


def test_stores_are_joined_beside_a_pipeline():
    func = kernel("""
        a: float32[64]
        flat = T.decl_buffer((512,), "float32", data=X.data)
        c = T.alloc_local((2,), "float32")
        for k in range(n):
            row = T.bind(T.Cast("int32", A[7, k]) % 4)
            a[tx] = A[row + k, tx]
            for i in range(2):
                c[i] = a[(flip + i) % 64]
            for i in range(2):
                flat[k * 128 + tx * 2 + i] = c[i]
    """)
    options = {"coalesce_copies": True, "pipeline_stages": 2}
    assert {"gathered_ptr", "last_stage_ptr"} <= {
        *re.findall(r"\w+", source(func, config(**options)))
    }
    assert_is_as_stock(func, **options)


def test_each_joined_value_has_its_own_let():
    body = RESULTS.format(
        store="flat[tx * 4 + i] = T.Let(v * v, where={v: c[i] + 1.0})",
        dtype="float32",
        loop="range",
    )
    func = kernel(f"\n    v = T.float32(){body}")
    assert "gathered" in source(func, config(coalesce_copies=True))
    assert_is_as_stock(func, coalesce_copies=True)


def test_a_tile_with_a_stride_from_the_launch_is_stored_in_pairs():
    body = TILE.format(scope="local", size=8, mine="i").replace("0, 16, dtype", "0, n * 4, dtype")
    assert changes(kernel(body, threads=32)) == ("coalesce_copies: X is stored 8 bytes at a time",)


@pytest.mark.parametrize(
    ("scope", "size", "mine"), [("local", 8, "i"), ("warp", 256, "tx * 8 + i")]
)
def test_a_tile_of_an_mma_is_stored_in_pairs(scope, size, mine):
    func = kernel(TILE.format(scope=scope, size=size, mine=mine), threads=32)
    assert changes(func) == ("coalesce_copies: X is stored 8 bytes at a time",)
    assert_is_as_stock(func, coalesce_copies=True)


@needs("nvcc")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint16", "int64", "float64"])
def test_joined_stores_of_each_size_compile(dtype, tmp_path):
    code = source(results("flat[tx * 4 + i] = c[i]", dtype), config(coalesce_copies=True))
    assert "gathered" in code and nvcc(code, tmp_path)


def test_other_back_ends_keep_their_stores():
    assert changes(results(f"{PAIRS} = c[i]"), "opencl") == ()


def the_tensor_is_taken_to_be_aligned(patch):
    tested = CpAsync.is_aligned
    patch.setattr(CpAsync, "is_aligned", lambda own, pointer, _: tested(own, pointer, 4))


def any_two_stores_are_joined(patch):
    patch.setattr(wide_stores, "_groups", lambda _, __, each: [each[:2], each[2:]])


@pytest.mark.parametrize(
    ("fault", "store", "objection"),
    [
        (the_tensor_is_taken_to_be_aligned, f"{PAIRS} = c[i]", "no longer aligned"),
        (any_two_stores_are_joined, "flat[tx * 8 + i * 2] = c[i]", "is no longer written"),
    ],
)
def test_the_validator_drops_faulty_stores(fault, store, objection, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(MergeWarning, match=f"'wide_stores' failed its validation.*{objection}"):
        assert_is_as_stock(results(store), coalesce_copies=True)
