"""Bytes against barriers, and blocks per SM."""

import os
import subprocess
from itertools import combinations

import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te
from tvm.s_tir import dlight

from benchmarks import library
from tvm_smem_merge import devices, plan
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.planner import policy
from tvm_smem_merge.planner.model import AddedBarrier, Barrier, BarrierSite, Kill, Loop, Plan, walk
from tvm_smem_merge.planner.verify import objections

from ..helpers import ROOT
from ..helpers.kit import TWO_PHASES, config, kernel, needs, offsets, pool_bytes, python
from ..helpers.plain_kernels import plain, read, write
from ..helpers.samples import ARCHES


def smallest(plain_kernel):
    return policy.plan(plain_kernel, tolerated=lambda size: size)


def phases(words, threads=64):
    """Two buffers of so many words, one used after the other with no barrier between."""
    lines = []
    for name in "ab":
        lines += [f"{name}: float32[{words}]", f"for j in range({words // threads}):"]
        lines += [
            f"    {name}[j * {threads} + tx] = A[0, tx]",
            f"X[{name == 'b':d}, tx] = {name}[flip]",
        ]
    return kernel("\n".join(lines), threads=threads)


def test_of_two_equally_small_layouts_the_one_without_a_barrier_is_taken():
    # c can lie over a or over b, and a barrier already parts it from b.
    body = write(0), write(1), read(1), Barrier(), read(0), write(2), read(2)
    found = smallest(plain([100, 100, 100], *body))
    assert (found.size, found.barriers, found.offsets[2]) == (200, (), found.offsets[1])


def test_one_barrier_serves_many_pairs():
    body = write(0), write(1), read(0), read(1), write(2), write(3), read(2, 3)
    found = smallest(plain([100] * 4, *body))
    assert (found.size, len(found.barriers)) == (200, 1)


def test_a_barrier_stays_out_of_a_loop():
    loop = Loop((Kill(1), write(1), Barrier(), read(1)))
    plain_kernel = plain([100, 100], write(0), read(0), loop)
    (barrier,) = smallest(plain_kernel).barriers
    assert BarrierSite(barrier.site) in plain_kernel.body


@settings(max_examples=40)
@given(st.permutations([0, 0, 1, 1, 2, 2, 3, 3, None]))
def test_no_layout_as_small_needs_fewer_barriers(order):
    body = [
        Barrier() if b is None else (read if b in order[:i] else write)(b)
        for i, b in enumerate(order)
    ]
    plain_kernel = plain([100] * 4, *body)
    found = smallest(plain_kernel)
    sites = [node.site for node in walk(plain_kernel.body) if isinstance(node, BarrierSite)]
    slots = found.size // 100
    layouts = [tuple(n // slots**i % slots * 100 for i in range(4)) for n in range(slots**4)]
    for fewer in combinations(sites, len(found.barriers) - 1) if found.barriers else ():
        barriers = tuple(AddedBarrier(site, 0, 0) for site in fewer)
        assert all(objections(plain_kernel, Plan(each, found.size, barriers)) for each in layouts)


@pytest.mark.parametrize(("words", "size"), [(16, 128), (17, 68)])
def test_a_barrier_is_not_worth_64_bytes(words, size):
    assert pool_bytes(phases(words, threads=words)) == size


@pytest.mark.parametrize(
    ("words", "threads", "options", "shares"),
    [
        (64, 64, {}, False),  # 32 blocks either way
        (1024, 64, {}, True),  # 18 blocks, or 32
        (8192, 1024, {}, False),  # threads allow only 2 blocks
        (16384, 1024, {}, True),  # 1 block, or 2
        (64, 64, {"limit_bytes": 300}, True),
    ],
)
def test_occupancy_adds_a_barrier_only_where_it_pays(words, threads, options, shares):
    no_reuse_in_stock = {"tirx.disable_storage_rewrite": True}
    func = phases(words, threads)
    (found,) = plan(func, "sm_80", no_reuse_in_stock, policy="occupancy", **options).kernels
    assert (found.bytes, found.barriers_added) == ((words * 4, 1) if shares else (words * 8, 0))


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "metal", "opencl", "webgpu"])
@pytest.mark.parametrize(
    "options", [{"policy": "occupancy"}, {"kernels": {"*": {"policy": "occupancy"}}}]
)
def test_occupancy_takes_no_more_than_stock_tvm(target, options):
    (found,) = plan(phases(64), target, **options).kernels
    assert found.bytes == found.stock_bytes == 256


def test_occupancy_takes_no_more_than_stock_tvm_of_dynamic_memory():
    func = kernel(TWO_PHASES.replace("[64]", "[64] dyn"))
    (found,) = plan(func, "sm_80", policy="occupancy").kernels
    assert found.bytes == found.stock_bytes == 256


