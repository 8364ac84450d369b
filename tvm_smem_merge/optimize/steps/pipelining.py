"""``pipeline_stages``: finds the loops whose async copies can be issued some iterations early.

    for k in range(n):
        a[tx] = A[k, tx]              a fill: it reads nothing that the loop changes
        T.tvm_storage_sync("shared")
        X[k, tx] = a[63 - tx]         reads only what this iteration's fills wrote

``prefetching.py`` builds the pipeline.
"""

import math
from collections.abc import Iterator
from numbers import Integral

from tvm import ir, tirx

from ...analysis.kills import KillAnalysis
from ...analysis.outline import Access, LoopStatement, Statement
from ...analysis.table import Span
from ...errors import Unprovable, refusal
from ...ir import tree
from ...ir.tree import Path
from ...options import PIPELINE
from .. import costs
from ..analyzed import AnalyzedKernel
from ..copies.waits import Placer
from ..costs import Cost
from ..layout import Stages
from ..step import Proposal, Request, Step, Verdict
from . import prefetching
from .loop_bodies import Body, place_of
from .prefetching import Pipeline

AUTO_STAGES = 2, 3, 4
# For the stages' addresses, and for the test of whether there is more to fetch.
REGISTERS, INSTRUCTIONS = 8, 8
# The share of the gain that is left when a loop prefetches only some of its buffers.
PARTIAL_PREFETCH = 0.2


def propose_pipelines(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Pipeline]]:
    """Offer each number of stages for each loop that both fills a buffer directly and reads it."""
    if not request.options.allows(PIPELINE):
        return
    annotations = kernel.outline.annotated_copies
    writes = (
        access
        for path in annotations
        for position in kernel.copied_asynchronously
        for access in kernel.table.within(kernel.buffer_at(position), path)
    )
    fills = [access for access in writes if access.writes]
    by_loop: dict[Path | None, list[Access]] = {}
    for fill in fills:
        by_loop.setdefault(kernel.consuming_loop(fill), []).append(fill)
    copied = {kernel.positions[fill.buffer] for fill, _ in kernel.fills}
    unfilled = (copied | kernel.copied_asynchronously) - _positions(kernel, fills)
    for path, own in by_loop.items():
        try:
            if path is None:
                raise Unprovable("no loop both fills and reads it", "pipeline-no-loop")
            inside = [fill for fill in fills if tree.is_within(fill.path, path)]
            buffers = staged_buffers(kernel, path, _positions(kernel, inside))
            if not buffers.isdisjoint(request.fixed):
                raise Unprovable(
                    "its stages could exceed the shared memory limit", "pipeline-limit"
                )
        except Unprovable as why:
            yield Proposal(sorted(_positions(kernel, own)), [Verdict(PIPELINE, False, str(why))])
            continue
        around = [(at, loop) for at, loop in own[0].scope.loops if len(at) <= len(path)]
        yield from _candidates(kernel, around, buffers, request)
        unfilled -= buffers
    if unfilled and request.options.demands(PIPELINE):
        cause = "no async copy fills it"
        if kernel.table.has_async_copies:
            cause = "the kernel has asynchronous copies of its own"
        reason = refusal(cause, "pipeline-no-copy")
        yield Proposal(sorted(unfilled), [Verdict(PIPELINE, False, reason)])


PIPELINES = Step("pipelines", propose_pipelines, prefetching.apply_pipelines)


def _positions(kernel: AnalyzedKernel, accesses: list[Access]) -> set[int]:
    return {kernel.positions[each.buffer] for each in accesses}


