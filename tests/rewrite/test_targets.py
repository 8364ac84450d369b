"""What is emitted for each back end besides CUDA."""

import contextlib
import re
import subprocess

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te

from benchmarks import library
from tvm_smem_merge import SharedMemoryLimitError, check, plan
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes.lowering import as_target, lower

from ..fuzz.trial import Trial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers import oclgrind, tint, webgpu
from ..helpers.kit import ON, TWO_PHASES, config, kernel, needs, source
from ..helpers.samples import SAMPLES

A = np.arange(512, dtype="float32").reshape(8, 64)
ARGUMENTS = {"A": A, "X": np.zeros_like(A), "n": 2}
LIBRARY = ["matmul", "softmax", "transpose", "attention_prefill", "attention_decode"]
MIXED_SCOPES = TWO_PHASES.replace("int32[64]", "int32[64] dyn")
TRIPLES = """
    a: float32[192]
    b: float32[64]
    a[T.ramp(tx * 3, 1, 3)] = A[0, T.ramp(tx // 3, 1, 3)]
    b[tx] = A[1, tx]
    X[tx // 8, T.ramp(tx % 8 * 3, 1, 3)] = a[T.ramp(flip * 3, 1, 3)] + T.Broadcast(b[flip], 3)
"""
STRIDED = """
    a: float32[256]
    b: float32[64]
    b[tx] = A[4, tx]
    X[4, tx] = b[flip]
    a[T.ramp(tx, 64, 4)] = A[tx // 16, T.ramp(tx % 16 * 4, 1, 4)]
    X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(flip, 64, 4)]
"""
VIEW_INSIDE = """
    b: float32[64]
    a: float32[128]
    upper = T.decl_buffer((64,), "int32", data=T.address_of(a[n // 2 * 64]), scope="shared")
    b[tx] = A[1, tx]
    a[tx] = A[2, tx]
    a[tx + 64] = A[3, tx]
    sync()
    X[0, tx] = T.reinterpret("float32", upper[flip]) + b[flip]
"""
CONSTANTS = """
    a: float32[64]
    b: int32[128]
    a[tx] = A[0, tx]
    X[0, tx] = a[flip]
    b[tx] = 0
    b[tx + 64] = -1
    X[1, tx] = T.Cast("float32", b[flip * 2] + 5)
"""
BORROWED = [SAMPLES[name][0] for name in ("bool and a word", "int4 viewed as words")]
AWKWARD = [TRIPLES, STRIDED, VIEW_INSIDE, MIXED_SCOPES, CONSTANTS, *BORROWED]


def expected(func):
    return check(func, "sm_80", list(ARGUMENTS.values()), ON).outputs[1]


@pytest.fixture
def example(monkeypatch):
    def made(name, target):
        monkeypatch.setattr(library, "TARGET", as_target(target))
        return library.EXAMPLES[name]().func

    return made


@pytest.mark.parametrize("target", ["gfx90a", "opencl", "metal", "webgpu"])
def test_generated_kernels_are_right(target):
    faults = [Trial(seed, target=target).fault() for seed in range(100, 120)]
    assert set(faults) <= {"", CANNOT_LOWER} and faults.count(CANNOT_LOWER) <= 3


@pytest.mark.parametrize("target", ["gfx90a", "webgpu"])
@pytest.mark.parametrize("body", AWKWARD)
def test_indexing_the_pool_keeps_the_values(body, target):
    result = check(kernel(body), target, list(ARGUMENTS.values()), ON)
    assert not result.findings and (result.outputs[1] == expected(kernel(body))).all()


@pytest.fixture
def rocm(tmp_path):
    """Build with no ROCm installed: link no library, and keep the code object as LLVM wrote it."""

    def keep(code):
        (tmp_path / "kernel.o").write_bytes(code)
        return bytearray(code)

    def build(func, arch="gfx90a"):
        with tvm.transform.PassContext(config=ON):
            module = tvm.tirx.build(func, as_target(arch)).imports[0]
        dump = subprocess.check_output(["readelf", "-x.rodata", tmp_path / "kernel.o"], text=True)
        # A kernel's descriptor starts with its LDS size.
        size = int.from_bytes(bytes.fromhex(re.search(r"0x0+ (\w+)", dump)[1]), "little")
        return size, module.inspect_source("asm"), module.inspect_source("hip")

    pytest.importorskip("tvm.support.rocm")
    hooks = {"tvm_callback_rocm_link": keep, "tvm_callback_rocm_bitcode_path": lambda: []}
    stock = {name: tvm_ffi.get_global_func(name) for name in hooks}
    for name, hook in hooks.items():
        tvm_ffi.register_global_func(name, hook, override=True)
    yield build
    for name, hook in stock.items():
        tvm_ffi.register_global_func(name, hook, override=True)


