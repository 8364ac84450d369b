"""Linear values with symbols, against plain integers at every point of small ranges."""

import random
from itertools import product as combinations

import pytest

from tvm_smem_merge.analysis.asynchronous.rings import linear
from tvm_smem_merge.analysis.asynchronous.rings.linear import Linear, Split

INFINITY = float("inf")


def points(values, reach=10**6):
    """Return every tuple of numbers that some values stand for, with symbols within ``reach``."""
    symbols = sorted({symbol for value in values for symbol, _ in value.terms})
    ranges = (range(max(s.least, -reach), min(s.most, reach) + 1) for s in symbols)
    choices = (dict(zip(symbols, numbers, strict=True)) for numbers in combinations(*ranges))
    return {
        tuple(value.constant + sum(f * at[s] for s, f in value.terms) for value in values)
        for at in choices
    }


def random_values(rng, count):
    starts = rng.randint(-20, 9), rng.randint(-3, 3)
    symbols = linear.unknown(starts[0], starts[0] + 30), linear.unknown(starts[1], starts[1] + 3)
    for _ in range(count):
        value = Linear(rng.randint(-20, 20))
        for symbol in symbols:
            value = value.plus(symbol, rng.choice([-8, -3, -1, 0, 1, 1, 2, 4]))
        yield value


def answers(question, value):
    """Return each number that a value stands for, with the answer that its case gives."""
    try:
        return points([value, question(value)])
    except Split as split:
        cases = (value.substituted(split.symbol, case) for case in split.cases)
        return set().union(*(answers(question, case) for case in cases))


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (lambda value: Linear(int(linear.is_negative(value))), lambda n: int(n < 0)),
        (lambda value: linear.quotient(value, 3), lambda n: n // 3),
        (lambda value: linear.quotient(value, 8), lambda n: n // 8),
    ],
    ids=["sign", "thirds", "eighths"],
)
def test_cases_cover_every_number_and_answer_rightly(question, answer):
    for value in random_values(random.Random(0), 200):
        assert answers(question, value) == {(n, answer(n)) for (n,) in points([value])}


def test_the_canonical_form_stands_for_the_same_numbers():
    rng = random.Random(1)
    for values in ([*random_values(rng, 2)] for _ in range(200)):
        assert points(linear.canonical(values)) == points(values)


@pytest.mark.parametrize(
    "forget", [linear.without_floor, lambda value: linear.remainder_only(value, 6, 4)]
)
def test_forgetting_loses_no_number(forget):
    for constant, factor, least in combinations(
        range(-9, 20, 2), (-4, 0, 3, 12), (-INFINITY, 0, 2)
    ):
        value = Linear(constant).plus(linear.unknown(least), factor).plus(linear.unknown(0, 1), 6)
        assert points([value], reach=5) <= points([forget(value)], reach=100)


def test_a_product_includes_every_product():
    left, right = Linear(3).plus(linear.unknown(0, 4), 2), Linear(-1).plus(linear.unknown(-2, 2), 3)
    expected = {(a, b, a * b) for a, b in points([left, right])}
    assert expected <= points([left, right, linear.product(left, right)], reach=10)
