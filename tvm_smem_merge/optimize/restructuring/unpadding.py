"""Takes away the padding that a kernel's author put at the end of each row.

a[row * 18 + column]    becomes    a[row * 16 + column]

That saves bytes, and lets the lanes of an AMD wave land side by side. A swizzle then takes the
padding's place, where the accesses allow one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ...errors import Unprovable
from ...ir import tree
from ...ir.vectors import is_contiguous, lane
from ...options import DIRECT
from .. import addressing
from ..analyzed import AnalyzedKernel
from ..copies.instructions import instruction_for
from ..layouts import FRAGMENT_PITCH, constant_pitch
from ..protocol import Goal, Optimization, Proposal, Request, Verdict
from ..validation import same_elements
from .rows import Rows, index_map, position_of, require_aligned, rows_of


class Unpadding(NamedTuple):
    """The buffer at ``position`` gets rows that are ``pitch`` bytes apart."""

    position: int
    rows: Rows
    pitch: int

    @property
    def size(self) -> int:
        """The bytes that the buffer then takes."""
        return self.rows.height * self.pitch

    def __str__(self) -> str:
        return f"packed into rows of {self.pitch} bytes instead of {self.rows.pitch}"


def unpadding_of(kernel: AnalyzedKernel, position: int) -> Unpadding | None:
    """Return the way to pack a buffer's rows that saves the most bytes, if there is any."""
    buffer, found = kernel.buffer_at(position), []
    for pitch in _possible_pitches(kernel, buffer):
        with contextlib.suppress(Unprovable):
            found.append(_packed(kernel, position, rows_of(kernel, buffer, pitch)))
    smaller = (each for each in found if each.size < kernel.size(buffer))
    return min(smaller, key=lambda each: (each.size, each.pitch), default=None)


def _possible_pitches(kernel: AnalyzedKernel, buffer: Buffer) -> list[int]:
    """Return the steps, in bytes, by which the buffer's indices move."""
    steps = set()
    for access in kernel.table.of(buffer):
        steps.add((constant_pitch(access, kernel.affine) or 0) * access.unit)
        terms = kernel.affine.for_emission(access.index).terms
        steps.update(abs(term.factor) * access.unit for term in terms)
    return sorted(step for step in steps if 0 < step < kernel.size(buffer))


def _packed(kernel: AnalyzedKernel, position: int, rows: Rows) -> Unpadding:
    accesses = kernel.table.of(kernel.buffer_at(position))
    # Rows keep their old alignment, but no more of it than the widest access needs.
    widest = max(min(access.width, kernel.memory.widest) for access in accesses)
    step = max(min(rows.pitch & -rows.pitch, widest & -widest), *(a.unit for a in accesses))
    if any(access.form == "fragment" for access in accesses):
        step = max(step, FRAGMENT_PITCH)
    pitch = rows.used + -rows.used % step
    if pitch >= rows.pitch or any(pitch % access.unit for access in accesses):
        raise Unprovable("its rows have no padding", "unpad-no-padding")
    for access in accesses:
        new_index = position_of(kernel, access, rows.pitch).linear(pitch // access.unit, 1)
        require_aligned(access, new_index, access.width)
    return Unpadding(position, rows, pitch)


def propose_unpadding(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Unpadding]]:
    """Offer to pack each copied buffer, if the target's direct copies cannot skip its padding."""
    instruction = instruction_for(kernel.memory)
    if not request.options.allows(DIRECT) or not instruction or instruction.can_scatter:
        return
    for position in sorted({kernel.positions[fill.buffer] for fill, _ in kernel.fills}):
        accesses = kernel.table.of(kernel.buffer_at(position))
        can_be_swizzled = all(access.form != "fragment" for access in accesses)
        if can_be_swizzled and (change := unpadding_of(kernel, position)):
            buffers = frozenset([position])
            verdicts = [Verdict(DIRECT, True, str(change))]
            goal = Goal(DIRECT, buffers)
            yield Proposal(buffers, verdicts, change, needs_layout=buffers, goal=goal)


def apply_unpadding(kernel: AnalyzedKernel, changes: Sequence[Unpadding]) -> Stmt:
    """Return the kernel with the buffers packed, and every access to them moved."""
    relocations, resized = dict[Buffer, addressing.Relocation](), dict[Buffer, Buffer]()
    for change in changes:
        allocation = kernel.outline.allocations[change.position]
        relocations |= dict.fromkeys(addressing.names_of(allocation), _relocation(kernel, change))
        resized |= addressing.resized(allocation, change.size)
    stmt = addressing.relocated(kernel.stmt, relocations)

    def by_lanes(load: ir.TensorLoad) -> Expr:
        """Take a strided read apart, so that a swizzle can move each lane by itself."""
        index = load.indices[0]
        if load.source not in relocations or is_contiguous(index):
            return load
        numbers = range(index.ty.dtype.lanes)
        lanes = [lane(load, tirx.const(number, "int32")) for number in numbers]
        scalars = [scalar for scalar in lanes if scalar is not None]
        return tirx.Shuffle(scalars, [*numbers]) if len(scalars) == len(lanes) else load

    # TVM's back ends that emit source cannot build every type of vector from scalars.
    if kernel.device.backend.access == "words":
        stmt = tree.mapped(stmt, (ir.TensorLoad, by_lanes))
    return tree.substituted(stmt, resized)


def _relocation(kernel: AnalyzedKernel, change: Unpadding) -> addressing.Relocation:
    moved = index_map(kernel.affine, change.rows.pitch, lambda unit: (change.pitch // unit, 1))
    return addressing.Relocation(first=moved, pitch=moved, lane_step=moved)


UNPADDING = Optimization("unpadding", propose_unpadding, apply_unpadding, same_elements)
