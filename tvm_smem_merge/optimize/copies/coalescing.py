"""``coalesce_copies``: remaps a strided copy, so that neighbouring threads take neighbouring bytes.

    for i in range(8):                        for i in range(8):
        a[tx * 8 + i] = A[tx * 8 + i]             a[i * 64 + tx] = A[i * 64 + tx]

Other threads now write the elements, so barriers go where threads now depend on each other.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from tvm.tirx import Stmt

from ...analysis.outline import Access, Block, LoopStatement, Statement
from ...analysis.proofs import Axis, IndexProver
from ...analysis.table import Transfer
from ...errors import warn
from ...ir import tree
from ...ir.tree import Edit, is_global
from ...planner import model
from .. import traffic
from ..analyzed import AnalyzedKernel
from ..costs import Cost
from ..protocol import Optimization, Proposal, Request, sites_for
from ..sampling import guessed_on_grid
from . import direct, nests
from .nests import Digit, Nest

# A gather's addresses are guessed, so a small gain may be chance.
WORTHWHILE = 0.8
# Each copy is compared with its neighbours, quickly, but in time that grows with their number.
MAX_COPIES = 512
_DONE = "remapped, so that neighbouring threads take neighbouring addresses"


class Strided(NamedTuple):
    """A copy, and the access to global memory that wastes the most sectors in it."""

    transfer: Transfer
    far: Access


@dataclass(frozen=True, eq=False)
class Remap:
    """``copy`` replaces the store ``own``, and follows the rest of ``block``'s ``item``."""

    own: Access
    block: Block
    item: Statement
    copy: Stmt


def _proposals(old: AnalyzedKernel, request: Request) -> list[Proposal[Remap]]:
    """A remapping is withdrawn if it makes bank conflicts that no layout cures."""

    def conflicts(kernel: AnalyzedKernel, position: int, laid_out: bool = False) -> float:
        buffer = kernel.outline.allocations[position].buffer
        if not laid_out:
            return kernel.count(buffer).excess
        return kernel.best_layout(buffer, position not in request.fixed).wavefronts.excess

    def is_harmed(position: int) -> bool:
        left = conflicts(new, position, laid_out=True)
        return bool(left) and left > conflicts(old, position, lays_out)

    lays_out = request.options.allows("avoid_bank_conflicts")
    proposals = _remaps(old, request) if request.options.allows("coalesce_copies") else []
    while True:
        new = COALESCE_COPIES.applied(old, [each.change for each in proposals if each.change])
        remapped = {position for each in proposals if each.change for position in each.buffers}
        if not (harmed := set(filter(is_harmed, remapped))):
            worse = frozenset(i for i in remapped if conflicts(new, i) > conflicts(old, i))
            return [replace(each, needs_layout=worse) for each in proposals]
        reason = "it would make bank conflicts that no layout cures"
        proposals = [
            Proposal(each.buffers, reason, path=each.path)
            if each.change and harmed & {*each.buffers}
            else each
            for each in proposals
        ]


def _barrier_sites(kernel: AnalyzedKernel, remaps: Sequence[Remap]) -> list[Hashable]:
    """Return each remap that needs a barrier, with whether that goes after it."""
    return sites_for(_Dependences(kernel.prover, remaps).ordering())


def needing_barriers(kernel: AnalyzedKernel, remaps: Sequence[Remap]) -> set[Remap]:
    """Return the remaps that cannot be made for free."""
    sites = _barrier_sites(kernel, remaps)
    return {each for each in remaps if (each, False) in sites or (each, True) in sites}


def with_remaps(kernel: AnalyzedKernel, remaps: Sequence[Remap]) -> Stmt:
    """Return the kernel with the new copies and their barriers."""
    sites = _barrier_sites(kernel, remaps)

    def moved_out(remap: Remap) -> Edit:
        before, after = ([tree.barrier()] * ((remap, end) in sites) for end in (False, True))
        return lambda rest: [*[rest] * bool(nests.count_stores(rest)), *before, remap.copy, *after]

    edits = [tree.replacing(remap.own.path) for remap in remaps]
    return tree.edited(kernel.stmt, edits + [(each.item.path, moved_out(each)) for each in remaps])


COALESCE_COPIES = Optimization("coalesce_copies", _proposals, with_remaps)


