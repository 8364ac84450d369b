"""Checks that a new layout moves a buffer's elements one to one, and keeps each access legal.

    a[tx * 32 + i] = ...                a[tx * 33 + i] = ...
    ... = a[i * 32 + tx]                ... = a[i * 33 + tx]

The two kernels have the same statements, so their accesses pair up. Each pair says where some
elements have gone, and all pairs must agree. A vector or a matrix row that is torn apart fails
that test, as the instruction still takes consecutive elements.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from ..devices import MemoryModel
from ..errors import InvalidRewrite
from ..ir import effects, tree
from ..ir.dtypes import element_bits, whole_bytes
from ..ir.pointers import Pointer
from ..ir.tree import key
from ..ir.vectors import is_contiguous
from .evaluation import Evaluator, each_with, joined
from .program import LOAD_TO_LDS, Program, Scope, Site, async_copy, pointed_at
from .stores import require_same, stored

_MAX_ITERATIONS = 256
"""The most iterations of a nest of inner loops that are all evaluated."""
_ROW_ALIGNMENT = 16
"""The bytes to which each row of a fragment must be aligned."""


class Access(NamedTuple):
    """The address of each scalar that an access touches where it is ``active``, and their size.

    Its first address must be a multiple of ``alignment`` bytes. A fragment's ``rows`` start at
    those addresses.
    """

    addresses: Any
    bits: int
    active: Any
    alignment: int = 1
    rows: Any = None


class Accesses:
    """One kernel, and its accesses to the buffers whose layout changes."""

    def __init__(self, program: Program, moved: Container[int], memory: MemoryModel) -> None:
        self.program, self.moved, self.memory = program, moved, memory
        self.evaluator = Evaluator(program, _is_unrolled, blank=moved)

    def mentions_a_moved_buffer(self, site: Site) -> bool:
        roots = map(self.program.root, tree.find_all(site.node, ir.Var))
        return any(key(root) in self.moved for root in roots)

    def accesses(self, site: Site, skipped: Container[int]) -> dict[int, list[Access]]:
        """Return a site's accesses by buffer, without its writes to the ``skipped`` buffers."""
        found, node = defaultdict(list), site.node
        parts = [node.value] if type(node) is tirx.BufferStore else [node]
        if type(node) is tirx.BufferStore:
            if (root := key(self.program.root(node.buffer))) not in self.moved:
                parts += node.indices
            elif root not in skipped:
                found[root].append(self._plain(node, node.value, site))
        elif _is_load_to_lds(site):
            parts = []
        for part in parts:
            for root, access in self._within(part, site):
                found[root].append(access)
        return found

    def _within(self, expr: Any, site: Site) -> Iterator[tuple[int, Access]]:
        """Yield the accesses in an expression, except those in the index of another."""
        if type(expr) is ir.TensorLoad and key(self.program.root(expr.source)) in self.moved:
            yield key(self.program.root(expr.source)), self._plain(expr, expr, site)
        elif not pointed_at(expr):
            operands = [*expr.vectors] if type(expr) is tirx.Shuffle else tree.operands(expr)
            for position, operand in enumerate(operands):
                pointer = pointed_at(operand) if type(expr) is ir.Call else None
                if pointer and (root := key(self.program.root(pointer.base))) in self.moved:
                    yield root, self._by_instruction(expr, position, pointer, site)
                else:
                    yield from self._within(operand, site)

    def _plain(self, node: Any, value: Any, site: Site) -> Access:
        """Return a load or a store. TVM splits a vector load that may be misaligned."""
        _, addresses, scalar = self.evaluator.elements(node, site)
        width = whole_bytes(tree.dtype_of(value))
        is_whole = node is not value and is_contiguous(node.indices[0]) and not width & width - 1
        alignment = max(1, min(width, self.memory.widest)) if is_whole else 1
        return Access(addresses, element_bits(scalar), self.evaluator.active(site.scope), alignment)

    def _by_instruction(self, call: ir.Call, position: int, pointer: Pointer, site: Site) -> Access:
        evaluator, args = self.evaluator, tree.elements(call.args)
        root: Any = self.program.root(pointer.base)
        dtype = pointer.dtype or root.ty.dtype.dtype
        bits, lane = element_bits(dtype.with_lanes(1)), evaluator.ranks % self.memory.warp
        operand = effects.operand_at(position, effects.name_of(call), args, whole_bytes(dtype))
        first, active = evaluator.address(pointer, site), evaluator.active(site.scope)
        if operand.skip is not None:
            first = first + evaluator.value(args[operand.skip], site).astype(np.int64) * bits
        if operand.predicate is not None:
            active = active & evaluator.value(operand.predicate, site).astype(bool)
        columns = np.arange(0, 8 * operand.width, bits)
        if operand.stride is None:
            active = active & (lane < (operand.lanes or self.memory.warp))
            return Access(first + columns, bits, active, operand.alignment)
        pitch = evaluator.value(args[operand.stride], site).astype(np.int64) * bits
        # The lanes of a warp all name the same fragment.
        rows, active = (
            each[..., :: self.memory.warp, :] if each.ndim > 1 else each
            for each in (first + pitch * np.arange(operand.rows), active)
        )
        addresses = each_with(rows, columns)
        if any(isinstance(arg, ir.StringImm) and arg.value == "col_major" for arg in args):
            addresses = addresses[
                ..., np.arange(addresses.shape[-1]).reshape(-1, len(columns)).T.ravel()
            ]
        return Access(addresses, bits, active, operand.alignment, rows)


