"""AMD's direct loads, and the layout options on targets other than CUDA."""

import contextlib
import re

import numpy as np
import pytest
import tvm

from benchmarks import amd
from tvm_smem_merge import CheckError, check, plan
from tvm_smem_merge.pipeline.lowering import lower

from . import oclgrind, tint, webgpu
from .fuzz.loops import LoopTrial
from .fuzz.tiles import TileTrial
from .fuzz.trial import REFUSED
from .kit import ON, config, kernel, needs, source

ALL = {"avoid_bank_conflicts": True, "coalesce_copies": True, "direct_copies": True}
DIRECT = {"direct_copies": True}
ROWS = "for i in range(8):\n    a[i * 128 + tx] = {}"
COPIES = {
    "plain": ROWS.format("A[i, tx]"),
    "a gather": ROWS.format('A[T.Cast("int32", A[0, i * 4 + tx // 32]) % 8, tx]'),
    "masked rows": ROWS.format("T.if_then_else(tx // 16 + i < n * 3, A[i, tx], 0)"),
    "masked lanes": ROWS.format("T.if_then_else(tx % 8 < n, A[i, tx], 7)"),
    "strided": "for i in range(8):\n    a[tx * 8 + i] = A[tx // 16, tx % 16 * 8 + i]",
    "vectors": "a[T.ramp(tx * 8, 1, 8)] = A[tx // 16, T.ramp(tx % 16 * 8, 1, 8)]",
}
COLUMNS = "for i in range(8):\n    X[i, tx] = a[(i * 128 + tx) % 16 * 64 + (i * 128 + tx) // 16]"


def transpose(copy, dtype="float32"):
    copy = copy.replace(", 0)", f", T.{dtype}(0))").replace(", 7)", f", T.{dtype}(7))")
    return kernel(f"a: {dtype}[1024]\n{copy}\nsync()\n{COLUMNS}", threads=128, dtype=dtype)


def arguments(dtype="float32", threads=128):
    a = np.random.default_rng(0).integers(0, 100, (8, threads)).astype(dtype)
    return [a, np.zeros_like(a), 3]


def is_right(func, arch, options, dtype="float32"):
    ours = check(func, arch, arguments(dtype), config(**options))
    theirs = check(func, "sm_80", arguments(dtype))
    return not ours.findings and np.array_equal(ours.outputs[1], theirs.outputs[1])


def lines(func, arch="gfx942", **options):
    return amd.instructions(amd.assembly(func, config(**options), arch))


