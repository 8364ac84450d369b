"""What each kind of GPU allows, and how many blocks one of its SMs holds."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

KIB = 1024


@dataclass(frozen=True)
class Multiprocessor:
    """One SM. A block takes its own bytes plus ``reserved``, rounded up to a ``granule``."""

    shared_bytes: int
    granule: int
    reserved: int
    most_blocks: int
    most_threads: int

    def blocks(self, size: int, threads: int | None) -> int:
        """Registers are not known before code generation, so they are not counted."""
        taken = -(-(size + self.reserved) // self.granule) * self.granule
        by_bytes = self.shared_bytes // taken if taken else self.most_blocks
        by_threads = self.most_threads // 32 // -(-(threads or 1) // 32)
        return min(self.most_blocks, by_bytes, by_threads)

    def room(self, blocks: int) -> int:
        """Return the most bytes that each of ``blocks`` blocks can have."""
        return self.shared_bytes // blocks // self.granule * self.granule - self.reserved


@dataclass(frozen=True)
class Backend:
    """What a code generator can do with a pool.

    One that declares no alignment gets a pool of vectors, at most ``widest_word`` bytes each.
    """

    has_dynamic: bool
    widest_word: int = 1


@dataclass(frozen=True)
class Device:
    """``limit`` is the most that a block may use; past ``static_limit`` it must be dynamic."""

    name: str
    backend: Backend
    limit: int
    static_limit: int
    multiprocessor: Multiprocessor | None = None
    known: bool = True


BACKENDS = {
    "cuda": Backend(has_dynamic=True),
    "opencl": Backend(has_dynamic=False, widest_word=64),
}
_CUDA_STATIC_LIMIT = 48 * KIB
_CUDA = {
    "sm_70": Multiprocessor(96 * KIB, 256, 0, 32, 2048),
    "sm_75": Multiprocessor(64 * KIB, 256, 0, 16, 1024),
    "sm_80": Multiprocessor(164 * KIB, 128, KIB, 32, 2048),
    "sm_86": Multiprocessor(100 * KIB, 128, KIB, 16, 1536),
    "sm_89": Multiprocessor(100 * KIB, 128, KIB, 24, 1536),
    "sm_90": Multiprocessor(228 * KIB, 128, KIB, 32, 2048),
    "sm_100": Multiprocessor(228 * KIB, 128, KIB, 32, 2048),
    "sm_120": Multiprocessor(100 * KIB, 128, KIB, 24, 1536),
}


def device(kind: str, attributes: Mapping[str, Any]) -> Device | None:
    """Return the device of a target, or None if we do not serve its kind."""
    if kind not in BACKENDS:
        return None
    if kind != "cuda":
        limit = int(attributes["max_shared_memory_per_block"])
        return Device(kind, BACKENDS[kind], limit, limit)
    # Here max_shared_memory_per_block is usually the static limit, so it is not read.
    arch = str(attributes.get("arch", ""))
    sm = _CUDA.get(re.sub("[af]$", "", arch))
    limit = sm.room(1) if sm else _CUDA_STATIC_LIMIT
    return Device(arch, BACKENDS[kind], limit, _CUDA_STATIC_LIMIT, sm, known=sm is not None)
