"""Loads one of a bundle's graphs into ONNX Runtime."""

from typing import Any

import numpy as np

from rvit_deploy.bundle import Bundle
from rvit_deploy.manifest import GraphEntry


def open_session(bundle: Bundle, graph: GraphEntry, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures come back as exceptions
    # Each graph has its own threads, which must not spin while another graph or the decoder runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Handed over as memory, because ONNX Runtime refuses a weight file that is a link out of its folder.
    weights = np.memmap(bundle.verified(graph.weights), np.uint8, "r")
    options.add_external_initializers_from_files_in_memory([graph.weights], [weights], [len(weights)])
    return onnxruntime.InferenceSession(
        bundle.verified(graph.file).read_bytes(), options, ["CPUExecutionProvider"]
    )
