"""Formats a kernel's report as text."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from ..devices import ASSUMED_MEMORY, BROWSER_BYTES, OPT_IN_BYTES
from ..options import BANKS
from .records import (
    AccessReport,
    Change,
    KernelReport,
    OwnPool,
    Separation,
    as_laid_out,
    figure,
    labels,
    printable,
)

MAX_SEPARATIONS, MAX_TO_SHRINK, MAX_HAZARDS = 8, 3, 8
WIDTH = 100
"""The columns of a terminal, which the summary and ``diff`` stay within."""
REASONS = {
    "live-together": "they are live together",
    "carried": "{buffer} carries a value around a loop",
    "copy-in-flight": "a copy into {buffer} is in flight",
    "pinned": "{buffer} stays live throughout, as {pinned}",
    "other-pool": "the pools option keeps them apart",
    "other-type": "this target keeps each element type in an array of its own",
    "volatile": "on this target, a volatile buffer would make the other volatile too",
    "no-place-for-barrier": "no barrier can go between them, as some threads might not reach it",
}
PURPOSES = {
    "reuse": "{later} reuses bytes of {earlier}",
    "read-after-write": "a thread reads what another wrote to {later}",
    "write-after-read": "a thread overwrites what another read from {later}",
    "write-after-write": "a thread overwrites what another wrote to {later}",
    "precaution": "a precaution for {later}, as the kernel failed its check",
}
ACCESSES = {
    "read": "a read of",
    "write": "a write to",
    "copy": "an async copy to",
    "atomic": "an atomic on",
}


def headline(kernel: KernelReport) -> str:
    """Return the one-line summary that heads a kernel's report."""
    name = f"{printable(kernel.name)} on {printable(kernel.device)}"
    by_hand = ""
    if kernel.own_bytes > 0:
        by_hand = f"; {kernel.own_bytes:,} bytes laid out by hand are left alone"
    if not kernel.buffers:
        return f"{name}: nothing to merge{by_hand}" if by_hand else f"{name}: no shared memory"
    sizes = f"{figure(kernel.bytes)} bytes"
    if kernel.stock_bytes is not None:
        sizes = f"stock TVM's {figure(kernel.stock_bytes)} -> {sizes}"
    barriers = f"{counted(kernel.barriers_added, 'barrier')} added"
    if kernel.barriers is not None and kernel.stock_barriers is not None:
        # Stock TVM reuses bytes too, and may need the very barrier that the merge adds.
        barriers = f"{kernel.stock_barriers:,} -> {counted(kernel.barriers, 'barrier')}"
    return f"{name}: {sizes}, {kernel.scope}, {barriers}{by_hand}"


def kernel_text(kernel: KernelReport) -> str:
    """Return a kernel's full report."""
    parts = [] if kernel.fits else [f"DOES NOT FIT: {kernel.limit_source}"]
    if names := labels(kernel):
        parts = [*_figures(kernel), "", *_table(kernel, names), ""]
        parts += [*_change_lines(kernel.repairs, names), *_barriers(kernel, names)]
        parts += [*_unordered(kernel, names), *_peak(kernel, names), *_traffic(kernel, names)]
        parts += _changes(kernel, names)
    if pool := kernel.own_pool:
        by_hand = as_laid_out(kernel, pool)
        names = labels(by_hand)
        parts += ["", own_pool_line(kernel, pool), ""]
        parts += [*_table(by_hand, names), *_traffic(by_hand, names)]
    return "\n".join([headline(kernel), *(f"  {line}".rstrip() for line in parts)])


def own_pool_line(kernel: KernelReport, pool: OwnPool) -> str:
    """Return the heading of a pool that the author laid out."""
    whole = " for all of the kernel's buffers" if kernel.buffers else ""
    planned = (
        f"{figure(pool.planned_bytes)}{whole}, and add {counted(pool.planned_barriers, 'barrier')}"
    )
    return f"by hand: {kernel.own_bytes:,} bytes; the planner would take {planned}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 barrier" or "2 barriers"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def wrapped(line: str, indent: str = "  ", width: int = WIDTH) -> list[str]:
    """Break a line to fit a terminal. Only a word that is wider than the terminal is broken."""
    return textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False)


