"""The validator by itself, on pairs of kernels that are written by hand."""

import pytest
from tvm import tirx

from tvm_smem_merge.devices import device
from tvm_smem_merge.errors import InvalidRewrite
from tvm_smem_merge.ir import tree
from tvm_smem_merge.passes.lowering import as_target
from tvm_smem_merge.validate.layouts import validate_layouts
from tvm_smem_merge.validate.stores import validate_stores

from ..helpers.kit import kernel, under

TARGETS = map(as_target, ["sm_80", "gfx942"])
CUDA, AMD = (device(target.kind.name, target.attrs).memory for target in TARGETS)
FRAME = """
flat = T.decl_buffer((512,), "{dtype}", data=A.data)
lengths = T.decl_buffer((512,), "int32", data=X.data)
a: {dtype}[512]
{before}
for k in range(5):
{arms}
"""


def versions(old, new, before="", dtype="float32"):
    """Return two kernels that differ only in the body of the loop over k."""
    arms = under("if n == -1:", old) + "\n" + under("else:", new)
    body = FRAME.format(dtype=dtype, before=before, arms=under("", arms).lstrip("\n"))
    whole = kernel(body, dtype=dtype).body
    path, branch = next(p for p in tree.walk(whole) if "n == -1:" in _first_line(p[1]))
    return [tree.edited(whole, [tree.replacing(path, arm)]) for arm in tree.children(branch)]


def _first_line(stmt):
    return f"{stmt.condition}:" if isinstance(stmt, tirx.IfThenElse) else ""


def copy(destination, source, size=16, *predicate):
    pointers = f"T.address_of(a[{destination}]), 0, T.address_of(flat[{source}]), 0"
    operands = ", ".join([pointers, str(size), *predicate])
    return f'T.call_intrin("float32", "tirx.s_tir.cp_async_raw", {operands})'


def loop(body, extent=8):
    return under(f"for i in range({extent}):", body)


