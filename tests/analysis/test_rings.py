"""Rings whose length comes at launch: those that are proved drained, and those that must not be."""

from functools import reduce

import numpy as np
import pytest

from benchmarks import hopper
from tvm_smem_merge import check
from tvm_smem_merge.analysis.asynchronous import completion, mbarriers
from tvm_smem_merge.analysis.asynchronous.rings import proofs, search
from tvm_smem_merge.passes.module import collecting

from ..fuzz.bulk import BulkTrial, ring_trial
from ..fuzz.rings import COUNTERS, FORMS, LENGTHS, TILINGS, Shape
from ..fuzz.statements import FENCE, LOAD, WGMMA, lines
from ..helpers.kit import ON, TWO_PHASES, kernel, pool_bytes, tirx_kernel, under

SHAPES = [
    *(Shape(3, form) for form in FORMS),
    *(Shape(2, counter=counter, tiling=TILINGS[1]) for counter in COUNTERS),
    *(Shape(2, "prologue", "count", tiling) for tiling in TILINGS[1:]),
    *(Shape(2, FORMS[1], "stepped", tiling) for tiling in TILINGS[2:]),
    *(Shape(2, "tail", length=length) for length in LENGTHS),
    Shape(5, counter="stepped with a branch"),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: ", ".join(map(str, shape[:5])))
def test_the_usual_rings_give_up_their_bytes(shape):
    trial = BulkTrial(0, shape=shape, tasks=0)
    launches = [(LENGTHS[shape.length](steps), 2) for steps in (-1, 0, 1, 2 * shape.stages + 1)]
    if shape.tiling == "one tile":
        launches = [(k, 1) for k, _ in launches]
    assert (trial.fault(launches), trial.pinned) == ("", "") and "reuse" in trial.made


@pytest.mark.parametrize("seed", range(5))
def test_generated_rings_are_right_at_every_length(seed):
    trial = ring_trial(seed)
    assert trial.fault() == "" and trial.runs > 4 * trial.ring.shape.stages


@pytest.mark.parametrize("blocks", [None, hopper.SM_COUNT], ids=["one tile", "persistent"])
def test_the_gemm_has_four_stages_with_k_at_launch(blocks):
    size = pool_bytes(hopper.gemm(4, 4096, 4096, blocks=blocks), target=hopper.ARCH)
    assert size == 4 * 384 * 64 * 2 + 64
    assert hopper.is_right(4, at_launch=True, persistent=blocks is not None)


def test_a_kernel_without_mbarriers_is_not_searched(monkeypatch):
    monkeypatch.delattr(proofs, "explore")
    assert pool_bytes(kernel(TWO_PHASES)) == 256


A = np.random.default_rng(0).integers(1, 9, (8, 128)).astype("float32")
SYNC = "sync()"
STAGE = under("for i in range(4):", "u[i * 128 + tx] = A[2, tx]")
EPILOGUE = lines(SYNC, STAGE, SYNC, "X[2, tx] = u[127 - tx]", SYNC)


def setup(stages, ring="float32[512]"):
    return f"""
full: uint64[{stages}]
empty: uint64[{stages}]
ring: {ring}
u: float32[512]
if tx < {stages}:
    T.ptx.mbarrier.init.shared.b64(full.ptr_to([tx]), T.uint32(1))
    T.ptx.mbarrier.init.shared.b64(empty.ptr_to([tx]), T.uint32(1))
{FENCE}
sync()"""


def expect(stage, size=512):
    return f"T.ptx.mbarrier.arrive.expect_tx.shared.b64(full.ptr_to([{stage}]), T.uint32({size}))"


def load(stage, at, size=512):
    return f"{LOAD}(ring.ptr_to([{at}]), A.data, T.uint32({size}), full.ptr_to([{stage}]))"


def wait(count, stages=2):
    return f"T.cuda.mbarrier_wait(full.ptr_to([({count}) % {stages}]), ({count}) // {stages} % 2)"


def produce(count):
    stage = f"({count}) % 2"
    emptied = f"T.cuda.mbarrier_wait(empty.ptr_to([{stage}]), (({count}) // 2 + 1) % 2)"
    return lines(emptied, expect(stage), load(stage, f"{stage} * 128"))


def consume(count):
    arrive = f"T.ptx.mbarrier.arrive.shared.b64(empty.ptr_to([({count}) % 2]), T.uint32(1))"
    return lines(wait(count), arrive)


