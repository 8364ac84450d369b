"""The options that change layouts and copies."""

import re

import numpy as np
import pytest

from benchmarks import gemm, library, movers
from benchmarks.tilings import PLAIN_TILINGS, Tiling
from tvm_smem_merge import check, plan
from tvm_smem_merge.analysis.ranges import Ranges
from tvm_smem_merge.optimize.copies import waits
from tvm_smem_merge.optimize.memory import banks
from tvm_smem_merge.passes import ordering

from ..fuzz.tiles import TileTrial
from ..fuzz.trial import Trial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers.breakages import no_validator, no_verifiers
from ..helpers.kit import ON, config, kernel, needs, nvcc, source

BANKS, COALESCE, DIRECT = "avoid_bank_conflicts", "coalesce_copies", "direct_copies"
ALL = {BANKS: True, COALESCE: True, DIRECT: True}

# 64 threads, and 8 rows of 64 floats in A and in X.
COLUMNS = """
    a: float32[512]
    for i in range(8):
        a[i * 64 + tx] = A[i, tx]
    for i in range(8):
        X[i, tx] = a[tx % 8 * 64 + i * 8 + tx // 8]
"""
STRIDED = """
    a: float32[512]
    for i in range(8):
        a[tx * 8 + i] = A[tx // 8, tx % 8 * 8 + i]
    for i in range(8):
        X[i, tx] = a[i * 64 + flip]
"""
PLAIN = """
    a: float32[256]
    for v in T.vectorized(4):
        a[tx * 4 + v] = A[tx // 16, tx % 16 * 4 + v]
    X[0, tx] = a[flip]
"""


def tuned(body, *switches, dtype="float32"):
    """Check that the options keep the kernel's meaning, and return its report and its source."""
    func, given = kernel(body, dtype=dtype), config(**dict.fromkeys(switches, True))
    a = (np.arange(512).reshape(8, 64) * 7 % 101).astype(dtype)
    before, after = (check(func, "sm_80", [a, a * 0, 3], each) for each in (ON, given))
    assert not before.findings and not after.findings
    assert (before.outputs[1] == after.outputs[1]).all()
    return plan(func, "sm_80", given).kernels[0], source(func, given)


def counts(reported):
    return {each.name: (each.before, each.after, each.ideal_after) for each in reported.traffic}


def is_left_alone(body, switch, dtype="float32"):
    """Return why."""
    reported, code = tuned(body, switch, dtype=dtype)
    assert code == source(kernel(body, dtype=dtype))
    return "; ".join(change.reason for change in reported.changes if not change.made)


def test_the_report_counts_with_the_options_off():
    # 16 stores of a warp, and 16 loads whose 32 words lie in 4 banks.
    assert counts(plan(kernel(COLUMNS), "sm_80").kernels[0]) == {
        "a": (16 + 16 * 8, 144, 32),
        "A": (64, 64, 64),
        "X": (64, 64, 64),
    }


def test_a_swizzle_costs_no_bytes():
    reported, _ = tuned(COLUMNS, BANKS)
    assert counts(reported)["a"] == (144, 32, 32) and reported.bytes == 2048
    assert f"{BANKS}, a: swizzled its" in str(plan(kernel(COLUMNS), "sm_80", **{BANKS: True}))


def test_a_view_of_another_type_follows_its_buffer():
    body = f"""{COLUMNS}
    halves = T.decl_buffer((1024,), "uint16", data=a.data, scope="shared")
    X[0, tx] = T.Cast("float32", halves[tx * 2 + 129])"""
    assert tuned(body, BANKS)[0].changes[0].made


def test_a_vector_with_a_stride_gets_padding():
    reported, _ = tuned(
        """
        a: float32[512]
        for i in range(2):
            a[T.ramp(tx % 4 * 128 + i * 16 + tx // 4, 32, 4)] = A[i, T.ramp(tx % 16 * 4, 1, 4)]
        X[0, tx] = a[flip * 8]
        """,
        BANKS,
    )
    assert reported.changes[0].reason.startswith("padded")
    assert counts(reported)["a"][1] < counts(reported)["a"][0]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (PLAIN, "no conflicts"),
        (COLUMNS + '    X[0, tx] = T.call_extern("float32", "atomicAdd", a.data, 0.0)', "pointer"),
        (COLUMNS + "    X[1, T.ramp(tx // 4 * 4, 1, 4)] = a[T.ramp(n, 1, 4)]", "proved aligned"),
    ],
)
def test_a_layout_is_left_alone(body, reason):
    func = kernel(body)
    assert source(func, config(**{BANKS: True})) == source(func)
    assert reason in plan(func, "sm_80", **{BANKS: True}).kernels[0].changes[0].reason


