"""Asks the device's compiler to unroll the loops that read neighbouring elements of shared memory.

for d in range(64):                     #pragma unroll
    s[0] += a[row * 64 + d]             for (int d = 0; d < 64; ++d) ...

ptxas then fuses those reads into vectors. If nvcc unrolls such a loop only in part, it may step
through the buffer with a misaligned pointer, and ptxas fuses nothing.
"""

from collections.abc import Iterable, Iterator, Sequence

from tvm import tirx
from tvm.tirx import Buffer, Stmt

from ...ir import tree
from ...ir.tree import Path
from ..analyzed import AnalyzedKernel
from ..step import Proposal, Request, Step, Verdict

MAX_STATEMENTS = 1024


def loops_to_unroll(kernel: AnalyzedKernel, buffers: Iterable[Buffer]) -> list[Path]:
    """Return the loops around the reads of some buffers that unrolling would fuse."""
    compiler, paths = kernel.compiler, dict[Path, None]()
    for access in (access for buffer in buffers for access in kernel.table.of(buffer)):
        fusion = compiler.fusing_loop(access, kernel.memory.widest)
        nest = dict(compiler.unrolled_loops(access)) if fusion else {}
        if (
            nest
            and _size([*nest.values()][-1]) <= MAX_STATEMENTS
            and all(_is_left_to_the_compiler(kernel, path) for path in nest)
        ):
            paths |= dict.fromkeys(nest)
    return [*paths]


def propose_unrolling(kernel: AnalyzedKernel, request: Request) -> Iterator[Proposal[Path]]:
    """Offer each such loop. The cost model has already counted its reads as fused."""
    if request.options.optimize and kernel.device.generation is not None:
        verdict = Verdict("optimize", True, "loops are unrolled, so that their shared reads fuse")
        for path in loops_to_unroll(kernel, kernel.positions):
            yield Proposal((), [verdict], path, path=path, is_forced=True)


def apply_unrolling(kernel: AnalyzedKernel, paths: Sequence[Path]) -> Stmt:
    return tree.edited(kernel.stmt, [(path, _with_pragma) for path in paths])


UNROLLING = Step("unrolling", propose_unrolling, apply_unrolling)


def _size(stmt: Stmt) -> float:
    """Return how many simple statements there would be, with every loop unrolled."""
    if isinstance(stmt, tirx.For):
        return getattr(stmt.extent, "value", 1) * _size(stmt.body)
    return sum(map(_size, tree.children(stmt))) or float(not isinstance(stmt, tirx.Bind))


def _is_left_to_the_compiler(kernel: AnalyzedKernel, path: Path) -> bool:
    loop, parent = tree.at(kernel.stmt, path), tree.at(kernel.stmt, path[:-1])
    assert isinstance(loop, tirx.For)
    has_pragma = isinstance(parent, tirx.AttrStmt) and not tree.is_kernel(parent)
    return loop.kind == tirx.ForKind.SERIAL and not loop.annotations and not has_pragma


def _with_pragma(loop: Stmt) -> list[Stmt]:
    assert isinstance(loop, tirx.For)
    header = loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED
    return [tirx.For(*header, loop.body, None, loop.annotations, loop.step, loop.span)]
