"""Reads ``--inputs``: arrays and numbers by a parameter's name, or by ``function.parameter``."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import nearest
from ..ir.parameters import scalars_of

MAX_BYTES = 4 << 30


def inputs_by_function(
    path: Path | None, functions: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """A bare name goes to each function that has it."""
    stored, found = _read(path) if path else {}, {}
    unused, valid = set(stored), list[str]()
    for name, func in functions.items():
        names = [str(each.name) for each in (*func.params, *scalars_of(func))]
        keys = {key: each for each in names for key in (each, f"{name}.{each}")}
        found[name] = {each: stored[key] for key, each in keys.items() if key in stored}
        unused, valid = unused - keys.keys(), [*valid, *keys]
    for key in sorted(unused):
        hint = f" Did you mean {nearest(key, valid)!r}?" if valid else ""
        raise ValueError(f"{path} has {key!r}, which is no parameter or size.{hint}")
    return found


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(each.file_size for each in archive.infolist())
        if size > MAX_BYTES:
            raise ValueError(f"its arrays are over the limit of {MAX_BYTES >> 30} GiB")
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npz file, as numpy.savez writes one") from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
