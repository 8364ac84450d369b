"""Generates small kernels whose locals and bindings hold values that TVM's simplifier gets wrong.

The values wrap, are narrowed, or are rounded floats. They feed the indices, the masks and the
conversions of copies, beside unrolled loops with guards, tile primitives, bound pointers, pools
laid out by hand and waits for other blocks. Each kernel is compared with stock TVM's build of it.
"""

import random
import re
from itertools import count
from unittest import mock

import numpy as np
import tvm
from tvm.script import tirx as T

from tvm_smem_merge.ir import tree
from tvm_smem_merge.simulate import arguments

from ..helpers.kit import source, under
from .verdicts import SYNC, fault_against_tvm, mostly_without_barriers

THREADS, SIZE, ROWS, COLUMNS, TRIPS = 64, 256, 32, 512, 3
THREAD_INDICES = [
    f"tx = T.thread_id([{THREADS}])",
    f"w = T.warp_id([{THREADS // 32}])\nlane = T.lane_id([32])\ntx = T.meta_var(w * 32 + lane)",
]
MAGIC = "T.float32(12582912)"  # adding 1.5 * 2 ** 23 rounds a float to a whole number


class Values:
    """Makes chains of definitions. Each method adds to ``lines``, and returns an expression."""

    def __init__(self, rng, numbers):
        self.pick, self.numbers, self.lines = rng.choice, numbers, []

    def define(self, value):
        """Keep a value in a local or in a binding, and return its name."""
        name = f"v{next(self.numbers)}"
        # TVM simplifies through a binding that has no load, in stock builds too.
        may_bind = "[" in value or self.pick([True, False, False, False])
        is_bound = may_bind and self.pick([True, False])
        self.lines.append(f"{name} = T.bind({value})" if is_bound else f"{name} = {value}")
        return name

    def small(self, seed):
        """Return an integer from 0 to 31 that is derived from ``seed``."""
        match self.pick(["hash", "hash", "signed", "narrow", "float", "plain", "plain", "long"]):
            case "hash" if (
                seed == "i"
            ):  # with no local, which is right only if TVM unrolls the loop
                hashed = f'T.Cast("uint32", {seed} + 1) * T.uint32(2654435761) >> T.uint32(27)'
                return f'T.min(T.Cast("int32", {hashed}), 15)'
            case "hash":
                hashed = self.define(f'T.Cast("uint32", {seed} + 1) * T.uint32(2654435761)')
                return f'T.min(T.Cast("int32", {hashed} >> T.uint32(27)), 31)'
            case "signed":
                return f"T.max({self.define(f'({seed} + 1) * 1103515245')} >> 26, 0)"
            case "narrow":
                narrowed = self.define(f'T.Cast("int8", {seed} * 37 + 100)')
                return f'T.max(T.Cast("int32", {narrowed}), 0) // 4'
            case "float":
                scaled = self.define(f'T.Cast("float32", {seed} * 4) * T.float32(0.37)')
                return f'T.Cast("int32", {scaled}) % 32'
            case "long" if self.pick([True, False, False]):
                state = self.define(f'T.Cast("uint32", Ids[({seed}) % 64])')
                for shift in ["<< T.uint32(13)", ">> T.uint32(17)", "<< T.uint32(5)"] * 3:
                    state = self.define(f"{state} ^ {state} {shift}")
                return f'T.Cast("int32", {state} & T.uint32(31))'
        return self.define(f"({seed}) % 32")

    def condition(self, seed):
        """Return a condition on ``seed`` that holds for some of its values."""
        match self.pick(["range", "two steps", "small", "small", "plain"]):
            case "range":
                shifted = self.define(f'T.Cast("uint32", {seed} - 2)')
                return f"{shifted} < T.uint32(20)"
            case "two steps":
                return f'T.Cast("uint32", {self.define(f"{seed} - 2")}) < T.uint32(20)'
            case "small":
                return f"{self.small(seed)} < 14"
        return f"{seed} < n * 7"

    def fraction(self, value):
        """Return what is left of a float once it is rounded, which the simplifier takes for 0."""
        return f"{value} - ({self.define(f'{value} + {MAGIC}')} - {MAGIC})"


