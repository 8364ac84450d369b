"""Runs emitted OpenCL under Oclgrind, a simulator that we did not write."""

import re
import subprocess

import numpy as np

TYPES = {"int32": "int", "float32": "float"}


def run(code, threads, arguments, folder):
    """Run one block of some size or shape. Return the arrays by name, and the complaints."""
    name, parameters = re.search(r"__kernel void (\w+)\((.*)\) \{", code).groups()
    shape = " ".join(map(str, [*np.atleast_1d(threads), 1, 1][:3]))
    lines = ["kernel.cl", name, shape, shape]
    for parameter in re.findall(r"(\w+?)(?:_ptr)?(?:,|$)", parameters):
        array = np.asarray(arguments[parameter], getattr(arguments[parameter], "dtype", "int32"))
        dump = " dump" * (array.ndim > 0)
        lines += [
            f"<size={array.nbytes} {TYPES[str(array.dtype)]}{dump}>",
            " ".join(map(str, array.flat)),
        ]
    (folder / "kernel.cl").write_text(code)
    (folder / "kernel.sim").write_text("\n".join(lines) + "\n")
    command = ["oclgrind-kernel", "--data-races", "kernel.sim"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outputs = {}
    for array, value in re.findall(r"(\w+?)(?:_ptr)?\[\d+\] = (\S+)", done.stdout):
        outputs.setdefault(array, []).append(float(value))
    return outputs, re.sub(r"\d+ warnings? generated.\n", "", done.stderr)
