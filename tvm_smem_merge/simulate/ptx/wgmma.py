"""Simulates ``wgmma``. Each warp computes its own 16 rows as soon as it issues the call."""

import math
import re

import numpy as np

from ...errors import CheckError
from ..block import Block
from ..intrinsics.common import FOREIGN_CALLS
from ..intrinsics.matrices import (
    accumulator_layout,
    assembled,
    operand_layout,
    product,
    scattered,
    whole_warps,
)
from ..memory import Pointer
from ..values import Array, Element, Value, constant, rearranged, viewed
from . import groups, tensor_maps
from .mbarriers import latest_operation
from .operands import Operands, pointer_at, type_of
from .registers import LEFT_OPERAND, Registers

_FIELD = 0x3FFF
_PIECE = 16
_BASE_OFFSET_BIT = 49
# Converts a tensor map's swizzle mode to a descriptor's, and back: they are numbered in reverse.
_SWIZZLES = 0, 3, 2, 1


def describe(
    block: Block,
    _: str,
    into: Pointer,
    matrix: Pointer,
    leading: Value,
    stride: Value,
    swizzle: Value,
) -> None:
    """Run ``T.cuda.wgmma.encode_matrix_descriptor``."""
    address = FOREIGN_CALLS["__cvta_generic_to_shared"](block, "uint64", matrix).data
    mode = np.array(_SWIZZLES)[block.defined(swizzle)]
    # An address past 256 KiB, in a kernel that is too large to launch, runs into unused bits.
    fields = address >> 4, block.defined(leading) & _FIELD, block.defined(stride) & _FIELD, mode
    shifted = (
        field.astype(np.uint64) << np.uint64(shift)
        for field, shift in zip(fields, (0, 16, 32, 62), strict=True)
    )
    block.write(into, block.threads, block.rows(into.offset), Value(block.rows(sum(shifted))))


def multiply(given: Operands) -> None:
    """Run ``wgmma.mma_async`` for one warp, and hold its registers until it is waited for."""
    block, registers = given.block, _executing(given.block)
    registers.require_first_fence(block.site)
    for name, role in (("a", LEFT_OPERAND), ("d", given.modifiers["shape"])):
        for register in given.registers.get(name, ()):
            if register.place:
                pointer, bits = register.place(block)
                registers.access(block.site, pointer, bits >> 3, role)
    with registers.suspended():
        _accumulate(given)


def _executing(block: Block) -> Registers:
    """Record that the warp runs a wgmma instruction, and return the watcher of its registers."""
    assert block.registers
    block.registers.executed[block.site] += 1
    return block.registers


def _accumulate(given: Operands) -> None:
    """Compute the warp's rows of the product, and store them in the accumulator."""
    block, modifiers = given.block, given.modifiers
    (warp,) = whole_warps(block)
    n, k = map(int, re.findall(r"[nk](\d+)", modifiers["shape"]))
    a_kind, b_kind, d_kind = (type_of(modifiers[f"{name}type"]) for name in "abd")
    if given.has("a_desc"):
        a = _operand(given, "a", warp % 4 * 16 + np.arange(16), k, a_kind)
    else:
        a = assembled(viewed(given.values("a"), a_kind), operand_layout(k, a_kind.bits))
    b = rearranged(
        _operand(given, "b", np.arange(n), k, b_kind), lambda matrices: matrices.swapaxes(1, 2)
    )
    sign = math.prod(given.number(name) for name in ("scale_a", "scale_b") if given.has(name))
    layout, total = accumulator_layout(n // 2), Value(np.zeros((1, 16, n), d_kind.dtype))
    if given.number("scale_d"):
        total = assembled(viewed(given.values("d"), d_kind), layout)
    result = product(a, b, total, bool(modifiers.get("satfinite")), sign)
    given.assign("d", viewed(scattered(result, layout), given.kind("d")))


def _operand(given: Operands, name: str, rows: Array, k: int, kind: Element) -> Value:
    """Read ``k`` elements of each of ``rows`` through operand ``name``'s matrix descriptor.

    The addresses follow the canonical layouts in the PTX manual.
    """
    block, descriptor = given.block, given.number(f"{name}_desc")
    if descriptor >> _BASE_OFFSET_BIT & 7:
        raise CheckError(
            f"check does not model a matrix descriptor's base offset: {block.site.text}"
        )
    leading, stride = ((descriptor >> at & _FIELD) * _PIECE for at in (16, 32))
    swizzle, size = _SWIZZLES[descriptor >> 62], kind.dtype.itemsize
    pointer = pointer_at(block, constant((descriptor & 0xFFFF) * _PIECE, np.int64))
    row, column, line = rows[:, None], np.arange(k), _PIECE << swizzle
    if given.has(f"trans_{name}") and given.number(f"trans_{name}"):
        across, down = (leading, stride) if swizzle else (stride, leading)
        offsets = (
            row * size % line + row * size // line * across + column % 8 * line + column // 8 * down
        )
    else:
        along = column * size if swizzle else column * size % line + column * size // line * leading
        offsets = row % 8 * line + row // 8 * stride + along
    tensor_maps.require_aligned(block, pointer, swizzle)
    offsets = tensor_maps.swizzled(offsets + pointer.offset.item() - pointer.low, swizzle)
    value = block.read(
        pointer, block.threads[:1], pointer.low + offsets.reshape(1, -1), kind, "asynchronous"
    )
    groups.add(block, "wgmma", latest_operation(pointer))
    return rearranged(value, lambda elements: elements.reshape(1, len(rows), k))


def fence(given: Operands) -> None:
    """Run ``wgmma.fence``."""
    _executing(given.block).fence()


def commit(given: Operands) -> None:
    """Run ``wgmma.commit_group``."""
    _executing(given.block).commit()
    groups.commit(given.block, "wgmma")


def wait(given: Operands) -> None:
    """Run ``wgmma.wait_group``, which also synchronises the warp."""
    _executing(given.block).wait(given.number("group"))
    groups.wait(given.block, "wgmma", given.number("group"))
    given.block.warps.sync(given.block.threads)
