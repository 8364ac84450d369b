"""Loading the plugin, and the contexts that it makes."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm
import tvm_ffi
from tvm.ir.transform import PassContext

from tvm_smem_merge.demo import gemm
from tvm_smem_merge.options import SWITCHES

from .helpers.kit import (
    FLAG,
    ON,
    OPTIONS,
    STOCK,
    TWO_PHASES,
    config,
    kernel,
    python,
    script,
    source,
)

TARGET = {"kind": "cuda", "arch": "sm_80"}
BUILD = f"""
with tvm.transform.PassContext(config=CONFIG):
    built = tvm.tirx.build(tvm.script.from_source({script(TWO_PHASES)!r}), {TARGET})
print(built.imports[0].inspect_source())
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import tvm",
        "import tvm_smem_merge, tvm",
        "import tvm, tvm_smem_merge",
        "from tvm_smem_merge import MergeSharedMemory; import tvm",
    ],
)
def test_any_import_order_works(imports, tmp_path):
    assert "buf_shmem_ptr[256]" in python(f"{imports}\nCONFIG = {ON}{BUILD}", cwd=tmp_path)


def test_importing_tvm_loads_only_the_hook():
    program = "import sys, tvm; print([m for m in sorted(sys.modules) if m.startswith('tvm_smem')])"
    assert python(program) == "['tvm_smem_merge', 'tvm_smem_merge.config', 'tvm_smem_merge.plugin']"


@pytest.mark.parametrize("theirs", [{}, STOCK], ids=["off", "stock"])
def test_with_the_flag_off_the_source_is_stock_tvms(theirs):
    without_plugin = f"""
import importlib.metadata, sys
importlib.metadata.entry_points = lambda **_: []
import tvm
assert "tvm_smem_merge" not in sys.modules
CONFIG = {theirs}{BUILD}"""
    stock = python(without_plugin, env=os.environ)
    for ours in ({}, {FLAG: False}, {FLAG: False, OPTIONS: {"scope": "dynamic"}}):
        assert source(kernel(TWO_PHASES), {**theirs, **ours}).strip() == stock
    with pytest.warns(UserWarning, match="have no effect"):
        assert (
            source(kernel(TWO_PHASES), {**theirs, OPTIONS: {"scope": "dynamic"}}).strip() == stock
        )


def test_with_both_flags_ours_wins():
    assert source(kernel(TWO_PHASES), {**STOCK, **ON}) == source(kernel(TWO_PHASES))


@pytest.mark.filterwarnings("ignore:build is deprecated")
@pytest.mark.parametrize("build", [tvm.build, tvm.tirx.build, lambda *a: tvm.compile(*a).mod])
def test_every_way_to_build(build):
    with PassContext(config=ON):
        assert "buf_shmem" in build(kernel(TWO_PHASES), TARGET).imports[0].inspect_source()


def test_the_innermost_context_decides():
    def is_merged():
        return "buf_shmem" in tvm.tirx.build(func, TARGET).imports[0].inspect_source()

    func = kernel(TWO_PHASES)
    with PassContext(config=ON):
        with PassContext():
            assert not is_merged()
        assert is_merged()
    assert not is_merged()


def test_the_flag_is_read_when_a_pass_runs():
    def merge():
        return tvm.s_tir.transform.MergeSharedMemoryAllocations()

    mod = tvm.IRModule({"main": kernel(TWO_PHASES).with_attr("target", tvm.target.Target(TARGET))})
    mod, made_outside = tvm.tirx.transform.FlattenBuffer()(mod), merge()
    with PassContext(config=ON):
        made_inside = merge()
        assert "buf_shmem" in made_outside(mod).script()
    assert "buf_shmem" not in made_inside(mod).script()


def test_storage_rewrite_made_under_the_flag_serves_a_pipeline_without_it():
    mod = tvm.tirx.transform.FlattenBuffer()(tvm.IRModule({"main": kernel(TWO_PHASES)}))
    with PassContext(config=ON):
        made_inside = tvm.tirx.transform.StorageRewrite()
    assert made_inside(mod).script().count("alloc_") == 2
    with PassContext(config={FLAG: False}):
        assert made_inside(mod).script().count("alloc_") == 1


