"""Finds a GPU, checks its driver against the installed wheels, and makes its primary context current.

It calls the driver through ctypes, so that it gives an answer whichever extras are installed. Ask it before
any other library: without a driver, TensorRT crashes and ONNX Runtime runs on the CPU.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from rvit_deploy.errors import BackendError
from rvit_deploy.utils import check_count

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_CAPTURE_THREAD_LOCAL = 1
_REMEDIES = {
    2: "Free some of the GPU's memory: nvidia-smi shows what holds it.",
    3: "A process that forks after using CUDA cannot use it again: start workers with `spawn`.",
    46: "Another process may hold the GPU in exclusive mode: see nvidia-smi.",
    803: "The driver's library and its kernel module differ: reboot, or reinstall the driver.",
}
# The first driver branch that runs each major version of CUDA. Minor versions need no newer one.
_DRIVER_BRANCHES = {12: 525, 13: 580}


class NoGpuError(BackendError):
    """This process can see no NVIDIA GPU at all, as opposed to one that it cannot use."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    driver_version: str  # the newest CUDA that the driver runs, such as "13.0"

    def __str__(self) -> str:
        major, minor = self.compute_capability
        return f"GPU {self.index} ({self.name}, sm{major}{minor}, {self.memory_bytes / 2**30:.0f} GiB)"


def find_gpu(device: int = 0) -> Gpu:
    device = check_count("device", device, 0)
    if (status := _driver().cuInit(0)) == _STUB_LIBRARY:
        raise NoGpuError(f"There is no NVIDIA driver: {_LIBRARY} is only the CUDA toolkit's stub.")
    if status != _NO_DEVICE:
        _check("cuInit", status)
    count = 0 if status == _NO_DEVICE else _ask("cuDeviceGetCount")
    if not count:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        raise NoGpuError(f"The NVIDIA driver finds no GPU{hint}.")
    if device >= count:
        raise BackendError(f"There is no GPU {device}: the NVIDIA driver finds {count}, counted from 0.")

    handle, name, memory = _ask("cuDeviceGet", device), ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call("cuDeviceGetName", name, len(name), handle)
    _call("cuDeviceTotalMem_v2", ctypes.byref(memory), handle)
    version = _ask("cuDriverGetVersion")
    return Gpu(
        index=device,
        name=name.value.decode(errors="replace"),
        compute_capability=(
            _ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle),
            _ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, handle),
        ),
        multiprocessors=_ask("cuDeviceGetAttribute", _MULTIPROCESSORS, handle),
        memory_bytes=memory.value,
        driver_version=f"{version // 1000}.{version % 1000 // 10}",
    )


@contextmanager
def use_gpu(gpu: Gpu) -> Iterator[None]:
    """Make the GPU's primary context current in this thread, and afterwards whichever was before.

    Meanwhile the thread ignores the captures of other threads. By default, while ONNX Runtime or the host's
    torch captures a CUDA graph, our allocations and waits would fail, and would break that capture too.
    """
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_THREAD_LOCAL))
    _call("cuCtxPushCurrent_v2", _primary_context(gpu.index))
    _driver().cuThreadExchangeStreamCaptureMode(mode)  # if it fails, both swaps do nothing
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(mode)
        _driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """Never released, as in the CUDA runtime: that would destroy whatever was made in it."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _ask("cuDeviceGet", index))
    return context


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        raise NoGpuError(f"There is no NVIDIA driver: {_LIBRARY} cannot be loaded.") from None


def _ask(function: str, *arguments: object) -> int:
    answer = ctypes.c_int()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value


def _call(function: str, *arguments: object) -> None:
    _check(function, getattr(_driver(), function)(*arguments))


def _check(function: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        cause = (text.value or b"unknown error").decode(errors="replace")
        remedy = _REMEDIES.get(status, "See whether nvidia-smi works.")
        raise BackendError(f"The NVIDIA driver failed in {function}: {cause} (error {status}).", remedy)


def check_driver(gpu: Gpu, *wheels: str) -> None:
    """Raise if one of these wheels is installed, and is built for a later major CUDA than the driver runs.

    Ask before the library starts: TensorRT may crash on such a driver, and ONNX Runtime blames cuDNN.
    """
    driver = int(gpu.driver_version.partition(".")[0])
    if too_new := {wheel: major for wheel in wheels if (major := _cuda_major(wheel)) > driver}:
        needed = max(too_new.values())
        branch = _DRIVER_BRANCHES.get(needed)
        raise BackendError(
            f"The NVIDIA driver runs up to CUDA {gpu.driver_version}, and CUDA {needed} is needed by "
            f"{', '.join(too_new)}.",
            f"Upgrade the driver to {branch} or later." if branch else "Upgrade the driver.",
        )


def _cuda_major(wheel: str) -> int:
    """0 for a wheel that is absent or does not say, as with JetPack's own TensorRT."""
    if wheel.startswith("tensorrt"):  # the CUDA is in the name of the wheel that holds the libraries
        return next((major for major in _DRIVER_BRANCHES if _find(f"{wheel}-cu{major}-libs")), 0)
    if (found := _find(wheel)) is None:
        return 0
    if wheel == "cuda-bindings":  # its version is CUDA's
        return int(found.version.partition(".")[0])
    runtime = re.search(r"nvidia-cuda-runtime\D*(\d+)", " ".join(found.requires or ()))
    return int(runtime[1]) if runtime else 0


def _find(wheel: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=wheel)), None)
