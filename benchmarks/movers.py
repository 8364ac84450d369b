"""A transpose and a row gather, written plainly, for the options that change layouts and copies."""

from typing import Any

from tvm.script import tirx as T

TILE, GATHERED_ROWS = 32, 8


def transpose(rows: int, columns: int) -> Any:
    """Return a transpose through a tile whose columns each lie in one bank."""

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((rows, columns), "float32"), X: T.Buffer((columns, rows), "float32")):
        T.func_attr({"tirx.noalias": True})
        by = T.launch_thread("blockIdx.y", rows // TILE)
        bx = T.launch_thread("blockIdx.x", columns // TILE)
        ty = T.launch_thread("threadIdx.y", 8)
        tx = T.launch_thread("threadIdx.x", TILE)
        tile = T.alloc_buffer((TILE, TILE), "float32", scope="shared")
        for i in range(TILE // 8):
            tile[ty * 4 + i, tx] = A[by * TILE + ty * 4 + i, bx * TILE + tx]
        for i in range(TILE // 8):
            X[bx * TILE + ty * 4 + i, by * TILE + tx] = tile[tx, ty * 4 + i]

    return main


def gather(entries: int, lookups: int, width: int) -> Any:
    """Return ``X = A[Ids]`` through shared memory. Each thread fetches a stretch of one row."""
    stretch = GATHERED_ROWS * width // 128

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((entries, width), "float32"),
        Ids: T.Buffer((lookups,), "int32"),
        X: T.Buffer((lookups, width), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        bx = T.launch_thread("blockIdx.x", lookups // GATHERED_ROWS)
        tx = T.launch_thread("threadIdx.x", 128)
        staged = T.alloc_buffer((GATHERED_ROWS, width), "float32", scope="shared")
        for i in range(stretch // 4):
            for v in T.vectorized(4):
                row, column = T.meta_var((tx // 16, tx % 16 * stretch + i * 4 + v))
                staged[row, column] = A[Ids[bx * GATHERED_ROWS + row], column]
        for row, i in T.grid(GATHERED_ROWS, width // 128):
            X[bx * GATHERED_ROWS + row, i * 128 + tx] = staged[row, i * 128 + tx]

    return main
