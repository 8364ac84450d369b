"""Raises Python's recursion limit, for walking deeply nested kernels."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

FRAMES = 50_000

_lock = threading.Lock()
_usual_limits: list[int] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Raise the recursion limit inside this context.

    The limit is shared by the whole process, so the last thread to leave restores the original.
    """
    with _lock:
        _usual_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(FRAMES, _usual_limits[-1]))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_usual_limits.pop())
