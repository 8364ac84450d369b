"""Writes kernels of 128 threads for the tirx pipeline, and builds them through ``tvm.compile``."""

import textwrap

import tvm

from tvm_smem_merge.passes.lowering import as_target

from .kit import ON


def kernel(body):
    return tvm.script.from_source(f"""
@T.prim_func
def main(A: T.Buffer((8, 128), "float32"), X: T.Buffer((8, 128), "float32")):
    T.device_entry()
    bx = T.cta_id([1])
    tx = T.thread_id([128])
{textwrap.indent(body, "    ")}
""")


def ptx(name, *operands):
    """Return the text of a call to a PTX instruction."""
    return f'T.ptx["{name}"]({", ".join(map(str, operands))})'


def source(func, config=ON):
    with tvm.transform.PassContext(config=config):
        built = tvm.compile(func, as_target("sm_90a"), tir_pipeline="tirx")
    return built.mod.imports[0].inspect_source()
