"""Lists every access of a kernel to shared and global memory, as the optimisations need them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import Buffer

from ..ir import effects, tree
from ..ir.tree import Path, is_global
from ..ir.vectors import lane
from .aliases import Aliases
from .outline import Access, Scope


class Span(NamedTuple):
    """The statements from the start of the one at ``first`` to the end of the one at ``last``."""

    first: Path
    last: Path

    @classmethod
    def of(cls, path: Path) -> Span:
        """Return the span of one statement."""
        return cls(path, path)

    @classmethod
    def between(cls, definition: Path, use: Path) -> Span:
        """Return all that may run between a definition and a use, over back edges too."""
        if tree.is_within(definition, use):
            return cls.of(use)
        return cls(definition, use[: tree.common_depth(definition, use) + 1])

    @property
    def end(self) -> tuple[float, ...]:
        """A path that sorts after every statement of the span."""
        return (*self.last, math.inf)

    def holds_any(self, paths: Sequence[Path]) -> bool:
        """Return whether any of some sorted paths is in the span."""
        return bisect_left(paths, self.first) < bisect_left(paths, self.end)


class Store(NamedTuple):
    """A store to any buffer, with the accesses to shared and global memory that it makes."""

    path: Path
    stmt: tirx.BufferStore
    scope: Scope
    accesses: list[Access]


class AccessTable:
    """Holds the accesses of one kernel. Every list is in program order, which is the paths' order.

    A view counts as the buffer at whose start it lies, which is called its root.
    """

    def __init__(self, aliases: Aliases) -> None:
        self.roots = {**aliases.roots}
        self.accesses: list[Access] = []
        self.stores: dict[Buffer, list[Store]] = {}
        self.changing = {*aliases.unknown}
        """The global buffers that the kernel may write."""
        self.obstacles = dict.fromkeys(aliases.unknown, "it may overlap another buffer")
        """For each buffer whose accesses are not all listed, or must stay as they are, why."""
        self.unlisted: list[Path] = []
        """The statements with an access that could not be listed."""
        self.partly_listed: set[Buffer] = set()
        """The buffers that are read through an index whose lanes cannot be taken apart."""
        self.side_effects: list[Path] = []
        """The jumps, and the calls that might order one thread's accesses with another's."""
        self.external_syncs: list[Path] = []
        """The statements that may wait for, or signal to, something outside the block."""
        self.jump_scopes: list[Scope] = []
        self.has_async_copies = False
        """Whether the kernel's author wrote asynchronous copies."""
        self._by_buffer: dict[Buffer, list[Access]] = {}

    def root(self, buffer: Buffer) -> Buffer:
        """Return the buffer that a view lies on, or the buffer itself."""
        return self.roots.get(buffer, buffer)

    def of(self, buffer: Buffer) -> list[Access]:
        """Return all accesses to a buffer."""
        return self._by_buffer.get(buffer, [])

    def within(self, buffer: Buffer, path: Path) -> list[Access]:
        """Return the accesses to a buffer in one statement."""
        return self.during(buffer, Span.of(path))

    def during(self, buffer: Buffer, span: Span) -> list[Access]:
        """Return the accesses to a buffer in a span."""
        accesses, ends = self.of(buffer), (span.first, span.end)
        first, last = (bisect_left(accesses, end, key=lambda access: access.path) for end in ends)
        return accesses[first:last]

    def stores_in(self, buffer: Buffer, span: Span) -> list[Store]:
        """Return the stores to a buffer in a span."""
        stores, ends = self.stores.get(buffer, []), (span.first, span.end)
        first, last = (bisect_left(stores, end, key=lambda store: store.path) for end in ends)
        return stores[first:last]

    def add(self, access: Access) -> None:
        """List an access. One through a vector of indices is listed lane by lane."""
        buffer, index = access.buffer, access.index
        if (lanes := index.ty.dtype.lanes) > 1:
            if access.writes or not is_global(buffer):
                self.obstruct(buffer, access.path, "it is accessed through a vector of indices")
            for number in range(lanes):
                if (scalar := lane(index, tirx.const(number, "int32"))) is not None:
                    self.add(replace(access, index=scalar))
                else:
                    self.partly_listed.add(buffer)
            return
        if is_global(buffer):
            if access.writes:
                self.changing.add(buffer)
        elif not effects.is_pure(index):
            self.obstruct(buffer, access.path, "an index into it has a side effect")
        self.accesses.append(access)
        self._by_buffer.setdefault(buffer, []).append(access)

    def obstruct(self, buffer: Buffer, path: Path, reason: str) -> None:
        """Note that the statement at ``path`` uses a buffer in a way that is not listed."""
        self.obstacles.setdefault(buffer, reason)
        self.unlisted.append(path)
        if tree.is_global(buffer):
            self.changing.add(buffer)
