"""For each proof that the analyses refuse, a kernel that would go wrong if they granted it.

With the flag alone, a proof that is wrong lets two buffers share bytes too soon, or puts a barrier
where not all threads come.
"""

import textwrap

import numpy as np
import pytest

from tvm_smem_merge import check

from ..helpers.kit import ON, tirx_kernel

A = np.random.default_rng(0).integers(1, 9, (8, 64)).astype("float32")
TX = np.arange(64)
LOAD = 'T.ptx["cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"]'
STORE = 'T.ptx["cp.async.bulk.global.shared::cta.bulk_group"]'
WGMMA = 'T.ptx["wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"]'
WORDS = {
    "INIT": "T.ptx.mbarrier.init.shared.b64",
    "ARRIVE_AND_EXPECT": "T.ptx.mbarrier.arrive.expect_tx.shared.b64",
    "ARRIVE": "T.ptx.mbarrier.arrive.shared.b64",
    "EXPECT": "T.ptx.mbarrier.expect_tx.shared.b64",
    "WAIT_FOR_STORES": "T.ptx.cp.async_.bulk.wait_group",
    "WAIT": "T.cuda.mbarrier_wait",
    "COMMIT": "T.ptx.cp.async_.bulk.commit_group",
    "FENCE": "T.ptx.fence.proxy.async_.shared__cta",
    "DESCRIBE": "T.cuda.wgmma.encode_matrix_descriptor",
    "LOAD()": f"{LOAD}(t.data, A.data, ROW, BAR)",
    "STORE()": f"{STORE}(X.ptr_to([7, 0]), t.data, ROW)",
    "BAR": "bar.ptr_to([0])",
    "ROW": "T.uint32(256)",
    "ONE": "T.uint32(1)",
}