def _is_unrolled(scope: Scope) -> bool:
    return scope.trips is not None and scope.trips * scope.nested <= _MAX_ITERATIONS


def validate_layouts(old: Stmt, new: Stmt, memory: MemoryModel) -> None:
    """Raise ``InvalidRewrite`` unless the buffers that a rewrite replaced hold the same data."""
    before, after = Program(old), Program(new)
    both = zip(before.shared.values(), after.shared.values(), strict=True)
    moved = [(a, b) for a, b in both if not a.same_as(b)]
    if moved and len(before.sites) != len(after.sites):
        raise InvalidRewrite(moved[0][0].name, "the statements around it have changed")
    first = Accesses(before, {key(a) for a, _ in moved}, memory)
    second = Accesses(after, {key(b) for _, b in moved}, memory)
    # The lanes of a load to LDS keep their places and swap their sources, so the writes to its
    # buffer are judged by the values that they leave.
    loaded = (pair for pair in moved if any(map(_is_load_to_lds, before.writes[key(pair[0])])))
    by_value = {key(buffer) for pair in loaded for buffer in pair}
    pairs: dict[int, list[tuple[Access, Access]]] = defaultdict(list)
    with np.errstate(all="ignore"):
        for one, other in zip(before.sites, after.sites, strict=False):
            if not one.node.same_as(other.node) or first.mentions_a_moved_buffer(one):
                olds, news = first.accesses(one, by_value), second.accesses(other, by_value)
                for a, b in moved:
                    pairs[key(a)] += _paired(a, olds[key(a)], news[key(b)])
        for a, b in moved:
            cell, places = new_places(a, bits_in(b), pairs[key(a)])
            if key(a) in by_value:
                _require_same_values((first, second), (a, b), cell, places)


def _is_load_to_lds(site: Site) -> bool:
    return (copy := async_copy(site.node)) is not None and copy.instruction == LOAD_TO_LDS


def _paired(buffer: Buffer, olds: list[Access], news: list[Access]) -> list[tuple[Access, Access]]:
    """Pair the accesses of one statement. A vector may have been taken apart into its lanes."""
    if olds and news and len(olds) != len(news):
        olds, news = (
            [Access(joined([access.addresses for access in own]), *own[0][1:3])]
            for own in (olds, news)
        )
    sizes = ([(each.addresses.shape[-1], each.bits) for each in own] for own in (olds, news))
    if next(sizes) != next(sizes):
        raise InvalidRewrite(buffer.name, "a statement accesses another number of its elements")
    return [*zip(olds, news, strict=True)]