@pytest.mark.parametrize("tiling", PLAIN_TILINGS[1::2], ids=lambda tiling: tiling.name)
def test_plain_tensor_core_operands_lose_their_conflicts(tiling):
    size, given = tiling.small_problem(), {**gemm.CONFIG, **config(**ALL)}
    func, (arguments, expected) = gemm.gemm(tiling, size), gemm.problem(tiling, size)
    result = check(func, "sm_80", arguments, given)
    assert not result.findings and (result.outputs[2] == expected).all()
    (reported,) = plan(func, "sm_80", given).kernels
    before, after, ideal = counts(reported)["A_shared"]
    assert before > after == ideal
    how = "16 bytes after every 128" if tiling.instruction == "wmma" else "swizzled its 16"
    assert how in " ".join(change.reason for change in reported.changes)


def test_padding_may_cost_a_block_but_not_the_fit():
    def operands(tiling, **options):
        func = gemm.gemm(tiling, tiling.small_problem())
        (reported,) = plan(func, "sm_80", gemm.CONFIG, **{BANKS: True}, **options).kernels
        return reported.bytes, [change.made for change in reported.changes]

    small = Tiling("float16", "wmma", m=64, n=64, k=64, layout="plain", epilogue="direct")
    assert operands(small, limit_bytes=16384) == (16384, [False, False])
    assert operands(small, limit_bytes=17500) == (16384 + 1008, [True, False])
    # Nine blocks would fit an SM with one operand padded, and eight do with both.
    assert operands(small) == (16384 + 2 * 1008 + 16, [True, True])


def test_a_strided_copy_is_remapped():
    reported, code = tuned(STRIDED, COALESCE)
    assert counts(reported)["A"] == (512, 64, 64) and counts(reported)["a"] == (144, 32, 32)
    assert code.count("__syncthreads()") == 1


def test_an_unrolled_copy_is_too():
    reported, _ = tuned(STRIDED.replace("range", "T.unroll"), COALESCE)
    assert counts(reported)["A"] == (512, 64, 64)


def test_a_thread_that_read_its_own_elements_now_waits_for_the_others():
    body = "a: float32[64]\na[tx] = A[tx % 8, tx // 8]\nX[0, tx] = a[tx] * 2.0"
    assert "__syncthreads()" not in source(kernel(body))
    assert tuned(body, COALESCE, BANKS)[1].count("__syncthreads()") == 1


def test_curing_strides_makes_no_conflicts():
    reported, _ = tuned(STRIDED.replace("a[tx * 8 + i] =", "a[i * 64 + tx] ="), COALESCE)
    assert counts(reported)["A"] == (512, 64, 64) and counts(reported)["a"] == (32, 32, 32)


def test_a_strided_copy_out_is_coalesced():
    body = """
        a: float32[512]
        for i in range(8):
            a[i * 64 + tx] = A[i, tx]
        for i in range(8):
            X[tx // 8, tx % 8 * 8 + i] = a[tx * 8 + i]
    """
    assert counts(tuned(body, COALESCE)[0])["X"] == (512, 64, 64)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("a[tx * 8 + i] =", "a[tx * 8 + i // 2 * 2] ="), "more than once"),
        (("* 8 + i]\n", "* 8 + i] + X[0, tx]\n"), "it reads X, which the kernel may write"),
    ],
)
def test_a_copy_keeps_its_threads(change, reason):
    func = kernel(STRIDED.replace(*change))
    assert source(func, config(**{COALESCE: True})) == source(func)
    assert reason in plan(func, "sm_80", **{COALESCE: True}).kernels[0].changes[0].reason


def test_two_copies_in_one_loop_are_both_remapped():
    second = (
        "        b[tx * 8 + i] = A[7 - tx // 8, tx % 8 * 8 + i]\n    for i in range(8):\n        X"
    )
    body = "    b: float32[512]" + STRIDED.replace("    for i in range(8):\n        X", second)
    reported, _ = tuned(body.replace("flip]", "flip] + b[i * 64 + tx]"), COALESCE)
    assert counts(reported)["A"] == (1024, 128, 128)


