"""Compiles expressions to closures, so that the IR is walked once however often it runs."""

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.target.codegen import llvm_get_intrinsic_name

from ..errors import CheckError
from ..ir.tree import is_constant, is_shared
from . import elements, scalars
from .block import Block
from .findings import Site
from .intrinsics import bytewise
from .intrinsics.amd import LLVM_CALLS
from .intrinsics.common import CALLS, FOREIGN_CALLS, Atomic
from .intrinsics.cuda import CUDA_CALLS
from .intrinsics.matrices import MATRIX_CALLS
from .intrinsics.shuffles import SHUFFLE_CALLS
from .memory import Pointer
from .ptx import tensor_maps
from .ptx.operands import pointer_at
from .ptx.table import FENCES, HOPPER_CALLS, INSTRUCTIONS, instruction, needs_scheduler
from .values import Array, Value, chosen, constant, element, element_of, rearranged

Code = Callable[[Block], Any]
"""Compiled IR. An expression's code returns a Value, a Pointer, a string or wmma Fragments."""


# These calls take the name of the function to call as their first argument.
_BY_NAME = (
    "call_extern",
    "call_pure_extern",
    "cuda.func_call",
    "tvm_call_packed",
    "tvm_stack_alloca",
)


def _divide(a: Array, b: Array) -> Array:
    """Divide as C does: integers round towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_BINARY: dict[type, Callable[[Array, Array], Array]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: _divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: np.fmin,
    tirx.Max: np.fmax,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
}
_BYTEWISE: dict[type, bytewise.Rule] = {
    tirx.LShift: bytewise.shift_left,
    tirx.RShift: bytewise.shift_right,
    tirx.BitwiseAnd: bytewise.mask,
    tirx.BitwiseOr: bytewise.merge,
    tirx.BitwiseXor: bytewise.merge,
}


def bits_of(buffer: Any) -> int:
    """Return the bits in one element of a buffer, counting all its vector lanes."""
    dtype = buffer.ty.dtype.dtype
    return element(str(dtype)).bits * dtype.lanes


def vector_alignment(expr: Any) -> int:
    """Return the alignment in bytes that a load or a store of a whole value needs."""
    size = element_of(expr).bits * expr.ty.dtype.lanes // 8
    return min(16, size & -size) or 1


class Expressions:
    """Compiles the expressions of one function.

    Each variable gets a numbered slot when it is first seen, and ``Block.variables`` holds the
    values by slot. ``helper_call`` compiles a call to another function of the module.
    """

    def __init__(self, helper_call: Callable[[Any], Code]) -> None:
        self._helper_call = helper_call
        self._slots: dict[Any, int] = {}
        self.has_waits = False
        """Whether a warp may wait for another, or for an asynchronous proxy."""
        self.has_wgmma = self.has_fences = False
        self.site: Site
        self.unreached: dict[Code, Site] = {}
        """The accesses to shared memory that have yet to run."""

    def watched(self, code: Code) -> Code:
        """Wrap an access to shared memory, so that it stays in ``unreached`` until it runs."""
        self.unreached[code] = self.site

        def reached(block: Block) -> Any:
            self.unreached.pop(code, None)
            return code(block)

        return reached

    def slot(self, var: Any) -> int:
        """Return a variable's key in ``Block.variables``."""
        return self._slots.setdefault(var, len(self._slots))

    def compile(self, expr: Any) -> Code:
        """Return code that evaluates an expression for the active threads."""
        if function := _BINARY.get(type(expr)):
            rule = _BYTEWISE.get(type(expr), bytewise.whole)
            return self._binary(function, self.compile(expr.a), self.compile(expr.b), rule)
        match expr:
            case ir.Var():
                slot = self.slot(expr)
                return lambda block: block.variables[slot]
            case tirx.IntImm() | tirx.FloatImm():
                value = constant(expr.value, element_of(expr).dtype)
                return lambda _: value
            case ir.StringImm():
                text = str(expr.value)
                return lambda _: text
            case ir.TensorLoad():
                return self._load(expr)
            case ir.Call():
                return self._call(expr)
            case tirx.Cast():
                kinds = element_of(expr), element_of(expr.value)
                is_resize = all(kind.dtype.kind in "iu" and kind.bits >= 8 for kind in kinds)
                rule = bytewise.resize if is_resize else bytewise.whole
                return self._unary(_caster(expr), expr.value, rule)
            case tirx.Not() | tirx.BitwiseNot():
                return self._unary(operator.invert, expr.a)
            case tirx.And():
                return self._lazy(expr.a, expr.b, tirx.const(False))
            case tirx.Or():
                return self._lazy(expr.a, tirx.const(True), expr.b)
            case tirx.Select():
                return self._lazy(expr.condition, expr.true_value, expr.false_value)
            case tirx.Broadcast():
                lanes = int(expr.lanes)
                return self._unary(lambda data: data.repeat(lanes, 1), expr.value)
            case tirx.Ramp():
                steps = np.arange(int(expr.lanes)).astype(element_of(expr).dtype)
                parts = self.compile(expr.base), self.compile(expr.stride)
                return self._binary(lambda base, stride: base + stride * steps, *parts)
            case tirx.Shuffle():
                return self._shuffle(expr)
            case tirx.Let():
                slot = self.slot(expr.var)
                return self._let(slot, self.compile(expr.value), self.compile(expr.body))
        raise CheckError(f"check does not model expressions of type {type(expr).__name__}")

    def place(self, buffer: Any, indices: Any, value: Any, storing: bool) -> Code:
        """Return code for an access's pointer, and the bit offset of each active lane."""
        indexed = self._element(buffer, indices)
        locate = self._locator(buffer, indices, value, storing)
        return lambda block: locate(block, *indexed(block))

    def store(self, stmt: Any) -> Code:
        """Return code for a ``BufferStore``."""
        value, kind = self.compile(stmt.value), element_of(stmt.value)
        indexed = self._element(stmt.buffer, stmt.indices)
        is_scalar = stmt.value.ty.dtype.lanes == 1
        locate = self._locator(stmt.buffer, stmt.indices, stmt.value, storing=True)

        def store(block: Block) -> None:
            stored = value(block)
            base, index = indexed(block)
            if is_scalar and scalars.store(block, base, index, kind, stored):
                return
            rows = rearranged(stored, block.rows)
            _, bits = locate(block, base, index)
            elements.store(block, base, block.threads, bits, kind, rows)

        return store

    def _element(self, buffer: Any, indices: Any) -> Code:
        """Return code for an access's pointer and its flat index."""
        if buffer.ty.storage_scope.startswith(("wmma", "metal")):
            raise CheckError(f"check does not model the elements of fragment {buffer.name!r}")
        slot, index = self.slot(buffer), self._flat_index(buffer, indices)

        def indexed(block: Block) -> tuple[Pointer, Array]:
            return block.variables[slot], block.defined(index(block))

        return self.watched(indexed) if is_shared(buffer) else indexed

    def _locator(
        self, buffer: Any, indices: Any, value: Any, storing: bool
    ) -> Callable[[Block, Pointer, Array], tuple[Pointer, Array]]:
        """Return a function that turns flat indices into bit offsets, and checks alignment."""
        kind, lanes = element_of(value), value.ty.dtype.lanes
        is_ramp = isinstance(indices[-1], tirx.Ramp) and is_constant(indices[-1].stride, 1)
        whole = is_ramp or buffer.ty.dtype.dtype.lanes == lanes
        alignment = vector_alignment(value) if whole else max(1, kind.bits // 8)

        def locate(block: Block, base: Pointer, positions: Array) -> tuple[Pointer, Array]:
            bits = elements.bit_offsets(block, base, positions, lanes, kind)
            starts = bits[:, :1] >> 3
            if is_ramp and not storing:
                # TVM loads a whole vector only if its index is a multiple of its lanes.
                # Other loads are split into scalars, so they are checked as if at address 0.
                is_split = block.rows(positions)[:, :1] % lanes
                starts = np.where(is_split, -base.memory.address, starts)
            if alignment > 1 and not base.memory.stride:
                block.require_aligned(base, block.threads, starts, alignment)
            return base, bits

        return locate

    def _flat_index(self, buffer: Any, indices: Any) -> Code:
        flat = indices[0]
        for extent, index in zip(list(buffer.ty.shape)[1:], list(indices)[1:], strict=True):
            flat = flat * extent + index
        return self.compile(flat)

    def _load(self, expr: Any) -> Code:
        indexed, kind = self._element(expr.source, expr.indices), element_of(expr)
        locate = self._locator(expr.source, expr.indices, expr, storing=False)
        is_scalar = expr.ty.dtype.lanes == 1

        def load(block: Block) -> Value:
            base, index = indexed(block)
            if is_scalar and (value := scalars.load(block, base, index, kind)):
                return value
            _, bits = locate(block, base, index)
            return block.spread(elements.load(block, base, block.threads, bits, kind))

        return load

    def _binary(
        self,
        function: Callable[[Array, Array], Array],
        left: Code,
        right: Code,
        rule: bytewise.Rule = bytewise.whole,
    ) -> Code:
        # Cache the last operands and result: most of an index is the same on each iteration.
        last: list[Any] = [None, None, None]

        def binary(block: Block) -> Value:
            a, b = left(block), right(block)
            if a is not last[0] or b is not last[1]:
                is_clean = a.taint is None and b.taint is None
                data = function(a.data, b.data)
                last[:] = a, b, Value(data) if is_clean else rule(data, a, b)
            return last[2]

        return binary

    def _unary(
        self, function: Callable[[Array], Array], operand: Any, rule: bytewise.Rule = bytewise.whole
    ) -> Code:
        code = self.compile(operand)

        def unary(block: Block) -> Value:
            value = code(block)
            data = function(value.data)
            return Value(data) if value.taint is None else rule(data, value)

        return unary

    def _lazy(self, condition: Any, yes: Any, no: Any) -> Code:
        """Return code for ``condition ? yes : no``. A thread evaluates only the side it takes.

        A vector condition evaluates both sides.
        """
        if isinstance(yes.ty, ir.PointerType):
            raise CheckError("check does not model a choice between pointers")
        test, sides = self.compile(condition), (self.compile(yes), self.compile(no))

        def choose(block: Block) -> Value:
            mask = test(block)
            if mask.data.shape[1] > 1:
                return chosen(mask, sides[0](block), sides[1](block))
            results = []
            for taken, side in zip((mask.data, ~mask.data), sides, strict=True):
                with block.only(taken) as anyone:
                    if anyone:
                        results.append(side(block))
            return chosen(mask, results[0], results[-1])

        return choose

    def _let(self, slot: int, value: Code, body: Code) -> Code:
        def let(block: Block) -> Any:
            block.variables[slot] = value(block)
            return body(block)

        return let

    def _shuffle(self, expr: Any) -> Code:
        if not all(isinstance(index, tirx.IntImm) for index in expr.indices):
            raise CheckError("check does not model a T.Shuffle whose indices are not constant")
        vectors, picks = [*map(self.compile, expr.vectors)], [*map(int, expr.indices)]

        def shuffle(block: Block) -> Value:
            parts = [vector(block) for vector in vectors]
            data = [np.broadcast_to(p.data, (block.size, p.data.shape[1])) for p in parts]
            taint = [
                np.broadcast_to(np.uint8(0) if part.taint is None else part.taint, array.shape)
                for part, array in zip(parts, data, strict=True)
            ]
            return Value(np.hstack(data)[:, picks], np.hstack(taint)[:, picks])

        return shuffle

    def effect(self, expr: Any) -> Code:
        """Return code for an expression whose value is dropped."""
        return self._call(expr, is_used=False) if isinstance(expr, ir.Call) else self.compile(expr)

    def _call(self, call: Any, is_used: bool = True) -> Code:
        if not isinstance(call.op, ir.Op):
            return self._helper_call(call)
        name, args = call.op.name, list(call.args)
        if name == "prim.if_then_else":
            return self._lazy(*args)
        if name == "tirx.address_of" and isinstance(args[0], ir.TensorLoad):
            slot = self.slot(args[0].source)
            index = self._flat_index(args[0].source, args[0].indices)
            return lambda block: block.variables[slot].moved(block.defined(index(block))[:, :1])
        if name == "tirx.type_annotation":
            bits = element_of(call).bits * call.ty.dtype.lanes
            return lambda _: bits
        if name == "tirx.reinterpret" and isinstance(call.ty, ir.PointerType):
            return self._retyped(call)
        if name == "tirx.address_of":  # of a tensor map
            return self.compile(args[0])
        if name == "tirx.tensormap_encode_tiled":
            return tensor_maps.encoding(call, self.compile)
        if name == "tirx.cuda.wgmma_noop_barrier":  # it names a register, but does not read it
            return lambda _: None
        self.has_fences |= name in FENCES
        self.has_waits |= needs_scheduler(call)
        self.has_wgmma |= name.startswith("tirx.ptx.wgmma")
        if name.removeprefix("tirx.ptx.") in INSTRUCTIONS:
            return instruction(call, self)
        table = {**CALLS, **CUDA_CALLS, **MATRIX_CALLS, **SHUFFLE_CALLS, **HOPPER_CALLS}
        if name in ("tirx.call_llvm_intrin", "tirx.call_llvm_pure_intrin"):
            name, table = llvm_get_intrinsic_name(args[0].value), LLVM_CALLS
        if name.removeprefix("tirx.") in _BY_NAME:
            name, args, table = str(args[0].value), args[1:], FOREIGN_CALLS | tensor_maps.CALLS
        if name not in table:
            raise CheckError(f"check does not model {_feature(name)}")
        function, codes = table[name], [*map(self.compile, args)]
        if isinstance(function, Atomic) and not is_used:
            function = function.without_result()
        result = str(getattr(call.ty, "dtype", ""))
        return lambda block: function(block, result, *[code(block) for code in codes])

    def _retyped(self, call: Any) -> Code:
        """Return code for a ``reinterpret`` to a pointer type."""
        code, pointee = self.compile(call.args[0]), str(call.ty.element_type.dtype)
        bits = element(pointee).bits * call.ty.element_type.dtype.lanes if pointee else 8

        def retyped(block: Block) -> Any:
            if isinstance(pointer := code(block), Value):
                pointer = pointer_at(block, pointer)
            return replace(pointer, bits=bits) if isinstance(pointer, Pointer) else pointer

        return retyped


def _feature(name: str) -> str:
    """Return the name of an unmodelled call or feature, as the kernel's author would know it."""
    if re.search("tcgen05|tmem", name):
        return "tcgen05 and tensor memory"
    if re.search("cluster|mapa|multicast|_s2c|getctarank", name):
        return f"clusters, as in T.{name.removeprefix('tirx.')}"
    return f"T.{name.removeprefix('tirx.')}" if name.startswith("tirx.") else f"the function {name}"


def _caster(cast: Any) -> Callable[[Array], Array]:
    kind = element_of(cast)
    if kind.bits < 8:
        return lambda data: data.astype(kind.dtype) << 4 >> 4
    return lambda data: data.astype(kind.dtype)
