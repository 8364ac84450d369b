"""Cuts a kernel down to some events and what decides them, as a flat list of instructions.

    for k in range(n):              0 Assign(k, 0)      3 Branch(k < n, to 7)
        acc[0] += ring[k % 2]       1 Assign(gap, n-k)  4 Event(wait, k % 2)
        wait(bar[k % 2])            2 Head              5 Assign(k, k + 1), 6 Branch(False, to 1)

A statement that cannot affect an event is left out, whatever it depends on.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ....errors import Unprovable
from ....ir import tree
from ....ir.tree import Path, key
from ....planner import model
from .evaluation import COMPARISONS
from .terms import Apply, Launch, Term, Translator, Variable, leaves


class Event(NamedTuple):
    """Tells the observer ``what`` happens, with exact ``operands`` and bounds on ``addresses``."""

    what: Any
    operands: tuple[Term, ...] = ()
    addresses: tuple[Term, ...] = ()
    predicate: Term = 1


class Assign(NamedTuple):
    """Sets a variable. A ``value`` of None makes it unknown."""

    variable: Variable
    value: Term


@dataclass
class Branch:
    """Goes to the instruction ``otherwise`` unless ``condition`` holds."""

    condition: Term
    otherwise: int = -1
    ends_a_loop: bool = False


@dataclass
class Head:
    """The start of an iteration of a loop that is proved by induction.

    ``gap`` holds the distance to the loop's end, and ``depth`` counts such loops around it. If it
    has some inside it, ``inner_lengths`` are the values that only they depend on, and
    ``mere_counters`` are the variables in its test, provided that no stage or phase follows from
    them, and that the body does not compare them with the loop's end.
    """

    depth: int
    gap: Variable
    inner_lengths: set[Launch] = field(default_factory=set)
    mere_counters: set[Variable] = field(default_factory=set)


class Barrier(NamedTuple):
    """A barrier of the whole block."""

    path: Path


Instruction = Event | Assign | Branch | Head | Barrier


class Program:
    """The instructions that decide ``events``, which are given by the path of their statement.

    ``loop_variables`` are those that count or end a loop's iterations. In a program that
    ``is_unrolled``, no loop is proved by induction, so each must end after a known number of them.
    """

    def __init__(
        self,
        kernel: Stmt,
        translator: Translator,
        events: Mapping[Path, Sequence[Event | Assign]],
        is_unrolled: bool = False,
    ) -> None:
        self.is_unrolled = is_unrolled
        self.translator, self.events = translator, events
        items = list(translator.outline.body.walk())
        self.barriers = {item.path for item in items if item.event == model.Barrier()}
        self.jumps = {item.path: item.jump for item in items if item.jump}
        self.statements = dict(tree.walk(kernel))
        self.assignments: dict[Path, Assign] = {}
        self.kept = self._slice()
        self.code: list[Instruction] = []
        self.loop_variables: set[Variable] = set()
        self._pending_jumps: list[tuple[str, Branch]] = []
        self._emit((), 0)
        for _, branch in self._pending_jumps:
            branch.otherwise = len(self.code)

    def _slice(self) -> set[Path]:
        """Return the paths of the events, of all that they depend on, and of what holds those."""
        writers: dict[Hashable, dict[Path, Expr]] = {}
        for path, stmt in self.statements.items():
            if isinstance(stmt, tirx.Bind | tirx.BufferStore):
                var = stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer
                writers.setdefault(key(var), {})[path] = stmt.value
        kept: set[Path] = set()
        pending = list(self.events)
        while pending:
            if (path := pending.pop()) not in kept:
                kept.add(path)
                for term in self._needs(path):
                    for variable in leaves(term, Variable):
                        for writer, value in writers.pop(variable.name, {}).items():
                            self.assignments[writer] = Assign(variable, self.translator.of(value))
                            kept.discard(writer)
                            pending.append(writer)
                pending.append(path[:-1])
            if not pending:
                pending = [at for at in self.jumps if at not in kept and self._may_skip(at, kept)]
        return kept

    def _needs(self, path: Path) -> Iterator[Term]:
        """Yield the terms that a kept statement evaluates."""
        stmt, of = self.statements[path], self.translator.of
        for instruction in self._simple(path):
            yield from terms_of(instruction)
        if isinstance(stmt, tirx.IfThenElse):
            yield of(stmt.condition)
        elif isinstance(stmt, tirx.For | tirx.While):
            yield from map(of, tree.loop_header(stmt))

    def _simple(self, path: Path) -> list[Event | Assign]:
        """Return the events of a statement, and then its assignment if that is needed."""
        assignment = [self.assignments[path]] if path in self.assignments else []
        return [*self.events.get(path, ()), *assignment]

    def _may_skip(self, jump: Path, kept: set[Path]) -> bool:
        """Return whether a jump may skip a statement that is kept."""
        outer = (jump[:length] for length in range(len(jump)))
        loops = [at for at in outer if isinstance(self.statements[at], tirx.For | tirx.While)]
        if self.jumps[jump] != "return":
            return loops[-1] in kept
        return jump < max(kept) or not kept.isdisjoint(loops)

    def _emit(self, path: Path, depth: int) -> None:
        stmt = self.statements[path]
        if path in self.barriers:
            self.code.append(Barrier(path))
        if path not in self.kept and not isinstance(stmt, tirx.SeqStmt | tirx.AttrStmt):
            return
        if path in self.events and isinstance(stmt, tirx.For | tirx.While):
            raise Unprovable("a loop's header reads the ring", "ring-read-in-header")
        for instruction in self._simple(path):
            if isinstance(instruction, Event) and instruction.predicate != 1:
                self.code.append(Branch(instruction.predicate, len(self.code) + 2))
            self.code.append(instruction)
        if path in self.jumps:
            self._pending_jumps.append((self.jumps[path], self._branch(0)))
        elif isinstance(stmt, tirx.IfThenElse):
            to_else = self._branch(self.translator.of(stmt.condition))
            self._emit((*path, 0), depth)
            to_end = self._branch(0)
            to_else.otherwise = len(self.code)
            if stmt.else_case is not None:
                self._emit((*path, 1), depth)
            to_end.otherwise = len(self.code)
        elif isinstance(stmt, tirx.For | tirx.While):
            self._loop(stmt, path, depth)
        else:
            for position in range(len(tree.children(stmt))):
                self._emit((*path, position), depth)

    def _branch(self, condition: Term) -> Branch:
        self.code.append(branch := Branch(condition))
        return branch

    def _loop(self, loop: tirx.For | tirx.While, path: Path, depth: int) -> None:
        of, gap = self.translator.of, Variable(("gap", path))
        if isinstance(loop, tirx.For):
            dtype = str(loop.loop_var.ty.dtype)
            counter, first = Variable(key(loop.loop_var), dtype), of(loop.min)
            self.code.append(Assign(counter, first))
            end = Apply(tirx.Add, (first, of(loop.extent)), dtype)
            test: Term = Apply(tirx.LT, (counter, end), "bool")
            self.loop_variables.add(counter)
        else:
            test = of(loop.condition)
        start, head = len(self.code), None
        if not self.is_unrolled and self._needs_induction(path):
            breaks = (at for at, jump in self.jumps.items() if jump == "break")
            ends_by_test = not any(tree.is_within(at, path) for at in breaks)
            self.code += (
                Assign(gap, _gap(test) if ends_by_test else 0),
                (head := Head(depth + 1, gap)),
            )
            self.loop_variables |= {gap, *leaves(test, Variable)}
        leave, outer_jumps, self._pending_jumps = self._branch(test), self._pending_jumps, []
        body, leave.ends_a_loop = len(self.code), True
        self._emit((*path, 0), depth + 1 if head else depth)
        if head and any(isinstance(each, Head) for each in self.code[body:]):
            self._describe_outer_loop(head, test, self.code[body:])
        targets = {"continue": len(self.code)}
        if isinstance(loop, tirx.For):
            step = 1 if loop.step is None else of(loop.step)
            # A step of 1 cannot wrap, as the counter is below the loop's end.
            following = Apply(tirx.Add, (counter, step), "int64" if step == 1 else dtype)
            self.code.append(Assign(counter, following))
        self.code.append(Branch(0, start))
        targets["break"] = leave.otherwise = len(self.code)
        # What is dead after the loop is forgotten, so that states which differ only in it are one.
        self.code.append(Assign(gap, None))
        if isinstance(loop, tirx.For):
            self.code.append(Assign(counter, None))
        for kind, branch in self._pending_jumps:
            if kind in targets:
                branch.otherwise = targets[kind]
            else:
                outer_jumps.append((kind, branch))
        self._pending_jumps = outer_jumps

    def _describe_outer_loop(self, head: Head, test: Term, body: Sequence[Instruction]) -> None:
        """Record in the head of a loop over tiles what its body depends on."""
        own, ends = leaves(test, Variable), leaves(test, Launch)
        head.mere_counters = own
        for instruction in body:
            is_control = isinstance(instruction, Branch) or (
                isinstance(instruction, Assign) and instruction.variable in self.loop_variables
            )
            for term in terms_of(instruction):
                lengths = leaves(term, Launch)
                head.inner_lengths |= lengths - ends
                if own & leaves(term, Variable) and (not is_control or lengths & ends):
                    head.mere_counters = set()

    def _needs_induction(self, path: Path) -> bool:
        """Return whether a loop's length, or that of a kept loop in it, is not a constant."""
        inside = (self.statements[at] for at in self.kept if tree.is_within(at, path))
        return any(
            isinstance(loop, tirx.While)
            or not all(isinstance(bound, tirx.IntImm) for bound in tree.loop_header(loop))
            for loop in inside
            if isinstance(loop, tirx.For | tirx.While)
        )


def terms_of(instruction: Instruction) -> tuple[Term, ...]:
    """Return the terms that an instruction evaluates."""
    if isinstance(instruction, Event):
        return *instruction.operands, *instruction.addresses, instruction.predicate
    if isinstance(instruction, Assign):
        return (instruction.value,)
    return (instruction.condition,) if isinstance(instruction, Branch) else ()


def _gap(test: Term) -> Term:
    """Return the difference of the two sides of a loop's test, or 0 if it is not a comparison."""
    if isinstance(test, Apply) and test.op in COMPARISONS:
        return Apply(tirx.Sub, test.args)
    return 0
