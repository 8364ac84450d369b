"""Tightens the waits of TVM's software pipelines, where they leave a needed copy in flight.

TVM counts the groups of each asynchronous stage as if it had committed them all to a queue of their
own, in the order of the source. The device has one queue. So this follows the groups as they are
really committed, iteration by iteration, and knows each copy by the span of bytes that it fills.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Stmt

from ..analysis.hazards.finder import accesses_in
from ..analysis.hazards.regions import MAX_POINTS, Region, Regions, values_for
from ..analysis.indices import IndexExpr
from ..analysis.outline import Block, IfStatement, LoopStatement, MemoryEffect, Statement
from ..ir import tree
from ..ir.tree import Path
from ..planner import model
from .repairs import Repair, Repaired

_COUNT = "async_wait_inflight_count"
_EVERYTHING = 0, 1 << 62
_MAX_AGE = 32
"""Older groups count as this old, so that following a loop comes to an end."""
_MAX_PERIOD = 64


class _Copy(NamedTuple):
    """A copy in flight into the bytes from ``start`` up to ``end``, with the commits since.

    ``wait`` is the latest wait that left it in flight, and ``age_at_wait`` its age there.
    """

    buffer: int
    start: int
    end: int
    age: int = 0
    wait: Path | None = None
    age_at_wait: int = 0


_InFlight = frozenset[_Copy]


def with_constant_waits(kernel: Stmt, regions: Regions) -> Repaired | None:
    """Return the kernel with the least count of each wait whose count varies, or None if none does.

    TVM makes such waits where a pipeline may be short, but PTX takes only a constant.
    """

    def constant(wait: Stmt) -> list[Stmt]:
        assert isinstance(wait, tirx.AttrStmt)
        return _tightened(max(regions.ranges.bounds(wait.value)[0], 0), wait)

    edits = [(path, constant) for path in regions.outline.variable_waits]
    return Repaired(tree.edited(kernel, edits), ()) if edits else None


def with_tighter_waits(kernel: Stmt, regions: Regions) -> Repaired | None:
    """Return the kernel with a wait before each use of a copy's bytes, or None if it has those."""
    if not regions.outline.has_scheduled_copies:
        return None
    queue = _Queue(regions)
    queue.block(regions.outline.body, frozenset())
    edits = [(path, partial(_tightened, count)) for path, count in queue.tightened.items()]
    edits += [(path, partial(_after_a_wait, age)) for path, age in queue.added.items()]
    description = "TVM's pipeline would use it with a copy still in flight, so it now waits"
    repairs = [
        Repair(buffer, description, tree.location(tree.at(kernel, path)))
        for buffer, path in queue.causes.items()
    ]
    return Repaired(tree.edited(kernel, edits), repairs) if edits else None


def with_complete_waits(kernel: Stmt) -> Stmt:
    """Return the kernel with no wait of TVM's that leaves a copy in flight."""

    def complete(attr: tirx.AttrStmt) -> Stmt:
        return _tightened(0, attr)[0] if attr.attr_key == _COUNT else attr

    return tree.mapped(kernel, (tirx.AttrStmt, complete))


def _tightened(count: int, wait: Stmt) -> list[Stmt]:
    assert isinstance(wait, tirx.AttrStmt)
    return [tirx.AttrStmt(wait.node, wait.attr_key, count, wait.body, wait.span)]


def _after_a_wait(age: int, stmt: Stmt) -> list[Stmt]:
    """Put a wait for the copies of some age before a statement. Those of age 0 need a commit."""
    nothing = tirx.Evaluate(0)
    count = tirx.AttrStmt(0, _COUNT, max(age - 1, 0), nothing)
    commit = [] if age else [tirx.AttrStmt(0, "async_commit_queue_scope", 0, nothing)]
    return [*commit, tirx.AttrStmt(0, "async_wait_queue_scope", 0, count), stmt]


