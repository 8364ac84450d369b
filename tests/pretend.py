"""A stand-in for a GPU. It gets outputs from ``check``, and times from a kernel's source."""

from typing import Any, NamedTuple

import numpy as np

from tvm_smem_merge import check
from tvm_smem_merge.pipeline.lowering import build


class Built(NamedTuple):
    mod: Any
    target: Any
    config: Any
    code: str

    @classmethod
    def of(cls, mod, target, config):
        return cls(mod, target, config, build(mod, target, config).imports[0].inspect_source())


class PretendGpu:
    def __init__(self, seconds):
        self.seconds, self.timed = seconds, []

    def upload(self, arguments):
        return arguments

    def outputs(self, lib, name, arguments):
        outputs = check(lib.mod, lib.target, arguments, lib.config).outputs
        return [each for each in outputs if not np.isscalar(each)]

    def timer(self, lib, name, uploaded):
        def timer():
            self.timed.append(lib.code)
            return self.seconds(lib.code)

        return timer
