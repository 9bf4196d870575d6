"""`Device`, implemented with NVIDIA's cuda-bindings."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np

from rvit_deploy.backends.cuda.device import BLOCK_THREADS, Event, Kernel, Launch
from rvit_deploy.backends.cuda.probe import Gpu, use_gpu
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import Array


class BindingsDevice:
    """Calls that free resources are not checked: after a fault they all fail, and would hide it."""

    has_graphs = True

    def __init__(self, gpu: Gpu, driver: Any) -> None:
        self.gpu, self._cuda = gpu, driver

    def current(self) -> AbstractContextManager[None]:
        return use_gpu(self.gpu)

    def allocate(self, size_bytes: int, owner: ExitStack) -> int:
        return int(self._create(owner, self._cuda.cuMemAlloc, self._cuda.cuMemFree, size_bytes))

    def allocate_pinned(self, size_bytes: int, owner: ExitStack) -> Array:
        address = int(self._create(owner, self._cuda.cuMemHostAlloc, self._cuda.cuMemFreeHost, size_bytes, 0))
        return np.frombuffer(memoryview((ctypes.c_uint8 * size_bytes).from_address(address)), np.uint8)

    def create_stream(self, owner: ExitStack) -> int:
        flags = int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self._create(owner, self._cuda.cuStreamCreate, self._cuda.cuStreamDestroy, flags))

    def create_event(self, owner: ExitStack) -> Event:
        known = self._cuda.CUevent_flags
        # With blocking sync, a thread that waits for the event sleeps, and leaves its core to the decoder.
        flags = int(known.CU_EVENT_DISABLE_TIMING) | int(known.CU_EVENT_BLOCKING_SYNC)
        return self._create(owner, self._cuda.cuEventCreate, self._cuda.cuEventDestroy, flags)

    def load_kernel(self, ptx: bytes, name: str, owner: ExitStack) -> Kernel:
        module = self._create(owner, self._cuda.cuModuleLoadData, self._cuda.cuModuleUnload, ptx + b"\0")
        function = self._call(self._cuda.cuModuleGetFunction, module, name.encode())

        def launch(grid: tuple[int, int, int], arguments: Sequence[int], stream: int) -> None:
            typed = (tuple(arguments), (ctypes.c_ulonglong,) * len(arguments))
            self._call(self._cuda.cuLaunchKernel, function, *grid, BLOCK_THREADS, 1, 1, 0, stream, typed, 0)

        return launch

    def capture(self, launch: Launch, stream: int, owner: ExitStack) -> Launch:
        # Thread-local, so that the CUDA calls of the host's other threads cannot break the capture.
        mode = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call(self._cuda.cuStreamBeginCapture, stream, mode)
        with ExitStack() as template:
            try:
                launch()
            finally:
                graph = self._create(
                    template, self._cuda.cuStreamEndCapture, self._cuda.cuGraphDestroy, stream
                )
            executable = self._create(
                owner, self._cuda.cuGraphInstantiate, self._cuda.cuGraphExecDestroy, graph, 0
            )
        return partial(self._call, self._cuda.cuGraphLaunch, executable, stream)

    def upload(self, target: int, source: Array, stream: int) -> None:
        self._call(self._cuda.cuMemcpyHtoDAsync, target, source.ctypes.data, source.nbytes, stream)

    def download(self, target: Array, source: int, stream: int) -> None:
        self._call(self._cuda.cuMemcpyDtoHAsync, target.ctypes.data, source, target.nbytes, stream)

    def copy(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        self._call(self._cuda.cuMemcpyDtoDAsync, target, source, size_bytes, stream)

    def zero(self, target: int, size_bytes: int, stream: int) -> None:
        self._call(self._cuda.cuMemsetD8Async, target, 0, size_bytes, stream)

    def record(self, event: Event, stream: int) -> None:
        self._call(self._cuda.cuEventRecord, event, stream)

    def wait(self, stream: int, event: Event) -> None:
        self._call(self._cuda.cuStreamWaitEvent, stream, event, 0)

    def synchronize_event(self, event: Event) -> None:
        self._call(self._cuda.cuEventSynchronize, event)

    def synchronize_stream(self, stream: int) -> None:
        self._call(self._cuda.cuStreamSynchronize, stream)

    def _create(self, owner: ExitStack, create: Any, destroy: Any, *arguments: object) -> Any:
        """Create a driver object, which is destroyed when `owner` closes."""
        handle = self._call(create, *arguments)
        owner.callback(destroy, handle)
        return handle

    def _call(self, function: Any, *arguments: object) -> Any:
        answer = function(*arguments)
        if not int(status := answer[0]):
            return answer[-1]
        if status == self._cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"{function.__name__} found no room")
        raise BackendError(f"{self.gpu} failed in {function.__name__}: {status.name}.")
