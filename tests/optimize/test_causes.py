"""A change is refused only for a cause that is true, and the report names that cause."""

import pytest

from tvm_smem_merge import plan

from ..helpers.kit import assert_is_as_stock, kernel, within


def change(func, option, value):
    """Return the one note that the report has for an option."""
    (planned,) = plan(func, "sm_80", **{option: value}).kernels
    (note,) = (each for each in planned.changes if each.option == option)
    return note


# One half is too narrow for an async copy, so the copy must be taken out of its loop.
BESIDE_OTHER_WORK = """
        a: float16[512]
        row = T.alloc_local((1,), "int32")
        row[0] = 0
        for i in range(8):
            a[tx * 8 + i] = A[{}, tx % 8 * 8 + i]
            row[0] = (row[0] + n) % 8
        X[0, tx] = a[flip * 8] + T.Cast("float16", row[0])
"""


def test_a_copy_whose_loop_does_other_work_is_made():
    """[reaches no-gain]"""
    func = kernel(within(BESIDE_OTHER_WORK, "tx // 8"), dtype="float16")
    note = change(func, "direct_copies", True)
    assert note.made and "16 bytes" in note.reason
    assert_is_as_stock(func, direct_copies=True)


def test_a_copy_that_depends_on_the_other_work_names_what_changes():
    """[reaches remap-no-gain]"""
    func = kernel(within(BESIDE_OTHER_WORK, "row[0]"), dtype="float16")
    note = change(func, "direct_copies", True)
    assert not note.made and "reads row" in note.reason and "align" not in note.reason


FROM_AN_OFFSET = """
        a: float32[64]
        offset = T.alloc_local((1,), "int32")
        offset[0] = T.Cast("int32", A[0, 0]) % 2
        if n > 2:
            offset[0] = offset[0] + 1
        for k in range(n):
            a[tx] = A[offset[0] + k, tx]
            X[k, tx] = a[flip]
            {}
"""


def test_an_offset_that_is_fixed_before_the_loop_is_pipelined():
    func = kernel(within(FROM_AN_OFFSET, ""))
    assert change(func, "pipeline_stages", 3).made
    assert_is_as_stock(func, pipeline_stages=3)


def test_an_offset_that_the_loop_changes_is_named():
    func = kernel(within(FROM_AN_OFFSET, "offset[0] = offset[0] + 1"))
    note = change(func, "pipeline_stages", 3)
    assert not note.made and "reads offset" in note.reason


@pytest.mark.parametrize(
    ("copy", "cause"),
    [
        ("a[tx] = A[0, tx] * 2.0", "converts or computes"),
        ("a[tx] = X[1, tx]", "may write"),
    ],
)
def test_a_copy_that_stays_ordinary_is_not_blamed_on_alignment(copy, cause):
    note = change(kernel(f"a: float32[64]\n{copy}\nX[0, tx] = a[flip]"), "direct_copies", True)
    assert not note.made and cause in note.reason and "align" not in note.reason
