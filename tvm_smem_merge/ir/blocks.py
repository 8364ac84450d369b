"""Helpers for the blocks and annotations of a schedule, which TVM lowers long before the merge."""

from typing import Any

from tvm import s_tir
from tvm.tirx import Stmt

STAGES = "software_pipeline_stage"
"""The annotation that asks TVM to build a software pipeline from a loop."""

_FIELDS = "iter_vars reads writes name_hint body init alloc_buffers match_buffers annotations span"


def replaced(block: Any, **fields: Any) -> Stmt:
    """Return a copy of a block with other values for some fields."""
    return s_tir.SBlock(**{name: getattr(block, name) for name in _FIELDS.split()} | fields)
