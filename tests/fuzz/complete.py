"""Makes a program right unmerged, by adding only what each buffer needs for itself."""

import copy
from typing import NamedTuple

from .program import THREADS, Act, Nest, Use, uses
from .reference import Reference


def completed(program, data):
    program = copy.deepcopy(program)
    # TVM trims a buffer to what is touched directly, which views and pointers would overrun.
    indirect = dict.fromkeys(
        u.buffer for u in uses(program) if u.verb in ("view", "pointer", "atomic") or u.predicate
    )
    whole = {u.buffer for u in program if getattr(u, "verb", "") == "write" and u.row == "all"}
    lacking = [buffer for buffer in indirect if buffer not in whole]
    # Initial values change the paths taken, so look again after adding them.
    while lacking := lacking or Reference(program, data).unwritten:
        program, lacking = [Use("write", buffer, "all") for buffer in lacking] + program, []
    synchroniser = _Synchroniser()
    while synchroniser.changed:
        synchroniser.changed = False
        synchroniser.run(program, _State(), [])
    return program


class _State(NamedTuple):
    """Accesses since the last barrier, and copies in flight with the commits since each."""

    accesses: frozenset = frozenset()
    copies: frozenset = frozenset()

    def __or__(self, other):
        return _State(self.accesses | other.accesses, self.copies | other.copies)


def _access(use):
    if use.verb in ("fill", "atomic"):
        return use.buffer, True, "many"
    is_spread = use.buffer.width < THREADS and not use.writes
    # The atomic behind a pointer is a write, as far as other threads can tell.
    return use.buffer, use.writes or use.verb == "pointer", "spread" if is_spread else use.order


class _Synchroniser:
    changed = True

    def run(self, block, state, jumps):
        position = 0
        while position < len(block):
            node = block[position]
            if isinstance(node, Nest) and node.together:
                state = self.nest(node, state, jumps)
            elif isinstance(node, Act):
                state = self.act(node, state, jumps)
            elif missing := self.missing(uses([node]), state):
                block.insert(position, missing)
                self.changed = True
                continue
            else:
                for use in uses([node]):
                    state = self.use(use, state)
            position += 1
        return state

    def missing(self, wanted, state):
        for buffer, writes, order in map(_access, wanted):
            if ages := [age for target, _, age in state.copies if target == buffer]:
                return Act("wait", min(ages))
            others = (w for b, w, o in state.accesses if b == buffer and not o == order != "many")
            if any(w or writes for w in others):
                return Act("sync")
        return None

    def use(self, use, state):
        if use.verb != "copy":
            return state | _State(frozenset({_access(use)}))
        aged = {(buffer, order, min(age + 1, 3)) for buffer, order, age in state.copies}
        return _State(state.accesses, frozenset({*aged, (use.buffer, use.order, 0)}))

    def act(self, node, state, jumps):
        if node.verb == "sync":
            return _State(copies=state.copies)
        if node.verb == "wait":
            landed = {each for each in state.copies if each[2] >= node.argument}
            written = {(buffer, True, order) for buffer, order, _ in landed}
            return _State(state.accesses | written, state.copies - landed)
        if node.verb in ("break", "continue"):
            jumps.append(state)
        return state

    def nest(self, node, state, jumps):
        if node.kind == "if":
            ends = [self.run(block, state, jumps) for block in node.blocks]
            return ends[0] | (ends[1] if ends[1:] else state)
        head, settled, after = state, None, state
        while head != settled:
            settled, ends = head, []
            ends.append(self.run(node.blocks[0], head, ends))
            for end in ends:
                after |= end
                head |= _State(copies=end.copies) if node.bare else end
        return after