@pytest.mark.parametrize(
    ("disabled", "is_merged"),
    [
        (OPTIONS, False),
        ("s_tir.MergeSharedMemoryAllocations", False),
        ("tirx.StorageRewrite", True),
        ("tir.UnshieldSharedMemory", True),
    ],
)
def test_disabled_pass(disabled, is_merged):
    def built(given):
        with PassContext(disabled_pass=[disabled], config=given):
            return tvm.tirx.build(func, TARGET).imports[0].inspect_source()

    is_ours = disabled == OPTIONS
    func = kernel(TWO_PHASES.replace("[64]", "[64] dyn") if is_ours else TWO_PHASES)
    assert ("uchar buf_shmem_ptr[256]" in built(ON)) == is_merged and "alive" not in built(ON)
    assert built(ON) == built({}) or not is_ours


def test_threads_have_their_own_flags():
    func = kernel(TWO_PHASES)
    configs = [ON, {}, config(scope="dynamic")] * 8
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda each: source(func, each), configs))
    assert together == [source(func, each) for each in configs[:3]] * 8
    assert len(set(together)) == 3


def test_a_context_keeps_all_that_it_was_given():
    seen = []

    @tvm.ir.instrument.pass_instrument
    class Recorder:
        def run_before_pass(self, _, info):
            seen.append(info.name)

    given = {**config(limit_bytes=999), "tirx.UnrollLoop": {"auto_max_step": 4}}
    with PassContext(3, ["x"], ["y"], [Recorder()], given) as context:
        tvm.tirx.build(kernel(TWO_PHASES), TARGET)
    assert (context.opt_level, *context.required_pass, *context.disabled_pass) == (3, "x", "y")
    assert context.config[OPTIONS]["limit_bytes"] == 999
    assert context.config["tirx.UnrollLoop"].auto_max_step == 4
    assert "tir.MergeSharedMemory" in seen
    assert PassContext(config=context.config).config[FLAG] is True
    assert {FLAG, OPTIONS, *STOCK} <= set(PassContext.list_configs())


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({FLAG: "yes"}, TypeError, "must be True or False"),
        ({OPTIONS: "static"}, TypeError, "must be a dict"),
        (config(scop="static"), ValueError, "Did you mean 'scope'"),
        (config(scope="dynamc"), ValueError, "Did you mean 'dynamic'"),
        (config(scope=1), TypeError, "scope must be a string"),
        (config(limit_bytes="48K"), TypeError, "limit_bytes must be an integer"),
        (config(limit_bytes=True), TypeError, "limit_bytes must be an integer"),
        (config(limit_bytes=0), ValueError, "must be positive"),
        ({"tir.merge_static_shmem": True}, AttributeError, f"Did you mean '{FLAG}'"),
        ({**ON, "tirx.nonsense": True}, AttributeError, "tirx.nonsense"),
        ({**ON, "tirx.disable_vectorize": "yes"}, AttributeError, "disable_vectorize"),
    ],
)
def test_a_wrong_config_is_refused_at_once(given, error, words):
    with pytest.raises(error, match=words):
        PassContext(config=given)


@pytest.mark.parametrize(("module", "version"), [(tvm, "0.26.0"), (tvm_ffi, "0.1.16")])
def test_an_unsupported_version_is_refused_only_with_the_flag(module, version, monkeypatch):
    monkeypatch.setattr(module, "__version__", version)
    PassContext(config={FLAG: False})
    with pytest.raises(RuntimeError, match=f"but {version} is installed"):
        PassContext(config=ON)


def test_an_unsupported_version_does_not_break_importing_tvm():
    program = """
        import warnings, tvm_ffi
        warnings.simplefilter("error", UserWarning)
        tvm_ffi.__version__ = "0.1.16"
        import tvm
        print(tvm.transform.PassContext(opt_level=1).opt_level)
    """
    assert python(program) == "1"


@pytest.mark.parametrize("options", [{}, dict.fromkeys(SWITCHES, True)])
def test_a_build_leaves_nothing_behind(options):
    def our_objects_after_a_build():
        source(gemm(), config(**options))
        while gc.collect():
            pass
        modules = (str(type(each).__module__) for each in gc.get_objects())
        return sum(module.startswith("tvm_smem_merge") for module in modules)

    assert our_objects_after_a_build() == our_objects_after_a_build()
