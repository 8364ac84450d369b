"""A kernel's outline: the statements that matter to shared memory, and their accesses.

for k in range(8):            LoopStatement, which reads and writes {a}
    acc[0] = 0.0                  left out
    a[tx] = A[k, tx]              Statement, with one memory effect: a write of a
    T.tvm_storage_sync(...)       Statement, whose event is a barrier
    X[k, tx] = a[63 - tx]         Statement, with one memory effect: a read of a
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer

from ..ir.effects import Event, Jump
from ..ir.pointers import Offset
from ..ir.ptx import Operation
from ..ir.tree import ZERO, Path
from ..planner.model import Barrier, WarpBarrier
from .indices import Definition

Kind = Literal["read", "write", "copy", "bulk"]
"""A "copy" is a write that completes with its commit group. "bulk" uses the asynchronous proxy."""


class Scope(NamedTuple):
    """The thread bindings, loops and conditions around a statement, outermost first.

    Each thread variable comes with its tag, each loop with its path, and each condition with
    whether it holds.
    """

    threads: tuple[tuple[str, Var], ...] = ()
    loops: tuple[tuple[Path, tirx.For | tirx.While], ...] = ()
    conditions: tuple[tuple[Expr, bool], ...] = ()

    def under(self, condition: Expr, holds: bool = True) -> Scope:
        """Return the scope inside one arm of a branch."""
        return Scope(self.threads, self.loops, (*self.conditions, (condition, holds)))

    def inside(self, path: Path, loop: tirx.For | tirx.While) -> Scope:
        """Return the scope inside a loop."""
        return Scope(self.threads, (*self.loops, (path, loop)), self.conditions)

    @property
    def predicates(self) -> list[Expr]:
        """All that must hold to get here, outermost first."""
        return [as_predicate(condition, holds) for condition, holds in self.conditions]


def as_predicate(condition: Expr, holds: bool = True) -> Expr:
    """Return a condition as a boolean, negated unless ``holds``. It may have been an integer."""
    boolean = condition if condition.ty.dtype == "bool" else tirx.Cast("bool", condition)
    return boolean if holds else tirx.Not(boolean)


@dataclass(frozen=True, eq=False)
class Access:
    """An access to ``width`` bytes at ``index``, on each of ``rows`` rows ``pitch`` apart.

    ``index`` and ``pitch`` count elements of ``unit`` bytes, from ``base``. ``form`` is "plain" for
    a load or a store, "call" for an instruction that must be aligned to its width, or "fragment"
    for a tile that a warp accesses as a whole. ``lanes`` is how many threads of a warp supply an
    address, and ``predicate`` is the instruction's own predicate.
    """

    buffer: Buffer
    path: Path
    scope: Scope
    writes: bool
    base: Offset
    index: Expr
    unit: int
    width: int
    rows: int = 1
    pitch: Expr = ZERO
    form: Literal["plain", "call", "fragment"] = "plain"
    lanes: int | None = None
    predicate: Expr | None = None
    frequency: float = 1
    """For the cost model: the share of its runs that is left once the kernel is compiled."""

    @cached_property
    def predicates(self) -> list[Expr]:
        """All that must hold for the access to happen, outermost first."""
        scope = self.scope if self.predicate is None else self.scope.under(self.predicate)
        return scope.predicates


def no_access() -> None:
    """Return None, as the ``access`` of an effect whose bytes are unknown."""


class MemoryEffect(NamedTuple):
    """What a statement does to a shared buffer. With no access, it may touch any bytes or none."""

    buffer: int
    kind: Kind
    access: Callable[[], Access | None] = no_access
    """Computes the access on demand, because a build with the flag alone needs few of them."""
    bound: Callable[[], Access | None] = no_access
    """Computes an access that holds all the bytes of this one, which may touch fewer or none."""
    scope: Scope = Scope()
    is_atomic: bool = False
    is_assumed: bool = False
    """Whether it is only assumed for liveness, and orders nothing between threads."""


class AsyncCall(NamedTuple):
    """A step of an asynchronous protocol, such as a bulk copy or a wait on an mbarrier.

    ``memory`` and ``mbarrier`` are positions of shared buffers, and ``offset`` is the mbarrier's
    offset in its buffer. ``operation`` is None if the call is not understood.
    """

    name: str
    operation: Operation | None
    path: Path
    scope: Scope
    memory: int | None = None
    mbarrier: int | None = None
    offset: Offset | None = None
    tensor_map: Var | None = None


@dataclass
class Allocation:
    """A shared buffer, and what its uses require of it.

    ``paths`` are those of its allocation statements. ``pinned`` is the reason why it must stay live
    throughout, or "" if it need not.
    """

    buffer: Buffer
    volatile: bool
    alignment: int
    paths: list[Path] = field(default_factory=list)
    used: bool = False
    pinned: str = ""
    may_be_killed: bool = True
    views: list[Buffer] = field(default_factory=list)
    """Other buffers declared on its first byte."""
    addressed: bool = False
    """Whether its pointer is taken other than through one of its elements."""


@lru_cache(1024)
def _by_kind(effects: frozenset[tuple[int, Kind]]) -> tuple[frozenset[int], ...]:
    """Return the buffers that are read, written in any way, copied into, and written in bulk."""
    kinds = ["read"], ["write", "copy", "bulk"], ["copy"], ["bulk"]
    return tuple(
        frozenset(buffer for buffer, kind in effects if kind in wanted) for wanted in kinds
    )


@dataclass(eq=False)
class Statement:
    """A statement of the outline.

    ``effects`` are those of its own expressions. The sets of buffers ``reads``, ``writes``,
    ``copies`` and ``bulk`` also include the statements nested in it.
    """

    path: Path
    effects: tuple[MemoryEffect, ...] = ()
    event: Event | None = None
    jump: Jump | None = None
    partial_sync: bool = False
    """Whether it holds a synchronisation of part of the block, such as an mbarrier."""
    blocks: tuple[Block, ...] = ()

    def __post_init__(self) -> None:
        by_kind = _by_kind(frozenset([effect[:2] for effect in self.effects]))
        self.reads, self.writes, self.copies, self.bulk = by_kind
        self.only_accesses = self.event is None
        self.jumps: frozenset[Jump] = frozenset([self.jump]) if self.jump else frozenset()
        for block in self.blocks:
            for item in block.items:
                self.reads |= item.reads
                self.writes |= item.writes
                self.copies |= item.copies
                self.bulk |= item.bulk
                self.only_accesses &= item.only_accesses
                self.jumps |= item.jumps
                self.partial_sync |= item.partial_sync

    @property
    def is_one_access(self) -> bool:
        """Whether the planner may treat the whole statement as a single access.

        That holds for a simple statement, and for a loop of plain accesses that writes no buffer
        that it reads, because all of such a loop's buffers are live together anyway.
        """
        if self.jumps or not self.only_accesses or isinstance(self, IfStatement):
            return False
        return not self.blocks or self.reads.isdisjoint(self.writes)


@dataclass(eq=False)
class Block:
    """The body of a kernel, a loop or an arm, at ``path``, as a flat list of statements."""

    path: Path
    items: list[Statement] = field(default_factory=list)
    warp_barriers: dict[int, WarpBarrier] = field(default_factory=dict)
    """The barriers of each warp, by the position of the item that they come before."""

    def walk(self) -> Iterator[Statement]:
        """Yield every item, in program order."""
        for item in self.items:
            yield item
            for block in item.blocks:
                yield from block.walk()

    def companions(self, buffer: int) -> set[int]:
        """Return the buffers that are used in the same access as ``buffer``, somewhere in here."""
        companions: set[int] = set()
        for item in (self.items[i] for i in self.users.get(buffer, ())):
            if item.is_one_access:
                companions |= item.reads | item.writes
            else:
                companions = companions.union(*(block.companions(buffer) for block in item.blocks))
        return companions

    @cached_property
    def has_barrier(self) -> bool:
        return any(isinstance(item.event, Barrier) for item in self.items)

    @cached_property
    def positions(self) -> dict[Statement, int]:
        return {item: position for position, item in enumerate(self.items)}

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """For each buffer, the positions of the items that use it."""
        users: dict[int, list[int]] = {}
        for position, item in enumerate(self.items):
            for buffer in item.reads | item.writes:
                users.setdefault(buffer, []).append(position)
        return users


@dataclass(eq=False, kw_only=True)
class IfStatement(Statement):
    """An ``if``, with one block or two."""

    condition: Expr


@dataclass(eq=False)
class LoopStatement(Statement):
    """A ``for`` loop over ``variable``, or a ``while`` on ``condition``."""

    variable: Var | None = None
    condition: Expr | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.jumps &= {"return"}
        self.only_accesses &= self.variable is not None


@dataclass
class Outline:
    """The outline of one kernel. A shared buffer is identified by its index in ``allocations``."""

    allocations: list[Allocation] = field(default_factory=list)
    body: Block = field(default_factory=lambda: Block((0,)))
    definitions: dict[int, Definition] = field(default_factory=dict)
    """The definition of each variable, and of each local that is assigned once, by its key."""
    defined_at: dict[int, Path] = field(default_factory=dict)
    """Where each of those is bound or assigned."""
    wide_effects: list[MemoryEffect] = field(default_factory=list)
    """The vector stores and the instructions, which need more than an element's alignment."""
    has_scheduled_copies: bool = False
    """Whether TVM commits async copies for a schedule's software pipeline."""
    scheduled_waits: list[Path] = field(default_factory=list)
    """The waits that TVM made for a schedule's software pipelines."""
    variable_waits: list[Path] = field(default_factory=list)
    """Those of its waits whose count is not a constant. They are not in the outline."""
    annotated_copies: list[Path] = field(default_factory=list)
    """The async copies that the optimisations have annotated."""
    extents: dict[str, Expr] = field(default_factory=dict)
    """The extent of each thread or block axis, by its tag."""
    inferred_barriers: set[Path] = field(default_factory=set)
    """The barriers that TVM's passes placed. The author's have further operands."""
    dynamic_barriers: list[Path] = field(default_factory=list)
    volatile_users: list[Path] = field(default_factory=list)
    own_bytes: int | None = None
    """The dynamic shared memory that the author laid out, if any. It is left alone."""
    statements: int = 0
    binds_pointers: bool = False

    @property
    def threads(self) -> int | None:
        """The size of a block, if it is constant."""
        extents = [extent for tag, extent in self.extents.items() if tag.startswith("threadIdx")]
        is_constant = all(isinstance(extent, tirx.IntImm) for extent in extents)
        return math.prod(map(int, extents)) if is_constant else None

    @cached_property
    def thread_ids(self) -> dict[str, Any]:
        """Each thread's indices by tag, in the order of the threads' ranks."""
        tags = [f"threadIdx.{axis}" for axis in "zyx"]
        shape = [int(self.extents.get(tag, 1)) for tag in tags]
        return dict(zip(tags, np.unravel_index(np.arange(math.prod(shape)), shape), strict=True))
