"""Says where a bulk write needs a proxy fence, as it takes bytes that another buffer has used.

The threads that made the ordinary accesses must fence before a barrier on the way. The other way
round no fence is needed: by the PTX manual, an asynchronous operation's end includes one.
"""

from collections.abc import Collection, Hashable, Iterator

from . import model
from .model import Body, Kernel, Ordering, Plan, Use


def ordering(kernel: Kernel, plan: Plan) -> Ordering | None:
    """Each buffer has a token for any use, and one for a bulk write. Its sites are the barriers."""
    bulk = {i for node in kernel.nodes if isinstance(node, Use) for i in node.bulk}
    count = len(kernel.buffers)
    others = ((a, b) for b in bulk for a in range(count) if a != b)
    if not (pairs := {(a, count + b) for a, b in others if plan.may_overlap(kernel.buffers, a, b)}):
        return None
    added = {barrier.site for barrier in plan.barriers}
    return Ordering(tuple(_tokens(kernel.body, count, added)), 2 * count, frozenset(pairs))


def _tokens(body: Body, count: int, added: Collection[Hashable]) -> Iterator[model.Node]:
    def inside(block: Body) -> Body:
        return tuple(_tokens(block, count, added))

    def use(old: Use) -> Use:
        return Use(old.reads | old.writes | {count + i for i in old.bulk}, copies=old.copies)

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
