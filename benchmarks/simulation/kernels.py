"""Defines first drafts that use no tensor cores, in TVMScript."""

from typing import Any

from tvm.script import tirx as T

SIDE = 16
"""A block has this many threads each way."""
PIXELS, CHANNELS, FILTERS = 32, 16, 64
"""What a convolution's block takes at a time."""


def scalar_gemm(size: tuple[int, int, int], tile: int, depth: int, dtype: str = "float32") -> Any:
    """Return ``C = A @ B.T`` in fp32, by square tiles, ``depth`` deep at a time.

    Operands of another ``dtype`` are widened on their way into shared memory.
    """
    M, N, K = size
    each, threads = tile // SIDE, SIDE * SIDE

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), dtype),
        B: T.Buffer((N, K), dtype),
        C: T.Buffer((M, N), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        by = T.launch_thread("blockIdx.y", M // tile)
        bx = T.launch_thread("blockIdx.x", N // tile)
        tx = T.launch_thread("threadIdx.x", threads)
        A_shared = T.alloc_buffer((tile, depth), "float32", scope="shared")
        B_shared = T.alloc_buffer((tile, depth), "float32", scope="shared")
        sums = T.alloc_buffer((each, each), "float32", scope="local")
        for i, j in T.grid(each, each):
            sums[i, j] = T.float32(0)
        for k in range(K // depth):
            for i in range(tile * depth // threads):
                row, column = T.meta_var(((i * threads + tx) // depth, tx % depth))
                A_shared[row, column] = A[by * tile + row, k * depth + column]
                B_shared[row, column] = B[bx * tile + row, k * depth + column]
            for r, i, j in T.grid(depth, each, each):
                sums[i, j] += A_shared[i * SIDE + tx // SIDE, r] * B_shared[j * SIDE + tx % SIDE, r]
        for i, j in T.grid(each, each):
            C[by * tile + i * SIDE + tx // SIDE, bx * tile + j * SIDE + tx % SIDE] = sums[i, j]

    return main


def convolution(height: int, width: int, channels: int) -> Any:
    """Return a 3 by 3 convolution, which stages its operands in a nest of three loops."""

    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((height + 2, width + 2, channels), "float32"),
        W: T.Buffer((3, 3, channels, FILTERS), "float32"),
        Y: T.Buffer((height, width, FILTERS), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        by = T.launch_thread("blockIdx.y", height)
        bx = T.launch_thread("blockIdx.x", width // PIXELS)
        tx = T.launch_thread("threadIdx.x", 128)
        X_shared = T.alloc_buffer((PIXELS, CHANNELS), "float32", scope="shared")
        W_shared = T.alloc_buffer((CHANNELS, FILTERS), "float32", scope="shared")
        sums = T.alloc_buffer((4, 4), "float32", scope="local")
        for i, j in T.grid(4, 4):
            sums[i, j] = T.float32(0)
        for dy, dx, part in T.grid(3, 3, channels // CHANNELS):
            for i in range(4):
                pixel, own = T.meta_var((i * 8 + tx // CHANNELS, tx % CHANNELS))
                X_shared[pixel, own] = X[by + dy, bx * PIXELS + pixel + dx, part * CHANNELS + own]
            for i in range(8):
                row, column = T.meta_var((i * 2 + tx // FILTERS, tx % FILTERS))
                W_shared[row, column] = W[dy, dx, part * CHANNELS + row, column]
            for r, i, j in T.grid(CHANNELS, 4, 4):
                sums[i, j] += X_shared[tx // 16 * 4 + i, r] * W_shared[r, tx % 16 * 4 + j]
        for i, j in T.grid(4, 4):
            Y[by, bx * PIXELS + tx // 16 * 4 + i, tx % 16 * 4 + j] = sums[i, j]

    return main


def split_k_gemm(size: tuple[int, int, int], tile: int, ways: int, depth: int) -> Any:
    """Return ``C = A @ B.T`` by tiny tiles. ``ways`` threads share each sum, and then add up."""
    M, N, K = size
    results, threads = tile * tile, tile * tile * ways

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), "float32"),
        B: T.Buffer((N, K), "float32"),
        C: T.Buffer((M, N), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        by = T.launch_thread("blockIdx.y", N // tile)
        bx = T.launch_thread("blockIdx.x", M // tile)
        tx = T.launch_thread("threadIdx.x", threads)
        A_shared = T.alloc_buffer((tile, depth), "float32", scope="shared")
        B_shared = T.alloc_buffer((tile, depth), "float32", scope="shared")
        parts = T.alloc_buffer((threads,), "float32", scope="shared")
        total = T.alloc_buffer((1,), "float32", scope="local")
        result, way = T.meta_var((tx // ways, tx % ways))
        total[0] = T.float32(0)
        for k in range(K // depth):
            for i in range(tile * depth // threads):
                row, column = T.meta_var(((i * threads + tx) // depth, (i * threads + tx) % depth))
                A_shared[row, column] = A[bx * tile + row, k * depth + column]
                B_shared[row, column] = B[by * tile + row, k * depth + column]
            for i in range(depth // ways):
                r = T.meta_var(i * ways + way)
                total[0] += A_shared[result // tile, r] * B_shared[result % tile, r]
        parts[tx] = total[0]
        T.tvm_storage_sync("shared")
        if tx < results:
            total[0] = T.float32(0)
            for i in range(ways):
                total[0] += parts[tx * ways + i]
            C[bx * tile + tx // tile, by * tile + tx % tile] = total[0]

    return main
