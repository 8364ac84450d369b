"""What ptxas says of each kernel's registers."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..pipeline.lowering import source_of

# As TVM compiles.
_FLAGS = "-cubin", "--use_fast_math", "-Xptxas=-v,--register-usage-level=10"
_ENTRY = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg", re.DOTALL
)


class Usage(NamedTuple):
    """A thread's registers, and the bytes that it spills."""

    registers: int
    spilled_bytes: int


def require_nvcc(target: Any) -> None:
    """Refuse before any work is done."""
    if target.kind.name != "cuda":
        raise ValueError(f"ptxas compiles CUDA alone, and the target is {target.kind.name}")
    if not shutil.which("nvcc"):
        raise RuntimeError("counting registers needs nvcc, from the CUDA toolkit, on the PATH")


def usages(kernels: Mapping[str, Any], target: Any) -> dict[str, Usage]:
    """Compile lowered kernels, given by their names."""
    log = compiled(source_of(kernels, target), str(target.attrs["arch"]))[1] if kernels else ""
    return usages_in(log)


def usages_in(log: str) -> dict[str, Usage]:
    """Read ptxas's log."""
    return {name: Usage(int(used), int(spilled)) for name, spilled, used in _ENTRY.findall(log)}


def compiled(source: str, arch: str) -> tuple[bytes, str]:
    """Return the cubin of some CUDA source, and ptxas's log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(source, encoding="utf-8")
        command = ["nvcc", *_FLAGS, f"-arch={arch}", "kernels.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc failed: {done.stderr.strip()}")
        return Path(folder, "kernels.cubin").read_bytes(), done.stderr
