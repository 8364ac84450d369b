"""Named barriers, and those that also reduce a predicate over their threads."""

import numpy as np

from ...errors import CheckError
from ..block import Block
from ..values import Value, element, rearranged
from .mbarriers import clocks_and_scheduler
from .operands import Operands

_BARRIERS, _WARPGROUP = 16, 128


def _arrive(
    block: Block, number: int, count: int | None, waits: bool, vote: Value | None = None
) -> list[Value]:
    """Arrive at a barrier for ``count`` threads, or for the whole block, and return its votes."""
    if not 0 <= number < _BARRIERS:
        reason = f"a barrier's number must be 0 to {_BARRIERS - 1}, not {number}"
        block.report_operand(reason, block.threads[0])
    if count is not None and (count % block.warps.size or not (count or waits)):
        reason = f"a barrier's count must be a positive multiple of the warp size, not {count}"
        block.report_operand(reason, block.threads[0])
    scheduler = clocks_and_scheduler(block)[1]
    return scheduler.arrive(block.site, block.threads, number, count or block.size, waits, vote)


def _count(given: Operands) -> int | None:
    return given.number("b") if given.has("b") else None


def _require_whole_warp(given: Operands) -> None:
    """Report an aligned barrier that only some of a warp's remaining threads reach."""
    block = given.block
    missing = block.everyone[block.members & ~block.active & ~block.jumped["return"]]
    if not len(missing):
        return
    if given.name.startswith("barrier") and not given.modifiers["aligned"]:
        raise CheckError(
            f"check does not model a barrier without .aligned that part of a warp reaches: "
            f"{block.site.text}"
        )
    block.run.findings.add("divergent-barrier", [block.site], (block.threads[0], missing[0]))


def named(given: Operands) -> None:
    """Run ``bar`` or ``barrier``, with ``sync`` or ``arrive``."""
    _require_whole_warp(given)
    _arrive(given.block, given.number("a"), _count(given), given.modifiers["action"] == "sync")


def warpgroup(block: Block, _: str, number: Value) -> None:
    """Run ``warpgroup_sync``, a named barrier for 128 threads."""
    _arrive(block, block.uniform(number, "a barrier's number"), _WARPGROUP, waits=True)


def _tally(operation: str, votes: list[Value]) -> Value:
    """Return the "popc", the "and" or the "or" of all threads' predicates."""
    truths = np.vstack([vote.data != 0 for vote in votes])
    total = {"popc": truths.sum(), "and": truths.all(), "or": truths.any()}[operation]
    taints = [vote.taint.max() for vote in votes if vote.taint is not None]
    return Value(np.array([[total]], np.uint32), np.array([[max(taints)]]) if taints else None)


def reduce(given: Operands) -> None:
    """Run ``bar.red`` or ``barrier.red``."""
    _require_whole_warp(given)
    votes = _arrive(given.block, given.number("a"), _count(given), True, given.values("c"))
    given.assign("d", _tally(given.modifiers["op"], votes))


def block_vote(operation: str, block: Block, result: str, predicate: Value) -> Value:
    """Run ``syncthreads_and`` or ``syncthreads_or``."""
    block.require_converged()
    votes = _arrive(block, 0, None, True, rearranged(predicate, block.rows))
    data, taint, _ = _tally(operation, votes)
    return Value(data.astype(element(result).dtype), taint)
