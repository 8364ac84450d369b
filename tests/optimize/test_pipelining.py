"""``pipeline_stages``, the copies that it builds on, and ``optimize``."""

import re

import numpy as np
import pytest
import tvm
from tvm import te

from benchmarks import gemm, library
from benchmarks.tilings import PLAIN_TILINGS, Tiling
from tvm_smem_merge import check, plan
from tvm_smem_merge.analysis.dependences import Dependences
from tvm_smem_merge.analysis.kills import KillAnalysis
from tvm_smem_merge.passes import ordering

from ..fuzz.loops import LoopTrial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers.breakages import no_verifiers
from ..helpers.kit import ON, assert_is_as_stock, config, kernel, needs, nvcc, source

A = (np.arange(512).reshape(8, 64) * 7 % 101).astype("float32")
RING = """
    a: float32[64]
    for k in range(n):
        a[tx] = A[n - 1 - k, tx]
        X[0, tx] = X[0, tx] * 2.0 + a[flip]
"""
FILL = "a[tx] = A[n - 1 - k, tx]"


def with_fill(*lines):
    return RING.replace(FILL, "\n        ".join(lines))


def built(body, n=5, **options):
    """Check that the options keep the kernel's meaning, and return its report and its source."""
    func, given = kernel(body), config(**(options or {"pipeline_stages": 3}))
    before, after = (check(func, "sm_80", [A, A + 1, n], each) for each in (ON, given))
    assert not before.findings and not after.findings
    assert (before.outputs[1] == after.outputs[1]).all()
    return plan(func, "sm_80", given).kernels[0], source(func, given)


def verdicts(reported, option="pipeline_stages"):
    return "; ".join(each.reason for each in reported.changes if each.option == option)


@pytest.mark.parametrize("n", [-1, 0, 1, 2, 3, 8])
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_any_number_of_iterations_reads_nothing_past_the_source(n, stages):
    reported, code = built(RING, n, pipeline_stages=stages)
    assert reported.bytes == stages * 256 and reported.barriers == 1
    assert code.count("__syncthreads()") == 2  # the fall-back has its own loop
    assert f"wait_group_{stages - 2}();" in code


@pytest.mark.parametrize(
    "body",
    [
        with_fill("a[tx] = T.if_then_else(k + tx < 40, A[k, tx], 0.0)"),
        with_fill(
            "if k < 3:",
            '    row = T.bind(T.Cast("int32", A[7, k]) % 8)',
            "    a[tx] = A[row, tx]",
            "else:",
            "    a[tx] = 1.0",
        ),
        with_fill(
            "a[tx] = T.if_then_else(k < 4, T.if_then_else(n == 4, -A[k, tx], A[k, tx]), 0.0)"
        ),
        with_fill("held = T.bind(A[k, tx])", "a[tx] = held"),
        with_fill("held[0] = A[k, tx]", "sync()", "a[tx] = held[0]").replace(
            "    for", '    held = T.alloc_buffer((1,), "float32", scope="local")\n    for'
        ),
        with_fill("for e in range(tx, 100, 64):", "    a[e] = A[k + e // 64, e % 64]").replace(
            "[64]", "[100]"
        ),
        with_fill("for i in T.unroll(2):", "    a[i * 64 + tx] = A[k + i, tx]").replace(
            "[64]", "[128]"
        ),
        RING.replace("range(n)", "range(2, n)"),
        with_fill("row = k + 1", "column = tx", "a[column] = A[row, column]"),
        with_fill('V = T.decl_buffer((512,), "float32", data=A.data)', "a[tx] = V[k * 64 + tx]"),
        RING.replace("a[flip]", 'a[T.Cast("int32", T.Cast("float32", tx * 2) * 0.25)]'),
    ],
    ids=[
        "masked",
        "gathered",
        "two modes",
        "bound",
        "staged",
        "strided",
        "unrolled",
        "late",
        "locals",
        "view",
        "rounded",
    ],
)
def test_each_form_of_copy_is_pipelined(body):
    assert verdicts(built(body)[0]) == "prefetched through 3 stages"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (with_fill("if tx < 64 - k:", f"    {FILL}"), "may carry a value"),
        (with_fill("a[tx] = X[k + 1, tx]"), "no async copy"),
        (RING + "    X[1, tx] = a[flip]", "also used outside"),
        (with_fill(FILL, "a[tx] = a[tx] + 1.0"), "written after it is read"),
        (with_fill(FILL, "if tx == k:", "    a[tx] = -5.0"), "written twice"),
        (
            with_fill('with T.attr(0, "note", 1):', f"    {FILL}", "    b[tx] = 1.0 * k")
            .replace("    for", "    b: float32[64]\n    for")
            .replace("a[flip]", "a[flip] + b[flip]"),
            "other work",
        ),
        (RING + "        if k == 2:\n            break", "left early"),
        (
            with_fill("a[tx] = A[row[0], tx]", "row[0] = row[0] + 1").replace(
                "    for",
                '    row = T.alloc_buffer((1,), "int32", scope="local")\n    row[0] = 0\n    for',
            ),
            "it reads row, which is written meanwhile",
        ),
        (
            with_fill(FILL, 'T.tvm_storage_sync("warp")')
            .replace("range(n)", "range(tx // 32 + 2)")
            .replace("flip", "tx"),
            "together",
        ),
    ],
)
def test_a_refusal_has_its_reason(body, reason):
    reported, code = built(body)
    assert reason in verdicts(reported) and "wait_group_1" not in code


