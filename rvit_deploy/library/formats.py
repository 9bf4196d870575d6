"""The formats that `encode` writes. A file's suffix names its format."""

from collections import deque
from pathlib import Path
from typing import Any

from rvit_deploy.features import Features
from rvit_deploy.library import parquet, plain_array
from rvit_deploy.library.reading import read_pieces

_WRITERS = {"npz": Features.save, "npy": plain_array.write, "parquet": parquet.write}
FORMATS = tuple(_WRITERS)


def write_features(features: Features, path: Path) -> None:
    _WRITERS[path.suffix[1:]](features, path)


def verified_metadata(path: Path) -> dict[str, Any]:
    """Raise a FeaturesError unless the whole file matches its checksums."""
    if path.suffix == ".npy":
        return plain_array.read_metadata(path)
    return deque(read_pieces(path), maxlen=1)[0].metadata
