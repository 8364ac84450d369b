"""The benchmarks' own logic, with a stand-in for the GPU."""

import csv
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import fit_model, gemm, library, llm, plots, speed, steps, sweep
from benchmarks.tilings import TILINGS, Tiling
from tvm_smem_merge import check
from tvm_smem_merge.optimize.costs import WEIGHTS, Cost, Estimate
from tvm_smem_merge.passes.lowering import as_target

from .helpers.kit import kernel, source
from .helpers.pretend import Built, PretendGpu

TARGET = as_target(library.TARGET)

# Over the static limit until it is merged, and TVM's own merge leaves out a barrier.
STAGED = Tiling("int8", "mma", m=64, k=128, stages=2, layout="swizzled", epilogue="tile")
DIRECT = Tiling("int8", "mma", k=64, epilogue="direct")


@pytest.fixture(autouse=True)
def pretend_builds(monkeypatch):
    """Make the races' builds remember what they were made from, so a pretend GPU can run them."""
    monkeypatch.setattr(speed, "lowering", SimpleNamespace(build=Built.of))


def test_the_sweep_has_enough_distinct_tilings():
    assert len({tiling.name for tiling in TILINGS}) >= 50


def test_a_sweep_of_two_tilings(tmp_path):
    rows = sweep.measure(STAGED) + sweep.measure(DIRECT)
    staged = {r["variant"]: r for r in rows if (r["tiling"], r["arch"]) == (STAGED.name, "sm_86")}
    figures = {
        name: (row["bytes"], row["scope"], row["blocks_per_sm"]) for name, row in staged.items()
    }
    assert figures["unmerged"] == (85984, "dynamic", 1)
    assert figures["ours"] == (49152, "static", 2)
    assert staged["ours"]["right"] and not staged["stock"]["right"]
    sweep.write_csv(rows, tmp_path / "sweep.csv")
    assert len(list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))) == 30
    assert "| ours | 0.76 | 2 |" in sweep.summary(rows)
    plots.plot_sweep(rows, tmp_path / "sweep.svg")
    assert "2 tensor-core GEMM tilings" in (tmp_path / "sweep.svg").read_text()


def test_drafts_are_compared_with_the_same_tile_by_hand():
    draft = Tiling("int8", "mma", k=64, layout="plain", epilogue="direct")
    gpu = PretendGpu(lambda code: 1 if "wait_group" in code else 3)
    *_, row = speed.drafts(gpu, TARGET, [draft], (128, 128, 256))
    assert row.endswith("| 3.00 | 1.00 |  |")


def test_tvms_kernels_are_compared_with_the_flag_off(tune_on):
    example = library.transpose()
    cases = {"transpose": lambda: llm.Case(example.func, lambda: example.arguments)}
    gpu = PretendGpu(lambda code: 2 if "buf_shmem" in code else 1)
    tune_on(gpu)
    assert list(speed.library(gpu, TARGET, cases))[1] == "| transpose | 0.50 | 0.50 | 1.00 |"


def test_the_best_tile_is_compared_with_the_best_that_fits_unmerged():
    gpu = PretendGpu(lambda code: 1 if "cp.async" in code else 4)
    *_, row = speed.tiles(gpu, TARGET, [DIRECT, STAGED], (128, 128, 256))
    assert row == f"| {STAGED.name} | 4.00 |  |"


def test_a_wrong_kernel_is_named_and_never_timed(capsys):
    right, wrong = (kernel(f"X[0, tx] = A[{row}, tx]") for row in (0, 1))
    a = np.arange(512, dtype="float32").reshape(8, 64)
    builds = {"right": (right, {}), "wrong": (wrong, {})}
    assert speed.race(PretendGpu(len), TARGET, builds, [a, a * 0, 0]).keys() == {"right"}
    assert "WRONG: wrong" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["paged prefill", "ragged prefill", "paged decode"])
def test_the_llm_kernels_take_their_arguments(name, monkeypatch):
    for size, value in {"TOKENS": 32, "HEADS": 4, "KEY_HEADS": 1, "BATCH": 1}.items():
        monkeypatch.setattr(llm, size, value)
    func, arguments = llm.CASES[name]()
    plain, tuned = (check(func, TARGET, arguments(), c) for c in (speed.ALONE, speed.OPTIMIZE))
    assert not plain.findings and not tuned.findings
    assert all(map(np.array_equal, plain.outputs, tuned.outputs))


def test_with_no_gpu_the_benchmark_says_so_in_one_line():
    command, hidden = [sys.executable, "-m", "benchmarks.speed"], {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | hidden)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("No GPU") and done.stderr.count("\n") == 1


def test_each_step_is_turned_off_in_turn():
    tiling = Tiling("int8", "mma", k=64, layout="plain", epilogue="direct")
    func = gemm.gemm(tiling, (4096, 4096, 1024))

    def cycles(_):
        return 2 if "wait_group" in source(func, gemm.CONFIG | speed.OPTIMIZE) else 3

    rows = {line.split()[1]: line for line in steps.gains({"draft": None}, cycles)}
    assert rows["pipelines"] == "| pipelines | 1 | 1.50 | 1.50 (draft) | 1.50 (draft) |"
    assert rows["layouts"] == "| layouts | 0 |  |  |  |"


def test_the_fit_recovers_the_weights_that_made_its_figures():
    truth = WEIGHTS._replace(round_trip=2 * WEIGHTS.round_trip)

    def build(trips):
        estimate = Estimate(Cost(wavefronts=5000, round_trips=trips), 4, 1, 0)
        return fit_model.Build(estimate, SimpleNamespace(cycles=estimate.cycles(truth)))

    kernels = {"one": [build(30), build(1)], "other": [build(60), build(10), build(2)]}
    assert fit_model.fitted(kernels).round_trip == pytest.approx(truth.round_trip, rel=0.05)
