"""Kernels whose peak is a staged result, a widened tile or a ring with copies in flight.

Many have a flaw that forbids a remedy. All values are small integers, so every sum is exact.
"""

import random

import numpy as np
import tvm

from ..helpers.kit import under
from .tiles import TileTrial
from .verdicts import SYNC, mostly_without_barriers

THREADS, SIDE, OUT = 64, 64, 4096
MMA_ROW, MMA_COLUMN = "lane // 4 + e // 2 % 2 * 8", "e // 4 % 2 * 8 + lane % 4 * 2 + e % 2"
WIDENINGS = [
    ("float16", "float32"),
    ("float16", "float32"),
    ("int8", "int32"),
    ("uint8", "float32"),
    ("int16", "int32"),
]


class _Kernel:
    def __init__(self, rng, target):
        self.rng, self.pick, self.is_cuda = rng, rng.choice, target.startswith("sm_")
        self.kind = self.pick(["rows", "strided", "mma", *["wmma", "warp"] * self.is_cuda])
        self.down, self.across = self.pick([1, 2, 2, 3]), self.pick([1, 2])
        self.height, self.width = self.down * 32, self.across * 16
        self.pitch = self.width + self.pick([0, 0, 4, 8] + [1] * (self.kind != "wmma"))
        self.narrow, self.wide = self.pick(WIDENINGS[: 2 if target == "webgpu" else None])
        self.result, self.arrays = self.pick(["float32", "float16"]), []

    def rarely(self, chance=0.06):
        return self.rng.random() < chance

    def allocate(self, name, count, dtype, scope="shared"):
        self.arrays.append(f'{name} = T.alloc_buffer(({count},), "{dtype}", scope="{scope}")')

    def loop(self, variable, count, *body):
        kind = self.pick(["range", "range", "T.unroll"]) if count <= 16 else "range"
        return under(f"for {variable} in {kind}({count}):", "\n".join(body))

    def named(self, name, value, dtype="int32"):
        """Define a value in one of the three ways that TVMScript has."""
        form = self.pick(["{0} = T.meta_var({1})", "{0} = T.bind({1})", "{0}: T.{2} = {1}"])
        return form.format(name, value, dtype)

    def vector(self, lanes, body):
        return under(f"for v in {self.pick(['range', 'T.vectorized'])}({lanes}):", body)

    def widened_tile(self):
        lanes, rows = self.pick([1, 2, 4]), self.pick([1, 2, 4])
        count, wide = rows * THREADS * lanes, self.wide
        self.allocate("tile", count, wide)
        source = f"W[(k + i) % {SIDE}, (t * {lanes} + v) % {SIDE}]"
        if self.rarely(0.15):
            source = f'{source} + T.Cast("{self.narrow}", 3)'
        value = f'T.Cast("{wide}", {source})'
        if self.rarely(0.4):
            other = f'T.Cast("{wide}", {self.pick([0, 0, 0, 1, -2, 4099, "k", "A[0, t]"])})'
            choice = self.pick(["T.if_then_else", "T.Select"])
            value = f"{choice}(i + t < n * 9, {value}, {other})"
        if self.rarely():
            value = f'{value} * T.Cast("{wide}", 33)'
        fill = self.loop(
            "i", rows, self.vector(lanes, f"tile[(i * 64 + t) * {lanes} + v] = {value}")
        )
        if self.rarely():
            fill += f'\n{SYNC}\ntile[t] = tile[t] + T.Cast("{wide}", 2049)'
        read = f'T.Cast("int32", tile[({count - 1} - t * {self.pick([1, 3])} - j * 64) % {count}])'
        use = self.loop("j", rows * lanes, f"tally[0] = (tally[0] * 3 + {read}) % 1009")
        return under("for k in range(2):", "\n".join([SYNC, fill, SYNC, use]))

    def ring(self):
        rows, stages = self.pick([1, 2]), self.pick([2, 2, 3])
        self.allocate("ring", stages * rows * 512, "float16")

        def fill(trip):
            place = f"ring[({trip}) % {stages} * {rows * 512} + i * 512 + t * 8]"
            source = f"A[(({trip}) * 8 + i * 3 + t // 8) % {SIDE}, t % 8 * 8]"
            copy = "T.ptx.cp.async_.cg.shared.global_(T.address_of({}), T.address_of({}), 16)"
            return self.loop("i", rows, copy.format(place, source))

        commit, count = "T.ptx.cp.async_.commit_group()", self.pick(["n", "n + 1", "4", "n - 3"])
        ahead = fill(f"k + {stages - 1}")
        ahead = self.pick([ahead, under(f"if k + {stages - 1} < {count}:", ahead)])
        read = f'T.Cast("int32", ring[k % {stages} * {rows * 512} + {rows * 512 - 1} - t * 5])'
        body = [f"T.ptx.cp.async_.wait_group({stages - 2})", "T.cuda.cta_sync()", ahead, commit]
        body.append(f"tally[0] = (tally[0] * 3 + {read}) % 1009")
        first = [line for trip in range(stages - 1) for line in (fill(trip), commit)]
        start = ["T.ptx.cp.async_.wait_all()", "T.cuda.cta_sync()"]
        return "\n".join([*start, *first, under(f"for k in range({count}):", "\n".join(body))])

    def accumulate(self):
        tiles, value = self.down * self.across, 'T.Cast("float32", (tally[0] + e * 7 + p) % 97)'
        if self.kind == "wmma":
            for name, scope in ("a", "matrix_a"), ("b", "matrix_b"):
                self.allocate(name, 256, "float16", f"wmma.{scope}")
            self.allocate("c", tiles * 256, "float32", "wmma.accumulator")
            tile = 'A.access_ptr("r", offset={}), 64, "{}"'
            load = f"T.tvm_load_matrix_sync({{}}.data, 16, 16, 16, 0, {tile})"
            return self.loop(
                "j",
                tiles,
                "T.tvm_fill_fragment(c.data, 16, 16, 16, j, 0.0)",
                load.format("a", "(w * 16 + j + p) * 64", "row_major"),
                load.format("b", "j * 128", "col_major"),
                "T.tvm_mma_sync(c.data, j, a.data, 0, b.data, 0, c.data, j)",
            )
        if self.kind == "warp":
            self.allocate("c", tiles * 256, "float32", "warp")
            clear = 'T.cuda.mma_fill_legacy(8, c.data, j * 256, dtype="float32")'
            values = under("for e in range(8):", f"c[j * 256 + lane * 8 + e] = {value} + j")
            return self.loop("j", tiles, clear, values)
        self.allocate("c", tiles * 8, "float32", "local")
        return self.loop("e", tiles * 8, f"c[e] = {value}")

    def fill(self):
        tiles, across, pitch = self.down * self.across, self.across, self.pitch
        i, j = self.pick(
            [(f"j // {across}", f"j % {across}"), (f"j % {self.down}", f"j // {self.down}")]
        )
        top = self.pick([f"w * {self.down * 16} + {i} * 16", f"{i} * 32 + w * 16"])
        corner = f'out.access_ptr("w", offset=({top}) * {pitch} + {j} * 16)'
        if self.kind == "wmma":
            store = (
                f'T.tvm_store_matrix_sync(c.data, 16, 16, 16, j, {corner}, {pitch}, "row_major")'
            )
            return self.loop("j", tiles, store)
        if self.kind == "warp":
            store = f"T.cuda.mma_store_legacy(16, 16, {corner}, c.data, j * 256, {pitch}"
            return self.loop("j", tiles, f'{store}, dtype="float32")')
        number = f"t * {tiles * 8} + j * 8 + e" if self.kind == "rows" else "(j * 8 + e) * 64 + t"
        row, column = f"({number}) // {self.width}", f"({number}) % {self.width}"
        if self.kind == "mma":
            row, column = f"{top} + {MMA_ROW}", f"{j} * 16 + {MMA_COLUMN}"
        place, value = f"out[row * {pitch} + {column}]", "c[j * 8 + e]"
        stores = [
            f"{place} = {value}",
            f'{place} = {value} + T.Cast("float32", A[1, {column}])',
            f"{self.named('scaled', f'{value} * 2.0', 'float32')}\n{place} = scaled",
            f"held[1] = {value} + 1.0\n{place} = held[1]",
            f"held[0] = {value}\nat: T.int32 = row * {pitch} + {column}\nout[at] = held[0]",
        ]
        flawed = [
            f"tally[0] = (tally[0] * 3 + e) % 1009\n{place} = {value} + tally[0] % 5",
            f"{value} = {value} + 1.0\n{place} = {value}",
            f'{place} = {value} + T.Cast("float32", C[({column}) * 64 + row % 64])',
            under("if p == 0 or row < 9:", f"{place} = {value}"),
        ]
        store = self.pick(flawed if self.rarely(0.2) else stores)
        return self.loop("j", tiles, self.loop("e", 8, self.named("row", row), store))

    def copy_out(self):
        lanes = self.pick([1, 2, 4] if self.pitch % 4 == 0 else [1])
        trips, width = self.height * self.width // THREADS // lanes, self.width
        turn = self.pick(["i", "i", "i", f"({trips - 1} - i)"]) if self.rarely(0.3) else "i"
        number = self.pick(
            [
                f"({turn} * 64 + t)",
                f"({turn} * 64 + 63 - t)",
                f"((w * {trips} + {turn}) * 32 + lane)",
            ]
        )
        row, column = f"{number} * {lanes} // {width}", f"{number} * {lanes} % {width} + v"
        read = f"out[row * {self.pitch} + {column}]"
        stride = self.pick([width, width, 40, "(n + 29)", "n"])
        if stride == "n":  # rows overlap, so each thread takes a part of its own
            place = f"C[t * 64 + (row * n + {column}) % 64]"
        else:
            place = f"C[row * {stride} + {column}]"
        before, bias = f'T.Cast("float32", {place})', f'T.Cast("float32", A[0, {column}])'
        value = self.pick([read, read, f"T.max({read} + {bias}, 0.0)", f"{read} - {before}"])
        if self.rarely():
            value += f" + out[{self.pick(['0', f'(row + 5) % {self.height} * {self.pitch}'])}]"
        store = f'{place} = T.Cast("{self.result}", {{}})'
        tally = f'tally[0] = (tally[0] * 3 + T.Cast("int32", {read})) % 1009'
        tested = bias if self.kind == "warp" else read  # ThreadSync aborts on a shared load there
        through_a_local = f"spare[v] = {value}", store.format("spare[v]")
        forms = [
            self.vector(lanes, store.format(value)),
            self.vector(lanes, store.format(value)),
            "\n".join(self.vector(lanes, each) for each in through_a_local),
            self.loop(
                "v", lanes, self.named("value", value, "float32"), store.format("value + value")
            ),
            self.loop("v", lanes, tally, store.format(value)),
            self.loop("v", lanes, under(f"if {tested} > 20.0:", store.format(value))),
            self.loop("v", lanes, f"held[1] = held[1] + {read}", store.format("held[1]")),
        ]
        body = self.pick(forms[:-1] if not self.rarely() else forms)
        if guard := self.pick(["", "", "row < n * 9", "row + p < 20", "Ids[row % 64] > 1"]):
            body = under(f"if {guard}:", body)
        return self.loop("i", trips, self.named("row", row), body)

    def epilogue(self):
        # With a warp's buffer, stock TVM is the only reference, so it must not reuse these bytes.
        scope = "shared.dyn" if self.kind == "warp" else "shared"
        self.allocate("out", self.height * self.pitch, "float32", scope)
        between = [
            "tally[0] = tally[0] + 1",
            "late = T.bind(tally[0] + p)",
            "Sums[64 + t] = tally[0]",
        ]
        middle = [self.pick(between)] * self.rarely(0.2)
        after = ["tally[0] = tally[0] + late"] * ("late" in "".join(middle))
        middle = self.pick([[*middle, SYNC], [SYNC, *middle]])
        return "\n".join([self.accumulate(), SYNC, self.fill(), *middle, self.copy_out(), *after])


