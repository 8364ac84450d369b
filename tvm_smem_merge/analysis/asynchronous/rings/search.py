"""Visits every state that a program can reach, for all launches, by finding a finite invariant.

Threads that agree on everything form a group. In each round, the groups in the most deeply nested
loops run one iteration each. A state stands for many, as its integers are linear in symbols:

    k = 0, n = 0 + s        the first round, with s >= 0
    k = 4, n = 4 + s        the observer is as it was then, so this is widened to
    k = 4j, n = 4j + s      with j >= 0, which comes back to itself in four more rounds

Each step keeps every concrete state that it was given: it runs an instruction, splits a symbol
into cases, or widens. So once no new state turns up, the observer has seen all that can happen.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ....errors import Unprovable
from ....ir.tree import Path
from .evaluation import Diverges, Evaluator
from .hints import Hints
from .linear import ZERO, Linear, Split, canonical, exact, remainder_only, unknown, without_floor
from .program import Assign, Barrier, Branch, Event, Head, Program
from .terms import Launch, Threads, Variable

MAX_STEPS = 250_000


class Observer(Protocol):
    """Follows the events of a program. Its state is an immutable value, which starts as ``()``.

    It must not depend on how threads interleave between barriers, as only one order is tried.
    """

    def event(self, state: Any, what: Any, threads: Threads, numbers: Sequence[int]) -> Any:
        """Return the state after an event. ``numbers`` are its operands, then its bounds."""

    def barrier(self, state: Any, path: Path, is_whole_block: bool) -> Any:
        """Return the state after a barrier."""

    def reduced(self, state: Any) -> Any:
        """Return a state that knows no more than the given one, out of finitely many."""

    def end(self, state: Any) -> None:
        """Judge a state in which the kernel ends."""

    @property
    def has_given_up(self) -> bool:
        """Whether the search should stop, unfinished."""


@dataclass
class _Group:
    """Threads that are at the same instruction, with the same variables."""

    threads: Threads
    position: int
    variables: dict[Variable, Linear]
    is_running: bool = True


@dataclass
class _State:
    """The state of a block.

    ``history`` has, for each depth of loop, the constants of earlier rounds by their shape.
    """

    groups: list[_Group]
    launch: dict[Launch, Linear]
    observed: Hashable = ()
    history: tuple[dict[Hashable, list[int]], ...] = ()

    def values(self) -> list[Linear]:
        """Return all the integers."""
        own = (value for group in self.groups for value in group.variables.values())
        return [*self.launch.values(), *own]

    def with_values(self, values: Sequence[Linear]) -> _State:
        """Return a copy with other integers, which are in the order of ``values()``."""
        new = iter(values)
        launch = {name: next(new) for name in self.launch}
        groups = [
            _Group(g.threads, g.position, {name: next(new) for name in g.variables}, g.is_running)
            for g in self.groups
        ]
        return _State(groups, launch, self.observed, self.history)


def explore(program: Program, threads: int, observer: Observer) -> None:
    """Show the observer every run of a block of ``threads``, or raise ``Unprovable``."""
    _Search(program, observer, (1 << threads) - 1).run()


def _any_value(launch: Launch) -> Linear:
    return unknown() if launch.dtype.startswith("int") else unknown(0)


class _Search:
    def __init__(self, program: Program, observer: Observer, everyone: Threads) -> None:
        self.code, self.hints, self.is_unrolled = program.code, Hints(program), program.is_unrolled
        self.observer, self.everyone = observer, everyone
        self.visited: set[Hashable] = set()
        self.steps = 0
        assigned = (each.variable for each in self.code if isinstance(each, Assign))
        self.variables = list(dict.fromkeys(assigned))

    def run(self) -> None:
        """Work breadth first, so that a fault at a short length is found early."""
        launch = {name: _any_value(name) for name in self.hints.launch}
        pending = deque([_State([_Group(self.everyone, 0, {})], launch)])
        while pending and not self.observer.has_given_up:
            state = pending.popleft()
            try:
                self._run_groups(state)
            except Split as split:
                pending += self._cases(state, split)
            else:
                pending += self._next_round(state)

    def _run_groups(self, state: _State) -> None:
        """Run each group until it stops. In an unrolled program, they keep to program order."""
        while running := [group for group in state.groups if group.is_running]:
            earliest = min(group.position for group in running)
            for group in [group for group in running if group.position == earliest]:
                self._step(state, group)
                while group.is_running and not self.is_unrolled:
                    self._step(state, group)

    def _cases(self, state: _State, split: Split) -> Iterator[_State]:
        values = state.values()
        if not any(symbol == split.symbol for value in values for symbol, _ in value.terms):
            raise Unprovable(
                "it depends on a product of unknowns, or on a counter that may wrap",
                "ring-nonlinear",
            )
        for case in split.cases:
            yield state.with_values([value.substituted(split.symbol, case) for value in values])

    def _step(self, state: _State, group: _Group) -> None:
        """Run a group's next instruction. Nothing changes if that needs a split."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Unprovable(
                f"its stages and phases are not seen to repeat in {MAX_STEPS:,} steps",
                "ring-no-period",
            )
        instruction = self._at(group)
        if instruction is None or isinstance(instruction, Head | Barrier):
            group.is_running = False
            return
        try:
            group.position = self._execute(instruction, state, group)
        except Split:
            if self.is_unrolled and isinstance(instruction, Branch) and instruction.ends_a_loop:
                reason = "its loop's iterations are counted only at run time"
                raise Unprovable(reason, "ring-loop-length") from None
            raise
        except Diverges as diverges:
            others = group.threads & ~diverges.args[0]
            state.groups.append(_Group(others, group.position, dict(group.variables)))
            group.threads &= ~others

    def _at(self, group: _Group) -> Any:
        """Return a group's next instruction, or None if it has ended."""
        return self.code[group.position] if group.position < len(self.code) else None

    def _execute(self, instruction: Assign | Branch | Event, state: _State, group: _Group) -> int:
        """Run an instruction, and return the position of the next."""
        evaluator = Evaluator(group.threads, group.variables, state.launch)
        if isinstance(instruction, Branch):
            if not evaluator.holds(instruction.condition):
                return instruction.otherwise
        elif isinstance(instruction, Event):
            numbers = [exact(evaluator.value(term)) for term in instruction.operands]
            numbers += (end for term in instruction.addresses for end in evaluator.span(term))
            what = instruction.what
            state.observed = self.observer.event(state.observed, what, group.threads, numbers)
        elif instruction.value is None:
            group.variables.pop(instruction.variable, None)
        else:
            group.variables[instruction.variable] = evaluator.value(instruction.value)
        return group.position + 1

    def _next_round(self, state: _State) -> list[_State]:
        """Return the state with some of its stopped groups released, unless it needs no visit."""
        stops = [self._at(group) for group in state.groups]
        depth = max((stop.depth for stop in stops if isinstance(stop, Head)), default=0)
        if depth:
            state = self._widened(self._reduced(state, depth), depth)
            key = self._control(state), tuple(state.values())
            if key in self.visited:
                return []
            self.visited.add(key)
            released = self._deepest(state, depth)
        elif any(stops):
            for path in {stop.path for stop in stops if stop}:
                is_whole_block = len(set(stops)) == 1
                state.observed = self.observer.barrier(state.observed, path, is_whole_block)
            state.groups = self._merged(state.groups)
            released = [group for group in state.groups if self._at(group)]
        else:
            self.observer.end(state.observed)
            return []
        for group in released:
            group.position, group.is_running = group.position + 1, True
        return [state]

    def _deepest(self, state: _State, depth: int) -> list[_Group]:
        """Return the groups that are at the head of a loop of this depth."""
        heads = ((group, self._at(group)) for group in state.groups)
        return [group for group, head in heads if isinstance(head, Head) and head.depth == depth]

    def _merged(self, groups: Sequence[_Group]) -> list[_Group]:
        """Return stopped groups in a standard order, with those that agree joined."""
        joined: dict[Hashable, Threads] = {}
        for group in groups:
            names = (name for name in self.variables if name in group.variables)
            key = group.position, tuple((name, group.variables[name]) for name in names)
            joined[key] = joined.get(key, 0) | group.threads
        ordered: list[Any] = sorted(joined.items(), key=lambda item: item[1])
        return [_Group(threads, at, dict(own), False) for (at, own), threads in ordered]

    def _reduced(self, state: _State, depth: int) -> _State:
        """Return a state that forgets what is unlikely to matter, so that rounds can repeat."""
        remainders: dict[Linear, Linear] = {}
        for group in state.groups:
            for name, value in group.variables.items():
                if name in self.hints.running_counts:
                    if value not in remainders:
                        remainders[value] = remainder_only(
                            value, self.hints.period, self.hints.large
                        )
                    group.variables[name] = remainders[value]
        self._forget_lengths(state)
        state.groups = self._merged(state.groups)
        state.observed = self.observer.reduced(state.observed)
        state.history = (*state.history, *({} for _ in range(depth)))[:depth]
        return state.with_values(canonical(state.values()))

    def _forget_lengths(self, state: _State) -> None:
        """Between two tiles, forget how long the last one was, and if possible which it was."""
        groups = [group for group in state.groups if isinstance(self._at(group), Head)]
        heads = [self._at(group) for group in groups]
        unneeded = set.intersection(*(head.inner_lengths for head in heads))
        if all(head.mere_counters for head in heads):
            unneeded = set(state.launch)
            anything: dict[Linear, Linear] = {}  # counters that are equal stay equal
            for group, head in zip(groups, heads, strict=True):
                group.variables[head.gap] = ZERO
                for name, value in group.variables.items():
                    if name in head.mere_counters:
                        group.variables[name] = anything.setdefault(value, unknown())
        for length in state.launch:
            if length in unneeded and length in self.hints.in_operands:
                state.launch[length] = without_floor(state.launch[length])
            elif length in unneeded:
                state.launch[length] = _any_value(length)

    def _widened(self, state: _State, depth: int) -> _State:
        """If only constants have changed since an earlier round, let that change repeat at will.

        The result includes the earlier round's constants, and the present ones as its next case.
        """
        values = state.values()
        gaps = tuple(g.variables[self._at(g).gap] for g in self._deepest(state, depth))
        shape = self._control(state), gaps, tuple(value.terms for value in values)
        *outer, rounds = state.history
        if shape not in rounds:
            state.history = *outer, {**rounds, shape: [value.constant for value in values]}
            return state
        repeats, pairs = unknown(-1), zip(values, rounds[shape], strict=True)
        widened = [value.plus(repeats, value.constant - earlier) for value, earlier in pairs]
        return state.with_values(canonical(widened))

    def _control(self, state: _State) -> Hashable:
        """Return all of a state but its integers."""
        groups = tuple((group.threads, group.position, *group.variables) for group in state.groups)
        return groups, state.observed