FILLED = """
    a: float32[512]
    for i in range(8):
        a[i * 64 + tx] = A[i, tx]
    sync()
"""


@pytest.mark.parametrize(
    "body",
    [
        STRIDED.replace(
            "        a[tx * 8",
            '        old = T.bind(T.call_extern("float32", "atomicAdd", X.data, 1.0))\n'
            "        a[tx * 8",
        ),
        STRIDED.replace("A[tx // 8,", "A[tx // 8 + T.cuda.thread_rank() // 64,"),
        FILLED
        + """
    mine = T.decl_buffer((8,), "float32", data=T.address_of(a[tx * 8]), scope="shared")
    b: float32[8]
    b[tx % 8] = 1.0
    for i in range(8):
        X[tx // 8, tx % 8 * 8 + i] = mine[i] + b[i]""",
        """
    a: float32[512]
    for i in range(2):
        T.s_tir.cp_async_raw("float32", a.data, tx * 8 + i * 4, A.data, tx * 8 + i * 4, 16)
    T.ptx.cp.async_.commit_group()
    sync()
    T.ptx.cp.async_.wait_group(0)
    for i in range(8):
        X[tx // 8, tx % 8 * 8 + i] = a[tx * 8 + i]""",
    ],
    ids=["a side effect", "the thread's rank", "a thread's own view", "a late wait"],
)
def test_what_is_a_threads_own_stays_with_it(body):
    func = kernel(body)
    assert source(func, config(**{COALESCE: True})) == source(func)
    assert not any(c.made for c in plan(func, "sm_80", **{COALESCE: True}).kernels[0].changes)


def test_a_copy_out_whose_iterations_overlap_is_remapped_only_beside_a_barrier():
    """[needs remap-tensor-rewritten]"""
    windows = """
    for k in range(3):
        if k < n:
            for i in range(4):
                X[tx // 8, tx % 8 * 8 + i + k] = a[i * 64 + tx]
            T.cuda.warp_sync()
    """
    assert "another iteration" in is_left_alone(FILLED + windows, COALESCE)
    parted = kernel(FILLED + windows.replace("T.cuda.warp_sync()", "sync()"))
    assert source(parted, config(**{COALESCE: True})) != source(parted, config())


def test_a_condition_may_be_an_integer():
    assert tuned(COLUMNS + "    if n:\n        X[0, tx] = a[tx]", *ALL)[0].changes[0].made


def test_the_source_is_judged_apart_from_the_target():
    body = """
        a: float16[256]
        if tx < 16:
            for v in T.vectorized(4):
                a[tx * 4 + v] = A[v, tx * 4]
        X[0, tx] = a[flip]
    """
    assert "not contiguous" in is_left_alone(body, DIRECT, "float16")


def copies(code):
    return re.findall(r"ptx_cp_async_legacy_(\w*c[ag]_\d+)_\w+\(\(", code)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("A[tx // 16, tx % 16 * 4 + v]", "cg_16"),
        ("A[tx // 16, tx % 15 * 4 + 2 + v]", "ca_8"),
        ("T.if_then_else(tx // 16 < n, A[tx // 16, tx % 16 * 4 + v], 0.0)", "pred_cg_16"),
        ("T.if_then_else(tx // 16 < n, A[tx // 16, tx % 16 * 4 + v], -1.0)", "cg_16"),
        ('A[T.Cast("int32", A[7, tx // 16]) % 8, tx % 16 * 4 + v]', "cg_16"),
    ],
)
def test_a_copy_bypasses_registers(value, expected):
    _, code = tuned(PLAIN.replace("A[tx // 16, tx % 16 * 4 + v]", value), DIRECT)
    assert set(copies(code)) == {expected}
    assert re.search(r"commit_group\(\);\s+\w+wait_group_0\(\);\s+__syncthreads\(\);", code)


def test_a_strided_vector_of_words_is_copied_word_by_word():
    assert copies(tuned(PLAIN.replace("% 16 * 4 + v]", "% 16 + v * 16]"), DIRECT)[1]) == ["ca_4"]


