"""Tensor-core GEMMs, ``C = A @ B.T``, written in TVMScript.

Each places only the barriers that its buffers need with bytes of their own.
"""

from typing import Any

import numpy as np
from tvm.script import tirx as T

from .tilings import CHUNK, Tiling

# Leaves unrolling to nvcc, through a pragma, so that builds are quick.
CONFIG = {"tirx.UnrollLoop": {"explicit_unroll": False}}


def problem(t: Tiling, size: tuple[int, int, int]) -> tuple[list[Any], Any]:
    """Return arguments of small integers, and the exact result."""
    m, n, k = size
    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, k)) for rows in (m, n + 1))
    arguments = [a.astype(t.dtype), b[:n].astype(t.dtype), np.zeros((m, n), t.accumulator)]
    return arguments, (a.astype("float64") @ b[:n].T).astype(t.accumulator)


def gemm(t: Tiling, size: tuple[int, int, int]) -> Any:
    M, N, K = size
    if M % t.m or N % (t.n * t.tiles) or K % t.k or K // t.k < t.stages:
        raise ValueError(f"{t.name} does not tile {M}x{N}x{K}")
    wmma, lanes = t.instruction == "wmma", CHUNK // t.item
    chunks, slots, k_tiles = t.k // lanes, max(t.stages, 1), K // t.k
    pitch = t.k + lanes * (t.layout == "padded")
    warp_m, warp_n = t.m // t.warps_m, t.n // t.warps_n
    down, across = warp_m // 16, warp_n // 16
    depth = 16 if wmma else 2 * lanes
    scopes = ["wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"] if wmma else ["local"] * 3
    operand, result = (256, 256) if wmma else (lanes, 8)
    ptx_types = ["int8", "int8", "int32"] if t.dtype == "int8" else ["fp16", "fp16", "fp32"]
    # Each warp stages its own results. Padding keeps the fragments' stores off each other's banks.
    staged_rows, staged_pitch = warp_m if t.epilogue == "tile" else 16, warp_n + 8
    staged_size = t.threads // 32 * staged_rows * staged_pitch

    def at(rows: int, slot: Any, row: Any, chunk: Any) -> Any:
        """Return where a chunk of an operand lies. Swizzled, 8 rows of it cover all the banks."""
        if t.layout == "swizzled":
            chunk = chunk ^ (row // max(1, 8 // chunks) % min(chunks, 8))
        return (slot * rows + row) * pitch + chunk * lanes

    @T.inline
    def copy(shared, rows, slot, source, top, k, thread):
        for i in T.unroll(rows * chunks // t.threads):
            row = T.meta_var(i * (t.threads // chunks) + thread // chunks)
            to = T.meta_var(at(rows, slot, row, thread % chunks))
            column = T.meta_var(k * t.k + thread % chunks * lanes)
            if t.stages > 0:
                T.ptx.cp.async_.cg.shared.global_(
                    T.address_of(shared[to]), T.address_of(source[top + row, column]), CHUNK
                )
            else:
                shared[T.ramp(to, 1, lanes)] = source[top + row, T.ramp(column, 1, lanes)]

    @T.inline
    def load(fragments, shared, rows, slot, first, count, step, row, half, order):
        for i in T.unroll(count):
            if wmma:
                corner = T.meta_var(at(rows, slot, first + i * 16, 0) + step * depth)
                tile = T.meta_var(shared.access_ptr("r", offset=corner))
                T.tvm_load_matrix_sync(fragments.data, 16, 16, 16, i, tile, pitch, order)
            else:
                mine = T.meta_var(at(rows, slot, first + i * 16 + row, step * 2 + half))
                T.ptx_legacy.ldmatrix(
                    False, 4, ".b16", fragments.data, i * lanes, shared.access_ptr("r"), mine,
                    dtype=t.dtype,
                )  # fmt: skip

    @T.inline
    def multiply(a, b, c, i, j):
        if wmma:
            T.tvm_mma_sync(c.data, i * across + j, a.data, i, b.data, j, c.data, i * across + j)
        else:
            for half in T.unroll(2):
                T.ptx_legacy.mma(
                    f"m16n8k{depth}", "row", "col", *ptx_types,
                    a.data, i * lanes, b.data, j * lanes + half * (lanes // 2),
                    c.data, (i * across + j) * 8 + half * 4, False, dtype=t.accumulator,
                )  # fmt: skip

    @T.inline
    def store_strip(target, corner, stride, c, i, lane):
        for j in T.unroll(across):
            if wmma:
                tile = T.meta_var(target.access_ptr("w", offset=corner + j * 16))
                T.tvm_store_matrix_sync(
                    c.data, 16, 16, 16, i * across + j, tile, stride, "row_major"
                )
            else:
                for pair in T.unroll(4):
                    row = T.meta_var(lane // 4 + pair % 2 * 8)
                    to = T.meta_var(corner + row * stride + j * 16 + pair // 2 * 8 + lane % 4 * 2)
                    target[T.ramp(to, 1, 2)] = c[T.ramp((i * across + j) * 8 + pair * 2, 1, 2)]

    @T.inline
    def store_staged(flat, corner, c, warp, lane):
        C_shared = T.alloc_buffer((staged_size,), t.accumulator, scope=t.scope)
        mine = T.meta_var(warp * staged_rows * staged_pitch)
        for part in T.unroll(warp_m // staged_rows):
            for i in T.unroll(staged_rows // 16):
                strip = T.meta_var(mine + i * 16 * staged_pitch)
                store_strip(C_shared, strip, staged_pitch, c, part + i, lane)
            for i in T.unroll(staged_rows * warp_n // 128):
                row = T.meta_var(i * (128 // warp_n) + lane // (warp_n // 4))
                column = T.meta_var(lane % (warp_n // 4) * 4)
                flat[T.ramp(corner + (part * 16 + row) * N + column, 1, 4)] = C_shared[
                    T.ramp(mine + row * staged_pitch + column, 1, 4)
                ]

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), t.dtype),
        B: T.Buffer((N, K), t.dtype),
        C: T.Buffer((M, N), t.accumulator),
    ):
        T.func_attr({"tirx.noalias": True})
        flat = T.decl_buffer((M * N,), t.accumulator, data=C.data)
        by = T.launch_thread("blockIdx.y", M // t.m)
        bx = T.launch_thread("blockIdx.x", N // t.n // t.tiles)
        warp = T.launch_thread("threadIdx.y", t.threads // 32)
        lane = T.launch_thread("threadIdx.x", 32)
        A_shared = T.alloc_buffer((slots * t.m * pitch,), t.dtype, scope=t.scope)
        B_shared = T.alloc_buffer((slots * t.n * pitch,), t.dtype, scope=t.scope)
        a = T.alloc_buffer((down * operand,), t.dtype, scope=scopes[0])
        b = T.alloc_buffer((across * operand,), t.dtype, scope=scopes[1])
        c = T.alloc_buffer((down * across * result,), t.accumulator, scope=scopes[2])
        thread = T.meta_var(warp * 32 + lane)
        first_row = T.meta_var(warp // t.warps_n * warp_m)
        first_column = T.meta_var(warp % t.warps_n * warp_n)
        for tile in range(t.tiles):
            top = T.meta_var(by * t.m)
            left = T.meta_var((bx * t.tiles + tile) * t.n)
            for i in T.unroll(down * across * (1 if wmma else 8)):
                if wmma:
                    T.tvm_fill_fragment(c.data, 16, 16, 16, i, T.float32(0))
                else:
                    c[i] = T.Cast(t.accumulator, 0)
            if t.stages > 1:
                for k in T.unroll(slots - 1):
                    copy(A_shared, t.m, k, A, top, k, thread)
                    copy(B_shared, t.n, k, B, left, k, thread)
                    T.ptx.cp.async_.commit_group()
            for k in range(k_tiles):
                # One barrier both publishes this trip's stage and frees the last trip's.
                if t.stages > 1:
                    T.ptx.cp.async_.wait_group(slots - 2)
                T.tvm_storage_sync("shared")
                ahead = T.meta_var(k + (slots - 1))
                if ahead < k_tiles:
                    copy(A_shared, t.m, ahead % slots, A, top, ahead, thread)
                    copy(B_shared, t.n, ahead % slots, B, left, ahead, thread)
                if t.stages > 0:
                    T.ptx.cp.async_.commit_group()
                if t.stages == 1:
                    T.ptx.cp.async_.wait_group(0)
                if slots == 1:
                    T.tvm_storage_sync("shared")
                for step in T.unroll(t.k // depth):
                    b_row = T.meta_var(lane // 16 * 8 + lane % 8)
                    load(
                        a,
                        A_shared,
                        t.m,
                        k % slots,
                        first_row,
                        down,
                        step,
                        lane % 16,
                        lane // 16,
                        "row_major",
                    )
                    load(
                        b,
                        B_shared,
                        t.n,
                        k % slots,
                        first_column,
                        across,
                        step,
                        b_row,
                        lane // 8 % 2,
                        "col_major",
                    )
                    for i in T.unroll(down):
                        for j in T.unroll(across):
                            multiply(a, b, c, i, j)
            if t.stages > 1 and t.drains:
                T.ptx.cp.async_.wait_group(0)
            corner = T.meta_var((top + first_row) * N + left + first_column)
            if t.epilogue == "direct":
                for i in T.unroll(down):
                    store_strip(flat, corner + i * 16 * N, N, c, i, lane)
                if t.tiles > 1 and t.stages > 1:
                    T.tvm_storage_sync("shared")
            else:
                store_staged(flat, corner, c, warp, lane)

    return main