def output(*parts, threads=64):
    """Run the parts of a kernel in turn under the flag, and return X if there is no finding."""
    body = "\n".join(textwrap.dedent(part).strip() for part in parts)
    for word, meaning in WORDS.items():
        body = body.replace(word, meaning)
    a = np.tile(A, threads // 64)
    result = check(tirx_kernel(body, threads), "sm_90a", [a, a * 0, 3], ON)
    assert not result.findings, result.findings[0].kind
    return result.outputs[1]


# After each kernel below, another buffer is used, which must not be given the bytes of t.
ANOTHER_BUFFER = """
    u: float32[64]
    sync()
    u[tx] = A[2, tx]
    sync()
    X[2, tx] = u[flip]
"""
AN_MBARRIER = """
    bar: uint64[2]
    t: float32[64]
    if tx == 0:
        INIT(BAR, T.uint32({}))
        INIT(bar.ptr_to([1]), ONE)
    sync()
"""
ONE_PHASE = """
    if tx == 0:
        ARRIVE_AND_EXPECT(BAR, ROW)
        LOAD()
"""
# In each, a wait seems to cover the load into t, which is in fact still in flight.
WAITS = {
    # The other mbarrier's wait returns at once.
    "an mbarrier that is chosen at run time": """
        WAIT(bar.ptr_to([n % 2]), n % 2)
    """,
    # No thread runs these waits.
    "a condition on the arguments": """
        if n > 5:
            WAIT(BAR, 0)
    """,
    "a condition that is loaded [needs ring-unknown-value]": """
        if A[0, tx] < 0.0:
            WAIT(BAR, 0)
    """,
    "a loop of unknown length [reaches ring-loop-length]": """
        for i in range(n - 3):
            WAIT(BAR, 0)
    """,
    "a loop that is left early": """
        for i in range(2):
            if i == 0:
                break
            WAIT(BAR, 0)
    """,
    "a jump under a condition that is loaded": """
        for i in range(2):
            if A[0, 0] > 0.0:
                break
            WAIT(BAR, 0)
    """,
    # The pointer was bound while the local still chose the other mbarrier.
    "an mbarrier that was chosen earlier [reaches ring-address]": """
        if tx == 0:
            ARRIVE(bar.ptr_to([1]), ONE)
        which = T.alloc_local((1,), "int32")
        which[0] = 1
        chosen = T.bind(T.address_of(bar[which[0]]))
        which[0] = 0
        WAIT(chosen, 0)
    """,
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_in_vain_frees_no_bytes(name):
    x = output(AN_MBARRIER.format(1), ONE_PHASE, WAITS[name], ANOTHER_BUFFER)
    assert (x[2] == A[2, ::-1]).all(), "wrong output"


# Each wait comes before the load. With a parity of 0 it would be a wait for the load's phase.
PARITIES = {
    # The wait is for the phase before the first, and returns at once.
    "the other parity": "WAIT(BAR, 1)",
    # The same, for a parity that is known only at run time.
    "a parity that is loaded": 'WAIT(BAR, T.Cast("int32", T.min(A[0, 0], 1.0)))',
    # The parity is 1 by now, although the branch cannot be followed.
    "a parity that a branch changes": """
        parity = T.alloc_local((1,), "int32")
        parity[0] = 0
        if A[0, 0] > 0.0:
            parity[0] = 1
        WAIT(BAR, parity[0])
    """,
    # The same, where it is written under another name.
    "a parity that a view changes": """
        parity = T.alloc_local((1,), "int32")
        parity[0] = 0
        same = T.decl_buffer((1,), "uint32", data=parity.data, scope="local")
        same[0] = ONE
        WAIT(BAR, parity[0])
    """,
    # The second element is no later value of the first.
    "a parity in an array": """
        parity = T.alloc_local((2,), "int32")
        parity[0] = 1
        parity[1] = 0
        WAIT(BAR, parity[0])
    """,
}


@pytest.mark.parametrize("name", PARITIES)
def test_a_wait_for_the_other_parity_frees_no_bytes(name):
    x = output(AN_MBARRIER.format(1), PARITIES[name], "sync()", ONE_PHASE, ANOTHER_BUFFER)
    assert (x[2] == A[2, ::-1]).all(), "wrong output"


# In each, all threads wait for a phase that has ended, and a load is not part of it.
# The number is that of the arrivals which make a phase.
PHASES = {
    # No phase expects the load's bytes.
    "a load that is not expected": (
        1,
        """
        if tx == 0:
            ARRIVE(BAR, ONE)
        sync()
        if tx == 0:
            LOAD()
        WAIT(BAR, 0)
        """,
    ),
    # The same, as the instruction that would expect them does not run.
    "an expectation with a predicate": (
        1,
        """
        if tx == 0:
            EXPECT(BAR, ROW, pred=n > 5)
            ARRIVE(BAR, ONE)
            LOAD()
        WAIT(BAR, 0)
        """,
    ),
    # The bytes are expected by the second phase, at which no thread arrives.
    "a load that is expected with no arrival": (
        1,
        """
        if tx == 0:
            ARRIVE(BAR, ONE)
            EXPECT(BAR, ROW)
            LOAD()
        WAIT(BAR, 0)
        """,
    ),
    # The same, where only one of two arrivals comes.
    "a load in half a phase": (
        2,
        """
        if tx == 0:
            ARRIVE(BAR, T.uint32(2))
            WAIT(BAR, 0)
            ARRIVE_AND_EXPECT(BAR, ROW)
            LOAD()
        WAIT(BAR, 0)
        """,
    ),
    # The load is in the second phase, and only the first is waited for.
    "a load in the next phase": (
        1,
        """
        if tx == 0:
            ARRIVE(BAR, ONE)
        WAIT(BAR, 0)
        sync()
        if tx == 0:
            ARRIVE_AND_EXPECT(BAR, ROW)
            LOAD()
        """,
    ),
    # The same, where the first arrival is made by an instruction that is not followed.
    "a phase that another user ends": (
        1,
        """
        if tx == 0:
            T.ptx["cp.async.mbarrier.arrive.noinc.shared.b64"](BAR)
        WAIT(BAR, 0)
        sync()
        if tx == 0:
            ARRIVE_AND_EXPECT(BAR, ROW)
            LOAD()
        """,
    ),
}


@pytest.mark.parametrize("name", PHASES)
def test_a_phase_frees_only_its_own_loads(name):
    arrivals, body = PHASES[name]
    assert (output(AN_MBARRIER.format(arrivals), body, ANOTHER_BUFFER)[2] == A[2, ::-1]).all(), (
        "wrong output"
    )


A_TILE = """
    t: float32[64]
    t[tx] = A[1, tx]
    FENCE()
    sync()
"""
# In each, a wait seems to cover the bulk store, which may in fact still read t.
STORES = {
    # A wait ends only what has been committed.
    "no commit": """
        if tx == 0:
            STORE()
            WAIT_FOR_STORES(0)
    """,
    # The wait leaves the last group in flight.
    "a wait that leaves a group": """
        if tx == 0:
            STORE()
            COMMIT()
            WAIT_FOR_STORES(1)
    """,
    # Each kind of operation has groups of its own.
    "a wait of another kind": """
        if tx == 0:
            STORE()
            COMMIT()
        T.ptx.cp.async_.wait_group(0)
    """,
    # Groups are a thread's own.
    "a wait by another thread": """
        if tx == 0:
            STORE()
            COMMIT()
        if tx == 1:
            WAIT_FOR_STORES(0)
    """,
    # The same, in the other arm of one branch.
    "a wait in the other arm": """
        if tx == 0:
            STORE()
            COMMIT()
        else:
            WAIT_FOR_STORES(0)
    """,
    # The thread does not come to these waits.
    "a wait with a predicate": """
        if tx == 0:
            STORE()
            COMMIT()
            WAIT_FOR_STORES(0, pred=n > 5)
    """,
    "a wait in a loop that does not run": """
        if tx == 0:
            STORE()
            COMMIT()
            for i in range(n - 3):
                WAIT_FOR_STORES(0)
    """,
    "a wait after a jump": """
        for i in range(2):
            if tx == 0:
                STORE()
                COMMIT()
            if n == 3:
                break
            WAIT_FOR_STORES(0)
    """,
}


@pytest.mark.parametrize("name", STORES)
def test_a_store_holds_its_source_until_a_wait_is_sure(name):
    x = output(A_TILE, STORES[name], ANOTHER_BUFFER)
    assert (x[2] == A[2, ::-1]).all() and (x[7] == A[1]).all()


# A wgmma reads t through the descriptor d[0], after u has been used. So u must not take t's bytes.
TWO_TILES = """
    t: float16[1024]
    s: float16[1024]
    d = T.alloc_local((1,), "uint64")
    e = T.alloc_local((2,), "uint64")
    total = T.alloc_local((4,), "float32")
    for i in range(8):
        t[i * 128 + tx] = T.float16(2)
        s[i * 128 + tx] = T.float16(3)
    FENCE()
    sync()
"""
PRODUCT = f"""
    u: float32[1024]
    for i in range(8):
        u[i * 128 + tx] = A[i, tx]
    sync()
    X[2, tx] = u[flip]
    FENCE()
    sync()
    T.ptx.wgmma.fence.sync.aligned()
    {WGMMA}(total[0], total[1], total[2], total[3], {{0}}, {{0}}, False, 1, 1, 0, 0)
    T.ptx.wgmma.commit_group.sync.aligned()
    T.ptx.wgmma.wait_group.sync.aligned(0)
    X[0, tx] = total[0]
"""
OF_T, OF_S = (f"DESCRIBE(T.address_of({{}}), {tile}.data, 8, 16, 0)" for tile in "ts")
DESCRIPTORS = {
    # It is copied from another local.
    "a copy": (f"{OF_T.format('e[0]')}\nd[0] = e[0]", "d[0]"),
    # It is copied over a later encoding.
    "a copy over an encoding": (
        f"{OF_T.format('e[0]')}\n{OF_S.format('d[0]')}\nd[0] = e[0]",
        "d[0]",
    ),
    # The later encoding does not run.
    "an encoding in a branch": (
        f"{OF_T.format('d[0]')}\nif n > 5:\n    {OF_S.format('d[0]')}",
        "d[0]",
    ),
    # The later encoding is of another element.
    "an array": (f"{OF_T.format('e[0]')}\n{OF_S.format('e[1]')}", "e[0]"),
    # It passes through memory, where it is not followed.
    "a copy through shared memory": (
        f"kept: uint64[128]\n{OF_T.format('e[0]')}\nkept[tx] = e[0]\nsync()\nd[0] = kept[flip]",
        "d[0]",
    ),
    # It is encoded into such memory.
    "an encoding in shared memory": (
        f"kept: uint64[128]\n{OF_T.format('kept[tx]')}\nsync()\nd[0] = kept[flip]",
        "d[0]",
    ),
}


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_a_descriptor_keeps_its_tile_live(name):
    encoding, descriptor = DESCRIPTORS[name]
    x = output(TWO_TILES, encoding, PRODUCT.format(descriptor), threads=128)
    assert (x[0] == 16 * 2 * 2).all(), "wrong output"


def test_a_descriptor_that_is_encoded_for_the_next_iteration_keeps_its_tile_live():
    body = f"{PRODUCT.format('d[0]')}    sync()\n    {OF_T.format('d[0]')}"
    x = output(TWO_TILES, OF_S.format("d[0]"), f"for k in range(2):{body}", threads=128)
    assert (x[0] == 16 * 2 * 2).all(), "wrong output"


TWO_PHASES = """
    a: float32[64]
    b: float32[64]
    a[tx] = A[0, tx]
    sync()
    X[0, tx] = a[flip]
    b[tx] = A[1, tx]
    sync()
    X[1, tx] = b[flip]
    sync()
"""
# Each seems to write all of a again, so that b could have had its bytes. It writes only these.
WRITES = {
    "half of the threads": ("if tx < 32:\n    a[tx] = 0.0", TX < 32),
    "a guard on the arguments": ("if tx < n:\n    a[tx] = 0.0", TX < 3),
    "a guard that is loaded": ("if A[3, tx] < 4.0:\n    a[tx] = 0.0", A[3] < 4),
    "one arm of two": ("if tx < n:\n    a[tx] = 0.0\nelse:\n    X[3, tx] = 1.0", TX < 3),
    "another index": ("a[tx // 2] = 0.0", TX < 32),
    "an index that is loaded": ('a[T.Cast("int32", A[3, tx])] = 0.0', np.isin(TX, A[3])),
    "a loop that does not run": ("for i in range(n - 3):\n    a[tx] = 0.0", TX < 0),
    "a jump between two halves": (
        """
        for i in range(2):
            if tx < 32:
                a[tx] = 0.0
            if n == 3:
                break
            a[tx] = 0.0
            X[3, tx] = a[tx]
        """,
        TX < 32,
    ),
    "a write in a loop that is left early": (
        "for i in range(2):\n    if tx >= n:\n        break\n    a[tx] = 0.0",
        TX < 3,
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_partial_write_keeps_the_other_elements(name):
    write, written = WRITES[name]
    x = output(TWO_PHASES, write, "sync()\nX[2, tx] = a[tx]")
    assert (x[2] == np.where(written, 0, A[0])).all(), "wrong output"


def test_a_read_at_an_unknown_index_may_be_of_the_old_elements():
    rest = "if tx < 32:\n    a[tx] = 0.0\nsync()\nX[2, tx] = a[(tx + n) % 64]"
    expected = np.roll(np.where(TX < 32, 0, A[0]), -3)
    assert (output(TWO_PHASES, rest)[2] == expected).all(), "wrong output"


def test_the_first_iteration_of_a_loop_does_not_write_what_the_whole_loop_does():
    body = """
        a: float32[128]
        b: float32[128]
        for i in range(2):
            a[i * 64 + tx] = A[i, tx]
        X[3, tx] = a[tx]
        for i in range(2):
            b[i * 64 + tx] = A[2 + i, tx]
        sync()
        X[2, tx] = b[flip] + b[64 + flip]
        sync()
        for i in range(2):
            a[i * 64 + tx] = 0.0
            X[i, tx] = a[64 + tx]
    """
    assert (output(body)[0] == A[1]).all(), "wrong output"


# BOTH uses a and then b, which could share their bytes only with a barrier that some threads would
# miss. Each kernel comes with the threads that run it.
BOTH = "a[tx] = A[0, tx]; X[0, tx] = a[tx]; b[flip] = A[1, tx]; X[1, tx] = b[flip]"
DIVERGENT = {
    "a branch on the thread": ("if tx < 40:\n    BOTH", TX < 40),
    "a branch on a load": ("if A[3, tx] < 4.0:\n    BOTH", A[3] < 4),
    "a loop of the thread's own length": ("for i in range(tx % 2):\n    BOTH", TX % 2 == 1),
    "a jump": ("for i in range(2):\n    if tx >= 40:\n        break\n    BOTH", TX < 40),
    "a jump under a uniform branch": (
        """
        for i in range(2):
            if i == 1:
                if tx >= 40:
                    continue
            BOTH
        """,
        TX >= 0,
    ),
    # The condition is uniform, but only the threads that are still in the loop return.
    "a return after some threads have jumped": (
        """
        for i in range(2):
            if i == 1:
                T.thread_return()
            if tx >= 40:
                break
        BOTH
        """,
        TX >= 40,
    ),
    # These two barriers are never reached, and so say nothing of the branch.
    "a barrier in a loop that does not run": (
        """
        if tx < 40:
            for i in range(n - 3):
                sync()
            BOTH
        """,
        TX < 40,
    ),
    "a barrier after a jump": (
        """
        for i in range(2):
            if tx < 40:
                if n == 3:
                    break
                sync()
            BOTH
        """,
        TX >= 40,
    ),
}


@pytest.mark.parametrize("name", DIVERGENT)
def test_no_barrier_goes_where_some_threads_do_not_come(name):
    body, run = DIVERGENT[name]
    x = output("a: float32[64]\nb: float32[64]", body.replace("BOTH", BOTH))
    assert (x[:2] == np.where(run, A[:2], 0)).all(), "wrong output"


def test_a_barrier_in_each_warps_arm_is_no_sign_that_all_threads_are_there():
    body = f"""
        a: float32[128]
        b: float32[128]
        T.cuda.warpgroup_sync(1)
        if tx < 32:
            {BOTH}
            sync()
        else:
            sync()
        sync()
    """
    x = output(body, threads=128)
    assert (x[:2, :32] == A[:2, :32]).all(), "wrong output"
