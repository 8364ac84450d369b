"""Kernels with a loop that fills tiles and then computes on them, for ``pipeline_stages``.

Most can be pipelined. The others differ by one thing that would make a pipeline wrong.
"""

import random

from ..helpers.kit import under
from .tiles import MAX_TILES, Tile, TileTrial, function
from .verdicts import GLOBAL_SYNC

SYNC = 'T.tvm_storage_sync("shared")'
FLAWS = "carried", "moving", "written", "updated", "read after", "left early", "read first"


class _Stage(Tile):
    """``left`` counts the iterations still to come, so a fetch too many reads before its source."""

    def __init__(self, rng, number, threads, dtype):
        super().__init__(rng, number, threads, dtype, 1)
        self.rows, self.columns = self.pick([4, 8, 12]), self.pick([8, 16, 32])
        self.size, self.held = self.rows * self.columns, dtype
        self.own = self.pick([1, 2, 4, 4]), True, self.pick([True, True, False])

    def sharing(self):
        return min(4, super().sharing()[0]), self.pick([True, False]), self.pick([True, False])

    def at(self, row="r", column="c"):
        return f"{self.name}[{row} * {self.columns} + {column}]"

    def fill(self, flaw=""):
        row = self.pick(["left * 12 + r", "left * 12 + r + p", "Ids[left * 12 + r]"])
        column = "c + " + self.pick(["0", "0", "k * 8", "n", "n * 8", "offset[0] // 8 * 8"])
        value, at = f"A[{row}, {column}]", self.at()
        filler = f"T.{self.held}({self.pick([0, 0, 3])})"
        wanted = self.pick(["r + k < 6", "r < n * 3", "Ids[r] > 30", "r < offset[0]", "n == 3"])
        if flaw == "carried":
            return self.sweep(
                f"if r + (k - first) * 2 < {self.rows}:\n    {at} = {value}", self.own
            )
        if flaw in ("moving", "written"):
            source = "A[r + offset[0], c]" if flaw == "moving" else "X[0, r, c]"
            return self.sweep(f"{at} = {source}", self.own)
        rotated = f"T.if_then_else(n == {self.pick([2, 3])}, {value} + {filler}, {value})"
        gathered = f"page = T.bind({row})\n    {at} = A[page, {column}]"
        forms = [
            *[f"{at} = {value}"] * 3,
            f"{at} = T.if_then_else({wanted}, {value}, {filler})",
            f"if {wanted}:\n    {at} = {rotated}\nelse:\n    {at} = {filler}",
            f"if {wanted}:\n    {gathered}\nelse:\n    {at} = {filler}",
            f"held = T.bind({value})\n{at} = held",
        ]
        wholes = [self.sweep(form, self.own) for form in forms]
        other = self.sweep(f"{at} = {filler}", self.pick([self.own, self.sharing()]))
        wholes.append(f"{under('if n > k:', wholes[0])}\n{under('else:', other)}")
        strided = f"r, c = T.meta_var((e // {self.columns}, e % {self.columns}))\n{at} = {value}"
        wholes.append(under(f"for e in range(t, {self.size}, {self.threads}):", strided))
        return self.pick([*wholes, self.through_a_local(value)])

    def through_a_local(self, value):
        lanes = self.own[0]
        local = f"{self.name}_held[i * {lanes} + v]"
        both = (f"{local} = {value}", f"{self.at()} = {local}")
        filled = self.sweep("{}", self.own)
        return "\n".join(filled.format(each) for each in both)

    def read(self):
        held = f'T.Cast("int32", {self.at()})'
        return self.sweep(f"acc[0] = (acc[0] * 3 + {held}) % 10007", self.sharing())

    def declarations(self):
        shared = f'T.alloc_buffer(({self.size},), "{self.held}", scope="shared")'
        local = (
            f'T.alloc_buffer(({-(-self.size // self.threads) + 4},), "{self.held}", scope="local")'
        )
        return f"{self.name} = {shared}\n{self.name}_held = {local}"


def _exchange(buffer, threads):
    """Other work, which needs barriers of its own."""
    return [f"{buffer}[t] = acc[0]", f"acc[0] = (acc[0] + {buffer}[{threads - 1} - t]) % 10007"]


def _iteration(rng, tiles, flaw):
    first, threads = tiles[0], tiles[0].threads
    queues = [[tile.fill(flaw * (tile is first)), tile.read()] for tile in tiles]
    if flaw == "updated":
        queues[0].insert(
            1, first.sweep(f"{first.at()} = {first.at()} * T.{first.held}(2)", first.own)
        )
    if flaw == "read first":
        queues[0].insert(0, under("if k > first:", first.read()))
    steps = [queue.pop(0) for queue in queues] if rng.random() < 0.7 else []
    queues += [_exchange("scratch", threads)] * (rng.random() < 0.3)
    while queues := [queue for queue in queues if queue]:
        steps += [SYNC] * (rng.random() < 0.2) + [rng.choice(queues).pop(0)]
    stored = first.sweep(f"X[0, r, c] = T.{first.held}(1) + {first.at()}", first.sharing())
    steps += {
        "moving": ["offset[0] = (offset[0] + 8) % 64"],
        "written": [GLOBAL_SYNC, stored, GLOBAL_SYNC],
        "left early": ["if k == n - 2:\n    break"],
    }.get(flaw, [])
    return "\n".join(steps + [SYNC] * (rng.random() < 0.4))


def script(seed):
    rng = random.Random(seed)
    down, across = rng.choice([(1, 32), (1, 64), (4, 32), (2, 48)])
    dtype, threads = rng.choice(["float32", "float32", "float16", "int8"]), down * across
    tiles = [_Stage(rng, i, threads, dtype) for i in range(rng.choice([1, 1, 2, MAX_TILES]))]
    flaw = rng.choice(FLAWS) if rng.random() < 0.2 else ""
    count = rng.choice(["2", "3", "5", "7", "n", "n + 2", "n - 2", "n - 3", "n - 5", "count[0]"])
    body = f"left = T.meta_var(first + {count} - 1 - k)\n{_iteration(rng, tiles, flaw)}"
    loop = rng.choice(["range"] * 4 + ["T.unroll"] * count.isdigit())
    work = [f"first = T.meta_var({rng.choice([0, 0, 0, 1])})"]
    work.append(under(f"for k in {loop}(first, first + {count}):", body))
    work += [tiles[0].read()] * (flaw == "read after" and count.isdigit())
    work += rng.choice([[], _exchange("result", threads), _exchange("scratch", threads)])
    tiled = under(f"for p in range({rng.choice(['2', 'n'])}):", "\n".join(work))
    head = [tile.declarations() for tile in tiles]
    for name in ("scratch", "result"):
        head.append(f'{name} = T.alloc_buffer(({threads},), "int32", scope="shared")')
    for name, value in (("count", "n + 1"), ("offset", "Ids[0] % 2 * 8")):
        head.append(f'{name} = T.alloc_buffer((1,), "int32", scope="local")\n{name}[0] = {value}')
    whole = rng.choice([[tiled], ["p = T.meta_var(0)", *work]])
    return function(down, across, dtype, [*head, *whole]), dtype


class LoopTrial(TileTrial):
    write = staticmethod(script)
