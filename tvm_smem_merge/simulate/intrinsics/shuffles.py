"""TVM's and CUDA's warp shuffles, and the reductions that are built from them."""

from functools import partial
from typing import Any

import numpy as np

from ..block import Block
from ..memory import Pointer
from ..values import Value, constant, element, joint_taint, rearranged
from .common import Call
from .lanes import Members

_ALL_LANES = constant(-1, np.int64)
_REDUCTIONS: dict[str, Any] = {"sum": np.add, "max": np.fmax, "min": np.fmin}


def _shuffle(
    mode: str, block: Block, _: str, mask: Value, value: Value, by: Value, *sizes: Value
) -> Value:
    """Run a shuffle as PTX's ``shfl.sync`` in the given mode, as CUDA's headers do.

    ``sizes`` are the width of a segment and, in TVM's intrinsics, that of a warp.
    """
    warp = block.warps.size
    if not block.run.is_cuda:  # TVM drops the mask, and the target may not state its warp's size
        mask, warp = _ALL_LANES, block.uniform(sizes[-1], "a warp's size")
    members = Members(block, block.rows(block.defined(mask)), warp)
    width = block.rows(block.defined(sizes[0])).astype(np.int64)
    if (is_invalid := (width < 1) | (width > warp) | (width & width - 1 != 0)).any():
        reason = f"a shuffle's width must be a power of two, and at most {warp}"
        block.report_operand(reason, block.threads[is_invalid.argmax()])
    by, value = (rearranged(operand, block.rows) for operand in (by, value))
    clamp = 0 if mode == "up" else warp - 1
    return block.spread(members.shuffle(mode, value, by, warp - width & warp - 1, clamp)[0])


def _warp_reduce(block: Block, result: str, value: Value, operation: str, width: Value) -> Value:
    """Reduce across a warp by butterfly shuffles, so that floats are added in a GPU's order."""
    warp = constant(block.warps.size, int)
    for bit in reversed(range(int(width.data.item()).bit_length() - 1)):
        other = _shuffle("bfly", block, result, _ALL_LANES, value, constant(1 << bit, int), warp)
        value = Value(
            _REDUCTIONS[operation](value.data, other.data), joint_taint(value.taint, other.taint)
        )
    return value


def _block_reduce(
    block: Block, result: str, value: Value, operation: str, warps: Value, scratch: Pointer
) -> Value:
    """Reduce across the block.

    Each warp writes its partial result to ``scratch``. Thread 0 combines those and writes the total
    there, and every thread then reads it.
    """
    kind, size = element(str(value.data.dtype)), block.warps.size
    places = scratch.offset + np.arange(int(warps.data.item())) * kind.dtype.itemsize
    part = _warp_reduce(block, result, value, operation, constant(size, int))
    with block.only(block.everyone[:, None] % size == 0) as anyone:
        if anyone:
            warp_offsets = block.rows(
                scratch.offset + block.everyone[:, None] // size * kind.dtype.itemsize
            )
            block.write(scratch, block.threads, warp_offsets, rearranged(part, block.rows))
    block.barrier()
    with block.only(block.everyone[:, None] == 0) as anyone:
        if anyone:
            parts = block.read(scratch, block.threads, block.rows(places), kind)
            total = _REDUCTIONS[operation].reduce(parts.data, 1, keepdims=True).astype(kind.dtype)
            taint = None if parts.taint is None else parts.taint.max(1, keepdims=True)
            block.write(scratch, block.threads, block.rows(scratch.offset), Value(total, taint))
    block.barrier()
    return block.spread(block.read(scratch, block.threads, block.rows(scratch.offset), kind))


_MODES = {"": "idx", "_up": "up", "_down": "down", "_xor": "bfly"}
SHUFFLE_CALLS: dict[str, Call] = {
    **{
        name: partial(_shuffle, mode)
        for suffix, mode in _MODES.items()
        for name in (f"tirx.tvm_warp_shuffle{suffix}", f"tirx.cuda.__shfl{suffix}_sync")
    },
    "tirx.cuda.warp_reduce": _warp_reduce,
    "tirx.cuda.cta_reduce": _block_reduce,
}
