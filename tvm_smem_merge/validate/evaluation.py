"""Evaluates a kernel's expressions on demand, for all threads and samples at once.

Floats are not rounded to their own type, and a function that is not known gives a value that
depends on its name and its operands alone. Addresses count bits, as elements may be packed.
"""

import math
from collections.abc import Callable, Container
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import DataType, ir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer

from ..ir import effects, tree
from ..ir.dtypes import element_bits
from ..ir.pointers import Pointer
from ..ir.tree import key
from ..verify.values import OPERATIONS, numpy_type
from . import samples
from .program import Axis, Program, Scope, Site, pointed_at

_ALWAYS = np.ones(1, bool)
_IDENTITIES = {"prim.likely", effects.THREAD_INVARIANT}
_MAX_POINTS = 1 << 16
"""The most threads times iterations of a loop whose length is not constant."""
_ADDRESS_BITS = 32
_Known = dict[int, Any]


class Iterations(NamedTuple):
    """The iterations of a loop that are evaluated, and which of them each thread runs.

    ``depth`` counts the axes of this loop and those around it. ``is_cut`` says for each sample
    whether the loop was too long to be evaluated to its end.
    """

    numbers: Any
    runs: Any
    depth: int
    is_cut: Any = False


class Elements(NamedTuple):
    """The address of each scalar of an access, in the buffer ``root``, and the scalars' type."""

    root: Var
    addresses: Any
    scalar: DataType


