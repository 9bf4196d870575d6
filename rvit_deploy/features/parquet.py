"""Features as a Parquet table, with a row for each frame, which a vector database takes as it is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rvit_deploy.features.columns import Columns, stored_metadata
from rvit_deploy.utils import Array, require_extra, staged_file

MAGIC = b"PAR1"
_GROUP_ROWS = 4096  # a reader holds one group at a time


def require_parquet() -> None:
    require_extra("parquet", "pyarrow")


def write(features: Columns, path: Path) -> None:
    require_parquet()
    import pyarrow as pa
    import pyarrow.parquet as pq

    size = features.features.shape[1]
    schema = pa.schema(
        {
            "video": pa.string(),
            "time_seconds": pa.float64(),
            "kind": pa.string(),
            "vector": pa.list_(pa.float32(), size),
        },
        metadata={
            "fingerprint": features.metadata["fingerprint"],
            "metadata": stored_metadata(features, path),
        },
    )
    with (
        staged_file(path) as stream,
        pq.ParquetWriter(
            stream,
            schema,
            compression="none",  # features do not compress
            use_dictionary=["video", "kind"],
            write_statistics=["video", "time_seconds"],
            write_page_checksum=True,
        ) as writer,
    ):
        for first in range(0, len(features.kinds), _GROUP_ROWS):
            rows = slice(first, first + _GROUP_ROWS)
            times, kinds = features.times_seconds[rows], features.kinds[rows].tolist()
            vectors = pa.FixedSizeListArray.from_arrays(features.features[rows].ravel(), size)
            writer.write_batch(
                pa.record_batch(
                    [[str(features.metadata.get("source", ""))] * len(times), times, kinds, vectors], schema
                )
            )


def read(stream: BinaryIO, rows: int | None) -> tuple[str, Iterator[tuple[Array, ...]]]:
    """The metadata as JSON, and the vectors, times and kinds of at most `rows` rows at a time."""
    require_parquet()
    import pyarrow.parquet as pq

    file = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
    text = (file.schema_arrow.metadata or {}).get(b"metadata")
    if text is None:
        raise ValueError("its metadata is missing")
    # Arrow's threads would call into Python to read the stream, which aborts a process that is exiting.
    options = {"columns": ["vector", "time_seconds", "kind"], "use_threads": False}
    tables = file.iter_batches(rows, **options) if rows else [file.read(**options).combine_chunks()]
    return text.decode(), (_arrays(table, owned=not rows) for table in tables)


def _arrays(table: Any, *, owned: bool) -> tuple[Array, ...]:
    vectors, times, kinds = (column.chunk(0) if owned else column for column in table.columns)
    if vectors.null_count or kinds.null_count:
        raise ValueError("it has empty cells")
    return (
        vectors.flatten().to_numpy(zero_copy_only=False, writable=owned).reshape(-1, vectors.type.list_size),
        times.to_numpy(zero_copy_only=False, writable=owned),
        kinds.to_pylist(),
    )
