"""Stores a tile the other way round, and loads any wmma fragments to match.

    b[n * 72 + k] = B[k, n]                  b[k * 128 + n] = B[k, n]
    load_matrix_sync(b, 72, "col_major")     load_matrix_sync(b, 128, "row_major")

The copy is then contiguous on both sides, so it can be wide and direct. Ordinary accesses just get
new indices.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ...analysis.outline import Access
from ...analysis.points import Axis
from ...errors import Unprovable
from ...ir import effects, tree
from ...ir.pointers import resolve
from ...options import COALESCE, DIRECT
from ..analyzed import AnalyzedKernel
from ..costs import Cost
from ..layout import Transposed
from ..memory.banks import FRAGMENT_PITCH, constant_pitch
from ..relayout import with_layouts
from ..step import Proposal, Request, Step, Verdict
from ..validation import same_elements
from .rows import require_aligned, rows_of

_FRAGMENT_UNIT = 2
_SAMPLED_LOOPS = 4
_MAX_STRIDED_LANES = 4
_LOAD, _PRODUCT = "tirx.tvm_load_matrix_sync", "tirx.tvm_mma_sync"
_OPPOSITE = {"row_major": "col_major", "col_major": "row_major"}


class Transposition(NamedTuple):
    """The buffer at ``position`` is transposed, and so is the layout of its ``fragments``."""

    position: int
    layout: Transposed
    fragments: frozenset[Var]


def propose_transpositions(
    kernel: AnalyzedKernel, request: Request
) -> Iterator[Proposal[Transposition]]:
    """Offer to transpose each tile whose source is contiguous down its columns."""
    option = COALESCE if request.options.allows(COALESCE) else DIRECT
    if not request.options.allows(option):
        return
    firsts = {fill.buffer: (fill, source) for fill, source in reversed(kernel.fills)}
    for buffer in sorted(firsts, key=kernel.positions.__getitem__):
        if not (pitch := _pitch(kernel, *firsts[buffer])):
            continue
        position = kernel.positions[buffer]
        try:
            change = _transposition(kernel, position, pitch)
        except Unprovable as reason:
            yield Proposal(
                [position], [Verdict(option, False, f"it cannot be transposed: {reason}")]
            )
            continue
        growth = change.layout.size(kernel.size(buffer)) - kernel.size(buffer)
        if growth <= 0 or position not in request.fixed:
            yield Proposal(
                [position],
                [Verdict(option, True, "stored transposed, so that its copy is contiguous")],
                change,
                Cost(bytes={position: growth}),
                layouts={position: change.layout},
                needs_layout=frozenset([position]),
            )


def _pitch(kernel: AnalyzedKernel, fill: Access, source: Access) -> int | None:
    """Return the bytes between the places of neighbouring source elements, if they lie apart."""
    if source.rows == 1 and source.width > source.unit:  # the lanes of a vector are neighbours
        step = constant_pitch(fill, kernel.affine) or 1
    else:
        loops = (loop for _, loop in fill.scope.loops if isinstance(loop, tirx.For))
        axes = [Axis(loop.loop_var, 2) for loop in loops][-_SAMPLED_LOOPS:]
        threads = ((tag, var) for tag, var in fill.scope.threads if tag.startswith("threadIdx"))
        axes += (Axis(var, int(kernel.outline.extents[tag])) for tag, var in threads)
        places, elements = (kernel.sampler.guess(each.index, axes) for each in (fill, source))
        neighbours = places[elements == elements[0] + 1] - places[0]
        step = int(neighbours[0]) if len(neighbours) else 1
    # Packed elements lie one source element apart too, but they unpack into no more than a sector.
    least = kernel.memory.widest if fill.unit == source.unit else kernel.memory.sector + 1
    return step * fill.unit if step * fill.unit >= least and step > 1 else None


def _transposition(kernel: AnalyzedKernel, position: int, pitch: int) -> Transposition:
    """Prove that a buffer can be transposed, or raise ``Unprovable``."""
    buffer = kernel.buffer_at(position)
    accesses, rows = kernel.table.of(buffer), rows_of(kernel, buffer, pitch)
    unit = accesses[0].unit
    layout = Transposed(rows.height, pitch, rows.used, unit)
    names = buffer, *kernel.outline.allocations[position].views
    if any(name.ty.dtype.dtype.lanes > 1 for name in names) or any(
        a.unit != unit for a in accesses
    ):
        raise Unprovable("its elements are vectors, or differ in size", "transpose-element-types")
    for access in accesses:
        steps_by_one_row = constant_pitch(access, kernel.affine) == pitch // unit
        if access.form == "fragment":
            if access.writes or not steps_by_one_row or rows.height * unit % FRAGMENT_PITCH:
                raise Unprovable(
                    "its fragments cannot be taken the other way round", "transpose-fragment"
                )
            if unit != _FRAGMENT_UNIT:
                raise Unprovable(
                    "only fragments of 16-bit elements load as fast in either layout",
                    "transpose-fragment-width",
                )
        elif access.form != "plain":
            raise Unprovable("an instruction needs its rows as they are", "transpose-instruction")
        elif access.width > unit and (access.width > _MAX_STRIDED_LANES * unit or unit == 1):
            raise Unprovable(
                "TVM could not emit one of its vectors with a stride", "transpose-wide-vector"
            )
        if steps_by_one_row:  # it becomes contiguous
            require_aligned(kernel, access, layout, access.rows * unit)
    return Transposition(position, layout, _fragments_of(kernel, buffer))


def _fragments_of(kernel: AnalyzedKernel, buffer: Buffer) -> frozenset[Var]:
    """Return the fragments that are loaded from a buffer, if nothing else sees their layout."""
    calls = [(effects.name_of(call), call) for call in tree.find_all(kernel.stmt, ir.Call)]
    loads = [call for name, call in calls if name == _LOAD and _loads_from(kernel, call, buffer)]
    fragments = frozenset(var for call in loads for var in tree.find_all(call.args[0], Var))
    attributes = [attr for attr in tree.find_all(kernel.stmt, tirx.AttrStmt) if _is_layout(attr)]
    uses = Counter(tree.find_all(kernel.stmt, Var))
    uses.subtract(tree.find_all([*loads, *(c for name, c in calls if name == _PRODUCT)], Var))
    uses.subtract(allocation.buffer for allocation in tree.find_all(kernel.stmt, tirx.AllocBuffer))
    named = (attr.node for attr in tree.find_all(kernel.stmt, tirx.AttrStmt))
    uses.subtract(node for node in named if isinstance(node, Var))
    have_layouts = {attr.node for attr in attributes}
    if any(uses[var] > 0 or var not in have_layouts for var in fragments):
        raise Unprovable(
            "its fragments are also filled or used in another way", "transpose-fragment-uses"
        )
    return fragments


def _loads_from(kernel: AnalyzedKernel, call: ir.Call, buffer: Buffer) -> bool:
    pointer = resolve(call.args[5], tree.is_buffer)
    base = None if pointer is None else pointer.base
    return base is not None and tree.is_buffer(base) and kernel.table.root(base).same_as(buffer)


def _is_layout(attr: tirx.AttrStmt) -> bool:
    return attr.attr_key == "fragment_layout"


def apply_transpositions(kernel: AnalyzedKernel, changes: Sequence[Transposition]) -> Stmt:
    """Return the kernel with the buffers transposed, and their fragments in the other layout."""
    fragments = frozenset().union(*(change.fragments for change in changes))

    def load(call: ir.Call) -> Expr:
        if effects.name_of(call) != _LOAD or fragments.isdisjoint(tree.find_all(call.args[0], Var)):
            return call
        *others, layout = call.args
        args = [*others, _opposite(layout)]
        return ir.Call(call.op, args, attrs=call.attrs, span=call.span, ret_ty=call.ty)

    def declaration(attr: tirx.AttrStmt) -> Stmt:
        if not _is_layout(attr) or attr.node not in fragments:
            return attr
        return tirx.AttrStmt(attr.node, attr.attr_key, _opposite(attr.value), attr.body, attr.span)

    stmt = with_layouts(kernel, {change.position: change.layout for change in changes})
    return tree.mapped(stmt, (ir.Call, load), (tirx.AttrStmt, declaration))


def _opposite(layout: Expr) -> Expr:
    assert isinstance(layout, ir.StringImm)
    return ir.StringImm(_OPPOSITE[layout.value])


TRANSPOSING = Step("transposing", propose_transpositions, apply_transpositions, same_elements)