def test_a_loop_of_halves_becomes_one_chunk():
    body = PLAIN.replace("float32", "float16").replace("T.vectorized", "range")
    assert copies(tuned(body, DIRECT, COALESCE, dtype="float16")[1]) == ["cg_16"]
    apart = body.replace("tx // 16, tx % 16 * 4", "tx // 8, tx % 8 * 8")  # too far to be joined
    assert copies(tuned(apart, DIRECT, dtype="float16")[1]) == ["ca_8"]


@pytest.mark.parametrize(
    ("body", "dtype", "reason"),
    [
        (PLAIN.replace("+ v]\n    X", "+ v] * 2.0\n    X"), "float32", "converts or computes"),
        (
            PLAIN.replace("% 16 * 4 + v]", "% 16 + v * 16]").replace("32[", "16["),
            "float16",
            "not contiguous",
        ),
        ("a: float16[64]\na[tx] = A[0, flip]\nX[0, tx] = a[flip]", "float16", "not contiguous"),
        (PLAIN.replace("= A[tx // 16", "= X[tx // 16 + 4"), "float32", "may write its source"),
    ],
)
def test_a_copy_stays_ordinary(body, dtype, reason):
    assert reason in is_left_alone(body, DIRECT, dtype)


def test_older_targets_keep_ordinary_copies():
    """[reaches copy-no-instruction]"""
    func, given = kernel(PLAIN), config(**{DIRECT: True})
    assert source(func, given, "sm_75") == source(func, ON, "sm_75")
    assert "no such instruction" in str(plan(func, "sm_75", given))


def test_a_target_that_names_no_chip_says_what_is_assumed():
    report = plan(kernel(COLUMNS), "metal", **ALL)
    assert "assume 32 lanes and 32 banks" in str(report)
    assert report.kernels[0].traffic[0].after == report.kernels[0].traffic[0].ideal_after


@pytest.mark.parametrize("name", library.EXAMPLES)
def test_tvms_own_kernels_stay_right(name):
    example = library.EXAMPLES[name]()
    result = check(example.func, library.TARGET, example.arguments, config(**ALL), example.lockstep)
    assert not result.findings
    assert np.allclose(result.outputs[example.output], example.expected, atol=2e-2)


@needs("nvcc")
@pytest.mark.parametrize("func", [movers.transpose(64, 96), movers.gather(50, 16, 256)])
def test_the_transpose_and_the_gather_reach_the_ideal(func, tmp_path):
    (reported,) = plan(func, "sm_80", **ALL).kernels
    moved = [each for each in reported.traffic if each.name != "Ids"]
    assert all(each.after == each.ideal_after for each in moved)
    assert any(each.before > each.after for each in moved)
    assert f"{reported.bytes} bytes smem" in nvcc(source(func, config(**ALL)), tmp_path)


@pytest.mark.parametrize("first", [0, 15])
@pytest.mark.parametrize("make", [Trial, TileTrial])
def test_generated_kernels_keep_their_meaning(make, first):
    faults = [make(seed).fault(**ALL) for seed in range(first, first + 15)]
    assert set(faults) <= {"", CANNOT_LOWER} and faults.count(CANNOT_LOWER) <= 4


@pytest.mark.parametrize(
    ("owner", "name", "broken", "kind", "first"),
    [
        (ordering, "with_hazards", lambda given, *_: given, "read-after-write|write-after-", 16),
        (waits.Placer, "_may_overtake", lambda *_: True, "pending-copy", 126),
        (banks, "_suits", lambda *_: True, "undefined|wrong output", 50),
        (Ranges, "alignment", lambda *_: 64, "misaligned", 46),
    ],
)
def test_generated_kernels_catch_a_broken_proof(owner, name, broken, kind, first, monkeypatch):
    """Scan from a seed that is known to catch it, and further on if the code has changed.

    The later checks would drop the faulty change, so they are taken out.
    """
    no_verifiers(monkeypatch)
    no_validator(monkeypatch)
    monkeypatch.setattr(ordering, "with_aligned_stores", lambda *_: None)

    def is_caught(trial):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, broken)
            return re.match(kind, trial.fault(**ALL))

    caught = filter(is_caught, map(TileTrial, range(first, first + 200)))
    assert any(trial.fault(**ALL) == "" for trial in caught)
