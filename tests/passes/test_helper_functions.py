"""Kernels that call other functions of their module."""

import json

import numpy as np
import pytest
import tvm

from tvm_smem_merge import CheckError, check, plan
from tvm_smem_merge.cli import main
from tvm_smem_merge.passes.lowering import as_module, functions_of

from ..helpers.kit import ON, needs
from ..helpers.samples import MODULE

A = np.arange(-32, 32, dtype="float32")


def test_a_helper_goes_with_its_caller_and_is_no_entry_point():
    ((name, func),) = functions_of(tvm.script.from_source(MODULE), "sm_80").items()
    assert name == "flip"
    assert {var.name_hint for var in as_module(func).functions} == {"flip", "leaky", "put"}


def test_check_runs_helpers():
    result = check(tvm.script.from_source(MODULE), "sm_80", [A, A * 0], ON)
    assert not result.findings
    assert np.array_equal(result.outputs[1], np.abs(np.where(A < 0, A, 2 * A))[::-1])


def test_check_finds_a_fault_in_a_helper():
    mod = tvm.script.from_source(MODULE.replace("X.data, tx,", "X.data, tx + 1,"))
    assert [finding.kind for finding in check(mod, "sm_80", [A, A], ON).findings] == [
        "out-of-bounds"
    ]


def test_check_refuses_recursion():
    mod = tvm.script.from_source(MODULE.replace("return x\n", "return Module.leaky(-x)\n"))
    with pytest.raises(CheckError, match="recursion"):
        check(mod, "sm_80", [A, A], ON)


@needs("nvcc")
def test_ptxas_compiles_the_helpers_too():
    assert plan(tvm.script.from_source(MODULE), "sm_80", ptxas=True).kernels[0].registers > 0


@pytest.mark.parametrize("flags", [[], ["--name", "flip"]])
def test_the_check_command_takes_helpers(flags, tmp_path, capsys):
    (path := tmp_path / "flip.py").write_text("from tvm.script import ir as I, tirx as T" + MODULE)
    assert main(["check", str(path), "--target", "sm_80", "--json", *flags]) == 0
    assert [row["name"] for row in json.loads(capsys.readouterr().out)["functions"]] == ["flip"]
