"""Uniformity: where the whole block is sure to arrive, and so where a barrier may go.

if n > 0:              uniform, as all threads have the same n: a barrier may go in here
    if tx < n:         divergent: none may go in here
        return         a divergent exit: none may follow
"""

from collections.abc import Container, Iterator
from itertools import takewhile

from ..ir.effects import Jump
from ..ir.tree import Path
from ..planner import model
from .indices import IndexExprs
from .outline import Block, IfStatement, LoopStatement, Statement


class Uniformity:
    """Decides which branches, loops and jumps all threads of a block take alike.

    A jump is divergent if it may be taken by only some of the threads that entered the loop or the
    kernel that it leaves. A barrier proves that all threads reach it, unless it is ``doubted``.
    """

    def __init__(self, indices: IndexExprs, doubted: Container[Path] = ()) -> None:
        self.indices, self.doubted = indices, doubted
        self._exits: dict[Statement | Block, set[Jump]] = {}

    def positions(self, block: Block, entered_together: bool, all_alive: bool) -> list[bool]:
        """Return whether all threads arrive before each item, and after the last one.

        They do if all of them reached the block's start or an earlier barrier, and no divergent
        jump came since. They also do if a barrier follows with no jump in between. Once some
        threads may have returned, which ``all_alive`` tracks, they never do.
        """
        together = [entered_together and all_alive]
        unproved = 0
        for item in block.items:
            if self._is_proof(item):
                together[unproved:] = [all_alive] * (len(together) - unproved)
                unproved = len(together) - 1
            divergent_exits = self.divergent_exits(item)
            all_alive &= "return" not in divergent_exits
            together.append(together[-1] and not divergent_exits)
            if item.jumps:
                unproved = len(together) - 1
        return together

    def run_by_all(self, block: Block) -> Iterator[tuple[Block, Statement]]:
        """Yield the items, outer ones first, that all threads run in the same iterations.

        A barrier may go before and after each.
        """
        if self.may_part_threads(block):
            return
        for item in block.items:
            yield block, item
            if isinstance(item, IfStatement | LoopStatement) and self.is_uniform(item):
                for inner in item.blocks:
                    yield from self.run_by_all(inner)

    def blocks_open_to_barriers(self, block: Block, is_entered_by_all: bool) -> Iterator[Block]:
        """Yield the blocks, outer ones first, in which a barrier may go between any two items.

        Unlike ``run_by_all``, this includes a block with a barrier of its own, even inside a loop
        or a branch that is not known to be uniform.
        """
        if self.may_part_threads(block):
            return
        if is_open := is_entered_by_all or self._has_barrier(block):
            yield block
        for item in block.items:
            if isinstance(item, IfStatement | LoopStatement):
                for inner in item.blocks:
                    yield from self.blocks_open_to_barriers(
                        inner, is_open and self.is_uniform(item)
                    )

    def may_part_threads(self, block: Block) -> bool:
        """Return whether only some threads may leave a block early, or synchronise in it."""
        return bool(self.divergent_exits(block)) or any(item.partial_sync for item in block.items)

    def is_uniform(self, item: IfStatement | LoopStatement) -> bool:
        """Return whether threads that reach a branch or a loop together all take the same path."""
        if any(map(self._has_barrier, item.blocks)):  # a barrier inside is valid only if they do
            return True
        if item.condition is not None:
            return self.indices.of(item.condition).uniform
        assert isinstance(item, LoopStatement) and item.variable is not None
        counter = self.indices.of(item.variable)
        bounds = (bound for variable in counter.variables for bound in variable.args)
        return counter.uniform and all(bound.uniform for bound in bounds)

    def _is_proof(self, item: Statement) -> bool:
        return isinstance(item.event, model.Barrier) and item.path not in self.doubted

    def _has_barrier(self, block: Block) -> bool:
        """Return whether a thread that enters the block is sure to come to a barrier in it."""
        for item in takewhile(lambda stmt: not stmt.jumps, block.items):
            if self._is_proof(item):
                return True
            counter = item.variable if isinstance(item, LoopStatement) else None
            always_runs = counter is not None and self.indices.of(counter).values
            if always_runs and self._has_barrier(item.blocks[0]):
                return True
        return False

    def divergent_exits(self, part: Statement | Block) -> set[Jump]:
        """Return the kinds of divergent jump that leave an item or a block."""
        if isinstance(part, Statement) and (part.jump or not part.jumps):
            return set()
        if part not in self._exits:
            self._exits[part] = self._find_exits(part)
        return self._exits[part]

    def _find_exits(self, part: Statement | Block) -> set[Jump]:
        exits: set[Jump] = set()
        if isinstance(part, Block):
            for item in part.items:
                # After one divergent jump, every later jump is divergent too.
                exits |= item.jumps if exits else self.divergent_exits(item)
            return exits
        assert isinstance(part, IfStatement | LoopStatement)
        exits = exits.union(*map(self.divergent_exits, part.blocks))
        if not self.is_uniform(part) or (exits and isinstance(part, LoopStatement)):
            return {*part.jumps}
        return exits
