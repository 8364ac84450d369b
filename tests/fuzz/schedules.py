"""Scheduled matrix products that ask TVM for software pipelines, which ``fit`` may shorten.

A function has one or two kernels. Their operands may be converted on the way in, padded, staged
through registers or copied asynchronously. The reduction may be ragged, or have a length that
comes at launch.
"""

import random
import re

import numpy as np
import tvm
from tvm import te

from .verdicts import fault_of

SIDE, THREADS = 16, 32


def _fetch(rng, schedule, tile, loop, is_asynchronous):
    """Have the block's threads fill a tile together, in each iteration of a loop."""
    schedule.compute_at(tile, loop, preserve_unit_loops=True)
    lanes = rng.choice([1, 2, 4] if is_asynchronous else [1, 1, 2])
    elements = schedule.fuse(*schedule.get_loops(tile)[-2:])
    _, thread, lane = schedule.split(elements, [None, THREADS, lanes])
    schedule.bind(thread, "threadIdx.x")
    schedule.vectorize(lane)
    if rng.random() < 0.25:
        schedule.storage_align(tile, 0, 0, 16, rng.choice([4, 8] if is_asynchronous else [1, 4, 8]))


def _annotate(rng, schedule, loop, tiles, form, parts):
    """Ask for a pipeline of the two fills, and of the ``parts`` statements that compute."""
    last = rng.choice([1, 2, 2, 3, 4])
    if form == "through registers":
        # Each fill becomes a load into registers and a store. Only the loads run ahead.
        for tile in tiles:
            schedule.annotate(tile, "tirx.manifest_shared_memory_local_stage", 1)
            schedule.annotate(tile, "double_buffer_scope", 0)
        if parts == 3:  # as dlight does
            stages, order = [0, 0, 0, 0, 0, 1, 1], [0, 3, 1, 4, 5, 2, 6]
        else:
            stages, order = [0, 0, 0, 0, 1], [0, 3, 1, 4, 2]
        if rng.random() < 0.4:  # the stores follow the loads by some iterations
            stored = rng.randint(0, last - 1)
            stages, order = [0, stored, 0, stored, *[last] * parts], [*range(4 + parts)]
    else:
        stages = [0, rng.choice([0, 0, rng.randint(0, last)]), *[last] * parts]
        fills, computing = rng.sample([0, 1], 2), [*range(2, 2 + parts)]
        order = [*fills, *computing]
        if stages[1] < last and rng.random() < 0.3:
            order = [*(parts + place for place in fills), *range(parts)]
        elif stages[1] < last and parts == 3 and rng.random() < 0.7:
            # The inner pipeline's prologue runs an iteration early, beside its last epilogue.
            stages[2], order[2:] = last - 1, [3, 2, 4]
        elif stages[1] < last and parts == 1 and rng.random() < 0.2:
            order = [0, 2, 1]
        if rng.random() < 0.5:
            for tile in tiles:
                schedule.annotate(tile, "double_buffer_scope", 0)
    schedule.annotate(loop, "software_pipeline_stage", stages)
    schedule.annotate(loop, "software_pipeline_order", order)
    if form == "asynchronous":
        schedule.annotate(loop, "software_pipeline_async_stages", sorted({*stages[:2]} - {last}))


def _schedule_product(rng, schedule, name, form):
    """Tile one product, with its operands in shared memory."""
    block, scope = schedule.get_sblock(name), rng.choice(["shared", "shared.dyn"])
    tiles = [schedule.cache_read(block, operand, scope) for operand in (0, 1)]
    for producer in schedule.get_producers(tiles[0]):
        schedule.compute_inline(producer)
    rows, columns, depth = schedule.get_loops(block)
    grid, rows = schedule.split(rows, [None, rng.choice([8, 16])])
    outer, inner = schedule.split(depth, [None, rng.choice([4, 8])])
    own, thread = schedule.split(schedule.fuse(rows, columns), [None, THREADS])
    schedule.reorder(grid, thread, outer, inner, own)
    schedule.bind(grid, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")
    for tile in tiles:
        _fetch(rng, schedule, tile, outer, form == "asynchronous")
    has_inner_pipeline = rng.random() < 0.3
    if has_inner_pipeline:
        for operand in (0, 1):
            schedule.compute_at(schedule.cache_read(block, operand, "local"), inner)
    schedule.decompose_reduction(block, outer)
    if has_inner_pipeline:
        schedule.annotate(inner, "software_pipeline_stage", [0, 0, 1])
        schedule.annotate(inner, "software_pipeline_order", [0, 1, 2])
    # An inner pipeline expands to a prologue, a body and an epilogue.
    _annotate(rng, schedule, outer, tiles, form, 3 if has_inner_pipeline else 1)


def _product(name, depth, summed, converts):
    """Return two operands, and the product of their first ``summed`` columns and rows."""
    a = te.placeholder((SIDE, depth), "int32" if converts else "float32", f"{name}_A")
    b = te.placeholder((depth, SIDE), "float32", f"{name}_B")
    left = (
        te.compute(a.shape, lambda i, k: a[i, k].astype("float32"), f"{name}_cast")
        if converts
        else a
    )
    k = te.reduce_axis((0, summed), "k")
    return a, b, te.compute((SIDE, SIDE), lambda i, j: te.sum(left[i, k] * b[k, j], k), name)


class ScheduleTrial:
    def __init__(self, seed, target="sm_80"):
        rng, self.target = random.Random(seed), target
        forms = ["plain", "through registers", *["asynchronous"] * (target == "sm_80")]
        forms = [rng.choice(forms) for _ in range(rng.choice([1, 1, 1, 2]))]
        tensors, depths, n, eighths = [], [], te.var("n", "int32"), rng.randint(1, 6)
        for number, form in enumerate(forms):
            converts = form != "asynchronous" and rng.random() < 0.4
            if rng.random() < 0.25:
                depths.append(8 * eighths)
                tensors += _product(f"X{number}", 48, 8 * n, converts)
            else:
                depths.append(rng.choice([8, 16, 24, 32, 36, 40, 48]))
                tensors += _product(f"X{number}", depths[-1], depths[-1], converts)
        schedule = tvm.s_tir.Schedule(te.create_prim_func([*tensors, n]))
        for number, form in enumerate(forms):
            _schedule_product(rng, schedule, f"X{number}", form)
        self.func, self.script = schedule.mod["main"], schedule.mod["main"].script()
        self.config = {"tirx.use_async_copy": "asynchronous" in forms}
        data = np.random.default_rng(seed)
        arrays = [data.integers(0, 9, [*map(int, t.shape)]).astype(str(t.dtype)) for t in tensors]
        self.arguments = [*arrays, eighths]
        products = zip(arrays[::3], arrays[1::3], depths, strict=True)
        self.expected = {3 * i + 2: a[:, :k] @ b[:k] for i, (a, b, k) in enumerate(products)}

    def fault(self, **options):
        fault = fault_of(self, options, self.expected)
        repairs = (repair for outcome in self.outcomes for repair in outcome.repairs)
        self.tally = {re.search("misaligned|in flight|branch", r.description)[0] for r in repairs}
        return fault

    def shrunk(self, **options):
        return self
