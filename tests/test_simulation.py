"""The tracer of machine code and the simulated benchmarks, with a fake for Accel-Sim."""

import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gemm, library, llm, speed
from benchmarks.comparison import ALONE, OPTIMIZE
from benchmarks.simulation import (
    JOBS,
    Figures,
    Job,
    SetupError,
    Simulator,
    banks,
    host,
    jobs,
    measure,
    tables,
)
from benchmarks.simulation.accel_sim import DIFFERENCES, SHIPPED_CONFIGS
from benchmarks.simulation.errors import TraceError, WrongOutputError
from benchmarks.simulation.trace import Trace
from benchmarks.simulation.tracer import sass
from benchmarks.simulation.tracer.machine import GLOBAL_BASE, Access, Launch, Machine
from benchmarks.tilings import Tiling
from benchmarks.triton_peer.tiles import Peer, Tile
from tvm_smem_merge import demo

from .helpers.kit import kernel

needs_tools = pytest.mark.skipif(
    not (shutil.which("nvcc") and sass.find_nvdisasm()), reason="needs nvcc and nvdisasm"
)
LANES = np.arange(32)

# It logs what it was given, and takes 1,000 cycles, or 500 if the kernel has async copies.
FAKE = f"""#!{sys.executable}
import json, pathlib, sys
trace = pathlib.Path("kernel-1.traceg").read_text()
commands = pathlib.Path(sys.argv[sys.argv.index("-trace") + 1]).read_text()
with open(sys.argv[0] + ".log", "a") as log:
    print(json.dumps(dict(options=sys.argv[1:], commands=commands, trace=trace)), file=log)
print("gpu_tot_sim_cycle =", 500 if "LDGSTS" in trace else 1000)
print("gpu_tot_issued_cta =", trace.count("#BEGIN_TB"))
"""


@pytest.fixture
def simulator(tmp_path, monkeypatch):
    """Return a fake that is laid out as Accel-Sim is, use an empty cache, and hide Triton."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in (*SHIPPED_CONFIGS, "bin/release/accel-sim.out"):
        path = tmp_path / "accel-sim/gpu-simulator" / name
        path.parent.mkdir(parents=True)
        path.touch()
    path.write_text(FAKE)
    path.chmod(0o755)
    return Simulator.find(path)


def runs(simulator):
    log = simulator.program.with_name("accel-sim.out.log")
    return [json.loads(line) for line in log.read_text().splitlines()]


def assembled(*lines, blocks=1):
    """Return a machine for blocks of one warp, with 1 KiB each of global and shared memory."""
    listing = "".join(f"/*{16 * i:04x}*/ {line} ;\n" for i, line in enumerate(lines))
    code = sass.Kernel(sass.parse(listing), registers=16, spilled_bytes=0, static_bytes=1024)
    launch = Launch((blocks, 1, 1), (32, 1, 1), 0, np.uint64(GLOBAL_BASE).tobytes())
    return Machine(code, launch, np.zeros(1024, np.uint8))


def job_of(example):
    return Job(
        lambda: llm.Case(example.func, lambda: example.arguments),
        lambda *_: example.expected,
        example.output,
    )


def small_gemm(tiling):
    size = tiling.m, tiling.n, 8 * tiling.k
    arguments, expected = gemm.problem(tiling, size)
    example = library.Example(gemm.gemm(tiling, size), arguments, 2, expected)
    return replace(job_of(example), config=gemm.CONFIG)


@pytest.mark.parametrize(
    ("addresses", "width", "expected"),
    [
        (LANES * 4, 4, 1),
        (LANES * 0, 4, 1),
        (LANES * 2, 2, 1),
        (LANES * 8, 4, 2),
        (LANES * 128, 4, 32),
        (LANES * 132, 4, 1),
        (LANES * 8, 8, 2),
        (LANES // 2 * 8, 8, 1),
        (LANES * 16, 16, 4),
        (LANES * 64, 16, 16),
        (LANES * 80, 16, 4),
    ],
)
def test_wavefronts_count_bank_conflicts(addresses, width, expected):
    assert banks.wavefronts(Access("shared", addresses, width, LANES >= 0)).tolist() == [expected]


def test_idle_lanes_cause_no_conflicts():
    threads = np.arange(64)
    assert banks.wavefronts(Access("shared", threads * 128, 4, threads < 3)).tolist() == [3, 0]


TWO_LANES_STORE = (
    "S2R R0, SR_TID.X",
    "LDS R1, [R0.X8]",
    "ISETP.GE.AND P0, PT, R0, 0x2, PT",
    "@P0 EXIT",
    "IMAD.WIDE R2, R0, 0x4, c[0x0][0x160]",
    "STG.E [R2.64], R0",
    "EXIT",
)


def test_the_trace_has_accel_sims_format(simulator):
    machine = assembled(*TWO_LANES_STORE)
    assert simulator.cycles(Trace(machine), cold=False) == 1000
    assert machine.spaces["global"].view("int32")[:3].tolist() == [0, 1, 0]
    (run,) = runs(simulator)
    header, _, body = run["trace"].partition("#\n")
    assert {"-block dim = (32,1,1)", "-shmem = 1024", "-nregs = 16"} < set(header.splitlines())
    assert body.splitlines() == [
        "#BEGIN_TB",
        "thread block = 0,0,0",
        "warp = 0",
        "insts = 7",
        "0 ffffffff 1 R0 S2R 0 0 0",
        "10 3 1 R1 LDS 1 R0 4 1 0x1000 128 0",
        "20 ffffffff 0 ISETP.GE.AND 1 R0 0 0",
        "30 fffffffc 0 EXIT 0 0 0",
        "40 3 1 R2 IMAD.WIDE 1 R0 0 0",
        "50 3 0 STG.32 2 R2 R0 4 0 0x40000000 0x40000004 0",
        "60 3 0 EXIT 0 0 0",
        "#END_TB",
    ]
    assert run["commands"] == "MemcpyHtoD,0x40000000,512\nkernel-1.traceg\n"


def test_one_sm_gets_its_share_of_a_cold_launch(simulator):
    simulator.cycles(Trace(assembled(*TWO_LANES_STORE, blocks=217)), cold=True)
    (run,) = runs(simulator)
    assert run["trace"].count("#BEGIN_TB") == 3 and run["commands"] == "kernel-1.traceg\n"


def test_our_settings_follow_the_shipped_ones(simulator):
    simulator.cycles(Trace(assembled("EXIT")), cold=True)
    options = runs(simulator)[0]["options"]
    configs = [options[i + 1] for i, each in enumerate(options) if each == "-config"]
    source = simulator.program.parents[2]
    assert configs == [*(str(source / name) for name in SHIPPED_CONFIGS), str(DIFFERENCES)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("TEX.LL R0, R1", "does not know the instruction TEX.LL"),
        ("MOV R0, c[0x4][0x0]", "does not know the operand"),
        ("MOV R0, c[0x2][0x0]", "past the end of its bank"),
        ("LDS R0, [0x2]", "shared memory is misaligned or out of bounds"),
        ("LDG.E R0, [R2.64]", "global memory is misaligned or out of bounds"),
    ],
)
def test_the_tracer_refuses(line, complaint):
    with pytest.raises(TraceError, match=complaint):
        Trace(assembled(line, "EXIT"))


def test_ptxass_literals_are_read_from_their_bank(monkeypatch):
    listing = """
