"""Runs the two proofs about a kernel's rings: that they are drained, and where they are dead."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from tvm.ir import Var
from tvm.tirx import Stmt

from ....errors import Unprovable
from ....ir.tensor_maps import TensorMap
from ....ir.tree import Path
from ...indices import IndexExprs
from ...locals import scalar_locals
from ...outline import AsyncCall, Outline
from .drain import Drain, events_of, is_load
from .program import Assign, Event, Program
from .reads import Reads
from .refills import Refills
from .search import explore
from .terms import Translator
from .timeline import Timeline


class Rings:
    """The rings of one kernel, given its ``uses`` of mbarriers."""

    def __init__(
        self,
        kernel: Stmt,
        outline: Outline,
        uses: Sequence[AsyncCall],
        maps: Mapping[Var, TensorMap],
        indices: IndexExprs,
    ) -> None:
        if outline.threads is None:
            raise Unprovable("the block's size is not constant", "ring-block-size")
        self.kernel, self.uses, self.threads = kernel, uses, outline.threads
        self.translator = Translator(outline, indices, scalar_locals(kernel))
        self.events = events_of(uses, maps, self.translator)

    def timeline(self) -> Timeline | None:
        """Follow every mbarrier through loops of known lengths, or raise ``Unprovable``.

        Return None if the kernel can run in too many ways.
        """
        observer = Timeline(self.uses, self.translator.outline)
        events = {path: [event] for path, event in self.events.items()}
        explore(Program(self.kernel, self.translator, events, True), self.threads, observer)
        return None if observer.has_given_up else observer

    def show(self, observer: Drain) -> None:
        """Show an observer the mbarriers of loads in every launch, or raise ``Unprovable``.

        Other mbarriers, such as those that tell a producer of an empty stage, only delay threads.
        """
        # The states of a ring that is in doubt may never repeat, so the search restarts without it.
        while followed := observer.drop_hopeless():
            events = {path: [event] for path, event in self._uses_of(followed)}
            explore(Program(self.kernel, self.translator, events), self.threads, observer)
            if not observer.has_given_up:
                break

    def _uses_of(self, mbarriers: Collection[int | None]) -> Iterator[tuple[Path, Event]]:
        for path, event in self.events.items():
            if event.what.mbarrier in mbarriers and event.what.operation.kind != "inval":
                yield path, event

    def dead_at(self, buffers: Collection[int], calls: Sequence[AsyncCall]) -> dict[int, set[Path]]:
        """Return, for some of ``buffers``, the barriers at which their contents are dead."""
        reads, followed = Reads(self.kernel, calls, self.translator), []
        events: dict[Path, list[Event | Assign]] = {}
        mbarriers = {call.mbarrier for call in self.uses if call.memory in buffers}
        for path, event in self._uses_of(mbarriers):
            destination = (reads.address(event.what),) if is_load(event.what) else ()
            events[path] = [event._replace(operands=(*event.operands, *destination))]
        for buffer in buffers:
            with suppress(Unprovable):
                for path, read in list(reads.of(buffer)):
                    events.setdefault(path, []).append(read)
                followed.append(buffer)
        observer = Refills(self.uses, self.translator.outline)
        if followed:
            explore(Program(self.kernel, self.translator, events), self.threads, observer)
        return {buffer: observer.dead_at(buffer) for buffer in followed}
