"""Turns a plan into the arrays that the generated code declares, and the offsets into them.

Sizes are rounded up to whole words. With symbolic sizes, the offsets become expressions.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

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
        """The bytes in one element."""
        return element_bits(tvm.DataType(self.dtype)) // 8


@dataclass(frozen=True)
class Pool:
    """The pool as it is declared, in one or more arrays.

    Buffer ``i`` lies in ``arrays[array_of[i]]``, at byte ``offsets[i]`` of the whole pool.
    """

    arrays: Sequence[Array]
    array_of: Sequence[int]
    offsets: Sequence[int | Expr]
    alignment: int
    dynamic: bool

    @property
    def size(self) -> int | Expr:
        return self.arrays[-1].start + self.arrays[-1].size if self.arrays else 0

    def declare(self, array: Array) -> Buffer:
        """Return the TIR buffer for one of the pool's arrays."""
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
    offsets: Sequence[int | Expr]
    size: int | Expr
    if plan.above is None:
        # TVM cannot allocate zero bytes, and a pointer to an unused buffer may still be taken.
        offsets, size = plan.offsets, align(max(plan.size, 1), granule)
    else:
        offsets, size = _stacked(given, plan.above)
    array = Array(NAME, f"uint32x{word // 4}" if word > 4 else f"uint{word * 8}", 0, size)
    return Pool([array], [0] * len(offsets), offsets, alignment, dynamic)


def split(pool: Pool, given: PlannerInput, plan: Plan) -> Pool:
    """Cut a static pool of one array wherever no buffer crosses. No offset changes.

    From a single array, LLVM loses track of what cannot alias. It may also step through two
    buffers with one misaligned pointer, which keeps ptxas from fusing neighbouring loads.
    """
    (whole,), sets = pool.arrays, _overlapping(given, plan)
    size = int(whole.size)
    # ptxas may lay the arrays out in any order, so only whole multiples are sure to need no gap.
    if size % pool.alignment:
        return pool
    firsts = (plan.offsets[members[0]] for members in sets)
    starts = sorted({0, *(first for first in firsts if first % pool.alignment == 0)})
    arrays = [
        Array(f"{NAME}_{start}" if start else NAME, whole.dtype, start, end - start)
        for start, end in pairwise([*starts, size])
    ]
    array_of = [bisect_right(starts, offset) - 1 for offset in plan.offsets]
    return replace(pool, arrays=arrays, array_of=array_of)


def _granule(given: PlannerInput) -> int:
    """Return the multiple to which our pool is rounded when the author has a pool too.

    The author's pool starts where ours ends, and must stay as aligned as it was before the merge.
    """
    unmerged = sum(buffer.size for buffer in given.kernel.buffers)
    largest_power_of_two_factor = unmerged & -unmerged
    return min(largest_power_of_two_factor, 1024)


