"""Each restructuring is made where it should be, and no kernel comes out wrong where it is not."""

import warnings
from itertools import islice

import pytest

from tvm_smem_merge import MergeWarning, plan

from ..fuzz.shapes import ShapeTrial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers import breakages
from ..helpers.kit import assert_is_as_stock, config, kernel, source, within

FORCED = {"optimize": True, "direct_copies": True, "pipeline_stages": 2}


@pytest.fixture(autouse=True)
def _whatever_the_model_thinks(monkeypatch):
    breakages.every_preparation_pays(monkeypatch)


def made(func, target="sm_80", **options):
    (planned,) = plan(func, target, **options).kernels
    return " ".join(change.reason for change in planned.changes if change.made)


SHORT_ROWS = """
        a: float32[32]
        b: float32[64]
        total = T.alloc_local((1,), "float32")
        total[0] = 0.0
        for k in range({count}):
            if tx < 32:
                a[tx] = A[tx // 4, k * 4 + tx % 4]
            total[0] = total[0] * 2.0 + a[flip % 32]
            {other}
        X[0, tx] = total[0]
"""
BATCHES = {
    "plain": (8, ""),
    # The last iterations would be lost.
    "a prime length [needs batch-no-divisor]": (7, ""),
    "a length from the launch [needs batch-loop-length]": ("n", ""),
    # The batch would drop the barriers that order these accesses.
    "an exchange": (8, "b[tx] = total[0]\n            total[0] = b[flip]"),
    "a global exchange [needs barrier-orders-memory]": (
        8,
        "\n            ".join(["X[1, tx] = total[0]", "sync()", "total[0] = X[1, flip]", "sync()"]),
    ),
}


@pytest.mark.parametrize("name", BATCHES)
def test_short_rows_are_fetched_in_batches(name):
    count, other = BATCHES[name]
    func = kernel(SHORT_ROWS.format(count=count, other=other))
    assert_is_as_stock(func, **FORCED)
    assert ("4 iterations at a time" in made(func, **FORCED)) == (name == "plain")


def test_short_rows_that_pass_through_a_local_are_fetched_in_batches():
    """dlight's tensor-core matmuls copy in this way."""
    func = kernel("""
        a: float32[32]
        held = T.alloc_local((1,), "float32")
        total = T.alloc_local((1,), "float32")
        total[0] = 0.0
        for k in range(8):
            if tx < 32:
                held[0] = A[tx // 4, k * 4 + tx % 4]
                a[tx] = held[0]
            total[0] = total[0] * 2.0 + a[flip % 32]
        X[0, tx] = total[0]
    """)
    assert_is_as_stock(func, **FORCED)
    assert "4 iterations at a time" in made(func, **FORCED)


TRANSPOSED = """
        a: float16[576]
        for i in range(8):
            a[tx * 9 + i] = A[i, tx]
        for i in range(8):
            X[i, tx] = a[{}]
"""


@pytest.mark.parametrize(
    "index, is_transposed", [("flip * 9 + i", True), ("(flip * 8 + i) // 8 * 9 % 567 + i", False)]
)
def test_a_tile_is_transposed_if_its_accesses_keep_to_rows(index, is_transposed):
    func = kernel(within(TRANSPOSED, index), dtype="float16")
    assert_is_as_stock(func, direct_copies=True)
    assert ("cp.async" in source(func, config(direct_copies=True))) == is_transposed


@pytest.mark.parametrize("dtype, lanes", [("uint8", 16), ("float16", 8)])
def test_a_wide_vector_does_not_become_strided(dtype, lanes):
    """[needs transpose-wide-vector]"""
    body = f"""
        a: {dtype}[1024]
        for i in range(16):
            a[tx * 16 + i] = A[i % 8, tx]
        sync()
        if tx < {64 // lanes}:
            X[0, T.ramp(tx * {lanes}, 1, {lanes})] = a[T.ramp(tx * 32, 1, {lanes})]
    """
    code = source(kernel(body, dtype=dtype), config(**FORCED))
    assert "*(uint4*)(a_ptr" in code


