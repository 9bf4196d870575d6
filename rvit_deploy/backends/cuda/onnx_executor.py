"""Runs ONNX Runtime's CUDA provider for the scheduler, on its streams and buffers, through IOBinding."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from typing import Any

import numpy as np

from rvit_deploy.backends.cuda.probe import Gpu, check_driver, use_gpu
from rvit_deploy.backends.cuda.protocols import GraphSetup, Launch, translated_errors
from rvit_deploy.backends.onnx_session import create_session, open_session
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import logger

PROVIDER = "CUDAExecutionProvider"
DEVICE_TYPE = "cuda"
_INSTALL = 'pip install "onnxruntime-gpu[cuda,cudnn]"'
# y = Neg(x) on one float, in opset 18. It is spelled out because the runtime does without the onnx package.
_SMALLEST_MODEL = (
    b"\x08\x08:2\n\x0b\n\x01x\x12\x01y\x22\x03Neg\x12\x01g"
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x02\x10\x12"
)
_explained = partial(translated_errors, "ONNX Runtime", Exception)  # its errors share no other base


def check_provider(gpu: Gpu) -> None:
    """Run one operation on the GPU: ONNX Runtime lists the provider whether or not it can start."""
    check_driver(gpu, "onnxruntime-gpu")
    try:
        import onnxruntime
    except ImportError as error:
        raise BackendError(f"ONNX Runtime does not load ({error}).", f"Run: {_INSTALL}") from error
    if PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            f"This ONNX Runtime {onnxruntime.__version__} is built without CUDA.",
            f"Run: pip uninstall onnxruntime onnxruntime-gpu && {_INSTALL}",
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


class OnnxProgram:
    max_batch_size: int | None = None

    def __init__(self, bundle: Bundle, precision: str, setup: GraphSetup) -> None:
        self._setup = setup
        self._runs: dict[int, tuple[Any, Any]] = {}
        # It captures in global mode, which other threads' CUDA calls break. The image graphs load before
        # NVDEC starts, but the text graph may load at any time.
        setup.captures &= setup.role != "text"
        try:
            self._session = self._open(bundle, precision)
        except BackendError as error:
            # It refuses to capture a graph that has an operation with no CUDA kernel.
            if not setup.captures or "graph capture" not in str(error).lower():
                raise
            setup.stop_capturing(error)
            self._session = self._open(bundle, precision)
        setup.owner.callback(self._close)

    def _open(self, bundle: Bundle, precision: str) -> Any:
        options = {
            "device_id": str(self._setup.device.gpu.index),
            "user_compute_stream": str(self._setup.stream),
            "enable_cuda_graph": str(int(self._setup.captures)),
            "arena_extend_strategy": "kSameAsRequested",
            "use_tf32": "0",  # fp32 means FP32
            # It fuses each Add with the next LayerNorm, into a kernel that may otherwise sum in FP16.
            "enable_skip_layer_norm_strict_mode": "1",
        }
        with _explained():
            return open_session(bundle, bundle.graph(self._setup.role, precision), 1, (PROVIDER, options))

    def bind(self, sizes: Sequence[int], addresses: Mapping[str, int]) -> dict[int, Launch]:
        return {rows: self._bind(rows, addresses) for rows in sizes}

    def _bind(self, rows: int, addresses: Mapping[str, int]) -> Launch:
        import onnxruntime

        setup, options = self._setup, onnxruntime.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(rows))
        with _explained():
            binding = self._session.io_binding()
            for bind, ports in ((binding.bind_input, setup.inputs), (binding.bind_output, setup.outputs)):
                for port in ports:
                    element, shape = np.dtype(port.dtype).type, [rows, *port.shape]
                    bind(port.name, DEVICE_TYPE, setup.device.gpu.index, element, shape, addresses[port.name])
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

    with redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    logger.debug("ONNX Runtime: %s", printed.getvalue())
