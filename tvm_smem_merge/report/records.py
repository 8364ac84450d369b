"""The records of a report. Their fields are those of the JSON format; see docs/format.md."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Bytes = int | str
"""A number, or an expression where sizes are symbolic."""


@dataclass(frozen=True)
class LayoutReport:
    """One map in a buffer's layout. docs/format.md gives each ``kind``'s formula."""

    kind: str
    parameters: dict[str, int] = field(hash=False)


@dataclass(frozen=True)
class BufferReport:
    """One shared buffer: where it lies in the pool, and in which steps it is live.

    ``drawn_at`` is its byte range on the map, which is numeric even if sizes are symbolic.
    ``pinned`` is the reason why it stays live throughout the kernel, if it does.
    ``layout`` has the maps that take a byte of the author's buffer to its place in this one.
    """

    name: str
    dtype: str
    offset: Bytes
    size: Bytes
    alignment: int
    live: tuple[tuple[int, int], ...]
    drawn_at: tuple[int, int]
    pinned: str | None
    layout: tuple[LayoutReport, ...] = ()


@dataclass(frozen=True)
class AccessReport:
    """An access to a buffer. ``kind`` is a key of ``text.ACCESSES``.

    ``index`` is that of its first element, if it is known and short.
    """

    buffer: int
    kind: str
    index: str | None
    location: str | None


@dataclass(frozen=True)
class BarrierReport:
    """An added barrier, which orders an access to buffer ``earlier`` before one to ``later``.

    ``reason`` is a key of ``text.PURPOSES``. A stored report may lack it, and the two ``accesses``.
    """

    step: int
    earlier: int
    later: int
    location: str | None = None
    reason: str | None = None
    accesses: tuple[AccessReport, ...] = ()


@dataclass(frozen=True)
class HazardReport:
    """Two accesses that may race, as no barrier can go between them.

    ``reason`` is a key of ``text.PURPOSES``.
    """

    reason: str
    accesses: tuple[AccessReport, AccessReport]


@dataclass(frozen=True)
class Separation:
    """Two buffers that cannot share bytes. ``reason`` is a key of ``text.REASONS``."""

    buffer: int
    other: int
    reason: str


@dataclass(frozen=True)
class Traffic:
    """A buffer's modelled and ideal traffic for one block, before and after the optimisations.

    A shared buffer is counted in wavefronts. A global buffer is counted in sectors, and its
    ``buffer`` is None. ``is_read`` is None in a stored report that does not say.
    """

    name: str
    buffer: int | None
    before: int
    ideal_before: int
    after: int
    ideal_after: int
    is_read: bool | None = None

    @property
    def ratio(self) -> float:
        """How many times its ideal the buffer takes, as it is built."""
        return self.after / self.ideal_after if self.ideal_after else 1


@dataclass(frozen=True)
class Change:
    """What an optimisation did to a buffer or, if ``made`` is false, why it did nothing."""

    option: str
    buffer: int
    made: bool
    reason: str
    location: str | None = None


@dataclass(frozen=True)
class OwnPool:
    """A pool that the author laid out by hand.

    ``planned_bytes`` and ``planned_barriers`` are what the planner would need for the whole kernel.
    """

    buffers: tuple[BufferReport, ...]
    traffic: tuple[Traffic, ...]
    steps: int
    loops: tuple[tuple[int, int], ...]
    own_barriers: tuple[int, ...]
    planned_bytes: Bytes
    planned_barriers: int


@dataclass(frozen=True)
class KernelReport:
    """One kernel's plan. Buffers are referred to by their position in ``buffers``."""

    name: str
    device: str
    scope: Literal["static", "dynamic"]
    bytes: Bytes
    unmerged_bytes: Bytes
    own_bytes: int
    lower_bound: int | None
    optimal: bool
    limit: int
    limit_source: str
    fits: bool
    blocks_per_sm: int | None
    unmerged_blocks_per_sm: int | None
    bytes_over_next_block: int | None
    barriers_added: int
    buffers: tuple[BufferReport, ...]
    peak: tuple[int, ...]
    apart: tuple[Separation, ...]
    steps: int
    loops: tuple[tuple[int, int], ...]
    own_barriers: tuple[int, ...]
    added_barriers: tuple[BarrierReport, ...]
    traffic: tuple[Traffic, ...]
    changes: tuple[Change, ...]
    registers: int | None = None
    spilled_bytes: int | None = None
    fences_added: int = 0
    own_pool: OwnPool | None = None
    stock_bytes: Bytes | None = None
    stock_blocks_per_sm: int | None = None
    optimize_would: tuple[Change, ...] | None = None
    optimize_bytes: Bytes | None = None
    optimize_blocks_per_sm: int | None = None
    barriers: int | None = None
    stock_barriers: int | None = None
    padding_bytes: int = 0
    fit_bytes: int | None = None
    fit_would: tuple[str, ...] = ()
    unordered: tuple[HazardReport, ...] = ()
    repairs: tuple[Change, ...] = ()
    other_changes: tuple[str, ...] = ()


def all_traffic(kernel: KernelReport) -> tuple[Traffic, ...]:
    """Return a kernel's rows of traffic, with those of its hand-made pool."""
    return kernel.traffic + (kernel.own_pool.traffic if kernel.own_pool else ())


def as_laid_out(kernel: KernelReport, pool: OwnPool) -> KernelReport:
    """Return the report with the author's pool in place of ours, to print or draw that pool."""
    fields: dict[str, Any] = {
        name: value for name, value in vars(pool).items() if hasattr(kernel, name)
    }
    lists = "added_barriers peak apart changes optimize_would unordered repairs other_changes"
    unused = dict.fromkeys(lists.split(), ())
    figures = {"bytes": kernel.own_bytes, "limit": 0, "barriers_added": 0, "own_pool": None}
    fields |= unused | figures
    return replace(kernel, **fields)


def printable(name: str) -> str:
    """Return a name with the characters that a terminal or XML cannot show escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def labels(kernel: KernelReport) -> list[str]:
    """Return a distinct label for each buffer, as names can be empty or repeated."""
    names = [printable(buffer.name) or "unnamed" for buffer in kernel.buffers]
    counts = Counter(names)
    return [f"{name}#{i}" if counts[name] > 1 else name for i, name in enumerate(names)]


def numbered(names: Iterable[str]) -> list[tuple[str, int]]:
    """Pair each name with how often it came before, to match the buffers of two builds."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def figure(value: Bytes) -> str:
    """Format a number with thousands separators, or a symbolic size as printable text."""
    return f"{value:,}" if isinstance(value, int) else printable(value)
