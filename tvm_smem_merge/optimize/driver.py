"""Makes the changes that the options ask for, in order, and notes why each was made or refused.

The logger ``tvm_smem_merge`` shows the kernel after each change, at the level DEBUG.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm.tirx import Stmt

from ..config import LOGGER
from ..ir import tree
from ..ir.sizes import is_symbolic
from ..ir.tree import Path
from ..options import Options
from .analyzed import AnalyzedKernel
from .banks import LAYOUTS
from .copies.planner import COPIES
from .copies.waits import with_waits
from .costs import SizeOracle
from .pipelining import PIPELINES
from .protocol import Optimization, Proposal, Request
from .rings import Pipeline
from .selection import Selector

# Stages come after layouts, so that no swizzle depends on the iteration.
OPTIMIZATIONS: Sequence[Optimization[Any]] = COPIES, LAYOUTS, PIPELINES

_log = logging.getLogger(LOGGER)


@dataclass(frozen=True)
class Note:
    """What an option did to the shared buffer at position ``buffer``, or why it did nothing."""

    option: str
    buffer: int
    made: bool
    reason: str
    location: str | None = None


@dataclass(frozen=True)
class Optimized:
    """A version of a kernel. The ``notes`` are for the report alone."""

    stmt: Stmt
    notes: Sequence[Note] = ()
    pipelined: frozenset[int] = frozenset()
    """The shared buffers that became rings of stages."""
    growth: dict[int, int] = field(default_factory=dict)
    """The bytes that each shared buffer gained."""


def versions(
    kernel: AnalyzedKernel, original: Stmt, options: Options, sizes: SizeOracle
) -> Iterator[Optimized]:
    """Yield the optimised kernel, and then smaller versions, for a caller whose pool does not fit.

    In each further version, the buffer that grew most is forbidden to grow. The last version is the
    ``original`` kernel, of which ``kernel`` is the normalized form.
    """
    # With a symbolic size, there is no telling what more bytes would cost.
    has_symbolic_size = any(map(is_symbolic, kernel.positions))
    fixed = set(kernel.positions.values()) if has_symbolic_size else set()
    while True:
        version = _apply_all(kernel, Request(options, fixed), sizes)
        if version.stmt.same_as(kernel.stmt):
            yield replace(version, stmt=original)
            return
        yield version
        if not version.growth:
            break
        fixed.add(max(version.growth, key=version.growth.__getitem__))
    reason = "the kernel would exceed the shared memory limit"
    notes = (replace(n, made=False, reason=reason) if n.made else n for n in version.notes)
    yield Optimized(original, list(notes))


def _apply_all(kernel: AnalyzedKernel, request: Request, sizes: SizeOracle) -> Optimized:
    selector, pipelined = Selector(sizes), set[int]()
    locations: dict[Note, str | None] = {}
    for optimization in OPTIMIZATIONS:
        subjects: dict[Hashable, list[Proposal[Any]]] = {}
        for proposal in optimization.propose(kernel, request):
            subjects.setdefault(proposal.subject, []).append(proposal)
        chosen = [selector.select(kernel, alternatives) for alternatives in subjects.values()]
        for proposal in chosen:
            for note in _notes(proposal):
                if note not in locations:
                    locations[note] = _location(kernel, note.buffer, proposal.path)
            request = replace(request, needs_layout=request.needs_layout | proposal.needs_layout)
        if changes := [proposal.change for proposal in chosen if proposal.change is not None]:
            pipelined.update(*(each.buffers for each in changes if isinstance(each, Pipeline)))
            kernel = _logged(optimization.name, kernel, optimization.apply(kernel, changes))
    kernel = _logged("waits", kernel, with_waits(kernel))
    notes = [replace(note, location=location) for note, location in locations.items()]
    return Optimized(kernel.stmt, notes, frozenset(pipelined), dict(selector.added.bytes))


def _logged(name: str, kernel: AnalyzedKernel, stmt: Stmt) -> AnalyzedKernel:
    """Return the version that a step made, and log it if it is new."""
    if _log.isEnabledFor(logging.DEBUG) and not stmt.same_as(kernel.stmt):
        _log.debug("after %s:\n%s", name, stmt.script())
    return kernel.changed_to(stmt)


def _notes(proposal: Proposal[Any]) -> Iterator[Note]:
    for option, made, reason in proposal.verdicts:
        yield from (Note(option, buffer, made, reason) for buffer in proposal.buffers)


def _location(kernel: AnalyzedKernel, position: int, path: Path | None) -> str | None:
    accesses = kernel.table.of(kernel.buffer_at(position))
    path = path or (accesses[0].path if accesses else None)
    return tree.location(tree.at(kernel.stmt, path)) if path else None
