"""Rings of bulk loads whose length comes at launch, in the usual ways of writing them."""

from typing import NamedTuple

import numpy as np

from ..helpers.kit import under
from .statements import FENCE, LOAD, ROW_BYTES, ROWS, SYNC, THREADS, lines, shared

# The iterations for a K, and the K that gives so many iterations.
LENGTHS = {
    "K": lambda steps: steps,
    "(K // 64)": lambda steps: 64 * steps + 63 * (steps % 2),
    "((K + 63) // 64)": lambda steps: 64 * steps - 63 * (steps % 2),
    "(K - 1)": lambda steps: steps + 1,
}
FORMS = "producer first", "consumers first", "prologue", "skewed", "tail"
COUNTERS = "index", "stepped", "stepped with a branch", "count", "unsigned count", "phase bits"
TILINGS = "one tile", "epilogue in each tile", "loop in each role", "while"
# The lengths at which the last iteration's wait is left out. Some are too long ever to be run.
SKIPS = {
    "never": lambda steps: False,
    "{n} > 0": lambda steps: True,
    "{n} == 3": lambda steps: steps == 3,
    "{n} % 3 == 2": lambda steps: steps % 3 == 2,
    "{n} > 5": lambda steps: steps > 5,
    "{n} == 100": lambda steps: steps == 100,
    "{n} >= 1000": lambda steps: steps >= 1000,
}


class Shape(NamedTuple):
    """How a ring is written. With ``peeks``, each tile also reads what the last left in stage 0."""

    stages: int = 2
    form: str = FORMS[0]
    counter: str = COUNTERS[0]
    tiling: str = TILINGS[0]
    length: str = "K"
    skipped: str = "never"
    peeks: bool = False

    @classmethod
    def random(cls, rng):
        tiling = rng.choice([TILINGS[0]] * 2 + [*TILINGS])
        return cls(
            rng.choice([1, 2, 2, 3, 3, 4]),
            rng.choice(FORMS),
            rng.choice([COUNTERS[0], *COUNTERS]),
            tiling,
            rng.choice([*LENGTHS]),
            rng.choice(["never"] * 8 + [*SKIPS][1:]),
            peeks=tiling == TILINGS[1] and rng.random() < 0.3,
        )


class Position:
    """The stage and the phase of the producer or the consumers, and the code that keeps them."""

    def __init__(self, role, shape):
        self.shape, stages = shape, shape.stages
        self.count, self.stage, self.phase = (f"{role}_{x}" for x in ("count", "stage", "phase"))
        count, stage, phase = self.count, self.stage, self.phase
        self.declarations = [f"{name}: T.int32 = 0" for name in (stage, phase)]
        following = f"{stage} = ({stage} + 1) % {stages}"
        if shape.counter == "index":
            self.declarations, self.step = [], ""
        elif shape.counter == "stepped":
            self.step = lines(following, f"{phase} = T.Select({stage} == 0, 1 - {phase}, {phase})")
        elif shape.counter == "stepped with a branch":
            wrap = under(
                f"if {stage} == {stages}:", lines(f"{stage} = 0", f"{phase} = {phase} ^ 1")
            )
            self.step = lines(f"{stage} = {stage} + 1", wrap)
        elif shape.counter == "phase bits":
            self.step = lines(f"{phase} = {phase} ^ (1 << {stage})", following)
        else:
            dtype = "uint32" if shape.counter == "unsigned count" else "int32"
            self.declarations = [f"{count}: T.{dtype} = T.{dtype}(0)"]
            self.step = f"{count} = {count} + T.{dtype}(1)"

    def at(self, k):
        """Return the stage and the parity in iteration ``k`` of the present tile."""
        shape, count = self.shape, self.count
        if shape.counter == "phase bits":
            return self.stage, f"({self.phase} >> {self.stage} & 1)"
        if shape.counter.startswith("stepped"):
            return self.stage, self.phase
        if shape.counter == "index":
            count = f"({k})" if shape.tiling == "one tile" else f"(tile * {shape.length} + {k})"
        stages = f"T.uint32({shape.stages})" if shape.counter == "unsigned count" else shape.stages
        return f'T.Cast("int32", {count} % {stages})', f'(T.Cast("int32", {count} // {stages}) % 2)'