def new_places(
    old: Buffer, new_bits: int, pairs: Sequence[tuple[Access, Access]]
) -> tuple[int, Any]:
    """Return the bits of a cell that no access splits, and each cell's new place, or -1."""
    cell = math.gcd(*(access.bits for access, _ in pairs)) or 8
    count, new_count = bits_in(old) // cell, new_bits // cell
    places, origins = np.full(count, -1), np.full(new_count, -1)

    def require(is_right: Any, otherwise: str) -> None:
        if not is_right.all():
            raise InvalidRewrite(
                old.name, f"byte {sources[~is_right][0] * cell // 8:,} {otherwise}"
            )

    for pair in pairs:
        sources, targets = _moves(old, *pair, cell)
        require((targets >= 0) & (targets < new_count), "goes outside the buffer")
        require(_record(places, sources, targets), "is not at the same place for all accesses")
        require(_record(origins, targets, sources), "shares its place with another")
    return cell, places


def _record(table: Any, keys: Any, values: Any) -> Any:
    """Enter pairs in a table, and return which of them agree with all that it has been given."""
    earlier = table[keys]
    table[keys] = values
    return ((earlier < 0) | (earlier == values)) & (table[keys] == values)


def _moves(buffer: Buffer, old: Access, new: Access, cell: int) -> Any:
    """Return the old and the new cells of one pair, wherever the old access is legal."""
    is_inside = (old.addresses >= 0) & (old.addresses + old.bits <= bits_in(buffer))
    is_legal = old.active & is_inside.all(axis=-1, keepdims=True)
    starts, step = (
        (old.addresses[..., :1], old.alignment) if old.rows is None else (old.rows, _ROW_ALIGNMENT)
    )
    is_legal = is_legal & (starts % (8 * step) == 0).all(axis=-1, keepdims=True)
    is_misaligned = new.addresses[..., :1] % (8 * new.alignment) != 0
    if new.rows is not None:
        # TVM's own schedules have fragments that are aligned only as their rows are.
        was_aligned = not (is_legal & (old.addresses[..., :1] % (8 * old.alignment) != 0)).any()
        has_misaligned_row = (new.rows % (8 * _ROW_ALIGNMENT) != 0).any(axis=-1, keepdims=True)
        is_misaligned = is_misaligned & was_aligned | has_misaligned_row
    if (is_legal & is_misaligned).any():
        raise InvalidRewrite(buffer.name, "an access is no longer aligned")
    cells = (each_with(each.addresses // cell, np.arange(old.bits // cell)) for each in (old, new))
    if is_legal.all():
        return np.stack([each.ravel() for each in np.broadcast_arrays(*cells)])
    is_legal, *whole = np.broadcast_arrays(is_legal, *cells)
    return np.stack([each[is_legal] for each in whole])


def bits_in(buffer: Buffer) -> int:
    return math.prod(map(int, buffer.ty.shape)) * element_bits(buffer.ty.dtype.dtype)


def _require_same_values(
    layouts: tuple[Accesses, Accesses], buffers: tuple[Buffer, Buffer], cell: int, places: Any
) -> None:
    """Check that each element that is read has been stored at its new place."""
    expected, actual = (
        stored(
            each.evaluator, each.program.writes[key(root)], root, each.memory, each is layouts[1]
        )
        for each, root in zip(layouts, buffers, strict=True)
    )
    expected = expected.where(np.isin(expected.addresses // cell, np.flatnonzero(places >= 0)))
    moved = places[expected.addresses // cell] * cell + expected.addresses % cell
    actual = actual.where(np.isin(actual.addresses // cell, places[places >= 0]))
    require_same(buffers[0], expected._replace(addresses=moved), actual)
