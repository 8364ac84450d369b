"""The planner and its verifier, on plain data."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_smem_merge.planner import policy
from tvm_smem_merge.planner.model import (
    AddedBarrier,
    Barrier,
    BarrierSite,
    Branch,
    Buffer,
    Commit,
    Exit,
    Hazard,
    Kernel,
    Kill,
    Loop,
    Plan,
    Use,
    Wait,
)
from tvm_smem_merge.planner.verify import objections

from ..helpers.kit import python
from ..helpers.plain_kernels import copy, kernels, kernels_with_hazards, plain, read, write

A, B, C = range(3)
USE_A, USE_B, USE_C = ((write(b), Barrier(), read(b)) for b in (A, B, C))
FRESH_A, FRESH_B = (Kill(A), *USE_A), (Kill(B), *USE_B)


def smallest(kernel):
    return policy.plan(kernel, tolerated=lambda size: size)


# For two buffers of 100 bytes: the body, the pool's size, and the barriers added.
PAIRS = {
    "one after another": ((*USE_A, *USE_B), 100, 1),
    "a barrier is there": ((*USE_A, Barrier(), *USE_B), 100, 0),
    "write after write": ((*USE_A, Barrier(), write(A), *USE_B), 100, 1),
    "live together": ((write(A), *USE_B, read(A)), 200, 0),
    "one statement": ((write(A), Use(frozenset({A}), frozenset({B})), read(B)), 200, 0),
    "barrier in a loop that may not run": ((*USE_A, Loop((Barrier(),)), *USE_B), 100, 1),
    "barrier in a loop that runs": ((*USE_A, Loop((Barrier(),), may_skip=False), *USE_B), 100, 0),
    "carried round a loop": ((Loop((*USE_A, *USE_B)),), 200, 0),
    "dead on the back edge": ((Loop((*FRESH_A, *FRESH_B)),), 100, 2),
    "read after a break": (
        (Loop((*FRESH_A, *FRESH_B, Branch((Exit("break"),)), *FRESH_A)), read(A)),
        200,
        0,
    ),
    "read by the loop's test": ((write(A), Loop(FRESH_B, test=read(A))), 200, 0),
    "uniform arms": ((Branch(USE_A, USE_B),), 100, 0),
    "divergent arms": ((Branch((write(A), read(A)), (write(B), read(B)), uniform=False),), 200, 0),
    "no place for a barrier": ((Branch((write(A), read(A), write(B)), uniform=False),), 200, 0),
    "a copy in flight": ((copy(A), Commit(), Barrier(), *USE_B, Wait(0)), 200, 0),
    "a copy that has landed": ((copy(A), Commit(), Wait(0), *USE_B), 100, 1),
    "a wait that leaves it": ((copy(A), Commit(), Wait(1), *USE_B), 200, 0),
    "a wait that covers it": ((copy(A), Commit(), Commit(), Wait(1), *USE_B), 100, 1),
    "a copy never committed": ((copy(A), Wait(0), *USE_B), 200, 0),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_buffers(name):
    body, size, barriers = PAIRS[name]
    kernel = plain([100, 100], *body)
    plan = smallest(kernel)
    assert (plan.size, len(plan.barriers)) == (size, barriers)
    assert objections(kernel, plan) == []


@pytest.mark.parametrize("name", [name for name, (_, size, _) in PAIRS.items() if size == 200])
def test_verifier_rejects_an_overlap_whatever_the_barriers(name):
    kernel = plain([100, 100], *PAIRS[name][0])
    everywhere = tuple(
        AddedBarrier(n.site, A, B) for n in kernel.body if isinstance(n, BarrierSite)
    )
    assert objections(kernel, replace(smallest(kernel), offsets=(0, 99), barriers=everywhere))


def test_one_over_several_and_several_over_one():
    kernel = plain([100, 100, 200], write(A), write(B), read(A, B), *USE_C, *FRESH_A, *FRESH_B)
    assert smallest(kernel).size == 200


@pytest.mark.parametrize(
    "kept", [Buffer("a", 100, pinned="it escapes"), Buffer("a", 100, group="g")]
)
def test_a_buffer_can_be_kept_apart(kept):
    kernel = plain([kept, 100], *USE_A, *USE_B)
    plan = smallest(kernel)
    assert plan.size == 200
    assert "'a' must be kept apart from 'b'" in objections(kernel, replace(plan, offsets=(0, 0)))


def test_verifier_rejects_a_broken_alignment_and_a_short_pool():
    kernel = plain([Buffer("a", 96, 32), 100], write(A, B), read(A, B))
    plan = smallest(kernel)
    assert objections(kernel, replace(plan, offsets=(100, 0))) == ["'a' is misaligned"]
    assert objections(kernel, replace(plan, size=195)) != []


def test_verifier_rejects_a_barrier_outside_a_gap():
    kernel = plain([100, 100], *USE_A, Barrier(), *USE_B)
    plan = replace(smallest(kernel), barriers=(AddedBarrier("elsewhere", A, B),))
    assert objections(kernel, plan) == ["a barrier stands where the whole block may not arrive"]


@pytest.mark.parametrize(("distance", "barriers"), [(0, 1), (1, 1), (2, 0)])
def test_a_hazard_is_ordered_only_at_its_own_distance(distance, barriers):
    first, second = replace(read(A), number=1), replace(write(A), number=2)
    body = (first, second, Barrier()) if distance == 0 else (second, Barrier(), first)
    hazard = Hazard(1 << first.number, second.number, int(distance == 0), distance)
    kernel = replace(plain([100], Loop(body)), hazards=(hazard,))
    plan = policy.plan_without_reuse(kernel)
    assert (len(plan.barriers), objections(kernel, plan)) == (barriers, [])
    assert len(objections(kernel, replace(plan, barriers=()))) == barriers


@settings(max_examples=300)
@given(kernels_with_hazards())
def test_plans_are_sound_and_need_each_of_their_barriers(kernel):
    plan, alone = smallest(kernel), policy.plan_without_reuse(kernel)
    assert objections(kernel, plan) == objections(kernel, alone) == []
    assert plan.lower_bound <= plan.size <= alone.size
    for spared in plan.barriers:
        rest = tuple(barrier for barrier in plan.barriers if barrier != spared)
        assert objections(kernel, replace(plan, barriers=rest))


class _Jump(Exception):
    pass


class _Run:
    """One path through a kernel, tracking who last used each buffer's bytes."""

    def __init__(self, kernel, plan, rng):
        self.rng, self.sites = rng, {barrier.site for barrier in plan.barriers}
        self.bytes = [
            set(range(o, o + b.size)) for o, b in zip(plan.offsets, kernel.buffers, strict=True)
        ]
        self.filled, self.spoilt, self.unsynced, self.groups = set(), set(), set(), [set()]

    def run(self, body):
        for node in body:
            if isinstance(node, Barrier) or (
                isinstance(node, BarrierSite) and node.site in self.sites
            ):
                self.unsynced = set()
            elif isinstance(node, Use):
                self.access(node)
            elif isinstance(node, Kill):
                self.filled.discard(node.buffer)
                self.spoilt.discard(node.buffer)
            elif isinstance(node, Commit):
                self.groups.append(set())
            elif isinstance(node, Wait):
                while len(self.groups) > node.in_flight + 1:
                    self.unsynced |= self.groups.pop(0)
            elif isinstance(node, Exit):
                raise _Jump(node.kind)
            elif isinstance(node, Branch):
                arms = [node.then, node.otherwise]
                for arm in self.rng.sample(arms, 1 if node.uniform else self.rng.randint(1, 2)):
                    self.run(arm)
            elif isinstance(node, Loop):
                self.loop(node)

    def loop(self, loop):
        for _ in range(self.rng.randint(not loop.may_skip, 3)):
            try:
                self.run(loop.body)
            except _Jump as jump:
                if jump.args == ("return",):
                    raise
                if jump.args == ("break",):
                    return

    def access(self, node):
        for b in node.reads | node.writes | node.copies:
            sharers = {o for o, held in enumerate(self.bytes) if o != b and held & self.bytes[b]}
            assert not sharers & self.unsynced.union(*self.groups)
            self.unsynced.add(b)
            if b in node.reads:
                assert b not in self.spoilt
            else:
                self.filled.add(b)
                self.spoilt |= sharers & self.filled
        self.groups[-1] |= node.copies


