"""Where the whole block is sure to arrive, and so where a barrier may go."""

from __future__ import annotations

from ..planner import model
from .indices import IndexExprs
from .outline import Block, IfStatement, LoopStatement, Statement


class Uniformity:
    """A stray jump is one that only some of the threads that came to its target may take."""

    def __init__(self, formulas: IndexExprs) -> None:
        self.formulas = formulas
        self._strays: dict[Statement | Block, set[str]] = {}

    def positions(self, block: Block, entered_together: bool, all_alive: bool) -> list[bool]:
        """Return whether the whole block arrives before each item, and after the last.

        It does if it came to the start and none have strayed since, or if a barrier stands in the
        same stretch. Once some threads may have returned, it never does.
        """
        together: list[bool] = []
        stretch, is_together = 1, entered_together
        for item in block.items:
            is_together |= isinstance(item.event, model.Barrier)
            if divergent_exits := self.divergent_exits(item):
                together += [is_together and all_alive] * stretch
                stretch, is_together = 0, False
                all_alive &= "return" not in divergent_exits
            stretch += 1
        return together + [is_together and all_alive] * stretch

    def is_uniform(self, item: IfStatement | LoopStatement) -> bool:
        """Return whether threads that come to a branch or a loop together also decide alike."""
        if any(self.starts_with_barrier(block) for block in item.blocks):
            return True
        if item.condition is not None:
            return self.formulas.of(item.condition).uniform
        assert isinstance(item, LoopStatement)
        counter = self.formulas.of(item.variable)
        return counter.uniform and all(
            bound.uniform for variable in counter.variables for bound in variable.args
        )

    def starts_with_barrier(self, block: Block) -> bool:
        for item in block.items:
            if isinstance(item.event, model.Barrier):
                return True
            if item.jumps:
                break
        return False

    def divergent_exits(self, part: Statement | Block) -> set[str]:
        """Return the kinds of stray jump that leave an item or a block."""
        if isinstance(part, Statement) and (part.jump or not part.jumps):
            return set()
        if part not in self._strays:
            self._strays[part] = self._find_strays(part)
        return self._strays[part]

    def _find_strays(self, part: Statement | Block) -> set[str]:
        found: set[str] = set()
        if isinstance(part, Block):
            for item in part.items:
                found |= item.jumps if found else self.divergent_exits(item)
            return found
        assert isinstance(part, IfStatement | LoopStatement)
        found = found.union(*map(self.divergent_exits, part.blocks))
        if not self.is_uniform(part) or (found and isinstance(part, LoopStatement)):
            return part.jumps
        return found
