"""All of the tuner that needs a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm

Timer = Callable[[], float]
"""Runs a function for a while, and gives its seconds for one call."""
_LEAST_MILLISECONDS = 5


class Gpu:
    """The first device of a target's kind."""

    def __init__(self, target: Any) -> None:
        self.device = tvm.device(target.get_target_device_type())
        if not self.device.exist:
            raise RuntimeError(f"timing needs a GPU, and TVM finds none for {target.kind.name}")

    def upload(self, arguments: Sequence[Any]) -> list[Any]:
        """Return copies of the arrays on the device."""
        return [
            each if np.isscalar(each) else tvm.runtime.tensor(_array(each), self.device)
            for each in arguments
        ]

    def outputs(self, lib: Any, name: str, arguments: Sequence[Any]) -> list[Any]:
        """Return the arrays as one call leaves them."""
        lib[name](*(uploaded := self.upload(arguments)))
        return [each.numpy() for each in uploaded if not np.isscalar(each)]

    def timer(self, lib: Any, name: str, uploaded: Sequence[Any]) -> Timer:
        """Calls go back to back, so that the cost of a launch is hidden."""
        run = lib.time_evaluator(name, self.device, number=3, min_repeat_ms=_LEAST_MILLISECONDS)
        return lambda: float(run(*uploaded).mean)


def _array(tensor: Any) -> Any:
    return tensor.numpy() if isinstance(tensor, tvm.runtime.Tensor) else tensor
