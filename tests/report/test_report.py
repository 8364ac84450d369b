"""The report: its figures, its explanations, its map and its JSON."""

import json
import logging
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import tvm

from benchmarks import build_time, library
from tvm_smem_merge import MergeWarning, Report, SharedMemoryLimitError, demo, plan

from ..helpers import ROOT
from ..helpers.kit import MASKED_PHASES, ON, TWO_PHASES, config, kernel, offsets, source
from ..helpers.samples import SAMPLES

STORED = ROOT / "tests/stored"
SVG = "{http://www.w3.org/2000/svg}"


def emitted_bytes(code):
    return sum(map(int, re.findall(r"__shared__ .* buf_shmem\w*_ptr\[(\d+)\];", code)))


def test_the_table():
    assert str(plan(kernel(MASKED_PHASES), "sm_80")).splitlines() == [
        "main_kernel on sm_80: stock TVM's 256 -> 256 bytes, static, 3 -> 3 barriers",
        "  limit: 166,912 bytes (the most for a block on sm_80)",
        "  sum of the buffers: 512 bytes",
        "  lower bound: 256 bytes, so the plan is optimal for these lifetimes",
        "  blocks per SM, ignoring registers: 32 -> 32; shared memory is not the limit",
        "",
        "  buffer  dtype    offset  size  live in steps",
        "  a       float32       0   256  0-2",
        "  b       int32         0   256  4-6",
        "",
        "  <str>:11: barrier at step 3: b reuses bytes of a",
        "    first a read of a[63 - threadIdx_x], at <str>:10",
        "    then  a write to b[threadIdx_x], at <str>:11",
        "  peak: b (256)",
        "",
        "  modelled for a block              count  ideal",
        "  a                     wavefronts      4      4",
        "  b                     wavefronts      4      4",
        "  A                     sectors        16     16",
        "  X                     sectors        16     16",
        "",
        "  with optimize: 256 -> 256 bytes, 32 -> 32 blocks per SM",
        "    <str>:9: direct_copies, a: filled by cp.async, 16 bytes at a time",
    ]


def test_the_demos_figures():
    (gemm,) = plan(demo.gemm(), "sm_80").kernels
    assert (gemm.unmerged_bytes, gemm.bytes, gemm.lower_bound) == (58368, 32768, 32768)
    assert gemm.optimal and (gemm.unmerged_blocks_per_sm, gemm.blocks_per_sm) == (2, 4)
    # 164 KiB holds five blocks of 33,536 bytes, of which 1,024 are reserved.
    assert gemm.bytes_over_next_block == 32768 - 32512
    assert {b.name: b.offset for b in gemm.buffers} == offsets(demo.gemm())


@pytest.mark.parametrize("name", ["softmax", "attention_prefill", "sampling", "gemv"])
def test_the_figures_are_those_of_a_build(name):
    func = library.EXAMPLES[name]().func
    (reported,) = plan(func, library.TARGET).kernels
    code = source(func, target=library.TARGET)
    assert reported.bytes == emitted_bytes(code) and f" {reported.name}(" in code


def test_it_takes_a_function_a_module_or_a_schedule():
    func = kernel(TWO_PHASES)
    mod = tvm.IRModule({"main": func})
    assert plan(func, "sm_80") == plan(mod, "sm_80") == plan(tvm.s_tir.Schedule(mod), "sm_80")
    with pytest.raises(TypeError, match="not str"):
        plan("kernel.py", "sm_80")


def test_options_add_to_those_of_the_config():
    (both,) = plan(kernel(TWO_PHASES), "sm_80", config(scope="dynamic"), pools={"a": "a"}).kernels
    assert (both.scope, both.bytes) == ("dynamic", 512)


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        ("read through a view", "they are live together"),
        ("an accumulator", "a carries a value around a loop"),
        ("a copy in flight", "a copy into a is in flight"),
        ("divergent arms", "no barrier can go between them"),
    ],
)
def test_why_two_buffers_cannot_share(sample, reason):
    assert f"a and b cannot share: {reason}" in str(plan(kernel(SAMPLES[sample][0]), "sm_80"))


def test_an_escaping_pointer_is_explained():
    func = kernel(TWO_PHASES.replace("a[flip]", 'T.call_extern("float32", "keep", a.data)'))
    with pytest.warns(MergeWarning, match="noescape"):
        text = str(plan(func, "sm_80"))
    assert "a stays live throughout, as its pointer escapes through keep" in text


def test_the_limit_error_gives_the_same_explanation():
    func = kernel(SAMPLES["an accumulator"][0])
    report = plan(func, "sm_80", limit_bytes=500)
    assert not report.kernels[0].fits and "12 bytes over the limit" in str(report)
    with pytest.raises(SharedMemoryLimitError) as error:
        source(func, config(limit_bytes=500))
    # A build does not work out what other builds would do.
    unknown = "stock_bytes", "stock_blocks_per_sm", "stock_barriers", "optimize_would"
    alone = replace(report.kernels[0], **dict.fromkeys(unknown))
    assert str(error.value) == str(Report((alone,)))


