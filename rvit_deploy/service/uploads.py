"""Hands a spooled upload to the encoder, as a file object under the client's name for it."""

import io
import os
import re

from fastapi import UploadFile

from rvit_deploy.service.queues import Checkpoint

_MAX_NAME_CHARACTERS = 255


class Upload(io.RawIOBase):
    """Each read is a checkpoint: at a low fps, the decoder may run for long between two frames."""

    def __init__(self, upload: UploadFile, checkpoint: Checkpoint) -> None:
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

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)
