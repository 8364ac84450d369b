"""Kernels with no barriers of their own, whose threads exchange values in every usual way.

Each expression is valid both as TVMScript and as numpy. A kernel's meaning is that of running each
statement for all threads in turn, so no statement has a race within itself.
"""

import math
import random
from itertools import count
from typing import NamedTuple

import numpy as np
import tvm

from .verdicts import fault_of

BLOCKS = [(64, 1, 1), (48, 1, 1), (32, 2, 1), (16, 4, 1), (8, 3, 1), (8, 4, 2), (4, 4, 4)]
ROWS, MODULUS = 8, 10007


class Node(NamedTuple):
    """A statement. ``parts`` are its expressions, and ``blocks`` the lists of nodes inside it."""

    kind: str
    parts: tuple = ()
    blocks: tuple = ()


class Context(NamedTuple):
    """Where a block stands: how much deeper it may nest, and what it may use."""

    depth: int
    counters: tuple = ()
    is_divergent: bool = False
    may_jump: bool = False


def store(buffer, index, value):
    return Node("store", (buffer, index, value))


def only_if(condition, *body):
    return Node("if", (condition,), (list(body),))


def for_each(counter, trips, *body, kind="range"):
    return Node("for", (counter, trips, kind), (list(body),))


class Generator:
    def __init__(self, seed, target):
        self.rng, self.numbers = random.Random(seed), count()
        self.pick, self.shape = self.rng.choice, self.rng.choice(BLOCKS)
        self.threads = math.prod(self.shape)
        self.is_cuda = target.startswith("sm_")
        # WGSL allows no barrier in a loop that shared memory controls.
        self.has_shared_control = target != "webgpu"
        scopes = self.pick([["shared"], ["shared"], ["shared", "shared.dyn"]])
        self.rows = {f"s{i}": self.pick([1, 1, 2, 3]) for i in range(self.rng.randint(1, 4))}
        self.scopes = {name: self.pick(scopes) for name in self.rows}
        self.sizes = {name: rows * self.threads for name, rows in self.rows.items()}

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def program(self):
        """Return phases that each fill some buffers whole, so that others can reuse their bytes."""
        nodes = []
        for _ in range(self.rng.randint(1, 2)):
            self.live = self.rng.sample([*self.rows], min(len(self.rows), self.rng.randint(1, 2)))
            nodes += [node for buffer in self.live for node in self.fill(buffer)]
            nodes += self.block(Context(depth=2))
            nodes += [node for buffer in self.live for node in self.read(Context(0), buffer)]
        if self.is_cuda and self.rng.random() < 0.15:
            nodes.append(Node("return", (self.divergent_condition(Context(0), self.live[0]),)))
            nodes += self.block(Context(depth=1, is_divergent=True))
        return nodes

    def block(self, context):
        makers = [self.write, self.read] * 4 + [self.row_write, self.copy, self.update, self.bind]
        makers += [self.same_data, self.strided, self.vector] + [self.atomic] * self.is_cuda
        if context.depth:
            makers += [self.loop, self.loop, self.uniform_branch, self.divergent_branch]
            makers += [self.while_loop] * (not context.is_divergent)
        makers += [self.jump] * context.may_jump
        length = self.rng.randint(2, 4)
        return [n for _ in range(length) for n in self.pick(makers)(context, self.pick(self.live))]

    def permutation(self, context):
        """Return a different element of a row for each thread."""
        size, (x, y, z) = self.threads, self.shape
        choices = ["rank"] * 4 + [
            f"({size - 1} - rank)",
            f"(rank + {self.rng.randrange(size)}) % {size}",
        ]
        choices += [
            "(rank ^ 1)",
            "P[rank]",
            f"(tx * {y * z} + tz * {y} + ty)",
            f"(rank + n) % {size}",
        ]
        choices += [f"(rank - tx + {x - 1} - tx)"]
        return self.pick(choices + [f"(rank + {k}) % {size}" for k in context.counters])

    def row(self, context, buffer):
        rows = self.rows[buffer]
        turning = [f"({k} + {self.rng.randrange(2)}) % {rows}" for k in context.counters]
        return f"{self.pick([str(self.rng.randrange(rows)), *turning, *turning])} * {self.threads}"

    def own(self, context, buffer):
        return f"{self.row(context, buffer)} + {self.permutation(context)}"

    def anywhere(self, context, buffer):
        """Return a load, which several threads may make from one element."""
        others = ["tx", "ty", "rank // 2", "3", f"A[1, rank] % {self.threads}"]
        column = self.pick(
            [self.permutation(context), self.permutation(context), self.pick(others)]
        )
        return f"{buffer}[{self.row(context, buffer)} + {column}]"

    def value(self):
        return f"(acc[0] + A[{self.rng.randrange(ROWS)}, rank]) % 100"

    def fill(self, buffer):
        i = self.name("i")
        index = f"{i} * {self.threads} + rank"
        return [for_each(i, self.rows[buffer], store(buffer, index, f"{self.value()} + {i}"))]

    def write(self, context, buffer):
        return [store(buffer, self.own(context, buffer), self.value())]

    def read(self, context, buffer):
        return [Node("add", (self.anywhere(context, buffer),))]

    def row_write(self, context, buffer):
        """Let one row of threads, or a single thread, write for all."""
        _, y, z = self.shape
        if self.rng.random() < 0.3:
            condition, column = f"rank == {self.rng.randrange(self.threads)}", self.pick("03")
        else:
            condition, column = f"ty + tz * {y} == {self.rng.randrange(y * z)}", "tx"
        index = f"{self.row(context, buffer)} + {column}"
        return [only_if(condition, store(buffer, index, self.value()))]

    def same_data(self, context, buffer):
        """Let every row of threads copy the same data."""
        index = f"{self.row(context, buffer)} + tx"
        return [store(buffer, index, f"A[{self.rng.randrange(ROWS)}, tx]")]

    def copy(self, context, buffer):
        sources = [other for other in self.live if other != buffer]
        value = self.anywhere(context, self.pick(sources)) if sources else self.value()
        return [store(buffer, self.own(context, buffer), value)]

    def update(self, context, buffer):
        index = self.own(context, buffer)
        return [store(buffer, index, f"({buffer}[{index}] + 7) % 100")]

    def bind(self, context, buffer):
        """Hold a loaded value while the buffer changes."""
        name = self.name("held")
        held = Node("bind", (name, self.anywhere(context, buffer)))
        return [held, *self.write(context, buffer), Node("add", (name,))]

    def atomic(self, context, buffer):
        index = self.anywhere(context, buffer).partition("[")[2][:-1]
        return [Node("atomic", (buffer, index)) for _ in range(self.pick([1, 2]))]

    def strided(self, context, buffer):
        """Write part of a buffer in a loop whose length depends on the thread."""
        i, size = self.name("i"), self.threads
        trips = f"({self.sizes[buffer] - 5} - rank + {size - 1}) // {size}"
        return [for_each(i, trips, store(buffer, f"{i} * {size} + rank", self.value()))]

    def vector(self, context, buffer):
        lane = self.name("lane")
        index, value = f"rank * 2 + {lane}", f"A[2, rank * 2 % {self.threads} + {lane}]"
        copy = for_each(lane, 2, store(buffer, index, value), kind="T.vectorized")
        return [only_if(f"rank < {self.sizes[buffer] // 2}", copy)]

    def uniform_condition(self, context):
        conditions = ["n > 1", "n > 2", "A[0, 0] > 50", "T.tvm_thread_invariant(n > 1)"]
        return self.pick(conditions + [f"{k} % 2 == {self.pick('01')}" for k in context.counters])

    def arms(self, context):
        return tuple(self.block(context) for _ in range(self.pick([1, 1, 2])))

    def uniform_branch(self, context, buffer):
        inside = context._replace(depth=context.depth - 1)
        if self.has_shared_control and self.rng.random() < 0.25:
            return [Node("if", (f"{buffer}[3] > 40",), self.arms(inside))]
        return [Node("if", (self.uniform_condition(context),), self.arms(inside))]

    def divergent_condition(self, context, buffer):
        conditions = [f"rank < {self.rng.randrange(1, self.threads)}", "tx % 2 == 1", "ty == 0"]
        conditions += ["A[3, rank] > 50", "rank < n * 20", f"{self.anywhere(context, buffer)} > 40"]
        return self.pick(conditions)

    def divergent_branch(self, context, buffer):
        inside = Context(context.depth - 1, context.counters, is_divergent=True)
        return [Node("if", (self.divergent_condition(context, buffer),), self.arms(inside))]

    def loop(self, context, buffer):
        k, before = self.name("k"), []
        kind, lengths = "range", ["2", "3", "5", "n", "n - 2"]
        if self.rng.random() < 0.2:
            kind, lengths = "T.unroll", ["2", "3"]
        elif not context.is_divergent and self.rng.random() < 0.3:
            loaded = self.pick(["A[0, 1]", *[f"{buffer}[0]"] * self.has_shared_control])
            before, lengths = [Node("bind", (f"{k}_trips", f"{loaded} % 4"))], [f"{k}_trips"]
        may_jump = kind == "range" and not context.is_divergent
        inside = Context(context.depth - 1, (*context.counters, k), context.is_divergent, may_jump)
        return [*before, for_each(k, self.pick(lengths), *self.block(inside), kind=kind)]

    def while_loop(self, context, _):
        """Loop on a counter, which is a local or is kept in shared memory by one thread."""
        counter = self.name("counter")
        body = self.block(Context(context.depth - 1, context.counters))
        start, step = store(counter, "0", "0"), store(counter, "0", f"{counter}[0] + 1")
        self.sizes[counter], self.scopes[counter] = 1, "local"
        if self.has_shared_control and self.rng.random() < 0.4:
            self.scopes[counter] = "shared"
            start, step = only_if("rank == 0", start), only_if("rank == 1", step)
        return [
            start,
            Node("while", (f"{counter}[0] < {self.pick(['3', 'n'])}",), ([*body, step],)),
        ]

    def jump(self, context, _):
        return [only_if(self.uniform_condition(context), Node(self.pick(["break", "continue"])))]


