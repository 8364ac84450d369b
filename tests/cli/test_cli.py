"""The command line."""

import json
import subprocess
import sys

import pytest
import tvm
from tvm import relax, te

from tvm_smem_merge.cli import main
from tvm_smem_merge.ir import tree
from tvm_smem_merge.passes import emission

from ..helpers.kit import TWO_PHASES, kernel, python, script
from ..helpers.samples import IMPORTS

TYPED = IMPORTS + script(TWO_PHASES)
SUMMARY = "main_kernel on sm_80: stock TVM's 256 -> 256 bytes, static, 3 -> 3 barriers"


@pytest.fixture
def run(tmp_path, capsys):
    """Run a command on a file with the given content, and return its status, stdout and stderr."""

    def run(command, content=TYPED, *flags):
        path = tmp_path / "my kernel.py"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return main([command, str(path), "--target", "sm_80", *flags]), *capsys.readouterr()

    return run


def test_the_demo_shows_both_builds_without_the_slow_import():
    output = python("""
        import sys
        from tvm_smem_merge.cli import main
        assert main(["demo"]) == 0
        assert "tvm.s_tir.tensor_intrin.cuda" not in sys.modules
    """)
    before, after = output.split("With tir.merge_static_smem")
    assert "58,368 bytes, over" in before and "C_shared_ptr[6400]" in before
    assert "32,768 bytes, within" in after and "buf_shmem_ptr[32768]" in after


def test_help_says_that_the_file_is_executed_and_imports_no_tvm():
    command = [sys.executable, "-X", "importtime", "-m", "tvm_smem_merge", "plan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "It is executed" in " ".join(done.stdout.split())
    assert "tvm_smem_merge.cli" in done.stderr and "tvm_ffi" not in done.stderr


@pytest.mark.parametrize(
    "saved",
    [
        lambda: TYPED,
        lambda: TYPED.replace("\n", "\r\n"),
        lambda: "\ufeff" + TYPED,
        lambda: kernel(TWO_PHASES).script(),
        lambda: "\ufeff" + kernel(TWO_PHASES).script().replace("\n", "\r\n"),
        lambda: TYPED + "\nprint('noise')\nmod = tvm.IRModule({'main': main})",
        lambda: TYPED + "\nsch = tvm.s_tir.Schedule(main)",
    ],
)
def test_a_file_as_users_save_it(run, saved):
    status, out, _ = run("plan", saved())
    assert (status, out.splitlines()[0]) == (0, SUMMARY)


def test_a_printed_module(run):
    assert run("plan", tvm.IRModule({"main": kernel(TWO_PHASES)}).script())[1].startswith(SUMMARY)


@pytest.mark.parametrize("command", ["plan", "check"])
def test_a_printed_function_of_symbolic_shape(run, command):
    a = te.placeholder((te.var("n", "int64"), 64), name="a")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, j])]))
    assert "no loop is bound to threads" in "".join(run(command, sch.mod["main"].script())[1:])
    rows, columns = sch.get_loops("compute")
    sch.bind(rows, "blockIdx.x")
    sch.bind(columns, "threadIdx.x")
    status, out, _ = run(command, sch.mod["main"].script())
    assert status == 0 and out.startswith(("main_kernel", "ok"))


def test_check_says_when_a_model_has_no_kernel(run):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((4,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(x)
    status, _, err = run("check", builder.get().script())
    assert status == 2 and "no kernel to merge" in err


def test_an_error_inside_a_pass_comes_without_the_kernel(run):
    unbounded = 'a: float32[T.Cast("int32", A[0, 0])] dyn\na[tx] = 1\nX[0, tx] = a[flip]'
    status, _, err = run("plan", IMPORTS + script(unbounded))
    assert status == 2 and err.endswith("is not known when its kernel is launched\n")


def test_json_svg_and_options(run, tmp_path):
    flags = "--json", "--svg", str(tmp_path / "map.svg"), "--scope", "dynamic", "--pools", "a=own"
    status, out, _ = run("plan", TYPED, *flags)
    (reported,) = json.loads(out)["kernels"]
    assert (status, reported["scope"], reported["bytes"]) == (0, "dynamic", 512)
    assert (tmp_path / "map.svg").read_text().startswith("<svg")


@pytest.mark.parametrize("command", ["plan", "check"])
def test_over_the_limit_is_status_1(run, command):
    status, out, _ = run(command, TYPED, "--limit-bytes", "100")
    assert status == 1 and "156 bytes over the limit" in out


@pytest.mark.parametrize("command", ["plan", "check"])
def test_options_may_come_through_config_and_flags_win(run, command):
    flags = "--config", 'tir.MergeSharedMemory={"limit_bytes": 100}'
    assert run(command, TYPED, *flags, "--scope", "static")[0] == 1
    assert run(command, TYPED, *flags, "--limit-bytes", "256")[0] == 0


def test_check_passes_our_merge_and_fails_tvms(run):
    verdict = "ok: 0 findings; the outputs are as in the unmerged build and in stock TVM\n"
    assert run("check") == (0, verdict, "")
    status, out, _ = run("check", TYPED, "--stock")
    assert status == 1 and "write-after-read" in out and "'a', 'b'" in out


def test_check_sees_a_fault_that_the_unmerged_build_shares(run, monkeypatch):
    def doubled(store):
        value = store.value * 2 if store.buffer.name == "X" else store.value
        return tvm.tirx.BufferStore(store.buffer, value, store.indices)

    emitted = emission.emitted
    monkeypatch.setattr(
        emission,
        "emitted",
        lambda *given: tree.mapped(emitted(*given), (tvm.tirx.BufferStore, doubled)),
    )
    assert run("check")[:2] == (1, "FAILED: 0 findings; X differs from stock TVM\n")


def test_check_takes_scalars(run):
    divergent_exits = IMPORTS + script("a: float32[64]\na[tx] = A[0, tx]\nX[0, tx] = a[flip + n]")
    assert run("check", divergent_exits, "--set", "n=0")[0] == 0
    status, out, _ = run("check", divergent_exits, "--set", "n=1")
    assert status == 1 and "out-of-bounds" in out and "without the merge too" in out


@pytest.mark.parametrize("command", ["plan", "check"])
@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "No such file"),
        ("\n", [], "is empty"),
        (b"\x7fELF\0\xff", [], "not UTF-8 text"),
        ("def broken(:", [], "line 1"),
        ("x = 1", [], "defines no PrimFunc"),
        ("\nraise SystemExit(0)", [], "line 2: SystemExit"),
        (TYPED.replace("A[1, tx]", "Z[1, tx]"), [], "line 13"),
        (TYPED, ["--target", "sm_8"], "unknown target 'sm_8'"),
        (TYPED, ["--name", "mian"], "Did you mean 'main'?"),
        (TYPED, ["--limit-bytes", "0"], "must be positive"),
        (TYPED, ["--config", "tir.use_async_copy=1"], "Did you mean 'tirx.use_async_copy'?"),
    ],
)
def test_bad_input_gets_one_line(run, command, content, flags, cause):
    status, out, err = run(command, content, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_map_never_overwrites_the_kernel(run, tmp_path):
    status, _, err = run("plan", TYPED, "--svg", str(tmp_path / "my kernel.py"))
    assert status == 2 and "would overwrite" in err
    assert (tmp_path / "my kernel.py").read_text() == TYPED
