"""``--options``, and values that contain an equals sign."""

import json
from pathlib import Path

import pytest

from ..helpers import ROOT
from ..helpers.kit import TWO_PHASES, script
from ..helpers.pretend import PretendGpu
from ..helpers.samples import RING

# This is what `tune` wrote for RING in release 0.2.
TUNED = ROOT / "tests/stored/options-from-tune.json"


def planned(run, flags, body=None):
    status, out, err = run(f"plan --json {flags}", body and script(body))
    assert (status, err) == (0, "")
    return json.loads(out)["kernels"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_that_tune_wrote_is_read_as_windows_saves_it(run, encoding):
    Path("o.json").write_text(TUNED.read_text(), encoding, newline="\r\n")
    assert planned(run, "--options o.json", RING)["bytes"] == 3 * 256


def test_the_file_overrides_config_and_flags_override_the_file(run):
    Path("o.json").write_text('{"limit_bytes": 2000}')
    flags = '--options o.json --config tir.MergeSharedMemory={"limit_bytes":1,"scope":"dynamic"}'
    kernel = planned(run, flags, TWO_PHASES)
    assert (kernel["limit"], kernel["scope"]) == (2000, "dynamic")
    assert planned(run, f"{flags} --limit-bytes 3000")["limit"] == 3000


def test_check_takes_the_file(run):
    Path("o.json").write_text('{"limit_bytes": 100}')
    status, out, _ = run("check --options o.json", script(TWO_PHASES))
    assert status == 1 and "156 bytes over the limit" in out


@pytest.mark.filterwarnings("default::tvm_smem_merge.errors.MergeWarning")
def test_check_warns_only_of_a_glob_that_matches_no_kernel_of_any_function(run):
    globs = {glob: {"optimize": True} for glob in ("main_kernel", "second*", "absent*")}
    Path("o.json").write_text(json.dumps({"kernels": globs}))
    both = script(TWO_PHASES) + script(RING).replace("main", "second")
    status, _, err = run("check --options o.json", both)
    assert status == 0 and err.count("\n") == 1 and "'absent*', which matches no kernel" in err


def test_tune_keeps_the_options_that_it_does_not_tune_and_plan_reads_them(run, tune_on):
    tune_on(PretendGpu(lambda code: 1 if "wait_group_1(" in code else 2))
    Path("o.json").write_text('{"scope": "dynamic"}')
    assert run("tune --options o.json", script(RING))[0] == 0
    kernel = planned(run, "--options kernel.options.json")
    assert (kernel["bytes"], kernel["scope"]) == (3 * 256, "dynamic")


@pytest.mark.parametrize(
    "flags", ['--config tir.MergeSharedMemory={"pools":{"a":"x=y"}}', "--pools a=x=y"]
)
def test_a_value_may_contain_an_equals_sign(run, flags):
    assert planned(run, flags, TWO_PHASES)["bytes"] == 512


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        (b"{'optimize': True}", "line 1 column 2"),
        (b"[" * 100_000, "is not JSON"),
        (b"[]", "must be a dict of options"),
        (b'{"optimise": true}', "Did you mean 'optimize'?"),
        (b'{"kernels": {"*": {"optimize": "yes"}}}', "optimize must be True or False"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_line_that_names_it(run, content, cause):
    if content is not None:
        Path("o.json").write_bytes(content)
    status, out, err = run("plan --options o.json", script(TWO_PHASES))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err and "o.json" in err


def test_the_map_never_overwrites_the_file(run):
    Path("o.json").write_text("{}")
    assert run("plan --options o.json --svg o.json", script(TWO_PHASES))[0] == 2
    assert Path("o.json").read_text() == "{}"
