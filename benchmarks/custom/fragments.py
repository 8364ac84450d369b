"""Moves halves between tiles in shared memory and the registers that ``mma`` works on.

A fragment is 16 by 16, and each lane holds 8 of its elements. A tile is a flat buffer of rows.
"""

from typing import Any

from tvm.script import tirx as T

SIDE, OWN = 16, 8
"""A fragment's rows and columns, and the elements of it that a lane holds."""
VECTOR = 8
"""The halves in one copy."""


def place(lane: Any, element: Any) -> tuple[Any, Any]:
    """Return the row and the column of a lane's element of a result or a left operand."""
    return lane // 4 + element // 2 % 2 * 8, element // 4 * 8 + lane % 4 * 2 + element % 2


@T.inline
def copy_tile(tile, rows, width, source, start, stride, thread, threads):
    for i in T.unroll(rows * width // VECTOR // threads):
        at = T.meta_var((i * threads + thread) * VECTOR)
        origin = T.meta_var(start + at // width * stride + at % width)
        tile[T.ramp(at, 1, VECTOR)] = source[T.ramp(origin, 1, VECTOR)]


@T.inline
def _load(fragments, index, tile, at, transposed):
    T.ptx_legacy.ldmatrix(
        transposed, 4, ".b16", fragments.data, index * OWN, tile.access_ptr("r"), at,
        dtype="float16",
    )  # fmt: skip


@T.inline
def load_left(fragments, index, tile, width, row, column, lane):
    _load(fragments, index, tile, (row + lane % 16) * width + column + lane // 16 * 8, False)


@T.inline
def load_right_n_by_k(fragments, index, tile, width, row, column, lane):
    own_row = T.meta_var(row + lane // 16 * 8 + lane % 8)
    _load(fragments, index, tile, own_row * width + column + lane // 8 % 2 * 8, False)


@T.inline
def load_right_k_by_n(fragments, index, tile, width, row, column, lane):
    _load(fragments, index, tile, (row + lane % 16) * width + column + lane // 16 * 8, True)


@T.inline
def multiply(sums, index, left, i, right, j):
    for half in T.unroll(2):
        T.ptx_legacy.mma(
            "m16n8k16", "row", "col", "fp16", "fp16", "fp32",
            left.data, i * OWN, right.data, j * OWN + half * 4,
            sums.data, index * OWN + half * 4, False, dtype="float32",
        )  # fmt: skip


@T.inline
def multiply_tiles(sums, left_tile, top, down, right_tile, first, across, depth, lane):
    left = T.alloc_buffer((down * OWN,), "float16", scope="local")
    right = T.alloc_buffer((across * OWN,), "float16", scope="local")
    for step in T.unroll(depth // SIDE):
        for i in T.unroll(down):
            load_left(left, i, left_tile, depth, top + i * SIDE, step * SIDE, lane)
        for j in T.unroll(across):
            load_right_n_by_k(right, j, right_tile, depth, first + j * SIDE, step * SIDE, lane)
        for i in T.unroll(down):
            for j in T.unroll(across):
                multiply(sums, i * across + j, left, i, right, j)


@T.inline
def clear(values, count):
    for i in T.unroll(count):
        values[i] = T.float32(0)


@T.inline
def store_pair(target, at, sums, first, scale):
    scaled = T.meta_var(sums[T.ramp(first, 1, 2)] * T.Broadcast(scale, 2))
    target[T.ramp(at, 1, 2)] = T.Cast("float16x2", scaled)
