"""Lists the ways in which one copy can be made, with the modelled traffic of each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ...analysis.points import Points
from ...errors import Unprovable, refusal
from ...ir import tree
from ...ir.dtypes import whole_bytes
from ...ir.sizes import element_bytes
from ...ir.vectors import first_index, is_contiguous, lane
from ..analyzed import AnalyzedKernel
from ..memory import traffic
from ..memory.traffic import IDLE, Count
from .async_copies import Annotation
from .chunks import ChunkProver
from .emission import CopyPlan
from .instructions.base import AsyncCopyInstruction
from .mappings import Mapping, by_address
from .nests import Nest
from .portability import portable
from .recognition import Copy

# The model looks at this many of a copy's iterations, and takes the rest to be like them.
SAMPLED_ITERATIONS = 16


class _Stream(NamedTuple):
    """The bytes that one load or store of a nest uses at each element, or ``IDLE``."""

    addresses: Any
    width: int
    is_global: bool
    writes: bool


@dataclass(eq=False)
class Candidate:
    """A plan with its traffic, for all the times that a block runs the copy."""

    plan: CopyPlan
    sectors: Count
    accesses: float
    """The loads and stores that the block's warps issue."""
    requests: list[traffic.Request]
    """Those of them that are to shared memory."""

    @property
    def width(self) -> int:
        """The bytes that a thread accesses at once in shared memory."""
        return max((request.width for request in self.requests), default=1)