class Ring:
    """Its ``steps`` add up rows of A into row ``number`` of X, in all warps but the first."""

    def __init__(self, shape, number, data):
        self.shape, self.number, self.data, self.n = shape, number, data, shape.length
        self.producer, self.consumer = Position("producer", shape), Position("consumer", shape)
        self.is_specialised, self.has_tiles = "first" in shape.form, shape.tiling != "one tile"
        self.declarations = [
            shared("ring", shape.stages * THREADS),
            shared("staged", THREADS),
            *(shared(name, shape.stages, "uint64") for name in ("full", "empty")),
            "total: T.float32 = T.float32(0)",
            *self.producer.declarations,
            *self.consumer.declarations,
        ]
        inits = (
            f"T.ptx.mbarrier.init.shared.b64({name}.ptr_to([tx]), T.uint32({count}))"
            for name, count in (("full", 1), ("empty", THREADS - 32))
        )
        setup = lines(under(f"if tx < {shape.stages}:", lines(*inits)), FENCE, SYNC)
        epilogue = lines(
            SYNC, "staged[flip] = total", SYNC, f"X[{number}, tx] = staged[{THREADS - 1} - tx]"
        )
        if shape.tiling == "epilogue in each tile":
            peek = f"if tile > 0 and tx >= 32 and {self.n} >= {shape.stages}:"
            before = [under(peek, "total = total + ring[flip]"), SYNC] if shape.peeks else []
            self.steps = [setup, self.over_tiles(lines(*before, self.main(), epilogue, SYNC))]
        else:
            is_in_roles = self.is_specialised or not self.has_tiles
            self.steps = [setup, self.main() if is_in_roles else self.over_tiles(self.main())]
            self.steps.append(epilogue)

    def over_tiles(self, body):
        if self.shape.tiling != "while":
            return under("for tile in range(tiles):", body)
        loop = under("while tile < tiles:", lines(body, "tile = tile + 1"))
        return lines("tile: T.int32 = 0", loop)

    def main(self):
        """Return the loads and the reads of a tile, or of all tiles if each role has that loop."""
        n, stages, form = self.n, self.shape.stages, self.shape.form
        if self.is_specialised:
            roles = {"if tx == 0:": self.produce("k"), "if tx >= 32:": self.consume("k")}
            arms = []
            for test, body in roles.items():
                loop = under(f"for k in range({n}):", body)
                has_loop = self.shape.tiling in ("loop in each role", "while")
                arms.append(under(test, self.over_tiles(loop) if has_loop else loop))
            return lines(*(arms if form == "producer first" else arms[::-1]))

        def load(k, condition=None):
            return under(f"if tx == 0{f' and {condition}' if condition else ''}:", self.produce(k))

        def read(k):
            return lines(under("if tx >= 32:", self.consume(k)), SYNC)

        if form == "skewed":
            late = under(f"if k >= {stages - 1}:", read(f"k - {stages - 1}"))
            return under(f"for k in range({n} + {stages - 1}):", lines(load("k", f"k < {n}"), late))
        ahead = f"k + {stages}"
        if form == "prologue":
            body = lines(read("k"), load(ahead, f"{ahead} < {n}"))
            prologue = under(f"for k in T.unroll({stages}):", load("k", f"k < {n}"))
            return lines(prologue, under(f"for k in range({n}):", body))
        return lines(
            under(f"for k in range(T.min({n}, {stages})):", load("k")),
            under(f"for k in range({n} - {stages}):", lines(read("k"), load(ahead))),
            under(f"for k in range(T.max({n} - {stages}, 0), {n}):", read("k")),
        )

    def produce(self, k):
        stage, parity = self.producer.at(k)
        full, tile = f"full.ptr_to([{stage}])", "tile" if self.has_tiles else 0
        wait = f"T.cuda.mbarrier_wait(empty.ptr_to([{stage}]), {parity} ^ 1)"
        return lines(
            wait if self.is_specialised else "",
            f"T.ptx.mbarrier.arrive.expect_tx.shared.b64({full}, T.uint32({ROW_BYTES}))",
            f"{LOAD}(ring.ptr_to([{stage} * {THREADS}]), A.ptr_to([({tile} + {k}) % {ROWS}, 0]), "
            f"T.uint32({ROW_BYTES}), {full})",
            self.producer.step,
        )

    def consume(self, k):
        stage, parity = self.consumer.at(k)
        arrive = f"T.ptx.mbarrier.arrive.shared.b64(empty.ptr_to([{stage}]), T.uint32(1))"
        body = lines(
            f"T.cuda.mbarrier_wait(full.ptr_to([{stage}]), {parity})",
            f"total = total + ring[{stage} * {THREADS} + flip]",
            arrive if self.is_specialised else "",
        )
        if self.shape.skipped != "never":
            is_last = f"{k} == {self.n} - 1{' and tile == tiles - 1' if self.has_tiles else ''}"
            body = under(f"if not ({is_last} and {self.shape.skipped.format(n=self.n)}):", body)
        return lines(body, self.consumer.step)

    def launches(self):
        """Yield K and the tiles, for lengths from -1 to past two periods of two laps each."""
        for steps in range(-1, 4 * self.shape.stages + 2):
            yield LENGTHS[self.n](steps), (2, 3, 2, 1, 0)[steps % 5] if self.has_tiles else 1

    def expected(self, k, tiles):
        """Return the row of X that a launch gives."""
        steps, stages = eval(self.n, {"K": k}), self.shape.stages
        rows, in_stage_0 = [], None
        for tile in range(tiles):
            if self.shape.peeks and tile > 0 and steps >= stages:
                rows.append(in_stage_0)
            for step in range(steps):
                rows.append((tile + step) % ROWS)
                if (tile * steps + step) % stages == 0:
                    in_stage_0 = rows[-1]
        if tiles > 0 and steps > 0 and SKIPS[self.shape.skipped](steps):
            rows.pop()
        total = self.data[rows, ::-1].sum(0)
        return np.where(np.arange(THREADS) >= 32, total, 0)
