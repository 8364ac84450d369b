"""Checks a plan by abstract interpretation of the planner's model of the kernel.

It finds races between buffers that share bytes, reads of clobbered data, races across the back edge
of a ``while``, bulk writes with no proxy fence, and bad offsets. It imports only ``model.py``, so a
bug in the planner's graph, liveness, barriers or fences cannot hide itself.

It trusts the model: the accesses, kills and barrier sites that ``analysis/`` found, and
``Plan.may_overlap``. It never sees the IR, so it does not check ``rewrite/``. With symbolic sizes,
it checks alignment and bounds for the typical sizes only.
"""

from collections.abc import Collection, Hashable, Iterable
from itertools import combinations

from . import model
from .model import Body, Kernel, Loop, Ordering, Plan, Use

# What may be true of a buffer. They are strings, because an enum is much slower to hash.
_READ = "read since the last barrier"
_WRITTEN = "written since the last barrier"
_LANDED = "a copy into it has completed since the last barrier"
_READ_LAST_ITERATION = "read before an unguarded back edge, with no barrier since"
_WRITTEN_LAST_ITERATION = "written before an unguarded back edge, with no barrier since"
_IN_FLIGHT = "a copy into it is in flight"
_FILLED = "written since it was last killed"
_CLOBBERED = "filled, and then overwritten by a buffer that shares its bytes"
_UNFENCED = "used since the last barrier that has a proxy fence"

_SURVIVES_FENCED_BARRIER = (_FILLED, _CLOBBERED)
_SURVIVES_BARRIER = (_FILLED, _CLOBBERED, _UNFENCED)
_AFTER_BACK_EDGE = {
    _READ: _READ_LAST_ITERATION,
    _WRITTEN: _WRITTEN_LAST_ITERATION,
    _LANDED: _WRITTEN_LAST_ITERATION,
}

Facts = frozenset[tuple[str, int]]
"""Pairs of a fact and a buffer. Each pair holds on at least one path to the current point."""
Copies = frozenset[tuple[int, int]]
"""The buffers with a copy in flight, each with the number of commits since the copy began."""
State = tuple[Facts, Copies] | None
"""What may be true at one point, or None if no thread reaches it."""


def objections(kernel: Kernel, plan: Plan) -> list[str]:
    """Return a message for each fault in the plan, or an empty list if none is found."""
    overlapping = []
    for a, b in combinations(range(len(kernel.buffers)), 2):
        if plan.may_overlap(kernel.buffers, a, b):
            overlapping += [(a, b), (b, a)]
    sites = {barrier.site for barrier in plan.barriers}
    verifier = _Verifier(kernel, sites, overlapping, plan.fences)
    verifier.check_layout(plan)
    return verifier.verdict(kernel.body)


def unordered(ordering: Ordering, sites: Collection[Hashable]) -> list[str]:
    """Return a message for each pair of an ordering that barriers at ``sites`` fail to separate."""
    return _Verifier(ordering.kernel, {*sites}, ordering.pairs).verdict(ordering.body)


def _join(*states: State) -> State:
    """Return the state where paths meet, which is the union of those that are reached."""
    reached = [state for state in states if state]
    if len(reached) < 2:
        return reached[0] if reached else None
    facts, copies = zip(*reached, strict=True)
    return frozenset().union(*facts), frozenset().union(*copies)


