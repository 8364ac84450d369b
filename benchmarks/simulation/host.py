"""Lowers a function and runs its host code, to learn what it launches and with what memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm

from tvm_smem_merge.config import MAX_STEPS
from tvm_smem_merge.passes import lowering
from tvm_smem_merge.recursion import deep_recursion
from tvm_smem_merge.simulate.arguments import bind
from tvm_smem_merge.simulate.block import Block
from tvm_smem_merge.simulate.memory import Memory, Pointer
from tvm_smem_merge.simulate.run import Run
from tvm_smem_merge.simulate.statements import Statements
from tvm_smem_merge.simulate.values import element_of
from tvm_smem_merge.simulate.watchdog import Watchdog

from .errors import TraceError
from .tracer.machine import GLOBAL_BASE, Array, Launch
from .tracer.sass import ARCH, Kernel

ALIGNMENT = 512


class Program(NamedTuple):
    """A kernel as CUDA source or as machine code, its launch, and global memory.

    ``arrays`` has a flat view into ``memory`` for each argument that is an array, by position.
    """

    source: str | Kernel
    launch: Launch
    memory: Array
    arrays: dict[int, Array]


@tvm.ir.instrument.pass_instrument
class _HostKeeper:
    """Keeps the host's code from before it is wrapped in the unpacking of arguments."""

    def run_before_pass(self, mod: Any, info: Any) -> None:
        if info.name.endswith("MakePackedAPI"):
            self.module = mod.clone()


@deep_recursion()
def prepare(func: Any, arguments: Sequence[Any], config: Mapping[str, Any]) -> Program:
    """Build a function under ``config``, and return the one launch that a call of it makes."""
    target, keeper = lowering.as_target(ARCH), _HostKeeper()
    func = func.with_attr("global_symbol", "main")
    lowered = lowering.lower(func, target, config, instruments=[keeper])
    host = keeper.module["main"]
    bound = bind(list(host.params), arguments)
    name, values = _only_call(host, bound)
    given = {i: bound[each] for i, each in enumerate(host.params)}
    memory, starts = _lay_out([*given.values(), *values])
    arrays = {
        i: memory[starts[each.memory] :][: each.memory.size].view(arguments[i].dtype)
        for i, each in given.items()
        if isinstance(each, Pointer)
    }
    launch = _launch(lowered[name], values, starts)
    return Program(lowering.source_of(lowered, [name], target), launch, memory, arrays)


def _only_call(host: Any, bound: Mapping[Any, Any]) -> tuple[str, list[Any]]:
    """Run the host's code, and return the name of the kernel that it calls and the operands."""
    calls: list[tuple[str, list[Any]]] = []
    statements = Statements("main", lambda _, name, values: calls.append((name, values)))
    block = Block(Run(lockstep=False, is_cuda=True, watchdog=Watchdog(MAX_STEPS)))
    block.variables = {statements.slot(var): value for var, value in bound.items()}
    statements.compile(host.body)(block)
    if len(calls) != 1:  # a second kernel would read what the blocks that are left out write
        raise TraceError(f"only a function with one launch can be simulated, not {len(calls)}")
    return calls[0]


def _lay_out(values: Sequence[Any]) -> tuple[Array, dict[Memory, int]]:
    """Copy the allocations that ``values`` point to into one array. Return it and their starts."""
    starts, size = dict[Memory, int](), 0
    for allocation in dict.fromkeys(each.memory for each in values if isinstance(each, Pointer)):
        starts[allocation] = size
        size += allocation.size + -allocation.size % ALIGNMENT
    memory = np.zeros(size, np.uint8)
    for allocation, start in starts.items():
        memory[start : start + allocation.size] = allocation.data[: allocation.size]
    return memory, starts


def _launch(kernel: Any, values: Sequence[Any], starts: Mapping[Memory, int]) -> Launch:
    """Split the operands of a kernel's call into its parameters and the extents that follow."""
    parameters = b""
    for parameter, value in zip(kernel.params, values, strict=False):
        if isinstance(value, Pointer):
            word = np.uint64(GLOBAL_BASE + starts[value.memory] + value.offset.item()).tobytes()
        else:
            word = value.data.astype(element_of(parameter).dtype).tobytes()
        parameters += bytes(-len(parameters) % len(word)) + word
    tags = map(str, kernel.attrs["tirx.kernel_launch_params"])
    given = (int(value.data.item()) for value in values[len(kernel.params) :])
    extents = dict(zip(tags, given, strict=True))
    grid = tuple(extents.get(f"blockIdx.{axis}", 1) for axis in "xyz")
    block = tuple(extents.get(f"threadIdx.{axis}", 1) for axis in "xyz")
    return Launch(grid, block, extents.get("tirx.use_dyn_shared_memory", 0), parameters)
