"""The benchmarks' own logic, with a stand-in for the GPU."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import export, plots, publish, run, sweep
from benchmarks.tilings import TILINGS, Tiling

from .kit import needs, nvcc

# Over the static limit until it is merged, and TVM's own merge leaves out a barrier.
STAGED = Tiling("int8", "mma", m=64, k=128, stages=2, layout="swizzled", epilogue="tile")
DIRECT = Tiling("int8", "mma", k=64, epilogue="direct")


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


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "SHAPES", [(128, 256, 256)])
        patch.setattr(export, "MOVES", {"transpose": (64, 96), "gather": (50, 16, 256)})
        export.export(folder, [STAGED, DIRECT])
    return folder


def manifest(folder):
    return [
        e
        for e in json.loads((folder / "kernels.json").read_text())
        if e["problem"]["kind"] == "gemm"
    ]


def test_the_export_has_launch_data_and_no_build_that_races(exported):
    staged = {e["variant"]: e for e in manifest(exported) if e["tile"] == STAGED.name}
    assert "stock" not in staged
    assert (staged["ours"]["grid"], staged["ours"]["block"]) == ([2, 2, 1], [32, 4, 1])
    assert staged["ours"]["parameters"][:2] == ["A", "B"]
    assert f"{staged['ours']['name']}(" in (exported / staged["ours"]["file"]).read_text()


@needs("nvcc")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_exported_sources_compile(exported, arch, tmp_path):
    code = (exported / f"{STAGED.name}.ours.cu").read_text()
    assert "49152 bytes smem" in nvcc(code, tmp_path, f"-arch={arch}")


class PretendGpu:
    """Computes with numpy. Our builds take 1 ms, others 2, and one variant writes nothing."""

    xp, card, driver, limit = np, "Pretend", "CUDA 0.0", 100_000

    def __init__(self, broken=None):
        self.broken, self.timed, self.grids = broken, [], []

    def compile(self, source):
        return source

    def kernel(self, module, entry, arrays):
        assert entry["name"] in module
        self.grids.append(entry["grid"])
        solvers = {
            "gemm": lambda a, b: a.astype("float64") @ b.T,
            "transpose": np.transpose,
            "gather": lambda a, ids: a[ids],
        }

        def launch():
            if entry["variant"] != self.broken:
                arrays[-1][:] = solvers[entry["problem"]["kind"]](*arrays[:-1])

        launch.variant = entry["variant"]
        return launch

    def cublas(self, a, b, c):
        def launch():
            c[:] = a.astype("float64") @ b.T

        launch.variant = "cuBLAS"
        return launch

    def milliseconds(self, launch):
        self.timed.append(launch.variant)
        return 1.0 if launch.variant == "ours" else 2.0


def test_the_runner_compares_the_best_of_each(exported, tmp_path, capsys):
    gpu = PretendGpu()
    results = run.benchmark(gpu, exported, seconds=600)
    summary = results["summary"][0]
    assert summary["best"]["ours"]["rate"] == pytest.approx(2 * 128 * 256 * 256 / 1e9)
    assert not summary["best"]["unmerged static"]["dynamic"]
    assert summary["over_unmerged"] == {STAGED.name: 2, DIRECT.name: 2}
    assert {row["rounds"] for row in results["rows"]} == {run.ROUNDS}
    assert len(set(gpu.timed[:5])) > 1
    (tmp_path / "results.json").write_text(json.dumps(results))
    publish.main([str(tmp_path / "results.json")])
    assert "| 2.00 | 2.00 |" in capsys.readouterr().out
    assert "Pretend" in (tmp_path / "results.svg").read_text()


def test_the_runner_times_the_layout_options_on_a_transpose_and_a_gather(exported):
    results = run.benchmark(PretendGpu(), exported, seconds=600)
    assert all(row["right"] for row in results["rows"])
    _, transpose, gather = results["summary"]
    assert transpose["best"]["ours"]["rate"] == pytest.approx(2 * 64 * 96 * 4 / 1e6)
    assert gather["layout_over_ours"]["gather ours-all-three"] == 0.5
    assert "cp.async" in (exported / "gather.ours-direct_copies.cu").read_text()


def test_a_wrong_kernel_is_named_and_never_timed(exported):
    gpu = PretendGpu(broken="ours")
    results = run.benchmark(gpu, exported, seconds=600)
    assert "ours" not in gpu.timed and "ours" not in results["summary"][0]["best"]
    assert f"WRONG: {STAGED.name} ours" in run.table(results)


def test_with_no_time_left_problems_are_skipped_and_named(exported):
    assert "Skipped for lack of time" in run.table(run.benchmark(PretendGpu(), exported, seconds=0))


def test_racecheck_runs_one_block_of_each_file(exported):
    gpu = PretendGpu()
    run.run_one_block_of_each(gpu, exported)
    assert gpu.grids == [[1, 1, 1]] * len(list(exported.glob("*.cu")))


def test_with_no_gpu_the_runner_says_so_in_one_line(exported):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, exported / "run.py"], capture_output=True, text=True, env=hidden
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("No GPU") and done.stderr.count("\n") == 1
