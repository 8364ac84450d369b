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
from typing import Any, NamedTuple

import numpy as np
from tvm.tirx import Stmt

from ..ir.labels import Labels
from ..planner.model import Barrier, Commit, Wait
from .accesses import Execution, Scope
from .loops import For, Iterations, While
from .program import Access, Assignment, Body, Branch, Fault, Loop, Program, Region, Statement, Step
from .races import Races, overlap
from .reading import read
from .values import Lazy, Value, Variables, combined

_ITERATIONS = 3
"""The first iterations of a loop that are run in turn. A loop with copies runs more."""
_MAX_AT_ONCE, _MAX_IN_NEST = 64, 512
"""The most iterations of one loop that are run at once, and of a nest of loops."""
_MAX_PAST = 16
"""The most accesses of one kind to one buffer that outlast a fork. It keeps the work linear."""


class Checks(NamedTuple):
    """What to check, on a device with ``warp`` lanes whose barriers need the intrinsic ``fence``.

    ``within_buffers`` looks for races within each buffer too. ``every_address`` checks the bounds
    and the alignment of all accesses, as is needed once their indices have been rewritten.
    """

    warp: int
    fence: str | None = None
    within_buffers: bool = True
    every_address: bool = True


def faults_in(kernel: Stmt, labels: Labels, checks: Checks) -> set[Fault]:
    """Return what is wrong with a kernel's use of shared memory."""
    program = read(kernel, labels, checks.fence)
    if not program.regions:
        return program.faults
    with np.errstate(all="ignore"):
        block = _Block(program, checks)
        block.run(program.body.steps, Scope())
        block.compare()
    return block.faults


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
    ``in_flight`` has each async copy with the number of commits since it began. ``jumped``
    is the jump by which the sample inputs' path has left the code that is being run, if any.
    """

    def __init__(self, program: Program, checks: Checks) -> None:
        self.program, self.checks, self.faults = program, checks, set(program.faults)
        self.variables = Variables(program.threads, program.extents, checks.warp)
        self.bytes = {region: self._bytes_of(region) for region in program.regions}
        self.sharers = {region: self._sharers_of(region) for region in program.regions}
        team = checks.warp if program.has_warp_barriers else 1
        self.races = Races(self.sharers, checks.within_buffers, team)
        self.past: _Past = []
        self.new: list[Execution] = []
        self.jumped: str | None = None
        self.in_flight: list[tuple[Execution, int]] = []
        self.written, self.overwritten = set[Region](), set[Region]()
        self.loops, self.serials, self.checked = list[dict[str, _Past]](), count(), set[Access]()
        self.is_repeating = self.some_have_returned = False
        for region, offset in program.pointers:
            if (
                sum(self.variables.number(n) * unit for n, unit in offset)
                != self.bytes[region].start
            ):
                self._object("bounds", region)

    def _bytes_of(self, region: Region) -> range:
        start = self.variables.number(region.start)
        own = range(start, start + self.variables.number(region.size))
        if own and (
            start < 0 or own.stop > self.variables.number(self.program.arrays[region.array])
        ):
            self._object("bounds", region)
        return own

    def _sharers_of(self, region: Region) -> list[Region]:
        own = self.bytes[region]
        return [
            other
            for other, its in self.bytes.items()
            if other is not region and other.array == region.array
            if max(own.start, its.start) < min(own.stop, its.stop)
        ]

    def _object(self, kind: str, *regions: Region) -> None:
        self.faults.add(Fault(kind, tuple(region.name for region in regions)))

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
        serial, copies = next(self.serials), []
        for access in statement.accesses:
            execution, region = Execution(access, scope, self.variables, serial), access.region
            self.new.append(execution)
            if access not in self.checked:
                self._check_address(execution)
            if self.in_flight and not self.jumped:
                self._check_copies(execution)
            if access.kind == "copy" and self._happens(execution.scope):
                is_group = bool(access.shape and access.shape.is_per_wave)
                copies.append((execution, scope.repeats * is_group))
            if access.kind == "read":
                if region in self.overwritten and self._happens(execution.scope):
                    self._object("overwritten", region)
            elif sharers := self.sharers[region]:
                self.overwritten.discard(region)
                if not region.is_filled_in_bulk:
                    self.written.add(region)
                if (victims := self.written.intersection(sharers)) and self._happens(
                    execution.scope
                ):
                    self.overwritten |= victims
        if copies and copies[0][1]:  # on AMD's GPUs, each instruction is a group
            self.in_flight = [(copy, age + scope.repeats) for copy, age in self.in_flight]
        self.in_flight += copies

    def _check_address(self, execution: Execution) -> None:
        """Check that an access is aligned and stays in its buffer, the first time that it runs."""
        access, own = execution.access, self.bytes[execution.access.region]
        self.checked.add(access)
        if own.start % access.alignment:
            self._object("alignment", access.region)
        if self.checks.every_address and (points := execution.points):
            starts = points.starts[points.is_certain()]
            if len(starts) and (starts.min() < own.start or starts.max() + points.width > own.stop):
                self._object("bounds", access.region)
            if (starts % access.alignment).any():
                self._object("alignment", access.region)

    def _check_copies(self, execution: Execution) -> None:
        """Check that no copy in flight may write the bytes of an access."""
        region, is_copy = execution.access.region, execution.access.kind == "copy"
        for copy, age in self.in_flight:
            if (target := copy.access.region) is not region:
                clashes = target in self.sharers[region] and execution.scope.is_reached
            elif not self.checks.within_buffers or (is_copy and not age):
                continue
            else:
                clashes = overlap(execution, copy)
            if clashes:
                self._object("in flight", region, target)

    def _assignment(self, step: Assignment, scope: Scope) -> None:
        new: Callable[[], Value] = self.variables.later(step.value)
        if self.program.stores.get(step.name, 0) > 1:
            old = self.variables.lookup(step.name, self.variables.time)
            new = Lazy(partial(_updated, old, new, scope))
        self.variables.assign(step.name, new)

    def _barrier(self, _: Barrier, scope: Scope) -> None:
        if scope.is_divergent or (self.some_have_returned and scope.is_reached):
            self._object("divergence")
        if scope.is_possible:
            self.faults.update(self.races.between(self.past or [], self.new))
            self.past, self.new = [], []

    def _commit(self, _: Commit, scope: Scope) -> None:
        if self._happens(scope):
            self.in_flight = [(copy, age + 1) for copy, age in self.in_flight]

    def _wait(self, wait: Wait, scope: Scope) -> None:
        """Complete some copies. Other threads see their bytes only after the next barrier."""
        if self.in_flight and self._happens(scope):
            self._join([copy for copy, age in self.in_flight if age > wait.in_flight])
            self.in_flight = [(c, age) for c, age in self.in_flight if age <= wait.in_flight]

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
        before = self.past
        self.run(then.steps, scope.under(condition))
        self.compare()
        after_then, self.past = self.past, before
        self.run(otherwise, scope.under(condition, holds=False))
        self._join(after_then)

    def _loop(self, loop: Loop, scope: Scope) -> None:
        if loop.counter is None:
            self._in_turn(loop, While(loop, self.variables), scope)
            if loop.body.has_events:
                self.in_flight = []  # the iterations that were not run may wait for them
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

        self.overwritten -= body.written  # an earlier iteration may write what a later one reads
        start, inside = (
            self.variables.time,
            Scope(scope, None, shape, scope.repeats * max(header.trips, 1)),
        )
        earlier = len(self.in_flight)
        self.run(body.steps, header.enter(Lazy(iterations), inside))
        # The copies of the iterations interleave, so each counts as being as old as the first.
        started = self.in_flight[earlier:]
        self.in_flight[earlier:] = [(copy, started[0][1]) for copy, _ in started]
        self.variables.forget(self.program.stores, since=start)

    def _in_turn(self, loop: Loop, header: For | While, scope: Scope) -> None:
        """Run the first and the last iterations of a loop.

        Within all but the first, an inner loop runs only one, so that the work stays linear.
        """
        first, last, trips = _ITERATIONS, 1, header.trips
        if loop.body.has_copies:
            first = last = self.program.most_in_flight + 2
        was_repeating, exits, done, numbers = self.is_repeating, dict[str, _Past](), 0, Iterations()
        chosen = sorted({*range(min(first, trips)), *range(max(trips - last, 0), trips)})
        self.loops.append(exits)
        had_jumped = self.jumped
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
            self.run(loop.body.steps, inside)
            self._join(exits.pop("continue", None))
            self.jumped = had_jumped if self.jumped == "continue" else self.jumped
            self.run(loop.test, inside)
        if done < trips:
            self._skip_iterations(loop)
        self.loops.pop()
        self.is_repeating = was_repeating
        self._join(exits.get("break"))
        self.jumped = had_jumped if self.jumped == "break" else self.jumped

    def _skip_iterations(self, loop: Loop) -> None:
        """Forget what the iterations that are not run may put an end to."""
        self.compare()
        self.past = None if self.past is None else []
        if loop.body.has_copies:
            self.in_flight = []


def _updated(old: Callable[[], Value] | None, new: Callable[[], Value], scope: Scope) -> Value:
    """Return a local's value after a store that only the active threads make."""
    is_whole = scope.active.is_sample is False and scope.active.data.all()
    value = new() if old is None or is_whole else combined(np.where, scope.active, new(), old())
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
