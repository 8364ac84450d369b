"""Checks that reordered statements compute the same, by numbering the values in both kernels.

    mma(c, a, b)                barrier()           either way, c is the same function of
    barrier()                   mma(c, a, b)        what a, b and c held before

One thread runs each kernel. A statement gives each private array that it may write a new number,
made of the statement's form and the numbers of all that it uses. Shared and global memory, barriers
and unknown calls have one number between them, which must end up the same in both kernels.
"""

import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Stmt

from ..errors import InvalidRewrite
from ..ir import effects, tree
from ..ir.tree import key
from ..verify.values import OPERATIONS
from .program import Program, pointed_at

_SIZES = 0, 1, 2, 7
"""The samples of a parameter. Any other unknown integer is at most twice the sample."""
_MAX_EFFECTS = 2048
"""A longer run is compared only up to this many changes to memory."""


class _Form(NamedTuple):
    """A statement or an expression without its variables, which are listed in order of use."""

    number: int
    variables: list[Var]
    written: list[Var]
    has_effects: bool


def validate_dataflow(old: Stmt, new: Stmt) -> None:
    """Raise ``InvalidRewrite`` unless two kernels have the same effects, with the same values."""
    before, after = _Thread(old), _Thread(new)
    for size in _SIZES:
        if before.effects(size) != after.effects(size):
            raise InvalidRewrite(None, "a statement no longer gets the same values")
        if not before.is_sampled and not after.is_sampled:
            return