//--------------------- .nv.constant0.k ---
        /*0000*/ .byte 0xff, 0xff, 0xff, 0xff
//--------------------- .nv.constant2.k ---
        /*0000*/ .byte 0x00, 0x01, 0x00, 0x00, 0x07, 0x00, 0x00, 0x00
//--------------------- .text.k ---
        .sectioninfo @"SHI_REGISTERS=24"
        /*0000*/ IMAD.WIDE R2, RZ, RZ, c[0x2][0x0] ;
        /*0010*/ STL.64 [RZ], R2 ;
        /*0020*/ EXIT ;
"""
    printed = SimpleNamespace(returncode=0, stdout=listing)
    monkeypatch.setattr(sass, "require_tools", lambda: ("nvcc", "nvdisasm"))
    monkeypatch.setattr(sass, "subprocess", SimpleNamespace(run=lambda *_, **__: printed))
    code = sass.load_kernel(b"")
    machine = Machine(code, Launch((1, 1, 1), (32, 1, 1), 0, b""), np.zeros(0, np.uint8))
    Trace(machine)
    assert (code.registers, code.spilled_bytes) == (24, 8)
    assert machine.spaces["local"].view("int32")[:2].tolist() == [256, 7]


def test_the_host_code_gives_the_launch():
    func, arguments = llm.softmax(5, 1000, dynamic=True)
    x, _ = given = arguments()
    program = host.prepare(func, given, ALONE)
    assert program.launch.grid == (5, 1, 1) and program.launch.block == (256, 1, 1)
    assert np.frombuffer(program.launch.parameters, "int64")[0] == GLOBAL_BASE
    assert np.array_equal(program.arrays[0], x.ravel())


@needs_tools
def test_tensor_cores_and_direct_copies_run_to_numpys_result(simulator):
    job = small_gemm(Tiling("int8", m=32, n=32, k=64, stages=2, epilogue="direct"))
    figures = measure(job, ALONE, simulator)
    assert (figures.cycles, figures.threads, figures.blocks_run) == (500, 128, 1)
    assert figures.shared_bytes == 2 * 64 * 80


@needs_tools
def test_attention_runs_to_numpys_result(simulator):
    sizes = llm.Attention(queries=1, keys=48, heads=4, key_heads=1)
    job = replace(JOBS["decode_sparse"], case=lambda: llm.paged_decode(sizes))
    assert measure(job, OPTIMIZE, simulator).instructions > 0


def copy_job(rows):
    a = library.random("float32", 8, 64)
    func = kernel(f"for i in range({rows}):\n    X[i, tx] = A[i, flip]")
    return job_of(library.Example(func, [a, np.zeros_like(a), 0], 1, a[:, ::-1]))


@needs_tools
def test_a_source_is_simulated_once_but_always_checked(simulator):
    job = copy_job(rows=8)
    assert measure(job, {}, simulator) == measure(job, ALONE, simulator)
    with pytest.raises(WrongOutputError, match="differs from numpy's"):
        measure(replace(job, expected=lambda a, *_: a), {}, simulator)
    assert len(runs(simulator)) == 1
    simulator.configs[0].write_text("-gpgpu_l1_latency 1")
    measure(job, {}, simulator)
    assert len(runs(simulator)) == 2


@needs_tools
def test_a_kernel_that_leaves_out_results_gets_no_figure(simulator, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "LIBRARY", {"whole": copy_job(rows=8), "short": copy_job(rows=7)})
    assert speed.main(["--simulate", str(simulator.program), "--only", "library"]) == 1
    out, err = capsys.readouterr()
    assert "| whole | 1.00 | 1.00 |" in out
    assert "| short | - | - |" in out and "| Geometric mean | - | - |" in out
    assert "No figure for short, optimize: the blocks wrote 448 results, not 512" in err


@needs_tools
def test_a_draft_is_compared_with_its_twin(simulator, monkeypatch, capsys):
    draft, twin = copy_job(rows=8), small_gemm(Tiling(m=32, n=32, stages=3, epilogue="direct"))
    monkeypatch.setattr(jobs, "DRAFTS", {"chosen": draft, "other": None})
    monkeypatch.setattr(jobs, "BY_HAND", {"chosen": twin})
    assert speed.main(["--simulate", str(simulator.program), "--kernels", "chosen"]) == 0
    out = capsys.readouterr().out
    assert "simulated" in out and "| chosen | 1.00 | 1.00 | 0.50 |" in out
    assert "| Geometric mean | 1.00 | 1.00 | 0.50 |" in out


# Its kernel is plain CUDA. Four stages bring an async copy, five a wrong sum, and six a failure.
FAKE_TRITON = """
import inspect, string, subprocess, sys, tempfile
from pathlib import Path
from types import SimpleNamespace

