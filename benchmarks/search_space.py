"""How many of MetaSchedule's candidates survive: python -m benchmarks.search_space."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from tvm_smem_merge import tuning

from .library import TARGET

SAMPLES, SIZE = 500, 1024


def matmul(dtype: str, accumulator: str) -> Any:
    a, b = (te.placeholder((SIZE, SIZE), dtype, name) for name in "AB")
    k = te.reduce_axis((0, SIZE), "k")
    c = te.compute(
        (SIZE, SIZE),
        lambda i, j: te.sum(a[i, k].astype(accumulator) * b[j, k].astype(accumulator), k),
        "C",
    )
    return tvm.IRModule({"main": te.create_prim_func([a, b, c])})


def static_tensor_core_rules(dtype: str, accumulator: str) -> list[Any]:
    """Return tensor-core rules that stage through static memory, where TVM's use dynamic."""
    cuda, rules = import_module("tvm.s_tir.tensor_intrin.cuda"), ms.schedule_rule
    tiling = rules.MultiLevelTilingTensorCore(
        [cuda.get_wmma_intrin_group("shared", "shared", dtype, accumulator, trans_b=True)],
        "SSSRRSRS",
        tile_binds=["blockIdx.y", "blockIdx.x", "threadIdx.y"],
        max_innermost_factor=4,
        vector_load_lens=[4, 8],
        reuse_read=rules.ReuseType("must", [4], "shared"),
        reuse_write=rules.ReuseType("must", [2], "shared"),
    )
    return [tiling, *(r for r in ms.ScheduleRule.create("cuda") if isinstance(r, rules.AutoInline))]


class Space:
    """Samples schedules as a search does."""

    def __init__(self, mod: Any, rules: Any = "from-target", postprocs: Any = "from-target"):
        generator = ms.space_generator.PostOrderApply(sch_rules=rules, postprocs=postprocs)
        target = tvm.target.Target(TARGET)
        self.context = ms.TuneContext(mod, target=target, space_generator=generator, rand_state=1)
        self.sketches = self.context.generate_design_space()

    def candidate(self, seed: int) -> Any:
        """Return the schedule for a seed, or None if a postprocessor rejects it."""
        sch = tvm.s_tir.Schedule(self.context.mod, seed=seed + 1)
        undecided = tvm.s_tir.Trace(self.sketches[seed % len(self.sketches)].trace.insts, {})
        undecided.apply_to_schedule(sch, remove_postproc=True)
        sch.enter_postproc()
        postprocs = self.context.space_generator.postprocs
        return sch if all(each.apply(sch) for each in postprocs) else None


def main() -> None:
    import_module("tvm.s_tir.tensor_intrin")
    searches = {
        "int8, static tensor-core rules": (
            matmul("int8", "int32"),
            static_tensor_core_rules("int8", "int32"),
        ),
        "float16, TVM's rules": (matmul("float16", "float32"), "from-target"),
        "float32, TVM's rules": (matmul("float32", "float32"), "from-target"),
    }
    ours = tuning.postprocs(TARGET, limit_bytes=48 * 1024), tuning.postprocs(TARGET)
    print("| Matmul | TVM keeps | Ours, at 48 KiB | Ours, at 163 KiB |\n|" + " --- |" * 4)
    for name, (mod, rules) in searches.items():
        spaces = (Space(mod, rules, postprocs) for postprocs in ("from-target", *ours))
        kept = [sum(s.candidate(seed) is not None for seed in range(SAMPLES)) for s in spaces]
        print(f"| {name} | {' | '.join(map(str, kept))} |", flush=True)


if __name__ == "__main__":
    main()
