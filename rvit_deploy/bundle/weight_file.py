"""Locates the tensors in a safetensors file, which ONNX graphs use as their external data.

The safetensors library does not tell where a tensor lies, and the runtime does without it.
"""

import json
from dataclasses import dataclass
from pathlib import Path

_DTYPES = {"F32": "<f4", "F16": "<f2", "I8": "i1"}


@dataclass(frozen=True)
class Extent:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int


def read_extents(path: Path) -> dict[str, Extent]:
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        base = stream.tell()
    extents = {}
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            extents[name] = Extent(_DTYPES[entry["dtype"]], tuple(entry["shape"]), base + start, end - start)
    return extents
