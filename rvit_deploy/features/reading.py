"""Reads a feature file of either format, whole or a piece at a time."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import numpy as np

from rvit_deploy.errors import FeaturesError, RvitError
from rvit_deploy.features import parquet
from rvit_deploy.features.columns import FORMAT_VERSION, Columns
from rvit_deploy.utils import Array, read_array, read_header

# 2 MB at 512 dimensions, so a piece is still in the processor's cache when it is checked and compared.
PIECE_ROWS = 1024
Piece = TypeVar("Piece", bound=Columns)
_KEYS = ("features", "times_seconds", "kinds")
_Piece: TypeAlias = tuple[dict[str, Any], tuple[Array, ...]]


def read_pieces(
    path: str | os.PathLike[str], kind: Callable[..., Piece], *, rows: int | None = PIECE_ROWS
) -> Iterator[Piece]:
    """Yield a file's rows, `rows` at a time, each piece as a `kind` with the whole file's metadata.

    The checksum is compared at the end, so damage may raise only after the last piece.
    """
    try:
        with Path(path).open("rb") as stream:
            magic = stream.read(len(np.lib.format.MAGIC_PREFIX))
            if magic == np.lib.format.MAGIC_PREFIX:
                raise FeaturesError("A plain array has no times or fingerprint. Encode as npz or parquet.")
            read = _read_parquet if magic.startswith(parquet.MAGIC) else _read_npz
            latest = -math.inf
            for metadata, arrays in read(stream, rows):
                piece = kind(**dict(zip(_KEYS, arrays, strict=True)), metadata=metadata)
                if piece.times_seconds[0] <= latest:
                    raise FeaturesError("times_seconds must rise.")
                latest = piece.times_seconds[-1]
                yield piece
            if latest == -math.inf:
                raise ValueError("it has no rows")
    except FeaturesError as error:
        raise FeaturesError(f"Cannot read {path}: {error}") from error
    except RvitError:  # a missing extra
        raise
    except Exception as error:  # zipfile, its codecs, NumPy's header parser and Arrow each have their own
        if isinstance(error, OSError) and error.strerror:
            raise FeaturesError(f"Cannot read {path}: {error.strerror}.") from error
        cause = " ".join(str(error).split())
        raise FeaturesError(
            f"Cannot read {path}: it is damaged or no feature file ({cause}). Encode the video again."
        ) from error


def _parse(text: str) -> dict[str, Any]:
    metadata: dict[str, Any] = json.loads(text)
    if metadata["format_version"] > FORMAT_VERSION:
        raise FeaturesError(
            f"It has format version {metadata['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade rvit-deploy."
        )
    return metadata


def _read_parquet(stream: BinaryIO, rows: int | None) -> Iterator[_Piece]:
    text, pieces = parquet.read(stream, rows)
    metadata = _parse(text)
    return ((metadata, arrays) for arrays in pieces)


def _read_npz(stream: BinaryIO, rows: int | None) -> Iterator[_Piece]:
    with zipfile.ZipFile(stream) as file:
        (text,) = _read_member(file, "metadata", None)
        metadata = _parse(str(text))
        for arrays in zip(*(_read_member(file, key, rows) for key in _KEYS), strict=True):
            yield metadata, arrays


def _read_member(file: zipfile.ZipFile, key: str, rows: int | None) -> Iterator[Array]:
    with file.open(f"{key}.npy") as member:
        if rows and np.lib.format.read_magic(member) == (1, 0):
            shape, by_column, dtype = read_header(member)
        else:
            shape = ()
        if rows and shape and not by_column:
            for first in range(0, shape[0], rows):
                part = (min(rows, shape[0] - first), *shape[1:])
                yield np.frombuffer(member.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)
        else:
            member.seek(0)
            whole = read_array(member)
            yield from np.split(whole, range(rows, len(whole), rows)) if rows else [whole]
        # The checksum is compared only at the member's end, which a damaged header can stop short of.
        if member.read(1):
            raise ValueError(f"{key} is longer than its header says")
