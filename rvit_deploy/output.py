"""Writes files and folders under a temporary name, so that a reader sees all of one or none of it."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rvit_deploy.errors import OutputError


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the file system's: some HTTP clients derive their errors from OSError
            raise
        cause = "a file is in the way of its folder" if isinstance(error, FileExistsError) else error.strerror
        raise OutputError(f"Cannot write {path}: {cause}.") from error


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".rvit-{secrets.token_hex(6)}.partial")


def check_writable(folder: Path) -> None:
    """Make `folder` and try a write in it, to fail before long work and not after."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def staged_file(path: Path) -> Iterator[BinaryIO]:
    with _writing(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():  # renaming would replace a device or a pipe
            raise OutputError(f"Cannot write {path}: it exists and is not a regular file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = _temporary_name(target)
        try:
            with temporary.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(target)
        finally:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` if all goes well."""
    with _writing(path):
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary, previous = _temporary_name(target), _temporary_name(target)
        temporary.mkdir()
        try:
            yield temporary
            if target.exists():
                target.rename(previous)
            temporary.rename(target)
        finally:
            if previous.exists() and not target.exists():
                previous.rename(target)
            shutil.rmtree(temporary, ignore_errors=True)
            shutil.rmtree(previous, ignore_errors=True)