SOURCE = string.Template('''
extern "C" __global__ void matmul(signed char *a, signed char *b, int *c, int rows, void *scratch) {
  if ($num_stages == 4) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(0), "l"(a));
  for (int at = threadIdx.x; at < $DOWN * $ACROSS; at += blockDim.x) {
    int i = blockIdx.y * $DOWN + at / $ACROSS, j = blockIdx.x * $ACROSS + at % $ACROSS;
    if (i >= rows) return;
    int sum = $num_stages == 5;
#pragma unroll 1
    for (int k = 0; k < $DEPTH; k++)
      sum += a[i * $DEPTH + k] * b[j * $N_STRIDE + k * $K_STRIDE];
    c[i * $WIDTH + j] = sum;
  }
}''')
for name in ("language", "compiler", "backends", "backends.compiler"):
    sys.modules[f"triton.{name}"] = sys.modules[__name__]
language = sys.modules[__name__]
tensor = constexpr = None
ASTSource = GPUTarget = lambda *given: given

def jit(function):
    return SimpleNamespace(arg_names=list(inspect.signature(function).parameters))

def compile(source, target, options):
    kernel, signature, constants, _ = source
    assert "tvm" not in sys.modules and list(signature) == kernel.arg_names
    if options["num_stages"] == 6:
        raise ValueError("too many stages")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(SOURCE.substitute(constants | options))
        command = ["nvcc", "-cubin", "--keep", f"-arch=sm_{target[1]}", "k.cu"]
        subprocess.run(command, cwd=folder, check=True)
        asm = {"cubin": Path(folder, "k.cubin").read_bytes()}
        asm["ptx"] = Path(folder, "k.ptx").read_text()
    return SimpleNamespace(asm=asm, metadata=SimpleNamespace(shared=16))
