"""Layouts compose and invert, and the report and ``check`` get them as data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tvm import ir

from tvm_smem_merge import Report, check, plan
from tvm_smem_merge.optimize.layout import Packed, Padding, Stages, Swizzle, Transposed

from ..helpers.kit import config, kernel, tirx_kernel

HEIGHT, PITCH, WIDTH = 16, 144, 128
FIRST = [Packed(HEIGHT, PITCH, WIDTH), Transposed(HEIGHT, PITCH, WIDTH, 2)]
LATER = [
    Swizzle(16, 128, 128),
    Swizzle(4, 256, 128),
    Padding(16, 64),
    Padding(4, 96),
    Stages(3, 1 << 14, ir.Var("stage", ir.PrimType("int32"))),
]


@given(st.sampled_from(FIRST), st.lists(st.sampled_from(LATER), max_size=3, unique=True))
def test_a_composed_layout_is_one_to_one_and_inverts(layout, others):
    for other in others:
        layout = layout.then(other)
    used = (np.arange(HEIGHT)[:, None] * PITCH + np.arange(WIDTH)).ravel()
    offsets = layout.offset(used)
    assert offsets.min() >= 0 and offsets.max() < layout.size(HEIGHT * PITCH)
    assert [layout.inverse(int(offset)) for offset in offsets[::7]] == used[::7, None].tolist()
    assert len(set(offsets)) == len(used)


def test_the_report_has_each_buffers_layout():
    body = """
        a: float32[512]
        for k in range(n):
            for i in range(8):
                a[i * 64 + tx] = A[(k + i) % 8, tx]
            for i in range(8):
                X[i, tx] += a[tx % 8 * 64 + i * 8 + tx // 8]
    """
    report = plan(kernel(body), "sm_80", avoid_bank_conflicts=True, pipeline_stages=2)
    (buffer,) = report.kernels[0].buffers
    assert [part.kind for part in buffer.layout] == ["swizzle", "stages"]
    swizzle = Swizzle(**buffer.layout[0].parameters)
    assert Stages(**buffer.layout[1].parameters, stage=None).size(swizzle.size(2048)) == buffer.size
    assert Report.from_json(report.to_json()) == report


RACY = """
    a = T.alloc_buffer((64, 8), "float32", scope="shared")
    for i in range(8):
        a[tx, i] = A[i, tx]
    sync()
    if tx == 0:
        a[37, 3] = T.float32(1)
    if tx == 32:
        X[0, 0] = a[37, 3]
"""


@pytest.mark.parametrize("option", ["avoid_bank_conflicts", "coalesce_copies", "direct_copies"])
def test_check_names_the_authors_element(option):
    """In TIRx the planner orders only the hazards that a step made, so this race stays."""
    func, a = tirx_kernel(RACY), np.ones((8, 64), "float32")
    assert plan(func, "sm_80", **{option: True}).kernels[0].buffers[0].layout
    (finding,) = check(func, "sm_80", [a, a, 3], config(**{option: True})).findings
    assert set(finding.elements) == {"a[37, 3]"}
