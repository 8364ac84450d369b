"""What the PTX manual leaves undefined is found, and the nearest right kernel is not reported."""

import numpy as np
import pytest

from tvm_smem_merge import check

from ..helpers.kit import ON, under
from ..helpers.tirx_pipeline import kernel, ptx

A = np.arange(1024, dtype="float32").reshape(8, 128)
BUFFERS = """
bar = T.alloc_buffer((2,), "uint64", scope="shared")
flag = T.alloc_buffer((1,), "uint32", scope="shared")
t = T.alloc_buffer((128,), "float32", scope="shared")
h = T.alloc_buffer((1024,), "float16", scope="shared")
d = T.alloc_buffer((12,), "float32", scope="local")
r = T.alloc_buffer((4,), "uint32", scope="local")
state: T.uint64
desc: T.uint64
"""
SYNC, BAR = "T.cuda.cta_sync()", "bar.ptr_to([0])"
PROXY = "T.ptx.fence.proxy.async_.shared__cta()"


def leader(line):
    return under("if tx == 0:", line)


def init(count, index=0):
    line = ptx("mbarrier.init.shared.b64", f"bar.ptr_to([{index}])", f"T.uint32({count})")
    return f"{leader(line)}\n{SYNC}"


def poll(semantics):
    line = ptx(f"mbarrier.try_wait.parity.{semantics}.cta.shared.b64", "r[0]", BAR, "T.uint32(0)")
    return f"r[0] = T.uint32(0)\n{under('while r[0] == 0:', line)}"


