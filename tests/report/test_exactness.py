"""A kernel's report gives exact figures, and says only what helps."""

import re

import pytest
import tvm

from benchmarks import library
from tvm_smem_merge import plan
from tvm_smem_merge.cli.load import load

from ..helpers.kit import TWO_PHASES, config, kernel, pool_bytes, script, source
from ..helpers.samples import IMPORTS, RING


@pytest.mark.parametrize("stages", [2, 3, 16])
@pytest.mark.parametrize("extent", ["2", "7", "1000", "n", 'T.Cast("int32", A[0, 0])'])
def test_a_pipeline_changes_no_traffic(extent, stages):
    func = kernel(RING.replace("range(8)", f"range({extent})").replace("A[k,", "A[k % 8,"))
    (direct,) = plan(func, "sm_80", direct_copies=True).kernels
    (pipelined,) = plan(func, "sm_80", pipeline_stages=stages).kernels
    assert any(change.made and change.option == "pipeline_stages" for change in pipelined.changes)
    shared, *others = pipelined.traffic
    assert shared == direct.traffic[0]
    assert all(row.ideal_after == row.ideal_before for row in others if extent[0] != "T")


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "metal", "webgpu"])
def test_only_a_pool_at_its_lower_bound_is_called_optimal(target):
    func = kernel("""
        a: float32[128]
        b: float16[1]
        a[tx] = A[0, tx]
        a[tx + 64] = A[1, tx]
        b[0] = T.Cast("float16", A[2, 0])
        X[0, tx] = a[flip] + a[flip + 64] + T.Cast("float32", b[0])
    """)
    report = plan(func, target)
    (planned,) = report.kernels
    assert (planned.lower_bound, planned.bytes) == (514, 514 + planned.padding_bytes)
    assert planned.optimal == ("optimal" in str(report)) == (planned.bytes == 514)
    if target == "metal":
        assert planned.bytes == pool_bytes(func, target=target) == 528
        assert "which the pool exceeds by 14, all of them for alignment" in str(report)


@pytest.mark.parametrize("name", ["softmax", "attention_prefill", "attention_decode"])
@pytest.mark.parametrize("optimize", [False, True])
def test_the_barriers_are_those_in_the_source(name, optimize):
    func, target = library.EXAMPLES[name]().func, library.TARGET
    (planned,) = plan(func, target, optimize=optimize).kernels
    ours, stock = (source(func, given, target) for given in (config(optimize=optimize), {}))
    # The report counts a barrier once, although the fall-back for misaligned tensors repeats it.
    fallback = r"(?ms)^( +)(if [^\n]*is_aligned[^\n]*\n(?:\1[ #][^\n]*\n)*)\1\} else \{$.*?^\1\}$"
    counts = (
        re.sub(fallback, r"\2", ours).count("__syncthreads();"),
        stock.count("__syncthreads();"),
    )
    assert (planned.barriers, planned.stock_barriers) == counts


def test_a_buffer_without_conflicts_gets_no_refusal_in_the_text():
    report = plan(kernel(TWO_PHASES), "sm_80", avoid_bank_conflicts=True)
    assert report.kernels[0].changes and "left alone" not in str(report)


def test_a_buffer_with_conflicts_keeps_its_refusal():
    body = """
        a: float32[2048]
        a[tx * 32] = A[0, tx]
        X[0, tx] = T.call_extern("float32", "f", a.data)
    """
    assert "left alone" in str(plan(kernel(body), "sm_80", avoid_bank_conflicts=True))


@pytest.mark.parametrize(("folder", "is_shown"), [("site-packages", False), ("project", True)])
def test_lines_of_installed_packages_are_left_out(tmp_path, folder, is_shown):
    (path := tmp_path / folder / "kernels.py").parent.mkdir()
    path.write_text(IMPORTS + script(TWO_PHASES))
    for options in ({}, {"direct_copies": True}):
        report = plan(load(path, None), "sm_80", **options)
        assert (str(path) in str(report)) == ("kernels.py" in report.to_json()) == is_shown


def test_lines_of_tvms_library_are_left_out():
    report = plan(library.attention_prefill().func, library.TARGET)
    assert report.kernels[0].optimize_would and tvm.__path__[0] not in report.to_json()


def test_buffers_that_are_live_together_share_a_line():
    fills = "".join(f"{name}: float32[64]\n{name}[tx] = A[0, tx]\n" for name in "abc")
    text = str(plan(kernel(f"{fills}X[0, tx] = a[flip] + b[flip] + c[flip]"), "sm_80"))
    assert text.count("live together") == 1 and "each pair of them is live together" in text
