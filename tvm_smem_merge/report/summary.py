"""Formats a model's summary: a line for each kernel, and totals."""

import math
from collections.abc import Iterator, Sequence

from .records import Bytes, KernelReport, figure, printable
from .text import aligned, counted, launch_fails, over_browsers_limit

# A kernel is flagged if a shared buffer takes at least this many times its ideal wavefronts.
_NOTABLE_CONFLICT = 2
_VERBS = {
    "avoid_bank_conflicts": "lay out",
    "coalesce_copies": "coalesce",
    "direct_copies": "copy directly",
    "pipeline_stages": "pipeline",
}
_HEAD = (
    "stock",
    "ours",
    "blocks/SM",
    "barriers",
    "conflict",
    "optimize would",
    "attention",
    "kernels",
)


def summary(kernels: Sequence[KernelReport]) -> str:
    """Return the summary table and its totals.

    Kernels with equal plans share a line. Those with no shared memory appear only in the totals.
    """
    users = [kernel for kernel in kernels if kernel.buffers or kernel.own_bytes]
    groups: dict[object, list[KernelReport]] = {}
    for kernel in sorted(users, key=_urgency):
        layout = tuple((buffer.offset, buffer.size) for buffer in kernel.buffers)
        groups.setdefault((_cells(kernel), layout), []).append(kernel)
    rows = [
        (*_cells(group[0]), ", ".join(printable(kernel.name) for kernel in group))
        for group in groups.values()
    ]
    lines = []
    if rows:
        lines = [line.rstrip() for line in aligned([_HEAD, *rows], ">>>>><<<")]
        lines.append("")
    return "\n".join([*lines, *_totals(kernels, users)])


def _urgency(kernel: KernelReport) -> float:
    """Return a sort key that puts the kernels with the most serious concerns first."""
    return min((rank for rank, _ in _concerns(kernel)), default=math.inf)


def _cells(kernel: KernelReport) -> tuple[str, ...]:
    """Return a kernel's row of the table, without the last column, which has the names."""
    stock = (
        "?" if kernel.stock_bytes is None else figure(_with_own_pool(kernel, kernel.stock_bytes))
    )
    before, after = kernel.stock_blocks_per_sm, kernel.blocks_per_sm
    blocks = f"{before} -> {after}" if before not in (None, after) else str(after)
    conflict = _worst_conflict(kernel)
    verbs = dict.fromkeys(
        _VERBS.get(change.option, change.option) for change in kernel.optimize_would or ()
    )
    return (
        stock,
        figure(_with_own_pool(kernel, kernel.bytes)),
        "?" if after is None else blocks,
        f"+{kernel.barriers_added}" if kernel.barriers_added else "",
        f"{conflict:.1f}x" if conflict >= 1.05 else "",
        printable(", ".join(verbs)),
        ", ".join(words for _, words in _concerns(kernel)),
    )


def _with_own_pool(kernel: KernelReport, size: Bytes) -> Bytes:
    """Return a size plus the bytes of the kernel's hand-made pool."""
    if isinstance(size, int):
        return size + kernel.own_bytes
    return f"{size} + {kernel.own_bytes}" if kernel.own_bytes else size


def _worst_conflict(kernel: KernelReport) -> float:
    """Return the largest ratio of wavefronts to ideal wavefronts among the shared buffers."""
    rows = (*kernel.traffic, *(kernel.own_pool.traffic if kernel.own_pool else ()))
    shared = (row for row in rows if row.buffer is not None and row.ideal_after)
    return max((row.after / row.ideal_after for row in shared), default=1)


def _concerns(kernel: KernelReport) -> list[tuple[int, str]]:
    """Return what needs attention in a kernel, each with a rank. Rank 0 is the most serious."""
    is_over = isinstance(kernel.bytes, int) and kernel.bytes > kernel.limit
    checks = [
        (not kernel.fits, "DOES NOT FIT"),
        (launch_fails(kernel), "LAUNCH WILL FAIL"),
        (kernel.fits and is_over, "may not fit"),
        (over_browsers_limit(kernel), "over 16 KiB"),
        (_increase(kernel.bytes, kernel.stock_bytes) < 0, "larger"),
        (bool(kernel.spilled_bytes), "spills"),
        (_worst_conflict(kernel) >= _NOTABLE_CONFLICT, "conflicts"),
        (any(buffer.pinned for buffer in kernel.buffers), "pinned"),
    ]
    return [(rank, words) for rank, (holds, words) in enumerate(checks) if holds]


def _increase(before: Bytes | None, after: Bytes | None) -> int:
    """Return ``after - before``, or 0 unless both are numbers."""
    return after - before if isinstance(before, int) and isinstance(after, int) else 0


def _totals(kernels: Sequence[KernelReport], users: Sequence[KernelReport]) -> Iterator[str]:
    """Yield the lines of totals. ``users`` are the kernels that use shared memory."""
    devices = ", ".join(dict.fromkeys(printable(kernel.device) for kernel in kernels))
    yield f"{counted(len(kernels), 'kernel')} on {devices}, {len(users)} with shared memory"
    comparable = [k for k in users if isinstance(k.bytes, int) and isinstance(k.stock_bytes, int)]
    saved = [_increase(kernel.bytes, kernel.stock_bytes) for kernel in comparable]
    blocks = [_increase(kernel.stock_blocks_per_sm, kernel.blocks_per_sm) for kernel in comparable]
    ours = sum(int(_with_own_pool(kernel, kernel.bytes)) for kernel in comparable)
    if comparable:
        sizes = f"{sum(n > 0 for n in saved)} smaller, {sum(n < 0 for n in saved)} larger"
        yield f"against stock TVM: {ours + sum(saved):,} -> {ours:,} bytes in all; {sizes}"
    if any(kernel.blocks_per_sm is not None for kernel in comparable):
        basis = (
            ", ignoring registers" if any(kernel.registers is None for kernel in comparable) else ""
        )
        more, fewer = sum(n > 0 for n in blocks), sum(n < 0 for n in blocks)
        yield f"blocks per SM{basis}: more in {more}, fewer in {fewer}"
    if rest := len(users) - len(comparable):
        yield f"not compared, as the size is symbolic or stock TVM gives no figure: {rest}"
    if users:
        barriers = counted(sum(kernel.barriers_added for kernel in users), "barrier")
        changed = counted(sum(bool(kernel.optimize_would) for kernel in users), "kernel")
        yield f"{barriers} added; optimize would change {changed}"
