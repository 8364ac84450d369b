"""What changed for each kernel between two reports."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from .records import KernelReport, figure, printable
from .symbolic import value_at
from .text import counted

# Symbolic sizes are compared with one name at each of these values, and the rest at each.
_SIZES = 1, 7, 64, 1000, 1 << 16


class Difference(NamedTuple):
    """``is_worse`` if the kernel grew, lost a block per SM or no longer fits."""

    kernel: str
    words: str
    is_worse: bool = False


def differences(old: Sequence[KernelReport], new: Sequence[KernelReport]) -> list[Difference]:
    """Kernels go by name. The worse come first."""
    before, after = ({each.name: each for each in kernels} for kernels in (old, new))
    found = [Difference(name, "removed") for name in before if name not in after]
    for name, kernel in after.items():
        if name not in before:
            words = f"new, with {figure(kernel.bytes)} bytes" + ", and does not fit" * (
                not kernel.fits
            )
            found.append(Difference(name, words, not kernel.fits))
        elif changes := list(_changes(before[name], kernel)):
            parts, are_worse = zip(*changes, strict=True)
            found.append(Difference(name, "; ".join(parts), any(are_worse)))
    return sorted(found, key=lambda each: not each.is_worse)


def diff_text(found: Sequence[Difference]) -> str:
    lines = [f"{'WORSE ' * d.is_worse}{printable(d.kernel)}: {d.words}" for d in found]
    worse = sum(each.is_worse for each in found)
    counts = f"{counted(len(found), 'kernel')} changed, {worse} for the worse"
    return "\n".join([*lines, f"{'FAILED' if worse else 'ok'}: {counts}"])


def _changes(old: KernelReport, new: KernelReport) -> Iterator[tuple[str, bool]]:
    if old.device != new.device:
        yield f"device {printable(old.device)} -> {printable(new.device)}", False
    grew = _grew(old, new)
    for field, words in (("bytes", "bytes"), ("own_bytes", "bytes laid out by hand")):
        if (a := getattr(old, field)) != (b := getattr(new, field)):
            yield f"{figure(a)} -> {figure(b)} {words}", grew
    if old.fits != new.fits:
        yield ("now fits", False) if new.fits else ("no longer fits", True)
    # Blocks that count registers cannot be compared with blocks that do not.
    is_alike = (old.registers is None) == (new.registers is None)
    counts = {"blocks_per_sm": "blocks per SM"} if is_alike else {}
    counts |= {
        "barriers_added": "barriers added",
        "registers": "registers",
        "spilled_bytes": "bytes spilled",
    }
    for field, words in counts.items():
        a, b = getattr(old, field), getattr(new, field)
        if None not in (a, b) and a != b:
            yield f"{a:,} -> {b:,} {words}", field == "blocks_per_sm" and b < a
    if old.scope != new.scope:
        yield f"{printable(old.scope)} -> {printable(new.scope)}", False


def _grew(old: KernelReport, new: KernelReport) -> bool:
    """A size that cannot be worked out may have."""
    names = set(re.findall(r"[^\W\d]\w*", f"{old.bytes} {new.bytes}")) or {""}
    for name, own, rest in product(names, _SIZES, _SIZES):
        values = defaultdict(partial(int, rest), {name: own})
        before, after = (value_at(each.bytes, values.__getitem__) for each in (old, new))
        if before is None or after is None:
            return old.bytes != new.bytes or new.own_bytes > old.own_bytes
        if after + new.own_bytes > before + old.own_bytes:
            return True
    return False