def roles(producer=None, consumer=None, produced="n", consumed="n", after=""):
    """Return a ring of two stages, with one thread in each role."""
    producing = under(f"for k in range({produced}):", producer or produce("k"))
    consuming = under(f"for k in range({consumed}):", consumer or consume("k"))
    return lines(
        setup(2), under("if tx == 0:", lines(producing, after)), under("if tx == 32:", consuming)
    )


def run(body, n):
    """Return the kinds of finding at one launch, and the reason why the ring stays live."""
    with collecting() as outcomes:
        result = check(tirx_kernel(body, 128), "sm_90a", [A, A * 0, n], ON)
    (ring,) = (each for each in outcomes[0].given.kernel.buffers if each.name == "ring")
    return {finding.kind for finding in result.findings}, ring.pinned


def only_if(condition):
    return roles(consumer=under(f"if {condition}:", consume("k")))


def counted(dtype, start, stages=2):
    """Return a ring in which each load is waited for at once, unless a counter has wrapped."""
    fill = under("if tx == 0:", lines(expect(f"k % {stages}"), load(f"k % {stages}", 0)))
    stage = f'T.Cast("int32", count % T.{dtype}({stages}))'
    is_on_time = f"{stage} == (k + {start % stages}) % {stages}"
    waiting = under(
        f"if {is_on_time if stages == 3 else f'count >= T.{dtype}(1)'}:", wait("k", stages)
    )
    body = lines(fill, waiting, SYNC, f"count = count + T.{dtype}(1)")
    first = f"count: T.{dtype} = T.{dtype}({start})"
    return lines(setup(stages), first, under("for k in range(n):", body))


LAST_PHASE, BYTES = "wait for its mbarrier's last phase", "bytes that its mbarrier expects"
INIT = "T.ptx.mbarrier.init.shared.b64(full.ptr_to([0]), T.uint32({}))"
INIT_AGAIN = lines("T.ptx.mbarrier.inval.shared.b64(full.ptr_to([0]))", INIT.format(1))
# Each kernel is right unmerged, and at the given length it ends its ring with a load in flight.
IN_FLIGHT = {
    "one iteration fewer": (roles(consumed="n - 1"), 1, LAST_PHASE),
    "fewer only when long": (roles(consumed="T.min(n, 70)"), 71, ""),
    "fewer when not a multiple": (roles(None, None, "(n + 63) // 64", "n // 64"), 65, LAST_PHASE),
    "fewer when negative": (roles(produced="T.max(n, 1)"), -4, LAST_PHASE),
    "another length": (roles(produced="n + n * n // 900"), 30, ""),
    "one iteration is special": (only_if("k != 100"), 101, ""),
    "late iterations are special": (only_if("k < 1000"), 1001, ""),
    "a longer period": (only_if("k % 7 != 6"), 7, ""),
    "a condition that is loaded": (only_if("A[0, k] < 0.0"), 1, "loaded from memory"),
    "a length that is loaded": (roles(consumed='n - T.Cast("int32", A[0, 0])'), 1, "from memory"),
    "a break": (roles(consumer=lines(under("if k == 9:", "break"), consume("k"))), 10, ""),
    "a continue": (roles(consumer=lines(under("if k == 9:", "continue"), consume("k"))), 10, ""),
    "only the first lap is waited for": (only_if("k < 2"), 3, LAST_PHASE),
    "a load past the end": (roles(after=under("if n > 8:", produce("n"))), 9, LAST_PHASE),
    "a load that is not expected": (roles(after=load(0, 256)), 2, BYTES),
    "an arrival is missing": (
        roles(
            after=lines(
                "T.ptx.mbarrier.expect_tx.shared.b64(full.ptr_to([0]), T.uint32(512))",
                under("if n > 1:", wait("(n - 1) // 2 * 2")),
                load(0, 256),
            )
        ),
        0,
        "whole phases",
    ),
    "initialised again": (
        lines(roles(), SYNC, under("if tx == 0:", lines(INIT_AGAIN, expect(0), load(0, 0)))),
        2,
        "exactly once",
    ),
    "a narrow counter wraps [needs ring-narrow-counter]": (
        counted("uint8", 250),
        7,
        "uint8 may wrap",
    ),
    "a counter starts near its end [needs ring-large-constant]": (
        counted("int32", 2**31 - 3),
        4,
        "may overflow",
    ),
    "an unsigned counter wraps": (counted("uint32", 2**32 - 3, stages=3), 4, "may overflow"),
}


