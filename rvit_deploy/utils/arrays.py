"""The array types that pass between stages, and NumPy's file readers, made safe for threads.

NumPy parses a header with `ast`. In early releases of Python 3.11, a parse fails at random with SystemError
if another thread parses anything meanwhile (CPython's gh-106905). A lock would not cover the host's parses.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float32]
Pixels: TypeAlias = NDArray[np.uint8]
Indices: TypeAlias = NDArray[np.int64]


T = TypeVar("T")
_MOST_TRIES = 10


def load_arrays(path: Path) -> dict[str, Array]:
    with np.load(path) as file:
        return _retried(lambda: dict(file))


def map_array(path: Path) -> Array:
    mapped: Array = _retried(lambda: np.load(path, mmap_mode="r"))
    return mapped


def read_array(stream: IO[bytes]) -> Array:
    return _from_here(stream, lambda: np.lib.format.read_array(stream, allow_pickle=False))


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the type. It follows the magic of version 1.0."""
    return _from_here(stream, lambda: np.lib.format.read_array_header_1_0(stream))


def _from_here(stream: IO[bytes], read: Callable[[], T]) -> T:
    start = stream.tell()

    def attempt() -> T:
        stream.seek(start)
        return read()

    return _retried(attempt)


def _retried(read: Callable[[], T]) -> T:
    for _ in range(_MOST_TRIES - 1):
        with suppress(SystemError):
            return read()
    return read()