@needs("readelf")
@pytest.mark.parametrize("case", [*LIBRARY, "sampling", *AWKWARD])
def test_rocm_pools_lds(case, rocm, example):
    func = example(case, "gfx90a") if case in library.EXAMPLES else kernel(case)
    size, assembly, llvm = rocm(func)
    assert size == plan(func, "gfx90a").kernels[0].bytes > 0
    assert "ds_read" in assembly and "ds_write" in assembly
    assert "addrspacecast" not in llvm and not re.search("flat_(load|store)", assembly)


@needs("readelf")
def test_rocm_keeps_volatile_accesses_whole(rocm, example):
    _, assembly, llvm = rocm(example("attention_decode", "gfx90a"))
    assert "load volatile" in llvm and "ds_read_u8" not in assembly


@needs("readelf")
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
@pytest.mark.parametrize("index", ["tx * 4", "T.ramp(tx * 4, 1, 4)", "T.ramp(tx * 4, 2, 2)"])
def test_rocm_stores_zeros(dtype, index, rocm):
    zero = f"T.Broadcast(T.{dtype}(0), {index[-2]})" if "ramp" in index else "0"
    func = kernel(f"a: {dtype}[256]\na[{index}] = {zero}\nX[0, tx] = a[flip * 4]")
    assert "ds_write" in rocm(func)[1]
    result = check(func, "gfx90a", [A, A, 2], ON)
    assert not result.findings and not result.outputs[1][0].any()


@needs("readelf")
def test_rocm_pools_nibbles_by_the_word_and_else_says_that_it_did_not(rocm):
    whole = """
        a: int4[512]
        b: float32[64]
        a[T.ramp(tx * 8, 1, 8)] = T.reinterpret("int4x8", T.Cast("int32", A[0, tx]))
        X[0, tx] = T.Cast("float32", T.reinterpret("int32", a[T.ramp(flip * 8, 1, 8)]))
        b[tx] = A[1, tx]
        X[1, tx] = b[flip]
    """
    assert rocm(kernel(whole))[0] == 256
    single = 'a: int4[64]\na[tx] = T.Cast("int4", A[0, tx])\nX[0, tx] = T.Cast("float32", a[flip])'
    with pytest.warns(MergeWarning, match="'main' is not merged on gfx90a, as an access to 'a'"):
        assert "ds_write" in rocm(kernel(single))[1]


