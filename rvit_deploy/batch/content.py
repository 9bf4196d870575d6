"""Identifies a file by its content."""

import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from rvit_deploy.errors import VideoError
from rvit_deploy.video import source_name

_SAMPLES, _SAMPLE_BYTES = 5, 1 << 14


@dataclass(frozen=True)
class Content:
    digest: str  # the first half of the file's SHA-256
    sample: str  # a checksum of its size and of a few stretches, which is quick enough to test at every hit
    stamp: str  # its size and times; while they stay, the file need not be read again


def read_content(path: Path, stamp: str) -> Content:
    try:
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
        content = Content(digest, sample_of(path), stamp)
    except OSError as error:
        raise VideoError(f"{source_name(path)}: {error.strerror}.") from None
    check_unchanged(path, stamp)
    return content


def check_unchanged(path: Path, stamp: str) -> None:
    if stamp_of(path) != stamp:
        raise VideoError(f"{source_name(path)}: It changed while it was read. Index it when it is finished.")


def stamp_of(path: Path) -> str:
    """With the time of the last change of status, which no copy can preserve."""
    try:
        status = path.stat()
    except OSError as error:
        raise VideoError(f"{source_name(path)}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise VideoError(f"{source_name(path)}: It is a pipe or a device, and a library holds files.")
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def sample_of(path: Path) -> str:
    with path.open("rb", buffering=0) as stream:
        size = stream.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for place in range(_SAMPLES):
            stream.seek(max(size - _SAMPLE_BYTES, 0) * place // (_SAMPLES - 1))
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
