"""A plan's offsets as the generated code has them: in whole words, and maybe as expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import tvm
from tvm import tirx

from ..planner.model import Plan
from ..planner.search import align
from .read import Reading
from .tree import Expr

NAME = "buf_shmem"


@dataclass(frozen=True)
class Pool:
    """All in bytes. ``word`` is the size of the elements that it is declared with."""

    offsets: Sequence[int | Expr]
    size: int | Expr
    alignment: int
    word: int
    dynamic: bool

    @property
    def scope(self) -> str:
        return "shared.dyn" if self.dynamic else "shared"


def lay_out(reading: Reading, plan: Plan, dynamic: bool, widest_word: int) -> Pool:
    alignment = max(16, *(buffer.alignment for buffer in reading.kernel.buffers))
    word = min(alignment, widest_word)
    if plan.above is not None:
        return Pool(*_stacked(reading, plan.above), alignment, word, dynamic)
    # TVM cannot allocate nothing, and a pointer to an unused buffer may still be taken.
    return Pool(plan.offsets, align(max(plan.size, 1), word), alignment, word, dynamic)


def _stacked(reading: Reading, above: Sequence[Sequence[int]]) -> tuple[list[int | Expr], Expr]:
    """Return the offsets and the size, each the top of a stack of buffers."""
    buffers, analyzer = reading.kernel.buffers, tvm.sym.Analyzer()
    offsets: dict[int, int | Expr] = {}

    def top(indices: Sequence[int]) -> int | Expr:
        # One that another of them lies above cannot be the highest.
        highest = set(indices).difference(*(above[i] for i in indices))
        ends = [offset(i) + reading.sizes[i] for i in sorted(highest)]
        if all(isinstance(end, int) for end in ends):
            return max(ends, default=0)
        return analyzer.simplify(reduce(tirx.max, ends))

    def offset(index: int) -> int | Expr:
        if index not in offsets:
            alignment = buffers[index].alignment
            start = (top(above[index]) + alignment - 1) // alignment * alignment
            offsets[index] = start if isinstance(start, int) else analyzer.simplify(start)
        return offsets[index]

    everything = range(len(buffers))
    return [offset(index) for index in everything], top(everything)
