"""What a check returns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from ..ir.tree import location

_HEADLINES = {
    "read-after-write": "a read follows another thread's write with no barrier between",
    "write-after-read": "a write follows another thread's read with no barrier between",
    "write-after-write": "two threads write the same bytes with no barrier between",
    "pending-copy": "bytes are used while an asynchronous copy into them is pending",
    "pending-read": "bytes are written while a wgmma or a bulk store may still read them",
    "missing-proxy-fence": "an asynchronous access follows an ordinary one with no proxy fence",
    "incomplete-transaction": "an mbarrier's count of bytes never completes",
    "live-mbarrier": "another buffer writes over an mbarrier that was not invalidated",
    "deadlock": "every warp that has not ended waits for another",
    "clobbered-read": "a buffer's bytes are read after another buffer has overwritten them",
    "undefined": "bytes that were never written reach an output, an address or a branch",
    "out-of-bounds": "an access lies outside its buffer",
    "misaligned": "an access is not aligned",
    "divergent-base": "the lanes of a wave name different places, but a direct load takes one",
    "divergent-barrier": "only some of the threads that must arrive here do",
    "invalid-launch": "the device would refuse this launch",
}


@dataclass(frozen=True)
class Finding:
    """One fault, at its first occurrence. Where there are two of a thing, the earlier is first.

    ``threads`` count through the block, x fastest. ``bytes`` are offsets in the allocation, which
    for a merged buffer is the pool. ``count`` is how often the fault was seen.
    ``locations`` has the file and line of each of ``statements``, or None.
    """

    kind: str
    kernel: str
    buffers: tuple[str, ...]
    threads: tuple[int, ...]
    bytes: range
    statements: tuple[str, ...]
    count: int = 1
    locations: tuple[str | None, ...] = ()

    def __str__(self) -> str:
        facts = [f"threads {', '.join(map(str, self.threads))}"] * bool(self.threads)
        if self.buffers:
            facts.insert(0, f"buffers {', '.join(map(repr, self.buffers))}")
            facts.append(f"bytes {self.bytes.start} to {self.bytes.stop - 1}")
        head = f"{self.kind} in {self.kernel}: {_HEADLINES[self.kind]}"
        quoted = (f"| {_located(*each)}" for each in zip_longest(self.locations, self.statements))
        return "\n  ".join(filter(None, [head, "; ".join(facts), *quoted]))


@dataclass(frozen=True)
class Unreached:
    """A statement with an access to shared memory that no thread made."""

    kernel: str
    statement: str
    location: str | None

    def __str__(self) -> str:
        return _located(self.location, self.statement)


def _located(location: str | None, statement: str) -> str:
    return f"{location}: {statement}" if location else statement


@dataclass(frozen=True)
class Result:
    """``outputs`` mirrors the arguments, with each array as the kernels left it."""

    outputs: list[Any]
    findings: list[Finding]
    unreached: list[Unreached] = field(default_factory=list)


class Site:
    """A statement, the expression in the header of one, or with no node just the keyword."""

    def __init__(self, kernel: str, node: Any, keyword: str = "", stmt: Any = None) -> None:
        self.kernel, self._node, self._keyword, self._stmt = kernel, node, keyword, stmt

    @cached_property
    def location(self) -> str | None:
        return None if self._stmt is None else location(self._stmt)

    @cached_property
    def text(self) -> str:
        if self._node is None:
            return self._keyword
        # A node printed alone comes after declarations of its variables.
        lines = [line for line in self._node.script().splitlines() if not line.startswith("#")]
        return f"{self._keyword} {lines[-1].strip()}".strip()


class Findings:
    """Folds repeats into one, including the copies of a statement in an unrolled loop."""

    def __init__(self) -> None:
        self._found: dict[tuple[Any, ...], Finding] = {}

    def add(
        self,
        kind: str,
        sites: Iterable[Site],
        threads: Iterable[Any],
        buffers: Iterable[str] = (),
        start: Any = 0,
        size: int = 0,
    ) -> None:
        sites = list(sites)
        texts = tuple(site.text for site in sites)
        span = range(int(start), int(start) + size)
        new = Finding(kind, sites[0].kernel, tuple(buffers), tuple(map(int, threads)), span, texts)
        new = replace(new, locations=tuple(site.location for site in sites))
        key = kind, new.kernel, new.buffers, new.locations, _without_numbers("\n".join(texts))
        old = self._found.get(key)
        self._found[key] = replace(old, count=old.count + 1) if old else new

    def all(self) -> list[Finding]:
        return list(self._found.values())


def unreached(sites: Iterable[Site]) -> list[Unreached]:
    """The copies of a statement in an unrolled loop are listed once."""
    found: dict[Any, Unreached] = {}
    for site in sites:
        key = site.kernel, site.location, _without_numbers(site.text)
        found.setdefault(key, Unreached(site.kernel, site.text, site.location))
    return list(found.values())


def _without_numbers(text: str) -> str:
    return re.sub(r"( [+-] )?\d+", "", text)
