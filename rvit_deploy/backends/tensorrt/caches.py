"""The files of TensorRT's timing cache and TensorRT-RTX's runtime cache: a SHA-256, and then the cache."""

import hashlib
from pathlib import Path

from rvit_deploy.utils import staged_file


def read_cache(path: Path) -> bytes:
    """Empty if the file is missing or damaged: a cache only saves time."""
    try:
        saved = path.read_bytes()
    except OSError:
        return b""
    checksum, data = saved[:32], saved[32:]
    return data if hashlib.sha256(data).digest() == checksum else b""


def write_cache(path: Path, data: bytes) -> None:
    with staged_file(path) as stream:
        stream.write(hashlib.sha256(data).digest() + data)
