"""Builds a stand-in for CUDA's driver, with which TVM behaves as on a machine with a GPU.

This module must not import TVM, which looks for the driver only when it is first imported.
"""

import ctypes
import os
import subprocess
from pathlib import Path

RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
# It "compiles" by copying the source, which is quick and lets the stand-in tell kernels apart.
_NVCC = """#!/bin/sh
while [ "$1" != -o ]; do shift; done
cp "$3" "$2" && printf '\\0' >> "$2"
"""


def build(folder):
    """Build both libraries in a folder, and a fake nvcc in its subfolder ``bin``."""
    source = Path(__file__).with_name("cuda.c")
    # TVM asks for the runtime's symbols by version. The driver's are in the same library, so
    # that they share its state, and the driver's own library is empty.
    (folder / "versions").write_text(f"{RUNTIME} {{ global: cu*; local: *; }};")
    (folder / "empty.c").write_text("")
    inputs = {RUNTIME: [source, "-Wl,--version-script=versions"], DRIVER: ["empty.c"]}
    for library, arguments in inputs.items():
        command = ["cc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", library]
        subprocess.run([*command, *arguments], cwd=folder, check=True)
    (folder / "bin").mkdir()
    (folder / "bin/nvcc").write_text(_NVCC)
    (folder / "bin/nvcc").chmod(0o755)


def load(folder):
    """Make this process, and those that it starts, use the libraries in a folder."""
    for library in (RUNTIME, DRIVER):
        ctypes.CDLL(str(folder / library))
    search_path = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