def script(seed, target):
    kernel = _Kernel(rng := random.Random(seed), target)
    has_ring = target in ("sm_80", "sm_86", "sm_90") and rng.random() < 0.35
    parts = [kernel.widened_tile()] if rng.random() < 0.5 else []
    parts += [kernel.ring()] if has_ring else []
    parts += [kernel.epilogue()] if has_ring or not parts or rng.random() < 0.5 else []
    work = "\n".join([*parts, "T.cuda.cta_sync()" if kernel.is_cuda else SYNC])
    whole = [under(f"for p in range({rng.choice(['2', 'n - 1'])}):", work)]
    whole += [f"p = T.meta_var(0)\n{work}"] * 2
    whole.append(f"p = T.meta_var(0)\n{under('if n != 4:', work)}")
    for name, count, dtype in (
        ("tally", 1, "int32"),
        ("held", 2, "float32"),
        ("spare", 4, "float32"),
    ):
        kernel.allocate(name, count, dtype, "local")
    body = [
        'w = T.launch_thread("threadIdx.y", 2)',
        'lane = T.launch_thread("threadIdx.x", 32)',
        "t = T.meta_var(w * 32 + lane)",
        *kernel.arrays,
        "tally[0] = t\nheld[1] = 0.0",
        rng.choice(whole),
        "Sums[t] = tally[0]",
    ]
    parameters = [f'A: T.Buffer(({SIDE}, {SIDE}), "float16")']
    parameters += [f'W: T.Buffer(({SIDE}, {SIDE}), "{kernel.narrow}")']
    parameters += [f'{name}: T.Buffer((128,), "int32")' for name in ("Ids", "Sums")]
    parameters += [f'C: T.Buffer(({OUT},), "{kernel.result}")', "n: T.int32"]
    head = f"@T.prim_func(s_tir=True)\ndef main({', '.join(parameters)}):"
    return under(head, "\n".join(body)), kernel


class EpilogueTrial(TileTrial):
    def __init__(self, seed, target="sm_80"):
        (text, kernel), rng = script(seed, target), np.random.default_rng(seed)
        # TVM cannot lower a warp's buffer without StorageRewrite, so there stock must be right.
        # And only the author's barrier orders the threads' uses of a tensor.
        keeps_barriers = kernel.kind == "warp" or "* 64 + row % 64]" in text
        self.script = text if keeps_barriers else mostly_without_barriers(text, seed)
        self.target, self.func = target, tvm.script.from_source(self.script)
        self.arguments = [
            rng.integers(-2, 3, (SIDE, SIDE)).astype("float16"),
            rng.integers(0, 127, (SIDE, SIDE)).astype(kernel.narrow),
            rng.integers(0, 6, 128, np.int32),
            np.zeros(128, np.int32),
            rng.integers(0, 9, OUT).astype(kernel.result),
            3,
        ]