class Evaluator:
    """Evaluates one kernel.

    A loop gets an axis if ``is_unrolled`` says so, and otherwise each sample takes one iteration.
    A load from a local, or from one of the ``temporaries``, sees the stores that come before it in
    the same iteration. Any other load sees the sample contents, which for the ``blank`` buffers are
    the same everywhere. ``alignments`` has the bytes to which each tensor is known to be aligned,
    and ``widest_loads`` collects the bytes in the widest load from each. All are by keys.
    """

    def __init__(
        self,
        program: Program,
        is_unrolled: Callable[[Scope], bool],
        temporaries: Container[int] = (),
        blank: Container[int] = (),
        alignments: dict[int, int] | None = None,
    ) -> None:
        self.program, self.is_unrolled = program, is_unrolled
        self.temporaries, self.blank, self.alignments = temporaries, blank, alignments or {}
        self.widest_loads: dict[int, int] = {}
        self.assumed: Container[Scope] = ()
        """The arms of branches that count as taken."""
        self.ranks = np.arange(math.prod(program.threads.values()))[:, None]
        self._known: dict[int, _Known] = {}
        self.active, self.iterations = cache(self._active), cache(self._iterations)

    def value(self, expr: Expr, site: Site) -> Any:
        """Return the value that an expression has at a site."""
        return self._of(expr, site, self._known.setdefault(site.position, {}))

    def elements(self, access: Any, site: Site) -> Elements:
        """Return the elements of a load or a store."""
        buffer = access.source if type(access) is ir.TensorLoad else access.buffer
        return self._elements(buffer, self.value(access.indices[0], site))

    def address(self, pointer: Pointer, site: Site) -> Any:
        """Return how far a pointer is from the start of its root."""
        terms = (
            self.value(n, site).astype(np.int64) * unit * 8 for n, unit in pointer.offset or ()
        )
        return sum(terms, self._start(pointer.base))

    def base(self, root: Var) -> Any:
        """Return where a buffer starts. In an irregular sample, a tensor is barely aligned."""
        return samples.IRREGULAR * 8 * self.alignments.get(key(root), 0)

    def loaded(self, elements: Elements, site: Site) -> Any:
        """Return the values that a load of some elements gives."""
        root, addresses, scalar = elements
        numbers = addresses // element_bits(scalar)
        numbers = np.zeros(1, np.int64) if key(root) in self.blank else numbers
        value = samples.contents(root.name, numbers, numpy_type(scalar))
        if key(root) in self.temporaries or (tree.is_buffer(root) and tree.is_local(root)):
            return self._last_stored(elements, site, value)
        return value

    def depth(self, scope: Scope) -> int:
        """Return how many of the loops around a scope have an axis."""
        loop = next((each for each in scope.chain() if each.loop), None)
        return self.iterations(loop).depth if loop else 0

    def _active(self, scope: Scope) -> Any:
        """Return which threads get into a scope, in each sample and iteration."""
        if not scope.outer:
            return _ALWAYS
        if scope.condition is None:
            runs = self.iterations(scope).runs
        elif scope in self.assumed:
            runs = _ALWAYS
        else:
            header = self.program.sites[scope.position]
            runs = self.value(scope.condition, header).astype(bool) == scope.holds
        return self.active(scope.outer) if runs.all() else self.active(scope.outer) & runs

    def _iterations(self, scope: Scope) -> Iterations:
        assert scope.loop and scope.outer
        header, depth = self.program.sites[scope.position], self.depth(scope.outer)
        step = 1 if scope.loop.step is None else self.value(scope.loop.step, header)
        trips = -(-self.value(scope.loop.extent, header).astype(np.int64) // step)
        if not self.is_unrolled(scope):
            return Iterations(samples.chosen_among(trips), trips > 0, depth)
        length = max(1, int(trips.max()))
        if scope.trips is None:
            outer = (self.iterations(each) for each in scope.outer.chain() if each.loop)
            lengths = (len(each.numbers) for each in outer if each.numbers.ndim > 3)
            room = _MAX_POINTS // (len(self.ranks) * scope.nested * math.prod(lengths))
            length = min(length, max(1, room))
        numbers = np.arange(length).reshape(-1, *[1] * (depth + 3))
        return Iterations(numbers, numbers < trips, depth + 1, by_sample(trips > length))

    def _of(self, expr: Any, site: Site, known: _Known) -> Any:
        if (value := known.get(name := key(expr))) is None:
            value = known[name] = self._computed(expr, site, known)
        return value

    def _computed(self, expr: Any, site: Site, known: _Known) -> Any:
        def of(part: Expr) -> Any:
            return self._of(part, site, known)

        if not isinstance(expr.ty, ir.PrimType) or isinstance(expr, ir.StringImm):
            return self._pointer(expr, site, of)
        kind, lanes = type(expr), (dtype := tree.dtype_of(expr)).lanes
        scalar = numpy_type(dtype)
        if kind in OPERATIONS:
            return _operation(kind, of(expr.a), of(expr.b)).astype(scalar, copy=False)
        match expr:
            case tirx.IntImm() | tirx.FloatImm():
                return np.array([expr.value]).astype(scalar)
            case ir.Var():
                return self._variable(expr, site, scalar)
            case ir.TensorLoad():
                elements = self._elements(expr.source, of(expr.indices[0]))
                root, width = key(elements.root), element_bits(dtype) // 8
                self.widest_loads[root] = max(width, self.widest_loads.get(root, 0))
                return self.loaded(elements, site)
            case tirx.Cast() | tirx.Broadcast():
                return of(expr.value).astype(scalar, copy=False)
            case tirx.Ramp():
                return of(expr.base) + of(expr.stride) * np.arange(lanes, dtype=scalar)
            case tirx.And():
                return np.logical_and(of(expr.a), of(expr.b))
            case tirx.Not():
                return np.logical_not(of(expr.a))
            case tirx.BitwiseNot():
                return np.invert(of(expr.a))
            case tirx.Select():
                return np.where(of(expr.condition), of(expr.true_value), of(expr.false_value))
            case tirx.Let():
                return self._of(expr.body, site, known | {key(expr.var): of(expr.value)})
            case tirx.Shuffle():
                vectors = [spread(of(each), tree.dtype_of(each).lanes) for each in expr.vectors]
                return joined(vectors)[..., [int(index) for index in expr.indices]]
            case ir.Call():
                return self._call(expr, [*map(of, expr.args)], scalar, lanes)
        return _unknown(kind.__name__, [], scalar, lanes)

    def _call(self, call: ir.Call, args: list[Any], scalar: Any, lanes: int) -> Any:
        match name := effects.name_of(call):
            case "prim.if_then_else":
                return np.where(*args)
            case "tirx.isnullptr":
                return args[0] == 0
            case "tirx.cuda.thread_rank":
                return self.ranks.astype(scalar)
            case "tirx.tvm_warp_shuffle":
                _, value, lane, width, _ = args
                sources = np.minimum(self.ranks // width * width + lane % width, self.ranks[-1])
                value, sources = np.broadcast_arrays(value, sources)
                return np.take_along_axis(value, sources, axis=-2)
        if name in _IDENTITIES or effects.foreign_name(call) in (effects.OPAQUE, "(uint64_t)"):
            return args[-1].astype(scalar)
        return _unknown(effects.foreign_name(call) or name, args, scalar, lanes)

    def _pointer(self, expr: Any, site: Site, of: Callable[[Expr], Any]) -> Any:
        """Return a pointer as a number of bytes, so that a test of its alignment can be run."""
        if pointer := pointed_at(expr):
            return (self.base(self.program.root(pointer.base)) + self.address(pointer, site)) // 8
        if type(expr) is ir.Call and effects.llvm_name(expr) == "llvm.ptrmask":
            return of(expr.args[1]) & of(expr.args[2])
        return np.zeros(1, np.int64)

    def _variable(self, var: Var, site: Site, scalar: Any) -> Any:
        match definition := self.program.definition(var, site.position):
            case Site():
                return self.value(definition.node, definition)
            case Scope(loop=tirx.For() as loop):
                header, numbers = (
                    self.program.sites[definition.position],
                    self.iterations(definition),
                )
                step = 1 if loop.step is None else self.value(loop.step, header)
                return (self.value(loop.min, header) + numbers.numbers * step).astype(scalar)
            case Axis(tag, extent) if tag not in self.program.threads:
                return samples.chosen_among(self.value(extent.node, extent)).astype(scalar)
            case Axis(tag):
                faster = (n for other, n in self.program.threads.items() if other < tag)
                return (self.ranks // math.prod(faster) % self.program.threads[tag]).astype(scalar)
        return samples.parameter(var.name, scalar)

    def _start(self, var: Var) -> Any:
        view = self.program.views.get(key(var))
        return self.address(*view) if view else np.zeros(1, np.int64)

    def _elements(self, buffer: Buffer, index: Any) -> Elements:
        dtype = buffer.ty.dtype.dtype
        bits, scalar = element_bits(dtype), dtype.with_lanes(1)
        addresses = index.astype(np.int64) * bits + self._start(buffer)
        if dtype.lanes > 1:
            addresses = each_with(addresses, np.arange(dtype.lanes) * (bits // dtype.lanes))
        return Elements(self.program.root(buffer), addresses, scalar)

    def _last_stored(self, load: Elements, site: Site, initial: Any) -> Any:
        """Return what the latest earlier store to each element of a load has put there."""
        value, is_pending, around = initial, _ALWAYS, set(site.scope.chain())
        for store in reversed(self.program.writes.get(key(load.root), [])):
            if store.position < site.position and type(store.node) is tirx.BufferStore:
                is_hit, stored = self._forwarded(store, load, around)
                value = np.where(is_pending & is_hit, stored.astype(initial.dtype), value)
                if not (is_pending := is_pending & ~is_hit).any():
                    break
        return value

    def _forwarded(self, store: Site, load: Elements, around: set[Scope]) -> tuple[Any, Any]:
        """Return which elements of a load a store writes, and its last value for each."""
        addresses = self.elements(store.node, store).addresses
        values, is_private = (
            self.value(store.node.value, store),
            key(load.root) not in self.temporaries,
        )
        common = next(scope for scope in store.scope.chain() if scope in around)
        active = _ALWAYS if common is store.scope and is_private else self.active(store.scope)
        depth = self.depth(common)
        if is_private and depth == self.depth(store.scope) and addresses.shape[-1] == 1:
            return active & (addresses == load.addresses), values
        # Number each copy of the buffer: by the loops around both accesses, sample and thread.
        loops = (self.iterations(each).numbers for each in common.chain() if each.loop)
        axes = [each for each in loops if each.ndim > 3] + [samples.NUMBERS]
        axes += [self.ranks] if is_private else []
        copies = reduce(lambda number, axis: number * len(axis) + axis, axes) << _ADDRESS_BITS
        places, values = in_program_order(active, copies + addresses, values)
        if not len(places):
            return ~_ALWAYS, values[:0].sum(keepdims=True)
        order, wanted = np.argsort(places, kind="stable"), copies + load.addresses
        last = order[np.searchsorted(places[order], wanted, side="right") - 1]
        return places[last] == wanted, values[last]


def _operation(kind: type, a: Any, b: Any) -> Any:
    if kind is tirx.Div and a.dtype.kind == "f":
        return a / b
    a = a.astype(np.int32) if a.dtype == bool else a
    return OPERATIONS[kind](a, b.astype(a.dtype, copy=False))


def _unknown(name: str, args: list[Any], scalar: Any, lanes: int) -> Any:
    """Return a function of some operands, which is smooth so that rounding changes little."""
    total = samples.scrambled([0], name) % 1000 / 100
    for position, arg in enumerate(args, start=1):
        if arg.shape[-1] not in (1, lanes):
            arg = (arg * np.arange(1, arg.shape[-1] + 1)).sum(axis=-1, keepdims=True)
        total = total + np.sin(np.nan_to_num(arg.astype(np.float64)) * position / 3)
    if np.issubdtype(scalar, np.floating):
        return total.astype(scalar)
    return np.floor(total * 8 % (2 if scalar is np.bool_ else 64)).astype(scalar)


def spread(array: Any, lanes: int) -> Any:
    """Return an array with all of its lanes, where they were equal."""
    return np.broadcast_to(array, (*array.shape[:-1], lanes))


def joined(vectors: list[Any]) -> Any:
    """Return the lanes of some vectors, one after the other."""
    shape = np.broadcast_shapes(*(vector.shape[:-1] for vector in vectors))
    return np.concatenate([np.broadcast_to(v, (*shape, v.shape[-1])) for v in vectors], axis=-1)


def each_with(addresses: Any, offsets: Any) -> Any:
    """Return lanes that have each of some addresses plus each of some offsets."""
    return (addresses[..., None] + offsets).reshape(*addresses.shape[:-1], -1)


def by_sample(flags: Any) -> Any:
    """Return for each sample whether any of its flags is set."""
    flags = flags & np.ones_like(samples.IRREGULAR)
    return np.moveaxis(flags, samples.SAMPLE_AXIS, 0).reshape(len(samples.SAMPLES), -1).any(axis=1)


def in_program_order(active: Any, *arrays: Any) -> list[Any]:
    """Return some arrays' entries where ``active`` holds, with earlier iterations first."""
    active, *whole = np.broadcast_arrays(active, *arrays)
    order = [*reversed(range(active.ndim - 3)), *range(max(active.ndim - 3, 0), active.ndim)]
    if active.all():
        return [each.transpose(order).ravel() for each in whole]
    return [each.transpose(order)[active.transpose(order)] for each in whole]
