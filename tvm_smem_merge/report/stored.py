"""Reads a report's JSON, and refuses what could not be printed or drawn."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from .records import KernelReport, as_laid_out, printable
from .text import REASONS

FORMAT = "tvm-smem-merge-report"
VERSION = 2
"""Each version adds fields with defaults, so that earlier ones open as they are."""
_STEP_FIELDS = {"loops", "own_barriers", "step"}
_MAX_STEPS, _MAX_DIGITS = 1 << 24, 100


@dataclass
class _Document:
    kernels: tuple[KernelReport, ...]
    is_model: bool = False


def read(stored: str | bytes) -> tuple[tuple[KernelReport, ...], bool]:
    """Return the kernels, and whether they are a model's."""
    try:
        plain = json.loads(stored, object_hook=_with_whole_steps, parse_int=_integer)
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


def _with_whole_steps(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 may have false and true for the steps 0 and 1."""

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(whole, value)]
        return int(value) if isinstance(value, bool) else value

    return fields | {key: whole(fields[key]) for key in fields.keys() & _STEP_FIELDS}


def _faults(kernel: KernelReport) -> Iterator[str]:
    if not 0 <= kernel.steps <= _MAX_STEPS:
        yield f"steps is {kernel.steps:,}"
    buffers = {
        "peak": kernel.peak,
        "apart": [i for each in kernel.apart for i in (each.buffer, each.other)],
        "added_barriers": [i for each in kernel.added_barriers for i in (each.earlier, each.later)],
        "traffic": [each.buffer for each in kernel.traffic if each.buffer is not None],
        "changes": [each.buffer for each in kernel.changes],
        "optimize_would": [each.buffer for each in kernel.optimize_would or ()],
    }
    steps = {
        "live": [i for each in kernel.buffers for span in each.live for i in span if kernel.steps],
        "loops": [i for span in kernel.loops for i in span],
        "own_barriers": kernel.own_barriers,
        "added_barriers": [each.step for each in kernel.added_barriers],
    }
    for noun, count, fields in (
        ("buffer", len(kernel.buffers), buffers),
        ("step", kernel.steps, steps),
    ):
        for field, indices in fields.items():
            for index in (each for each in indices if not 0 <= each < count):
                yield f"{field} names {noun} {index}, but there are {count}"
    if kernel.barriers_added != len(kernel.added_barriers):
        yield "barriers_added is not the length of added_barriers"
    if kernel.registers is not None and kernel.spilled_bytes is None:
        yield "registers is given without spilled_bytes"
    yield from (f"{a.reason!r} is no reason" for a in kernel.apart if a.reason not in REASONS)
    for each in kernel.buffers:
        numbers = (
            n for n in (each.offset, each.size, kernel.bytes, kernel.limit) if isinstance(n, int)
        )
        if min(*numbers, each.drawn_at[0], each.drawn_at[1] - each.drawn_at[0]) < 0:
            yield f"{each.name!r} has a place or a size below zero"
    if pool := kernel.own_pool:
        yield from _faults(as_laid_out(kernel, pool))
