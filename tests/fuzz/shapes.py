"""Kernels of the shapes that the restructurings and ``fit`` change.

They have nests of loops, rows shorter than a sector, transposed or padded tiles, fragments, copies
that convert, and fills long before their use. Some differ by one thing that forbids the change.
"""

import math
import random
import re

import pytest

from ..helpers import breakages
from ..helpers.kit import under
from .loops import SYNC
from .tiles import TileTrial, function
from .verdicts import GLOBAL_SYNC


def _added(element):
    """Return the statement that mixes an element into the thread's checksum."""
    return f'acc[0] = (acc[0] * 3 + T.Cast("int32", {element})) % 10007'


class _Tile:
    """A tile of ``rows`` by ``columns``, of which iteration ``k`` fetches one."""

    def __init__(self, rng, number, threads, dtype):
        self.pick, self.chance = rng.choice, lambda share: rng.random() < share
        self.name, self.threads, self.dtype = f"tile{number}", threads, dtype
        self.rows, self.columns = self.pick([8, 16, 32]), self.pick([2, 4, 4, 8, 16])
        self.is_transposed, self.converts = self.chance(0.3), self.chance(0.3)
        self.held = self.pick(["float16", "float32", "int32"]) if self.converts else dtype
        self.height, self.width = self.rows, self.columns
        if self.is_transposed:
            self.height, self.width = self.columns, self.rows
        self.pitch = self.width + self.pick([0, 0, 1, 2, 4, 8])

    def at(self, row="r", column="c"):
        row, column = (column, row) if self.is_transposed else (row, column)
        return f"{self.name}[({row}) * {self.pitch} + {column}]"

    def sweep(self, body, vectorized=False):
        """Return loops in which the threads run a body for each element, in some order."""
        lanes = min(self.pick([1, 2, 4]), self.columns)
        size = self.rows * self.columns
        count = math.ceil(size / (lanes * self.threads))
        turn = self.pick([f"i * {self.threads} + t", f"t * {count} + i"])
        place = f"e // {self.columns}, e % {self.columns}"
        inner = f"e = T.meta_var(({turn}) * {lanes} + v)\nr, c = T.meta_var(({place}))\n{body}"
        loop = under(f"for v in {'T.vectorized' if vectorized else 'range'}({lanes}):", inner)
        if count * lanes * self.threads > size:
            loop = under(f"if {turn} < {size // lanes}:", loop)
        return under(f"for i in {self.pick(['range', 'T.unroll'])}({count}):", loop)

    def fill(self):
        row = self.pick(["r", "r", "r + p", "Ids[r]", "r + moving[0]"])
        step = self.pick([self.columns] * 3 + [16])
        column = f"k * {step} + {self.pick(['0', '0', '0', 'n', 'n * 4'])}"
        value = f"A[{row}, {column} + c]"
        if self.converts:
            packed = f'T.Cast("int32", A[{row}, {column} + c // {self.pick([1, 2])}])'
            scale = f'T.Cast("int32", A[r + 64, k * 2 + c // {max(1, self.columns // 2)}])'
            unpacked = self.pick([f"({packed} >> c % 2 * 2) & 7", f"{packed} % 8 * ({scale} % 4)"])
            value = f'T.Cast("{self.held}", {unpacked})'
        mask = self.pick(["", "", "", "r < n * 3", "c + k < 5", "Ids[r] > 30"])
        if mask:
            value = f"T.if_then_else({mask}, {value}, T.{self.held}({self.pick([0, 0, 3])}))"
        is_simple = not mask.startswith("c") and "Ids" not in value
        return self.sweep(f"{self.at()} = {value}", is_simple and self.chance(0.5))

    def read(self):
        # An index that runs on from row to row must keep the tile from being read as rows.
        runs_on = self.pitch == self.width and self.chance(0.1)
        element = f"{self.name}[(e * 3) % {self.rows * self.columns}]" if runs_on else self.at()
        return self.sweep(_added(element))

    def declaration(self):
        size = self.height * self.pitch
        return f'{self.name} = T.alloc_buffer(({size},), "{self.held}", scope="shared")'


