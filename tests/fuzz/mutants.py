"""Real kernels, TVM's and the benchmarks', each with a few random changes to its copies.

A mutant computes something else than its parent, so it is judged against stock TVM's build of it.
Every change keeps the accesses in bounds, and leaves nothing unwritten that was written.
"""

import random
from functools import cache
from typing import NamedTuple

import numpy as np
import tvm
from tvm import ir, s_tir, tirx

from benchmarks import gemm, library, movers
from benchmarks.simulation import kernels
from benchmarks.tilings import Tiling
from tvm_smem_merge.ir import tree

from .tiles import TileTrial

N = 5
"""The value of the parameter that each mutant gains."""


def _on_random_data(func):
    shapes = (([*map(int, each.ty.shape)], str(each.ty.dtype.dtype)) for each in func.params)
    data = np.random.default_rng(0)
    return func, [data.integers(0, 8, shape).astype(dtype) for shape, dtype in shapes]


def _of_tvm(name):
    example = library.EXAMPLES[name]()
    return example.func, example.arguments


def _gemm(dtype, instruction, layout):
    tiling = Tiling(dtype, instruction, m=32, n=64, k=64, warps_m=1, layout=layout)
    return _on_random_data(gemm.gemm(tiling, (32, 64, 192)))


PARENTS = {
    **{name: (_of_tvm, name) for name in library.EXAMPLES if name != "sampling"},
    "wmma": (_gemm, "float16", "wmma", "plain"),
    "padded wmma": (_gemm, "int8", "wmma", "padded"),
    "mma": (_gemm, "float16", "mma", "plain"),
    "draft transpose": (lambda: _on_random_data(movers.transpose(32, 64)),),
    "gather": (lambda: _on_random_data(movers.gather(8, 16, 128)),),
    "scalar product": (lambda: _on_random_data(kernels.scalar_gemm((32, 32, 48), 32, 16)),),
    "convolution": (lambda: _on_random_data(kernels.convolution(1, 32, 16)),),
}


@cache
def parent(name):
    """Return a kernel as plain loops over flat buffers, with its arguments."""
    make, *operands = PARENTS[name]
    func, arguments = make(*operands)
    flat = []

    @tvm.instrument.pass_instrument
    class Keeper:
        def run_after_pass(self, mod, info):
            flat.extend(mod.functions.values() if info.name == "tirx.FlattenBuffer" else ())

    target = tvm.target.Target(library.TARGET, host="llvm")
    with tvm.transform.PassContext(instruments=[Keeper()]), target:
        mod = tirx.transform.BindTarget(target)(tvm.IRModule({"main": func}))
        s_tir.pipeline.default_s_tir_pipeline()[0](mod)
    return flat[0].without_attr("target"), arguments


class Copy(NamedTuple):
    """A store between global and shared memory, and the loops around it that hold nothing else."""

    path: tuple
    store: tirx.BufferStore
    loops: list
    variables: list


def copies_in(body):
    for path, stmt in tree.walk(body):
        if isinstance(stmt, tirx.BufferStore):
            buffers = [stmt.buffer, *(load.source for load in tree.find_all(stmt, ir.TensorLoad))]
            if any(map(tree.is_shared, buffers)) and any(map(tree.is_global, buffers)):
                around = [(path[:end], tree.at(body, path[:end])) for end in range(len(path))]
                loops = [(at, each) for at, each in around if _only_stores(each)]
                variables = [
                    v for v in tree.find_all(stmt.indices, ir.Var) if not tree.is_buffer(v)
                ]
                yield Copy(path, stmt, loops, variables)


def _only_stores(stmt):
    """Return whether a statement is a loop whose iterations may run in any order, or twice."""
    if not isinstance(stmt, tirx.For) or not tree.counts_from_zero(stmt):
        return False
    stored = {store.buffer for store in tree.find_all(stmt, tirx.BufferStore)}
    loaded = {load.source for load in tree.find_all(stmt, ir.TensorLoad)}
    return stored.isdisjoint(loaded) and not tree.find_all(stmt, tirx.Evaluate)


