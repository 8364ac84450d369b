from collections.abc import Mapping, Sequence
from typing import Any

from . import DataType
from .ir import Expr, Node, PrimType, TensorLoad, Type, Var

class BufferType(Type):
    dtype: PrimType
    storage_scope: str
    shape: Sequence[Expr]
    strides: Sequence[Expr]
    elem_offset: Expr
    data_alignment: int

# At run time this is Var itself, so isinstance cannot tell a buffer: test its type.
class Buffer(Var):
    ty: BufferType  # type: ignore[assignment]
    @property
    def data(self) -> Expr: ...

class IntImm(Expr):
    value: int

class FloatImm(Expr):
    value: float

class _Binary(Expr):
    a: Expr
    b: Expr
    def __init__(self, a: Expr, b: Expr) -> None: ...

class Add(_Binary): ...
class Sub(_Binary): ...
class Mul(_Binary): ...
class Div(_Binary): ...
class Mod(_Binary): ...
class FloorDiv(_Binary): ...
class FloorMod(_Binary): ...
class Min(_Binary): ...
class Max(_Binary): ...
class LShift(_Binary): ...
class RShift(_Binary): ...
class BitwiseAnd(_Binary): ...
class BitwiseOr(_Binary): ...
class BitwiseXor(_Binary): ...
class EQ(_Binary): ...
class NE(_Binary): ...
class LT(_Binary): ...
class LE(_Binary): ...
class GT(_Binary): ...
class GE(_Binary): ...
class And(_Binary): ...
class Or(_Binary): ...

class Not(Expr):
    a: Expr
    def __init__(self, a: Expr) -> None: ...

class BitwiseNot(Expr):
    a: Expr

class Cast(Expr):
    value: Expr
    def __init__(self, dtype: DataType | str, value: Expr) -> None: ...

class Select(Expr):
    condition: Expr
    true_value: Expr
    false_value: Expr
    def __init__(self, condition: Expr, true_value: Expr, false_value: Expr) -> None: ...

class Ramp(Expr):
    base: Expr
    stride: Expr
    lanes: Expr
    def __init__(self, base: Expr | int, stride: Expr | int, lanes: int) -> None: ...

class Broadcast(Expr):
    value: Expr
    lanes: Expr
    def __init__(self, value: Expr, lanes: int) -> None: ...

class Shuffle(Expr):
    vectors: Sequence[Expr]
    indices: Sequence[Expr]
    def __init__(self, vectors: Sequence[Expr], indices: Sequence[int | Expr]) -> None: ...

class Let(Expr):
    var: Var
    value: Expr
    body: Expr
    def __init__(self, var: Var, value: Expr, body: Expr) -> None: ...

class IterVar:
    var: Var
    thread_tag: str

class Stmt(Node): ...

class SeqStmt(Stmt):
    seq: Sequence[Stmt]
    def __init__(self, seq: Sequence[Stmt]) -> None: ...

class For(Stmt):
    loop_var: Var
    min: Expr
    extent: Expr
    kind: int
    body: Stmt
    thread_binding: IterVar | None
    annotations: Mapping[str, Any]
    step: Expr | None
    def __init__(
        self,
        loop_var: Var,
        min: Expr | int,
        extent: Expr | int,
        kind: int,
        body: Stmt,
        thread_binding: IterVar | None = ...,
        annotations: Mapping[str, Any] = ...,
        step: Expr | None = ...,
        span: Any = ...,
    ) -> None: ...

class While(Stmt):
    condition: Expr
    body: Stmt
    def __init__(self, condition: Expr, body: Stmt, span: Any = ...) -> None: ...

class IfThenElse(Stmt):
    condition: Expr
    then_case: Stmt
    else_case: Stmt | None
    def __init__(
        self, condition: Expr, then_case: Stmt, else_case: Stmt | None, span: Any = ...
    ) -> None: ...

class AttrStmt(Stmt):
    node: Any
    attr_key: str
    value: Expr
    body: Stmt
    def __init__(
        self, node: Any, attr_key: str, value: Expr | int, body: Stmt, span: Any = ...
    ) -> None: ...

class Bind(Stmt):
    var: Var
    value: Expr
    def __init__(self, var: Var, value: Expr) -> None: ...

class AllocBuffer(Stmt):
    buffer: Buffer
    annotations: Mapping[str, Any]
    def __init__(self, buffer: Buffer, *, annotations: Mapping[str, Any] = ...) -> None: ...

class DeclBuffer(Stmt):
    buffer: Buffer
    data: Expr
    def __init__(self, buffer: Buffer, *, data: Expr) -> None: ...

class BufferStore(Stmt):
    buffer: Buffer
    value: Expr
    indices: Sequence[Expr]
    def __init__(
        self, buffer: Buffer, value: Expr, indices: Sequence[Expr | int], span: Any = ...
    ) -> None: ...

class Evaluate(Stmt):
    value: Expr
    def __init__(self, value: Expr | int, span: Any = ...) -> None: ...

class AssertStmt(Stmt):
    condition: Expr

class Return(Stmt):
    value: Expr

class Break(Stmt): ...
class Continue(Stmt): ...

class PrimFunc(Node):
    params: Sequence[Var]
    body: Stmt
    attrs: Mapping[str, Any]
    def with_body(self, body: Stmt) -> PrimFunc: ...
    def with_attr(self, key: str, value: Any) -> PrimFunc: ...
    def without_attr(self, key: str) -> PrimFunc: ...

def BufferLoad(buffer: Buffer, indices: Sequence[Expr | int]) -> TensorLoad: ...
def __getattr__(name: str) -> Any: ...
