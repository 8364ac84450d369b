"""A generated kernel as a tree.

Each of 64 threads folds all that it reads from shared memory into one number, which is the output.
"""

from dataclasses import dataclass, field

THREADS = 64
BLOCKS = [(64,), (32, 2), (64,), (8, 4, 2), (16, 4)]
"""The shapes of a block, with x first. In each, ``tx`` stands for the thread's rank."""
INPUT_ROWS = 8
PARAMETER = 2
"""The value of the kernel's parameter n."""

# Each is a permutation of the threads, and is valid both as TVMScript and as numpy.
ORDERS = {
    "own": "tx",
    "flip": "(63 - tx)",
    "far": "((tx + 40) % 64)",
    "mixed": "(tx % 8 * 8 + tx // 8)",
}
# Without wrapping, each would be the thread's own index. With it, only half are reached.
WRAPPED = [
    '(T.Cast("int32", T.Cast("int64", tx) << T.int64(27)) >> 27 & 63)',
    'T.Cast("int32", T.Cast("uint32", tx) << T.uint32(27) >> T.uint32(27))',
    'T.Cast("int32", T.Cast("uint64", tx) << T.uint64(59) >> T.uint64(59))',
]
# Without wrapping, each would hold for all threads.
WRAPPED_CONDITIONS = [
    'T.Cast("int32", T.Cast("int64", tx) << T.int64(26)) >> 26 == tx',
    'T.Cast("uint32", tx) << T.uint32(27) >> T.uint32(27) == T.Cast("uint32", tx)',
]


@dataclass(frozen=True)
class Buffer:
    """``rows`` rows of ``width`` elements. ``declared`` is "top", "inner" or "sblock".

    If ``used_rows`` is an expression, TVM trims the buffer to that many, even below zero.
    """

    name: str
    dtype: str
    scope: str
    rows: int
    width: int
    declared: str
    used_rows: str = ""

    @property
    def extent(self):
        return self.used_rows or str(self.rows)


@dataclass
class Use:
    """Each thread uses one element of a row. ``row`` is an expression, or "all" for a loop.

    "fill" writes a constant at a wrapped index, "atomic" adds to pairs of elements as 64 bits,
    and a "copy" may have a ``predicate``.
    """

    verb: str
    buffer: Buffer
    row: str = "0"
    order: str = "own"
    salt: int = 0
    predicate: str = ""

    @property
    def writes(self):
        return self.verb in ("write", "update", "copy", "fill", "atomic")


@dataclass
class Act:
    """One of "sync", "wait", "reduce", "break", "continue", "return", with its argument.

    A "maybe" is a commit or a wait with a predicate, on which nothing may rely.
    """

    verb: str
    argument: object = None


@dataclass
class Nest:
    """An "if", "for", "unroll" or "while". A "tail" is the rest of the kernel after a return.

    ``header`` is the condition or the number of trips. Unless ``together``, threads part ways in
    it. A ``bare`` loop has no barrier of its own on its back edge.
    """

    kind: str
    header: str
    together: bool
    blocks: list = field(default_factory=list)
    counter: str = ""
    bare: bool = False


def walk(block):
    for node in block:
        yield node
        for inner in getattr(node, "blocks", ()):
            yield from walk(inner)


def uses(block):
    return [node for node in walk(block) if isinstance(node, Use)]
