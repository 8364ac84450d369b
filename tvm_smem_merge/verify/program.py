"""The steps of a kernel that the verifier runs, and the faults that it finds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tvm.ir import Expr

from ..ir.effects import Event, Jump
from ..ir.pointers import Offset

Kind = Literal["read", "write", "atomic", "copy"]

FAULTS = {
    "race": "two threads access {} with no barrier in between",
    "reuse": "{} and {} share bytes with no barrier in between",
    "overwritten": "{} is read after another buffer has overwritten it",
    "in flight": "{} is accessed while a copy into {} is in flight",
    "bounds": "an access leaves the bytes of {}",
    "alignment": "an access to {} is misaligned",
    "divergence": "only some threads reach a barrier",
    "fence": "a barrier lacks its fence",
}


class Checks(NamedTuple):
    """What to check, on a device with ``warp`` lanes whose barriers need the intrinsic ``fence``.

    ``within_buffers`` looks for races within each buffer too. ``every_address`` checks the bounds
    and the alignment of all accesses, as is needed once their indices have been rewritten.
    """

    warp: int
    fence: str | None = None
    within_buffers: bool = True
    every_address: bool = True


class Fault(NamedTuple):
    """Something wrong in a kernel. ``kind`` is a key of ``FAULTS``, and ``buffers`` are names."""

    kind: str
    buffers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return FAULTS[self.kind].format(*self.buffers)


@dataclass(eq=False)
class Region:
    """The ``size`` bytes of a buffer, from byte ``start`` of the array with the key ``array``."""

    name: str
    array: int
    start: int | Expr
    size: int | Expr
    is_filled_in_bulk: bool = False
    """Whether mbarriers order its writes, so that its reads may come first in the program."""


class Term(NamedTuple):
    """An expression at one place in the kernel, with the values of its parts that never change."""

    expr: Expr
    constant_parts: dict[int, Any]


class Shape(NamedTuple):
    """``rows`` runs of ``width`` bytes, from ``offset`` in an array and ``pitch`` apart.

    Only the first ``lanes`` of a warp give an address, if that is set. With ``is_per_wave``, lane i
    lands i widths after the address.
    """

    offset: Offset
    width: int
    rows: int = 1
    pitch: Offset = ()
    lanes: int | None = None
    is_per_wave: bool = False


class Access:
    """An access to a region. ``shape`` works out its bytes, or gives None if they are unknown.

    ``predicates`` pairs each condition in its statement with whether it must hold.
    """

    def __init__(
        self,
        region: Region,
        kind: Kind,
        shape: Callable[[], Shape | None],
        alignment: int,
        predicates: tuple[tuple[Term, bool], ...],
    ) -> None:
        self.region, self.kind, self.alignment, self.predicates = (
            region,
            kind,
            alignment,
            predicates,
        )
        self._shape, self.constant_parts = shape, dict[int, Any]()

    @cached_property
    def shape(self) -> Shape | None:
        return self._shape()


class Statement(NamedTuple):
    """The accesses that one statement makes, with its reads first."""

    accesses: list[Access]


class Assignment(NamedTuple):
    """Gives a value to the variable or the scalar local with the key ``name``."""

    name: int
    value: Term


class Branch(NamedTuple):
    condition: Term
    arms: list[Body]


class Loop(NamedTuple):
    """A ``for`` loop, whose ``header`` has its start, its extent and its step.

    A ``while`` loop has no ``counter``, and its header is its condition. ``test`` has the accesses
    that the header makes.
    """

    counter: int | None
    header: list[Term]
    test: list[Step]
    body: Body


Step = Statement | Assignment | Branch | Loop | Event | Jump


@dataclass
class Body:
    """Some steps, with a summary of them and of those nested in them."""

    steps: list[Step] = field(default_factory=list)
    matters: bool = False
    """Whether it does more than bind variables, which nothing outside it can see."""
    has_events: bool = False
    """Whether it has a barrier, a commit, a wait or a jump."""
    has_copies: bool = False
    written: set[Region] = field(default_factory=set)

    def include(self, inner: Body) -> None:
        """Add the summary of a nested body."""
        self.matters |= inner.matters
        self.has_events |= inner.has_events
        self.has_copies |= inner.has_copies
        self.written |= inner.written


@dataclass
class Program:
    """A kernel, reduced to what matters in shared memory."""

    body: Body = field(default_factory=Body)
    regions: list[Region] = field(default_factory=list)
    arrays: dict[int, int | Expr] = field(default_factory=dict)
    """The bytes of each shared array, by its key."""
    pointers: list[tuple[Region, Offset]] = field(default_factory=list)
    """Each pointer that stands for a buffer, which must point at the start of its region."""
    threads: dict[int, str] = field(default_factory=dict)
    """The tag of each thread index, by its key."""
    extents: dict[str, Expr] = field(default_factory=dict)
    stores: dict[int, int] = field(default_factory=dict)
    """The number of stores to each scalar local, by its key."""
    most_in_flight: int = 0
    """The most groups of copies that any wait leaves in flight."""
    has_warp_barriers: bool = False
    faults: set[Fault] = field(default_factory=set)
    """The faults that show without running it."""
