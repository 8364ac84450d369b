"""Options and fixtures. TVM is imported only later, so that the stand-in can be loaded first."""

import os
import sysconfig
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from .helpers import refusals, stand_in

pytest.register_assert_rewrite("tests.helpers.kit")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks its tools")
    parser.addoption("--stand-in", action="store_true", help="make TVM believe that it has a GPU")
    parser.addoption("--installed", action="store_true", help="refuse to test a checkout's package")
    parser.addoption(
        "--without-refusals",
        action="store_true",
        help="run each test that needs a refusal with that switched off, and expect it to fail",
    )
    parser.addoption("--update-ir", action="store_true", help="rewrite tests/optimize/ir/*.txt")


def pytest_configure(config):
    # With a GPU, TVM would compile every build for it. The tests read source for many targets.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    if config.getoption("--installed"):
        origin = Path(find_spec("tvm_smem_merge").origin).resolve()
        if not origin.is_relative_to(Path(sysconfig.get_path("purelib")).resolve()):
            raise pytest.UsageError(f"the tests would import {origin}, which is not installed")
    if config.getoption("--stand-in"):
        directory = TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        stand_in.build(Path(directory.name))
        stand_in.load(Path(directory.name))
        import tvm

        if not tvm.runtime.enabled("cuda") or tvm.cuda().device_name != "Fake GPU":
            raise pytest.UsageError("TVM did not load the stand-in for CUDA's driver")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--without-refusals"):
        items[:] = [item for item in items if refusals.named_by(item, refusals.NEEDED)]
        for item in items:
            item.add_marker(pytest.mark.xfail(reason="its refusal is switched off", strict=True))


@pytest.fixture(autouse=True)
def _reaches_its_refusals(request):
    """Assert that a test reaches the refusals that it names."""
    if request.config.getoption("--without-refusals"):
        with refusals.switched_off(refusals.named_by(request.node, refusals.NEEDED)):
            yield
        return
    if not (named := refusals.named_by(request.node, refusals.ANY)):
        yield
        return
    with refusals.recorded() as reached:
        yield
    assert named <= reached, f"it reached only {sorted(reached)}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # pytest also reports an expected failure as skipped.
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture
def tune_on(monkeypatch):
    """Return a function that makes the tuner use a ``PretendGpu``."""
    from tvm_smem_merge.autotuner import search

    from .helpers.pretend import PretendWorker

    def use(gpu):
        monkeypatch.setattr(search, "require_gpu", lambda target: gpu)
        monkeypatch.setattr(search, "Worker", partial(PretendWorker, gpu))

    return use
