"""Measures Triton's kernels for a job, by the same tracer, simulator and check as ours."""

import struct
from collections.abc import Sequence

import numpy as np

from ..triton_peer.compiler import Binary, compile_tiles
from ..triton_peer.tiles import Peer
from .accel_sim import Simulator
from .figures import Figures, Job, measure_program
from .host import ALIGNMENT, Program
from .tracer.machine import GLOBAL_BASE, Array, Launch
from .tracer.sass import ARCH, load_kernel


def fastest(job: Job, peer: Peer, simulator: Simulator) -> Figures:
    """Return the figures of Triton's best tile for a job.

    If any tile fails or gives the wrong output, this raises a ``RuntimeError``.
    """
    arguments = job.case().arguments()
    figures = [
        measure_program(job, _program(binary, arguments), arguments, simulator)
        for binary in compile_tiles(peer, arguments, ARCH).values()
    ]
    return min(figures, key=lambda each: each.cycles)


def _program(binary: Binary, arguments: Sequence[Array]) -> Program:
    """Lay out the arrays as for our own kernels, and pack the launch's parameters."""
    memory = np.zeros(sum(each.nbytes + -each.nbytes % ALIGNMENT for each in arguments), np.uint8)
    arrays, addresses, start = {}, [], 0
    for position, each in enumerate(arguments):
        arrays[position] = memory[start : start + each.nbytes].view(each.dtype)
        arrays[position][:] = each.ravel()
        addresses.append(GLOBAL_BASE + start)
        start += each.nbytes + -each.nbytes % ALIGNMENT
    parameters = struct.pack(f"<3Qi4x{8 * binary.scratch}x", *addresses, binary.rows)
    launch = Launch(binary.grid, (binary.threads, 1, 1), binary.shared_bytes, parameters)
    return Program(load_kernel(binary.cubin), launch, memory, arrays)
