"""A quick share of the generated kernels, and proof that they can catch a broken rule."""

import re
from functools import cache, partial
from itertools import islice

import pytest

from tvm_smem_merge.analysis import accesses, indices, kills, planner_input, uniformity
from tvm_smem_merge.analysis import walk as walker
from tvm_smem_merge.ir import effects, pointers, sizes
from tvm_smem_merge.passes import emission
from tvm_smem_merge.planner import liveness

from ..fuzz.program import walk
from ..fuzz.trial import Trial
from ..fuzz.verdicts import CANNOT_LOWER
from ..helpers.breakages import no_barriers, no_hazards, no_plan_check, no_verifiers

trial = cache(Trial)


@pytest.mark.parametrize(
    ("first", "policy"), [(0, "smallest"), (40, "occupancy"), (80, "smallest")]
)
def test_generated_kernels_are_right(first, policy):
    faults = (trial(seed).fault(policy=policy) for seed in range(first, first + 40))
    assert [*islice((fault for fault in faults if fault != CANNOT_LOWER), 30)] == [""] * 30


def _no_back_edges(patch):
    patch.setattr(liveness, "analyse", partial(liveness.analyse, across_iterations=False))


def _every_write_is_whole(patch):
    patch.setattr(kills._Proof, "holds", lambda *_: True)


def _aliases_are_no_uses(patch):
    name = accesses.AccessFinder.name

    def forgetting(self, var, *rest):
        found = name(self, var, *rest)
        self.shared.pop(accesses.key(var), None)
        return found

    patch.setattr(accesses.AccessFinder, "name", forgetting)


def _copies_are_instant(patch):
    patch.setattr(liveness, "_copies", lambda graph: [[0] * len(graph.points)] * 2)


def _all_is_uniform(patch):
    patch.setattr(uniformity.Uniformity, "is_uniform", lambda *_: True)


def _nothing_is_aligned(patch):
    for module in (walker, accesses, pointers, effects, planner_input):
        patch.setattr(module, "natural_alignment", lambda _: 1)


def _volatile_is_dropped(patch):
    """Drop it after the analysis, which would otherwise make up for it with barriers."""
    emitted = emission.emitted

    def without_volatile(outcome, labels):
        for allocation in outcome.given.outline.allocations:
            allocation.volatile = False
        return emitted(outcome, labels)

    patch.setattr(emission, "emitted", without_volatile)


def _predicates_are_dropped(patch):
    patch.setattr(effects, "_predicate", lambda *_: None)


def _nothing_wraps(patch):
    exact = indices.in_types
    patch.setattr(indices, "in_types", lambda op, *types: exact(op, *["int64"] * len(types)))


def _sizes_may_be_negative(patch):
    patch.setattr(sizes, "_at_least_zero", lambda count: count)


# By rule of docs/architecture.md: how to break it, and a fault that must then be seen.
BREAKAGES = {
    1: (_no_back_edges, "clobbered-read"),
    2: (_every_write_is_whole, "clobbered-read"),
    "2, predicates": (_predicates_are_dropped, "clobbered-read"),
    "2, integer widths": (_nothing_wraps, "clobbered-read"),
    3: (_aliases_are_no_uses, "clobbered-read|write-after-read"),
    4: (_copies_are_instant, "pending-copy"),
    5: (no_barriers, "write-after-"),
    6: (_all_is_uniform, "divergent-barrier"),
    7: (_nothing_is_aligned, "misaligned"),
    "7, sizes": (_sizes_may_be_negative, "out-of-bounds|clobbered-read|invalid-launch"),
    8: (_volatile_is_dropped, "read-after-write|write-after-read"),
    9: (no_hazards, "read-after-write|write-after-"),
}


# Scanning starts at a seed that is known to show the fault, and goes on if the code has changed.
FIRST_SEEDS = {4: 165, "2, integer widths": 161, "2, predicates": 44}


def first_to_show(kind, first=0):
    return next(
        (t for t in map(trial, range(first, first + 300)) if re.match(kind, t.fault())), None
    )


@pytest.mark.parametrize("rule", BREAKAGES)
def test_a_broken_rule_is_caught(rule, monkeypatch):
    breakage, kind = BREAKAGES[rule]
    with monkeypatch.context() as patch:
        no_verifiers(patch)
        breakage(patch)
        caught = first_to_show(kind, FIRST_SEEDS.get(rule, 0))
    assert caught and caught.fault() == ""


def test_rule_10_the_check_of_the_plan_stops_a_broken_planner(monkeypatch):
    _no_back_edges(monkeypatch)
    assert first_to_show(".*failed its check")


@pytest.mark.parametrize("rule", [1, 2, 4, 5, 6, 9])
def test_rule_10_the_verifier_stops_a_broken_rule_by_itself(rule, monkeypatch):
    no_plan_check(monkeypatch)
    BREAKAGES[rule][0](monkeypatch)
    assert first_to_show(".*failed its check", FIRST_SEEDS.get(rule, 0))


def test_a_failure_shrinks(monkeypatch):
    no_verifiers(monkeypatch)
    no_barriers(monkeypatch)
    large = next(
        t
        for t in map(trial, range(99))
        if len(list(walk(t.program))) > 15 and "write-after-" in t.fault()
    )
    small = large.shrunk()
    assert len(list(walk(small.program))) <= 5 and "write-after-" in small.fault()
