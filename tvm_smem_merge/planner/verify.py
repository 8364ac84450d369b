"""Checks a plan by running the kernel's tree on sets of facts.

It shares the model with the planner and nothing else: no graph, no liveness, no interference.
"""

from collections.abc import Collection, Hashable, Iterable
from itertools import combinations

from . import model, proxies
from .model import Body, Kernel, Loop, Ordering, Plan, Use

Facts = frozenset[tuple[str, int]]
"""What may be true of each buffer, on some path to here."""
Copies = frozenset[tuple[int, int]]
"""Buffers with a copy in flight, each with the number of commits since."""
State = tuple[Facts, Copies] | None
"""``None`` where no thread arrives."""

_SURVIVES_BARRIER = ("filled", "spoilt")
_AFTER_BACK_EDGE = {
    "read": "read last iteration",
    "written": "written last iteration",
    "landed": "written last iteration",
}


def objections(kernel: Kernel, plan: Plan) -> list[str]:
    """Return all that is wrong with the plan; nothing, if it is sound."""
    everyone = combinations(range(len(kernel.buffers)), 2)
    pairs = [pair for pair in everyone if plan.may_overlap(kernel.buffers, *pair)]
    sites = {barrier.site for barrier in plan.barriers}
    verifier = _Verifier(kernel, sites, [*pairs, *(pair[::-1] for pair in pairs)])
    verifier.check_layout(plan)
    needed = proxies.ordering(kernel, plan)
    is_unfenced = bool(needed and unordered(needed, plan.fences))
    return verifier.verdict(kernel.body) + ["a bulk copy lacks its proxy fence"] * is_unfenced


def unordered(ordering: Ordering, sites: Collection[Hashable]) -> list[str]:
    """Return all that synchronising at ``sites`` leaves out of order."""
    return _Verifier(ordering.kernel, {*sites}, ordering.pairs).verdict(ordering.body)


def _join(*states: State) -> State:
    reached = [state for state in states if state]
    if len(reached) < 2:
        return reached[0] if reached else None
    facts, copies = zip(*reached, strict=True)
    return frozenset().union(*facts), frozenset().union(*copies)


class _Verifier:
    def __init__(
        self, kernel: Kernel, sites: set[Hashable], pairs: Iterable[tuple[int, int]]
    ) -> None:
        self.buffers, self.sites = kernel.buffers, sites
        self.found: set[str] = set()
        nodes = kernel.nodes
        if not self.sites <= {node.site for node in nodes if isinstance(node, model.BarrierSite)}:
            self.found.add("a barrier stands where the whole block may not arrive")
        self.has_unguarded_loop = any(isinstance(n, Loop) and n.unguarded for n in nodes)
        self.max_commits = 1 + max(
            (n.in_flight for n in nodes if isinstance(n, model.Wait)), default=0
        )
        self.sharers: list[set[int]] = [set() for _ in self.buffers]
        for earlier, later in pairs:
            self.sharers[earlier].add(later)
        # By position, since equal loops may stand in several places: the state before and after.
        self.loops: dict[tuple[int, ...], tuple[State, State]] = {}

    def verdict(self, body: Body) -> list[str]:
        if any(self.sharers) or self.has_unguarded_loop:
            self.run(body, (frozenset(), frozenset()), {})
        return sorted(self.found)

    def _object(self, text: str, *buffers: int) -> None:
        self.found.add(text.format(*(repr(self.buffers[i].name) for i in buffers)))

    def check_layout(self, plan: Plan) -> None:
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
        """Return the state after ``body``, and add those that leave by a jump to ``jumps``."""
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
                    state = frozenset(f for f in facts if f[0] in _SURVIVES_BARRIER), copies
                case model.Kill(buffer):
                    state = facts - {("filled", buffer), ("spoilt", buffer)}, copies
                case model.Commit():
                    state = facts, frozenset((b, min(n + 1, self.max_commits)) for b, n in copies)
                case model.Wait(in_flight):
                    landed = {(b, n) for b, n in copies if n > in_flight}
                    state = facts | {("landed", b) for b, _ in landed}, copies - landed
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
                crossed = {(_AFTER_BACK_EDGE[f], b) for f, b in end[0] if f in _AFTER_BACK_EDGE}
                end = end[0] | crossed, end[1]
            head = _join(head, end)
        self.loops[at] = settled, after
        return after

    def _access(self, access: Use, facts: Facts, copies: Copies) -> State:
        writes = access.writes | access.copies
        touched = access.reads | writes
        new = {("read", b) for b in access.reads}
        for b in touched:
            was_read = ("read last iteration", b) in facts
            if ("written last iteration", b) in facts or (b in writes and was_read):
                self._object("{} races with itself across the back edge of a while loop", b)
            if b in access.reads and ("spoilt", b) in facts:
                self._object("{} is read after another buffer has overwritten it", b)
            if b in writes:
                new |= {("written", b), ("filled", b)}
        # Sharers are looked up from the facts, as there may be hundreds of them.
        for fact, other in (*facts, *(("in flight", b) for b, _ in copies), *new):
            for b in touched & self.sharers[other]:
                if fact == "in flight":
                    self._object("{} is used while a copy into {} is in flight", b, other)
                elif fact in ("read", "written", "landed"):
                    self._object("no barrier separates {} from {}", other, b)
                elif fact == "filled" and b in writes:
                    new.add(("spoilt", other))
        return facts | new, copies | {(b, 0) for b in access.copies}
