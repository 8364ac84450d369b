"""Formats a model's summary: a line for each kernel, and totals."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..planner.budget import NOT_WORTH_A_BARRIER
from .records import Bytes, Change, KernelReport, all_traffic, figure, printable
from .text import WIDTH, aligned, counted, launch_fails, over_browsers_limit, wrapped

UNKNOWN = "?"
# A ratio below this would print as 1.0x.
_LEAST_RATIO = 1.05
# A kernel is markedly smaller or larger than in stock TVM only by more than this share of it.
_LEAST_SHARE = 0.01
# A buffer that wastes less than this share of a kernel's sectors, such as a bias, is not shown.
_LEAST_EXCESS = 0.05
_LONGEST_EXPRESSION = 10

_Row = dict[str, str]
"""A kernel's cells, by their column's heading."""


def summary(kernels: Sequence[KernelReport]) -> str:
    """Return the summary table and its totals, within the width of a terminal.

    Kernels with equal plans share a row. Those with no shared memory appear only in the totals.
    """
    users = [kernel for kernel in kernels if kernel.buffers or kernel.own_bytes]
    groups: dict[object, list[KernelReport]] = {}
    for kernel in sorted(users, key=_urgency):
        layout = tuple((buffer.offset, buffer.size) for buffer in kernel.buffers)
        groups.setdefault((*_row(kernel).values(), layout), []).append(kernel)
    table = [*_table(list(groups.values())), ""] if groups else []
    totals = (part for line in _totals(kernels, users) for part in wrapped(line))
    return "\n".join([*table, *totals])


def _table(groups: Sequence[Sequence[KernelReport]]) -> Iterator[str]:
    """Yield the table's lines. No name is cut short, since users pass names to ``--only``.

    A row is headed by its group's shortest name, which gets a line of its own if it is too long.
    """
    names = [[printable(kernel.name) for kernel in group] for group in groups]
    firsts = [min(group, key=len) for group in names]
    heading, *figures = _figures([_row(group[0]) for group in groups], max(map(len, firsts)))
    room = max(WIDTH - 2 - len(heading), len("kernel"))
    width = max(len(name) for name in ("kernel", *firsts) if len(name) <= room)
    yield f"{'kernel':{width}}  {heading}".rstrip()
    for first, others, cells in zip(firsts, names, figures, strict=True):
        others.remove(first)
        if len(first) > width:
            yield from wrapped(first)
        yield f"{first if len(first) <= width else '':{width}}  {cells}".rstrip()
        if others:
            yield from wrapped(f"  same: {', '.join(others)}", indent="    ")


def _figures(rows: Sequence[_Row], longest_name: int) -> list[str]:
    """Return the heading and the rows as lines of equal width, without the empty columns.

    The price of ``optimize`` is also in the totals, so its column gives way to long names.
    """

    def lines(*left_out: str) -> list[str]:
        columns = [key for key in rows[0] if any(row[key] not in ("", UNKNOWN) for row in rows)]
        columns = [key for key in columns if key not in left_out]
        sides = "".join("<" if key == "problem" else ">" for key in columns)
        return list(aligned([columns, *([row[key] for key in columns] for row in rows)], sides))

    whole = lines()
    return whole if longest_name + 2 + len(whole[0]) <= WIDTH else lines("optimize")


def _urgency(kernel: KernelReport) -> tuple[float, float]:
    """Return a sort key that puts serious problems first, and then the most wasteful accesses."""
    rank, _ = _worst_problem(kernel)
    return rank, -max(_worst_conflict(kernel), _worst_read(kernel))


def _row(kernel: KernelReport) -> _Row:
    """Return a kernel's cells, without its name."""
    before, after = kernel.stock_blocks_per_sm, kernel.blocks_per_sm
    blocks = str(after) if before in (None, after) else f"{before} -> {after}"
    barriers = _more_barriers(kernel)
    return {
        "stock": _size(kernel, kernel.stock_bytes),
        "ours": _size(kernel, kernel.bytes),
        "blocks/SM": UNKNOWN if after is None else blocks,
        "barriers": UNKNOWN if barriers is None else f"{barriers:+}" if barriers else "",
        "conflict": _times(_worst_conflict(kernel)),
        "uncoalesced": _times(_worst_read(kernel)),
        "optimize": _size(kernel, kernel.optimize_bytes) if kernel.optimize_would else "",
        "problem": _worst_problem(kernel)[1],
    }


def _size(kernel: KernelReport, size: Bytes | None) -> str:
    """Format a size plus the bytes of the kernel's hand-made pool."""
    if size is None:
        return UNKNOWN
    if isinstance(size, int):
        return figure(size + kernel.own_bytes)
    expression = figure(f"{size} + {kernel.own_bytes}" if kernel.own_bytes else size)
    return expression if len(expression) <= _LONGEST_EXPRESSION else "symbolic"


def _times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= _LEAST_RATIO else ""


def _more_barriers(kernel: KernelReport) -> int | None:
    """Return how many more barriers the kernel has than in stock TVM, if that is known."""
    if kernel.barriers is None or kernel.stock_barriers is None:
        return None
    return kernel.barriers - kernel.stock_barriers


def _worst_conflict(kernel: KernelReport) -> float:
    """Return the largest ratio of wavefronts to ideal wavefronts among the shared buffers."""
    return max((row.ratio for row in all_traffic(kernel) if row.buffer is not None), default=1)


