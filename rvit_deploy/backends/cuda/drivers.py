"""`Device`, over NVIDIA's cuda-bindings or over pycuda, which has no CUDA graphs."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from rvit_deploy.backends.cuda.probe import Gpu, use_gpu
from rvit_deploy.backends.cuda.protocols import BLOCK_THREADS, Device, Event, Kernel, Launch
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import Array

_MODULES = {"cuda-bindings": "cuda.bindings.driver", "pycuda": "pycuda.driver"}  # by package
CUDA_DRIVERS = tuple(_MODULES)
_STREAM_NON_BLOCKING = 1  # pycuda has no name for it


def open_device(gpu: Gpu, cuda_driver: str | None = None) -> Device:
    package = cuda_driver or "cuda-bindings"
    try:
        driver = import_module(_MODULES[package])
    except ImportError as error:
        raise BackendError(
            f"The GPU backends need {package} ({error}).", f"Run: pip install {package}"
        ) from error
    return PycudaDevice(gpu, driver) if package == "pycuda" else BindingsDevice(gpu, driver)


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


@cache
def _primary_context(driver: Any, index: int) -> Any:
    """Cached for the life of the process: pycuda detaches a dropped context, which others still use."""
    driver.init()
    return driver.Device(index).retain_primary_context()


class PycudaDevice:
    """pycuda destroys a stream, event or module with its last reference, and only in its own context.

    So callers get numbers, and the one reference stays here until the owner closes.
    """

    has_graphs = False

    def __init__(self, gpu: Gpu, driver: Any) -> None:
        self.gpu, self._cuda = gpu, driver
        self._objects: dict[int, Any] = {}
        self._context = self._call(_primary_context, driver, gpu.index)

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call(self._context.push)
        try:
            yield
        finally:
            self._cuda.Context.pop()

    def allocate(self, size_bytes: int, owner: ExitStack) -> int:
        memory = self._call(self._cuda.mem_alloc, size_bytes)
        owner.callback(memory.free)
        return int(memory)

    def allocate_pinned(self, size_bytes: int, owner: ExitStack) -> Array:
        memory = self._call(self._cuda.pagelocked_empty, (size_bytes,), np.uint8)
        owner.callback(memory.base.free)
        return np.asarray(memory)

    def create_stream(self, owner: ExitStack) -> int:
        stream = self._call(self._cuda.Stream, _STREAM_NON_BLOCKING)
        return self._keep(int(stream.handle), stream, owner)

    def create_event(self, owner: ExitStack) -> Event:
        flags = self._cuda.event_flags
        event = self._call(self._cuda.Event, flags.DISABLE_TIMING | flags.BLOCKING_SYNC)
        return self._keep(-id(event), event, owner)  # negative, so that it is no stream's number

    def load_kernel(self, ptx: bytes, name: str, owner: ExitStack) -> Kernel:
        module = self._call(self._cuda.module_from_buffer, ptx + b"\0")
        key = self._keep(-id(module), self._call(module.get_function, name), owner)

        def launch(grid: tuple[int, int, int], arguments: Sequence[int], stream: int) -> None:
            function = self._objects[key].prepare("Q" * len(arguments))
            block = (BLOCK_THREADS, 1, 1)
            self._call(function.prepared_async_call, grid, block, self._objects[stream], *arguments)

        return launch

    def capture(self, launch: Launch, stream: int, owner: ExitStack) -> Launch:
        raise BackendError("pycuda has no CUDA graphs.")

    def upload(self, target: int, source: Array, stream: int) -> None:
        self._call(self._cuda.memcpy_htod_async, target, source, self._objects[stream])

    def download(self, target: Array, source: int, stream: int) -> None:
        self._call(self._cuda.memcpy_dtoh_async, target, source, self._objects[stream])

    def copy(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        self._call(self._cuda.memcpy_dtod_async, target, source, size_bytes, self._objects[stream])

    def zero(self, target: int, size_bytes: int, stream: int) -> None:
        self._call(self._cuda.memset_d8_async, target, 0, size_bytes, self._objects[stream])

    def record(self, event: Event, stream: int) -> None:
        self._call(self._objects[event].record, self._objects[stream])

    def wait(self, stream: int, event: Event) -> None:
        self._call(self._objects[stream].wait_for_event, self._objects[event])

    def synchronize_event(self, event: Event) -> None:
        self._call(self._objects[event].synchronize)

    def synchronize_stream(self, stream: int) -> None:
        self._call(self._objects[stream].synchronize)

    def _keep(self, key: int, made: object, owner: ExitStack) -> int:
        self._objects[key] = made
        owner.callback(self._objects.pop, key)
        return key

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except self._cuda.MemoryError as error:
            raise MemoryError(str(error)) from error
        except self._cuda.Error as error:
            raise BackendError(f"{self.gpu} failed: {error}.") from error
