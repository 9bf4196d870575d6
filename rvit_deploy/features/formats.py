"""The files that features are stored in: npz, Parquet and a plain array. docs/formats.md describes them."""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from rvit_deploy.errors import FeaturesError
from rvit_deploy.utils import Array, read_array, read_header, require_extra, staged_file

FORMAT_VERSION = 1
FORMATS = ("npz", "npy", "parquet")
Columns: TypeAlias = Mapping[str, Any]  # the attributes of Features

_ARRAYS = ("features", "times_seconds", "kinds")
_PARQUET_MAGIC = b"PAR1"
_GROUP_ROWS = 4096  # a reader of Parquet holds one group at a time


def require_parquet() -> None:
    require_extra("parquet", "pyarrow")


def write_columns(columns: Columns, path: Path | BinaryIO) -> None:
    """In the format that the suffix names, or else as npz."""
    try:
        metadata = json.dumps(columns["metadata"] | {"format_version": FORMAT_VERSION})
    except (TypeError, ValueError) as error:
        raise FeaturesError(f"Cannot write {path}: its metadata is not JSON ({error}).") from error
    if not isinstance(path, Path):
        np.savez(
            whole := io.BytesIO(), **{**columns, "metadata": metadata}
        )  # an upload need not seek or read
        path.write(whole.getvalue())
        return
    with staged_file(path) as stream:
        match path.suffix.lower():
            case ".npy":
                _write_plain_array(columns, stream, _record_path(path))
            case ".parquet":
                _write_parquet(columns, metadata, stream)
            case _:
                np.savez(stream, **{**columns, "metadata": metadata})


def read_columns(stream: BinaryIO, rows: int | None) -> Iterator[Columns]:
    """`rows` at a time, or all at once. A checksum is compared only after the rows that it covers."""
    magic = stream.read(len(np.lib.format.MAGIC_PREFIX))
    if magic == np.lib.format.MAGIC_PREFIX:
        raise FeaturesError("A plain array has no times or fingerprint. Encode as npz or parquet.")
    text, pieces = (_read_parquet if magic.startswith(_PARQUET_MAGIC) else _read_npz)(stream, rows)
    metadata = json.loads(text)
    if metadata["format_version"] > FORMAT_VERSION:
        raise FeaturesError(
            f"It has format version {metadata['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade rvit-deploy."
        )
    for arrays in pieces:
        yield dict(zip(_ARRAYS, arrays, strict=True), metadata=metadata)


def read_record(path: Path) -> dict[str, Any]:
    """A plain array's metadata, which lies in a hidden file beside it."""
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


def _write_plain_array(columns: Columns, stream: BinaryIO, record_path: Path) -> None:
    """The record holds the array's checksum, so that it never vouches for another array."""
    array, header = np.ascontiguousarray(columns["features"]), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    digest = hashlib.sha256()
    for part in (header.getvalue(), array.data):  # np.save would hide the cause of a failed write
        stream.write(part)
        digest.update(part)
    stream.flush()
    with staged_file(record_path) as record:  # it lands first, so that an array that has landed is finished
        record.write(json.dumps({"sha256": digest.hexdigest(), "metadata": columns["metadata"]}).encode())


def _write_parquet(columns: Columns, metadata: str, stream: BinaryIO) -> None:
    require_parquet()
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, about = columns["features"], columns["metadata"]
    table = {
        "video": pa.repeat(str(about.get("source", "")), len(rows)),
        "time_seconds": columns["times_seconds"],
        "kind": columns["kinds"],
        "vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]),
    }
    pq.write_table(
        pa.table(table, metadata={"fingerprint": about["fingerprint"], "metadata": metadata}),
        stream,
        row_group_size=_GROUP_ROWS,
        compression="none",  # features do not compress
        use_dictionary=["video", "kind"],
        write_statistics=["video", "time_seconds"],
        write_page_checksum=True,
    )


def _read_parquet(stream: BinaryIO, rows: int | None) -> tuple[str, Iterator[tuple[Array, ...]]]:
    require_parquet()
    import pyarrow.parquet as pq

    def arrays(table: Any) -> tuple[Array, ...]:
        vectors, times, kinds = (column if rows else column.chunk(0) for column in table.columns)
        if vectors.null_count or kinds.null_count:
            raise ValueError("it has empty cells")
        values = vectors.flatten().to_numpy(zero_copy_only=False, writable=not rows)
        seconds = times.to_numpy(zero_copy_only=False, writable=not rows)
        return values.reshape(-1, vectors.type.list_size), seconds, kinds.to_pylist()

    file = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
    if (text := (file.schema_arrow.metadata or {}).get(b"metadata")) is None:
        raise ValueError("its metadata is missing")
    # Arrow's threads would call into Python to read the stream, which aborts a process that is exiting.
    options = {"columns": ["vector", "time_seconds", "kind"], "use_threads": False}
    tables = file.iter_batches(rows, **options) if rows else [file.read(**options).combine_chunks()]
    return text.decode(), map(arrays, tables)


def _read_npz(stream: BinaryIO, rows: int | None) -> tuple[str, Iterator[tuple[Array, ...]]]:
    file = zipfile.ZipFile(stream)
    (text,) = _read_member(file, "metadata", None)
    return str(text), zip(*(_read_member(file, key, rows) for key in _ARRAYS), strict=True)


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
