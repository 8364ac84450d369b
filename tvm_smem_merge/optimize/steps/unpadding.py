"""Takes away the padding that a kernel's author put at the end of each row.

a[row * 18 + column]    becomes    a[row * 16 + column]

That saves bytes, and lets the lanes of an AMD wave land side by side. A swizzle then takes the
padding's place, where the accesses allow one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import ir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, Stmt

from ...errors import Unprovable
from ...ir import tree
from ...ir.vectors import is_contiguous, lane
from ...options import DIRECT, FIT
from ..analyzed import AnalyzedKernel
from ..copies.instructions import instruction_for
from ..costs import Cost
from ..layout import Packed
from ..memory import banks
from ..memory.banks import FRAGMENT_PITCH, constant_pitch
from ..relayout import with_layouts
from ..step import Goal, Proposal, Request, Step, Verdict
from ..validation import same_elements
from .rows import Rows, require_aligned, rows_of

Unpadding = tuple[int, Packed]


def propose_for_copies(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Unpadding]]:
    """Offer to pack each copied buffer, if the target's async copies cannot skip its padding."""
    instruction = instruction_for(kernel.memory)
    if not request.options.allows(DIRECT) or not instruction or instruction.can_scatter:
        return
    for position in sorted({kernel.positions[fill.buffer] for fill, _ in kernel.fills}):
        accesses = kernel.table.of(kernel.buffer_at(position))
        can_be_swizzled = all(access.form != "fragment" for access in accesses)
        if can_be_swizzled and (layout := _tightest(kernel, kernel.buffer_at(position))):
            goal = Goal(DIRECT, frozenset([position]))
            yield replace(_proposal(DIRECT, position, layout), goal=goal)


def propose_to_fit(kernel: AnalyzedKernel, _: Request) -> Iterator[Proposal[Unpadding]]:
    """Offer to pack each buffer, at the cost of the conflicts that no swizzle can cure."""
    found = ((position, _tightest(kernel, each)) for each, position in kernel.positions.items())
    layouts = {position: layout for position, layout in found if layout}
    packed = kernel.changed_to(apply_unpadding(kernel, [*layouts.items()])) if layouts else kernel
    for position, layout in layouts.items():
        old, new = kernel.buffer_at(position), packed.buffer_at(position)
        problem = packed.layout_problem(new, packed.table.of(new), packed.phases(new), ())
        added = banks.choose(problem, may_grow=False).wavefronts.actual - kernel.count(old).actual
        yield replace(_proposal(FIT, position, layout), cost=Cost(wavefronts=max(0, added)))


def _proposal(option: str, position: int, layout: Packed) -> Proposal[Unpadding]:
    buffers, verdicts = frozenset([position]), [Verdict(option, True, str(layout))]
    change = position, layout
    return Proposal(buffers, verdicts, change, layouts=dict([change]), needs_layout=buffers)


def _tightest(kernel: AnalyzedKernel, buffer: Buffer) -> Packed | None:
    """Return the way to pack a buffer's rows that saves the most bytes, if there is any."""
    size, found = kernel.size(buffer), []
    for pitch in _possible_pitches(kernel, buffer):
        with contextlib.suppress(Unprovable):
            found.append(_packed(kernel, buffer, rows_of(kernel, buffer, pitch)))
    smaller = (each for each in found if each.size(size) < size)
    return min(smaller, key=lambda each: (each.size(size), each.new_pitch), default=None)


def _possible_pitches(kernel: AnalyzedKernel, buffer: Buffer) -> list[int]:
    """Return the steps, in bytes, by which the buffer's indices move."""
    steps = set()
    for access in kernel.table.of(buffer):
        steps.add((constant_pitch(access, kernel.affine) or 0) * access.unit)
        terms = kernel.affine.for_emission(access.index).terms
        steps.update(abs(term.factor) * access.unit for term in terms)
    return sorted(step for step in steps if 0 < step < kernel.size(buffer))


def _packed(kernel: AnalyzedKernel, buffer: Buffer, rows: Rows) -> Packed:
    accesses = kernel.table.of(buffer)
    # Rows keep their old alignment, but no more of it than the widest access needs.
    widest = max(min(access.width, kernel.memory.widest) for access in accesses)
    step = max(min(rows.pitch & -rows.pitch, widest & -widest), *(a.unit for a in accesses))
    if any(access.form == "fragment" for access in accesses):
        step = max(step, FRAGMENT_PITCH)
    pitch = rows.used + -rows.used % step
    if pitch >= rows.pitch or any(pitch % access.unit for access in accesses):
        raise Unprovable("its rows have no padding", "unpad-no-padding")
    layout = Packed(rows.height, rows.pitch, pitch)
    for access in accesses:
        require_aligned(kernel, access, layout, access.width)
    return layout


def apply_unpadding(kernel: AnalyzedKernel, changes: Sequence[Unpadding]) -> Stmt:
    """Return the kernel with the buffers packed, and every access to them moved."""
    stmt = with_layouts(kernel, dict(changes))
    # TVM's back ends that emit source cannot build every type of vector from scalars.
    if kernel.device.backend.access != "words":
        return stmt
    packed = set(tree.find_all(stmt, ir.Var)).difference(tree.find_all(kernel.stmt, ir.Var))

    def by_lanes(load: ir.TensorLoad) -> Expr:
        """Take a strided read apart, so that a swizzle can move each lane by itself."""
        index = load.indices[0]
        if load.source not in packed or is_contiguous(index):
            return load
        numbers = range(index.ty.dtype.lanes)
        lanes = [lane(load, tirx.const(number, "int32")) for number in numbers]
        scalars = [scalar for scalar in lanes if scalar is not None]
        return tirx.Shuffle(scalars, [*numbers]) if len(scalars) == len(lanes) else load

    return tree.mapped(stmt, (ir.TensorLoad, by_lanes))


UNPADDING = Step("unpadding", propose_for_copies, apply_unpadding, same_elements)
UNPADDING_TO_FIT = replace(UNPADDING, propose=propose_to_fit)
