"""The formats that `encode` writes. A file's suffix names its format."""

from pathlib import Path

import numpy as np

from rvit_deploy.errors import OptionError
from rvit_deploy.features import parquet, plain_array
from rvit_deploy.features.columns import Columns, stored_metadata
from rvit_deploy.utils import ARRAY_SUFFIX, VIDEO_SUFFIXES, staged_file


def _write_npz(features: Columns, path: Path) -> None:
    metadata = stored_metadata(features, path)
    with staged_file(path) as stream:
        np.savez(
            stream,
            features=features.features,
            times_seconds=features.times_seconds,
            kinds=features.kinds,
            metadata=metadata,
        )


_WRITERS = {"npz": _write_npz, "npy": plain_array.write, "parquet": parquet.write}
FORMATS = tuple(_WRITERS)


def write_features(features: Columns, path: Path) -> None:
    _WRITERS.get(path.suffix[1:].lower(), _write_npz)(features, path)


def save(features: Columns, path: Path) -> None:
    """Write a format that `Features.load` reads. A video's file name is refused."""
    if path.suffix.lower() == ARRAY_SUFFIX:
        raise OptionError(
            f"{path} would hold no times or fingerprint. Save as .npz, or use np.save on the features alone."
        )
    if path.suffix.lower() in VIDEO_SUFFIXES:
        raise OptionError(f"{path} is the name of a video. Save its features as {path}.npz.")
    write_features(features, path)
