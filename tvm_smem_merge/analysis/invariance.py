"""Decides whether a value may be computed at another time, or by another thread.

    for k in range(length[0]):        the loop does not write length: invariant in the loop
        a[tx] = A[k, tx]              the kernel never writes A: invariant, unless the loop may wait
                                      for another block, which may write A
        b[tx] = A[row[0], tx]         the loop writes row: not invariant
        row[0] = row[0] + 2           every thread stores the same value: row[0] is uniform

Every optimisation that moves a computation asks here, and gets the reason if it may not.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count

from tvm import ir
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ..errors import Unprovable, refusal, warn
from ..ir import effects, tree
from ..ir.bindings import MAX_INLINED_NODES
from ..ir.opaque import can_wrap, opaque, with_bare_loads, wrapped_value
from ..ir.tree import Path, key
from .indices import LaunchVariable, LoopVariable
from .locals import plain_locals
from .outline import Outline, Scope
from .table import AccessTable, Span


class Invariance:
    """Answers these questions for one kernel."""

    def __init__(self, kernel: Stmt, outline: Outline, table: AccessTable) -> None:
        self.kernel, self.outline, self.table = kernel, outline, table
        self._uniform: dict[Var, bool] = {}

    @cached_property
    def plain_locals(self) -> set[Buffer]:
        """The locals that only their own loads and stores reach."""
        return plain_locals(self.kernel)

    def require_invariant(self, node: ir.Node | Sequence[ir.Node], span: Span) -> None:
        """Raise ``Unprovable`` unless ``node`` loads the same values throughout ``span``."""
        if not effects.is_pure(node):
            raise Unprovable("it makes a call that may have side effects", "impure-call")
        for buffer in dict.fromkeys(load.source for load in tree.find_all(node, ir.TensorLoad)):
            if reason := self.why_it_may_change(self.table.root(buffer), span):
                raise Unprovable(reason)

    def why_it_may_change(self, buffer: Buffer, span: Span) -> str:
        """Return why a buffer's contents may change during ``span``, or "" if they cannot."""
        table, name = self.table, buffer.name
        if tree.is_global(buffer):
            if buffer in table.changing:
                return refusal(f"it reads {name}, which the kernel may write", "tensor-written")
            if span.holds_any(table.external_syncs):
                cause = "another block may write while this one synchronises"
                return refusal(f"it reads {name}, which {cause}", "tensor-handed-over")
            return ""
        if tree.is_shared(buffer):
            if span.holds_any(table.side_effects) or span.holds_any(table.unlisted):
                return refusal(
                    f"it reads {name}, which other threads may write meanwhile", "shared-written"
                )
        elif buffer not in self.plain_locals:
            return refusal(f"it reads {name}, whose address is taken", "local-escapes")
        if table.stores_in(buffer, span):
            return refusal(f"it reads {name}, which is written meanwhile", "written-meanwhile")
        return ""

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
            return list(self._inputs_of_local(root)) if root in self.plain_locals else None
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
        self.require_invariant(value, Span.between(self.outline.defined_at[key(var)], use))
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
        self.require_invariant(expansion, span)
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
