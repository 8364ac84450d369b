"""The table of PTX's arithmetic, logic, comparisons, conversions and moves.

A formula takes the instruction's modifiers and its decoded sources, in the order of TVM's table of
PTX, and returns its result or a tuple of them. The types in TVM's table decode and encode them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...values import Array, Value, chosen, element, viewed
from ..operands import Operands, Run
from . import comparisons, conversions, floats, integers, taints
from .formats import Modifiers, decode, encode, format_of
from .integers import elementwise, saturated, width

Formula = Callable[..., Any]


def _plain(function: Callable[..., Array]) -> Formula:
    """Return a formula that does not depend on the modifiers."""
    return lambda _, *sources: function(*sources)


def _look_up_and_test(modifiers: Modifiers, *sources: Array) -> tuple[Array, Array]:
    """Run the form of ``lop3`` that also sets a predicate."""
    result = elementwise(integers.look_up)(modifiers, *sources[:-1]).astype(np.uint32)
    return result, comparisons.LOGIC[modifiers["boolop"]](result != 0, sources[-1])


_MIXED = "_mixed_vec.*"
_FORMULAS: dict[str, Formula] = {
    # Floats
    f"add(_half|{_MIXED})?": floats.add,
    f"sub(_half|{_MIXED})?": lambda m, a, b: floats.add(m, a, -b),
    f"mul(_half|{_MIXED})?": _plain(np.multiply),
    f"fma(_half|{_MIXED})?|mad_f": lambda m, a, b, c: floats.add(m, a * b, c),
    "div_f": _plain(np.divide),
    "rcp": _plain(np.reciprocal),
    "sqrt": _plain(np.sqrt),
    "rsqrt": lambda _, a: 1 / np.sqrt(a),
    "ex2(_half)?": _plain(np.exp2),
    "lg2": _plain(np.log2),
    "sin": _plain(np.sin),
    "cos": _plain(np.cos),
    "tanh(_half)?": _plain(np.tanh),
    "copysign": lambda _, a, b: np.copysign(b, a),
    "testp": floats.has_property,
    # Floats and integers
    "abs(_f|_half)?": _plain(np.abs),
    "neg(_int|_half)?": _plain(np.negative),
    "min3?": floats.minimum,
    "max3?": floats.maximum,
    "setp(_half)?(_bool)?(_pq)?": comparisons.set_predicates,
    "set(_half)?(_bool)?": comparisons.set_register,
    # Integers
    "add_int": elementwise(lambda m, a, b: saturated(m, a + b)),
    "sub_int": elementwise(lambda m, a, b: saturated(m, a - b)),
    "(mul|mad)_(int|wide)": elementwise(integers.multiply),
    "(mul|mad)24": elementwise(integers.multiply24),
    "div": elementwise(integers.divide),
    "rem": elementwise(lambda m, a, b: a - integers.divide(m, a, b) * b),
    "sad": elementwise(lambda _, a, b, c: abs(a - b) + c),
    "dp[24]a": elementwise(integers.dot),
    # Bits
    **{name: _plain(function) for name, function in comparisons.LOGIC.items()},
    "not": _plain(np.invert),
    "cnot": lambda _, a: a == 0,
    "lop3": elementwise(integers.look_up),
    "lop3_bool": _look_up_and_test,
    "lop3_bool_sink": lambda m, *sources: _look_up_and_test(m, *sources)[1],
    "shl": elementwise(lambda m, a, count: a << min(count, width(m))),
    "shr": elementwise(lambda _, a, count: a >> count),
    "shf": elementwise(integers.funnel_shift),
    "popc": elementwise(lambda _, a: a.bit_count()),
    "clz": elementwise(lambda m, a: width(m) - a.bit_length()),
    "brev": elementwise(lambda m, a: int(f"{a:0{width(m)}b}"[::-1], 2)),
    "bfind": elementwise(integers.find_top_bit),
    "fns": elementwise(integers.find_set_bit),
    "bfe": elementwise(integers.extract),
    "bfi": elementwise(integers.insert),
    "szext": elementwise(integers.extend),
    "bmsk": elementwise(integers.bit_mask),
    "prmt": elementwise(integers.permute),
    # Conversions
    "cvt(_(b?f16x2|tf32|ue8m0x2|f[468]x2)_(f32|bf16x2|fp16x2|ue8m0x2|f[468]x2))?": (
        conversions.convert
    ),
    "cvt_rs_b?f16x2_f32": conversions.convert_stochastically,
    "cvt_pack(_c)?": elementwise(integers.pack_saturated),
    # A cache policy is only a hint, so any value will do.
    "createpolicy_(fractional|fraction|cvt)": lambda *_: np.zeros((1, 1), np.uint64),
}


def _compute(formula: Formula, given: Operands) -> None:
    """Apply a formula to the active threads' registers."""
    forms = {name: format_of(token) for name, token in given.types.items()}
    values = {name: given.values(name) for name in given.sources}
    numbers = (decode(value.data, forms[name], given.modifiers) for name, value in values.items())
    results = formula(given.modifiers, *numbers)
    if not isinstance(results, tuple):
        results = (results,)
    for name, result in zip(given.results, results, strict=False):
        value = Value(encode(result, forms[name], given.modifiers))
        if any(source.taint is not None for source in values.values()):
            sources = [(source, forms[key]) for key, source in values.items()]
            value = taints.tainted(given.name, value.data, forms[name], sources)
        given.assign(name, value)


def _move(given: Operands) -> None:
    """Run ``mov``, which may join several registers into one, or split one into several."""
    value = given.values("a")
    if given.types["d"] == "pred":
        given.assign("d", Value((value.data != 0).astype(np.uint32), value.taint))
    else:
        given.assign("d", viewed(value, element(f"uint{format_of(given.types['d']).bits}")))


def _select(given: Operands) -> None:
    """Run ``selp`` or ``slct``. The source that is not chosen may be undefined."""
    data, taint, _ = given.values("c")
    test = decode(data, format_of(given.types["c"]), given.modifiers)
    is_first = test if given.types["c"] == "pred" else test >= 0
    a, b = (viewed(given.values(name), given.kind("d")) for name in "ab")
    given.assign("d", chosen(Value(is_first, taint), a, b))


ARITHMETIC: dict[str, Run] = {
    **{pattern: partial(_compute, formula) for pattern, formula in _FORMULAS.items()},
    "mov(_(un)?pack_(b16x[24]|b32x2))?": _move,
    "selp|slct": _select,
}
"""The function that runs each instruction, by a pattern for its name in TVM's table."""
