"""Changes the types of shared buffers, for back ends that mistreat a scope or lack a dtype."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..ir.sizes import size_in_bytes
from ..ir.tree import Stmt, declared, found, is_shared, substituted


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


def nibbles_as_bytes(kernel: Stmt) -> Stmt:
    """A buffer of a type narrower than a byte needs no such type if only its views are accessed."""
    buffers = (view.buffer for view in found(kernel, tirx.DeclBuffer))
    narrow = {each for each in buffers if is_shared(each) and each.ty.dtype.dtype.bits < 8}
    if not narrow:
        return kernel
    narrow -= {load.source for load in found(kernel, ir.TensorLoad)}
    narrow -= {store.buffer for store in found(kernel, tirx.BufferStore)}
    as_bytes = {
        old: declared(old.name, size_in_bytes(old, kernel), "uint8", old.ty.storage_scope)
        for old in narrow
    }
    return substituted(kernel, as_bytes)
