"""The limits, the occupancy model and the memory model of each kind of GPU."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

KIB = 1024


@dataclass(frozen=True)
class Multiprocessor:
    """One SM. A block takes its own bytes plus ``reserved``, rounded up to a ``granule``."""

    shared_bytes: int
    granule: int
    reserved: int
    max_blocks: int
    max_threads: int
    warp: int = 32

    def blocks(self, size: int, threads: int | None, registers: int | None = None) -> int:
        """Return how many blocks fit on the SM at once, if each has ``size`` shared bytes.

        ``registers`` is the count for one thread, and applies only to NVIDIA's GPUs.
        """
        taken = -(-(size + self.reserved) // self.granule) * self.granule
        by_bytes = self.shared_bytes // taken if taken else self.max_blocks
        warps = self.max_threads // self.warp
        if registers:
            # Each quarter of an SM has 512 registers for each lane, allocated eight at a time.
            allocated = -(-registers // 8) * 8
            warps = min(warps, 4 * (512 // allocated))
        warps_per_block = -(-(threads or 1) // self.warp)
        return min(self.max_blocks, by_bytes, warps // warps_per_block)

    def room(self, blocks: int) -> int:
        """Return the most bytes that each of ``blocks`` blocks can have."""
        return self.shared_bytes // blocks // self.granule * self.granule - self.reserved


@dataclass(frozen=True)
class MemoryModel:
    """How memory serves a warp. All sizes are in bytes.

    - Shared memory has ``banks`` banks, each one ``word`` wide.
    - ``widest`` is the most that one lane can access with one instruction.
    - Global memory is read one ``sector`` at a time.
    - ``direct_copy`` names the instruction that copies from global to shared memory without going
      through registers, and ``direct_sizes`` are the sizes that it supports.
    - ``wide_reads`` is the order in which groups of four lanes are served, when each lane reads
      ``widest`` bytes.
    """

    warp: int = 32
    banks: int = 32
    word: int = 4
    widest: int = 16
    sector: int = 32
    direct_copy: str = ""
    direct_sizes: tuple[int, ...] = ()
    wide_reads: tuple[int, ...] = (0,)

    @property
    def row(self) -> int:
        """The bytes after which the banks repeat."""
        return self.banks * self.word


@dataclass(frozen=True)
class Backend:
    """What one of TVM's code generators can do with a pool.

    - ``dynamic`` says when a pool is dynamic: if any of its buffers was declared so, only if it has
      to be, or never.
    - ``access`` says how a buffer reaches the pool: through a typed pointer, by indexing the pool's
      words, or by indexing an array of its own element type. In the last two cases the pool may
      consist of several arrays.
    - ``widest_word`` is the most bytes in an element of the pool. A back end that emits no
      alignment gets wide elements, which align the pool.
    - ``stored_as`` maps a lane's type and a number of lanes to those that take their room.
    - ``proves_uniformity``: its compiler checks that barriers are in uniform control flow, and does
      not accept ``tvm_thread_invariant`` as proof.
    - ``splits_pool``: a static pool is declared as several arrays, where its plan allows.
    - ``lacks_nibbles``: it cannot declare a pointer to a 4-bit type.
    - ``lacks_scalar_views``: it cannot access a buffer of vectors through a view of their lanes.
    """

    dynamic: Literal["as-declared", "if-needed", "never"]
    access: Literal["pointers", "words", "elements"] = "pointers"
    widest_word: int = 1
    stored_as: Callable[[str, int], tuple[str, int]] = lambda lane, lanes: (lane, lanes)
    proves_uniformity: bool = False
    lacks_nibbles: bool = False
    splits_pool: bool = False
    lacks_scalar_views: bool = False


@dataclass(frozen=True)
class Device:
    """One kind of GPU.

    ``limit`` is the most shared bytes that a block may use. A pool above ``static_limit`` must be
    dynamic.
    """

    name: str
    backend: Backend
    limit: int
    static_limit: int
    multiprocessor: Multiprocessor | None = None
    known: bool = True
    """Whether ``limit`` is known for this device, and not just assumed."""
    generation: int | None = None
    """The compute capability, such as 80 for sm_80. Only NVIDIA's devices have one."""
    memory: MemoryModel = MemoryModel()
    fence: tuple[str, int, str] | None = None
    """If a barrier orders no memory: the intrinsic to run before it, its operand and its type."""
    max_threads: int | None = 1024


# These three follow PrintType in each of TVM's code generators, and the languages' own sizes.
def _in_cuda(lane: str, lanes: int) -> tuple[str, int]:
    return "uint16" if lane == "bool" and lanes > 1 else lane, lanes


def _in_opencl(lane: str, lanes: int) -> tuple[str, int]:
    is_widened = lane in ("int1", "uint1") or (lane == "bool" and lanes > 1)
    return "uint32" if is_widened else lane, 4 if lanes == 3 else lanes


def _in_metal(lane: str, lanes: int) -> tuple[str, int]:
    is_padded = lanes == 3 and "float" not in lane  # only floats get the packed types
    return "bool" if lane in ("int1", "uint1") else lane, 4 if is_padded else lanes


