"""Turns an outline into the planner's model, with its kills and the sites for barriers.

for k in range(n):            Loop
    a[tx] = A[k, tx]              Kill(a), BarrierSite, Use(writes={a})
    if tx < 8:                    BarrierSite, Branch, which is not uniform and has no sites
        X[k, tx] = a[tx]              Use(reads={a})
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple, TypeGuard

from tvm.ir import Expr
from tvm.tirx import Stmt

from ..devices import Backend
from ..ir.dtypes import natural_alignment, stored_type
from ..ir.sizes import constant_if_bounded, size_in_bytes
from ..ir.tree import Edit, Path
from ..planner import model
from .indices import IndexExprs
from .kills import KillAnalysis
from .outline import Allocation, Block, IfStatement, LoopStatement, Outline, Statement
from .uniformity import Uniformity

# The number of elements that is assumed for a symbolic size, to order the buffers in the pool.
TYPICAL_ELEMENTS = 1024


@dataclass(frozen=True)
class Site:
    """A place for a barrier: before or after the statement at ``path``."""

    path: Path
    after: bool = False

    def inserting(self, *new: Stmt) -> tuple[Path, Edit]:
        """Return the edit that puts statements here."""
        return self.path, lambda old: [old, *new] if self.after else [*new, old]


@dataclass(frozen=True)
class PlannerInput:
    """A kernel's outline and the planner's model of it.

    ``sizes`` has each buffer's bytes, as an expression if the size is symbolic. ``unordered``
    has the hazards that no barrier can order, which the model leaves out.
    """

    outline: Outline
    sizes: list[int | Expr]
    kernel: model.Kernel
    indices: IndexExprs
    unordered: Sequence[model.Hazard] = ()


def planner_input(
    name: str, stmt: Stmt, outline: Outline, groups: list[Hashable], reuse: bool, backend: Backend
) -> PlannerInput:
    """Build the planner's model of a kernel. Without ``reuse``, kill analysis is skipped."""
    allocations = outline.allocations
    sizes = [size_in_bytes(a.buffer, stmt, backend) if a.used else 0 for a in allocations]
    if backend.dynamic == "never":
        sizes = [*map(constant_if_bounded, sizes)]
    constant = [size if isinstance(size, int) else None for size in sizes]
    indices = IndexExprs(outline.definitions, trusting=not backend.proves_uniformity)
    pinned = ""
    if _has_split_barriers(outline, indices):
        pinned = "specialised warps have barriers of their own"
    body = model_of(outline, indices, sizes if reuse else None)
    buffers = tuple(
        model.Buffer(
            name=str(allocation.buffer.name),
            size=TYPICAL_ELEMENTS * allocation.alignment if size is None else size,
            alignment=_alignment(allocation, backend),
            dtype=str(allocation.buffer.ty.dtype.dtype),
            symbolic=size is None,
            pinned=allocation.pinned or pinned,
            group=groups[index],
        )
        for index, (allocation, size) in enumerate(zip(allocations, constant, strict=True))
    )
    return PlannerInput(outline, sizes, model.Kernel(name, buffers, body), indices)


def _alignment(allocation: Allocation, backend: Backend) -> int:
    element = natural_alignment(stored_type(allocation.buffer.ty.dtype.dtype, backend))
    return max(allocation.alignment, element) if allocation.used else 1


def model_of(
    outline: Outline,
    indices: IndexExprs,
    sizes: Sequence[int | Expr] | None,
    fine: bool = False,
    doubted: Container[Path] = (),
) -> model.Body:
    """Return the model of a kernel's body. It has kills if the buffers' ``sizes`` are given.

    In a ``fine`` model, each statement that writes is a use of its own, with a site before it.
    The ``doubted`` barriers count only where all threads are sure to arrive without them.
    """
    analysis = None
    if sizes is not None and len(sizes) > 1:
        constant = [size if isinstance(size, int) else None for size in sizes]
        analysis = KillAnalysis(outline, constant, indices)
    builder = _ModelBuilder(
        Uniformity(indices, doubted), analysis, fine, bool(outline.annotated_copies)
    )
    return builder.body(outline.body, _Context(together=True))


def _has_split_barriers(outline: Outline, indices: IndexExprs) -> bool:
    """Return whether specialised warps reach block-wide barriers in divergent arms.

    CUDA leaves that undefined, but it works in practice. Such a barrier does not prove that all
    threads are at the same place.
    """
    if not any(item.partial_sync for item in outline.body.items):
        return False
    for item in outline.body.walk():
        if isinstance(item, IfStatement) and not indices.of(item.condition).uniform:
            events = (inner.event for arm in item.blocks for inner in arm.walk())
            if model.Barrier() in events:
                return True
    return False


class _Context(NamedTuple):
    """What is known on entering a block.

    - ``together``: all threads arrive here.
    - ``all_alive``: no thread has returned.
    - ``may_deadlock``: part of the block synchronises both before and after this place, so an added
      barrier could deadlock.
    - ``depth``: the number of enclosing loops.
    """

    together: bool
    all_alive: bool = True
    may_deadlock: bool = False
    depth: int = 0


