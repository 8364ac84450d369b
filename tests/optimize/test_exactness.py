"""Rewrites keep the meaning of values that wrap, are narrowed or are rounded, and of waits."""

import re

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tvm_smem_merge import MergeWarning, check, plan
from tvm_smem_merge.analysis import aliases, ranges
from tvm_smem_merge.analysis.accesses import AccessFinder
from tvm_smem_merge.optimize import invariance
from tvm_smem_merge.optimize.copies.chunks import ChunkProver
from tvm_smem_merge.planner.budget import Budget

from ..fuzz.values import ValueTrial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers.kit import ON, assert_is_as_stock, config, kernel, script, source, tirx_kernel

A = (np.arange(512).reshape(8, 64) * 37 % 1000 / 10).astype("float32")
TX = np.arange(64)
OPTIONS = [{}, {"optimize": True}, {"coalesce_copies": True, "pipeline_stages": 3}]


def output(func, options, n=3):
    result = check(func, "sm_80", [A, A * 0, n], config(**options))
    assert not result.findings
    return result.outputs[1]


# Each has the definition of a local, a condition on it, and that condition in numpy.
CONDITIONS = {
    "an unsigned product": (
        'T.Cast("uint32", tx + 3) * T.uint32(2246822519)',
        'T.Cast("int32", held >> T.uint32(28)) < 7',
        (TX + 3) * 2246822519 % 2**32 >> 28 < 7,
    ),
    "a signed product": (
        "(tx + 1) * 1664525000",
        "held >> 30 < 0",
        ((TX + 1) * 1664525000).astype("int32") < 0,
    ),
    "a narrowed integer": (
        'T.Cast("int8", tx * 5)',
        'T.Cast("int32", held) < 0',
        (TX * 5).astype("int8") < 0,
    ),
    "an unsigned difference": (
        'T.Cast("uint32", tx - 5)',
        "held < T.uint32(30)",
        (TX >= 5) & (TX < 35),
    ),
    "a difference that is cast later": (
        "tx - 5",
        'T.Cast("uint32", held) < T.uint32(30)',
        (TX >= 5) & (TX < 35),
    ),
    "a float": (
        'T.Cast("float32", tx * 4) * T.float32(0.25)',
        'T.Cast("int32", held) % 4 == 0',
        TX % 4 == 0,
    ),
}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", CONDITIONS)
def test_a_mask_from_a_local_keeps_its_value(name, options):
    value, condition, expected = CONDITIONS[name]
    func = kernel(f"""
        a: float32[64]
        for k in range(n):
            held = {value}
            if {condition}:
                a[tx] = A[k, tx]
            else:
                a[tx] = 0.0
            X[k, flip] = a[flip]
    """)
    assert (output(func, options)[:3] == np.where(expected, A[:3], 0)).all()


@pytest.mark.parametrize("name", CONDITIONS)
def test_the_flag_alone_keeps_a_local_beside_a_tile_primitive(name):
    value, condition, expected = CONDITIONS[name]
    func = tirx_kernel(f"""
        a: float32[64]
        T.tile.cta.copy(a, A[2, 0:64])
        T.cuda.cta_sync()
        held = {value}
        X[0, tx] = T.if_then_else({condition}, a[flip], T.float32(0))
    """)
    assert (output(func, {})[0] == np.where(expected, A[2, ::-1], 0)).all()


@pytest.mark.parametrize("held", ["T.bind({})", "{}"], ids=["a binding", "a local"])
def test_a_remapped_copy_still_rounds(held):
    func = kernel(f"""
        a: float32[512]
        for i in range(8):
            shifted = {held.format("A[tx // 8, tx % 8 * 8 + i] + T.float32(8388608)")}
            a[tx * 8 + i] = shifted - T.float32(8388608) + A[tx // 8, tx % 8 * 8 + i]
        for i in range(8):
            X[i, flip] = a[i * 64 + flip]
    """)
    assert "remapped" in str(plan(func, "sm_80", coalesce_copies=True))
    assert (output(func, {"coalesce_copies": True}) == np.rint(A) + A).all()


@pytest.mark.parametrize("header", ["for k in range(tx // 32 + 1):", "if tx < n:", "if n > 0:"])
def test_an_unrolled_loop_gets_no_barrier_where_none_may_go(header):
    func = kernel(f"""
        a: float32[128]
        {header}
            for i in T.unroll(2):
                if i * 64 + tx < 64:
                    a[i * 64 + tx] = A[0, tx]
            X[0, tx] = a[tx]
    """)
    assert_is_as_stock(func, optimize=True)


def test_an_unrolled_hash_is_still_folded():
    func = kernel("""
        a: float32[256]
        for i in T.unroll(4):
            hashed = T.meta_var(T.Cast("uint32", i + 1) * T.uint32(2246822519) >> T.uint32(29))
            a[i * 64 + tx] = A[T.min(T.Cast("int32", hashed), 7), tx]
        X[0, tx] = a[flip] + a[flip + 64] + a[flip + 128] + a[flip + 192]
    """)
    assert_is_as_stock(func, optimize=True)


WAITS = {
    "an atomic": 'while T.call_extern("float32", "atomicAdd", X.ptr_to([7, k]), 0.0) == 0.0:\n'
    "            T.evaluate(0)",
    "a load": "while X[7, k] == 0.0:\n            T.evaluate(0)",
    "a fence [needs tensor-handed-over]": "T.cuda.thread_fence()",
    "a foreign function": 'T.call_extern("void", "wait_for_producer", k)',
}


