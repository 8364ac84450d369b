"""The commit groups in which a thread waits for its bulk stores, or for its wgmma."""

from dataclasses import dataclass, field

from ..block import Block
from ..races.ordering import Asynchronous
from .mbarriers import clocks_and_scheduler


@dataclass
class _Queue:
    open: list[Asynchronous] = field(default_factory=list)
    committed: list[list[Asynchronous]] = field(default_factory=list)


def add(block: Block, kind: str, operation: Asynchronous | None) -> None:
    """Put an access that the first active thread has started in its open group of this kind."""
    if operation:
        block.state.setdefault((kind, block.threads[0]), _Queue()).open.append(operation)


def commit(block: Block, kind: str) -> None:
    """Close each active thread's open group of this kind."""
    for queue in filter(None, (block.state.get((kind, thread)) for thread in block.threads)):
        queue.committed.append(queue.open)
        queue.open = []


def wait(block: Block, kind: str, in_flight: int) -> None:
    """Complete all but the latest ``in_flight`` groups of each active thread.

    Other threads can rely on that only after they synchronise with the thread that waited.
    """
    now = clocks_and_scheduler(block)[0].tick(block.threads)
    for thread in block.threads:
        queue = block.state.get((kind, thread))
        while queue and len(queue.committed) > in_flight:
            for operation in queue.committed.pop(0):
                operation.column, operation.time = thread, now
