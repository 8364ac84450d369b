"""Each device's limits, and what a build does about a kernel that is over one."""

import re
import subprocess

import numpy as np
import pytest

from tvm_smem_merge import SharedMemoryLimitError, check, devices, plan
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes import planning

from ..helpers.kit import ON, TWO_PHASES, config, kernel, needs, nvcc, pool_bytes, source
from ..helpers.samples import ARCHES
from ..helpers.tirx_pipeline import kernel as tirx_kernel
from ..helpers.tirx_pipeline import source as tirx_source

# Prints what the toolkit knows of each architecture: KiB, granule and blocks for an SM.
FIGURES = r"""
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
  cudaOccDeviceProp device;
  while (scanf("%d %d", &device.computeMajor, &device.computeMinor) == 2) {
    int granule, blocks;
    size_t most = 0;
    for (size_t size = 1024; !cudaOccAlignUpShmemSizeVoltaPlus(&size, &device); size += 1024)
      most = size;
    cudaOccSMemAllocationGranularity(&granule, &device);
    cudaOccMaxBlocksPerMultiprocessor(&blocks, &device);
    printf("%zu %d %d\n", most, granule, blocks);
  }
}
"""


def sm(arch):
    return devices.device("cuda", {"arch": f"sm_{arch}"}).multiprocessor


def filling(words, scope=""):
    loop = f"for i in range({words} // 64):\n    a[i * 64 + tx] = A[0, tx]"
    return kernel(f"a: float32[{words}]{scope}\n{loop}\nX[0, tx] = a[flip]")


@needs("nvcc")
def test_the_table_has_the_toolkits_bytes_and_blocks(tmp_path):
    (tmp_path / "figures.cpp").write_text(FIGURES)
    subprocess.run(
        ["nvcc", "-cudart=none", "figures.cpp", "-o", "figures"], cwd=tmp_path, check=True
    )
    questions = "\n".join(f"{arch // 10} {arch % 10}" for arch in ARCHES)
    answers = subprocess.check_output(tmp_path / "figures", input=questions, text=True)
    ours = [f"{each.shared_bytes} {each.granule} {each.max_blocks}" for each in map(sm, ARCHES)]
    assert ours == answers.splitlines()


@needs("nvcc")
def test_the_table_has_each_architecture_of_nvcc_with_ptxass_threads(tmp_path):
    """ptxas complains of launch bounds that ask for more threads than an SM holds."""
    listed = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True)
    for arch in (each for each in map(int, re.findall(r"\d+", listed)) if each >= 70):
        most = sm(arch).max_threads // 256
        code = "".join(
            f'extern "C" __global__ void __launch_bounds__(256, {blocks}) {name}() {{}}\n'
            for name, blocks in (("within", most), ("over", most + 1))
        )
        log = nvcc(code, tmp_path, f"-arch=sm_{arch}")
        assert re.findall(r"threads per SM for entry (\w+) is out of range", log) == ["over"]


@pytest.mark.parametrize(
    "arch", ["sm_72", "sm_87", "sm_101a", "sm_103a", "sm_107f", "sm_110f", "sm_121a"]
)
def test_a_kernel_that_fits_a_real_device_builds(arch):
    assert pool_bytes(filling(16384), target=arch) == 65536


@pytest.mark.parametrize(
    ("target", "words"), [("opencl", 6144), ({"kind": "cuda", "arch": "sm_130"}, 16384)]
)
def test_an_assumed_limit_only_warns(target, words):
    with pytest.warns(MergeWarning, match="may not fit .*only assumed"):
        assert pool_bytes(filling(words), target=target) == words * 4
    report = plan(filling(words), target)
    assert report.kernels[0].fits and "MAY NOT FIT" in str(report)
    with pytest.raises(SharedMemoryLimitError, match="set by limit_bytes"):
        source(filling(words), config(limit_bytes=20_000), target)


@pytest.mark.parametrize(
    "target", ["sm_61", {"kind": "opencl", "max_shared_memory_per_block": 32768}]
)
def test_a_certain_limit_refuses(target):
    with pytest.raises(SharedMemoryLimitError, match="the most for a block on"):
        source(filling(16384), ON, target)


def authors_pool(words, static_words=0):
    static = f"""
s = T.alloc_buffer(({static_words},), "float32", scope="shared")
s[tx] = A[1, tx]
X[1, tx] = s[tx]
"""
    return tirx_kernel(f"""
pool = T.SMEMPool()
p = pool.alloc(({words},), "float32")
pool.commit()
p[tx] = A[0, tx]
X[0, tx] = p[tx]{static * bool(static_words)}""")


@pytest.mark.parametrize("static_words", [0, 128])
def test_an_authors_pool_counts(static_words):
    with pytest.raises(SharedMemoryLimitError, match="own 300,000 bytes are over 232,448"):
        tirx_source(authors_pool(75_000, static_words))
    assert not plan(authors_pool(75_000, static_words), "sm_90a").kernels[0].fits
    assert plan(authors_pool(232_448 // 4, static_words), "sm_90a").kernels[0].fits != bool(
        static_words
    )


@pytest.mark.parametrize(("words", "fails"), [(4096, False), (8192, True), (12288, False)])
def test_a_launch_that_tvm_will_not_opt_in_to_is_reported(words, fails):
    func, a = authors_pool(words, 8192), np.zeros((8, 128), "float32")
    assert ("LAUNCH WILL FAIL" in str(plan(func, "sm_90a"))) == fails
    assert bool(check(func, "sm_90a", [a, a], ON).findings) == fails


def test_the_report_says_how_a_symbolic_pool_is_launched():
    assert "launch the largest size first" in str(plan(filling("n", " dyn"), "sm_80"))


@pytest.mark.parametrize(
    ("func", "given", "words"),
    [
        (filling("n", " dyn"), ON, "81,920 bytes of shared memory, over 65,536"),
        (filling(14336), {}, "57,344 bytes of static shared memory, over 49,152"),
        (kernel(TWO_PHASES.replace("64", "2048"), threads=2048), ON, "2,048 threads"),
    ],
    ids=range(3),
)
def test_check_objects_to_a_launch_that_no_gpu_would_take(func, given, words):
    a = np.zeros([int(extent) for extent in func.params[0].ty.shape], "float32")
    (finding,) = check(func, "sm_75", [a, a, 20480], given).findings
    assert finding.kind == "invalid-launch" and words in str(finding)


@pytest.mark.parametrize("limit", ["MAX_BUFFERS", "MAX_STATEMENTS"])
def test_a_huge_kernel_gets_reuse_only_if_it_needs_it_to_fit(limit, monkeypatch):
    monkeypatch.setattr(planning, limit, 1)
    with pytest.warns(MergeWarning, match="its buffers share no bytes"):
        assert pool_bytes(kernel(TWO_PHASES)) == 512
    assert pool_bytes(kernel(TWO_PHASES), config(limit_bytes=300)) == 256
