"""Kills and uniformity, which the verifier takes on trust, and the pointer resolver."""

import pytest

from tvm_smem_merge.analysis.indices import IndexExprs
from tvm_smem_merge.analysis.kills import KillAnalysis
from tvm_smem_merge.analysis.uniformity import Uniformity
from tvm_smem_merge.analysis.walk import outline_of
from tvm_smem_merge.ir import pointers, tree
from tvm_smem_merge.ir.sizes import size_in_bytes
from tvm_smem_merge.planner import barriers
from tvm_smem_merge.planner.model import Barrier, BarrierSite, Loop, Ordering, Use

from ..helpers.kit import kernel


def outline(body):
    return outline_of(kernel(body).body)


def is_killed(fill, use="X[0, tx] = a[flip]", size=128):
    """Return whether ``a`` is dead at the top of a loop that fills it and then reads it."""
    lines = [*fill.splitlines(), use, "b[tx] = A[0, tx]", "X[1, tx] = b[flip]"]
    loop = "for k in range(n):" + "".join(f"\n    {line}" for line in lines)
    found = outline(f"a: float32[{size}]\nb: float32[64]\n{loop}")
    sizes = [size_in_bytes(each.buffer, kernel("X[0, 0] = 0").body) for each in found.allocations]
    sizes = [each if isinstance(each, int) else None for each in sizes]
    (block,) = found.body.items[0].blocks
    kills = KillAnalysis(found, sizes, IndexExprs(found.definitions)).kills(block, depth=1)
    return 0 in kills.get(block.items[0], [])


@pytest.mark.parametrize(
    ("fill", "expected"),
    [
        ("a[tx] = A[k, tx]", True),
        ("for i in range(2):\n    a[i * 64 + tx] = A[k, tx]", True),
        ("if tx < n:\n    a[tx] = A[k, tx]", True),
        ("if k < n:\n    a[tx] = A[k, tx]\nelse:\n    a[tx] = 0", True),
        ("if k == 0:\n    a[tx] = A[k, tx]", False),
        ("if A[k, 0] > 0:\n    a[tx] = A[k, tx]", False),
        ("a[k % 2 * 64 + tx] = A[k, tx]", False),
        ("a[tx] = a[tx] + A[k, tx]", False),
        ("for i in range(k):\n    a[tx] = A[i, tx]", False),
        ("a[T.Cast('int32', A[k, tx])] = 0", False),
    ],
)
def test_a_kill_needs_every_old_byte_written_again(fill, expected):
    assert is_killed(fill) == expected


def test_the_same_footprint_kills_a_buffer_of_symbolic_size():
    assert is_killed("for i in range(n):\n    a[i] = 0", size="n")


def test_bytes_that_are_written_after_the_read_survive_the_iteration():
    assert not is_killed("a[tx] = A[k, tx]", "X[0, tx] = a[tx + 64]; a[tx + 64] = 1.0")
    assert is_killed("a[tx] = 0; a[127 - tx] = 0", "X[0, tx] = a[tx + 64]; a[tx + 64] = 1.0")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("if n > 3:", True),
        ("if bx == 0:", True),
        ("for i in range(n):", True),
        ("if T.tvm_thread_invariant(A[0, 0] > 0):", True),
        ("if tx < 32:", False),
        ("if A[0, 0] > 0:", False),
        ("for i in range(tx):", False),
        ("for i in range(tx, 64):", False),
        ("while X[0, tx] < 3:", False),
    ],
)
def test_what_all_threads_decide_alike(header, expected):
    found = outline(f"a: float32[64]\n{header}\n    a[tx] = 0")
    assert Uniformity(IndexExprs(found.definitions)).is_uniform(found.body.items[0]) == expected


@pytest.mark.parametrize(
    ("exit", "expected"),
    [
        ("if n > 3:\n        break", [True, True, True, True]),
        ("if tx > 3:\n        break", [True, True, False, False]),
        ("if tx > 3:\n        continue", [True, True, False, False]),
        ("if tx > 3:\n        continue\n    sync()", [True, True, True, True, True]),
        ("if tx > 3:\n        T.thread_return()\n    sync()", [True, True, False, False, False]),
    ],
)
def test_where_the_whole_block_arrives(exit, expected):
    found = outline(f"a: float32[64]\nfor k in range(4):\n    a[tx] = 0\n    {exit}\n    a[tx] = 1")
    uniformity = Uniformity(IndexExprs(found.definitions))
    assert uniformity.positions(found.body.items[0].blocks[0], True, True) == expected


@pytest.mark.parametrize(
    ("pointer", "offset"),
    [
        ("a.data", 0),
        ("T.address_of(a[3])", 12),
        ('a.access_ptr("r", offset=5)', 20),
        ("T.handle_add_byte_offset(T.address_of(a[3]), 2)", 14),
        ('T.reinterpret(T.handle("int8", "shared").ty, T.address_of(a[1]))', 4),
    ],
)
def test_a_pointer_resolves_to_its_buffer_and_bytes(pointer, offset):
    func = kernel(f'a: float32[64]\nT.call_extern("void", "f", {pointer})')
    call = tree.find_all(func.body, type(tree.barrier()))[0].value
    resolved = pointers.resolve(call.args[1], tree.is_buffer)
    assert resolved.base.name == "a"
    assert sum(int(count) * unit for count, unit in resolved.offset) == offset


def test_an_ordering_gets_the_fewest_sites_and_is_verified():
    first, second = Use(frozenset([0])), Use(frozenset([1]))
    body = (first, BarrierSite("a"), BarrierSite("b"), second, BarrierSite("c"))
    one_way, both = frozenset([(0, 1)]), frozenset([(0, 1), (1, 0)])
    assert barriers.order(Ordering((Loop(body),), 2, one_way)) == ["b"]
    assert barriers.order(Ordering((Loop(body),), 2, both)) == ["b", "c"]
    assert barriers.order(Ordering((Loop((*body, Barrier())),), 2, both)) == ["b"]