@pytest.mark.parametrize("name", WAITS)
def test_no_prefetch_passes_what_may_wait_for_another_block(name):
    func = kernel(f"""
    a: float32[64]
    for k in range(n):
        {WAITS[name]}
        a[tx] = A[k, tx]
        X[k, tx] = a[flip]
    """)
    code = source(func, config(pipeline_stages=3))
    assert code.index("for (int k") < code.index("A_ptr[") and "wait_group_1" not in code


def test_a_fence_after_the_loop_does_not_stop_a_pipeline():
    func = kernel("""
        a: float32[64]
        for k in range(n):
            a[tx] = A[k, tx]
            X[k, tx] = a[flip]
        T.cuda.thread_fence()
    """)
    assert "wait_group_1" in source(func, config(pipeline_stages=3))


@pytest.mark.parametrize("pointer", ["T.address_of(A[0, 0])", "A.data"])
def test_a_source_may_be_written_through_a_pointer_that_the_host_binds(pointer):
    text = script("""
        flat = T.decl_buffer((512,), "float32", data=start)
        a: float32[64]
        for k in range(n):
            a[tx] = A[k, tx]
            X[k, tx] = a[flip]
            flat[k * 64 + 64 + tx] = T.Cast("float32", k)
    """).replace("    bx =", f"    start = T.bind({pointer})\n    bx =")
    result = output(tvm.script.from_source(text, {"T": T}), {"pipeline_stages": 3})
    assert (result[1:3] == [[0], [1]]).all()


@pytest.mark.parametrize("start", ['T.bind(T.Cast("int32", A[0, 0]) * 4)', "n * 4"])
def test_alignment_is_tested_where_stock_tvm_loads_single_elements(start):
    func = kernel(f"""
        a: float32[256]
        start = {start}
        for v in T.vectorized(4):
            a[tx * 4 + v] = A[0, start + tx * 4 + v]
        X[0, tx] = a[flip]
    """)
    assert "(float4*)(A_ptr" not in source(func, {})
    code = source(func, config(direct_copies=True))
    assert re.search(r"is_aligned_ptr\[0\] = [^;]*\(uint64_t\)\(A_ptr\)", code)
    assert re.search(r"if \(is_aligned_ptr\[0\] != 0\) {\s+\w*cp_async", code)


@pytest.mark.parametrize("options", [{"optimize": True}, {"pipeline_stages": 4}], ids=str)
def test_stages_beside_a_pool_laid_out_by_hand_stay_within_what_launches(options):
    func = tirx_kernel("""
        pool = T.SMEMPool()
        own = pool.alloc((12160,), "float32")
        pool.commit()
        a: float32[128]
        own[tx] = 1.0
        for k in range(n):
            for i in range(2):
                a[i * 64 + tx] = A[k + i, tx]
            T.cuda.cta_sync()
            X[k, tx] = a[flip * 2] + own[flip]
            T.cuda.cta_sync()
    """)
    assert_is_as_stock(func, **options)


def test_an_index_past_the_limit_gets_a_warning():
    """[reaches expansion-too-large copy-no-groups]"""
    rounds = (f"h{i + 1} = T.bind(h{i} ^ h{i} << T.uint32({i % 5 + 1}))" for i in range(10))
    func = kernel(f"""
        a: float32[256]
        for i in range(4):
            h0 = T.bind(T.Cast("uint32", A[0, tx]))
            {"; ".join(rounds)}
            a[tx * 4 + i] = A[T.Cast("int32", h10 & T.uint32(7)), tx // 4 * 4 + i]
        X[0, tx] = a[flip * 4]
    """)
    with pytest.warns(MergeWarning, match="more than 500 operations"):
        assert_is_as_stock(func, direct_copies=True)


def test_a_barrier_after_a_jump_says_nothing_of_the_code_before_it():
    func = tirx_kernel("""
        a: float32[64]
        b: float32[64]
        for i in range(2):
            if tx < 40:
                a[tx] = A[0, tx]
                X[0, tx] = a[tx]
                b[flip] = A[1, tx]
                X[1, tx] = b[flip]
                if n == 3:
                    break
                sync()
    """)
    assert not check(func, "sm_80", [A, A * 0, 3], ON).findings


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_generated_values_keep_their_meaning(options):
    faults = [ValueTrial(seed).fault(**options) for seed in range(40)]
    assert set(faults) <= {"", CANNOT_LOWER} and faults.count(CANNOT_LOWER) <= 12


def _forgets_waits(finder, call, name):
    NOTE_SIDE_EFFECTS(finder, call, name)
    if finder.table:
        finder.table.external_syncs.clear()


NOTE_SIDE_EFFECTS = AccessFinder.note_side_effects
BREAKAGES = {
    "locals are inlined": (invariance, "opaque", lambda value: value, "wrong output", 15),
    "nothing wraps": (ranges.Ranges, "is_exact", lambda *_: True, "wrong output", 1245),
    "no block waits": (AccessFinder, "note_side_effects", _forgets_waits, "a prefetch passes", 7),
    "the host binds nothing": (aliases, "_addressed_on_host", lambda _: set(), "wrong output", 17),
    "vectors are aligned": (ChunkProver, "_stock_alignment", 16, "misaligned", 7),
    "every pool launches": (Budget, "launch_limit", Budget.limit, "invalid-launch", 85),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_generated_values_catch_a_missing_precaution(name, monkeypatch):
    """Scan from a seed that is known to catch it, and further on if the code has changed."""
    *breakage, fault, first = BREAKAGES[name]
    options = {"optimize": True, "pipeline_stages": 3}
    with monkeypatch.context() as patch:
        patch.setattr(*breakage)
        trials = map(ValueTrial, range(first, first + 300))
        caught = next((trial for trial in trials if trial.fault(**options).startswith(fault)), None)
    assert caught and caught.fault(**options) == ""
