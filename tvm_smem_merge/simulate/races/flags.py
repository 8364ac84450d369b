"""Orders the threads of a block that signal each other through a flag in memory.

A strong write leaves a vector clock at its address, and a strong read of that address finds it.
These are the release and acquire patterns of PTX's memory model.
"""

from collections.abc import Hashable, Iterator

import numpy as np

from ..values import Array
from .access import ByteAccess, Strong
from .ordering import Clocks


class Flags:
    """The clocks that a block's strong writes have left in shared and in global memory."""

    def __init__(self, clocks: Clocks) -> None:
        self.clocks = clocks
        self._left: dict[tuple[Hashable, int], Array] = {}

    def observe(self, memory: Hashable, access: ByteAccess, strong: Strong) -> None:
        """Order the threads of a strong read after the writes that it has seen."""
        if not self._left:
            return
        for offset, threads in _by_address(access):
            if (memory, offset) in self._left:
                self.clocks.observe(threads, self._left[memory, offset], not strong.acquires)

    def publish(self, memory: Hashable, access: ByteAccess, strong: Strong) -> None:
        """Leave the clocks of a strong write's threads at its addresses.

        An atomic update also passes on the clock of the value that it replaces.
        """
        if not (strong.releases or self.clocks.has_fenced or self._left):
            return
        for offset, threads in _by_address(access):
            replaced = self._left.pop((memory, offset), ())
            clock = replaced if strong.is_update else ()
            for thread in threads.tolist():
                clock = self.clocks.publish(thread, clock, not strong.releases)
            if len(clock):
                self._left[memory, offset] = clock


def _by_address(access: ByteAccess) -> Iterator[tuple[int, Array]]:
    """Yield the offset of each element that is accessed, with the threads that access it."""
    for place in np.unique(access.places).tolist():
        yield place * access.size, access.owners[access.places == place]
