"""Compares two reports, kernel by kernel."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from .records import KernelReport, figure, printable
from .symbolic import value_at
from .text import counted

# The sample values of the variables, at which two symbolic sizes are compared.
_SIZES = 1, 7, 64, 1000, 1 << 16


class Difference(NamedTuple):
    """What changed for one kernel.

    ``is_worse`` is set if the kernel grew, lost a block per SM, no longer fits, or is new and does
    not fit.
    """

    kernel: str
    words: str
    is_worse: bool = False


def differences(old: Sequence[KernelReport], new: Sequence[KernelReport]) -> list[Difference]:
    """Return what changed for each kernel, regressions first. Kernels are matched by name."""
    before = {kernel.name: kernel for kernel in old}
    after = {kernel.name: kernel for kernel in new}
    changed = [Difference(name, "removed") for name in before if name not in after]
    for name, kernel in after.items():
        if name not in before:
            words = f"new, with {figure(kernel.bytes)} bytes"
            if not kernel.fits:
                words += ", and does not fit"
            changed.append(Difference(name, words, not kernel.fits))
        elif changes := list(_changes(before[name], kernel)):
            parts, are_worse = zip(*changes, strict=True)
            changed.append(Difference(name, "; ".join(parts), any(are_worse)))
    return sorted(changed, key=lambda difference: not difference.is_worse)


def diff_text(changed: Sequence[Difference]) -> str:
    """Return a line for each changed kernel, and a last line with the verdict."""
    lines = []
    for difference in changed:
        prefix = "WORSE " if difference.is_worse else ""
        lines.append(f"{prefix}{printable(difference.kernel)}: {difference.words}")
    worse = sum(difference.is_worse for difference in changed)
    counts = f"{counted(len(changed), 'kernel')} changed, {worse} for the worse"
    return "\n".join([*lines, f"{'FAILED' if worse else 'ok'}: {counts}"])


def _changes(old: KernelReport, new: KernelReport) -> Iterator[tuple[str, bool]]:
    """Yield a description of each change to a kernel, and whether it is a regression."""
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
    counts |= {
        "barriers_added": "barriers added",
        "registers": "registers",
        "spilled_bytes": "bytes spilled",
    }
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
