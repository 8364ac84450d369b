"""Races through global memory, within a block and between blocks, and their nearest right twins."""

import random
import textwrap
import tracemalloc
from itertools import combinations

import numpy as np
import pytest
import tvm

from tvm_smem_merge import check

from ..helpers.kit import ON, under
from ..helpers.tirx_pipeline import ptx

A = np.arange(1, 1025, dtype="int32").reshape(8, 128)
SYNC, FENCE = "T.cuda.cta_sync()", "T.cuda.thread_fence()"


def kernel(body, blocks=1, threads=128, shape=(8, 128)):
    return tvm.script.from_source(f"""
@T.prim_func
def main(A: T.Buffer((8, 128), "int32"), X: T.Buffer({shape}, "int32"), F: T.Buffer((4,), "int32")):
    T.device_entry()
    bx = T.cta_id([{blocks}])
    tx = T.thread_id([{threads}])
    t = T.alloc_buffer((128,), "int32", scope="shared")
    bar = T.alloc_buffer((1,), "uint64", scope="shared")
    r = T.alloc_buffer((1,), "int32", scope="local")
{textwrap.indent(body, "    ")}
""")


def run(words, blocks=1, **how):
    func = kernel("\n".join(WORDS[word] for word in words.split()), blocks)
    return check(func, "sm_90a", [A, A * 0, np.zeros(4, "int32")], ON, **how)


def by(thread, *lines):
    return under(f"if tx == {thread}:", "\n".join(lines))


def spin(line, until="1"):
    return f"r[0] = -1\n{under(f'while r[0] != {until}:', line)}"


def signal(setting, polling, before="", after=""):
    """Return code in which the first thread waits for a flag, and reads what the last one wrote."""
    producer = by(127, "X[0, 0] = 7", before, setting)
    return f"{producer}\n{by(0, spin(polling), after, 'X[1, 0] = X[0, 0]')}"


def warp_signal(fence):
    """Return code in which a whole warp writes and fences, and then one of its lanes signals."""
    setting = by(96, f"T.cuda.atomic_add({FLAG}, 1)")
    producer = under("if tx >= 96:", f"X[0, tx] = 7\n{fence}\nT.cuda.warp_sync()\n{setting}")
    polling = spin(f"r[0] = T.cuda.atomic_add({FLAG}, 0)")
    return f"{producer}\n{by(0, polling, FENCE, 'X[1, 0] = X[0, 127]')}"


def in_turn(acquire, release, fence=""):
    """Return a serial split-K, in which each block waits for the one before it."""
    wait = by(0, spin(ptx(f"ld.{acquire}.global.s32", "r[0]", FLAG), "bx"))
    setting = by(0, fence, ptx(f"st.{release}.global.s32", FLAG, "bx + 1"))
    return "\n".join([wait, SYNC, "X[0, tx] += A[bx, tx]", SYNC, setting])


def last_block(fence):
    """Return a reduction in which the last block to count itself overwrites a partial result."""
    count = "r[0] = T.cuda.atomic_add(F.ptr_to([0]), 1)"
    finish = under("if r[0] == 2:", "X[0, 0] = X[0, 0] + X[0, 1] + X[0, 2]\nF[0] = 0")
    return by(0, "X[0, bx] = A[bx, 0]", fence, count, finish)


