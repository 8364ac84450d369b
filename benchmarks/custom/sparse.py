"""Defines ``C = A @ B.T``, where a mask says which blocks of ``B`` count. The rest are skipped."""

from typing import Any

import numpy as np
from tvm.script import tirx as T

from ..library import random
from ..llm import HALF, Case
from . import fragments as F
from .fragments import OWN, SIDE

ROWS, COLUMNS, STEP, THREADS = 128, 64, 64, 128
"""A block's tile, the depth that it takes at a time, and its threads."""


def case(m: int, n: int, k: int) -> Case:
    """Return the kernel, and arguments whose mask keeps a random half of each row of blocks."""

    def arguments() -> list[Any]:
        alternating = np.tile(np.arange(k // STEP, dtype="int32") % 2, (n // COLUMNS, 1))
        mask = np.random.default_rng(0).permuted(alternating, axis=1)
        a, b = np.split(random(HALF, m + n, k), [m])
        return [a, b, mask, np.zeros((m, n), HALF)]

    return Case(_kernel(m, n, k), arguments)


def expected(a: Any, b: Any, mask: Any, _: Any) -> Any:
    """Multiply by the weight with its masked blocks zeroed."""
    kept = mask.repeat(COLUMNS, 0).repeat(STEP, 1) != 0
    return a.astype("float32") @ (b.astype("float32") * kept).T


def _kernel(m: int, n: int, k: int) -> Any:
    """Give each of four warps a quarter of a tile's rows."""
    if m % ROWS or n % COLUMNS or k % STEP:
        raise ValueError(f"{m}x{n}x{k} does not divide into whole tiles")
    down, across = ROWS // 4 // SIDE, COLUMNS // SIDE

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((m, k), "float16"),
        B: T.Buffer((n, k), "float16"),
        Mask: T.Buffer((n // COLUMNS, k // STEP), "int32"),
        C: T.Buffer((m, n), "float16"),
    ):
        T.func_attr({"tirx.noalias": True})
        a = T.decl_buffer((m * k,), "float16", data=A.data)
        b = T.decl_buffer((n * k,), "float16", data=B.data)
        c = T.decl_buffer((m * n,), "float16", data=C.data)
        by = T.launch_thread("blockIdx.y", m // ROWS)
        bx = T.launch_thread("blockIdx.x", n // COLUMNS)
        warp = T.launch_thread("threadIdx.y", 4)
        lane = T.launch_thread("threadIdx.x", 32)
        A_shared = T.alloc_buffer((ROWS * STEP,), "float16", scope="shared")
        B_shared = T.alloc_buffer((COLUMNS * STEP,), "float16", scope="shared")
        sums = T.alloc_buffer((down * across * OWN,), "float32", scope="local")
        thread, top = T.meta_var((warp * 32 + lane, warp * down * SIDE))
        F.clear(sums, down * across * OWN)
        for part in range(k // STEP):
            if Mask[bx, part] != 0:
                in_a, in_b = T.meta_var((by * ROWS * k, bx * COLUMNS * k))
                F.copy_tile(A_shared, ROWS, STEP, a, in_a + part * STEP, k, thread, THREADS)
                F.copy_tile(B_shared, COLUMNS, STEP, b, in_b + part * STEP, k, thread, THREADS)
                T.tvm_storage_sync("shared")
                F.multiply_tiles(sums, A_shared, top, down, B_shared, 0, across, STEP, lane)
                T.tvm_storage_sync("shared")
        for i in T.unroll(down):
            for pair in T.unroll(across * OWN // 2):
                row, column = T.meta_var(F.place(lane, pair * 2))
                at = T.meta_var((by * ROWS + top + i * SIDE + row) * n + bx * COLUMNS + column)
                F.store_pair(c, at, sums, i * across * OWN + pair * 2, T.float32(1))

    return main
