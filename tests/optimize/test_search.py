"""The one search, and the barriers that the planner places for its steps."""

import numpy as np
import pytest

from tvm_smem_merge import check, plan
from tvm_smem_merge.optimize.choice import Score, choose
from tvm_smem_merge.optimize.costs import Cost
from tvm_smem_merge.optimize.versions import Version
from tvm_smem_merge.passes import merge
from tvm_smem_merge.report.other_builds import count_barriers

from ..fuzz.shapes import ShapeTrial
from ..helpers.kit import config, kernel, source, tirx_kernel


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ([Score(cycles=100), Score(cycles=99.5)], 0),
        ([Score(cycles=100), Score(cycles=98), Score(cycles=97.5)], 1),
        ([Score(excess=1), Score(cycles=1000)], 1),
        ([Score(unmet=(1,)), Score(unmet=(0,), cycles=1000)], 1),
    ],
)
def test_the_first_alternative_that_is_not_clearly_beaten_wins(scores, best):
    assert choose(scores, lambda score: score) is scores[best]


def test_a_sum_of_costs_keeps_a_saving_of_bytes():
    assert (Cost(bytes={0: -64}) + Cost(bytes={0: 16, 1: 8})).bytes == {0: -48, 1: 8}


def test_no_recipe_is_applied_twice_and_no_step_adds_a_barrier(monkeypatch):
    made, after = [], Version.after
    monkeypatch.setattr(Version, "after", lambda *args: made.append(after(*args)) or made[-1])
    steps = set()
    for seed in range(12):
        made.clear()
        plan(ShapeTrial(seed).func, "sm_80", optimize=True, direct_copies=True, pipeline_stages=2)
        assert len({version.recipe for version in made}) == len(made)
        for version in made:
            steps.add(version.step.name)
            old, new = (count_barriers(each.kernel.stmt) for each in (version.parent, version))
            # A pipeline may repeat its loop's last barrier after the loop.
            assert new <= old + (version.step.name == "pipelines" and old > 0)
    assert steps >= {"copies", "layouts", "pipelines", "staging"}


PRIVATE_ROWS = """
    a: float32[512]
    for k in range(n):
        for i in range(8):
            a[tx * 8 + i] = A[(k + tx // 8) % 8, tx % 8 * 8 + i]
        for i in range(8):
            X[i, tx] += a[tx * 8 + i]
"""


@pytest.mark.parametrize("make", [kernel, tirx_kernel])
@pytest.mark.parametrize(("stages", "barriers"), [(1, 2), (3, 1)])
def test_the_planner_orders_what_a_step_moved(make, stages, barriers):
    func, options = make(PRIVATE_ROWS), {"coalesce_copies": True, "pipeline_stages": stages}
    (report,) = plan(func, "sm_80", **options).kernels
    assert report.barriers == barriers
    if make is tirx_kernel:  # in s_tir, ThreadSync has placed them
        assert [len(added.accesses) for added in report.added_barriers] == [2] * barriers
    a = np.arange(512, dtype="float32").reshape(8, 64)
    stock, ours = (check(func, "sm_80", [a, a, 5], c) for c in ({}, config(**options)))
    assert not ours.findings and np.array_equal(ours.outputs[1], stock.outputs[1])


def test_in_tirx_a_prefetch_with_no_loop_of_its_own_is_ordered():
    body = """
        a: float32[64]
        total = T.alloc_local((1,), "float32")
        total[0] = 0.0
        for tile in range(2):
            for k in range(n):
                a[tx] = A[k + tile, tx]
                sync()
                total[0] += a[flip]
                sync()
        X[0, tx] = total[0]
    """
    func, a = tirx_kernel(body), np.ones((8, 64), "float32")
    assert "wait_group_1" in source(func, config(pipeline_stages=3))
    assert not check(func, "sm_80", [a, a, 4], config(pipeline_stages=3)).findings


def test_fit_makes_few_plans_however_many_buffers_there_are(monkeypatch):
    count, plans, planned = 100, [], merge.planned
    monkeypatch.setattr(merge, "planned", lambda *args: plans.append(1) or planned(*args))
    lines = [f"b{i}: float32[64]" for i in range(count)]
    lines += [f"b{i}[tx] = A[{i % 8}, tx]" for i in range(count)]
    lines += [f"X[{i % 8}, tx] += b{i}[flip]" for i in range(count)]
    assert source(kernel("\n".join(lines)), config(fit=True, limit_bytes=512))
    assert len(plans) <= 10
