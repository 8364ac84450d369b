"""A kernel cut down to the statements that matter to shared memory, with TVM's expressions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ..planner import model
from .tree import Expr, Path, Stmt, Var

Offset = tuple[tuple[Expr, int], ...]
"""A byte offset: the sum of each expression times its factor."""

Kind = Literal["read", "write", "copy"]


@dataclass(frozen=True)
class Region:
    """``width`` bytes at ``start``, and again on each of ``rows`` rows, ``pitch`` apart."""

    start: Offset
    width: int
    rows: int = 1
    pitch: Offset = ()


@dataclass(frozen=True)
class Touch:
    """A write is sure to fill its region. With no region, a touch may be anywhere or nowhere."""

    buffer: int
    kind: Kind
    region: Region | None = None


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
class Item:
    """A statement. ``touches`` are those of its own expressions; the sets include its blocks."""

    path: Path
    touches: tuple[Touch, ...] = ()
    event: model.Barrier | model.Commit | model.Wait | None = None
    jump: Literal["break", "continue", "return"] | None = None
    partial_sync: bool = False
    """Whether it holds a synchronisation of part of the block, such as an mbarrier."""
    blocks: tuple[Block, ...] = ()

    def __post_init__(self) -> None:
        self.reads: set[int] = {t.buffer for t in self.touches if t.kind == "read"}
        self.writes: set[int] = {t.buffer for t in self.touches if t.kind != "read"}
        self.jumps: set[str] = {self.jump} if self.jump else set()
        for block in self.blocks:
            for item in block.items:
                self.reads |= item.reads
                self.writes |= item.writes
                self.jumps |= item.jumps
                self.partial_sync |= item.partial_sync


@dataclass(eq=False)
class Block:
    """The statement at ``path``, as a flat list."""

    path: Path
    items: list[Item] = field(default_factory=list)


@dataclass(eq=False)
class Fork(Item):
    """An ``if``, with one block or two."""

    condition: Expr = None


@dataclass(eq=False)
class Repeat(Item):
    """A ``for`` loop over ``variable``, or a ``while`` on ``condition``."""

    variable: Var = None
    condition: Expr = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.jumps &= {"return"}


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
    definitions: dict[Var, Definition] = field(default_factory=dict)
    extents: dict[str, Expr] = field(default_factory=dict)
    """By thread tag."""
    dynamic_barriers: list[Path] = field(default_factory=list)
    volatile_users: list[Path] = field(default_factory=list)
    has_own_pool: bool = False
    """Whether the author laid out dynamic shared memory, and declared its size apart."""
    statements: int = 0
