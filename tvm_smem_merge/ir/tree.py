"""Helpers to build, search and edit TIR.

A statement is identified by its path from the root, because TVM may use one statement object in
several places.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, TypeGuard, TypeVar

import tvm_ffi
from tvm import DataType, ir, s_tir, tirx
from tvm.ir import Expr, Var
from tvm.ir.prim.expr import BinaryOpExpr, CmpExpr
from tvm.tirx import Buffer, Stmt
from tvm_ffi import _ffi_api

Node = TypeVar("Node")
Callback = tuple[Any, Callable[..., Any]]
"""A class of node, and the function that is called for each such node."""
Path = tuple[int, ...]
"""The position of each statement among its parent's children, from the root down."""
Edit = Callable[[Stmt], Sequence[Stmt]]
"""Maps a statement to the statements that replace it."""
Move = Callable[[Expr], ir.TensorLoad]
"""Maps an index of a buffer to the element that replaces the one at that index."""

ZERO: Expr = tirx.const(0, "int32")
SHARED_SCOPES = ("shared", "shared.dyn")
UNLOWERED = (s_tir.SBlockRealize, s_tir.SBlock, tirx.TilePrimitiveCall)
_DTYPES: dict[int, tuple[DataType, object]] = {}
_MAX_DTYPES = 4096
_NOT_IN_NAMES = re.compile(r"\W", re.ASCII)


def key(node: ir.Node) -> int:
    """Return an integer that identifies a node. Using ``==`` on expressions builds IR."""
    return node.__chandle__()


def elements(array: Sequence[Node]) -> list[Node]:
    """Return one of TVM's arrays as a list, in a third of the time that ``list`` takes."""
    return [_ffi_api.ArrayGetItem(array, position) for position in range(len(array))]


def dtype_of(expr: Expr) -> DataType:
    """Return an expression's dtype. TVM would make a new Python object for it each time."""
    kind = expr.ty
    if (known := _DTYPES.get(name := kind.__chandle__())) is None:
        if len(_DTYPES) > _MAX_DTYPES:
            _DTYPES.clear()
        known = _DTYPES[name] = kind.dtype, kind  # the type is kept, so that its key stays its own
    return known[0]


def declared(name: str, count: Any, dtype: Any, scope: str, alignment: int = -1) -> Buffer:
    """Return a new buffer of ``count`` elements, with no layout."""
    buffer: Buffer = tirx.decl_buffer(
        count, dtype, name, scope=scope, data_alignment=alignment, layout=None
    )
    return buffer


def address(buffer: Buffer, index: int | Expr) -> Expr:
    """Return a pointer to an element of a flat buffer."""
    pointer: Expr = tirx.address_of(tirx.BufferLoad(buffer, [index]))
    return pointer


def is_constant(expr: Expr, value: int) -> bool:
    return type(expr) is tirx.IntImm and expr.value == value


def zero(dtype: DataType) -> Expr:
    """Return a zero of some type.

    TVM has legalised bfloat16 and fp8 before the merge, and its back ends fail on a later constant
    of those types. So such a zero is made of an integer's bits.
    """
    if str(dtype).startswith(("bfloat", "float8")):
        return tirx.reinterpret(
            str(dtype), zero(DataType(f"uint{dtype.bits}").with_lanes(dtype.lanes))
        )
    return broadcast(tirx.const(0, str(dtype.with_lanes(1))), dtype.lanes)


def broadcast(scalar: Expr, lanes: int) -> Expr:
    """Return a vector with a scalar in every lane, or for one lane the scalar itself."""
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def cast(value: Expr, dtype: DataType | str) -> Expr:
    """Return the value in another type, with no needless ``Cast``."""
    if isinstance(value, tirx.IntImm):
        return tirx.const(value.value, str(dtype))
    return value if value.ty.dtype == dtype else tirx.Cast(dtype, value)


def negated(condition: Expr) -> Expr:
    """Negate a condition, in a form that stays right when a float in it is NaN.

    TVM's simplifier turns ``not x < y`` into ``y <= x``, even through a variable.
    """
    if not any(map(_may_depend_on_nan, find_all(condition, Expr))):
        return tirx.Not(condition)
    lanes = dtype_of(condition).lanes
    return tirx.Select(condition, *(broadcast(tirx.const(b, "bool"), lanes) for b in (False, True)))


