"""Writes files and folders under a temporary name, so that a reader sees all of one or none of it."""

import errno
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from rvit_deploy.errors import OutputError

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"\.rvit-[0-9a-f]{12}\.partial")
_WORK = ".d"  # added to a held file's name, for the folder that it guards


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the file system's: some HTTP clients derive their errors from OSError
            raise
        cause = "a file is in the way of its folder" if isinstance(error, FileExistsError) else error.strerror
        raise OutputError(f"Cannot write {path}: {cause}.") from error


def _own_prefix() -> str:
    """How the names of this machine's temporary files begin."""
    return f".rvit-{zlib.crc32(os.fsencode(socket.gethostname())) & 0xFFFF:04x}"


def _lock(descriptor: int, *, writing: bool) -> None:
    """A writer's lock shows that it is alive. Windows needs none: it lets nobody delete an open file."""
    if sys.platform != "win32":
        fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH | fcntl.LOCK_NB)


@contextmanager
def held_file(beside: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new temporary file that `clear_leftovers` spares until the block ends, or the process dies."""
    while True:
        temporary = beside.with_name(f"{_own_prefix()}{secrets.token_hex(4)}.partial")
        try:
            with temporary.open("xb") as stream:
                with suppress(OSError):  # where there are no locks, nothing is cleared either
                    _lock(stream.fileno(), writing=True)
                if temporary.exists():  # or else it was cleared in the instant before the lock
                    yield temporary, stream
                    return
        finally:
            with suppress(OSError):
                temporary.unlink()


def clear_leftovers(folder: Path, prefix: str = ".rvit-") -> None:
    """Delete the temporary files and folders that killed writers left in `folder` itself."""
    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.name.startswith(prefix) and not entry.is_symlink()]
    for name in sorted(names):  # a held file comes before its folder
        path, held = folder / name, folder / name.removesuffix(_WORK)
        if not _TEMPORARY.fullmatch(held.name):
            continue
        with suppress(OSError):
            if path != held:
                if not held.exists():
                    _discard(path)
            elif path.is_file():
                _delete_unless_held(path)


def _delete_unless_held(path: Path) -> None:
    with path.open("rb") as stream:
        _lock(stream.fileno(), writing=False)
        if sys.platform == "win32":
            stream.close()
        path.unlink()


def _discard(work: Path) -> None:
    """Delete a staged folder's work. If that stopped between its two renames, put the old folder back."""
    if (work / "new").exists():
        for previous in work.glob("old/*"):
            if not (target := work.with_name(previous.name)).exists():
                previous.rename(target)
    shutil.rmtree(work, ignore_errors=True)


@lru_cache(maxsize=1024)
def _clear_own_leftovers_once(folder: Path) -> None:
    """Once, as a folder may be large. Only this machine's, as some shares hide other machines' locks."""
    clear_leftovers(folder, _own_prefix())


def is_disk_fault(error: OutputError) -> bool:
    """Whether other files would fail too, as on a full disk, and unlike with a name that is too long."""
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def ignores_case(folder: Path) -> bool:
    """Whether `A` and `a` would be one file in `folder`, as by default on macOS, Windows and their shares."""
    folder = folder.absolute()
    with _writing(folder):
        nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
        with held_file(nearest / "probe") as (probe, _):
            return os.path.lexists(probe.with_name(probe.name.upper()))


def check_writable(folder: Path) -> None:
    """Make `folder` and try a write in it, to fail before long work and not after. It clears leftovers."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        clear_leftovers(folder)
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def staged_file(path: Path) -> Iterator[BinaryIO]:
    with _writing(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():  # renaming would replace a device or a pipe
            raise OutputError(f"Cannot write {path}: it exists and is not a regular file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_own_leftovers_once(target.parent)
        with held_file(target) as (temporary, stream):
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if sys.platform == "win32":  # it renames no open file; elsewhere the lock must last
                stream.close()
            temporary.replace(target)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` if all goes well."""
    with _writing(path):
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        clear_leftovers(target.parent)
        with held_file(target) as (held, _):
            work = held.with_name(held.name + _WORK)
            try:
                for part in ("new", "old"):
                    (work / part).mkdir(parents=True)
                yield work / "new"
                if target.exists():
                    target.rename(work / "old" / target.name)
                (work / "new").rename(target)
            finally:
                _discard(work)
