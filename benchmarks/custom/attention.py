"""Defines FlashAttention-2's forward pass, with no mask."""

import math
from typing import Any

import numpy as np
from tvm.script import tirx as T

from ..library import random
from ..llm import HALF, Case
from . import fragments as F
from .fragments import OWN, SIDE

WARPS, KEYS, WIDTH = 4, 64, 64
"""A block's warps, the keys that it takes at a time, and the width of a head."""
QUERIES, THREADS = WARPS * SIDE, WARPS * 32
_SCALE = math.log2(math.e) / math.sqrt(WIDTH)


def case(heads: int, tokens: int) -> Case:
    """Return the kernel, and random queries, keys and values."""

    def arguments() -> list[Any]:
        q, k, v = random(HALF, 3, heads, tokens, WIDTH)
        return [q, k, v, np.zeros_like(q)]

    return Case(_kernel(heads, tokens), arguments)


def expected(q: Any, k: Any, v: Any, _: Any) -> Any:
    """Attend from each query to all keys of its head."""
    weights = np.exp(q.astype("float32") @ k.astype("float32").swapaxes(1, 2) / math.sqrt(WIDTH))
    return weights / weights.sum(2, keepdims=True) @ v.astype("float32")


def _other_lane(value: Any, distance: Any) -> Any:
    return T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), value, distance, 32, 32)


def _of_row(half: Any, i: Any) -> Any:
    """Return the index of a lane's ``i``-th element in the upper or the lower of its two rows."""
    return i // 2 * 4 + half * 2 + i % 2


@T.inline
def _softmax_step(weights, scores, output, largest, total):
    peak = T.alloc_buffer((1,), "float32", scope="local")
    fade = T.alloc_buffer((1,), "float32", scope="local")
    for half in T.unroll(2):
        peak[0] = largest[half]
        for i in T.unroll(KEYS // 4):
            peak[0] = T.max(peak[0], scores[_of_row(half, i)] * _SCALE)
        for step in T.unroll(2):  # four lanes share a row
            peak[0] = T.max(peak[0], _other_lane(peak[0], step + 1))
        fade[0] = T.exp2(largest[half] - peak[0])
        largest[half] = peak[0]
        total[half] = total[half] * fade[0]
        for i in T.unroll(WIDTH // 4):
            output[_of_row(half, i)] = output[_of_row(half, i)] * fade[0]
        for i in T.unroll(KEYS // 4):
            at = T.meta_var(_of_row(half, i))
            scores[at] = T.exp2(scores[at] * _SCALE - peak[0])
            total[half] = total[half] + scores[at]
            weights[at] = T.Cast("float16", scores[at])


def _kernel(heads: int, tokens: int) -> Any:
    """Give each warp 16 queries, whose scores never leave its registers."""
    if tokens % math.lcm(QUERIES, KEYS):
        raise ValueError(f"{tokens} tokens do not divide into whole tiles")
    shape, size = (heads, tokens, WIDTH), heads * tokens * WIDTH

    @T.prim_func(s_tir=True)
    def main(
        Q: T.Buffer(shape, "float16"),
        K: T.Buffer(shape, "float16"),
        V: T.Buffer(shape, "float16"),
        Y: T.Buffer(shape, "float16"),
    ):
        T.func_attr({"tirx.noalias": True})
        q = T.decl_buffer((size,), "float16", data=Q.data)
        k = T.decl_buffer((size,), "float16", data=K.data)
        v = T.decl_buffer((size,), "float16", data=V.data)
        y = T.decl_buffer((size,), "float16", data=Y.data)
        head = T.launch_thread("blockIdx.y", heads)
        bx = T.launch_thread("blockIdx.x", tokens // QUERIES)
        warp = T.launch_thread("threadIdx.y", WARPS)
        lane = T.launch_thread("threadIdx.x", 32)
        Q_shared = T.alloc_buffer((QUERIES * WIDTH,), "float16", scope="shared")
        K_shared = T.alloc_buffer((KEYS * WIDTH,), "float16", scope="shared")
        V_shared = T.alloc_buffer((KEYS * WIDTH,), "float16", scope="shared")
        scores = T.alloc_buffer((KEYS // SIDE * OWN,), "float32", scope="local")
        weights = T.alloc_buffer((KEYS // SIDE * OWN,), "float16", scope="local")
        values = T.alloc_buffer((OWN,), "float16", scope="local")
        output = T.alloc_buffer((WIDTH // SIDE * OWN,), "float32", scope="local")
        largest = T.alloc_buffer((2,), "float32", scope="local")
        total = T.alloc_buffer((2,), "float32", scope="local")
        thread = T.meta_var(warp * 32 + lane)
        corner = T.meta_var((head * tokens + bx * QUERIES) * WIDTH)
        F.copy_tile(Q_shared, QUERIES, WIDTH, q, corner, WIDTH, thread, THREADS)
        F.clear(output, WIDTH // SIDE * OWN)
        for half in T.unroll(2):
            largest[half] = T.float32(-1e30)
            total[half] = T.float32(0)
        for part in range(tokens // KEYS):
            start = T.meta_var((head * tokens + part * KEYS) * WIDTH)
            F.copy_tile(K_shared, KEYS, WIDTH, k, start, WIDTH, thread, THREADS)
            F.copy_tile(V_shared, KEYS, WIDTH, v, start, WIDTH, thread, THREADS)
            T.tvm_storage_sync("shared")
            F.clear(scores, KEYS // SIDE * OWN)
            F.multiply_tiles(
                scores, Q_shared, warp * SIDE, 1, K_shared, 0, KEYS // SIDE, WIDTH, lane
            )
            _softmax_step(weights, scores, output, largest, total)
            for i in T.unroll(KEYS // SIDE):
                for j in T.unroll(WIDTH // SIDE):
                    F.load_right_k_by_n(values, 0, V_shared, WIDTH, i * SIDE, j * SIDE, lane)
                    F.multiply(output, j, weights, i, values, 0)
            T.tvm_storage_sync("shared")
        for half in T.unroll(2):
            for step in T.unroll(2):
                total[half] = total[half] + _other_lane(total[half], step + 1)
            for i in T.unroll(WIDTH // 8):
                row, column = T.meta_var(F.place(lane, _of_row(half, i * 2)))
                at = T.meta_var(corner + (warp * SIDE + row) * WIDTH + column)
                F.store_pair(y, at, output, _of_row(half, i * 2), 1.0 / total[half])

    return main
