"""What check finds in AMD's direct-to-LDS loads, when they are written by hand."""

import pytest
import tvm

from tvm_smem_merge import CheckError, check

from ..helpers.kit import ON, kernel
from ..helpers.transposes import arguments

LOAD = """
a: float32[128]
T.call_llvm_intrin("void", "llvm.amdgcn.global.load.lds", T.address_of(A[0, tx]), {}, {}, 0, 0)
T.call_llvm_intrin("void", "llvm.amdgcn.s.waitcnt", {})
sync()
X[0, tx] = a[flip]
"""


def by_hand(base="tx // 64 * 64", size=4, wait=0x0F70):
    func = kernel(LOAD.format(f"T.address_of(a[{base}])", size, wait), threads=128)
    with tvm.transform.PassContext(disabled_pass=["s_tir.CompactBufferAllocation"]):
        return check(func, "gfx942", arguments(), ON)


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ({"wait": 0x0F71}, "pending-copy"),
        ({"wait": 0xC07F}, "pending-copy"),
        ({"base": "tx"}, "divergent-base"),
        ({"base": "tx // 64 * 32"}, "write-after-write"),
        ({"base": "tx // 64 * 96"}, "out-of-bounds"),
    ],
)
def test_check_finds_a_missing_wait_and_a_wrong_place(how, kind):
    assert by_hand(**how).findings[0].kind == kind


def test_check_runs_a_load_and_refuses_a_size_that_the_chip_lacks():
    result = by_hand()
    assert not result.findings and (result.outputs[1][0] == arguments()[0][0, ::-1]).all()
    with pytest.raises(CheckError, match="no direct-to-LDS load of 16 bytes"):
        by_hand(size=16)
