"""Finds what an expression does to memory, following views and bound pointers.

p = T.address_of(a[64])       p now stands for a, from element 64 on
atomicAdd(p, 1)               a read and a write of a, somewhere
my_function(p)                the pointer escapes, so a is pinned: live throughout
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer

from ..ir import effects, pointers, ptx, tree
from ..ir.dtypes import PACKED_WORD_BITS, element_bits, natural_alignment, whole_bytes
from ..ir.effects import STOCK_ALIGNMENT, Arguments, Operand
from ..ir.pointers import Offset, Pointer
from ..ir.tree import ZERO, Path, key
from ..ir.vectors import first_index, is_contiguous
from .aliases import Aliases
from .locals import ScalarLocal
from .outline import Access, AsyncCall, Kind, MemoryEffect, Outline, Scope, no_access
from .table import AccessTable

_CONSTANTS = {tirx.IntImm, tirx.FloatImm, ir.StringImm}
_LazyAccess = Callable[[], Access | None]
_Where = tuple[Buffer, Path, Scope, bool]
"""The first fields of an access."""


class Origin(NamedTuple):
    """Where a buffer, a view or a bound pointer starts: ``offset`` bytes into ``root``.

    ``position`` is the root's index among the shared allocations, or None for global memory.
    """

    root: Buffer
    position: int | None
    offset: Offset | None = ()


class AccessFinder:
    """Collects the memory effects of the statement at ``path``.

    ``visit`` calls it back for each load, call and variable. If it has a ``table``, it also lists
    every access there, including those to global memory.
    """

    def __init__(
        self, outline: Outline, table: AccessTable | None, aliases: Callable[[], Aliases]
    ) -> None:
        self.allocations, self.wide_effects = outline.allocations, outline.wide_effects
        self.table, self.aliases = table, aliases
        self.shared: dict[int, Origin] = {}
        self.visit: Callable[[Any], None]
        self.path, self.scope = Path(), Scope()
        self.effects: list[MemoryEffect] = []
        self.partial_sync = False
        self.async_calls: list[AsyncCall] = []
        self.scalars: dict[int, ScalarLocal] = {}

    def callbacks(self, variables: bool) -> list[tuple[type, Callable[..., None]]]:
        """Return the callbacks for ``visit``, with one for every variable if ``variables``.

        That one is slow, and is needed only if the kernel binds a pointer to a variable.
        """
        always: list[Any] = [(ir.TensorLoad, self._load), (ir.Call, self._nested_call)]
        return [*always, (Var, self._variable)] if variables else always

    def element(self, buffer: Buffer, indices: Sequence[Expr], value: Expr, kind: Kind) -> None:
        """Record a load or a store of ``value``, and visit its indices."""
        if origin := self._origin(buffer):
            where = origin.root, self.path, self.scope, kind != "read"
            access = partial(_plain_access, where, origin.offset, buffer, indices)
            bound = partial(_plain_bound, where, origin.offset, buffer, indices)
            dtype = tree.dtype_of(value)
            self._add(origin, (kind,), natural_alignment(dtype), access, bound)
            if kind != "read" and dtype.lanes > 1 and origin.position is not None:
                self.wide_effects.append(self.effects[-1])
            if self.table:
                self._list(origin, access, "its elements do not fill whole bytes or vectors")
        self.visit(indices)

    def name(self, var: Var, value: Expr) -> Origin | None:
        """Visit ``value``. If it points into shared memory, record ``var`` as an alias for it."""
        if not (resolved := self._pointer_or_value(value)):
            return None
        origin, is_view = resolved[0], tree.is_buffer(var)
        if not is_view or origin.offset != ():
            self._obstruct(origin, "a pointer into it is kept")
        if origin.position is None:
            return None
        self.allocations[origin.position].addressed = True
        if (earlier := self.shared.setdefault(key(var), origin)) is not origin:
            # The variable is defined twice, so its offset is unknown, and perhaps its buffer too.
            self.shared[key(var)] = origin._replace(offset=None) if origin.offset else origin
            if earlier.position != origin.position:
                self._escape(earlier)
                self._escape(origin)
        return origin

    def call(self, call: ir.Call, name: str, args: Arguments, result_is_used: bool) -> None:
        """Record what a call does through its pointers, and visit its other arguments."""
        step = None if result_is_used else ptx.operation(name, args)
        self.partial_sync |= not step and effects.syncs_part_of_a_block(name, args, result_is_used)
        for element in effects.assigned_operands(name, args):
            if origin := self._origin(element.source):
                where = origin.root, self.path, self.scope, True
                bound = partial(_plain_bound, where, origin.offset, element.source, element.indices)
                is_assumed = effects.takes_values(name, args, result_is_used)
                self._add(origin, ["write"], 1, bound=bound, is_assumed=is_assumed)
                self._obstruct(origin, f"an element is handed to {name or 'a function'}")
        pointer_args: dict[int | None, tuple[Origin, Pointer]] = {}
        for position, arg in enumerate(args):
            if not (resolved := self._pointer_or_value(arg)):
                continue
            origin, pointer = pointer_args[position] = resolved
            is_scalar = pointer.dtype is not None and pointer.dtype.lanes == 1
            scalar = whole_bytes(pointer.dtype) if pointer.dtype and is_scalar else 0
            if step:
                operand = effects.operand_of(step, position, name, args)
            else:
                operand = effects.operand_at(position, name, args, scalar)
            where = origin.root, self.path, self.scope, operand.writes
            bound = partial(_call_access, where, origin.offset, pointer, operand, args, scalar)
            access = no_access if operand.is_bound else bound
            is_copy = operand.completion == "group" and not operand.reads
            kinds: list[Kind] = ["read"] if operand.reads else []
            if operand.writes:
                if is_copy:
                    kinds.append("copy")
                else:
                    kinds.append("bulk" if operand.completion == "token" else "write")
            # A call inside an expression may be in an arm that is not evaluated.
            certain = no_access if result_is_used else access
            self._add(origin, kinds, operand.alignment, certain, bound, operand.is_atomic)
            if operand.width and kinds and origin.position is not None:
                self.wide_effects.append(self.effects[-1])
            may_outlast = operand.completion in ("group", "unknown") and not is_copy
            if origin.position is not None and self._may_keep(call, may_outlast, result_is_used):
                self._pin(origin, effects.why_unknown(call))
            if self.table is not None:
                is_followed = (
                    origin.position is not None
                    or operand.completion == "group"
                    or effects.ignores_pointer_types(name)
                )
                is_listed = is_followed and not step and pointer.element_index is not None
                reason = f"its pointer is handed to {name or 'a function'}"
                self._list(origin, access if is_listed else no_access, reason)
        if step or (pointer_args and ptx.is_tensor_copy(name)):
            self.async_calls += self._async_calls(name, args, step, pointer_args)

    def _may_keep(self, call: ir.Call, may_outlast: bool, result_is_used: bool) -> bool:
        """Return whether a pointer that a call is given may be used after the call has returned."""
        if result_is_used and isinstance(call.ty, ir.PointerType) and effects.foreign_name(call):
            return True
        return may_outlast and effects.foreign_name(call) not in self.aliases().noescape

    def _async_calls(
        self,
        name: str,
        args: Arguments,
        step: ptx.Operation | None,
        pointer_args: dict[int | None, tuple[Origin, Pointer]],
    ) -> list[AsyncCall]:
        """Return the records of an asynchronous call, given its pointer arguments by position.

        A tensor copy that is not understood is recorded too, because its buffer must still be
        aligned.
        """
        if step is None:
            instruction = ptx.decoded(name, args)
            positions, tensor_map = list(pointer_args), None
            if instruction:
                positions = [instruction.positions.get(side) for side in ("dst_mem", "src_mem")]
                tensor_map = ptx.tensor_map_of(instruction)
            boxes = (pointer_args[at][0].position for at in positions if at in pointer_args)
            return [
                AsyncCall(name, None, self.path, self.scope, b, tensor_map=tensor_map)
                for b in boxes
            ]
        scope = self.scope if step.predicate is None else self.scope.under(step.predicate)
        memory = pointer_args[step.memory][0].position if step.memory in pointer_args else None
        call = AsyncCall(name, step, self.path, scope, memory, tensor_map=step.tensor_map)
        if step.mbarrier not in pointer_args:
            return [call]
        origin, pointer = pointer_args[step.mbarrier]
        # The leading terms of the offset come from a pointer that was bound earlier. If they load
        # a local, it may have changed since, so the offset cannot be evaluated here.
        terms = origin.offset or ()
        bound_earlier = terms[: len(terms) - len(pointer.offset or ())]
        is_current = not any(tree.find_all(count, ir.TensorLoad) for count, _ in bound_earlier)
        offset = origin.offset if is_current else None
        return [call._replace(mbarrier=origin.position, offset=offset)]

    def note_side_effects(self, call: ir.Call, name: str) -> None:
        """Record in the table whether a call has side effects, and whether it may synchronise."""
        if not self.table or effects.is_function(call):
            return
        self.table.side_effects.append(self.path)
        self.table.has_async_copies |= effects.is_asynchronous(name)
        args = tree.elements(call.args)
        if effects.may_sync_externally(name, args, any(map(self._may_be_global, args))):
            self.table.external_syncs.append(self.path)

    def _may_be_global(self, arg: Expr) -> bool:
        """Return whether an argument may be an address in global memory."""
        if pointer := pointers.resolve(arg, tree.is_buffer):
            return tree.is_global(pointer.base)
        is_address = not isinstance(arg.ty, ir.PrimType) or arg.ty.dtype.bits == 64
        is_text = isinstance(arg, ir.StringImm)
        return is_address and not is_text and not pointers.resolve(arg, self._is_shared)

    def _is_shared(self, var: Var) -> bool:
        return key(var) in self.shared

    def _load(self, load: ir.TensorLoad, _: Any) -> None:
        source = key(load.source)
        if source in self.scalars:
            self.scalars[source].loads.append(self.path)
        if self.table or source in self.shared:
            self.element(load.source, load.indices, load, "read")
        else:
            self.visit(load.indices)

    def _nested_call(self, call: ir.Call, _: Any) -> None:
        if resolved := self._pointer_or_value(call):
            self._escape(resolved[0])

    def _pointer_or_value(self, expr: Expr) -> tuple[Origin, Pointer] | None:
        """Visit an expression. Return where it points, if it is a pointer that we follow."""
        if type(expr) is not ir.Call and type(expr) is not Var:
            return None if type(expr) in _CONSTANTS else self.visit(expr)
        if not (resolved := self._resolved(expr)) and type(expr) is ir.Call:
            self._call_for_value(expr)
        return resolved

    def _call_for_value(self, call: ir.Call) -> None:
        name = effects.name_of(call)
        self.note_side_effects(call, name)
        if name == "tirx.buffer_data":  # of a buffer that we do not follow, such as a fragment
            return None
        args = tree.elements(call.args)
        if name != "prim.if_then_else":
            return self.call(call, name, args, result_is_used=True)
        self.visit(args[0])
        # TVM gives a vector of fp8 a condition for each lane. That is no predicate of an access.
        outer, is_predicate = self.scope, tree.dtype_of(args[0]).lanes == 1
        for holds, arm in ((True, args[1]), (False, args[2])):
            self.scope = outer.under(args[0], holds) if is_predicate else outer
            self.visit(arm)
        self.scope = outer

    def _variable(self, var: Var, _: Any) -> None:
        if origin := self.shared.get(key(var)):
            self._escape(origin)

    def _origin(self, var: Var) -> Origin | None:
        """Return where a variable points: into shared memory or, with a table, global memory."""
        if (origin := self.shared.get(key(var))) or not self.table:
            return origin
        is_global = tree.is_buffer(var) and tree.is_global(root := self.table.root(var))
        return Origin(root, None) if is_global else None

    def _resolved(self, expr: Expr) -> tuple[Origin, Pointer] | None:
        """Return where ``expr`` points. If we follow that pointer, its parts are visited."""
        pointer = pointers.resolve(expr, self._origin)
        if not pointer or not (start := self._origin(pointer.base)):
            return None
        for operand in pointer.operands:
            self.visit(operand)
        if start.position is not None:
            allocation = self.allocations[start.position]
            allocation.addressed |= not pointer.is_through_element
            allocation.alignment = max(allocation.alignment, pointer.alignment)
        if start.offset is None or pointer.offset is None:
            return start._replace(offset=None), pointer
        return start._replace(offset=start.offset + pointer.offset), pointer

    def _add(
        self,
        origin: Origin,
        kinds: Sequence[Kind],
        alignment: int,
        access: _LazyAccess = no_access,
        bound: _LazyAccess = no_access,
        is_atomic: bool = False,
        is_assumed: bool = False,
    ) -> None:
        """Record effects on a shared buffer, and the alignment that they need."""
        if origin.position is not None:
            details = access, bound, self.scope, is_atomic, is_assumed
            for kind in kinds:
                self.effects.append(MemoryEffect(origin.position, kind, *details))
            allocation = self.allocations[origin.position]
            allocation.used, allocation.alignment = True, max(allocation.alignment, alignment)

    def _list(self, origin: Origin, access: _LazyAccess, otherwise: str) -> None:
        """Add an access to the table, or else record ``otherwise`` as the reason why not."""
        if self.table and (known := access()) and not known.base:
            self.table.add(known)
        else:
            self._obstruct(origin, otherwise)

    def _obstruct(self, origin: Origin, reason: str) -> None:
        """Record in the table a use of a buffer that the optimisations cannot follow."""
        if self.table:
            self.table.obstruct(origin.root, self.path, reason)

    def _pin(self, origin: Origin, reason: str) -> None:
        """Keep a shared buffer live throughout the kernel. The first reason is kept."""
        if origin.position is not None:
            allocation = self.allocations[origin.position]
            allocation.pinned = allocation.pinned or reason

    def _escape(self, origin: Origin) -> None:
        """Record that a pointer is no longer tracked, so anything may use its buffer."""
        self._pin(origin, "its pointer escapes")
        self._obstruct(origin, "its pointer escapes")
        self._add(origin, ["read", "write"], STOCK_ALIGNMENT)


def _plain_access(
    where: _Where, base: Offset | None, buffer: Buffer, indices: Sequence[Expr]
) -> Access | None:
    """Return the access of a load or a store, or None if its bytes are unknown."""
    unit = whole_bytes(buffer.ty.dtype.dtype)
    if base is None or not unit or len(indices) != 1:
        return None
    return _of_elements(where, base, indices[0], unit)


def _plain_bound(
    where: _Where, base: Offset | None, buffer: Buffer, indices: Sequence[Expr]
) -> Access | None:
    """Return an access that holds a load or a store. Packed elements count as their whole words."""
    bits, index = element_bits(buffer.ty.dtype.dtype), indices[0]
    if base is None or len(indices) != 1:
        return None
    if bits % 8 == 0:
        return _of_elements(where, base, index, bits // 8)
    if not is_contiguous(index):
        return None
    word, words = PACKED_WORD_BITS // 8, -(-bits * index.ty.dtype.lanes // PACKED_WORD_BITS)
    return Access(*where, base, first_index(index) * bits // PACKED_WORD_BITS, word, words * word)


def _of_elements(where: _Where, base: Offset, index: Expr, unit: int) -> Access:
    if not isinstance(index, tirx.Ramp):
        return Access(*where, base, index, unit, unit)
    lanes = index.ty.dtype.lanes
    if tree.is_constant(index.stride, 1):
        return Access(*where, base, index.base, unit, unit * lanes)
    return Access(*where, base, index.base, unit, unit, lanes, index.stride)


def _call_access(
    where: _Where, base: Offset | None, pointer: Pointer, op: Operand, args: Arguments, scalar: int
) -> Access | None:
    """Return the access that a call makes through a pointer, or None if its bytes are unknown.

    ``scalar`` is the bytes in the pointee, or 0 if that is not a scalar. In that case the unit of
    the call's offset and stride is unknown, so both must be zero.
    """
    skip, pitch = (ZERO if at is None else args[at] for at in (op.skip, op.stride))
    has_offsets = not (tree.is_constant(skip, 0) and tree.is_constant(pitch, 0))
    if base is None or not op.width or (has_offsets and not scalar):
        return None
    unit, index = (pointer.dtype and whole_bytes(pointer.dtype)) or 1, skip
    while base and base[-1][1] == unit:
        base, index = base[:-1], base[-1][0] + index
    form: Any = "call" if op.stride is None else "fragment"
    return Access(*where, base, index, unit, op.width, op.rows, pitch, form, op.lanes, op.predicate)