def loads(code):
    return {line.split()[0] for line in code if "load_lds" in line}


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("options", [DIRECT, ALL], ids=["direct", "all"])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_goes_straight_to_lds(name, options, dtype):
    func = transpose(COPIES[name], dtype)
    code = lines(func, **options)
    if name != "masked lanes" or dtype == "float32":
        assert loads(code) == {"global_load_lds_dword"}
    assert is_right(func, "gfx942", options, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_whole_vectors_need_no_ordinary_store(arch, dtype):
    code = lines(func := transpose(COPIES["vectors"], dtype), arch, **DIRECT)
    assert loads(code) == {"global_load_lds_dword" + "x4" * (arch == "gfx950")}
    assert not any(line.startswith("ds_write") for line in code)
    last = max(i for i, line in enumerate(code) if "load_lds" in line)
    assert any("vmcnt(0)" in line for line in code[last : code.index("s_barrier")])
    assert is_right(func, arch, DIRECT, dtype)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", ["plain", "a gather", "masked lanes", "vectors"])
def test_a_new_layout_is_still_loaded_directly(name, arch):
    func = transpose(COPIES[name])
    traffic = plan(func, arch, **ALL).kernels[0].traffic[0]
    assert loads(lines(func, arch, **ALL)) and is_right(func, arch, ALL)
    assert traffic.after <= 2 * traffic.ideal_after < traffic.before


@pytest.mark.parametrize(
    ("copy", "arch", "reason"),
    [
        (ROWS.format("A[i, tx] * 2"), "gfx942", "converts or computes"),
        (COPIES["plain"], "gfx90a", "no such instruction"),
        (COPIES["plain"], "gfx1100", "no such instruction"),
        (COPIES["plain"] + "\nsync()\na[tx * 2] = A[0, tx]", "gfx942", "side by side"),
    ],
)
def test_other_copies_say_why_they_stay(copy, arch, reason):
    assert reason in str(plan(transpose(copy), arch, **DIRECT))
    assert is_right(transpose(copy), arch, DIRECT)


RING = """
a: float32[256]
total = T.alloc_buffer((1,), "float32", scope="local")
total[0] = 0
for k in range(n * 2):
    for i in range(2):
        a[i * 128 + tx] = A[k + i, tx]
    sync()
    total[0] += a[flip * 2]
    sync()
X[0, tx] = total[0]
"""


@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_a_pipeline_counts_its_loads(stages):
    func, options = kernel(RING, threads=128), {"pipeline_stages": stages}
    code = lines(func, **options)
    waits = {int(count) for count in re.findall(r"vmcnt\((\d+)\)", "\n".join(code))}
    assert waits == {0, 2 * (stages - 2)} and is_right(func, "gfx942", options)
    assert source(func, config(**options)).count("__syncthreads()") == 1


LOAD = """
a: float32[128]
T.call_llvm_intrin("void", "llvm.amdgcn.global.load.lds", T.address_of(A[0, tx]), {}, {}, 0, 0)
T.call_llvm_intrin("void", "llvm.amdgcn.s.waitcnt", {})
sync()
X[0, tx] = a[flip]
"""


def by_hand(base="tx // 64 * 64", size=4, wait=0x0F70):
    func = kernel(LOAD.format(f"T.address_of(a[{base}])", size, wait), threads=128)
    with tvm.transform.PassContext(disabled_pass=["s_tir.CompactBufferAllocation"]):
        return check(func, "gfx942", arguments(), ON)


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ({"wait": 0x0F71}, "pending-copy"),
        ({"wait": 0xC07F}, "pending-copy"),
        ({"base": "tx"}, "divergent-base"),
        ({"base": "tx // 64 * 32"}, "write-after-write"),
        ({"base": "tx // 64 * 96"}, "out-of-bounds"),
    ],
)
def test_check_finds_a_missing_wait_and_a_wrong_place(how, kind):
    assert by_hand(**how).findings[0].kind == kind


def test_check_runs_a_load_and_refuses_a_size_that_the_chip_lacks():
    result = by_hand()
    assert not result.findings and (result.outputs[1][0] == arguments()[0][0, ::-1]).all()
    with pytest.raises(CheckError, match="no direct load of 16 bytes"):
        by_hand(size=16)


@pytest.mark.parametrize(("kind", "arch"), [(TileTrial, "gfx942"), (LoopTrial, "gfx950")])
def test_generated_kernels_are_right_and_compile(kind, arch):
    trials = [kind(seed, arch) for seed in range(20)]
    assert {each.fault(**ALL, pipeline_stages=3) for each in trials} <= {"", REFUSED}
    assert sum("direct_copies" in each.made for each in trials) >= 5


@pytest.mark.parametrize(
    ("target", "wavefronts"), [("sm_80", 8), ("gfx942", 16), ("gfx1100", 16), ("gfx1201", 8)]
)
def test_wide_reads_have_the_chips_phases(target, wavefronts):
    """Lanes 0 to 3 share their banks with lanes 20 to 23, and with no neighbour."""
    func = kernel("""
        a: float32[256]
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp((tx ^ tx // 16 % 2 * 4) * 4, 1, 4)]
    """)
    assert plan(func, target).kernels[0].traffic[0].after == wavefronts


@pytest.mark.parametrize(
    ("target", "sectors"), [("sm_80", 8), ("gfx90a", 4), ("gfx942", 2), ("gfx1100", 2)]
)
def test_a_row_of_256_bytes_takes_the_chips_sectors(target, sectors):
    func = kernel("""
        a: float32[64]
        a[tx] = A[0, tx]
        sync()
        X[0, tx] = a[63 - tx]
    """)
    traffic = plan(func, target).kernels[0].traffic
    assert [each.after for each in traffic if each.name == "A"] == [sectors]


