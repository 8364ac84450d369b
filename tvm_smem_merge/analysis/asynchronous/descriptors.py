"""Follows matrix descriptors from where they are encoded to the wgmma that reads them.

describe(address_of(d[0]), a)         d stands for a
e = T.bind(d[0] + 2)                  and so does e
wgmma(..., e, ...)                    a read of a
X[0] = e                              the descriptor escapes, so a is pinned
"""

from collections.abc import Sequence

from tvm import ir, tirx
from tvm.ir import Var
from tvm.tirx import Stmt

from ...ir import effects, pointers, tree
from ..outline import AsyncCall


class Descriptors:
    """Tracks which buffers the descriptors in each variable may point into.

    ``escaped`` has the buffers with a descriptor that goes somewhere that cannot be tracked.
    """

    def __init__(self, kernel: Stmt, calls: Sequence[AsyncCall]) -> None:
        self.escaped: set[int] = set()
        self._encodes: dict[Var, list[AsyncCall]] = {}
        self._holds: dict[Var, set[int]] = {}
        self._assigned: set[Var] = set()
        for call in calls:
            if not call.operation or call.operation.kind != "describe":
                continue
            into = pointers.resolve(call.operation.descriptors[0], tree.is_buffer)
            buffers = set() if call.memory is None else {call.memory}
            if into and tree.is_buffer(into.base) and tree.is_local(into.base):
                self._encodes.setdefault(into.base, []).append(call)
                self._holds.setdefault(into.base, set()).update(buffers)
            else:
                self.escaped |= buffers
        if not self._holds:
            return
        known = {call.path for call in calls if call.operation and call.operation.descriptors}
        others = [stmt for path, stmt in tree.walk(kernel) if path not in known]
        flows = [(_named(stmt), _targets(stmt)) for stmt in others if not tree.children(stmt)]
        changed = True
        while changed:
            changed = False
            for sources, targets in flows:
                changed |= self._flow(sources, targets)

    def buffers(self, call: AsyncCall) -> set[int]:
        """Return the buffers that a call's descriptors may point into."""
        assert call.operation
        named = (var for expr in call.operation.descriptors for var in tree.find_all(expr, Var))
        return set[int]().union(*(self._held_at(var, call) for var in named))

    def _flow(self, sources: set[Var], targets: set[Var] | None) -> bool:
        """Propagate descriptors through one statement, and return whether a target gained any.

        If ``targets`` is None, the statement may write anywhere, so the descriptors escape.
        """
        buffers = set[int]().union(*(self._holds.get(var, ()) for var in sources))
        if targets is None:
            self.escaped |= buffers
            return False
        self._assigned |= targets
        new = [var for var in targets if not buffers <= self._holds.get(var, set())]
        for var in new:
            self._holds.setdefault(var, set()).update(buffers)
        return bool(new)

    def _held_at(self, var: Var, use: AsyncCall) -> set[int]:
        """Return the buffers that a variable's descriptor may point into, at one use.

        A scalar that is written only by encoding holds its latest encoding, provided that this
        always runs before the use. Any other variable may hold whatever ever flows into it.
        """
        encodes = self._encodes.get(var, [])
        earlier = [encode for encode in encodes if encode.path < use.path]
        is_scalar = tree.is_buffer(var) and tree.is_constant(var.ty.shape[0], 1)
        if earlier and is_scalar and var not in self._assigned:
            last = earlier[-1]
            loops = [path for path, _ in use.scope.loops[len(last.scope.loops) :]]
            is_repeated = any(tree.is_within(encode.path, p) for encode in encodes for p in loops)
            if _dominates(last, use) and not is_repeated:
                return set() if last.memory is None else {last.memory}
        return self._holds.get(var, set())


def _dominates(first: AsyncCall, second: AsyncCall) -> bool:
    """Return whether every branch and loop around the first call is also around the second."""
    inner, outer = first.scope, second.scope
    pairs = zip(
        (*inner.conditions, *inner.loops),
        (*outer.conditions[: len(inner.conditions)], *outer.loops),
        strict=False,
    )
    is_deeper = len(inner.conditions) > len(outer.conditions) or len(inner.loops) > len(outer.loops)
    return not is_deeper and all(a is b for a, b in pairs)


def _named(stmt: Stmt) -> set[Var]:
    """Return the variables that a statement mentions, unless it only allocates one."""
    return set() if isinstance(stmt, tirx.AllocBuffer) else set(tree.find_all(stmt, Var))


def _targets(stmt: Stmt) -> set[Var] | None:
    """Return the variables and locals that a statement writes, or None if it may write more."""
    if isinstance(stmt, tirx.Evaluate) and isinstance(call := stmt.value, ir.Call):
        name, args = effects.name_of(call), list(call.args)
        written = {element.source for element in effects.assigned_operands(name, args)}
        is_move = effects.moves_registers(name) and all(map(tree.is_local, written))
        return {*written} if is_move else None
    calls = (effects.name_of(c) for c in tree.find_all(stmt, ir.Call) if not effects.is_function(c))
    if not all(map(effects.is_shuffle, calls)):
        return None
    if isinstance(stmt, tirx.BufferStore):
        return {stmt.buffer} if tree.is_local(stmt.buffer) else None
    if isinstance(stmt, tirx.Bind) and isinstance(stmt.var.ty, ir.PrimType):
        return {stmt.var}
    return None
