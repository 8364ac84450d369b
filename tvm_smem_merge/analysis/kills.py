"""Kill analysis: where a buffer's old contents are dead, although the buffer is read later.

    for k in range(n):
        a[tx] = A[k, tx]          a is killed before this, so it is not live round the loop
        X[k, tx] = a[63 - tx]
        b[tx] = A[k, tx]          and b may take its bytes here

A buffer is dead at a point if every byte that the kernel ever writes to it is written again, after
that point, before it is read. This is proved either by matching footprints symbolically, which
works for any size, or by enumerating the bytes. The position of the allocation is no evidence,
because TVM sinks allocations into loops even when a value crosses iterations.
"""

from collections.abc import Iterable, Sequence

from .footprints import Footprint, FootprintAnalysis, Iteration, Mask
from .indices import IndexExprs
from .outline import Block, LoopStatement, Outline, Statement

# Enough to follow a software pipeline until it has filled every stage.
MAX_ITERATIONS = 8
# Proofs stop, and buffers stay live, after this much work for each statement.
WORK_PER_STATEMENT = 50


class KillAnalysis:
    """Finds the kills of one kernel. ``sizes`` are in bytes, with None for a symbolic size."""

    def __init__(self, outline: Outline, sizes: Sequence[int | None], indices: IndexExprs) -> None:
        self.body, self.sizes, self.footprints = outline.body, sizes, FootprintAnalysis(indices)
        self.max_work = WORK_PER_STATEMENT * max(outline.statements, 100)
        killable = (i for i in self.body.users if outline.allocations[i].may_be_killed)
        self.worthwhile = {buffer for buffer in killable if _may_gain(self.body, buffer)}
        self._all_writes: dict[int, set[Footprint]] = {}

    def kills(self, block: Block, depth: int) -> dict[Statement, list[int]]:
        """Return the buffers that are dead before each item of a block inside ``depth`` loops."""
        dead_before: dict[Statement, list[int]] = {}
        items, is_top = block.items, block is self.body
        for buffer, users in sorted(block.users.items()):
            if buffer not in self.worthwhile:
                continue
            last_read = max((i for i in users if buffer in items[i].reads), default=-1)
            # Try a proof only at the first of a run of writes, where old contents may exist.
            may_hold_data = not is_top
            for position in (i for i in users if i <= last_read):
                rest = (items[i] for i in range(position, last_read + 1))
                is_start = may_hold_data and buffer in items[position].writes
                if is_start and _Proof(self, buffer, depth).holds(rest, is_top):
                    dead_before.setdefault(items[position], []).append(buffer)
                may_hold_data = buffer in items[position].reads
        return dead_before

    def is_dead_before(self, items: Sequence[Statement], buffer: int, depth: int) -> bool:
        """Return whether the buffer's contents before ``items`` are never read in or after them."""
        return _Proof(self, buffer, depth).holds(items, nothing_is_read_after=False)

    def all_writes(self, buffer: int) -> set[Footprint]:
        """Return the footprints of every write to a buffer in the kernel."""
        if buffer not in self._all_writes:
            self._all_writes[buffer] = self.footprints.of_all(self.body, buffer, writing=True)
        return self._all_writes[buffer]


def _may_gain(body: Block, buffer: int) -> bool:
    """Return whether a kill could help: some buffer used during this one's life could share."""
    users = body.users[buffer]
    meanwhile = (item.reads | item.writes for item in body.items[users[0] : users[-1] + 1])
    return not set().union(*meanwhile) <= body.companions(buffer) | {buffer}


class _Proof:
    """An attempt to prove that a buffer is dead at one point, by walking forward from it.

    ``stale`` has the kernel's writes whose old bytes may still be in the buffer, and ``fresh`` has
    the writes that the walk has passed.
    """

    def __init__(self, analysis: KillAnalysis, buffer: int, depth: int) -> None:
        self.analysis, self.footprints = analysis, analysis.footprints
        self.buffer, self.depth = buffer, depth
        self.size = analysis.sizes[buffer]
        self.stale = analysis.all_writes(buffer)
        self.fresh: list[tuple[Footprint, Iteration]] = []

    def holds(self, items: Iterable[Statement], nothing_is_read_after: bool) -> bool:
        """Return whether the buffer is proved dead before ``items``."""
        verdict = self._run(items, ())
        return (nothing_is_read_after or self._is_clean()) if verdict is None else verdict

    def _run(self, items: Iterable[Statement], iteration: Iteration) -> bool | None:
        """Return the verdict, or None if the items leave it open."""
        for item in items:
            self.footprints.work += 1
            if self.footprints.work > self.analysis.max_work:
                return False
            if item.jumps:
                return self._is_clean()
            if self.buffer in item.reads:
                if self._is_clean():
                    return True
                if self._reads_old_bytes(item, iteration):
                    return self._run_first_iterations(item, iteration)
            self._write(item, iteration)
            if not self.stale:
                return True
        return None

    def _run_first_iterations(self, item: Statement, iteration: Iteration) -> bool:
        """Continue the proof through a loop's first iterations, one at a time."""
        if not isinstance(item, LoopStatement) or item.variable is None or item.effects:
            return False
        counter = self.footprints.indices.of(item.variable)
        for value in (counter.values or ())[:MAX_ITERATIONS]:
            verdict = self._run(item.blocks[0].items, (*iteration, (counter, value)))
            if verdict is not None:
                return verdict
        return self._is_clean()

    def _write(self, item: Statement, iteration: Iteration) -> None:
        """Record an item's writes, except those that depend on an outer loop or an unknown."""
        for footprint in self.footprints.of(item, self.buffer, writing=True):
            depths = (var.depth for var in footprint.variables() if var.depth is not None)
            if footprint.start is None or min(depths, default=self.depth) < self.depth:
                continue
            self.fresh.append((footprint, iteration))
            if not iteration:
                self.stale = {old for old in self.stale if not footprint.includes(old)}

    def _is_clean(self) -> bool:
        """Return whether all of the old contents have been overwritten."""
        return self._old_bytes() == 0

    def _reads_old_bytes(self, item: Statement, iteration: Iteration) -> bool:
        if not self.size or (old := self._old_bytes()) is None:
            return True
        reads = self.footprints.of(item, self.buffer, writing=False)
        masks = (self.footprints.may(footprint, self.size, iteration) for footprint in reads)
        return any(mask is None or mask & old for mask in masks)

    def _old_bytes(self) -> Mask | None:
        """Return the bytes that may still be old, or None if any may."""
        if not self.size or not self.fresh:
            return None
        unwritten, ever_written = (1 << self.size) - 1, 0
        for footprint, iteration in self.fresh:
            unwritten &= ~(self.footprints.must(footprint, self.size, iteration) or 0)
        for footprint in self.stale if unwritten else ():
            written = self.footprints.may(footprint, self.size)
            ever_written |= -1 if written is None else written
        return unwritten & ever_written