@pytest.mark.parametrize("name", IN_FLIGHT)
def test_a_ring_that_may_not_be_drained_stays_live(name, monkeypatch):
    ring, n, reason = IN_FLIGHT[name]
    findings, pinned = run(lines(ring, EPILOGUE), n)
    assert not findings and pinned and reason in pinned
    monkeypatch.setattr(mbarriers, "_pins_for", lambda *_: {})
    assert "pending-copy" in run(lines(ring, EPILOGUE), n)[0]


def in_both_roles(loop):
    """Return a ring whose roles both have the loop that ``loop`` makes of their step."""
    producer, consumer = under("if tx == 0:", loop(produce)), under("if tx == 32:", loop(consume))
    return lines(setup(2), "it: T.int32 = 0", "left: T.int32 = n", producer, consumer)


def nested(*headers, body):
    return reduce(lambda inner, header: under(header, inner), reversed(headers), body)


def counting(step):
    return lines(step("it"), "it = it + 1")


LOOPS = {
    "in steps of 4": lambda step: under("for k in T.serial(0, n, step=4):", step("k // 4")),
    "from 2": lambda step: under("for k in range(2, n):", step("k - 2")),
    "counting down": lambda step: under(
        "while left > 0:", lines(counting(step), "left = left - 1")
    ),
    "left by a break": lambda step: under(
        "while it >= 0:", lines(under("if it >= n:", "break"), counting(step))
    ),
    "unrolled by its stages": lambda step: nested(
        "for lap in range((n + 1) // 2):",
        "for s in T.unroll(2):",
        "if lap * 2 + s < n:",
        body=step("lap * 2 + s"),
    ),
    "a length for each block": lambda step: under("for k in range(T.min(n, bx + 3)):", step("k")),
    "a length for each tile": lambda step: nested(
        "for tile in range(n):", "for k in range(tile + 1):", body=counting(step)
    ),
    "a stride from the launch": lambda step: nested(
        "for tile in T.serial(bx, 7, step=n):", "for k in range(n):", body=counting(step)
    ),
    "a count of tiles for each block": lambda step: nested(
        "for tile in range((n - bx + 131) // 132):", "for k in range(3):", body=step("tile * 3 + k")
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_other_ways_to_write_the_loop(name):
    body = lines(in_both_roles(LOOPS[name]), EPILOGUE)
    assert run(body, 5) == (set(), "") and shares_bytes(body)


def test_three_stages_do_not_divide_an_unsigned_range():
    """[needs ring-unsigned-counter]"""
    trial = BulkTrial(0, shape=Shape(3, counter="unsigned count", tiling=TILINGS[2]), tasks=0)
    assert trial.fault([(4, 2)]) == "" and "an unsigned counter may wrap" in trial.pinned


def test_a_search_that_is_cut_short_proves_nothing(monkeypatch):
    """[needs ring-no-period]"""
    assert run(lines(roles(), EPILOGUE), 3) == (set(), "")
    monkeypatch.setattr(search, "MAX_STEPS", 50)
    assert "not seen to repeat in 50 steps" in run(lines(roles(), EPILOGUE), 3)[1]


def tiles(*body, before="", after="", ring="float32[512]"):
    """Return a persistent kernel with one mbarrier, and an epilogue after ``body`` in each tile."""
    loop = under("for tile in range(3):", lines(*body, after, EPILOGUE))
    return lines(setup(1, ring), "count: T.int32 = 0", before, loop)


def steps(*body):
    """Return a loop that only one warpgroup's own barrier orders."""
    step = lines(*body, "T.cuda.warpgroup_sync(1)", "count = count + 1")
    return under("for k in range(n):", step)


def fill(*places, size=512):
    loads = (load(0, at, size) for at in places)
    return under("if tx == 0:", lines(expect(0, size * len(places)), *loads))


def read(at):
    return f"X[0, tx] = X[0, tx] + ring[{at} + tx]"


def multiply(at, descriptor="d", in_flight=0):
    encode = (
        f"T.cuda.wgmma.encode_matrix_descriptor(T.address_of(d), ring.ptr_to([{at}]), 8, 16, 0)"
    )
    return lines(
        encode,
        "" if descriptor == "d" else f"{descriptor} = d",
        "T.ptx.wgmma.fence.sync.aligned()",
        f"{WGMMA}(z[0], z[1], z[2], z[3], {descriptor}, {descriptor}, False, 1, 1, 0, 0)",
        "T.ptx.wgmma.commit_group.sync.aligned()",
        f"T.ptx.wgmma.wait_group.sync.aligned({in_flight})",
        "" if in_flight else "X[0, tx] = z[0]",
    )


def with_wgmma(*body, after=""):
    locals_ = lines("d: T.uint64", "e: T.uint64", 'z = T.alloc_local((4,), "float32")')
    return lines(tiles(*body, before=locals_, ring="float16[1024]"), after)


WAIT = wait("count", 1)
FILL_MATRIX = fill(0, size=2048), WAIT
LATER_TILE = "if tile > 0 and n > 0:"
# In each, the ring is drained when the kernel ends, but a tile needs what an earlier one loaded.
CARRIED = {
    "a read before the wait": tiles(
        under(LATER_TILE, read(0)), "T.cuda.warpgroup_sync(1)", steps(fill(0), WAIT, read(0))
    ),
    "a load across the epilogue": lines(
        tiles(steps(WAIT, read(0), "T.cuda.warpgroup_sync(1)", fill(0)), before=fill(0)), WAIT
    ),
    "a phase fills one half": tiles(
        steps(fill("count % 2 * 128"), WAIT, under("if count > 0:", read("(count + 1) % 2 * 128")))
    ),
    "a phase fills one half twice": tiles(
        steps(
            under("if tx == 0:", lines(expect(0, 1024), load(0, "count % 2 * 128"))),
            under("if tx == 0:", load(0, "count % 2 * 128")),
            WAIT,
            under("if count > 0:", read("(count + 1) % 2 * 128")),
        )
    ),
    "a part is written once": tiles(
        steps(fill(0), WAIT, read(128)), before=lines("ring[128 + tx] = A[1, tx]", SYNC)
    ),
    "a read at a loaded index": tiles(
        under(LATER_TILE, read('T.Cast("int32", T.min(A[0, 0], 0.0))')),
        "T.cuda.warpgroup_sync(1)",
        steps(fill(0), WAIT),
    ),
    "a wgmma before the wait": with_wgmma(
        under(LATER_TILE, multiply(0)), "T.cuda.warpgroup_sync(1)", steps(*FILL_MATRIX)
    ),
    "a wgmma through a copied descriptor [needs ring-descriptor-changed]": with_wgmma(
        under(LATER_TILE, multiply(0, "e")), "T.cuda.warpgroup_sync(1)", steps(*FILL_MATRIX)
    ),
    "a wgmma across the epilogue": with_wgmma(
        under("if tile == 2:", steps(*FILL_MATRIX, multiply(0, in_flight=1))),
        after="T.ptx.wgmma.wait_group.sync.aligned(0)",
    ),
}
REFILLED = {
    "plain reads": tiles(steps(fill(0, 128), WAIT, read(0), read(128))),
    "wgmma": with_wgmma(steps(*FILL_MATRIX, multiply(0))),
}


def shares_bytes(body):
    return pool_bytes(tirx_kernel(body, 128), target="sm_90a") < 4096


@pytest.mark.parametrize("name", REFILLED)
def test_an_epilogue_takes_a_ring_that_each_tile_fills_again(name):
    assert shares_bytes(REFILLED[name])
    assert [run(REFILLED[name], n) for n in (0, 1, 2)] == [(set(), "")] * 3


@pytest.mark.parametrize("name", CARRIED)
def test_a_ring_that_the_next_tile_needs_is_kept(name, monkeypatch):
    body = CARRIED[name]
    findings, pinned = run(body, 1)
    # Loading the same bytes twice is reported unmerged too, although it does no harm.
    assert findings <= ({"pending-copy"} if "twice" in name else set())
    assert not pinned and not shares_bytes(body)

    def dead_at_every_barrier(kernel, outline, *_):
        ring = [str(each.buffer.name) for each in outline.allocations].index("ring")
        return {item.path: {ring} for item in outline.body.walk() if item.event}

    monkeypatch.setattr(completion, "_dead_rings", dead_at_every_barrier)
    monkeypatch.setattr(completion, "_first_in_flight", lambda _, wait: wait)
    assert run(body, 1)[0] - findings


def described(*encodes, descriptor="d"):
    """Return a persistent kernel whose wgmma reads the ring through some encoded descriptors."""
    encode = "T.cuda.wgmma.encode_matrix_descriptor(T.address_of({}), ring.ptr_to([0]), {})"
    product = multiply(0).split("\n", 1)[1].replace("d, d,", f"{descriptor}, {descriptor},")
    body = (encode.format(descriptor, layout) for layout in encodes)
    pair = 'pair = T.alloc_local((2,), "uint64")'
    return with_wgmma(
        pair,
        under(LATER_TILE, lines(*body, product)),
        "T.cuda.warpgroup_sync(1)",
        steps(*FILL_MATRIX),
    )


TENSOR_LOAD = 'T.ptx["cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"]'
LOADED = "if A[0, 0] > 0.0:"
LAST_LOAD = under("if tx == 0:", lines(expect(0), load(0, 0)))
NOT_FOLLOWED = {
    "a stage from the launch [needs ring-run-time-stage]": roles(
        consumer="T.cuda.mbarrier_wait(full.ptr_to([n]), 0)"
    ),
    "a product of unknowns [reaches ring-nonlinear]": in_both_roles(
        lambda step: nested("for k in range(n):", "if k * k != 1000000:", body=counting(step))
    ),
    "a box of unknown size [reaches ring-box-size]": lines(
        setup(1),
        'source = T.bind(T.reinterpret("handle", T.Cast("uint64", n)))',
        under(
            "if tx == 0:",
            lines(expect(0), f"{TENSOR_LOAD}(ring.data, source, 0, 0, full.ptr_to([0]))"),
        ),
        under("for k in range(n):", wait("0", 1)),
    ),
    "an address that changes [reaches ring-address]": roles(
        consumer=lines(
            'which = T.alloc_local((1,), "int32")\nwhich[0] = k % 2',
            "chosen = T.bind(T.address_of(full[which[0]]))\nwhich[0] = 0",
            "T.cuda.mbarrier_wait(chosen, k // 2 % 2)",
        )
    ),
    "initialised again, in order [needs mbarrier-reinitialised]": lines(
        roles(produced="4", consumed="4"), under("if tx == 0:", INIT_AGAIN)
    ),
    "never initialised": lines(
        setup(1), under("if tx == 0:", lines(expect(1), load(1, 0)))
    ).replace("full: uint64[1]", "full: uint64[2]"),
    "a load under a loaded condition": lines(
        setup(1), LAST_LOAD, wait("0", 1), SYNC, under(LOADED, LAST_LOAD)
    ),
    "a load after a break": lines(
        setup(1),
        LAST_LOAD,
        under("for k in range(2):", lines(wait("0", 1), under("if k == 0:", "break"))),
        SYNC,
        LAST_LOAD,
    ),
}
NOT_REFILLED = {
    "a loop whose length it holds [reaches ring-read-in-header]": tiles(
        under(LATER_TILE, under('for j in range(T.Cast("int32", ring[0])):', "X[0, tx] += 1.0")),
        "T.cuda.warpgroup_sync(1)",
        steps(fill(0), WAIT),
    ),
    "an atomic on it [needs ring-unknown-use]": tiles(
        steps(fill(0), WAIT, "T.cuda.atomic_add(T.address_of(ring[128 + tx]), 1.0)")
    ),
    "descriptors in an array [reaches ring-descriptor-not-scalar]": described(
        "8, 16, 0", descriptor="pair[1]"
    ),
    "two layouts [reaches ring-descriptor-layouts]": described("8, 16, 0", "8, 8, 0"),
    "an unknown swizzle [reaches ring-wgmma-shape]": described("1, 1, 4"),
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_a_ring_that_cannot_be_followed_stays_live(name):
    assert not shares_bytes(lines(NOT_FOLLOWED[name], EPILOGUE))


@pytest.mark.parametrize("name", NOT_REFILLED)
def test_a_ring_with_a_use_that_is_not_followed_stays_live_between_tiles(name):
    assert not shares_bytes(NOT_REFILLED[name])


def test_a_ring_in_a_block_of_unknown_size_stays_live():
    """[needs ring-block-size]"""
    assert pool_bytes(tirx_kernel(lines(roles(), EPILOGUE), 128, "n"), target="sm_90a") >= 4096


def test_a_load_under_a_condition_on_the_launch_gives_up_its_bytes():
    body = lines(setup(1), under("if n > 0:", lines(LAST_LOAD, wait("0", 1))), EPILOGUE)
    assert run(body, 3) == (set(), "") and shares_bytes(body)
