"""Compares two reports, kernel by kernel."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from itertools import product
from typing import NamedTuple

from ..options import PIPELINE
from .records import KernelReport, Traffic, all_traffic, figure, numbered, printable
from .symbolic import value_at
from .text import WIDTH, counted, over_browsers_limit, wrapped

# The sample values of the variables, at which two symbolic sizes are compared.
_SIZES = 1, 7, 64, 1000, 1 << 16
# A buffer's traffic has changed markedly if its ratio to the ideal has changed by this factor, and
# if the difference is at least this share of the kernel's wavefronts or sectors.
_MARKED_FACTOR, _MARKED_SHARE = 1.25, 0.01


class Severity(IntEnum):
    """How bad a change is. A ``WARNING`` fails the comparison only if that is strict."""

    NONE = 0
    WARNING = 1
    WORSE = 2


class Difference(NamedTuple):
    """What changed for one kernel, the worst change first, and that change's severity."""

    kernel: str
    changes: Sequence[str]
    severity: Severity = Severity.NONE


_Change = tuple[str, Severity]


def differences(
    old: Sequence[KernelReport], new: Sequence[KernelReport], strict: bool = False
) -> list[Difference]:
    """Return what changed for each kernel, regressions first. Kernels are matched by name."""
    before = {kernel.name: kernel for kernel in old}
    after = {kernel.name: kernel for kernel in new}
    changed = [Difference(name, ["removed"]) for name in before if name not in after]
    for name, kernel in after.items():
        if changes := list(_changes(before[name], kernel) if name in before else _as_new(kernel)):
            changes.sort(key=lambda change: -change[1])
            _, severity = changes[0]
            if strict and severity is Severity.WARNING:
                severity = Severity.WORSE
            changed.append(Difference(name, [words for words, _ in changes], severity))
    return sorted(changed, key=lambda difference: -difference.severity)


def diff_text(changed: Sequence[Difference]) -> str:
    """Return each changed kernel's lines, and a last line with the verdict."""
    severities = [difference.severity for difference in changed]
    worse, warned = severities.count(Severity.WORSE), severities.count(Severity.WARNING)
    verdict = "FAILED" if worse else "ok"
    verdict += f": {counted(len(changed), 'kernel')} changed, {worse} for the worse"
    if warned:
        verdict += f"; {counted(warned, 'warning')}, on which --strict would fail"
    return "\n".join([*(line for difference in changed for line in _lines(difference)), verdict])


def _lines(difference: Difference) -> list[str]:
    """Return a kernel's changes on one line or, if that is too wide, each on a line of its own."""
    prefix = f"{difference.severity.name} " if difference.severity else ""
    heading = f"{prefix}{printable(difference.kernel)}:"
    if len(line := f"{heading} {'; '.join(difference.changes)}") <= WIDTH:
        return [line]
    lines = heading, *(f"  {change}" for change in difference.changes)
    return [part for line in lines for part in wrapped(line, indent="    ")]


def _as_new(kernel: KernelReport) -> Iterator[_Change]:
    """Yield what is to be said of a kernel that the old report does not have."""
    words = f"new, with {figure(kernel.bytes)} bytes"
    if not kernel.fits:
        yield f"{words}, and does not fit", Severity.WORSE
    elif over_browsers_limit(kernel):
        yield f"{words}, over the 16 KiB that WebGPU guarantees", Severity.WARNING
    else:
        yield words, Severity.NONE


def _changes(old: KernelReport, new: KernelReport) -> Iterator[_Change]:
    """Yield a description of each change to a kernel, with its severity."""
    for words, is_worse in _resource_changes(old, new):
        yield words, Severity.WORSE if is_worse else Severity.NONE
    if over_browsers_limit(new) and not over_browsers_limit(old):
        yield "now over the 16 KiB that WebGPU guarantees", Severity.WARNING
    for noun, is_shared in (("bank conflicts", True), ("sectors", False)):
        before, after = (
            [row for row in all_traffic(kernel) if (row.buffer is not None) == is_shared]
            for kernel in (old, new)
        )
        yield from _traffic_changes(noun, before, after)
    yield from _option_changes(old, new)


