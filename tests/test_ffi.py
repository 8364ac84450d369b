"""Each call that skips one of TVM's Python wrappers gives what the wrapper gives."""

from types import SimpleNamespace

import pytest
import tvm
import tvm_ffi
from tvm import ir, tirx

from tvm_smem_merge import demo
from tvm_smem_merge.ir import ffi, tree

N = tirx.Var("n", "int32")


def assert_equal(ours, tvms):
    tvm.ir.assert_structural_equal(ours, tvms, map_free_vars=True)


@pytest.mark.parametrize("dtype", ["uint8", "float16x4", tvm.DataType("int4"), ir.PrimType("bool")])
@pytest.mark.parametrize("count", [7, N * 2, tvm_ffi.Array([N])], ids=str)
@pytest.mark.parametrize(("scope", "alignment"), [("shared", -1), ("shared.dyn", 1024)])
def test_a_buffer_and_an_address_in_it(dtype, count, scope, alignment):
    ours = tree.declared("a", count, dtype, scope, alignment)
    tvms = tirx.decl_buffer(count, dtype, "a", scope=scope, data_alignment=alignment, layout=None)
    assert ours.name == "a"
    assert_equal(ours.ty, tvms.ty)
    for index in (3, N + 1):
        address, expected = (
            tree.address(ours, index),
            tirx.address_of(tirx.BufferLoad(ours, [index])),
        )
        assert_equal(address, expected)
        assert_equal(address.ty, expected.ty)


def test_a_sequence_is_flat():
    a, b, c = (tirx.Evaluate(i) for i in (1, 2, 3))
    assert_equal(tree.sequence([tirx.SeqStmt([a, b]), c]), tirx.SeqStmt([a, b, c]))


@pytest.mark.parametrize("kind", [tirx.Stmt, tirx.For, ir.Call, ir.Var])
def test_traversals_meet_the_same_nodes_in_the_same_order(kind):
    body, walked, tvms, ours = demo.gemm().body, [], [], []
    tvm_ffi.structural_walk(body, (kind, walked.append))
    tvm_ffi.structural_map(body, (kind, lambda node: tvms.append(node) or node))
    assert tree.mapped(body, (kind, lambda node: ours.append(node) or node)).same_as(body)
    for mine, theirs in ((tree.found(body, kind), walked), (ours, tvms)):
        assert theirs and [*map(tree.key, mine)] == [*map(tree.key, theirs)]


def test_a_borrowed_visitor_meets_the_same_nodes():
    body, borrower, ours, tvms = demo.gemm().body, SimpleNamespace(), [], []
    calls = tree.found(body, ir.Call)
    tvm_ffi.structural_visit(calls, (ir.Var, lambda var, _: tvms.append(var)))
    callbacks = [(ir.Var, lambda var, _: ours.append(var))]
    tree.with_visitor(body, borrower, callbacks, lambda: borrower.visit(calls))
    assert tvms and [*map(tree.key, ours)] == [*map(tree.key, tvms)]


def test_an_array_is_listed_in_order():
    assert tree.listed(tvm_ffi.Array([3, 1, 2])) == [3, 1, 2]


def test_short_lived_types_keep_their_dtypes():
    names = [f"{kind}x{lanes}" for kind in ("int8", "float32") for lanes in range(2, 700)]
    assert [str(ffi.dtype_of(ir.PrimType(name))) for name in names * 2] == names * 2
