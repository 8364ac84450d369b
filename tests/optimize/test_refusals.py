"""For each refusal of an optimisation, a kernel that would go wrong without it.

Each kernel is compared with stock TVM's build of it. It also names the refusal that it reaches, or
else some change must be made to it, so that it would not pass with the optimiser turned off. In the
few cases with ``[no copy]``, the point is that the statement is not even taken for a copy.
"""

import re
import warnings

import pytest

from tvm_smem_merge import MergeWarning
from tvm_smem_merge.passes.module import collecting

from ..helpers import breakages, refusals
from ..helpers.kit import assert_is_as_stock, config, kernel, source, tirx_kernel, within


@pytest.fixture(autouse=True)
def _is_refused_or_changed(request):
    with collecting() as outcomes:
        yield
    is_changed = any(note.made for outcome in outcomes for note in outcome.version.notes)
    assert (
        is_changed
        or "[no copy]" in request.node.name
        or refusals.named_by(request.node, refusals.ANY)
    )


# Joining the arms of a branch makes each pair of stores one store, which tests the condition anew.
BRANCHES = {
    # The variable would be loaded again, after the store that changes it.
    "an arm that reads shared memory [needs remap-divergent]": """
        a: float32[64]
        b: float32[64]
        a[tx] = T.Cast("float32", tx)
        if tx < n:
            old = T.bind(a[tx])
            a[tx] = A[0, tx]
            b[tx] = old
        else:
            a[tx] = 0.0
            b[tx] = 0.0
        X[0, tx] = a[flip] + b[flip]
    """,
    # The first store changes the condition, so the second would take the other arm.
    "a condition on a local [needs written-meanwhile]": """
        a: float32[64]
        turn = T.alloc_local((1,), "int32")
        turn[0] = tx % 2
        if turn[0] == 0:
            turn[0] = 1
            a[tx] = A[0, tx]
        else:
            turn[0] = 0
            a[tx] = 0.0
        X[0, tx] = a[flip]
    """,
    # The store that has no partner would be lost.
    "a longer arm [needs copy-mask-varies]": """
        a: float32[64]
        if tx < n:
            a[tx] = A[0, tx]
        else:
            a[tx] = 0.0
            X[1, tx] = 7.0
        X[0, tx] = a[flip]
    """,
    # Both stores of the second pair would be lost.
    "a pair that does not match [needs copy-mask-varies]": """
        a: float32[64]
        if tx < n:
            a[tx] = A[0, tx]
            X[1, tx] = 6.0
        else:
            a[tx] = 0.0
            X[2, tx] = 7.0
        X[0, tx] = a[flip]
    """,
    # The second arm would fill a row too many.
    "loops of two lengths [needs remap-divergent]": """
        a: float32[192]
        a[128 + tx] = 5.0
        if tx < n:
            for i in range(3):
                a[i * 64 + tx] = A[i, tx]
        else:
            for i in range(2):
                a[i * 64 + tx] = 0.0
        X[0, tx] = a[flip] + a[128 + flip]
    """,
    # The zeros would go to the first arm's buffer.
    "two buffers [reaches copy-mask-varies]": """
        a: float32[64]
        b: float32[64]
        a[tx] = 5.0
        b[tx] = 6.0
        if tx < n:
            a[tx] = A[0, tx]
        else:
            b[tx] = 0.0
        X[0, tx] = a[flip] + b[flip]
    """,
    # The zeros would go to the first arm's row.
    "two places [needs copy-converts]": """
        a: float32[128]
        for i in range(2):
            a[i * 64 + tx] = 5.0 + A[i, tx]
        sync()
        if tx < n:
            a[tx] = A[0, tx]
        else:
            a[64 + tx] = 0.0
        X[0, tx] = a[flip] + a[64 + flip]
    """,
    # The binding would be dropped, and its atomic with it.
    "a side effect in an arm [needs remap-divergent]": """
        a: float32[64]
        if tx < n:
            old = T.bind(T.call_extern("float32", "atomicAdd", T.address_of(X[1, tx]), 1.0))
            a[tx] = A[0, tx]
        else:
            a[tx] = 0.0
        X[0, tx] = a[flip]
    """,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_copy_in_a_branch_stays_right(name):
    assert_is_as_stock(kernel(BRANCHES[name]), direct_copies=True)


# Forwarding reads global memory where the carrier was read, and drops the stores to a local.
CARRIED = """
        a: float32[128]
        held = T.alloc_local((2,), "float32")
        row = T.alloc_local((1,), "int32")
        row[0] = n
        {}
        X[0, tx] = a[flip] + a[64 + flip] * 128.0
"""
CARRIERS = {
    # The value of the binding that happens to come last would be stored.
    "another binding between": """
        first = T.bind(A[0, tx])
        second = T.bind(A[1, tx])
        a[tx] = first
        a[64 + tx] = second + 1.0
    """,
    # The atomic would run twice.
    "a binding with a side effect [reaches impure-call]": """
        value = T.bind(A[T.Cast("int32", T.cuda.atomic_add(T.address_of(X[1, tx]), 1.0)) % 8, tx])
        a[tx] = value
        sync()
        a[64 + tx] = A[1, tx]
    """,
    # The row would be read after it has changed.
    "a binding whose index changes [needs written-meanwhile]": """
        value = T.bind(A[row[0], tx])
        row[0] = row[0] + 1
        a[tx] = value
        a[64 + tx] = A[row[0], tx]
    """,
    # The same, through a local.
    "a local whose index changes [needs written-meanwhile]": """
        held[0] = A[row[0], tx]
        row[0] = row[0] + 1
        a[tx] = held[0]
        a[64 + tx] = A[row[0], tx]
    """,
    # The index would be used outside the loop that binds it.
    "an index that is bound in the fill [needs remap-private-value]": """
        row[0] = row[0] + tx % 2
        for i in range(2):
            r = T.bind(row[0] + i)
            held[i] = A[r, tx]
        for i in range(2):
            a[i * 64 + tx] = held[i]
    """,
    # The atomic would be dropped with the local's other stores.
    "a local that also takes a result [no copy]": """
        held[1] = T.cuda.atomic_add(T.address_of(X[1, tx]), 1.0)
        held[0] = A[0, tx]
        a[tx] = held[0]
        a[64 + tx] = 1.0
    """,
    # The same, where the atomic is in the guard of a load.
    "a local whose guard has a side effect [no copy]": """
        count = T.meta_var(T.cuda.atomic_add(T.address_of(X[1, tx]), 1.0))
        held[1] = T.if_then_else(count < 50.0, A[1, tx], 0.0)
        held[0] = A[0, tx]
        a[tx] = held[0]
        a[64 + tx] = 1.0
    """,
    # The other read would find the local empty.
    "a local that is read again [reaches local-other-uses]": """
        held[0] = A[0, tx]
        a[tx] = held[0]
        a[64 + tx] = held[0] + 1.0
    """,
    # What is written through the pointer would be missed.
    "a local that is written through a pointer [no copy]": """
        held[0] = A[0, tx]
        view = T.decl_buffer((1,), "int32", data=held.data, scope="local")
        view[0] = 0
        a[tx] = held[0]
        a[64 + tx] = 1.0
    """,
    # Each iteration would get its own row, and not the other's.
    "a local that is read backwards [needs local-order]": """
        for i in range(2):
            held[i] = A[i, tx]
        for i in range(2):
            a[i * 64 + tx] = held[1 - i]
    """,
    # Each iteration would get its own row, and not the last.
    "a local that is filled twice over [needs local-order]": """
        for i in range(2):
            held[0] = A[i, tx]
        for i in range(2):
            a[i * 64 + tx] = held[0]
    """,
    # Two indices that cannot be worked out are not the same for that.
    "a local at unknown indices [needs local-unknown-elements]": """
        for i in range(2):
            held[(i + n) % 2] = A[i, tx]
        for i in range(2):
            a[i * 64 + tx] = held[(i + n + 1) % 2]
    """,
    # The later store would be missed.
    "a local that is partly overwritten [needs local-several-fills]": """
        for i in range(2):
            held[i] = A[i, tx]
        held[1] = A[5, tx]
        for i in range(2):
            a[i * 64 + tx] = held[i]
    """,
    # The same, where it is not known which element is overwritten.
    "a local that is overwritten somewhere [needs local-unknown-elements]": """
        for i in range(2):
            held[i] = A[i, tx]
        held[n % 2] = A[5, tx]
        for i in range(2):
            a[i * 64 + tx] = held[i]
    """,
    # All threads would get the second row.
    "a fill under a guard of its own [needs local-conditions]": """
        held[0] = A[0, tx]
        if tx < n:
            held[0] = A[1, tx]
        a[tx] = held[0]
        a[64 + tx] = 1.0
    """,
    # The guards look alike, but only the second holds.
    "a guard that changes [needs written-meanwhile]": """
        a[tx] = 1.0
        a[64 + tx] = 1.0
        held[0] = A[0, tx]
        if row[0] > tx:
            held[0] = A[1, tx]
        row[0] = row[0] + 20
        if row[0] > tx:
            a[tx] = held[0]
    """,
    # The guards look alike, but the fill is in the other arm.
    "a fill in the other arm [reaches local-control-flow]": """
        a[tx] = 1.0
        a[64 + tx] = 1.0
        held[0] = A[0, tx]
        if tx < n:
            X[1, tx] = 2.0
        else:
            held[0] = A[1, tx]
        X[2, tx] = 3.0
        if tx < n:
            a[tx] = held[0]
    """,
    # The arms run in different iterations, so the copy would get the wrong one's row.
    "a fill in an earlier iteration [needs local-control-flow]": """
        a[64 + tx] = 1.0
        for i in range(n + 1):
            if i % 2 == 0:
                held[0] = A[i, tx]
            else:
                a[tx] = held[0]
            sync()
    """,
    # The second element would get a row that the loop never comes to.
    "a fill that is left early [needs local-control-flow]": """
        held[1] = A[5, tx]
        for i in range(2):
            held[i] = A[i, tx]
            if i + 3 == n:
                break
        for i in range(2):
            a[i * 64 + tx] = held[i]
    """,
    # The loop does not run, and the copy would get its row all the same.
    "a fill that may not run [reaches local-control-flow]": """
        held[0] = A[5, tx]
        while row[0] < 3:
            held[0] = A[1, tx]
            row[0] = row[0] + 1
        a[tx] = held[0]
        a[64 + tx] = 1.0
    """,
}


@pytest.mark.parametrize("name", CARRIERS)
def test_a_copy_through_a_local_or_a_variable_stays_right(name):
    assert_is_as_stock(kernel(within(CARRIED, CARRIERS[name])), direct_copies=True)


# An async copy moves one aligned, contiguous chunk, and lands at some time before its wait.
COPIED = """
        a: float32[512]
        for i in range(8):
            a[i * 64 + tx] = 5.0
        sync()
        {}
        sync()
        for i in range(8):
            X[i, tx] = X[i, tx] + a[i * 64 + flip]
"""
COPIES = {
    # Four neighbours would be read.
    "a strided source [needs copy-not-contiguous]": """
        a[T.ramp(tx * 4, 1, 4)] = A[tx // 8, T.ramp(tx % 8 * 8, 2, 4)]
    """,
    # Only a vector's first element would be written.
    "a strided target [needs copy-not-contiguous]": """
        a[T.ramp(tx * 8, 2, 4)] = A[tx // 16, T.ramp(tx % 16 * 4, 1, 4)]
    """,
    # A copy of 16 bytes would be misaligned.
    "a source off its alignment [needs copy-source-alignment]": """
        a[T.ramp(tx * 4, 1, 4)] = A[tx // 8, T.ramp(tx % 8 * 4 + 1, 1, 4)]
    """,
    # And here, as a multiple of four is none once it has been scaled as a float.
    "a source at a rounded offset [needs copy-source-alignment]": """
        start = T.meta_var(T.Cast("int32", T.Cast("float32", tx % 8 * 4) * 0.25))
        a[T.ramp(tx * 4, 1, 4)] = A[tx // 8, T.ramp(start, 1, 4)]
    """,
    # And here for this launch's n.
    "a source at an offset given at launch": """
        a[T.ramp(tx * 4, 1, 4)] = A[tx // 8, T.ramp(tx % 8 * 4 + n, 1, 4)]
    """,
    # No copy is of 12 bytes, and one of 8 would leave the rest.
    "three lanes [reaches copy-packed-elements]": """
        a[T.ramp(tx * 4, 1, 3)] = A[tx // 16, T.ramp(tx % 16 * 4, 1, 3)]
    """,
    # The instruction's own fill is zeros.
    "a fill of ones [needs copy-mask-varies]": """
        a[tx] = T.if_then_else(tx < n, A[0, tx], 1.0)
    """,
    # Those zeros have no sign.
    "a fill of minus zero [needs copy-mask-varies]": """
        a[tx] = T.if_then_else(tx < n, A[0, tx], T.float32(-0.0))
        X[0, tx] = T.Cast("float32", T.reinterpret("int32", a[flip]))
    """,
    # The instruction works out its address even for a fill, and would read past the indices.
    "an index that is loaded under the guard [reaches copy-not-contiguous]": """
        a[tx] = T.if_then_else(tx < 8, A[0, T.Cast("int32", A[tx, 0]) % 64], 0.0)
    """,
    # One copy cannot fill some of its lanes.
    "a guard for each lane [needs copy-converts]": """
        lanes = T.meta_var(T.ramp(tx % 16 * 4, 1, 4))
        zeros = T.meta_var(T.Broadcast(T.float32(0), 4))
        a[T.ramp(tx * 4, 1, 4)] = T.Select(lanes < T.Broadcast(n, 4), A[tx // 16, lanes], zeros)
    """,
    # The atomic would run once for each step of the copy.
    "an index with a side effect [no copy]": """
        count = T.meta_var(T.Cast("int32", T.cuda.atomic_add(T.address_of(X[0, tx]), 1.0)))
        a[T.ramp(tx * 8, 1, 8)] = A[0, T.ramp(count % 8 * 8, 1, 8)]
    """,
    # The copy would go in halves, and its fall-back for this n could not store half an element.
    "elements that are wider than a copy": """
        wide: float32x8[64]
        wide[tx] = A[tx // 8, T.ramp(tx % 4 * 8 + n, 1, 8)]
        a[T.ramp(tx * 8, 1, 8)] = wide[flip]
    """,
    # Copies in flight land in any order, so the first row might be the last to land.
    "an element that is copied twice [reaches loop-extent]": """
        for i in range(n):
            a[tx] = A[i, tx]
    """,
    # The copy might land after the store.
    "an element that is stored in the same loop [needs copy-writes-twice]": """
        for i in range(2):
            a[i * 64 + tx] = A[i, tx]
            if tx < n:
                a[i * 64 + tx] = 1.0
    """,
    # The same, where the store is a statement of its own.
    "an element that is stored next": """
        a[tx] = A[0, tx]
        if tx < n:
            a[tx] = 1.0
    """,
    # The same, where the store's index cannot be compared with the copy's.
    "an element that is stored through a view [reaches copy-unknown-access]": """
        upper = T.decl_buffer((64,), "float32", data=T.address_of(a[64]), scope="shared")
        a[64 + tx] = A[0, tx]
        if tx < n:
            upper[tx] = 1.0
    """,
    # The same, where the two are a distance apart that is given at launch.
    "an element that is stored at an unknown offset": """
        a[64 + tx] = A[0, tx]
        if tx < n:
            a[(n - 2) * 64 + tx] = 1.0
    """,
    # The same, where they seem a row apart, but the local has changed.
    "an element that is stored at an offset that changes [reaches unknown-elements]": """
        row = T.alloc_local((1,), "int32")
        row[0] = n
        a[row[0] * 64 + tx] = A[0, tx]
        row[0] = row[0] - 1
        if tx < n:
            a[row[0] * 64 + 64 + tx] = 1.0
    """,
    # The read would come before the wait.
    "an element that is read next": """
        a[tx] = A[0, tx]
        X[0, tx] = a[tx]
    """,
}


@pytest.mark.parametrize("name", COPIES)
def test_a_direct_copy_stays_right(name):
    assert_is_as_stock(kernel(within(COPIED, COPIES[name])), direct_copies=True)


# Halves are too narrow to be copied alone, so a loop over neighbours becomes one copy.
NARROW = COPIED.replace("float32", "float16").replace("5.0", "T.float16(5)")
LOOPS_OF_HALVES = {
    # The halves would land side by side.
    "a loop that scatters [needs copy-not-contiguous]": """
        for v in range(2):
            a[tx * 8 + v * 2] = A[tx // 32, tx % 32 * 2 + v]
    """,
    # Neighbours would be read.
    "a loop that gathers [needs copy-not-contiguous]": """
        for v in range(2):
            a[tx * 2 + v] = A[v, tx // 2 * 2]
    """,
    # A copy of 4 bytes would be misaligned in shared memory.
    "a loop to an odd place [needs copy-destination-alignment]": """
        for v in range(2):
            a[tx * 2 + v + 1] = A[tx // 32, tx % 32 * 2 + v]
    """,
    # The guard would be tested once for both halves.
    "a loop whose guard varies [needs copy-mask-varies]": """
        for v in range(2):
            a[tx * 2 + v] = T.if_then_else(v + 2 < n, A[tx // 32, tx % 32 * 2 + v], T.float16(0))
    """,
    # The other store would be lost with the loop.
    "a loop with other work": """
        for v in range(2):
            X[v, tx] = T.float16(7)
            a[tx * 2 + v] = A[tx // 32, tx % 32 * 2 + v]
    """,
    # And here the branch.
    "a loop with a branch [needs copy-mask-varies]": """
        for v in range(2):
            if v + 2 < n:
                a[tx * 2 + v] = A[tx // 32, tx % 32 * 2 + v]
    """,
    # And here a binding that the copy needs.
    "a loop that binds a local's value [needs remap-private-value]": """
        row = T.alloc_local((1,), "int32")
        row[0] = n
        row[0] = row[0] + tx % 2
        for v in range(2):
            r = T.bind(row[0])
            a[tx * 2 + v] = A[r, tx % 32 * 2 + v]
    """,
}


@pytest.mark.parametrize("name", LOOPS_OF_HALVES)
def test_a_loop_of_halves_stays_right(name):
    func = kernel(within(NARROW, LOOPS_OF_HALVES[name]), dtype="float16")
    assert_is_as_stock(func, direct_copies=True)


def test_no_copy_is_in_flight_when_its_source_is_overwritten():
    """Look at the code, as ``check`` reads a copy's source at once and a GPU may read it late.

    [reaches copy-source-written]
    """
    func = kernel("a: float32[64]\na[tx] = A[0, tx]\nA[0, tx] = 0.0\nX[0, tx] = a[flip]")
    code = source(func, config(direct_copies=True)).rpartition("__global__")[2]
    before, _ = re.split(r"A_ptr\[.*\] = ", code)
    calls = re.findall(r"\w*cp_async\w*", before)
    assert not calls or "wait" in calls[-1], "a copy is in flight"


# Coalescing hands each element of a strided copy to another thread, and moves the copy to the end
# of its statement.
STRIDED = {
    # Two threads would write one element.
    "an element that is written twice [needs copy-writes-twice]": """
        for i in range(8):
            a[tx * 8 + i // 2 * 2] = A[OWN + i]
    """,
    # The copy out would run after the whole copy in, and see new values.
    "a loop that reads what it writes [needs written-meanwhile]": """
        for i in range(8):
            a[tx * 8 + i] = X[i, tx]
            A[OWN + i] = a[tx * 8 + (i + 1) % 8]
    """,
    # The first copy would be moved past the second.
    "two copies to the same elements [needs copy-writes-twice]": """
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i]
            a[tx * 8 + i] = A[i, tx]
    """,
    # What is left of the loop would be dropped, and its atomic with it.
    "a loop with a side effect [reaches remap-handover]": """
        for i in range(8):
            old = T.bind(T.cuda.atomic_add(T.address_of(X[1, tx]), 1.0))
            a[tx * 8 + i] = A[OWN + i]
    """,
    # The view would be used outside the loop that declares it.
    "a loop that declares a view [needs copy-inner-buffer]": """
        for i in range(8):
            flat = T.decl_buffer((512,), "float32", data=A.data)
            a[tx * 8 + i] = flat[tx * 8 + i]
    """,
    # The copy would go on to the end.
    "a loop that is left early [needs copy-beside-effect]": """
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i]
            if i == n:
                break
    """,
    # There is no telling how many elements there are to hand out.
    "a loop of unknown length [reaches copy-writes-twice]": """
        for i in range(n):
            a[tx * 8 + i] = A[OWN + i]
    """,
    # The lanes of a shuffle cannot be handed out one by one.
    "a vector that is shuffled [reaches vector-operation]": """
        spread = T.meta_var(A[tx % 8, T.ramp(tx // 8 * 8, 2, 4)])
        a[T.ramp(tx * 4, 1, 4)] = T.Shuffle([spread], [3, 2, 1, 0])
    """,
    # Each thread would use its own local for another's elements.
    "an index from a local [needs remap-private-value]": """
        row = T.alloc_local((1,), "int32")
        row[0] = 0
        row[0] = row[0] + tx // 8
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i] + T.Cast("float32", row[0])
    """,
    # The same, for a variable.
    "a value that is the thread's own [reaches tensor-written]": """
        mine = T.bind(X[0, tx])
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i] + mine
    """,
    # The variable would be used outside the loop that binds it.
    "a value that is bound in the loop [reaches tensor-written]": """
        for i in range(8):
            same = T.bind(T.tvm_thread_invariant(X[i, 0]))
            a[tx * 8 + i] = A[OWN + i] + same
    """,
    # The threads that skip the branch would be given elements, and miss a barrier.
    "a copy that only some threads run [needs remap-divergent]": """
        if tx < 40:
            for i in range(8):
                a[tx * 8 + i] = A[OWN + i]
            X[0, tx] = T.cuda.atomic_add(T.address_of(X[1, tx]), 1.0)
    """,
    # The same, for threads that have jumped.
    "a copy that some threads jump past [needs remap-divergent]": """
        for k in range(2):
            if tx >= 40:
                continue
            for i in range(8):
                a[tx * 8 + i] = A[OWN + i]
    """,
    # Without a new barrier, the thread would read what another has just written.
    "own elements that are read next": """
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i]
        for i in range(8):
            X[i, tx] = a[tx * 8 + i]
    """,
    # Without a new barrier, the thread's store would race with another's copy.
    "own elements that are stored next": """
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i]
        for i in range(8):
            if i < n:
                a[tx * 8 + i] = 1.0
    """,
    # The same, through a view whose indices cannot be compared with the copy's.
    "own elements that are stored through a view": """
        later = T.decl_buffer((504,), "float32", data=T.address_of(a[8]), scope="shared")
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i]
        if tx > 0:
            later[tx * 8 - 7] = 1.0
    """,
    # The same, for a read through an address that is not followed at all.
    "own elements that are read by their address [needs remap-escaping-buffer]": """
        start = T.bind(T.cuda.cvta_generic_to_shared(T.address_of(a[tx * 8])) + T.uint32(4))
        value = T.alloc_local((1,), "float32")
        sync()
        for i in range(8):
            a[tx * 8 + i] = A[OWN + i]
        T.ptx["ld.shared.f32"](value[0], start)
        X[0, tx] = value[0]
    """,
    # Without a new barrier, the copy out would read what another thread has just written.
    "own elements that are copied out": """
        for i in range(8):
            a[tx * 8 + i] = T.Cast("float32", tx + i)
        for i in range(8):
            A[OWN + i] = a[tx * 8 + i]
    """,
    # A thread would read elements whose copies another has yet to wait for.
    "own elements that have just landed [reaches remap-async-buffer]": """
        for i in range(2):
            T.s_tir.cp_async_raw("float32", a.data, tx * 8 + i * 4, X.data, tx * 8 + i * 4, 16)
        T.ptx.cp.async_.commit_group()
        sync()
        T.ptx.cp.async_.wait_group(0)
        for i in range(8):
            A[OWN + i] = a[tx * 8 + i]
    """,
}


def strided(body):
    """Return a kernel in which ``OWN`` is the first of a thread's eight elements of an array."""
    return tirx_kernel(within(COPIED, body.replace("OWN", "tx // 8, tx % 8 * 8")))


@pytest.mark.parametrize("name", STRIDED)
def test_a_strided_copy_stays_right(name):
    assert_is_as_stock(strided(STRIDED[name]), coalesce_copies=True)


# Each thread goes on to use an element of X that it has just written.
USES_OF_A_COPY_OUT = {
    "a store [needs remap-tensor-reused]": "X[OWN + 1] = 1.0",
    "an atomic [reaches remap-tensor-reused]": "T.cuda.atomic_add(T.address_of(X[OWN + 1]), 1.0)",
}


@pytest.mark.parametrize("name", USES_OF_A_COPY_OUT)
def test_a_copy_out_keeps_its_threads_or_gets_a_barrier(name):
    """Look at the code, as ``check`` finds no races in global memory."""
    body = f"""
        a: float32[512]
        for i in range(8):
            a[i * 64 + tx] = A[i, tx]
        for i in range(8):
            X[OWN + i] = a[tx * 8 + i]
        {USES_OF_A_COPY_OUT[name]}
    """
    func = kernel(body.replace("OWN", "tx // 8, tx % 8 * 8"))
    code = source(func, config(coalesce_copies=True))
    between = code[code.index("X_ptr[") : code.rindex("X_ptr[")]
    assert code == source(func) or "__syncthreads()" in between, "a barrier is missing"


# A pipeline runs the statements that fill a buffer two iterations early, into a stage of their own.
LOOPED = """
        a: float32[128]
        b: float32[128]
        row = T.alloc_local((1,), "int32")
        row[0] = 0
        {}
"""
LOOPS = {
    # There is no telling which iterations will run.
    "a while loop [needs pipeline-loop-form]": """
        while row[0] < n:
            a[tx] = A[n, tx]
            sync()
            X[row[0], tx] = a[flip]
            sync()
            row[0] = row[0] + 1
    """,
    # One warp would miss the pipeline's barrier.
    "a loop of each warp's own length [reaches pipeline-divergent]": """
        for k in range(tx // 32 + 2):
            a[tx] = A[k, tx]
            T.tvm_storage_sync("warp")
            X[k, tx] = a[tx]
    """,
    # Rows past the end of A would be fetched.
    "a pipelined loop that is left early [needs pipeline-early-exit]": """
        for k in range(n + 9):
            a[tx] = A[k, tx]
            X[k, tx] = a[flip]
            if k == 7:
                break
    """,
    # The last read would see the first stage, and not the last.
    # Outside the loop there is no stage to access.
    "a buffer that is used before the loop [needs pipeline-used-outside]": """
        a[tx] = A[7, tx]
        X[7, tx] = a[flip]
        for k in range(n):
            a[tx] = A[k, tx]
            X[k, tx] = a[flip]
    """,
    "a buffer that is read after the loop [reaches pipeline-used-outside]": """
        for k in range(n):
            a[tx] = A[k, tx]
            X[k, tx] = a[flip]
        X[7, tx] = a[flip]
    """,
    # The second store would run early, and read b before it is written.
    "a buffer that is also filled from another [needs copy-converts]": """
        for k in range(n):
            b[tx] = A[k + 1, tx] * 2.0
            a[tx] = A[k, tx]
            a[64 + tx] = b[tx]
            X[k, tx] = a[flip] + a[64 + flip]
    """,
    # The copy would land after the store.
    "a buffer that is written twice [needs pipeline-writes-twice]": """
        for k in range(n):
            a[tx] = A[k, tx]
            if tx == k:
                a[tx] = -5.0
            X[k, tx] = a[flip]
    """,
    # The second half would be read from the stage of this iteration, and not of the last.
    "a buffer that is filled after it is read [reaches pipeline-mixed-fill]": """
        for k in range(n):
            a[tx] = A[k, tx]
            X[k, tx] = a[flip] + T.if_then_else(k > 0, a[64 + flip], 0.0)
            a[64 + tx] = A[k + 1, tx]
    """,
    # The elements that an iteration skips would be in another stage.
    "a buffer that carries values over [needs pipeline-loop-carried]": """
        for k in range(n):
            if tx < 64 - k:
                a[tx] = A[k, tx]
            X[k, tx] = a[flip]
    """,
    # The view would stay on the first stage.
    "a second buffer with a view [reaches copy-unknown-access]": """
        upper = T.decl_buffer((64,), "float32", data=T.address_of(b[64]), scope="shared")
        for k in range(n):
            if tx < 32:
                a[T.ramp(tx * 4, 1, 4)] = A[k + tx // 16, T.ramp(tx % 16 * 4, 1, 4)]
                b[T.ramp(tx * 4, 1, 4)] = A[k + tx // 16, T.ramp(tx % 16 * 4, 1, 4)] * 2.0
            X[k, tx] = a[flip] + b[flip] + upper[flip]
    """,
    # The store to X would run early too.
    "a fill that also stores elsewhere": """
        for k in range(n):
            for i in range(2):
                a[i * 64 + tx] = A[k + i, tx]
                X[6 + i, tx] = T.Cast("float32", k)
            X[k, tx] = a[flip] + X[7, tx]
    """,
    # The row would be read before it has been advanced.
    "a fill from a row that advances [needs written-meanwhile]": """
        for k in range(n):
            a[tx] = A[row[0], tx]
            X[k, tx] = a[flip]
            row[0] = row[0] + 2
    """,
    # The same, where the loop does not name the local that it writes.
    "a fill from a row that advances through a view [reaches local-escapes]": """
        same = T.decl_buffer((1,), "uint32", data=row.data, scope="local")
        for k in range(n):
            a[tx] = A[row[0], tx]
            X[k, tx] = a[flip]
            same[0] = same[0] + T.uint32(2)
    """,
    # The same, where an instruction writes the local.
    "a fill from a row that an instruction loads [reaches local-escapes]": """
        pick = T.alloc_local((2,), "float32")
        pick[0] = 0.0
        for k in range(n):
            a[tx] = A[T.Cast("int32", pick[0]) % 8, tx]
            X[k, tx] = a[flip]
            T.ptx["ld.global.f32"](pick[0], T.address_of(A[k, 0]))
    """,
    # The second buffer would get a row of X before it is written.
    "a fill from what the loop writes [needs copy-converts]": """
        for k in range(n):
            if tx < 16:
                a[T.ramp(tx * 4, 1, 4)] = A[k, T.ramp(tx * 4, 1, 4)]
                b[T.ramp(tx * 4, 1, 4)] = X[k, T.ramp(tx * 4, 1, 4)] * 2.0
            sync()
            X[k + 1, tx] = a[flip] + b[flip]
            sync()
    """,
    # The same, where an atomic writes it.
    "a fill from what an atomic writes [reaches copy-source-written]": """
        for k in range(n):
            a[tx] = X[k, tx]
            T.cuda.atomic_add(T.address_of(X[k + 1, tx]), a[flip])
    """,
    # The same, where it is written under another name.
    "a fill from what a view writes [reaches copy-source-written]": """
        flat = T.decl_buffer((512,), "float32", data=X.data)
        for k in range(n):
            a[tx] = X[k, tx]
            flat[k * 64 + 64 + tx] = a[flip]
    """,
    # The atomic would run for the fetch, and again in its iteration.
    "a fill from a row that an atomic picks [reaches impure-call]": """
        for k in range(n):
            r = T.bind(T.Cast("int32", T.cuda.atomic_add(X.data, 1.0)) % 8)
            a[tx] = A[r, tx]
            X[k + 1, tx] = a[flip]
    """,
    # The pipeline's one barrier does not separate the write of b from its read.
    "a barrier for another buffer": """
        for k in range(n):
            a[tx] = A[k, tx]
            sync()
            b[tx] = a[flip] * 2.0
            sync()
            X[k, tx] = b[flip]
    """,
    # The same, where the reader writes only a local.
    "a barrier before a read into a local": """
        for k in range(n):
            a[tx] = A[k, tx]
            sync()
            b[tx] = a[flip] * 2.0
            sync()
            row[0] = row[0] + T.Cast("int32", b[flip])
            sync()
        X[0, tx] = T.Cast("float32", row[0])
    """,
    # The loop's last barrier goes, so one has to follow the loop.
    "a barrier that what follows needs": """
        for k in range(n):
            a[tx] = A[k, tx]
            sync()
            b[tx] = a[flip] * 2.0
            sync()
        X[0, tx] = b[flip]
    """,
    # The next prologue would overwrite a stage that is still being read.
    "a loop within another": """
        for tile in range(2):
            for k in range(n + 1):
                a[tx] = A[k + tile, tx]
                sync()
                row[0] = row[0] + T.Cast("int32", a[flip])
                sync()
        X[0, tx] = T.Cast("float32", row[0])
    """,
    # The second stage would start off the alignment of its copies.
    "a buffer of an odd size": """
        c: float32[257]
        for k in range(n):
            c[T.ramp(tx * 4, 1, 4)] = A[k + tx // 16, T.ramp(tx % 16 * 4, 1, 4)]
            if tx == 0:
                c[256] = 1.0
            X[k, tx] = c[flip * 4 + 4]
    """,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_stages_stays_right(name):
    assert_is_as_stock(kernel(within(LOOPED, LOOPS[name])), pipeline_stages=3)


# The tirx pipeline adds no barriers, and leaves unsigned loops and unknown steps as they are.
AS_WRITTEN = {
    # The first element would get a row that the loop does not load.
    "a local filled from its second element [needs local-unknown-elements]": """
        held = T.alloc_local((3,), "float32")
        held[0] = A[5, tx]
        for i in T.serial(T.uint32(1), T.uint32(3)):
            held[i] = A[T.Cast("int32", i), tx]
        for i in range(2):
            a[i * 64 + tx] = held[i]
    """,
    # The same, for the element that the loop steps over.
    "a local filled in steps [needs local-unknown-elements]": """
        held = T.alloc_local((4,), "float32")
        for i in range(4):
            held[i] = A[5, tx]
        for i in T.serial(0, 4, step=n - 1):
            held[i] = A[i, tx]
        for i in range(4):
            a[i * 64 + tx] = held[i]
    """,
    # The elements that the loop steps over would be copied too.
    "a strided copy in steps [needs loop-form pipeline-no-loop]": """
        for i in T.serial(0, 8, step=n - 1):
            a[tx * 8 + i] = A[tx // 8, tx % 8 * 8 + i]
    """,
    # The first element would be copied, and not the last.
    "a strided copy that starts late [needs loop-form]": """
        for j in T.serial(T.uint32(1), T.uint32(5)):
            i = T.meta_var(T.Cast("int32", j))
            a[tx * 8 + i] = A[tx // 8, tx % 8 * 8 + i]
    """,
    # The rows that the loop steps over would be fetched.
    "a loop with stages in steps [needs pipeline-loop-form]": """
        b: float32[64]
        for k in T.serial(0, 8, step=n - 1):
            b[tx] = A[k, tx]
            sync()
            X[k, tx] = b[flip]
            sync()
    """,
    # The threads that skip the branch would miss the pipeline's barrier.
    "a loop with stages in a branch [needs pipeline-divergent]": """
        b: float32[64]
        if tx < 32:
            for k in range(n):
                b[tx] = A[k, tx]
                T.cuda.warp_sync()
                X[k, tx] = b[tx]
    """,
    # The first store changes the condition, so the second would take the other arm.
    "a branch on shared memory [needs remap-divergent]": """
        b: float32[64]
        if a[tx] == 5.0:
            a[tx] = A[0, tx]
            b[tx] = A[1, tx]
        else:
            a[tx] = 0.0
            b[tx] = 0.0
        X[0, tx] = b[tx]
    """,
    # The read would come before the wait, which would follow the loop.
    "an element that is read in the same loop [needs copy-reads-destination]": """
        for i in range(2):
            a[i * 64 + tx] = A[i, tx]
            X[i, tx] = a[i * 64 + tx] * 2.0 + X[i, tx]
    """,
    # The jump would pass the wait.
    "a jump after the copy [reaches pipeline-early-exit]": """
        for i in range(2):
            a[i * 64 + tx] = A[i, tx]
            if i + 2 == n:
                break
            X[i, tx] = a[i * 64 + tx]
    """,
    # The wait would come after the warp's barrier, and so order nothing between its lanes.
    "a copy before a barrier of the warp [needs pipeline-no-loop]": """
        a[tx] = A[0, tx]
        T.cuda.warp_sync()
        X[0, tx] = a[tx ^ 1]
    """,
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_kernel_of_the_tirx_pipeline_stays_right(name):
    func = tirx_kernel(within(COPIED, AS_WRITTEN[name]))
    assert_is_as_stock(func, coalesce_copies=True, pipeline_stages=3)


# The columns are read with conflicts, so the buffer gets a layout unless one more use forbids it.
TRANSPOSED = """
        a: float32[512]
        for i in range(8):
            a[i * 64 + tx] = A[i, tx]
        sync()
        {}
        sync()
        for i in range(8):
            X[i, tx] = X[i, tx] + a[tx % 8 * 64 + i * 8 + tx // 8]
"""
USES = {
    # The view's indices would not follow the layout.
    "a view that starts inside [needs layout-unknown-access]": """
        upper = T.decl_buffer((256,), "float32", data=T.address_of(a[256]), scope="shared")
        X[0, tx] = upper[tx * 4]
    """,
    # Nor would a pointer's offset.
    "a pointer with an offset [needs layout-unknown-access]": """
        T.cuda.atomic_add(T.ptr_byte_offset(a.data, tx * 32, "float32"), 1.0)
    """,
    # A vector's elements would be parted by the layout.
    "a vector that is not aligned [needs layout-alignment]": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx * 4 + n, 1, 4)]
    """,
    # The same, if the pieces or the gaps were narrower than the vector.
    "an aligned vector": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx * 4, 1, 4)]
    """,
    # After a swizzle, its elements would not be evenly spaced.
    "a vector with a stride [reaches layout-limit]": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx, 64, 4)]
    """,
    # Nor would they be after padding, as a gap comes after only some of them.
    "a vector with a short stride [reaches layout-limit]": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx, 24, 4)]
    """,
    # The same, for a stride that is given at launch.
    "a vector with an unknown stride [reaches layout-no-gain]": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx, n * 8, 4)]
    """,
    # The same, where an access of the same shape does suit padding.
    "two vectors with strides [reaches layout-limit]": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx, 24, 4)]
        X[4 + tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx, 64, 4)]
    """,
    # The layout is written for single indices.
    "a vector of indices [needs layout-unknown-access]": """
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp(tx, 40, 4) % T.Broadcast(100, 4)]
    """,
    # The layout uses an index twice, so the atomic would run twice.
    "an index from an atomic [needs layout-unknown-access]": """
        X[0, tx] = a[T.Cast("int32", T.cuda.atomic_add(T.address_of(X[1, tx]), 1.0))]
    """,
}