def test_occupancy_takes_no_more_than_stock_tvm_for_a_matmul_on_metal():
    a, b = (te.placeholder(shape, "float16") for shape in ((1, 128, 128), (128, 128)))
    with tvm.target.Target("metal") as target:
        func = te.create_prim_func([a, b, library.linear(a, b)])
        schedule = dlight.gpu.Matmul().apply(func, target, False)
    (found,) = plan(schedule, target, policy="occupancy").kernels
    assert (found.unmerged_bytes, found.stock_bytes, found.bytes) == (7168, 5120, 5120)


def test_occupancy_spares_the_barriers_that_stock_tvm_does_not_need():
    declarations, uses = TWO_PHASES.strip().splitlines()[:2], TWO_PHASES.splitlines()[3:]
    func = kernel("\n".join([*map(str.strip, declarations), "for k in range(n):", *uses]))
    (found,) = plan(func, "sm_80", policy="occupancy").kernels
    assert (found.stock_bytes, found.bytes, found.barriers_added) == (512, 512, 0)
    assert pool_bytes(func) == 256


def test_occupancy_still_takes_reuse_that_is_free():
    func = kernel(TWO_PHASES.replace("b[tx] =", "sync()\n    b[tx] ="))
    assert pool_bytes(func, config(policy="occupancy")) == 256


OCCUPANCY = r"""
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
  cudaOccDeviceProp device; cudaOccFuncAttributes kernel; cudaOccDeviceState state;
  cudaOccResult result;
  int threads; size_t size;
  device.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
  device.regsPerBlock = device.regsPerMultiprocessor = 65536;
  device.warpSize = 32; device.numSms = 1; device.sharedMemPerBlock = 49152;
  kernel.numRegs = 16; kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  while (scanf("%d %d %d %zu %zu %d %zu", &device.computeMajor, &device.computeMinor,
               &device.maxThreadsPerMultiprocessor, &device.sharedMemPerMultiprocessor,
               &device.reservedSharedMemPerBlock, &threads, &size) == 7) {
    device.sharedMemPerBlockOptin = kernel.maxDynamicSharedSizeBytes =
        device.sharedMemPerMultiprocessor - device.reservedSharedMemPerBlock;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, size))
      return 1;
    printf("%d\n", result.activeBlocksPerMultiprocessor);
  }
}
"""


@needs("nvcc")
def test_blocks_per_sm_agree_with_the_cuda_toolkit(tmp_path):
    (tmp_path / "occupancy.cpp").write_text(OCCUPANCY)
    subprocess.run(
        ["nvcc", "-cudart=none", "occupancy.cpp", "-o", "occupancy"], cwd=tmp_path, check=True
    )
    questions, ours = [], []
    for arch in ARCHES:
        sm = devices.device("cuda", {"arch": f"sm_{arch}"}).multiprocessor
        sizes = [sm.room(blocks) + extra for blocks in range(1, 33) for extra in (0, 1)]
        for threads in (32, 100, 256, 1024):
            facts = (*divmod(arch, 10), sm.max_threads, sm.shared_bytes, sm.reserved, threads)
            questions += [" ".join(map(str, (*facts, size))) for size in sizes]
            ours += [sm.blocks(size, threads) for size in sizes]
    answers = subprocess.check_output(tmp_path / "occupancy", input="\n".join(questions), text=True)
    assert ours == [int(line) for line in answers.split()]


def test_pools_keep_groups_apart():
    func = kernel(TWO_PHASES)
    assert pool_bytes(func, config(pools={"a": "mine"})) == 512
    assert offsets(func, config(pools={"a": "both", "b": "both"})) == {"a": 0, "b": 0}


def test_a_name_in_pools_that_matches_nothing_gets_the_nearest():
    with pytest.warns(MergeWarning, match="'bb', but no shared buffer .* Did you mean 'b'"):
        assert pool_bytes(kernel(TWO_PHASES), config(pools={"bb": "mine"})) == 256


def test_symbolic_sizes_reuse_bytes():
    func = kernel(TWO_PHASES.replace("float32[64]", "float32[n]").replace("[flip]", "[n - 1]", 1))
    (found,) = plan(func, "sm_80").kernels
    assert "max(" in found.bytes and [buffer.offset for buffer in found.buffers] == [0, 0]


def test_every_process_makes_the_same_plan():
    program = """
from tests.fuzz.trial import Trial
from tests.fuzz.verdicts import CANNOT_LOWER
from tvm_smem_merge import plan
for trial in [each for each in map(Trial, range(6)) if each.fault() != CANNOT_LOWER][:4]:
    print(plan(trial.func, "sm_80").to_json())
"""
    runs = {python(program, cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(runs) == 1