FLAG, BAR, ROW = "F.ptr_to([0])", "bar.ptr_to([0])", "T.uint32(512)"
BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_ADD = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32"
BULK_COMMIT = ptx("cp.async.bulk.commit_group")
WORDS = {
    "sync": SYNC,
    "syncwarp": "T.cuda.warp_sync()",
    "write": "X[0, tx] = A[0, tx]",
    "write_other": "X[0, 127 - tx] = A[1, tx]",
    "write_same": "X[0, 127 - tx] = A[0, 127 - tx]",
    "update": "X[0, tx] += A[bx, tx]",
    "read": "X[1, tx] = X[0, 127 - tx]",
    "read_in_warp": "X[1, tx] = X[0, tx ^ 1]",
    "all_to_one": "X[0, 0] = tx",
    "one_value": "X[0, 0] = 5",
    "add": "T.cuda.atomic_add(X.ptr_to([0, tx // 2]), A[bx, tx])",
    "add_in_block": ptx("red.relaxed.cta.global.add.s32", "X.ptr_to([0, tx])", "A[bx, tx]"),
    "relaxed_read": ptx("ld.relaxed.gpu.global.s32", "r[0]", "X.ptr_to([0, 0])"),
    "cached_read": ptx("ld.global.nc.s32", "r[0]", "X.ptr_to([0, tx])"),
    "ldg": 'r[0] = T.cuda.ldg(X.ptr_to([0, tx]), "int32")',
    "lower_half": ptx(
        "bar.warp.sync", "T.if_then_else(tx % 32 < 16, T.uint32(0xFFFF), T.uint32(0xFFFF0000))"
    ),
    "read_across_halves": "X[1, tx] = X[0, tx ^ 16]",
    "flag": signal(
        ptx("st.release.cta.global.s32", FLAG, 1), ptx("ld.acquire.cta.global.s32", "r[0]", FLAG)
    ),
    "relaxed_flag": signal(
        ptx("st.relaxed.cta.global.s32", FLAG, 1), ptx("ld.relaxed.cta.global.s32", "r[0]", FLAG)
    ),
    "atomic_flag": signal(
        f"T.cuda.atomic_add({FLAG}, 1)", f"r[0] = T.cuda.atomic_add({FLAG}, 0)", FENCE, FENCE
    ),
    "half_fenced_flag": signal(
        f"T.cuda.atomic_add({FLAG}, 1)", f"r[0] = T.cuda.atomic_add({FLAG}, 0)", FENCE
    ),
    "last_warp_resets": under(
        "if tx % 32 == 0:",
        f"r[0] = T.cuda.atomic_add({FLAG}, 1)\n{under('if r[0] == 3:', 'F[0] = 0')}",
    ),
    "last_thread_resets": f"T.cuda.atomic_add({FLAG}, 1)\n{by(127, 'F[0] = 0')}",
    "warp_signals": warp_signal(FENCE),
    "warp_signals_unfenced": warp_signal(""),
    "copy": ptx("cp.async.ca.shared.global", "t.ptr_to([tx])", "X.ptr_to([0, tx])", 4),
    "wait": ptx("cp.async.wait_all"),
    "bulk_load": by(
        0,
        ptx("mbarrier.init.shared.b64", BAR, "T.uint32(1)"),
        ptx("mbarrier.arrive.expect_tx.shared.b64", BAR, ROW),
    )
    + f"\n{SYNC}\n{by(0, ptx(BULK_LOAD, 't.data', 'X.data', ROW, BAR))}",
    "loaded": f"T.cuda.mbarrier_wait({BAR}, 0)",
    "stage": f"t[tx] = A[bx, tx]\nT.ptx.fence.proxy.async_.shared__cta()\n{SYNC}",
    "bulk_store": by(
        0, ptx("cp.async.bulk.global.shared::cta.bulk_group", "X.data", "t.data", ROW), BULK_COMMIT
    ),
    "bulk_add": by(0, ptx(BULK_ADD, "X.data", "t.data", ROW), BULK_COMMIT),
    "stored": by(0, ptx("cp.async.bulk.wait_group", 0)),
    "source_read": by(0, ptx("cp.async.bulk.wait_group.read", 0)),
    "own_row": "X[bx, tx] = A[bx, tx]",
    "first_zeroes": under("if bx == 0:", "X[0, tx] = 0") + f"\n{SYNC}",
    "last_zeroes": under("if bx < 2:", "T.cuda.atomic_add(X.ptr_to([0, tx]), 1)")
    + f"\n{under('else:', 'X[0, tx] = 0')}",
    "same_then_other": f"X[0, tx] = 5\n{under('if bx == 2:', 'X[0, tx] = 6')}",
    "in_turn": in_turn("acquire.gpu", "release.gpu"),
    "in_turn_fenced": in_turn("relaxed.gpu", "relaxed.gpu", FENCE),
    "in_turn_unfenced": in_turn("relaxed.gpu", "relaxed.gpu"),
    "in_turn_of_block_scope": in_turn("acquire.gpu", "relaxed.gpu", ptx("fence.sc.cta")),
    "last_block": last_block(FENCE),
    "last_block_unfenced": last_block(""),
}
IN_A_BLOCK = {
    "write read": "read-after-write",
    "write sync read": "",
    "read write": "write-after-read",
    "read sync write": "",
    "write write_other": "write-after-write",
    "write write_same": "",
    "write update update": "",
    "all_to_one": "write-after-write",
    "one_value": "",
    "write read_in_warp": "read-after-write",
    "write syncwarp read_in_warp": "",
    "write syncwarp read": "read-after-write",
    "write lower_half read_in_warp": "",
    "write lower_half read_across_halves": "read-after-write",
    "add add": "",
    "write add": "write-after-write",
    "add read": "read-after-write",
    "relaxed_read read": "",
    "relaxed_read write": "write-after-read read-after-write",
    "flag": "",
    "relaxed_flag": "read-after-write",
    "atomic_flag": "",
    "half_fenced_flag": "read-after-write",
    "last_warp_resets": "",
    "last_thread_resets": "write-after-write",
    "warp_signals": "",
    "warp_signals_unfenced": "read-after-write",
    "cached_read write": "",
    "write sync cached_read": "non-coherent-read",
    "write sync ldg": "non-coherent-read",
    "write_other copy wait": "read-after-write",
    "copy wait write": "",
    "copy sync write wait": "pending-read",
    "copy sync wait write_other": "write-after-read",
    "bulk_load loaded write": "",
    "bulk_load sync write loaded": "pending-read",
    "stage bulk_store stored sync read": "",
    "stage bulk_store stored read": "pending-copy write-after-read",
    "stage bulk_store source_read sync read": "pending-copy",
    "stage bulk_add bulk_add stored": "",
}
BETWEEN_BLOCKS = {
    "own_row": False,
    "write": False,
    "update": True,
    "same_then_other": True,
    "add": False,
    "add_in_block": True,
    "first_zeroes add": True,
    "last_zeroes": True,
    "stage bulk_store stored": True,
    "stage bulk_add stored": False,
    "in_turn": False,
    "in_turn_fenced": False,
    "in_turn_unfenced": True,
    "in_turn_of_block_scope": True,
    "last_block": False,
    "last_block_unfenced": True,
}


