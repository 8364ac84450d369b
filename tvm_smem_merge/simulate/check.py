"""Lowers a function, runs its host code, and runs each kernel that it launches block by block."""

import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import tvm
from tqdm import tqdm
from tvm import tirx
from tvm.ir import Var

from .. import devices
from ..config import MAX_STEPS, OPTIONS
from ..errors import CheckError
from ..ir.tree import find_all
from ..options import Options
from ..passes.lowering import as_module, as_target, entry_name
from ..passes.manual_pools import owners
from ..recursion import deep_recursion
from .arguments import bind
from .block import Block
from .expressions import bits_of
from .findings import Result, Site, unreached
from .host import launches
from .host.lowering import lowered
from .host.shapes import scene_of
from .host.tensor_arguments import tensor_of
from .memory import Pointer
from .naming import Scene
from .ptx.tensor_maps import HostFailed, TensorMap
from .races.grid import Grid
from .run import Run
from .statements import Statements
from .values import Value, constant
from .watchdog import Watchdog

_DYNAMIC_BYTES = "tirx.use_dyn_shared_memory"
# These take no value, and change nothing within a block. The misspelling is TVM's.
_LAUNCH_FLAGS = (
    "tirx.use_programtic_dependent_launch",
    "tirx.use_cooperative_launch",
    "tirx.use_required_block_dimension",
)
_MAX_SHARED_BYTES = 16 << 20


@deep_recursion()
def check(
    mod: Any,
    target: Any,
    arguments: Sequence[Any],
    config: Mapping[str, Any] | None = None,
    lockstep: bool = False,
    *,
    blocks: int | None = None,
    max_steps: int = MAX_STEPS,
) -> Result:
    """Lower ``mod`` under ``config`` as a build would, run it on the CPU, and report faults.

    ``arguments`` are numpy arrays and numbers, and are not changed. ``lockstep`` assumes that a
    warp's threads run together. ``blocks`` runs only that many blocks of each grid. A kernel that
    uses a feature which is not modelled, or runs more than ``max_steps`` statements, raises
    ``CheckError``. See docs/check.md.
    """
    if blocks is not None and blocks < 1:
        raise ValueError(f"blocks must be at least 1, not {blocks}")
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}")
    mod = as_module(mod)
    name, target = entry_name(mod), as_target(target)
    given = {**tvm.transform.PassContext.current().config, **(config or {})}.get(OPTIONS, {})
    options = Options.parse(given)
    module = lowered(mod, target, config)
    kernels, functions = module.kernels, module.hosts
    host = functions[name]
    device = devices.device(target.kind.name, target.attrs)
    direct_sizes = device.memory.direct_sizes if device else ()
    run = Run(lockstep, target.kind.name == "cuda", Watchdog(max_steps), direct_sizes)
    bound = bind(list(host.params), arguments)
    views = {str(view.name): str(owner.name) for view, owner in owners(mod[name]).items()}
    options = options.of_function(host.attrs)
    scene = run.findings.scene = scene_of(mod[name], module, Block(run))
    for parameter, argument in zip(host.params, arguments, strict=True):
        if isinstance(array := bound[parameter], Pointer):
            scene.add_array(array.buffer, np.shape(argument), array.memory.size, array.bits)

    @cache
    def compiled(kernel: str) -> _Kernel:
        limit, own = options.of_kernel(kernel).limit_bytes, module.layouts.get(kernel, {})
        return _Kernel(
            kernel, kernels[kernel], limit, views, functions, replace(scene, layouts=own)
        )

    def launch(_: Block, kernel: str, values: list[Any]) -> None:
        compiled(kernel).launch(run, values, blocks)
        run.findings.scene = scene

    statements, block = Statements(name, launch, helpers=functions), Block(run)
    block.variables = {statements.slot(var): value for var, value in bound.items()}
    with np.errstate(all="ignore"), suppress(HostFailed):
        statements.compile(host.body)(block)
    pairs = zip(host.params, arguments, strict=True)
    outputs = [_output(run, bound[parameter], argument) for parameter, argument in pairs]
    strings = find_all(host.body, tvm.ir.StringImm)
    launched = [compiled(str(string.value)) for string in strings if string.value in kernels]
    sites = (
        site for kernel in launched for site in kernel.statements.expressions.unreached.values()
    )
    return Result(outputs, run.findings.all(), unreached(sites))