class _Thread:
    def __init__(self, kernel: Stmt) -> None:
        self.kernel, self.program = kernel, Program(kernel)
        pointers = (pointed_at(arg) for call in tree.find_all(kernel, ir.Call) for arg in call.args)
        addressed = (self.program.root(pointer.base) for pointer in pointers if pointer)
        self._changing = {*self.program.writes, *map(key, addressed)}
        self.is_sampled = False
        """Whether a loop's length or a condition has depended on a sample."""
        self._forms: dict[int, tuple[Any, _Form]] = {}
        self._are_opened: dict[int, bool] = {}

    def effects(self, size: int) -> list[int]:
        """Run the kernel, and return the number of memory after each change to it."""
        self.size, self.memory, self.values = size, 0, dict[int, int]()
        return [*islice(self._run(self.kernel), _MAX_EFFECTS)]

    def _run(self, stmt: Stmt) -> Iterator[int]:
        match stmt:
            case tirx.SeqStmt():
                for part in tree.children(stmt):
                    yield from self._run(part)
            case tirx.Bind() if not self._form(stmt.value).has_effects:
                self.values[key(stmt.var)] = self._value(stmt.value)
            case tirx.BufferStore() if self._is_scalar_assignment(stmt):
                self.values[key(stmt.buffer)] = self._value(stmt.value)
            case tirx.AllocBuffer() | tirx.DeclBuffer():
                pass
            case tirx.AttrStmt() if stmt.attr_key == effects.KNOWN_VALUE:
                pass
            case tirx.For() if self._is_opened(stmt):
                first, extent = self._control(stmt.min), self._control(stmt.extent)
                step = 1 if stmt.step is None else max(1, self._control(stmt.step))
                for number in range(first, first + extent, step):
                    self.values[key(stmt.loop_var)] = number
                    yield from self._run(stmt.body)
            case tirx.IfThenElse() if self._is_opened(stmt):
                arm = stmt.then_case if self._control(stmt.condition) else stmt.else_case
                yield from self._run(arm) if arm else ()
            case tirx.AttrStmt() | tirx.While() if self._is_opened(stmt):
                yield from self._run(stmt.body)
            case _:
                yield from self._operation(stmt)

    def _is_opened(self, stmt: Stmt) -> bool:
        """Return whether a statement is run part by part: it has a barrier, or loads and MMAs."""
        if key(stmt) not in self._are_opened:
            names = [effects.name_of(call) for call in tree.find_all(stmt, ir.Call)]
            waits = (attr.attr_key == effects.WAIT for attr in tree.find_all(stmt, tirx.AttrStmt))
            uses_memory = any(map(self._is_memory, self._form(stmt).variables))
            is_mixed = uses_memory and any(map(effects.is_matrix_product, names))
            is_opened = is_mixed or "tirx.tvm_storage_sync" in names or any(waits)
            self._are_opened[key(stmt)] = is_opened and not tree.is_no_op(tree.children(stmt)[0])
        return self._are_opened[key(stmt)]

    def _operation(self, stmt: Stmt) -> Iterator[int]:
        form = self._form(stmt)
        number = self._number(form)
        for var in form.written:
            self.values[key(var)] = hash((number, form.variables.index(var)))
        if isinstance(stmt, tirx.Bind):
            self.values[key(stmt.var)] = number % (2 * self.size + 1)
        if form.has_effects:
            self.memory = hash((self.memory, number))
            yield self.memory

    def _control(self, expr: Expr) -> int:
        self.is_sampled |= type(expr) is not tirx.IntImm
        return self._value(expr)

    def _value(self, expr: Any) -> int:
        """Return an integer's value, with a sample for whatever is not known, or else a number."""
        is_integer = isinstance(expr.ty, ir.PrimType) and "float" not in str(expr.ty.dtype)
        match expr:
            case _ if not is_integer:
                return self._number(self._form(expr))
            case tirx.IntImm():
                return int(expr.value)
            case ir.Var():
                return self.values.get(key(expr), self.size)
            case ir.TensorLoad() if _is_scalar(expr.source) and key(expr.source) in self.values:
                return self.values[key(expr.source)]
            case tirx.Cast():
                return self._value(expr.value) if expr.ty.dtype != "bool" else self._sample(expr)
            case _ if type(expr) in OPERATIONS:
                with np.errstate(all="ignore"):
                    a, b = (np.int64(self._value(part)) for part in (expr.a, expr.b))
                    return int(OPERATIONS[type(expr)](a, b))
        return self._sample(expr)

    def _sample(self, expr: Expr) -> int:
        return self._number(self._form(expr)) % (2 * self.size + 1)

    def _number(self, form: _Form) -> int:
        """Return the number of what some code computes from the present values."""
        return hash((form.number, *map(self._input, form.variables)))

    def _input(self, var: Var) -> int:
        if self._is_memory(var):
            is_constant = tree.is_global(var) and key(var) not in self._changing
            return hash((zlib.crc32(var.name.encode()), 0 if is_constant else self.memory))
        return self.values.get(key(var), 0 if tree.is_buffer(var) else self.size)

    def _form(self, node: Any) -> _Form:
        if key(node) not in self._forms:
            self._forms[key(node)] = node, self._described(node)  # the node keeps its key its own
        return self._forms[key(node)][1]

    def _described(self, node: Any) -> _Form:
        root, calls = self.program.root, tree.find_all(node, ir.Call)
        inner = {loop.loop_var for loop in tree.find_all(node, tirx.For)}
        inner |= {each.var for each in tree.find_all(node, tirx.Bind)}
        inner |= {each.var for each in tree.find_all(node, tirx.Let)}
        inner |= {each.buffer for each in tree.find_all(node, tirx.AllocBuffer)}
        used = dict.fromkeys(root(var) for var in tree.find_all(node, Var) if var not in inner)
        stored = {root(store.buffer) for store in tree.find_all(node, tirx.BufferStore)}
        impure = [call for call in calls if not effects.is_function(call)]
        loaded = {root(load.source) for load in tree.find_all(node, ir.TensorLoad)}
        is_known = all(effects.is_matrix_operation(effects.name_of(call)) for call in impure)
        # A matrix operation may write the arrays that it is handed, and any other call all.
        handed = {var for var in used if impure and (var not in loaded or not is_known)}
        private = (var for var in used if tree.is_buffer(var) and not self._is_memory(var))
        is_jump = any(
            tree.find_all(node, kind) for kind in (tirx.Break, tirx.Continue, tirx.Return)
        )
        return _Form(
            tvm_ffi.structural_hash(node, map_free_vars=True),
            [*used],
            [var for var in private if var in stored or var in handed],
            has_effects=not is_known
            or is_jump
            or any(map(self._is_memory, stored))
            or bool(tree.find_all(node, tirx.AttrStmt)),
        )

    def _is_memory(self, var: Var) -> bool:
        if tree.is_buffer(var):
            return tree.is_global(var) or tree.is_shared(var)
        return not isinstance(var.ty, ir.PrimType)

    def _is_scalar_assignment(self, store: tirx.BufferStore) -> bool:
        is_own = self.program.root(store.buffer).same_as(store.buffer)
        return is_own and _is_scalar(store.buffer) and not self._form(store).has_effects


def _is_scalar(buffer: tirx.Buffer) -> bool:
    return tree.is_local(buffer) and tree.is_constant(buffer.ty.shape[0], 1)
