"""Backends run graphs, and know nothing of video."""

from rvit_deploy.backends.choice import BACKENDS, open_backend
from rvit_deploy.backends.protocol import Backend

__all__ = ["BACKENDS", "Backend", "open_backend"]