BACKENDS = {
    "cuda": Backend("as-declared", stored_as=_in_cuda, splits_pool=True),
    # TVM casts a typed pointer to the global address space, and calls dynamic LDS experimental.
    # LLVM splits a volatile vector of bytes, so the words are as wide as the buffers allow.
    "rocm": Backend("if-needed", "words", widest_word=4),
    # TVM turns a dynamic buffer into a private array.
    "opencl": Backend("never", widest_word=64, stored_as=_in_opencl, lacks_nibbles=True),
    "metal": Backend(
        "never", widest_word=16, stored_as=_in_metal, lacks_nibbles=True, lacks_scalar_views=True
    ),
    # WGSL has no pointer casts, and a store of part of a word would race.
    "webgpu": Backend("never", "elements", proves_uniformity=True),
}
OPT_IN_BYTES = 48 * KIB
"""On CUDA, the most that can be static, and the most that a launch gets unless it opts in."""
BROWSER_BYTES = 16 * KIB
"""What WebGPU guarantees a workgroup. TVM's web runtime asks for twice that."""
_CUDA = {
    f"sm_{number}": multiprocessor
    for numbers, multiprocessor in {
        (70, 72): Multiprocessor(96 * KIB, 256, 0, 32, 2048),
        (75,): Multiprocessor(64 * KIB, 256, 0, 16, 1024),
        (80,): Multiprocessor(164 * KIB, 128, KIB, 32, 2048),
        (86, 88): Multiprocessor(100 * KIB, 128, KIB, 16, 1536),
        (87,): Multiprocessor(164 * KIB, 128, KIB, 16, 1536),
        (89, 120, 121): Multiprocessor(100 * KIB, 128, KIB, 24, 1536),
        (90, 100, 103): Multiprocessor(228 * KIB, 128, KIB, 32, 2048),
        # A launch can ask for 328 KiB on sm_107, in an "oversized" mode that TVM does not use.
        (107,): Multiprocessor(228 * KIB, 128, KIB, 16, 1024),
        (101, 110): Multiprocessor(228 * KIB, 128, KIB, 24, 1536),
    }.items()
    for number in numbers
}
_AMPERE = MemoryModel(direct_copy="cp.async", direct_sizes=(4, 8, 16))
GUESSED_ARCH = "sm_50"
"""The architecture that TVM assumes when it has neither a GPU nor an ``arch``."""
_OPENCL_DEFAULT = 16 * KIB
_ROCM = {
    "gfx90a": Multiprocessor(64 * KIB, 512, 0, 32, 2048, warp=64),
    "gfx942": Multiprocessor(64 * KIB, 512, 0, 32, 2048, warp=64),
    "gfx950": Multiprocessor(160 * KIB, 1280, 0, 32, 2048, warp=64),
}
# Banks and phases are from AMD's guide to Composable Kernel, and its measurements of each chip.
_PAIRED = 0, 5, 1, 4, 2, 7, 3, 6
_CDNA = MemoryModel(warp=64, sector=64, wide_reads=_PAIRED)
_CDNA3 = replace(_CDNA, sector=128, direct_copy="global_load_lds", direct_sizes=(4,))
_CDNA4 = replace(_CDNA3, banks=64, direct_sizes=(4, 16), wide_reads=(0, 3, 5, 6, 1, 2, 4, 7))
_RDNA, _RDNA4 = MemoryModel(sector=128, wide_reads=_PAIRED), MemoryModel(sector=128)
ASSUMED_MEMORY = "metal", "opencl", "webgpu"
"""The targets that do not name their chip, so their memory model is only assumed."""
# For each generation, the instruction that waits for LDS accesses and nothing else. The encoding of
# the counters is from LLVM's AMDGPUBaseInfo.
_LDS_FENCES = {
    **dict.fromkeys((6, 7, 8), ("llvm.amdgcn.s.waitcnt", 0x007F, "int32")),
    **dict.fromkeys((9, 10), ("llvm.amdgcn.s.waitcnt", 0xC07F, "int32")),
    11: ("llvm.amdgcn.s.waitcnt", 0xFC07, "int32"),
    12: ("llvm.amdgcn.s.wait.dscnt", 0, "int16"),
}


def device(kind: str, attributes: Mapping[str, Any]) -> Device | None:
    """Return the device of a target, or None if its kind is not supported."""
    if kind not in BACKENDS:
        return None
    if kind == "cuda":
        return _nvidia(str(attributes.get("arch", "")))
    limit = int(attributes["max_shared_memory_per_block"])
    if kind == "rocm":
        return _amd(str(attributes["mcpu"]), limit)
    if kind == "opencl":
        known = limit != _OPENCL_DEFAULT
        return Device(kind, BACKENDS[kind], limit, limit, known=known, max_threads=None)
    return Device(kind, BACKENDS[kind], limit, limit)


@cache
def _nvidia(arch: str) -> Device:
    """Return the device for a CUDA architecture.

    The target's max_shared_memory_per_block is ignored, as it is usually just the static limit.
    """
    sm = _CUDA.get(re.sub("[af]$", "", arch))
    generation = int(re.sub(r"\D", "", arch) or 0)
    limit = sm.room(1) if sm else OPT_IN_BYTES
    known = sm is not None or 0 < generation < 70  # before Volta, no block can opt in to more
    memory = _AMPERE if generation >= 80 else MemoryModel()
    return Device(arch, BACKENDS["cuda"], limit, OPT_IN_BYTES, sm, known, generation, memory)


def _amd(chip: str, stated_limit: int) -> Device:
    """Return the device for an AMD chip. One that is not in our table gets ``stated_limit``."""
    unit = _ROCM.get(chip)
    match = re.search(r"gfx(1\d|\d)", chip)
    generation = int(match[1]) if match else 9
    limit = unit.room(1) if unit else stated_limit
    fence = _LDS_FENCES[max(6, min(generation, 12))]
    known = unit is not None or generation < 12 or chip.startswith("gfx120")
    if chip == "gfx942":
        memory = _CDNA3
    elif chip == "gfx950":
        memory = _CDNA4
    elif generation < 10:
        memory = _CDNA
    else:
        memory = _RDNA if generation < 12 else _RDNA4
    return Device(chip, BACKENDS["rocm"], limit, limit, unit, known, memory=memory, fence=fence)
