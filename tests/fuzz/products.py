"""Kernels that multiply tiles on the tensor cores in a loop, for rotation and for wide stores.

Each warp of two has 16 rows of results. All values are small integers, so every sum is exact.
"""

import random

import numpy as np
import tvm

from ..helpers.kit import under
from .tiles import TileTrial
from .verdicts import SYNC, mostly_without_barriers

ROWS, PITCH, OUT = 32, 512, 96
ROW, COLUMN = "w * 16 + lane // 4 + e // 2 % 2 * 8", "e // 4 * 8 + lane % 4 * 2 + e % 2"


class _Product:
    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice
        self.kind = self.pick(["wmma", "local", "local", "warp"])
        self.steps, self.tiles = self.pick([1, 2, 2, 3]), self.pick([1, 2, 2])
        self.depth, self.result = self.steps * 16, self.pick(["float32", "float32", "float16"])

    def loop(self, variable, count, *body):
        kind = self.pick(["range", "range", "T.unroll"])
        return under(f"for {variable} in {kind}({count}):", "\n".join(body))

    def named(self, name, value):
        """Define an integer in one of the three ways that TVMScript has."""
        form = self.pick(["{} = T.meta_var({})", "{} = T.bind({})", "{}: T.int32 = {}"])
        return form.format(name, value)

    def declarations(self):
        scopes = {
            "wmma": ["wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"],
            "local": ["local"] * 3,
            "warp": ["local", "local", "warp"],
        }[self.kind]
        sizes = [8 if scope == "local" else 256 for scope in scopes]
        arrays = [
            ("As", ROWS * self.depth, "float16", "shared"),
            ("Bs", ROWS * self.depth, "float16", "shared"),
            ("scratch", 64, "int32", "shared"),
            ("a", sizes[0], "float16", scopes[0]),
            ("b", sizes[1] * self.tiles, "float16", scopes[1]),
            ("c", sizes[2] * self.tiles, "float32", scopes[2]),
            ("tally", 1, "int32", "local"),
        ]
        return ['{} = T.alloc_buffer(({},), "{}", scope="{}")'.format(*each) for each in arrays]

    def clear(self):
        return {
            "wmma": self.loop("j", self.tiles, "T.tvm_fill_fragment(c.data, 16, 16, 16, j, 0.0)"),
            "local": self.loop("j", self.tiles * 8, "c[j] = 0.0"),
            "warp": self.loop(
                "j", self.tiles, 'T.cuda.mma_fill_legacy(8, c.data, j * 256, dtype="float32")'
            ),
        }[self.kind]

    def fill(self, name):
        column = self.pick(["k", "k", "k + p", "Ids[k]"]) + f" * {self.depth} + at % {self.depth}"
        value = f"{name}[at // {self.depth}, {column}]"
        if self.rng.random() < 0.2:
            value = f"T.if_then_else(at // {self.depth} < n * 9, {value}, T.float16(0))"
        if self.rng.random() < 0.1:
            value = f"{value} + T.float16(1)"
        copy = f"at = T.meta_var((i * 64 + t) * 8 + v)\n{name}s[at] = {value}"
        inner = under(f"for v in {self.pick(['range', 'T.vectorized'])}(8):", copy)
        return self.loop("i", self.steps, inner)

    def load(self, name, first, number):
        corner = f"({first}) * {self.depth} + step * 16"
        shared = f"{name.upper()}s"
        if self.kind == "wmma":
            order = "row_major" if name == "a" else "col_major"
            tile = f'{shared}.access_ptr("r", offset={corner}), {self.depth}, "{order}"'
            return f"T.tvm_load_matrix_sync({name}.data, 16, 16, 16, {number}, {tile})"
        row, half = ("lane % 16", "lane // 16")
        if name == "b":
            row, half = "lane // 16 * 8 + lane % 8", "lane // 8 % 2"
        mine = f"{corner} + ({row}) * {self.depth} + {half} * 8"
        operands = f'{name}.data, {number} * 8, {shared}.access_ptr("r"), {mine}'
        return f'T.ptx_legacy.ldmatrix(False, 4, ".b16", {operands}, dtype="float16")'

    def multiply(self):
        if self.kind == "wmma":
            return "T.tvm_mma_sync(c.data, j, a.data, 0, b.data, j, c.data, j)"
        mine = "j * 8" if self.kind == "local" else "j * 256 + lane * 8"
        operands = f"a.data, 0, b.data, j * 8 + h * 4, c.data, {mine} + h * 4"
        types = '"m16n8k16", "row", "col", "fp16", "fp16", "fp32"'
        call = f'T.ptx_legacy.mma({types}, {operands}, False, dtype="float32")'
        return "\n".join(call.replace("h * 4", str(half * 4)) for half in range(2))

    def other_work(self, name):
        works = [
            "tally[0] = (tally[0] * 3 + k) % 1009",
            'tally[0] = (tally[0] + T.Cast("int32", As[63 - t])) % 1009',
            f"scratch[t] = k + tally[0]\n{SYNC}\ntally[0] = scratch[63 - t] % 1009\n{SYNC}",
            f"{name} = T.bind(tally[0])\ntally[0] = {name} + 1\nSums[64 + t] = {name}",
            SYNC,
        ]
        works += ["c[1] = c[1] + 1.0"] * (self.kind == "local")
        return [self.pick(works)] if self.rng.random() < 0.25 else []

    def iteration(self):
        loads = self.load("b", "j * 16", "j")
        together = [self.loop("j", self.tiles, loads, self.multiply())]
        apart = [self.loop("j", self.tiles, part) for part in (loads, self.multiply())]
        step = [self.named("step", self.pick(["s", f"(s + k) % {self.steps}"]))]
        step += [self.load("a", "w * 16", 0), *self.pick([together, apart, apart])]
        held = ["early = T.bind(tally[0])"] * (self.rng.random() < 0.15)
        compute = [*held, *self.other_work("before"), self.loop("s", self.steps, *step)]
        compute += self.other_work("after")
        compute += ["tally[0] = (tally[0] + early) % 1009"] * len(held)
        return "\n".join([self.fill("A"), self.fill("B"), SYNC, *compute, SYNC])

    def epilogue(self):
        pitch, shift = self.pick([OUT, OUT, OUT - 1, OUT - 2]), self.pick([0, 0, 0, 1, 2, "n"])
        corner = f'C.access_ptr("w", offset=p * 32 + w * 16 * {OUT} + j * 16)'
        if self.kind == "wmma":
            store = f'T.tvm_store_matrix_sync(c.data, 16, 16, 16, j, {corner}, {OUT}, "row_major")'
            return self.loop("j", self.tiles, store)
        if self.kind == "warp" or (self.result == "float32" and self.rng.random() < 0.2):
            corner = corner.replace(f"16 * {OUT}", f"16 * {pitch} + {shift}")
            operands = f"{corner}, c.data, j * {256 if self.kind == 'warp' else 8}, {pitch}"
            store = f'T.cuda.mma_store_legacy(16, 16, {operands}, dtype="float32")'
            return self.loop("j", self.tiles, store)
        row = self.pick([ROW, ROW, f"Rows[{ROW}]"])
        column = self.pick([COLUMN, COLUMN, f"lane % 4 * {self.tiles * 4} + e // 4 * 2 + e % 2"])
        place = f"C[row * {pitch} + p * 32 + {column} + {shift}]"
        bias = f'T.Cast("float32", A[0, {column}])'
        before = f'T.Cast("float32", {place})'
        value = self.pick(["c[e]", "c[e]", f"T.max(c[e] + {bias}, 0.0)", f"c[e] * 2.0 + {before}"])
        store = f'{place} = T.Cast("{self.result}", {value})'
        if guard := self.pick(["", "", "row < n * 9", f"{column} < n * 3"]):
            store = under(f"if {guard}:", store)
        return self.loop("e", self.tiles * 8, self.named("row", row), store)


