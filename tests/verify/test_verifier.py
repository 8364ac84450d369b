"""The verifier finds each kind of fault in the IR itself, and the pass then falls back."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tvm_smem_merge import check, plan
from tvm_smem_merge.analysis import kills
from tvm_smem_merge.errors import MergeWarning
from tvm_smem_merge.ir.labels import Labels
from tvm_smem_merge.optimize.copies.instructions import cp_async, lds
from tvm_smem_merge.passes import emission, planning
from tvm_smem_merge.rewrite import indexing, pointers
from tvm_smem_merge.verify.program import Checks
from tvm_smem_merge.verify.running import faults_in

from ..fuzz.bulk import ring_trial
from ..fuzz.loops import LoopTrial
from ..helpers.breakages import no_barriers, no_plan_check
from ..helpers.kit import ON, TWO_PHASES, config, kernel

A = np.random.default_rng(0).integers(1, 100, (8, 64)).astype("float32")
WRITE, READ, HALF = "s[tx] = 1.0", "X[0, tx] = s[flip]", "k % 2 * 64"
COPY = 'with T.attr(0, "async_scope", 1):\n    s[{}] = A[0, tx]\nT.ptx.cp.async_.commit_group()'
TWO_COPIES = f"{COPY.format('tx')}\n{COPY.format('64 + tx')}\nT.ptx.cp.async_.wait_group(1)"
ATOMIC = "T.cuda.atomic_add(T.address_of(s[tx % 4]), T.float32(1))"

# Each body, and the kind of its fault, if any.
BODIES = [
    (f"{WRITE}\n{READ}", "race"),
    (f"{WRITE}\nsync()\n{READ}", None),
    (f"{WRITE}\nX[0, tx] = s[tx]", None),
    (f"{READ}\n{WRITE}", "race"),
    (f"{WRITE}\ns[flip] = 2.0", "race"),
    (f"{WRITE}\ns[64 + flip] = 2.0", None),
    ("s[tx % 2] = 1.0", None),
    ("for k in range(4):\n    s[(tx + k) % 64] = 1.0", "race"),
    (f"{ATOMIC}\n{ATOMIC}", None),
    (f"{ATOMIC}\n{READ}", "race"),
    (f"if tx < 32:\n    {WRITE}\nif tx < 32:\n    {READ}", None),
    (f"if tx < n:\n    {WRITE}\nif tx < 32:\n    {READ}", "race"),
    (f"{WRITE}\nif n > 2:\n    sync()\n{READ}", "race"),
    (f"{WRITE}\nif n < 2:\n    sync()\nelse:\n    sync()\n{READ}", None),
    (f"if n > 2:\n    {WRITE}\nelse:\n    {READ}", None),
    (f"{WRITE}\nfor k in range(n):\n    sync()\n{READ}", "race"),
    (f"{WRITE}\nfor k in range(2):\n    sync()\n{READ}", None),
    (f"for k in range(100):\n    {WRITE}\n    sync()\n    {READ}", "race"),
    (
        f"for k in range(n):\n    s[{HALF} + tx] = 1.0\n    sync()\n    X[0, 0] = s[{HALF} + flip]",
        None,
    ),
    (f"for k in range(100):\n    sync()\n    {WRITE}\n{READ}", "race"),
    (f"for k in range(101):\n    sync()\n    s[k % 2 * 64 + tx] = 1.0\n{READ}", "race"),
    (f"for k in range(100):\n    sync()\n    s[k % 2 * 64 + tx] = 1.0\n{READ}", None),
    (f"for k in range(4):\n    {WRITE}\n    if n < 2:\n        break\n    sync()\n{READ}", "race"),
    (f"for k in range(4):\n    break\n    {WRITE}\n    {READ}", None),
    (f"{TWO_COPIES}\nsync()\n{READ}", None),
    (f"{TWO_COPIES}\n{READ}", "race"),
    (f"{TWO_COPIES}\nsync()\nX[0, tx] = s[64 + tx]", "in flight"),
    ("s[tx * 3] = 1.0", "bounds"),
    ("s[T.ramp(tx * 2 + tx % 2, 1, 2)] = T.Broadcast(T.float32(1), 2)", "alignment"),
    (f"{WRITE}\nif tx < 32:\n    sync()", "divergence"),
    (f"{WRITE}\nif tx < n % 32:\n    T.thread_return()\nsync()", "divergence"),
]


def faults(body, **checks):
    func = kernel(f"s: float32[130]\n{body}")
    return {fault.kind for fault in faults_in(func.body, Labels(), Checks(32, **checks))}


@pytest.mark.parametrize(("body", "kind"), BODIES)
def test_a_fault_is_found_and_no_other(body, kind):
    assert faults(body) == {kind} - {None}


def test_an_amd_barrier_needs_its_fence():
    assert faults(f"{WRITE}\nsync()", fence="llvm.amdgcn.s.waitcnt") == {"fence"}


def assert_falls_back(body, objection, consequence, target="sm_80", given=ON):
    """Assert that the build warns, and that its kernel gives what stock TVM's does."""
    func, arguments = kernel(body), [A, np.zeros_like(A), 3]
    with pytest.warns(
        MergeWarning, match=rf"failed its check \(.*{objection}.*\), so {consequence}\."
    ):
        result = check(func, target, arguments, given)
    assert result.findings == []
    assert np.array_equal(result.outputs[1], check(func, "sm_80", arguments, {}).outputs[1])


