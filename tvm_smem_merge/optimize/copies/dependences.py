"""Places the barriers that remapped copies need, as other threads now make their accesses.

    a[tx * 8 + i] = A[tx * 8 + i]      after a remapping, another thread writes this element,
    X[tx] = a[tx * 8]                  so a barrier must come before this read

Two accesses to a buffer must be ordered if either is remapped and either writes. The exception is
a set of writes in one block that are proved disjoint, which conflict only across iterations.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tvm.tirx import Buffer

from ...analysis.outline import Block, LoopStatement, Statement
from ...analysis.planner_input import Site
from ...ir.tree import Path
from ...planner import model
from ...planner.bits import mask_of
from ..analyzed import AnalyzedKernel
from ..protocol import sites_for
from .nests import Nest
from .recognition import Copy

Remapped = tuple[Copy, Nest]
"""A copy, and the nest that it is remapped from."""


class _Kind(NamedTuple):
    """A kind of access. Writes that are proved disjoint from each other name their block."""

    buffer: int | Buffer
    writes: bool
    is_remapped: bool
    disjoint_in: Block | None = None

    def conflicts_with(self, other: "_Kind") -> bool:
        are_disjoint = self.disjoint_in is not None and self.disjoint_in is other.disjoint_in
        is_new = self.is_remapped or other.is_remapped
        return is_new and (self.writes or other.writes) and not are_disjoint


def barrier_sites(kernel: AnalyzedKernel, copies: Sequence[Remapped]) -> set[Hashable]:
    """Return the sites, before and after the copies' roots, that need a barrier."""
    return set(sites_for(_Dependences(kernel, copies).ordering())) if copies else set()


def needing_barriers(kernel: AnalyzedKernel, copies: Sequence[Remapped]) -> set[int]:
    """Return the shared buffers whose copies cannot be remapped without adding a barrier."""
    needing: set[int] = set()
    # One barrier may serve several buffers, so ask again without those that are known to need one.
    while sites := barrier_sites(kernel, copies):
        roots = {site.path for site in sites if isinstance(site, Site)}
        needing.update(
            buffer for copy, _ in copies if copy.root in roots for buffer in copy.buffers
        )
        copies = [(copy, nest) for copy, nest in copies if needing.isdisjoint(copy.buffers)]
    return needing


class _Dependences:
    """Writes the kernel as an ``Ordering``. Each kind of access has a start and an end token."""

    def __init__(self, kernel: AnalyzedKernel, copies: Sequence[Remapped]) -> None:
        self.kernel, self.tokens = kernel, dict[Hashable, int]()
        self.kinds: dict[int | Buffer, set[_Kind]] = {}
        self.disjoint_writes: list[tuple[_Kind, int]] = []
        """Each write that is proved disjoint, with its depth in loops. Its use is numbered next."""
        self.depth = 0
        self.remapped: dict[Path, set[tuple[int | Buffer, bool]]] = {}
        for copy, nest in copies:
            written = kernel.table.root(copy.nest.destination.source)
            uses = self.remapped.setdefault(copy.root, set())
            uses.add((kernel.positions.get(written, written), True))
            uses.update((i, False) for i in kernel.shared_buffers_in(nest.expressions))
        self.buffers = {buffer for uses in self.remapped.values() for buffer, _ in uses}
        self.outputs = [buffer for buffer in self.buffers if not isinstance(buffer, int)]
        self.ancestors = {root[:depth] for root in self.remapped for depth in range(len(root))}

    def ordering(self) -> model.Ordering:
        body = self._body(self.kernel.outline.body)
        pairs = frozenset(
            (self._token("end", earlier), self._token("start", later))
            for kinds in self.kinds.values()
            for earlier, later in product(kinds, repeat=2)
            if earlier.conflicts_with(later)
        )
        return model.Ordering(body, len(self.tokens), pairs, tuple(self._across_iterations()))

    def _across_iterations(self) -> Iterator[model.Hazard]:
        """Yield the hazards between disjoint writes in different iterations of a loop."""
        numbered = list(enumerate(self.disjoint_writes, start=1))
        for later, (kind, loops) in numbered:
            earlier = mask_of(
                number
                for number, (other, _) in numbered
                if (other.buffer, other.disjoint_in) == (kind.buffer, kind.disjoint_in)
                and (other.is_remapped or kind.is_remapped)
            )
            for depth, distance in product(range(loops), (1, 2)):
                yield model.Hazard(earlier, later, depth, distance)

    def _token(self, *name: Hashable) -> int:
        return self.tokens.setdefault(name, len(self.tokens))

    def _body(self, block: Block) -> model.Body:
        nodes: list[model.Node] = []
        for item in block.items:
            if item.event:
                nodes.append(item.event)
            elif item.path in self.remapped:
                before, after = (model.BarrierSite(Site(item.path, end)) for end in (False, True))
                nodes += [before, *self._uses(item, block), after]
            elif item.path in self.ancestors:
                nodes += self._compound(item)
            else:
                nodes += self._uses(item, block)
                nodes += (model.Exit(jump, everyone=False) for jump in sorted(item.jumps))
        return tuple(nodes)

    def _compound(self, item: Statement) -> list[model.Node]:
        """Return a loop or a branch around a remapped copy, with the accesses in its header."""
        header = self._uses(Statement(item.path, item.effects), None)
        is_loop = isinstance(item, LoopStatement)
        self.depth += is_loop
        first, *rest = map(self._body, item.blocks)
        self.depth -= is_loop
        if is_loop:
            return [*header, model.Loop((*first, *header)), *header]
        return [*header, model.Branch(first, rest[0] if rest else ())]

    def _uses(self, item: Statement, block: Block | None) -> list[model.Node]:
        kinds = list(self._kinds_of(item, block))
        if not kinds:
            return []
        starts, ends = (frozenset(self._token(end, k) for k in kinds) for end in ("start", "end"))
        nodes: list[model.Node] = [model.Use(starts), model.Use(ends)]
        for kind in kinds:
            self.kinds.setdefault(kind.buffer, set()).add(kind)
            if kind.disjoint_in is not None:
                self.disjoint_writes.append((kind, self.depth))
                nodes.append(model.Use(number=len(self.disjoint_writes)))
        return nodes

    def _kinds_of(self, item: Statement, block: Block | None) -> Iterator[_Kind]:
        kernel = self.kernel
        remapped = self.remapped.get(item.path, set())
        uses: set[tuple[int | Buffer, bool]] = {(buffer, False) for buffer in item.reads}
        uses |= {(buffer, True) for buffer in item.writes}
        if block is not None:
            uses |= {(out, True) for out in self.outputs if kernel.table.within(out, item.path)}
        for name, writes in sorted(uses | remapped, key=lambda use: (hash(use[0]), use[1])):
            if name in self.buffers:
                buffer = kernel.buffer_at(name) if isinstance(name, int) else name
                is_disjoint = (
                    writes
                    and block is not None
                    and item.only_accesses
                    and kernel.overlap.writes_are_disjoint(block, buffer)
                )
                yield _Kind(
                    name, writes, (name, writes) in remapped, block if is_disjoint else None
                )
