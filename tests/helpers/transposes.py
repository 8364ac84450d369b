"""Writes kernels that fill a tile in several ways, and read it by columns."""

import numpy as np

from .kit import kernel

ALL = {"avoid_bank_conflicts": True, "coalesce_copies": True, "direct_copies": True}
ROWS = "for i in range(8):\n    a[i * 128 + tx] = {}"
COPIES = {
    "plain": ROWS.format("A[i, tx]"),
    "a gather": ROWS.format('A[T.Cast("int32", A[0, i * 4 + tx // 32]) % 8, tx]'),
    "masked rows": ROWS.format("T.if_then_else(tx // 16 + i < n * 3, A[i, tx], 0)"),
    "masked lanes": ROWS.format("T.if_then_else(tx % 8 < n, A[i, tx], 7)"),
    "strided": "for i in range(8):\n    a[tx * 8 + i] = A[tx // 16, tx % 16 * 8 + i]",
    "vectors": "a[T.ramp(tx * 8, 1, 8)] = A[tx // 16, T.ramp(tx % 16 * 8, 1, 8)]",
}
COLUMNS = "for i in range(8):\n    X[i, tx] = a[(i * 128 + tx) % 16 * 64 + (i * 128 + tx) // 16]"


def transpose(copy, dtype="float32"):
    copy = copy.replace(", 0)", f", T.{dtype}(0))").replace(", 7)", f", T.{dtype}(7))")
    return kernel(f"a: {dtype}[1024]\n{copy}\nsync()\n{COLUMNS}", threads=128, dtype=dtype)


def arguments(dtype="float32", threads=128):
    a = np.random.default_rng(0).integers(0, 100, (8, threads)).astype(dtype)
    return [a, np.zeros_like(a), 3]
