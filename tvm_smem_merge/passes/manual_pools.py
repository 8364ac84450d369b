"""Finds the buffers of a pool that the kernel's author laid out, as with ``T.SMEMPool``.

Lowering folds their offsets into their indices, so they are read from the unlowered function.
"""

from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from ..ir import tree
from ..ir.dtypes import element_bits
from ..ir.pointers import resolve
from ..ir.sizes import is_symbolic, size_in_bytes


class Part(NamedTuple):
    """One buffer of the pool, with its offset and size in bytes. A symbolic size is None."""

    name: str
    offset: int
    size: int | None


def owners(func: tirx.PrimFunc) -> dict[Buffer, Buffer]:
    """Map each buffer of a pool to itself, and each view of such a buffer to that buffer."""
    pools = {
        alloc.buffer for alloc in tree.find_all(func.body, tirx.AllocBuffer) if _is_pool(alloc)
    }
    owner_of: dict[Buffer, Buffer] = {}
    for view in tree.find_all(func.body, tirx.DeclBuffer) if pools else ():
        pointer = resolve(view.data, tree.is_buffer)
        if not pointer or pointer.offset != () or not tree.is_buffer(base := pointer.base):
            continue
        is_part = base in pools and isinstance(view.buffer.ty.elem_offset, tirx.IntImm)
        if is_part or base in owner_of:
            owner_of[view.buffer] = owner_of.get(base, view.buffer)
    return owner_of


def left_to_the_planner(func: tirx.PrimFunc) -> tuple[tirx.PrimFunc, dict[str, Part]]:
    """Give each buffer of the author's pool its own allocation, so the planner can place it.

    Return the new function, and the original name and place of each buffer by its new name.
    """
    owner_of = owners(func)
    parts, new = dict[str, Part](), dict[Buffer, Buffer]()
    for buffer, owner in owner_of.items():
        name, start = str(buffer.name), int(owner.ty.elem_offset) * _bits(owner)
        if buffer.same_as(owner):
            name = f"part {len(parts)}"  # the author's names need not be unique
            parts[name] = Part(str(buffer.name), start // 8, _size(buffer, func))
        new[buffer] = _moved(buffer, name, buffer.ty.elem_offset - start // _bits(buffer))

    def declaration(old: tirx.DeclBuffer) -> Stmt:
        is_owner = old.buffer in owner_of and old.buffer.same_as(owner_of[old.buffer])
        return tirx.AllocBuffer(old.buffer) if is_owner else old

    def attribute(old: tirx.AttrStmt) -> Stmt:
        return old.body if old.attr_key == "tirx.dyn_smem_bytes" else old

    if not parts:
        return func, parts
    allocated = tree.mapped(func, (tirx.DeclBuffer, declaration), (tirx.AttrStmt, attribute))
    return tree.substituted(allocated, new), parts


def _is_pool(allocation: tirx.AllocBuffer) -> bool:
    kind = allocation.buffer.ty
    return kind.storage_scope == "shared.dyn" and tree.is_constant(kind.shape[0], 0)


def _size(buffer: Buffer, func: tirx.PrimFunc) -> int | None:
    return None if is_symbolic(buffer) else int(size_in_bytes(buffer, func.body))


def _bits(buffer: Buffer) -> int:
    return element_bits(buffer.ty.dtype.dtype)


def _moved(buffer: Buffer, name: str, offset: ir.Expr) -> Buffer:
    """Return a copy of a buffer with another name and element offset."""
    kind: Any = buffer.ty
    kept = {"strides": kind.strides, "data_alignment": kind.data_alignment, "layout": kind.layout}
    place = {"elem_offset": offset, "scope": kind.storage_scope}
    return tirx.decl_buffer(kind.shape, kind.dtype, name, **kept, **place)
