"""The planner's input and output, as plain data. A buffer is identified by its index."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Buffer:
    """A shared buffer. A ``symbolic`` one is sized at launch, and its ``size`` is only typical.

    ``pinned`` is the reason why it must stay live throughout the kernel, or "" if it need not.
    Buffers of different ``group`` never share bytes.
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
    """The buffers that one statement accesses.

    ``copies`` are asynchronous writes, which continue until a ``Wait`` covers them. ``bulk`` is the
    subset of ``writes`` that go through the asynchronous proxy, as Hopper's bulk copies do.
    Hazards refer to a use by its ``number``. ``origin`` has the statements that it stands for,
    which the planner does not look into.
    """

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    copies: frozenset[int] = frozenset()
    bulk: frozenset[int] = frozenset()
    number: int = field(default=0, compare=False)
    origin: list[Any] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class Kill:
    """A point where a buffer's contents are dead: nothing that it holds here is read later.

    Only a kill ends a value's life. A write does not, because it may cover part of the buffer.
    """

    buffer: int


@dataclass(frozen=True)
class Barrier:
    """A block-wide barrier that the kernel already has. A proxy fence may be added at ``site``."""

    site: Hashable = field(default=None, compare=False)


@dataclass(frozen=True)
class WarpBarrier:
    """A barrier of each warp. Unless ``everyone`` reaches it, it orders only the code around it.

    One that is ``volatile_only`` is no instruction, and relies on the accesses being volatile.
    """

    everyone: bool = True
    volatile_only: bool = False


@dataclass(frozen=True)
class BarrierSite:
    """A place that the whole block reaches, so a barrier may be added. ``site`` is unique.

    Among sites that serve as well, one that ``is_preferred`` gets the barrier.
    """

    site: Hashable
    is_preferred: bool = False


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
    """A loop, whose ``test`` runs before each iteration and after the last.

    ``may_skip`` says that it may run zero times.
    """

    body: Body
    test: Use = Use()
    may_skip: bool = True


@dataclass(frozen=True)
class Branch:
    """An ``if``. All threads take the same arm if it is ``uniform``; otherwise both may run."""

    then: Body
    otherwise: Body = ()
    uniform: bool = True


Node = Use | Kill | Barrier | WarpBarrier | BarrierSite | Commit | Wait | Exit | Loop | Branch
Body = tuple[Node, ...]


class Hazard(NamedTuple):
    """Accesses by different threads to the same bytes of ``buffer``, which a barrier must order.

    ``earlier`` is a set of uses, as bits, and ``later`` is one use. They run in the same iteration
    of the outer ``depth`` loops. In the next loop, the later one runs ``distance`` iterations after
    the earlier one, where 2 means two or more. With a distance of 0 they share no further loop.
    ``origin`` has the accesses behind the uses, which the planner does not look into.
    """

    earlier: int
    later: int
    depth: int = 0
    distance: int = 0
    buffer: int = 0
    origin: Any = None


@dataclass(frozen=True)
class Kernel:
    """All that a kernel does with shared memory."""

    name: str
    buffers: tuple[Buffer, ...]
    body: Body
    hazards: tuple[Hazard, ...] = ()

    @property
    def symbolic(self) -> bool:
        return any(buffer.symbolic for buffer in self.buffers)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, in program order."""
        return [*walk(self.body)]


@dataclass(frozen=True)
class AddedBarrier:
    """A barrier at the site ``site``, with one pair of buffers that needs it.

    If the two are the same buffer, ``hazard`` is the pair of its accesses that needs the barrier.
    """

    site: Hashable
    earlier: int
    later: int
    hazard: Hazard | None = None


@dataclass(frozen=True)
class Plan:
    """The offset of each buffer, and the barriers that order its hazards and its reuse of bytes.

    With symbolic sizes, ``offsets`` and ``size`` are only typical. Buffer ``i`` then starts above
    all the buffers in ``above[i]``, and two buffers that are not ordered in this way may overlap.
    ``peak`` is the largest known set of buffers, in bytes, of which no two can share.
    """

    offsets: tuple[int, ...]
    size: int
    barriers: tuple[AddedBarrier, ...] = ()
    lower_bound: int = 0
    peak: tuple[int, ...] = ()
    above: tuple[tuple[int, ...], ...] | None = None
    fences: tuple[Hashable, ...] = ()
    """The sites of the barriers that get a proxy fence just before them."""

    def may_overlap(self, buffers: Sequence[Buffer], a: int, b: int) -> bool:
        """Return whether buffers ``a`` and ``b`` may share a byte."""
        if self.above is not None:
            return a not in self.above[b] and b not in self.above[a]
        ends = (self.offsets[i] + buffers[i].size for i in (a, b))
        return max(self.offsets[a], self.offsets[b]) < min(ends)


@dataclass(frozen=True)
class Ordering:
    """A request to place fences.

    The uses in ``body`` name tokens, numbered below ``count``, in place of buffers. For each of
    ``pairs``, every path from a use of the first token to a use of the second must pass a barrier
    or one of the sites that the planner chooses.
    """

    body: Body
    count: int
    pairs: frozenset[tuple[int, int]]

    @property
    def kernel(self) -> Kernel:
        """The ordering as a kernel, with an empty buffer for each token."""
        tokens = tuple(Buffer(f"token {i}", 0) for i in range(self.count))
        return Kernel("", tokens, self.body)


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
