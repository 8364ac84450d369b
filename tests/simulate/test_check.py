"""What check finds, what it lets pass, and what it refuses."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import tvm

from tvm_smem_merge import CheckError, check, plan

from ..helpers.kit import ON, STOCK, TWO_PHASES, config, kernel
from ..helpers.samples import SAMPLES

A = np.random.default_rng(0).integers(0, 100, (8, 64)).astype("float32")
TX = np.arange(64)
# With these, the kernel that runs is the kernel as written.
BARE = {"tirx.disable_storage_rewrite": True}
AS_WRITTEN = [
    "s_tir.ThreadSync",
    "s_tir.CompactBufferAllocation",
    "s_tir.MergeSharedMemoryAllocations",
]


def run(body, given=ON, **how):
    return check(kernel(body), "sm_80", [A, np.zeros_like(A), 3], given, **how)


def as_written(body, **how):
    with tvm.transform.PassContext(disabled_pass=AS_WRITTEN):
        return run(f"a: float32[64]\n{body}", BARE, **how)


def kinds(result):
    return [finding.kind for finding in result.findings]


COPY = (
    'T.s_tir.cp_async_raw("float32", a.data, tx, A.data, tx, 4)\nT.ptx.cp.async_.commit_group()\n'
)
WAIT = "T.ptx.cp.async_.wait_group({})\n"
FILL = "a[tx] = A[0, tx]\n"
ATOMIC = 'T.evaluate(T.call_extern("float32", "atomicAdd", T.address_of(a[0]), A[0, tx]))\n'
POOL = """buf_shmem = T.alloc_buffer((512,), "uint8", scope="shared")
p = T.decl_buffer((64,), "float32", data=T.address_of(buf_shmem[0]))
q = T.decl_buffer((64,), "float32", data=T.address_of(buf_shmem[{}]))
"""

VERDICTS = {
    "a barrier parts them": (FILL + "sync()\nX[0, tx] = a[flip]", []),
    "a thread's own element": (FILL + "X[0, tx] = a[tx]\na[tx] = 0", []),
    "read after write": (FILL + "X[0, tx] = a[flip]", ["read-after-write"]),
    "within a warp": (FILL + "X[0, tx] = a[tx ^ 1]", ["read-after-write"]),
    "across a shuffle": (
        FILL + "X[1, tx] = T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), A[1, tx], 1, 32, 32)\n"
        "X[0, tx] = a[tx ^ 1]",
        ["read-after-write"],
    ),
    "one race among many harmless reads": (
        FILL + "sync()\nif tx == 50:\n    X[1, 0] = a[5]\nX[0, tx] = a[tx ^ 1]\n"
        "T.cuda.warp_sync()\na[tx] = 0",
        ["write-after-read"],
    ),
    "a race that the thread's own read follows": (
        FILL + "sync()\nif tx == 6:\n    X[1, 0] = a[5]\nX[0, tx] = a[tx]\na[tx] = 0",
        ["write-after-read"],
    ),
    "write after read": (FILL + "sync()\nX[0, tx] = a[flip]\na[tx] = 0", ["write-after-read"]),
    "write after write": (FILL + "a[flip] = A[1, tx]", ["write-after-write"]),
    "in one statement": ("a[0] = A[0, tx]", ["write-after-write"]),
    "of one value": ("a[0] = A[0, 0]", []),
    "across a back edge": (
        "for k in range(2):\n    a[tx] = A[k, tx]\n    sync()\n    X[k, tx] = a[flip]",
        ["write-after-read"],
    ),
    "between arms": (
        "if tx < 32:\n    a[tx] = 1\nelse:\n    X[0, tx] = T.min(a[flip], 0)",
        ["read-after-write"],
    ),
    "atomics": (FILL + "sync()\n" + ATOMIC, []),
    "an atomic and a read": (FILL + "sync()\n" + ATOMIC + "X[0, tx] = a[0]", ["read-after-write"]),
    "a copy waited for": (COPY + WAIT.format(0) + "X[0, tx] = a[tx]", []),
    "a copy not waited for": (
        FILL + COPY + WAIT.format(1) + "sync()\nX[0, tx] = a[tx]",
        ["pending-copy"],
    ),
    "another thread's copy": (
        COPY + "sync()\n" + WAIT.format(0) + "X[0, tx] = a[flip]",
        ["read-after-write"],
    ),
    "undefined in the output": ("X[0, tx] = a[tx] * 2", ["undefined"]),
    "undefined in a branch": ("if a[tx] > 0:\n    X[0, tx] = 1", ["undefined"]),
    "undefined but not chosen": ("X[0, tx] = T.Select(n > 9, a[tx], T.float32(0))", []),
    "undefined but overwritten": ("X[0, tx] = a[tx]\nsync()\nX[0, tx] = 1", []),
    "out of bounds": ("a[tx + n] = 1", ["out-of-bounds"]),
    "out of an argument": ("X[n + 5, tx] = 1", ["out-of-bounds"]),
    "out of a buffer but in the pool": (POOL.format(256) + "p[tx + n] = 1", ["out-of-bounds"]),
    "misaligned": (POOL.format(2) + "q[tx] = 1", ["misaligned"]),
    "a misaligned vector": (
        POOL.format(4) + "if tx < 16:\n    q[T.ramp(tx * 4, 1, 4)] = T.Broadcast(T.float32(1), 4)",
        ["misaligned"],
    ),
    "clobbered": (
        POOL.format(0) + "p[tx] = 1\nsync()\nq[tx] = 2\nsync()\nX[0, tx] = p[tx]",
        ["clobbered-read"],
    ),
    "left by another buffer": (
        POOL.format(0) + "q[tx] = 2\nsync()\nX[0, tx] = p[tx]",
        ["undefined"],
    ),
    "a barrier in an arm": ("if tx < 32:\n    sync()", ["divergent-barrier"]),
    "a barrier after a return": (
        "if tx < 32:\n    T.thread_return()\nsync()",
        ["divergent-barrier"],
    ),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    body, expected = VERDICTS[name]
    assert kinds(as_written(body)) == expected


def test_lockstep_orders_a_warp_and_nothing_more():
    assert kinds(as_written(FILL + "X[0, tx] = a[tx ^ 1]", lockstep=True)) == []
    assert kinds(as_written(FILL + "X[0, tx] = a[tx ^ 32]", lockstep=True)) == ["read-after-write"]


def test_a_finding_names_all_that_is_needed_to_mend_it():
    (finding,) = run(TWO_PHASES, STOCK).findings
    assert (finding.kind, finding.kernel) == ("write-after-read", "main_kernel")
    assert (finding.buffers, finding.threads, finding.bytes) == (("a", "b"), (63, 0), range(4))
    assert "= a[63 - " in finding.statements[0] and finding.statements[1].startswith("b[")
    assert all(
        str(part) in str(finding) for part in ("'a', 'b'", "63, 0", "0 to 3", *finding.statements)
    )


def test_repeats_are_folded():
    (finding,) = as_written("for k in T.unroll(4):\n    X[k + n + 5, tx] = 1").findings
    assert finding.count == 4


VALUES = {
    "X[0, tx] = T.Cast('float32', T.truncdiv(tx - 9, 4) + (tx - 9) % 5)": np.trunc((TX - 9) / 4)
    + (TX - 9) % 5,
    "X[0, tx] = T.sqrt(A[0, tx])": np.sqrt(A[0]),
    "X[0, tx] = T.Cast('float32', T.Cast('int8', tx * 9))": (TX * 9).astype("int8"),
    "X[0, tx] = T.tvm_warp_shuffle_down(T.tvm_warp_activemask(), A[0, tx], 3, 32, 32)": A[
        0, np.where(TX % 32 < 29, TX + 3, TX)
    ],
    "X[0, tx] = T.tvm_warp_shuffle_up(T.uint32(0xFFFFFFFF), A[0, tx], 3, 8, 32)": A[
        0, np.where(TX % 8 < 3, TX, TX - 3)
    ],
    "X[0, tx] = T.tvm_warp_shuffle(T.uint32(0xFFFFFFFF), A[0, tx], 5, 32, 32)": A[
        0, TX // 32 * 32 + 5
    ],
    """for k in range(tx):
    if k % 2 == 0:
        continue
    if k > 9:
        break
    X[0, tx] += 1""": np.minimum(TX // 2, 5),
    "while X[0, tx] < tx:\n    X[0, tx] += 7": -(-TX // 7) * 7,
    """s: int4[128]
