"""Shortens or removes the software pipelines that a schedule asks TVM to build.

Only annotations change, and those never change what a schedule computes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.ir import Var
from tvm.tirx import Buffer, PrimFunc, Stmt

from ...ir import tree
from ...ir.dtypes import element_bits

_STAGES, _ASYNC = "software_pipeline_stage", "software_pipeline_async_stages"
_OF_LOOPS = _STAGES, "software_pipeline_order", _ASYNC
_DOUBLE_BUFFER = "double_buffer_scope"
_OF_BLOCKS = "tirx.manifest_shared_memory_local_stage", _DOUBLE_BUFFER


class Shortened(NamedTuple):
    """A schedule with a shorter pipeline, and what was done to that."""

    stmt: Stmt
    description: str


def pipelined_loops(stmt: Stmt) -> list[tirx.For]:
    """Return the loops whose software pipelines fill shared buffers, and are in no other."""
    annotated = [loop for loop in tree.find_all(stmt, tirx.For) if _STAGES in loop.annotations]
    # An outer pipeline counts the statements that an inner one becomes, so the inner must stay.
    inner = {each.loop_var for loop in annotated for each in tree.find_all(loop.body, tirx.For)}
    return [loop for loop in annotated if loop.loop_var not in inner and filled_by(loop)]


def filled_by(loop: tirx.For) -> set[str]:
    """Return the names of the shared buffers that a loop stores to."""
    stores = tree.find_all(loop, tirx.BufferStore)
    return {store.buffer.name for store in stores if tree.is_shared(store.buffer)}


def unpipelined(stmt: Stmt) -> tuple[Stmt, set[str]]:
    """Return the schedule without its pipelines through registers, and the buffers they filled."""
    loops = [loop for loop in pipelined_loops(stmt) if _ASYNC not in loop.annotations]
    for loop in loops:
        stmt = _replaced(stmt, loop.loop_var, _plain(loop))
    return stmt, set().union(*map(filled_by, loops))


def shortened(stmt: Stmt, variable: Var) -> Iterator[Shortened]:
    """Yield the schedule with ever fewer stages in the pipeline of one loop."""
    (loop,) = (each for each in pipelined_loops(stmt) if each.loop_var.same_as(variable))
    stages = [int(stage) for stage in loop.annotations[_STAGES]]
    count = max(stages) + 1
    for fewer in range(count - 1, 1, -1):
        annotations = {**loop.annotations, _STAGES: [min(stage, fewer - 1) for stage in stages]}
        new = _replaced(stmt, variable, _with(loop, loop.body, annotations))
        yield Shortened(new, f"its pipeline is cut from {count} stages to {fewer}")
    if count == 2 and any(_DOUBLE_BUFFER in block.annotations for block in _blocks(loop)):
        body = _without_block_annotations(loop.body, (_DOUBLE_BUFFER,))
        new = _replaced(stmt, variable, _with(loop, body, loop.annotations))
        yield Shortened(new, "its pipeline is cut from 2 stages in shared memory to 1")
    yield Shortened(
        _replaced(stmt, variable, _plain(loop)), f"its pipeline is cut from {count} stages to 1"
    )


def most_shared_bytes(func: PrimFunc) -> float:
    """Return a bound on a schedule's shared bytes once it is pipelined, without lowering it."""
    loops = pipelined_loops(func.body)
    stages = max(2, *(1 + int(stage) for loop in loops for stage in loop.annotations[_STAGES]))
    filled = set().union(*map(filled_by, loops))
    compact = s_tir.transform.CompactBufferAllocation()(tvm.IRModule({"main": func}))["main"]
    buffers = [buffer for block in _blocks(compact.body) for buffer in block.alloc_buffers]
    buffers += (allocation.buffer for allocation in tree.find_all(compact.body, tirx.AllocBuffer))
    shared = filter(tree.is_shared, buffers)
    return sum(_bytes(buffer) * (stages if buffer.name in filled else 1) for buffer in shared)


def _bytes(buffer: Buffer) -> float:
    kind: Any = buffer.ty
    factors = [kind.shape[0], kind.strides[0]] if kind.strides else kind.shape
    count = math.prod(getattr(factor, "value", math.inf) for factor in factors)
    return count * element_bits(kind.dtype.dtype) / 8


def _blocks(stmt: Stmt) -> list[Any]:
    return tree.find_all(stmt, s_tir.SBlock)


def _plain(loop: tirx.For) -> Stmt:
    body = _without_block_annotations(loop.body, _OF_BLOCKS)
    return _with(loop, body, _without(loop.annotations, _OF_LOOPS))


def _with(loop: tirx.For, body: Stmt, annotations: Any) -> Stmt:
    header = loop.loop_var, loop.min, loop.extent, loop.kind
    return tirx.For(*header, body, loop.thread_binding, annotations, loop.step, loop.span)


def _replaced(stmt: Stmt, variable: Var, new: Stmt) -> Stmt:
    """Put a statement in place of the loop over a variable."""
    return tree.mapped(
        stmt, (tirx.For, lambda loop: new if loop.loop_var.same_as(variable) else loop)
    )


def _without_block_annotations(stmt: Stmt, keys: tuple[str, ...]) -> Stmt:
    def plain(block: Any) -> Stmt:
        fields = "iter_vars reads writes name_hint body init alloc_buffers match_buffers span"
        kept = {name: getattr(block, name) for name in fields.split()}
        return s_tir.SBlock(**kept, annotations=_without(block.annotations, keys))

    return tree.mapped(stmt, (s_tir.SBlock, plain))


def _without(annotations: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in annotations.items() if key not in keys}
