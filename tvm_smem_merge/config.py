"""The config keys, and the versions of TVM that work. ``import tvm`` loads this: keep it light."""

import functools
import re
from typing import NamedTuple

FLAG = "tir.merge_static_smem"
OPTIONS = "tir.MergeSharedMemory"
STOCK_FLAG = "tirx.merge_static_smem"
LOGGER = "tvm_smem_merge"

# For each distribution, the first release that works and the first later one that does not.
SUPPORTED = {"apache-tvm": ((0, 27), (0, 28)), "apache-tvm-ffi": ((0, 1, 14), (0, 1, 15))}


class Scale(NamedTuple):
    """The scale of generated inputs: an integer's default value, and an array's largest size."""

    size: int
    max_elements: int


FOR_CHECKING = Scale(64, 1 << 26)
FOR_SAMPLING = Scale(64, 1 << 29)
FOR_TIMING = Scale(1024, 1 << 30)
MAX_STEPS = 2_000_000
"""The statements that ``check`` runs before it gives up, unless it is told otherwise."""


def unsupported() -> str:
    """Return an error message if the installed TVM or tvm-ffi is unsupported, and otherwise ""."""
    import tvm
    import tvm_ffi

    return _first_unsupported(tvm.__version__, tvm_ffi.__version__)


@functools.cache
def _first_unsupported(*versions: str) -> str:
    for name, version in zip(SUPPORTED, versions, strict=True):
        first, past = SUPPORTED[name]
        if not first <= tuple(map(int, re.findall(r"\d+", version)[:3])) < past:
            wanted = ".".join(map(str, first))
            return (
                f"tvm_smem_merge needs {name} {wanted}, but {version} is installed. "
                f"Run: pip install '{name}=={wanted}.*'"
            )
    return ""
