"""Makes dynamic shared buffers static, for back ends that mistreat the dynamic scope."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from .tree import Stmt


def all_static(kernel: Stmt) -> Stmt:
    """Views and pointers carry a scope too, so every type is rewritten."""

    def buffer_type(old: Any) -> Any:
        if old.storage_scope != "shared.dyn":
            return old
        placement = {"strides": old.strides, "elem_offset": old.elem_offset, "layout": None}
        alignment = old.data_alignment
        return tirx.decl_buffer(
            old.shape, old.dtype, scope="shared", data_alignment=alignment, **placement
        ).ty

    def pointer_type(old: Any) -> Any:
        return (
            ir.PointerType(old.element_type, "shared") if old.storage_scope == "shared.dyn" else old
        )

    return tvm_ffi.structural_map(
        kernel, [(tirx.BufferType, buffer_type), (ir.PointerType, pointer_type)]
    )
