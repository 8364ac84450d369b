"""The instructions that copy from global to shared memory without registers, one module each.

To add one, subclass ``AsyncCopyInstruction``, list it here, and name it in the ``MemoryModel`` of
the devices that have it, in ``devices.py``. For ``check`` to run it, add it under ``simulate/``.
"""

from ....devices import MemoryModel
from .base import AsyncCopyInstruction
from .cp_async import CpAsync
from .lds import GlobalLoadLds

_BY_NAME = {"cp.async": CpAsync, "global_load_lds": GlobalLoadLds}


def instruction_for(memory: MemoryModel) -> AsyncCopyInstruction | None:
    """Return the device's instruction for async copies, or None if it has none."""
    return _BY_NAME[memory.direct_copy](memory) if memory.direct_copy else None