def multiply(first=0, n=8, left="desc"):
    registers = (f"d[{first + i}]" for i in range(n // 2))
    transposes = (0, 0) if left == "desc" else (0,)
    name = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16"
    return ptx(name, *registers, left, "desc", False, 1, 1, *transposes)


def signal(store, load, before="T.evaluate(0)", after="T.evaluate(0)"):
    """Return a kernel in which the first warp polls a flag that the last thread sets."""
    place = "flag.ptr_to([0])"
    spin = under("while r[0] == 0:", ptx(f"ld.{load}.shared.u32", "r[0]", place))
    setting = ptx(f"st.{store}.shared.u32", place, "T.uint32(1)")
    producer = under("if tx == 127:", f"t[0] = A[0, 5]\n{before}\n{setting}")
    consumer = under("if tx < 32:", f"r[0] = T.uint32(0)\n{spin}\n{after}\nX[0, tx] = t[0]")
    return f"{leader('flag[0] = T.uint32(0)')}\n{SYNC}\n{producer}\n{consumer}"


def volatile_signal(after):
    """Return the same, with a buffer that is declared volatile and plain accesses to it."""
    marked = 'annotations={"tirx.volatile": True}'
    head = f'v = T.alloc_buffer((1,), "int32", scope="shared", {marked})\n{leader("v[0] = 0")}'
    producer = under("if tx == 127:", f"t[0] = A[0, 5]\n{FENCES[0]}\nv[0] = 1")
    spin = under("while v[0] == 0:", "T.cuda.nano_sleep(1)")
    return "\n".join([head, SYNC, producer, leader(f"{spin}\n{after}\nX[0, tx] = t[0]")])


FENCES = ptx("fence.sc.cta"), ptx("fence.acq_rel.cta")
WORDS = {
    "sync": SYNC,
    "proxy": PROXY,
    "init": init(128),
    "init0": init(0),
    "init1": init(1),
    "init_second": init(128, 1),
    "inval": f"{SYNC}\n{leader(ptx('mbarrier.inval.shared.b64', BAR))}\n{SYNC}",
    "write": "t[tx] = A[0, tx]",
    "read": "X[0, tx] = t[127 - tx]",
    "read_own": "X[0, tx] = t[tx]",
    "arrive": ptx("mbarrier.arrive.shared.b64", BAR),
    "init_halves": f"{init(64)}\n{init(64, 1)}",
    "arrive_by_halves": ptx("mbarrier.arrive.shared.b64", "bar.ptr_to([tx // 64])"),
    "relaxed": ptx("mbarrier.arrive.relaxed.cta.shared.b64", BAR),
    "arrive2": leader(ptx("mbarrier.arrive.shared.b64", BAR, "T.uint32(2)")),
    "no_complete": leader(
        ptx("mbarrier.arrive.noComplete.shared.b64", "state", BAR, "T.uint32(1)")
    ),
    "expect": leader(ptx("mbarrier.arrive.expect_tx.shared.b64", "state", BAR, "T.uint32(512)")),
    "bulk": leader(
        ptx(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
            *("t.data", "A.data", "T.uint32(512)", BAR),
        )
    ),
    "wait": f"T.cuda.mbarrier_wait({BAR}, 0)",
    "wait1": f"T.cuda.mbarrier_wait({BAR}, 1)",
    "wait_second": "T.cuda.mbarrier_wait(bar.ptr_to([1]), 0)",
    "poll": poll("acquire"),
    "poll_relaxed": poll("relaxed"),
    "release": ptx("fence.release.cta"),
    "acquire": ptx("fence.acquire.cta"),
    "threadfence": "T.cuda.thread_fence()",
    "store_bar": leader("bar[0] = T.uint64(0)"),
    "load_bar": "X[1, tx] = T.Cast('float32', bar[0])",
    "store_beside": leader("bar[1] = T.uint64(0)"),
    "copy": ptx("cp.async.ca.shared.global", "t.ptr_to([tx])", "A.ptr_to([0, tx])", 4),
    "copy_too_much": ptx(
        "cp.async.ca.shared.global", "t.ptr_to([tx])", "A.ptr_to([0, tx])", 4, "T.uint32(8)"
    ),
    "copy_h": ptx("cp.async.ca.shared.global", "h.ptr_to([tx * 8])", "X.ptr_to([7, 0])", 16),
    "track": ptx("cp.async.mbarrier.arrive.noinc.shared.b64", BAR),
    "track_second": ptx("cp.async.mbarrier.arrive.noinc.shared.b64", "bar.ptr_to([1])"),
    "track_only": ptx("cp.async.mbarrier.arrive.shared.b64", BAR),
    "group": ptx("cp.async.commit_group"),
    "wait_group": ptx("cp.async.wait_group", 0),
    "fill": f"for i in range(8):\n    h[i * 128 + tx] = T.float16(1)\n{PROXY}\n{SYNC}",
    "describe": "T.cuda.wgmma.encode_matrix_descriptor(T.address_of(desc), h.data, 8, 16, 0)",
    "fence": ptx("wgmma.fence.sync.aligned"),
    "some_fence": under("if tx < 96:", ptx("wgmma.fence.sync.aligned")),
    "mma": multiply(),
    "mma_other": multiply(first=8),
    "mma_wide": multiply(n=16),
    "mma_left": multiply(left="r[0], r[1], r[2], r[3]"),
    "commit": ptx("wgmma.commit_group.sync.aligned"),
    "done": ptx("wgmma.wait_group.sync.aligned", 0),
    "all_but_one": ptx("wgmma.wait_group.sync.aligned", 1),
    "pin": "T.cuda.wgmma.noop_barrier(d[0])",
    "zero": "d[0] = T.float32(0)",
    "left": "for i in range(4):\n    r[i] = T.uint32(0)",
    "result": "X[0, tx] = d[0]",
    "result_other": "X[1, tx] = d[8]",
    "barrier16": ptx("bar.sync", "T.uint32(16)", "T.uint32(128)"),
    "barrier_of_100": ptx("bar.sync", "T.uint32(1)", "T.uint32(100)"),
    "half_mask": ptx("bar.warp.sync", "T.uint32(0xFFFF)"),
    "flag": signal("release.cta", "acquire.cta"),
    "flag_relaxed_store": signal("relaxed.cta", "acquire.cta"),
    "flag_relaxed_load": signal("release.cta", "relaxed.cta"),
    "flag_fenced": signal("relaxed.cta", "relaxed.cta", *FENCES),
    "flag_volatile": signal("volatile", "volatile"),
    "flag_volatile_fenced": signal("volatile", "volatile", *FENCES),
    "volatile_buffer": volatile_signal(FENCES[1]),
    "volatile_buffer_half_fenced": volatile_signal("T.evaluate(0)"),
    "named": ptx("bar.sync", "T.uint32(1)", "T.uint32(128)"),
    "named_by_part_of_a_warp": under(
        "if tx != 5:", ptx("bar.sync", "T.uint32(1)", "T.uint32(128)")
    ),
    "other_counts": ptx("bar.sync", "T.uint32(1)", "T.uint32(128 - tx // 32 % 2 * 64)"),
    "some_reduce": under("if tx < 64:", ptx("bar.red.popc.u32", "r[0]", "T.uint32(1)", "tx < 5"))
    + f"\n{under('else:', ptx('bar.sync', 'T.uint32(1)'))}",
    "global_as_shared": ptx("ld.shared.f32", "d[0]", "A.ptr_to([0, tx])"),
    "ldmatrix_of_global": ptx("ldmatrix.sync.aligned.m8n8.x1.b16", "r[0]", "A.ptr_to([0, 0])"),
    "uniform": ptx("ldu.global.f32", "d[0]", "A.ptr_to([0, tx // 32])"),
    "not_uniform": ptx("ldu.global.f32", "d[0]", "A.ptr_to([0, tx // 16])"),
    "prefetch": leader(ptx("cp.async.bulk.prefetch.L2.global", "A.data", "T.uint32(32)")),
    "prefetch_24": leader(ptx("cp.async.bulk.prefetch.L2.global", "A.data", "T.uint32(24)")),
    "arrive_with_state": ptx("mbarrier.arrive.shared.b64", "state", BAR),
    "test_state": ptx("mbarrier.test_wait.shared.b64", "r[0]", BAR, "state"),
}
WGMMA = "fill describe "
VERDICTS = {
    # Copies that an mbarrier tracks
    "init copy track wait read": "",
    "init copy track sync read": "pending-copy",
    "init copy track read_own": "pending-copy",
    "init copy track copy wait": "pending-copy",
    "init copy track_only arrive wait read": "",
    "init copy track group wait_group sync read": "",
    "init copy group track wait_group read_own": "",
    "init copy track wait_group read_own": "pending-copy",
    "init copy track sync group wait_group read": "pending-copy",
    "init init_second copy track track_second wait_second read": "",
    "init write copy_h track wait read": "read-after-write",
    "init copy_h track wait proxy describe fence mma commit done result": "",
    "init copy_h track proxy wait describe fence mma commit done result": "missing-proxy-fence",
    # Relaxed operations and fences
    "init write arrive poll read": "",
    "init write relaxed wait read": "read-after-write",
    "init write release relaxed wait read": "",
    "init write threadfence relaxed wait read": "",
    "init write acquire relaxed wait read": "read-after-write",
    "init release write relaxed wait read": "read-after-write",
    "init write arrive poll_relaxed read": "read-after-write",
    "init write arrive poll_relaxed acquire read": "",
    "init write arrive poll_relaxed release read": "read-after-write",
    "flag": "",
    "flag_fenced": "",
    "flag_volatile_fenced": "",
    "flag_volatile": "read-after-write",
    "volatile_buffer": "",
    "volatile_buffer_half_fenced": "read-after-write",
    "flag_relaxed_store": "read-after-write",
    "flag_relaxed_load": "read-after-write",
    # One instruction whose threads arrive on different mbarriers
    "init_halves write arrive_by_halves wait wait_second read": "",
    "init_halves write arrive_by_halves wait read": "read-after-write",
    # The life of an mbarrier
    "init init": "live-mbarrier",
    "init inval init arrive wait": "",
    "init store_bar": "live-mbarrier",
    "init load_bar": "live-mbarrier",
    "init store_beside arrive wait": "",
    "init inval store_bar": "",
    "init inval arrive": "invalid-mbarrier",
    "init0": "invalid-mbarrier",
    "init1 arrive2": "invalid-mbarrier",
    "init no_complete": "",
    "init1 no_complete": "invalid-mbarrier",
    "init arrive wait arrive wait1": "",
    "init arrive sync arrive": "invalid-mbarrier",
    "init1 expect bulk wait read": "",
    "init arrive_with_state wait test_state": "",
    "init arrive_with_state wait sync arrive wait1 test_state": "invalid-mbarrier",
    # A wgmma's registers
    WGMMA + "fence mma mma commit pin done pin result": "",
    WGMMA + "fence mma commit result done": "pending-register",
    WGMMA + "fence mma commit zero done": "pending-register",
    WGMMA + "fence mma done result": "pending-register",
    WGMMA + "fence mma commit mma_other commit all_but_one result done": "",
    WGMMA + "fence mma commit mma_other commit all_but_one result_other": "pending-register",
    WGMMA + "mma commit done": "missing-wgmma-fence",
    WGMMA + "zero fence mma commit done": "",
    WGMMA + "fence zero mma commit done": "missing-wgmma-fence",
    WGMMA + "fence mma commit done mma commit done result": "",
    WGMMA + "fence mma commit done result mma commit done": "missing-wgmma-fence",
    WGMMA + "fence mma mma_wide commit done": "missing-wgmma-fence",
    WGMMA + "fence mma fence mma_wide commit done": "",
    WGMMA + "left fence mma_left mma_left commit done left result": "",
    WGMMA + "fence left mma_left commit done": "missing-wgmma-fence",
    WGMMA + "left fence mma_left commit left done": "pending-register",
    WGMMA + "fence some_fence mma commit done": "divergent-warpgroup",
    # Operands
    "copy_too_much group wait_group": "invalid-operand",
    "barrier16": "invalid-operand",
    "barrier_of_100": "invalid-operand",
    "half_mask": "invalid-operand",
    "write named read": "",
    "named_by_part_of_a_warp": "divergent-barrier",
    "other_counts": "invalid-operand",
    "some_reduce": "invalid-operand",
    "global_as_shared": "invalid-operand",
    "ldmatrix_of_global": "invalid-operand",
    "uniform": "",
    "not_uniform": "invalid-operand",
    "prefetch": "",
    "prefetch_24": "misaligned",
}


@pytest.mark.parametrize("words", VERDICTS)
def test_verdict(words):
    func = kernel(BUFFERS + "\n".join(WORDS[word] for word in words.split()))
    result = check(func, "sm_90a", [A, A * 0], ON)
    assert {finding.kind for finding in result.findings} == set(VERDICTS[words].split())
    if words.endswith(" read") and not result.findings:
        assert (result.outputs[1][0] == A[0, ::-1]).all()
