"""Checks that a rewrite stores the same values at the same places, in legal accesses.

    for i in range(8):                          for i in range(2):
        a[tx * 8 + i] = A[k, tx * 8 + i]            cp.async(a[i * 256 + tx * 4], A[k, ...], 16)

The stores that differ between the two kernels are compared, buffer by buffer. A loop that is
around them in both kernels, as that over ``k``, takes one iteration in each sample. Where the old
stores leave their buffer, only the part that stays inside is compared.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.ir import Var
from tvm.tirx import Buffer, Stmt

from ..devices import MemoryModel
from ..errors import InvalidRewrite
from ..ir import tree
from ..ir.dtypes import element_bits
from ..ir.tree import key
from ..ir.vectors import is_contiguous
from . import samples
from .evaluation import Elements, Evaluator, by_sample, in_program_order
from .program import CP_ASYNC, AsyncCopy, Program, Scope, Site, TileStore, async_copy, tile_store

_MAX_ITERATIONS = 4096
"""The most iterations of a nest that fills a temporary."""
_TOLERANCE = 1e-2
"""TVM's simplifier may reassociate floats, and fold constants in their own precision."""
_SAMPLE_SHIFT = 56


class Stored(NamedTuple):
    """The scalars that some sites store, as flat arrays in program order."""

    samples: Any
    addresses: Any
    values: Any

    def where(self, kept: Any) -> "Stored":
        return Stored(*(column[kept] for column in self))

    @property
    def places(self) -> Any:
        """A number for each pair of a sample and an address."""
        return (self.samples << _SAMPLE_SHIFT) + self.addresses


def validate_stores(old: Stmt, new: Stmt, memory: MemoryModel) -> None:
    """Raise ``InvalidRewrite`` unless two kernels store the same to shared and global memory."""
    before, after = Program(old), Program(new)
    temporaries = after.shared.keys() - before.shared.keys()
    for name in dict.fromkeys([*before.writes, *after.writes]):
        sites = before.writes.get(name, []), after.writes.get(name, [])
        root = _destination(*((before, sites[0][0]) if sites[0] else (after, sites[1][0])))
        if not sites[1] and not tree.is_global(root) and root in _loaded_in(new):
            raise InvalidRewrite(root.name, "it is still read, but no longer written")
        if name in temporaries or not (name in before.shared or tree.is_global(root)):
            continue
        removed, added = _without(*sites), _without(*reversed(sites))
        if removed or added:
            is_unrolled = _unrolling(removed, added)
            first = Evaluator(before, is_unrolled)
            with np.errstate(all="ignore"):
                expected = stored(first, removed, root, memory, is_new=False)
                alignments = dict(first.widest_loads)
                if tree.is_global(root):
                    widths = (_width(site.node) for site in sites[0])
                    alignments[name] = max([alignments.get(name, 0), *widths])
                second = Evaluator(after, is_unrolled, temporaries, alignments=alignments)
                actual = stored(second, added, root, memory, is_new=True)
                if not _are_aligned(second, added, memory) and _are_aligned(first, removed, memory):
                    raise InvalidRewrite(root.name, "a vector store is no longer aligned")
                require_same(root, *_defined(first, removed, root, expected, actual))


def _loaded_in(kernel: Stmt) -> set[Buffer]:
    return {load.source for load in tree.find_all(kernel, ir.TensorLoad)}


def _destination(program: Program, site: Site) -> Var:
    copy = async_copy(site.node) or tile_store(site.node)
    return program.root(copy.destination.base if copy and copy.destination else site.node.buffer)


def _without(sites: Sequence[Site], others: Sequence[Site]) -> list[Site]:
    """Return the sites that the other kernel does not have, under the same loops and conditions."""
    unmatched, kept = Counter(map(_identity, others)), []
    for site in sites:
        unmatched[identity := _identity(site)] -= 1
        if unmatched[identity] < 0:
            kept.append(site)
    return kept


def _identity(site: Site) -> Hashable:
    return key(site.node), *map(_header, site.scope.chain())


def _header(scope: Scope) -> Hashable:
    if scope.loop:
        return key(scope.loop.loop_var), *map(key, tree.loop_header(scope.loop))
    return scope.condition is not None and key(scope.condition), scope.holds


