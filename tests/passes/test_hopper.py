"""Bulk copies, mbarriers and wgmma: what the planner makes of them, and what check finds."""

import re
from functools import cache

import numpy as np
import pytest

from benchmarks import hopper
from tvm_smem_merge import CheckError, Report, check, plan
from tvm_smem_merge.analysis.asynchronous import completion, groups, mbarriers
from tvm_smem_merge.ir import ptx
from tvm_smem_merge.planner import proxies, verify

from ..fuzz.bulk import FENCE, LOAD, STORE, SYNC, BulkTrial
from ..helpers.kit import ON, needs, nvcc
from ..helpers.tirx_pipeline import kernel, source

A = np.arange(1024, dtype="float32").reshape(8, 128)
WORDS = {
    "init": "if tx == 0:\n    T.ptx.mbarrier.init.shared.b64(bar.ptr_to([0]), T.uint32(1))\n"
    + SYNC,
    "load": f"if tx == 0:\n    {LOAD}(t.data, A.data, T.uint32(512), bar.ptr_to([0]))",
    "wait": "T.cuda.mbarrier_wait(bar.ptr_to([0]), 0)",
    "one_waits": "if tx == 0:\n    T.cuda.mbarrier_wait(bar.ptr_to([0]), 0)",
    "inval": "if tx == 0:\n    T.ptx.mbarrier.inval.shared.b64(bar.ptr_to([0]))",
    "read": "X[0, tx] = t[127 - tx]",
    "write": "t[tx] = A[1, tx]",
    "store": f"if tx == 0:\n    {STORE}(X.data, t.data, T.uint32(512))\n"
    "    T.ptx.cp.async_.bulk.commit_group()",
    "stored": "if tx == 0:\n    T.ptx.cp.async_.bulk.wait_group(0)",
    "other": f"u[tx] = A[2, tx]\n{SYNC}\nX[2, tx] = u[127 - tx]",
    "fence": FENCE,
    "sync": SYNC,
    **{
        f"expect{size}": "if tx == 0:\n"
        f"    T.ptx.mbarrier.arrive.expect_tx.shared.b64(bar.ptr_to([0]), T.uint32({size}))"
        for size in (512, 1024)
    },
}
BUFFERS = """
bar = T.alloc_buffer((1,), "uint64", scope="shared")
t = T.alloc_buffer((128,), "float32", scope="shared")
u = T.alloc_buffer((128,), "float32", scope="shared")
"""
BY_HAND = """
pool = T.SMEMPool()
t = pool.alloc((128,), "float32")
bar = pool.alloc((1,), "uint64")
pool.move_base_to({})
u = pool.alloc((128,), "float32")
pool.commit()
"""


def program(words, buffers=BUFFERS):
    return kernel(buffers + "\n".join(WORDS[word] for word in words.split()))


def kinds(func):
    return {each.kind for each in check(func, "sm_90a", [A, A * 0], ON).findings}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("init expect512 load wait read", set()),
        ("init expect512 load one_waits sync read", set()),
        ("init expect512 load sync read", {"pending-copy"}),
        ("init expect512 load sync one_waits read", {"pending-copy"}),
        ("init expect1024 load wait read", {"incomplete-transaction"}),
        ("init load wait read", {"deadlock"}),
        ("write fence sync store stored sync write", set()),
        ("write sync store stored", {"missing-proxy-fence"}),
        ("write sync fence store stored", set()),
        ("write fence sync store sync write", {"pending-read"}),
        ("write fence sync store sync stored write", {"pending-read"}),
    ],
)
def test_findings(words, expected):
    assert kinds(program(words)) == expected


@pytest.mark.parametrize(
    ("words", "size", "fences", "doubt"),
    [
        ("init expect512 load wait read other", 520, 0, None),
        ("other init expect512 load wait read", 520, 1, None),
        ("init expect512 load one_waits other", 520, 0, None),
        ("init expect512 load other", 1032, 0, "cp_async_bulk.*no thread is known to wait"),
        ("write fence sync store stored other", 512, 0, None),
        ("write fence sync store other", 1024, 0, "no wait is proved to cover its T.ptx.cp_async"),
    ],
)
def test_bytes_are_free_once_a_wait_covers_the_operation(words, size, fences, doubt):
    (planned,) = plan(func := program(words), "sm_90a").kernels
    pinned = next(each.pinned for each in planned.buffers if each.name == "t")
    assert (planned.bytes, planned.fences_added) == (size, fences)
    assert re.search(doubt, pinned) if doubt else pinned is None
    assert not kinds(func)


@pytest.mark.parametrize(("ending", "is_pinned"), [("", True), ("sync inval", False)])
def test_an_mbarrier_keeps_its_bytes_until_it_is_invalidated(ending, is_pinned):
    func = program(f"init expect512 load wait read {ending} other")
    buffers = {each.name: each for each in plan(func, "sm_90a").kernels[0].buffers}
    assert bool(buffers["bar"].pinned) == is_pinned
    assert (buffers["bar"].alignment, buffers["t"].alignment) == (8, 16) and not kinds(func)


