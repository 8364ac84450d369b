"""The tuner, with a stand-in for the GPU, and options for single kernels."""

import itertools
import json
import random

import numpy as np
import pytest
import tvm

from tvm_smem_merge import MergeWarning, autotune, plan
from tvm_smem_merge.autotuner import machine, search, timing
from tvm_smem_merge.autotuner.gpu import Gpu
from tvm_smem_merge.autotuner.worker import CandidateError, summary_of
from tvm_smem_merge.cli import main
from tvm_smem_merge.passes.lowering import as_target

from ..helpers.kit import OPTIONS, TWO_PHASES, config, kernel, script, source
from ..helpers.pretend import PretendGpu
from ..helpers.samples import RING

A = np.arange(512, dtype="float32").reshape(8, 64)
STAGES = {"pipeline_stages": 3}


@pytest.fixture
def tuned(tune_on):
    def run(seconds, mod=None, *arguments):
        tune_on(PretendGpu(seconds))
        return autotune(kernel(RING) if mod is None else mod, "sm_80", *arguments)

    return run


def test_the_fastest_candidate_is_kept_as_plain_options(tuned, capsys):
    options = tuned(lambda code: 1 if "wait_group_1(" in code else 2)
    assert options == {"kernels": {"main_kernel": {"optimize": True, **STAGES}}}
    assert "wait_group_1(" in source(kernel(RING), config(**json.loads(json.dumps(options))))
    assert "[1/1] main_kernel: timing" in capsys.readouterr().err


def test_a_gain_within_the_noise_changes_nothing(tuned):
    rng = random.Random(0)
    assert tuned(lambda code: rng.gauss(1 - 0.02 * ("cp.async" in code), 0.1)) == {"kernels": {}}


def test_the_flag_off_can_win(tuned):
    options = tuned(lambda code: 2 if "buf_shmem" in code else 1)
    assert options == {"kernels": {"main_kernel": {"merge": False}}}
    assert source(kernel(RING), config(**options)) == source(kernel(RING), {})


class SkewedGpu(PretendGpu):
    """Adds ``error(source)`` to each output."""

    def __init__(self, seconds, error):
        super().__init__(seconds)
        self.error = error

    def outputs(self, lib, name, uploaded):
        return [output + self.error(lib.code) for output in super().outputs(lib, name, uploaded)]


def test_a_candidate_whose_output_differs_is_never_timed(tune_on):
    tune_on(
        gpu := SkewedGpu(
            lambda code: 1 if "cp.async" in code else 2,
            lambda code: len(code) if "cp.async" in code else 0,
        )
    )
    tuning = search.tune({"main": kernel(RING)}, as_target("sm_80"), [A, A * 0, 0])
    assert tuning.options == {"kernels": {}} and not any("cp.async" in code for code in gpu.timed)
    assert "its output differs" in {trial.fault for trial in tuning.trials}


def test_candidates_that_agree_against_the_baseline_suggest_a_race(tune_on):
    tune_on(SkewedGpu(len, lambda code: 9 if "cp.async" in code else 0))
    with pytest.warns(MergeWarning, match="'main_kernel'.*may race.*check"):
        autotune(kernel(RING), "sm_80")


def test_a_baseline_that_no_candidate_matches_suggests_a_race(tune_on):
    tune_on(SkewedGpu(len, len))
    with pytest.warns(MergeWarning, match="may race"):
        assert autotune(kernel(RING), "sm_80") == {"kernels": {}}


def test_a_candidate_that_fails_while_it_is_timed_is_dropped(tuned):
    calls = itertools.count()

    def seconds(code):
        if "wait_group_1(" in code and next(calls) == 9:
            raise CandidateError("a fault")
        return 1 if "wait_group_1(" in code else 2 if "wait_group_2(" in code else 3

    assert "wait_group_2(" in source(kernel(RING), config(**tuned(seconds)))


def test_a_baseline_that_fails_costs_only_its_function(tuned):
    def seconds(code):
        if "first_kernel" in code:
            raise CandidateError("a fault")
        return 1 if "wait_group_1(" in code else 2

    with pytest.warns(MergeWarning, match="'first' cannot be tuned.*a fault"):
        assert tuned(seconds, two_functions())["kernels"].keys() == {"second_kernel"}


def test_a_candidate_that_does_not_fit_costs_only_itself(tuned):
    given = config(limit_bytes=512, optimize=True)
    options = tuned(lambda code: 1 if "wait_group" in code else 2, None, None, given)
    assert options["limit_bytes"] == 512 and plan(kernel(RING), "sm_80", **options).kernels[0].fits


def two_functions():
    return tvm.IRModule(
        {n: kernel(RING).with_attr("global_symbol", n) for n in ("first", "second")}
    )


def test_each_function_is_tuned_by_itself(tuned):
    def seconds(code):
        return 1 if ("wait_group_1(" in code) == ("second" in code) else 2

    assert tuned(seconds, two_functions(), {"first": [A, A, 0]})["kernels"].keys() == {
        "second_kernel"
    }
    with pytest.raises(ValueError, match="Did you mean 'first'"):
        tuned(seconds, two_functions(), {"frist": [A, A, 0]})
    with pytest.raises(ValueError, match="by function"):
        tuned(seconds, two_functions(), [A, A, 0])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64", "int32x2"])
def test_indices_are_not_made_up(tuned, dtype):
    func = kernel(f"a: {dtype}[64]\na[tx] = A[0, tx]\nX[0, tx] = a[flip]", dtype=dtype)
    with pytest.warns(MergeWarning, match="'A' cannot be made up"):
        assert tuned(len, func) == {"kernels": {}}


