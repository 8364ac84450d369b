"""The buffers of a pool that an author laid out, as with ``T.SMEMPool``.

Lowering folds their offsets into their indices, so they are read from the function as written.
"""

from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from ..ir import tree
from ..ir.dtypes import element_bits
from ..ir.pointers import resolve
from ..ir.sizes import is_symbolic, size_in_bytes


class Part(NamedTuple):
    """A buffer of the pool, its first byte, and its bytes if they are constant."""

    name: str
    offset: int
    size: int | None


def owners(func: tirx.PrimFunc) -> dict[Buffer, Buffer]:
    """Return, for each buffer of a pool and each view of one, that buffer."""
    pools = {each.buffer for each in tree.find_all(func.body, tirx.AllocBuffer) if _is_pool(each)}
    found: dict[Buffer, Buffer] = {}
    for view in tree.find_all(func.body, tirx.DeclBuffer) if pools else ():
        pointer = resolve(view.data, tree.is_buffer)
        if not pointer or pointer.offset != () or not tree.is_buffer(base := pointer.base):
            continue
        is_part = base in pools and isinstance(view.buffer.ty.elem_offset, tirx.IntImm)
        if is_part or base in found:
            found[view.buffer] = found.get(base, view.buffer)
    return found


def left_to_the_planner(func: tirx.PrimFunc) -> tuple[tirx.PrimFunc, dict[str, Part]]:
    """Return the function with an allocation for each such buffer, and those by their new names."""
    owner_of = owners(func)
    parts, new = dict[str, Part](), dict[Buffer, Buffer]()
    for buffer, owner in owner_of.items():
        name, start = str(buffer.name), int(owner.ty.elem_offset) * _bits(owner)
        if buffer.same_as(owner):  # names may repeat
            parts[name := f"part {len(parts)}"] = Part(
                str(buffer.name), start // 8, _size(buffer, func)
            )
        new[buffer] = _moved(buffer, name, buffer.ty.elem_offset - start // _bits(buffer))

    def declaration(old: tirx.DeclBuffer) -> Stmt:
        is_owner = old.buffer in owner_of and old.buffer.same_as(owner_of[old.buffer])
        return tirx.AllocBuffer(old.buffer) if is_owner else old

    def attribute(old: tirx.AttrStmt) -> Stmt:
        return old.body if old.attr_key == "tirx.dyn_smem_bytes" else old

    changes = (tirx.DeclBuffer, declaration), (tirx.AttrStmt, attribute)
    return tree.substituted(tree.mapped(func, *changes), new) if parts else func, parts


def _is_pool(allocation: tirx.AllocBuffer) -> bool:
    kind = allocation.buffer.ty
    return kind.storage_scope == "shared.dyn" and tree.is_constant(kind.shape[0], 0)


def _size(buffer: Buffer, func: tirx.PrimFunc) -> int | None:
    return None if is_symbolic(buffer) else int(size_in_bytes(buffer, func.body))


def _bits(buffer: Buffer) -> int:
    return element_bits(buffer.ty.dtype.dtype)


def _moved(buffer: Buffer, name: str, offset: ir.Expr) -> Buffer:
    kind: Any = buffer.ty
    kept = {"strides": kind.strides, "data_alignment": kind.data_alignment, "layout": kind.layout}
    place = {"elem_offset": offset, "scope": kind.storage_scope}
    return tirx.decl_buffer(kind.shape, kind.dtype, name, **kept, **place)
