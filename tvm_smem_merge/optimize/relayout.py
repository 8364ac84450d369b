"""Moves a shared buffer's elements, by changing every index into it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import tvm_ffi
from tvm import ir, tirx

from ..analysis.accesses import whole_bytes
from ..analysis.survey import Survey, element_pointed_at
from ..ir import effects, tree
from ..ir.sizes import size_in_bytes
from ..ir.tree import Expr, Stmt, Var


class Layout(Protocol):
    def moved(self, index: Any, unit: int = 1) -> Any: ...

    def size(self, size: int) -> int: ...


def relaid(kernel: Stmt, survey: Survey, layouts: Mapping[Var, Layout]) -> Stmt:
    """Each layout must suit all the accesses to its buffer."""
    by_name: dict[Var, Layout] = {}
    resized: dict[Var, Var] = {}
    for each in survey.outline.allocations:
        if layout := layouts.get(each.buffer):
            size = layout.size(size_in_bytes(each.buffer, kernel))
            for buffer in (each.buffer, *each.views):
                by_name[buffer] = layout
                count, kind = -(-size // _unit(buffer)), buffer.ty
                # Banks hold words, so the buffer must start on one.
                alignment = max(kind.data_alignment, 4)
                if alignment == effects.STOCK_ALIGNMENT:
                    alignment = 4
                resized[buffer] = tree.declared(
                    buffer.name, count, kind.dtype, kind.storage_scope, alignment
                )
    mover = _Mover(by_name)
    callbacks = [
        (ir.TensorLoad, mover.load),
        (tirx.BufferStore, mover.store),
        (ir.Call, mover.call),
    ]
    return tree.substituted(tvm_ffi.structural_mutate(kernel, callbacks), resized)


def _unit(buffer: Var) -> int:
    return whole_bytes(buffer.ty.dtype.dtype) or 1


class _Mover:
    def __init__(self, layouts: Mapping[Var, Layout]) -> None:
        self.layouts = layouts

    def _moved(self, buffer: Var, index: Expr) -> Expr:
        layout, unit = self.layouts[buffer], _unit(buffer)
        if not isinstance(index, tirx.Ramp):
            return layout.moved(index, unit)
        lanes = index.ty.dtype.lanes
        if not tree.is_constant(index.stride, 1):
            return tirx.Ramp(*(layout.moved(e, unit) for e in (index.base, index.stride)), lanes)
        # In whole vectors, so that TVM can still see that the access is aligned.
        return tirx.Ramp(
            layout.moved(index.base // lanes, unit * lanes) * lanes, index.stride, lanes
        )

    def load(self, load: Expr, mutator: Any) -> Expr:
        load = mutator.default_mutate(load)
        if load.source not in self.layouts:
            return load
        return tirx.BufferLoad(load.source, [self._moved(load.source, load.indices[0])])

    def store(self, store: Stmt, mutator: Any) -> Stmt:
        store = mutator.default_mutate(store)
        if store.buffer not in self.layouts:
            return store
        index = self._moved(store.buffer, store.indices[0])
        return tirx.BufferStore(store.buffer, store.value, [index])

    def call(self, call: Expr, mutator: Any) -> Expr:
        name, args = effects.name_of(call), tree.listed(call.args)
        pointers = {
            position: element
            for position, arg in enumerate(args)
            if (element := element_pointed_at(arg)) and element[0] in self.layouts
        }
        if not pointers or name == "tirx.buffer_data":
            return mutator.default_mutate(call)
        ((position, (buffer, index)),) = pointers.items()
        pointer, args[position] = args[position], index
        args = [*map(mutator.mutate, args)]
        use = effects.use_of(name, args, _unit(buffer), result_is_used=False)
        if use.skip is not None:
            args[position], args[use.skip] = args[position] + args[use.skip], tirx.const(0, "int32")
        if use.stride is not None:
            args[use.stride] = self._moved(buffer, args[use.stride])
        address = tirx.address_of(tirx.BufferLoad(buffer, [self._moved(buffer, args[position])]))
        is_converted = isinstance(pointer, ir.Call) and "cvta" in effects.name_of(pointer)
        args[position] = (
            ir.Call(pointer.op, [address], ret_ty=pointer.ty) if is_converted else address
        )
        return ir.Call(call.op, args, attrs=call.attrs, ret_ty=call.ty)
