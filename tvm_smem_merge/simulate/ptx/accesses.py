"""Loads, stores, atomics, ``ldmatrix``, ``stmatrix``, ``mma`` and ``cp.async``."""

import re

import numpy as np

from ...errors import CheckError
from .. import copies
from ..intrinsics import common, matrices
from ..intrinsics.matrices import WARP
from ..memory import Pointer
from ..races.access import How, Strong
from ..values import Array, Element, Value, element, rearranged, viewed
from .operands import Operands, resized, type_of

_HALF = element("uint16")


def _elements(given: Operands, kind: Element) -> tuple[Pointer, Array]:
    """Return the pointer and the offsets of each thread's vector, and check its alignment."""
    block, pointer = given.block, given.pointer("addr")
    starts, size = block.rows(pointer.offset), kind.dtype.itemsize
    count = int(given.modifiers.get("vec", "v1")[1:])
    block.require_aligned(pointer, block.threads, starts, count * size)
    if given.modifiers.get("sem") == "volatile":
        block.warps.sync(block.threads)
    return pointer, starts + np.arange(count) * size


def _strong(given: Operands) -> Strong | None:
    """Return the qualifiers of a strong load or store, or None for a weak one."""
    semantics = given.modifiers.get("sem") or "weak"
    if semantics == "volatile":  # the manual's section on volatile operations defines them so
        return Strong("relaxed", "sys")
    return None if semantics == "weak" else Strong(semantics, given.modifiers["scope"])


def load(given: Operands) -> None:
    """Run ``ld`` or ``ldu``."""
    block, kind = given.block, type_of(given.modifiers["type"])
    pointer, offsets = _elements(given, kind)
    is_uniform = given.name.startswith("ldu")
    if is_uniform:
        block.require_same_in_warp(offsets[:, :1], "address")
    how: How = "non-coherent" if is_uniform or given.modifiers["nc"] else "plain"
    given.assign("d", block.read(pointer, block.threads, offsets, kind, how, _strong(given)))


def store(given: Operands) -> None:
    """Run ``st``."""
    kind = type_of(given.modifiers["type"])
    pointer, offsets = _elements(given, kind)
    value = resized(given.values("value"), kind)
    given.block.write(pointer, given.block.threads, offsets, value, strong=_strong(given))


def convert_address(given: Operands) -> None:
    """Run ``cvta``. An address is the same number in its own space as in the generic one."""
    (source,) = given.sources
    if isinstance(address := given.raw(source), Pointer):
        address = common.FOREIGN_CALLS["(uint64_t)"](given.block, "uint64", address)
    given.assign("d", rearranged(address, given.block.rows))


def fence(given: Operands) -> None:
    """Run ``fence``. With no semantics given, it both acquires and releases."""
    given.block.memory_fence(Strong(given.modifiers["sem"] or "acq_rel", given.modifiers["scope"]))


def atomic(given: Operands) -> None:
    """Run ``atom`` or ``red``. Each element of a vector is a separate atomic update."""
    block, token, operation = given.block, given.modifiers["type"], given.modifiers["op"]
    updates = {name.lower(): update for name, update in common.ATOMICS.items()}
    kind, names = type_of(token.removesuffix("x2")), filter(given.has, ("compare", "value"))
    convert = viewed if token.endswith("x2") else resized
    operands = [block.spread(convert(given.values(name), kind)) for name in names]
    # The manual does not count the read of a reduction, which has no result, as an acquire.
    qualifiers = given.modifiers["sem"] or "relaxed", given.modifiers["scope"] or "gpu"
    strong = Strong(*qualifiers, is_update=True, has_result=given.name.startswith("atom"))
    update = common.Atomic(updates[operation], strong)
    pointer, olds = _elements(given, kind)[0], []
    for lane in range(operands[0].data.shape[1]):
        columns = (rearranged(operand, lambda rows, at=lane: rows[:, [at]]) for operand in operands)
        place = pointer.moved(np.array([[lane]]), kind.bits)
        olds.append(block.rows(update(block, "", place, *columns).data))
    if given.has("d"):
        old = Value(np.hstack(olds))
        given.assign("d", viewed(old, given.kind("d")) if token.endswith("x2") else old)


def _matrix_rows(given: Operands) -> tuple[Pointer, Array, Array, int]:
    """Return the pointer, threads, offsets and matrix count of ``ldmatrix`` or ``stmatrix``.

    Lane ``8 * i + r`` supplies the address of row ``r`` of matrix ``i``.
    """
    block, pointer, count = given.block, given.pointer("p"), int(given.modifiers["num"][1:])
    matrices.whole_warps(block)
    has_address = np.arange(len(block.threads)) % WARP < 8 * count
    threads, starts = block.threads[has_address], block.rows(pointer.offset)[has_address]
    block.require_aligned(pointer, threads, starts, 16)
    return pointer, threads, starts + np.arange(8) * 2, count


def ldmatrix(given: Operands) -> None:
    pointer, threads, offsets, count = _matrix_rows(given)
    rows = given.block.read(pointer, threads, offsets, _HALF)
    dealt = rearranged(
        rows, lambda array: matrices.dealt(array, count, bool(given.modifiers["trans"]))
    )
    given.assign("r", viewed(dealt, element("uint32")))
    given.block.warps.sync(given.block.threads)


def stmatrix(given: Operands) -> None:
    pointer, threads, offsets, count = _matrix_rows(given)

    def gathered(registers: Array) -> Array:
        tiles = registers.reshape(-1, WARP, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
        return (tiles.swapaxes(2, 3) if given.modifiers["trans"] else tiles).reshape(-1, 8)

    rows = rearranged(viewed(given.values("r"), _HALF), gathered)
    given.block.write(pointer, threads, offsets, rows)
    given.block.warps.sync(given.block.threads)


def mma(given: Operands) -> None:
    shape = given.modifiers["shape"]
    layouts = given.modifiers["alayout"], given.modifiers["blayout"]
    if not re.fullmatch(r"m16n8k\d+", shape) or layouts != ("row", "col"):
        raise CheckError(f"check does not model mma of shape {shape} with these layouts")
    matrices.whole_warps(given.block)
    a, b, c = (viewed(given.values(x), type_of(given.modifiers[f"{x}type"])) for x in "abc")
    k, saturates = int(shape.partition("k")[2]), bool(given.modifiers.get("satfinite"))
    result = matrices.multiplied(k, a, b, c, a.data.itemsize * 8, saturates)
    result = Value(result.data.astype(type_of(given.modifiers["dtype"]).dtype), result.taint)
    given.assign("d", viewed(result, given.kind("d")))


def copy(given: Operands) -> None:
    """Run ``cp.async``. If it reads fewer bytes than it writes, the rest are zeros."""
    block, size = given.block, given.number("cp_size")
    wanted = np.array([[size]])
    if given.has("src_size"):
        wanted = block.defined(given.raw("src_size"))
    elif given.has("ignore_src"):
        wanted = np.where(block.defined(given.raw("ignore_src")) == 0, size, 0)
    common.start_copy(block, given.pointer("dst_mem"), given.pointer("src_mem"), size, wanted)


def wait_all(given: Operands) -> None:
    """Run ``cp.async.wait_all``."""
    copies.commit(given.block)
    copies.wait(given.block, 0)
