"""``avoid_bank_conflicts``: moves a shared buffer's elements, by changing every index into it.

a[tx * 32 + i]    becomes    a[tx * 32 + (i ^ tx)]    or, padded,    a[tx * 33 + i]
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ..analysis.affine import AffineAnalysis
from ..analysis.table import Span, Store
from ..ir import tree
from . import addressing, layouts
from .addressing import Relocation
from .analyzed import AnalyzedKernel
from .copies.instructions.lds import swizzle_sources
from .copies.marks import Mark
from .costs import Cost
from .layouts import Layout, Swizzle
from .protocol import Optimization, Proposal, Request, Verdict

Relayout = tuple[Buffer, Layout]
OPTION = "avoid_bank_conflicts"


def propose_layouts(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Relayout]]:
    """Offer each buffer's best layout, and if that takes bytes, also the best that takes none."""
    is_demanded = request.options.demands(OPTION)
    for buffer, position in kernel.positions.items():
        is_needed, size = position in request.needs_layout, kernel.size(buffer)
        if not is_needed and not request.options.allows(OPTION):
            continue
        waves = {mark.wave for _, mark in _wave_stores(kernel, buffer) if mark.wave}
        accesses, phases = kernel.table.of(buffer), kernel.phases(buffer)
        problem = kernel.layout_problem(buffer, accesses, phases, waves)
        choices = [best := layouts.choose(problem, may_grow=position not in request.fixed)]
        if best.layout is None:
            yield Proposal([position], [Verdict(OPTION, False, best.reason)])
            continue
        if best.layout.size(size) > size:
            choices.append(layouts.choose(problem, may_grow=False))
        old = (phases if is_demanded else kernel.compiled_phases(buffer)).wavefronts().actual
        for layout, wavefronts, _, registers in choices:
            if layout:
                growth = layout.size(size) - size
                yield Proposal(
                    [position],
                    [Verdict(OPTION, True, str(layout))],
                    (buffer, layout),
                    Cost(wavefronts.actual - old, registers=registers, bytes={position: growth}),
                    subject=position,
                    is_forced=is_needed or (is_demanded and not growth),
                )


def apply_layouts(kernel: AnalyzedKernel, changes: Sequence[Relayout]) -> Stmt:
    """Return the kernel with the buffers resized, and every access to them moved."""
    relocations: dict[Buffer, Relocation] = {}
    resized: dict[Buffer, Buffer] = {}
    edits = []
    for root, layout in changes:
        size = layout.size(kernel.size(root))
        for buffer in addressing.names_of(kernel.outline.allocations[kernel.positions[root]]):
            first = partial(_moved, layout, kernel.affine)
            relocations[buffer] = Relocation(first, layout.moved, layout.moved)
            # Banks hold words, so the buffer must start on one.
            resized[buffer] = addressing.resized(buffer, size, kernel.memory.word)
        for store, mark in _wave_stores(kernel, root) if isinstance(layout, Swizzle) else ():
            # This store is to the new buffer at once, so that its index is not moved below.
            threads, swizzled = kernel.overlap.thread_axes(store.scope), resized[store.stmt.buffer]
            new = swizzle_sources(store.stmt, mark, threads, layout.moved, swizzled)
            edits.append(tree.replacing(store.path, new))
    relocated = addressing.relocated(tree.edited(kernel.stmt, edits), relocations)
    return tree.substituted(relocated, resized)


LAYOUTS = Optimization("layouts", propose_layouts, apply_layouts)


def _wave_stores(kernel: AnalyzedKernel, buffer: Buffer) -> Iterator[tuple[Store, Mark]]:
    """Yield the direct copies into a buffer whose lanes must land side by side."""
    for path in kernel.outline.direct_copies:
        for store in kernel.table.stores_in(buffer, Span.of(path)):
            attr = tree.at(kernel.stmt, path)
            assert isinstance(attr, tirx.AttrStmt)
            if (mark := Mark.of(attr)).wave:
                yield store, mark


def _moved(layout: Layout, affine: AffineAnalysis, index: Expr, unit: int) -> Expr:
    """Return where an index points under a layout.

    Only the terms that decide the bank go through the layout. A compiler hoists those out of inner
    loops, and the rest become immediate offsets.
    """
    linear, rest = layout.split(affine.for_emission(index), unit)
    # Move whole vectors, so that TVM can still see that the access is aligned.
    most = layout.piece if isinstance(layout, Swizzle) else math.gcd(layout.gap, layout.period)
    lanes = math.gcd(most // unit, rest.constant, *(term.factor for term in rest.terms))
    return linear.expr(layout.moved(rest.scaled(1, lanes).expr(), unit * lanes) * lanes)
