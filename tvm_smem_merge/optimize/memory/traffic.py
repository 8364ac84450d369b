"""Models what accesses cost: wavefronts in shared memory, and sectors in global memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...analysis.outline import Access
from ...devices import MemoryModel
from .sampling import Sampler

IDLE = -1
"""In place of an address, for a lane that makes no access."""


class Count(NamedTuple):
    """Wavefronts or sectors, and the fewest that the same bytes could take."""

    actual: float = 0
    ideal: float = 0

    @property
    def excess(self) -> float:
        return self.actual - self.ideal


@dataclass(frozen=True)
class Phases:
    """Each row has the distinct words, by byte address, that shared memory is asked for at once."""

    words: Any
    weights: Any
    memory: MemoryModel

    def __add__(self, other: "Phases") -> "Phases":
        words = np.concatenate([self.words, other.words])
        return Phases(words, np.concatenate([self.weights, other.weights]), self.memory)

    def wavefronts(self, moved: Callable[[Any], Any] = lambda address: address) -> Count:
        """Count the wavefronts under a layout. A phase takes one per word in its busiest bank."""
        count = self.memory.banks
        banks = np.where(self.words == IDLE, count, moved(self.words) // self.memory.word % count)
        cells = (np.arange(len(banks))[:, None] * (count + 1) + banks).ravel()
        depths = np.bincount(cells, minlength=len(banks) * (count + 1)).reshape(-1, count + 1)
        deepest = depths[:, :count].max(axis=1, initial=0)
        return Count(float(deepest @ self.weights), float(self.weights.sum()))

    def strides(self) -> list[int]:
        """Return the commonest gaps between a phase's words. A row's length is often among them."""
        ordered = np.sort(self.words, axis=1)
        gaps = np.diff(ordered, axis=1)[ordered[:, :-1] != IDLE]
        values, counts = np.unique(gaps[gaps > self.memory.word], return_counts=True)
        return values[np.argsort(-counts, kind="stable")][:3].tolist()


class Request(NamedTuple):
    """Runs of one instruction. ``starts`` has a row for each run, and each thread's first byte.

    Each run stands for ``weight`` real ones.
    """

    starts: Any
    width: int
    weight: float
    writes: bool


def sectors_of(accesses: Sequence[Access], sampler: Sampler) -> Count:
    """Return the sectors that one block's accesses to global memory take."""
    total = np.zeros(2)
    for starts, width, weight, _ in requests_of(accesses, sampler):
        total += np.multiply(sectors(starts, width, sampler.memory), weight)
    return Count(*map(float, total))


def active_warps(starts: Any, memory: MemoryModel) -> int:
    """Return how many warps take part, over all the runs of an instruction."""
    return int((_in_groups(starts, memory.warp) != IDLE).any(axis=1).sum())


def sectors(starts: Any, width: int, memory: MemoryModel) -> Count:
    """Count the sectors of some runs of an instruction. ``starts`` has a column per thread."""
    warps = _in_groups(starts, memory.warp)
    touched = _distinct(np.where(warps == IDLE, IDLE, warps // memory.sector)) != IDLE
    wanted = (_distinct(warps) != IDLE).sum(axis=1) * width
    return Count(int(touched.sum()), int((-(-wanted // memory.sector)).sum()))


def phases(requests: Iterable[Request], memory: MemoryModel) -> Phases:
    """Return the phases in which shared memory serves some requests."""
    banks, word = memory.banks, memory.word
    rows, weights = [np.full(banks, IDLE)], [np.zeros(1)]
    for starts, width, weight, writes in requests:
        if width == memory.widest and not writes:
            order = (4 * np.array(memory.wide_reads)[:, None] + np.arange(4)).ravel()
            runs, starts = len(starts), _in_groups(starts, len(order))[:, order]
            starts = starts.reshape(runs, -1) if runs else starts
        words = np.arange(0, width, word)
        lanes = _in_groups(starts, banks // len(words))[:, :, None]
        rows.append(np.where(lanes == IDLE, IDLE, lanes // word * word + words))
        weights.append(np.full(len(lanes), weight))
    words = _distinct(np.concatenate([each.reshape(-1, banks) for each in rows]))
    # Most phases come up on many iterations and in many warps.
    _, first, which = np.unique(words @ _MIXERS[:banks], return_index=True, return_inverse=True)
    words, totals = words[first], np.bincount(which, np.concatenate(weights))
    is_used = (words != IDLE).any(axis=1)
    return Phases(words[is_used], totals[is_used], memory)


_MIXERS = np.random.default_rng(0).integers(1 << 40, size=64)


def requests_of(accesses: Sequence[Access], sampler: Sampler) -> Iterator[Request]:
    """Yield the instructions that some accesses become, on a sample of their runs."""
    memory = sampler.memory
    for access, indices, pitches, active, weight in sampler.samples(accesses):
        starts, pitch = indices * access.unit, pitches * access.unit
        if access.form == "fragment":
            # As in the mma layouts, a phase takes 8 rows of operands or 4 rows of accumulators.
            width = min(access.width, 32 if access.unit == 4 else 16)
            leaders = active & (np.arange(sampler.threads) % memory.warp == 0)
            rows = starts[leaders][:, None] + pitch[leaders][:, None] * np.arange(access.rows)
            for column in range(0, access.width, width):
                yield Request(rows + column, width, weight, access.writes)
            continue
        widest = memory.widest
        if access.form == "plain" and (starts[active] % _piece(access.width, widest)).any():
            widest = min(access.unit, widest)  # TVM loads a misaligned vector by lanes
        for row in range(access.rows):
            firsts = np.where(active, np.abs(starts + row * pitch), IDLE)
            yield from split(Request(firsts, access.width, weight, access.writes), widest)


def split(request: Request, widest: int) -> Iterator[Request]:
    """Yield the instructions of at most ``widest`` bytes that a wider access is made of."""
    width = _piece(request.width, widest)
    for column in range(0, request.width, width):
        starts = np.where(request.starts == IDLE, IDLE, request.starts + column)
        yield request._replace(starts=starts, width=width)


def _piece(width: int, widest: int) -> int:
    return min(width & -width, widest)


def _in_groups(starts: Any, size: int) -> Any:
    if spare := -starts.shape[1] % size:
        starts = np.pad(starts, ((0, 0), (0, spare)), constant_values=IDLE)
    return starts.reshape(-1, size)


def _distinct(rows: Any) -> Any:
    """Return each row in order, with its repeats idle."""
    rows = np.sort(rows, axis=1)
    rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = IDLE
    return rows