def _lines(nodes):
    for kind, parts, blocks in nodes:
        yield {
            "store": "{}[{}] = {}",
            "add": f"acc[0] = (acc[0] * 3 + {{}}) % {MODULUS}",
            "bind": "{} = T.bind({})",
            "atomic": "T.cuda.atomic_add(T.address_of({}[{}]), 1)",
            "if": "if {}:",
            "return": "if {}:\n        X[rank] = acc[0]\n        T.thread_return()",
            "for": "for {0} in {2}({1}):",
            "while": "while {}:",
        }.get(kind, kind).format(*parts)
        for position, block in enumerate(blocks):
            yield from ["else:"] * position
            yield from (f"    {line}" for line in _lines(block))


def script(generator, program):
    x, y, z = generator.shape
    lines = ['bx = T.launch_thread("blockIdx.x", 1)']
    for axis, extent in zip("zyx", (z, y, x), strict=True):
        launch = f'T.launch_thread("threadIdx.{axis}", {extent})' if extent > 1 else "T.meta_var(0)"
        lines.append(f"t{axis} = {launch}")
    lines.append(f"rank = T.meta_var(tx + {x} * ty + {x * y} * tz)")
    for name, scope in {**generator.scopes, "acc": "local"}.items():
        size = generator.sizes.get(name, 1)
        lines.append(f'{name} = T.alloc_buffer(({size},), "int32", scope="{scope}")')
    lines += ["acc[0] = 0", *_lines(program), "X[rank] = acc[0]"]
    row = f'T.Buffer(({x * y * z},), "int32")'
    parameters = f'A: T.Buffer(({ROWS}, {x * y * z}), "int32"), P: {row}, X: {row}, n: T.int32'
    body = "".join(f"    {line}\n" for line in lines)
    return f"@T.prim_func(s_tir=True)\ndef main({parameters}):\n{body}"