class _Operand(_Tile):
    """A tile of halves that is read as wmma's fragments, and multiplied by ones."""

    def __init__(self, rng, number, threads, dtype):
        super().__init__(rng, number, threads, dtype)
        self.rows, self.columns, self.held = 16, self.pick([16, 32]), "float16"
        self.converts, self.is_transposed = True, self.chance(0.7)
        self.height, self.width = (self.columns, 16) if self.is_transposed else (16, self.columns)
        self.pitch = self.width + self.pick([0, 8, 16])
        self.converts = dtype != "float16" or self.chance(0.2)

    def read(self):
        def pointer(name, dtype, offset, mask):
            kind = f'T.type_annotation("{dtype}")'
            return f"T.tvm_access_ptr({kind}, {name}.data, {offset}, 256, {mask})"

        def load(fragment, name, offset, pitch, layout):
            source = pointer(name, "float16", offset, 1)
            operands = f'{fragment}.data, 16, 16, 16, 0, {source}, {pitch}, "{layout}"'
            return f"T.tvm_load_matrix_sync({operands})"

        layout = "col_major" if self.is_transposed else "row_major"
        offset = f"j * {16 * self.pitch if self.is_transposed else 16}"
        product = "T.tvm_mma_sync(sums.data, 0, left.data, 0, right.data, 0, sums.data, 0)"
        steps = [load("right", self.name, offset, self.pitch, layout), product]
        if self.chance(0.15):  # the same fragment from another buffer, so its layout must stay
            steps += [load("right", "weights", 0, 16, layout), product]
        result = pointer("products", "float32", 0, 2)
        return "\n".join([
            "T.tvm_fill_fragment(sums.data, 16, 16, 16, 0, T.float32(0))",
            load("left", "weights", 0, 16, "row_major"),
            under(f"for j in range({self.columns // 16}):", "\n".join(steps)),
            f'T.tvm_store_matrix_sync(sums.data, 16, 16, 16, 0, {result}, 16, "row_major")',
            SYNC,
            under("for j in range(8):", _added("products[j * 32 + t]")),
        ])  # fmt: skip

    def declaration(self):
        return "\n".join([
            super().declaration(),
            'weights = T.alloc_buffer((256,), "float16", scope="shared")',
            'products = T.alloc_buffer((256,), "float32", scope="shared")',
            'left = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_a")',
            'right = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_b")',
            'sums = T.alloc_buffer((16, 16), "float32", scope="wmma.accumulator")',
            under("for j in range(8):", 'weights[j * 32 + t] = T.Cast("float16", (j * 5 + t) % 3)'),
        ])  # fmt: skip


def _iteration(rng, tiles, threads):
    partner = f"scratch[{threads - 1} - t]"
    exchange = f"scratch[t] = acc[0]\n{SYNC}\n{_added(partner)}"
    others = [
        exchange,
        "moving[0] = (moving[0] + 1) % 8",
        f'A[t % 32, k * 4 + t // 32] = T.Cast("{tiles[0].dtype}", k)',
        "if k == n - 1:\n    break",
        "if k == n - 2:\n    continue",
    ]
    reads = [tile.read() for tile in tiles]
    if rng.random() < 0.3:
        position, other = rng.randrange(len(reads) + 1), rng.choice(others)
        sync = GLOBAL_SYNC if other.startswith("A[") else SYNC
        reads.insert(position, f"{sync}\n{other}\n{sync}")
    return "\n".join([SYNC, *(tile.fill() for tile in tiles), SYNC, *reads])


def _loops(rng, body):
    """Return one loop or a nest around a body, in which ``k`` counts the iterations."""
    if rng.random() < 0.6:
        count = rng.choice(["2", "3", "4", "4", "n"])
        return f"p = T.meta_var(0)\n{under(f'for k in range({count}):', body)}"
    outer, inner = rng.choice(["2", "2", "n - 1", "n - 4"]), rng.choice(["2", "2", "3", "n - 1"])
    between = rng.choice([
        "p = T.meta_var(y)", "p = T.bind(y * 2)", "p = T.bind(Ids[y] % 4)", "p = T.bind(moving[0])",
        "p = T.meta_var(y)\nacc[0] = acc[0] + y",
    ])  # fmt: skip
    loop = under(f"for x in range({inner}):", f"k = T.meta_var(y * 2 + x)\n{body}")
    return under(f"for y in range({outer}):", f"{between}\n{loop}")


def script(seed, has_fragments):
    rng = random.Random(seed)
    dtype = rng.choice(["float32", "float16", "float16", "int8"])
    if has_fragments and rng.random() < 0.15:
        down, across, tiles = 1, 32, [_Operand(rng, 0, 32, dtype)]
    else:
        down, across = rng.choice([(1, 64), (1, 64), (2, 32), (1, 32)])
        tiles = [_Tile(rng, i, down * across, dtype) for i in range(rng.choice([1, 1, 2]))]
    head = [
        f'scratch = T.alloc_buffer(({down * across},), "int32", scope="shared")',
        'moving = T.alloc_buffer((1,), "int32", scope="local")\nmoving[0] = 0',
        *(tile.declaration() for tile in tiles),
    ]
    work = _loops(rng, _iteration(rng, tiles, down * across))
    return function(down, across, dtype, [*head, work]), dtype


class ShapeTrial(TileTrial):
    """Keeps every restructuring that can be made, whatever the cost model thinks of it."""

    def write(self, seed):
        return script(seed, has_fragments=self.target.startswith("sm_"))

    def fault(self, **options):
        with pytest.MonkeyPatch.context() as patch:
            breakages.every_preparation_pays(patch)
            return super().fault(**options)

    def kind_of(self, note):
        kinds = "transposed|iterations at a time|converted|packed"
        return found[0] if (found := re.search(kinds, note.reason)) else note.option