def _figures(kernel: KernelReport) -> Iterator[str]:
    """Yield the lines on the limit, the lower bound, occupancy and registers."""
    limit = f"{kernel.limit:,} bytes ({kernel.limit_source})"
    if kernel.fits:
        is_over = isinstance(kernel.bytes, int) and kernel.bytes > kernel.limit
        yield f"MAY NOT FIT: over the limit of {limit}" if is_over else f"limit: {limit}"
    elif isinstance(kernel.bytes, int):
        yield f"DOES NOT FIT: {kernel.bytes - kernel.limit:,} bytes over the limit of {limit}"
    else:
        yield f"DOES NOT FIT: its buffers of constant size alone are over the limit of {limit}"
    yield from _way_out(kernel)
    yield from _launch_warnings(kernel)
    yield f"sum of the buffers: {figure(kernel.unmerged_bytes)} bytes"
    if kernel.lower_bound is not None:
        yield _lower_bound(kernel, kernel.lower_bound)
    if kernel.blocks_per_sm is not None:
        stock = "" if kernel.stock_blocks_per_sm is None else f"{kernel.stock_blocks_per_sm} -> "
        blocks = f"{stock}{kernel.blocks_per_sm}"
        excess = kernel.bytes_over_next_block
        more = (
            f"save {excess:,} bytes to fit one more" if excess else "shared memory is not the limit"
        )
        basis = "" if kernel.registers else ", ignoring registers"
        yield f"blocks per SM{basis}: {blocks}; {more}"
    if kernel.registers is not None:
        yield f"registers: {kernel.registers}, with {kernel.spilled_bytes:,} bytes spilled"


def _way_out(kernel: KernelReport) -> Iterator[str]:
    """Yield what ``fit`` reaches for a kernel over its limit, and else what to shrink."""
    if (size := kernel.fit_bytes) is None:
        return
    if size <= kernel.limit:
        yield f"With fit=True (--fit) it would take {size:,} bytes:"
    elif kernel.fit_would:
        yield f"Even with fit=True it would take {size:,} bytes:"
    else:
        yield "Even fit=True finds no remedy that saves any bytes."
    for change in kernel.fit_would:
        yield from wrapped(f"  {printable(change)}", indent="    ", width=WIDTH - 2)
    if size > kernel.limit:
        names, spans = labels(kernel), [buffer.drawn_at for buffer in kernel.buffers]
        largest = sorted(kernel.peak, key=lambda i: spans[i][0] - spans[i][1])[:MAX_TO_SHRINK]
        choices = ", ".join(f"{names[i]} ({figure(kernel.buffers[i].size)})" for i in largest)
        advice = (
            f"Another {size - kernel.limit:,} bytes must go. Shrink the largest buffers: {choices}"
        )
        yield from wrapped(advice, width=WIDTH - 2)


def _lower_bound(kernel: KernelReport, bound: int) -> str:
    excess = kernel.bytes - bound if isinstance(kernel.bytes, int) else 0
    pinned = [name for name, b in zip(labels(kernel), kernel.buffers, strict=True) if b.pinned]
    if excess <= 0 and pinned and not kernel.optimal:
        condition = f"{', '.join(pinned)} must stay live throughout"
        return f"lower bound: {bound:,} bytes, but only while {condition}"
    if excess <= 0:
        return f"lower bound: {bound:,} bytes, so the plan is optimal for these lifetimes"
    line = f"lower bound: {bound:,} bytes, which the pool exceeds by {excess:,}"
    if kernel.padding_bytes:
        share = "all" if kernel.padding_bytes == excess else f"{kernel.padding_bytes:,}"
        line += f", {share} of them for alignment"
    return line


def over_browsers_limit(kernel: KernelReport) -> bool:
    """Return whether a WebGPU kernel takes more than the 16 KiB that every browser guarantees."""
    return (
        kernel.device == "webgpu" and isinstance(kernel.bytes, int) and kernel.bytes > BROWSER_BYTES
    )


def launch_fails(kernel: KernelReport) -> bool:
    """Return whether a CUDA kernel needs over 48 KiB, but TVM's runtime will not opt in to that.

    The runtime looks only at the dynamic bytes, which here are those of the hand-made pool.
    """
    if not kernel.device.startswith("sm_") or isinstance(kernel.bytes, str):
        return False
    return 0 < kernel.own_bytes < OPT_IN_BYTES < kernel.own_bytes + kernel.bytes


