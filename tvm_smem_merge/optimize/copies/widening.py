"""Lets each thread of an ordinary copy compute neighbouring elements, and store them at once.

for member in range(8):
    gathered[member] = convert(A[tx * 8 + member])
a[tx * 8 : tx * 8 + 8] = gathered[0:8]
"""

from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.tirx import Stmt

from ...analysis.points import Points
from ...ir import tree
from ...ir.vectors import run_of
from ..analyzed import AnalyzedKernel
from ..memory.traffic import IDLE
from .mappings import Mapping, by_address, counter
from .nests import Nest


def with_wide_stores(kernel: AnalyzedKernel, nest: Nest) -> list[Stmt]:
    """Return a nest of scalars with the widest stores that it can have. It may be remapped."""
    if (mapping := _widest(kernel, nest)) is None:
        return [*nest.views, nest.statement()]
    number, count = counter("member"), mapping.group
    member = mapping.member(nest, number)
    first = member.substituted({number: tree.ZERO})
    local = tree.declared("gathered", count, nest.value.ty.dtype, "local")
    compute = tirx.BufferStore(local, member.value, [number], nest.span)
    gathered = tirx.BufferLoad(local, [run_of(tree.ZERO, count)])
    body = [
        tirx.AllocBuffer(local),
        tirx.For(number, 0, count, tirx.ForKind.UNROLLED, compute),
        tirx.BufferStore(
            nest.destination.source, gathered, [run_of(first.index, count)], nest.span
        ),
    ]
    return [*nest.views, first.around(tree.sequence(body))]


def _widest(kernel: AnalyzedKernel, nest: Nest) -> Mapping | None:
    """Return the mapping with the largest contiguous, aligned groups of equal predicates."""
    if nest.value.ty.dtype == "bool":
        return None  # CUDA has no wide vector of them
    points = Points(kernel.affine, nest.axes)
    (offsets, origin), active = points.split(nest.index), points.where(nest.predicates)
    conditions = [values for predicate in nest.predicates for values in points.inputs(predicate)]
    addresses = np.where(active, offsets - offsets.min(), IDLE)
    group = kernel.memory.widest // nest.width
    while group * nest.width >= kernel.memory.word and group > 1:
        for mapping in (replace(each, group=group) for each in by_address(nest, addresses)):
            if not mapping.fits(nest) or any(term.factor % group for term in origin.terms):
                continue
            slots = mapping.elements(nest)
            groups = slots[slots[..., 0] != IDLE]
            firsts = groups[:, :1]
            is_run = (offsets[groups] == offsets[firsts] // group * group + np.arange(group)).all()
            if is_run and all((values[groups] == values[firsts]).all() for values in conditions):
                return mapping
        group //= 2
    return None
