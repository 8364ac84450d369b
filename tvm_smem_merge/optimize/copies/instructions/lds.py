"""Emits AMD's ``global_load_lds``. A wave names one place in LDS, and lane i lands i steps on.

Each lane has its own source. Loads land in order, so a wait counts the loads that may be left.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ....analysis.points import Axis
from ....analysis.ranges import MAX_ALIGNMENT
from ....errors import Unprovable
from ....ir import tree
from ....ir.sizes import element_bytes
from ....ir.vectors import first_index
from ...memory.banks import WaveSpan
from ..async_copies import Annotation, Chunk
from .base import AsyncCopyInstruction, DestinationLayout, masked

# A count of 63 means that there is no wait.
_MAX_LOADS_LEFT = 62
# Operands of s_waitcnt on gfx9, by LLVM's AMDGPUBaseInfo: lgkmcnt(0), and vmcnt(0).
_NO_LDS_ACCESS, _NO_LOAD = 0xC07F, 0x0F70


class GlobalLoadLds(AsyncCopyInstruction):
    """The direct-to-LDS load of gfx942 and gfx950."""

    can_scatter = False

    def source_alignment(self, size: int) -> int:
        return self.memory.word

    def wave_span(self, destination: DestinationLayout, size: int) -> WaveSpan:
        """Prove that the active lanes of each wave land side by side, inside the buffer."""
        wave, threads = self.memory.warp, destination.offsets.shape[1]
        padding = (0, 0), (0, -threads % wave)
        active = np.pad(destination.active, padding).reshape(-1, wave)
        bases = np.pad(destination.offsets, padding).reshape(-1, wave) - np.arange(wave) * size
        used = active.any(axis=1)
        active, bases = active[used], bases[used]
        firsts = bases[np.arange(len(bases)), active.argmax(axis=1)]
        is_whole = bool(active.all()) and destination.is_interchangeable()
        # If the first lanes may be idle, the place that the wave names may be below the buffer.
        is_inside = is_whole or firsts.min(initial=0) + destination.origin.bounds()[0] >= 0
        if not is_inside or (active & (bases != firsts[:, None])).any():
            raise Unprovable(
                "the lanes of a wave cannot be made to land side by side", "copy-lanes-apart"
            )
        factors = (term.factor for term in destination.origin.terms)
        return WaveSpan(wave * size, math.gcd(MAX_ALIGNMENT, *firsts.tolist(), *factors), is_whole)

    def copy(self, chunk: Chunk, annotation: Annotation, span: Any) -> Stmt:
        buffer, index = chunk.destination.source, chunk.destination.indices[0]
        before = annotation.rank % self.memory.warp * (annotation.size // element_bytes(buffer))
        base = tree.address(buffer, index - tree.cast(before, index.ty.dtype))
        source = tirx.address_of(chunk.source)
        load = _intrinsic("llvm.amdgcn.global.load.lds", source, base, annotation.size, 0, 0)
        # LLVM would join the loads of two divergent arms, and take one arm's place for both. It
        # moves nothing past a wave barrier, which becomes no instruction.
        barrier = _intrinsic("llvm.amdgcn.wave.barrier")
        return masked(chunk, tirx.SeqStmt([tirx.Evaluate(load, span), tirx.Evaluate(barrier)]))

    def commit(self) -> Stmt:
        return tirx.Evaluate(0)

    def wait(self, groups: int, copies: int, are_issued: Expr) -> Stmt:
        if not copies:
            return _wait_for_loads(0)
        counted = _wait_for_loads(min(copies, _MAX_LOADS_LEFT))
        return tirx.IfThenElse(are_issued, counted, _wait_for_loads(0))

    def is_aligned(self, pointer: Expr, alignment: int) -> Expr:
        # TVM's passes cannot take a pointer that is reinterpreted as a number.
        mask = tirx.const(alignment - 1, "int64")
        return tirx.isnullptr(tirx.call_llvm_pure_intrin(pointer.ty, "llvm.ptrmask", pointer, mask))

    def before_copies(self) -> list[Stmt]:
        """Wait for the wave's earlier LDS accesses, as a direct-to-LDS load could overtake them."""
        return [tirx.Evaluate(_intrinsic("llvm.amdgcn.s.waitcnt", _NO_LDS_ACCESS))]


def swizzle_sources(
    store: tirx.BufferStore,
    annotation: Annotation,
    threads: Sequence[Axis],
    swizzle: Callable[[Expr, int], Expr],
) -> Stmt:
    """Return an annotated store as it must be in a swizzled buffer, with its lanes side by side.

    A swizzle is its own inverse. So each lane keeps its place, and does the work of the lane whose
    element now lies there.
    """
    index, unit = first_index(store.indices[0]), element_bytes(store.buffer)
    partner = annotation.rank + tree.cast(
        (swizzle(index, unit) - index) // (annotation.size // unit), "int32"
    )
    indices: dict[ir.Var, Expr] = {}
    for variable, extent in reversed(threads):
        indices[variable] = tree.cast(partner % extent, variable.ty.dtype)
        partner //= extent
    value = tree.substituted(store.value, indices)
    return tirx.BufferStore(store.buffer, value, store.indices, store.span)


def _wait_for_loads(loads_left: int) -> Stmt:
    """Return ``s_waitcnt vmcnt(loads_left)``, whose count is split over two fields."""
    operand = _NO_LOAD | loads_left & 15 | loads_left >> 4 << 14
    return tirx.Evaluate(_intrinsic("llvm.amdgcn.s.waitcnt", operand))


def _intrinsic(name: str, *args: Any) -> Expr:
    call: Expr = tirx.call_llvm_intrin("void", name, *args)
    return call
