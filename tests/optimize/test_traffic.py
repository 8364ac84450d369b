"""The wavefronts and the sectors that are counted for each chip."""

import pytest

from tvm_smem_merge import plan

from ..helpers.kit import kernel


@pytest.mark.parametrize(
    ("target", "wavefronts"), [("sm_80", 8), ("gfx942", 16), ("gfx1100", 16), ("gfx1201", 8)]
)
def test_wide_reads_have_the_chips_phases(target, wavefronts):
    """Lanes 0 to 3 share their banks with lanes 20 to 23, and with no neighbour."""
    func = kernel("""
        a: float32[256]
        X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp((tx ^ tx // 16 % 2 * 4) * 4, 1, 4)]
    """)
    assert plan(func, target).kernels[0].traffic[0].after == wavefronts


@pytest.mark.parametrize(
    ("target", "sectors"), [("sm_80", 8), ("gfx90a", 4), ("gfx942", 2), ("gfx1100", 2)]
)
def test_a_row_of_256_bytes_takes_the_chips_sectors(target, sectors):
    func = kernel("""
        a: float32[64]
        a[tx] = A[0, tx]
        sync()
        X[0, tx] = a[63 - tx]
    """)
    traffic = plan(func, target).kernels[0].traffic
    assert [each.after for each in traffic if each.name == "A"] == [sectors]
