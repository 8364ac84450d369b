"""Turns copies from global to shared memory into ones that bypass registers.

Each is waited for before its thread next uses the buffer or may synchronise. To every thread it
then looks just as the ordinary copy did, so the kernel's own barriers are enough.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..analysis.outline import Block, Statement
from ..analysis.proofs import Coverage, IndexProver
from ..analysis.survey import Access, is_global
from ..ir.tree import Edit, Path, Stmt, Var
from .chunks import Chunk, chunk_of
from .instructions import Instruction


@dataclass
class Conversion:
    """``verdicts`` says for each copy whether it was made direct, and how or why not."""

    edits: list[tuple[Path, Edit]] = field(default_factory=list)
    verdicts: list[tuple[Var, tuple[bool, str]]] = field(default_factory=list)
    widened: set[Path] = field(default_factory=set)
    """The stores whose loop became one chunk."""

    def refuse(self, buffer: Var, reason: str) -> None:
        self.verdicts.append((buffer, (False, reason)))


def convert(facts: IndexProver, instruction: Instruction | None) -> Conversion:
    survey, result = facts.survey, Conversion()
    chunks: dict[Access, Chunk] = {}
    for transfer in survey.transfers:
        if is_global((own := transfer.accesses[0]).buffer):
            continue
        if instruction is None:
            chunk: Chunk | str = "the target has no such instruction"
        elif survey.has_async_copies:
            chunk = "the kernel has asynchronous copies of its own, which a wait would stall"
        else:
            chunk = survey.obstacles.get(own.buffer) or chunk_of(transfer, facts, instruction.sizes)
        if isinstance(chunk, str):
            result.refuse(own.buffer, chunk)
        else:
            chunks[own] = chunk
    if instruction and chunks:
        _Placer(facts, instruction, chunks, result).place(survey.outline.body)
    for own in chunks:
        result.refuse(own.buffer, "a wait would have to follow each element")
    return result


class _Placer:
    """Takes from ``chunks`` those that it converts."""

    def __init__(
        self,
        facts: IndexProver,
        instruction: Instruction,
        chunks: dict[Access, Chunk],
        result: Conversion,
    ) -> None:
        self.facts, self.instruction, self.chunks, self.result = facts, instruction, chunks, result
        self.buffers = [each.buffer for each in facts.survey.outline.allocations]

    def place(self, block: Block) -> None:
        in_flight: dict[int, Coverage] = {}
        wait, survey, last = self.instruction.wait(), self.facts.survey, block.path
        for item in block.items:
            # A call may synchronise, as within a warp, although it has no item of its own.
            if in_flight and survey.has_effects(last, item.path):
                self.result.edits.append((last, lambda stmt: [stmt, *wait]))
                in_flight = {}
            last, has_effects = item.path, survey.has_effects(item.path, (*item.path, math.inf))
            is_plain = item.only_accesses and not item.jumps and not has_effects
            if in_flight and not (is_plain and self._passes(item, in_flight)):
                self.result.edits.append((item.path, lambda stmt: [*wait, stmt]))
                in_flight = {}
            if not is_plain:
                for inner in item.blocks:
                    self.place(inner)
                continue
            for buffer in sorted(item.writes - item.reads):
                writes = self._writes(item, buffer)
                if self._converts(writes) and buffer not in in_flight:
                    in_flight[buffer] = Coverage(self.facts)
                    in_flight[buffer].add(writes)
        if in_flight:
            self.result.edits.append((last, lambda stmt: [stmt, *wait]))

    def _writes(self, item: Statement, buffer: int) -> list[tuple[Access, Path]]:
        return [(a, item.path) for a in self.facts.survey.within(self.buffers[buffer], item.path)]

    def _passes(self, item: Statement, in_flight: dict[int, Coverage]) -> bool:
        """Return whether the item can run before the copies in flight have landed."""
        return not item.reads & in_flight.keys() and all(
            in_flight[buffer].add(self._writes(item, buffer))
            for buffer in item.writes & in_flight.keys()
        )

    def _converts(self, writes: list[tuple[Access, Path]]) -> bool:
        """Copies in flight land in any order, so none may overlap another write."""
        ready = [(own, self.chunks.pop(own)) for own, _ in writes if own in self.chunks]
        if ready and not self.facts.are_disjoint(writes):
            reason = "it cannot be proved to write each element only once"
            self.result.refuse(ready[0][0].buffer, reason)
            return False
        self.result.edits[:0] = self._edits(ready)
        return bool(ready)

    def _edits(self, ready: list[tuple[Access, Chunk]]) -> Iterator[tuple[Path, Edit]]:
        for own, chunk in ready:
            how = f"filled by {self.instruction.name}, {chunk.size // chunk.parts} bytes at a time"
            self.result.verdicts.append((own.buffer, (True, how)))
            if chunk.path != own.path:
                self.result.widened.add(own.path)
            yield chunk.path, _replacing(self.instruction.copy(chunk))


def _replacing(new: Stmt) -> Edit:
    return lambda _: [new]
