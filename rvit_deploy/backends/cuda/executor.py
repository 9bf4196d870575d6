"""The `Executor` and `Program` protocols: how the scheduler loads a graph and runs it on a CUDA stream."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol

from rvit_deploy.backends.cuda.device import Launch
from rvit_deploy.bundle import Manifest, Role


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