@pytest.mark.parametrize(
    "fill",
    [
        "ids: int32[8]\nif tx < 8:\n    ids[tx] = tx\n"
        "a[tx] = T.if_then_else(tx < 8, A[0, ids[tx]], 0.0)",
        'h = T.alloc_buffer((1,), "float32x4", scope="local")\n'
        "h[0] = A[0, T.Ramp(tx % 16 * 4, 1, 4)]\n"
        "for i in T.unroll(4):\n    a[i * 64 + tx] = T.Shuffle([h[0]], [i])",
        "q = T.meta_var(T.int32())\nfor v in T.vectorized(4):\n"
        "    a[tx * 4 + v] = A[0, T.Let(q + q, where={q: tx % 8}) + v]",
    ],
    ids=["a guarded index", "a shuffle", "a let"],
)
def test_an_odd_fill_keeps_its_meaning(fill):
    assert built(f"a: float32[256]\n{fill}\nX[0, tx] = a[flip]", optimize=True)[0].fits


def test_a_schedules_pipeline_within_another_stays():
    def pipelined(count, *stages):
        notes = {
            "software_pipeline_stage": [*stages],
            "software_pipeline_order": [*range(len(stages))],
        }
        return f"T.serial({count}, annotations={notes})"

    body = f"""
        a: float32[64]
        b: float32[64]
        for p in {pipelined(3, 0, 0, 1, 1, 1)}:
            b[tx] = A[p, tx] * 2.0
            for k in {pipelined(4, 0, 1)}:
                a[tx] = A[k + p, tx]
                X[0, tx] = X[0, tx] + a[flip]
            X[1, tx] = X[1, tx] + b[flip]
    """
    assert "prefetched" not in verdicts(built(body)[0])


def test_stages_that_do_not_fit_are_refused():
    """[reaches over-limit]"""
    reported, _ = built(RING, pipeline_stages=3, limit_bytes=500)
    assert (
        verdicts(reported)
        == "the kernel would take 512 bytes, which is over the limit [over-limit]"
    )


@pytest.mark.parametrize(("limit", "size"), [(300, 256), (600, 512), (800, 768), (5000, 1024)])
def test_auto_takes_the_stages_that_there_is_room_for(limit, size):
    assert built(RING, pipeline_stages="auto", limit_bytes=limit)[0].bytes == size


def test_a_ring_has_no_more_stages_than_its_loop_has_iterations():
    assert built(RING.replace("range(n)", "range(2)"), pipeline_stages=4)[0].bytes == 512


def test_the_epilogue_of_a_persistent_loop_reuses_the_ring():
    reported, _ = built(
        """
        a: float32[64]
        c: float32[192]
        for tile in range(2):
            for k in range(n):
                a[tx] = A[k + tile, tx]
                X[0, tx] = X[0, tx] + a[flip]
            for i in range(3):
                c[i * 64 + tx] = X[0, tx]
            X[1 + tile, tx] = c[128 + flip]
        """
    )
    assert (reported.unmerged_bytes, reported.bytes) == (1536, 768)


def test_a_barrier_that_other_memory_needs_stays():
    body = RING + "        X[1, tx] = a[tx]\n        sync()\n        X[2, tx] = X[1, flip]\n"
    assert built(body)[0].barriers == 2


