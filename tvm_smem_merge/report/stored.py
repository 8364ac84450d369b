"""Reads a report from JSON, and rejects one that is too damaged to print or draw."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from .records import BarrierReport, HazardReport, KernelReport, as_laid_out, printable
from .text import ACCESSES, PURPOSES, REASONS

FORMAT = "tvm-smem-merge-report"
VERSION = 4
"""A new version may only add fields that have defaults, so that older reports still open."""
_STEP_FIELDS = {"loops", "own_barriers", "step"}
_MAX_STEPS, _MAX_DIGITS = 1 << 24, 100


@dataclass
class _Document:
    kernels: tuple[KernelReport, ...]
    is_model: bool = False


def read(stored: str | bytes) -> tuple[tuple[KernelReport, ...], bool]:
    """Parse and validate a report. Return its kernels, and whether it describes a Relax model."""
    try:
        plain = json.loads(stored, object_hook=_with_integer_steps, parse_int=_integer)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not a report: it is cut short, or is not JSON ({error})") from error
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise ValueError(f'not a report: it lacks "format": "{FORMAT}"')
    if (version := plain.get("version")) not in range(1, VERSION + 1):
        raise ValueError(f"the report has version {version!r}; this release reads 1 to {VERSION}")
    try:
        document = msgspec.convert(plain, _Document)
    except msgspec.ValidationError as error:
        raise ValueError(f"the report is damaged: {error}") from error
    for kernel in document.kernels:
        if fault := next(_faults(kernel), None):
            raise ValueError(f"the report is damaged: in {printable(kernel.name)}, {fault}")
    return document.kernels, document.is_model


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
    return int(digits)


def _with_integer_steps(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert booleans in step fields to integers. Version 1 may write steps 0 and 1 that way."""

    def as_integer(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(as_integer, value)]
        return int(value) if isinstance(value, bool) else value

    return fields | {key: as_integer(fields[key]) for key in fields.keys() & _STEP_FIELDS}


def _faults(kernel: KernelReport) -> Iterator[str]:
    """Yield a description of each inconsistency in a kernel's report."""
    if not 0 <= kernel.steps <= _MAX_STEPS:
        yield f"steps is {kernel.steps:,}"
    pairs: list[BarrierReport | HazardReport] = [*kernel.added_barriers, *kernel.unordered]
    accesses = [access for pair in pairs for access in pair.accesses]
    buffers = {
        "peak": kernel.peak,
        "apart": [i for pair in kernel.apart for i in (pair.buffer, pair.other)],
        "added_barriers": [
            i for added in kernel.added_barriers for i in (added.earlier, added.later)
        ],
        "traffic": [row.buffer for row in kernel.traffic if row.buffer is not None],
        "changes": [change.buffer for change in kernel.changes],
        "accesses": [access.buffer for access in accesses],
        "repairs": [change.buffer for change in kernel.repairs],
        "optimize_would": [change.buffer for change in kernel.optimize_would or ()],
    }
    live_steps = [i for buffer in kernel.buffers for span in buffer.live for i in span]
    steps = {
        "live": live_steps if kernel.steps else [],
        "loops": [i for span in kernel.loops for i in span],
        "own_barriers": kernel.own_barriers,
        "added_barriers": [added.step for added in kernel.added_barriers],
    }
    for noun, count, fields in (
        ("buffer", len(kernel.buffers), buffers),
        ("step", kernel.steps, steps),
    ):
        for field, indices in fields.items():
            for index in indices:
                if not 0 <= index < count:
                    yield f"{field} names {noun} {index}, but there are {count}"
    if kernel.barriers_added != len(kernel.added_barriers):
        yield "barriers_added is not the length of added_barriers"
    if kernel.registers is not None and kernel.spilled_bytes is None:
        yield "registers is given without spilled_bytes"
    for pair in kernel.apart:
        if pair.reason not in REASONS:
            yield f"{pair.reason!r} is not a known reason"
    for reason in {pair.reason for pair in pairs} - {None, *PURPOSES}:
        yield f"{reason!r} is not a known reason"
    for kind in {access.kind for access in accesses} - {*ACCESSES}:
        yield f"{kind!r} is not a known kind of access"
    for buffer in kernel.buffers:
        low, high = buffer.drawn_at
        figures = buffer.offset, buffer.size, kernel.bytes, kernel.limit, low, high - low
        if any(isinstance(number, int) and number < 0 for number in figures):
            yield f"{buffer.name!r} has a negative offset or size"
    if pool := kernel.own_pool:
        yield from _faults(as_laid_out(kernel, pool))