@pytest.mark.parametrize(
    ("words", "offset", "expected"),
    [
        ("write sync read sync other", 0, set()),
        ("write sync other sync read", 256, {"clobbered-read"}),
        ("init other", 512, {"live-mbarrier"}),
        ("init inval sync other", 512, set()),
    ],
)
def test_overlaps_in_a_pool_laid_out_by_hand(words, offset, expected):
    assert kinds(program(words, BY_HAND.format(offset))) == expected


def test_a_pool_laid_out_by_hand_is_reported():
    func = kernel(f"""
pool = T.SMEMPool()
p = pool.alloc((128,), "float32")
q = pool.alloc((128, 32), "float32", align=1024)
pool.commit()
flat = q.view(4096)
p[tx] = A[0, tx]
{SYNC}
X[0, tx] = p[127 - tx]
q[tx, 0] = A[1, tx]
{SYNC}
X[1, tx] = flat[(127 - tx) * 32]
""")
    report = plan(func, "sm_90a")
    pool = report.kernels[0].own_pool
    assert [(b.name, b.offset, b.size) for b in pool.buffers] == [("p", 0, 512), ("q", 1024, 16384)]
    assert [row.after // row.ideal_after for row in pool.traffic] == [1, 32]
    assert "by hand: 17,408 bytes; the planner would take 16,384, and add 1 barrier" in str(report)
    assert "q: float32, 16,384 bytes at 1,024" in report.to_svg()
    assert Report.from_json(report.to_json()) == report and not kinds(func)


def test_what_is_not_modelled_is_named_in_the_users_terms():
    with pytest.raises(CheckError, match="clusters"):
        kinds(kernel("T.cuda.cluster_sync()"))


@needs("nvcc")
def test_the_deepest_ring_fits_only_because_of_the_merge(tmp_path):
    (planned,) = plan(func := hopper.gemm(4, 512, 512, 1024), hopper.ARCH).kernels
    assert planned.bytes == 4 * 384 * 64 * 2 + 64 <= planned.limit < planned.unmerged_bytes
    assert hopper.is_right(4) and " 0 bytes spill" in nvcc(source(func), tmp_path, "-arch=sm_90a")


trial = cache(BulkTrial)


@pytest.mark.parametrize("first", range(0, 80, 40))
def test_generated_kernels_are_right(first):
    trials = [*map(trial, range(first, first + 40))]
    assert [each.fault() for each in trials] == [""] * 40
    assert {word for each in trials for word in each.made} == {"reuse", "proxy fence"}


def _any_wait_covers(patch):
    def first(self, issue):
        waits = (each for each in self.steps if each.operation.kind == "wait_group")
        return next((each.path for each in waits if each.path > issue.path), None)

    patch.setattr(groups.Waits, "covering", first)


def _edited_count(**fields):
    def breakage(patch):
        count = mbarriers.count

        def edited(*given):
            counted = count(*given)
            vars(counted).update({name: new(counted) for name, new in fields.items()})
            return counted

        patch.setattr(mbarriers, "count", edited)

    return breakage


def _pins_but(words):
    return lambda counted: {i: why for i, why in counted.pins.items() if words not in why}


BREAKAGES = {
    "a store or a wgmma holds its source": (_any_wait_covers, "pending-read"),
    "also while it waits in vain": (
        lambda p: p.setattr(completion, "_written_meanwhile", lambda *_: set()),
        "pending-read",
    ),
    "a load holds its destination": (_edited_count(covered=lambda _: set()), "pending-copy"),
    "a load in doubt stays live": (_edited_count(pins=_pins_but("no wait")), "pending-copy"),
    "a valid mbarrier stays apart": (_edited_count(pins=_pins_but("invalidated")), "live-mbarrier"),
    "no barrier among waiting warps": (_edited_count(is_in_order=lambda _: True), "deadlock"),
    "proxy fences": (lambda p: p.setattr(proxies, "ordering", lambda *_: None), "missing-proxy"),
    "alignment": (lambda p: p.setattr(ptx, "alignment_at", lambda *_: 1), "misaligned"),
}


@pytest.mark.parametrize("rule", BREAKAGES)
def test_a_broken_rule_is_caught(rule, monkeypatch):
    breakage, kind = BREAKAGES[rule]
    with monkeypatch.context() as patch:
        patch.setattr(verify, "objections", lambda *_: [])
        breakage(patch)
        caught = next((t for t in map(trial, range(300)) if t.fault().startswith(kind)), None)
    assert caught and caught.fault() == ""


@pytest.mark.parametrize(("step", "result"), [("barriers.order", []), ("proxies.ordering", None)])
def test_the_verifier_misses_no_proxy_fence(step, result, monkeypatch):
    monkeypatch.setattr(f"tvm_smem_merge.planner.{step}", lambda *_: result)
    with pytest.warns(UserWarning, match="lacks its proxy fence"):
        assert (
            plan(program("other init expect512 load wait read"), "sm_90a").kernels[0].bytes > 1024
        )
