"""Every access of a kernel to shared and global memory, as the optimisations need them."""

import math
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Var
from tvm.tirx import Buffer

from ..ir import effects, pointers, tree
from ..ir.tensor_maps import TensorMap, tensor_maps_in
from ..ir.tree import Path, is_global
from ..ir.vectors import lane
from .outline import Access


class Aliases(NamedTuple):
    """``roots`` has the buffer at whose start a view lies. ``unknown`` ones may overlap anyhow."""

    roots: dict[Buffer, Buffer]
    unknown: set[Buffer]
    tensor_maps: dict[Var, TensorMap]


def aliases_in(func: tirx.PrimFunc) -> Aliases:
    """Views of global memory and tensor maps are made on the host, and no kernel shows them."""
    roots, unknown, _ = aliases = Aliases({}, set(), tensor_maps_in(func.body))
    for view in tree.find_all(func.body, tirx.DeclBuffer):
        pointer = pointers.resolve(view.data, tree.is_buffer)
        if pointer and pointer.offset == () and tree.is_buffer(base := pointer.base):
            roots[view.buffer] = roots.get(base, base)
        elif is_global(view.buffer):
            bases = filter(tree.is_buffer, tree.find_all(view.data, ir.Var))
            unknown |= {view.buffer, *(roots.get(each, each) for each in bases)}
    return aliases


class Transfer(NamedTuple):
    """A store that may be a copy between global and shared memory. ``accesses[0]`` is its own."""

    store: tirx.BufferStore
    accesses: list[Access]


class AccessTable:
    """Accesses are in program order, which is the order of their paths, and name root buffers.

    ``obstacles`` says why a buffer's accesses are not all listed, or must stay where they are.
    ``changing`` has the global buffers that the kernel may write.
    """

    def __init__(self, aliases: Aliases) -> None:
        self.roots, self.changing = {**aliases.roots}, {*aliases.unknown}
        self.obstacles = dict.fromkeys(aliases.unknown, "it may overlap another buffer")
        self.accesses: list[Access] = []
        self.transfers: list[Transfer] = []
        self.impure_calls: list[Path] = []
        """The statements with a call that might order one thread's accesses with another's."""
        self.unlisted: set[Buffer] = set()
        """The buffers with an access whose index cannot be taken apart."""
        self.has_async_copies = False
        self._by_buffer: dict[Buffer, list[Access]] = {}

    def root(self, buffer: Buffer) -> Buffer:
        return self.roots.get(buffer, buffer)

    def of(self, buffer: Buffer) -> list[Access]:
        return self._by_buffer.get(buffer, [])

    def within(self, buffer: Buffer, path: Path) -> list[Access]:
        """Return a buffer's accesses in one statement."""
        accesses, past = self.of(buffer), (*path, math.inf)
        first, last = (bisect_left(accesses, p, key=lambda a: a.path) for p in (path, past))
        return accesses[first:last]

    def has_impure_calls(self, first: Path, past: tuple[float, ...]) -> bool:
        return bisect_left(self.impure_calls, first) < bisect_left(self.impure_calls, past)

    def add(self, access: Access) -> None:
        """A vector of indices is listed lane by lane."""
        buffer, index = access.buffer, access.index
        if (lanes := index.ty.dtype.lanes) > 1:
            if access.writes or not is_global(buffer):
                self.obstruct(buffer, "it is accessed through a vector of indices")
            for each in (lane(index, tirx.const(i, "int32")) for i in range(lanes)):
                if each is None:
                    self.unlisted.add(buffer)
                else:
                    self.add(replace(access, index=each))
            return
        if is_global(buffer):
            self.changing |= {buffer} if access.writes else set()
        elif not effects.is_pure(index):
            self.obstruct(buffer, "an index into it has a side effect")
        self.accesses.append(access)
        self._by_buffer.setdefault(buffer, []).append(access)

    def obstruct(self, buffer: Buffer, reason: str) -> None:
        self.obstacles.setdefault(buffer, reason)
        self.changing |= {buffer} if is_global(buffer) else set()
