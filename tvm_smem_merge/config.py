"""The config keys, and the versions of TVM that work. ``import tvm`` loads this: keep it light."""

import functools
import re
from typing import NamedTuple

FLAG = "tir.merge_static_smem"
OPTIONS = "tir.MergeSharedMemory"
STOCK_FLAG = "tirx.merge_static_smem"
LOGGER = "tvm_smem_merge"

# For each distribution, the releases that work: from the first, up to the second.
SUPPORTED = {"apache-tvm": ((0, 27), (0, 28)), "apache-tvm-ffi": ((0, 1, 14), (0, 1, 15))}


class Scale(NamedTuple):
    """For made-up inputs: what an integer is by default, and the most elements in an array."""

    size: int
    max_elements: int


FOR_CHECKING, FOR_SAMPLING, FOR_TIMING = (
    Scale(64, 1 << 26),
    Scale(64, 1 << 29),
    Scale(1024, 1 << 30),
)


def unsupported() -> str:
    """Return which installed version cannot be used, if any."""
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
