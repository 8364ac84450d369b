"""Remaps a copy into LDS, so that a wave's lanes land side by side, in a size that can be loaded.

    for i in range(4):                        for i in range(4):
        a[tx * 4 + i] = A[Ids[tx], i]             a[i * 64 + tx] = A[Ids[i * 16 + tx // 4], tx % 4]

Vectors are split, and narrow elements joined. Sources are free, so they follow.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...analysis.table import Transfer
from ...ir import tree
from ...ir.bindings import MAX_INLINED_NODES
from ...ir.dtypes import whole_bytes
from .. import traffic
from ..analyzed import AnalyzedKernel
from ..protocol import Optimization, Proposal, Request
from . import coalescing, direct, nests
from .chunks import first_index, source_of
from .coalescing import Remap
from .nests import Nest
from .widening import could_spoil_a_layout


def _proposals(kernel: AnalyzedKernel, request: Request) -> list[Proposal[Remap]]:
    """Each copy takes the first of its remaps that is proved to give a direct load."""
    is_asked = request.options.allows("direct_copies") and not kernel.table.has_async_copies
    if not is_asked or not kernel.memory.lands_by_lane:
        return []
    transfers = kernel.table.transfers[: coalescing.MAX_COPIES]
    offers = [[*_remaps(kernel, each, request)] for each in transfers]
    while remaps := [each[0] for each in offers if each]:
        if not (failed := _in_vain(kernel, remaps, request)):
            break
        offers = [[each for each in rest if each not in failed] for rest in offers]
    return [Proposal([], "", each) for each in remaps]  # the direct copy has the note


LAND_COPIES = Optimization("direct_copies", _proposals, coalescing.with_remaps)


def _remaps(kernel: AnalyzedKernel, transfer: Transfer, request: Request) -> Iterator[Remap]:
    """Yield one for each size, the widest first, down to that at which it is loaded already."""
    own = transfer.accesses[0]
    if tree.is_global(own.buffer) or not (far := source_of(transfer, kernel.table)):
        return
    made = (each.change for each in direct.copies(kernel) if each.change)
    loaded = next((each.chunk.size for each in made if each.own is own), None)
    sizes = sorted(kernel.memory.direct_sizes, reverse=True)
    for size in sizes[-1:] if could_spoil_a_layout(kernel, own.buffer, request) else sizes:
        if size == loaded:
            return
        change = coalescing.remap(kernel, transfer, far, partial(_side_by_side, kernel, size))
        if isinstance(change, Remap) and len(tree.find_all(change.copy, Expr)) <= MAX_INLINED_NODES:
            yield change


def _side_by_side(kernel: AnalyzedKernel, size: int, nest: Nest) -> Stmt | str:
    dtype, index = nest.store.value.ty.dtype, nest.store.indices[0]
    unit, width = whole_bytes(dtype.with_lanes(1)), whole_bytes(dtype)
    is_strided = first_index(index).ty.dtype.lanes > 1
    if not width or unit > size:
        return "its elements do not fit a load"
    if width > size or is_strided:
        width = unit if is_strided else size
        if isinstance(split := nests.by_lanes(nest, 0, width // unit), str):
            return split
        nest = split
    place = first_index(nest.store.indices[0]) * whole_bytes(nest.store.buffer.ty.dtype.dtype)
    nest, group = replace(nest, address=place, width=width), size // width
    for order, digits, addresses in coalescing.numberings(nest, kernel):
        first_wave = addresses[: kernel.memory.warp * group]
        if digits[0].radix % group == 0 and (np.diff(first_wave) == width).all():
            return nests.remapped(nest, order, digits, kernel.prover, group)
    return "its elements are not contiguous"


def _in_vain(kernel: AnalyzedKernel, remaps: list[Remap], request: Request) -> set[Remap]:
    """Return the remaps that give no direct load, or that undo coalescing which was asked for."""
    new = LAND_COPIES.applied(kernel, remaps)
    made = {each.change.own for each in direct.copies(new) if each.change}
    transfers = {each.store: each for each in new.table.transfers}
    olds = {each.accesses[0]: each for each in kernel.table.transfers}

    def is_good(remap: Remap) -> bool:
        transfer = transfers.get(tree.find_all(remap.copy, tirx.BufferStore)[0])
        if transfer is None or transfer.accesses[0] not in made:
            return False
        is_joined = transfer.accesses[0].path in direct.widened_stores(new)
        if is_joined or not request.options.allows("coalesce_copies"):
            return True
        return coalescing.WORTHWHILE * _sectors(new, transfer) <= _sectors(kernel, olds[remap.own])

    return {each for each in remaps if not is_good(each)}


def _sectors(kernel: AnalyzedKernel, transfer: Transfer) -> float:
    return traffic.requests(transfer.accesses[1:], kernel.sampler).actual
