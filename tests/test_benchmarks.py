"""The benchmarks' own logic, with a stand-in for the GPU."""

import csv
import os
import subprocess
import sys
from contextlib import nullcontext
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import fit_model, gemm, library, llm, plots, scheduled, speed, steps, sweep
from benchmarks.custom import attention, experts, sparse
from benchmarks.simulation import kernels
from benchmarks.tilings import TILINGS, Tiling
from benchmarks.triton_peer import compiler, launcher
from benchmarks.triton_peer.compiler import Binary
from tvm_smem_merge import check
from tvm_smem_merge.optimize.costs import WEIGHTS, Cost, Estimate
from tvm_smem_merge.passes.lowering import as_target

from .helpers import ROOT, stand_in
from .helpers.kit import kernel, needs, python, source
from .helpers.pretend import Built, PretendGpu

TARGET = as_target(library.TARGET)

# Over the static limit until it is merged, and TVM's own merge leaves out a barrier.
STAGED = Tiling("int8", "mma", m=64, k=128, stages=2, layout="swizzled", epilogue="tile")
DIRECT = Tiling("int8", "mma", k=64, epilogue="direct")


@pytest.fixture(autouse=True)
def pretend_builds(monkeypatch):
    """Make the races' builds remember what they were made from, so a pretend GPU can run them."""
    monkeypatch.setattr(speed, "lowering", SimpleNamespace(build=Built.of))


@pytest.fixture(autouse=True)
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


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


def measured(tiling):
    """Return the rows of a tiling that is too large for static arrays."""
    row = {"tiling": tiling.name, "bytes": 65536, "scope": "dynamic", "fits": True, "right": True}
    row |= {"blocks_per_sm": 1, "barriers": 2} | dict.fromkeys(sweep.MACHINE_CODE, 1)
    variants = "unmerged", "stock", "ours"
    return [row | {"arch": arch, "variant": each} for arch in sweep.ARCHES for each in variants]


def test_a_sweep_with_no_static_tiling_has_no_ratios_of_code(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "Pool", ThreadPool)
    monkeypatch.setattr(sweep, "measure", measured)
    sweep.main(["--only", TILINGS[-1].name, "--out", str(tmp_path)])
    out = capsys.readouterr().out
    assert "| ours | 1.00 | 1 |" in out and "| sm_80 | 0 | - | - | - | - |" in out


def test_an_interrupted_sweep_keeps_its_rows(tmp_path, monkeypatch):
    path, on_disk = tmp_path / "sweep.csv", []

    def interrupted(measure, tilings):
        yield measured(tilings[0])
        on_disk.extend(csv.DictReader(path.read_text().splitlines()))  # what a kill would leave
        raise KeyboardInterrupt

    monkeypatch.setattr(
        sweep, "Pool", lambda: nullcontext(SimpleNamespace(imap_unordered=interrupted))
    )
    with pytest.raises(KeyboardInterrupt):
        sweep.main(["--out", str(tmp_path)])
    assert [row["tiling"] for row in on_disk] == [TILINGS[0].name] * 9


def assert_right(func, arguments, expected, configs=({}, speed.ALONE, speed.OPTIMIZE)):
    for config in configs:
        result = check(func, TARGET, arguments, gemm.CONFIG | config)
        assert not result.findings
        assert abs(result.outputs[-1] - expected).max() < 5e-3 * abs(expected).max()


@pytest.mark.parametrize(
    ("module", "sizes"),
    [(attention, (1, 192)), (experts, (2, 2, 128, 192)), (sparse, (128, 128, 256))],
    ids=["attention", "experts", "sparse"],
)
def test_a_custom_kernel_gives_numpys_result(module, sizes):
    func, arguments = module.case(*sizes)
    assert_right(func, arguments(), module.expected(*arguments()))
    with pytest.raises(ValueError, match="whole tiles"):
        module.case(*sizes[:-1], 100)


def test_the_split_k_gemm_gives_numpys_result():
    a, b = library.random("float32", 4, 192), library.random("float32", 8, 192)
    func = kernels.split_k_gemm((4, 8, 192), tile=4, ways=8, depth=64)
    assert_right(func, [a, b, np.zeros((4, 8), "float32")], a @ b.T)