@pytest.mark.parametrize("target", ["sm_80", "gfx90a", "opencl", "metal", "webgpu"])
def test_reuse_without_its_barrier(target, monkeypatch):
    no_plan_check(monkeypatch)
    no_barriers(monkeypatch)
    assert_falls_back(TWO_PHASES, "a and b share bytes", "its buffers share no bytes", target)


def test_a_barrier_that_the_rewrite_loses(monkeypatch):
    monkeypatch.setattr(pointers, "barrier_edits", lambda *_: iter(()))
    assert_falls_back(TWO_PHASES, "a and b share bytes", "its buffers share no bytes")


def test_offsets_that_move_after_the_plan_is_checked(monkeypatch):
    pool = planning._pool

    def moved(given, planned, budget):
        right = pool(given, planned, budget)
        if max(right.offsets) > 256:
            return right
        return replace(right, offsets=[0] * 3, array_of=[0] * 3)

    monkeypatch.setattr(planning, "_pool", moved)
    body = TWO_PHASES + "    c: float32[64]\n    c[tx] = A[2, tx]\n    X[2, tx] = c[flip] + a[tx]\n"
    assert_falls_back(body, "", "its buffers share no bytes")


def test_a_wrong_kill(monkeypatch):
    body = """
        a: float32[64]
        b: float32[64]
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]
        b[tx] = A[1, tx]
        X[1, tx] = b[flip]
        for k in range(2):
            X[2 + k, tx] = a[flip]
            a[tx] = A[k, tx]
    """
    monkeypatch.setattr(
        kills.KillAnalysis,
        "kills",
        lambda self, block, _: {item: [0] for item in block.items[-1:] if block is self.body},
    )
    assert_falls_back(body, "a is read after another buffer", "its buffers share no bytes")


def test_an_index_that_the_rewrite_gets_wrong(monkeypatch):
    span = indexing._Slot.span
    monkeypatch.setattr(indexing._Slot, "span", lambda *given: 2 * span(*given))
    with pytest.warns(MergeWarning, match=r"may still be wrong \(an access leaves the bytes of a"):
        plan(kernel(TWO_PHASES), "gfx90a")


def test_a_missing_fence(monkeypatch):
    monkeypatch.setattr(emission, "with_fences", lambda stmt, _: stmt)
    with pytest.warns(MergeWarning, match="a barrier lacks its fence"):
        plan(kernel(TWO_PHASES), "gfx90a")


LOOP = "a: float32[64]\nfor k in range(8):\n    a[tx] = A[k, tx]\n    X[k, tx] = a[flip]"


@pytest.mark.parametrize(
    ("instruction", "target"), [(cp_async.CpAsync, "sm_80"), (lds.GlobalLoadLds, "gfx942")]
)
def test_a_pipeline_whose_wait_is_lowered_wrongly(instruction, target, monkeypatch):
    wait = instruction.wait
    monkeypatch.setattr(
        instruction,
        "wait",
        lambda self, groups, copies, *rest: wait(self, groups + 1, copies + 1, *rest),
    )
    assert_falls_back(LOOP, "in flight", "it is not optimised", target, config(pipeline_stages=3))


def test_bytes_that_are_reused_on_the_way_out_of_a_loop_are_no_fault():
    body = """
        a: float32[64]
        b: float32[64]
        a[tx] = A[0, tx]
        for k in range(4):
            if n > 2:
                b[tx] = A[1, tx]
                X[7, tx] = b[flip]
                break
            X[k, tx] = a[flip]
    """
    assert plan(kernel(body), "sm_80").kernels[0].bytes == 256


@pytest.mark.parametrize(
    ("trial", "options"),
    [(partial(LoopTrial, 10, "gfx942"), {"pipeline_stages": 3}), (partial(ring_trial, 17), {})],
    ids=["the loads of a prologue interleave", "a consumer precedes its producer"],
)
def test_a_sound_asynchronous_kernel_is_accepted(trial, options):
    assert trial().fault(**options) == ""


def test_the_authors_own_fault_is_no_objection():
    func = kernel("a: float32[64]\na[tx * 2] = A[0, tx]\nif tx < 9:\n    sync()\nX[0, tx] = a[tx]")
    assert {f.kind for f in faults_in(func.body, Labels(), Checks(32))} >= {"bounds", "divergence"}
    assert plan(func, "gfx90a").kernels[0].bytes
