"""Splits each misaligned vector store into scalar stores, and refuses a misaligned instruction.

    s[ramp(row * 33 + column * 4, 1, 4)] = v          four stores, as odd rows are misaligned

``storage_align`` makes such rows. TVM's code generators split a vector load that they cannot prove
aligned, but they emit any contiguous store as one instruction.
"""

from collections.abc import Iterator

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Stmt

from ..analysis.hazards.regions import Regions
from ..analysis.indices import IndexExpr
from ..analysis.outline import Access, MemoryEffect
from ..errors import UnsafeKernelError
from ..ir import tree
from ..ir.vectors import run_of
from .repairs import Repair, Repaired


def with_aligned_stores(kernel: Stmt, regions: Regions) -> Repaired | None:
    """Return the kernel with no misaligned store, or None if it has none.

    Raise UnsafeKernelError if an instruction such as ``cp.async`` is misaligned.
    """
    stores: dict[tree.Path, Repair] = {}
    for effect, access, alignment in _misaligned(regions):
        stmt = tree.at(kernel, access.path)
        location = tree.location(stmt)
        if access.form != "plain":
            where = f" at {location}" if location else ""
            raise UnsafeKernelError(
                f"an instruction{where} needs addresses in {access.buffer.name!r} that are "
                f"multiples of {alignment} bytes, but some threads give it others. "
                f"Pad the buffer's rows by a multiple of {alignment} bytes, or not at all."
            )
        if isinstance(stmt, tirx.BufferStore):
            description = f"a store of {alignment} bytes is misaligned, so it is split"
            stores[access.path] = Repair(effect.buffer, description, location)
    if not stores:
        return None
    return Repaired(tree.edited(kernel, ((path, _split) for path in stores)), [*stores.values()])


def _misaligned(regions: Regions) -> Iterator[tuple[MemoryEffect, Access, int]]:
    """Yield each access that is misaligned for some thread, with the alignment that it needs."""
    for effect in regions.outline.wide_effects:
        if not (access := effect.access()):
            continue
        # An accumulator is stored lane by lane, so only the loads of fragments need whole rows.
        is_exempt = access.form == ("fragment" if access.writes else "plain")
        alignment = 16 if access.form == "fragment" else min(access.width & -access.width, 16)
        if is_exempt or alignment <= access.unit:
            continue
        terms = (*access.base, (access.index, access.unit), (access.pitch, access.unit))
        if all(regions.ranges.alignment(count) * unit % alignment == 0 for count, unit in terms):
            continue
        is_wrong = _is_always_misaligned(regions, effect, alignment)
        if is_wrong or (
            access.form == "plain" and _seems_misaligned(regions, effect, alignment, access.unit)
        ):
            yield effect, access, alignment


def _is_always_misaligned(regions: Regions, effect: MemoryEffect, alignment: int) -> bool:
    """Return whether an access that is sure to happen is misaligned, whatever the kernel's inputs.

    The author may know that a parameter or a loaded value is a suitable multiple. But no value that
    all threads share can align addresses that differ in their low bits.
    """
    region = regions.of(effect)
    if region.start is None or not regions.knows_every_predicate(effect):
        return False
    inputs = [each for each in region.start.variables & region.variables if not _is_counter(each)]
    if not all(each.uniform for each in inputs):
        return False
    points = regions.alone(region)[0]
    remainders = np.unique(points.flat(points.starts) % alignment)
    return len(remainders) > 1 if inputs else bool(remainders.any())


def _seems_misaligned(regions: Regions, effect: MemoryEffect, alignment: int, unit: int) -> bool:
    """Return whether an access is misaligned with each unknown at 0, or in some row of a tile.

    An unknown offset that counts single elements is left to the author.
    """
    points, _, step = regions.alone(regions.of(effect))
    has_odd_rows = step > unit and step % alignment != 0
    return has_odd_rows or bool((points.flat(points.starts) % alignment).any())


def _is_counter(variable: IndexExpr) -> bool:
    return variable.values is not None or variable.depth not in (None, -1)


def _split(store: Stmt) -> list[Stmt]:
    """Return a store of a contiguous vector as a store of each lane."""
    assert isinstance(store, tirx.BufferStore) and isinstance(store.indices[0], tirx.Ramp)
    ramp = store.indices[0]
    count, dtype = ramp.ty.dtype.lanes, store.buffer.ty.dtype
    # Both are evaluated first, as they may read the lanes that are stored. The value goes through
    # a local, because CUDA's code generator cannot take a lane out of every type of vector.
    first, lanes = ir.Var("first", ramp.base.ty), tree.declared("lanes", count, dtype, "local")
    return [
        tirx.Bind(first, ramp.base),
        tirx.AllocBuffer(lanes),
        tirx.BufferStore(lanes, store.value, [run_of(tree.ZERO, count)], store.span),
        *(
            tirx.BufferStore(store.buffer, tirx.BufferLoad(lanes, [i]), [first + i], store.span)
            for i in range(count)
        ),
    ]
