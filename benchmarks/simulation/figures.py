"""Measures a job under a configuration, and makes sure that its output is right."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..llm import Case
from . import cache, host
from .accel_sim import Simulator, resident_blocks
from .errors import WrongOutputError
from .trace import Trace
from .tracer.machine import Array, Machine
from .tracer.sass import compile_kernel

_UNWRITTEN = 0x7F
"""Fills the output beforehand. As a half it makes NaN, and as a word a huge number."""
# Of the error's norm over the result's, and of the worst error over the largest result.
_MEAN_TOLERANCE, _WORST_TOLERANCE = 5e-3, 1e-2


@dataclass(frozen=True)
class Job:
    """A function with one launch, whose blocks each write an equal share of the output.

    ``expected`` takes the case's arguments, and returns what the one at ``output`` should become.
    A ``cold`` job streams from DRAM. The others start with their tensors in L2.
    """

    case: Callable[[], Case]
    expected: Callable[..., Array]
    output: int = -1
    config: Mapping[str, Any] = field(default_factory=dict)
    cold: bool = False


class Figures(NamedTuple):
    """What one SM does with its share of a launch.

    It runs ``blocks_run`` blocks of ``threads`` threads, and has room for ``resident_blocks``.
    ``instructions``, and shared memory's ``wavefronts``, are summed over the warps of all of them.
    """

    cycles: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    threads: int
    resident_blocks: int
    blocks_run: int
    instructions: int
    wavefronts: int


def measure(job: Job, config: Mapping[str, Any], simulator: Simulator) -> Figures:
    """Return a job's simulated figures, with ``config`` added to its own.

    A build that fails, cannot be traced or gives the wrong output raises a ``RuntimeError``.
    """
    func, make_arguments = job.case()
    arguments = make_arguments()
    program = host.prepare(func, arguments, {**job.config, **config})
    return measure_program(job, program, arguments, simulator)


def measure_program(
    job: Job, program: host.Program, arguments: Sequence[Any], simulator: Simulator
) -> Figures:
    """Return the figures of a program that does a job, or raise an error if its output is wrong."""
    output = job.output % len(arguments)
    path = cache.path_of(program, simulator, output, job.cold)
    if not path.exists():
        cache.save(path, _simulate(program, output, job.cold, simulator))
    result = cache.load(path)
    figures = Figures(*result["figures"].tolist())
    expected = job.expected(*arguments).ravel()
    share = expected.size * figures.blocks_run // math.prod(program.launch.grid)
    if (count := len(result["places"])) != share:
        raise WrongOutputError(f"the blocks wrote {count:,} results, not {share:,}")
    if not _agree(result["values"], expected[result["places"]]):
        raise WrongOutputError("the output differs from numpy's")
    return figures


def _simulate(
    program: host.Program, output: int, cold: bool, simulator: Simulator
) -> dict[str, Array]:
    """Return the figures of a launch, and the places and values of the results that it wrote."""
    results = program.arrays[output]
    result_bytes = results.view(np.uint8).reshape(results.size, -1)
    result_bytes.fill(_UNWRITTEN)
    kernel = compile_kernel(program.source) if isinstance(program.source, str) else program.source
    machine = Machine(kernel, program.launch, program.memory)
    trace = Trace(machine)
    figures = Figures(
        cycles=simulator.cycles(trace, cold),
        registers=kernel.registers,
        spilled_bytes=kernel.spilled_bytes,
        shared_bytes=machine.shared_bytes,
        threads=machine.block_size,
        resident_blocks=resident_blocks(machine),
        blocks_run=machine.blocks,
        instructions=trace.instructions,
        wavefronts=trace.wavefronts,
    )
    places = np.flatnonzero((result_bytes != _UNWRITTEN).any(1))
    return {"figures": np.array(figures), "places": places, "values": results[places]}


def _agree(values: Array, expected: Array) -> bool:
    if values.dtype.kind != "f":
        return np.array_equal(values, expected)
    expected = expected.astype(np.float64)
    errors = np.abs(values - expected)
    return bool(
        np.linalg.norm(errors) <= _MEAN_TOLERANCE * np.linalg.norm(expected)
        and errors.max() <= _WORST_TOLERANCE * np.abs(expected).max()
    )
