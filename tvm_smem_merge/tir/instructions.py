"""The instructions that copy from global to shared memory without registers, by device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx

from ..devices import Device
from . import tree
from .chunks import Chunk
from .touches import whole_bytes
from .tree import Expr, Stmt


@dataclass(frozen=True)
class Instruction:
    """``copy`` starts a chunk, in steps of one of ``sizes``. ``wait`` ends a thread's copies."""

    name: str
    sizes: tuple[int, ...]
    copy: Callable[[Chunk], Stmt]
    wait: Callable[[], list[Stmt]]


def instruction_for(device: Device) -> Instruction | None:
    return _CP_ASYNC if (device.generation or 0) >= 80 else None


def _cp_async(chunk: Chunk) -> Stmt:
    size, steps = chunk.size // chunk.parts, []
    predicate = [chunk.wanted] if chunk.wanted is not None and chunk.otherwise is None else []
    for offset in range(0, chunk.size, size):
        target, source = (_address(element, offset) for element in (chunk.target, chunk.source))
        args = [target, 0, source, 0, size, *predicate]
        steps.append(tirx.call_intrin(chunk.target.ty.dtype, "tirx.s_tir.cp_async_raw", *args))
    copy = tree.sequence([*map(tirx.Evaluate, steps)])
    return copy if chunk.otherwise is None else tirx.IfThenElse(chunk.wanted, copy, chunk.otherwise)


def _address(element: Expr, offset: int) -> Expr:
    elements, spare = divmod(offset, whole_bytes(element.ty.dtype))
    address = tirx.address_of(tirx.BufferLoad(element.source, [element.indices[0] + elements]))
    return tirx.handle_add_byte_offset(address, spare) if spare else address


def _commit_and_wait() -> list[Stmt]:
    from tvm.script import tirx as T

    calls: list[ir.Call] = [T.ptx.cp.async_.commit_group(), T.ptx.cp.async_.wait_group(0)]
    return [*map(tirx.Evaluate, calls)]


_CP_ASYNC = Instruction("cp.async", (4, 8, 16), _cp_async, _commit_and_wait)