def test_symbolic_sizes_are_expressions():
    sized = TWO_PHASES.replace("a: float32[64]", "a: float32[n * 64] dyn")
    func = kernel(sized.replace("a[tx] =", "for i in range(n):\n        a[i * 64 + tx] ="))
    report = plan(func, "sm_80")
    assert re.fullmatch(r"max\(.*\bn\b.*\)( \* 256)?", report.kernels[0].bytes)
    assert Report.from_json(report.to_json()) == report
    assert ElementTree.fromstring(report.to_svg()).tag == f"{SVG}svg"


def test_a_build_logs_one_line_for_each_kernel(caplog):
    with caplog.at_level(logging.INFO, "tvm_smem_merge"):
        source(kernel(TWO_PHASES), ON)
    assert caplog.messages == ["main_kernel on sm_80: 256 bytes, static, 1 barrier added"]


def test_a_kernel_without_shared_memory_and_a_module_without_kernels():
    report = plan(kernel("X[0, tx] = A[0, tx]"), "sm_80")
    assert str(report) == "main_kernel on sm_80: no shared memory"
    assert "no shared memory" in report.to_svg()
    assert str(plan(tvm.IRModule({}), "sm_80")) == (
        "no kernel to merge: no loop is bound to threads, the target is not supported, "
        "or merge is off"
    )


def texts(report):
    return [each.text for each in ElementTree.fromstring(report._repr_svg_()).iter(f"{SVG}text")]


def test_the_map_names_all_of_30_buffers_and_marks_loops_and_the_limit():
    func = build_time.chain(30, 30, has_barriers=True)
    report = plan(func, "sm_80", limit_bytes=plan(func, "sm_80").kernels[0].bytes)
    assert {"loop", "limit", *(f"s{i}" for i in range(30))} <= set(texts(report))


@pytest.mark.parametrize(
    ("name", "shown"),
    [("<script>&'\"", "<script>&'\""), ("a\0\x1b[2J\n", r"a\x00\x1b[2J\n"), ("", "unnamed")],
)
def test_names_stay_text(name, shown):
    document = json.loads(plan(kernel(TWO_PHASES), "sm_80").to_json())
    document["kernels"][0]["buffers"][0]["name"] = name
    report = Report.from_json(json.dumps(document))
    assert shown in texts(report) and f"  {shown}  " in str(report)


def holds(new, old):
    """Return whether ``new`` has all of ``old``, and differs only by further keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_stored_report_of_version_1_opens_whole():
    stored = (STORED / "report-v1.json").read_text()
    report = Report.from_json(stored)
    assert holds(json.loads(report.to_json())["kernels"], json.loads(stored)["kernels"])
    assert [kernel.bytes for kernel in report.kernels] == [256, 512]
    assert "filled by cp.async" in str(report)
    assert "<svg" in report.to_svg()


@pytest.mark.parametrize(
    "name", ["report-v2.json", "report-v2-pipelined.json", "report-v3.json", "report-v4.json"]
)
def test_a_later_stored_report_opens_whole(name):
    stored = json.loads((STORED / name).read_text())
    report = Report.from_json(json.dumps(stored))
    assert holds(json.loads(report.to_json()), stored | {"version": 4})
    for printed in (str(report), report.summary(), report.to_svg()):
        assert all(kernel.name in printed for kernel in report.kernels) and "None" not in printed


EVERY_FIELD = f"""{MASKED_PHASES}
    if tx < 8:
        b[0] = tx
        X[2, tx] = T.Cast("float32", b[0])
"""


def test_json_has_the_keys_of_version_4():
    def keys(value):
        if isinstance(value, dict):
            return {f"{k}.{rest}" for k, v in value.items() for rest in keys(v) | {""}}
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    fresh = plan(kernel(EVERY_FIELD), "sm_80").to_json()
    assert keys(json.loads(fresh)) == keys(json.loads((STORED / "report-v4.json").read_text()))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("[]", "not a report"),
        ('{"format": "tvm-smem-merge-report", "version": 5}', "has version 5"),
        ('{"format": "tvm-smem-merge-report", "version": 1, "kernels": [{}]}', "damaged"),
    ],
)
def test_other_json_is_refused(stored, cause):
    with pytest.raises(ValueError, match=cause):
        Report.from_json(stored)


def test_a_misspelt_scope_is_refused():
    with pytest.raises(ValueError, match=r"damaged.*'statik'.*scope"):
        Report.from_json((STORED / "report-v4.json").read_text().replace('"static"', '"statik"'))
