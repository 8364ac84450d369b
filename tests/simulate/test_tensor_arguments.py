"""Tensor maps, as parameters or as the host encodes them, and the boxes that copies may name."""

import numpy as np
import pytest
import tvm

from tvm_smem_merge import CheckError, check, tensor_map
from tvm_smem_merge.cli import main

from ..helpers.kit import ON

A = np.arange(16 * 64, dtype="float32").reshape(16, 64)
SCRIPT = """
@T.prim_func
def main(source: T.TensorMap(), target: T.TensorMap(), X: T.Buffer((128,), "float32")):
    T.device_entry()
    bx = T.cta_id([1])
    tx = T.thread_id([128])
    bar = T.alloc_buffer((1,), "uint64", scope="shared")
    t = T.alloc_buffer((128,), "float32", scope="shared")
    if tx == 0:
        T.ptx.mbarrier.init.shared.b64(bar.ptr_to([0]), T.uint32(1))
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(bar.ptr_to([0]), T.uint32(512))
        T.ptx["cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"](
            t.data, T.address_of(source), 32, 4, bar.ptr_to([0])
        )
    T.cuda.cta_sync()
    T.cuda.mbarrier_wait(bar.ptr_to([0]), 0)
    X[tx] = t[tx]
    if tx == 0:
        T.ptx["cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"](
            T.address_of(target), 0, 0, t.data
        )
        T.ptx.cp.async_.bulk.commit_group()
        T.ptx.cp.async_.bulk.wait_group(0)
"""


@pytest.mark.parametrize("swizzle", [0, 128])
def test_a_box_is_copied_in_and_out(swizzle):
    maps = [tensor_map(array, (4, 32), swizzle) for array in (A, np.zeros((4, 32), "float32"))]
    result = check(tvm.script.from_source(SCRIPT), "sm_90a", [*maps, np.zeros(128, "f4")], ON)
    assert not result.findings and (result.outputs[1] == A[4:8, 32:]).all()
    assert (result.outputs[2] == A[4:8, 32:].ravel()).all() == (swizzle == 0)


def test_the_command_line_takes_maps_from_inputs(tmp_path, capsys):
    (path := tmp_path / "kernel.py").write_text("from tvm.script import tirx as T\n" + SCRIPT)
    command = ["check", str(path), "--target", "sm_90a"]
    assert main(command) == 2 and "tvm_smem_merge.tensor_map" in capsys.readouterr().err
    np.savez(tmp_path / "maps.npz", source=tensor_map(A, (4, 32)), target=tensor_map(A, (4, 32)))
    assert main([*command, "--inputs", str(tmp_path / "maps.npz")]) == 0


@pytest.mark.parametrize(
    ("box", "swizzle", "words"),
    [((4,), 0, "each of the"), ((0, 32), 0, "1 to 256"), ((4, 3), 0, "16"), ((4, 32), 64, "row")],
)
def test_a_map_that_cannot_be_encoded_is_refused(box, swizzle, words):
    with pytest.raises(ValueError, match=words):
        tensor_map(A, box, swizzle)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("32, 4, bar", "-4, -1, bar", ""),
        ("32, 4, bar", "33, 4, bar", "multiple of 16 bytes"),
        ("(target), 0, 0", "(target), 2, 0", "multiple of 16 bytes"),
        ("(target), 0, 0", "(target), 0, -1", "negative coordinate"),
    ],
)
def test_a_box_must_start_where_the_hardware_can(old, new, words):
    arguments = [tensor_map(A, (4, 32)), tensor_map(A, (4, 32)), np.zeros(128, "f4")]
    func = tvm.script.from_source(SCRIPT.replace(old, new))
    reasons = [finding.reason for finding in check(func, "sm_90a", arguments, ON).findings]
    assert len(reasons) == bool(words) and words in "".join(reasons)


def test_a_copy_has_the_rank_of_its_map():
    arguments = [tensor_map(A.ravel(), (128,)), tensor_map(A, (4, 32)), np.zeros(128, "f4")]
    (finding,) = check(tvm.script.from_source(SCRIPT), "sm_90a", arguments, ON).findings
    assert "2 coordinates" in finding.reason


def encoded(**changes):
    """Check the kernel with a source that its host code encodes."""
    given = {"dtype": '"float32"', "rank": 2, "base": "A.data", "extents": "64, 16", "stride": 256}
    given |= {"box": "32, 4", "steps": "1, 1", "interleave": 0, "swizzle": 0, "l2": 0, "fill": 0}
    arguments = ", ".join(map(str, (given | changes).values()))
    host = f"""
    source: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    T.call_packed("runtime.cuTensorMapEncodeTiled", source, {arguments})
    T.device_entry()"""
    text = SCRIPT.replace("source: T.TensorMap()", 'A: T.Buffer((16, 64), "float32")')
    func = tvm.script.from_source(text.replace("\n    T.device_entry()", host))
    return check(func, "sm_90a", [A, tensor_map(A, (4, 32)), np.zeros(128, "f4")], ON)


def test_a_map_that_nothing_encodes_is_refused():
    blank = 'source: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)'
    text = SCRIPT.replace("source: T.TensorMap(), ", "")
    func = tvm.script.from_source(
        text.replace("T.device_entry()", f"{blank}\n    T.device_entry()")
    )
    with pytest.raises(CheckError, match="a tensor map that the host encodes"):
        check(func, "sm_90a", [tensor_map(A, (4, 32)), np.zeros(128, "f4")], ON)


def test_a_map_that_the_host_encodes_is_used():
    result = encoded()
    assert not result.findings and (result.outputs[2] == A[4:8, 32:].ravel()).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rank": 6}, "rank"),
        ({"rank": 3}, "arguments"),
        ({"base": "A.ptr_to([0, 1])"}, "address"),
        ({"extents": "0, 16"}, "tensor's extents"),
        ({"stride": 260}, "stride must be a multiple of 16"),
        ({"box": "32, 257"}, "1 to 256"),
        ({"box": "2, 4"}, "rows must be a multiple of 16"),
        ({"steps": "1, 9"}, "element strides"),
        ({"steps": "2, 1"}, "element strides"),
        ({"swizzle": 2}, "longer than its swizzle"),
        ({"l2": 4}, "enum"),
        ({"dtype": '"int16"'}, "type int16"),
        ({"dtype": '"int32"', "fill": 1}, "NaN"),
    ],
)
def test_a_map_that_the_driver_would_refuse_is_reported_and_nothing_is_launched(changes, words):
    result = encoded(**changes)
    (finding,) = result.findings
    assert finding.kind == "invalid-tensor-map" and words in finding.reason
    assert not result.outputs[2].any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"interleave": 1}, "interleaved"),
        ({"swizzle": 4}, "pieces of over 16 bytes"),
        ({"swizzle": 3, "box": "16, 4"}, "shorter than its swizzle"),
        ({"forced": 11}, "force_cu_dtype"),
    ],
)
def test_a_map_that_is_not_modelled_is_refused_by_name(changes, words):
    with pytest.raises(CheckError, match=f"does not model.*{words}"):
        encoded(**changes)