@pytest.mark.parametrize("words", IN_A_BLOCK)
def test_within_a_block(words):
    assert {finding.kind for finding in run(words).findings} == set(IN_A_BLOCK[words].split())


@pytest.mark.parametrize("words", BETWEEN_BLOCKS)
def test_between_blocks(words):
    kinds = {finding.kind for finding in run(words, blocks=3).findings}
    assert kinds == ({"cross-block-write"} if BETWEEN_BLOCKS[words] else set())


def test_lockstep_orders_global_memory_within_a_warp():
    assert not run("write read_in_warp", lockstep=True).findings


def test_a_race_between_blocks_names_both_and_the_element():
    (finding,) = run("update", blocks=3).findings
    assert "the earlier write is by block 0\n  X[0, 0]; block 1; thread 0" in str(finding)


def test_a_launch_is_ordered_after_the_one_before():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((2,), "int32")):
    for bx in T.thread_binding(2, thread="blockIdx.x"):
        X[bx] = 1
    for bx in T.thread_binding(2, thread="blockIdx.x"):
        X[1 - bx] = 2
""")
    assert not check(func, "sm_80", [np.zeros(2, "int32")], ON).findings


@pytest.mark.parametrize("seed", range(25))
def test_races_are_those_that_comparing_all_pairs_finds(seed):
    rng, lines, phases = random.Random(seed), [], [[]]
    for number in range(1, 5):
        writes, stride, shift = (
            rng.random() < 0.5,
            rng.choice([1, 1, 3]),
            rng.choice([0, 0, 5, 200]),
        )
        element = f"X[tx * {stride} + {shift}]"
        lines.append(
            f"{element} = tx + {number * 100}" if writes else f"A[{number}, tx] = {element}"
        )
        phases[-1].append((writes, {tx * stride + shift: tx for tx in range(64)}))
        if rng.random() < 0.4:
            lines.append(SYNC)
            phases.append([])
    has_race = any(
        (wrote or writes) and any(earlier[at] != later[at] for at in earlier.keys() & later.keys())
        for phase in phases
        for (wrote, earlier), (writes, later) in combinations(phase, 2)
    )
    func = kernel("\n".join(lines), threads=64, shape=(512,))
    arguments = [A, np.zeros(512, "int32"), np.zeros(4, "int32")]
    assert bool(check(func, "sm_80", arguments, ON).findings) == has_race


@pytest.mark.parametrize(
    "body",
    [
        f"X[tx * 256, bx] += A[0, tx]\n{SYNC}\nA[bx + 1, tx] = X[(127 - tx) * 256, bx]",
        under("for i in range(1536):", "A[bx, tx] += X[bx * 4096 + i, tx]"),
    ],
    ids=["a few columns are written", "many rows are only read"],
)
def test_memory_is_taken_only_for_what_the_blocks_may_race_on(body):
    x = np.zeros((1 << 15, 128), "int32")
    func = kernel(body, blocks=2, shape=x.shape)
    tracemalloc.start()
    result = check(func, "sm_80", [A, x, np.zeros(4, "int32")], ON)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # An argument's copy and its taints take twice its size, and looking for taints takes it again.
    assert not result.findings and peak < 3.5 * x.nbytes
