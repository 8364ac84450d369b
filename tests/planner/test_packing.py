"""Packing against OR-Tools CP-SAT, on random lifetimes with alignment."""

import random

import pytest
from ortools.sat.python import cp_model

from tvm_smem_merge.planner import packing, policy
from tvm_smem_merge.planner.model import Buffer


def instance(seed, count):
    """Return buffers, and for each the set that it must lie apart from. Some live twice."""
    rng = random.Random(seed * 100 + count)
    buffers, lives = [], []
    for i in range(count):
        alignment = rng.choice([1, 2, 4, 4, 16, 16, 32, 128])
        size = rng.choice(
            [alignment * rng.randint(1, 40), 256 * rng.randint(1, 32), rng.randint(1, 999)]
        )
        buffers.append(Buffer(f"b{i}", size, alignment))
        starts = [rng.randrange(count) for _ in range(rng.choice([1, 1, 1, 2]))]
        lives.append(
            {t for start in starts for t in range(start, start + rng.randint(1, count // 3 + 1))}
        )
    apart = [
        sum(1 << j for j in range(count) if i != j and lives[i] & lives[j]) for i in range(count)
    ]
    return buffers, apart


def exists_below(size, buffers, apart):
    model = cp_model.CpModel()
    if any(b.size >= size for b in buffers):
        return False
    slots = [model.new_int_var(0, (size - 1 - b.size) // b.alignment, "") for b in buffers]
    spans = [
        model.new_fixed_size_interval_var(slot * b.alignment, b.size, "")
        for slot, b in zip(slots, buffers, strict=True)
    ]
    for group in maximal_groups(apart, [], list(range(len(buffers))), []):
        model.add_no_overlap([spans[i] for i in group])
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    status = solver.solve(model)
    assert status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)
    return status == cp_model.OPTIMAL


def maximal_groups(apart, group, candidates, excluded):
    if not candidates and not excluded:
        yield group
    for position, i in enumerate(candidates):
        later, earlier = candidates[position + 1 :], excluded + candidates[:position]
        near = [[j for j in some if apart[i] >> j & 1] for some in (later, earlier)]
        yield from maximal_groups(apart, [*group, i], *near)


def is_optimal(seed, count):
    buffers, apart = instance(seed, count)
    found = packing.pack(buffers, apart, policy.SEARCH_STEPS)
    for i, (buffer, offset) in enumerate(zip(buffers, found.offsets, strict=True)):
        assert offset % buffer.alignment == 0 and 0 <= offset <= found.size - buffer.size
        for j in (j for j in range(i) if apart[i] >> j & 1):
            assert (
                offset + buffer.size <= found.offsets[j]
                or found.offsets[j] + buffers[j].size <= offset
            )
    optimal = not exists_below(found.size, buffers, apart)
    assert optimal or not exists_below(found.lower_bound, buffers, apart)
    return optimal


@pytest.mark.parametrize("count", range(2, 13))
def test_every_packing_of_up_to_12_buffers_is_optimal(count):
    assert all(is_optimal(seed, count) for seed in range(20))


def test_99_in_100_packings_of_13_to_20_buffers_are_optimal():
    verdicts = [is_optimal(seed, count) for count in range(13, 21) for seed in range(13)]
    assert sum(verdicts) >= 0.99 * len(verdicts)


def test_the_instances_are_beyond_greedy_orders():
    sizes = [
        [packing.pack(*instance(seed, 12), steps).size for steps in (0, 9999)] for seed in range(20)
    ]
    assert sum(greedy > searched for greedy, searched in sizes) >= 5
