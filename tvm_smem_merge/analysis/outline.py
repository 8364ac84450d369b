"""What the walk makes of a kernel: the statements that matter to shared memory, and their accesses.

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
from .indices import Definition

Kind = Literal["read", "write", "copy", "bulk"]
"""A copy is a write that ends with its group, and a bulk one is in the asynchronous proxy."""


class Scope(NamedTuple):
    """What surrounds a statement: threads by tag, loops by path, and conditions by outcome."""

    threads: tuple[tuple[str, Var], ...] = ()
    loops: tuple[tuple[Path, tirx.For | tirx.While], ...] = ()
    conditions: tuple[tuple[Expr, bool], ...] = ()

    def under(self, condition: Expr, holds: bool = True) -> Scope:
        return Scope(self.threads, self.loops, (*self.conditions, (condition, holds)))

    def inside(self, path: Path, loop: tirx.For | tirx.While) -> Scope:
        return Scope(self.threads, (*self.loops, (path, loop)), self.conditions)


def as_guard(condition: Expr, holds: bool = True) -> Expr:
    """Return the boolean that says that a condition, which may be an integer, holds or fails."""
    boolean = condition if condition.ty.dtype == "bool" else tirx.Cast("bool", condition)
    return boolean if holds else tirx.Not(boolean)


@dataclass(frozen=True, eq=False)
class Access:
    """``width`` bytes at ``index``, and again on each of ``rows`` rows, ``pitch`` apart.

    ``index`` and ``pitch`` count elements of ``unit`` bytes, from ``base``. ``form`` is "plain",
    "call" for an instruction that demands alignment to its width, or "fragment" for a tile that a
    warp takes as one. ``lanes`` and ``predicate`` are those of the instruction.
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

    @cached_property
    def guards(self) -> list[Expr]:
        """All that must hold for the access to happen, outermost first."""
        scope = self.scope if self.predicate is None else self.scope.under(self.predicate)
        return [as_guard(*each) for each in scope.conditions]


def no_access() -> None:
    """Stands for an access that cannot be worked out."""


class MemoryEffect(NamedTuple):
    """What a statement does to a shared buffer. With no access, it may be anywhere or nowhere."""

    buffer: int
    kind: Kind
    access: Callable[[], Access | None] = no_access
    """Worked out on demand, as a plain build needs few."""


class AsyncCall(NamedTuple):
    """A step of an asynchronous protocol, with the positions of the buffers that it is given.

    ``offset`` is the mbarrier's, in its buffer. ``operation`` is None if it is not understood.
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
    """A shared buffer, and what its uses ask of it."""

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
    return tuple(frozenset(buffer for buffer, kind in effects if kind in each) for each in kinds)


@dataclass(eq=False)
class Statement:
    """A statement. ``effects`` are those of its own expressions; the sets include its blocks."""

    path: Path
    effects: tuple[MemoryEffect, ...] = ()
    event: Event | None = None
    jump: Jump | None = None
    partial_sync: bool = False
    """Whether it holds a synchronisation of part of the block, such as an mbarrier."""
    blocks: tuple[Block, ...] = ()

    def __post_init__(self) -> None:
        own = _by_kind(frozenset([effect[:2] for effect in self.effects]))
        self.reads, self.writes, self.copies, self.bulk = own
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
        """A loop that rewrites nothing that it reads keeps all its buffers live together anyway."""
        if self.jumps or not self.only_accesses or isinstance(self, IfStatement):
            return False
        return not self.blocks or self.reads.isdisjoint(self.writes)


@dataclass(eq=False)
class Block:
    """The statement at ``path``, as a flat list."""

    path: Path
    items: list[Statement] = field(default_factory=list)

    def walk(self) -> Iterator[Statement]:
        """Yield every item, in program order."""
        for item in self.items:
            yield item
            for block in item.blocks:
                yield from block.walk()

    def companions(self, buffer: int) -> set[int]:
        """Return buffers that some one access in the block uses along with ``buffer``."""
        found: set[int] = set()
        for item in (self.items[i] for i in self.users.get(buffer, ())):
            if item.is_one_access:
                found |= item.reads | item.writes
            else:
                found = found.union(*(block.companions(buffer) for block in item.blocks))
        return found

    @cached_property
    def positions(self) -> dict[Statement, int]:
        return {item: position for position, item in enumerate(self.items)}

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """For each buffer, the positions of the items that use it."""
        found: dict[int, list[int]] = {}
        for position, item in enumerate(self.items):
            for buffer in item.reads | item.writes:
                found.setdefault(buffer, []).append(position)
        return found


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
    """One kernel. Shared buffers are known by their position in ``allocations``."""

    allocations: list[Allocation] = field(default_factory=list)
    body: Block = field(default_factory=lambda: Block((0,)))
    definitions: dict[int, Definition] = field(default_factory=dict)
    """By the key of a variable, or of a local that is assigned once."""
    defined_at: dict[int, Path] = field(default_factory=dict)
    """Where each of those is bound or assigned."""
    direct_copies: list[Path] = field(default_factory=list)
    """The direct copies that the optimisations have marked."""
    extents: dict[str, Expr] = field(default_factory=dict)
    """By thread tag."""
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
