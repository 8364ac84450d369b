"""Defines a fused mixture of experts, which gathers tokens, multiplies, and scatters results.

Each token has ``CHOICES`` routes, and each route gives a row of the result. The routes come sorted
by expert, in tiles. A tile's unused slots hold a number that is past the last route.
"""

from typing import Any

import numpy as np
from tvm.script import tirx as T

from ..library import random
from ..llm import HALF, Case
from . import fragments as F
from .fragments import OWN, SIDE, VECTOR

SLOTS, COLUMNS, STEP, THREADS = 64, 128, 64, 128
"""A block's tile, the depth that it takes at a time, and its threads."""
USED, CHOICES = 60, 2
"""The slots of each tile that hold a route, and the experts that each token goes to."""


def case(experts: int, tiles: int, width: int, depth: int) -> Case:
    """Return the kernel, and arguments that route tokens at random."""
    routes = tiles * USED

    def arguments() -> list[Any]:
        slots = np.full((tiles, SLOTS), routes, "int32")
        slots[:, :USED] = np.random.default_rng(0).permutation(routes).reshape(tiles, USED)
        owners = np.arange(tiles, dtype="int32") * experts // tiles
        x, weights = random(HALF, routes // CHOICES, depth), random(HALF, experts, width, depth)
        gates = np.abs(random("float32", routes))
        return [x, weights, slots, owners, gates, np.zeros((routes, width), HALF)]

    return Case(_kernel(experts, tiles, width, depth), arguments)


def expected(x: Any, weights: Any, slots: Any, owners: Any, gates: Any, output: Any) -> Any:
    """Multiply each route's token by its expert's weight, and by its gate."""
    result = np.zeros(output.shape, "float32")
    for expert, weight in enumerate(weights):
        own = slots[owners == expert]
        routes = own[own < len(gates)]
        result[routes] = x[routes // CHOICES].astype("float32") @ weight.astype("float32").T
    return result * gates[:, None]


def _kernel(experts: int, tiles: int, width: int, depth: int) -> Any:
    """Give each of four warps all of a tile's routes, and a quarter of its columns."""
    if width % COLUMNS or depth % STEP:
        raise ValueError(f"a weight of {width} by {depth} does not divide into whole tiles")
    routes, down, across = tiles * USED, SLOTS // SIDE, COLUMNS // 4 // SIDE

    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((routes // CHOICES, depth), "float16"),
        W: T.Buffer((experts, width, depth), "float16"),
        Slots: T.Buffer((tiles, SLOTS), "int32"),
        Owners: T.Buffer((tiles,), "int32"),
        Gates: T.Buffer((routes,), "float32"),
        Y: T.Buffer((routes, width), "float16"),
    ):
        T.func_attr({"tirx.noalias": True})
        w = T.decl_buffer((experts * width * depth,), "float16", data=W.data)
        y = T.decl_buffer((routes * width,), "float16", data=Y.data)
        tile = T.launch_thread("blockIdx.y", tiles)
        bx = T.launch_thread("blockIdx.x", width // COLUMNS)
        warp = T.launch_thread("threadIdx.y", 4)
        lane = T.launch_thread("threadIdx.x", 32)
        ids = T.alloc_buffer((SLOTS,), "int32", scope="shared")
        X_shared = T.alloc_buffer((SLOTS * STEP,), "float16", scope="shared")
        W_shared = T.alloc_buffer((COLUMNS * STEP,), "float16", scope="shared")
        sums = T.alloc_buffer((down * across * OWN,), "float32", scope="local")
        thread, first = T.meta_var((warp * 32 + lane, warp * across * SIDE))
        if thread < SLOTS:
            ids[thread] = Slots[tile, thread]
        T.tvm_storage_sync("shared")
        F.clear(sums, down * across * OWN)
        for part in range(depth // STEP):
            for i in T.unroll(SLOTS * STEP // VECTOR // THREADS):
                at = T.meta_var((i * THREADS + thread) * VECTOR)
                # Stock TVM cannot lower the copy if its condition itself reads shared memory.
                route: T.let = ids[at // STEP]
                for v in T.vectorized(VECTOR):
                    token = T.meta_var(X[route // CHOICES, part * STEP + at % STEP + v])
                    X_shared[at + v] = T.if_then_else(route < routes, token, T.float16(0))
            start = T.meta_var((Owners[tile] * width + bx * COLUMNS) * depth + part * STEP)
            F.copy_tile(W_shared, COLUMNS, STEP, w, start, depth, thread, THREADS)
            T.tvm_storage_sync("shared")
            F.multiply_tiles(sums, X_shared, 0, down, W_shared, first, across, STEP, lane)
            T.tvm_storage_sync("shared")
        for i in T.unroll(down):
            for pair in T.unroll(across * OWN // 2):
                row, column = T.meta_var(F.place(lane, pair * 2))
                own: T.let = ids[i * SIDE + row]
                if own < routes:
                    at = T.meta_var(own * width + bx * COLUMNS + first + column)
                    F.store_pair(y, at, sums, i * across * OWN + pair * 2, Gates[own])

    return main