def _launch_warnings(kernel: KernelReport) -> Iterator[str]:
    """Yield a warning if the kernel may build and still fail to launch.

    TVM's CUDA runtime opts in to more than 48 KiB only at a kernel's first launch, and only if the
    dynamic bytes alone reach that size.
    """
    if over_browsers_limit(kernel):
        yield f"browsers: it is over the {BROWSER_BYTES:,} bytes that WebGPU guarantees"
    elif kernel.device.startswith("sm_") and isinstance(kernel.bytes, str):
        yield (
            f"launch: TVM's runtime will not opt in to more than {OPT_IN_BYTES:,} bytes after "
            "the first launch, so launch the largest size first"
        )
    elif launch_fails(kernel):
        yield (
            f"LAUNCH WILL FAIL: it needs {kernel.own_bytes + int(kernel.bytes):,} bytes, but TVM's "
            f"runtime will not opt in unless the dynamic bytes alone reach {OPT_IN_BYTES:,}"
        )


def _table(kernel: KernelReport, names: list[str]) -> Iterator[str]:
    rows = [("buffer", "dtype", "offset", "size", "live in steps")]
    for name, buffer in zip(names, kernel.buffers, strict=True):
        spans = [str(a) if a == b else f"{a}-{b}" for a, b in buffer.live]
        live = ", ".join(spans if len(spans) <= 6 else [*spans[:4], "...", spans[-1]])
        place = figure(buffer.offset), figure(buffer.size)
        rows.append((name, buffer.dtype, *place, live or "never"))
    yield from aligned(rows, "<<>><")


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """Yield the lines of a table. ``sides`` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)


def _traffic(kernel: KernelReport, names: list[str]) -> Iterator[str]:
    if not kernel.traffic:
        return
    rows = [("modelled for a block", "", "count", "ideal")]
    for row in kernel.traffic:
        pairs = (row.before, row.after), (row.ideal_before, row.ideal_after)
        count, ideal = (f"{a:,}" if a == b else f"{a:,} -> {b:,}" for a, b in pairs)
        if row.buffer is None:
            rows.append((printable(row.name), "sectors", count, ideal))
        else:
            rows.append((names[row.buffer], "wavefronts", count, ideal))
    yield ""
    yield from aligned(rows, "<<>>")
    if kernel.device in ASSUMED_MEMORY:
        yield "the target names no chip, so these counts assume 32 lanes and 32 banks"


def _changes(kernel: KernelReport, names: list[str]) -> Iterator[str]:
    """Yield what the options did or refused to do, and then what ``optimize`` would do."""
    changes = [change for change in kernel.changes if not _is_needless(kernel, change)]
    if lines := [*_change_lines(changes, names), *map(printable, kernel.other_changes)]:
        yield from ["", *lines]
    if kernel.optimize_would:
        yield from ["", f"with optimize:{_price_of_optimize(kernel)}"]
        yield from (f"  {line}" for line in _change_lines(kernel.optimize_would, names))


def _is_needless(kernel: KernelReport, change: Change) -> bool:
    """Return whether a refusal is about a buffer that is unused, or has no conflicts to cure."""
    if change.made:
        return False
    is_ideal = any(row.buffer == change.buffer and row.ratio <= 1 for row in kernel.traffic)
    is_unused = kernel.buffers[change.buffer].size == 0
    return is_unused or (change.option == BANKS and is_ideal)


def _change_lines(changes: Iterable[Change], names: list[str]) -> Iterator[str]:
    """Yield a line for each change. Buffers of which the same is said share a line."""
    buffers: dict[tuple[str, str], list[str]] = {}
    for change in changes:
        heading = f"{_at(change.location)}{printable(change.option)}"
        what = f"{'' if change.made else 'left alone, as '}{printable(change.reason)}"
        buffers.setdefault((heading, what), []).append(names[change.buffer])
    for (heading, what), own in buffers.items():
        yield from _statement(f"{heading}, {', '.join(dict.fromkeys(own))}", what)


def _statement(subject: str, what: str) -> list[str]:
    """Return "subject: what", on two lines if one would be too wide once it is indented."""
    line = f"{subject}: {what}"
    return [line] if len(line) + 4 <= WIDTH else [f"{subject}:", f"  {what}"]


def _price_of_optimize(kernel: KernelReport) -> str:
    """Return the bytes and the blocks per SM, without and with ``optimize``."""
    if kernel.optimize_bytes is None:  # a report of version 2 does not have them
        return ""
    price = f" {figure(kernel.bytes)} -> {figure(kernel.optimize_bytes)} bytes"
    if kernel.blocks_per_sm is not None and kernel.optimize_blocks_per_sm is not None:
        price += f", {kernel.blocks_per_sm} -> {kernel.optimize_blocks_per_sm} blocks per SM"
    return price


def _at(location: str | None) -> str:
    return f"{printable(location)}: " if location else ""


def _barriers(kernel: KernelReport, names: list[str]) -> Iterator[str]:
    for barrier in kernel.added_barriers:
        earlier, later = names[barrier.earlier], names[barrier.later]
        place = f"{_at(barrier.location)}barrier at step {barrier.step}"
        if any(first <= barrier.step <= last for first, last in kernel.loops):
            place += ", in a loop"
        if barrier.reason is None and earlier == later:  # a report of version 3 or before
            yield f"{place}: separates one iteration's use of {later} from the next"
        else:
            purpose = PURPOSES[barrier.reason or "reuse"]
            yield f"{place}: {purpose.format(earlier=earlier, later=later)}"
        yield from _accesses(barrier.accesses, names)
    if kernel.fences_added:
        yield f"proxy fences added: {kernel.fences_added}, where a bulk copy reuses bytes"


def _unordered(kernel: KernelReport, names: list[str]) -> Iterator[str]:
    """Yield the hazards that no barrier can order."""
    for hazard in kernel.unordered[:MAX_HAZARDS]:
        purpose = PURPOSES[hazard.reason].format(later=names[hazard.accesses[1].buffer], earlier="")
        yield f"may race, with no place for a barrier: {purpose}"
        yield from _accesses(hazard.accesses, names)
    if len(kernel.unordered) > MAX_HAZARDS:
        yield f"and {counted(len(kernel.unordered) - MAX_HAZARDS, 'more pair')} that may race"


def _accesses(accesses: Sequence[AccessReport], names: list[str]) -> Iterator[str]:
    for order, access in zip(("first", "then "), accesses, strict=False):
        element = names[access.buffer] + (f"[{printable(access.index)}]" if access.index else "")
        place = f", at {printable(access.location)}" if access.location else ""
        yield f"  {order} {ACCESSES[access.kind]} {element}{place}"


def _peak(kernel: KernelReport, names: list[str]) -> Iterator[str]:
    """Yield the buffers at the pool's peak, and why each pair of them cannot share bytes."""
    sizes = (f"{names[i]} ({figure(kernel.buffers[i].size)})" for i in kernel.peak)
    peak_line = f"peak: {' + '.join(sizes) or 'nothing'}"
    yield from wrapped(peak_line, indent="      ", width=WIDTH - 2)
    peak = set(kernel.peak)
    pairs = [pair for pair in kernel.apart if {pair.buffer, pair.other} <= peak]
    # Pairs that are simply live together are no surprise, so several of them share a line.
    others = [pair for pair in pairs if pair.reason != "live-together"]
    together = [pair for pair in pairs if pair.reason == "live-together"]
    for pair in others[:MAX_SEPARATIONS] + (together if len(together) == 1 else []):
        yield from (f"  {line}" for line in _separation(kernel, pair, names))
    if len(others) > MAX_SEPARATIONS:
        yield f"  and {counted(len(others) - MAX_SEPARATIONS, 'more pair')}"
    if len(together) > 1:
        yield f"  {'every other pair' if others else 'each pair of them'} is live together"


def _separation(kernel: KernelReport, pair: Separation, names: list[str]) -> list[str]:
    pinned = printable(kernel.buffers[pair.buffer].pinned or "")
    reason = REASONS[pair.reason].format(buffer=names[pair.buffer], pinned=pinned)
    first, second = sorted((pair.buffer, pair.other))
    return _statement(f"{names[first]} and {names[second]} cannot share", reason)