class Generator:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), count()
        self.pick = self.rng.choice
        self.is_tirx, self.dtype = self.chance(0.3), self.pick(["float32"] * 3 + ["float16"])
        self.before_launch, self.head, self.has_wait = [], [], False

    def chance(self, odds):
        return self.rng.random() < odds

    def values(self):
        return Values(self.rng, self.numbers)

    def shared(self, size=SIZE, dtype=None):
        name, dtype = f"s{next(self.numbers)}", dtype or self.dtype
        self.head.append(f'{name} = T.alloc_buffer(({size},), "{dtype}", scope="shared")')
        return name

    def script(self):
        makers = [self.tile] * 5 + [self.ragged, self.counted, self.offset]
        makers += [self.primitive] * 4 * self.is_tirx
        steps = [self.pick(makers)(row) for row in range(self.pick([1, 1, 2]))]
        if self.chance(0.6):
            steps = [under(f"for k in range({self.pick([TRIPS, 'n'])}):", self.iteration(steps))]
        else:
            steps.insert(0, "k = T.meta_var(1)")
        if self.is_tirx and self.chance(0.25):
            # With the kernel's other buffers, this is just within 48 KiB.
            pool = f'own = pool.alloc(({self.pick([11_520, 11_776])},), "float32")'
            self.head[:0] = ["pool = T.SMEMPool()", pool, "pool.commit()", "own[tx] = 1.0"]
        launch = f'tx = T.launch_thread("threadIdx.x", {THREADS})'
        if self.is_tirx:
            launch = f"T.device_entry()\nT.cta_id([1])\n{self.pick(THREAD_INDICES)}"
        parameters = (
            f'A: T.Buffer(({ROWS}, {COLUMNS}), "{self.dtype}"), Ids: T.Buffer((64,), "int32"), '
            f'X: T.Buffer((2, {TRIPS}, {SIZE}), "{self.dtype}"), '
            f'Ready: T.Buffer(({TRIPS},), "int32"), n: T.int32'
        )
        decorator = "@T.prim_func" if self.is_tirx else "@T.prim_func(s_tir=True)"
        body = "\n".join([*self.before_launch, launch, *self.head, *steps])
        return under(f"{decorator}\ndef main({parameters}):", body)

    def iteration(self, steps):
        """Return a loop's body, maybe with something that a prefetch must not pass."""
        if self.chance(0.08):
            self.has_wait = True
            spin = under(
                "while T.cuda.atomic_add(T.address_of(Ready[k]), 0) == 0:", "T.evaluate(0)"
            )
            steps = [under("if tx == 0:", f"{spin}\nT.cuda.thread_fence()"), SYNC, *steps]
        elif not self.is_tirx and self.chance(0.12):
            self.before_launch.append("start = T.bind(T.address_of(A[0, 0]))")
            shape = f'({ROWS * COLUMNS},), "{self.dtype}"'
            self.head.append(f"flat = T.decl_buffer({shape}, data=start)")
            write = f'flat[i * {COLUMNS} + tx] = T.Cast("{self.dtype}", k)'
            steps = [*steps, SYNC, under(f"for i in range({ROWS}):", write)]
        return "\n".join([*steps, SYNC])

    def sweep(self, body, may_vectorize=False):
        """Run ``body`` once for each element e of a tile, in one of several orders."""
        loop = self.pick(["range", "range", "T.unroll"])
        element = self.pick([f"i * {THREADS} + tx", "tx * 4 + i"])
        if may_vectorize and self.chance(0.3):
            loop, element = "T.vectorized", "tx * 4 + i"
        if loop == "T.unroll" and self.chance(0.4):
            body = f"e = T.meta_var(i * {THREADS} + tx)\n{under(f'if e < {SIZE}:', body)}"
            return under("for i in T.unroll(5):", body)
        return under(f"for i in {loop}(4):", f"e = T.meta_var({element})\n{body}")

    def tile(self, row):
        """Copy a tile in and out, with derived values in any of the places where they can be."""
        tile, outer, inner = self.shared(), self.values(), self.values()
        source_row = self.pick(
            [
                lambda: "k + e // 128",
                lambda: outer.small(self.pick(["k", "n + k", "tx", "Ids[k]"])),
                lambda: inner.small(self.pick(["e // 16", "e", "Ids[e // 16] % 16", "i"])),
                lambda: inner.small(self.pick(["e // 16 + k", "i"])),
            ]
        )()
        value, at = f"A[{source_row}, e % 128]", f"{tile}[e]"
        if self.dtype == "float32" and self.chance(0.2):
            value = inner.fraction(value)
        elif self.chance(0.15):
            value = inner.define(value)
        body, filler = [*inner.lines, f"{at} = {value}"], f"T.{self.dtype}({self.pick([0, 3])})"
        if self.chance(0.5):
            mask = self.values()
            wanted = mask.condition(self.pick(["e // 8", "e // 8 + k", "tx", "Ids[e // 8] % 32"]))
            arms = [under(f"if {wanted}:", "\n".join(body)), under("else:", f"{at} = {filler}")]
            selected = [*inner.lines, f"{at} = T.if_then_else({wanted}, {value}, {filler})"]
            body = [*mask.lines, *self.pick([arms, selected])]
        fill = self.sweep("\n".join(body), may_vectorize=len(body) == 1)
        return "\n".join([*outer.lines, fill, SYNC, self.read(tile, row)])

    def read(self, tile, row):
        values = self.values()
        index = self.pick([f"{SIZE - 1} - e", "e % 8 * 32 + e // 8", "e", ""])
        index = index or f"{values.small('e')} * 8 + e % 8"
        value = f"{tile}[{index}]"
        if self.chance(0.4):
            value = f"T.if_then_else({values.condition('e // 8')}, {value}, T.{self.dtype}(0))"
        return self.sweep("\n".join([*values.lines, f"X[{row}, k, e] = {value}"]))

    def offset(self, row):
        """Copy vectors from an offset whose alignment stock TVM cannot see."""
        tile, values = self.shared(), self.values()
        start = values.define(self.pick(["Ids[k] % 8 * 4", "Ids[0] * 4", "k * 8", "Ids[k]"]))
        fill = under(
            "for i in T.vectorized(4):", f"{tile}[tx * 4 + i] = A[k, {start} + tx * 4 + i]"
        )
        return "\n".join([*values.lines, fill, SYNC, self.read(tile, row)])

    def ragged(self, row):
        """Use only a thread's own element, under a guard that folds once its loop is unrolled."""
        tile, element = self.shared(2 * THREADS), f"i * {THREADS} + tx"
        fill = under(f"if {element} < {THREADS}:", f"{tile}[{element}] = A[k + j, tx]")
        body = f"{under('for i in T.unroll(2):', fill)}\nX[{row}, k, j * 64 + tx] = {tile}[tx]"
        headers = "for j in range(tx // 32 + 1):", "for j in range(2):", "if tx < n * 10:"
        header = self.pick(headers)
        return under(header, body if "for" in header else f"j = T.meta_var(0)\n{body}")

    def counted(self, row):
        """Add to a shared buffer through a bound pointer, and then read it."""
        counts, pointer = self.shared(SIZE, "int32"), f"p{next(self.numbers)}"
        lines = [self.sweep(f"{counts}[e] = Ids[e % 64]"), SYNC]
        lines += [f"{pointer} = T.bind(T.address_of({counts}[tx]))"]
        lines += [f"T.cuda.atomic_add({pointer}, 1)", SYNC]
        values = self.values()
        value = f'T.Cast("{self.dtype}", {counts}[{THREADS - 1} - tx])'
        masked = f"T.if_then_else({values.condition('tx')}, {value}, T.{self.dtype}(0))"
        return "\n".join([*lines, *values.lines, f"X[{row}, k, tx] = {masked}"])

    def primitive(self, row):
        """Fill a tile with one of TIRx's tile primitives, which binds pointers."""
        tile = self.shared()
        return "\n".join([f"Tx.cta.copy({tile}, A[k, 0:{SIZE}])", SYNC, self.read(tile, row)])


