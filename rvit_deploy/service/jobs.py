"""One request's work: its cancellation, its deadline, its upload and its warnings."""

import io
import logging
import math
import re
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, BinaryIO, cast

from fastapi import Depends, Request, UploadFile

from rvit_deploy.service.refusals import CLIENT_LEFT, Refusal
from rvit_deploy.utils import logger

_MAX_NAME_CHARACTERS = 255
_warnings = ContextVar[list[str] | None]("warnings", default=None)


class _Job:
    def __init__(self, request: Request) -> None:
        self.request, self.abandoned = request, threading.Event()
        self.warnings: list[str] = []
        self._deadline, self._timeout_message = math.inf, ""

    def begin(self, max_seconds: float, advice: str) -> None:
        """Start the clock, and add to `warnings` whatever this thread logs as one from now on."""
        self._deadline = time.monotonic() + max_seconds
        self._timeout_message = f"It took over {max_seconds:g} s, the limit. {advice}"
        _warnings.set(self.warnings)

    def checkpoint(self) -> None:
        """Raise if the client left or the time is up. Long work calls it often."""
        if self.abandoned.is_set():
            raise Refusal(CLIENT_LEFT, "The client left.")
        if time.monotonic() > self._deadline:
            raise Refusal(422, self._timeout_message, code="too_much_work")

    def open(self, upload: UploadFile) -> BinaryIO:
        return cast(BinaryIO, Upload(upload, self.checkpoint))


Job = Annotated[_Job, Depends()]


class Upload(io.RawIOBase):
    """Checks for cancellation at each read: at a low fps, the decoder may run long between two frames."""

    def __init__(self, upload: UploadFile, checkpoint: Callable[[], None]) -> None:
        self._file, self._checkpoint = upload.file, checkpoint
        name = re.split(r"[/\\]", upload.filename or "")[-1]
        self.name = "".join(filter(str.isprintable, name))[-_MAX_NAME_CHARACTERS:] or "upload"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._checkpoint()
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


def _collect_warning(record: logging.LogRecord) -> bool:
    found = _warnings.get()
    # An error's text may hold server paths.
    if found is not None and record.levelno == logging.WARNING and record.getMessage() not in found:
        found.append(record.getMessage())
    return True


logger.addFilter(_collect_warning)
