"""Checks that a buffer's strips, taken together, are used just as the whole buffer was.

    c[i * 64 + tx] = ...                for strip in range(2):
                                            if i // 2 == strip: c[i % 2 * 64 + tx] = ...

The new kernel is evaluated once for each strip. Each access to the buffer must be made in exactly
one. With the strips laid end to end, the accesses must then be those of a new layout.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import ir, tirx
from tvm.tirx import Buffer, Stmt

from ..devices import MemoryModel
from ..errors import InvalidRewrite
from ..ir import effects, tree
from ..ir.tree import key
from .layouts import Access, Accesses, bits_in, new_places
from .program import Program


def validate_strips(old: Stmt, new: Stmt, memory: MemoryModel) -> None:
    """Raise ``InvalidRewrite`` unless the buffers that have shrunk hold the same data in strips."""
    before, loops = Program(old), [*filter(_is_over_strips, tree.find_all(new, tirx.For))]
    most = max(int(loop.extent) for loop in loops)
    programs = [Program(tree.mapped(new, (tirx.For, partial(_in_strip, i)))) for i in range(most)]
    for whole, part in zip(before.shared.values(), programs[0].shared.values(), strict=True):
        if not whole.same_as(part):
            (loop,) = (each for each in loops if part in tree.find_all(each, ir.Var))
            with np.errstate(all="ignore"):
                _validate(before, programs[: int(loop.extent)], whole, part, memory)


def _is_over_strips(loop: tirx.For) -> bool:
    """Return whether a loop starts by declaring a buffer dead. No pipeline has been built yet."""
    first = tree.parts(loop.body)[0]
    return isinstance(first, tirx.AttrStmt) and first.attr_key == effects.KILL


def _in_strip(number: int, loop: tirx.For) -> Stmt:
    """Return one iteration of a loop over strips, and any other loop as it is."""
    if not _is_over_strips(loop):
        return loop
    value = tirx.const(min(number, int(loop.extent) - 1), "int32")
    return tree.sequence([tirx.Bind(loop.loop_var, value), loop.body])


def _validate(
    before: Program, strips: Sequence[Program], whole: Buffer, part: Buffer, memory: MemoryModel
) -> None:
    olds = _accesses(before, whole, memory)
    news = [_accesses(program, part, memory) for program in strips]
    if any(len(each) != len(olds) for each in news):
        raise InvalidRewrite(whole.name, "the statements that use it have changed")
    size, pairs = bits_in(part), []
    for old, *parts in zip(olds, *news, strict=True):
        if (sum(each.active.astype(int) for each in parts) != old.active).any():
            raise InvalidRewrite(whole.name, "an access to it is not made in exactly one strip")
        was_inside = (old.addresses < bits_in(whole)).all(axis=-1, keepdims=True)
        if any((was_inside & each.active & (each.addresses >= size)).any() for each in parts):
            raise InvalidRewrite(whole.name, "an access goes past the end of its strip")
        places = (np.where(e.active, e.addresses + i * size, 0) for i, e in enumerate(parts))
        pairs.append((old, parts[0]._replace(addresses=sum(places))))
    new_places(whole, len(strips) * size, pairs)


def _accesses(program: Program, buffer: Buffer, memory: MemoryModel) -> list[Access]:
    finder = Accesses(program, {key(buffer)}, memory)
    sites = [*filter(finder.mentions_a_moved_buffer, program.sites)]
    # A branch around the whole epilogue might be taken in no sample.
    finder.evaluator.assumed = set.intersection(*(set(site.scope.chain()) for site in sites))
    return [access for site in sites for access in finder.accesses(site, ())[key(buffer)]]
