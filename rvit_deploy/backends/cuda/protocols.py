"""What the scheduler needs of the CUDA driver, and of the library that runs a graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol, TypeAlias

from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.bundle import Manifest, Role
from rvit_deploy.utils import Array

BLOCK_THREADS = 256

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


class Program(Protocol):
    """One graph, loaded for one stream."""

    max_batch_size: int | None

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        """Prepare to run each batch size at these addresses, as a CUDA graph if the device has them.

        It is called once, with the largest size first. No other work is under way, and the inputs hold valid
        values, so it may run the graph. What it returns must neither allocate nor capture.
        """


class Executor(Protocol):
    """Loads graphs. Out of device memory is a MemoryError, here and in its programs' calls."""

    name: str

    def load(self, role: Role, stream: int, owner: ExitStack) -> Program:
        """Load one graph for `stream`. It is freed when `owner` closes."""


def graph_precision(manifest: Manifest, role: Role, precision: str) -> str:
    """The precision that one graph really has: a graph of the fp16 set may have stayed in FP32.

    The manifest of an in-memory module lists no graphs, and gives `precision` itself.
    """
    return manifest.graphs[precision][role].precision if manifest.graphs else precision
