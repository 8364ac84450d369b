"""Kernels that copy tiles in and out of shared memory, for the options that change layouts.

With the options on, each must do what it does with the flag off. For AMD it must compile.
"""

import random
import warnings

import numpy as np
import tvm

from benchmarks import amd
from tvm_smem_merge.errors import MergeWarning

from ..helpers.kit import config, under
from .verdicts import (
    CANNOT_LOWER,
    GLOBAL_SYNC,
    SYNC,
    fault_against_tvm,
    mostly_without_barriers,
    without_thread_sync,
)

SIDE, MAX_TILES = 128, 3


class Tile:
    def __init__(self, rng, number, threads, dtype, stages):
        self.rng, self.pick, self.threads, self.dtype = rng, rng.choice, threads, dtype
        self.name, self.number = f"tile{number}", number
        self.rows, self.columns = self.pick([8, 16, 24, 32]), self.pick([8, 16, 24, 32, 64])
        self.held = self.pick([dtype] * 5 + ["float32"])
        self.stages = self.pick([1, stages])
        self.size, self.own = self.rows * self.columns, self.sharing()

    def sharing(self):
        """How threads share the tile's elements out."""
        lanes = self.pick([1, 1, 2, 4] + [8] * (self.held == self.dtype == "float16"))
        return lanes, self.pick([True, False]), self.pick([True, True, False])

    def at(self, row="r", column="c"):
        return f"{self.name}[k % {self.stages} * {self.size} + {row} * {self.columns} + {column}]"

    def sweep(self, body, sharing):
        """Run ``body`` once for each row r and column c."""
        lanes, by_rows, threads_fastest = sharing
        chunks = self.size // lanes
        trips = -(-chunks // self.threads)
        chunk = f"(i * {self.threads} + t)" if threads_fastest else f"(t * {trips} + i)"
        line = (self.columns if by_rows else self.rows) // lanes
        slow, fast = f"{chunk} // {line}", f"{chunk} % {line} * {lanes} + v"
        names = "r, c" if by_rows else "c, r"
        body = f"{names} = T.meta_var(({slow}, {fast}))\n{body}"
        inner = (
            self.pick(["T.vectorized", "T.vectorized", "range"]) if "acc" not in body else "range"
        )
        body = under(f"for v in {inner}({lanes}):", body)
        body = under(f"if {chunk} < {chunks}:", body) if chunks % self.threads else body
        return under(f"for i in {self.pick(['range', 'range', 'T.unroll'])}({trips}):", body)

    def fill(self):
        left = self.pick(["0", "0", "k * 16", "1", "n * 8"])
        row = self.pick(["r", "r", "r + k", "Ids[r]", "40 - r"])
        place = self.pick([f"{row}, c + {left}"] * 2 + [f"c + {left}, {row}"])
        value, filler = (
            f'T.Cast("{self.held}", A[{place}])',
            f"T.{self.held}({self.pick([0, 0, 3])})",
        )
        wanted = self.pick(["r + k < 13", "r < n * 3", "c < 6", "Ids[r] > 30"])
        forms = [f"{self.at()} = {value}"] * 4 + [
            f"{self.at()} = T.if_then_else({wanted}, {value}, {filler})",
            f"if {wanted}:\n    {self.at()} = {value}\nelse:\n    {self.at()} = {filler}",
        ]
        return self.sweep(self.pick(forms), self.own)

    def use(self):
        sharing = self.pick([self.own, self.sharing(), self.sharing()])
        held = self.pick([self.at(), self.at().replace("[", "_view[", 1)])
        out = f"X[{self.number}, {self.pick(['r, c', 'c, r', 'r + k, c'])}]"
        if self.pick([True, False]):
            return self.sweep(f'{out} = T.Cast("{self.dtype}", {self.at()})', sharing)
        bodies = [
            f'acc[0] = (acc[0] * 3 + T.Cast("int32", {held})) % 10007',
            f"{self.at()} = {self.at()} + T.{self.held}(1)",
            f"{self.at()} = T.{self.held}(2)",
        ]
        return self.sweep(self.pick(bodies[:1] * 2 + bodies), sharing)

    def declarations(self):
        shape = f'({self.stages * self.size},), "{self.held}", scope="shared"'
        view = f"{self.name}_view = T.decl_buffer({shape}, data={self.name}.data)"
        return f"{self.name} = T.alloc_buffer({shape})\n{view}"


def script(seed):
    rng = random.Random(seed)
    down, across = rng.choice([(1, 32), (1, 64), (4, 32), (8, 16), (2, 48)])
    dtype, trips = (
        rng.choice(["float32", "float32", "float16", "int8"]),
        rng.choice(["1", "3", "n"]),
    )
    tiles = [Tile(rng, i, down * across, dtype, 2) for i in range(rng.randint(1, MAX_TILES))]
    queues = [[tile.fill(), *(tile.use() for _ in range(rng.randint(1, 3)))] for tile in tiles]
    steps = []
    while queues := [queue for queue in queues if queue]:
        steps.append(rng.choice(queues).pop(0))
        # TVM parts no accesses to global memory, nor a view's from its buffer's.
        if "X[" in steps[-1] or "_view" in steps[-1] or rng.random() < 0.1:
            steps[-1:] = [SYNC, steps[-1], GLOBAL_SYNC if "X[" in steps[-1] else SYNC]
    loop = under(f"for k in range({trips}):", "\n".join(steps))
    return function(down, across, dtype, [*(tile.declarations() for tile in tiles), loop]), dtype


def function(down, across, dtype, statements):
    body = [
        f'ty = T.launch_thread("threadIdx.y", {down})',
        f'tx = T.launch_thread("threadIdx.x", {across})',
        f"t = T.meta_var(ty * {across} + tx)",
        'acc = T.alloc_buffer((1,), "int32", scope="local")',
        "acc[0] = 0",
        *statements,
        "Sums[t] = acc[0]",
    ]
    parameters = [
        f'A: T.Buffer(({SIDE}, {SIDE}), "{dtype}")',
        f'Ids: T.Buffer(({SIDE},), "int32")',
        f'X: T.Buffer(({MAX_TILES}, 64, 64), "{dtype}")',
        f'Sums: T.Buffer(({SIDE},), "int32")',
    ]
    head = f"@T.prim_func(s_tir=True)\ndef main({', '.join(parameters)}, n: T.int32):"
    return under(head, "\n".join(body))


class TileTrial:
    write, made = staticmethod(script), frozenset()

    def __init__(self, seed, target="sm_80"):
        self.target = target
        (text, dtype), rng = self.write(seed), np.random.default_rng(seed)
        self.script = mostly_without_barriers(text, seed)
        self.func = tvm.script.from_source(self.script)
        self.arguments = [
            rng.integers(0, 100, (SIDE, SIDE)).astype(dtype),
            rng.integers(0, SIDE, SIDE, np.int32),
            np.zeros((MAX_TILES, 64, 64), dtype),
            np.zeros(SIDE, np.int32),
            3,
        ]

    def fault(self, **options):
        if fault := fault_against_tvm(self, options):
            return fault
        notes = (note for each in self.outcomes for note in each.version.notes if note.made)
        self.made = set(map(self.kind_of, notes))
        others = " ".join(text for each in self.outcomes for text in each.version.other_changes)
        self.made |= {word for word in ("bytes at a time", "unrolled") if word in others}
        if self.target.startswith("gfx") and (error := self._compile_error(config(**options))):
            with without_thread_sync():
                return CANNOT_LOWER if self._compile_error({}) else error
        return ""

    def _compile_error(self, given):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", MergeWarning)  # they have been judged
                amd.assembly(self.func, given, self.target)
        except tvm.error.InternalError as error:
            return f"it does not compile: {error}"
        return ""

    def kind_of(self, note):
        """Return the name under which a change is counted."""
        return note.option

    def shrunk(self, **options):
        return self