STRIDED, COALESCED = loop("a[tx * 8 + i] = flat[tx * 8 + i]"), "a[i * 64 + tx] = flat[i * 64 + tx]"
VECTOR = "a[T.ramp(tx * 4, 1, 4)] = flat[T.ramp(tx * 4, 1, 4)]"
MASKED = "a[tx] = T.if_then_else(tx < n, flat[tx], 0.0)"
STAGED = 'held = T.alloc_local((8,), "float32")\n' + loop("held[i] = flat[tx * 8 + i]")
SHUFFLED = "T.tvm_warp_shuffle(T.uint32(4294967295), {}, 0, 32, 32)"
RIGHT = {
    "another order": (STRIDED, loop(COALESCED)),
    "an async copy": (VECTOR, copy("tx * 4", "tx * 4")),
    "a predicate": (MASKED, copy("tx", "tx", 4, "tx < n")),
    "a loop that the buffer bounds": (loop(COALESCED, "n"), loop(under("if i < n:", COALESCED))),
    "a local seen through": (STAGED + "\n" + loop("a[tx * 8 + i] = held[i]"), loop(COALESCED)),
    "a binding written out": ("r = T.bind(tx ^ 1)\na[tx] = flat[r]", "a[tx ^ 1] = flat[tx]"),
    "floats reassociated": ("a[tx] = flat[tx] + 0.1 + 0.2", "a[tx] = flat[tx] + 0.3"),
    "a warp's index": (f"a[tx] = flat[{SHUFFLED.format('tx // 32')}]", "a[tx] = flat[tx // 32]"),
    "a function of the value": ("a[tx] = T.exp(flat[tx])", "a[flip] = T.exp(flat[flip])"),
}
WRONG = {
    "an iteration lost": (STRIDED, loop(COALESCED, 7), "byte 1,792 is no longer written"),
    "an iteration gained": (loop(COALESCED, 7), STRIDED, "byte 1,792 is now written"),
    "an element written twice": ("a[tx] = flat[tx]", loop("a[tx] = flat[tx]"), "as often"),
    "another source": (STRIDED, loop("a[i * 64 + tx] = flat[tx * 8 + i]"), "another value"),
    "small values": ("a[tx] = flat[tx] * 1e-6", "a[tx] = flat[flip] * 1e-6", "another value"),
    "another function": ("a[tx] = T.exp(flat[tx])", "a[tx] = T.log(flat[tx])", "another value"),
    "another lane's value": (f"a[tx] = flat[{SHUFFLED.format('tx')}]", "a[tx] = flat[tx]", "value"),
    "a mask lost": (MASKED, "a[tx] = flat[tx]", "another value"),
    "a mask wrong for none": (MASKED, MASKED.replace("< n", "< T.max(n, 1)"), "another value"),
    "a mask wrong for one": (MASKED, MASKED.replace("n,", "n and n != 1,"), "another value"),
    "a ragged mask rounded": (
        MASKED,
        MASKED.replace("< n", "< n // 4 * 4 + n % 2 * (n < 2)"),
        "value",
    ),
    "a predicate of two": (MASKED, copy("tx", "tx", 4, 'T.Cast("int32", tx < n) * 2'), "value"),
    "a loop cut short": (
        loop(COALESCED, "n // 64"),
        loop(under("if i < n // 64:", COALESCED), 7),
        "no longer written",
    ),
    "a loaded length cut short": (
        loop(COALESCED, "lengths[1] - lengths[0]"),
        loop(under("if i < lengths[1] - lengths[0]:", COALESCED), 7),
        "no longer written",
    ),
    "the last outer iteration": ("a[tx] = flat[k + tx]", "a[tx] = flat[k % 4 + tx]", "value"),
    "a local read in another order": (
        STAGED + "\n" + loop("a[tx * 8 + i] = held[7 - i]"),
        loop(COALESCED),
        "another value",
    ),
    "another thread's local": (
        'own = T.alloc_local((1,), "int32")\nown[0] = tx % 3\na[tx] = flat[own[0] + tx]',
        'mine = T.alloc_local((1,), "int32")\nmine[0] = tx % 3\na[flip] = flat[mine[0] + flip]',
        "another value",
    ),
    "a copy of 12 bytes": (VECTOR, copy("tx * 4", "tx * 4", 12), "no async copy of 12 bytes"),
    "a misaligned destination": (VECTOR, copy("tx * 4 + 1", "tx * 4"), "destination .* misaligned"),
    "a misaligned source": (VECTOR, copy("tx * 4", "tx * 4 + n"), "source .* misaligned"),
    "an untested pointer": (
        loop("a[tx * 4 + i] = flat[tx * 4 + i]", 4),
        copy("tx * 4", "tx * 4"),
        "source .* misaligned",
    ),
    "a misaligned vector": (VECTOR, VECTOR.replace("tx * 4", "tx * 4 + 2"), "no longer aligned"),
    "a store to a tensor": ("flat[tx] = a[tx]", "flat[tx] = a[flip]", "another value"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_same_stores_are_accepted_and_no_others(name):
    old, new = RIGHT[name]
    validate_stores(*versions(old, new), CUDA)
    with pytest.raises(InvalidRewrite):
        validate_stores(*versions(old, new.replace("flat[", "flat[4 + ")), CUDA)


@pytest.mark.parametrize("name", WRONG)
def test_other_stores_are_rejected(name):
    old, new, reason = WRONG[name]
    with pytest.raises(InvalidRewrite, match=reason):
        validate_stores(*versions(old, new), CUDA)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "float16"])
def test_elements_of_any_type_are_told_apart(dtype):
    validate_stores(*versions(STRIDED, loop(COALESCED), dtype=dtype), CUDA)
    swapped = loop("a[i * 64 + tx] = flat[i * 64 + (tx ^ (i // 7))]")
    with pytest.raises(InvalidRewrite, match="another value"):
        validate_stores(*versions(STRIDED, swapped, dtype=dtype), CUDA)


def test_the_lanes_of_a_wave_land_side_by_side():
    def load(place):
        pointers = f"T.address_of(flat[tx]), T.address_of(a[{place}])"
        return f'T.call_llvm_intrin("void", "llvm.amdgcn.global.load.lds", {pointers}, 4, 0, 0)'

    validate_stores(*versions("a[64 + tx] = flat[tx]", load("64")), AMD)
    with pytest.raises(InvalidRewrite, match="name different places"):
        validate_stores(*versions("a[tx * 2] = flat[tx]", load("tx")), AMD)


def laid_out(size, store, load, dtype="float32"):
    body = f"""
        a: {dtype}[{size}]
        fragment = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_a")
        for i in range(8):
            a[{store}] = A[i, tx]
        for i in range(2):
            {load}
    """
    return kernel(body, dtype=dtype).body


