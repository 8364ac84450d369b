"""Packs each GPU kernel's shared buffers into one pool, under ``tir.merge_static_smem``.

TVM imports this package while it is itself being imported, so the public names load lazily.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .autotuner.search import autotune
    from .errors import CheckError, MergeWarning, SharedMemoryLimitError, UnsafeKernelError
    from .plugin import MergeSharedMemory
    from .report.planning import plan
    from .report.report import Report
    from .simulate.check import check
    from .simulate.host.tensor_arguments import tensor_map

__version__ = "0.2.0"

__all__ = ["CheckError", "MergeSharedMemory", "MergeWarning", "Report", "SharedMemoryLimitError"]
__all__ += ["UnsafeKernelError", "autotune", "check", "plan", "tensor_map"]
_HOMES = (
    ".errors",
    ".plugin",
    ".report.planning",
    ".simulate.check",
    ".simulate.host.tensor_arguments",
    ".autotuner.search",
)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(".plugin", __name__).install()
    homes = (import_module(home, __name__) for home in _HOMES)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return __all__


# TVM's autoloading may be off, or this may be a checkout that was never installed.
if hasattr(sys.modules.get("tvm"), "compile"):
    import_module(".plugin", __name__).install()
