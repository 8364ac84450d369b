"""Decides whether another thread may compute a value, and writes values out in place of names.

row[0] = row[0] + 2           every thread stores the same value, so row[0] is uniform
r = T.bind(Ids[tx // 8])      r is not, so code that moves to another thread needs its value
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

from tvm import ir
from tvm.ir import Expr, Var
from tvm.tirx import Buffer

from ..analysis.dependences import Dependences
from ..analysis.indices import LaunchVariable, LoopVariable
from ..analysis.outline import Scope
from ..analysis.table import Span
from ..errors import Unprovable, warn
from ..ir import effects, tree
from ..ir.bindings import MAX_INLINED_NODES
from ..ir.opaque import can_wrap, opaque, with_bare_loads, wrapped_value
from ..ir.tree import Path, key


class Invariance:
    """Answers these questions for one kernel."""

    def __init__(self, dependences: Dependences) -> None:
        self.dependences = dependences
        self.outline, self.table = dependences.outline, dependences.table
        self._uniform: dict[Var, bool] = {}

    def is_uniform(self, expr: Expr) -> bool:
        """Return whether all threads that evaluate ``expr`` together get the same value."""
        return effects.is_pure(expr) and all(map(self._is_uniform, tree.find_all(expr, Var)))

    def _is_uniform(self, start: Var) -> bool:
        """Search everything that a variable or a buffer depends on for something that varies."""
        seen, pending = {start}, [start]
        while pending:
            if self._uniform.get(var := pending.pop()):
                continue
            inputs = None if var in self._uniform else self._inputs(var)
            if inputs is None or not effects.is_pure(inputs):
                self._uniform[start] = False
                return False
            new = set(tree.find_all(inputs, Var)) - seen
            seen |= new
            pending += new
        self._uniform |= dict.fromkeys(seen, True)
        return True

    def _inputs(self, var: Var) -> list[Expr] | None:
        """Return the expressions that decide a value, or None if it varies between threads."""
        if tree.is_buffer(var):
            root = self.table.root(var)
            if tree.is_global(root):
                return None if root in self.table.changing else []
            is_plain = root in self.dependences.plain_locals
            return list(self._inputs_of_local(root)) if is_plain else None
        if key(var) not in self.outline.definitions:
            return []
        match self.outline.definitions[key(var)]:
            case LaunchVariable(tag, extent):
                return [] if tag.startswith("blockIdx") or tree.is_constant(extent, 1) else None
            case LoopVariable(loop, _):
                return tree.loop_header(loop)
            case None:
                return None
            case value:
                return [value]

    def _inputs_of_local(self, local: Buffer) -> Iterator[Expr]:
        """Yield what is stored in a local, and all that decides whether each store is reached."""
        for store in self.table.stores.get(local, ()):
            yield from (store.stmt.value, *store.stmt.indices, *_control(store.scope))
        for scope in self.table.jump_scopes:
            yield from _control(scope)

    def expanded(
        self, exprs: Sequence[Expr], use: Path, is_wanted: Callable[[Var, Path], bool]
    ) -> list[Expr]:
        """Return ``exprs`` with the values of the wanted bindings and locals in their place.

        The results compute at ``use`` exactly what ``exprs`` did. ``is_wanted`` is given a variable
        or a local, and the place of its definition.
        """
        outline, expansions = self.outline, dict[Var, Expr]()
        depths = count(
            1 + sum(wrapped_value(call) is not None for call in tree.find_all(exprs, ir.Call))
        )

        def expand(expr: Expr) -> Expr:
            # The values are worked out first, as TVM's mutator would not pass a refusal on.
            for var in tree.find_all(expr, Var):
                path = outline.defined_at.get(key(var))
                if var not in expansions and path is not None and is_wanted(var, path):
                    value = outline.definitions[key(var)]
                    if not isinstance(value, Expr) or not isinstance(value.ty, ir.PrimType):
                        raise Unprovable(
                            f"it uses {var.name}, whose value is not known", "unknown-variable"
                        )
                    span = Span.between(path, use)
                    expansions[var] = self._stand_in(var, value, expand(value), span, depths)
            return tree.mapped(
                expr,
                (Var, lambda var: var if tree.is_buffer(var) else expansions.get(var, var)),
                (ir.TensorLoad, lambda load: expansions.get(load.source, load)),
            )

        return [with_bare_loads(expand(expr)) for expr in exprs]

    def bound_value(self, var: Var, use: Path) -> Expr:
        """Return a variable's value, for a use that takes it whole and so needs no wrapper."""
        value = self.outline.definitions[key(var)]
        assert isinstance(value, Expr)
        span = Span.between(self.outline.defined_at[key(var)], use)
        self.dependences.require_commute(value, span)
        return value

    def _stand_in(
        self, var: Var, value: Expr, expansion: Expr, span: Span, depths: Iterator[int]
    ) -> Expr:
        """Return what can replace a variable without showing TVM's simplifier anything new.

        It would cancel two equal floats, and reassociate what lies between them. So each float gets
        a number of wrappers that no other has, which is the next of ``depths``.
        """
        if len(tree.find_all(expansion, Expr)) > MAX_INLINED_NODES:
            warn(
                f"an index expands to more than {MAX_INLINED_NODES} operations, "
                "so the accesses that use it may not be optimised"
            )
            raise Unprovable(
                f"{var.name} expands to more than {MAX_INLINED_NODES} operations",
                "expansion-too-large",
            )
        self.dependences.require_commute(expansion, span)
        is_seen_through = not tree.is_buffer(var) and not tree.find_all(value, ir.TensorLoad)
        is_float = "float" in str(value.ty.dtype)
        if is_seen_through or (
            isinstance(value, ir.TensorLoad) and not (is_float and can_wrap(value))
        ):
            return expansion
        if not can_wrap(value):
            raise Unprovable(
                f"it uses {var.name}, whose value is narrowed when it is assigned",
                "narrowed-variable",
            )
        for _ in range(next(depths) if is_float else 1):
            expansion = opaque(expansion)
        return expansion


def _control(scope: Scope) -> Iterator[Expr]:
    """Yield the conditions and the loop bounds around a statement."""
    yield from (condition for condition, _ in scope.conditions)
    for _, loop in scope.loops:
        yield from tree.loop_header(loop)