def staged_buffers(kernel: AnalyzedKernel, path: Path, copied: set[int]) -> frozenset[int]:
    """Return the buffers that the loop's fills write, or raise ``Unprovable``."""
    loop = tree.at(kernel.stmt, path)
    if not isinstance(loop, tirx.For) or loop.step is not None:
        raise Unprovable("the loop is not a `for` with step 1", "pipeline-loop-form")
    if kernel.ranges.bounds(loop.extent)[1] < 2:
        raise Unprovable("the loop has only one iteration", "pipeline-one-iteration")
    place = place_of(kernel, path)
    if place is None or not kernel.uniformity.is_uniform(place[1]):
        raise Unprovable("not all threads are sure to run the loop together", "pipeline-divergent")
    items = place[1].blocks[0].items
    if any(item.jumps for item in items):
        raise Unprovable("the loop may be left early", "pipeline-early-exit")
    buffers = set(copied)
    while more := {i for item in items if item.writes & buffers for i in item.writes} - buffers:
        buffers |= more
    for buffer in map(kernel.buffer_at, sorted(buffers)):
        if use := kernel.table.obstacles.get(buffer):
            reason = f"{buffer.name} is filled with it, and {use}"
            raise Unprovable(reason, "pipeline-unknown-access")
    for position in sorted(buffers):
        _require_private_stages(kernel, place[1], path, position)
    _require_early_fills(kernel, loop, path, buffers)
    return frozenset(buffers)


def _require_private_stages(
    kernel: AnalyzedKernel, loop: LoopStatement, path: Path, position: int
) -> None:
    """Check that each iteration can have its own stage of the buffer."""
    allocation, table, block = kernel.outline.allocations[position], kernel.table, loop.blocks[0]
    buffer, name = allocation.buffer, allocation.buffer.name
    if len(table.within(buffer, path)) < len(table.of(buffer)):
        raise Unprovable(f"{name} is also used outside the loop", "pipeline-used-outside")
    if any(tree.is_within(at, path) for at in allocation.paths):
        raise Unprovable(f"{name} is allocated inside the loop", "pipeline-allocated-inside")
    users = [block.items[i] for i in block.users[position]]
    writers = [item for item in users if position in item.writes]
    if reason := _why_fills_are_not_apart(kernel, users, position):
        raise Unprovable(reason)
    writes = [(access, item.path) for item in writers for access in table.within(buffer, item.path)]
    are_apart = len(writers) == 1 or kernel.overlap.are_disjoint(writes)
    if not are_apart or not all(map(Placer(kernel).can_wait_after, writers)):
        raise Unprovable(f"{name} may be written twice in an iteration", "pipeline-writes-twice")
    sizes = [kernel.size(shared) or None for shared in kernel.positions]
    depth = sum(len(at) <= len(path) for at, _ in table.of(buffer)[0].scope.loops)
    kills = KillAnalysis(kernel.outline, sizes, kernel.indices)
    if not kills.is_dead_before(users, position, depth):
        raise Unprovable(
            f"{name} may carry a value from one iteration to the next", "pipeline-loop-carried"
        )


def _why_fills_are_not_apart(kernel: AnalyzedKernel, users: list[Statement], position: int) -> str:
    """Return why the statements that fill a buffer cannot be taken from those that read it."""
    name, has_been_read = kernel.buffer_at(position).name, False
    for item in users:
        stmt, writes = tree.at(kernel.stmt, item.path), position in item.writes
        if writes and position in item.reads and isinstance(stmt, tirx.IfThenElse):
            loads = tree.find_all(stmt.condition, ir.TensorLoad)
            sources = ", ".join(dict.fromkeys(load.source.name for load in loads))
            condition = f"a condition on {sources}" if sources else "a condition"
            reason = f"{name} is filled and read under {condition}, which may skip an iteration"
            return refusal(reason, "pipeline-conditional-fill")
        if writes and (has_been_read or position in item.reads):
            return refusal(f"{name} is also written after it is read", "pipeline-mixed-fill")
        if writes and item.reads:
            read = ", ".join(kernel.buffer_at(other).name for other in sorted(item.reads))
            reason = f"the fill of {name} reads {read}, which is in shared memory too"
            return refusal(reason, "pipeline-fill-reads-shared")
        has_been_read |= not writes
    return ""


