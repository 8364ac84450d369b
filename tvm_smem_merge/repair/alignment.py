"""Splits each misaligned vector store into scalar stores, and refuses a misaligned instruction.

    s[ramp(row * 33 + column * 4, 1, 4)] = v          four stores, as odd rows are misaligned

``storage_align`` makes such rows. TVM's code generators split a vector load that they cannot prove
aligned, but they emit any contiguous store as one instruction.
"""

from collections.abc import Iterator

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Stmt

from ..analysis.hazards.regions import Region, Regions
from ..analysis.indices import IndexExpr
from ..analysis.outline import Access, MemoryEffect
from ..errors import UnsafeKernelError
from ..ir import tree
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
        if _is_misaligned(regions, regions.of(effect), alignment):
            yield effect, access, alignment


def _is_misaligned(regions: Regions, region: Region, alignment: int) -> bool:
    """Return whether some thread's address is misaligned, whatever the kernel's inputs.

    The author may know that a parameter or a loaded value is a suitable multiple. But no value that
    all threads share can align addresses that differ in their low bits.
    """
    if region.start is None:
        return False
    inputs = [each for each in region.start.variables & region.variables if not _is_counter(each)]
    if not all(each.uniform for each in inputs):
        return False
    points = regions.alone(region)[0]
    remainders = np.unique(points.flat(points.starts) % alignment)
    return len(remainders) > 1 if inputs else bool(remainders.any())


def _is_counter(variable: IndexExpr) -> bool:
    return variable.values is not None or variable.depth not in (None, -1)


def _split(store: Stmt) -> list[Stmt]:
    """Return a store of a contiguous vector as a store of each lane."""
    assert isinstance(store, tirx.BufferStore) and isinstance(store.indices[0], tirx.Ramp)
    ramp = store.indices[0]
    # Both are evaluated first, as they may read the lanes that are stored.
    first, value = ir.Var("first", ramp.base.ty), ir.Var("lanes", store.value.ty)
    width = store.buffer.ty.dtype.dtype.lanes
    statements: list[Stmt] = [tirx.Bind(first, ramp.base), tirx.Bind(value, store.value)]
    for lane in range(ramp.ty.dtype.lanes):
        part = tirx.Shuffle([value], [*range(lane * width, (lane + 1) * width)])
        statements.append(tirx.BufferStore(store.buffer, part, [first + lane], store.span))
    return statements
