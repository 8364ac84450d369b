"""A pipelined loop loads its first fragments an iteration early, and computes the same."""

import re

import pytest

from tvm_smem_merge import MergeWarning, plan
from tvm_smem_merge.optimize.steps import rotation
from tvm_smem_merge.passes.lowering import lower
from tvm_smem_merge.passes.module import collecting

from ..helpers import breakages
from ..helpers.kit import assert_is_as_stock, config, kernel, source

OPTIONS = {"optimize": True, "pipeline_stages": 2}
PRODUCT = """
    tile: float16[512]
    result: float32[512]
    flat = T.decl_buffer((512,), "float16", data=A.data)
    a = T.alloc_buffer((256,), "float16", scope="wmma.matrix_a")
    b = T.alloc_buffer((256,), "float16", scope="wmma.matrix_b")
    c = T.alloc_buffer((256,), "float32", scope="wmma.accumulator")
    total = T.alloc_local((1,), "float32")
    total[0] = 0.0
    T.tvm_fill_fragment(c.data, 16, 16, 16, 0, T.float32(0))
    for k in range({count}):
        for v in T.vectorized(8):
            tile[tx * 8 + v] = flat[tx % 16 * 8 + k * 64 + v]
        {before}
        for step in range(2):
            corner = T.meta_var(tile.access_ptr("r", offset=step * 256))
            T.tvm_load_matrix_sync(a.data, 16, 16, 16, 0, corner, 16, "row_major")
            T.tvm_load_matrix_sync(b.data, 16, 16, 16, 0, corner, 16, "col_major")
            T.tvm_mma_sync(c.data, 0, a.data, 0, b.data, 0, c.data, 0)
            {inside}
        {after}
    mine = T.meta_var(result.access_ptr("w", offset=tx // 32 * 256))
    T.tvm_store_matrix_sync(c.data, 16, 16, 16, 0, mine, 16, "row_major")
    for i in range(7):
        X[i, tx] = T.Cast("float16", result[i * 64 + flip] / 1024.0)
    X[7, tx] = T.Cast("float16", total[0])
"""
MULTIPLY = "T.tvm_mma_sync(c.data, 0, a.data, 0, b.data, 0, c.data, 0)"


@pytest.fixture(autouse=True)
def _whatever_the_model_thinks(monkeypatch):
    breakages.every_rotation_pays(monkeypatch)


def product(count=4, before="", inside="", after=""):
    body = PRODUCT.format(count=count, before=before, inside=inside, after=after)
    return kernel(body, dtype="float16")


def is_rotated(func):
    (planned,) = plan(func, "sm_80", **OPTIONS).kernels
    return any(each.made and "an iteration early" in each.reason for each in planned.changes)


@pytest.mark.parametrize("count", ["2", "5", "n + 1", "n - 2", "n - 3", "n - 4"])
def test_a_loop_of_any_length_is_rotated(count):
    func = product(count)
    assert is_rotated(func)
    assert_is_as_stock(func, **OPTIONS)


def test_mmas_follow_the_copies_and_fragments_are_loaded_last():
    code = source(product(), config(**OPTIONS))
    loop = code[re.search(r"for \(int k\w* = 0; k\w* < 3;", code).end() :]
    calls = re.findall(r"mma_sync|load_matrix|__syncthreads|cp_async_legacy", loop)
    loads = ["load_matrix"] * 2
    assert calls[:8] == ["mma_sync", *loads, "__syncthreads", "cp_async_legacy", "mma_sync", *loads]


CASES = {
    "other work at the end [reaches rotation-no-mma]": {
        "after": 'total[0] += T.Cast("float32", tile[flip])'
    },
    "a product that wraps [needs rotation-inexact-index]": {
        "before": 'total[0] += T.Cast("float32", T.Cast("int32", T.Cast("uint8", k * 100)))'
    },
    "a division under a condition [needs rotation-inexact-index]": {
        "before": 'total[0] += T.if_then_else(k > 0, 1.0 / T.Cast("float32", k), 0.0)'
    },
    "a value from before its local changes [needs written-meanwhile]": {
        "before": "old = T.bind(total[0])\n        total[0] = old + 1.0",
        "after": f"total[0] += old\n        {MULTIPLY}",
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_loop_is_not_rotated(name):
    func = product(**CASES[name])
    assert_is_as_stock(func, **OPTIONS)
    assert not is_rotated(func)


@pytest.mark.parametrize("jump", ["break", "continue"])
def test_an_inner_loop_keeps_its_jumps(jump):
    assert_is_as_stock(product(inside=f"if n == 3: {jump}", after=MULTIPLY), **OPTIONS)


def test_a_buffer_in_the_loop_is_not_duplicated():
    """[needs rotation-inner-buffer] StorageRewrite would move it to the top of the kernel."""
    func = product(before="b2: float32[64]\n        b2[tx] = 1.0\n        total[0] += b2[flip]")
    with collecting() as outcomes:
        lower(func, "sm_80", config(**OPTIONS) | {"tirx.disable_storage_rewrite": True})
    assert len(outcomes[0].given.kernel.buffers) == 3


def the_last_mmas_include_loads(patch):
    patch.setattr(rotation._Rotator, "_only_multiplies", lambda *_: True)


def each_part_has_its_own_iteration(patch):
    made = rotation._Rotator._in_iteration

    def late(self, number, positions):
        return made(self, number + int(positions == self.fetch), positions)

    patch.setattr(rotation._Rotator, "_in_iteration", late)


def a_loop_is_taken_to_run(patch):
    rotated = rotation._Rotator._rotated
    patch.setattr(rotation._Rotator, "_rotated", lambda *given: [rotated(*given)[0].then_case])


@pytest.mark.parametrize(
    "fault", [the_last_mmas_include_loads, each_part_has_its_own_iteration, a_loop_is_taken_to_run]
)
def test_the_validator_alone_drops_a_faulty_rotation(fault, monkeypatch):
    breakages.no_verifiers(monkeypatch)
    fault(monkeypatch)
    func = product("n - 3" if fault is a_loop_is_taken_to_run else "n")
    with pytest.warns(MergeWarning, match="'rotation' failed its validation .a statement"):
        assert_is_as_stock(func, **OPTIONS)
    breakages.no_validator(monkeypatch)
    with pytest.raises(AssertionError):
        assert_is_as_stock(func, **OPTIONS)
