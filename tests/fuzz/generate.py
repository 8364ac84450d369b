"""Makes a random program from a seed. It still lacks its barriers and its initial values."""

import random
from itertools import count

from .program import ORDERS, THREADS, Act, Buffer, Nest, Use

PORTABLE_TYPES = ["int8", "uint8", "int16", "int32", "int32", "int64", "float32", "float32x4"]
CUDA_TYPES = [*PORTABLE_TYPES, "int32", "float16", "bfloat16", "float64"]
WEB_TYPES = ["int32", "int32", "float16", "float32", "float32x4"]
TYPES = {"sm_80": CUDA_TYPES, "webgpu": WEB_TYPES}


def generate(seed, target):
    return _Generator(seed, target).program()


class _Generator:
    def __init__(self, seed, target):
        self.rng, self.numbers = random.Random(seed), count()
        self.portable, self.has_views = target != "sm_80", target != "webgpu"
        self.pick, self.can_jump = self.rng.choice, False
        scopes = self.pick([["shared"], ["shared"], ["shared", "shared.dyn"]])
        self.buffers = [
            Buffer(
                f"b{i}",
                self.pick(TYPES.get(target, PORTABLE_TYPES)),
                self.pick(scopes),
                self.pick([1, 1, 2, 3]),
                self.pick([THREADS] * 5 + [61, 1]),
                self.pick(["top", "inner", "sblock"]),
            )
            for i in range(self.rng.randint(2, 5))
        ]
        self.wide = [buffer for buffer in self.buffers if buffer.width == THREADS]

    def chance(self, odds):
        return self.rng.random() < odds

    def program(self):
        body = self.block(depth=3, counters=[], length=self.rng.randint(2, 5))
        if not self.portable and self.chance(0.15):
            body += [Act("sync"), Nest("tail", self.thread_condition([]), False, [self.apart([])])]
        return body

    def block(self, depth, counters, length=None):
        """Statements that the whole block runs."""
        makers = [self.phase] * 6 + [self.single] * 2 + [self.guarded, self.divergent, self.other]
        makers += [self.loop] * 3 * (depth > 0) + [self.branch] * (depth > 0)
        makers += [self.jump, self.carried] * bool(counters)
        length = length or self.rng.randint(1, 4)
        return [node for _ in range(length) for node in self.pick(makers)(depth, counters)]

    def use(self, verb, buffer, row, order=None):
        if buffer.width < THREADS and verb in ("write", "update"):
            order = "own"
        # TVM 0.27 simplifies (63 - tx) % 61 wrongly.
        orders = [each for each in ORDERS if each != "flip" or buffer.width == THREADS]
        return Use(verb, buffer, row, order or self.pick(orders), self.rng.randrange(50))

    def write(self, buffer, row):
        can_copy = not self.portable and buffer.dtype == "int32" and buffer.width == THREADS
        # TVM may fold the rows of a sunk buffer onto each other, copies in flight or not.
        can_copy &= buffer.declared != "sblock"
        return self.use("copy" if can_copy and self.chance(0.5) else "write", buffer, row)

    def read(self, buffer, row):
        verbs = ["read"] * 3 + ["bind"]
        if buffer.declared == "top" and buffer.width == THREADS:
            verbs += ["view"] * 2 * (buffer.dtype.startswith("int") and self.has_views)
            verbs += ["pointer"] * (buffer.dtype == "int32" and not self.portable)
        return self.use(self.pick(verbs), buffer, row)

    def row(self, buffer, counters):
        rows = ["all", "all", str(self.rng.randrange(buffer.rows))]
        # TVM would shrink a ring whose allocation it is free to sink, and fails on one in a while.
        counters = [k for k in counters if not k.startswith("while")]
        if counters and buffer.declared == "top":
            rows += [f"({self.pick(counters)} + {self.rng.randrange(3)}) % {buffer.rows}"] * 2
        return self.pick(rows)

    def phase(self, depth, counters):
        buffer = self.pick(self.buffers)
        row, order = self.row(buffer, counters), "own" if self.chance(0.3) else None
        pair = [self.write(buffer, row), self.read(buffer, row)]
        for node in pair:
            node.order = order or node.order
        return [pair[0], *(self.phase(depth, counters) if self.chance(0.2) else []), pair[1]]

    def single(self, depth, counters):
        buffer = self.pick(self.buffers)
        row = self.row(buffer, counters)
        return [
            self.pick(
                [self.write(buffer, row), self.read(buffer, row), self.use("update", buffer, row)]
            )
        ]

    def carried(self, depth, counters):
        """A value written on one trip and read on all."""
        buffer, trip = self.pick(self.buffers), self.pick([0, 0, 0, 1])
        once = Nest("if", f"{self.pick(counters)} == {trip}", True, [[self.write(buffer, "all")]])
        return [once, self.read(buffer, "all")]

    def guarded(self, depth, counters):
        """A write by some threads, or by either arm, and then a read by all."""
        if not self.wide:
            return []
        buffer = self.pick(self.wide)
        row = self.row(buffer, counters)
        arms = [[self.use("write", buffer, row, "own")] for _ in range(self.pick([1, 2]))]
        return [Nest("if", self.thread_condition(counters), False, arms), self.read(buffer, row)]

    def thread_condition(self, counters):
        conditions = [
            f"tx < {self.pick([1, 32, 40])}",
            "tx % 2 == 1",
            "A[3, tx] > 50",
            "acc[0] % 2 == 0",
        ]
        conditions += [] if self.portable else ["tx < n * 20"]
        return self.pick(conditions + [f"tx < {k} * 24" for k in counters])

    def uniform_condition(self, counters):
        conditions = ["n > 1", "n > 2", "A[0, 0] > 50"]
        return self.pick(conditions + [f"{k} % 2 == {r}" for k in counters for r in (0, 1)])

    def apart(self, counters):
        """Statements that only some threads run, so each keeps to its own elements.

        ThreadSync sees that they need no barrier only if all use the very same index.
        """
        nodes = []
        for buffer in self.rng.choices(self.wide, k=self.rng.randint(1, 3)) if self.wide else []:
            verbs = self.pick([["write", "read"], ["write", "read"], ["update"], ["read"]])
            nodes += [self.use(verb, buffer, "0", "own") for verb in verbs]
        return nodes

    def divergent(self, depth, counters):
        condition = self.thread_condition(counters)
        if self.chance(0.6):
            arms = [self.apart(counters) for _ in range(self.pick([1, 2]))]
            return [Nest("if", condition, False, arms)]
        leave = Nest("if", condition, False, [[Act(self.pick(["break", "continue"]))]])
        body = [*self.apart(counters), leave, *self.apart(counters)]
        return [Act("sync"), Nest("for", "3", False, [body], f"k{next(self.numbers)}")]

    def other(self, depth, counters):
        acts = [Act("sync")] + [Act("wait", self.rng.randrange(3))] * (not self.portable)
        # TVM cannot lower a reduction in an unrolled loop.
        if not self.portable and not any(k.startswith("unroll") for k in counters):
            acts += [Act("reduce", "int32"), Act("reduce", "int16")]
        return [self.pick(acts)]

    def loop(self, depth, counters):
        kind = self.pick(["for", "for", "unroll", "while"])
        counter = f"{kind}{next(self.numbers)}"
        trips = self.pick(["2", "3"] if kind == "unroll" else ["2", "3", "n", "n - 2"])
        outer, self.can_jump = self.can_jump, kind != "unroll"
        body = self.block(depth - 1, [*counters, counter])
        self.can_jump = outer
        return [Nest(kind, trips, True, [body], counter, bare=kind == "while")]

    def branch(self, depth, counters):
        arms = [self.block(depth - 1, counters) for _ in range(self.pick([1, 2]))]
        return [Nest("if", self.uniform_condition(counters), True, arms)]

    def jump(self, depth, counters):
        kinds = ["break", "continue"] * 3 * self.can_jump + ["return"] * (not self.portable)
        arms = [[Act(self.pick(kinds))]] if kinds else []
        return [Nest("if", self.uniform_condition(counters), True, arms)] if arms else []
