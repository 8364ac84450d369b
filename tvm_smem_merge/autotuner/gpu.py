"""Runs and times a built function on the GPU, in the current process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm

from ..ir.tree import is_buffer

Timer = Callable[[], float]
"""Calls a function a few times, and returns the seconds that one call takes."""
CALLS_PER_ROUND = 3


class Gpu:
    """The first device of a target's kind."""

    def __init__(self, target: Any) -> None:
        self.device = tvm.device(target.get_target_device_type())

    def upload(self, func: Any, arguments: Sequence[Any]) -> list[Any]:
        """Return a function's arguments with each array copied to the device."""
        return [self._uploaded(*pair) for pair in zip(func.params, arguments, strict=True)]

    def _uploaded(self, parameter: Any, argument: Any) -> Any:
        if np.isscalar(argument):
            return np.asarray(argument).item()
        if is_buffer(parameter) and (lanes := parameter.ty.dtype.dtype.lanes) > 1:
            # numpy has no vector types, so the lanes come as the last axis.
            dtype = f"{argument.dtype}x{lanes}"
            return tvm.runtime.empty(argument.shape[:-1], dtype, self.device).copyfrom(argument)
        return tvm.runtime.tensor(argument, self.device)

    def outputs(self, lib: Any, name: str, uploaded: Sequence[Any]) -> list[Any]:
        """Call a function once, and return its arrays as the call leaves them."""
        lib[name](*uploaded)
        self.device.sync()
        return [argument.numpy() for argument in uploaded if not np.isscalar(argument)]

    def timer(self, lib: Any, name: str, uploaded: Sequence[Any]) -> Timer:
        """Return a timer for a function.

        It flushes L2 before each call, because in a model the other layers' weights would evict
        this function's data.
        """
        # TVM flushes once for each repeat, so a repeat must be a single call.
        run = lib.time_evaluator(
            name,
            self.device,
            number=1,
            repeat=CALLS_PER_ROUND,
            cache_flush_bytes=self.device.l2_cache_size_bytes or 0,
        )
        return lambda: float(run(*uploaded).median)
