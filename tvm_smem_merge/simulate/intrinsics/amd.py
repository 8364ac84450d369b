"""Simulates AMD's direct-to-LDS loads and their waits, which a whole wave executes."""

import numpy as np

from ...errors import CheckError
from .. import copies
from ..block import BYTE, Block
from ..memory import Pointer
from ..values import Array, Value
from .common import Call


def _whole_waves(block: Block) -> Array:
    """Return which threads are in a wave with an active lane."""
    waves = block.everyone // block.warps.size
    return np.isin(waves, waves[block.active])


def _load(
    block: Block,
    _: str,
    __: Value,
    source: Pointer,
    base: Pointer,
    size: Value,
    offset: Value,
    *___: Value,
) -> None:
    """Run ``global.load.lds``, in which lane i writes at ``base + i * size``.

    The wave uses its first active lane's ``base``. ``offset`` is added to both the source and the
    destination.
    """
    count, shift = size.data.item(), offset.data.item()
    if count not in block.run.direct_sizes:
        raise CheckError(
            f"the target has no direct-to-LDS load of {count} bytes: {block.site.text}"
        )
    threads, bases = block.threads, block.rows(base.offset)
    waves, lanes = np.divmod(threads, block.warps.size)
    firsts = np.searchsorted(waves, waves)
    diverging = np.flatnonzero(bases != bases[firsts])
    if len(diverging):
        row = diverging[0]
        pair = threads[firsts[row]], threads[row]
        block.run.findings.add(
            "divergent-base", [block.site], pair, [base.buffer], bases[row, 0], count
        )
    starts = bases[firsts] + lanes[:, None] * count + shift
    sources = block.rows(source.offset) + shift
    block.require_aligned(base, threads, starts, count)
    block.require_aligned(source, threads, sources, 4)
    each_byte = np.arange(count)
    value = block.read(source, threads, sources + each_byte, BYTE, "asynchronous")
    copies.start(block, base, starts + each_byte, value)
    with block.instead(_whole_waves(block)):
        copies.commit(block)


def _wait(block: Block, _: str, __: Value, counters: Value) -> None:
    """Run ``s_waitcnt``: complete all but the latest ``vmcnt`` direct-to-LDS loads.

    On a GPU, ordinary loads count towards ``vmcnt`` too, so it may complete more loads than this.
    """
    with block.instead(_whole_waves(block)):
        if block.run.direct_sizes:
            bits = counters.data.item()
            copies.wait(block, bits & 15 | bits >> 14 << 4)  # vmcnt is in bits 0-3 and 14-15
        block.warps.sync(block.threads)


def _low_bits(_: Block, __: str, ___: Value, pointer: Pointer, mask: Value) -> Value:
    """Run ``llvm.ptrmask``. The result is an integer, which can only be compared with null."""
    return Value(pointer.offset + pointer.memory.address & mask.data)


LLVM_CALLS: dict[str, Call] = {
    "llvm.amdgcn.wave.barrier": lambda *_: None,
    "llvm.ptrmask": _low_bits,
    "llvm.amdgcn.global.load.lds": _load,
    "llvm.amdgcn.s.waitcnt": _wait,
    "llvm.amdgcn.s.wait.dscnt": _wait,
}
"""Each function gets LLVM's ID of the intrinsic before the intrinsic's own arguments."""
