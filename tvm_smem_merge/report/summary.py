"""A line for each kernel of a model, and totals."""

from collections.abc import Iterator, Sequence

from .records import Bytes, KernelReport, figure, printable
from .text import aligned, counted, launch_fails, over_browsers_limit

# A shared buffer with this many times its ideal wavefronts is worth a look.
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
    """Kernels with equal plans share a line, and those with no shared memory are only counted."""
    users = [each for each in kernels if each.buffers or each.own_bytes]
    alike: dict[object, list[KernelReport]] = {}
    for kernel in sorted(users, key=lambda each: min(_concerns(each), default=(9, ""))[0]):
        places = tuple((each.offset, each.size) for each in kernel.buffers)
        alike.setdefault((_cells(kernel), places), []).append(kernel)
    rows = [(*_cells(ks[0]), ", ".join(printable(k.name) for k in ks)) for ks in alike.values()]
    table = [line.rstrip() for line in aligned([_HEAD, *rows], ">>>>><<<")] if rows else []
    return "\n".join([*table, *[""] * bool(table), *_totals(kernels, users)])


def _cells(kernel: KernelReport) -> tuple[str, ...]:
    stock = "?" if kernel.stock_bytes is None else figure(_with_own(kernel, kernel.stock_bytes))
    before, after = kernel.stock_blocks_per_sm, kernel.blocks_per_sm
    blocks = f"{before} -> {after}" if before not in (None, after) else str(after)
    conflict = _worst_conflict(kernel)
    verbs = dict.fromkeys(
        _VERBS.get(each.option, each.option) for each in kernel.optimize_would or ()
    )
    return (
        stock,
        figure(_with_own(kernel, kernel.bytes)),
        "?" if after is None else blocks,
        f"+{kernel.barriers_added}" if kernel.barriers_added else "",
        f"{conflict:.1f}x" if conflict >= 1.05 else "",
        printable(", ".join(verbs)),
        ", ".join(words for _, words in _concerns(kernel)),
    )


def _with_own(kernel: KernelReport, size: Bytes) -> Bytes:
    if isinstance(size, int):
        return size + kernel.own_bytes
    return f"{size} + {kernel.own_bytes}" if kernel.own_bytes else size


def _worst_conflict(kernel: KernelReport) -> float:
    rows = (*kernel.traffic, *(kernel.own_pool.traffic if kernel.own_pool else ()))
    shared = (row for row in rows if row.buffer is not None and row.ideal_after)
    return max((row.after / row.ideal_after for row in shared), default=1)


def _concerns(kernel: KernelReport) -> list[tuple[int, str]]:
    """Return what needs attention, each with its rank."""
    is_over = isinstance(kernel.bytes, int) and kernel.bytes > kernel.limit
    checks = [
        (not kernel.fits, "DOES NOT FIT"),
        (launch_fails(kernel), "LAUNCH WILL FAIL"),
        (kernel.fits and is_over, "may not fit"),
        (over_browsers_limit(kernel), "over 16 KiB"),
        (_gain(kernel.bytes, kernel.stock_bytes) < 0, "larger"),
        (bool(kernel.spilled_bytes), "spills"),
        (_worst_conflict(kernel) >= _NOTABLE_CONFLICT, "conflicts"),
        (any(each.pinned for each in kernel.buffers), "pinned"),
    ]
    return [(rank, words) for rank, (holds, words) in enumerate(checks) if holds]


def _gain(before: Bytes | None, after: Bytes | None) -> int:
    return after - before if isinstance(before, int) and isinstance(after, int) else 0


def _totals(kernels: Sequence[KernelReport], users: Sequence[KernelReport]) -> Iterator[str]:
    devices = ", ".join(dict.fromkeys(printable(each.device) for each in kernels))
    yield f"{counted(len(kernels), 'kernel')} on {devices}, {len(users)} with shared memory"
    known = [k for k in users if isinstance(k.bytes, int) and isinstance(k.stock_bytes, int)]
    saved = [_gain(each.bytes, each.stock_bytes) for each in known]
    blocks = [_gain(each.stock_blocks_per_sm, each.blocks_per_sm) for each in known]
    ours = sum(int(_with_own(each, each.bytes)) for each in known)
    if known:
        sizes = f"{sum(n > 0 for n in saved)} smaller, {sum(n < 0 for n in saved)} larger"
        yield f"against stock TVM: {ours + sum(saved):,} -> {ours:,} bytes in all; {sizes}"
    if any(each.blocks_per_sm is not None for each in known):
        basis = ", ignoring registers" * any(each.registers is None for each in known)
        more, fewer = sum(n > 0 for n in blocks), sum(n < 0 for n in blocks)
        yield f"blocks per SM{basis}: more in {more}, fewer in {fewer}"
    if rest := len(users) - len(known):
        yield f"not compared, for a symbolic size or no figure from stock TVM: {rest}"
    if users:
        barriers = counted(sum(each.barriers_added for each in users), "barrier")
        changed = counted(sum(bool(each.optimize_would) for each in users), "kernel")
        yield f"{barriers} added; optimize would change {changed}"
