"""Keeps the results of simulations in the user's cache, so that the same source is run once."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .accel_sim import Simulator
from .host import Program
from .tracer.machine import Array
from .tracer.sass import require_tools

_DECISIVE_FILES = "tracer/**/*.py", "accel_sim.py", "banks.py", "figures.py", "trace.py"


def path_of(program: Program, simulator: Simulator, *conditions: object) -> Path:
    """Return the file for a result. Its name is a hash of the inputs, the tools and our code."""
    digest = hashlib.sha256(repr((program.source, program.launch, conditions)).encode())
    digest.update(program.memory)
    for tool in require_tools():
        digest.update(subprocess.check_output([tool, "--version"]))
    ours = sorted(path for each in _DECISIVE_FILES for path in Path(__file__).parent.glob(each))
    for path in (simulator.program, *simulator.configs, *ours):
        digest.update(path.read_bytes())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "tvm_smem_merge" / "simulated" / f"{digest.hexdigest()}.npz"


def load(path: Path) -> dict[str, Array]:
    """Return the arrays that ``save`` stored."""
    with np.load(path) as stored:
        return dict(stored)


def save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Store arrays by name. The file appears whole, so several runs can share the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        np.savez_compressed(file, **arrays)
    os.replace(file.name, path)
