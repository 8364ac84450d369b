"""Real schedules, merged, against numpy."""

import numpy as np
import pytest

from benchmarks import gemm, library
from benchmarks.tilings import Tiling
from tvm_smem_merge import check, demo

from ..helpers.kit import ON, STOCK, config, pool_bytes

SMALL = {"m": 64, "n": 64, "k": 64}
FAMILIES = [
    Tiling(
        dtype, instruction, **SMALL, stages=stages, layout=layout, epilogue=epilogue, tiles=tiles
    )
    for dtype in ("int8", "float16")
    for instruction, layout in (("wmma", "padded"), ("mma", "padded"), ("mma", "swizzled"))
    for stages, epilogue, tiles in (
        (0, "strip", 1),
        (0, "tile", 2),
        (1, "strip", 2),
        (2, "direct", 2),
        (3, "tile", 2),
        (4, "strip", 1),
    )
]


@pytest.mark.parametrize("tiling", FAMILIES, ids=lambda tiling: tiling.name)
def test_gemm_is_right_and_its_results_lie_over_its_operands(tiling):
    func, given = gemm.gemm(tiling, tiling.small_problem()), {**gemm.CONFIG, **ON}
    arguments, expected = gemm.problem(tiling, tiling.small_problem())
    result = check(func, "sm_80", arguments, given)
    assert result.findings == []
    np.testing.assert_array_equal(result.outputs[2], expected)
    operands = max(tiling.stages, 1) * 128 * (64 * tiling.item + 16 * (tiling.layout == "padded"))
    results = 4 * {"direct": 0, "strip": 16, "tile": 32}[tiling.epilogue] * 40 * 4
    if results and tiling.instruction == "mma":
        results -= 32  # TVM trims the last row's padding, which nothing touches
    assert pool_bytes(func, given) == max(operands, results)


def test_the_demo_is_right_under_our_flag():
    arguments, expected = gemm.problem(Tiling("int8"), (256, 256, 256))
    result = check(demo.gemm(256), "sm_80", arguments, ON)
    assert result.findings == []
    np.testing.assert_array_equal(result.outputs[2], expected)


def test_tvms_own_merge_races_on_a_plain_gemm():
    tiling = Tiling(**SMALL, epilogue="tile")
    arguments, _ = gemm.problem(tiling, tiling.small_problem())
    result = check(gemm.gemm(tiling, tiling.small_problem()), "sm_80", arguments, STOCK)
    assert "write-after-read" in {finding.kind for finding in result.findings}


@pytest.mark.parametrize("policy", ["smallest", "occupancy"])
@pytest.mark.parametrize("name", library.EXAMPLES)
def test_tvms_own_kernels(name, policy):
    example = library.EXAMPLES[name]()
    result = check(
        example.func, library.TARGET, example.arguments, config(policy=policy), example.lockstep
    )
    assert result.findings == []
    np.testing.assert_allclose(
        result.outputs[example.output],
        example.expected,
        rtol=2e-3,
        atol=2e-3 * ("attention" in name) + 1e-5,
    )
