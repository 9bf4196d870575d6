"""The `torch` executor: runs the torch modules for the GPU scheduler. It needs a CUDA build of torch."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.backends.cuda.protocols import GraphSetup, Launch, translated_errors
from rvit_deploy.backends.cuda.stage import row_bytes
from rvit_deploy.bundle import PEncoder, Port, Role
from rvit_deploy.errors import BackendError
from rvit_deploy.model.towers import StepModule
from rvit_deploy.model.transformer import Block

# torch allows one capture at a time in a process, and cannot empty its cache during one.
_capturing = threading.RLock()
_explained = partial(translated_errors, "torch", RuntimeError)


def check_torch(gpu: Gpu) -> None:
    if not torch.version.cuda:
        raise BackendError(
            f"torch {torch.__version__} is built without CUDA.", "Install a build that has it."
        )
    if not torch.cuda.is_available():
        raise BackendError(
            f"torch {torch.__version__} needs CUDA {torch.version.cuda}, and cannot use this driver, which "
            f"runs up to CUDA {gpu.driver_version}.",
            "Upgrade the driver, or install a torch built for it.",
        )


def torch_device(gpu: Gpu) -> torch.device:
    return torch.device("cuda", gpu.index)


def borrow_bytes(address: int, size_bytes: int, device: torch.device) -> Tensor:
    """A uint8 tensor that views the scheduler's device memory, without a copy."""
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


@dataclass
class TorchExecutor:
    build: Callable[[Role], nn.Module]  # gives a module that this may modify; the image graphs share one
    p_encoder: PEncoder
    _towers: dict[tuple[bool, str], nn.Module] = field(default_factory=dict)

    def __call__(self, setup: GraphSetup) -> "TorchProgram":
        place = torch_device(setup.device.gpu)
        # cuBLAS keeps a workspace for each stream, which other code can make torch free. That of a stream
        # that only ever captures lies in the graphs' own pool, where it stays.
        capture_stream = setup.device.create_stream(setup.owner)
        # Before that stream goes: with expandable segments, torch waits for a stream to free its memory.
        setup.owner.callback(_return_memory)
        if (key := (setup.role == "text", setup.precision)) not in self._towers:
            with _explained():
                tower = self.build(setup.role).to(place)
                for block in tower.modules():
                    if isinstance(block, Block):
                        block.fold_activation()
                self._towers[key] = tower
                setup.owner.callback(self._towers.pop, key)
                torch.cuda.current_stream(place).synchronize()  # our streams do not wait for that one
        return TorchProgram(setup, StepModule(self._towers[key], setup.role, self.p_encoder), capture_stream)


class TorchProgram:
    max_batch_size: int | None = None

    def __init__(self, setup: GraphSetup, module: nn.Module, capture_stream: int) -> None:
        self._setup, self._module, self._place = setup, module, torch_device(setup.device.gpu)
        self._stream = self._borrow_stream(setup.stream)
        self._capture_stream = self._borrow_stream(capture_stream)
        self._graphs: dict[int, Any] = {}
        self._pool: Any = None
        setup.owner.callback(self._close)

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        return {rows: self._bind(rows, addresses) for rows in sizes}

    def _bind(self, rows: int, addresses: Mapping[str, int]) -> Launch:
        with _explained():
            inputs = [self._borrow(port, rows, addresses[port.name]) for port in self._setup.inputs]
            outputs = [self._borrow(port, rows, addresses[port.name]) for port in self._setup.outputs]

        def compute() -> None:
            with torch.inference_mode():
                for target, result in zip(outputs, self._module(*inputs), strict=True):
                    target.copy_(result)

        def launch() -> None:
            with _explained(), torch.cuda.stream(self._stream):
                (self._graphs[rows].replay if rows in self._graphs else compute)()

        launch()  # libraries load and choose their kernels, which a capture does not allow
        if self._setup.captures:
            try:
                with _capturing, _explained():
                    self._stream.synchronize()
                    self._graphs[rows] = self._capture(compute)
            except BackendError as error:
                self._setup.stop_capturing(error)
        return launch

    def _capture(self, compute: Launch) -> Any:
        """Capture a CUDA graph, without `torch.cuda.graph`: its `synchronize` and `empty_cache` would both
        wait for the whole device, on which decoders or the host's own code may be running."""
        if self._pool is None:  # the graphs replay on one stream, so they can share a pool
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                compute()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph

    def _borrow(self, port: Port, rows: int, address: int) -> Tensor:
        memory = borrow_bytes(address, rows * row_bytes(port), self._place)
        if memory.data_ptr() != address:
            raise BackendError(f"torch {torch.__version__} copied a buffer that it was to share.")
        return memory.view(getattr(torch, port.dtype)).view(rows, *port.shape)

    def _borrow_stream(self, stream: int) -> Any:
        return torch.cuda.ExternalStream(stream, device=self._place)  # type: ignore[no-untyped-call]

    def _close(self) -> None:
        self._graphs.clear()
        del self._module


def _return_memory() -> None:
    with _capturing, suppress(RuntimeError):  # after a fault, every CUDA call fails
        torch.cuda.empty_cache()
