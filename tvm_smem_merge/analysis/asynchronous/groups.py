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
        self.steps = [call for call in calls if call.operation and call.operation.kind in kinds]
        self.jumps = [item for item in outline.body.walk() if item.jump]
        self.indices = indices

    def covering(self, issue: AsyncCall) -> Path | None:
        """Return the first wait that is sure to complete an operation, or None if there is none."""
        commits = 0
        for later in (call for call in self.steps if call.path > issue.path):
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
        issue_loops, later_loops = (
            [path for path, _ in call.scope.loops] for call in (issue, later)
        )
        if issue_loops[: len(later_loops)] != later_loops:
            return False
        exited = issue_loops[len(later_loops) : len(later_loops) + 1]
        for item in self.jumps:
            may_return = item.jump == "return" and any(tree.is_within(item.path, p) for p in exited)
            if may_return or issue.path < item.path < later.path:
                return False
        shared = _shared_conditions(issue, later)
        known = {self._meaning(condition, len(later_loops)) for condition in issue.scope.conditions}
        return all(
            self._meaning(condition, len(later_loops)) in known - {None}
            for condition in later.scope.conditions[shared:]
        )

    def _meaning(self, condition: tuple[Expr, bool], depth: int) -> Hashable:
        """Return a key for comparing conditions, or None if the condition may change in between.

        It may depend only on the counters of the outer ``depth`` loops, and on no unknown value.
        """
        value = self.indices.of(condition[0])
        is_steady = all(var.depth is None or 0 <= var.depth < depth for var in value.variables)
        return (value, condition[1]) if is_steady else None


def _shared_conditions(first: AsyncCall, second: AsyncCall) -> int:
    """Return how many branches enclose both calls.

    The walk makes one tuple for each arm, so conditions are compared by identity.
    """
    pairs = zip(first.scope.conditions, second.scope.conditions, strict=False)
    return len([*takewhile(lambda pair: pair[0] is pair[1], pairs)])
