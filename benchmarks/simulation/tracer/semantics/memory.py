"""Executes loads, stores and async copies."""

from functools import partial
from typing import Any

import numpy as np

from ..machine import Machine, Space
from .table import Modifiers, instruction

_TYPES = {"U8": "uint8", "S8": "int8", "U16": "uint16", "S16": "int16"}


def _elements(modifiers: Modifiers) -> tuple[np.dtype[Any], int]:
    """Return the type and the number of the elements that a thread moves."""
    dtype = np.dtype(next((_TYPES[word] for word in modifiers if word in _TYPES), "uint32"))
    return dtype, 4 if "128" in modifiers else 2 if "64" in modifiers else 1


def load(space: Space, machine: Machine, modifiers: Modifiers, d: str, address: str) -> None:
    """Load up to four registers."""
    dtype, count = _elements(modifiers)
    index = machine.access(space, address, dtype.itemsize * count) // dtype.itemsize
    for i in range(count):
        machine.write(d, machine.spaces[space].view(dtype)[index + i], i)


def store(space: Space, machine: Machine, modifiers: Modifiers, address: str, a: str) -> None:
    """Store up to four registers."""
    dtype, count = _elements(modifiers)
    index = machine.access(space, address, dtype.itemsize * count)[machine.lanes] // dtype.itemsize
    for i in range(count):
        values = machine.bits(a, i)[machine.lanes]
        machine.spaces[space].view(dtype)[index + i] = values.astype(dtype)


instruction("LDG")(partial(load, "global"))
instruction("LDS")(partial(load, "shared"))
instruction("LDL")(partial(load, "local"))
instruction("STG")(partial(store, "global"))
instruction("STS")(partial(store, "shared"))
instruction("STL")(partial(store, "local"))


@instruction("LDGSTS")
def copy_directly(
    machine: Machine, modifiers: Modifiers, destination: str, source: str, p: str = "PT"
) -> None:
    """Copy from global to shared memory, or write zeros where ``p`` fails.

    The copy lands at once, so a missing wait goes unseen here. ``check`` finds those.
    """
    _, count = _elements(modifiers)
    reading = machine.lanes & machine.predicate(p)
    read_at = machine.access("global", source, 4 * count, reading) // 4
    written_at = machine.access("shared", destination, 4 * count)[machine.lanes] // 4
    for i in range(count):
        words = machine.spaces["global"].view(np.uint32)[read_at + i] * reading
        machine.spaces["shared"].view(np.uint32)[written_at + i] = words[machine.lanes]