"""


def test_with_no_triton_there_is_no_column_for_it(simulator, monkeypatch, capsys):
    monkeypatch.setattr(tables, "measure", lambda *_: Figures(1, 255, 8, *[1] * 6))
    monkeypatch.setattr(speed, "require_tools", lambda: None)
    assert (
        speed.main(["--simulate", str(simulator.program), "--kernels", "matmul_f16|mma$|moe"]) == 0
    )
    out = capsys.readouterr().out
    assert "Triton" not in out and "| fused_moe | 1.00 | 1.00 | 255 (spills), " in out


@needs_tools
def test_tritons_best_tile_counts_if_all_are_right(simulator, tmp_path, monkeypatch, capsys):
    (tmp_path / "triton.py").write_text(FAKE_TRITON)
    monkeypatch.delitem(sys.modules, "triton")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    a, b = llm.sample("int8", 3, 16), llm.sample("int8", 16, 8)
    job = job_of(library.Example(None, [a, b, np.zeros((3, 8), "int32")], 2, a.astype(int) @ b))
    stages = {"right": (3, 4), "wrong": (5,), "failing": (6,)}
    peers = {
        name: Peer(tuple(Tile(4, 8, 16, 1, each) for each in own), k_by_n=True)
        for name, own in stages.items()
    }
    monkeypatch.setattr(tables, "measure", lambda *_: Figures(2000, *[1] * 8))
    monkeypatch.setattr(jobs, "LIBRARY", dict.fromkeys([*stages, "other"], job))
    monkeypatch.setattr(jobs, "TRITON", peers)
    assert speed.main(["--simulate", str(simulator.program), "--only", "library"]) == 1
    out, err = capsys.readouterr()
    assert "| `optimize` over Triton |" in out and "| right | 1.00 | 1.00 | 0.25 |" in out
    assert "| wrong | 1.00 | 1.00 | - |" in out and "| other | 1.00 | 1.00 |  |" in out
    assert "| Geometric mean | 1.00 | 1.00 | - |" in out
    assert "wrong, Triton: the output differs from numpy's" in err
    assert "failing, Triton: Triton failed: ValueError: too many stages" in err


def test_a_schedule_that_stock_tvm_cannot_run_says_why(simulator, monkeypatch):
    def figures(job, config, _):
        return Figures(1000 if config == OPTIMIZE else 3000, 64, 0, 32768, 128, 2, 1, 1, 1)

    monkeypatch.setattr(tables, "measure", figures)
    mixed = gemm.gemm(Tiling("int8", "wmma", k=128, epilogue="strip"), (128, 128, 256))
    funcs = {"large": demo.gemm(128), "mixed": mixed, "small": copy_job(8).case().func}
    given = {name: Job(partial(llm.Case, func, list), None) for name, func in funcs.items()}
    lines = list(tables.Tables(simulator).footprints(given))
    assert lines[1::3] == [
        "| large | off | 58,368 (does not fit) | - | - | - |",
        "| mixed | off | does not build | - | - | - |",
        "| small | off | 32,768 | 2 | 64 | 1.00 |",
    ]
    assert lines[3] == "| large | optimize | 32,768 | 2 | 64 | 3.00 |"


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ("#!/bin/sh\necho no library >&2; exit 127", "did not finish the trace: no library"),
        ("#!/bin/sh\necho gpu_tot_sim_cycle = 9; echo gpu_tot_issued_cta = 0", "did not finish"),
        ("not a program", "does not start"),
    ],
)
def test_a_failing_simulator_gives_no_cycles(simulator, program, complaint):
    simulator.program.write_text(program)
    with pytest.raises(SetupError, match=complaint):
        simulator.cycles(Trace(assembled("EXIT")), cold=True)


def complaint(capsys, *arguments):
    assert speed.main(["--simulate", *map(str, arguments)]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    return err


def test_a_missing_simulator_or_kernel_is_named(simulator, tmp_path, capsys):
    assert "is not a program" in complaint(capsys, tmp_path / "absent")
    assert "matches none of matmul_f16" in complaint(capsys, simulator.program, "--kernels", "^$")


def test_a_moved_simulator_needs_its_source(simulator, tmp_path, capsys):
    moved = simulator.program.rename(tmp_path / "moved")
    assert "--simulator-source" in complaint(capsys, moved)
    assert Simulator.find(moved, tmp_path / "accel-sim").configs == simulator.configs


def test_missing_tools_are_named(simulator, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert "nvcc, from the CUDA toolkit" in complaint(capsys, simulator.program)
    (tmp_path / "nvcc").touch(0o755)
    assert "pip install nvidia-cuda-nvdisasm" in complaint(capsys, simulator.program)
    packaged = tmp_path / "nvidia/cu13/bin/nvdisasm"
    packaged.parent.mkdir(parents=True)
    packaged.touch(0o755)
    assert sass.find_nvdisasm() == str(packaged)
