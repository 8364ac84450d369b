"""``avoid_bank_conflicts``: moves a shared buffer's elements, by changing every index into it.

a[tx * 32 + i]    becomes    a[tx * 32 + (i ^ tx)]    or, padded,    a[tx * 33 + i]
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.tirx import Buffer, Stmt

from ...analysis.table import Span, Store
from ...ir import tree
from ...options import BANKS
from ..analyzed import AnalyzedKernel
from ..copies.async_copies import Annotation
from ..copies.instructions.lds import swizzle_sources
from ..costs import Cost, count_accesses
from ..layout import BankLayout, Swizzle
from ..memory import banks
from ..relayout import with_layouts
from ..step import Proposal, Request, Step, Verdict
from ..validation import same_elements

Relayout = tuple[int, BankLayout]


def propose_layouts(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Relayout]]:
    """Offer each buffer's best layouts, with and without more bytes."""
    is_demanded = request.options.demands(BANKS)
    for buffer, position in kernel.positions.items():
        is_needed, size = position in request.needs_layout, kernel.size(buffer)
        if not is_needed and not request.options.allows(BANKS):
            continue
        choices = list(_choices(kernel, buffer, position not in request.fixed, is_demanded))
        found = {choice.layout: choice for choice in choices if choice.layout}
        if not found:
            yield Proposal([position], [Verdict(BANKS, False, choices[0].reason)])
        for layout, choice in found.items():
            growth = layout.size(size) - size
            if is_demanded:
                cost = Cost(choice.wavefronts.actual - kernel.count(buffer).actual)
            else:
                cost = _cost_as_compiled(kernel, buffer, layout)
            yield Proposal(
                [position],
                [Verdict(BANKS, True, str(layout))],
                (position, layout),
                replace(cost, registers=choice.registers, bytes={position: growth}),
                layouts={position: layout},
                subject=position,
                is_forced=is_needed or (is_demanded and not growth),
            )


def _choices(
    kernel: AnalyzedKernel, buffer: Buffer, may_grow: bool, is_demanded: bool
) -> Iterator[banks.Choice]:
    """Yield the best layouts for a buffer's accesses as they are written, and as they are fused."""
    waves = {annotation.wave for _, annotation in _wave_stores(kernel, buffer) if annotation.wave}
    forms, size = [(kernel.table.of(buffer), kernel.phases(buffer))], kernel.size(buffer)
    if not is_demanded and forms[0][1].wavefronts().excess:
        accesses, phases = kernel.compiled(buffer, kernel.memory.widest)
        if not phases.wavefronts().excess:
            yield banks.Choice(None, phases.wavefronts(), "it has no conflicts")
            return
        if phases is not forms[0][1]:
            forms.append((accesses, phases))
    for accesses, phases in forms:
        problem = kernel.layout_problem(buffer, accesses, phases, waves)
        yield (best := banks.choose(problem, may_grow))
        if best.layout and best.layout.size(size) > size:
            yield banks.choose(problem, may_grow=False)
        if best.layout and all(access.width <= best.layout.granule for access in forms[-1][0]):
            return  # it keeps every fused read whole already


def _cost_as_compiled(kernel: AnalyzedKernel, buffer: Buffer, layout: BankLayout) -> Cost:
    """Return what a layout adds to a block's cost. It may keep reads from being fused."""
    widest = kernel.memory.widest
    old_accesses, old = kernel.compiled(buffer, widest)
    new_accesses, new = kernel.compiled(buffer, min(widest, layout.granule))
    return Cost(
        wavefronts=new.wavefronts(layout.offset).actual - old.wavefronts().actual,
        instructions=count_accesses(new_accesses) - count_accesses(old_accesses),
    )


def apply_layouts(kernel: AnalyzedKernel, changes: Sequence[Relayout]) -> Stmt:
    """Return the kernel with the buffers resized, and every access to them moved."""
    stmt, edits = with_layouts(kernel, dict(changes)), []
    for position, layout in changes:
        buffer = kernel.buffer_at(position)
        for store, annotation in (
            _wave_stores(kernel, buffer) if isinstance(layout, Swizzle) else ()
        ):
            # These lanes must keep their places, so they swap their sources instead.
            moved, threads = tree.at(stmt, store.path), kernel.overlap.thread_axes(store.scope)
            assert isinstance(moved, tirx.BufferStore)
            in_place = tirx.BufferStore(moved.buffer, moved.value, store.stmt.indices, moved.span)
            swapped = swizzle_sources(in_place, annotation, threads, layout.offset)
            edits.append(tree.replacing(store.path, swapped))
    return tree.edited(stmt, edits)


LAYOUTS = Step("layouts", propose_layouts, apply_layouts, same_elements)


def _wave_stores(kernel: AnalyzedKernel, buffer: Buffer) -> Iterator[tuple[Store, Annotation]]:
    """Yield the async copies into a buffer whose lanes must land side by side."""
    for path in kernel.outline.annotated_copies:
        for store in kernel.table.stores_in(buffer, Span.of(path)):
            attr = tree.at(kernel.stmt, path)
            assert isinstance(attr, tirx.AttrStmt)
            if (annotation := Annotation.of(attr)).wave:
                yield store, annotation
