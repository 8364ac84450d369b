"""Why a GPU, or TVM's runtime, would refuse to launch a kernel."""

import math
from collections.abc import Iterator, Sequence

from ...devices import OPT_IN_BYTES, Device

# From the table of compute capabilities in CUDA's programming guide, for the axes z, y and x.
_MAX_THREADS, _MAX_BLOCKS = (64, 1024, 1024), (65_535, 65_535, (1 << 31) - 1)


def shape_objections(device: Device, grid: Sequence[int], block: Sequence[int]) -> Iterator[str]:
    """Yield why the device would refuse this grid or block. Extents are in the order z, y, x."""
    if device.max_threads and (threads := math.prod(block)) > device.max_threads:
        yield f"a block has {threads:,} threads, but {device.name} allows {device.max_threads:,}"
    elif device.generation is not None:
        axes = ("thread", block, _MAX_THREADS), ("block", grid, _MAX_BLOCKS)
        for kind, extents, limits in axes:
            for axis, extent, limit in zip("zyx", extents, limits, strict=True):
                if extent > limit:
                    yield f"{kind}Idx.{axis} has extent {extent:,}, but CUDA allows {limit:,}"


def memory_objections(
    device: Device, limit_bytes: int | None, static: int, dynamic: int
) -> Iterator[str]:
    """Yield why a launch with these static and dynamic shared bytes would be refused.

    The option ``limit_bytes``, if set, replaces the device's limit.
    """
    limit, is_cuda = limit_bytes or device.limit, device.generation is not None
    if dynamic < 0:
        yield f"its dynamic shared memory is {dynamic:,} bytes"
    elif static + dynamic > limit and (device.known or limit_bytes):
        yield f"a block takes {static + dynamic:,} bytes of shared memory, over {limit:,}"
    elif is_cuda and static > OPT_IN_BYTES:
        yield f"a block takes {static:,} bytes of static shared memory, over {OPT_IN_BYTES:,}"
    elif is_cuda and dynamic < OPT_IN_BYTES < static + dynamic:
        yield (
            f"a block takes {static + dynamic:,} bytes of shared memory, but TVM's runtime opts in "
            f"to more than {OPT_IN_BYTES:,} only if the dynamic bytes alone reach that"
        )
