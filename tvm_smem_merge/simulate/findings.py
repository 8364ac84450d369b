"""What a check returns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
    """

    kind: str
    kernel: str
    buffers: tuple[str, ...]
    threads: tuple[int, ...]
    bytes: range
    statements: tuple[str, ...]
    count: int = 1

    def __str__(self) -> str:
        facts = [f"threads {', '.join(map(str, self.threads))}"] * bool(self.threads)
        if self.buffers:
            facts.insert(0, f"buffers {', '.join(map(repr, self.buffers))}")
            facts.append(f"bytes {self.bytes.start} to {self.bytes.stop - 1}")
        head = f"{self.kind} in {self.kernel}: {_HEADLINES[self.kind]}"
        quoted = (f"| {text}" for text in self.statements)
        return "\n  ".join(filter(None, [head, "; ".join(facts), *quoted]))


@dataclass(frozen=True)
class Result:
    """``outputs`` mirrors the arguments, with each array as the kernels left it."""

    outputs: list[Any]
    findings: list[Finding]


class Site:
    """A statement, the expression in the header of one, or with no node just the keyword."""

    def __init__(self, kernel: str, node: Any, keyword: str = "") -> None:
        self.kernel, self._node, self._keyword = kernel, node, keyword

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
        key = kind, new.kernel, new.buffers, re.sub(r"( [+-] )?\d+", "", "\n".join(texts))
        old = self._found.get(key)
        self._found[key] = replace(old, count=old.count + 1) if old else new

    def all(self) -> list[Finding]:
        return list(self._found.values())
