"""AMD's direct-to-LDS loads."""

import re

import numpy as np
import pytest

from benchmarks import amd
from tvm_smem_merge import check, plan
from tvm_smem_merge.passes.lowering import lower

from ...fuzz.loops import LoopTrial
from ...fuzz.tiles import TileTrial
from ...fuzz.verdicts import CANNOT_LOWER
from ...helpers.kit import config, kernel
from ...helpers.transposes import ALL, COPIES, ROWS, arguments, transpose

DIRECT = {"direct_copies": True}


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
    assert plan(func, "sm_80", **options).kernels[0].barriers == 1


@pytest.mark.parametrize(("kind", "arch"), [(TileTrial, "gfx942"), (LoopTrial, "gfx950")])
def test_generated_kernels_are_right_and_compile(kind, arch):
    trials = [kind(seed, arch) for seed in range(20)]
    assert {each.fault(**ALL, pipeline_stages=3) for each in trials} <= {"", CANNOT_LOWER}
    assert sum("direct_copies" in each.made for each in trials) >= 5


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