def test_a_volatile_buffer_leaves_other_arrays_plain():
    func = kernel("""
        a: float32[64]
        v = T.alloc_buffer((64,), "float32", scope="shared", annotations={"tirx.volatile": True})
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]
        v[tx] = A[1, tx]
        X[1, tx] = v[flip]
    """)
    assert "would make the other volatile too" in str(plan(func, "gfx942"))
    sizes = [plan(func, "gfx942", limit_bytes=limit).kernels[0].bytes for limit in (512, 256)]
    assert sizes == [512, 256]


@needs("oclgrind-kernel")
@pytest.mark.parametrize("name", COPIES)
def test_new_layouts_run_on_oclgrind(name, tmp_path):
    func, given = transpose(COPIES[name]), dict(zip("AXn", arguments(), strict=True))
    outputs, complaints = oclgrind.run(source(func, config(**ALL), "opencl"), 128, given, tmp_path)
    expected = check(func, "sm_80", arguments()).outputs[1]
    assert (complaints, outputs["X"]) == ("", expected.ravel().tolist())


@pytest.mark.parametrize("name", [name for name in COPIES if name != "vectors"])
def test_new_layouts_run_on_wgpu(name):
    func, given = transpose(COPIES[name]), dict(zip("AXn", arguments(), strict=True))
    assert "swizzled" in str(plan(func, "webgpu", **ALL))
    output = webgpu.run(source(func, config(**ALL), "webgpu"), given)
    assert (output == check(func, "sm_80", arguments()).outputs[1].ravel()).all()


@tint.needed
@pytest.mark.filterwarnings("ignore:these kernels take more than")
def test_tint_takes_optimised_kernels():
    pairs = []
    for trial in map(TileTrial, range(40)):
        with contextlib.suppress(tvm.error.InternalError):
            stock = source(trial.func, {}, "webgpu")
            pairs.append(stock)
        if len(pairs) % 2:
            pairs.append(source(trial.func, config(**ALL), "webgpu"))
    errors = tint.errors(pairs)
    assert errors[::2].count("") > 10
    assert [
        ours for stock, ours in zip(errors[::2], errors[1::2], strict=True) if not stock and ours
    ] == []


def test_webgpu_keeps_vectors_and_gives_a_bool_four_bytes():
    func = kernel("""
        a: float32x4[64]
        mask: bool[64]
        a[tx] = T.Broadcast(A[0, tx], 4)
        mask[tx] = A[1, tx] > 50
        wanted = mask[flip]
        value = a[flip]
        if wanted:
            X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = value
    """)
    code, given = source(func, ON, "webgpu"), arguments(threads=64)
    assert re.findall(r"var<workgroup> \w+ : (.*);", code) == [
        "array<vec4<f32>, 64>",
        "array<u32, 64>",
    ]
    assert plan(func, "webgpu").kernels[0].bytes == 1024 + 256
    output = webgpu.run(code, dict(zip("AXn", given, strict=True)))
    assert (output == check(func, "sm_80", given).outputs[1].ravel()).all()


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_barrier_for_reuse_leaves_a_copy_its_test_of_alignment(target):
    func = kernel(
        """
        flat = T.decl_buffer((512,), "float16", data=A.data)
        a: float16[128]
        b: float16[128]
        b[tx] = X[0, tx]
        X[1, tx] = b[flip]
        a[T.ramp(tx * 2, 1, 2)] = flat[T.ramp(tx * 2 + n, 1, 2)]
        X[2, tx] = a[flip * 2]
        """,
        dtype="float16",
    )
    (planned,) = plan(func, target, **DIRECT).kernels
    assert planned.barriers_added == 1 and any(each.made for each in planned.changes)
    assert not check(func, target, arguments("float16", 64), config(**DIRECT)).findings


def test_llvm_does_not_join_the_loads_of_divergent_arms():
    func = kernel(
        """
        a: float32[256]
        b: float32[256]
        for i in range(2):
            if tx < n:
                a[i * 128 + tx] = A[i, tx]
            if tx >= n:
                b[i * 128 + tx] = A[i, tx]
        sync()
        X[0, tx] = a[flip * 2] + b[flip * 2]
        """,
        threads=128,
    )
    assert sum("load_lds" in line for line in lines(func, **DIRECT)) == 4


def test_remaps_and_swizzles_do_not_multiply_an_index():
    options = config(**ALL, pipeline_stages=2)
    assert len(lower(TileTrial(1394, "gfx942").func, "gfx942", options).script()) < 200_000
