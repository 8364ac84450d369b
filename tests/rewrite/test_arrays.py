"""The arrays that are declared on targets that cannot have one pool of bytes."""

import re

from tvm_smem_merge import check, plan

from ..helpers import webgpu
from ..helpers.kit import ON, kernel, source
from ..helpers.transposes import arguments


def test_a_volatile_buffer_leaves_other_arrays_plain():
    func = kernel("""
        a: float32[64]
        v = T.alloc_buffer((64,), "float32", scope="shared", annotations={"tirx.volatile": True})
        a[tx] = A[0, tx]
        X[0, tx] = a[flip]
        v[tx] = A[1, tx]
        X[1, tx] = v[flip]
    """)
    assert "would make the other volatile too" in str(plan(func, "gfx942"))
    sizes = [plan(func, "gfx942", limit_bytes=limit).kernels[0].bytes for limit in (512, 256)]
    assert sizes == [512, 256]


def test_webgpu_keeps_vectors_and_gives_a_bool_four_bytes():
    func = kernel("""
        a: float32x4[64]
        mask: bool[64]
        a[tx] = T.Broadcast(A[0, tx], 4)
        mask[tx] = A[1, tx] > 50
        wanted = mask[flip]
        value = a[flip]
        if wanted:
            X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = value
    """)
    code, given = source(func, ON, "webgpu"), arguments(threads=64)
    assert re.findall(r"var<workgroup> \w+ : (.*);", code) == [
        "array<vec4<f32>, 64>",
        "array<u32, 64>",
    ]
    assert plan(func, "webgpu").kernels[0].bytes == 1024 + 256
    output = webgpu.run(code, dict(zip("AXn", given, strict=True)))
    assert (output == check(func, "sm_80", given).outputs[1].ravel()).all()
