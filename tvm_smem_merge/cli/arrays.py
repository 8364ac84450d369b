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
    """Return the file's values for each function, by the name of the parameter or size.

    A key with no function's name applies to every function that has such a parameter or size.
    """
    stored = _read(path) if path else {}
    inputs: dict[str, dict[str, Any]] = {}
    valid_keys: list[str] = []
    for function, func in functions.items():
        names = [str(var.name) for var in (*func.params, *scalars_of(func))]
        keys = {key: name for name in names for key in (name, f"{function}.{name}")}
        inputs[function] = {name: stored[key] for key, name in keys.items() if key in stored}
        valid_keys += keys
    if unknown := stored.keys() - valid_keys:
        key = min(unknown)
        hint = f" Did you mean {nearest(key, valid_keys)!r}?" if valid_keys else ""
        raise ValueError(f"{path} has {key!r}, which is not a parameter or a size.{hint}")
    return inputs


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise ValueError(f"its arrays are over the limit of {MAX_BYTES >> 30} GiB")
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{path} is not a complete .npz file; write it with numpy.savez"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
