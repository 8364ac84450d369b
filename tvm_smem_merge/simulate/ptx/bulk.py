"""Simulates bulk and tensor (TMA) copies.

The data is moved as soon as a copy starts. ``proxy.py`` reports any thread that touches it without
having waited for the copy.
"""

from typing import Any, NamedTuple

import numpy as np

from ...errors import CheckError
from ..block import BYTE
from ..memory import Pointer
from ..values import Array, Element, Value, chosen, constant, rearranged
from . import groups, mbarriers, tensor_maps
from .operands import Operands, type_of
from .tensor_maps import TensorMap

_BULK_ALIGNMENT, _TENSOR_ALIGNMENT = 16, 128
_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.fmin, "max": np.fmax}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_UNMODELLED = "cta_mask", "byte_mask", "ignore_bytes_left"


class _Copy(NamedTuple):
    """The byte offsets of a copy's elements in shared and in global memory.

    ``inside`` marks the elements within the tensor's bounds. A load gives ``filler`` for the
    others.
    """

    shared: Pointer
    shared_offsets: Array
    tensor: Pointer
    global_offsets: Array
    inside: Array
    kind: Element
    filler: float = 0


def load(given: Operands) -> None:
    """Run a bulk copy from global to shared memory, and count its bytes on its mbarrier."""
    block = given.block
    for _ in given.each_thread():
        copy = _copy(given, "dst_mem", "src_mem")
        value = constant(copy.filler, copy.kind.dtype)
        if copy.inside.any():
            global_offsets = np.where(
                copy.inside, copy.global_offsets, copy.global_offsets[copy.inside][0]
            )
            read = block.read(copy.tensor, block.threads, global_offsets[None], copy.kind)
            value = chosen(Value(copy.inside[None]), read, value)
        mbarrier = mbarriers.at(block, given.pointer("mbar"))
        block.write(copy.shared, block.threads, copy.shared_offsets[None], value, "asynchronous")
        if (proxy := mbarriers.proxy_of(copy.shared)) and proxy.latest:
            proxy.latest.column, proxy.latest.time = mbarrier.column, mbarrier.phase + 1
        mbarrier.change(expected_bytes=-len(copy.shared_offsets) * copy.kind.dtype.itemsize)


def store(given: Operands) -> None:
    """Run a bulk copy or a bulk reduction from shared to global memory."""
    block, reduction = given.block, given.modifiers.get("redop")
    if reduction and reduction not in _REDUCTIONS:
        raise CheckError(f"check does not model a bulk reduction by {reduction}")
    for _ in given.each_thread():
        copy = _copy(given, "src_mem", "dst_mem")
        read = block.read(
            copy.shared, block.threads, copy.shared_offsets[None], copy.kind, "asynchronous"
        )
        groups.add(block, "bulk", copy.shared)
        value = rearranged(read, lambda rows, at=copy.inside: rows[:, at])
        global_offsets = copy.global_offsets[None, copy.inside]
        if reduction:
            old = block.read(copy.tensor, block.threads, global_offsets, copy.kind)
            value = Value(_REDUCTIONS[reduction](old.data, value.data), value.taint)
        block.write(copy.tensor, block.threads, global_offsets, value)


def _copy(given: Operands, shared_operand: str, global_operand: str) -> _Copy:
    """Decode a copy's addresses and check their alignment, given the names of its two operands."""
    block, shared = given.block, given.pointer(shared_operand)
    if any(map(given.has, _UNMODELLED)) or given.modifiers.get("load_mode", "") not in ("", "tile"):
        feature = "clusters" if given.has("cta_mask") else "this form of bulk copy"
        raise CheckError(f"check does not model {feature}: {block.site.text}")
    start = block.rows(shared.offset)
    if given.has("tmap"):
        if not isinstance(tensor := given.raw("tmap"), TensorMap):
            raise CheckError(f"check needs a tensor map that the host encodes: {block.site.text}")
        block.require_aligned(shared, block.threads, start, _TENSOR_ALIGNMENT)
        tensor_maps.require_aligned(block, shared, tensor.swizzle)
        offsets, inside = tensor.places(given.numbers("coords")[0])
        dense = start.item() - shared.low + np.arange(len(offsets)) * tensor.kind.dtype.itemsize
        places = shared.low + tensor_maps.swizzled(dense, tensor.swizzle)
        filler = np.nan if tensor.fills_with_nan else 0
        return _Copy(shared, places, tensor.base, offsets, inside, tensor.kind, filler)
    global_pointer, size = given.pointer(global_operand), given.number("size")
    kind = type_of(given.modifiers["type"]) if given.modifiers.get("redop") else BYTE
    for pointer, offset in ((shared, 0), (global_pointer, 0), (shared, size)):
        block.require_aligned(
            pointer, block.threads, block.rows(pointer.offset) + offset, _BULK_ALIGNMENT
        )
    steps = np.arange(0, size, kind.dtype.itemsize)
    global_offsets = block.rows(global_pointer.offset).item() + steps
    return _Copy(shared, start.item() + steps, global_pointer, global_offsets, steps >= 0, kind)
