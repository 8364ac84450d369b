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
    """Return a row of times for each timer. Shuffling each round evens out a drifting clock."""
    times, rng = np.zeros((len(timers), WARM_UP_ROUNDS + ROUNDS)), random.Random(0)
    for done in range(times.shape[1]):
        for i in rng.sample(range(len(timers)), len(timers)):
            times[i, done] = timers[i]()
    return times[:, WARM_UP_ROUNDS:]


def winner(times: Any) -> int:
    """Return the fastest row that beats the first in three rounds of four, or else the first."""
    is_clear = np.percentile(times / times[0], 75, axis=1) < 1 - MIN_GAIN
    return int(np.argmin(np.where(is_clear, np.median(times, axis=1), np.inf)))


def agree(outputs: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Return whether arrays match. Floats may differ by a few roundings of the largest value."""
    return all(map(_is_close, outputs, expected))


def _is_close(got: Any, wanted: Any) -> bool:
    if "float" not in wanted.dtype.name:
        return np.array_equal(got, wanted)
    epsilon = float(ml_dtypes.finfo(wanted.dtype).eps)  # type: ignore[no-untyped-call]
    got, wanted = (each.astype(np.promote_types(each.dtype, "float32")) for each in (got, wanted))
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return np.allclose(
        got, wanted, 0, min(TOLERATED_ULPS * epsilon, 0.02) * largest, equal_nan=True
    )
