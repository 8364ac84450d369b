"""Finds where a bulk write needs a proxy fence because it reuses another buffer's bytes.

Bulk copies write through the asynchronous proxy, which a barrier alone does not order after
ordinary accesses. So every thread must run a fence, and then a barrier, between the two. An
ordinary access after a bulk copy needs no fence: the PTX manual says that one is implied when an
asynchronous operation completes.
"""

from collections.abc import Collection, Hashable, Iterator

from . import model
from .model import Body, Kernel, Ordering, Plan, Use


def ordering(kernel: Kernel, plan: Plan) -> Ordering | None:
    """Return what proxy fences must separate, or None if the plan needs no fence.

    Each buffer has two tokens: its own index for any use, and another for a bulk write. A fence
    goes just before a barrier, so the ordering's sites are the kernel's barriers and the plan's.
    """
    count = len(kernel.buffers)
    written_in_bulk = {i for node in kernel.nodes if isinstance(node, Use) for i in node.bulk}
    pairs = {
        (earlier, _bulk_token(later, count))
        for later in written_in_bulk
        for earlier in range(count)
        if earlier != later and plan.may_overlap(kernel.buffers, earlier, later)
    }
    if not pairs:
        return None
    added = {barrier.site for barrier in plan.barriers}
    return Ordering(tuple(_tokens(kernel.body, count, added)), 2 * count, frozenset(pairs))


def _bulk_token(buffer: int, count: int) -> int:
    """Return the token for a bulk write to one of ``count`` buffers."""
    return count + buffer


def _tokens(body: Body, count: int, added: Collection[Hashable]) -> Iterator[model.Node]:
    """Yield ``body`` with tokens in place of buffers, and with a site in place of each barrier."""

    def inside(block: Body) -> Body:
        return tuple(_tokens(block, count, added))

    def use(old: Use) -> Use:
        bulk_tokens = {_bulk_token(buffer, count) for buffer in old.bulk}
        return Use(old.reads | old.writes | bulk_tokens, copies=old.copies)

    for node in body:
        match node:
            case Use():
                yield use(node)
            case model.Barrier(site):
                yield model.BarrierSite(site)
            case model.BarrierSite(site) if site not in added:
                pass
            case model.Loop():
                yield model.Loop(inside(node.body), use(node.test), node.may_skip)
            case model.Branch(then, otherwise, uniform):
                yield model.Branch(inside(then), inside(otherwise), uniform)
            case _:
                yield node
