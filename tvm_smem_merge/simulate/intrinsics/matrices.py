"""Tensor-core intrinsics. A whole warp executes each, and each orders that warp's accesses."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...errors import CheckError
from .. import elements
from ..block import Block
from ..memory import Pointer
from ..values import Array, Element, Value, element, rearranged
from .common import Call

WARP = 32
Layout = tuple[Array, Array]
"""The row and the column of each lane's registers, as in the PTX manual."""
_GROUP, _MEMBER = np.divmod(np.arange(WARP)[:, None], 4)


@dataclass
class Fragments:
    """A wmma buffer. ``held`` maps a fragment's index to one matrix for each warp."""

    name: str
    scope: str
    kind: Element
    held: dict[int, Value] = field(default_factory=dict)

    def shape(self, m: Value, n: Value, k: Value) -> tuple[int, int]:
        rows, columns = {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}.get(self.scope, (m, n))
        return rows.data.item(), columns.data.item()

    def get(self, block: Block, index: Value, warps: Array) -> Value:
        number = block.uniform(index, "a fragment's index")
        if number not in self.held:
            raise CheckError(f"fragment {number} of {self.name!r} is used before it is filled")
        return rearranged(self.held[number], lambda matrices: matrices[warps])

    def put(self, block: Block, index: Value, warps: Array, value: Value) -> None:
        shape = (-(-block.size // WARP), *value.data.shape[1:])
        fresh = Value(np.zeros(shape, self.kind.dtype), np.zeros(shape, np.uint8))
        held: Any = self.held.setdefault(block.uniform(index, "a fragment's index"), fresh)
        held.data[warps], held.taint[warps] = value.data, 0 if value.taint is None else value.taint


def whole_warps(block: Block) -> Array:
    """Synchronise the active warps, and return their numbers. Raise if one is partly active."""
    padded = np.pad(block.active, (0, -block.size % WARP)).reshape(-1, WARP)
    is_partial = padded.any(1) & ~padded.all(1)
    if is_partial.any():
        warp = is_partial.argmax()
        active = warp * WARP + padded[warp].argmax()
        inactive = warp * WARP + padded[warp].argmin()
        raise CheckError(f"thread {active} runs without thread {inactive}: {block.site.text}")
    block.warps.sync(block.threads)
    return np.flatnonzero(padded.any(1))


def _tile(block: Block, held: Fragments, args: Any) -> Array:
    """Return the bit offsets of each warp's tile, a row for each warp."""
    m, n, k, _, pointer, stride, layout = args
    shape, kind, leaders = held.shape(m, n, k), held.kind, block.threads[::WARP]
    addresses, strides = block.rows(pointer.offset), block.rows(block.defined(stride))
    block.require_same_in_warp(np.hstack([addresses, strides]), "address and stride")
    starts, pitch = addresses[::WARP], strides[::WARP].astype(np.int64) * kind.bits
    line = (shape[1] if layout == "row_major" else shape[0]) * kind.bits // 8
    if (is_short := pitch < line * 8).any():
        reason = "a fragment's stride cannot be less than its leading dimension"
        block.report_operand(reason, leaders[is_short.argmax()])
    block.require_aligned(pointer, leaders, starts, min(32, line))
    block.require_aligned(pointer, leaders, starts + pitch // 8, 16)
    rows, columns = (axis.ravel() for axis in np.indices(shape))
    major, minor = (rows, columns) if layout == "row_major" else (columns, rows)
    return starts * 8 + major * pitch + minor * kind.bits


def _fill_fragment(
    block: Block, _: str, into: Fragments, m: Value, n: Value, k: Value, index: Value, value: Value
) -> None:
    warps, shape = whole_warps(block), into.shape(m, n, k)
    filled = rearranged(value, lambda v: np.tile(block.rows(v)[::WARP, :, None], (1, *shape)))
    into.put(block, index, warps, filled)


def _load_fragment(block: Block, _: str, into: Fragments, *args: Any) -> None:
    m, n, k, index, pointer = args[:5]
    warps, shape, bits = whole_warps(block), into.shape(m, n, k), _tile(block, into, args)
    value = elements.load(block, pointer, block.threads[::WARP], bits, into.kind)
    into.put(block, index, warps, rearranged(value, lambda rows: rows.reshape(-1, *shape)))
    block.warps.sync(block.threads)


def _store_fragment(block: Block, _: str, held: Fragments, *args: Any) -> None:
    index, pointer = args[3:5]
    warps, bits = whole_warps(block), _tile(block, held, args)
    value = rearranged(held.get(block, index, warps), lambda tiles: tiles.reshape(len(warps), -1))
    elements.store(block, pointer, block.threads[::WARP], bits, held.kind, value)
    block.warps.sync(block.threads)


def product(a: Value, b: Value, c: Value, saturates: bool = False, sign: int = 1) -> Value:
    """Return ``sign * a @ b + c`` for each warp. An undefined factor taints its row or column.

    Integers wrap, unless the product ``saturates``.
    """
    data = sign * _factor(a.data) @ _factor(b.data) + c.data.astype(np.float64)
    if saturates and c.data.dtype.kind == "i":
        data = np.clip(data, np.iinfo(c.data.dtype).min, np.iinfo(c.data.dtype).max)
    taint = np.zeros(data.shape, np.uint8) if c.taint is None else c.taint
    for factor, axis in ((a, 2), (b, 1)):
        if factor.taint is not None:
            taint = np.maximum(taint, factor.taint.max(axis, keepdims=True))
    exact = data.astype(np.int64) if c.data.dtype.kind == "i" else data
    return Value(exact.astype(c.data.dtype), taint)


def _factor(data: Array) -> Array:
    """Return a factor as float64. A 32-bit float is a tf32, which ignores the low 13 bits."""
    if data.dtype == np.float32:
        data = (data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return data.astype(np.float64)


def _multiply_fragments(block: Block, _: str, into: Fragments, index: Value, *args: Any) -> None:
    warps = whole_warps(block)
    operands = (held.get(block, at, warps) for held, at in zip(args[::2], args[1::2], strict=True))
    into.put(block, index, warps, product(*operands))


def _ldmatrix(block: Block, _: str, transposed: Value, count: Value, __: str, *args: Any) -> None:
    """Run ``ldmatrix``, which gives each lane one 32-bit word of each 8x8 matrix.

    Lane ``8 * i + r`` supplies the address of row ``r`` of matrix ``i``.
    """
    local, local_index, shared, shared_index = args
    whole_warps(block)
    matrices, half = count.data.item(), element("uint16")
    if transposed.data.item() and shared.bits != 16:
        raise CheckError("check models a transposed ldmatrix only for 16-bit elements")
    has_address = np.arange(len(block.threads)) % WARP < 8 * matrices
    threads = block.threads[has_address]
    starts = block.rows(shared.moved(block.defined(shared_index)).offset)[has_address]
    block.require_aligned(shared, threads, starts, 16)

    rows = block.read(shared, threads, starts + np.arange(8) * 2, half)
    value = rearranged(rows, lambda array: dealt(array, matrices, transposed.data.item()))
    _put_registers(block, local.moved(block.defined(local_index)), half, value)
    block.warps.sync(block.threads)


def dealt(rows: Array, matrices: int, transposed: bool) -> Array:
    """Distribute the rows of each warp's 8x8 matrices to its lanes, two elements of each matrix."""
    tiles = rows.reshape(-1, matrices, 8, 8)
    tiles = tiles.swapaxes(2, 3) if transposed else tiles
    return tiles.reshape(-1, matrices, WARP, 2).swapaxes(1, 2).reshape(-1, matrices * 2)


def _registers(block: Block, pointer: Pointer, count: int, kind: Element) -> Value:
    bits = elements.consecutive(block, pointer, count, kind)
    return elements.load(block, pointer, block.threads, bits, kind)


def _put_registers(block: Block, pointer: Pointer, kind: Element, value: Value) -> None:
    bits = elements.consecutive(block, pointer, value.data.shape[1], kind)
    elements.store(block, pointer, block.threads, bits, kind, value)


def accumulator_layout(count: int) -> Layout:
    """Return the row and column of each lane's registers, for tiles of 16x8 side by side."""
    i = np.arange(count)
    return _GROUP + i // 2 % 2 * 8, _MEMBER * 2 + i % 2 + i // 4 * 8


_PTX_TYPES = {"fp16": "float16", "fp32": "float32", "bf16": "bfloat16", "tf32": "float32"}
_PTX_TYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def _mma(block: Block, _: str, shape: str, a_layout: str, b_layout: str, *args: Any) -> None:
    depth = re.fullmatch(r"m16n8k(\d+)", shape)
    if not depth or (a_layout, b_layout) != ("row", "col"):
        raise CheckError(f"check does not model mma of shape {shape}, {a_layout}.{b_layout}")
    whole_warps(block)
    k, kinds = int(depth[1]), [element(_PTX_TYPES.get(name, name)) for name in args[:3]]
    pointers = [args[i].moved(block.defined(args[i + 1])) for i in (3, 5, 7)]
    a, b, c = map(partial(_registers, block), pointers, (k // 2, k // 4, 4), kinds)
    saturates = bool(block.uniform(args[9], "an mma's saturation"))
    _put_registers(block, pointers[2], kinds[2], multiplied(k, a, b, c, kinds[0].bits, saturates))


def multiplied(k: int, a: Value, b: Value, c: Value, bits: int, saturates: bool) -> Value:
    """Return the result registers of an m16n8kK mma. ``bits`` is the width of A's elements."""
    word, within = np.divmod(np.arange(k // 4), 32 // bits)
    right = (_MEMBER + word * 4) * (32 // bits) + within, _GROUP.repeat(k // 4, 1)
    layouts = operand_layout(k, bits), right, accumulator_layout(4)
    a, b, c = map(assembled, (a, b, c), layouts)
    return scattered(product(a, b, c, saturates), layouts[2])


def operand_layout(k: int, bits: int) -> Layout:
    """Return the row and column of each lane's registers, for a left operand of 16 rows."""
    per_word = 32 // bits
    word, within = np.divmod(np.arange(k // 2), per_word)
    return _GROUP + word % 2 * 8, _MEMBER * per_word + within + word // 2 * 4 * per_word


def assembled(registers: Value, layout: Layout) -> Value:
    """Gather the lanes' registers into one matrix for each warp."""

    def whole(rows: Array) -> Array:
        shape = len(rows) // WARP, *(axis.max() + 1 for axis in layout)
        matrices = np.zeros(shape, rows.dtype)
        matrices[:, layout[0], layout[1]] = rows.reshape(shape[0], WARP, -1)
        return matrices

    return rearranged(registers, whole)


def scattered(matrices: Value, layout: Layout) -> Value:
    """Distribute each warp's matrix to its lanes' registers. This undoes ``assembled``."""
    return rearranged(matrices, lambda m: m[:, layout[0], layout[1]].reshape(len(m) * WARP, -1))


def _mma_fill(block: Block, result: str, count: Value, local: Pointer, at: Value) -> None:
    kind = element(result)
    zeros = Value(np.zeros((1, count.data.item()), kind.dtype))
    _put_registers(block, local.moved(block.defined(at)), kind, zeros)


def _mma_store(block: Block, result: str, m: Value, n: Value, *args: Any) -> None:
    target, local, at, stride = args
    warps, kind = whole_warps(block), element(result)
    rows, columns = (np.tile(axis, (len(warps), 1)) for axis in accumulator_layout(8))
    value = _registers(block, local.moved(block.defined(at)), 8, kind)
    index = rows * block.rows(block.defined(stride)) + columns
    bits = block.rows(target.offset) * 8 + index * kind.bits
    elements.store(block, target, block.threads, bits, kind, value)


MATRIX_CALLS: dict[str, Call] = {
    "tirx.tvm_fill_fragment": _fill_fragment,
    "tirx.tvm_load_matrix_sync": _load_fragment,
    "tirx.tvm_store_matrix_sync": _store_fragment,
    "tirx.tvm_mma_sync": _multiply_fragments,
    "tirx.ptx_legacy.ldmatrix": _ldmatrix,
    "tirx.ptx_legacy.mma": _mma,
    "tirx.mma_fill_legacy": _mma_fill,
    "tirx.mma_store_legacy": _mma_store,
}