def _strided(kernel: AnalyzedKernel) -> list[Strided]:
    found = []
    for transfer in kernel.table.transfers:
        sides = [access for access in transfer.accesses if is_global(access.buffer)]
        excesses = [traffic.requests([side], kernel.sampler).excess for side in sides]
        if any(excesses):
            found.append(Strided(transfer, sides[excesses.index(max(excesses))]))
    return found


def _remaps(kernel: AnalyzedKernel, request: Request) -> list[Proposal[Remap]]:
    copies = _strided(kernel)
    if copies and request.options.allows("direct_copies"):
        widened = direct.widened_stores(kernel)  # such a loop is strided no more
        copies = [each for each in copies if each.transfer.accesses[0].path not in widened]
    if len(copies) > MAX_COPIES:
        warn(f"a kernel has more than {MAX_COPIES} strided copies, so none is coalesced")
        return []
    return [_proposal(kernel, copy) for copy in copies]


def _proposal(kernel: AnalyzedKernel, copy: Strided) -> Proposal[Remap]:
    def coalesced(nest: Nest) -> Stmt | str:
        if numbering := _best_numbering(nest, kernel):
            return nests.remapped(nest, *numbering, kernel.prover)
        return "no order of its elements takes much fewer sectors"

    accesses = copy.transfer.accesses
    buffers = sorted({kernel.positions[a.buffer] for a in accesses if not is_global(a.buffer)})
    if isinstance(change := remap(kernel, *copy, coalesced), str):
        return Proposal(buffers, change, path=copy.far.path)
    cost = Cost(sectors=-traffic.requests([copy.far], kernel.sampler).excess)
    return Proposal(buffers, _DONE, change, cost, path=copy.far.path)


def remap(
    kernel: AnalyzedKernel, transfer: Transfer, far: Access, rewrite: Callable[[Nest], Stmt | str]
) -> Remap | str:
    """Take the outermost statement that holds only copies, and move this one out of it.

    ``rewrite`` gives the new copy, or a reason why there is none.
    """
    own, reasons = transfer.accesses[0], []
    paths = [each.accesses[0].path for each in kernel.table.transfers]
    for block, item in (
        each for each in kernel.run_by_all if tree.is_within(own.path, each[1].path)
    ):
        if not item.only_accesses:
            continue
        stores = [tree.at(kernel.stmt, each) for each in paths if tree.is_within(each, item.path)]
        if not nests.holds_only(stmt := tree.at(kernel.stmt, item.path), stores):
            continue
        if isinstance(nest := nests.nest_of(stmt, item.path, transfer, far, kernel.prover), str):
            reasons.append(nest)
        elif isinstance(copy := _obstacle(own, block, item, kernel.prover) or rewrite(nest), str):
            reasons.append(copy)
        else:
            return Remap(own, block, item, copy)
    return [*reasons, "not all threads run its copy, or that loop does other work"][0]


def _obstacle(own: Access, block: Block, item: Statement, prover: IndexProver) -> str:
    table, outline, used = prover.table, prover.outline, item.reads | item.writes
    is_opaque = is_global(own.buffer) and own.buffer in table.obstacles
    if is_opaque or not prover.are_disjoint([(own, item.path)]):
        return "it cannot be proved to write each element only once"
    if item.reads & item.writes or table.within(own.buffer, item.path)[1:]:
        return "its loop uses the same buffer again"
    if any(outline.allocations[i].pinned for i in used):
        return "a pointer into its buffer escapes"
    if any(used & each.copies for each in outline.body.items):
        return "asynchronous copies fill its buffer"
    if is_global(own.buffer) and not prover.is_only_written(block, own.buffer):
        return "the kernel may use the same global elements elsewhere"
    return ""


def _best_numbering(nest: Nest, kernel: AnalyzedKernel) -> tuple[list[Axis], list[Digit]] | None:
    threads = math.prod(axis.extent for axis in nest.threads)

    def cost(by_turn: Any) -> float:
        by_turn = np.pad(by_turn, (0, -len(by_turn) % threads), constant_values=traffic.IDLE)
        return traffic.sectors(by_turn.reshape(-1, threads), nest.width, kernel.memory).actual

    best, fewest = None, WORTHWHILE * cost(_addresses(nest, [*nest.loops, *nest.threads], kernel))
    for order, digits, addresses in numberings(nest, kernel):
        if (sectors := cost(addresses)) < fewest:
            best, fewest = (order, digits), sectors
    return best


