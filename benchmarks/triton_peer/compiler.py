"""Starts Triton in another process, and returns its machine code with the way to launch it."""

import json
import math
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from .tiles import Peer, Tile

ENTRY = "matmul"
_SCRIPT = Path(__file__).with_name("kernel.py")


class Binary(NamedTuple):
    """A kernel that takes three arrays, ``rows`` as an int32, and ``scratch`` null pointers."""

    cubin: bytes
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    rows: int
    scratch: int


def is_installed() -> bool:
    """Return whether Triton is there, without importing it."""
    return find_spec("triton") is not None


def compile_tiles(peer: Peer, arguments: Sequence[Any], arch: str) -> dict[Tile, Binary]:
    """Return a kernel for each tile. ``arguments`` are the two operands and the result.

    If Triton fails, this raises a ``RuntimeError``.
    """
    *outer, width = arguments[2].shape
    rows, binaries = math.prod(outer), {}
    builds = _run([_request(peer, tile, arguments, arch) for tile in peer.tiles])
    for tile, (cubin, ptx, shared_bytes) in zip(peer.tiles, builds, strict=True):
        grid = width // tile.n, -(-rows // tile.m), 1
        # Triton appends pointers to scratch memory, which a matmul does not use.
        scratch = len(re.findall(r"\.param \.", ptx)) - len(arguments) - 1
        binaries[tile] = Binary(cubin, grid, 32 * tile.warps, shared_bytes, rows, scratch)
    return binaries


def _request(peer: Peer, tile: Tile, arguments: Sequence[Any], arch: str) -> dict[str, Any]:
    """Return the arguments of the script's ``build``."""
    left, _, result = arguments
    width, depth, step = result.shape[-1], left.shape[-1], tile.depth_bytes // left.itemsize
    if width % tile.n or depth % step:
        raise ValueError(f"{tile.name} does not tile {width} columns that are {depth} deep")
    constants = {
        "WIDTH": width,
        "DEPTH": depth,
        "DOWN": tile.m,
        "ACROSS": tile.n,
        "STEP": step,
        "K_STRIDE": width if peer.k_by_n else 1,
        "N_STRIDE": 1 if peer.k_by_n else depth,
        "MASKED": peer.dynamic or result.size // width % tile.m > 0,
    }
    return {
        "capability": int(re.sub(r"\D", "", arch)),
        "dtypes": [str(each.dtype) for each in arguments],
        "constants": constants,
        "options": {"num_warps": tile.warps, "num_stages": tile.stages},
    }


def _run(requests: Sequence[dict[str, Any]]) -> list[tuple[bytes, str, int]]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "builds.pickle")
        command = [sys.executable, str(_SCRIPT), str(answer)]
        done = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"Triton failed: {last_line or f'status {done.returncode}'}")
        return pickle.loads(answer.read_bytes())