def _pipelines_a_wait(kernel):
    """Return whether a loop both steps through the stages of a ring and holds a ``while``."""
    for loop in tree.find_all(kernel, tvm.tirx.For):
        stores = (stmt for stmt in tree.parts(loop.body) if isinstance(stmt, tvm.tirx.BufferStore))
        # A constant is stored only by the prologue of a loop further in.
        steps = (store for store in stores if not isinstance(store.value, tvm.tirx.IntImm))
        has_stages = any(store.buffer.name == "last_stage" for store in steps)
        if has_stages and tree.find_all(loop, tvm.tirx.While):
            return True
    return False


class ValueTrial:
    made = frozenset()

    def __init__(self, seed, target="sm_80"):
        generator, rng = Generator(seed), np.random.default_rng(seed)
        self.target, self.script = target, generator.script()
        # TIRx leaves the barriers to its author, and those of a wait order global memory too.
        if "s_tir=True" in self.script and not generator.has_wait:
            self.script = mostly_without_barriers(self.script, seed)
        self.func = tvm.script.from_source(self.script, {"T": T, "Tx": T.tile})
        self.has_wait = generator.has_wait
        # TVM accepts a tensor at any address. A tile primitive demands an aligned one.
        self.address = 256 if "Tx." in self.script or generator.chance(0.5) else 260
        self.arguments = [
            (rng.integers(1, 1000, (ROWS, COLUMNS)) / 10).astype(generator.dtype),
            rng.integers(0, 64, 64, np.int32),
            np.zeros((2, TRIPS, SIZE), generator.dtype),
            np.ones(TRIPS, np.int32),
            TRIPS,
        ]

    def _is_split_load(self, finding):
        """Return whether a finding is a misaligned load of an ordinary vector.

        ``check`` cannot tell which of those TVM's code generator will split into single elements.
        """
        is_misaligned = finding.kind == "misaligned" and finding.buffers == ("A",)
        return is_misaligned and not self._is_new(finding)

    def _is_new(self, finding):
        """Return whether an async copy demands an alignment that stock TVM's source does not."""
        if not any("cp_async" in statement for statement in finding.statements):
            return False
        try:
            stock = source(self.func, {}, self.target)
        except tvm.error.InternalError:  # as for a static buffer that TVM trims to a symbolic size
            return False
        return not re.search(r"\*\(\w+[24]\*\)\(A_ptr", stock)

    def fault(self, **options):
        with mock.patch.object(arguments, "ADDRESS", self.address):
            if fault := fault_against_tvm(self, options, self._is_split_load):
                return fault
        self.made = {n.option for each in self.outcomes for n in each.version.notes if n.made}
        # One block cannot show a stale prefetch of another's data, so look for the prefetch itself.
        if self.has_wait and any(_pipelines_a_wait(each.version.stmt) for each in self.outcomes):
            return "a prefetch passes a wait for another block"
        return ""

    def shrunk(self, **options):
        return self
