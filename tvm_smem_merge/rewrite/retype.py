"""Changes the types of shared buffers, for back ends that mistreat a scope or lack a dtype."""

from typing import Any

from tvm import DataType, ir, tirx
from tvm.tirx import Stmt

from ..ir.sizes import size_in_bytes
from ..ir.tree import declared, find_all, is_shared, mapped, substituted


def all_static(kernel: Stmt) -> Stmt:
    """Change the scope "shared.dyn" to "shared" in every buffer, view and pointer type."""

    def buffer_type(old: Any) -> Any:
        if old.storage_scope != "shared.dyn":
            return old
        placement = {"strides": old.strides, "elem_offset": old.elem_offset, "layout": None}
        placement["data_alignment"] = old.data_alignment
        return tirx.decl_buffer(old.shape, old.dtype, scope="shared", **placement).ty

    def pointer_type(old: Any) -> Any:
        is_dynamic = old.storage_scope == "shared.dyn"
        return ir.PointerType(old.element_type, "shared") if is_dynamic else old

    callbacks = [(tirx.BufferType, buffer_type), (ir.PointerType, pointer_type)]
    return mapped(kernel, *callbacks)


def nibbles_as_bytes(kernel: Stmt) -> Stmt:
    """Redeclare sub-byte buffers as bytes, if they are accessed only through their views.

    OpenCL and Metal cannot declare a pointer to a 4-bit type.
    """
    buffers = (view.buffer for view in find_all(kernel, tirx.DeclBuffer))
    narrow = {
        buffer for buffer in buffers if is_shared(buffer) and 1 < buffer.ty.dtype.dtype.bits < 8
    }
    if not narrow:
        return kernel
    narrow -= {load.source for load in find_all(kernel, ir.TensorLoad)}
    narrow -= {store.buffer for store in find_all(kernel, tirx.BufferStore)}
    sizes = {old: size_in_bytes(old, kernel) for old in narrow}
    as_bytes = {b: declared(b.name, size, "uint8", b.ty.storage_scope) for b, size in sizes.items()}
    return substituted(kernel, as_bytes)


def bools_as_words(kernel: Stmt) -> Stmt:
    """Store shared bools as uint32.

    A bool takes four bytes in WGSL anyway, and as a word it can share an array with other words.
    """
    buffers = (allocation.buffer for allocation in find_all(kernel, tirx.AllocBuffer))
    bools = [b for b in buffers if is_shared(b) and b.ty.dtype.dtype == "bool"]
    words = {b: declared(b.name, b.ty.shape, "uint32", b.ty.storage_scope) for b in bools}

    def load(old: ir.TensorLoad) -> ir.Expr:
        if old.source not in words:
            return old
        return tirx.Cast(old.ty.dtype, tirx.BufferLoad(words[old.source], old.indices))

    def store(old: tirx.BufferStore) -> Stmt:
        if old.buffer not in words:
            return old
        value = tirx.Cast(DataType("uint32").with_lanes(old.value.ty.dtype.lanes), old.value)
        return tirx.BufferStore(words[old.buffer], value, old.indices, old.span)

    accesses = (ir.TensorLoad, load), (tirx.BufferStore, store)
    return substituted(mapped(kernel, *accesses), words) if words else kernel