def test_indices_that_are_read_through_a_pointer_are_not_made_up(tuned):
    body = """
        a: int32[64]
        view = T.decl_buffer((512,), "int32", data=A.data)
        a[tx] = view[tx]
        X[0, tx] = a[flip]
    """
    with pytest.warns(MergeWarning, match="'A' cannot be made up"):
        assert tuned(len, kernel(body, dtype="int32")) == {"kernels": {}}


@pytest.mark.parametrize(
    ("card", "runs", "refuses"),
    [
        ("sm_75", "sm_70 sm_75", "sm_80"),
        ("sm_90", "sm_80 sm_90 sm_90a", "sm_100"),
        ("sm_103", "sm_90 sm_100f", "sm_90a sm_100a"),
        ("sm_120", "sm_100 sm_120f", "sm_100f sm_121f"),
    ],
)
def test_which_targets_a_card_can_run(card, runs, refuses):
    assert [
        arch for arch in f"{runs} {refuses}".split() if machine.can_run(card, arch)
    ] == runs.split()


@pytest.mark.parametrize(
    "text",
    [
        "k.cu(3): error: bad\nmore",
        "NVRTC compilation failed:\nk.cu(1): warning: odd\nk.cu(3): error: bad\n  int x",
        "// error: in the source\nCompilation error:\nk.cu(3): error: bad\n1 error detected",
    ],
)
def test_a_compilers_error_is_summed_up_by_its_cause(text):
    assert summary_of(RuntimeError(text)) == "k.cu(3): error: bad"


def test_rounds_are_interleaved():
    order = []
    timing.interleaved([lambda i=i: order.append(i) or 1.0 for i in range(3)])
    rounds = {tuple(order[i : i + 3]) for i in range(0, len(order), 3)}
    assert len(rounds) > 1 and all(sorted(each) == [0, 1, 2] for each in rounds)


def test_the_device_calls_work_on_a_cpu():
    text = (
        '@T.prim_func(s_tir=True)\ndef main(X: T.Buffer((1,), "int32"), n: T.int32):\n  X[0] += n'
    )
    cpu, ones = Gpu(as_target("llvm")), np.ones(1, "int32")
    lib = tvm.tirx.build(func := tvm.script.from_source(text), "llvm")
    assert cpu.outputs(lib, "main", cpu.upload(func, [ones, 2])) == [3] and ones == 1
    uploaded = cpu.upload(func, [ones, 2])
    cpu.timer(lib, "main", uploaded)()
    assert uploaded[0].numpy() != 1


def test_with_no_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(tvm, "device", lambda _: tvm.cuda(1 << 10))
    with pytest.raises(RuntimeError, match="needs a GPU"):
        autotune(kernel(RING), "sm_80")


def test_a_target_with_no_runtime_is_not_blamed_on_the_gpu():
    with pytest.raises(RuntimeError, match="this build of TVM has no runtime for webgpu"):
        autotune(kernel(RING), "webgpu")


def test_a_missing_cuda_runtime_is_not_blamed_on_the_gpu(monkeypatch):
    monkeypatch.setattr(tvm, "get_global_func", lambda name, allow_missing: None)
    monkeypatch.setattr(machine, "_loads", lambda library: "cudart" not in library)
    with pytest.raises(RuntimeError, match=r"^TVM cannot use a GPU without .*libcudart\.so\.13"):
        autotune(kernel(RING), "sm_80")


def test_the_command_prints_a_table_and_writes_the_options(tune_on, tmp_path, capsys):
    tune_on(PretendGpu(lambda code: 1 if "wait_group_1(" in code else 2))
    (path := tmp_path / "ring.py").write_text("from tvm.script import tirx as T\n" + script(RING))
    assert main(["tune", str(path), "--target", "sm_80"]) == 0
    assert "2.00  kept" in capsys.readouterr().out
    stored = json.loads((tmp_path / "ring.options.json").read_text())
    assert stored["kernels"]["main_kernel"]["pipeline_stages"] == 3
    assert main(["tune", str(path), "--target", "sm_80", "--out", str(path)]) == 2


def sizes(mod, **options):
    return [each.bytes for each in plan(mod, "sm_80", **options).kernels]


def test_a_glob_gives_options_to_its_kernels_alone():
    assert sizes(two_functions(), kernels={"s*": STAGES}) == [256, 768]
    own = {"first_kernel": {"pipeline_stages": 2}, "*": {"pipeline_stages": 4}}
    assert sizes(two_functions(), kernels=own, **STAGES) == [512, 1024]


def test_an_attribute_wins_over_the_common_options_and_a_glob_over_that():
    func = kernel(RING).with_attr(OPTIONS, STAGES)
    assert sizes(func) == sizes(func, pipeline_stages=2) == [768]
    assert sizes(func, kernels={"main*": {"pipeline_stages": 1}}) == [256]


def test_a_glob_that_matches_nothing_gets_a_warning():
    with pytest.warns(MergeWarning, match="Did you mean 'main_kernel'"):
        plan(kernel(TWO_PHASES), "sm_80", kernels={"main": STAGES})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pipeline_stages": 0}, "from 1 to 16"),
        ({"pipeline_stages": True}, 'an integer or "auto"'),
        ({"pipeline_stages": "many"}, 'an integer or "auto"'),
        ({"optimize": 1}, "True or False"),
        ({"kernels": ["main"]}, "a dict from globs"),
        ({"kernels": {"*": {"optimise": True}}}, "Did you mean 'optimize'"),
        ({"kernels": {"*": {"kernels": {"*": {}}}}}, "kernels of its own"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tvm.transform.PassContext(config=config(**options))
    with pytest.raises((TypeError, ValueError), match=cause):
        source(kernel(RING).with_attr(OPTIONS, options))