class Mutator:
    """Each mutation takes a copy, and returns an edit of the kernel."""

    def __init__(self, rng, n):
        self.rng, self.n = rng, n

    def condition(self, copy):
        variable = tree.cast(self.rng.choice([*copy.variables, self.n]), "int32")
        return self.rng.choice([variable < self.n, variable % 4 != 1, variable // 2 + self.n > 6])

    def constant(self, copy):
        dtype = copy.store.value.ty.dtype
        scalar = tirx.const(self.rng.choice([0, 0, 2]), str(dtype.with_lanes(1)))
        return tirx.Broadcast(scalar, dtype.lanes) if dtype.lanes > 1 else scalar

    def storing(self, copy, value):
        return tirx.BufferStore(copy.store.buffer, value, copy.store.indices)

    def masked(self, copy):
        choose = self.rng.choice([tirx.if_then_else, tirx.Select])
        value = choose(self.condition(copy), copy.store.value, self.constant(copy))
        return tree.replacing(copy.path, self.storing(copy, value))

    def branched(self, copy):
        other = self.storing(copy, self.constant(copy))
        return tree.replacing(copy.path, tirx.IfThenElse(self.condition(copy), copy.store, other))

    def converted(self, copy):
        return tree.replacing(copy.path, self.storing(copy, copy.store.value + self.constant(copy)))

    def bound(self, copy):
        name = ir.Var("carried", copy.store.value.ty)
        return tree.replacing(
            copy.path, tirx.Bind(name, copy.store.value), self.storing(copy, name)
        )

    def moved(self, copy):
        """Read other elements of each tensor."""

        def load(old):
            if not tree.is_global(old.source) or str(old.ty.dtype) == "int32":
                return old  # which may be an index
            if old.ty.dtype.lanes > 1:
                return old
            index = old.indices[0]
            size, n = (tree.cast(each, index.ty.dtype) for each in (old.source.ty.shape[0], self.n))
            others = (
                size - 1 - index,
                (index + n * 8) % size,
                tirx.Max(index - 1, index * 0),
                index // 2,
            )
            return tirx.BufferLoad(old.source, [self.rng.choice(others)])

        return tree.replacing(
            copy.path, self.storing(copy, tree.mapped(copy.store.value, (ir.TensorLoad, load)))
        )

    def looping(self, copy, change):
        if not copy.loops:
            return self.masked(copy)
        path, loop = self.rng.choice(copy.loops)
        extent, kind, body = change(loop)
        return tree.replacing(path, tirx.For(loop.loop_var, loop.min, extent, kind, body))

    def at_launch(self, copy):
        def change(loop):
            return (
                loop.extent + tree.cast(self.n - N, loop.extent.ty.dtype),
                tirx.ForKind.SERIAL,
                loop.body,
            )

        return self.looping(copy, change)

    def backwards(self, copy):
        def change(loop):
            body = tree.substituted(loop.body, {loop.loop_var: loop.extent - 1 - loop.loop_var})
            return loop.extent, tirx.ForKind.SERIAL, body

        return self.looping(copy, change)

    def unrolled(self, copy):
        def change(loop):
            is_constant = isinstance(loop.extent, tirx.IntImm)
            kind = self.rng.choice([tirx.ForKind.SERIAL, *[tirx.ForKind.UNROLLED] * is_constant])
            return loop.extent, kind, loop.body

        return self.looping(copy, change)

    def repeated(self, copy):
        if not copy.loops:
            return self.branched(copy)
        path, loop = copy.loops[-1]
        return tree.replacing(path, loop, tree.renewed(loop))


MUTATIONS = [
    *(Mutator.masked, Mutator.branched, Mutator.converted, Mutator.bound, Mutator.moved),
    *(Mutator.at_launch, Mutator.backwards, Mutator.unrolled, Mutator.repeated),
]


class MutantTrial(TileTrial):
    def __init__(self, seed, target="sm_80"):
        rng, n, self.target = random.Random(seed), ir.Var("extra", ir.PrimType("int32")), target
        names = [name for name in PARENTS if any(copies_in(parent(name)[0].body))]
        func, arguments = parent(name := rng.choice(names))
        body, mutator = func.body, Mutator(rng, n)
        for _ in range(rng.randint(1, 4)):
            if copies := [*copies_in(body)]:  # a store of a binding is no longer one
                body = tree.edited(body, [rng.choice(MUTATIONS)(mutator, rng.choice(copies))])
        self.func = tirx.PrimFunc([*func.params, n], body, attrs=func.attrs)
        self.arguments, self.tally = [*arguments, N], [name]

    @property
    def script(self):
        return self.func.script()
