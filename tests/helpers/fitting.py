"""Puts a kernel under ``fit``."""

import pytest

from tvm_smem_merge import SharedMemoryLimitError, plan

from .kit import assert_is_as_stock


def fitted(func, limit, target="sm_80", **options):
    (planned,) = plan(func, target, fit=True, limit_bytes=limit, **options).kernels
    return planned, [c.reason for c in planned.changes if c.option == "fit" and c.made]


def assert_is_right_or_refused(func, limit):
    """Assert that ``fit`` gives up. If it does not, a wrong result is the failure that shows."""
    with pytest.raises(SharedMemoryLimitError):
        assert_is_as_stock(func, fit=True, limit_bytes=limit)
