"""Chooses the torch device for training, and sets its threads and attention kernel."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rvit_deploy.backends import NoGpuError, find_gpu
from rvit_deploy.backends.torch.executor import check_torch
from rvit_deploy.errors import BackendError, OptionError

logger = logging.getLogger(__name__)


def choose_device(backend: str, index: int | None) -> torch.device:
    """The device to train on. As in encoding, `auto` fails if a GPU is present but unusable."""
    if backend == "cpu":
        if index is not None:
            raise OptionError("--device names a GPU, and --backend cpu uses none.")
        return torch.device("cpu")
    try:
        gpu = find_gpu(index or 0)
    except NoGpuError as error:
        if backend != "auto" or index is not None:
            raise
        logger.info("Training on the CPU. %s", error)
        return torch.device("cpu")
    try:
        check_torch(gpu)
    except BackendError as error:
        raise BackendError(f"{error}\nTo train without the GPU, pass --backend cpu.") from error
    logger.info("Training on GPU %d.", index or 0)
    return torch.device("cuda", index or 0)


@contextmanager
def training_on(device: torch.device, threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # The backward passes of CUDA's fused attention add in no fixed order, so no run would repeat.
        with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise BackendError(
            f"{device} ran out of memory. Free some and run this again, or pass --backend cpu."
        ) from error
    finally:
        torch.set_num_threads(before)