class _Queue:
    """Follows the copies in flight through a kernel, and notes the waits that must change."""

    def __init__(self, regions: Regions) -> None:
        self.regions, self.tightened, self.added = regions, dict[Path, int](), dict[Path, int]()
        self.causes: dict[int, Path] = {}
        """For each buffer, the first statement that used it too early."""
        self.copied = frozenset().union(*(item.copies for item in regions.outline.body.items))
        self.counters: dict[IndexExpr, int] = {}
        """The value of the counter of each enclosing loop, within its period."""
        self._spans: dict[tuple[object, ...], tuple[int, int]] = {}

    def block(self, block: Block, copies: _InFlight) -> _InFlight:
        """Return the copies in flight after a block, given those before it."""
        for item in block.items:
            if isinstance(item.event, model.Commit):
                copies = frozenset(c._replace(age=min(c.age + 1, _MAX_AGE)) for c in copies)
            elif isinstance(item.event, model.Wait):
                copies = self._wait(item.path, item.event.in_flight, copies)
            elif not _has_events(item):
                copies = self._statement(item, copies)
            elif isinstance(item, LoopStatement):
                copies = self._loop(item, copies)
            elif isinstance(item, IfStatement):
                # TVM predicates a stage by whether its iteration exists. If it does not, the loop
                # does not run, and the epilogue's bytes are unknown, so its waits must take all.
                copies = frozenset().union(*(self.block(arm, copies) for arm in item.blocks))
        return copies

    def _wait(self, path: Path, count: int, copies: _InFlight) -> _InFlight:
        left = [copy for copy in copies if copy.age <= self.tightened.get(path, count)]
        if path not in self.regions.outline.scheduled_waits:
            return frozenset(left)
        return frozenset(c._replace(wait=path, age_at_wait=c.age) if c.age else c for c in left)

    def _statement(self, item: Statement, copies: _InFlight) -> _InFlight:
        """Wait for the copies whose bytes a statement uses, and add those that it starts."""
        started = set()
        for effect in self._effects(item):
            is_copy = effect.kind == "copy"
            # The copies of one group are the parts of one tile, whose spans may interleave.
            rivals = [c for c in copies if c.buffer == effect.buffer and (c.age or not is_copy)]
            start, end = self._span(effect) if rivals or is_copy else _EVERYTHING
            for copy in sorted(rivals, key=lambda each: each.age):
                if copy in copies and copy.start < end and start < copy.end:
                    self._complete(copy, item.path, is_known=(start, end) != _EVERYTHING)
                    copies = frozenset(other for other in copies if other.age < copy.age)
            if is_copy:
                started.add(_Copy(effect.buffer, start, end))
        return copies | started

    def _complete(self, copy: _Copy, user: Path, is_known: bool) -> None:
        """Make a copy complete before the statement at ``user``."""
        self.causes.setdefault(copy.buffer, user)
        if copy.wait is None:
            age = copy.age if is_known else min(copy.age, 1)
            self.added[user] = min(age, self.added.get(user, age))
        else:
            count = copy.age_at_wait - 1 if is_known else 0
            self.tightened[copy.wait] = min(count, self.tightened.get(copy.wait, count))

    def _loop(self, loop: LoopStatement, copies: _InFlight) -> _InFlight:
        """Follow a loop until it ends, or its states repeat."""
        counter, values, period = self._iterations(loop)
        states: list[_InFlight] = []
        while values is None or len(states) < len(values):
            if len(states) >= period and states[-period] == copies:
                if values is None:
                    break
                copies = states[-period + (len(values) - len(states)) % period]
                break
            if counter is not None:
                self.counters[counter] = len(states) % period
            states.append(copies)
            copies = self.block(loop.blocks[0], copies)
        if counter is not None:
            self.counters.pop(counter, None)
        return copies.union(*states) if values is None else copies

    def _iterations(self, loop: LoopStatement) -> tuple[IndexExpr | None, range | None, int]:
        """Return a loop's counter, its values, and the period after which its accesses repeat."""
        if loop.variable is None:
            return None, None, 1
        variable = self.regions.indices.of(loop.variable)
        regions = [*map(self.regions.of, self._effects(loop))]
        counter = (
            variable if variable.values is not None else self.regions.periods.counter(variable)
        )
        own = [self.regions.periods.of(r.start)[1] for r in regions if r.start]
        trends = [each[counter] for each in own if counter in each]
        if counter.values is None and any(trend and trend.step for trend in trends):
            return None, None, 1
        period = len(values_for(counter, trends))
        return (
            (counter, variable.values, period)
            if 0 < period <= _MAX_PERIOD
            else (None, variable.values, 1)
        )

    def _effects(self, item: Statement) -> Iterator[MemoryEffect]:
        return (each.effect for each in accesses_in([item]) if each.effect.buffer in self.copied)

    def _span(self, effect: MemoryEffect) -> tuple[int, int]:
        """Return the first byte of an access in the current iteration, and the end of its last."""
        region = self.regions.of(effect)
        if region.start is None:
            return _EVERYTHING
        fixed = {v: turn for v, turn in self.counters.items() if v in region.start.variables}
        if (name := (region, *fixed.items())) not in self._spans:
            predicates = tuple(
                g for g in region.predicates if g.variables.isdisjoint(self.counters)
            )
            region = replace(region, predicates=predicates)
            axes = {v: v.values for v in region.variables}
            axes |= {v: (v.values or range(_MAX_PERIOD))[at : at + 1] for v, at in fixed.items()}
            self._spans[name] = self._evaluated(region, axes)
        return self._spans[name]

    def _evaluated(self, region: Region, axes: Mapping[IndexExpr, range | None]) -> tuple[int, int]:
        known = {variable: values for variable, values in axes.items() if values is not None}
        if len(known) < len(axes) or self.regions.count(known) > MAX_POINTS:
            return _EVERYTHING
        points = self.regions.points(region, known)
        starts = points.flat(points.starts)
        return (int(starts.min()), int(starts.max()) + region.width) if len(starts) else (0, 0)


def _has_events(item: Statement) -> bool:
    """Return whether a statement has a commit or a wait inside it."""
    inner = (each.event for block in item.blocks for each in block.walk())
    return any(isinstance(event, model.Commit | model.Wait) for event in inner)
