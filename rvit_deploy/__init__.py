"""Dense CLIP or SigLIP features from video, and the moment that a sentence describes.

`__init__.pyi` lists the whole public interface. The modules behind it may change in any release.
"""

import os

import lazy_loader

# ONNX Runtime reports its use to its maker unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"

# Each name is imported on first use, so that the program can handle Ctrl-C before NumPy loads.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]