def _unrolling(removed: Sequence[Site], added: Sequence[Site]) -> Callable[[Scope], bool]:
    """Return the test of whether all iterations of a loop are evaluated, in either kernel."""
    old, new = (
        {_header(scope) for site in sites for scope in site.scope.chain()}
        for sites in (removed, added)
    )

    def is_unrolled(scope: Scope) -> bool:
        if (header := _header(scope)) in old or header in new:
            return not (header in old and header in new)
        return scope.trips is not None and scope.trips * scope.nested <= _MAX_ITERATIONS

    return is_unrolled


def stored(
    evaluator: Evaluator, sites: Sequence[Site], root: Var, memory: MemoryModel, is_new: bool
) -> Stored:
    """Return what some sites store. If they are new, their async copies must be legal."""
    columns = [[np.zeros(0, np.int64)] * 2 + [np.zeros(0, np.bool_)]]
    for site in sites:
        active = evaluator.active(site.scope)
        if copy := async_copy(site.node):
            addresses, values, problem = _copied(evaluator, copy, site, memory)
            if problem and is_new:
                raise InvalidRewrite(root.name, problem)
        elif tile := tile_store(site.node):
            addresses, values = _tile(evaluator, tile, site)
        else:
            addresses = evaluator.elements(site.node, site).addresses
            values = evaluator.value(site.node.value, site)
        loops = (evaluator.iterations(scope).numbers for scope in site.scope.chain() if scope.loop)
        everywhere = sum(loops, evaluator.ranks) >= 0  # an index need not use each loop
        columns.append(in_program_order(active & everywhere, samples.NUMBERS, addresses, values))
    return Stored(*map(np.concatenate, zip(*columns, strict=True)))


