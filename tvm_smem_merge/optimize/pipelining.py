"""``pipeline_stages``: finds the loops whose direct copies can be issued some iterations early.

    for k in range(n):
        a[tx] = A[k, tx]              a fill: it reads nothing that the loop changes
        T.tvm_storage_sync("shared")
        X[k, tx] = a[63 - tx]         reads only what this iteration's fills wrote

All proofs are made on the kernel as it was before its copies became asynchronous. ``rings.py``
builds the pipeline.
"""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.tirx import Stmt

from ..analysis.kills import KillAnalysis
from ..analysis.outline import Access, LoopStatement
from ..analysis.stability import is_stable, stored
from ..analysis.uniformity import Uniformity
from ..ir import tree
from ..ir.tree import Path
from . import costs, rings
from .analyzed import AnalyzedKernel
from .copies import direct
from .costs import Cost
from .protocol import Optimization, Proposal, Request
from .rings import Pipeline

_OPTION = "pipeline_stages"
_NO_LOOP = "no loop both fills and reads it"
AUTO_STAGES = 2, 3, 4
# For the stages' addresses, and for the test of whether there is more to fetch.
REGISTERS, INSTRUCTIONS = 8, 8


def _proposals(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Pipeline]]:
    if not request.options.allows(_OPTION):
        return
    plain, copied = kernel, list[Access]()
    while plain.previous and plain.table.has_async_copies:
        plain = plain.previous
    if kernel.table.has_async_copies:
        copied = [each.change.own for each in direct.copies(plain) if each.change]
    by_loop: dict[Path | None, list[Access]] = {}
    for own in copied:
        by_loop.setdefault(_consuming_loop(plain, own), []).append(own)
    rest = set(plain.positions.values()) - _positions(plain, copied)
    for path, owns in by_loop.items():
        inside = [each for each in copied if path and tree.is_within(each.path, path)]
        buffers = _ring_buffers(plain, path, _positions(plain, inside)) if path else _NO_LOOP
        if isinstance(buffers, str):
            yield Proposal(sorted(_positions(plain, owns)), buffers)
        elif buffers & {*request.fixed}:
            yield Proposal(sorted(buffers), "its stages could cost the kernel's fit")
        else:
            around = [each for each in owns[0].scope.loops if len(each[0]) <= len(path or ())]
            yield from _candidates(kernel, around, buffers, request)
            rest -= buffers
    if request.options.demands(_OPTION):
        is_own = plain.table.has_async_copies
        reason = (
            "the kernel has asynchronous copies of its own" if is_own else "no direct copy fills it"
        )
        yield Proposal(sorted(rest), reason)


PIPELINE_STAGES = Optimization(_OPTION, _proposals, rings.pipelined)


def _positions(kernel: AnalyzedKernel, accesses: list[Access]) -> set[int]:
    return {kernel.positions[each.buffer] for each in accesses}


def _consuming_loop(kernel: AnalyzedKernel, write: Access) -> Path | None:
    """Return the innermost loop around a write that also reads its buffer."""
    loops = (path for path, _ in reversed(write.scope.loops))
    reading = (p for p in loops if any(not a.writes for a in kernel.table.within(write.buffer, p)))
    return next(reading, None)


def _ring_buffers(kernel: AnalyzedKernel, path: Path, copied: set[int]) -> frozenset[int] | str:
    """Return the buffers that the loop's fills write, or why it cannot be pipelined."""
    loop = tree.at(kernel.stmt, path)
    if not isinstance(loop, tirx.For) or loop.step is not None:
        return "its loop is no for loop in steps of one"
    if (extent := kernel.prover.constant(loop.extent)) is not None and extent < 2:
        return "its loop has only one iteration"
    place = rings.place_of(kernel, loop.loop_var)
    if place is None or not Uniformity(kernel.prover.indices).is_uniform(place[1]):
        return "not all threads are sure to run its loop together"
    items = place[1].blocks[0].items
    if any(item.jumps for item in items):
        return "its loop may be left early"
    buffers = set(copied)
    while more := {i for item in items if item.writes & buffers for i in item.writes} - buffers:
        buffers |= more
    reasons = (_obstacle(kernel, place[1], path, buffer) for buffer in sorted(buffers))
    return (
        next(filter(None, reasons), "")
        or _unstable(kernel, loop, path, buffers)
        or frozenset(buffers)
    )


