"""Replaces bound variables by their values."""

from collections.abc import Callable

from tvm.ir import Expr, Var

from ..errors import warn
from .tree import Node, find_all, key, mapped

# Inlining is limited, because an expression can double in size with each binding in a chain.
MAX_INLINED_NODES = 500


def inliner(value_of: Callable[[Var], Expr | None]) -> Callable[[Node], Node]:
    """Return a function that expands, recursively, each variable that ``value_of`` knows."""
    expansions: dict[int, Expr] = {}

    def expanded(var: Var) -> Expr:
        if key(var) not in expansions:
            value = value_of(var)
            value = var if value is None else inlined(value)
            if len(find_all(value, Expr)) > MAX_INLINED_NODES:
                warn(
                    f"an index expands to more than {MAX_INLINED_NODES} operations, "
                    "so the accesses that use it may not be optimised"
                )
                value = var
            expansions[key(var)] = value
        return expansions[key(var)]

    def inlined(node: Node) -> Node:
        return mapped(node, (Var, expanded))

    return inlined