def _require_early_fills(
    kernel: AnalyzedKernel, loop: tirx.For, path: Path, buffers: set[int]
) -> None:
    """Check that the fills can run some iterations early, and still copy the same values."""
    body = Body.of(kernel, path, buffers)
    early = [body.statements[i] for i in body.needed_by(body.fills)]
    effects = kernel.dependences.effects([loop.min, loop.extent, *early])
    if not {*map(kernel.positions.get, effects.writes)} <= buffers:
        raise Unprovable("the statements that fill it also do other work", "pipeline-other-work")
    # The writes go to stages of their own, so only the reads can see the difference.
    if reason := kernel.dependences.why_not_commute(effects._replace(writes=()), Span.of(path)):
        raise Unprovable(f"its fill cannot run early: {reason}")
    if not kernel.ranges.is_exact(early, [loop.loop_var]):
        raise Unprovable(
            "its fill computes on the loop's variable with arithmetic that wraps",
            "pipeline-inexact-index",
        )


def _candidates(
    kernel: AnalyzedKernel,
    around: list[tuple[Path, tirx.For | tirx.While]],
    buffers: frozenset[int],
    request: Request,
) -> Iterator[Proposal[Pipeline]]:
    """Offer each number of stages, for the innermost of the loops ``around``."""
    path, loop = around[-1]
    assert isinstance(loop, tirx.For)
    runs, count = costs.iterations(around[:-1]), costs.iterations(around[-1:])
    given, offered = request.options.pipeline_stages, [n for n in AUTO_STAGES if n <= count]
    if isinstance(given, Integral):
        offered = [*range(int(given), 1, -1)]
    elif given == "auto":
        # On a tie the first wins, so "auto" takes more stages, and ``optimize`` takes fewer.
        offered.reverse()
    # The loop still waits for any buffer that it fills without prefetching.
    inside = (fill for fill, _ in kernel.fills if tree.is_within(fill.path, path))
    share = 1 if _positions(kernel, list(inside)) <= buffers else PARTIAL_PREFETCH
    body, stage = Body.of(kernel, path, buffers), ir.Var("stage", ir.PrimType("int32"))
    # The barriers among the first fills become one.
    spared = max(0, sum(position <= body.fills[-1] + 1 for position in body.barriers) - 1)
    for number, stages in enumerate(offered):
        slots = min(stages, loop.extent.value) if isinstance(loop.extent, tirx.IntImm) else stages
        layouts = {i: Stages(slots, _pitch(kernel, i), stage) for i in buffers}
        hidden = share * (1 - costs.exposed_latency(loop, kernel.warps, stages - 1))
        cost = Cost(
            instructions=runs * count * INSTRUCTIONS,
            round_trips=-runs * (count - 1) * hidden,
            barriers=-runs * count * spared,
            registers=REGISTERS,
            pipelines=share == 1,
            bytes={i: (slots - 1) * layout.pitch for i, layout in layouts.items()},
        )
        is_fallback = isinstance(given, Integral) and stages < int(given)
        warning = f"{given} stages would exceed the shared memory limit, so {stages} are used"
        yield Proposal(
            sorted(buffers),
            [Verdict(PIPELINE, True, f"prefetched through {slots} stages")],
            Pipeline(path, stages, stage, layouts),
            cost,
            moves=[body.statements[i] for i in body.fills],
            layouts=layouts,
            subject=path,
            is_forced=request.options.demands(PIPELINE),
            fallback=number if is_fallback else 0,
            warning=warning if is_fallback else "",
        )


def _pitch(kernel: AnalyzedKernel, position: int) -> int:
    """Return the bytes between a buffer's stages, each of which is aligned as the buffer was."""
    allocation = kernel.outline.allocations[position]
    size = kernel.size(allocation.buffer)
    return size + -size % math.lcm(allocation.alignment, kernel.memory.widest)
