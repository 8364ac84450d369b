"""A generated kernel as a tree.

Each of 64 threads folds all that it reads from shared memory into one number, which is the output.
"""

from dataclasses import dataclass, field

THREADS = 64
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


@dataclass(frozen=True)
class Buffer:
    """``rows`` rows of ``width`` elements. ``declared`` is "top", "inner" or "sblock"."""

    name: str
    dtype: str
    scope: str
    rows: int
    width: int
    declared: str


@dataclass
class Use:
    """Each thread uses one element of a row. ``row`` is an expression, or "all" for a loop.

    The verbs that write are "write", "update" and "copy"; the rest are ways to read.
    """

    verb: str
    buffer: Buffer
    row: str = "0"
    order: str = "own"
    salt: int = 0

    @property
    def writes(self):
        return self.verb in ("write", "update", "copy")


@dataclass
class Act:
    """One of "sync", "wait", "reduce", "break", "continue", "return", with its argument."""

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
