"""Finds the wait that covers a bulk store or a wgmma, which end by commit groups.

    for k in range(n):
        wgmma(a); commit(); wait(1)       this wait leaves the wgmma in flight
    wait(0)                               and this one covers it

The threads that issue an operation must be sure to run enough commits after it, and then the wait.
"""

from collections.abc import Hashable, Sequence
from itertools import takewhile

from tvm import tirx
from tvm.ir import Expr

from ...ir import tree
from ...ir.tree import Path
from ..indices import IndexExprs
from ..outline import AsyncCall, Outline


class Waits:
    """The commits and waits of one kernel."""

    def __init__(self, outline: Outline, calls: Sequence[AsyncCall], indices: IndexExprs) -> None:
        kinds = "commit", "wait_group"
        self.steps = [each for each in calls if each.operation and each.operation.kind in kinds]
        self.jumps = [item for item in outline.body.walk() if item.jump]
        self.indices = indices

    def covering(self, issue: AsyncCall) -> Path | None:
        """Return the first wait after which the operation is sure to be over."""
        commits = 0
        for later in (each for each in self.steps if each.path > issue.path):
            step = later.operation
            assert issue.operation and step
            if step.group != issue.operation.group or not self._is_sure(issue, later):
                continue
            if step.kind == "commit":
                commits += 1
            elif isinstance(step.number, tirx.IntImm) and step.number.value < commits:
                return later.path
        return None

    def _is_sure(self, issue: AsyncCall, later: AsyncCall) -> bool:
        """Return whether a thread that runs the first call goes on to run the second."""
        loops, around = ([path for path, _ in each.scope.loops] for each in (issue, later))
        if loops[: len(around)] != around:
            return False
        left = loops[len(around) : len(around) + 1]
        for item in self.jumps:
            may_return = item.jump == "return" and any(tree.is_within(item.path, p) for p in left)
            if may_return or issue.path < item.path < later.path:
                return False
        shared = _shared_conditions(issue, later)
        known = {self._meaning(each, len(around)) for each in issue.scope.conditions}
        return all(
            self._meaning(each, len(around)) in known - {None}
            for each in later.scope.conditions[shared:]
        )

    def _meaning(self, condition: tuple[Expr, bool], depth: int) -> Hashable:
        """Return what identifies a condition that keeps its value within ``depth`` loops."""
        value = self.indices.of(condition[0])
        is_steady = all(each.depth is None or 0 <= each.depth < depth for each in value.variables)
        return (value, condition[1]) if is_steady else None


def _shared_conditions(first: AsyncCall, second: AsyncCall) -> int:
    """Return how many branches hold both calls. The walk gives each branch one pair."""
    pairs = zip(first.scope.conditions, second.scope.conditions, strict=False)
    return len([*takewhile(lambda pair: pair[0] is pair[1], pairs)])