def numberings(nest: Nest, kernel: AnalyzedKernel) -> Iterator[tuple[list[Axis], list[Digit], Any]]:
    """Yield ways to number a copy's points by their addresses, with the address of each turn.

    A fused loop may have been split with the threads last or first, so each place is tried.
    """
    for i in range(len(nest.loops) + 1):
        values = _addresses(nest, order := nest.loops[:i] + nest.threads + nest.loops[i:], kernel)
        values = values[: 1 + np.flatnonzero(values != traffic.IDLE).max(initial=0)]
        digits = _digits(values)
        yield order, digits, values[nests.renumbered(np.arange(len(values)), digits)]


def _addresses(nest: Nest, order: list[Axis], kernel: AnalyzedKernel) -> Any:
    prover, row = kernel.prover, kernel.memory.row
    guards = (prover.on_grid(guard, order) for guard in nest.guards)
    values = guessed_on_grid(nest.address, order, prover.definitions).astype(np.int64)
    values = values - values.min() // row * row
    for holds in (each for each in guards if each is not None):
        values = np.where(holds, values, traffic.IDLE)
    return values.ravel()


def _digits(addresses: Any) -> list[Digit]:
    """Split the points' numbers into digits that each have one stride, the shortest first."""
    found, weight = [], 1
    while len(line := addresses[::weight]) > 1:
        steps = np.diff(line)
        run = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        divisors = [d for d in range(2, len(line) + 1) if len(line) % d == 0]
        radix = max((d for d in divisors if run % d == 0), default=divisors[0])
        found.append((abs(int(steps[0])) or math.inf, Digit(weight, radix)))
        weight *= radix
    return [digit for _, digit in sorted(found)] or [Digit(1, 1)]


class _Dependences:
    """Each copy has three tokens: its own; one for what must be ordered with it; and one that it
    writes, and that is read by what must be ordered with it only across iterations."""

    def __init__(self, prover: IndexProver, remaps: Sequence[Remap]) -> None:
        self.prover, self.tokens = prover, {each: 3 * i for i, each in enumerate(remaps)}
        self.moved_out: dict[Statement, list[Remap]] = {}
        for remap in remaps:
            self.moved_out.setdefault(remap.item, []).append(remap)
        self.around = {each.item.path[:i] for each in remaps for i in range(len(each.item.path))}

    def ordering(self) -> model.Ordering:
        pairs = {(t + i, t + 1 - i) for t in self.tokens.values() for i in (0, 1)}
        body = self._body(self.prover.outline.body)
        return model.Ordering(body, 3 * len(self.tokens), frozenset(pairs))

    def _body(self, block: Block) -> model.Body:
        nodes: list[model.Node] = []
        for item in block.items:
            if item.event:
                nodes.append(item.event)
            elif item.path in self.around and item not in self.moved_out:
                header = model.Use(frozenset(t + 1 for t in self.tokens.values() if item.effects))
                first, *rest = map(self._body, item.blocks)
                is_loop = isinstance(item, LoopStatement)
                branch = model.Branch(first, rest[0] if rest else ())
                nodes += (
                    [model.Loop(first, header, unguarded=True)] if is_loop else [header, branch]
                )
            else:
                nodes += self._leaf(item)
        return tuple(nodes)

    def _leaf(self, item: Statement) -> Iterator[model.Node]:
        clashes = (self._token_for(item, remap) for remap in self.tokens if remap.item is not item)
        tokens = frozenset(token for token in clashes if token is not None)
        yield model.Use(tokens)
        for remap in self.moved_out.get(item, ()):
            own = self.tokens[remap]
            yield model.BarrierSite((remap, False))
            yield model.Use(tokens | {own}, writes=frozenset([own + 2]))
            yield model.BarrierSite((remap, True))
        yield from (model.Exit(jump, everyone=False) for jump in sorted(item.jumps))

    def _token_for(self, item: Statement, remap: Remap) -> int | None:
        prover, own, copy, token = self.prover, remap.own, remap.item, self.tokens[remap]
        if item.writes & copy.reads or item.reads & copy.writes:
            return token + 1
        if own.buffer in prover.table.obstacles:  # then not every write is listed
            return token + 1 if item.writes & copy.writes else None
        if not (theirs := [(a, item.path) for a in prover.table.within(own.buffer, item.path)]):
            return None
        is_apart = item in remap.block.positions and item.is_one_access
        is_apart = is_apart and (
            prover.writes_are_disjoint(remap.block, own.buffer)
            or prover.are_disjoint([(own, copy.path), *theirs])
        )
        return token + (2 if is_apart else 1)
