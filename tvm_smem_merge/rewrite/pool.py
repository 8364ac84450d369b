"""A plan's offsets as the generated code has them: in whole words, and maybe as expressions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer

from ..analysis.outline import Allocation
from ..analysis.planner_input import PlannerInput
from ..devices import Backend
from ..errors import CannotPool
from ..ir.dtypes import element_bits
from ..ir.tree import declared
from ..planner.model import Plan
from ..planner.search import align

NAME = "buf_shmem"


@dataclass(frozen=True)
class Array:
    """A declaration that holds ``size`` bytes of the pool, from ``start`` on."""

    name: str
    dtype: str
    start: int
    size: int | Expr

    @property
    def unit(self) -> int:
        return element_bits(tvm.DataType(self.dtype)) // 8


@dataclass(frozen=True)
class Pool:
    """Buffer ``i`` lies in ``arrays[homes[i]]``, at byte ``offsets[i]`` of the whole pool."""

    arrays: Sequence[Array]
    homes: Sequence[int]
    offsets: Sequence[int | Expr]
    alignment: int
    dynamic: bool

    @property
    def size(self) -> int | Expr:
        return self.arrays[-1].start + self.arrays[-1].size if self.arrays else 0

    def declare(self, array: Array) -> Buffer:
        count = array.size // array.unit
        return declared(array.name, count, array.dtype, self.scope, self.alignment)

    @property
    def scope(self) -> str:
        return "shared.dyn" if self.dynamic else "shared"


def lay_out(given: PlannerInput, plan: Plan, dynamic: bool, backend: Backend) -> Pool:
    """Return a pool of one array."""
    alignment = max(16, *(buffer.alignment for buffer in given.kernel.buffers))
    word = min(alignment, backend.widest_word)
    if backend.access == "words":
        word = _widest_word(given.outline.allocations, backend)
    granule = word if given.outline.own_bytes is None else max(alignment, _granule(given))
    # TVM cannot allocate nothing, and a pointer to an unused buffer may still be taken.
    constant = plan.offsets, align(max(plan.size, 1), granule)
    offsets, size = constant if plan.above is None else _stacked(given, plan.above)
    array = Array(NAME, f"uint32x{word // 4}" if word > 4 else f"uint{word * 8}", 0, size)
    return Pool([array], [0] * len(offsets), offsets, alignment, dynamic)


def _granule(given: PlannerInput) -> int:
    """The author's own pool starts where ours ends, and must be no less aligned than it was."""
    unmerged = sum(buffer.size for buffer in given.kernel.buffers)
    return min(unmerged & -unmerged, 1024)


def _widest_word(allocations: Iterable[Allocation], backend: Backend) -> int:
    sizes = (1 if a.addressed else max(1, a.buffer.ty.dtype.dtype.bits // 8) for a in allocations)
    return min(backend.widest_word, *sizes)


def array_kind(allocation: Allocation) -> str:
    """Return the type of an array that can hold the buffer, with at most a cast of its bits."""
    dtypes = (buffer.ty.dtype.dtype for buffer in (allocation.buffer, *allocation.views))
    dtype = max(dtypes, key=lambda each: min(each.bits, 16))  # raw bytes stand for their view
    if element_bits(dtype.with_lanes(1)) < 8:
        raise CannotPool(f"{allocation.buffer.name!r} has elements of less than a byte")
    if dtype.bits == 32:
        return "uint32"  # a float need not keep an integer's bits, and may not be a constant NaN
    return str(dtype if dtype.bits == 8 else dtype.with_lanes(1))  # WGSL has int8x4, but no int8


def lay_out_by_overlap(given: PlannerInput, plan: Plan, backend: Backend) -> Pool:
    """Each set of overlapping buffers gets an array, so that LLVM knows what cannot alias."""
    allocations, sets = given.outline.allocations, _overlapping(given, plan)
    words = (_widest_word((allocations[i] for i in each), backend) for each in sets)
    homes = [(f"uint{8 * word}", each) for word, each in zip(words, sets, strict=True)]
    return _in_arrays(given, plan, homes, least=1)


def lay_out_by_kind(given: PlannerInput, plan: Plan, kinds: Sequence[str]) -> Pool:
    """Each kind gets an array. Vectors stay whole where they overlap nothing else."""
    members: dict[str, list[int]] = {}
    for overlapping in _overlapping(given, plan):
        allocations = [given.outline.allocations[i] for i in overlapping]
        first, *others = {b.ty.dtype.dtype for a in allocations for b in (a.buffer, *a.views)}
        is_whole = (
            first.lanes in (2, 4) and not others and not any(a.addressed for a in allocations)
        )
        for i in overlapping:
            members.setdefault(str(first) if is_whole else kinds[i], []).append(i)
    return _in_arrays(given, plan, sorted(members.items(), key=lambda each: min(each[1])), least=16)


def _overlapping(given: PlannerInput, plan: Plan) -> list[list[int]]:
    """Return the buffers in sets that share no byte, each in the order of their offsets."""
    sets, end = list[list[int]](), 0
    for i in sorted(range(len(plan.offsets)), key=plan.offsets.__getitem__):
        size = given.kernel.buffers[i].size
        if not sets or (size and 0 < end <= plan.offsets[i]):
            sets.append([])
        sets[-1].append(i)
        end = max(end, plan.offsets[i] + size if size else 0)
    return sets


def _in_arrays(
    given: PlannerInput, plan: Plan, homes: Sequence[tuple[str, list[int]]], least: int
) -> Pool:
    """``homes`` share no bytes, so closing up the gaps in each changes no overlap."""
    buffers, arrays = given.kernel.buffers, list[Array]()
    offsets, numbers, start = list(plan.offsets), [0] * len(buffers), 0
    for number, (dtype, members) in enumerate(homes):
        step, shift, end = max(buffers[i].alignment for i in members), 0, 0
        for i in members:
            shift += max(0, offsets[i] - shift - end) // step * step
            end = max(end, offsets[i] - shift + buffers[i].size)
            offsets[i], numbers[i] = offsets[i] + start - shift, number
        # WebGPU rounds each array up to 16 bytes, and LLVM aligns one to its size, up to 16.
        size = align(end := max(end, least, step), min(16, 1 << (end - 1).bit_length()))
        arrays.append(Array(f"{NAME}_{dtype}" if homes[1:] else NAME, dtype, start, size))
        start += size
    return Pool(arrays, numbers, offsets, 16, dynamic=False)


def _stacked(
    given: PlannerInput, above: Sequence[Sequence[int]]
) -> tuple[list[int | Expr], int | Expr]:
    """Return the offsets and the size, each the top of a stack of buffers."""
    buffers, analyzer = given.kernel.buffers, tvm.sym.Analyzer()
    offsets: dict[int, int | Expr] = {}

    def top(indices: Sequence[int]) -> int | Expr:
        # One that another of them lies above cannot be the highest.
        highest = set(indices).difference(*(above[i] for i in indices))
        ends = [offset(i) + given.sizes[i] for i in sorted(highest)]
        if len(constants := [end for end in ends if isinstance(end, int)]) == len(ends):
            return max(constants, default=0)
        return analyzer.simplify(reduce(tirx.max, ends))

    def offset(index: int) -> int | Expr:
        if index not in offsets:
            alignment = buffers[index].alignment
            start = (top(above[index]) + alignment - 1) // alignment * alignment
            offsets[index] = start if isinstance(start, int) else analyzer.simplify(start)
        return offsets[index]

    everything = range(len(buffers))
    return [offset(index) for index in everything], top(everything)
