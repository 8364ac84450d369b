"""Takes a schedule's own pipeline through registers away, so that ours can take its place."""

from typing import Any

from tvm import s_tir, tirx
from tvm.tirx import Stmt

from ...ir import tree
from ..copies.nests import masked_load

_STAGES, _ASYNC = "software_pipeline_stage", "software_pipeline_async_stages"
_OF_LOOPS = _STAGES, "software_pipeline_order"
_OF_BLOCKS = "tirx.manifest_shared_memory_local_stage", "double_buffer_scope"


def unpipelined(stmt: Stmt) -> tuple[Stmt, set[str]]:
    """Return the schedule without such pipelines, and the names of the buffers that they filled."""
    names: set[str] = set()
    # An outer pipeline counts the statements that an inner one becomes.
    outer = (loop.body for loop in tree.find_all(stmt, tirx.For) if _STAGES in loop.annotations)
    inner = {loop.loop_var for body in outer for loop in tree.find_all(body, tirx.For)}

    def plain_loop(loop: tirx.For) -> Stmt:
        if _STAGES not in loop.annotations or _ASYNC in loop.annotations or loop.loop_var in inner:
            return loop
        fills = [
            each for each in tree.find_all(loop, tirx.BufferStore) if tree.is_shared(each.buffer)
        ]
        if not fills or not all(masked_load(each.value) for each in fills):
            return loop
        names.update(each.buffer.name for each in fills)
        header = loop.loop_var, loop.min, loop.extent, loop.kind
        body = tree.mapped(loop.body, (s_tir.SBlock, _plain_block))
        annotations = _without(loop.annotations, _OF_LOOPS)
        return tirx.For(*header, body, loop.thread_binding, annotations, loop.step, loop.span)

    return tree.mapped(stmt, (tirx.For, plain_loop)), names


def _plain_block(block: Any) -> Stmt:
    fields = "iter_vars reads writes name_hint body init alloc_buffers match_buffers span"
    kept = {name: getattr(block, name) for name in fields.split()}
    return s_tir.SBlock(**kept, annotations=_without(block.annotations, _OF_BLOCKS))


def _without(annotations: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in annotations.items() if key not in keys}
