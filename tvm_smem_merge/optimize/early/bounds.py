"""Bounds a schedule's shared memory, so that one that is sure to fit need not be lowered twice."""

import math
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.tirx import Buffer, PrimFunc, Stmt

from ...ir import tree
from ...ir.dtypes import element_bits
from ...ir.sizes import MOST_PADDING
from . import schedules


def most_shared_bytes(func: PrimFunc) -> float:
    """Return a bound on a schedule's shared bytes once it is lowered, without lowering it."""
    if _may_gain_buffers(func.body):
        return math.inf
    versions = schedules.most_versions(func.body)
    compact = s_tir.transform.CompactBufferAllocation()(tvm.IRModule({"main": func}))["main"]
    blocks = tree.find_all(compact.body, s_tir.SBlock)
    buffers = [buffer for block in blocks for buffer in block.alloc_buffers]
    buffers += (allocation.buffer for allocation in tree.find_all(compact.body, tirx.AllocBuffer))
    shared = filter(tree.is_shared, buffers)
    return sum(_bytes(buffer) * versions.get(buffer.name, 1) + MOST_PADDING for buffer in shared)


def _may_gain_buffers(stmt: Stmt) -> bool:
    """Return whether a later pass of TVM's, other than the pipeline's, may add shared memory."""
    axes = (loop.thread_binding for loop in tree.find_all(stmt, tirx.For))
    tags = (axis.thread_tag for axis in axes if axis is not None)
    keys = {attr.attr_key for attr in tree.find_all(stmt, tirx.AttrStmt)}
    return (
        any(tag.startswith(("vthread", "cthread")) for tag in tags)
        or not keys.isdisjoint(("virtual_thread", "reduce_scope", schedules.DOUBLE_BUFFER))
        or any("auto_copy" in block.annotations for block in tree.find_all(stmt, s_tir.SBlock))
    )


def _bytes(buffer: Buffer) -> float:
    """Return a bound on a buffer's bytes, allowing for the types that are later widened."""
    kind: Any = buffer.ty
    factors = [kind.shape[0], kind.strides[0]] if kind.strides else kind.shape
    count = math.prod(getattr(factor, "value", math.inf) for factor in factors)
    dtype = kind.dtype.dtype
    may_be_widened = str(dtype).startswith(("bool", "bfloat16", "float8"))
    return count * (32 * dtype.lanes if may_be_widened else element_bits(dtype)) / 8
