"""The commands and the tuner's process, with a stand-in for CUDA's driver."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from tvm_smem_merge import demo
from tvm_smem_merge.autotuner import machine
from tvm_smem_merge.cli import main

from ..helpers import ROOT, stand_in
from ..helpers.kit import TWO_PHASES, needs, python, script
from ..helpers.samples import MODULE, RING

pytestmark = needs("cc")
IMPORTS = "import tvm\nfrom tvm.script import ir as I, tirx as T\n"
OVER_THE_STATIC_LIMIT = "a: float32[16384]\na[tx * 260] = A[0, tx]\nX[0, tx] = a[flip * 260]"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    stand_in.build(folder := tmp_path_factory.mktemp("stand_in"))
    return folder


@pytest.fixture(autouse=True)
def gpu(libraries, tmp_path, monkeypatch):
    """Give the processes that a test starts a GPU, for which any attempt to compile fails."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "no compiler")
    monkeypatch.delenv("TVM_COMPILE_FORCE_FALLBACK")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compiler(gpu, libraries, monkeypatch):
    monkeypatch.setenv("PATH", str(libraries / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def command(line, text):
    Path("kernel.py").write_text(IMPORTS + text)
    return run("-m", "tvm_smem_merge", *line.split())


def test_the_demo_compiles_nothing_and_leaves_tvm_compiling():
    program = """
        import tvm
        from tvm_smem_merge import demo
        print(demo.text())
        try:
            tvm.compile(demo.gemm(), "cuda")
        except ValueError as error:
            print(error)
    """
    text, _, error = python(program).rpartition("\n")
    assert text == demo.text() and "Invalid TVM_CUDA_COMPILE_MODE" in error


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("plan kernel.py --target cuda", 1),
        ('check kernel.py --target {"kind":"cuda"}', 1),
        ("check kernel.py --target sm_90", 0),
        pytest.param("plan kernel.py --target sm_80 --ptxas", 0, marks=needs("nvcc")),
    ],
)
def test_plan_and_check_ignore_the_card(line, status, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_GPU_ARCH", "75")
    done = command(line, script(OVER_THE_STATIC_LIMIT))
    assert done.returncode == main(line.split()) == status
    assert done.stdout == capsys.readouterr().out


def test_tuning_refuses_a_target_that_the_card_cannot_run(compiler, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_ARCH", "86")
    done = command("tune kernel.py --target sm_90a", script(RING))
    assert done.returncode == 2 and "sm_86" in done.stderr and "sm_90a" in done.stderr


def test_tuning_without_a_compiler_names_the_extra(monkeypatch):
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE")
    hide_the_bindings = "import sys\nsys.modules['cuda'] = None\n"
    done = command("tune kernel.py --target sm_80", hide_the_bindings + script(RING))
    assert done.returncode == 2 and "tvm_smem_merge[cuda]" in done.stderr


@pytest.mark.parametrize(
    ("headers", "options", "words"),
    [
        ("", "", "CUDA's headers.*CUDA_PATH"),
        ("include/cuda_runtime.h include/cccl/cuda/std/cstdint", "", "libcu.*EXTRA_OPTS"),
        ("include/cuda_runtime.h include/cccl/cuda/std/cstdint", "-Iinclude/cccl", ""),
        ("include/cuda_runtime.h include/cuda/std/cstdint", "", ""),
        ("targets/x/include/cuda_runtime.h targets/x/include/cccl/cuda/std/cstdint", "", ""),
    ],
)
def test_nvrtc_must_find_its_headers(headers, options, words, monkeypatch):
    for header in map(Path, headers.split()):
        header.parent.mkdir(parents=True, exist_ok=True)
        header.touch()
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE")
    monkeypatch.setenv("CUDA_PATH", ".")
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", options)
    monkeypatch.setattr(machine, "find_spec", bool)  # as if cuda-bindings were installed
    with pytest.raises(RuntimeError, match=words) if words else nullcontext():
        machine._require_cuda_compiler()


def test_a_fault_a_crash_and_a_hang_each_cost_one_candidate(compiler, monkeypatch):
    """The script has no ``__main__`` guard, so a worker that ran it again would not get far."""
    monkeypatch.setenv("FAKE_GPU_FAULT", "wait_group_0(")
    monkeypatch.setenv("FAKE_GPU_ABORT", "wait_group_1(")
    monkeypatch.setenv("FAKE_GPU_HANG", "wait_group_2(")
    monkeypatch.setenv("FAKE_GPU_FAST", "float a_ptr[64]")
    tuning = """
from tvm_smem_merge.passes.lowering import as_target
from tvm_smem_merge.autotuner import search, worker

worker.GRACE_SECONDS = 3
search.CANDIDATES = {n: {"pipeline_stages": n} for n in (1, 2, 3, 4)}
for trial in search.tune({"main": main}, as_target("sm_80")).trials:
    print(trial.fault or trial.is_kept)
"""
    Path("script.py").write_text(IMPORTS + script(RING) + tuning)
    baseline, fault, crash, hang, flag_off = run("script.py").stdout.splitlines()
    assert "illegal memory access" in fault and "crashed" in crash and "did not finish" in hang
    assert (baseline, flag_off) == ("False", "True")


def test_a_baseline_that_faults_is_an_error(compiler, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_FAULT", "main_kernel")
    done = command("tune kernel.py --target sm_80", script(RING))
    assert done.returncode == 2 and not Path("kernel.options.json").exists()
    assert "baseline fails" in done.stderr and "illegal memory access" in done.stderr


def test_l2_is_flushed_before_each_timed_call(compiler, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_TRACE", "trace")
    program = f"""
        import numpy as np, tvm
        from tvm_smem_merge.autotuner.gpu import Gpu
        func, gpu = tvm.script.from_source({script(TWO_PHASES)!r}), Gpu(tvm.target.Target("cuda"))
        a = np.zeros((8, 64), "float32")
        print(gpu.timer(tvm.tirx.build(func, "cuda"), "main", gpu.upload(func, [a, a, 0]))())
    """
    assert float(python(program)) == 0.002
    _warm_up, *timed = Path("trace").read_text().splitlines()
    assert timed == ["copy 65536", "launch 0"] * 3


def test_tuning_takes_helpers_vectors_and_bools_on_the_local_card(compiler, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_ARCH", "90")
    monkeypatch.setenv("FAKE_GPU_FAST", "float a_ptr[64]")
    parameters = 'V: T.Buffer((4,), "float16x4"), M: T.Buffer((4,), "bool"), b: T.bool, u: T.uint32'
    done = command("tune kernel.py --target cuda", MODULE.replace("(A: ", f"({parameters}, A: "))
    assert done.returncode == 0 and "fails" not in done.stdout, done.stderr
    options = json.loads(Path("kernel.options.json").read_text())
    assert options == {"kernels": {"flip_kernel": {"merge": False}}}
