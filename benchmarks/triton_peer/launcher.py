"""Wraps Triton's machine code in a module of TVM's, so that it is run and timed as ours is."""

import sys
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script.builder.external_kernel import BaseKernel

from tvm_smem_merge import devices

from .compiler import ENTRY, Binary, compile_tiles
from .tiles import Peer

_TAGS = ["blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x", "tirx.use_dyn_shared_memory"]


def modules(peer: Peer, arguments: Sequence[Any], target: Any) -> dict[str, Any]:
    """Return a module for each tile that fits the target, by name. If Triton fails, say why."""
    device = devices.device("cuda", target.attrs)
    assert device
    try:
        binaries = compile_tiles(peer, arguments, str(target.attrs["arch"]))
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return {}
    return {
        f"Triton {tile.name}": _module(binary, arguments)
        for tile, binary in binaries.items()
        if binary.shared_bytes <= device.limit
    }


def _module(binary: Binary, arguments: Sequence[Any]) -> Any:
    """Return a runtime module whose ``main`` takes the arguments and launches the kernel."""
    arrays = [tirx.decl_buffer(each.shape, str(each.dtype)) for each in arguments]
    nulls = [tirx.const(0, "int64")] * binary.scratch
    extents = *binary.grid, binary.threads, binary.shared_bytes
    call = tirx.call_packed(ENTRY, *(each.data for each in arrays), binary.rows, *nulls, *extents)
    host = tirx.PrimFunc(arrays, tirx.Evaluate(call))  # type: ignore[call-arg]
    target = tvm.target.Target("cuda", host="llvm")
    module = tirx.build(host.with_attr("global_symbol", "main"), target)
    kinds = ["handle"] * len(arrays) + ["int32"] + ["int64"] * binary.scratch
    module.import_module(
        BaseKernel()._create_cuda_module(binary.cubin, kinds, _TAGS, ENTRY, "cubin")
    )
    return module
