"""Builds a GEMM of halves as a user of TVM would, by ``Schedule`` and ``tensorize``."""

from typing import Any

import tvm
from tvm import te

WARPS, FRAGMENTS, SIDE = 2, 4, 16
"""Each way: a block's warps, a warp's fragments, and a fragment's elements."""
STEPS, VECTOR = 4, 8
"""The fragments' depths that a block stages at a time, and the halves in one copy."""


def gemm(m: int, n: int, k: int) -> Any:
    """Return ``C = A @ B.T`` by wmma. Operands and results pass through plain static tiles."""
    from tvm.s_tir.tensor_intrin.cuda import get_wmma_intrin_group  # this import is slow

    intrinsics = get_wmma_intrin_group("shared", "shared", "float16", "float16", trans_b=True)
    schedule = tvm.s_tir.Schedule(_definition(m, n, k))
    product = schedule.get_sblock("C")
    rows, columns, depth = schedule.get_loops(product)
    by, warp_y, down, row = schedule.split(rows, [None, WARPS, FRAGMENTS, SIDE])
    bx, warp_x, across, column = schedule.split(columns, [None, WARPS, FRAGMENTS, SIDE])
    part, step, inner = schedule.split(depth, [None, STEPS, SIDE])
    schedule.reorder(by, bx, warp_y, warp_x, part, step, down, across, row, column, inner)
    warp = schedule.fuse(warp_y, warp_x)
    for loop, axis in ((by, "blockIdx.y"), (bx, "blockIdx.x"), (warp, "threadIdx.y")):
        schedule.bind(loop, axis)
    fragment = schedule.blockize(row)

    for position, side in enumerate("ab"):
        staged = schedule.cache_read(fragment, position, "shared")
        schedule.compute_at(staged, part)
        _share_out(schedule, staged)
        loaded = schedule.cache_read(fragment, position, f"wmma.matrix_{side}")
        schedule.compute_at(loaded, step)
        _tensorize(schedule, loaded, intrinsics[f"load_{side}"])

    written = schedule.cache_write(fragment, 0, "shared")
    stored = schedule.cache_write(fragment, 0, "wmma.accumulator")
    schedule.reverse_compute_at(stored, warp)
    schedule.reverse_compute_at(written, bx)
    _share_out(schedule, written)
    _tensorize(schedule, stored, intrinsics["store"])

    (cleared,) = schedule.get_child_blocks(schedule.decompose_reduction(fragment, part))
    schedule.tensorize(schedule.get_loops(cleared)[-2], intrinsics["init"])
    schedule.tensorize(schedule.get_loops(product)[-3], intrinsics["compute"])
    return schedule.mod["main"]


def _definition(m: int, n: int, k: int) -> Any:
    a, b = te.placeholder((m, k), "float16", "A"), te.placeholder((n, k), "float16", "B")
    r = te.reduce_axis((0, k), "r")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[j, r], r), "C")
    return te.create_prim_func([a, b, c])


def _share_out(schedule: Any, copy: Any) -> None:
    """Divide a copy of a tile between all threads of a block, in vectors."""
    elements = schedule.fuse(*schedule.get_loops(copy)[-2:])
    _, warp, lane, vector = schedule.split(elements, [None, WARPS**2, 32, VECTOR])
    schedule.bind(warp, "threadIdx.y")
    schedule.bind(lane, "threadIdx.x")
    schedule.vectorize(vector)


def _tensorize(schedule: Any, copy: Any, intrinsic: str) -> None:
    """Make a copy move whole fragments."""
    rows, columns = schedule.get_loops(copy)[-2:]
    down, row = schedule.split(rows, [None, SIDE])
    across, column = schedule.split(columns, [None, SIDE])
    schedule.reorder(down, across, row, column)
    schedule.tensorize(row, intrinsic)
