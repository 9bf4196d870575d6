"""The `torch` executor: runs the torch modules for the GPU scheduler. It needs a CUDA build of torch."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rvit_deploy.backends.cuda.probe import Gpu
from rvit_deploy.backends.cuda.protocols import Device, Launch, Program, graph_precision
from rvit_deploy.backends.cuda.stage import row_bytes
from rvit_deploy.bundle import Manifest, Port, Role, input_ports, output_ports
from rvit_deploy.errors import BackendError
from rvit_deploy.model.towers import StepModule
from rvit_deploy.model.transformer import Block
from rvit_deploy.utils import logger

# torch allows one capture at a time in a process, and cannot empty its cache during one.
_capturing = threading.RLock()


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


class TorchExecutor:
    """`build(role)` returns a module that the executor may modify. The image graphs share one."""

    name = "torch"

    def __init__(
        self, device: Device, manifest: Manifest, precision: str, build: Callable[[Role], nn.Module]
    ) -> None:
        self._device, self._manifest, self._precision, self._build = device, manifest, precision, build
        self._towers: dict[tuple[bool, str], nn.Module] = {}

    def load(self, role: Role, stream: int, owner: ExitStack) -> Program:
        manifest, place = self._manifest, torch_device(self._device.gpu)
        precision = graph_precision(manifest, role, self._precision)
        # cuBLAS keeps a workspace for each stream, which other code can make torch free. That of a stream
        # that only ever captures lies in the graphs' own pool, where it stays.
        capture_stream = self._device.create_stream(owner)
        # Before that stream goes: with expandable segments, torch waits for a stream to free its memory.
        owner.callback(_return_memory)
        if (key := (role == "text", precision)) not in self._towers:
            with _explained():
                tower = self._build(role).to(place)
                for block in tower.modules():
                    if isinstance(block, Block):
                        block.fold_activation()
                self._towers[key] = tower
                owner.callback(self._towers.pop, key)
                torch.cuda.current_stream(place).synchronize()  # our streams do not wait for that one
        return _Program(
            self._device,
            role,
            StepModule(self._towers[key], role, manifest.p_encoder),
            input_ports(manifest, role, precision),
            output_ports(manifest, role, precision),
            stream,
            capture_stream,
            owner,
        )


class _Program:
    max_batch_size: int | None = None

    def __init__(
        self,
        device: Device,
        role: Role,
        module: nn.Module,
        inputs: list[Port],
        outputs: list[Port],
        stream: int,
        capture_stream: int,
        owner: ExitStack,
    ) -> None:
        self._role, self._module, self._inputs, self._outputs = role, module, inputs, outputs
        self._place, self._captures = torch_device(device.gpu), device.has_graphs
        self._stream, self._capture_stream = self._borrow_stream(stream), self._borrow_stream(capture_stream)
        self._graphs: dict[int, Any] = {}
        self._pool: Any = None
        owner.callback(self._close)

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        return {rows: self._bind(rows, addresses) for rows in sizes}

    def _bind(self, rows: int, addresses: Mapping[str, int]) -> Launch:
        with _explained():
            inputs, outputs = (
                [self._borrow(port, rows, addresses[port.name]) for port in ports]
                for ports in (self._inputs, self._outputs)
            )

        def compute() -> None:
            with torch.inference_mode():
                for target, result in zip(outputs, self._module(*inputs), strict=True):
                    target.copy_(result)

        def launch() -> None:
            with _explained(), torch.cuda.stream(self._stream):
                (self._graphs[rows].replay if rows in self._graphs else compute)()

        launch()  # libraries load and choose their kernels, which a capture does not allow
        if self._captures:
            try:
                with _capturing, _explained():
                    self._stream.synchronize()
                    self._graphs[rows] = self._capture(compute)
            except BackendError as error:
                self._captures = False
                logger.warning(
                    "Going on without CUDA graphs for %s, so small batches are slower. %s", self._role, error
                )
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


@contextmanager
def _explained() -> Iterator[None]:
    """Translate torch's RuntimeError into MemoryError or BackendError."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in cause or "ALLOC_FAILED" in cause:
            raise MemoryError(cause) from error
        raise BackendError(f"torch failed on the GPU: {cause}") from error
