"""The command line."""

from .kit import python


def test_the_demo_shows_both_builds_without_the_slow_import():
    output = python("""
        import sys
        from tvm_smem_merge.cli import main
        assert main(["demo"]) == 0
        assert "tvm.s_tir.tensor_intrin.cuda" not in sys.modules
    """)
    before, after = output.split("With tir.merge_static_smem")
    assert "58,368 bytes, over" in before and "C_shared_ptr[6400]" in before
    assert "32,768 bytes, within" in after and "buf_shmem_ptr[32768]" in after
