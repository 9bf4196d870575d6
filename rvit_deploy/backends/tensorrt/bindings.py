"""Imports TensorRT or TensorRT-RTX, and captures its log."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rvit_deploy.errors import BackendError
from rvit_deploy.utils import logger

_NAMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}  # the first that is installed is used
_OLDEST_TENSORRT = (10, 3)
_INSTALL = 'Run: pip install "rvit-deploy[tensorrt]" (or "rvit-deploy[rtx]" for TensorRT-RTX)'


@dataclass(eq=False)
class Transcript:
    """What the library logged during some calls. Most report a failure only as None or False."""

    errors: list[str] = field(default_factory=list)
    layers: str | None = None  # the optimiser's last list of the layers that it made

    @property
    def out_of_memory(self) -> bool:
        return any(re.search(r"out ?of ?memory|insufficient memory", line, re.I) for line in self.errors)

    @property
    def cause(self) -> str:
        return " ".join(self.errors[-1].split())[:300].rstrip(".") if self.errors else "it gave no cause"


@dataclass(frozen=True)
class TensorRt:
    module: Any
    name: str
    version: str
    _transcripts: list[Transcript] = field(default_factory=list, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def is_rtx(self) -> bool:
        return self.name == _NAMES["tensorrt_rtx"]

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)))

    @property
    def fuses_fp32_attention(self) -> bool:
        """Whether attention stays one kernel if its products sum in FP32."""
        return self.is_rtx or self.release >= (11, 3)

    def rtx_target(self, capability: tuple[int, int]) -> Any:
        """TensorRT-RTX's name for a GPU architecture, or None if it does not support it."""
        return getattr(self.module.ComputeCapability, "SM{}{}".format(*capability), None)

    @contextmanager
    def listening(self) -> Iterator[Transcript]:
        transcript = Transcript()
        self._transcripts.append(transcript)
        try:
            yield transcript
        finally:
            self._transcripts.remove(transcript)

    @cached_property
    def log(self) -> Any:
        """The single ILogger: TensorRT keeps the first that it is given, and needs it to stay alive."""
        trt, transcripts = self.module, self._transcripts
        failures = (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR)

        class Log(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                # The parser reminds us of every int64 input, and we do bind them as such.
                warns = severity == trt.ILogger.Severity.WARNING and "has Int64 binding" not in message
                logger.log(logging.WARNING if warns else logging.DEBUG, "TensorRT: %s", message.strip())
                for transcript in tuple(transcripts):
                    if severity in failures:
                        transcript.errors.append(message)
                    elif message.startswith("Layers:"):
                        transcript.layers = message

        return Log()


def is_installed() -> bool:
    return any(find_spec(module) for module in _NAMES)


@cache
def load_tensorrt() -> TensorRt:
    """Import the installed library. That is safe with no driver; creating a Runtime is not."""
    for module_name, name in _NAMES.items():
        if find_spec(module_name) is None:
            continue
        try:
            module = import_module(module_name)
            library = TensorRt(module, name, module.__version__)
        except (AttributeError, ImportError, OSError) as error:
            raise BackendError(f"{name} is installed but does not load: {error}.", _INSTALL) from error
        if not library.is_rtx and library.release < _OLDEST_TENSORRT:
            raise BackendError(f"{library} is too old: 10.3 or later is needed.", _INSTALL)
        return library
    raise BackendError("TensorRT is not installed.", _INSTALL)
