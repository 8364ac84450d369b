"""A whole Relax model, and MetaSchedule's tuning."""

import re
import tarfile

import numpy as np
import pytest
import tvm
from tvm.relax.frontend import nn
from tvm.s_tir import meta_schedule as ms

from benchmarks import search_space
from benchmarks.library import TARGET
from tvm_smem_merge import check, plan, tuning

from ..helpers.kit import ON

WIDTH = 128

pytestmark = pytest.mark.xdist_group("models")


class Block(nn.Module):
    """Normalisation, attention and a projection, then a kernel from TVM's library."""

    def __init__(self):
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = nn.op.split(self.qkv(self.norm(x)), 3, axis=2)
        weights = nn.op.softmax(nn.op.matmul(q, nn.op.permute_dims(k, [0, 2, 1])), axis=-1)
        return nn.op.cumsum(x + self.out(nn.op.matmul(weights, v)), axis=-1)


@pytest.fixture(scope="module")
def model():
    tokens = nn.spec.Tensor([1, "n", WIDTH], "float32")
    return Block().export_tvm({"forward": {"x": tokens}})[0]


def test_every_kernel_of_a_model_is_merged_as_planned(model):
    with tvm.transform.PassContext(config=ON):
        code = tvm.compile(model, tvm.target.Target(TARGET)).mod.imports[0].imports[0]
    emitted = {}
    for name, body in re.findall(r"(?s)(\w+)\([^()]*\) \{\n(.*?)\n\}\n", code.inspect_source()):
        if arrays := re.findall(r"__shared__ .* (\w+)\[(\d+)\]", body):
            assert all(re.fullmatch(r"buf_shmem(_\d+)?_ptr", array) for array, _ in arrays)
            emitted[name] = sum(int(size) for _, size in arrays)
    kernels = plan(model, TARGET).kernels
    assert emitted == {kernel.name: kernel.bytes for kernel in kernels if kernel.buffers}
    assert all(any(word in name for name in emitted) for word in ("matmul", "norm", "cumsum"))
    assert [k.bytes for k in kernels] == sorted((k.bytes for k in kernels), reverse=True)
    assert emitted["softmax_kernel"] == 40


def test_the_models_symbolic_softmax_is_right(model):
    with tvm.target.Target(TARGET) as target:
        softmax = tvm.relax.get_default_pipeline(target)(model)["softmax"]
    x = np.random.default_rng(0).standard_normal((1, 5, 5)).astype("float32")
    result = check(softmax.with_attr("global_symbol", "main"), TARGET, [x, x * 0], ON)
    assert not result.findings
    assert np.allclose(result.outputs[1], np.exp(x) / np.exp(x).sum(2, keepdims=True), atol=1e-6)


def test_a_candidate_that_tvm_rejects_is_accepted_and_built():
    mod = search_space.matmul("int8", "int32")
    rules = search_space.static_tensor_core_rules("int8", "int32")

    def candidate(postprocs):
        return search_space.Space(mod, rules, postprocs).candidate(seed=108)

    assert candidate("from-target") is None
    assert candidate(tuning.postprocs(TARGET, limit_bytes=40959)) is None
    sch = candidate(tuning.postprocs(TARGET, limit_bytes=40960))
    assert plan(sch, TARGET).kernels[0].unmerged_bytes == 73728
    job = ms.builder.BuilderInput(sch.mod, tvm.target.Target(TARGET))
    (built,) = tuning.builder(max_workers=1, timeout_sec=300).build([job])
    assert built.error_msg is None
    with tarfile.open(built.artifact_path) as archive:
        assert b"buf_shmem_ptr[40960];" in archive.extractfile("devc.o").read()


def test_a_search_with_threads_keeps_only_candidates_that_fit():
    """With no limit, the first of these two candidates would take 73,728 bytes."""
    space = ms.space_generator.PostOrderApply(postprocs=tuning.postprocs(TARGET, limit_bytes=30000))
    context = ms.TuneContext(
        search_space.matmul("float32", "float32"),
        target=tvm.target.Target(TARGET),
        space_generator=space,
        search_strategy=ms.search_strategy.ReplayTrace(max_fail_count=1000),
        rand_state=1,
        num_threads=2,
    ).clone()
    context.pre_tuning(max_trials=2, num_trials_per_iter=2)
    sizes = [plan(c.sch, TARGET).kernels[0].bytes for c in context.generate_measure_candidates()]
    assert len(sizes) == 2 and max(sizes) <= 30000


def test_tuning_refuses_a_wrong_option_at_once():
    with pytest.raises(ValueError, match="Did you mean 'policy'"):
        tuning.builder(polcy="smallest")


def test_a_tuned_model_is_built_under_the_flag(model):
    built = tuning.compile_relax(ms.database.MemoryDatabase(), model, TARGET, {}, scope="dynamic")
    assert "buf_shmem_ptr[];" in built.mod.imports[0].imports[0].inspect_source()
    assert not tvm.transform.PassContext().config