def test_an_offset_given_at_launch_is_tested_there():
    body = """
        a: float32[256]
        for v in T.vectorized(4):
            a[tx * 4 + v] = A[tx // 8, tx % 8 * 4 + v + n]
        X[0, tx] = a[flip * 4]
    """
    for n in (4, 5):
        assert "16 bytes" in verdicts(built(body, n, direct_copies=True)[0], "direct_copies")


def test_narrow_copies_are_widened_unless_that_takes_a_barrier():
    body = "a: float32[64]\na[tx] = A[0, tx]\n{}X[0, tx] = a[tx]"
    for between, width in (("sync()\n", 16), ("", 4)):
        reported, code = built(body.format(between), direct_copies=True)
        assert f" {width} bytes" in verdicts(reported, "direct_copies")
        assert code.count("__syncthreads()") == bool(between)


def test_the_arms_of_a_branch_may_fill_the_same_bytes():
    arms = "if n > 4:", f"    {FILL}", "else:", "    a[flip] = A[k, tx] + 1.0"
    assert "cp.async" in built(with_fill(*arms), direct_copies=True)[1]


def test_paged_attention_gathers_its_pages_through_stages():
    example, given = library.attention_decode(), config(pipeline_stages=3)
    result = check(example.func, library.TARGET, example.arguments, given)
    assert not result.findings
    assert np.allclose(result.outputs[example.output], example.expected, atol=2e-2)
    reported = plan(example.func, library.TARGET, given).kernels[0]
    assert verdicts(reported).count("prefetched") == 2


def scheduled(dtype):
    """Return a loop that TVM pipelines through registers, as it does dlight's matmuls."""
    a = te.placeholder((8, 64), dtype, "A")
    k = te.reduce_axis((0, 8), "k")
    total = te.compute((64,), lambda i: te.sum(a[k, 63 - i].astype("float32"), k), "total")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, total]))
    threads, rows = sch.get_loops(block := sch.get_sblock("total"))
    blocks, threads = sch.split(threads, [1, None])
    sch.reorder(blocks, rows, threads)
    sch.compute_at(copy := sch.cache_read(block, 0, "shared"), rows)
    sch.bind(blocks, "blockIdx.x")
    for loop in (threads, sch.get_loops(copy)[-1]):
        sch.bind(loop, "threadIdx.x")
    sch.decompose_reduction(block, rows)
    sch.annotate(rows, "software_pipeline_stage", [0, 1])
    sch.annotate(rows, "software_pipeline_order", [0, 1])
    return sch.mod["main"]


def test_a_schedules_own_pipeline_gives_way_only_to_one_of_ours():
    """[reaches planned-over-limit]"""
    given, func = config(pipeline_stages=4), scheduled("float32")
    result = check(func, "sm_80", [A, np.zeros(64, "float32")], given)
    assert not result.findings and (result.outputs[1] == A.sum(0)[::-1]).all()
    assert plan(func, "sm_80", given).kernels[0].bytes == 4 * 256
    # With no room for ours, TVM's stays, and its prologue fills the buffer before the loop.
    assert "outside the loop" in verdicts(plan(func, "sm_80", given, limit_bytes=500).kernels[0])


def test_a_kernel_that_is_pipelined_already_is_left_alone():
    """[reaches pipeline-no-copy]"""
    tiling = Tiling(stages=3)
    func = gemm.gemm(tiling, tiling.small_problem())
    given = gemm.CONFIG | config(pipeline_stages=2)
    assert source(func, given) == source(func, gemm.CONFIG | ON)
    assert "asynchronous copies of its own" in str(plan(func, "sm_80", given))


@pytest.mark.parametrize("tiling", PLAIN_TILINGS[::2], ids=lambda tiling: tiling.name)
def test_optimize_does_what_an_expert_would_to_a_draft(tiling):
    size, given = (128, 128, 6 * tiling.k), gemm.CONFIG | config(optimize=True)
    func, (arguments, expected) = gemm.gemm(tiling, size), gemm.problem(tiling, size)
    result = check(func, "sm_80", arguments, given)
    assert not result.findings and (result.outputs[2] == expected).all()
    (reported,) = plan(func, "sm_80", given).kernels
    made = {each.option for each in reported.changes if each.made and each.buffer == 0}
    assert made == {"direct_copies", "avoid_bank_conflicts", "pipeline_stages"}