def _widest_word(allocations: Iterable[Allocation], backend: Backend) -> int:
    """Return the bytes in the widest word that divides every access to these buffers."""
    sizes = (1 if a.addressed else max(1, a.buffer.ty.dtype.dtype.bits // 8) for a in allocations)
    return min(backend.widest_word, *sizes)


def array_kind(allocation: Allocation) -> str:
    """Return the element type of an array that can hold the buffer, allowing for a bit cast."""
    dtypes = (buffer.ty.dtype.dtype for buffer in (allocation.buffer, *allocation.views))
    # Take the first type of at least 16 bits, so a byte buffer gets the type of its wider view.
    dtype = max(dtypes, key=lambda candidate: min(candidate.bits, 16))
    if element_bits(dtype.with_lanes(1)) < 8:
        raise CannotPool(f"{allocation.buffer.name!r} has elements of less than a byte")
    if dtype.bits == 32:
        # WGSL may not preserve an integer's bits in a float, and rejects a constant NaN.
        return "uint32"
    return str(dtype if dtype.bits == 8 else dtype.with_lanes(1))  # WGSL has int8x4, but no int8


def lay_out_by_overlap(given: PlannerInput, plan: Plan, backend: Backend) -> Pool:
    """Return a pool with one array for each set of overlapping buffers.

    Separate arrays tell LLVM which accesses cannot alias.
    """
    allocations, sets = given.outline.allocations, _overlapping(given, plan)
    words = (_widest_word((allocations[i] for i in members), backend) for members in sets)
    groups = [(f"uint{8 * word}", members) for word, members in zip(words, sets, strict=True)]
    return _in_arrays(given, plan, groups, least=1)


def lay_out_by_kind(given: PlannerInput, plan: Plan, kinds: Sequence[str]) -> Pool:
    """Return a pool with one array for each element type in ``kinds``.

    Buffers of one vector type keep that type if they overlap no buffer of another type.
    """
    members: dict[str, list[int]] = {}
    for overlapping in _overlapping(given, plan):
        allocations = [given.outline.allocations[i] for i in overlapping]
        first, *others = {b.ty.dtype.dtype for a in allocations for b in (a.buffer, *a.views)}
        is_whole = (
            first.lanes in (2, 4) and not others and not any(a.addressed for a in allocations)
        )
        for i in overlapping:
            members.setdefault(str(first) if is_whole else kinds[i], []).append(i)
    by_first_buffer = sorted(members, key=lambda dtype: min(members[dtype]))
    return _in_arrays(given, plan, [(dtype, members[dtype]) for dtype in by_first_buffer], least=16)


def _overlapping(given: PlannerInput, plan: Plan) -> list[list[int]]:
    """Partition the buffers so that different sets share no byte. Each is sorted by offset."""
    sets, end = list[list[int]](), 0
    for i in sorted(range(len(plan.offsets)), key=plan.offsets.__getitem__):
        size = given.kernel.buffers[i].size
        if not sets or (size and 0 < end <= plan.offsets[i]):
            sets.append([])
        sets[-1].append(i)
        end = max(end, plan.offsets[i] + size if size else 0)
    return sets


def _in_arrays(
    given: PlannerInput, plan: Plan, groups: Sequence[tuple[str, list[int]]], least: int
) -> Pool:
    """Return a pool with an array of at least ``least`` bytes for each of ``groups``.

    A group is an element type and its buffers. Different groups share no bytes, so the gaps within
    each can be closed without changing which buffers overlap.
    """
    buffers, arrays = given.kernel.buffers, list[Array]()
    offsets, numbers, start = list(plan.offsets), [0] * len(buffers), 0
    for number, (dtype, members) in enumerate(groups):
        step, shift, end = max(buffers[i].alignment for i in members), 0, 0
        for i in members:
            shift += max(0, offsets[i] - shift - end) // step * step
            end = max(end, offsets[i] - shift + buffers[i].size)
            offsets[i], numbers[i] = offsets[i] + start - shift, number
        # WebGPU rounds each array up to 16 bytes, and LLVM aligns one to its size, up to 16.
        end = max(end, least, step)
        size = align(end, min(16, 1 << (end - 1).bit_length()))
        name = f"{NAME}_{dtype}" if len(groups) > 1 else NAME
        arrays.append(Array(name, dtype, start, size))
        start += size
    return Pool(arrays, numbers, offsets, 16, dynamic=False)


def _stacked(
    given: PlannerInput, above: Sequence[Sequence[int]]
) -> tuple[list[int | Expr], int | Expr]:
    """Return the offsets and the pool's size when some sizes are symbolic.

    Buffer ``i`` starts at the highest end among the buffers in ``above[i]``.
    """
    buffers, analyzer = given.kernel.buffers, tvm.sym.Analyzer()
    offsets: dict[int, int | Expr] = {}

    def top(indices: Sequence[int]) -> int | Expr:
        # Skip each buffer that is known to lie below another of them.
        highest = set(indices).difference(*(above[i] for i in indices))
        ends = [offset(i) + given.sizes[i] for i in sorted(highest)]
        constants = [end for end in ends if isinstance(end, int)]
        if len(constants) == len(ends):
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