@pytest.mark.parametrize("name", USES)
def test_a_buffer_with_conflicts_stays_right(name):
    assert_is_as_stock(tirx_kernel(within(TRANSPOSED, USES[name])), avoid_bank_conflicts=True)


def test_padding_leaves_a_fragment_in_an_odd_row_aligned():
    """[reaches layout-limit]"""
    body = """
        a: float16[2048]
        fragment = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_a")
        for i in range(32):
            a[i * 64 + tx] = A[i % 8, tx]
        sync()
        tile = T.meta_var(a.access_ptr("r", offset=64))
        T.tvm_load_matrix_sync(fragment.data, 16, 16, 16, 0, tile, 64, "row_major")
        X[0, tx] = a[flip]
    """
    assert_is_as_stock(kernel(body, dtype="float16"), avoid_bank_conflicts=True)


# On AMD a wave names one place, and its lanes land side by side. Under a swizzle, each lane loads
# for another. ``row`` differs between lanes, and keeps a copy from being remapped first.
BY_WAVES = """
        a: float32[1024]
        row = T.alloc_local((1,), "int32")
        row[0] = 0
        row[0] = row[0] + tx % 3
        if tx < 64:
            for i in range(16):
                a[i * 64 + tx] = 5.0
        sync()
        {}
        sync()
        for i in range(8):
            X[i, tx] = X[i, tx] + a[tx % 16 * 64 + i * 8 + tx // 16]
"""
WAVES = {
    # The lanes would land side by side.
    "lanes that land apart [needs copy-lanes-apart]": """
        a[tx * 2] = A[row[0], tx]
    """,
    # The same, by an offset that is not known.
    "lanes with offsets of their own [reaches unknown-elements]": """
        r = T.bind(row[0])
        a[r * 128 + tx] = A[0, tx]
    """,
    # The first of four loads would land the lanes' first elements side by side.
    "vectors that are wider than a load [needs remap-private-value]": """
        a[T.ramp(tx * 4, 1, 4)] = A[row[0], T.ramp(tx % 32 * 4, 1, 4)]
    """,
    # The load has no fill of its own.
    "a fill of zeros [reaches rows-crossed]": """
        a[tx] = T.if_then_else(tx % 8 < n, A[0, tx], 0.0)
    """,
    # A lane would use its own row for another's element.
    "a source in a local's row [reaches remap-private-value]": """
        for i in range(8):
            a[i * 128 + tx] = A[row[0], tx]
    """,
    # The same, for a variable.
    "a source in a variable's row [needs remap-private-value]": """
        r = T.bind(row[0])
        for i in range(8):
            a[i * 128 + tx] = A[r, tx]
    """,
    # A lane would load for one that is masked, and leave its own element to one that is.
    "a branch that parts a wave [reaches remap-private-value]": """
        for i in range(8):
            if row[0] == 0:
                a[i * 128 + tx] = A[i, tx]
    """,
    # The same, for lanes that have left the loop.
    "a loop that parts a wave [reaches layout-limit]": """
        for i in range(tx % 2):
            a[tx] = A[0, tx]
    """,
    # And for lanes that have jumped.
    "a jump that parts a wave [reaches remap-divergent]": """
        for i in range(8):
            if row[0] == 0:
                continue
            a[i * 128 + tx] = A[i, tx]
    """,
    # A swizzle or a gap would move elements out of the wave's span.
    "a span that starts inside a row of banks [reaches layout-no-gain]": """
        for i in range(7):
            a[i * 128 + tx + 8] = A[i, tx]
    """,
    # No swizzle is possible, and the padding that suits these reads would fall within a span.
    "rows that are shorter than a span [needs remap-private-value]": """
        for i in range(8):
            a[i * 128 + tx] = A[row[0], tx]
        sync()
        for i in range(32):
            X[0, tx] = X[0, tx] + a[tx % 32 * 32 + i]
    """,
}


@pytest.mark.parametrize("name", WAVES)
def test_a_load_by_waves_stays_right(name):
    func = kernel(within(BY_WAVES, WAVES[name]), threads=128)
    assert_is_as_stock(func, "gfx942", direct_copies=True, avoid_bank_conflicts=True)


def test_no_element_is_left_to_a_lane_that_the_last_wave_lacks():
    """[reaches layout-limit]"""
    body = """
        for i in range(8):
            a[i * 128 + tx] = A[i, tx]
    """
    func = kernel(within(BY_WAVES, body), threads=72)
    assert_is_as_stock(func, "gfx942", direct_copies=True, avoid_bank_conflicts=True)


def test_the_verifier_stops_a_change_that_lacks_its_barriers(monkeypatch):
    func = kernel("a: float32[64]\na[tx] = A[tx % 8, tx // 8]\nX[0, tx] = a[tx] * 2.0")
    breakages.no_hazards(monkeypatch)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        assert_is_as_stock(func, coalesce_copies=True)
    assert MergeWarning in [each.category for each in given]
    monkeypatch.undo()
    assert_is_as_stock(func, coalesce_copies=True)