def test_an_option_that_is_given_overrides_optimize():
    assert "prefetched" in verdicts(built(RING, optimize=True)[0])
    assert "wait_group" not in built(RING, optimize=True, direct_copies=False)[1]
    assert built(RING, optimize=True, pipeline_stages=1)[0].bytes == 256


def test_optimize_leaves_conflicts_that_fused_loads_do_not_have():
    body = """
        a: float32[256]
        for i in range(4):
            a[i * 64 + tx] = A[i, tx] * 2.0
        for i in range(4):
            X[i, tx] = a[flip * 4 + i]
    """
    assert "swizzled" in verdicts(built(body, avoid_bank_conflicts=True)[0], "avoid_bank_conflicts")
    assert verdicts(built(body, optimize=True)[0], "avoid_bank_conflicts") == "it has no conflicts"


@needs("nvcc")
def test_a_layout_takes_few_registers_and_they_count_toward_blocks(tmp_path):
    func = library.matmul().func
    plain, tuned = (
        plan(func, library.TARGET, ptxas=True, avoid_bank_conflicts=each).kernels[0]
        for each in (False, True)
    )
    assert "padded" in verdicts(tuned, "avoid_bank_conflicts")
    assert tuned.registers <= plain.registers + 8 and tuned.spilled_bytes == 0
    flags = "-arch=sm_80", "--use_fast_math", "-Xptxas=--register-usage-level=10"
    log = nvcc(source(func, ON, library.TARGET), tmp_path, *flags)
    assert re.findall(r"Used (\d+) registers", log) == [str(plain.registers)]
    assert plain.blocks_per_sm == 512 // (plain.registers + -plain.registers % 8) < 16


@pytest.mark.parametrize("options", [{"pipeline_stages": 3}, {"optimize": True}])
def test_generated_loops_keep_their_meaning(options):
    trials = [LoopTrial(seed) for seed in range(30)]
    assert {trial.fault(**options) for trial in trials} <= {"", CANNOT_LOWER}
    assert sum("pipeline_stages" in trial.made for trial in trials) >= 10


@pytest.mark.parametrize(
    ("owner", "name", "broken", "kind", "first"),
    [
        (KillAnalysis, "is_dead_before", lambda *_: True, "undefined|wrong output", 163),
        (Dependences, "why_not_commute", lambda *_: "", "wrong output", 6),
        (ordering, "with_hazards", lambda given, *_: given, "write-after-read", 39),
    ],
)
def test_generated_loops_catch_a_broken_proof(owner, name, broken, kind, first, monkeypatch):
    """Scan from a seed that is known to catch it, and further on if the code has changed.

    The verifier would drop a change that lacks a barrier, so it is taken out.
    """
    no_verifiers(monkeypatch)

    def is_caught(trial):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, broken)
            return re.match(kind, trial.fault(pipeline_stages=3))

    caught = filter(is_caught, map(LoopTrial, range(first, first + 200)))
    assert any(trial.fault(pipeline_stages=3) == "" for trial in caught)


def test_optimize_leaves_a_copy_alone_that_is_neither_masked_nor_prefetched():
    """[reaches copy-not-prefetched]"""
    body = "a: float32[64]\na[tx] = A[0, tx]\nX[0, tx] = a[flip]"
    assert source(kernel(body), config(optimize=True)) == source(kernel(body), ON)


def test_optimize_unrolls_a_loop_over_one_shared_element_as_tvm_does():
    func = kernel("""
        a: float32[1]
        if tx == 0:
            a[0] = A[0, 0] + 1.0
        for i in T.unroll(8):
            X[i, tx] = A[i, tx] * a[0]
    """)
    assert source(func, config(optimize=True)) == source(func, ON)


def test_a_fill_that_loads_is_emitted_once_in_a_rolled_loop():
    func = kernel("""
        a: float32[256]
        for i in range(4):
            e = T.meta_var(tx * 4 + i)
            a[e] = T.if_then_else(n == 1, T.cos(A[e // 64, e % 64]), A[e // 64, e % 64])
        X[0, tx] = a[flip]
    """)
    code = source(func, config(direct_copies=True))
    assert "cp_async_legacy_cg_16" in code and code.count("cosf(") == 1
    assert_is_as_stock(func, direct_copies=True)