@settings(max_examples=200)
@given(kernels(), st.randoms(use_true_random=False))
def test_no_path_races_or_reads_a_clobbered_buffer(kernel, rng):
    plan = smallest(kernel)
    for _ in range(5):
        try:
            _Run(kernel, plan, rng).run(kernel.body)
        except _Jump as jump:
            assert jump.args == ("return",)


BULK_B = Use(writes=frozenset({B}), bulk=frozenset({B}))
ONE, TWO = Barrier("one"), Barrier("two")
# For two buffers in the same bytes: the body, fences that suffice, and fences that do not.
FENCES = {
    "no fence": ((read(A), ONE, BULK_B), ["one"], []),
    "before the use": ((ONE, read(A), TWO, BULK_B), ["two"], ["one"]),
    "after the bulk write": ((read(A), ONE, BULK_B, TWO), ["one"], ["two"]),
    "with no barrier": ((read(A), BarrierSite("site"), ONE, BULK_B), ["one"], ["site"]),
    "in one arm": ((read(A), Branch((ONE,), (TWO,)), BULK_B), ["one", "two"], ["one"]),
    "round a loop": ((Loop((BULK_B, ONE, read(A), TWO)),), ["two"], ["one"]),
    "before a copy lands": ((copy(A), Commit(), ONE, Wait(0), TWO, BULK_B), ["two"], ["one"]),
}


@pytest.mark.parametrize("case", FENCES)
def test_a_bulk_write_into_used_bytes_needs_a_fenced_barrier(case):
    body, enough, too_few = FENCES[case]
    kernel = Kernel("k", (Buffer("a", 100), Buffer("b", 100)), body)
    assert objections(kernel, Plan((0, 0), 100, fences=tuple(enough))) == []
    assert objections(kernel, Plan((0, 0), 100, fences=tuple(too_few))) == [
        "a bulk copy into 'b' lacks its proxy fence after 'a'"
    ]


def test_the_planner_never_imports_tvm():
    program = """
        import sys
        from tvm_smem_merge.planner import policy, verify
        print([name for name in sys.modules if name.split(".")[0] in ("tvm", "tvm_ffi")])
    """
    assert python(program) == "[]"
