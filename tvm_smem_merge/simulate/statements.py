"""Compiles statements to closures. Threads that diverge run one side after the other."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import ir, tirx

from ..errors import CheckError
from ..ir.tree import find_all, is_buffer, is_constant, is_shared, thread_axis
from . import copies
from .block import Block
from .expressions import Code, Expressions, bits_of
from .findings import Site
from .intrinsics.common import jump
from .intrinsics.matrices import Fragments
from .memory import Memory, Pointer
from .values import Value, chosen, element, element_of
from .watchdog import MAX_TRUSTED_TRIPS

Launcher = Callable[[Block, str, list[Any]], None]

# An author's SMEMPool has no size of its own. TVM lays it out as if it started on 1,024 bytes.
_OWN_POOL, _OWN_POOL_ALIGNMENT = "SMEMPool", 1024
# The names of all pools: ours, TVM's and an author's. A view of a pool is a separate buffer.
POOLS = ("buf_shmem", "buf_dyn_shmem", _OWN_POOL)
_JUMPS = {tirx.Break: "break", tirx.Continue: "continue", tirx.Return: "return"}
# The slot of the value that the running helper returns. Those of variables start at 0.
_RESULT = -1


class Statements:
    """Compiles the statements of one function.

    ``launch`` runs a kernel that the function calls. ``views`` maps the name of a view to the
    buffer that it aliases in a hand-made pool. ``helpers`` maps names to the functions that it may
    call.
    """

    def __init__(
        self,
        name: str,
        launch: Launcher | None = None,
        views: Mapping[str, str] | None = None,
        helpers: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.launch, self.views = name, launch, views or {}
        self.helpers, self._call_stack = helpers or {}, list[str]()
        self.expressions = Expressions(self._helper_call)
        self.thread_slots: dict[int, tuple[str, Any]] = {}
        """For each thread or block index, its tag and numpy type."""
        self.slot, self.value = self.expressions.slot, self.expressions.compile

    def compile(self, stmt: Any) -> Code:
        """Return code that runs a statement for the active threads."""
        match stmt:
            case tirx.SeqStmt():
                return _sequence([*map(self.compile, stmt.seq)])
            case tirx.AttrStmt():
                return self._attribute(stmt)
            case tirx.IfThenElse():
                return self._if(stmt)
            case tirx.For():
                return self._for(stmt)
            case tirx.While():
                test = self._stepping(stmt, stmt.condition, "while")
                site, body = self.expressions.site, self.compile(stmt.body)
                return lambda block: _loop(block, lambda: block.defined(test(block)), body, site)
        return self._stepping(stmt, stmt)

    def _stepping(self, stmt: Any, node: Any, keyword: str = "") -> Code:
        """Return code that runs ``node`` as one step, at a site that findings can quote.

        ``node`` is a simple statement, or the expression after ``keyword`` in the header of
        ``stmt``.
        """
        self.expressions.site = site = Site(self.name, node, keyword, stmt)
        code = self.value(node) if keyword else self._simple(node)

        def step(block: Block) -> Any:
            block.step(site)
            return code(block)

        return step

    def _simple(self, stmt: Any) -> Code:
        """Return code for a statement that has no body."""
        match stmt:
            case tirx.BufferStore():
                return self.expressions.store(stmt)
            case tirx.Bind():
                return _binding(self.slot(stmt.var), self.value(stmt.value))
            case tirx.AllocBuffer():
                return _binding(self.slot(stmt.buffer), self._allocation(stmt))
            case tirx.DeclBuffer():
                return _binding(self.slot(stmt.buffer), self._view(stmt))
            case tirx.Evaluate(value=ir.Call(op=ir.Op(name="tirx.call_ffi_kernel")) as call):
                if (launch := self.launch) is None:
                    raise CheckError("check does not model a kernel that launches another")
                name, args = str(call.args[0].value), [*map(self.value, call.args[1:])]
                return lambda block: launch(block, name, [arg(block) for arg in args])
            case tirx.Evaluate():
                is_access = any(is_shared(var) for var in find_all(stmt, ir.Var) if is_buffer(var))
                code = self.expressions.effect(stmt.value)
                return self.expressions.watched(code) if is_access else code
            case tirx.AssertStmt():
                return self._assertion(stmt)
            case tirx.Return() if self._call_stack:
                return _helper_return(self.value(stmt.value))
        if kind := _JUMPS.get(type(stmt)):
            return lambda block: jump(block, kind)
        raise CheckError(f"check does not model statements of type {type(stmt).__name__}")

    def _helper_call(self, call: Any) -> Code:
        """Return code that runs a helper's body for the active threads, and gives its result."""
        name = str(call.op.name_hint)
        if name not in self.helpers:
            raise CheckError(f"check cannot call {name}, which is not in the module")
        helper, site = self.helpers[name], self.expressions.site
        if name in self._call_stack:
            raise CheckError(f"check does not model recursion, as in the function {name}")
        if any(map(is_buffer, helper.params)):
            raise CheckError(f"check does not model a helper that takes buffers, as {name} does")
        args, slots = [*map(self.value, call.args)], [*map(self.slot, helper.params)]
        self._call_stack.append(name)
        body = self.compile(helper.body)
        self._call_stack.pop()
        self.expressions.site = site

        def run(block: Block) -> Any:
            block.variables.update(zip(slots, [arg(block) for arg in args], strict=True))
            entered, jumped, outer_result = block.active, block.jumped, block.variables.get(_RESULT)
            block.jumped = {kind: np.zeros(block.size, bool) for kind in jumped}
            block.variables[_RESULT] = None
            body(block)
            result, block.variables[_RESULT] = block.variables[_RESULT], outer_result
            block.jumped, block.site = jumped, site
            block.activate(entered)
            return result

        return run

    def _size(self, buffer: Any) -> Callable[[Block], int]:
        """Return code for a buffer's size in bytes."""
        extents, bits = [*map(self.value, buffer.ty.shape)], bits_of(buffer)

        def size(block: Block) -> int:
            count = math.prod(block.uniform(extent(block), "a buffer's size") for extent in extents)
            return max(0, -(-count * bits // 8))

        return size

    def _allocation(self, stmt: Any) -> Code:
        """Return code that allocates a buffer, and gives its pointer or its wmma fragments."""
        buffer = stmt.buffer
        name, scope, bits = str(buffer.name), str(buffer.ty.storage_scope), bits_of(buffer)
        if scope.startswith("wmma"):
            kind = element(str(buffer.ty.dtype.dtype))
            return lambda _: Fragments(name, scope, kind)
        size, volatile = self._size(buffer), "tirx.volatile" in stmt.annotations
        alignment, slot = buffer.ty.data_alignment, self.slot(buffer)
        if scope == "shared.dyn" and is_constant(buffer.ty.shape[0], 0):
            name, alignment = _OWN_POOL, _OWN_POOL_ALIGNMENT

        def allocate(block: Block) -> Pointer:
            if not scope.startswith("shared"):
                if scope == "global":
                    memory = Memory("global", size(block))
                else:
                    memory = Memory("local", size(block), copies=block.size)
                block.run.findings.scene.place(name, 0, memory.size, bits)
                return Pointer.to(memory, name, bits, volatile)
            if slot not in block.allocations:  # an allocation in a loop keeps the same bytes
                declared = block.dynamic_bytes if scope == "shared.dyn" else size(block)
                memory = block.allocate_shared(declared, alignment)
                if not name.startswith(POOLS):
                    block.run.findings.scene.place(name, 0, declared, bits)
                block.allocations[slot] = Pointer.to(memory, name, bits, volatile)
            return block.allocations[slot]

        return allocate

    def _view(self, stmt: Any) -> Code:
        """Return code for the pointer of a ``DeclBuffer``."""
        data, name, bits = self.value(stmt.data), str(stmt.buffer.name), bits_of(stmt.buffer)
        # A view of a whole pool is indexed from the pool's start, so its shape says nothing.
        is_part = isinstance(stmt.data, ir.Call) and stmt.data.op.name == "tirx.address_of"
        size = self._size(stmt.buffer) if is_part else None

        def view(block: Block) -> Any:
            pointer = data(block)
            if isinstance(pointer, Fragments):
                return pointer
            if not pointer.buffer.startswith(POOLS):
                return replace(pointer, bits=bits)
            # Our pass names a buffer's pointer as TVM's code generator would.
            owner = name.removesuffix("_ptr") if is_part else self.views.get(name, name)
            pointer = replace(pointer, bits=bits, buffer=owner)
            if size:
                low = block.uniform(Value(pointer.offset), "a buffer's offset")
                pointer = replace(pointer, low=low, high=low + size(block))
                block.run.findings.scene.place(owner, low, pointer.high - low, bits)
            return pointer

        return view

    def _assertion(self, stmt: Any) -> Code:
        condition = self.value(stmt.condition)

        def check(block: Block) -> None:
            if not block.rows(block.defined(condition(block))).all():
                raise CheckError(f"an assertion failed in {self.name}: {block.site.text}")

        return check

    def _attribute(self, stmt: Any) -> Code:
        body = self.compile(stmt.body)
        if stmt.attr_key == "thread_extent":
            tag, var = thread_axis(stmt)
            self.thread_slots[self.slot(var)] = str(tag), element_of(var).dtype
        elif stmt.attr_key == "async_commit_queue_scope":
            return _sequence([body, copies.commit])
        elif stmt.attr_key == "async_wait_inflight_count":
            count = self._stepping(stmt, stmt.value, "wait")
            return _sequence(
                [lambda block: copies.wait(block, block.uniform(count(block), "a wait")), body]
            )
        return body

    def _if(self, stmt: Any) -> Code:
        test = self._stepping(stmt, stmt.condition, "if")
        arms = [self.compile(arm) for arm in (stmt.then_case, stmt.else_case) if arm is not None]

        def branch(block: Block) -> None:
            taken = block.defined(test(block))[:, 0] != 0
            sides = [block.active & taken, block.active & ~taken]
            for position, arm in enumerate(arms):
                if block.activate(sides[position]):
                    arm(block)
                    sides[position] = block.active
            block.activate(sides[0] | sides[1])

        return branch

    def _for(self, stmt: Any) -> Code:
        slot, body = self.slot(stmt.loop_var), self.compile(stmt.body)
        first = self._stepping(stmt, stmt.min, "for from")
        # Generated code evaluates the bound again before each iteration.
        extent = self._stepping(stmt, stmt.extent, "for up to")
        site = self.expressions.site
        is_short = isinstance(stmt.extent, tirx.IntImm) and stmt.extent.value <= MAX_TRUSTED_TRIPS
        stride = self.value(stmt.step if stmt.step is not None else tirx.const(1, "int32"))
        dtype = element_of(stmt.loop_var).dtype

        def run(block: Block) -> None:
            start, step = block.defined(first(block)), block.defined(stride(block))
            counter = start - step

            def advance() -> Any:
                nonlocal counter
                counter = (counter + step).astype(dtype, copy=False)
                block.variables[slot] = Value(counter)
                return counter < start + block.defined(extent(block))

            is_long = not is_short and block.rows(extent(block).data).max() > MAX_TRUSTED_TRIPS
            _loop(block, advance, body, site if is_long else None)

        return run


def _sequence(parts: list[Code]) -> Code:
    def sequence(block: Block) -> None:
        for part in parts:
            if len(block.threads):
                part(block)

    return sequence


def _binding(slot: int, value: Code) -> Code:
    def bind(block: Block) -> None:
        block.variables[slot] = value(block)

    return bind


def _helper_return(value: Code) -> Code:
    """Return code for a helper's ``return``, which sets the result of the active threads."""

    def leave(block: Block) -> None:
        result, earlier = value(block), block.variables[_RESULT]
        if isinstance(earlier, Pointer):
            raise CheckError("check does not model a choice between pointers")
        if earlier is not None:
            result = chosen(Value(block.active[:, None]), result, earlier)
        block.variables[_RESULT] = result
        jump(block, "return")

    return leave


def _loop(block: Block, test: Callable[[], Any], body: Code, watched: Site | None) -> None:
    """Run a loop until every thread has left it, by its test, a ``break`` or a ``return``.

    ``watched`` is the loop's header, if the loop may never end.
    """
    watchdog, trips = block.run.watchdog, 0
    started_at = watchdog.steps
    entered, outer = block.active, block.jumped
    nobody = np.zeros(block.size, bool)
    block.jumped = {"break": nobody, "continue": nobody, "return": outer["return"]}
    while block.narrow(test()):
        if watched:
            watchdog.repeat(watched, started_at, trips)
        trips += 1
        body(block)
        if (skipping := block.jumped["continue"]) is not nobody:
            block.jumped["continue"] = nobody
            block.activate(block.active | skipping)
        if not len(block.threads):
            break
    block.jumped = {**outer, "return": block.jumped["return"]}
    block.activate(entered & ~block.jumped["return"])
