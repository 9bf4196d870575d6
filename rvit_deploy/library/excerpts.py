"""Reads a few rows of one of the library's feature files, without reading the rest."""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.features import Features
from rvit_deploy.utils import Array, Indices, read_header

Excerpt: TypeAlias = tuple[Array, Indices]  # rows, and their numbers

# More than half of any grounding rule's smoothing window, so that a span's rows score as in the whole video.
_CONTEXT_SECONDS, _CONTEXT_ROWS = 2.5, 8
# A zip's first member: its compression, and the lengths of its name and of what follows that.
_LOCAL_HEADER = struct.Struct("<8xH16x2H")


def read_excerpt(path: Path, spans: Iterable[tuple[int, int]], fps: float) -> Excerpt:
    """The rows of these spans and around them. No checksum is compared, so they only choose what to read."""
    context = max(int(_CONTEXT_SECONDS * fps) + 1, _CONTEXT_ROWS)
    try:
        with path.open("rb", buffering=0) as stream:
            compression, name_bytes, more_bytes = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
            if compression or stream.read(name_bytes + more_bytes)[:name_bytes] != b"features.npy":
                raise ValueError("it does not begin with uncompressed features")
            np.lib.format.read_magic(stream)
            (count, size), _, dtype = read_header(stream)
            wanted, origin, data = np.zeros(count, bool), stream.tell(), bytearray()
            for first, after in spans:
                wanted[max(first - context, 0) : after + context] = True
            runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
            for first_byte, after_byte in (runs * size * dtype.itemsize).tolist():
                stream.seek(origin + first_byte)
                data += stream.read(after_byte - first_byte)
        rows = np.frombuffer(data, dtype).reshape(-1, size)
        if not 0 < len(rows) == wanted.sum():
            raise ValueError("it lacks rows that the index lists")
    except (OSError, ValueError, struct.error) as error:
        raise FeaturesError(f"Cannot read {path}: {error}.") from error
    return rows, np.flatnonzero(wanted)


def join_excerpts(excerpts: Sequence[Excerpt], fingerprint: str, fps: float) -> tuple[Features, Indices]:
    """One video with a gap after each excerpt, which is quicker to score, and the row where each begins."""
    origins = np.cumsum([0, *(numbers[-1] + 3 for _, numbers in excerpts)])
    numbers = np.concatenate(
        [numbers + origin for (_, numbers), origin in zip(excerpts, origins, strict=False)]
    )
    joined = Features(
        features=np.concatenate([rows for rows, _ in excerpts]),
        times_seconds=numbers / fps,
        kinds=np.full(len(numbers), "I"),
        metadata={"fingerprint": fingerprint, "settings": {"fps": fps}},
    )
    return joined, np.searchsorted(numbers, origins[:-1])
