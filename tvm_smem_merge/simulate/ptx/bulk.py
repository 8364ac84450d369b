"""Simulates bulk and tensor (TMA) copies.

The data is moved as soon as a copy starts. ``proxy.py`` and ``races/global_memory.py`` report any
thread that touches it without having waited for the copy.
"""

from typing import Any, NamedTuple

import numpy as np

from ...errors import CheckError
from ..block import BYTE
from ..memory import Pointer
from ..races.access import Strong
from ..values import Array, Element, Value, chosen, constant, rearranged
from . import groups, mbarriers, tensor_maps
from .operands import Operands, type_of
from .tensor_maps import TensorMap

_BULK_ALIGNMENT, _TENSOR_ALIGNMENT = 16, 128
_READS, _WRITES = "bulk reads", "bulk writes"
_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.fmin, "max": np.fmax}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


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
            read = block.read(
                copy.tensor, block.threads, global_offsets[None], copy.kind, "asynchronous"
            )
            value = chosen(Value(copy.inside[None]), read, value)
        mbarrier = mbarriers.at(block, given.pointer("mbar"))
        block.write(copy.shared, block.threads, copy.shared_offsets[None], value, "asynchronous")
        accesses = mbarriers.latest_operation(copy.shared), block.global_hazards.take_transfer()
        for access in filter(None, accesses):
            access.column, access.time = mbarrier.column, mbarrier.phase + 1
        mbarrier.change(expected_bytes=-len(copy.shared_offsets) * copy.kind.dtype.itemsize)


def store(given: Operands) -> None:
    """Run a bulk copy or a bulk reduction from shared to global memory."""
    block, reduction = given.block, given.modifiers.get("redop")
    for _ in given.each_thread():
        copy = _copy(given, "src_mem", "dst_mem")
        read = block.read(
            copy.shared, block.threads, copy.shared_offsets[None], copy.kind, "asynchronous"
        )
        groups.add(block, _READS, mbarriers.latest_operation(copy.shared))
        value = rearranged(read, lambda rows, at=copy.inside: rows[:, at])
        global_offsets = copy.global_offsets[None, copy.inside]
        place, strong = (copy.tensor, block.threads, global_offsets), None
        if reduction:
            strong = Strong(
                scope=given.modifiers.get("scope") or "gpu", is_update=True, has_result=False
            )
            old = block.read(*place, copy.kind, "asynchronous", strong)
            value = Value(_REDUCTIONS[reduction](old.data, value.data), value.taint)
        block.write(*place, value, "asynchronous", strong)
        groups.add(block, _WRITES, block.global_hazards.take_transfer())


def prefetch(given: Operands) -> None:
    """Run a bulk prefetch, which changes no memory, but has the restrictions of a copy."""
    for _ in given.each_thread():
        if given.has("tmap"):
            _box(given, is_store=False)
        else:
            _range(given, "src_mem")


def commit(given: Operands) -> None:
    """Run ``cp.async.bulk.commit_group``."""
    for kind in (_READS, _WRITES):
        groups.commit(given.block, kind)


def wait(given: Operands) -> None:
    """Run ``cp.async.bulk.wait_group``. With ``read``, it waits only until the sources are read."""
    for kind in (_READS,) if given.modifiers["read"] else (_READS, _WRITES):
        groups.wait(given.block, kind, given.number("group"))


def _copy(given: Operands, shared_operand: str, global_operand: str) -> _Copy:
    """Decode a copy's addresses and check their alignment, given the names of its two operands."""
    block, shared = given.block, given.pointer(shared_operand)
    start = block.rows(shared.offset)
    if given.has("tmap"):
        tensor, corner = _box(given, is_store=shared_operand == "src_mem")
        block.require_aligned(shared, block.threads, start, _TENSOR_ALIGNMENT)
        tensor_maps.require_aligned(block, shared, tensor.swizzle)
        offsets, inside = tensor.places(corner)
        dense = start.item() - shared.low + np.arange(len(offsets)) * tensor.kind.dtype.itemsize
        places = shared.low + tensor_maps.swizzled(dense, tensor.swizzle)
        filler = np.nan if tensor.fills_with_nan else 0
        return _Copy(shared, places, tensor.base, offsets, inside, tensor.kind, filler)
    global_pointer, size = _range(given, global_operand)
    kind = type_of(given.modifiers["type"]) if given.modifiers.get("redop") else BYTE
    block.require_aligned(shared, block.threads, start, _BULK_ALIGNMENT)
    steps = np.arange(0, size, kind.dtype.itemsize)
    global_offsets = block.rows(global_pointer.offset).item() + steps
    return _Copy(shared, start.item() + steps, global_pointer, global_offsets, steps >= 0, kind)


def _range(given: Operands, operand: str) -> tuple[Pointer, int]:
    """Return the address in global memory and the size of a copy, and check their alignment."""
    block, pointer, size = given.block, given.pointer(operand), given.number("size")
    for end in (0, size):
        offsets = block.rows(pointer.offset) + end
        block.require_aligned(pointer, block.threads, offsets, _BULK_ALIGNMENT)
    return pointer, size


def _box(given: Operands, is_store: bool) -> tuple[TensorMap, list[int]]:
    """Return a copy's tensor map and the corner of its box, and report a corner that traps."""
    block, corner = given.block, given.numbers("coords")[0].astype(np.int32).tolist()
    if not isinstance(tensor := given.raw("tmap"), TensorMap) or not tensor.box:
        raise CheckError(f"check needs a tensor map that the host encodes: {block.site.text}")
    rank, first_byte = len(tensor.box), corner[0] * tensor.kind.dtype.itemsize
    reason = ""
    if len(corner) != rank:
        reason = f"it has {len(corner)} coordinates, but the tensor map has {rank} dimensions"
    elif first_byte % tensor_maps.ALIGNMENT:
        reason = (
            f"a box must start at a multiple of {tensor_maps.ALIGNMENT} bytes, but its innermost "
            f"coordinate is {corner[0]}, or byte {first_byte}"
        )
    elif is_store and min(corner) < 0:
        reason = f"a store's box cannot start at the negative coordinate {min(corner)}"
    if reason:
        block.report_operand(reason, block.threads[0])
    return tensor, corner + [0] * (rank - len(corner))