class _Verifier:
    """Walks a kernel's body, tracking what may be true of each buffer.

    ``sites`` are where barriers are added, and ``fences`` are the barriers, added or not, that have
    a proxy fence. Each of ``pairs`` is an earlier and a later buffer that share bytes.
    """

    def __init__(
        self,
        kernel: Kernel,
        sites: set[Hashable],
        pairs: Iterable[tuple[int, int]],
        fences: Iterable[Hashable] = (),
    ) -> None:
        self.buffers, self.sites, self.fences = kernel.buffers, sites, set(fences)
        self.objections: set[str] = set()
        nodes = kernel.nodes
        if not self.sites <= {node.site for node in nodes if isinstance(node, model.BarrierSite)}:
            self.objections.add("a barrier stands where the whole block may not arrive")
        self.has_bulk_writes = any(isinstance(n, Use) and n.bulk for n in nodes)
        self.has_unguarded_loop = any(isinstance(n, Loop) and n.unguarded for n in nodes)
        self.max_commits = 1 + max(
            (n.in_flight for n in nodes if isinstance(n, model.Wait)), default=0
        )
        self.sharers: list[set[int]] = [set() for _ in self.buffers]
        for earlier, later in pairs:
            self.sharers[earlier].add(later)
        # The state at each loop's head and after the loop. The key is the loop's position,
        # because equal loops may appear in several places.
        self.loops: dict[tuple[int, ...], tuple[State, State]] = {}

    def verdict(self, body: Body) -> list[str]:
        """Check the body, and return all objections so far."""
        if any(self.sharers) or self.has_unguarded_loop:
            self.run(body, (frozenset(), frozenset()), {})
        return sorted(self.objections)

    def _object(self, text: str, *buffers: int) -> None:
        """Record an objection. Each ``{}`` in the text takes the name of one of ``buffers``."""
        self.objections.add(text.format(*(repr(self.buffers[i].name) for i in buffers)))

    def check_layout(self, plan: Plan) -> None:
        """Check alignment and bounds, and that no pinned buffer or pair of groups overlaps."""
        for i, (buffer, offset) in enumerate(zip(self.buffers, plan.offsets, strict=True)):
            if offset % buffer.alignment:
                self._object("{} is misaligned", i)
            if offset < 0 or offset + buffer.size > plan.size:
                self._object("{} lies outside the pool", i)
            for j in self.sharers[i]:
                if buffer.pinned or buffer.group != self.buffers[j].group:
                    self._object("{} must be kept apart from {}", i, j)

    def run(
        self, body: Body, state: State, jumps: dict[str, State], at: tuple[int, ...] = ()
    ) -> State:
        """Return the state after ``body``, which is at position ``at`` in the kernel.

        The states that leave by a break, a continue or a return are joined into ``jumps``.
        """
        for position, node in enumerate(body):
            if state is None:
                break
            facts, copies = state
            match node:
                case Use():
                    state = self._access(node, facts, copies)
                case model.BarrierSite() if node.site not in self.sites:
                    pass
                case model.Barrier() | model.BarrierSite():
                    is_fenced = node.site in self.fences
                    kept = _SURVIVES_FENCED_BARRIER if is_fenced else _SURVIVES_BARRIER
                    state = frozenset((fact, b) for fact, b in facts if fact in kept), copies
                case model.Kill(buffer):
                    state = facts - {(_FILLED, buffer), (_CLOBBERED, buffer)}, copies
                case model.Commit():
                    state = facts, frozenset((b, min(n + 1, self.max_commits)) for b, n in copies)
                case model.Wait(in_flight):
                    state = self._wait(in_flight, facts, copies)
                case model.Exit(kind, everyone):
                    jumps[kind] = _join(jumps.get(kind), state)
                    state = None if everyone else state
                case model.Branch(then, otherwise, uniform):
                    first = self.run(then, state, jumps, (*at, position, 0))
                    before = state if uniform else _join(state, first)
                    second = self.run(otherwise, before, jumps, (*at, position, 1))
                    state = _join(first, second) if uniform else _join(before, second)
                case Loop():
                    state = self._loop(node, state, (*at, position))
        return state

    def _loop(self, loop: Loop, entry: State, at: tuple[int, ...]) -> State:
        """Run a loop until the state at its head stops growing, and return the state after it."""
        settled, after = self.loops.get(at, (None, None))
        head = _join(settled, entry)
        while head and head != settled:
            settled = head
            jumps: dict[str, State] = {}
            tested = self._access(loop.test, *head)
            end = _join(self.run(loop.body, tested, jumps, at), jumps.get("continue"))
            ends_at_test = loop.may_skip or loop.test != Use()
            after = _join(tested if ends_at_test else end, jumps.get("break"))
            if end and loop.unguarded:
                facts, copies = end
                crossed = {(_AFTER_BACK_EDGE[f], b) for f, b in facts if f in _AFTER_BACK_EDGE}
                end = facts | crossed, copies
            head = _join(head, end)
        self.loops[at] = settled, after
        return after

    def _wait(self, in_flight: int, facts: Facts, copies: Copies) -> State:
        """Return the state after a wait that leaves the latest ``in_flight`` groups running."""
        landed = {(b, commits) for b, commits in copies if commits > in_flight}
        new = {(_LANDED, b) for b, _ in landed}
        if self.has_bulk_writes:
            # A copy may write until it lands, so a fence before this wait does not cover it.
            new |= {(_UNFENCED, b) for b, _ in landed}
        return facts | new, copies - landed

    def _access(self, access: Use, facts: Facts, copies: Copies) -> State:
        """Check one statement against the facts, and return the state after it."""
        writes = access.writes | access.copies
        touched = access.reads | writes
        new = {(_READ, b) for b in access.reads}
        for b in touched:
            was_read = (_READ_LAST_ITERATION, b) in facts
            if (_WRITTEN_LAST_ITERATION, b) in facts or (b in writes and was_read):
                self._object("{} races with itself across the back edge of a while loop", b)
            if b in access.reads and (_CLOBBERED, b) in facts:
                self._object("{} is read after another buffer has overwritten it", b)
            if b in writes:
                new |= {(_WRITTEN, b), (_FILLED, b)}
            if self.has_bulk_writes:
                new.add((_UNFENCED, b))
        # Loop over the facts and not over a buffer's sharers, of which there may be hundreds.
        for fact, other in (*facts, *((_IN_FLIGHT, b) for b, _ in copies), *new):
            for b in touched & self.sharers[other]:
                if fact == _IN_FLIGHT:
                    self._object("{} is used while a copy into {} is in flight", b, other)
                elif fact in (_READ, _WRITTEN, _LANDED):
                    self._object("no barrier separates {} from {}", other, b)
                elif fact == _FILLED and b in writes:
                    new.add((_CLOBBERED, other))
                elif fact == _UNFENCED and b in access.bulk:
                    self._object("a bulk copy into {} lacks its proxy fence after {}", b, other)
        return facts | new, copies | {(b, 0) for b in access.copies}
