"""Functions of several kernels that copy any type, through views, vectors and masks of any form.

The kernels of one function give their buffers the same names.
"""

import random

import ml_dtypes
import numpy as np
import tvm

from ..helpers.kit import under
from .tiles import TileTrial
from .verdicts import SYNC, mostly_without_barriers

DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
]
LENGTH, MAX_KERNELS, TRIPS, N = 16384, 3, 3, 3
CONDITIONS = [
    "{row} < n * 2",
    "{row} + k < 5 and n > 0",
    "{column} < n * 7 or {row} == 1",
    "not {column} // 8 == n - 1",
    "Flags[{row}]",
    "Flags[{row}] + Flags[{row} + 1]",
    "Flags[{row}] * Flags[k]",
    "Flags[{row}] != Flags[k]",
    "Flags[{row}] | Flags[k]",
    'T.Cast("bool", Small[{row}])',
    'T.Cast("bool", Small[{row}] * T.int8(64))',
    "Small[{row}] > T.int8(0)",
    "T.Select(n > 2, Flags[{row}], {row} > 2)",
    "T.likely({row} < n + 3)",
]
FLAG = "T.cuda.atomic_add(T.address_of(Ready[tx // 32]), {})"
WAIT, SIGNAL = under(f"while {FLAG.format(0)} == 0:", "T.evaluate(0)"), FLAG.format(1)


def constant(dtype, number):
    return f'T.Cast("{dtype}", {number})' if number or dtype == "bool" else f"T.{dtype}(0)"


def masked_store(form, destination, value, condition, fill):
    """Return a store of a value under a mask, in one of the ways to write that."""
    plain, other = f"{destination} = {value}", f"{destination} = {fill}"
    return {
        "none": plain,
        "call": f"{destination} = T.if_then_else({condition}, {value}, {fill})",
        "inverted": f"{destination} = T.if_then_else({condition}, {fill}, {value})",
        "select": f"{destination} = T.Select({condition}, {value}, {fill})",
        "nested": f"{destination} = T.if_then_else(n > 1, "
        f"T.if_then_else({condition}, {value}, {fill}), {fill})",
        "branch": f"{under(f'if {condition}:', plain)}\n{under('else:', other)}",
        "guard": f"{other}\n{under(f'if {condition}:', plain)}",
    }[form]


MASKS = "none", "call", "inverted", "select", "nested", "branch", "guard"


class Kernel:
    """One kernel. Each thread takes ``rows`` vectors of ``lanes``, which lie ``step`` apart."""

    def __init__(self, rng, number, dtype, has_handovers):
        self.pick, self.number, self.dtype = rng.choice, number, dtype
        self.threads, self.rows = self.pick([32, 64, 64, 96]), self.pick([1, 2, 4, 5, 8])
        self.lanes = self.pick([1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8])
        self.step = self.pick([self.lanes, 1 << (self.lanes - 1).bit_length()])
        self.width = self.threads * self.step
        self.pitch, self.start = self.width + self.pick([0, 0, 8, 2]), self.pick([0, 0, 0, 16])
        self.view = self.pick(["none", "none", "rows", "columns", "elements", "address"])
        self.handover = self.pick(["", "", "", "wait", "signal"]) if has_handovers else ""
        self.is_parted = self.pick([True, False])

    def declarations(self):
        kind, rows, pitch = f'"{self.dtype}", scope="shared"', self.rows, self.pitch
        views = {
            "none": "",
            "rows": f"({rows}, {self.width}), {kind}, data=tile.data, strides=({pitch}, 1)",
            "columns": f"({self.width}, {rows}), {kind}, data=tile.data, strides=(1, {pitch})",
            "elements": f"({rows}, {pitch}), {kind}, data=tile.data, elem_offset={self.start}",
            "address": f"({rows}, {pitch}), {kind}, data=T.address_of(tile[{self.start}])",
        }
        self.start *= self.view in ("elements", "address")
        source = self.pick(
            [
                "data=A.data",
                "data=A.data, elem_offset=8",
                f"data=A.data, strides=({self.width + 16}, 1)",
                "data=T.address_of(A[64])",
            ]
        )
        return [
            f"tile = T.alloc_buffer(({self.start + rows * pitch},), {kind})",
            *[f"view = T.decl_buffer({views[self.view]})"] * (self.view != "none"),
            f'source = T.decl_buffer(({rows + TRIPS + 1}, {self.width}), "{self.dtype}", {source})',
        ]

    def element(self, row, column):
        if self.view == "none":
            return f"tile[{row} * {self.pitch} + {column}]"
        return f"view[{column}, {row}]" if self.view == "columns" else f"view[{row}, {column}]"

    def fill(self):
        order = self.pick([f"i * {self.threads} + tx", f"tx * {self.rows} + i"])
        names = (
            f"row, first = T.meta_var((({order}) // {self.threads}, ({order}) % {self.threads}))"
        )
        column = f"first * {self.step} + v"
        value = f"source[row + k, {column}{self.pick(['', '', '', ' + n * 4', ' + 1'])}]"
        condition = self.pick(CONDITIONS).format(row="row", column=f"({column})")
        fill, form = constant(self.dtype, self.pick([0, 0, 1])), self.pick(("none", *MASKS))
        store = masked_store(form, self.element("row", column), value, condition, fill)
        inner = under(
            f"for v in {self.pick(['T.vectorized'] * 2 + ['range'])}({self.lanes}):", store
        )
        extent = self.pick(
            [f"range({self.rows})", f"T.unroll({self.rows})", f"range(n + {self.rows - N})"]
        )
        return under(f"for i in {extent}:", f"{names}\n{inner}")

    def drain(self):
        thread = self.pick(["tx", f"({self.threads - 1} - tx)"])
        held = f"tile[{self.start} + i * {self.pitch} + {thread} * {self.step} + v]"
        place = self.pick([f"(tx * {self.rows} + i)", f"(i * {self.threads} + tx)"])
        store = f"X[{self.number}, k, {place} * {self.lanes} + v] = {held}"
        return under(f"for i, v in T.grid({self.rows}, {self.lanes}):", store)

    def script(self):
        declarations, parting = self.declarations(), [SYNC] * self.is_parted
        before = [WAIT, *parting] * (self.handover == "wait")
        after = [*parting, SIGNAL] * (self.handover == "signal")
        steps = "\n".join([*before, self.fill(), *after, SYNC, self.drain(), SYNC])
        loop = under(f"for k in range({self.pick(['1', str(TRIPS), 'n'])}):", steps)
        launch = f'with T.launch_thread("threadIdx.x", {self.threads}) as tx:'
        return under(launch, "\n".join([*declarations, loop]))


