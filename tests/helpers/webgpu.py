"""Validates and runs emitted WGSL with wgpu, on any adapter, such as Mesa's for the CPU."""

import re
from functools import cache

import numpy as np
import pytest
import wgpu


@cache
def device():
    adapters = [a for a in wgpu.gpu.enumerate_adapters_sync() if "shader-f16" in a.features]
    if not adapters:
        pytest.skip("wgpu has no adapter with f16; Debian's mesa-vulkan-drivers has one")
    return adapters[0].request_device_sync(required_features=["shader-f16"])


def pipeline(code):
    stage = {"module": device().create_shader_module(code=code)}
    return device().create_compute_pipeline(layout="auto", compute=stage)


def run(code, arguments):
    """Run one block. ``arguments`` are by name, and scalars are int32. Return the output X."""
    gpu, usage, compiled = device(), wgpu.BufferUsage, pipeline(code)
    body = code[code.index("@compute") :]
    scalars = [arguments[name] for name in re.findall(r"(\w+): i32,", code)]
    data = {f"{name}_ptr": value for name, value in arguments.items()}
    data["podArgs"] = np.array([*scalars, 1, 0, 0, 0], "int32")
    buffers, entries = {}, []
    for binding, name in re.findall(r"@binding\((\d+)\) var<.*> (\w+) :", code):
        how = usage.STORAGE | usage.UNIFORM | usage.COPY_SRC
        buffers[name] = gpu.create_buffer_with_data(data=data[name], usage=how)
        if name in body:
            entries.append({"binding": int(binding), "resource": {"buffer": buffers[name]}})
    group = gpu.create_bind_group(layout=compiled.get_bind_group_layout(0), entries=entries)
    encoder = gpu.create_command_encoder()
    launch = encoder.begin_compute_pass()
    launch.set_pipeline(compiled)
    launch.set_bind_group(0, group)
    launch.dispatch_workgroups(1)
    launch.end()
    gpu.queue.submit([encoder.finish()])
    return np.frombuffer(gpu.queue.read_buffer(buffers["X_ptr"]), arguments["X"].dtype)