class Candidates:
    """Finds the best mapping of one copy for each width and instruction."""

    def __init__(self, kernel: AnalyzedKernel, copy: Copy) -> None:
        self.kernel, self.copy = kernel, copy
        self.whole = _Form(kernel, copy, copy.nest)
        self._split_forms: dict[int, _Form] = {}

    @cached_property
    def unchanged(self) -> Candidate:
        """The copy as it is."""
        return self.whole.candidate(Mapping())

    def remapped(self) -> Candidate:
        """Return the ordinary copy with its elements moved that takes the fewest sectors.

        Raise ``Unprovable`` if its elements cannot be moved.
        """
        form = self.whole
        if form.has_strided_source:  # a vector that strides through global memory gains nothing
            with contextlib.suppress(Unprovable):
                form = self._split(1)
        if isinstance(form.portable, str):
            raise Unprovable(form.portable)
        return min(map(form.candidate, form.by_global_address()), key=_by_traffic)

    def direct(
        self,
        instruction: AsyncCopyInstruction,
        size: int,
        may_move: bool,
        is_ideal: Callable[[Candidate], bool],
    ) -> list[Candidate]:
        """Return the async copies of ``size`` bytes that are worth comparing.

        They are the one in which each thread keeps its elements, and the best that moves them. The
        search ends at one that ``is_ideal``. If there is none at all, raise ``Unprovable``.
        """
        form = self._form_for(size)
        prover, group = form.prover(instruction), size // form.nest.width
        candidates, reasons = list[Candidate](), list[str]()

        def attempt(mapping: Mapping) -> bool:
            if not (mapping := replace(mapping, group=group)).fits(form.nest):
                return False
            slots = mapping.elements(form.nest)
            try:
                annotation = prover.prove(mapping, slots, lambda: form.portable)
            except Unprovable as reason:
                reasons.append(str(reason))
                return False
            candidates.append(form.candidate(mapping, slots, annotation))
            return is_ideal(candidates[-1])

        is_settled, kept = attempt(Mapping()), len(candidates)
        if not is_settled and may_move and isinstance(form.portable, Nest):
            for mapping in form.by_any_address():
                if attempt(mapping) or (
                    len(candidates) > kept and not candidates[-1].sectors.excess
                ):
                    break
        if not candidates:
            fallback = "its elements are not contiguous in both global and shared memory"
            why_not = reasons[-1] if reasons else refusal(fallback, "copy-no-groups")
            if isinstance(form.portable, str):
                why_not += f". It cannot be remapped, as {form.portable}"
            raise Unprovable(why_not)
        return candidates[:kept] + sorted(candidates[kept:], key=_by_traffic)[:1]

    def _form_for(self, size: int) -> _Form:
        """Return the nest with stores that are contiguous and no wider than ``size``."""
        nest = self.whole.nest
        scalar = whole_bytes(nest.value.ty.dtype.with_lanes(1))
        if nest.load is None:
            raise Unprovable("it converts or computes its values", "copy-converts")
        if scalar > size:
            raise Unprovable("its elements are wider than an async copy", "copy-wide-elements")
        if not all(map(is_contiguous, (nest.index, *nest.load.source.indices))):
            return self._split(1)
        # An instruction copies a power of two of bytes, so six lanes go two at a time.
        lanes = math.gcd(all_lanes := nest.value.ty.dtype.lanes, size // scalar)
        return self._split(lanes) if lanes < all_lanes else self.whole

    def _split(self, lanes: int) -> _Form:
        if lanes not in self._split_forms:
            nest = self.whole.nest.split(lanes, self.kernel.device.backend)
            self._split_forms[lanes] = _Form(self.kernel, self.copy, nest)
        return self._split_forms[lanes]


def _by_traffic(candidate: Candidate) -> tuple[float, float]:
    return candidate.sectors.actual, candidate.accesses


class _Form:
    """One nest for a copy, with its elements' addresses. They are guessed, for costs alone."""

    def __init__(self, kernel: AnalyzedKernel, copy: Copy, nest: Nest) -> None:
        self.kernel, self.copy, self.nest, self.memory = kernel, copy, nest, kernel.memory
        self.active = Points(kernel.affine, nest.axes).where(nest.predicates)
        loads = [nest.load.source] if nest.load else tree.find_all(nest.value, ir.TensorLoad)
        distinct = (each.key for each in dict.fromkeys(map(tvm_ffi.StructuralKey, loads)))
        self.loads = [load for load in distinct if not tree.is_local(load.source)]
        self.streams = [stream for load in self.loads for stream in self._streams(load, False)]
        self.streams += self._streams(nest.destination, True)
        self._prover: ChunkProver | None = None

    @cached_property
    def portable(self) -> Nest | str:
        """The nest as any thread can run it, or the reason why it must stay with its threads."""
        try:
            return portable(self.kernel, self.nest, self.copy.root)
        except Unprovable as reason:
            return str(reason)

    def prover(self, instruction: AsyncCopyInstruction) -> ChunkProver:
        self._prover = self._prover or ChunkProver(
            self.kernel, self.nest, self.copy.nest, instruction
        )
        return self._prover

    @property
    def has_strided_source(self) -> bool:
        elements = (*self.loads, self.nest.destination)
        return any(tree.is_global(e.source) and not is_contiguous(e.indices[0]) for e in elements)

    def _streams(self, element: ir.TensorLoad, writes: bool) -> Iterator[_Stream]:
        index, unit = element.indices[0], element_bytes(element.source) or 1
        lanes = index.ty.dtype.lanes
        parts = [lane(index, tirx.const(number, "int32")) for number in range(lanes)]
        if is_contiguous(index):
            parts, width = [first_index(index)], unit * lanes
        else:
            width = unit
        for part in parts:
            if part is not None:
                addresses = self.kernel.sampler.guess(part, self.nest.axes) * unit
                addresses -= addresses.min() // self.memory.row * self.memory.row
                addresses = np.where(self.active, addresses, IDLE)
                yield _Stream(addresses, width, tree.is_global(element.source), writes)

    def by_global_address(self) -> Iterator[Mapping]:
        """Yield mappings that follow the access to global memory that wastes the most sectors."""
        firsts = Mapping().elements(self.nest)[:SAMPLED_ITERATIONS, :, 0]

        def waste(stream: _Stream) -> float:
            return traffic.sectors(stream.addresses[firsts], stream.width, self.memory).excess

        streams = [stream for stream in self.streams if stream.is_global] or self.streams
        return by_address(self.nest, max(streams, key=waste).addresses)

    def by_any_address(self) -> list[Mapping]:
        """Return mappings that follow the destination, and then those that follow the source."""
        mappings = *by_address(self.nest, self.streams[-1].addresses), *self.by_global_address()
        return list(dict.fromkeys(mappings))

    def candidate(
        self, mapping: Mapping, slots: Any = None, annotation: Annotation | None = None
    ) -> Candidate:
        """Count the traffic of a mapping, whose ``slots`` may already be known."""
        firsts = (mapping.elements(self.nest) if slots is None else slots)[..., 0]
        sample = firsts[:SAMPLED_ITERATIONS]
        weight, memory = self.copy.runs * len(firsts) / len(sample), self.memory
        sectors, requests, accesses = np.zeros(2), [], 0.0
        for stream in self.streams:
            starts = np.where(sample == IDLE, IDLE, stream.addresses[sample])
            whole = traffic.Request(starts, stream.width * mapping.group, weight, stream.writes)
            for request in traffic.split(whole, memory.widest):
                if stream.is_global:
                    sectors += np.multiply(traffic.sectors(*request[:2], memory), weight)
                else:
                    requests.append(request)
                if stream.is_global or annotation is None:
                    accesses += traffic.active_warps(request.starts, memory) * weight
        may_move = mapping.is_remapping or (
            annotation and annotation.wave and annotation.wave.may_permute
        )
        nest = self.portable if may_move else self.nest
        assert isinstance(nest, Nest)
        plan = CopyPlan(self.copy, nest, mapping, annotation)
        return Candidate(plan, Count(*sectors.tolist()), accesses, requests)