FRAGMENTS = """
        a: float16[256]
        b: float16[256]
        c: float16[256]
        left = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_a")
        right = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_b")
        sums = T.alloc_buffer((16, 16), "float16", scope="wmma.accumulator")
        half = T.meta_var(T.type_annotation("float16"))
        for i in range(8):
            a[i * 32 + tx] = T.Cast("float16", (i + tx) % 3 // 2)
        for i in range(8):
            b[tx % 16 * 16 + i * 2 + tx // 16] = A[i, tx]
        T.tvm_fill_fragment(sums.data, 16, 16, 16, 0, T.float32(0))
        from_a = T.meta_var(T.tvm_access_ptr(half, a.data, 0, 256, 1))
        from_b = T.meta_var(T.tvm_access_ptr(half, b.data, 0, 256, 1))
        T.tvm_load_matrix_sync(left.data, 16, 16, 16, 0, from_a, 16, "row_major")
        T.tvm_load_matrix_sync(right.data, 16, 16, 16, 0, from_b, 16, "col_major")
        T.tvm_mma_sync(sums.data, 0, left.data, 0, right.data, 0, sums.data, 0)
        {}
        to_c = T.meta_var(T.tvm_access_ptr(half, c.data, 0, 256, 2))
        T.tvm_store_matrix_sync(sums.data, 16, 16, 16, 0, to_c, 16, "row_major")
        for i in range(8):
            X[i, tx] = c[i * 32 + tx]
"""
SECOND_LOAD = """
        T.tvm_load_matrix_sync(right.data, 16, 16, 16, 0, from_a, 16, "col_major")
        T.tvm_mma_sync(sums.data, 0, left.data, 0, right.data, 0, sums.data, 0)
"""


@pytest.mark.parametrize("more, layout", [("", "row_major"), (SECOND_LOAD, "col_major")])
def test_fragments_are_loaded_to_match_unless_another_buffer_fills_them(more, layout):
    func = kernel(within(FRAGMENTS, more), threads=32, dtype="float16")
    assert_is_as_stock(func, direct_copies=True)
    code = source(func, config(direct_copies=True))
    assert f"matrix_b, 16, 16, 16, half, nvcuda::wmma::{layout}>" in code


CONVERTING = """
        a: int32[256]
        for k in range(4):
            for i in range(4):
                e = T.meta_var(i * 64 + tx)
                word = T.meta_var(A[k + e // 128, e % 128 // 2])
                a[e] = {}
            X[k, tx] = a[flip * 4] + a[flip * 4 + 3]
"""
CONVERSIONS = {
    "plain": ("word >> e % 2 * 4 & 15", True),
    "masked": ("T.if_then_else(e // 128 < n - 2, word >> e % 2 * 4 & 15, 7)", True),
    # The first point to read a word would not load it, though the second needs it.
    "a mask within a word [reaches operand-not-a-tile]": (
        "T.if_then_else(e % 2 == n - 2, word + 1, 7)",
        False,
    ),
    # The load in the condition would read what the other load's mask left out.
    "also in its condition [reaches operand-masks]": (
        "T.if_then_else(word > 50, word + 1, word - 1)",
        False,
    ),
}


@pytest.mark.parametrize("name", CONVERSIONS)
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_converting_copy_prefetches_its_operands(name, target):
    value, is_staged = CONVERSIONS[name]
    func = kernel(within(CONVERTING, value), dtype="int32")
    assert_is_as_stock(func, target, **FORCED)
    assert ("prefetched into A_staged" in made(func, target, **FORCED)) == is_staged


def test_a_conversion_stores_16_bytes_at_once():
    func = kernel(within(CONVERTING, CONVERSIONS["plain"][0]), dtype="int32")
    assert "*(int4*)(a_ptr + " in source(func, config(**FORCED))


def test_a_conversion_to_bool_builds():
    body = within(CONVERTING, 'T.Cast("bool", word)').replace("int32[", "bool[")
    func = kernel(
        body.replace("a[flip * 4] + a[flip * 4 + 3]", 'T.Cast("int32", a[flip])'), dtype="int32"
    )
    assert "cp.async" in source(func, config(**FORCED))


PADDED = """
        a: float32[576]
        for i in range(8):
            a[(i * 4 + tx // 16) * 18 + tx % 16] = A[i, tx]
        for i in range(8):
            X[i, tx] = a[tx % 32 * 18 + i + tx // 32 * 8]
"""


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_padding_gives_way_to_direct_loads(target):
    func = kernel(PADDED)
    assert_is_as_stock(func, target, direct_copies=True)
    changes = made(func, target, direct_copies=True)
    assert "rows of 64 bytes instead of 72" in changes and "global_load_lds" in changes


def test_fewer_stages_are_taken_where_more_do_not_fit():
    body = "a: float32[64]\nfor k in range(8):\n    a[tx] = A[k, tx]\n    X[k, tx] = a[flip]"
    with pytest.warns(MergeWarning, match="3 stages would exceed .* so 2 are used"):
        assert "through 2 stages" in made(kernel(body), pipeline_stages=3, limit_bytes=600)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MergeWarning)
        assert_is_as_stock(kernel(body), pipeline_stages=3, limit_bytes=600)


@pytest.mark.parametrize("target, first", [("sm_80", 0), ("sm_80", 20), ("gfx942", 40)])
def test_generated_shapes_are_right(target, first):
    faults = (ShapeTrial(seed, target).fault(**FORCED) for seed in range(first, first + 20))
    assert [*islice((fault for fault in faults if fault != CANNOT_LOWER), 15)] == [""] * 15
