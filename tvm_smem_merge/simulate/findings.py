"""The result of a check, and the collection of its findings."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from ..ir.tree import location
from .naming import Scene

_HEADLINES = {
    "read-after-write": "a read follows another thread's write with no barrier between",
    "write-after-read": "a write follows another thread's read with no barrier between",
    "write-after-write": "two threads write the same bytes with no barrier between",
    "cross-block-write": "two blocks write different values to one element of global memory",
    "non-coherent-read": "a load through the read-only cache reads what this launch has written",
    "pending-copy": "bytes are used while an asynchronous copy into them is pending",
    "pending-read": "bytes are written while a wgmma or an asynchronous copy may still read them",
    "missing-proxy-fence": "an asynchronous access follows an ordinary one with no proxy fence",
    "incomplete-transaction": "an mbarrier's transaction count never reaches zero",
    "live-mbarrier": "a valid mbarrier is initialised again, or its bytes are used as data",
    "invalid-mbarrier": "an mbarrier is used in a way that PTX leaves undefined",
    "invalid-operand": "an instruction gets an operand for which PTX leaves it undefined",
    "pending-register": "a wgmma's registers are used before the wait that covers it",
    "missing-wgmma-fence": "a wgmma uses registers with no wgmma.fence since their last access",
    "divergent-warpgroup": "some warps of a warpgroup do not run this wgmma instruction",
    "deadlock": "every warp that has not ended waits for another",
    "clobbered-read": "a buffer's bytes are read after another buffer has overwritten them",
    "undefined": "a value that was never written reaches an output, an address or a branch",
    "out-of-bounds": "an access lies outside its buffer",
    "misaligned": "an access is not aligned",
    "divergent-base": "a direct-to-LDS load needs one LDS address per wave, but the lanes disagree",
    "divergent-barrier": "some of the threads that must reach this barrier do not",
    "invalid-tensor-map": "the driver would refuse to encode this tensor map",
    "invalid-launch": "the device would refuse this launch",
}


@dataclass(frozen=True)
class Finding:
    """One fault, described at its first occurrence.

    For a fault between two accesses, ``buffers``, ``threads`` and ``statements`` list the earlier
    access first. ``threads`` are linear indices in the block, with x varying fastest. ``bytes`` are
    offsets in the allocation, which for a merged buffer is the pool. ``count`` is how often the
    fault was seen. ``locations`` has the file and line of each of ``statements``, or None.

    ``elements`` has the element of each of ``buffers``, such as "tile[3, 16]". ``block`` is the
    block's ``blockIdx``, and ``thread_indices`` has the ``threadIdx`` of each of ``threads``, both
    with x first. ``reason`` tells the faults of one kind apart, where there are several.
    """

    kind: str
    kernel: str
    buffers: tuple[str, ...]
    threads: tuple[int, ...]
    bytes: range
    statements: tuple[str, ...]
    count: int = 1
    locations: tuple[str | None, ...] = ()
    elements: tuple[str, ...] = ()
    block: tuple[int, ...] = ()
    thread_indices: tuple[tuple[int, ...], ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        facts = []
        if self.elements:
            facts.append(" and ".join(dict.fromkeys(self.elements)))
        if self.block and self.threads:
            facts.append(f"block {index_text(self.block)}")
            noun = "thread" if len(self.threads) == 1 else "threads"
            facts.append(f"{noun} {', '.join(map(index_text, self.thread_indices))}")
        if len(set(self.buffers)) > 1:  # only the bytes explain why two buffers meet
            names = ", ".join(map(repr, self.buffers))
            facts.append(f"buffers {names} share bytes {self.bytes.start} to {self.bytes.stop - 1}")
        lines = [f"{self.kind} in {self.kernel}: {_HEADLINES[self.kind]}"]
        if self.reason:
            lines.append(self.reason)
        if facts:
            lines.append("; ".join(facts))
        for source_line, statement in zip_longest(self.locations, self.statements):
            lines.append(f"| {_located(source_line, statement)}")
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Unreached:
    """A statement with an access to shared memory that no thread executed."""

    kernel: str
    statement: str
    location: str | None

    def __str__(self) -> str:
        return _located(self.location, self.statement)


def index_text(axes: tuple[int, ...]) -> str:
    """Return a block's or a thread's index, as a bare number if it has one axis."""
    return str(axes[0] if len(axes) == 1 else axes)


def _located(location: str | None, statement: str) -> str:
    return f"{location}: {statement}" if location else statement


@dataclass(frozen=True)
class Result:
    """The result of ``check``. ``outputs`` are the arguments, as the kernels left them."""

    outputs: list[Any]
    findings: list[Finding]
    unreached: list[Unreached] = field(default_factory=list)


class Site:
    """A place in a kernel, as a finding quotes it.

    ``node`` is a simple statement, or the expression that follows ``keyword`` in the header of
    ``stmt``. If ``node`` is None, the quote is just ``keyword``.
    """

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
    """Collects findings. Repeats are counted as one, even across copies of an unrolled loop."""

    def __init__(self) -> None:
        self._findings: dict[tuple[Any, ...], Finding] = {}
        self.scene = Scene()
        """The block that is running."""

    def add(
        self,
        kind: str,
        sites: Iterable[Site],
        threads: Iterable[Any],
        buffers: Iterable[str] = (),
        start: Any = 0,
        size: int = 0,
        reason: str = "",
        scene: Scene | None = None,
    ) -> None:
        """Record a fault in ``size`` bytes from offset ``start``, or count a repeat of it.

        ``scene`` is the block in which the fault began, if that is not the running one.
        """
        sites, buffers, scene = list(sites), tuple(buffers), scene or self.scene
        texts = tuple(site.text for site in sites)
        kernel, locations = sites[0].kernel, tuple(site.location for site in sites)
        key = kind, kernel, buffers, locations, _without_numbers("\n".join([reason, *texts]))
        if old := self._findings.get(key):
            self._findings[key] = replace(old, count=old.count + 1)
            return
        numbers, span = tuple(map(int, threads)), range(int(start), int(start) + size)
        self._findings[key] = Finding(
            kind,
            kernel,
            buffers,
            numbers,
            span,
            texts,
            locations=locations,
            elements=tuple(scene.element(buffer, span.start) for buffer in buffers),
            block=scene.block,
            thread_indices=tuple(map(scene.thread_index, numbers)),
            reason=reason,
        )

    def all(self) -> list[Finding]:
        return list(self._findings.values())


def unreached(sites: Iterable[Site]) -> list[Unreached]:
    """Return a record of each unreached site. Copies in an unrolled loop are listed once."""
    records: dict[Any, Unreached] = {}
    for site in sites:
        key = site.kernel, site.location, _without_numbers(site.text)
        records.setdefault(key, Unreached(site.kernel, site.text, site.location))
    return list(records.values())


def _without_numbers(text: str) -> str:
    """Remove the constants from a statement, so that its unrolled copies compare equal."""
    return re.sub(r"( [+-] )?\d+", "", text)