@needs("readelf")
@pytest.mark.parametrize("arch", ["gfx803", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_each_amd_barrier_waits_for_earlier_lds_accesses(arch, rocm):
    outstanding, barriers = False, 0
    for line in map(
        str.strip,
        rocm(kernel(MIXED_SCOPES.replace("64", "128"), threads=128), arch)[1].splitlines(),
    ):
        barriers += (is_barrier := line.startswith("s_barrier"))
        assert not (is_barrier and outstanding)
        is_wait = re.search(r"lgkmcnt\(0\)|dscnt 0x0", line)
        outstanding = line.startswith("ds_") or (outstanding and not is_wait)
    assert barriers


def test_rocm_limits_follow_the_chip():
    limits = [plan(kernel(TWO_PHASES), chip).kernels[0].limit for chip in ("gfx942", "gfx950")]
    assert limits == [64 * 1024, 160 * 1024]


@needs("oclgrind-kernel")
@pytest.mark.parametrize("body", [*AWKWARD, SAMPLES["a reduction's scratch"][0]])
def test_opencl_runs_on_one_static_pool(body, tmp_path):
    code = source(kernel(body), ON, "opencl")
    assert re.findall(r"__local (\w+) (\w+)\[", code) == [("uint4", "buf_shmem_ptr")]
    outputs, complaints = oclgrind.run(code, 64, ARGUMENTS, tmp_path)
    assert (complaints, outputs["X"]) == ("", expected(kernel(body)).ravel().tolist())


@pytest.mark.xdist_group("models")  # dlight imports TVM's tensor intrinsics, which is slow
@pytest.mark.parametrize("name", LIBRARY)
def test_metal_has_one_aligned_pool(name, example):
    func = example(name, "metal")
    code, (reported,) = source(func, ON, "metal"), plan(func, "metal").kernels
    pool = ("uint4", "buf_shmem", str(reported.bytes // 16))
    assert re.findall(r"threadgroup (\w+) (\w+)\[(\d+)\];", code) == [pool]
    casts = re.findall(r"\(\(([\w ]+)\*\)\(?&?\(*buf_shmem", code)
    assert casts and all("threadgroup" in cast for cast in casts)


def test_metal_names_no_type_that_it_lacks():
    code = source(kernel(SAMPLES["int4 viewed as words"][0]), ON, "metal")
    assert "threadgroup uint4 buf_shmem[16];" in code and "threadgroup uchar* nibbles_ptr" in code


def test_metal_gets_its_barriers_and_its_limit():
    assert source(kernel(MIXED_SCOPES), ON, "metal").count("threadgroup_barrier(") == 3
    rows = "for i in range(129):\n    a[i * 64 + tx] = A[0, tx]\nX[0, tx] = a[n]"
    with pytest.raises(SharedMemoryLimitError, match="over the limit of 32,768"):
        source(kernel(f"a: float32[8256]\n{rows}"), ON, "metal")


@pytest.mark.parametrize("name", LIBRARY)
@pytest.mark.filterwarnings("ignore:these kernels take more than")
def test_wgsl_is_valid_and_of_the_plans_size(name, example):
    func = example(name, "webgpu")
    code = source(func, ON, "webgpu")
    webgpu.pipeline(code)
    arrays = re.findall(r"var<workgroup> buf_shmem\w* : array<(?:vec(\d)<)?.(\d+)>?, (\d+)>", code)
    assert len(arrays) == code.count("var<workgroup>")
    size = sum(int(lanes or 1) * int(bits) // 8 * int(count) for lanes, bits, count in arrays)
    assert size == plan(func, "webgpu").kernels[0].bytes


@tint.needed
@pytest.mark.filterwarnings("ignore:these kernels take more than")
def test_tint_takes_what_it_took_without_the_flag(example):
    skipping = "for k in range(4):" + TWO_PHASES.replace("flip", "tx")
    skipping += "    if A[k, tx] < 0:\n        continue\n    X[2, tx] += 1"
    trials = (Trial(seed, target="webgpu") for seed in range(60))
    funcs = [kernel(skipping), *map(kernel, AWKWARD), *(example(n, "webgpu") for n in LIBRARY)]
    certain, pairs = len(funcs), []
    for func in funcs + [trial.func for trial in trials]:
        with contextlib.suppress(tvm.error.InternalError):
            pairs.append([source(func, given, "webgpu") for given in ({}, ON)])
    without, merged = (tint.errors(sources) for sources in zip(*pairs, strict=True))
    assert [ours for stock, ours in zip(without, merged, strict=True) if ours and not stock] == []
    assert not merged[0] and merged.count("") > certain
    forced = pairs[0][1].replace("continue;", "workgroupBarrier(); continue;")
    assert "uniform" in tint.errors([forced])[0]


@pytest.mark.parametrize("body", AWKWARD)
def test_wgsl_gives_the_right_values(body):
    output = webgpu.run(source(kernel(body), ON, "webgpu"), ARGUMENTS)
    assert (output == expected(kernel(body)).ravel()).all()


def test_on_webgpu_words_share_and_halves_lie_apart():
    func = kernel(TWO_PHASES + "    c: float16[64]\n    c[tx] = 1\n    X[2, tx] = c[flip]")
    code = source(func, ON, "webgpu")
    assert re.findall(r"var<workgroup> \w+ : (.*);", code) == ["array<u32, 64>", "array<f16, 64>"]
    assert "bitcast<i32>(" in code
    assert "each element type in an array of its own" in str(plan(func, "webgpu"))


@pytest.mark.parametrize("body", [CONSTANTS, VIEW_INSIDE + "    upper[tx] = -1"])
def test_wgsl_casts_no_constant_to_a_float(body):
    """wgpu allows it, but the language does not where the float is a NaN."""
    code = source(kernel(body), ON, "webgpu")
    assert "-1i" in code and "bitcast<f32>(-1i)" not in code


def test_on_webgpu_no_barrier_rests_on_a_promise():
    func = kernel("""
        a: float32[64]
        b: float32[64]
        if T.tvm_thread_invariant(X[7, 0] > 0):
            a[tx] = A[0, tx]
            X[0, tx] = a[tx]
            b[tx] = A[1, tx]
            X[1, tx] = b[tx]
    """)
    assert [plan(func, t).kernels[0].barriers_added for t in ("metal", "webgpu")] == [1, 0]


def test_a_bounded_size_can_be_static():
    func = kernel("""
        a: float32[T.min(n, 64)] dyn
        for i in range(T.min(n, 64)):
            a[i] = A[0, i]
        X[0, tx] = a[0]
    """)
    assert plan(func, "metal").kernels[0].bytes == 256


def test_cpu_code_is_unchanged():
    a = te.placeholder((64,), name="a")
    b = te.compute((64,), lambda i: a[i] + 1, "b")
    func = te.create_prim_func([a, te.compute((64,), lambda i: b[63 - i] * 2, "c")])

    def built(given):
        with tvm.transform.PassContext(config=given):
            return tvm.tirx.build(func, "llvm").inspect_source()

    assert built(ON) == built({})


@pytest.mark.parametrize("target", ["vulkan", {"kind": "nvptx", "mcpu": "sm_80"}])
def test_another_gpu_is_lowered_as_by_stock_tvm_with_one_warning(target):
    mod = tvm.IRModule({n: kernel(TWO_PHASES).with_attr("global_symbol", n) for n in "fg"})
    with pytest.warns(MergeWarning, match="does not support") as caught:
        ours = lower(mod, target, config(scope="static"))
    assert len(caught) == 1
    for name in ("f_kernel", "g_kernel"):
        assert tvm_ffi.structural_equal(ours[name], lower(mod, target)[name])