def _may_depend_on_nan(expr: Expr) -> bool:
    """Return whether an expression is a float, or a variable that may hold a test of one."""
    dtype = str(dtype_of(expr)) if isinstance(expr.ty, ir.PrimType) else ""
    return "float" in dtype or (isinstance(expr, Var) and dtype.startswith("bool"))


def identifier(name: str, suffix: str) -> str:
    """Return a valid C identifier. The suffix keeps it from being a keyword or a function name."""
    plain = _NOT_IN_NAMES.sub("_", name)
    return ("v" if plain[:1].isdigit() else "") + plain + suffix


def mapped(node: Node, *callbacks: Callback) -> Node:
    """Return ``node`` with each matching part replaced by its callback's result, inner first."""
    changed: Node = tvm_ffi.structural_map(node, list(callbacks))
    return changed


def substituted(node: Node, values: Mapping[Any, Expr]) -> Node:
    """Return ``node`` with values in place of variables, or buffers in place of buffers."""
    return mapped(node, (ir.Var, lambda var: values.get(var, var)))


def renewed(stmt: Node) -> Node:
    """Return a copy that defines fresh variables, so it can be used beside the original."""
    defined = [loop.loop_var for loop in find_all(stmt, tirx.For)]
    defined += [definition.var for definition in find_all(stmt, tirx.Bind)]
    defined += [definition.var for definition in find_all(stmt, tirx.Let)]
    defined += [definition.buffer for definition in find_all(stmt, tirx.DeclBuffer)]
    defined += [definition.buffer for definition in find_all(stmt, tirx.AllocBuffer)]
    return substituted(stmt, {var: Var(var.name, var.ty) for var in defined})


def find_all(node: Any, kind: type[Node]) -> list[Node]:
    """Return the parts of ``node`` that are of a type, inner ones first."""
    matches: list[Node] = []
    tvm_ffi.structural_walk(node, (kind, matches.append))
    return matches


def reindexed(node: Node, moves: Mapping[Buffer, Move]) -> Node:
    """Return ``node`` with each load, store and address of the given buffers moved elsewhere."""

    def load(old: ir.TensorLoad) -> Expr:
        move = moves.get(old.source)
        return old if move is None else move(old.indices[0])

    def store(old: tirx.BufferStore) -> Stmt:
        if (move := moves.get(old.buffer)) is None:
            return old
        element = move(old.indices[0])
        return tirx.BufferStore(element.source, old.value, element.indices, old.span)

    return mapped(node, (ir.TensorLoad, load), (tirx.BufferStore, store))


def with_visitor(root: Stmt, borrower: Any, callbacks: list[Any], walk: Callable[[], None]) -> None:
    """Call ``walk``, lending ``borrower`` a ``visit`` method that runs ``callbacks`` on a node.

    One visitor serves the whole kernel, because making one costs more than visiting a statement.
    """

    def start(_: Stmt, visitor: Any) -> None:
        borrower.visit = visitor.visit
        try:
            walk()
        finally:
            del borrower.visit  # Python cannot collect a cycle that passes through TVM

    tvm_ffi.structural_visit(root, [(tirx.Stmt, start), *callbacks])


@cache
def barrier() -> Stmt:
    """Return a barrier of the whole block."""
    return tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))


def is_buffer(expr: Expr) -> TypeGuard[Buffer]:
    return type(expr) is Var and isinstance(expr.ty, tirx.BufferType)


def is_shared(buffer: Buffer) -> bool:
    return buffer.ty.storage_scope in SHARED_SCOPES


def is_global(var: Var) -> bool:
    return is_buffer(var) and var.ty.storage_scope == "global"


def is_local(buffer: Buffer) -> bool:
    return buffer.ty.storage_scope == "local"


def thread_axis(attr: tirx.AttrStmt) -> tuple[str, Var]:
    """Return the tag, such as "threadIdx.x", and the variable of a ``thread_extent``."""
    node = attr.node
    return (node.thread_tag, node.var) if isinstance(node, tirx.IterVar) else (node.name, node)


