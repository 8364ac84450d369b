"""Packs each GPU kernel's shared buffers into one pool, under ``tir.merge_static_smem``.

TVM imports this package while it is itself being imported, so the public names load lazily.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .errors import CheckError, SharedMemoryLimitError
    from .pipeline.passes import MergeSharedMemory
    from .report.report import Report, plan
    from .simulate.check import check

_HOMES = {
    "CheckError": ".errors",
    "check": ".simulate.check",
    "plan": ".report.report",
    "Report": ".report.report",
    "MergeSharedMemory": ".pipeline.passes",
    "SharedMemoryLimitError": ".errors",
}
__all__ = ["CheckError", "MergeSharedMemory", "Report", "SharedMemoryLimitError", "check", "plan"]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__


# TVM's autoloading may be off, or this may be a checkout that was never installed.
if hasattr(sys.modules.get("tvm"), "compile"):
    import_module(".plugin", __name__).install()
