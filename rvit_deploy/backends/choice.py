"""Opens the backend that was asked for, or picks one and says why."""

import ctypes
import logging
import os
import sys

from rvit_deploy.backends.cpu import CpuBackend
from rvit_deploy.backends.protocol import Backend
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError, OptionError
from rvit_deploy.validation import check_choice

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "cpu")
_CPU_BATCH_SIZE = 24


def open_backend(
    bundle: Bundle,
    name: str,
    *,
    precision: str | None,
    batch_size: int | None,
    threads: int,
    device: int | None = None,
    cuda_driver: str | None = None,
    engine_cache: str | os.PathLike[str] | None = None,
) -> Backend:
    check_choice("backend", name, BACKENDS)
    if name == "auto":
        if _has_nvidia_gpu():
            raise BackendError(
                "There is an NVIDIA GPU, but no backend for it. To use the CPU, pass --backend cpu."
            )
        logger.info("Backend: cpu, because there is no NVIDIA GPU.")
    precision = precision or "fp32"
    if precision not in bundle.manifest.graphs:
        raise OptionError(
            f"{bundle.path} has no {precision} graphs, only {', '.join(bundle.manifest.graphs)}."
        )
    return CpuBackend(bundle, precision=precision, batch_size=batch_size or _CPU_BATCH_SIZE, threads=threads)


def _has_nvidia_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    stub_library, no_device = 34, 100
    return driver.cuInit(0) not in (stub_library, no_device)
