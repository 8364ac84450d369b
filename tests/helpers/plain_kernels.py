"""Kernels as the planner's plain data: shorthands, and a strategy for random ones."""

from dataclasses import replace
from itertools import count, product

from hypothesis import strategies as st

from tvm_smem_merge.planner import model
from tvm_smem_merge.planner.barriers import split_by_order
from tvm_smem_merge.planner.bits import members
from tvm_smem_merge.planner.hazards import unseparated
from tvm_smem_merge.planner.model import (
    BarrierSite,
    Branch,
    Buffer,
    Exit,
    Hazard,
    Kernel,
    Loop,
    Use,
)


def read(*buffers):
    return Use(reads=frozenset(buffers))


def write(*buffers):
    return Use(writes=frozenset(buffers))


def copy(*buffers):
    return Use(copies=frozenset(buffers))


def with_sites(body, sites=None):
    """Put a site before each node and at each end, except in divergent branches."""
    sites, nodes = sites or count(), []
    for node in body:
        nodes.append(BarrierSite(next(sites)))
        if isinstance(node, Loop):
            node = Loop(with_sites(node.body, sites), node.test, node.may_skip)
        elif isinstance(node, Branch) and node.uniform:
            node = Branch(with_sites(node.then, sites), with_sites(node.otherwise, sites))
        nodes.append(node)
    return (*nodes, BarrierSite(next(sites)))


def plain(sizes, *body):
    buffers = (
        size if isinstance(size, Buffer) else Buffer("abcdefghij"[i], size)
        for i, size in enumerate(sizes)
    )
    return Kernel("k", tuple(buffers), with_sites(body))


@st.composite
def kernels(draw):
    sizes = draw(st.lists(st.integers(1, 8), min_size=2, max_size=6))
    alignments = st.sampled_from([1, 4, 16, 128])
    buffers = [Buffer(f"b{i}", size * 100, draw(alignments)) for i, size in enumerate(sizes)]
    any_buffer = st.integers(0, len(buffers) - 1)

    def body(depth, together, in_loop):
        kinds = ["phase", "phase", "read", "write", "copy", "commit", "wait"]
        kinds += ["barrier", "discard"] * together + ["jump"] * (together and in_loop and depth < 2)
        kinds += ["loop", "branch"] * (depth > 0)
        nodes = []
        for kind in draw(st.lists(st.sampled_from(kinds), max_size=6)):
            b = draw(any_buffer)
            if kind == "loop":
                inner = body(depth - 1, together, True)
                nodes.append(Loop(inner, may_skip=draw(st.booleans())))
            elif kind == "branch":
                uniform = together and draw(st.booleans())
                nodes.append(Branch(*(body(depth - 1, uniform, in_loop) for _ in "01"), uniform))
            elif kind == "jump":
                nodes.append(Exit(draw(st.sampled_from(["break", "continue", "return"]))))
            else:
                nodes += {
                    "phase": [model.Kill(b)] * together + [write(b), read(b)],
                    "read": [read(b)],
                    "write": [write(b)],
                    "copy": [copy(b)],
                    "commit": [model.Commit()],
                    "wait": [model.Wait(b % 3)],
                    "barrier": [model.Barrier()],
                    "discard": [model.Kill(b)],
                }[kind]
        return tuple(nodes)

    return plain(buffers, *body(3, True, False))


@st.composite
def kernels_with_hazards(draw):
    """Return a kernel with some of the hazards that its paths allow and its sites can order."""
    kernel, numbers = draw(kernels()), count(1)

    def numbered(node):
        if isinstance(node, Loop):
            return replace(node, body=tuple(map(numbered, node.body)))
        if isinstance(node, Branch):
            return Branch(
                *(tuple(map(numbered, arm)) for arm in (node.then, node.otherwise)), node.uniform
            )
        return replace(node, number=next(numbers)) if isinstance(node, Use) else node

    kernel = replace(kernel, body=tuple(map(numbered, kernel.body)))
    possible = [
        Hazard(1 << earlier, later, pair.depth, pair.distance)
        for pair in unseparated(kernel.body, lambda _: False)
        for earlier, later in product(members(pair.earlier), members(pair.later))
    ]
    chosen = draw(st.lists(st.sampled_from(possible), max_size=5)) if possible else []
    return replace(kernel, hazards=tuple(split_by_order(replace(kernel, hazards=tuple(chosen)))[0]))