class Reference:
    """Runs each statement for all threads in turn. It knows nothing of TVM."""

    def __init__(self, generator, arguments):
        self.threads, (data, permutation, _, n) = generator.threads, arguments
        rank = np.arange(self.threads)
        tz, ty, tx = np.unravel_index(rank, generator.shape[::-1])
        self.names = {
            "A": data,
            "P": permutation,
            "n": n,
            "rank": rank,
            "tx": tx,
            "ty": ty,
            "tz": tz,
        }
        self.names |= {name: np.zeros(size, int) for name, size in generator.sizes.items()}
        self.names["acc"] = np.zeros((1, self.threads), int)

    def value(self, text):
        code = str(text).replace("T.tvm_thread_invariant", "")
        return np.broadcast_to(eval(code, {}, self.names), self.threads)

    def run(self, nodes, active):
        """Run some nodes, and return the jump that ended them, if any. All threads jump alike."""
        for kind, parts, blocks in nodes if active.any() else ():
            if kind in ("break", "continue"):
                return kind
            if jump := getattr(self, f"_{kind}")(*parts, *blocks, active=active):
                return jump
        return None

    def _store(self, buffer, index, value, active):
        self.names[buffer][self.value(index)[active]] = self.value(value)[active]

    def _add(self, value, active):
        total = self.names["acc"][0]
        total[active] = ((total * 3 + self.value(value)) % MODULUS)[active]

    def _bind(self, name, value, active):
        self.names[name] = self.value(value).copy()

    def _atomic(self, buffer, index, active):
        np.add.at(self.names[buffer], self.value(index)[active], 1)

    def _if(self, condition, then, otherwise=(), *, active):
        holds = self.value(condition).copy()
        return self.run(then, active & holds) or self.run(otherwise, active & ~holds)

    def _return(self, condition, active):
        active &= ~self.value(condition)

    def _for(self, counter, trips, _, body, active):
        trips = self.value(trips).copy()
        for iteration in range(trips.max()):
            self.names[counter] = iteration
            if self.run(body, active & (iteration < trips)) == "break":
                break

    def _while(self, condition, body, active):
        while active.any() and self.value(condition).all():
            self.run(body, active)


class ExchangeTrial:
    def __init__(self, seed, target="sm_80"):
        generator, rng = Generator(seed, target), np.random.default_rng(seed)
        program, threads = generator.program(), generator.threads
        self.target, self.script = target, script(generator, program)
        self.func = tvm.script.from_source(self.script)
        data = rng.integers(0, 100, (ROWS, threads), np.int32)
        permutation = rng.permutation(threads).astype(np.int32)
        self.arguments = [data, permutation, np.zeros(threads, np.int32), int(rng.integers(0, 5))]
        reference = Reference(generator, self.arguments)
        reference.run(program, np.ones(threads, bool))
        self.expected = {2: reference.names["acc"][0]}
        self.tally = [f"{sum(extent > 1 for extent in generator.shape)}-D block"]

    def fault(self, **options):
        return fault_of(self, options, self.expected)

    def shrunk(self, **options):
        return self
