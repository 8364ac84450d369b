"""Compares builds of one function: their outputs, and their times in interleaved rounds."""

import random
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .gpu import Timer

WARM_UP_ROUNDS, ROUNDS = 2, 15
MIN_GAIN = 0.01
# A compiler may round two builds differently, and atomics add up in any order.
TOLERATED_ULPS = 8


def interleaved(timers: Sequence[Timer]) -> Any:
    """Run the timers in rounds, and return a row of times for each timer.

    Each round has a random order, so that a drifting GPU clock affects all timers alike.
    """
    times, rng = np.zeros((len(timers), WARM_UP_ROUNDS + ROUNDS)), random.Random(0)
    for round_number in range(times.shape[1]):
        for i in rng.sample(range(len(timers)), len(timers)):
            times[i, round_number] = timers[i]()
    return times[:, WARM_UP_ROUNDS:]


def winner(times: Any) -> int:
    """Return the index of the fastest row that clearly beats row 0, or 0 if none does.

    A row wins clearly if it is faster by ``MIN_GAIN`` in at least three quarters of the rounds.
    """
    is_clear = np.percentile(times / times[0], 75, axis=1) < 1 - MIN_GAIN
    return int(np.argmin(np.where(is_clear, np.median(times, axis=1), np.inf)))


def agree(outputs: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Return whether arrays match. Floats may differ by a few roundings of the largest value."""
    return all(map(_is_close, outputs, expected))


def _is_close(actual: Any, expected: Any) -> bool:
    if "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    epsilon = float(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    actual, expected = (
        array.astype(np.promote_types(array.dtype, "float32")) for array in (actual, expected)
    )
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(
        actual, expected, 0, min(TOLERATED_ULPS * epsilon, 0.02) * largest, equal_nan=True
    )
