"""The waits around AMD's direct-to-LDS loads, as they stand in the assembly.

Loads land in order, so ``vmcnt(n)`` ends all but a wave's last n. A wait that counts on a load
which the wave did not issue leaves an older one in flight.
"""

import re

import pytest

from benchmarks import amd

from ...helpers.kit import assert_is_as_stock, config, kernel, within

RING = """
        a: float16[128]
        b: float16[512]
        total = T.alloc_local((1,), "float16")
        total[0] = T.float16(0)
        for k in range(n + 2):
            a[T.ramp(tx * 2, 1, 2)] = A[k + tx // 32, T.ramp(tx % 32 * 2, 1, 2)]
            {}
            sync()
            total[0] = total[0] + a[flip * 2] + T.if_then_else(n > 5, b[flip], a[tx])
            sync()
        X[0, tx] = total[0]
"""
TARGET, SOURCE = "b[T.ramp(tx * 2, 1, 2)]", "A[k + tx // 32, T.ramp(tx % 32 * 2, 1, 2)]"
# Each has the loop's second fill, and the loads that a wave is sure to issue in an iteration.
FILLS = {
    # Both loads count, but not in the last iteration, which has no later ones behind it.
    "a plain load": (f"{TARGET} = {SOURCE}", 2),
    # For an odd n, the elements are copied one by one.
    "a load with a test of alignment": (
        f"{TARGET} = A[k + tx // 32, T.ramp(tx % 16 * 2 + n, 1, 2)]",
        1,
    ),
    # A wave whose lanes are all masked skips the load.
    "a masked load": (
        f"{TARGET} = T.if_then_else(tx + 3 < n, {SOURCE}, T.Broadcast(T.float16(0), 2))",
        1,
    ),
    # For this n, the loop does not run.
    "a loop of unknown length": (
        f"for i in range(T.min(n - 3, 1)):\n                {TARGET} = {SOURCE}",
        1,
    ),
}


def instructions(func, **options):
    return amd.instructions(amd.assembly(func, config(**options), "gfx942"))


@pytest.mark.parametrize("name", FILLS)
def test_a_pipeline_counts_only_the_loads_that_are_sure(name):
    fill, sure = FILLS[name]
    func = kernel(within(RING, fill), dtype="float16")
    code = instructions(func, pipeline_stages=3)
    most = max(int(count) for count in re.findall(r"vmcnt\((\d+)\)", "\n".join(code)))
    assert 0 < most <= sure, f"a wait leaves {most} loads in flight"
    assert_is_as_stock(func, "gfx942", pipeline_stages=3)


def test_a_load_waits_for_the_waves_earlier_accesses():
    """Require the wait, as a load takes another way to LDS, and may overtake the read of old."""
    body = """
        a: float32[64]
        a[tx] = A[0, tx] * 2.0
        sync()
        old = T.bind(a[tx])
        a[tx] = A[1, tx]
        sync()
        X[0, tx] = a[flip] + old
    """
    code = instructions(kernel(body), direct_copies=True)
    (load,) = (i for i, line in enumerate(code) if "load_lds" in line)
    read = max(i for i, line in enumerate(code[:load]) if line.startswith("ds_read"))
    assert any("lgkmcnt(0)" in line for line in code[read:load]), "the wait is missing"


def test_a_wait_for_more_loads_than_the_counter_holds_still_waits():
    body = """
        a: float32[2048]
        for k in range(n + 2):
            for i in range(32):
                a[i * 64 + tx] = A[(k + i) % 8, tx]
            X[k, tx] = a[k * 64 + flip]
    """
    assert "vmcnt(62)" in "\n".join(instructions(kernel(body), pipeline_stages=4))
