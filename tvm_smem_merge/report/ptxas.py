"""Compiles kernels with nvcc, and reads their registers from ptxas's log."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..devices import GUESSED_ARCH
from ..passes.lowering import source_of

# These are TVM's flags, so that the counts are those of a real build.
_FLAGS = "-cubin", "--use_fast_math", "-Xptxas=-v,--register-usage-level=10"
_ENTRY = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg", re.DOTALL
)


class Usage(NamedTuple):
    """The registers that one thread uses, and the bytes that it spills."""

    registers: int
    spilled_bytes: int


def require_nvcc(target: Any) -> None:
    """Raise an error unless the target is CUDA and nvcc is installed."""
    if target.kind.name != "cuda":
        raise ValueError(f"ptxas compiles only CUDA, but the target is {target.kind.name}")
    if not shutil.which("nvcc"):
        raise RuntimeError("counting registers needs nvcc, from the CUDA toolkit, on the PATH")


def usages(lowered: Any, names: Sequence[str], target: Any) -> dict[str, Usage]:
    """Compile some kernels of a lowered module for the target, and return what each uses."""
    if not names:
        return {}
    _, log = compiled(source_of(lowered, names, target), str(target.attrs["arch"]))
    return usages_in(log)


def usages_in(log: str) -> dict[str, Usage]:
    """Return what each kernel in ptxas's log uses, by its name."""
    return {name: Usage(int(used), int(spilled)) for name, spilled, used in _ENTRY.findall(log)}


def compiled(source: str, arch: str) -> tuple[bytes, str]:
    """Return the cubin of some CUDA source, and ptxas's log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(source, encoding="utf-8")
        command = ["nvcc", *_FLAGS, f"-arch={arch}", "kernels.cu"]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if process.returncode:
            hint = ". Give the target's arch, such as sm_80" if arch == GUESSED_ARCH else ""
            raise RuntimeError(f"nvcc failed: {process.stderr.strip()}{hint}")
        return Path(folder, "kernels.cubin").read_bytes(), process.stderr
