"""TIRx kernels with bulk copies, mbarriers and wgmma, with and without their waits.

Each task has buffers of its own and is right by itself. Their steps are interleaved.
"""

import random
import warnings
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import numpy as np
import tvm

from tvm_smem_merge import check
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.passes.module import collecting

from ..helpers.kit import config, under
from .rings import Ring, Shape
from .statements import FENCE, LOAD, ROW_BYTES, ROWS, STORE, SYNC, THREADS, WGMMA, lines, shared

MAX_TASKS, PARAMETER = 4, 3


class Task:
    """Its ``steps`` leave ``expected`` in row ``number`` of X."""

    def __init__(self, rng, number, data):
        self.pick, self.number, self.data = rng.choice, number, data
        self.tile, self.bar, self.out = f"t{number}", f"bar{number}", f"X[{number}, tx]"
        self.row, self.leader = rng.randrange(ROWS // 2), f"if tx == {self.pick([0, 0, 32, 77])}:"
        self.declarations, self.expected = [], np.zeros(THREADS, "float32")
        kinds = self.plain, self.plain, self.load, self.load, self.ring, self.store, self.wgmma
        self.steps = [*self.pick([*kinds, self.specialised, self.epilogue])()]

    def plain(self):
        # An odd size puts what follows it off any alignment that is not asked for.
        self.declarations = [shared(self.tile, THREADS + self.pick([0, 1, 131]))]
        yield lines(f"{self.tile}[tx] = A[{self.row}, tx]", SYNC)
        yield f"{self.out} = {self.tile}[flip]"
        self.expected = self.data[self.row, ::-1]

    def initialised(self, stages, *counts):
        self.declarations = [shared(self.tile, stages * THREADS)]
        self.declarations.append(shared(self.bar, stages * len(counts), "uint64"))
        inits = (
            f"T.ptx.mbarrier.init.shared.b64({self.mbarrier(i)}, T.uint32({counts[i // stages]}))"
            for i in range(stages * len(counts))
        )
        return lines(under(self.leader, lines(*inits)), FENCE, SYNC)

    def mbarrier(self, index):
        return f"{self.bar}.ptr_to([{index}])"

    def fetch(self, stage, row):
        parts, bar = self.pick([1, 1, 2]), self.mbarrier(stage)
        copies = [
            f"{LOAD}({self.tile}.ptr_to([({stage}) * {THREADS} + {at}]), A.ptr_to([{row}, {at}]), "
            f"T.uint32({ROW_BYTES // parts}), {bar})"
            for at in range(0, THREADS, THREADS // parts)
        ]
        expect = f"T.ptx.mbarrier.arrive.expect_tx.shared.b64({bar}, T.uint32({ROW_BYTES}))"
        return lines(*self.pick([[expect, *copies], [*copies, expect]]))

    def wait(self, index, parity):
        return f"T.cuda.mbarrier_wait({self.mbarrier(index)}, {parity})"

    def load(self):
        yield self.initialised(1, 1)
        if self.pick([True, False, False]):  # this returns at once, and so covers nothing
            yield lines(self.wait(0, 1), SYNC)
        yield under(self.leader, self.fetch(0, self.row))
        wait = self.wait(0, 0)
        if self.pick([True, False, False]):
            yield self.pick([under("if n > 5:", wait), SYNC, wait, under("if tx == 5:", wait)])
            return
        read = f"{self.out} = {self.tile}[flip]"
        self.expected = self.data[self.row, ::-1]
        yield from self.pick(
            [
                [wait, read],
                [lines(under("if tx == 5:", wait), SYNC), read],
                [under("if n < 5:", lines(wait, read))],
                [
                    under(
                        "if tx == 5:", lines(wait, under(f"for i in range({THREADS}):", self.copy))
                    )
                ],
            ]
        )
        if self.pick([True, False]):
            yield lines(
                SYNC, under(self.leader, f"T.ptx.mbarrier.inval.shared.b64({self.mbarrier(0)})")
            )

    @property
    def copy(self):
        return f"X[{self.number}, i] = {self.tile}[{THREADS - 1} - i]"

    def consume(self, stages, trips):
        self.expected = self.data[self.row : self.row + trips, ::-1].sum(0)
        add = f"{self.out} = {self.out} + {self.tile}[k % {stages} * {THREADS} + flip]"
        return lines(self.wait(f"k % {stages}", f"k // {stages} % 2"), add)

    def ring(self):
        """Yield a ring that may fetch past its last iteration, or have its length from n."""
        stages, trips = self.pick([1, 2, 3]), self.pick([3, 4, 5])
        count = "n" if trips == PARAMETER else trips
        yield self.initialised(stages, 1)
        prologue = (self.fetch(stage, self.row + stage) for stage in range(stages))
        yield under(self.leader, lines(*prologue))
        refill = self.fetch(f"k % {stages}", f"{self.row + stages} + k")
        refill = under(f"if k + {stages} < {count} + {self.pick([0, 0, 1])}:", refill)
        body = lines(self.consume(stages, trips), SYNC, under(self.leader, refill))
        yield under(f"for k in range({count}):", body)

    def specialised(self):
        """One warp fetches, and waits for the others to empty each stage."""
        stages, trips = self.pick([1, 2]), self.pick([2, 3, 5])
        yield self.initialised(stages, 1, THREADS - 32)
        empty, loop = f"{stages} + k % {stages}", f"for k in range({trips}):"
        fetch = self.fetch(f"k % {stages}", f"{self.row} + k")
        producer = under(loop, lines(self.wait(empty, f"(k // {stages} + 1) % 2"), fetch))
        arrive = f"T.ptx.mbarrier.arrive.shared.b64({self.mbarrier(empty)}, T.uint32(1))"
        consumers = under(loop, lines(self.consume(stages, trips), arrive))
        self.expected[:32] = 0
        arms = []
        # For the arms' own buffers to share bytes, a barrier would have to go between them.
        for test, body in (("tx == 0", producer), ("tx >= 32", consumers)):
            self.declarations.append(shared(own := f"own{self.number}{len(arms)}", THREADS))
            detour = f"{own}[tx] = {self.out}", f"{self.out} = {own}[tx]"
            arms.append(under(f"if {test}:", lines(body, *detour)))
        yield lines(*self.pick([arms, arms[::-1]]))

    def store(self):
        self.declarations = [shared(self.tile, THREADS)]
        yield lines(f"{self.tile}[flip] = A[{self.row}, tx]", FENCE, SYNC)
        store = f"{STORE}(X.ptr_to([{self.number}, 0]), {self.tile}.data, T.uint32({ROW_BYTES}))"
        commit, wait = "T.ptx.cp.async_.bulk.commit_group()", "T.ptx.cp.async_.bulk.wait_group({})"
        yield under(self.leader, lines(store, *[commit] * self.pick([0, 1, 1, 1, 2])))
        waiter = self.pick([self.leader] * 3 + ["if tx == 1:", "if tx < 128:", "if n > 5:"])
        yield under(waiter, wait.format(self.pick([0, 0, 1])))
        self.expected = self.data[self.row, ::-1]

    def epilogue(self):
        """Each store is waited for only just before its buffer is written again."""
        other, wait = f"other{self.number}", "T.ptx.cp.async_.bulk.wait_group(0)"
        self.declarations = [shared(name, THREADS) for name in (self.tile, other)]
        store = f"{STORE}(X.ptr_to([{self.number}, 0]), {self.tile}.data, T.uint32({ROW_BYTES}))"
        body = lines(
            f"{other}[tx] = A[{self.row}, tx]",
            SYNC,
            f"value{self.number} = {other}[flip]",
            under(self.leader, self.pick([wait, under("if n < 5:", wait)])),
            SYNC,
            f"{self.tile}[tx] = value{self.number}",
            FENCE,
            SYNC,
            under(self.leader, lines(store, "T.ptx.cp.async_.bulk.commit_group()")),
        )
        yield under(f"for k in {self.pick(['range', 'T.unroll'])}(2):", body)
        yield under(self.leader, wait)
        self.expected = self.data[self.row, ::-1]

    def wgmma(self):
        """Both operands are read from one tile of equal values."""
        total, descriptor = f"total{self.number}", f"d{self.number}"
        self.declarations = [shared(self.tile, 1024, "float16"), f"{descriptor}: T.uint64"]
        self.declarations.append(f'{total} = T.alloc_buffer((4,), "float32", scope="local")')
        fill = f'{self.tile}[i * {THREADS} + tx] = T.Cast("float16", A[{self.row}, 0])'
        yield lines(under("for i in range(8):", fill), FENCE, SYNC)
        describe = "T.cuda.wgmma.encode_matrix_descriptor"
        yield f"{describe}(T.address_of({descriptor}), {self.tile}.data, 8, 16, 0)"
        registers = ", ".join(f"{total}[{i}]" for i in range(4))
        yield lines(
            "T.ptx.wgmma.fence.sync.aligned()",
            f"{WGMMA}({registers}, {descriptor}, {descriptor}, False, 1, 1, 0, 0)",
            "T.ptx.wgmma.commit_group.sync.aligned()",
        )
        in_flight = self.pick([0, 0, 1])
        yield f"T.ptx.wgmma.wait_group.sync.aligned({in_flight})"
        if not in_flight:
            yield f"{self.out} = {total}[0]"
            self.expected[:] = 16 * self.data[self.row, 0] ** 2


@contextmanager
def lowering_once():
    """Make ``check`` reuse its first lowering, which takes far longer than a launch."""
    module = import_module(check.__module__)
    lower, results = module.lowered, []

    def first_lowering(*args):
        if not results:
            results.append(lower(*args))
        return results[0]

    with mock.patch.object(module, "lowered", first_lowering):
        yield


class BulkTrial:
    """One kernel, which has a ring of run-time length if ``shape`` is given.

    It has a random number of other tasks, unless ``tasks`` says how many. ``made`` says whether an
    asynchronous buffer's bytes were reused, and a fence added. ``pinned`` is the reason why the
    ring stays live, if it does.
    """

    made, pinned, runs = frozenset(), "", 0

    def __init__(self, seed, target="sm_90a", shape=None, tasks=None):
        self.target, rng = target, random.Random(seed)
        data = np.random.default_rng(seed).integers(1, 9, (ROWS, THREADS)).astype("float32")
        count = rng.randint(2, MAX_TASKS) if tasks is None else tasks
        self.tasks = [Task(rng, number, data) for number in range(count)]
        self.ring = shape and Ring(shape, count, data)
        parts = [*self.tasks, self.ring] if self.ring else self.tasks
        queues, steps = [part.steps for part in parts], []
        while queues := [queue for queue in queues if queue]:
            steps.append(rng.choice(queues[:1] * 6 + queues).pop(0))
        head = "T.device_entry()", "T.cta_id([1])", f"tx = T.thread_id([{THREADS}])"
        declarations = (each for part in parts for each in part.declarations)
        body = lines(*head, f"flip = T.meta_var({THREADS - 1} - tx)", *declarations, *steps)
        array = f'T.Buffer(({ROWS}, {THREADS}), "float32")'
        signature = f"A: {array}, X: {array}, n: T.int32, K: T.int32, tiles: T.int32"
        self.script = under(f"@T.prim_func\ndef main({signature}):", body)
        self.func, self.data = tvm.script.from_source(self.script), data

    def fault(self, launches=None, **options):
        """Return what is wrong with the merged kernel, or "". A launch is K and the tiles."""
        launches = launches or (self.ring.launches() if self.ring else [(0, 0)])
        with warnings.catch_warnings(), collecting() as outcomes, lowering_once():
            warnings.simplefilter("error", MergeWarning)
            faults = (self._fault_at(*launch, options) for launch in launches)
            fault = next(filter(None, faults), "")
        for outcome in outcomes:
            plan, given = outcome.plan, outcome.given
            self.made = {"reuse"} if plan.size < sum(given.sizes) else set()
            self.made |= {"proxy fence"} if plan.fences else set()
            self.pinned = next((b.pinned for b in given.kernel.buffers if b.name == "ring"), "")
        if not fault and self.ring and self.ring.shape.skipped != "never" and not self.pinned:
            return "a ring that lacks a wait was proved drained"
        return fault

    def _fault_at(self, k, tiles, options):
        arguments = [self.data, np.zeros_like(self.data), PARAMETER, k, tiles]
        try:
            result = check(self.func, self.target, arguments, config(**options))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        self.runs += 1
        expected, where = [task.expected for task in self.tasks], ""
        if self.ring:
            expected.append(self.ring.expected(k, tiles))
            where = f" (K is {k}, with {tiles} tiles)"
        if result.findings:
            return f"{result.findings[0]}{where}"
        is_right = np.array_equal(result.outputs[1][: len(expected)], expected)
        return "" if is_right else f"wrong output{where}"

    @property
    def tally(self):
        """One entry for each run of a ring of run-time length, and one for its verdict."""
        if not self.ring:
            return []
        waits = "with every wait" if self.ring.shape.skipped == "never" else "without its last wait"
        verdict = f"ring {waits}, {'kept live' if self.pinned else 'proved drained'}"
        return [verdict, *["ring run"] * self.runs]

    def shrunk(self, **options):
        return self


def ring_trial(seed, target="sm_90a"):
    """Return a kernel with a random ring of run-time length, among up to two other tasks."""
    rng = random.Random(f"ring {seed}")
    return BulkTrial(seed, target, Shape.random(rng), tasks=rng.randint(0, 2))
