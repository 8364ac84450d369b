"""Options and fixtures. TVM is imported only later, so that the stand-in can be loaded first."""

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from . import stand_in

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


def pytest_configure(config):
    # With a GPU, TVM would compile every build for it. The tests read source for many targets.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    if config.getoption("--stand-in"):
        directory = TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        stand_in.build(Path(directory.name))
        stand_in.load(Path(directory.name))
        import tvm

        if not tvm.runtime.enabled("cuda") or tvm.cuda().device_name != "Fake GPU":
            raise pytest.UsageError("TVM did not load the stand-in for CUDA's driver")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture
def tune_on(monkeypatch):
    """Return a function that makes the tuner use a ``PretendGpu``."""
    from tvm_smem_merge.tuner import search

    from .pretend import PretendWorker

    def use(gpu):
        monkeypatch.setattr(search, "require_gpu", lambda target: gpu)
        monkeypatch.setattr(search, "Worker", partial(PretendWorker, gpu))

    return use
