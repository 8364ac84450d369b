"""A buffer that a foreign function is handed shares bytes only if that keeps no pointer."""

import pytest

from tvm_smem_merge import MergeWarning, plan
from tvm_smem_merge.cli import main

from ..helpers.kit import OPTIONS, TWO_PHASES, config, kernel, pool_bytes, script, source

PHASE = """
    {0}: float32[128]
    {0}[tx] = A[0, tx]
    {0}[tx + 64] = A[1, tx]
    sync()
    {1}
    sync()
    X[0, tx] += {0}[127 - tx] + {0}[flip]
    sync()
"""


def handed_to(function, result="void"):
    call = (
        'T.call_extern("{1}", "{2}", A[0, tx], T.address_of({0}[tx]), T.address_of({0}[tx + 64]))'
    )
    call = (
        call
        if result == "void"
        else f"{{0}}_kept = T.bind({call})\n    T.call_extern('void', 'use', {{0}}_kept)"
    )
    return "".join(PHASE.format(name, call.format(name, result, function)) for name in "ab")


@pytest.mark.parametrize("function", ["sincosf", "__sincosf", "sincospi"])
def test_a_function_of_the_language_keeps_no_pointer_and_needs_no_barrier(function):
    (report,) = plan(kernel(handed_to(function)), "sm_80").kernels
    assert (report.bytes, report.barriers_added, report.unordered) == (512, 0, ())


def test_an_unknown_function_that_costs_bytes_gets_a_warning():
    with pytest.warns(
        MergeWarning, match="1,024 bytes, where stock TVM takes 512.*helper.*noescape"
    ):
        assert pool_bytes(kernel(handed_to("helper"))) == 1024


def test_one_that_costs_no_more_than_in_stock_gets_none():
    body = PHASE.format("a", 'T.call_extern("void", "helper", T.address_of(a[tx]))')
    assert pool_bytes(kernel(body)) == 512


@pytest.mark.parametrize(
    "options", [{"noescape": ["helper"]}, {"kernels": {"*": {"noescape": ["helper"]}}}]
)
def test_the_author_can_say_that_it_keeps_no_pointer(options):
    assert pool_bytes(kernel(handed_to("helper")), config(**options)) == 512


def test_a_pointer_that_it_returns_has_still_escaped():
    with pytest.warns(MergeWarning, match="noescape"):
        assert (
            pool_bytes(kernel(handed_to("helper", "handle")), config(noescape=["helper"])) == 1024
        )


def test_the_command_line_takes_noescape(tmp_path, capsys):
    (file := tmp_path / "kernel.py").write_text(
        f"from tvm.script import tirx as T\n{script(handed_to('helper'))}"
    )
    assert (
        main(
            ["plan", str(file), "--target", "sm_80", "--noescape", "other", "--noescape", "helper"]
        )
        == 0
    )
    assert "-> 512 bytes" in capsys.readouterr().out


@pytest.mark.parametrize("value", ["helper", [1], [""]])
def test_noescape_must_be_a_list_of_names(value):
    with pytest.raises(TypeError, match="noescape must be a list of the names of functions"):
        source(kernel(TWO_PHASES), config(noescape=value))


def test_options_without_the_flag_get_a_warning():
    with pytest.warns(MergeWarning, match="no effect unless tir.merge_static_smem"):
        source(kernel(TWO_PHASES), {OPTIONS: {"optimize": True}})
