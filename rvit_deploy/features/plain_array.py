"""Features as a bare `.npy` array. What a rerun must know lies in a hidden file beside it."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.features.columns import Columns
from rvit_deploy.utils import staged_file


def write(features: Columns, path: Path) -> None:
    """The record holds the array's checksum, so that it never vouches for another array."""
    array, header = np.ascontiguousarray(features.features), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    digest = hashlib.sha256()
    with staged_file(path) as stream:
        for part in (header.getvalue(), array.data):  # np.save would hide the cause of a failed write
            stream.write(part)
            digest.update(part)
        stream.flush()
        # The record lands first, so that an array that has landed is finished.
        with staged_file(_record_path(path)) as record:
            record.write(json.dumps({"sha256": digest.hexdigest(), "metadata": features.metadata}).encode())


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(_record_path(path).read_bytes())
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() == record["sha256"]:
                return dict(record["metadata"])
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise FeaturesError(f"Cannot read {path} or its record: {error}.") from error
    raise FeaturesError(f"{path} does not match the checksum in its record.")


def _record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.json")