class _ModelBuilder:
    def __init__(
        self, uniformity: Uniformity, analysis: KillAnalysis | None, fine: bool, has_our_waits: bool
    ) -> None:
        self.has_our_waits = has_our_waits
        self.uniformity, self.analysis, self.fine = uniformity, analysis, fine
        self.numbers = count(1)
        # Threads that skip the rest of an iteration meet again at the next. WGSL does not see that.
        self.harmless = {"continue"} if uniformity.indices.trusting else set()

    def body(self, block: Block, context: _Context) -> model.Body:
        """Return the model of a block, with its kills and the sites where a barrier may go."""
        together = self.uniformity.positions(block, context.together, context.all_alive)
        kills = self.analysis.kills(block, context.depth) if self.analysis and any(together) else {}
        syncing = [position for position, item in enumerate(block.items) if item.partial_sync]
        first_sync, last_sync = (syncing[0], syncing[-1]) if syncing else (0, -1)
        nodes: list[model.Node] = []
        all_alive, warp_barriers = context.all_alive, block.warp_barriers if self.fine else {}
        for position, item in enumerate(block.items):
            all_arrive = together[position]
            if position in warp_barriers:
                nodes.append(replace(warp_barriers[position], everyone=all_arrive))
            if item.event:
                nodes += self._event(item, all_arrive, block.items[position + 1 : position + 2])
                continue
            if all_arrive and item in kills:
                nodes += map(model.Kill, kills[item])
            elif not self.fine and nodes and _repeats(last := nodes[-1], item):
                last.origin.append(item)  # a site between the two is of no use for reuse
                continue
            if all_arrive and not context.may_deadlock and not first_sync < position <= last_sync:
                # In a pipeline, one barrier here orders both the last reads and the next ones.
                follows_wait = position > 0 and isinstance(
                    block.items[position - 1].event, model.Wait
                )
                nodes.append(
                    model.BarrierSite(Site(item.path), follows_wait and self.has_our_waits)
                )
            may_deadlock = context.may_deadlock or first_sync <= position <= last_sync
            nodes += self._nodes(item, _Context(all_arrive, all_alive, may_deadlock, context.depth))
            all_alive &= "return" not in self.uniformity.divergent_exits(item)
        if last_barrier := warp_barriers.get(len(block.items)):
            nodes.append(replace(last_barrier, everyone=together[-1]))
        if together[-1] and not context.may_deadlock and block.items:
            nodes.append(model.BarrierSite(Site(block.path, after=True)))
        return tuple(nodes)

    def _event(self, item: Statement, all_arrive: bool, following: list[Statement]) -> model.Body:
        """Return the model of an event. After a wait comes a use for the copies that land there."""
        assert item.event
        if isinstance(item.event, model.Barrier):
            return (model.Barrier(Site(item.path)),) if all_arrive else ()
        is_ordered = all_arrive and any(isinstance(f.event, model.Barrier) for f in following)
        if isinstance(item.event, model.Wait) and not is_ordered:
            return item.event, self._use(item)
        return (item.event,)

    def _nodes(self, item: Statement, context: _Context) -> list[model.Node]:
        if item.jump:
            return [model.Exit(item.jump, everyone=context.together)]
        if item.is_one_access and not (self.fine and item.blocks and item.writes):
            return [self._use(item)]
        if isinstance(item, LoopStatement):
            return [self._loop(item, context)]
        assert isinstance(item, IfStatement)
        together = context.together and self.uniformity.is_uniform(item)
        inside = _Context(together, context.all_alive, context.may_deadlock, context.depth)
        arms = [self.body(block, inside) for block in item.blocks]
        branch = model.Branch(arms[0], arms[1] if len(arms) > 1 else (), together)
        return [self._header(item), branch] if item.effects else [branch]

    def _loop(self, loop: LoopStatement, context: _Context) -> model.Loop:
        uniformity, (block,) = self.uniformity, loop.blocks
        divergent_exits = uniformity.divergent_exits(block)
        together = context.together and divergent_exits <= self.harmless
        together = together and uniformity.is_uniform(loop)
        all_alive = context.all_alive and "return" not in uniformity.divergent_exits(loop)
        body = self.body(
            block, _Context(together, all_alive, context.may_deadlock, context.depth + 1)
        )
        runs = loop.variable is not None and bool(uniformity.indices.of(loop.variable).values)
        return model.Loop(body, self._header(loop), may_skip=not runs)

    def _use(self, item: Statement) -> model.Use:
        """Return all the accesses of a statement, including nested ones, as one use."""
        writes = item.writes - item.copies
        return model.Use(item.reads, writes, item.copies, item.bulk, next(self.numbers), [item])

    def _header(self, item: Statement) -> model.Use:
        """Return the accesses in a branch's condition or a loop's header as one use."""
        return self._use(Statement(item.path, item.effects)) if item.effects else model.Use()


def _repeats(node: model.Node, item: Statement) -> TypeGuard[model.Use]:
    """Return whether a statement accesses the same buffers as a use, in the same ways."""
    if not isinstance(node, model.Use) or not item.is_one_access or item.reads != node.reads:
        return False
    is_same = (item.writes - item.copies, item.copies) == (node.writes, node.copies)
    return is_same and item.bulk == node.bulk and node.origin[0].event is None