def vectors(index):
    return f"X[tx // 16, T.ramp(tx % 16 * 4, 1, 4)] = a[T.ramp({index}, 1, 4)]"


ROWS = 512, "i * 64 + tx", vectors("tx % 8 * 64 + tx // 8 * 8 + i * 4")
PADDED = 544, "i * 68 + tx", vectors("tx % 8 * 68 + tx // 8 * 8 + i * 4")
SWIZZLED = (
    512,
    "i * 64 + (tx ^ (i * 4))",
    vectors("tx % 8 * 64 + ((tx // 8 * 8 + i * 4) ^ (tx % 8 * 4))"),
)


@pytest.mark.parametrize("new", [PADDED, SWIZZLED])
def test_a_layout_that_is_one_to_one_is_accepted_but_not_for_only_some_accesses(new):
    validate_layouts(laid_out(*ROWS), laid_out(*new), CUDA)
    with pytest.raises(InvalidRewrite, match="not at the same place"):
        validate_layouts(laid_out(*ROWS), laid_out(*new[:2], ROWS[2]), CUDA)


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ((512, *PADDED[1:]), "outside the buffer"),
        ([512, *(each.replace("68", "60") for each in PADDED[1:])], "shares its place"),
        (
            (1024, "i * 64 + (tx ^ i)", vectors("(tx % 8 * 64 + tx // 8 * 8 + i * 4) ^ (tx % 8)")),
            "same place",
        ),
        ((512, ROWS[1], "X[0, tx] = a[tx]"), "another number"),
    ],
)
def test_a_layout_that_loses_elements_or_tears_a_vector_is_rejected(new, reason):
    with pytest.raises(InvalidRewrite, match=reason):
        validate_layouts(laid_out(*ROWS), laid_out(*new), CUDA)


def test_a_local_that_is_still_read_must_still_be_written():
    old = kernel(
        f'flat = T.decl_buffer((512,), "float32", data=A.data)\n{STAGED}\nX[0, tx] = held[0]'
    ).body
    fills = [path for path, stmt in tree.walk(old) if isinstance(stmt, tirx.For)]
    with pytest.raises(InvalidRewrite, match="still read"):
        validate_stores(old, tree.edited(old, map(tree.replacing, fills)), CUDA)


def test_an_access_that_a_layout_has_left_untouched_is_rejected():
    old, new = laid_out(*ROWS), laid_out(*PADDED)
    path, untouched = [*tree.walk(old)][-1]
    with pytest.raises(InvalidRewrite, match="another number"):
        validate_layouts(old, tree.edited(new, [tree.replacing(path, untouched)]), CUDA)


def test_a_vector_store_must_stay_aligned():
    def padded(pitch):
        store = f"a[T.ramp(tx * {pitch}, 1, 4)] = A[0, T.ramp(0, 1, 4)]"
        return kernel(f"a: float32[1024]\n{store}").body

    validate_layouts(padded(8), padded(12), CUDA)
    with pytest.raises(InvalidRewrite, match="no longer aligned"):
        validate_layouts(padded(8), padded(10), CUDA)


def tile(store, first, pitch, order="row_major"):
    operands = f'16, 16, 16, 0, T.address_of(a[{first}]), {pitch}, "{order}"'
    load = f"T.tvm_load_matrix_sync(fragment.data, {operands})"
    return laid_out(
        1024,
        store.replace("row", "(i * 2 + tx // 32)").replace("col", "(tx % 32)"),
        load,
        "float16",
    )


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (("row * 40 + col", "i * 16", 40), None),
        (("col * 16 + row", "i * 256", 16, "col_major"), None),
        (("row * 40 + col", "i * 16", 32), "same place"),
        (("col * 16 + row", "i * 256", 16), "same place"),
        (("row * 36 + col", "i * 16", 36), "no longer aligned"),
        (("row * 40 + col + 8", "i * 16 + 8", 40), "no longer aligned"),
    ],
)
def test_the_rows_of_a_fragment_stay_whole_and_aligned(new, reason):
    kernels = tile("row * 32 + col", "i * 16", 32), tile(*new)
    if reason is None:
        validate_layouts(*kernels, CUDA)
    else:
        with pytest.raises(InvalidRewrite, match=reason):
            validate_layouts(*kernels, CUDA)
