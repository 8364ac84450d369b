"""Tells the verifier which buffer each access to the pool stands for."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from tvm import ir
from tvm.ir import Expr

from .tree import key

Node = TypeVar("Node", bound=ir.Node)


class Slot(NamedTuple):
    """The ``size`` bytes that a buffer is meant to keep to, from byte ``start`` of its array."""

    name: str
    start: int | Expr
    size: int | Expr


class Labels:
    """The slot of each buffer, and the buffer behind each labelled view, load or store."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self.slots = slots
        # Each node is kept, so that no other can get its key.
        self._nodes: dict[int, tuple[Any, int]] = {}

    def put(self, node: Node, buffer: int) -> Node:
        """Record that a node stands for the buffer at a position, and return the node."""
        self._nodes[key(node)] = node, buffer
        return node

    def buffer_of(self, node: Any) -> int | None:
        """Return the position of the buffer that a node stands for, if it has a label."""
        label = self._nodes.get(key(node))
        return label[1] if label else None
