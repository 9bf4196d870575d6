"""Loads one of a bundle's graphs into ONNX Runtime."""

from typing import Any, TypeAlias

import numpy as np

from rvit_deploy.bundle import Bundle, GraphEntry
from rvit_deploy.errors import BackendError

Provider: TypeAlias = tuple[str, dict[str, str]]  # its name and its options
CPU: Provider = ("CPUExecutionProvider", {})


def open_session(bundle: Bundle, graph: GraphEntry, threads: int, provider: Provider = CPU) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures come back as exceptions
    # Each graph has its own threads, which must not spin while another graph or the decoder runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Handed over as memory, because ONNX Runtime refuses a weight file that is a link out of its folder.
    weights = np.memmap(bundle.verified(graph.weights), np.uint8, "r")
    options.add_external_initializers_from_files_in_memory([graph.weights], [weights], [len(weights)])
    return create_session(bundle.verified(graph.file).read_bytes(), options, provider)


def create_session(model: bytes, options: Any, provider: Provider) -> Any:
    """Create a session with ONNX Runtime's silent CPU fallback turned off, at load and at run time."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
    session.disable_fallback()
    if session.get_providers()[0] != provider[0]:
        raise BackendError(
            f"ONNX Runtime {onnxruntime.__version__} could not start its {provider[0]}, which needs the "
            "CUDA and cuDNN libraries, and a driver as new as they are.",
            'Run: pip install "rvit-deploy[cuda]"',
        )
    return session