for j in range(2):
    s[tx * 2 + j] = T.Cast('int4', tx + j)
X[0, tx] = T.Cast('float32', s[flip * 2 + 1])""": (72 - TX) % 16 - 8,
    SAMPLES["a reduction's scratch"][0]: A[0].sum() - A[0, ::-1],
}


@pytest.mark.parametrize("body", VALUES, ids=range(len(VALUES)))
def test_values(body):
    result = run(body)
    assert result.findings == []
    np.testing.assert_array_equal(result.outputs[1][0], VALUES[body])


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_is_as_right_merged_as_unmerged(name):
    body = SAMPLES[name][0]
    buffers = plan(kernel(body), "sm_80").kernels[0].buffers
    own_bytes = config(pools={each.name: each.name for each in buffers})
    spans = sorted(
        each.drawn_at
        for each in plan(kernel(body), "sm_80", own_bytes).kernels[0].buffers
        if each.size
    )
    assert all(low[1] <= high[0] for low, high in pairwise(spans))
    merged, unmerged = run(body), run(body, own_bytes)
    assert merged.findings == unmerged.findings == []
    np.testing.assert_array_equal(merged.outputs[1], unmerged.outputs[1])


TWO_KERNELS = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(a: T.handle, x: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n + 1,), "int32")
    X = T.match_buffer(x, (n,), "int32")
    between = T.alloc_buffer((n,), "int32")
    with T.launch_thread("blockIdx.x", n) as i:
        between[i] = A[i + 1] - A[i]
    with T.launch_thread("threadIdx.x", n) as j:
        s = T.alloc_buffer((n,), "int32", scope="shared.dyn")
        s[j] = between[j]
        X[j] = s[n - 1 - j]
""")
SQUARES, FIVE = np.arange(6, dtype="int32") ** 2, np.zeros(5, "int32")


