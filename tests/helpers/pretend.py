"""Replaces the tuner's GPU within the test's process.

Outputs come from ``check``, and times from a function of the kernel's source.
"""

from typing import Any, NamedTuple

import numpy as np

from tvm_smem_merge import check
from tvm_smem_merge.passes.lowering import build, without_compiling


class Built(NamedTuple):
    mod: Any
    target: Any
    config: Any
    code: str

    @classmethod
    def of(cls, mod, target, config):
        with without_compiling():
            return cls(mod, target, config, build(mod, target, config).imports[0].inspect_source())


class PretendGpu:
    def __init__(self, seconds):
        self.seconds, self.timed = seconds, []

    def upload(self, func, arguments):
        return arguments

    def outputs(self, lib, name, uploaded):
        outputs = check(lib.mod, lib.target, uploaded, lib.config).outputs
        return [output for output in outputs if not np.isscalar(output)]

    def timer(self, lib, name, uploaded):
        def timer():
            self.timed.append(lib.code)
            return self.seconds(lib.code)

        return timer


class PretendWorker:
    def __init__(self, gpu, func, target, inputs):
        self.gpu, self.func, self.target, self.inputs, self.libs = gpu, func, target, inputs, []

    def add(self, config):
        self.libs.append(Built.of(self.func, self.target, config))
        return len(self.libs) - 1

    def outputs(self, build):
        return self.gpu.outputs(self.libs[build], "main", self.inputs)

    def seconds(self, build):
        return self.gpu.timer(self.libs[build], "main", self.inputs)()

    def close(self):
        self.libs.clear()
