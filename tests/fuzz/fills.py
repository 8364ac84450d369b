"""Kernels that fill several buffers early, alone or in one loop, for ``fit`` to fill later.

Some have a flaw that forbids the move: what a fill reads changes, or its use may be skipped.
"""

import random

from ..helpers.kit import under
from .tiles import MAX_TILES, SIDE, TileTrial, function
from .verdicts import GLOBAL_SYNC, SYNC

ROWS = 2


def _fill(rng, numbers, threads, dtype):
    """Return one loop that fills some tiles. Its row of A is ``row``, however that is kept."""
    value = rng.choice(["k + j", "Ids[k + j]", "moving[0] + j"])
    held = f"held{numbers[0]}[0]"
    definition, row = rng.choice([
        (f"row = T.meta_var({value})", "row"),
        (f"row = T.bind({value})", "row"),
        (f"{held} = {value}", held),
        (f'inner = T.alloc_buffer((1,), "int32", scope="local")\ninner[0] = {value}', "inner[0]"),
    ])  # fmt: skip
    places = [f"tile{number}[j * {threads} + t]" for number in numbers]
    stores = "\n".join(
        f"{place} = A[{row}, (t + {number}) % {SIDE}]"
        for number, place in zip(numbers, places, strict=True)
    )
    if guard := rng.choice(["", "", "j < n - 2", "t + j < 20"]):
        zeros = "\n".join(f'{place} = T.Cast("{dtype}", 0)' for place in places)
        stores = f"{under(f'if {guard}:', stores)}\n{under('else:', zeros)}"
    other_work = rng.choice([""] * 12 + ["\nacc[0] = acc[0] + 1", "\nmoving[0] = j"])
    loop = rng.choice(["range", "range", "T.unroll"])
    return under(f"for j in {loop}({ROWS}):", f"{definition}\n{stores}{other_work}")


def _use(rng, number, threads):
    element = f"tile{number}[j * {threads} + {rng.choice(['t', f'{threads - 1} - t'])}]"
    use = under(
        f"for j in range({ROWS}):", f'acc[0] = (acc[0] * 3 + T.Cast("int32", {element})) % 10007'
    )
    return under(rng.choice(["if t < 7:", "if k != 1:"]), use) if rng.random() < 0.2 else use


def _interruption(rng, dtype):
    """Return a statement that may or may not keep a fill from passing it."""
    return rng.choice([
        "moving[0] = (moving[0] + 1) % 8",
        f'{GLOBAL_SYNC}\nA[k + 1, t] = T.Cast("{dtype}", k)\n{GLOBAL_SYNC}',
        f"{GLOBAL_SYNC}\nIds[t] = (t + k) % 8\n{GLOBAL_SYNC}",
        f'X[0, k, t % 64] = T.Cast("{dtype}", 1)',
        "acc[0] = acc[0] + held0[0]",
        f"{SYNC}\nif k == n - 2:\n    continue",
        f"{SYNC}\nif k == n - 1:\n    break",
    ])  # fmt: skip


def script(seed):
    rng = random.Random(seed)
    down, across = rng.choice([(1, 32), (1, 64), (2, 32)])
    threads, dtype = down * across, rng.choice(["float32", "float32", "float16", "int8"])
    numbers = [*range(rng.randint(2, MAX_TILES))]
    head = ['moving = T.alloc_buffer((1,), "int32", scope="local")\nmoving[0] = 0']
    for number in numbers:
        scope = rng.choice(["shared", "shared", "shared.dyn"])
        head += [
            f'tile{number} = T.alloc_buffer(({ROWS * threads},), "{dtype}", scope="{scope}")',
            f'held{number} = T.alloc_buffer((1,), "int32", scope="local")',
        ]
    shuffled, cut = rng.sample(numbers, len(numbers)), rng.randint(1, len(numbers))
    groups = shuffled[:cut], shuffled[cut:]
    fills = [_fill(rng, group, threads, dtype) for group in groups if group]
    if rng.random() < 0.2:
        fills.append(f'if t == 3:\n    tile{rng.choice(numbers)}[0] = T.Cast("{dtype}", k)')
        fills.insert(-1, SYNC)
    uses = [_use(rng, number, threads) for number in numbers]
    if rng.random() < 0.4:
        uses.insert(rng.randrange(len(uses)), _interruption(rng, dtype))
    if "held0[0]" in "".join(uses) and "held0[0] =" not in "".join(fills):
        head.append("held0[0] = 0")
    body = "\n".join([SYNC, *fills, SYNC, *uses])
    loop = under(f"for k in range({rng.choice(['1', '3', 'n'])}):", body)
    return function(down, across, dtype, [*head, loop]), dtype


class FillTrial(TileTrial):
    write = staticmethod(script)