class _Kernel:
    """A device function compiled to closures, ready to launch."""

    def __init__(
        self,
        name: str,
        func: Any,
        limit_bytes: int | None,
        views: Mapping[str, str],
        helpers: Mapping[str, Any],
        scene: Scene,
    ) -> None:
        self.statements = Statements(name, views=views, helpers=helpers)
        self.body = self.statements.compile(func.body)
        self.parameters = [self.statements.slot(parameter) for parameter in func.params]
        self.scene = scene
        tags = map(str, func.attrs["tirx.kernel_launch_params"])
        self.tags = [tag for tag in tags if tag not in _LAUNCH_FLAGS]
        target = func.attrs["target"]
        self.warp_size = int(target.attrs.get("thread_warp_size", 1))
        self.name, self.device = name, devices.device(target.kind.name, target.attrs)
        self.limit_bytes, self.static_bytes = limit_bytes, _static_bytes(func.body)

    def launch(self, run: Run, values: list[Any], blocks: int | None) -> None:
        """Run the grid's blocks in turn. ``values`` are the arguments, then the launch extents."""
        given = (value.data.item() for value in values[len(self.parameters) :])
        extents = dict(zip(self.tags, given, strict=False))
        for tag in self.tags:
            if not tag.startswith(("blockIdx", "threadIdx", _DYNAMIC_BYTES)):
                feature = "clusters" if "cluster" in tag.lower() else f"a launch with {tag}"
                raise CheckError(f"check does not model {feature}")
        grid = [extents.get(f"blockIdx.{axis}", 1) for axis in "zyx"]
        shape = [extents.get(f"threadIdx.{axis}", 1) for axis in "zyx"]
        dynamic = extents.get(_DYNAMIC_BYTES, 0)
        if not self._can_run(run, grid, shape, dynamic):
            return
        places = dict(zip("zyx", np.indices(shape).reshape(3, -1, 1), strict=True))
        count = math.prod(max(0, extent) for extent in grid)
        numbers, watcher = _sample(count, blocks), Grid(run.findings)
        uses = self.statements.expressions
        # The progress bar appears only on a terminal, and only after two seconds.
        for number in tqdm(numbers, self.name, unit="block", delay=2, leave=False, disable=None):
            position = np.unravel_index(number, grid)
            run.findings.scene = self.scene.of_block(number, grid[::-1], shape[::-1])
            run.watchdog.start_block()
            watcher.start_block(run.findings.scene.block)
            block = Block(run, watcher, math.prod(shape), self.warp_size, max(dynamic, 0))
            block.variables = dict(zip(self.parameters, values, strict=False))
            for slot, (tag, dtype) in self.statements.thread_slots.items():
                of_block = constant(position["zyx".index(tag[-1])], dtype)
                of_thread = Value(places[tag[-1]].astype(dtype))
                block.variables[slot] = of_block if tag.startswith("block") else of_thread
            if not uses.has_waits:
                self.body(block)
            elif not block.run_by_warps(self.body, uses.has_wgmma, uses.has_fences):
                return  # this block deadlocked, so the launch would never finish
        if len(numbers) < count:  # the skipped blocks might have written the remaining bytes
            for value in values:
                if isinstance(value, Pointer):
                    value.memory.fill_with_zeros()

    def _can_run(self, run: Run, grid: list[int], block: list[int], dynamic: int) -> bool:
        """Report why the device would refuse the launch, and return whether to simulate it.

        A launch that only takes too much shared memory is still simulated, up to 16 MiB.
        """
        if self.device is None:
            return True
        shape_objections = list(launches.shape_objections(self.device, grid, block))
        memory_objections = list(
            launches.memory_objections(self.device, self.limit_bytes, self.static_bytes, dynamic)
        )
        for objection in shape_objections + memory_objections:
            run.findings.add("invalid-launch", [Site(self.name, None, objection)], threads=())
        if shape_objections:
            return False
        return not memory_objections or self.static_bytes + dynamic <= _MAX_SHARED_BYTES


def _sample(count: int, blocks: int | None) -> Sequence[int]:
    """Return the numbers of the blocks to run, at most ``blocks`` of ``count``.

    The first and the last block are chosen before any other, as they meet the boundary conditions.
    """
    if blocks is None or blocks >= count:
        return range(count)
    middle = random.Random(0).sample(range(1, count - 1), max(0, blocks - 2))
    return sorted([0, count - 1, *middle][:blocks])


def _static_bytes(body: Any) -> int:
    """Return the total bytes of a kernel's static shared buffers of constant size."""
    buffers = {allocation.buffer for allocation in find_all(body, tirx.AllocBuffer)}
    static = (
        b for b in buffers if b.ty.storage_scope == "shared" and not find_all(b.ty.shape, Var)
    )
    return sum(math.prod(map(int, buffer.ty.shape)) * bits_of(buffer) // 8 for buffer in static)


def _output(run: Run, bound: Pointer | TensorMap | Value, argument: Any) -> Any:
    """Return an argument as the kernels left it, and report undefined values stored in it."""
    if isinstance(bound, TensorMap):
        bound, argument = bound.base, tensor_of(argument)
    if not isinstance(bound, Pointer):
        return argument
    memory = bound.memory
    for taint in np.unique(memory.taint[memory.taint > 0]).tolist():
        run.report_undefined(taint, run.stored_by[taint])
    like = argument.numpy() if isinstance(argument, tvm.runtime.Tensor) else np.asarray(argument)
    return memory.data[: memory.size].view(like.dtype).reshape(like.shape)