def script(seed):
    product = _Product(rng := random.Random(seed))
    product.result = product.result if product.kind == "local" else "float32"
    count = rng.choice(["2", "3", "5", "6", "n", "n + 2", "n - 2", "n - 3", "n - 5", "Ids[0] + 1"])
    first = rng.choice([0, 0, 0, 1])
    loop = under(f"for k in range({first}, {first} + {count}):", product.iteration())
    work = "\n".join([product.clear(), loop, product.epilogue()])
    whole = [under("for p in range(2):", work), f"p = T.meta_var(0)\n{work}"]
    whole.append(f"p = T.meta_var(1)\n{under('if n != 4:', work)}")
    body = [
        'w = T.launch_thread("threadIdx.y", 2)',
        'lane = T.launch_thread("threadIdx.x", 32)',
        "t = T.meta_var(w * 32 + lane)",
        *product.declarations(),
        "tally[0] = t",
        rng.choice(whole),
        "Sums[t] = tally[0]",
    ]
    parameters = [f'{name}: T.Buffer(({ROWS}, {PITCH}), "float16")' for name in "AB"]
    parameters += [f'{name}: T.Buffer((128,), "int32")' for name in ("Ids", "Rows", "Sums")]
    parameters += [f'C: T.Buffer(({ROWS * OUT},), "{product.result}")', "n: T.int32"]
    head = f"@T.prim_func(s_tir=True)\ndef main({', '.join(parameters)}):"
    return under(head, "\n".join(body)), product.result


class ProductTrial(TileTrial):
    def __init__(self, seed, target="sm_80"):
        (text, dtype), rng = script(seed), np.random.default_rng(seed)
        # TVM cannot lower a warp's buffer without StorageRewrite, so there stock must be right.
        self.script = text if '"warp"' in text else mostly_without_barriers(text, seed)
        self.target = target
        self.func = tvm.script.from_source(self.script)
        self.arguments = [
            *rng.integers(-2, 3, (2, ROWS, PITCH)).astype("float16"),
            rng.integers(0, 6, 128, np.int32),
            np.resize(rng.permutation(ROWS), 128).astype("int32"),
            np.zeros(128, np.int32),
            np.ones(ROWS * OUT, dtype),
            3,
        ]

    def kind_of(self, note):
        return "rotated" if "an iteration early" in note.reason else note.option