def location(stmt: Stmt) -> str | None:
    """Return the file and line of a statement, or of the first in it that has them."""
    span: Any = stmt.span
    for part in getattr(span, "spans", [span] if span else []):
        if "tile_primitive" not in (file := part.source_name.name):  # TVM's own expansion
            return f"{file}:{part.line}"
    return next(filter(None, map(location, children(stmt))), None)


def require_lowered(stmt: Stmt) -> None:
    """Raise ValueError for a statement that TVM should have lowered before the merge."""
    if isinstance(stmt, UNLOWERED):
        raise ValueError(
            f"MergeSharedMemory needs lowered TIR, but met a {type(stmt).__name__}. "
            "Run it just before SplitHostDevice."
        )


def children(stmt: Stmt) -> Sequence[Stmt]:
    """Return the statements directly inside one. A path holds indices into this list."""
    if type(stmt) is tirx.SeqStmt:
        return elements(stmt.seq)
    if type(stmt) is tirx.For or type(stmt) is tirx.AttrStmt or type(stmt) is tirx.While:
        return [stmt.body]
    if type(stmt) is tirx.IfThenElse:
        return [arm for arm in (stmt.then_case, stmt.else_case) if arm is not None]
    return ()


def operands(expr: Expr) -> list[Expr]:
    """Return the expressions directly inside one. Those of a load are its indices."""
    match expr:
        case BinaryOpExpr() | CmpExpr() | tirx.And() | tirx.Or():
            return [expr.a, expr.b]
        case ir.Var() | tirx.IntImm() | tirx.FloatImm() | ir.StringImm() | ir.Op():
            return []
        case tirx.Cast() | tirx.Broadcast():
            return [expr.value]
        case ir.TensorLoad():
            return elements(expr.indices)
        case tirx.Ramp():
            return [expr.base, expr.stride]
        case ir.Call():
            return elements(expr.args)
        case tirx.Not() | tirx.BitwiseNot():
            return [expr.a]
        case tirx.Select():
            return [expr.condition, expr.true_value, expr.false_value]
        case tirx.Let():
            return [expr.value, expr.body]
    return find_all(expr, Expr)[:-1]  # for other nodes, return all descendants


def loop_header(loop: tirx.For | tirx.While) -> list[Expr]:
    """Return the expressions that decide a loop's iterations."""
    if isinstance(loop, tirx.While):
        return [loop.condition]
    return [loop.min, loop.extent] if loop.step is None else [loop.min, loop.extent, loop.step]


def counts_from_zero(loop: tirx.For) -> bool:
    """Return whether a loop starts at 0 and has a step of 1."""
    return is_constant(loop.min, 0) and (loop.step is None or is_constant(loop.step, 1))


def is_no_op(stmt: Stmt) -> bool:
    """Return whether a statement is a no-op, such as TVM leaves in place of a removed one."""
    return isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm)


def parts(stmt: Stmt) -> Sequence[Stmt]:
    """Return the statements of a sequence, or a lone statement by itself."""
    return children(stmt) if isinstance(stmt, tirx.SeqStmt) else [stmt]


def walk(stmt: Stmt, path: Path = ()) -> Iterator[tuple[Path, Stmt]]:
    """Yield every statement with its path, in program order."""
    yield path, stmt
    for position, child in enumerate(children(stmt)):
        yield from walk(child, (*path, position))


def with_children(stmt: Stmt, new: Sequence[Stmt]) -> Stmt:
    """Return a copy of a statement with ``new`` in place of its children."""
    if isinstance(stmt, tirx.SeqStmt):
        return sequence(new)
    if isinstance(stmt, tirx.AttrStmt):
        return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, new[0], stmt.span)
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, new[0], stmt.span)
    if isinstance(stmt, tirx.IfThenElse):
        else_case = new[1] if len(new) > 1 else None
        return tirx.IfThenElse(stmt.condition, new[0], else_case, stmt.span)
    assert isinstance(stmt, tirx.For)
    header = stmt.loop_var, stmt.min, stmt.extent, stmt.kind
    return tirx.For(*header, new[0], stmt.thread_binding, stmt.annotations, stmt.step, stmt.span)