def test_several_kernels_of_symbolic_size_leave_the_arguments_alone():
    result = check(TWO_KERNELS, "sm_80", [SQUARES, FIVE], ON)
    assert (result.findings, result.outputs[1].tolist()) == ([], [9, 7, 5, 3, 1])
    assert not FIVE.any()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ([SQUARES], ValueError, "expected 2 arguments"),
        ([SQUARES, FIVE[:4]], ValueError, r"'A' must have shape \(n \+ 1\), not \(6,\)"),
        ([SQUARES, FIVE.astype("int64")], TypeError, "'X' must be an array of int32, not int64"),
        ([SQUARES, 5], TypeError, "'X' must be an array"),
    ],
)
def test_wrong_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        check(TWO_KERNELS, "sm_80", arguments, ON)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ('T.call_extern("void", "mystery", tx)', "the function mystery"),
        ("T.ptx.tcgen05.fence__before_thread_sync()", "tcgen05"),
    ],
)
def test_what_is_not_modelled_is_refused_even_if_it_is_never_reached(body, name):
    with pytest.raises(CheckError, match=f"does not model {name}"):
        run(f"if n > 9:\n    {body}")


def test_a_long_kernel_is_stopped():
    with pytest.raises(CheckError, match="after 1,000 steps"):
        run("for i in range(5000):\n    X[0, tx] += 1", max_steps=1000)


def test_memory_does_not_grow_with_a_loop():
    def peak(trips):
        tracemalloc.start()
        run(f"a: float32[64]\n{FILL}sync()\nfor i in range({trips}):\n    X[0, tx] += a[tx]")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(6000) < 1.2 * peak(3000)


def test_copies_that_are_never_waited_for_are_stopped():
    with pytest.raises(CheckError, match="copies that were never waited for"):
        as_written(f"while n > 0:\n    {COPY.splitlines()[0]}")
