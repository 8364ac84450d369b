"""Says what the sm_80 instructions that ptxas emits for TVM's kernels do.

NVIDIA publishes no semantics for them, so a trace counts only if the kernel's output is right.
Each function takes the machine, the opcode's modifiers and the operands as nvdisasm prints them:
``d`` is the destination, ``a``, ``b`` and ``c`` are sources, and ``p`` and ``q`` are predicates.
"""

from . import floats, integers, memory, warps
from .table import SEMANTICS

# Importing a module enters its instructions in the table.
__all__ = ["SEMANTICS", "floats", "integers", "memory", "warps"]
