"""Proves that a mapping lets each thread copy contiguous, aligned chunks with one instruction."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import ir
from tvm.ir import Expr, Var

from ...analysis.affine import Affine
from ...analysis.indices import defining_value
from ...analysis.points import Points
from ...errors import Unprovable
from ...ir import tree
from ...ir.bindings import inliner
from ...ir.sizes import element_bytes
from ...ir.vectors import first_index, is_contiguous
from ..analyzed import AnalyzedKernel
from ..memory.traffic import IDLE
from .async_copies import Annotation
from .instructions.base import AsyncCopyInstruction, DestinationLayout
from .mappings import Mapping, rank
from .nests import Nest

# To swizzle a wave's sources, its index is written out in each use of a thread index. TVM's
# simplifier is slow on expressions that are longer than this.
MAX_SWIZZLED_NODES = 2_000


class ChunkProver:
    """Evaluates the addresses of all of one nest's elements, and tests mappings against them."""

    def __init__(
        self,
        kernel: AnalyzedKernel,
        nest: Nest,
        original: Nest,
        instruction: AsyncCopyInstruction,
    ) -> None:
        """Take a contiguous ``nest`` that converts nothing. It may be split from ``original``."""
        assert nest.load and original.load
        self.original_index = original.load.source.indices[0]
        self.kernel, self.nest, self.instruction = kernel, nest, instruction
        self.source, self.mask = nest.load.source, nest.load.mask
        self.source_unit = element_bytes(self.source.source)
        self.points = Points(kernel.affine, nest.axes)
        self.active = self.points.where(nest.predicates)
        self.destinations, self.origin = self._bytes(nest.destination)
        self.sources, self.source_terms = self._bytes(self.source)

    def _bytes(self, element: ir.TensorLoad) -> tuple[Any, Affine]:
        """Return the known part of an address at each element, and the rest, both in bytes."""
        offsets, terms = self.points.split(first_index(element.indices[0]))
        unit = element_bytes(element.source)
        return offsets * unit, terms.scaled(unit)

    @cached_property
    def _inputs(self) -> list[Any]:
        """The values that must be the same throughout a chunk, for its unknown parts to be."""
        unknown = [term.part for term in self.source_terms.terms]
        return [values for expr in unknown for values in self.points.inputs(expr)]

    @cached_property
    def _conditions(self) -> list[Any]:
        conditions = [*self.nest.predicates, *([] if self.mask is None else [self.mask])]
        return [values for expr in conditions for values in self.points.inputs(expr)]

    def prove(self, mapping: Mapping, slots: Any, portable: Callable[[], Nest | str]) -> Annotation:
        """Return the annotation that copies each group of ``slots``, or raise ``Unprovable``.

        ``portable`` gives the nest as any thread can run it, which few instructions need to know.
        """
        size, firsts = self.nest.width * mapping.group, slots[..., 0]
        if mapping.group > 1:
            self._require_contiguous(slots[firsts != IDLE])
        active = (firsts != IDLE) & self.active[firsts]
        offsets = self.destinations[firsts]
        if (offsets[active] % size).any() or any(t.factor % size for t in self.origin.terms):
            raise Unprovable(
                f"its destination cannot be proved aligned to {size} bytes",
                "copy-destination-alignment",
            )
        alignment = self.instruction.source_alignment(size)
        parameters = self._parameters_to_test(self.sources[firsts][active], alignment)
        if not parameters and self._stock_alignment >= alignment:
            alignment = 0
        destination = DestinationLayout(
            offsets, active, self.origin, lambda: self._is_interchangeable(portable())
        )
        wave = self.instruction.wave_span(destination, size)
        return Annotation(size, mapping.group, rank(self.nest.threads), alignment, parameters, wave)

    def _require_contiguous(self, groups: Any) -> None:
        """Check that the elements in each row of ``groups`` act as one."""

        def agree(values: Any, rows: Any) -> bool:
            return bool((values[rows] == values[rows[:, :1]]).all())

        if not all(agree(values, groups) for values in self._conditions):
            raise Unprovable(
                "its mask may differ between neighbouring elements", "copy-mask-varies"
            )
        groups, steps = groups[self.active[groups[:, 0]]], np.arange(groups.shape[1])
        are_runs = (
            (offsets[groups] == offsets[groups[:, :1]] + steps * self.nest.width).all()
            for offsets in (self.destinations, self.sources)
        )
        if not all(are_runs) or not all(agree(values, groups) for values in self._inputs):
            raise Unprovable(
                "its elements are not contiguous in both global and shared memory",
                "copy-not-contiguous",
            )
        loops = [axis.variable for axis in self.nest.loops]
        if not self.kernel.ranges.is_exact(self.nest.expressions, loops):
            raise Unprovable(
                "it computes on loop variables with arithmetic that wraps or rounds",
                "copy-inexact-index",
            )

    def _parameters_to_test(self, offsets: Any, alignment: int) -> tuple[Var, ...]:
        """Return parameters such that the source is aligned if its pointer and all of these are."""
        count = -(-alignment // self.source_unit)
        unaligned = [term for term in self.source_terms.terms if term.factor % alignment]

        def is_enough(parameters: set[Var]) -> bool:
            multiples = frozenset((parameter, count) for parameter in parameters)
            for term in unaligned:
                known = self.kernel.ranges.alignment(term.part, multiples)
                if term.factor // term.step * known % alignment:
                    return False
            return True

        candidates = self.kernel.parameters_in([term.part for term in unaligned])
        needed = set(candidates)
        if (offsets % alignment).any() or not is_enough(needed):
            raise Unprovable(
                f"its source cannot be proved aligned to {alignment} bytes", "copy-source-alignment"
            )
        for spare in candidates:
            if is_enough(needed - {spare}):
                needed.remove(spare)
        return tuple(parameter for parameter in candidates if parameter in needed)

    @cached_property
    def _stock_alignment(self) -> int:
        """The alignment that stock TVM already demands of the source's pointer.

        Its code generator loads a vector whole only if it sees that the index is a multiple of the
        lanes. It does not see through a local, or through a binding that holds a load.
        """
        index = self.original_index
        if (lanes := index.ty.dtype.lanes) == 1 or not is_contiguous(index):
            return self.source_unit
        definitions = self.kernel.outline.definitions

        def visible_value(var: Var) -> Expr | None:
            value = defining_value(var, definitions)
            is_hidden = value is None or tree.is_buffer(var) or tree.find_all(value, ir.TensorLoad)
            return None if is_hidden else value

        known = tvm.sym.Analyzer().modular_set(inliner(visible_value)(first_index(index)))
        is_whole = known.coeff % lanes == 0 and known.base % lanes == 0
        # A vector of six or seven lanes is aligned only to a power of two that divides it.
        return self.source_unit * (lanes & -lanes) if is_whole else self.source_unit

    def _is_interchangeable(self, portable: Nest | str) -> bool:
        """Return whether any thread that takes part can do the work of another that does."""
        if isinstance(portable, str):
            return False
        nodes = len(tree.find_all(portable.index, Expr)) * len(tree.find_all(portable.value, Var))
        # Under any other predicate, it is not known which threads take part.
        return nodes <= MAX_SWIZZLED_NODES and all(
            self.points.values(predicate) is not None
            or self.kernel.invariance.is_uniform(predicate)
            for predicate in self.nest.predicates
        )
