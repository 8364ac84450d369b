"""What ``diff`` tells, and what it fails on with and without ``--strict``."""

from dataclasses import replace
from pathlib import Path

import pytest

from tvm_smem_merge import Report, plan
from tvm_smem_merge.report.records import Change, Traffic

from ..helpers import ROOT
from ..helpers.kit import TWO_PHASES, kernel
from ..helpers.samples import RING

TRANSPOSE = """
    a: float32[2048]
    for i in range(32):
        a[tx * 32 + i] = A[i % 8, tx]
    for i in range(32):
        X[i % 8, tx] = X[i % 8, tx] + a[flip * 32 + i]
"""


def planned(body, target="sm_80", **options):
    return plan(kernel(body), target, **options).kernels[0]


@pytest.fixture
def diff(run):
    """Compare two lists of kernels. Return both statuses, the strict one last, and the text."""

    def diff(old, new):
        for name, kernels in {"old": old, "new": new}.items():
            Path(name).write_text(Report(tuple(kernels)).to_json())
        status, out, err = run("diff old new")
        assert all(len(line) <= 100 for line in out.splitlines())
        return (status, run("diff --strict old new")[0]), out + err

    return diff


def test_conflicts_that_come_back(diff):
    fixed, plain = planned(TRANSPOSE, avoid_bank_conflicts=True), planned(TRANSPOSE)
    statuses, out = diff([fixed], [plain])
    assert statuses == (0, 1) and "bank conflicts of a: 1.0x -> 32.0x" in out
    assert out.startswith("WARNING main_kernel:") and "--strict would fail" in out
    statuses, out = diff([plain], [fixed])
    assert statuses == (0, 0) and "32.0x -> 1.0x" in out and "gained avoid_bank_conflicts" in out


def test_a_read_that_is_no_longer_coalesced(diff):
    strided = TWO_PHASES.replace("A[0, tx]", "A[tx % 8, tx // 8 * 8]")
    statuses, out = diff([planned(TWO_PHASES)], [planned(strided)])
    assert statuses == (0, 1) and "sectors of A: 1.0x -> " in out


@pytest.mark.parametrize(
    ("name", "count", "ideal", "status"),
    [
        ("a", 240, 100, 0),  # a fifth more is not marked
        ("a", 250, 100, 1),
        ("a", 800, 400, 0),  # a larger tile
        ("a", 150, 50, 0),  # wider accesses, which take fewer wavefronts
        ("renamed", 200, 100, 0),
        ("renamed", 400, 100, 1),
    ],
)
def test_what_counts_as_marked_growth(diff, name, count, ideal, status):
    old = replace(planned(TWO_PHASES), traffic=(Traffic("a", 0, 200, 100, 200, 100),))
    new = replace(old, traffic=(Traffic(name, 0, count, ideal, count, ideal),))
    assert diff([old], [new])[0] == (0, status)


def test_a_buffer_with_little_of_the_traffic_is_no_regression(diff):
    large = Traffic("A", None, 9000, 9000, 9000, 9000)
    old, new = (
        replace(planned(TWO_PHASES), traffic=(large, Traffic("bias", None, n, 4, n, 4)))
        for n in (4, 32)
    )
    assert diff([old], [new]) == ((0, 0), "ok: 0 kernels changed, 0 for the worse\n")


def test_a_lost_pipeline_even_if_its_buffer_is_renamed(diff):
    pipelined, renamed = planned(RING, pipeline_stages=3), RING.replace("a[", "b[")
    renamed = renamed.replace("a:", "b:")
    for body in (RING, renamed):
        statuses, out = diff([pipelined], [planned(body)])
        assert statuses == (0, 1) and "lost pipeline_stages in a" in out
    assert diff([pipelined], [planned(renamed, pipeline_stages=2)])[0] == (0, 0)


def test_a_pipeline_in_a_stored_report_of_version_2(diff):
    stored = Report.from_json((ROOT / "tests/stored/report-v2-pipelined.json").read_bytes())
    assert diff(stored.kernels, [planned(RING, pipeline_stages=3)])[0] == (0, 0)
    assert diff(stored.kernels, [planned(RING)])[0] == (0, 1)


def test_any_other_option_is_named_and_does_not_fail(diff):
    plain = planned(TWO_PHASES)
    changed = replace(plain, changes=(Change("novel", 1, True, "did something"),))
    statuses, out = diff([changed], [plain])
    assert statuses == (0, 0) and "main_kernel: lost novel in b" in out


def test_a_webgpu_kernel_that_passes_16_kib(diff):
    small = replace(planned(TWO_PHASES, "webgpu"), bytes=16384)
    large = replace(small, bytes=16400)
    statuses, out = diff([small], [large])
    assert statuses == (1, 1) and "now over the 16 KiB" in out
    statuses, out = diff([small], [small, replace(large, name="second")])
    assert statuses == (0, 1) and "second: new, with 16,400 bytes, over the 16 KiB" in out
    assert diff([large], [large])[0] == (0, 0)


def test_reports_with_no_kernel_in_common_are_bad_input(diff):
    one = planned(TWO_PHASES)
    statuses, err = diff([one], [replace(one, name="other")])
    assert statuses == (2, 2) and "no kernel in common" in err and "'other'" in err
    assert diff([], [one])[0] == diff([], [])[0] == (2, 2)
