"""Runs a kernel's steps for one block, and collects the faults.

Where control flow depends on the input, accesses are checked for races along every path. Copies in
flight and overwritten data are followed along the path that the sample inputs take. A loop with no
barrier runs its iterations at once, and any other runs its first and last few in turn.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from tvm.tirx import Stmt

from ..ir.labels import Labels
from ..planner.model import Barrier, Commit, Wait
from .accesses import Execution, Scope
from .loops import For, Iterations, While
from .memory import Memory
from .program import Assignment, Body, Branch, Checks, Fault, Loop, Program, Statement, Step
from .races import Races
from .reading import read
from .values import Lazy, Value, Variables, combined

_ITERATIONS = 3
"""The first iterations of a loop that are run in turn. A loop with copies runs more."""
_MAX_AT_ONCE, _MAX_IN_NEST = 64, 512
"""The most iterations of one loop that are run at once, and of a nest of loops."""
_MAX_PAST = 16
"""The most accesses of one kind to one buffer that outlast a fork. It keeps the work linear."""


def faults_in(kernel: Stmt, labels: Labels, checks: Checks) -> set[Fault]:
    """Return what is wrong with a kernel's use of shared memory."""
    program = read(kernel, labels, checks.fence)
    if not program.regions:
        return program.faults
    with np.errstate(all="ignore"):
        block = _Block(program, checks)
        block.run(program.body.steps, Scope())
        block.compare()
    return program.faults | block.memory.faults | block.faults


_Past = list[Execution] | None
"""The accesses since the last barrier on some paths, or None if no path leads here."""


def _joined(a: _Past, b: _Past) -> _Past:
    if a is None or b is None:
        return b if a is None else a
    past = [*dict.fromkeys(a + b)]
    if len(past) <= 2 * _MAX_PAST:
        return past
    by_kind = defaultdict(list)
    for each in past:
        by_kind[each.access.region, each.access.kind].append(each)
    return [each for alike in by_kind.values() for each in alike[-_MAX_PAST:]]


