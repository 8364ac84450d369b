"""What nvcc makes of a kernel."""

from __future__ import annotations

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

INSTRUCTION_BYTES = 16


def _run(folder: str, command: str) -> str:
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@cache
def _ptx(source: str) -> str:
    """Compile source to PTX once for all architectures, as parsing CUDA's headers is slow."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        _run(folder, "nvcc -w -ptx -arch=compute_80 kernel.cu")
        return Path(folder, "kernel.ptx").read_text()


@cache
def figures(source: str, arch: str) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(_ptx(source))
        report = _run(folder, f"ptxas -v -arch={arch} kernel.ptx -o kernel.cubin")
        sections = _run(folder, "readelf -SW kernel.cubin")
    (code_bytes,) = re.findall(r" \.text\.\w+ +PROGBITS +\w+ \w+ (\w+)", sections)
    return {
        "registers": int(re.findall(r"Used (\d+) registers", report)[0]),
        "spilled_bytes": int(re.findall(r"(\d+) bytes spill stores", report)[0]),
        "instructions": int(code_bytes, 16) // INSTRUCTION_BYTES,
    }
