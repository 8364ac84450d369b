"""The layout options on OpenCL and WebGPU."""

import contextlib

import pytest
import tvm

from tvm_smem_merge import check, plan

from ..fuzz.tiles import TileTrial
from ..helpers import oclgrind, tint, webgpu
from ..helpers.kit import config, needs, source
from ..helpers.transposes import ALL, COPIES, arguments, transpose


@needs("oclgrind-kernel")
@pytest.mark.parametrize("name", COPIES)
def test_new_layouts_run_on_oclgrind(name, tmp_path):
    func, given = transpose(COPIES[name]), dict(zip("AXn", arguments(), strict=True))
    outputs, complaints = oclgrind.run(source(func, config(**ALL), "opencl"), 128, given, tmp_path)
    expected = check(func, "sm_80", arguments()).outputs[1]
    assert (complaints, outputs["X"]) == ("", expected.ravel().tolist())


@pytest.mark.parametrize("name", [name for name in COPIES if name != "vectors"])
def test_new_layouts_run_on_wgpu(name):
    func, given = transpose(COPIES[name]), dict(zip("AXn", arguments(), strict=True))
    assert "swizzled" in str(plan(func, "webgpu", **ALL))
    output = webgpu.run(source(func, config(**ALL), "webgpu"), given)
    assert (output == check(func, "sm_80", arguments()).outputs[1].ravel()).all()


@tint.needed
@pytest.mark.filterwarnings("ignore:these kernels take more than")
def test_tint_takes_optimised_kernels():
    pairs = []
    for trial in map(TileTrial, range(40)):
        with contextlib.suppress(tvm.error.InternalError):
            stock = source(trial.func, {}, "webgpu")
            pairs.append(stock)
        if len(pairs) % 2:
            pairs.append(source(trial.func, config(**ALL), "webgpu"))
    errors = tint.errors(pairs)
    assert errors[::2].count("") > 10
    assert [
        ours for stock, ours in zip(errors[::2], errors[1::2], strict=True) if not stock and ours
    ] == []