class _Block:
    """The state of a thread block.

    ``new`` has the accesses since the last barrier or fork, and ``past`` those before that fork.
    ``jumped`` is the jump by which the sample inputs' path has left the code that is being run, if
    any. ``loops`` has, for each enclosing loop, the past at each kind of jump out of its body.
    """

    def __init__(self, program: Program, checks: Checks) -> None:
        self.program, self.faults = program, set[Fault]()
        self.variables = Variables(program.threads, program.extents, checks.warp)
        self.memory = Memory(program, checks, self.variables.number)
        team = checks.warp if program.has_warp_barriers else 1
        self.races = Races(self.memory.sharers, checks.within_buffers, team)
        self.past: _Past = []
        self.new: list[Execution] = []
        self.jumped: str | None = None
        self.loops, self.serials = list[dict[str, _Past]](), count()
        self.is_repeating = self.some_have_returned = False

    def compare(self) -> None:
        """Look for the races of the new accesses, and make them part of the past."""
        if self.new and self.past is not None:
            self.faults.update(self.races.between(self.past, self.new))
            self.past, self.new = _joined(self.past, self.new), []

    def _join(self, other: _Past) -> None:
        """Let other paths come in here."""
        self.compare()
        self.past = _joined(other, self.past)

    def _happens(self, scope: Scope) -> bool:
        """Return whether some thread runs a step with the sample inputs."""
        return not self.jumped and scope.is_reached

    def run(self, steps: list[Step], scope: Scope) -> None:
        for step in steps:
            if self.past is None:
                return
            _RUNNERS[type(step)](self, step, scope)

    def _statement(self, statement: Statement, scope: Scope) -> None:
        serial = next(self.serials)
        executions = [Execution(each, scope, self.variables, serial) for each in statement.accesses]
        self.new += executions
        self.memory.access(executions, is_on_path=not self.jumped)

    def _assignment(self, step: Assignment, scope: Scope) -> None:
        new: Callable[[], Value] = self.variables.later(step.value)
        if self.program.stores.get(step.name, 0) > 1:
            old = self.variables.lookup(step.name, self.variables.time)
            new = Lazy(partial(_updated, old, new, scope))
        self.variables.assign(step.name, new)

    def _barrier(self, _: Barrier, scope: Scope) -> None:
        if scope.is_divergent or (self.some_have_returned and scope.is_reached):
            self.faults.add(Fault("divergence"))
        if scope.is_possible:
            self.faults.update(self.races.between(self.past or [], self.new))
            self.past, self.new = [], []

    def _commit(self, _: Commit, scope: Scope) -> None:
        if self._happens(scope):
            self.memory.commit()

    def _wait(self, wait: Wait, scope: Scope) -> None:
        """Complete some copies. Other threads see their bytes only after the next barrier."""
        if self.memory.in_flight and self._happens(scope):
            self._join(self.memory.wait(wait.in_flight))

    def _jump(self, jump: str, scope: Scope) -> None:
        if not scope.is_possible:
            return
        self.compare()
        if scope.is_divergent:
            self.some_have_returned |= jump == "return"
        elif self._happens(scope):
            self.jumped = jump
        if jump != "return":
            self.loops[-1][jump] = _joined(self.loops[-1].get(jump), self.past)
        if scope.possible.all():
            self.past = None

    def _branch(self, branch: Branch, scope: Scope) -> None:
        condition, (then, *rest) = self.variables.later(branch.condition), branch.arms
        otherwise = rest[0].steps if rest else []
        if not ((rest or then.has_events) and np.any(condition().is_sample)):
            self.run(then.steps, scope.under(condition))
            self.run(otherwise, scope.under(condition, holds=False))
            return
        self.compare()
        before, pasts = self.past, []
        for steps, holds in ((then.steps, True), (otherwise, False)):
            self.past, arm, start = before, scope.under(condition, holds), self.variables.time
            self.run(steps, arm.forked())
            self._undo_skipped(start, [(arm, self.variables.time)])
            self.compare()
            pasts.append(self.past)
        self._join(pasts[0])

    def _undo_skipped(self, start: int, ends: list[tuple[Scope, int]]) -> None:
        """Give each local its value from the end of the last scope that the sample inputs enter.

        Until then, assignments hold even in code that those inputs skip. Otherwise a counter of
        stages would stand still there, and the stages would seem to race.
        """
        variables = self.variables
        for name in variables.assigned_since(self.program.stores, start):
            value = variables.lookup(name, start)
            for scope, time in ends:
                new = variables.lookup(name, time)
                value = new and Lazy(partial(_updated, value, new, scope))
            variables.assign(name, value)

    def _loop(self, loop: Loop, scope: Scope) -> None:
        if loop.counter is None:
            self._in_turn(loop, While(loop, self.variables), scope)
            if loop.body.has_events:
                self.memory.in_flight = []  # the iterations that were not run may wait for them
        elif loop.body.has_events:
            self._in_turn(loop, For(loop, self.variables), scope)
        else:
            self._at_once(loop.body, For(loop, self.variables), scope)

    def _at_once(self, body: Body, header: For, scope: Scope) -> None:
        """Run a loop with no barrier, with an axis for its first iterations and its last."""
        length = min(header.trips, _MAX_AT_ONCE, _MAX_IN_NEST // math.prod(scope.shape))
        shape = (*scope.shape, length) if length > 1 else scope.shape

        def iterations() -> Value:
            numbers = np.array([*range(length - 1), header.trips - 1 if length > 1 else 0])
            axis = numbers.reshape(-1, *[1] * (len(shape) + 1)) if length > 1 else numbers[0]
            return Value(axis, varies=header.varies)

        # An earlier iteration may write what a later one reads.
        self.memory.overwritten -= body.written
        start, earlier_copies = self.variables.time, len(self.memory.in_flight)
        inside = Scope(scope, None, shape, scope.repeats * max(header.trips, 1))
        self.run(body.steps, header.enter(Lazy(iterations), inside))
        self.memory.interleave(earlier_copies)
        for name in self.variables.assigned_since(self.program.stores, start):
            self.variables.assign(name, None)

    def _in_turn(self, loop: Loop, header: For | While, scope: Scope) -> None:
        """Run the first and the last iterations of a loop.

        Within all but the first, an inner loop runs only one, so that the work stays linear.
        """
        first, last, trips = _ITERATIONS, 1, header.trips
        if loop.body.has_copies:
            first = last = self.program.most_in_flight + 2
        was_repeating, had_jumped = self.is_repeating, self.jumped
        exits, done, numbers = dict[str, _Past](), 0, Iterations()
        chosen = sorted({*range(min(first, trips)), *range(max(trips - last, 0), trips)})
        start, ends = self.variables.time, list[tuple[Scope, int]]()
        self.loops.append(exits)
        for iteration in chosen[:1] if was_repeating else chosen:
            if iteration == 2 and not numbers.is_read and not loop.body.has_copies:
                numbers.shift, done = trips - 2, trips  # they may as well have been the last two
                break
            if iteration > done:
                self._skip_iterations(loop)
            if header.may_skip:
                self.compare()
                exits["break"] = _joined(exits.get("break"), self.past)
            self.is_repeating, done = was_repeating or iteration > 0, iteration + 1
            inside = header.enter(partial(numbers.read, iteration), scope)
            self.run(loop.body.steps, scope if inside is scope else inside.forked())
            ends.append((inside, self.variables.time))
            self._join(exits.pop("continue", None))
            self.jumped = had_jumped if self.jumped == "continue" else self.jumped
            self.run(loop.test, inside)
        if done < trips:
            self._skip_iterations(loop)
        self._undo_skipped(start, ends)
        self.loops.pop()
        self.is_repeating = was_repeating
        self._join(exits.get("break"))
        self.jumped = had_jumped if self.jumped == "break" else self.jumped

    def _skip_iterations(self, loop: Loop) -> None:
        """Forget what the iterations that are not run may put an end to."""
        self.compare()
        self.past = None if self.past is None else []
        if loop.body.has_copies:
            self.memory.in_flight = []


def _updated(old: Callable[[], Value] | None, new: Callable[[], Value], scope: Scope) -> Value:
    """Return a local's value after a store that only the active threads make."""
    active = scope.assigning
    is_whole = active.is_sample is False and active.data.all()
    value = new() if old is None or is_whole else combined(np.where, active, new(), old())
    return value._replace(varies=True)


_RUNNERS: dict[type, Callable[[_Block, Any, Scope], None]] = {
    Statement: _Block._statement,
    Assignment: _Block._assignment,
    Barrier: _Block._barrier,
    Commit: _Block._commit,
    Wait: _Block._wait,
    str: _Block._jump,
    Branch: _Block._branch,
    Loop: _Block._loop,
}
