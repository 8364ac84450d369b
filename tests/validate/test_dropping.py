"""With a fault put into a rewrite, the validator alone drops it, and the kernel is right."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tvm_smem_merge import MergeWarning, plan
from tvm_smem_merge.analysis import points
from tvm_smem_merge.ir.sizes import size_in_bytes
from tvm_smem_merge.optimize.copies import candidates, carriers, chunks
from tvm_smem_merge.optimize.copies.instructions import lds
from tvm_smem_merge.optimize.copies.mappings import Mapping
from tvm_smem_merge.optimize.layout import Packed, Swizzle
from tvm_smem_merge.validate.evaluation import Evaluator

from ..helpers import breakages
from ..helpers.kit import assert_is_as_stock, kernel

READ = "\nsync()\nfor i in range(8):\n    X[i, tx] = a[i * 64 + flip]"
COLUMNS = """
    a: float32[512]
    for i in range(8):
        a[i * 64 + tx] = A[i, tx]
    for i in range(8):
        X[i, tx] = a[tx % 8 * 64 + i * 8 + tx // 8]
"""


def a_view_bounds_its_loop(patch):
    bound = points.OverlapAnalysis._iterations_in_bounds

    def by_the_view(self, loop, buffer, index):
        patch.setattr(points, "size_in_bytes", lambda *_: size_in_bytes(buffer, loop))
        return bound(self, loop, buffer, index)

    patch.setattr(points.OverlapAnalysis, "_iterations_in_bounds", by_the_view)
    body = """
        a: float32[512]
        columns = T.decl_buffer((64, 8), "float32", data=a.data, strides=(1, 64), scope="shared")
        for i in range(n + 5):
            columns[tx, i] = A[i, tx]
        sync()
        for i in range(8):
            X[i, tx] = a[i * 64 + flip]
    """
    return kernel(body), {"direct_copies": True}


def six_lanes(patch, dtype, pitch):
    patch.setattr(candidates, "math", SimpleNamespace(gcd=min))
    body = f"""
        a: {dtype}[512]
        flat = T.decl_buffer((512,), "{dtype}", data=A.data)
        if tx < 16:
            a[T.ramp(tx * {pitch}, 1, 6)] = flat[T.ramp(tx * {pitch}, 1, 6)]
        X[0, tx] = a[tx % 16 * {pitch} + tx % 6]
    """
    return kernel(body, dtype=dtype), {"direct_copies": True}


def six_lanes_lose_two(patch):
    return six_lanes(patch, "float32", 8)


def six_lanes_are_one_copy(patch):
    return six_lanes(patch, "float16", 24)


def a_mapping_skips_points(patch):
    member = Mapping.member

    def shorter(self, nest, number):
        new = member(self, nest, number)
        return replace(
            new, loops=tuple(axis._replace(extent=axis.extent - 1) for axis in new.loops)
        )

    patch.setattr(Mapping, "member", shorter)
    fill = "a: float32[512]\nfor i in range(8):\n    a[tx * 8 + i] = A[tx // 8, tx % 8 * 8 + i]"
    return kernel(fill + READ), {"coalesce_copies": True}


def a_mask_is_tested_once_for_a_chunk(patch):
    patch.setattr(chunks.ChunkProver, "_conditions", [])
    store = "a[tx * 8 + i] = T.if_then_else(i < n, A[tx // 8, tx % 8 * 8 + i], 0.0)"
    return kernel(f"a: float32[512]\nfor i in range(8):\n    {store}{READ}"), {
        "direct_copies": True
    }


def a_local_is_forwarded_backwards(patch):
    patch.setattr(carriers, "np", SimpleNamespace(**vars(np) | {"array_equal": lambda *_: True}))
    body = """
        a: float32[128]
        held = T.alloc_local((2,), "float32")
        for i in range(2):
            held[i] = A[i, tx]
        for i in range(2):
            a[i * 64 + tx] = held[1 - i]
        X[0, tx] = a[flip]
    """
    return kernel(body), {"direct_copies": True}


def a_swizzle_is_not_one_to_one(patch):
    moved = Swizzle.offset

    def lossy(self, index, unit=1):
        new = moved(self, index, unit)
        return new if hasattr(index, "shape") else new // 2 * 2

    patch.setattr(Swizzle, "offset", lossy)
    return kernel(COLUMNS), {"avoid_bank_conflicts": True}


def a_wave_keeps_its_sources_under_a_swizzle(patch):
    def unswizzled(store, mark, threads, _):
        return lds.swizzle_sources(store, mark, threads, lambda index, _: index)

    patch.setattr("tvm_smem_merge.optimize.steps.bank_conflicts.swizzle_sources", unswizzled)
    return kernel(COLUMNS), {
        "target": "gfx942",
        "direct_copies": True,
        "avoid_bank_conflicts": True,
    }


FAULTS = [
    a_view_bounds_its_loop,
    six_lanes_lose_two,
    six_lanes_are_one_copy,
    a_mapping_skips_points,
    a_mask_is_tested_once_for_a_chunk,
    a_local_is_forwarded_backwards,
    a_swizzle_is_not_one_to_one,
    a_wave_keeps_its_sources_under_a_swizzle,
]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_change_is_dropped_with_a_warning(fault, monkeypatch):
    breakages.no_verifiers(monkeypatch)
    func, options = fault(monkeypatch)
    with pytest.warns(MergeWarning, match="failed its validation for 'a'"):
        assert_is_as_stock(func, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_without_the_validator_the_fault_shows(fault, monkeypatch):
    breakages.no_verifiers(monkeypatch)
    breakages.no_validator(monkeypatch)
    func, options = fault(monkeypatch)
    with pytest.raises(AssertionError, match=r"wrong output|undefined|-after-"):
        assert_is_as_stock(func, **options)


def test_only_the_faulty_change_is_dropped_and_the_report_says_so(monkeypatch):
    """[reaches invalid]"""
    a_view_bounds_its_loop(monkeypatch)
    body = """
        a: float32[512]
        b: float32[64]
        columns = T.decl_buffer((64, 8), "float32", data=a.data, strides=(1, 64), scope="shared")
        for i in range(n + 5):
            columns[tx, i] = A[i, tx]
        b[tx] = A[0, tx]
        sync()
        X[0, tx] = a[flip] + b[flip]
    """
    with pytest.warns(MergeWarning, match="no longer written"):
        (report,) = plan(kernel(body), "sm_80", direct_copies=True).kernels
    verdicts = {report.buffers[each.buffer].name: each for each in report.changes}
    assert (
        verdicts["b"].made and verdicts["a"].reason == "the change failed its validation [invalid]"
    )


def test_a_change_that_the_validator_cannot_evaluate_is_dropped(monkeypatch):
    monkeypatch.delattr(Evaluator, "_variable")
    with pytest.warns(MergeWarning, match="cannot be evaluated: AttributeError"):
        (report,) = plan(kernel(COLUMNS), "sm_80", avoid_bank_conflicts=True).kernels
    assert report.changes and not any(each.made for each in report.changes)


def test_fit_does_without_a_remedy_that_fails(monkeypatch):
    body = """
        a: float32[1024]
        for i in range(8):
            a[i * 128 + tx] = A[i, tx]
        for i in range(8):
            X[i, tx] = a[i * 128 + flip] + a[tx]
    """
    func, options = kernel(body), {"fit": True, "limit_bytes": 3000}
    assert plan(func, "sm_80", **options).kernels[0].fits
    monkeypatch.setattr(Packed, "steps", lambda self, unit: (self.new_pitch // unit - 1, 1))
    with pytest.warns(MergeWarning, match="'unpadding' failed its validation"):
        assert not plan(func, "sm_80", **options).kernels[0].fits
