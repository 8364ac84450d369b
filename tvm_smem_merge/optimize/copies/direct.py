"""``direct_copies``: copies from global to shared memory bypass registers.

    a[ramp(tx * 4, 1, 4)] = A[ramp(tx * 4, 1, 4)]    becomes    cp.async(&a[tx * 4], &A[tx * 4], 16)

Each is waited for before its thread next uses the buffer or may synchronise. To every thread it
then looks just as the ordinary copy did, so the kernel's own barriers are enough.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Stmt

from ...analysis.outline import Access, Block, IfStatement, Statement
from ...analysis.planner_input import Site
from ...analysis.proofs import Coverage
from ...analysis.waves import Waves
from ...ir import tree
from ...ir.tree import Path
from ...planner import model
from ..analyzed import AnalyzedKernel
from ..protocol import Optimization, Proposal, Request, sites_for
from . import instructions, lds
from .chunks import Chunk, chunk_of


class DirectCopy(NamedTuple):
    """The store ``own`` becomes ``statement``, which copies ``chunk``.

    It is in ``item``, which no wait can split."""

    own: Access
    chunk: Chunk
    statement: Stmt
    block: Block
    item: Statement


def copies(kernel: AnalyzedKernel) -> list[Proposal[DirectCopy]]:
    """Return what can be done with each copy into shared memory."""
    return kernel.result_of(_all_copies)


def _all_copies(kernel: AnalyzedKernel) -> list[Proposal[DirectCopy]]:
    return list(_copies(kernel))


def _proposals(kernel: AnalyzedKernel, request: Request) -> list[Proposal[DirectCopy]]:
    return copies(kernel) if request.options.allows("direct_copies") else []


def _copies(kernel: AnalyzedKernel) -> Iterator[Proposal[DirectCopy]]:
    table, memory, chunks = kernel.table, kernel.memory, dict[Access, tuple[Chunk, Stmt]]()
    for transfer in table.transfers:
        if tree.is_global((own := transfer.accesses[0]).buffer):
            continue
        if not memory.direct_copy:
            chunk: Chunk | str = "the target has no such instruction"
        elif table.has_async_copies:
            chunk = "the kernel has asynchronous copies of its own, which a wait would stall"
        else:
            obstacle = table.obstacles.get(own.buffer)
            chunk = obstacle or chunk_of(transfer, kernel.prover, memory)
        if isinstance(chunk, str):
            yield Proposal([kernel.positions[own.buffer]], chunk, path=own.path)
        elif isinstance(statement := _statement(kernel, own, chunk), str):
            yield Proposal([kernel.positions[own.buffer]], statement, path=own.path)
        else:
            chunks[own] = chunk, statement
    for block, item in _plain_items(kernel, kernel.outline.body) if chunks else ():
        for buffer in sorted(item.writes - item.reads):
            writes = _writes(kernel, item, buffer)
            ready = [DirectCopy(a, *chunks.pop(a), block, item) for a, _ in writes if a in chunks]
            # Copies in flight land in any order, so none may overlap another write.
            if ready and not _writes_once(kernel, item, buffer):
                yield Proposal(
                    [buffer], "it cannot be proved to write each element only once", path=item.path
                )
                continue
            for copy in ready:
                size = copy.chunk.size // copy.chunk.parts
                how = f"filled by {memory.direct_copy}, {size} bytes at a time"
                yield Proposal([buffer], how, copy, path=copy.own.path)
    for own in chunks:
        yield Proposal(
            [kernel.positions[own.buffer]],
            "a wait would have to follow each element",
            path=own.path,
        )


def _statement(kernel: AnalyzedKernel, own: Access, chunk: Chunk) -> Stmt | str:
    """Return the direct copy, or why the device cannot make it."""
    if not kernel.memory.lands_by_lane:
        return instructions.start(chunk)
    if chunk.parts > 1 or (axes := kernel.prover.axes(own, own.path)) is None:
        return "its lanes cannot be proved to land side by side"
    fills = [] if chunk.otherwise is None else tree.find_all(chunk.otherwise, tirx.BufferStore)
    sources = [chunk.source, *(each.value for each in fills)]
    sources += [] if chunk.wanted is None else [chunk.wanted]
    waves = Waves(kernel.sums, axes[1], kernel.memory.warp)
    span = waves.span(own, chunk.target.indices[0], chunk.size, sources)
    return span if isinstance(span, str) else lds.marked(instructions.start(chunk), span, axes[1])


def _apply(kernel: AnalyzedKernel, chosen: Sequence[DirectCopy]) -> Stmt:
    edits = [tree.replacing(each.chunk.path, each.statement) for each in chosen]
    issued: dict[Block, dict[Statement, set[int]]] = {}
    for own, _, _, block, item in chosen:
        issued.setdefault(block, {}).setdefault(item, set()).add(kernel.positions[own.buffer])
    for block, buffers in issued.items():
        for site in sites_for(_waits(kernel, block, buffers)):
            assert isinstance(site, Site)
            edits.append(site.inserting(instructions.commit(), instructions.wait(0)))
    return tree.edited(kernel.stmt, edits)


DIRECT_COPIES = Optimization("direct_copies", _proposals, _apply)


def widened_stores(kernel: AnalyzedKernel) -> set[Path]:
    """Return the stores whose whole loop would become one direct copy."""
    made = (each.change for each in copies(kernel) if each.change)
    return {each.own.path for each in made if each.chunk.path != each.own.path}


def _is_plain(kernel: AnalyzedKernel, item: Statement) -> bool:
    has_calls = kernel.table.has_impure_calls(item.path, (*item.path, math.inf))
    return item.only_accesses and not item.jumps and not has_calls


def _plain_items(kernel: AnalyzedKernel, block: Block) -> Iterator[tuple[Block, Statement]]:
    for item in block.items:
        if _is_plain(kernel, item):
            yield block, item
        else:
            for inner in item.blocks:
                yield from _plain_items(kernel, inner)


def _writes(kernel: AnalyzedKernel, item: Statement, buffer: int) -> list[tuple[Access, Path]]:
    accesses = kernel.table.within(kernel.outline.allocations[buffer].buffer, item.path)
    return [(access, item.path) for access in accesses]


def _writes_once(kernel: AnalyzedKernel, item: Statement, buffer: int) -> bool:
    """A thread takes only one arm of a branch, so the two may write the same bytes."""
    root, paths = kernel.outline.allocations[buffer].buffer, [item.path]
    if isinstance(item, IfStatement):
        paths = [arm.path for arm in item.blocks]
    arms = ([(access, path) for access in kernel.table.within(root, path)] for path in paths)
    return all(map(kernel.prover.are_disjoint, arms))


def _waits(
    kernel: AnalyzedKernel, block: Block, issued: dict[Statement, set[int]]
) -> model.Ordering:
    """Token 0 is a copy's start, and token 1 whatever needs the copies to have landed."""
    start, landed = model.Use(frozenset([0])), model.Use(frozenset([1]))
    nodes: list[model.Node] = []
    in_flight: dict[int, Coverage] = {}
    last = block.path
    for item in block.items:
        # A call may synchronise, as within a warp, although it has no item of its own.
        if kernel.table.has_impure_calls(last, item.path) and in_flight:
            nodes, in_flight = [*nodes, model.BarrierSite(Site(last, after=True)), landed], {}
        if in_flight and not _passes(kernel, item, in_flight):
            nodes, in_flight = [*nodes, model.BarrierSite(Site(item.path)), landed], {}
        for buffer in issued.get(item, set()) - in_flight.keys():
            in_flight[buffer] = Coverage(kernel.prover)
            in_flight[buffer].add(_writes(kernel, item, buffer))
        nodes += [start] * (item in issued)
        last = item.path
    nodes += [model.BarrierSite(Site(last, after=True)), landed] * bool(in_flight)
    return model.Ordering(tuple(nodes), 2, frozenset([(0, 1)]))


def _passes(kernel: AnalyzedKernel, item: Statement, in_flight: dict[int, Coverage]) -> bool:
    """Return whether the item can run before the copies in flight have landed."""
    if not _is_plain(kernel, item) or item.reads & in_flight.keys():
        return False
    return all(in_flight[b].add(_writes(kernel, item, b)) for b in item.writes & in_flight.keys())