def _obstacle(kernel: AnalyzedKernel, loop: LoopStatement, path: Path, position: int) -> str:
    """Return why a buffer cannot have a copy of its own for each iteration, if it cannot."""
    allocation, table, block = kernel.outline.allocations[position], kernel.table, loop.blocks[0]
    buffer, name = allocation.buffer, allocation.buffer.name
    if buffer in table.obstacles:
        return f"{name} is filled with it, and {table.obstacles[buffer]}"
    if len(table.within(buffer, path)) < len(table.of(buffer)):
        return f"{name} is also used outside the loop"
    if any(tree.is_within(each, path) for each in allocation.paths):
        return f"{name} is allocated inside the loop"
    users = [block.items[i] for i in block.users[position]]
    writers = [each for each in users if position in each.writes]
    if any(each.reads for each in writers) or users[: len(writers)] != writers:
        return f"{name} is not filled once, before it is read, by statements that do nothing else"
    writes = [(a, each.path) for each in writers for a in table.within(buffer, each.path)]
    if writers[1:] and not kernel.prover.are_disjoint(writes):
        return f"{name} may be written twice in an iteration"
    sizes = [kernel.size(each) or None for each in kernel.positions]
    depth = sum(len(p) <= len(path) for p, _ in table.of(buffer)[0].scope.loops)
    if not KillAnalysis(kernel.outline, sizes, kernel.prover.indices).is_dead_before(
        users, position, depth
    ):
        return f"{name} may carry a value from one iteration to the next"
    return ""


def _unstable(kernel: AnalyzedKernel, loop: tirx.For, path: Path, buffers: set[int]) -> str:
    """Return why the fills cannot run early, if they cannot."""
    body = rings.Body.of(kernel, loop, path, buffers)
    early: list[Stmt] = [body.statements[i] for i in body.early]
    kinds = tirx.For, tirx.SeqStmt, tirx.Bind, tirx.IfThenElse, tirx.AttrStmt, tirx.DeclBuffer
    for part in (each for stmt in early for each in tree.find_all(stmt, tirx.Stmt)):
        is_fill = (
            isinstance(part, tirx.BufferStore)
            and kernel.positions.get(kernel.table.root(part.buffer)) in buffers
        )
        if not is_fill and not isinstance(part, kinds) and not rings.is_nothing(part):
            return "the statements that fill it also do other work"
    unchanged = kernel.plain_locals - stored(loop)
    if not all(
        is_stable(each, kernel.table, unchanged) for each in (loop.min, loop.extent, *early)
    ):
        return "its fill depends on a value that the loop may change"
    return ""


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
    warps = -(-(kernel.outline.threads or 1) // kernel.memory.warp)
    cycles = costs.instructions(loop.body) * (1 + warps / costs.INSTRUCTIONS_PER_CYCLE)
    given = request.options.pipeline_stages
    offered = (
        [each for each in AUTO_STAGES if each <= count] if given in (None, "auto") else [given]
    )
    # If they are as good, "auto" uses the room that there is, and ``optimize`` spares it.
    for stages in sorted(map(int, offered), reverse=given == "auto"):
        pipeline = Pipeline(loop.loop_var, buffers, stages, rings.slots(loop, stages))
        # Latency varies. Were it exponential, this much would outlast the iterations before.
        exposed = math.exp(-(stages - 1) * cycles / costs.LATENCY) / (stages - 1)
        cost = Cost(
            instructions=runs * count * INSTRUCTIONS,
            latency=-runs * (count - 1) * (1 - exposed) * costs.LATENCY,
            registers=REGISTERS,
            bytes={i: rings.growth(kernel, pipeline, i) for i in buffers},
        )
        how, is_needed = f"prefetched through {stages} stages", request.options.demands(_OPTION)
        yield Proposal(sorted(buffers), how, pipeline, cost, subject=path, is_needed=is_needed)
