"""Checks a plan by abstract interpretation of the planner's model of the kernel.

It finds races between buffers that share bytes, hazards that no barrier orders, reads of clobbered
data, bulk writes with no proxy fence, and bad offsets. It imports only ``model.py``, so a bug in
the planner's graph, liveness, barriers or fences cannot hide itself.

It covers every path, but trusts the model: the accesses, hazards, kills and barrier sites that
``analysis/`` found. ``verify/`` trusts none of those, and checks the kernel that is emitted.
"""

from collections.abc import Hashable, Iterable
from itertools import combinations

from . import model
from .model import Body, Kernel, Loop, Plan, Use

# What may be true of a buffer. They are strings, because an enum is much slower to hash.
_READ = "read since the last barrier"
_WRITTEN = "written since the last barrier"
_LANDED = "a copy into it has completed since the last barrier"
_IN_FLIGHT = "a copy into it is in flight"
_FILLED = "written since it was last killed"
_CLOBBERED = "filled, and then overwritten by a buffer that shares its bytes"
_UNFENCED = "used since the last barrier that has a proxy fence"

_SURVIVES_FENCED_BARRIER = (_FILLED, _CLOBBERED)
_SURVIVES_BARRIER = (_FILLED, _CLOBBERED, _UNFENCED)

Facts = frozenset[tuple[str, int]]
"""Pairs of a fact and a buffer. Each pair holds on at least one path to the current point."""
Copies = frozenset[tuple[int, int]]
"""The buffers with a copy in flight, each with the number of commits since the copy began."""
Uses = frozenset[tuple[int, int, int]]
"""The uses since the last barrier that start a hazard. Each is its number, the depth of the
outermost loop whose back edge it has crossed, and how often it has: 0, 1, or 2 for more."""
State = tuple[Facts, Copies, Uses] | None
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


def _join(*states: State) -> State:
    """Return the state where paths meet, which is the union of those that are reached."""
    reached = [state for state in states if state]
    if len(reached) < 2:
        return reached[0] if reached else None
    facts, copies, uses = (frozenset().union(*sets) for sets in zip(*reached, strict=True))
    return facts, copies, uses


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
        self.hazards: dict[int, list[model.Hazard]] = {}
        self.starts_a_hazard = 0
        for hazard in kernel.hazards:
            self.hazards.setdefault(hazard.later, []).append(hazard)
            self.starts_a_hazard |= hazard.earlier
        self.depth = 0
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
        if any(self.sharers) or self.hazards:
            self.run(body, (frozenset(), frozenset(), frozenset()), {})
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
            facts, copies, uses = state
            match node:
                case Use():
                    state = self._access(node, *state)
                case model.BarrierSite() if node.site not in self.sites:
                    pass
                case model.Barrier() | model.BarrierSite():
                    is_fenced = node.site in self.fences
                    kept = _SURVIVES_FENCED_BARRIER if is_fenced else _SURVIVES_BARRIER
                    state = (
                        frozenset(each for each in facts if each[0] in kept),
                        copies,
                        frozenset(),
                    )
                case model.Kill(buffer):
                    state = facts - {(_FILLED, buffer), (_CLOBBERED, buffer)}, copies, uses
                case model.Commit():
                    aged = frozenset((b, min(n + 1, self.max_commits)) for b, n in copies)
                    state = facts, aged, uses
                case model.Wait(in_flight):
                    state = self._wait(in_flight, *state)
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
            self.depth += 1
            end = _join(self.run(loop.body, tested, jumps, at), jumps.get("continue"))
            self.depth -= 1
            ends_at_test = loop.may_skip or loop.test != Use()
            after = _join(tested if ends_at_test else end, jumps.get("break"))
            if end and end[2]:
                end = end[0], end[1], self._past_back_edge(loop, end[2])
            head = _join(head, end)
        self.loops[at] = settled, after
        return after

    def _past_back_edge(self, loop: Loop, uses: Uses) -> Uses:
        """Return the uses since the last barrier, once a loop has gone on to its next iteration."""
        inside = {node.number for node in model.walk((loop,)) if isinstance(node, Use)}
        moved = set()
        for number, depth, distance in uses:
            if number not in inside or (distance and depth < self.depth):
                moved.add((number, depth, distance))
            else:
                moved.add((number, self.depth, 2 if distance and depth == self.depth else 1))
        return frozenset(moved)

    def _wait(self, in_flight: int, facts: Facts, copies: Copies, uses: Uses) -> State:
        """Return the state after a wait that leaves the latest ``in_flight`` groups running."""
        landed = {(b, commits) for b, commits in copies if commits > in_flight}
        new = {(_LANDED, b) for b, _ in landed}
        if self.has_bulk_writes:
            # A copy may write until it lands, so a fence before this wait does not cover it.
            new |= {(_UNFENCED, b) for b, _ in landed}
        return facts | new, copies - landed, uses

    def _access(self, access: Use, facts: Facts, copies: Copies, uses: Uses) -> State:
        """Check one statement against the facts, and return the state after it."""
        for hazard in self.hazards.get(access.number, ()):
            for number, depth, distance in uses:
                carried = (depth, distance) == (hazard.depth, hazard.distance)
                within = not hazard.distance and (not distance or depth >= hazard.depth)
                if hazard.earlier >> number & 1 and (carried or within):
                    self._object("no barrier orders two accesses to {}", hazard.buffer)
        if self.starts_a_hazard >> access.number & 1:
            uses |= {(access.number, 0, 0)}
        writes = access.writes | access.copies
        touched = access.reads | writes
        new = {(_READ, b) for b in access.reads}
        for b in touched:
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
        return facts | new, copies | {(b, 0) for b in access.copies}, uses
