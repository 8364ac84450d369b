"""What the planner is given and what it returns. Buffers are named by their index."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Buffer:
    """A shared buffer. A ``symbolic`` one is sized at launch, and ``size`` is only typical.

    ``pinned`` says why the buffer must stay live throughout, if it must.
    """

    name: str
    size: int
    alignment: int = 1
    dtype: str = "uint8"
    symbolic: bool = False
    pinned: str = ""
    group: Hashable = None


@dataclass(frozen=True)
class Use:
    """One statement. ``copies`` are writes that go on until a ``Wait`` covers them.

    ``bulk`` are those of ``writes`` that are in the asynchronous proxy.
    """

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    copies: frozenset[int] = frozenset()
    bulk: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Kill:
    """No value that the buffer holds here is read later. A write alone ends nothing."""

    buffer: int


@dataclass(frozen=True)
class Barrier:
    """A barrier of the whole block that the kernel already has. A fence may go at ``site``."""

    site: Hashable = field(default=None, compare=False)


@dataclass(frozen=True)
class BarrierSite:
    """A place that the whole block reaches, so a barrier may be added. ``site`` is unique."""

    site: Hashable


@dataclass(frozen=True)
class Commit:
    """Closes a group of asynchronous copies."""


@dataclass(frozen=True)
class Wait:
    """Completes all committed groups but the latest ``in_flight``."""

    in_flight: int


@dataclass(frozen=True)
class Exit:
    """A jump. Unless ``everyone`` takes it, other threads go on to the next statement."""

    kind: Literal["break", "continue", "return"]
    everyone: bool = True


@dataclass(frozen=True)
class Loop:
    """``test`` runs before each iteration and after the last.

    TVM puts no barrier on the back edge of a ``while``. Where the whole block runs one, it is
    ``unguarded``, and a plan must also separate each buffer from itself across that edge.
    """

    body: Body
    test: Use = Use()
    may_skip: bool = True
    unguarded: bool = False


@dataclass(frozen=True)
class Branch:
    """The block takes one arm if the branch is ``uniform``; otherwise it may take both at once."""

    then: Body
    otherwise: Body = ()
    uniform: bool = True


Node = Use | Kill | Barrier | BarrierSite | Commit | Wait | Exit | Loop | Branch
Body = tuple[Node, ...]


@dataclass(frozen=True)
class Kernel:
    """All that a kernel does with shared memory."""

    name: str
    buffers: tuple[Buffer, ...]
    body: Body

    @property
    def symbolic(self) -> bool:
        return any(buffer.symbolic for buffer in self.buffers)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, in program order."""
        return [*walk(self.body)]


@dataclass(frozen=True)
class AddedBarrier:
    """A barrier at the site ``site``, with one pair of buffers that needs it."""

    site: Hashable
    earlier: int
    later: int


@dataclass(frozen=True)
class Plan:
    """Where each buffer lies, and the barriers that make that safe.

    With symbolic sizes, ``offsets`` and ``size`` are only typical. Buffer ``i`` then starts above
    all of ``above[i]``, and two buffers that are not so ordered may overlap.
    ``peak`` is the heaviest known set of buffers of which no two can share.
    """

    offsets: tuple[int, ...]
    size: int
    barriers: tuple[AddedBarrier, ...] = ()
    lower_bound: int = 0
    peak: tuple[int, ...] = ()
    above: tuple[tuple[int, ...], ...] | None = None
    fences: tuple[Hashable, ...] = ()
    """The barriers, by their sites, before which a proxy fence goes."""

    def may_overlap(self, buffers: Sequence[Buffer], a: int, b: int) -> bool:
        if self.above is not None:
            return a not in self.above[b] and b not in self.above[a]
        ends = (self.offsets[i] + buffers[i].size for i in (a, b))
        return max(self.offsets[a], self.offsets[b]) < min(ends)


@dataclass(frozen=True)
class Ordering:
    """What an optimisation asks of the planner: sites at which to synchronise.

    The uses in ``body`` name ``count`` tokens in place of buffers. For each of ``pairs``, every
    path from a use of the first to a use of the second must pass a barrier or a chosen site.
    """

    body: Body
    count: int
    pairs: frozenset[tuple[int, int]]

    @property
    def kernel(self) -> Kernel:
        return Kernel("", tuple(Buffer(f"token {i}", 0) for i in range(self.count)), self.body)


def walk(body: Body) -> Iterator[Node]:
    """Yield every node in program order."""
    for node in body:
        yield node
        if isinstance(node, Loop):
            yield node.test
            yield from walk(node.body)
        elif isinstance(node, Branch):
            yield from walk(node.then)
            yield from walk(node.otherwise)