@pytest.mark.xdist_group("models")
def test_the_scheduled_gemm_gives_numpys_result():
    a, b = library.random("float16", 2, 128, 192)
    arguments, expected = [a, b, np.zeros((128, 128), "float16")], a.astype("float32") @ b.T
    assert_right(scheduled.gemm(128, 128, 192), arguments, expected, [speed.ALONE, speed.OPTIMIZE])


class GpuWithTriton(PretendGpu):
    """Takes a second for our builds. Triton's are given as their seconds and their error."""

    def outputs(self, lib, name, uploaded):
        a, b, c = uploaded
        error = 0 if isinstance(lib, Built) else lib.error
        return [a, b, (a.astype("float32") @ b.astype("float32").T + error).astype(c.dtype)]

    def timer(self, lib, name, uploaded):
        return lambda: 1 if isinstance(lib, Built) else lib.seconds


@pytest.fixture
def triton_tiles(monkeypatch):
    """Return a function that gives Triton's tiles, in turn, their seconds, errors and bytes."""

    def give(*figures):
        def compile_tiles(peer, arguments, arch):
            asked.extend(peer.tiles)
            made = (SimpleNamespace(seconds=s, error=e, shared_bytes=b) for s, e, b in figures)
            return dict(zip(peer.tiles, made, strict=True))

        asked = []
        monkeypatch.setattr(compiler, "is_installed", lambda: True)
        monkeypatch.setattr(launcher, "compile_tiles", compile_tiles)
        monkeypatch.setattr(launcher, "_module", lambda binary, arguments: binary)
        return asked

    return give


def test_on_a_gpu_triton_gets_a_drafts_own_tile(triton_tiles):
    asked = triton_tiles((3, 0, 0), (2, 0, 0))
    draft = Tiling("int8", "mma", m=64, k=64, layout="plain", epilogue="direct")
    header, row = speed.drafts(GpuWithTriton(None), TARGET, [draft], (64, 128, 256))
    assert "| Over cuBLAS | Over Triton |" in header and row.endswith("|  | 2.00 |")
    assert {tile[:4] for tile in asked} == {(64, 128, 64, 4)}


def test_on_a_gpu_tritons_best_tile_must_be_right_and_fit(triton_tiles, monkeypatch, capsys):
    triton_tiles((5, 0, 0), (4, 0, 0), (3, 100, 0), (2, 0, 1 << 20))
    monkeypatch.setattr(speed.search, "tune", lambda *_: SimpleNamespace(options={}))
    example = library.matmul()
    cases = {"matmul, fp16": lambda: llm.Case(example.func, lambda: example.arguments)}
    header, row, mean, _ = speed.library(GpuWithTriton(None), TARGET, cases)
    assert "optimize over Triton" in header and row.endswith("| 1.00 | 4.00 |")
    assert mean == "| Geometric mean | 1.00 | 1.00 | 1.00 |  |"
    assert capsys.readouterr().err.count("WRONG: Triton") == 1
    assert speed.TRITON.keys() <= llm.CASES.keys()


@needs("cc")
def test_tritons_cubin_is_launched_by_tvm_after_a_flush(tmp_path, monkeypatch):
    stand_in.build(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_GPU_TRACE", str(tmp_path / "trace"))
    monkeypatch.setenv("FAKE_GPU_FAST", "the cubin")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    binary = Binary(b"the cubin", (2, 1, 1), threads=128, shared_bytes=65536, rows=4, scratch=2)
    program = f"""
        import numpy as np, tvm
        from benchmarks.triton_peer.launcher import Binary, _module
        from tvm_smem_merge.autotuner.gpu import Gpu
        arguments = [np.zeros((4, 4), "float16")] * 3
        uploaded = [tvm.runtime.tensor(each, tvm.cuda()) for each in arguments]
        gpu = Gpu(tvm.target.Target("cuda"))
        print(gpu.timer(_module({binary!r}, arguments), "main", uploaded)())
    """
    assert float(python(program)) == pytest.approx(1e-3)
    assert (tmp_path / "trace").read_text().endswith("copy 65536\nlaunch 0\n" * 3)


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
        estimate = Estimate(Cost(wavefronts=5000, round_trips=trips), 4, 1, 0, 1)
        return fit_model.Build(estimate, SimpleNamespace(cycles=estimate.cycles(truth)))

    kernels = {"one": [build(30), build(1)], "other": [build(60), build(10), build(2)]}
    assert fit_model.fitted(kernels).round_trip == pytest.approx(truth.round_trip, rel=0.05)