def at(root: Stmt, path: Path) -> Stmt:
    """Return the statement at a path."""
    for position in path:
        root = root.seq[position] if type(root) is tirx.SeqStmt else children(root)[position]
    return root


def common_depth(first: Path, second: Path) -> int:
    """Return the length of the longest common prefix of two paths."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def is_within(path: Path, outer: Path) -> bool:
    """Return whether the statement at ``path`` is the one at ``outer``, or is inside it."""
    return path[: len(outer)] == outer


def sequence(statements: Sequence[Stmt]) -> Stmt:
    """Return the statements as one, with nested sequences flattened."""
    if len(statements) == 1:
        return statements[0]
    flat: list[Stmt] = []
    for stmt in statements:
        flat += elements(stmt.seq) if type(stmt) is tirx.SeqStmt else (stmt,)
    return tirx.SeqStmt(flat) if flat else tirx.Evaluate(0)


def map_kernels(func: tirx.PrimFunc, change: Callable[[Stmt], Stmt]) -> tirx.PrimFunc:
    """Apply ``change`` to each kernel in order. A kernel is an outermost thread binding."""
    if (body := _map_kernels(func.body, change)).same_as(func.body):
        return func
    # with_body would walk the whole function to work its type out again.
    kept = {field: getattr(func, field) for field in ("params", "ret_type", "attrs", "ty", "span")}
    return ir.make_node("tirx.PrimFunc", body=body, **kept)


def count_kernels(stmt: Stmt) -> int:
    """Return how many kernels host code launches."""
    return 1 if is_kernel(stmt) else sum(map(count_kernels, children(stmt)))


def is_kernel(stmt: Stmt) -> bool:
    """Return whether a statement binds threads, as the outermost one of a kernel does."""
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent"


def _map_kernels(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """Apply ``change`` to each kernel in a statement.

    Host code is short, so walking it in Python costs less than setting up one of TVM's mutators.
    """
    if is_kernel(stmt):
        return change(stmt)
    require_lowered(stmt)
    old = children(stmt)
    new = [_map_kernels(child, change) for child in old]
    return stmt if all(map(tvm_ffi.Object.same_as, old, new)) else with_children(stmt, new)


def replacing(path: Path, *new: Stmt) -> tuple[Path, Edit]:
    """Return the edit that replaces a statement with ``new``, or removes it if ``new`` is empty."""
    return path, lambda _: new


def joining(first: Path, last: Path, edit: Edit) -> list[tuple[Path, Edit]]:
    """Return the edits that hand a run of siblings to ``edit`` as one statement."""
    run: list[Stmt] = []

    def collect(stmt: Stmt) -> Sequence[Stmt]:
        run.extend([] if is_no_op(stmt) else [stmt])
        return []

    earlier = [((*first[:-1], position), collect) for position in range(first[-1], last[-1])]
    return [*earlier, (last, collect), (last, lambda _: edit(sequence(run)))]


def edited(root: Stmt, edits: Iterable[tuple[Path, Edit]]) -> Stmt:
    """Apply edits, inner ones first and otherwise in order. Only their ancestors are rebuilt."""
    return sequence(_edited(root, list(edits), 0))


def _edited(stmt: Stmt, edits: list[tuple[Path, Edit]], depth: int) -> Sequence[Stmt]:
    below: dict[int, list[tuple[Path, Edit]]] = {}
    for path, edit in edits:
        if len(path) > depth:
            below.setdefault(path[depth], []).append((path, edit))
    if below:
        new = [
            _edited(child, below[position], depth + 1) if position in below else [child]
            for position, child in enumerate(children(stmt))
        ]
        is_sequence = isinstance(stmt, tirx.SeqStmt)
        stmt = with_children(stmt, [*chain(*new)] if is_sequence else [*map(sequence, new)])
    statements: Sequence[Stmt] = [stmt]
    for path, edit in edits:
        if len(path) == depth:
            statements = edit(sequence(statements))
    return statements
