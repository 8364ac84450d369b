"""Lists the modifiers of PTX that are modelled, so that any other is refused and never ignored."""

from collections.abc import Iterator, Mapping

from ...errors import CheckError

# The slots of TVM's table in which every choice is modelled. A type that is not modelled is
# refused where it is decoded.
_MODELLED = """
    api action kind unit target op warp cta sync aligned completion proxy proxykind
    type dtype atype btype ctype stype srctype abtype convert vec
    mode rnd ftz noftz sat satfinite relu nan abs xorsign shiftamt cmp boolop dir
    sem scope mmio nc space src dst dim read op_restrict
    expect_tx nocomplete noinc parity shape alayout blayout num trans
"""
# These only advise the caches.
_HINTS = "cop l1ev l2ev cache prefetch level evict pri sec tensormap"
_ANY_CHOICE = {*_MODELLED.split(), *_HINTS.split()}
_PARTLY_MODELLED = {
    "load_mode": {"tile"},
    "cta_group": {"cta_group::1"},
    "layout": {"layout::v0"},
    "phase_type": {"phase_type::primary"},
    "redop": {"add", "min", "max", "and", "or", "xor"},
}
_CLUSTERS = "multicast::cluster", "cta_group::2"


def require_modelled(name: str, modifiers: Mapping[str, str]) -> None:
    """Raise CheckError if an instruction, named as in TVM's table, has an unmodelled modifier."""
    for modifier in _unmodelled(name, modifiers):
        feature = "clusters, as in " if modifier in _CLUSTERS else ""
        raise CheckError(f"check does not model {feature}T.ptx.{name} with .{modifier}")


def _unmodelled(name: str, modifiers: Mapping[str, str]) -> Iterator[str]:
    for slot, modifier in modifiers.items():
        if modifier and slot not in _ANY_CHOICE and modifier not in _PARTLY_MODELLED.get(slot, ()):
            yield modifier
    if name.startswith("cp_async_bulk") and modifiers.get("sem") == "relaxed":
        yield "relaxed"
    # Numbers are computed in float64, which rounds to nearest.
    rounding = modifiers.get("rnd") or modifiers.get("mode")
    is_from_64_bits = modifiers.get("atype") in ("s64", "u64")
    if rounding in ("rz", "rm", "rp") and (modifiers.get("type") == "f64" or is_from_64_bits):
        yield rounding
