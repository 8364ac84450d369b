"""Makes a random program from a seed. It still lacks its barriers and its initial values."""

import random
from itertools import count

from .program import ORDERS, THREADS, WRAPPED_CONDITIONS, Act, Buffer, Nest, Use

PORTABLE_TYPES = ["int8", "uint8", "int16", "int32", "int32", "int64", "float32", "float32x4"]
CUDA_TYPES = [*PORTABLE_TYPES, "int32", "float16", "bfloat16", "float64"]
WEB_TYPES = ["int32", "int32", "float16", "float32", "float32x4"]
TYPES = {"sm_80": CUDA_TYPES, "webgpu": WEB_TYPES}
PREDICATES = ["tx < n * 20", "tx % 2 == 1", "A[3, tx] > 50", "n > 2"]
NAMES = ["max", "min", "half", "template", "new", "float4", "uchar", "threadIdx", "NULL", "A_ptr"]


def generate(seed, target):
    return _Generator(seed, target).program()


class _Generator:
    def __init__(self, seed, target):
        self.rng, self.numbers = random.Random(seed), count()
        self.portable, self.has_views = target != "sm_80", target != "webgpu"
        self.target = target
        self.pick, self.can_jump = self.rng.choice, False
        scopes = self.pick([["shared"], ["shared"], ["shared", "shared.dyn"]])
        names = self.rng.sample(NAMES, 5) if self.chance(0.3) else [f"b{i}" for i in range(5)]
        self.buffers = [
            Buffer(
                names[i],
                self.pick(TYPES.get(target, PORTABLE_TYPES)),
                self.pick(scopes),
                self.pick([1, 1, 2, 3]),
                self.pick([THREADS] * 5 + [61, 1]),
                self.pick(["top", "inner", "sblock"]),
            )
            for i in range(self.rng.randint(2, 5))
        ]
        self.wide = [buffer for buffer in self.buffers if buffer.width == THREADS]
        if not self.portable and self.chance(0.25):
            self.buffers += [
                Buffer(f"s{i}", self.pick(CUDA_TYPES), "shared.dyn", 3, THREADS, "top", rows)
                for i, rows in enumerate(self.rng.sample(["n", "n - 1", "n - 2", "n - 5"], 2))
            ]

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
        makers += [self.partly] + [self.loop] * 3 * (depth > 0) + [self.branch] * (depth > 0)
        makers += [self.jump, self.carried] * bool(counters)
        length = length or self.rng.randint(1, 4)
        return [node for _ in range(length) for node in self.pick(makers)(depth, counters)]

    def use(self, verb, buffer, row, order=None):
        if buffer.width < THREADS and verb in ("write", "update"):
            order = "own"
        # TVM 0.27 simplifies (63 - tx) % 61 wrongly.
        orders = [each for each in ORDERS if each != "flip" or buffer.width == THREADS]
        salt = self.rng.randrange(50)
        if self.target == "webgpu":  # which has no 64-bit integers
            salt += 1 - salt % 3
        return Use(verb, buffer, row, order or self.pick(orders), salt)

    def write(self, buffer, row):
        can_copy = not self.portable and buffer.dtype == "int32" and buffer.width == THREADS
        # TVM may fold the rows of a sunk buffer onto each other, copies in flight or not.
        can_copy &= buffer.declared != "sblock"
        use = self.use("copy" if can_copy and self.chance(0.5) else "write", buffer, row)
        if buffer.declared == "top" and buffer in self.wide:
            if use.verb == "copy" and self.chance(0.6):
                use.predicate = self.pick(PREDICATES)
            elif self.chance(0.25):
                use.verb = "atomic" if can_copy and self.chance(0.5) else "fill"
        return use

    def read(self, buffer, row):
        verbs = ["read"] * 3 + ["bind"]
        if buffer.declared == "top" and buffer in self.wide:
            verbs += ["view"] * 2 * (buffer.dtype.startswith("int") and self.has_views)
            verbs += ["pointer"] * (buffer.dtype == "int32" and not self.portable)
        return self.use(self.pick(verbs), buffer, row)

    def row(self, buffer, counters):
        if buffer.used_rows:
            return "all"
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
        """Write a value on one trip, and read it on all."""
        buffer, trip = self.pick(self.buffers), self.pick([0, 0, 0, 1])
        once = Nest("if", f"{self.pick(counters)} == {trip}", True, [[self.write(buffer, "all")]])
        return [once, self.read(buffer, "all")]

    def guarded(self, depth, counters):
        """Write in some threads, or in either arm, and then read in all."""
        if not self.wide:
            return []
        buffer = self.pick(self.wide)
        row = self.row(buffer, counters)
        arms = [[self.use("write", buffer, row, "own")] for _ in range(self.pick([1, 2]))]
        return [Nest("if", self.thread_condition(counters), False, arms), self.read(buffer, row)]

    def partly(self, depth, counters):
        """Write what looks whole unless its predicate or wrapping is heeded, and read it."""
        tops = [buffer for buffer in self.wide if buffer.declared == "top"]
        if not tops:
            return []
        words = [buffer for buffer in tops if buffer.dtype == "int32" and not self.portable]
        write = self.use("copy" if words else "fill", self.pick(words or tops), "all")
        write.predicate = self.pick(PREDICATES) if words else ""
        return [write, self.read(write.buffer, "all")]

    def thread_condition(self, counters):
        conditions = [
            f"tx < {self.pick([1, 32, 40])}",
            "tx % 2 == 1",
            "A[3, tx] > 50",
            "acc[0] % 2 == 0",
            self.pick(WRAPPED_CONDITIONS[self.target == "webgpu" :]),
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
        if not self.portable:
            instruction = self.pick(["commit_group(", "wait_group(0, "])
            acts.append(Act("maybe", f"{instruction}pred={self.pick(['tx < 9', 'n > 2'])})"))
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
