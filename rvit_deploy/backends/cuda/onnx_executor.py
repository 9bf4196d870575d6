"""Runs ONNX Runtime's CUDA provider for the scheduler, on its streams and buffers, through IOBinding."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from typing import Any

import numpy as np

from rvit_deploy.backends.cuda.probe import Gpu, use_gpu
from rvit_deploy.backends.cuda.protocols import Device, Launch, Program
from rvit_deploy.backends.onnx_session import Provider, create_session, open_session
from rvit_deploy.bundle import Bundle, Port, Role, input_ports, output_ports
from rvit_deploy.errors import BackendError, RvitError
from rvit_deploy.utils import logger

PROVIDER = "CUDAExecutionProvider"
DEVICE_TYPE = "cuda"
# y = Neg(x) on one float, in opset 18. It is spelled out because the runtime does without the onnx package.
_SMALLEST_MODEL = (
    b"\x08\x08:2\n\x0b\n\x01x\x12\x01y\x22\x03Neg\x12\x01g"
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x02\x10\x12"
)


def check_provider(gpu: Gpu) -> None:
    """Run one operation on the GPU: ONNX Runtime lists the provider whether or not it can start."""
    try:
        import onnxruntime
    except ImportError as error:
        raise BackendError(
            f"ONNX Runtime does not load ({error}).", "Run: pip install onnxruntime-gpu"
        ) from error
    if PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            f"This ONNX Runtime {onnxruntime.__version__} is built without CUDA.",
            "Run: pip uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu",
        )
    _preload_libraries()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        with use_gpu(gpu), _explained():
            session = create_session(_SMALLEST_MODEL, options, (PROVIDER, {"device_id": str(gpu.index)}))
            session.run(None, {"x": np.zeros(1, np.float32)})
    except MemoryError as error:
        raise BackendError(f"{gpu} is out of memory: nvidia-smi shows what holds it.") from error


class OnnxExecutor:
    name = "cuda"

    def __init__(self, device: Device, bundle: Bundle, precision: str) -> None:
        self._device, self._bundle, self._precision = device, bundle, precision

    def load(self, role: Role, stream: int, owner: ExitStack) -> Program:
        manifest, graph = self._bundle.manifest, self._bundle.graph(role, self._precision)

        def start(captures: bool) -> _Program:
            with _explained():
                return _Program(
                    open_session(self._bundle, graph, 1, self._provider(stream, captures)),
                    self._device.gpu,
                    input_ports(manifest, role, graph.precision),
                    output_ports(manifest, role, graph.precision),
                    owner,
                )

        # It captures in global mode, which other threads' CUDA calls break. The image graphs load before
        # the first batch runs, but the text graph may load at any time.
        captures = self._device.has_graphs and role != "text"
        try:
            return start(captures)
        except BackendError as error:
            # It refuses to capture a graph that has an operation with no CUDA kernel.
            if not captures or "graph capture" not in str(error).lower():
                raise
            logger.warning(
                "Going on without CUDA graphs for %s, so small batches are slower. %s", role, error
            )
        return start(False)

    def _provider(self, stream: int, captures: bool) -> Provider:
        return PROVIDER, {
            "device_id": str(self._device.gpu.index),
            "user_compute_stream": str(stream),
            "enable_cuda_graph": str(int(captures)),
            "arena_extend_strategy": "kSameAsRequested",
            "use_tf32": "0",  # fp32 means FP32
            # It fuses each Add with the next LayerNorm, into a kernel that may otherwise sum in FP16.
            "enable_skip_layer_norm_strict_mode": "1",
        }


class _Program:
    max_batch_size: int | None = None

    def __init__(
        self, session: Any, gpu: Gpu, inputs: list[Port], outputs: list[Port], owner: ExitStack
    ) -> None:
        self._session, self._gpu, self._inputs, self._outputs = session, gpu, inputs, outputs
        self._runs: dict[int, tuple[Any, Any]] = {}
        owner.callback(self._close)

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        return {rows: self._bind(rows, addresses) for rows in sizes}

    def _bind(self, rows: int, addresses: Mapping[str, int]) -> Launch:
        import onnxruntime

        options = onnxruntime.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(rows))
        with _explained():
            binding = self._session.io_binding()
            for bind, ports in ((binding.bind_input, self._inputs), (binding.bind_output, self._outputs)):
                for port in ports:
                    element, shape = np.dtype(port.dtype).type, [rows, *port.shape]
                    bind(port.name, DEVICE_TYPE, self._gpu.index, element, shape, addresses[port.name])
        self._runs[rows] = binding, options

        def launch() -> None:
            with _explained():
                self._session.run_with_iobinding(*self._runs[rows])

        launch()  # the first run under a gpu_graph_id captures it, for this thread alone
        return launch

    def _close(self) -> None:
        self._runs.clear()
        self._session = None


@cache
def _preload_libraries() -> None:
    """Load the CUDA libraries that pip installed. What ONNX Runtime prints goes to the debug log."""
    import onnxruntime

    with redirect_stdout(io.StringIO()) as said:
        onnxruntime.preload_dlls()
    logger.debug("ONNX Runtime: %s", said.getvalue())


@contextmanager
def _explained() -> Iterator[None]:
    """Translate ONNX Runtime's errors into MemoryError or BackendError."""
    try:
        yield
    except (RvitError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base
        cause = " ".join(str(error).split())
        if re.search(r"failed to allocate|out of memory|ALLOC_FAILED|smaller than requested", cause, re.I):
            raise MemoryError(cause) from error
        raise BackendError(f"ONNX Runtime failed on the GPU: {cause[:400]}") from error
