"""`Device`, implemented with pycuda, which has no CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from rvit_deploy.backends.cuda.device import BLOCK_THREADS, Event, Kernel, Launch
from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import Array

_STREAM_NON_BLOCKING = 1  # pycuda has no name for it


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
