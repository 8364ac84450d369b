"""A kernel cut down to the statements that matter to shared memory, with TVM's expressions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tvm import tirx

from ..ir.tree import Expr, Path, Stmt, Var
from ..planner import model

Offset = tuple[tuple[Expr, int], ...]
"""A byte offset: the sum of each expression times its factor."""

Kind = Literal["read", "write", "copy"]


class Region(NamedTuple):
    """``width`` bytes at ``start``, and again on each of ``rows`` rows, ``pitch`` apart.

    With a ``guard``, only the threads for which it holds touch them.
    """

    start: Offset
    width: int
    rows: int = 1
    pitch: Offset = ()
    guard: Expr | None = None


class Touch(NamedTuple):
    """A write is sure to fill its region. With no region, a touch may be anywhere or nowhere."""

    buffer: int
    kind: Kind
    region: Callable[[], Region | None] = lambda: None
    """Worked out on demand, as few are ever needed."""


@dataclass
class Allocation:
    """A shared buffer, and what its uses ask of it."""

    buffer: Var
    volatile: bool
    alignment: int
    paths: list[Path] = field(default_factory=list)
    used: bool = False
    pinned: str = ""
    views: list[Var] = field(default_factory=list)
    """Other buffers declared on its first byte."""
    addressed: bool = False
    """Whether its pointer is taken other than through one of its elements."""


@dataclass(eq=False)
class Statement:
    """A statement. ``touches`` are those of its own expressions; the sets include its blocks."""

    path: Path
    touches: tuple[Touch, ...] = ()
    event: model.Barrier | model.Commit | model.Wait | None = None
    jump: Literal["break", "continue", "return"] | None = None
    partial_sync: bool = False
    """Whether it holds a synchronisation of part of the block, such as an mbarrier."""
    blocks: tuple[Block, ...] = ()

    def __post_init__(self) -> None:
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.copies: set[int] = set()
        for buffer, kind, _ in self.touches:
            (self.reads if kind == "read" else self.writes).add(buffer)
            if kind == "copy":
                self.copies.add(buffer)
        self.only_accesses = self.event is None
        self.jumps: set[str] = {self.jump} if self.jump else set()
        for block in self.blocks:
            for item in block.items:
                self.reads |= item.reads
                self.writes |= item.writes
                self.copies |= item.copies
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

    def companions(self, buffer: int) -> set[int]:
        """Return buffers that some one access in the block touches along with ``buffer``."""
        found = set()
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
    def has_jumps(self) -> bool:
        return any(item.jumps for item in self.items)

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """For each buffer, the positions of the items that touch it."""
        found: dict[int, list[int]] = {}
        for position, item in enumerate(self.items):
            for buffer in item.reads | item.writes:
                found.setdefault(buffer, []).append(position)
        return found


@dataclass(eq=False)
class IfStatement(Statement):
    """An ``if``, with one block or two."""

    condition: Expr = None


@dataclass(eq=False)
class LoopStatement(Statement):
    """A ``for`` loop over ``variable``, or a ``while`` on ``condition``."""

    variable: Var = None
    condition: Expr = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.jumps &= {"return"}
        self.only_accesses &= self.variable is not None


@dataclass(frozen=True)
class LoopVariable:
    loop: Stmt
    depth: int


@dataclass(frozen=True)
class LaunchVariable:
    tag: str
    extent: Expr


Definition = Expr | LoopVariable | LaunchVariable | None
"""None for a variable that is defined more than once."""


@dataclass
class Outline:
    allocations: list[Allocation] = field(default_factory=list)
    body: Block = field(default_factory=lambda: Block((0,)))
    definitions: dict[int, Definition] = field(default_factory=dict)
    extents: dict[str, Expr] = field(default_factory=dict)
    """By thread tag."""
    dynamic_barriers: list[Path] = field(default_factory=list)
    volatile_users: list[Path] = field(default_factory=list)
    own_bytes: int | None = None
    """The dynamic shared memory that the author laid out, if any. It is left alone."""
    statements: int = 0

    @property
    def threads(self) -> int | None:
        count = 1
        for tag, extent in self.extents.items():
            if tag.startswith("threadIdx"):
                if not isinstance(extent, tirx.IntImm):
                    return None
                count *= extent.value
        return count