def _tile(evaluator: Evaluator, tile: TileStore, site: Site) -> tuple[Any, Any]:
    """Return the addresses and the values that each thread stores of a tile.

    The PTX manual gives this layout for the results of two ``mma.m16n8k16`` side by side.
    """
    held: Any = tile.source.base
    scalar, lane = held.ty.dtype.dtype, evaluator.ranks % evaluator.program.threads["threadIdx.x"]
    rows, columns = np.array([[0, 0, 8, 8, 0, 0, 8, 8], [0, 1, 0, 1, 8, 9, 8, 9]])
    offsets = (rows + lane // 4) * evaluator.value(tile.stride, site) + columns + lane % 4 * 2
    own = np.arange(8) if tree.is_local(held) else np.arange(8) + lane * 8
    registers = Elements(held, (evaluator.value(tile.first, site) + own) * scalar.bits, scalar)
    addresses = evaluator.address(tile.destination, site) + offsets * scalar.bits
    return addresses, evaluator.loaded(registers, site)


def _are_aligned(evaluator: Evaluator, sites: Sequence[Site], memory: MemoryModel) -> bool:
    """Return whether the vector stores are aligned. TVM does not split them."""
    for site in sites:
        if type(store := site.node) is tirx.BufferStore and is_contiguous(store.indices[0]):
            root, addresses, _ = evaluator.elements(store, site)
            start, width = evaluator.base(root) if tree.is_global(root) else 0, _width(store)
            size = min(width, memory.widest) if width.bit_count() == 1 else 1
            if not _is_aligned(start + addresses, evaluator.active(site.scope), size):
                return False
    return True


def _width(store: Any) -> int:
    """Return the bytes that a store writes at once."""
    tile = tile_store(store)
    held: Any = tile.source.base if tile else None
    return element_bits(held.ty.dtype.dtype if tile else tree.dtype_of(store.value)) // 8


def _is_aligned(addresses: Any, active: Any, size: int) -> bool:
    return not (active & (addresses[..., :1] % (8 * max(size, 1)) != 0)).any()


def _copied(
    evaluator: Evaluator, copy: AsyncCopy, site: Site, memory: MemoryModel
) -> tuple[Any, Any, str]:
    """Return the addresses and the values that an async copy stores, and why it is illegal."""
    assert copy.destination and copy.source and copy.destination.dtype
    scalar, active = copy.destination.dtype.with_lanes(1), evaluator.active(site.scope)
    tensor, steps = (
        evaluator.program.root(copy.source.base),
        np.arange(0, 8 * copy.size, scalar.bits),
    )
    first, source = (evaluator.address(side, site) for side in (copy.destination, copy.source))
    values = evaluator.loaded(Elements(tensor, source + steps, scalar), site)
    reads, alignment, problem = active, copy.size, ""
    if copy.predicate is not None:  # TVM's helper writes zeros unless it equals 1
        is_copied = evaluator.value(copy.predicate, site) == 1
        reads, values = active & is_copied, np.where(is_copied, values, values.dtype.type(0))
    if copy.instruction != CP_ASYNC:
        if not _is_uniform_in_waves(first, active, evaluator.ranks, memory.warp):
            problem = "the lanes of a wave name different places for one load to LDS"
        first, alignment = first + evaluator.ranks % memory.warp * 8 * copy.size, memory.word
    if copy.size not in memory.direct_sizes:
        problem = f"there is no async copy of {copy.size} bytes"
    elif not _is_aligned(first, active, alignment):
        problem = f"the destination of an async copy of {copy.size} bytes is misaligned"
    elif not _is_aligned(evaluator.base(tensor) + source, reads, alignment):
        problem = f"the source of an async copy of {copy.size} bytes may be misaligned"
    return first + steps, values, problem


def _is_uniform_in_waves(value: Any, active: Any, ranks: Any, wave: int) -> bool:
    value, active, _ = np.broadcast_arrays(value, active, ranks)
    starts, limits = np.arange(0, len(ranks), wave), np.iinfo(np.int64)
    least = np.minimum.reduceat(np.where(active, value, limits.max), starts, axis=-2)
    most = np.maximum.reduceat(np.where(active, value, limits.min), starts, axis=-2)
    return not (least < most).any()


def _defined(
    evaluator: Evaluator, sites: Sequence[Site], root: Any, expected: Stored, actual: Stored
) -> tuple[Stored, Stored]:
    """Return both sets of stores without those about which the old kernel says nothing."""
    if tree.is_shared(root):
        size = _sizes_in_bits(root, evaluator)
        overruns = np.zeros(len(samples.SAMPLES), bool)
        overruns[expected.samples[_is_outside(expected, size)]] = True
        if overruns.any():
            expected, actual = (
                each.where(~(overruns[each.samples] & _is_outside(each, size)))
                for each in (expected, actual)
            )
    if any(tile_store(site.node) for site in sites):
        # With a small stride, the rows of a tile overlap, and its threads store in no set order.
        places, counts = np.unique(expected.places, return_counts=True)
        expected, actual = (
            each.where(~np.isin(each.places, places[counts > 1])) for each in (expected, actual)
        )
    loops = (scope for site in sites for scope in site.scope.chain() if scope.loop)
    is_cut = sum((evaluator.iterations(loop).is_cut for loop in loops), by_sample(False)) > 0
    if is_cut.any():
        actual = actual.where(~is_cut[actual.samples] | np.isin(actual.places, expected.places))
    return expected, actual


def _sizes_in_bits(buffer: Buffer, evaluator: Evaluator) -> Any:
    """Return a buffer's size in each sample."""
    last = evaluator.program.sites[-1]
    count = math.prod(evaluator.value(extent, last).astype(np.int64) for extent in buffer.ty.shape)
    return (count * element_bits(buffer.ty.dtype.dtype) + 0 * samples.NUMBERS).ravel()


def _is_outside(stores: Stored, sizes: Any) -> Any:
    return (stores.addresses < 0) | (stores.addresses >= sizes[stores.samples])


def require_same(root: Var, expected: Stored, actual: Stored) -> None:
    """Raise ``InvalidRewrite`` unless each place gets the same values from both, in turn."""
    old, new = (each.where(np.argsort(each.places, kind="stable")) for each in (expected, actual))
    if not np.array_equal(old.places, new.places):
        for first, second, what in ((old, new, "no longer"), (new, old, "now")):
            if len(lone := first.addresses[~np.isin(first.places, second.places)]):
                raise InvalidRewrite(root.name, f"byte {lone[0] // 8:,} is {what} written")
        raise InvalidRewrite(root.name, "an element is not written as often as before")
    differs = np.flatnonzero(old.values != new.values)
    if len(differs) and old.values.dtype.kind == "f":
        # A sum that cancels has an error on the scale of the other values, not of its own.
        sizes = np.abs(old.values[np.isfinite(old.values) & (old.values != 0)])
        margin = _TOLERANCE * np.quantile(sizes, 0.1) if len(sizes) else 0
        pairs = old.values[differs], new.values[differs]
        differs = differs[~np.isclose(*pairs, rtol=_TOLERANCE, atol=margin, equal_nan=True)]
    if len(differs):
        raise InvalidRewrite(
            root.name, f"byte {old.addresses[differs[0]] // 8:,} gets another value"
        )
