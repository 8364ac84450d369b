"""Each element type gets as many bytes as the type that its back end declares for it."""

import re

import pytest

from tvm_smem_merge import plan

from ..helpers.kit import ON, kernel, source

LANES = ["bool", "int1", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
# By the manuals of CUDA C++, OpenCL C and Metal's language.
SCALARS = {"bool": 1, "char": 1, "signed char": 1, "short": 2, "half": 2, "int": 4, "float": 4}
SCALARS |= {"long": 8, "longlong": 8, "double": 8, "int8_t": 1, "int16_t": 2, "int64_t": 8}


def bytes_of(name, target):
    is_packed = name.startswith("packed_") or target == "sm_80"
    lane, lanes = re.fullmatch(r"(?:packed_)?u?(\w+_t|\D+)(\d*)", name).groups()
    return SCALARS[lane] * (4 if lanes == "3" and not is_packed else int(lanes or 1))


@pytest.mark.parametrize("target", ["sm_80", "opencl", "metal"])
@pytest.mark.parametrize("lane", LANES)
def test_a_buffer_has_the_room_of_its_declared_type(lane, target):
    compared = 0
    # For more lanes of 64 bits, TVM emits CUDA that does not compile.
    for lanes in (1, 2, 3, 4) if "64" in lane and target == "sm_80" else (1, 2, 3, 4, 8, 16):
        dtype = f"{lane}x{lanes}" if lanes > 1 else lane
        func = kernel(f"a: {dtype}[64]\nb: {dtype}[64]\na[tx] = b[flip]\nb[tx] = a[flip]")
        try:
            stock = source(func, {}, target)
        except Exception:  # the back end lacks the type
            continue
        declaration = (
            r"(?:__shared__|__local|threadgroup) (?:alignas\(\d+\) )?([\w ]+) a_?\w*\[(\d+)"
        )
        name, count = re.search(declaration, stock).groups()
        assert plan(func, target).kernels[0].buffers[0].size == bytes_of(name, target) * int(
            count
        ), dtype
        assert source(func, ON, target)
        compared += 1
    assert compared or (lane, target) == ("float64", "metal")
