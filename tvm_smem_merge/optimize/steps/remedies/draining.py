"""Waits for the author's async copies after their last use, so that their buffer is dead there.

for k in range(n):                        for k in range(n):
    wait(0); copy(ring); commit()             wait(0); copy(ring); commit()
    use(ring)                                 use(ring)
                                          commit(); wait(0)
fill(results)                             fill(results)          this may now take the ring's bytes

A further wait changes no result: it only completes copies earlier than they had to complete.
"""

from collections.abc import Iterator, Sequence

from tvm import tirx
from tvm.tirx import Stmt

from ....analysis.outline import Block
from ....analysis.planner_input import Site
from ....ir import tree
from ....ir.tree import Path
from ....options import FIT
from ... import costs
from ...analyzed import AnalyzedKernel
from ...copies.instructions import instruction_for
from ...costs import Cost
from ...step import Proposal, Request, Step, Verdict


def propose_drains(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[Path]]:
    """Offer a wait after the last use of each buffer that async copies fill."""
    if not kernel.copied_asynchronously or not instruction_for(kernel.memory):
        return
    verdicts = [Verdict(FIT, True, "its async copies are waited for after its last use")]
    body = kernel.outline.body
    for block in (body, *(inner for item in body.walk() for inner in item.blocks)):
        for path, buffers in _last_uses(block).items():
            around = ((path[:end], tree.at(kernel.stmt, path[:end])) for end in range(len(path)))
            loops = ((at, stmt) for at, stmt in around if isinstance(stmt, tirx.For | tirx.While))
            yield Proposal(buffers, verdicts, path, Cost(round_trips=costs.iterations(loops)), path)


def _last_uses(block: Block) -> dict[Path, list[int]]:
    """Return the items that are the last to use copied buffers, before another's first use."""
    last_start = max((users[0] for users in block.users.values()), default=0)
    found: dict[Path, list[int]] = {}
    for buffer, users in sorted(block.users.items()):
        if users[-1] < last_start and any(buffer in block.items[i].copies for i in users):
            found.setdefault(block.items[users[-1]].path, []).append(buffer)
    return found


def apply_drains(kernel: AnalyzedKernel, paths: Sequence[Path]) -> Stmt:
    """Return the kernel with a wait for all copies after each of some statements."""
    instruction = instruction_for(kernel.memory)
    assert instruction
    wait = instruction.commit(), instruction.wait(0, 0, tirx.const(True, "bool"))
    return tree.edited(kernel.stmt, [Site(path, after=True).inserting(*wait) for path in paths])


DRAINING = Step("draining", propose_drains, apply_drains)
