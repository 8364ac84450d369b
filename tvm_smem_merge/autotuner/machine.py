"""Checks that this machine can compile and run a target's kernels, and says what it lacks."""

import ctypes
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tvm
from tvm.support.nvcc import find_cuda_path

_CUDA_RUNTIME, _CUDA_DRIVER = "libcudart.so.13", "libcuda.so.1"
_NVRTC_OPTIONS = "TVM_CUDA_NVRTC_EXTRA_OPTS"
_INSTALL_EXTRA = "install the extra tvm_smem_merge[cuda]"


def require_gpu(target: Any) -> Any:
    """Return the device that will run a target's kernels, or raise a RuntimeError that says why."""
    device, kind = tvm.device(target.get_target_device_type()), target.kind.name
    if tvm.get_global_func(f"device_api.{device.type}", allow_missing=True) is None:
        raise RuntimeError(_why_no_runtime(kind))
    if not device.exist:
        raise RuntimeError(f"timing needs a GPU, and TVM finds none for {kind}")
    if kind in ("cuda", "rocm"):
        _require_architecture(device, target)
    if kind == "cuda":
        _require_cuda_compiler()
    return device


def can_run(card: str, arch: str) -> bool:
    """Return whether an NVIDIA card, such as "sm_90", can run kernels written for ``arch``.

    TVM compiles for the installed card, so a card newer than ``arch`` works. The exceptions are
    "sm_90a" and the like, which run only on that chip, and "sm_100f" and the like, which run only
    within that family.
    """
    actual, wanted = (int(re.sub(r"\D", "", name)) for name in (card, arch))
    if arch.endswith("a"):
        return actual == wanted
    if arch.endswith("f"):
        return actual >= wanted and actual // 10 == wanted // 10
    return actual >= wanted


def _require_architecture(device: Any, target: Any) -> None:
    if target.kind.name == "cuda":
        card, arch = f"sm_{device.compute_version.replace('.', '')}", str(target.attrs["arch"])
        is_runnable = can_run(card, arch)
    else:
        card, arch = str(tvm.target.Target("rocm").attrs["mcpu"]), str(target.attrs["mcpu"])
        is_runnable = card == arch
    if not is_runnable:
        raise RuntimeError(
            f"the target is {arch}, which this machine's GPU ({device.device_name}, {card}) "
            f"cannot run. Tune for {card}, or on a GPU that matches the target"
        )


def _require_cuda_compiler() -> None:
    if os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvcc":
        if not shutil.which("nvcc"):
            raise RuntimeError("TVM_CUDA_COMPILE_MODE is nvcc, but nvcc is not on the PATH")
    elif not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise RuntimeError(
            "TVM compiles with NVRTC, which needs the package cuda-bindings: "
            f"{_INSTALL_EXTRA}, or set TVM_CUDA_COMPILE_MODE=nvcc to use nvcc"
        )
    else:
        _require_headers()


def _require_headers() -> None:
    """Raise a RuntimeError unless NVRTC will find the headers that TVM makes every kernel use."""
    remedy = "set CUDA_PATH to the folder that holds CUDA's include/"
    try:
        root = Path(find_cuda_path())
    except RuntimeError as error:
        raise RuntimeError(f"NVRTC needs CUDA's headers, and TVM finds none: {remedy}") from error
    folders = [root / "include", *root.glob("targets/*/include")]
    if not any((folder / "cuda_runtime.h").is_file() for folder in folders):
        raise RuntimeError(f"NVRTC needs CUDA's headers, which are not in {root}: {remedy}")
    added = re.findall(r"(?:-I|--include-path=)\s*(\S+)", os.environ.get(_NVRTC_OPTIONS, ""))
    folders += [*root.glob("targets/*/include/cccl"), *map(Path, added)]
    if not any((folder / "cuda/std/cstdint").is_file() for folder in folders):
        raise RuntimeError(
            f"NVRTC needs the headers of libcu++, which TVM does not find in {root}: set "
            f"{_NVRTC_OPTIONS} to -I and their folder, which is usually {root / 'include/cccl'}"
        )


def _why_no_runtime(kind: str) -> str:
    """Return why TVM has no runtime for a kind of target.

    TVM hides the error when its CUDA runtime fails to load, so this tries the libraries itself.
    """
    if kind != "cuda" or not any(Path(tvm.__file__).parent.glob("lib/libtvm_runtime_cuda.so")):
        return f"this build of TVM has no runtime for {kind}, so it cannot time kernels on that GPU"
    reasons = []
    if not _loads(_CUDA_DRIVER):
        reasons.append(f"timing needs a GPU, and NVIDIA's driver ({_CUDA_DRIVER}) is not installed")
    if not _loads(_CUDA_RUNTIME):
        reasons.append(
            f"TVM cannot use a GPU without CUDA 13's runtime ({_CUDA_RUNTIME}): install the CUDA "
            f"toolkit or {_INSTALL_EXTRA}, and add the library's folder to LD_LIBRARY_PATH"
        )
    return "; ".join(reasons) or (
        f"TVM could not load its CUDA runtime when it was imported: check that {_CUDA_RUNTIME} is "
        "on LD_LIBRARY_PATH, and that the GPU's driver supports CUDA 13"
    )


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
