"""Shorthands for writing small kernels and for reading what was emitted."""

import re
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import tvm

from tvm_smem_merge import check
from tvm_smem_merge.ir.sizes import declared_bytes
from tvm_smem_merge.passes.lowering import build, device_functions, lower, without_compiling

FLAG = "tir.merge_static_smem"
OPTIONS = "tir.MergeSharedMemory"
ON = {FLAG: True}
STOCK = {"tirx.merge_static_smem": True}
ASYNC_COPY = {"tirx.use_async_copy": True}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def under(header, body):
    """Return a compound statement."""
    return f"{header}\n{textwrap.indent(body, '    ')}"


def script(body, threads=64, dtype="float32"):
    """Return a kernel of one block, with input A and output X of 8 rows, and an integer n.

    The line ``a: int8[64]`` allocates a shared buffer; ``dyn`` after it makes that dynamic.
    ``flip`` is the thread index reversed.
    """

    def allocation(line):
        scope = "shared.dyn" if line["dyn"] else "shared"
        return line.expand(rf'\g<name> = T.alloc_buffer((\g<size>,), "\g<dtype>", scope="{scope}")')

    shorthand = r"(?P<name>\w+): (?P<dtype>\w+)\[(?P<size>.+)\](?P<dyn> dyn)?$"
    body = re.sub(shorthand, allocation, textwrap.dedent(body).strip(), flags=re.MULTILINE)
    body = re.sub(r"\bsync\(\)", 'T.tvm_storage_sync("shared")', body)
    array = f'T.Buffer((8, {threads}), "{dtype}")'
    return f"""
@T.prim_func(s_tir=True)
def main(A: {array}, X: {array}, n: T.int32):
    bx = T.launch_thread("blockIdx.x", 1)
    tx = T.launch_thread("threadIdx.x", {threads})
    flip = T.meta_var({threads - 1} - tx)
{textwrap.indent(body, "    ")}
"""


def kernel(body, **shape):
    return tvm.script.from_source(script(body, **shape))


def config(**options):
    return {**ON, OPTIONS: options}


def source(func, config=ON, target="sm_80"):
    with without_compiling():
        return build(func, target, config).imports[0].inspect_source()


def pool_bytes(func, config=ON, target="sm_80"):
    kernels = device_functions(lower(func, target, config)).values()
    return max(declared_bytes(each.body) for each in kernels)


def offsets(func, config=ON):
    pointer = r"\* (\w+)_ptr = \(\([\w ]+\*\)\(&\(.*buf_shmem_?(\d*)\w*\)?\[(\d+)\]"
    found = re.findall(pointer, source(func, config))
    return {name: int(start or 0) + int(offset) for name, start, offset in found}


def python(program, **how):
    """Run a program in a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, **how
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def nvcc(code, folder, *flags):
    """Compile CUDA source, and return ptxas's report."""
    (folder / "kernel.cu").write_text(code)
    command = ["nvcc", "-cubin", "-Xptxas=-v", *(flags or ["-arch=sm_80"]), "kernel.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


TWO_PHASES = """
    a: float32[64]
    b: int32[64]
    a[tx] = A[0, tx]
    X[0, tx] = a[flip]
    b[tx] = T.Cast("int32", A[1, tx])
    X[1, tx] = T.Cast("float32", b[flip])
"""
# ``optimize`` makes a copy direct if it has a mask, so this one has a change to preview.
MASKED_PHASES = TWO_PHASES.replace("A[0, tx]", "T.if_then_else(n > 0, A[0, tx], 0.0)")


def tirx_kernel(body, threads=64, launched=None):
    """Return a kernel for the tirx pipeline, which adds no barriers and leaves loops as written."""
    text = script(body, threads).replace("(s_tir=True)", "")
    launch = (
        f"T.device_entry()\n    bx = T.cta_id([1])\n    tx = T.thread_id([{launched or threads}])"
    )
    return tvm.script.from_source(re.sub(r"bx = .*\n.*", launch, text, count=1))


def assert_is_as_stock(func, target="sm_80", **options):
    """Assert that a kernel has no fault under the options, and gives what stock TVM gives."""
    shape, dtype = [*map(int, func.params[0].ty.shape)], str(func.params[0].ty.dtype.dtype)
    a, x = np.random.default_rng(0).integers(1, 100, (2, *shape)).astype(dtype)
    stock = check(func, target, [a, x, 3], {})
    assert not stock.findings, "the kernel itself is wrong"
    ours = check(func, target, [a, x, 3], config(**options))
    assert not ours.findings, ours.findings[0].kind
    for mine, theirs in zip(ours.outputs[:2], stock.outputs[:2], strict=True):
        assert mine.tobytes() == theirs.tobytes(), "wrong output"


def within(frame, body):
    """Return a kernel's frame with a body in its gap. Both are indented by eight spaces."""
    return frame.format(body.strip())
