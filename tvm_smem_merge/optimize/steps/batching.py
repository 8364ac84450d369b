"""Fetches several iterations of a loop at once, where a tile's rows are shorter than a sector.

    for k in range(64):                 for batch in range(16):
        fill(k)                             for slot in range(4): fill(batch * 4 + slot)
        barrier()                           barrier()
        compute(k)                          for slot in range(4): compute(batch * 4 + slot)

The buffers get a slot for each iteration of a batch. The larger copy can then be coalesced.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...analysis.outline import Access
from ...errors import Unprovable
from ...ir import tree
from ...ir.tree import Path
from ...options import COALESCE, PIPELINE
from ..analyzed import AnalyzedKernel
from ..copies.nests import masked_load
from ..costs import Cost
from ..layout import Stages
from ..memory import traffic
from ..relayout import with_layouts
from ..step import Proposal, Request, Step, Verdict
from .loop_bodies import Body, with_own_locals
from .pipelining import staged_buffers

WASTEFUL = 1.5
"""A loop is batched only if its copies take this many times the ideal sectors."""
SECTORS_PER_ROW = 2
"""A batch's rows are at most this many sectors long."""


class Batch(NamedTuple):
    """The loop at ``path`` fetches ``slots`` iterations at once, each into its own ``slot``."""

    path: Path
    slots: int
    slot: ir.Var
    layouts: dict[int, Stages]


def propose_batches(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Batch]]:
    """Offer a batch for each loop whose copies use only a part of each sector that they read."""
    # Like stages, a batch takes bytes, so coalescing alone does not ask for it.
    if not request.options.allows(PIPELINE) or request.options.coalesce_copies is False:
        return
    by_loop: dict[Path, list[tuple[Access, Access]]] = {}
    for fill, source in kernel.fills:
        if (path := kernel.consuming_loop(fill)) is not None:
            by_loop.setdefault(path, []).append((fill, source))
    for path, fills in by_loop.items():
        loop = tree.at(kernel.stmt, path)
        if not isinstance(loop, tirx.For):
            continue
        sources = [source for _, source in fills]
        lengths = {_short_row(kernel, loop, source) for source in sources} - {0}
        if not lengths or not _wastes_many_sectors(kernel, sources):
            continue
        copied = {kernel.positions[fill.buffer] for fill, _ in fills}
        try:
            change = _batch(kernel, loop, path, copied, min(lengths))
            if not change.layouts.keys().isdisjoint(request.fixed):
                raise Unprovable("that could exceed the shared memory limit", "batch-limit")
        except Unprovable as reason:
            why = f"its rows are shorter than a sector, and iterations cannot be batched: {reason}"
            yield Proposal(sorted(copied), [Verdict(COALESCE, False, why)])
            continue
        growth = {i: (change.slots - 1) * each.pitch for i, each in change.layouts.items()}
        verdicts = [Verdict(COALESCE, True, f"fetched {change.slots} iterations at a time")]
        cost = Cost(bytes=growth)
        yield Proposal(sorted(growth), verdicts, change, cost, moves=[loop], layouts=change.layouts)


def _short_row(kernel: AnalyzedKernel, loop: tirx.For, source: Access) -> int:
    """Return a plain copy's bytes per iteration, if at least a word but under a sector, or 0."""
    counter, terms = kernel.indices.of(loop.loop_var), kernel.affine.for_proofs(source.index).terms
    step = source.unit * sum(term.factor for term in terms if term.identity is counter)
    stmt = tree.at(kernel.stmt, source.path)
    is_plain_copy = isinstance(stmt, tirx.BufferStore) and masked_load(stmt.value) is not None
    return step if is_plain_copy and kernel.memory.word <= step < kernel.memory.sector else 0


def _wastes_many_sectors(kernel: AnalyzedKernel, sources: Sequence[Access]) -> bool:
    sectors = traffic.sectors_of(sources, kernel.sampler)
    return sectors.actual >= WASTEFUL * sectors.ideal


def _batch(kernel: AnalyzedKernel, loop: tirx.For, path: Path, copied: set[int], row: int) -> Batch:
    """Prove that a loop's iterations can be fetched together, or raise ``Unprovable``."""
    memory, extent = kernel.memory, loop.extent
    if not isinstance(extent, tirx.IntImm) or not tree.counts_from_zero(loop):
        raise Unprovable("the loop's length is not constant", "batch-loop-length")
    counts = range(SECTORS_PER_ROW * memory.sector // row, 1, -1)
    if not (count := next((each for each in counts if extent.value % each == 0), 0)):
        raise Unprovable(f"no batch divides its {extent.value} iterations", "batch-no-divisor")
    buffers = staged_buffers(kernel, path, copied)
    body = Body.of(kernel, path, buffers)
    others = [stmt for i, stmt in enumerate(body.statements) if i not in body.barriers]
    if reason := body.why_barriers_matter(tree.sequence(others)):
        raise Unprovable(reason)
    if not kernel.ranges.is_exact(loop, [loop.loop_var]):
        raise Unprovable(
            "it computes on the loop's variable with arithmetic that wraps or rounds",
            "batch-inexact-index",
        )
    slot, layouts = ir.Var("slot", ir.PrimType("int32")), {}
    for position in sorted(buffers):
        # Neighbouring threads will write the same row of each slot, which must be in other banks.
        step = math.lcm(kernel.outline.allocations[position].alignment, memory.widest)
        size, shift = kernel.size(kernel.buffer_at(position)), max(memory.row // count, step)
        pitch = size + (shift - size) % memory.row
        layouts[position] = Stages(count, pitch + -pitch % step, slot)
    return Batch(path, count, slot, layouts)


def apply_batches(kernel: AnalyzedKernel, batches: Sequence[Batch]) -> Stmt:
    """Return the kernel with its loops split into batches, and its buffers grown into slots."""
    stmt = with_layouts(kernel, {i: new for each in batches for i, new in each.layouts.items()})
    return tree.edited(stmt, [(batch.path, partial(_batched, kernel, batch)) for batch in batches])


def _batched(kernel: AnalyzedKernel, batch: Batch, loop: Stmt) -> list[Stmt]:
    assert isinstance(loop, tirx.For)
    body, dtype = Body.of(kernel, batch.path, batch.layouts), loop.loop_var.ty.dtype
    number, slot = ir.Var("batch", ir.PrimType("int32")), batch.slot
    iteration: Expr = tree.cast(number, dtype) * batch.slots + tree.cast(slot, dtype)
    statements = tree.parts(loop.body)

    def for_each_slot(kept: Sequence[Stmt]) -> Stmt:
        work = tree.substituted(tree.sequence(kept), {loop.loop_var: iteration})
        return tree.renewed(tirx.For(slot, 0, batch.slots, tirx.ForKind.UNROLLED, work))

    fills = [
        for_each_slot(with_own_locals(kernel, [statements[i] for i in early]))
        for early in (body.needed_by([fill]) for fill in body.fills)
    ]
    barrier, compute, _ = ([statements[i] for i in part] for part in body.rest())
    work = tree.sequence([*fills, *barrier, for_each_slot(compute)])
    batches = int(loop.extent) // batch.slots
    return [tirx.For(number, 0, batches, loop.kind, work, None, loop.annotations, None, loop.span)]


BATCHING = Step("batching", propose_batches, apply_batches)