class CopyTrial(TileTrial):
    def __init__(self, seed, target="sm_80"):
        rng, data, self.target = random.Random(seed), np.random.default_rng(seed), target
        dtype = rng.choice(DTYPES + ["float16", "float32"] * 3)
        count = rng.choice([1, 1, 2, MAX_KERNELS])
        self.kernels = [Kernel(rng, i, dtype, target.startswith("sm")) for i in range(count)]
        shape = MAX_KERNELS, TRIPS, 8 * 96 * 8
        parameters = [
            f'A: T.Buffer(({LENGTH},), "{dtype}")',
            f'X: T.Buffer({shape}, "{dtype}")',
            'Flags: T.Buffer((16,), "bool")',
            'Small: T.Buffer((16,), "int8")',
            'Ready: T.Buffer((4,), "int32")',
        ]
        head = f"@T.prim_func(s_tir=True)\ndef main({', '.join(parameters)}, n: T.int32):"
        texts = (
            each.script() if each.handover else mostly_without_barriers(each.script(), seed)
            for each in self.kernels
        )
        self.script = under(head, "\n".join(texts))
        self.func, element = tvm.script.from_source(self.script), getattr(ml_dtypes, dtype, dtype)
        self.arguments = [
            data.integers(0, 2 if dtype == "bool" else 100, LENGTH).astype(element),
            np.zeros(shape, element),
            data.integers(0, 2, 16).astype(bool),
            data.integers(-1, 5, 16, np.int8),
            np.ones(4, np.int32),
            N,
        ]

    def fault(self, **options):
        """Look at the notes too, as ``check`` finds no race in global memory."""
        if fault := super().fault(**options):
            return fault
        for kernel, outcome in zip(self.kernels, self.outcomes[-len(self.kernels) :], strict=True):
            notes = outcome.version.notes
            moves = [note for note in notes if note.made and "remapped" in note.reason]
            if kernel.handover and not kernel.is_parted and self._include_the_fill(moves):
                return "a copy moved to other warps, across a handover"
        return ""

    def _include_the_fill(self, notes):
        # A kernel has two copies. TVM's legalisation of fp8 and bf16 may lose their lines.
        numbers = (int(note.location.rpartition(":")[2]) for note in notes if note.location)
        lines = (self.script.splitlines()[number - 1].lstrip() for number in numbers)
        return len(notes) > 1 or any(not line.startswith("X[") for line in lines)