def _worst_read(kernel: KernelReport) -> float:
    """Return the largest ratio of sectors to ideal sectors among the global buffers it reads."""
    rows = [row for row in kernel.traffic if row.buffer is None and row.is_read is not False]
    least = _LEAST_EXCESS * sum(row.after for row in rows)
    return max((row.ratio for row in rows if row.after - row.ideal_after >= least), default=1)


def _worst_problem(kernel: KernelReport) -> tuple[float, str]:
    """Return a kernel's most serious problem with its rank, of which 0 is the worst."""
    is_over = isinstance(kernel.bytes, int) and kernel.bytes > kernel.limit
    checks = {
        "DOES NOT FIT": not kernel.fits,
        "LAUNCH WILL FAIL": launch_fails(kernel),
        "may not fit": is_over,
        "over 16 KiB": over_browsers_limit(kernel),
        "spills": bool(kernel.spilled_bytes),
        "larger": _notable_growth(kernel) > 0,
        "pinned": any(buffer.pinned for buffer in kernel.buffers),
    }
    problems = ((rank, words) for rank, words in enumerate(checks) if checks[words])
    return next(problems, (math.inf, ""))


def _notable_growth(kernel: KernelReport) -> int:
    """Return the bytes that a kernel takes over stock TVM's, or 0 if they are too few to matter."""
    growth = _increase(kernel.stock_bytes, kernel.bytes)
    if not growth or _increase(kernel.stock_blocks_per_sm, kernel.blocks_per_sm):
        return growth
    negligible = max(NOT_WORTH_A_BARRIER, _LEAST_SHARE * int(kernel.bytes))
    return growth if abs(growth) > negligible else 0


def _increase(before: Bytes | None, after: Bytes | None) -> int:
    """Return ``after - before``, or 0 unless both are numbers."""
    return after - before if isinstance(before, int) and isinstance(after, int) else 0


def _totals(kernels: Sequence[KernelReport], users: Sequence[KernelReport]) -> Iterator[str]:
    """Yield the lines of totals. ``users`` are the kernels that use shared memory."""
    devices = ", ".join(dict.fromkeys(printable(kernel.device) for kernel in kernels))
    line = f"{counted(len(kernels), 'kernel')} on {devices}, {len(users)} with shared memory"
    comparable = [k for k in users if isinstance(k.bytes, int) and isinstance(k.stock_bytes, int)]
    if rest := len(users) - len(comparable):
        line += f"; {rest} not compared, for lack of a number of bytes"
    yield line
    if comparable:
        yield from _against_stock(comparable)
    count, options = _by_option(kernel.changes for kernel in users)
    if count:
        yield f"{counted(count, 'kernel')} changed by {options}"
    count, options = _by_option(kernel.optimize_would or () for kernel in users)
    if count:
        yield f"optimize would change {counted(count, 'kernel')}{_price_of_optimize(users)}"
        yield f"  by {options}"


def _against_stock(kernels: Sequence[KernelReport]) -> Iterator[str]:
    """Yield the totals of the kernels whose bytes are numbers, both here and in stock TVM."""
    ours = sum(int(kernel.bytes) + kernel.own_bytes for kernel in kernels)
    stock = ours - sum(_increase(kernel.stock_bytes, kernel.bytes) for kernel in kernels)
    growths = [_notable_growth(kernel) for kernel in kernels]
    line = f"against stock TVM: {stock:,} -> {ours:,} bytes in all"
    if any(growths):
        smaller, larger = sum(n < 0 for n in growths), sum(n > 0 for n in growths)
        line += f"; {smaller} markedly smaller, {larger} markedly larger"
    yield line
    blocks = [_increase(kernel.stock_blocks_per_sm, kernel.blocks_per_sm) for kernel in kernels]
    if any(blocks):
        basis = ", ignoring registers" if any(k.registers is None for k in kernels) else ""
        more, fewer = sum(n > 0 for n in blocks), sum(n < 0 for n in blocks)
        yield f"blocks per SM{basis}: more in {more}, fewer in {fewer}"


def _price_of_optimize(kernels: Sequence[KernelReport]) -> str:
    """Return the bytes and the blocks per SM that ``optimize`` would cost, if they are known."""
    priced = [k for k in kernels if isinstance(k.bytes, int) and isinstance(k.optimize_bytes, int)]
    if not any(kernel.optimize_would for kernel in priced):
        return ""
    ours = sum(int(kernel.bytes) + kernel.own_bytes for kernel in priced)
    growth = sum(_increase(kernel.bytes, kernel.optimize_bytes) for kernel in priced)
    price = f": {ours:,} -> {ours + growth:,} bytes in all"
    if fewer := sum(_increase(k.blocks_per_sm, k.optimize_blocks_per_sm) < 0 for k in priced):
        price += f", fewer blocks per SM in {fewer}"
    return price


def _by_option(changes_by_kernel: Iterable[Iterable[Change]]) -> tuple[int, str]:
    """Return how many kernels are changed, and a list of the options with each one's number."""
    made = [{change.option for change in changes if change.made} for changes in changes_by_kernel]
    counts = Counter(option for options in made for option in options)
    listed = ", ".join(f"{printable(option)} ({counts[option]})" for option in sorted(counts))
    return sum(map(bool, made)), listed