def _traffic_changes(noun: str, old: list[Traffic], new: list[Traffic]) -> Iterator[_Change]:
    """Yield the buffers whose traffic has changed markedly.

    Ratios to the ideal are compared, because a larger tile takes more traffic for each block and
    is no worse for it. A renamed or new buffer is compared with the worst of those that are gone.
    """
    if not old:  # the old kernel was not modelled
        return
    before = dict(zip(numbered(row.name for row in old), old, strict=True))
    after = dict(zip(numbered(row.name for row in new), new, strict=True))
    gone = max((row.ratio for key, row in before.items() if key not in after), default=1)
    total = sum(row.after for row in new)
    for key, row in after.items():
        was = before[key].ratio if key in before else gone
        if abs(row.ratio - was) * row.ideal_after < _MARKED_SHARE * total:
            continue
        words = f"{noun} of {printable(row.name)}: {was:.1f}x -> {row.ratio:.1f}x the ideal"
        # Wider accesses lower the ideal, so the ratio can rise while the count falls.
        is_fewer = key in before and row.after < before[key].after
        if row.ratio >= _MARKED_FACTOR * was and not is_fewer:
            yield words, Severity.WARNING
        elif was >= _MARKED_FACTOR * row.ratio and key in before:
            yield words, Severity.NONE


def _option_changes(old: KernelReport, new: KernelReport) -> Iterator[_Change]:
    """Yield the options whose changes were lost or gained. Only a lost pipeline is a warning.

    What any other option gains shows in the bytes or in the traffic, and is judged there.
    """
    for option, names in _only_in(old, new).items():
        severity = Severity.WARNING if option == PIPELINE else Severity.NONE
        yield printable(f"lost {option} in {', '.join(names)}"), severity
    for option, names in _only_in(new, old).items():
        yield printable(f"gained {option} in {', '.join(names)}"), Severity.NONE


def _only_in(kernel: KernelReport, other: KernelReport) -> dict[str, list[str]]:
    """Return, by option, the buffers that it changes in one kernel but not in the other.

    A buffer that the other kernel lacks may have been renamed. It is listed only if the option
    changes fewer buffers there.
    """
    ours, theirs = _changed_buffers(kernel), _changed_buffers(other)
    kept = {buffer.name for buffer in other.buffers}
    buffers = {}
    for option, names in ours.items():
        is_fewer = len(theirs[option]) < len(names)
        if missing := [name for name in names - theirs[option] if name in kept or is_fewer]:
            buffers[option] = sorted(missing)
    return buffers


def _changed_buffers(kernel: KernelReport) -> defaultdict[str, set[str]]:
    """Return the names of the buffers that each option changed."""
    names = defaultdict(set)
    for change in kernel.changes:
        if change.made:
            names[change.option].add(kernel.buffers[change.buffer].name)
    return names


def _resource_changes(old: KernelReport, new: KernelReport) -> Iterator[tuple[str, bool]]:
    """Yield each change to a kernel's bytes, blocks and registers, and whether it is worse."""
    if old.device != new.device:
        yield f"device {printable(old.device)} -> {printable(new.device)}", False
    grew = _grew(old, new)
    for field, words in (("bytes", "bytes"), ("own_bytes", "bytes laid out by hand")):
        if (before := getattr(old, field)) != (after := getattr(new, field)):
            yield f"{figure(before)} -> {figure(after)} {words}", grew
    if old.fits != new.fits:
        yield ("now fits", False) if new.fits else ("no longer fits", True)
    # Blocks per SM are comparable only if both reports count registers, or neither does.
    is_comparable = (old.registers is None) == (new.registers is None)
    counts = {"blocks_per_sm": "blocks per SM"} if is_comparable else {}
    if old.barriers is None or new.barriers is None:  # reports before version 3 lack the total
        counts["barriers_added"] = "barriers added"
    counts |= {"barriers": "barriers", "registers": "registers", "spilled_bytes": "bytes spilled"}
    for field, words in counts.items():
        before, after = getattr(old, field), getattr(new, field)
        if None not in (before, after) and before != after:
            yield f"{before:,} -> {after:,} {words}", field == "blocks_per_sm" and after < before
    if old.scope != new.scope:
        yield f"{printable(old.scope)} -> {printable(new.scope)}", False


def _grew(old: KernelReport, new: KernelReport) -> bool:
    """Return whether the kernel's shared memory grew.

    Symbolic sizes are compared at sample values: each variable in turn takes each value, while all
    the others share one. A changed size that cannot be evaluated counts as growth.
    """
    names = set(re.findall(r"[^\W\d]\w*", f"{old.bytes} {new.bytes}")) or {""}
    for name, value, other_value in product(names, _SIZES, _SIZES):
        values = defaultdict(partial(int, other_value), {name: value})
        before, after = (value_at(kernel.bytes, values.__getitem__) for kernel in (old, new))
        if before is None or after is None:
            return old.bytes != new.bytes or new.own_bytes > old.own_bytes
        if after + new.own_bytes > before + old.own_bytes:
            return True
    return False
