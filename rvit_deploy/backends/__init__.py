"""Backends run graphs, and know nothing of video."""

import os

from rvit_deploy.backends.choice import BACKENDS, open_backend
from rvit_deploy.backends.protocol import Backend

__all__ = ["BACKENDS", "Backend", "open_backend"]

# ONNX Runtime reports its use to its maker unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
