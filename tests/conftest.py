import pytest
from hypothesis import HealthCheck, settings

from tvm_smem_merge.pipeline import lowering

from .pretend import Built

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture
def pretend_builds(monkeypatch):
    """Builds remember what they were made from, so that a pretend GPU can run them."""
    monkeypatch.setattr(lowering, "build", Built.of)
