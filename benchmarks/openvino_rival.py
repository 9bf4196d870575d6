"""A bundle's full ViT on OpenVINO in static INT8, behind our decoder.

It needs: pip install openvino nncf
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.plain_loop import Rows
from rvit_deploy.export.calibration import calibration_pictures
from rvit_deploy.utils import Floats
from rvit_deploy.video import open_for


class OpenVinoRival:
    """NNCF's recipe for transformers, with SmoothQuant, on the pictures that export calibrates on."""

    def __init__(self, bundle: Bundle, cache: Path) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # both libraries then report nothing
        self._openvino, self._manifest = import_module("openvino"), bundle.manifest
        core = self._openvino.Core()
        if not cache.exists():
            nncf, pictures = import_module("nncf"), calibration_pictures(None, bundle.manifest)[:, None]
            model = core.read_model(bundle.verified(bundle.graph("i", "fp32").file))
            model.reshape(list(pictures.shape[1:]))
            data, kind = nncf.Dataset(list(pictures)), nncf.ModelType.TRANSFORMER
            self._openvino.save_model(
                nncf.quantize(model, data, model_type=kind, subset_size=len(pictures)), cache
            )
        self._model = core.compile_model(cache, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})

    def encode(self, path: Path) -> Rows:
        times: list[float] = []
        rows: dict[int, Floats] = {}
        queue = self._openvino.AsyncInferQueue(self._model)
        queue.set_callback(lambda done, index: rows.update({index: done.get_output_tensor().data[0].copy()}))
        with open_for(self._manifest, path) as video:
            for index, sample in enumerate(video):
                times.append(sample.time_seconds)
                queue.start_async(sample.pixels[None], index)
        queue.wait_all()
        found = np.stack([rows[index] for index in sorted(rows)])
        return Rows(np.array(times), found / np.linalg.norm(found, axis=1, keepdims=True))
