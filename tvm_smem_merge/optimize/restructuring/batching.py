"""Fetches several iterations of a loop at once, where a tile's rows are shorter than a sector.

    for k in range(64):                 for batch in range(16):
        fill(k)                             barrier()
        barrier()                           for slot in range(4): fill(batch * 4 + slot)
        compute(k)                          barrier()
        barrier()                           for slot in range(4): compute(batch * 4 + slot)

The buffers get a slot for each iteration of a batch. The larger copy can then be coalesced.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ...analysis.outline import Access
from ...analysis.table import Span
from ...errors import Unprovable
from ...ir import effects, tree
from ...ir.tree import Path
from ...options import COALESCE, PIPELINE
from .. import addressing, rings
from ..analyzed import AnalyzedKernel
from ..copies.nests import masked_load
from ..costs import Cost
from ..memory import traffic
from ..pipelining import ring_buffers
from ..protocol import Optimization, Proposal, Request, Verdict

WASTEFUL = 1.5
"""A loop is batched only if its copies take this many times the ideal sectors."""
SECTORS_PER_ROW = 2
"""A batch's rows are at most this many sectors long."""


class Batch(NamedTuple):
    """The loop at ``path`` fetches as many iterations at once as it has ``slots``.

    ``pitches`` has the bytes between the slots of each buffer, by its position.
    """

    path: Path
    slots: int
    pitches: dict[int, int]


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
            if not change.pitches.keys().isdisjoint(request.fixed):
                raise Unprovable("that could exceed the shared memory limit", "batch-limit")
        except Unprovable as reason:
            why = f"its rows are shorter than a sector, and iterations cannot be batched: {reason}"
            yield Proposal(sorted(copied), [Verdict(COALESCE, False, why)])
            continue
        growth = {
            position: pitch * change.slots - kernel.size(kernel.buffer_at(position))
            for position, pitch in change.pitches.items()
        }
        verdicts = [Verdict(COALESCE, True, f"fetched {change.slots} iterations at a time")]
        yield Proposal(sorted(growth), verdicts, change, Cost(bytes=growth))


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
    buffers = ring_buffers(kernel, path, copied)
    _require_independent(kernel, loop, path, buffers)
    pitches = {}
    for position in sorted(buffers):
        # Neighbouring threads will write the same row of each slot, which must be in other banks.
        step = math.lcm(kernel.outline.allocations[position].alignment, memory.widest)
        size, shift = kernel.size(kernel.buffer_at(position)), max(memory.row // count, step)
        pitch = size + (shift - size) % memory.row
        pitches[position] = pitch + -pitch % step
    return Batch(path, count, pitches)


def _require_independent(
    kernel: AnalyzedKernel, loop: tirx.For, path: Path, buffers: frozenset[int]
) -> None:
    """Check that the loop's barriers order nothing but the accesses to the batched buffers."""
    table, body = kernel.table, rings.Body.of(kernel, loop, path, buffers)
    others = [stmt for i, stmt in enumerate(body.statements) if i not in body.barriers]
    calls = (call for call in tree.find_all(others, ir.Call) if not effects.is_function(call))
    if not all(effects.is_matrix_operation(effects.name_of(call)) for call in calls):
        raise Unprovable("the loop makes a call with side effects", "batch-side-effect")
    if Span.of(path).holds_any(table.unlisted):
        raise Unprovable("the loop has an access that cannot be analysed", "batch-unknown-access")
    for access in table.accesses:
        is_read_only = tree.is_global(access.buffer) and access.buffer not in table.changing
        is_batched = kernel.positions.get(access.buffer) in buffers
        if tree.is_within(access.path, path) and not is_read_only and not is_batched:
            raise Unprovable(
                f"the loop's barriers may also order its uses of {access.buffer.name}",
                "batch-other-memory",
            )
    if not kernel.ranges.is_exact(loop, [loop.loop_var]):
        raise Unprovable(
            "it computes on the loop's variable with arithmetic that wraps or rounds",
            "batch-inexact-index",
        )


def apply_batches(kernel: AnalyzedKernel, batches: Sequence[Batch]) -> Stmt:
    """Return the kernel with its loops split into batches, and its buffers grown into slots."""
    resized: dict[Buffer, Buffer] = {}
    for batch in batches:
        for position, pitch in batch.pitches.items():
            resized |= addressing.resized(kernel.outline.allocations[position], pitch * batch.slots)
    edits = [(batch.path, partial(_batched, kernel, batch)) for batch in batches]
    return tree.substituted(tree.edited(kernel.stmt, edits), resized)


def _batched(kernel: AnalyzedKernel, batch: Batch, loop: Stmt) -> list[Stmt]:
    assert isinstance(loop, tirx.For)
    body, dtype = rings.Body.of(kernel, loop, batch.path, batch.pitches), loop.loop_var.ty.dtype
    number, slot = ir.Var("batch", ir.PrimType("int32")), ir.Var("slot", ir.PrimType("int32"))
    iteration: Expr = tree.cast(number, dtype) * batch.slots + tree.cast(slot, dtype)
    statements = tree.parts(rings.in_slot(kernel, loop.body, batch.pitches, slot))

    def for_each_slot(kept: Sequence[Stmt]) -> Stmt:
        work = tree.substituted(tree.sequence(kept), {loop.loop_var: iteration})
        return tree.renewed(tirx.For(slot, 0, batch.slots, tirx.ForKind.UNROLLED, work))

    fills = [
        for_each_slot(rings.with_own_locals(kernel, [statements[i] for i in early]))
        for early in (body.needed_by(kernel, [fill]) for fill in body.fills)
    ]
    skipped = {*body.fills, *body.barriers}
    compute = for_each_slot([stmt for i, stmt in enumerate(statements) if i not in skipped])
    work = tree.sequence([tree.barrier(), *fills, tree.barrier(), compute])
    batches = int(loop.extent) // batch.slots
    return [tirx.For(number, 0, batches, loop.kind, work, None, loop.annotations, None, loop.span)]


BATCHING = Optimization("batching", propose_batches, apply_batches)
