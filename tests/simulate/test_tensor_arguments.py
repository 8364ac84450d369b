"""Parameters of type ``T.TensorMap``, from Python and from the command line."""

import numpy as np
import pytest
import tvm

from tvm_smem_merge import check, tensor_map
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
