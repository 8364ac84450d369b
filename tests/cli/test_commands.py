"""The summary, source lines, and the commands as a CI script uses them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.relax.frontend import nn

from benchmarks.library import TARGET
from tvm_smem_merge import MergeWarning, Report, SharedMemoryLimitError, check, plan

from ..helpers import ROOT
from ..helpers.kit import MASKED_PHASES, ON, TWO_PHASES, config, kernel, script, source

V1 = ROOT / "tests/stored/report-v1.json"
COLUMNS = "a: float32[2048]\na[tx * 32] = A[0, tx]\nX[0, tx] = a[flip * 32]"
SYMBOLIC = "a: float32[n] dyn\nfor i in range(n):\n    a[i] = A[0, 0]\nX[0, tx] = a[n - 1]"
RACE = """
@T.prim_func
def {}(A: T.Buffer((8, 64), "float32"), Trips: T.Buffer((1,), "int32")):
    T.device_entry()
    bx = T.cta_id([1])
    tx = T.thread_id([64])
    s = T.alloc_buffer((64,), "float32", scope="shared")
    for i in range(Trips[0]):
        s[tx] = A[i, tx]
        A[i, tx] = s[63 - tx]
"""


def line_of(text):
    lines = Path("kernel.py").read_text().splitlines()
    return f"kernel.py:{1 + next(i for i, line in enumerate(lines) if text in line)}"


def module(**bodies):
    return tvm.IRModule({n: kernel(b).with_attr("global_symbol", n) for n, b in bodies.items()})


def test_stock_bytes_are_what_tvm_builds_with_no_flag():
    (reported,) = plan(kernel(TWO_PHASES), "sm_80", pools={"a": "own"}).kernels
    assert (reported.stock_bytes, reported.bytes) == (256, 512)
    assert source(kernel(TWO_PHASES), {}).count("__shared__") == 1


def test_a_function_that_stock_tvm_cannot_lower_spoils_no_other(monkeypatch):
    from tvm_smem_merge.report import other_builds

    def lower(mod, *rest, real=other_builds.lowered_with_outcomes):
        if "second" in [each.name_hint for each in mod.functions]:
            raise RuntimeError("refused")
        return real(mod, *rest)

    monkeypatch.setattr(other_builds, "lowered_with_outcomes", lower)
    report = plan(module(first=TWO_PHASES, second=TWO_PHASES), "sm_80")
    assert [each.stock_bytes for each in report.kernels] == [256, None]


@pytest.mark.parametrize(
    ("options", "is_previewed"),
    [
        ({}, True),
        ({"coalesce_copies": True}, True),
        ({"optimize": True}, False),
        ({"kernels": {"*": {"optimize": True}}}, False),
        ({"optimize": True, "kernels": {"*": {"optimize": False}}}, False),
    ],
)
def test_plan_previews_optimize_only_if_that_could_differ(monkeypatch, options, is_previewed):
    from tvm_smem_merge.report import other_builds

    calls = []

    def lower(*arguments, real=other_builds.lowered_with_outcomes):
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(other_builds, "lowered_with_outcomes", lower)
    (reported,) = plan(kernel(COLUMNS), "sm_80", **options).kernels
    assert len(calls) == (2 if is_previewed else 1)  # one is stock TVM's build
    assert reported.optimize_would if is_previewed else reported.optimize_would == ()


def test_the_summary_folds_equal_plans_and_puts_trouble_first():
    mod = module(a=MASKED_PHASES, b=MASKED_PHASES, none="X[0, tx] = A[0, tx]", slow=COLUMNS)
    assert plan(mod, "sm_80").summary().splitlines()[:7] == [
        "kernel       stock   ours  blocks/SM  conflict  optimize",
        "slow_kernel  8,068  8,068         18     32.0x     8,192",
        "a_kernel       256    256         32                 256",
        "  same: b_kernel",
        "",
        "4 kernels on sm_80, 3 with shared memory",
        "against stock TVM: 8,580 -> 8,580 bytes in all",
    ]
    assert "DOES NOT FIT" in plan(mod, "sm_80", limit_bytes=300).summary().splitlines()[1]


class Normalised(nn.Module):
    def forward(self, x):
        return nn.op.softmax(x, axis=-1)


def test_a_model_shows_its_summary_and_may_be_lowered_already():
    model = Normalised().export_tvm({"forward": {"x": nn.spec.Tensor(["n", 512], "float32")}})[0]
    with tvm.target.Target(TARGET) as target:
        lowered = tvm.relax.get_default_pipeline(target)(model)
    report = plan(model, target)
    assert report == plan(lowered, target) == Report.from_json(report.to_json())
    assert str(report) == report.summary() and "live in steps" in str(report.only("soft*"))
    assert report._repr_html_().count("<details>") == 1 and report._repr_svg_() is None
    hostile = Report.from_json(report.to_json().replace("softmax_kernel", "<script>"))
    assert "<script>" not in hostile._repr_html_()
    with pytest.raises(ValueError, match="Did you mean 'softmax_kernel'"):
        report.only("sofmax")


def test_the_limit_error_names_every_kernel_that_is_over():
    with pytest.raises(SharedMemoryLimitError) as error:
        source(module(**dict.fromkeys("pqrst", COLUMNS), ok=TWO_PHASES), config(limit_bytes=300))
    assert all(f"{name}_kernel" in str(error.value) for name in "pqrst")
    assert "ok_kernel" not in str(error.value)


def test_webgpu_says_what_a_browser_may_refuse():
    mod = module(large=COLUMNS.replace("2048", "8192").replace("32]", "128]"), small=TWO_PHASES)
    with pytest.warns(MergeWarning, match="every browser guarantees: large_kernel$"):
        source(mod, ON, "webgpu")
    assert "over 16 KiB" in plan(mod, "webgpu").summary().splitlines()[1]


def test_a_pair_of_four_bit_floats_takes_a_byte():
    func = kernel("""
        a: float4_e2m1fnx2[64]
        a[tx] = T.reinterpret("float4_e2m1fnx2", T.Cast("uint8", A[0, tx]))
        X[0, tx] = T.Cast("float32", T.reinterpret("uint8", a[flip]))
    """)
    assert plan(func, "sm_100a").kernels[0].bytes == 64


def test_symbolic_sizes_have_the_users_names_and_can_be_set(run):
    assert "stock TVM's n * 4 -> n * 4 bytes" in run("plan", script(SYMBOLIC))[1]
    assert [run(f"plan --limit-bytes 1024 --set n={n}")[0] for n in (256, 257)] == [0, 1]
    assert "2,048 -> 2,048 bytes" in run("plan --set n=512")[1]
    status, _, err = run("plan --set m=1")
    assert status == 2 and "Did you mean 'n'?" in err


def test_barriers_and_refusals_point_to_their_lines(run):
    out = run("plan --direct-copies", script(TWO_PHASES))[1]
    assert f"{line_of('b[tx] =')}: barrier at" in out
    assert f"{line_of('b[tx] =')}: direct_copies, b: left alone" in " ".join(out.split())


def test_diff(run):
    Path("old").write_text(run("plan --json", script(TWO_PHASES))[1], "utf-16")
    Path("new").write_text(run("plan --json --pools a=own")[1], "utf-8-sig")
    status, out, _ = run("diff old new")
    assert status == 1 and "WORSE main_kernel: 256 -> 512 bytes; 3 -> 2 barriers" in out
    assert [run(f"diff {pair}")[0] for pair in ("new old", "old old")] == [0, 0]
    both = script(TWO_PHASES) + script(TWO_PHASES).replace("main", "phases")
    Path("both").write_text(run("plan --json", both)[1])
    status, out, _ = run(f"diff {V1} both")
    assert status == 0 and "sums_kernel: removed" in out and "main_kernel: new" in out


def test_diff_fails_on_a_lost_block_and_compares_symbolic_sizes(run):
    def status(**new):
        document = json.loads(old := run("plan --json", script(SYMBOLIC))[1])
        document["kernels"][0]["blocks_per_sm"] = 4
        Path("old").write_text(json.dumps(document))
        document["kernels"][0] |= new
        Path("new").write_text(json.dumps(document))
        return old and run("diff old new")[0]

    assert [status(blocks_per_sm=n) for n in (3, 5)] == [1, 0]
    assert [status(bytes=size) for size in ("n * 8", 'Cast("int32", n) * 2', "f(n)")] == [1, 0, 1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: text.replace('"version": 1', '"version": 5'), "has version 5"),
        (lambda text: text.replace('"later": 1', '"later": 7'), "names buffer 7, but there are 2"),
        (lambda text: text.replace('"later": 1', '"later": -1'), "names buffer -1"),
        (lambda text: text.replace('"limit": 166912', '"limit": "x"'), "kernels[0].limit"),
        (lambda text: text.replace('"steps": ', '"steps": -'), "steps is -"),
    ],
)
def test_a_damaged_report_gets_one_line(run, damage, cause):
    Path("bad").write_text(damage(V1.read_text()))
    status, _, err = run(f"diff {V1} bad")
    assert status == 2 and cause in err and "bad: " in err and err.count("\n") == 1


def test_version_1_may_have_a_boolean_for_a_step():
    document = json.loads(V1.read_text())
    document["kernels"][0]["loops"] = [[False, True]]
    assert "<svg" in Report.from_json(json.dumps(document)).to_svg()


def test_check_gives_lines_json_and_what_it_did_not_reach(run):
    np.savez("none.npz", Trips=[0])
    status, out, _ = run("check --inputs none.npz", RACE.format("racy"))
    assert status == 0 and f"{line_of('s[tx] =')}: s[" in out and "2 statements not reached" in out
    np.savez("two.npz", **{"racy.Trips": [2]})
    status, out, _ = run("check --inputs two.npz --json")
    document = json.loads(out)
    assert (status, document["ok"], document["unreached"]) == (1, False, [])
    assert document["findings"][0]["locations"] == [line_of("s[tx] ="), line_of("s[63 - tx]")]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"Trip": [1]}, "Did you mean 'Trips'?"),
        ({"Trips": [1.5]}, "has values that int32 cannot hold"),
        ({"Trips": [1, 2]}, "must have shape (1)"),
        ({"Trips": np.array([None])}, "cannot read in.npz"),
    ],
)
def test_wrong_inputs_are_named(run, arrays, cause):
    np.savez("in.npz", **arrays)
    status, _, err = run("check --inputs in.npz", RACE.format("main"))
    assert status == 2 and cause in err


def test_every_function_is_checked_and_one_that_cannot_be_stops_no_other(run):
    foreign = script('T.call_extern("void", "mystery", tx)').replace("main", "foreign")
    np.savez("in.npz", Trips=[2])
    status, out, _ = run(
        "check --inputs in.npz", script(TWO_PHASES) + foreign + RACE.format("racy")
    )
    assert status == 1
    assert all(words in out for words in ("ok main:", "FAILED racy:", "NOT CHECKED foreign:"))
    assert [run(f"check --only {glob}")[0] for glob in ("main_k*", "[fm]*", "nothing")] == [0, 2, 2]


def test_a_sample_of_blocks_has_the_first_and_the_last():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((100000,), "int32")):
    between = T.alloc_buffer((100000,), "int32")
    with T.launch_thread("blockIdx.x", 100000) as first:
        between[first] = 1
    with T.launch_thread("blockIdx.x", 100000) as second:
        X[second] = between[(second + 7) % 100000] + 1
""")
    result = check(func, "sm_80", [np.zeros(100000, "int32")], ON, blocks=5)
    ran = np.flatnonzero(result.outputs[0])
    assert not result.findings and (len(ran), ran[0], ran[-1]) == (5, 0, 99999)


def test_functions_from_one_factory_are_all_taken(run):
    harmless = RACE.format("main").replace("63 - tx", "tx")
    content = f"{RACE.format('main')}\nracy = main\n{harmless}\nsame = main"
    np.savez("in.npz", Trips=[2])
    assert run("check --inputs in.npz", content)[0] == 1
    assert "2 kernels on sm_80" in run("plan --summary")[1]
    assert run("plan --only racy")[1].startswith("racy_kernel")


def test_diff_gives_each_name_values_of_its_own_and_refuses_an_empty_report(run):
    document = json.loads(V1.read_text())
    for name, size in (("old", "n * 256 + m * 4"), ("new", "n * 4 + m * 256")):
        document["kernels"][0]["bytes"] = size
        Path(name).write_text(json.dumps(document))
    Path("empty").write_text(Report(()).to_json())
    assert [run(f"diff old {name}")[0] for name in ("new", "empty")] == [1, 2]
