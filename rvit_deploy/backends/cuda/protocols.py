"""The scheduler's interface to the CUDA driver, and to the library that runs a graph."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.bundle import Port, Role
from rvit_deploy.errors import BackendError, RvitError
from rvit_deploy.utils import Array, logger

BLOCK_THREADS = 256
_NO_MEMORY = re.compile(r"out ?of ?memory|failed to allocate|ALLOC_FAILED|smaller than requested", re.I)

Event: TypeAlias = Any
# Queues work on a stream, and does not wait for it.
Launch: TypeAlias = Callable[[], object]
# Takes the grid, arguments that are all 64-bit integers, and a stream. A block has BLOCK_THREADS threads.
Kernel: TypeAlias = Callable[[tuple[int, int, int], Sequence[int], int], None]


class Device(Protocol):
    """Addresses and streams are plain integers, as TensorRT, ONNX Runtime and torch take them.

    Every call needs `current()`. What a call makes is freed when its `owner` closes, which needs it too.
    Out of memory is a MemoryError, and any other failure a BackendError.
    """

    gpu: Gpu
    has_graphs: bool

    def current(self) -> AbstractContextManager[None]:
        """Make the GPU's primary context current in this thread."""

    def allocate(self, size_bytes: int, owner: ExitStack) -> int: ...

    def allocate_pinned(self, size_bytes: int, owner: ExitStack) -> Array: ...

    def create_stream(self, owner: ExitStack) -> int:
        """A stream that never waits for the default one, which the host's own code may be using."""

    def create_event(self, owner: ExitStack) -> Event: ...

    def load_kernel(self, ptx: bytes, name: str, owner: ExitStack) -> Kernel: ...

    def capture(self, launch: Launch, stream: int, owner: ExitStack) -> Launch:
        """Record `launch` as a CUDA graph, without running it. The result replays it on the same stream."""

    def upload(self, target: int, source: Array, stream: int) -> None: ...

    def download(self, target: Array, source: int, stream: int) -> None: ...

    def copy(self, target: int, source: int, size_bytes: int, stream: int) -> None: ...

    def zero(self, target: int, size_bytes: int, stream: int) -> None: ...

    def record(self, event: Event, stream: int) -> None: ...

    def wait(self, stream: int, event: Event) -> None:
        """Make the stream wait for the event's latest recording, if it has one."""

    def synchronize_event(self, event: Event) -> None: ...

    def synchronize_stream(self, stream: int) -> None: ...


@dataclass(kw_only=True)
class GraphSetup:
    """One graph to load, and the stream that will run it. All that it takes is freed when `owner` closes."""

    device: Device
    role: Role
    precision: str  # its own: a graph of the fp16 set may have stayed in FP32
    inputs: list[Port]
    outputs: list[Port]
    stream: int
    owner: ExitStack
    captures: bool  # whether to run it as CUDA graphs

    def stop_capturing(self, error: Exception) -> None:
        self.captures = False
        logger.warning("Going on without CUDA graphs for %s, which slows small batches. %s", self.role, error)


class Program(Protocol):
    """A loaded graph."""

    max_batch_size: int | None

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        """Prepare to run each batch size at these addresses, as a CUDA graph if its setup `captures`.

        It is called once, with the largest size first. No other work is under way, and the inputs hold valid
        values, so it may run the graph. What it returns must neither allocate nor capture.
        """


# Loads a graph. Out of device memory is a MemoryError, here and in the program's calls.
Executor: TypeAlias = Callable[[GraphSetup], Program]


@contextmanager
def translated_errors(library: str, kind: type[Exception]) -> Iterator[None]:
    """Turn a library's errors of this kind into a MemoryError or a BackendError."""
    try:
        yield
    except (RvitError, MemoryError):
        raise
    except kind as error:
        cause = " ".join(str(error).split())
        if _NO_MEMORY.search(f"{type(error).__name__} {cause}"):
            raise MemoryError(cause) from error
        raise BackendError(f"{library} failed on the GPU: {cause[:400]}") from error
